"""A new kind of layer needs no edit to the source. tests/contracts runs the same toy mixers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import linconvert.linattn
from linconvert.convert.load import load_student
from linconvert.convert.recipe import Recipe
from linconvert.distill.run import distill
from linconvert.evaluate import evaluate
from support import toy
from support.runs import exported, swapped
from support.students import assert_same, random_ids
from support.tiny import SHAPE

DEFAULT_SHAPE = {name: getattr(Recipe(), name) for name in SHAPE}
WITHOUT_LINCONVERT = """
import sys
sys.modules.update(linconvert=None, support=None)
import torch, transformers
ids, folders = torch.load("ids.pt"), sys.argv[1:]
models = [transformers.AutoModelForCausalLM.from_pretrained(f, trust_remote_code=True) for f in folders]
torch.save([model(ids).logits for model in models], "logits.pt")
"""


def test_toy_mixers_train_and_export(tmp_path):
    folders, ids = [], random_ids(1, 40)
    for kind in toy.KINDS:
        folder, recipe = swapped(tmp_path / kind, to=kind, **DEFAULT_SHAPE, tokens=4096)
        untrained, before = (
            load(folder.joinpath("model.safetensors").read_bytes()),
            evaluate(folder, recipe, quick=True),
        )
        distill(folder, recipe, report=False)
        trained = exported(folder)
        moved = [not torch.equal(trained[name], untrained[name]) for name in untrained if ".mixer." in name]
        assert moved and all(moved)
        assert evaluate(folder, recipe, quick=True)["student"]["kl"] < before["student"]["kl"]
        assert "a running mean" in (folder / "README.md").read_text()
        folders.append(folder)

    torch.save(ids, tmp_path / "ids.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_LINCONVERT, *folders], cwd=tmp_path, check=True)
    for folder, logits in zip(folders, torch.load(tmp_path / "logits.pt"), strict=True):
        assert_same(logits, load_student(folder, torch.device("cpu"), torch.float32)(ids).logits)


@pytest.mark.parametrize("package", ["convert", "data", "distill", "evaluate", "serve"])
def test_the_tool_reads_no_constant_of_the_hybrid_mixer(package):
    files = list((Path(linconvert.linattn.__file__).parents[1] / package).rglob("*.py"))
    assert files
    assert not [path for path in files if re.search(r"spec\.(window|hold|sinks)\b|spec\.kind [=!]=", path.read_text())]
