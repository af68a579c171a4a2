"""--to mamba2, loglinear-mamba2 and delta: their start, their optimizer, and the choice of layers to keep."""

import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from linconvert.common.errors import UserError
from linconvert.convert.families import make_spec
from linconvert.convert.keep_layers import layers_to_choose
from linconvert.convert.load import load_student, read_spec
from linconvert.convert.recipe import Recipe, read_recipe, with_settings, write_recipe
from linconvert.convert.swap import swap
from linconvert.distill import loop, resume, run, schedule
from linconvert.distill.muon import orthogonalize
from linconvert.distill.optimizer import Optimizer
from linconvert.evaluate import evaluate
from linconvert.evaluate.bench import bench
from linconvert.linattn.mixer.recurrent import RecurrentMixer
from linconvert.methods.base import Preconditioner, Rates
from support.numerics import DEVICE, assert_close
from support.runs import assert_same, copy_of, distance, exported, prepared, swapped, trained
from support.tiny import FAMILIES, SHAPE, make_teacher, save_teacher, teacher_config

CPU = torch.device("cpu")
KINDS = ("mamba2", "loglinear-mamba2", "delta")
IDS = torch.randint(3, 259, (2, 64), generator=torch.Generator().manual_seed(0))
NO_WINDOW = {name: getattr(Recipe(), name) for name in SHAPE}


def recurrent(root, to="mamba2", family="llama", layers=3, **settings):
    # A sliding window that is smaller than the state would stay.
    config = {"llama": {"num_hidden_layers": layers}, "mistral": {"sliding_window": None}}.get(family)
    return swapped(root, family, config, to=to, **NO_WINDOW | settings)


def kept_layers(spec):
    return [layer for layer in range(len(spec.layers)) if not spec.mixed_heads(layer)]


@torch.no_grad()
def logits_of(student):
    student.weights.fill(student.model)
    hidden = student.embed(IDS.to(student.device))
    for block in student.blocks:
        hidden = block(hidden, **student.block_kwargs(hidden))
    return student.logits(hidden)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A swapped folder, its recipe, and the folder after all three stages."""
    root = tmp_path_factory.mktemp("recurrent")
    folder, recipe = recurrent(root, tokens=768)
    run.distill(copy_of(folder, root / "finished"), recipe, report=False)
    return folder, recipe, root / "finished"


def test_the_end_to_end_stage_takes_the_rates_of_these_kinds(tmp_path):
    folder, recipe = recurrent(tmp_path, keep_layers=(1,), tokens=1, layerwise_share=0)
    started = prepared(folder, recipe)
    run.train(folder, started)
    weights = started.job.student.state()
    # Adam's first step moves a weight by its rate, and these begin at 0.
    for ending, rate in (("conv1d.bias", 4e-4), ("down_proj.lora_B.weight", 2e-4)):
        moved = max(weight.abs().max().item() for name, weight in weights.items() if name.endswith(ending))
        assert moved == pytest.approx(rate, rel=0.01)


def test_only_the_end_to_end_stage_trains_on_short_sequences(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "CPU_DEFAULTS", schedule.CPU_DEFAULTS._replace(short_steps=True))
    settings = {"lengths": (), "seq_len": 128, "step_tokens": 128, "tokens": 14 * 128, "layerwise_share": 0.5}
    folder, recipe = recurrent(tmp_path, keep_layers=(1,), **settings)
    started, shapes = prepared(folder, recipe), []
    batch = started.job.batches.sampler.batch
    monkeypatch.setattr(started.job.batches.sampler, "batch", lambda *given: shapes.append(given[1:3]) or batch(*given))
    run.train(folder, started)
    assert shapes == 13 * [(128, 1)] + [(64, 2)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_trains_and_the_export_is_what_was_trained(tmp_path, kind):
    folder, recipe = recurrent(tmp_path, kind, tokens=512)
    started = prepared(folder, recipe)
    student = started.job.student
    before = {name: weight.detach().clone() for name, weight in student.added().items()}
    run.train(folder, started)
    assert [stage.name for stage in started.position.schedule.stages] == ["layerwise", "selection", "end to end"]
    assert not [name for name, weight in student.trainable().items() if torch.equal(weight, before[name])]
    run.distill(folder, recipe, report=False)
    assert_close("export", load_student(folder, CPU, torch.float32)(IDS).logits, logits_of(student), 1e-4)
    (kept,) = kept_layers(read_spec(folder))
    stored = [name for name in exported(folder) if "q_proj" in name]
    assert len(stored) == 3 and all(f"layers.{kept}." in name for name in stored)


def test_projections_are_stored_and_loaded_in_the_models_dtype_and_decays_in_float32(tmp_path):
    folder = swap(
        Recipe(str(save_teacher("llama", tmp_path / "teacher", dtype=torch.bfloat16)), to="mamba2"), tmp_path / "out"
    )
    for weights in (load_file(folder / "model.safetensors"), load_student(folder, CPU, torch.bfloat16).state_dict()):
        assert {weight.dtype for name, weight in weights.items() if "_proj" in name} == {torch.bfloat16}
        assert {weight.dtype for name, weight in weights.items() if "A_log" in name} == {torch.float32}


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[] if f in ("gpt2", "qwen3", "mixtral") else pytest.mark.slow) for f in FAMILIES]
)
def test_every_family_converts(tmp_path, family):
    folder, recipe = recurrent(tmp_path, "delta" if family == "qwen3" else "mamba2", family, tokens=256)
    started = prepared(folder, recipe)
    run.train(folder, started)
    run.distill(folder, recipe, report=False)
    assert_close("export", load_student(folder, CPU, torch.float32)(IDS).logits, logits_of(started.job.student), 1e-4)


@pytest.mark.parametrize("kind", ["mamba2", "delta"])
def test_the_calibrated_start_helps_and_training_helps_further(tmp_path, kind):
    folder, recipe = recurrent(tmp_path, kind, layers=2, keep_layers="0%", tokens=8192, step_tokens=256, device=DEVICE)
    started = prepared(folder, replace(recipe, dtype="float32"))
    ids, student = started.job.batches.sampler.batch(999, 64, 4)[0], started.job.student
    expected = make_teacher("llama")(ids).logits.log_softmax(-1)

    def divergence():
        model = load_student(folder, CPU, torch.float32)
        swapped_in = (expected.exp() * (expected - model(ids).logits.log_softmax(-1))).sum(-1).mean()
        model.load_state_dict(student.mixers(), strict=False)
        return swapped_in, (expected.exp() * (expected - model(ids).logits.log_softmax(-1))).sum(-1).mean()

    random, calibrated = divergence()
    run.train(folder, started)
    assert calibrated < 0.8 * random and divergence()[1] < 0.9 * calibrated


@pytest.mark.parametrize("placement", ["resident", "streamed"])
def test_selection_keeps_the_layers_that_the_mixer_serves_worst(tmp_path, monkeypatch, capsys, placement):
    settings = {"keep_layers": "50%", "placement": placement, "layerwise_share": 1, "tokens": 128, "device": DEVICE}
    folder, recipe = recurrent(tmp_path, layers=4, **settings)
    forward = RecurrentMixer.forward
    monkeypatch.setattr(RecurrentMixer, "forward", lambda self, *a: forward(self, *a) * (30 if self.layer % 2 else 1))
    run.distill(folder, recipe, report=False)
    assert kept_layers(read_spec(folder)) == [1, 3] and "Kept layers: 1, 3" in capsys.readouterr().err


@pytest.mark.parametrize("placement", ["resident", "streamed"])
def test_a_run_that_stops_in_each_stage_ends_with_the_same_weights(finished, tmp_path, monkeypatch, placement):
    folder, recipe = copy_of(finished[0], tmp_path / "student"), replace(finished[1], placement=placement)
    recipe = replace(recipe, activation_memory="1kB")
    for stage in range(3):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            stop = lambda *_, step, **values: values and step == 1 and signal.raise_signal(signal.SIGINT)  # noqa: E731
            patch.setattr(loop.Progress, "update", stop)
            run.distill(folder, recipe, report=False)
        assert (resume.read_position(folder).stage, resume.read_position(folder).step) == (stage, 1)
    run.distill(folder, recipe, report=False)
    assert_same(exported(folder), exported(finished[2]))


def test_a_distilled_model_is_evaluated_and_timed(finished, tmp_path):
    folder = copy_of(finished[2], tmp_path / "student")
    report = evaluate(folder, finished[1], quick=True)
    assert 0 < report["student"]["kl"] < 2 and "window" in report
    assert "A converted layer is Mamba-2" in (folder / "README.md").read_text()
    timed = bench(str(folder), (32,), "cpu", out=tmp_path / "bench")["measurements"]
    assert {row["measure"] for row in timed if row["model"] == "mamba2"} == {"prefill", "generate", "decode"}


def test_a_download_is_neither_calibrated_nor_selected_again(finished, tmp_path):
    folder = copy_of(finished[2], tmp_path / "student")
    (folder / ".linconvert").rename(tmp_path / "working files")
    further = run.prepare(folder, finished[1], finished[1].model, run.Processes(CPU))
    stored = {name.removeprefix("base_model.model."): tensor for name, tensor in exported(folder).items()}
    assert_same(further.job.student.state(), {name: stored[name] for name in further.job.student.state()})
    assert "selection" not in [stage.name for stage in further.position.schedule.stages]


@pytest.mark.parametrize(
    ("kind", "typed", "fixed", "to_choose"),
    [
        ("mamba2", None, [], 3),
        ("mamba2", "0%", [], 0),
        ("delta", "none", [], 0),
        ("delta", "3::4", [3, 7], 0),
        ("mamba2", "0, 9", [0, 9], 0),
        ("mamba2", "70 %", [], 7),
        ("gated", None, [], 0),
        ("gated", "10%", [], 1),
    ],
)
def test_keep_layers_is_a_list_a_slice_or_a_percentage(tmp_path, kind, typed, fixed, to_choose):
    recipe = with_settings(Recipe(to=kind), {"keep_layers": typed})
    write_recipe(tmp_path / "recipe.yaml", recipe)
    spec = make_spec(teacher_config("llama", num_hidden_layers=10), kind, recipe.keep_layers)
    assert (kept_layers(spec), layers_to_choose(recipe, spec)) == (fixed, to_choose)
    assert read_recipe(tmp_path / "recipe.yaml") == recipe


@pytest.mark.parametrize(
    ("typed", "message"),
    [("3::0", "such as 3::4"), ("a%", "such as 25%"), ("5::4", "names none"), ("60%", "keeps all 2 layers")],
)
def test_a_wrong_keep_layers_is_named(typed, message):
    with pytest.raises(UserError, match=message):
        recipe = with_settings(Recipe(), {"keep_layers": typed})
        layers_to_choose(recipe, make_spec(teacher_config("llama"), "mamba2", recipe.keep_layers))


def test_a_window_of_zero_points_to_these_kinds(tmp_path, capsys):
    swapped(tmp_path, window=0)
    assert "--to mamba2" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(2, 24, 8), (2, 8, 24)])
def test_orthogonalize_keeps_the_singular_vectors_and_levels_the_values(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-6
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    values = u.mT @ orthogonalize(x) @ vh.mT
    assert_close("off the diagonal", values, values.diagonal(dim1=1, dim2=2).diag_embed(), 1e-4)
    assert (values.diagonal(dim1=1, dim2=2) - 1).abs().max() < 0.35


def test_whitened_muon_is_torchs_muon_on_a_reparametrized_weight_and_skips_what_is_not_finite():
    torch.manual_seed(0)
    whitening = torch.randn(2, 8, 8).tril().to(DEVICE)
    weights = {name: torch.nn.Parameter(torch.zeros(24, 8)) for name in "ab"}
    preconditioners = {"a": Preconditioner(1.0, whitening[0]), "b": Preconditioner(0.25, whitening[1])}
    optimizer = Optimizer(weights, lambda _: "matrix", Rates(9, 9, 9, matrix=0.2), preconditioners, torch.float16)
    optimizer.to(torch.device(DEVICE))
    updates = [torch.zeros(24, 8, device=DEVICE, requires_grad=True) for _ in weights]
    groups = [{"params": [update], "lr": lr} for update, lr in zip(updates, (0.1, 0.025), strict=True)]
    reference = torch.optim.Muon(groups, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for size in (1, torch.nan, 3, torch.inf, 0.1):
        optimizer.zero()
        for weight, update, matrix in zip(weights.values(), updates, whitening, strict=True):
            gradient = size * torch.randn(24, 8, device=DEVICE)
            weight.grad += gradient * optimizer.scale
            (update.grad,) = torch.autograd.grad(update @ matrix, update, gradient)
        if not optimizer.step(0.5, torch.ones(1, device=DEVICE)):
            reference.step()
        for weight, update, matrix in zip(weights.values(), updates, whitening, strict=True):
            # torch's Muon iterates in bfloat16.
            assert_close("weight", weight, update @ matrix, 0.06)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_graphs_and_streaming_give_the_eager_weights(tmp_path, capsys, kind):
    folder, recipe = recurrent(tmp_path, kind, lengths=(32, 64), tokens=2048, device="cuda", dtype="float32")
    eager = trained(folder, recipe, cuda_graphs=False)
    for settings in ({}, {"placement": "streamed"}):
        assert distance(trained(folder, recipe, **settings), eager, dict.fromkeys(eager, 0)) < 1e-2
    assert "without CUDA graphs" not in capsys.readouterr().err
