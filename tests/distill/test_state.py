"""Conversions whose state is smaller than the default, or absent."""

import json

import pytest
import torch

from linconvert.common.errors import UserError
from linconvert.convert.load import load_student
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


def test_a_model_without_a_state_trains_reports_and_decodes(tmp_path):
    teacher, text, out = (
        save_teacher("llama", tmp_path / "teacher"),
        write_text(tmp_path / "text.jsonl"),
        tmp_path / "out",
    )
    linconvert("swap", teacher, "--out", out, "--no-state", "--keep", 0.25, *SHAPE_FLAGS)
    linconvert(
        "distill", out, "--data", text, "--tokens", 512, "--seq-len", 64, "--step-tokens", 128, "--device", DEVICE
    )

    weights = {name.split(".mixer.")[1]: weight for name, weight in exported(out).items() if ".mixer." in name}
    assert all(name.startswith("priority.") and weight.any() for name, weight in weights.items()) and weights
    assert "student_without_state" not in json.loads((out / "evaluation.json").read_text())
    assert "| State | none |" in (out / "README.md").read_text()
    assert_decodes_as_it_prefills(out)


@pytest.mark.parametrize("settings", [{"to": "loglinear"}, {"to": "mamba2"}, {"hold": 0}, {"window": 0}], ids=str)
def test_no_state_is_refused_where_nothing_would_take_its_place(settings):
    with pytest.raises(UserError, match="--no-state needs --to gated"):
        Recipe(state=False, **settings)
