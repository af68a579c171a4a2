"""What earlier versions wrote must go on working. tests/fixtures/make.py made these files."""

import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from linconvert.convert.load import load_student
from linconvert.convert.provenance import saved_recipe
from linconvert.distill import resume
from linconvert.distill.run import distill
from linconvert.distill.stages import end_to_end
from support.numerics import assert_close
from support.runs import exported


@pytest.fixture(params=["format-1"], autouse=True)
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / f"fixtures/{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def logits_of(folder):
    model = load_student(Path(folder), torch.device("cpu"), torch.float32)
    return model(load_file("expected.safetensors")["ids"]).logits[0, ::10, :64]


@pytest.mark.parametrize("kind", ["gated", "loglinear"])
def test_an_old_export_gives_the_logits_that_it_gave(kind):
    assert_close("logits", logits_of(kind), load_file("expected.safetensors")[kind], 1e-4)


def largest_move(folder, before):
    """In steps at the peak rate, which is about the most that Adam moves a weight."""
    after = {name.removeprefix("base_model.model."): tensor for name, tensor in exported(folder).items()}
    return max((after[name] - tensor).abs().max() for name, tensor in before.items()) / max(end_to_end.RATES)


def test_an_old_export_can_be_distilled_further():
    folder = Path("gated")
    before = {name: tensor.clone() for name, tensor in exported(folder).items() if ".mixer." in name}
    recipe = replace(saved_recipe(folder), data=("text.jsonl",), tokens=128, layerwise_share=0, device="cpu")
    distill(folder, recipe, "teacher", report=False)
    assert largest_move(folder, before) == pytest.approx(1, rel=0.01)


def test_an_old_unfinished_run_resumes_where_it_stopped(capsys):
    folder = Path("unfinished")
    before = {name: tensor.clone() for name, tensor in resume.read_tensors(folder, "weights").items()}
    distill(folder, saved_recipe(folder), report=False)
    assert "Resuming the end to end stage after step 2" in capsys.readouterr().err
    assert resume.read_position(folder) is None
    assert 0.5 < largest_move(folder, before) < 2
