"""--cache and --hold-bits, from the flag to the spec."""

import re
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

from linconvert import api
from linconvert.common.errors import UserError
from linconvert.convert.config import read_spec
from linconvert.convert.families import make_spec
from linconvert.convert.provenance import saved_recipe
from linconvert.convert.recipe import Recipe, is_same_request, parse_size, read_recipe, read_saved_recipe, recipe_text
from linconvert.convert.swap import student_spec
from linconvert.linattn.modeling.cache import cache_bytes
from linconvert.methods.hybrid import window_spec
from linconvert.workflow import make_recipe
from support.converting import linconvert, refusal
from support.tiny import teacher_config

WINDOW = {"window": 8, "sinks": 2}


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize(("family", "kind"), [("llama", "gated"), ("llama", "loglinear"), ("gemma3_text", "gated")])
def test_the_cache_is_the_largest_within_the_size(family, kind, bits):
    config = teacher_config(family, dtype="bfloat16")
    spec = make_spec(config, kind, cache=30_000, hold_bits=bits, **WINDOW)
    larger = make_spec(config, kind, hold=spec.hold + 1, hold_bits=bits, **WINDOW)
    assert spec == make_spec(config, kind, hold=spec.hold, hold_bits=bits, **WINDOW)
    assert cache_bytes(spec, 10**6, torch.bfloat16) <= 30_000 < cache_bytes(larger, 10**6, torch.bfloat16)


def test_a_config_without_a_dtype_stays_within_the_size_in_float32():
    spec = make_spec(teacher_config("gpt2"), cache=30_000, **WINDOW)
    assert 28_000 < cache_bytes(spec, 512, torch.float32) <= 30_000


def test_an_odd_head_size_is_refused():
    with pytest.raises(UserError, match="even head size, not 15"):
        make_spec(teacher_config("gpt2", hidden_size=60), hold_bits=4)


def test_a_config_with_a_fractional_budget_is_refused():
    with pytest.raises(ValueError, match="whole numbers"):
        make_spec(teacher_config("llama"), **WINDOW).holding({0: (1.5, 2)})


def test_a_kept_layer_leaves_its_share_to_the_others():
    config = teacher_config("llama", dtype="bfloat16")
    assert (
        make_spec(config, "gated", [0], cache=30_000, **WINDOW).hold == make_spec(config, cache=60_000, **WINDOW).hold
    )


def test_without_a_state_its_bytes_go_to_held_tokens():
    config = teacher_config("llama", dtype="bfloat16")
    assert make_spec(config, cache=30_000, state=False, **WINDOW).hold > make_spec(config, cache=30_000, **WINDOW).hold


@pytest.mark.parametrize("window", [8, 4096])
def test_too_small_a_cache_names_one_that_works(window):
    config = teacher_config("llama", dtype="bfloat16")
    with pytest.raises(UserError, match="--cache is too small") as refused:
        make_spec(config, cache=1000, window=window)
    least = parse_size(re.search(r"needs (\S+B)\.", str(refused.value))[1])
    assert 0.9 * least < cache_bytes(make_spec(config, cache=least, window=window), 1, torch.bfloat16) <= least


def test_hold_and_cache_are_one_setting(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("hold: 384\ncache: 1MB")
    for both in (
        lambda: read_recipe(path),
        lambda: make_recipe({"hold": 384, "cache": "1MB"}),
        lambda: Recipe(hold=8, cache="1MB"),
    ):
        with pytest.raises(UserError, match="--hold and --cache"):
            both()
    assert make_recipe({"hold": 8}, Recipe(cache="1MB")) == Recipe(hold=8)
    assert make_recipe({"cache": "1MB"}, Recipe(hold=8)) == Recipe(cache="1MB")
    path.write_text(recipe_text(Recipe(cache="1MB")))
    assert read_recipe(path) == read_saved_recipe(path) == Recipe(cache="1MB")
    assert is_same_request(path.read_text(), Recipe(cache="1MB"))


@pytest.mark.parametrize(
    ("hidden", "heads", "kv_heads", "layers", "mebibytes"), [(576, 9, 3, 30, 13.2), (2048, 32, 32, 24, 112.3)]
)
def test_the_default_cache_of_smollm2_has_the_bytes_of_384_unquantized_tokens(
    hidden, heads, kv_heads, layers, mebibytes
):
    shape = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = LlamaConfig(**shape, num_hidden_layers=layers, max_position_embeddings=8192)
    dense, gated, loglinear = (
        cache_bytes(student_spec(config, recipe), 8192, torch.bfloat16)
        for recipe in (Recipe(hold=384, hold_bits=16), Recipe(), Recipe(to="loglinear"))
    )
    assert gated == dense and round(gated / 2**20, 1) == mebibytes
    assert gated < loglinear <= 1.15 * dense


def test_the_flags_reach_the_model_its_recipe_and_its_card(here, llama):
    flags = ("--window", "8", "--cache", "40KB", "--hold-bits", "8")
    plan = api.swap(llama, window=8, cache="40KB", hold_bits=8, dry_run=True).plan
    said = linconvert("swap", llama, *flags).stderr
    folder = here / "tiny-gated"
    spec = read_spec(folder)
    assert spec.hold_bits == 8
    assert 39_000 < cache_bytes(spec, 512, torch.float32) == plan.cache_bytes[512]["student"] <= 40_000
    assert all(f"Held tokens: {spec.hold} per KV head" in text for text in (said, str(plan)))
    assert saved_recipe(folder).cache == read_recipe(folder / "recipe.yaml").cache == "40KB"
    assert f"| {spec.hold} per KV head, in 8 bits |" in (folder / "README.md").read_text()
    assert "--cache 40KB, not 50KB" in refusal("convert", llama, *flags, "--cache", "50KB")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hold-bits 5", "--hold-bits must be 16, 8 or 4"),
        ("--cache 100", "--cache must be a size"),
        ("--cache 1MB --hold 384", "Give only one"),
        ("--cache 1MB --to mamba2", "--cache does not apply"),
        ("--cache 1MB --window 0", "--window 0 holds none"),
        ("--no-state --decay key", "do not apply to --no-state"),
        ("--hold-bits 4 --to delta", "--hold-bits does not apply"),
    ],
)
def test_bad_flags_are_refused(here, llama, flags, message):
    assert message in refusal("swap", llama, *flags.split())
    assert not list(here.iterdir())


def test_the_control_is_a_plain_window_whatever_the_student_holds():
    spec = make_spec(teacher_config("llama"), hold=4, **WINDOW)
    assert window_spec(replace(spec.holding({0: (1, 7)}), hold_bits=4), 20) == window_spec(spec, 20)
