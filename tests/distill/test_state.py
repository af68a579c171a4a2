"""Conversions whose state is smaller than the default, or absent."""

import json

import pytest
import torch

from linconvert.common.errors import UserError
from linconvert.convert.load import load_student, read_spec
from linconvert.convert.recipe import Recipe
from support.converting import CPU, SHAPE_FLAGS, linconvert
from support.numerics import DEVICE, assert_close
from support.runs import exported, write_text
from support.tiny import save_teacher

IDS = torch.randint(3, 259, (1, 64), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_decodes_as_it_prefills(folder):
    model = load_student(folder, CPU, torch.float32)
    cache = model(IDS[:, :40], use_cache=True).past_key_values
    steps = [model(IDS[:, t : t + 1], past_key_values=cache).logits for t in range(40, 64)]
    assert_close("logits", torch.cat(steps, 1), model(IDS).logits[:, 40:], 1e-4)


def converted(root, *flags):
    teacher, text, out = save_teacher("llama", root / "teacher"), write_text(root / "text.jsonl"), root / "out"
    linconvert("swap", teacher, "--out", out, *flags, *SHAPE_FLAGS)
    budget = "--tokens", 512, "--seq-len", 64, "--step-tokens", 128
    linconvert("distill", out, "--data", text, *budget, "--device", DEVICE)
    return out


@pytest.mark.parametrize(
    "flags",
    [("--keep", 0.25), pytest.param(("--hold-bits", 8, "--budgets", "learned"), marks=pytest.mark.slow)],
    ids=str,
)
def test_a_model_without_a_state_trains_reports_and_decodes(tmp_path, flags):
    out = converted(tmp_path, "--no-state", *flags)
    weights = {name.split(".mixer.")[1]: weight for name, weight in exported(out).items() if ".mixer." in name}
    assert {name.split(".")[0] for name in weights} - {"quantizer"} == {"priority"} and weights["priority.weight"].any()
    assert "student_without_state" not in json.loads((out / "evaluation.json").read_text())
    assert "| State | none |" in (out / "README.md").read_text()
    assert_decodes_as_it_prefills(out)


@pytest.mark.parametrize("settings", [{"to": "loglinear"}, {"to": "mamba2"}, {"hold": 0}, {"window": 0}], ids=str)
def test_no_state_is_refused_where_nothing_would_take_its_place(settings):
    with pytest.raises(UserError, match="--no-state needs --to gated"):
        Recipe(state=False, **settings)


@pytest.mark.slow
def test_a_recipe_sets_the_levels(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("to: loglinear\nlevels: 3\n")
    spec = read_spec(out := converted(tmp_path, "--recipe", recipe))
    assert spec.levels == 3
    assert_decodes_as_it_prefills(out)
