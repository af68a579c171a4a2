"""Every family, from its published checkpoint to a distilled export; what is read from a config, and refused."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from linconvert.common.errors import UserError
from linconvert.convert import families
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.config import parse_config
from linconvert.convert.families import family_of, make_spec
from linconvert.convert.load import load_student, load_teacher, load_tokenizer
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import student_spec, swap
from linconvert.distill import run, schedule
from linconvert.linattn.modeling.attention import attention_modules
from linconvert.linattn.modeling.cache import cache_bytes, teacher_cache_bytes
from support.converting import BRIEF, CPU, SHAPE_FLAGS, linconvert, logits, refusal
from support.runs import distance, prepared, swapped, trained, write_text
from support.students import assert_same, make_student, padded, random_ids
from support.tiny import DISTINCT, FAMILIES, MEDIA_TOKENS, SHAPE, make_teacher, save_teacher, teacher_config

EXACT = SHAPE["sinks"] + SHAPE["window"]
# Their blocks are not one plain sequence of softmax layers.
WIRED = ("gemma4", "qwen3_5", "granitemoehybrid")


def test_every_family_has_a_tiny_teacher():
    assert FAMILIES.keys() == families.FAMILIES.keys()


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in DISTINCT])
def test_a_family_is_swapped_distilled_and_decoded(family, tmp_path, monkeypatch):
    """The default suite's one test of each family on which it does not run the contracts."""
    monkeypatch.setitem(schedule.BUDGET_STEPS, "cpu", 1)
    folder, recipe = swapped(tmp_path, family, tokens=256, budgets="learned")
    teacher, ids = make_teacher(family), random_ids(2, 60)
    with torch.no_grad():
        expected, student = teacher(ids).logits, load_student(folder, CPU, torch.float32)
        untrained = student(ids).logits
        assert_same(untrained[:, :EXACT], expected[:, :EXACT], 1e-4)
        for layer, attention in enumerate(attention_modules(student)):
            assert attention is student.get_submodule(family_of(teacher.config).attention_path(layer))
            attention.controller.mode = "teacher"
        assert_same(student(ids).logits, expected, 1e-4)

    run.distill(folder, recipe, report=False)
    student = load_student(folder, CPU, torch.float32)
    prompts, mask = padded([ids[0, :40], ids[1, :5]], "left")
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    decoded = student.generate(prompts, attention_mask=mask, suppress_tokens=MEDIA_TOKENS, do_sample=False, **options)
    with torch.no_grad():
        assert not torch.allclose(student(ids).logits, untrained, atol=1e-3)
        for row, skipped in enumerate((0, 35)):
            alone = student(decoded.sequences[row : row + 1, skipped:-1]).logits[0, -20:]
            # Prefill and decoding round differently, which can flip a held token's code.
            assert_same(torch.stack(decoded.logits)[:, row], alone, 1e-3)


@pytest.mark.parametrize("family", [pytest.param(f, marks=() if f == "gemma4" else pytest.mark.slow) for f in WIRED])
def test_streaming_blocks_trains_the_same_weights(family, tmp_path, monkeypatch):
    monkeypatch.setitem(schedule.BUDGET_STEPS, "cpu", 1)
    folder, recipe = swapped(tmp_path, family, tokens=512, budgets="learned")
    start = prepared(folder, recipe).job.student.state()
    assert distance(trained(folder, recipe, placement="streamed"), trained(folder, recipe), start) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gated", "loglinear"])
@pytest.mark.parametrize(
    "family", [*WIRED, "gpt_oss", "llama4", "mistral3", "gemma3", "qwen3_vl", "cohere2", "deepseek_v3"]
)
def test_every_command_runs(family, kind, tmp_path):
    teacher, out = save_teacher(family, tmp_path / "teacher"), tmp_path / "out"
    linconvert("convert", teacher, "--out", out, "--dry-run", *SHAPE_FLAGS)
    linconvert("convert", teacher, "--out", out, "--to", kind, "--keep", "0.3", *SHAPE_FLAGS, *BRIEF)
    assert json.loads((out / "evaluation.json").read_text())
    linconvert("chat", out, "--prompt", "Hello", "--max-new-tokens", 4)
    linconvert("bench", out, "--lengths", 64, "--out", tmp_path / "bench")
    measured = json.loads((tmp_path / "bench/bench.json").read_text())["measurements"]
    assert {entry["model"] for entry in measured if entry["measure"] == "decode"} == {"teacher", kind}


def test_layers_are_numbered_by_block_in_a_hybrid():
    config = teacher_config("granitemoehybrid")
    assert [layer.kept for layer in make_spec(config, keep_layers=[0, 2]).layers] == [(), (0, 1)]
    with pytest.raises(UserError, match="no softmax attention"):
        make_spec(teacher_config("granitemoehybrid", layer_types=["mamba"] * 4))


@pytest.mark.parametrize(
    ("settings", "megabytes", "kept"), [({}, 105, 0), ({"to": "loglinear"}, 141, 0), ({"hold": 1280}, 143, 29)]
)
def test_gemma_3_4b_keeps_the_sliding_layers_that_are_smaller_than_mixers(settings, megabytes, kept):
    shape = {"num_hidden_layers": 34, "hidden_size": 2560, "max_position_embeddings": 2**17, "sliding_window": 1024}
    spec = student_spec(AutoConfig.for_model("gemma3", text_config=shape), Recipe(**settings))
    assert sum(bool(layer.kept) for layer in spec.layers) == kept
    assert round(cache_bytes(spec, 2**17, torch.bfloat16) / 1e6) == megabytes


def test_ministral_under_mistrals_model_type_keeps_its_full_layers():
    config = parse_config(teacher_config("ministral").to_dict() | {"model_type": "mistral"}, "Ministral-8B")
    assert [layer.reach for layer in make_spec(config, **SHAPE).layers] == [50, None]


@pytest.mark.parametrize(("heads", "thousands"), [(16, 8), (128, 61)])
def test_the_length_from_which_a_mixer_is_smaller_than_latent_attention(heads, thousands):
    spec = make_spec(
        AutoConfig.for_model("deepseek_v3", num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=heads)
    )
    assert teacher_cache_bytes(spec, 1, torch.bfloat16) == (512 + 64) * 2
    assert round(cache_bytes(spec, 2**17, torch.bfloat16) / (512 + 64) / 2000) == thousands


def test_yarn_extends_the_context_by_its_factor():
    assert make_spec(teacher_config("qwen2", max_position_embeddings=128)).context == 512


@pytest.mark.parametrize("family", ["starcoder2", "helium", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_an_unlisted_family_is_converted_on_request(family, tmp_path):
    fields = {"head_dim": 16} | ({"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {})
    teacher, out = save_teacher(family, tmp_path / "teacher", **fields), tmp_path / "out"
    assert "Pass --unlisted-family" in refusal("swap", teacher, "--out", out)
    linconvert("swap", teacher, "--out", out, "--unlisted-family", *SHAPE_FLAGS)
    exported = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert_same(logits(exported), logits(make_teacher(family, **fields)))
    before = logits(out, 40)
    text = str(write_text(tmp_path / "text.jsonl"))
    run.distill(out, Recipe(data=(text,), tokens=256, seq_len=64, **SHAPE), report=False)
    assert not torch.allclose(logits(out, 40), before, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("diffllama", "a decoding step is"), ("opt", "not of the usual form"), ("bloom", "'bloom' is not supported")],
)
def test_an_unlisted_family_with_other_attention_is_refused(family, reason, tmp_path):
    teacher = save_teacher(family, tmp_path / "teacher")
    result = linconvert("swap", teacher, "--out", tmp_path / "out", "--unlisted-family", status=2)
    assert reason in result.stderr and "Self-check passed" not in result.stderr
    assert not (tmp_path / "out").exists()


REFUSALS = {
    "already converted": lambda: make_student().config,
    "latent attention": lambda: AutoConfig.for_model("deepseek_v32"),
    "is an encoder": lambda: AutoConfig.for_model("bert"),
    "not causal": lambda: teacher_config("gemma3_text", use_bidirectional_attention=True),
    "has an encoder": lambda: AutoConfig.for_model("t5"),
    "--text-only converts": lambda: AutoConfig.for_model("llava"),
    "'mamba' is not supported": lambda: AutoConfig.for_model("mamba"),
    "not a causal language model": lambda: teacher_config("llama", architectures=["LlamaForSequenceClassification"]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_model_that_we_cannot_convert_is_refused(message):
    with pytest.raises(UserError, match=message):
        family_of(REFUSALS[message]())


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ("layers 0 to 1", {"keep_layers": [2]}),
        ("nothing to convert", {"keep_layers": [0, 1]}),
        ("at least twice the window", {"max_distance": 200}),
        ("no per-key decay", {"kind": "loglinear", "decay": "key"}),
    ],
)
def test_a_shape_that_cannot_work_is_refused(message, fields):
    with pytest.raises(UserError, match=message):
        make_spec(teacher_config("llama"), **fields)


@pytest.mark.parametrize(("window", "reach", "kept"), [(33, 33, (0, 1)), (34, 34, ()), (512, None, ())])
def test_a_sliding_layer_is_kept_while_that_is_no_larger(window, reach, kept):
    sliding, full = make_spec(teacher_config("gemma2", sliding_window=window), **SHAPE).layers
    assert (sliding.reach, sliding.kept) == (reach, kept)
    assert (full.reach, full.kept) == (None, ())


@pytest.mark.parametrize(
    ("context", "window", "distance", "levels"), [(2**17, 128, 4096, 7), (1024, 128, 1024, 4), (2048, 1024, 2052, 5)]
)
def test_defaults_follow_the_teachers_context(context, window, distance, levels):
    spec = make_spec(teacher_config("llama", max_position_embeddings=context), window=window)
    assert (spec.max_distance, spec.levels) == (distance, levels)


@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", pytest.param("openai-community/gpt2", marks=pytest.mark.slow)]
)
def test_a_real_teacher_is_swapped_exactly(name, tmp_path):
    folder, place = swap(Recipe(name), tmp_path / "student"), (torch.device("cpu"), torch.float32)
    text = "Linear attention reads a text once,  and keeps a state of fixed size.\n"
    ids = load_tokenizer(folder)(text, return_tensors="pt")["input_ids"]
    assert ids[0].tolist() == AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    student, teacher = load_student(folder, *place), load_teacher(Checkpoint(name), *place)
    assert_same(student(ids).logits.softmax(-1), teacher(ids).logits.softmax(-1), 5e-3)
