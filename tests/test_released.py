"""What released versions wrote, and programs written against them, go on working. See tests/fixtures/make.py."""

import inspect
import json
import signal
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.main import get_command

from linconvert import api
from linconvert.cli import app
from linconvert.common.errors import UserError
from linconvert.common.progress import Progress
from linconvert.convert.folder import update_state
from linconvert.convert.load import read_spec
from linconvert.convert.provenance import saved_recipe
from linconvert.convert.recipe import read_recipe
from linconvert.convert.remote_code import require_whole_code
from linconvert.convert.swap import student_spec, swap
from linconvert.distill import resume
from linconvert.distill.bench import bench
from linconvert.distill.evaluate import evaluate
from linconvert.distill.run import distill
from linconvert.methods.base import TrainingDefaults
from linconvert.workflow import make_recipe
from support.converting import SHAPE_FLAGS, linconvert, refusal
from support.hub import running_hub
from support.numerics import assert_close
from support.released import LOGITS_TOLERANCE, find, flags_of, json_keys, logits_of, parameters_of, weights_of
from support.runs import distance, exported, prepared
from support.tiny import teacher_config

HYBRID, RECURRENT = ["gated", "loglinear"], ["mamba2", "loglinear-mamba2", "delta"]
KINDS = {1: HYBRID, 2: HYBRID + RECURRENT}
RUNS = {1: ["unfinished"], 2: ["unfinished", "unfinished-mamba2"]}

format_1_only = pytest.mark.parametrize("released", [1], indirect=True, ids="format-{}".format)


def for_each(argument, by_format):
    cases = [pytest.param(n, value, id=f"format-{n}-{value}") for n, values in by_format.items() for value in values]
    return pytest.mark.parametrize(("released", argument), cases, indirect=["released"])


@pytest.fixture(params=KINDS, ids="format-{}".format, autouse=True)
def released(request, tmp_path, monkeypatch):
    """Unpacks a release's files into the current folder. Returns its format, names, flags and JSON keys."""
    with tarfile.open(Path(__file__).parent / f"fixtures/format-{request.param}-whole.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("interface.json").read_text()) | {"format": request.param}


@for_each("kind", KINDS)
def test_an_old_export_gives_the_logits_that_it_gave(kind):
    expected = load_file("expected.safetensors")
    assert_close("logits", logits_of(kind, expected["ids"]), expected[kind], LOGITS_TOLERANCE)


SIDE_BY_SIDE = """
import sys
sys.modules.update(linconvert=None)
import torch, transformers
from safetensors.torch import load_file
ids, models, logits = load_file("expected.safetensors")["ids"], {}, []
for folder in sys.argv[1:]:
    models[folder] = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    for name, model in models.items():
        prompt = model(ids[:, :290])
        step = model(ids[:, 290:291], past_key_values=prompt[1])
        logits.append((name, torch.cat([prompt.logits, step.logits], 1)[0, ::10, :64].detach()))
torch.save(logits, "logits.pt")
"""


def test_old_exports_run_their_own_code_beside_a_new_one(released, monkeypatch):
    """One is loaded before the new export and the rest after, since the last one registers the attention function."""
    swap(replace(read_recipe(Path("gated/recipe.yaml")), model="teacher"), Path("new"))
    monkeypatch.setenv("HF_MODULES_CACHE", "modules")
    first, *rest = KINDS[released["format"]]
    folders = [first, "new", *rest]
    subprocess.run([sys.executable, "-c", SIDE_BY_SIDE, *folders], check=True)
    expected = load_file("expected.safetensors")
    expected["new"] = logits_of("new", expected["ids"])
    results = torch.load("logits.pt")
    assert [name for name, _ in results] == [name for i in range(len(folders)) for name in folders[: i + 1]]
    for name, logits in results:
        assert_close(name, logits, expected[name], LOGITS_TOLERANCE)


def distil_one_step(folder):
    """Returns the largest move of a mixer's weight."""
    before = {name: tensor.clone() for name, tensor in exported(folder).items() if ".mixer." in name}
    recipe = replace(saved_recipe(folder), data=("text.jsonl",), tokens=128, layerwise_share=0, device="cpu")
    distill(folder, recipe, "teacher", report=False)
    after = exported(folder)
    return max((after[name] - tensor).abs().max() for name, tensor in before.items())


@pytest.mark.parametrize("kind", HYBRID)
def test_an_old_export_can_be_distilled_further(kind):
    # Adam's first step moves a weight by its rate.
    assert distil_one_step(Path(kind)) == pytest.approx(max(TrainingDefaults().end_to_end_rates), rel=0.01)


@for_each("kind", {2: RECURRENT})
def test_old_recurrent_layers_are_distilled_further_and_not_fitted_again(kind):
    assert 0 < distil_one_step(Path(kind)) < 0.01


@format_1_only
def test_distilling_further_replaces_the_files_of_the_old_code():
    assert len(list(Path("gated").glob("*.py"))) == 69
    distil_one_step(Path("gated"))
    assert len(list(Path("gated").glob("*.py"))) == 4


@contextmanager
def ending_as_released(folder):
    """The run in `folder` must end within the block, at the weights that its own version reached."""
    expected = load_file(f"{folder.name.replace('unfinished', 'resumed')}.safetensors")
    start = {name: tensor.clone() for name, tensor in resume.read_tensors(folder, "weights").items()}
    yield
    assert resume.read_position(folder) is None
    ended = weights_of(folder)
    assert distance({name: ended[name] for name in expected}, expected, start) < 1e-3


@for_each("run", RUNS)
def test_an_old_unfinished_run_ends_where_its_own_version_took_it(released, run, capsys):
    folder = Path(run)
    with ending_as_released(folder):
        distill(folder, saved_recipe(folder), report=False)
    assert "Resuming the end to end stage after step 2" in capsys.readouterr().err
    lines = (folder / ".linconvert/metrics.jsonl").read_text().splitlines()
    assert set(released["keys"]["metrics"]) <= json_keys([json.loads(line) for line in lines])


@for_each("kind", KINDS)
def test_an_old_recipe_swaps_to_the_spec_that_it_gave(released, kind):
    linconvert("swap", "teacher", "--recipe", f"{kind}/recipe.yaml", "--out", "new")
    old, new = read_spec(Path(kind)), read_spec(Path("new"))
    # `distill` chose the old one's kept heads and budgets.
    new = new.keeping({i: layer.kept for i, layer in enumerate(old.layers)})
    new = new.holding({i: layer.holds for i, layer in enumerate(old.layers)})
    # Format 1 stored no `norm_eps`, which only recurrent layers read.
    assert new == (replace(old, norm_eps=new.norm_eps) if released["format"] == 1 else old)
    assert saved_recipe(Path("new")).budgets == {1: "equal", 2: "learned"}[released["format"]]


@format_1_only
def test_an_old_recipe_keeps_the_defaults_of_what_it_leaves_out():
    Path("old.yaml").write_text("format: 1\nto: loglinear")
    spec = student_spec(teacher_config("llama", max_position_embeddings=8192), make_recipe({}, "old.yaml"))
    assert (spec.hold, spec.hold_bits, spec.levels) == (384, 16, 7)


def test_an_old_recipe_gives_the_steps_and_the_training_mix_that_it_gave(released):
    recipe = make_recipe({"model": "teacher", "data": "text.jsonl", "device": "cpu"}, "gated/recipe.yaml")
    job = prepared(swap(recipe, Path("new")), recipe).job
    assert job.plan.schedule == resume.read_position(Path("unfinished")).schedule
    sampler = job.batches.sampler
    mix = {1: (0.375, 0.125, 0), 2: (0.375, 0.125, 0.25)}[released["format"]]
    assert (sampler.fact_share, sampler.repeat_share, sampler.hard_share) == mix


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]], ids=str)
def test_the_command_that_began_an_old_run_resumes_it_again_and_again(monkeypatch, overwrite):
    folder = Path("unfinished")
    # What that release's `convert` records, and its `swap` does not.
    request = (folder / ".linconvert/recipe.yaml").read_text().replace("text.jsonl", str(Path("text.jsonl").absolute()))
    update_state(folder, request=request, teacher=str(Path("teacher").resolve()))
    Path("own.yaml").write_text("levels: 3")
    flags = "--data text.jsonl --tokens 1024 --step-tokens 128 --seq-len 64 --layerwise-share 0.5 --keep 0.25"
    flags += " --lora-rank 2 --recipe own.yaml --device cpu"
    command = ["convert", "teacher", "--out", folder, *SHAPE_FLAGS, *flags.split(), *overwrite]

    with ending_as_released(folder):
        with monkeypatch.context() as patch:
            patch.setattr(Progress, "update", lambda *_, step, **__: step == 3 and signal.raise_signal(signal.SIGINT))
            assert "Resuming the end to end stage after step 2" in linconvert(*command, status=130).stderr
        monkeypatch.setattr("linconvert.distill.run.closing_report", lambda *_: None)
        assert "Resuming the end to end stage after step 3" in linconvert(*command).stderr


@format_1_only
def test_a_new_run_in_16_bits_is_not_taken_for_an_old_one():
    linconvert("swap", "teacher", "--out", "new", "--hold", "384", "--hold-bits", "16")
    assert "was swapped with --hold 384, not 704" in refusal("convert", "teacher", "--out", "new")


def test_reports_keep_their_keys(released):
    recipe = replace(saved_recipe(Path("gated")), data=("text.jsonl",), device="cpu")
    evaluate(Path("gated"), recipe, teacher="teacher", length=256)
    assert set(released["keys"]["evaluation"]) <= json_keys(json.loads(Path("gated/evaluation.json").read_text()))
    bench("gated", (32,), "cpu", out=Path("bench"))
    assert set(released["keys"]["bench"]) <= json_keys(json.loads(Path("bench/bench.json").read_text()))


def test_commands_keep_their_flags(released):
    commands = get_command(app).commands
    for command, flags in released["flags"].items():
        assert set(flags) <= set(flags_of(commands[command])), command


def test_released_calls_still_fit(released):
    """Old parameters keep their names, places and defaults, and new ones have defaults."""
    for path, old in released["names"].items():
        found = find(path)
        if old is None:
            continue
        new = parameters_of(found)
        positional = [[p[0] for p in parameters if p[1].startswith("POSITIONAL")] for parameters in (old, new)]
        assert positional[1][: len(positional[0])] == positional[0], path
        assert {p[0] for p in old if p[1] == "KEYWORD_ONLY"} <= set(inspect.signature(found).parameters), path
        required = [{p[0] for p in parameters if not (p[2] or p[1].startswith("VAR"))} for parameters in (old, new)]
        assert required[1] <= required[0], path


@for_each("module", {1: ["mixer_gates.py"], 2: ["linconvert_torch.py"]})
def test_a_released_export_passes_the_checks_before_a_push(released, module, tmp_path):
    with running_hub(tmp_path / "hub-home") as hub:
        for kind in KINDS[released["format"]]:
            api.push(kind, f"someone/{kind}")
            assert module in hub.repos[f"someone/{kind}"].files
    Path("gated", module).unlink()
    with pytest.raises(UserError, match=rf"{module} .* is missing"):
        require_whole_code(Path("gated"))
