"""--budgets learned and --hold-bits in distillation."""

import signal
from dataclasses import replace

import pytest
import torch

from linconvert.common.errors import UserError
from linconvert.convert.families import make_spec
from linconvert.convert.load import load_student, read_mixers, read_spec
from linconvert.distill import loop, resume, run
from linconvert.distill.losses import kl_with_fisher_sample, weighted_kl
from linconvert.distill.memory import Checkpointing, MicroBatchConfig
from linconvert.distill.plan import TrainingPlan, check_plan
from linconvert.distill.stages.budgets import BudgetSelection
from linconvert.linattn.mixer import make_mixer
from linconvert.linattn.modeling.cache import cache_bytes
from linconvert.methods import get_method
from linconvert.methods.base import TeacherSample
from linconvert.methods.hybrid.budgets import MOST_CACHED, greedy, ladder
from support.mixers import small_spec
from support.numerics import DEVICE, assert_close
from support.runs import assert_same, copy_of, distance, exported, prepared, swapped, trained
from support.tiny import SHAPE, teacher_config

CPU = torch.device("cpu")
SPEC = make_spec(teacher_config("llama"), **SHAPE)
LEARNED = {"budgets": "learned", "hold": 8, "lengths": (32, 64), "tokens": 256, "step_tokens": 64}


def all_holds(spec):
    return [hold for layer in range(len(spec.layers)) for hold in spec.holds(layer)]


@pytest.mark.parametrize("hold", [2, 3, 64, 384, 704, 1000, 1334, 4000])
def test_the_ladder_is_short_and_has_a_floor_and_the_mean(hold):
    sizes = ladder(replace(SPEC, hold=hold), 8192)
    assert len(sizes) <= 5 and hold in sizes
    assert max(1, hold // 4) == sizes[0] < hold < sizes[-1] <= MOST_CACHED - SPEC.window - SPEC.sinks


def test_the_ladder_ends_where_the_text_does():
    assert ladder(replace(SPEC, hold=8), 64) == (2, 8, 16, 32, 54)
    assert [get_method("gated").budgets(replace(SPEC, hold=hold), 64) for hold in (54, 0)] == [None, None]


def test_tokens_go_where_they_save_most_even_if_the_first_ones_save_nothing():
    costs = torch.tensor([[9.0, 9.1, 0.0], [1.0, 0.1, 0.0], [0.5, 0.1, 0.0], [0.0, 0.0, 0.0]])
    assert greedy(costs, torch.tensor([1, 4, 10]), 4).tolist() == [10, 4, 1, 1]
    assert greedy(costs, torch.tensor([1, 4, 10]), 10).tolist() == [10, 10, 10, 1]


def test_a_sliding_layer_gets_no_more_than_its_reach_and_kept_heads_give_up_nothing():
    sliding, full = SPEC.layers
    spec = replace(SPEC, hold=16, layers=(replace(sliding, reach=20), replace(full, kept=(0,))))
    costs = torch.tensor([[100.0], [100.0], [1.0]]) * torch.linspace(1, 0, 5)
    assert all_holds(get_method("gated").budgets(spec, 512).choose(costs)) == [16, 16, 16]


def test_the_noise_has_the_hessian_of_the_kl():
    logits = torch.tensor([1.0, 0.0, -1.0]).expand(20_000, -1)
    _, sample = kl_with_fisher_sample(torch.Generator().manual_seed(0), logits, logits, torch.full((20_000,), 4.0))
    hessian = torch.autograd.functional.hessian(lambda x: x.logsumexp(0), logits[0])
    assert_close("covariance", sample.T @ sample / len(sample), 4 * hessian, 0.03)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A swapped folder, its recipe, and a copy after a run through all four stages."""
    root = tmp_path_factory.mktemp("learned")
    folder, recipe = swapped(root, "gpt_neox", keep=0.125, **LEARNED)
    run.distill(copy_of(folder, root / "finished"), recipe, report=False)
    return folder, recipe, root / "finished"


def measuring(folder, recipe):
    job = prepared(folder, replace(recipe, keep=0, restart=True)).job
    return BudgetSelection(job, next(stage for stage in job.plan.schedule.stages if stage.name == "budgets"))


def test_the_estimate_is_the_kl_that_a_small_budget_really_costs(tmp_path):
    folder, recipe = swapped(tmp_path, **LEARNED | {"step_tokens": 1024})
    stage = measuring(folder, recipe)
    student, variants = stage.student, stage._budgets.variants
    batch = stage.job.batches.get(stage.stage, 0)
    for step in range(2):
        stage.advance(range(step, step + 1), print)

    def final(spec):
        student.follow(spec)
        hidden = student.embed(batch.inputs)
        for block in student.blocks:
            hidden = block(hidden, **student.block_kwargs(hidden))
        return hidden

    whole = final(variants[-1])
    for row, (layer, holds) in enumerate([(0, (2, 54)), (0, (54, 2)), (1, (2, 54)), (1, (54, 2))]):
        cut = final(variants[-1].holding({layer: holds}))
        actual = weighted_kl(cut, whole, batch.token_weights, student.logits, student.config.vocab_size)
        assert float(stage.state()["costs"][row, 0] / 2) == pytest.approx(float(actual), rel=0.35)


def test_checkpointing_and_streaming_measure_the_same(learned, monkeypatch):
    def costs(**settings):
        stage = measuring(learned[0], replace(learned[1], device=DEVICE, dtype="float32", **settings))
        stage.advance(range(1), print)
        return stage.state()["costs"]

    expected = costs()
    monkeypatch.setattr(TrainingPlan, "full_model_config", lambda *_: MicroBatchConfig(1, Checkpointing.OFFLOAD))
    assert_close("costs", costs(placement="streamed"), expected, 1e-3)
    assert expected[:, 0].all() and not expected[:, -1].any()


def test_the_export_has_uneven_budgets_in_no_more_bytes(learned):
    before, after = read_spec(learned[0]), read_spec(learned[2])
    holds, kept = all_holds(after), {i: layer.kept for i, layer in enumerate(after.layers)}
    assert len(holds) == 7 and len(set(holds)) > 1 and set(holds) <= set(ladder(before, 64))
    assert cache_bytes(after, 64, torch.float32) <= cache_bytes(before.keeping(kept), 64, torch.float32)
    assert f"{min(holds)} to {max(holds)} per KV head" in (learned[2] / "README.md").read_text()
    model, ids = load_student(learned[2], CPU, torch.float32), torch.arange(3, 63)[None]
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 62)


@pytest.mark.parametrize("stage", ["budgets", "end to end"])
def test_a_stopped_run_resumes_with_its_measurements_and_its_budgets(learned, tmp_path, monkeypatch, stage):
    folder, recipe = copy_of(learned[0], tmp_path / "student"), learned[1]

    def stop(progress, *_, step, **__):
        if (progress.stage, step) == (stage, 1):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Progress, "update", stop)
        run.distill(folder, recipe, report=False)
    position = resume.read_position(folder)
    assert (position.schedule.stages[position.stage].name, position.step) == (stage, 1)
    with pytest.raises(UserError, match="budgets was learned and is now equal"):
        run.distill(folder, replace(recipe, budgets="equal"))
    run.distill(folder, recipe, report=False)
    assert read_spec(folder) == read_spec(learned[2])
    assert_same(exported(folder), exported(learned[2]))


@pytest.mark.slow
def test_without_the_end_to_end_stage_the_layers_train_again_with_their_budgets(learned):
    folder, recipe = learned[0], replace(learned[1], layerwise_share=1, keep=0, restart=True)
    stages = prepared(folder, recipe).position.schedule.stages
    assert [(stage.name, stage.steps) for stage in stages] == [("layerwise", 2), ("budgets", 8), ("layerwise", 2)]
    assert_same(trained(folder, recipe, placement="streamed"), trained(folder, recipe))


def test_the_quantizer_is_fitted_on_a_text_no_longer_than_the_sinks():
    mixer, k = make_mixer(small_spec(sinks=20, hold_bits=4), 0), torch.full((1, 20, 2, 16), 3.0)
    get_method("gated").calibrate(mixer, TeacherSample(None, None, k, -k, None))
    assert mixer.quantizer.center.unique().tolist() == [-3, 3]


def test_distilling_further_keeps_the_budgets_and_the_quantizer(learned, tmp_path):
    folder = copy_of(learned[2], tmp_path / "student")
    with pytest.raises(UserError, match="budgets are learned"):
        prepared(folder, replace(learned[1], budgets="equal"))
    further = prepared(folder, replace(learned[1], seed=1))
    assert [stage.name for stage in further.position.schedule.stages] == ["layerwise", "end to end"]
    run.train(folder, further)
    student = further.job.student
    centers = {name: tensor for name, tensor in read_mixers(folder).items() if "quantizer" in name}
    assert len(centers) == 2 and all(center.all() for center in centers.values())
    assert_same({name: student.state()[name] for name in centers}, centers)
    assert student.spec == read_spec(folder)


@pytest.mark.parametrize(("kind", "shape"), [("mamba2", {}), ("gated", {"hold": 0}), ("gated", {"hold": 60})])
def test_learned_budgets_are_left_out_where_there_is_no_choice(learned, kind, shape):
    config = teacher_config("llama")
    spec = make_spec(config, kind, **(SHAPE | shape if shape else {}))
    stages = check_plan(replace(learned[1], keep=0), config, spec).schedule.stages
    assert "budgets" not in [stage.name for stage in stages]


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_budgets_train_in_cuda_graphs_as_they_do_eagerly(tmp_path, capsys, bits):
    folder, recipe = swapped(tmp_path, device="cuda", dtype="float32", hold_bits=bits, **LEARNED | {"tokens": 2048})
    graphed = trained(folder, recipe)
    messages = capsys.readouterr().err
    assert "without CUDA graphs" not in messages and "KV heads by held tokens" in messages
    eager = trained(folder, recipe, cuda_graphs=False)
    assert distance(graphed, eager, dict.fromkeys(eager, 0)) < 1e-2
