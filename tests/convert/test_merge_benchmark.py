"""benchmarks/merge.py tells an update that rounding loses from one that it keeps."""

from importlib import import_module
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from linconvert.convert.adapters import Adapters
from linconvert.convert.export import export
from linconvert.convert.load import find_teacher, read_mixers, read_spec
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from support.tiny import SHAPE, make_teacher, make_tokenizer

MODULE = "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize(("steps", "survives", "error", "unchanged"), [(0.25, 0, 1, 1), (1.25, 0.8, 0.2, 0)])
def test_an_update_of_so_many_rounding_steps(steps, survives, error, unchanged, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    model = make_teacher("llama").bfloat16()
    outputs, inputs = torch.nn.init.ones_(model.get_submodule(MODULE).weight).shape
    for part in (model, make_tokenizer()):
        part.save_pretrained(tmp_path / "teacher")
    folder = swap(Recipe(model=str(tmp_path / "teacher"), **SHAPE), tmp_path / "student")

    update, teacher = steps * torch.finfo(torch.bfloat16).eps, find_teacher(folder)
    factors = {"lora_A": torch.ones(1, inputs), "lora_B": torch.full((outputs, 1), update)}
    weights = {f"{MODULE}.{name}.weight": factor for name, factor in factors.items()}
    adapters = Adapters(LoraConfig(r=1, lora_alpha=1, target_modules=[MODULE]), weights)
    export(folder, teacher, read_spec(folder), read_mixers(folder), adapters)

    expected = {"size": update, "survives": survives, "error": error, "unchanged": unchanged}
    assert import_module("merge").survival(folder, teacher) == pytest.approx(expected)
