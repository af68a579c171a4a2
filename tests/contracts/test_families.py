"""What is read from a teacher's config, and what is refused there."""

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from linconvert.common.errors import UserError
from linconvert.convert import families
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.families import family_of, make_spec
from linconvert.convert.load import load_student, load_teacher, load_tokenizer
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from support.students import assert_same, make_student
from support.tiny import FAMILIES, SHAPE, teacher_config


def test_every_family_has_a_tiny_teacher():
    assert FAMILIES.keys() == families.FAMILIES.keys()


REFUSALS = {
    "already converted": lambda: make_student().config,
    "latent attention": lambda: AutoConfig.for_model("deepseek_v3"),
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
