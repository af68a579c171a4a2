"""Multimodal teachers: the export keeps its processor and sees images, and --text-only drops both."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, pipeline

from linconvert.convert.contents import model_files
from linconvert.convert.families import FAMILIES
from linconvert.convert.load import find_teacher, load_teacher
from linconvert.convert.recipe import Recipe
from linconvert.distill import run
from support.converting import CPU, SHAPE_FLAGS, linconvert, logits, refusal, swap_tiny
from support.runs import write_text
from support.students import assert_same, make_student, padded, random_ids
from support.tiny import (
    IMAGE,
    MEDIA_TOKENS,
    MULTIMODAL,
    SHAPE,
    make_teacher,
    make_tokenizer,
    save_teacher,
    teacher_config,
)

PICTURES = list(map(Image.fromarray, np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype="uint8")))
TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ 'PICTURE' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endfor %}"
)


def make_processor(family):
    """Each family's real processor, on the tiny tokenizer with the tiny model's image tokens."""
    tokenizer, names = make_tokenizer(), ("boi_token", "eoi_token", "image_token", "video_token", "audio_token")
    tokens = dict(zip(names, ("<boi>", "<eoi>", "<image>", "<video>", "<audio>"), strict=True))
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    if family.startswith("qwen"):
        tokens |= {"vision_start_token": "<boi>", "vision_end_token": "<eoi>"}
    tokenizer = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map, **tokens)
    assert tokenizer.image_token_id == IMAGE
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, TEMPLATE.replace("PICTURE", "<boi>"), image_seq_length=4)
    if family == "mistral3":
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 16}, patch_size=4)
        return transformers.PixtralProcessor(
            images, tokenizer, 4, 2, TEMPLATE.replace("PICTURE", "<image>"), "<image>", "<boi>", "<eoi>"
        )
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 256})
    videos = transformers.Qwen3VLVideoProcessor(patch_size=4)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, TEMPLATE.replace("PICTURE", "<boi><image><eoi>"))


def ask(picture, question="What?"):
    return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": question}]}]


def distill(folder, tmp_path, **settings):
    text = str(write_text(tmp_path / "text.jsonl"))
    run.distill(folder, Recipe(data=(text,), tokens=256, seq_len=64, **SHAPE | settings), report=False)


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3_vl", "qwen3_5"])
def test_the_export_answers_about_an_image(family, tmp_path):
    if family != "gemma3":
        pytest.importorskip("torchvision", reason="transformers' processor for this family needs torchvision")
    processor, teacher = make_processor(family), save_teacher(family, tmp_path / "teacher", sliding_window=100)
    processor.save_pretrained(teacher)
    out = swap_tiny(teacher, tmp_path / "out", window=32)

    def answer(folder, picture):
        answering = pipeline("image-text-to-text", str(folder), trust_remote_code=True, device="cpu")
        options = {"max_new_tokens": 8, "do_sample": False}
        (result,) = answering(ask(picture), return_tensors=True, generate_kwargs=options)
        return result["generated_token_ids"].tolist()

    assert answer(out, PICTURES[0]) == answer(teacher, PICTURES[0])

    distill(out, tmp_path, window=32)
    assert "processor_config.json" in model_files(out)
    processor = AutoProcessor.from_pretrained(out, trust_remote_code=True)
    student = AutoModelForImageTextToText.from_pretrained(out, trust_remote_code=True)
    original = make_teacher(family, sliding_window=100).state_dict()
    changed = [name for name, weight in original.items() if not torch.equal(weight, student.state_dict()[name])]
    assert changed and all(name.startswith(FAMILIES[family].blocks) for name in changed)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    first, second = (processor.apply_chat_template(ask(picture, "And? " * 12), **options) for picture in PICTURES)
    with torch.no_grad():
        assert not torch.allclose(student(**first).logits[:, -1], student(**second).logits[:, -1], atol=1e-4)


def image_inputs(family):
    """Two padded prompts with an image of four tokens each, at different places. No token leaves a window of 32."""
    noise = torch.Generator().manual_seed(0)
    image = torch.full((4,), IMAGE)
    rows = [torch.cat([random_ids(1, n)[0], image, random_ids(1, 5, seed=1)[0]]) for n in (11, 3)]
    ids, mask = padded(rows, "left")
    inputs, types = {"input_ids": ids, "attention_mask": mask}, (ids == IMAGE).long()
    if family.startswith("qwen"):
        pixels, grid = torch.randn(32, 96, generator=noise), torch.tensor([[1, 4, 4]] * 2)
        return inputs | {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": types}
    if family == "gemma4":
        pixels, places = torch.rand(2, 16, 48, generator=noise), torch.cartesian_prod(*[torch.arange(4)] * 2)
        return inputs | {
            "pixel_values": pixels,
            "image_position_ids": places.repeat(2, 1, 1),
            "mm_token_type_ids": types,
        }
    own = {"gemma3": {"token_type_ids": types}, "mistral3": {"image_sizes": torch.full((2, 2), 16)}, "llama4": {}}
    return inputs | {"pixel_values": torch.randn(2, 3, 16, 16, generator=noise)} | own[family]


@pytest.mark.parametrize("variant", ["gated-kept", pytest.param("loglinear", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", MULTIMODAL)
@torch.no_grad()
def test_an_image_inside_the_window_gives_the_teachers_logits(family, variant):
    teacher, inputs = make_teacher(family), image_inputs(family)
    student, real = make_student(family, variant, window=32), inputs["attention_mask"].bool()
    if family == "llama4":  # Its teacher counts padding as positions.
        inputs = {name: value[:1] for name, value in inputs.items()}
        real = real[:1]
    inputs["position_ids"] = None if family.startswith("qwen") else (real.cumsum(1) - 1).clamp_min(0)
    assert_same(student(**inputs).logits[real], teacher(**inputs).logits[real], 1e-4)
    del inputs["position_ids"]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "suppress_tokens": MEDIA_TOKENS}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (torch.stack(model.generate(**inputs, **options).logits) for model in (student, teacher))
    assert_same(ours, theirs, 1e-4)


QUICK = ("gemma3", "qwen3_vl_moe", "llama4")


@pytest.mark.parametrize("family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in MULTIMODAL])
def test_text_only_gives_the_language_model(family, tmp_path):
    teacher, out = save_teacher(family, tmp_path / "teacher"), tmp_path / "out"
    (teacher / "preprocessor_config.json").write_text("{}")
    linconvert("swap", teacher, "--out", out, "--text-only", *SHAPE_FLAGS)
    assert "vision_config" not in json.loads((out / "config.json").read_text())
    assert not (out / "preprocessor_config.json").exists()
    whole = make_teacher(family)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)), logits(whole), 1e-4)
    assert_same(logits(load_teacher(find_teacher(out), CPU, torch.float32), 60), logits(whole, 60), 1e-4)
    before = logits(out, 40)
    distill(out, tmp_path, text_only=True)
    assert not torch.allclose(logits(out, 40), before, atol=1e-3)


def test_a_model_whose_images_cannot_be_kept_is_pointed_to_text_only(tmp_path):
    tower = MULTIMODAL["gemma3"]["vision_config"]
    config = transformers.LlavaConfig(text_config=teacher_config("llama").to_dict(), vision_config=tower)
    whole, tokenizer = AutoModelForImageTextToText.from_config(config).eval(), make_tokenizer()
    whole.save_pretrained(tmp_path / "llava")
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(tmp_path / "llava")
    (tmp_path / "llava/chat_template.json").write_text(json.dumps({"chat_template": template}))

    assert "--text-only" in refusal("swap", tmp_path / "llava", "--out", tmp_path / "out")
    said = linconvert("swap", tmp_path / "llava", "--out", tmp_path / "out", "--text-only", *SHAPE_FLAGS).stderr
    assert "look random" in said
    assert_same(logits(tmp_path / "out"), logits(whole))
    assert AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True).chat_template == template


def test_a_language_model_saved_under_the_multimodal_names_is_refused(tmp_path):
    """transformers would load none of these weights, and start from random ones."""
    teacher = save_teacher("gemma3", tmp_path / "teacher")
    teacher_config("gemma3_text").save_pretrained(teacher)
    said = linconvert("swap", teacher, "--out", tmp_path / "out", *SHAPE_FLAGS, status=2).stderr
    assert "Self-check passed" not in said and not (tmp_path / "out").exists()
