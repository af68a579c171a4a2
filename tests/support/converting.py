"""Tiny conversions, and the command line in this process."""

import json
from pathlib import Path

import torch
from typer.testing import CliRunner

from linconvert.cli import app
from linconvert.convert.load import load_student
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from support.tiny import SHAPE

CPU = torch.device("cpu")
SHAPE_FLAGS = [word for name, value in SHAPE.items() for word in (f"--{name}", str(value))]
BRIEF = ["--tokens", "512", "--seq-len", "64", "--step-tokens", "256"]


def swap_tiny(teacher, out, **settings):
    return swap(Recipe(model=str(teacher), **SHAPE | settings), Path(out))


def logits(model, length=SHAPE["sinks"] + SHAPE["window"]):
    """Of a model or a conversion's folder. On the default length, a swapped model equals its teacher."""
    model = load_student(model, CPU, torch.float32) if isinstance(model, Path) else model
    ids = torch.randint(3, 250, (2, length), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model(ids).logits


def linconvert(*words, status=0, stdin=None):
    result = CliRunner().invoke(app, [str(word) for word in words], input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def refusal(*words):
    """The one line with which a command refuses."""
    result = linconvert(*words, status=2)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    return line


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
