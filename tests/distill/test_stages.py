import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from linconvert.common.errors import UserError
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.folder import is_finished
from linconvert.convert.load import load_student, read_spec
from linconvert.convert.stack import Stack
from linconvert.distill import calibration, resume, run, schedule
from linconvert.distill.memory import Checkpointing, MicroBatchConfig
from linconvert.distill.plan import TrainingPlan
from linconvert.distill.stages import end_to_end, layerwise
from linconvert.distill.student import Student
from linconvert.linattn.mixer.hybrid import Mixer
from support.numerics import DEVICE, assert_close
from support.runs import assert_same, copy_of, distance, exported, prepared, swapped, trained
from support.tiny import FAMILIES, make_teacher

CPU = torch.device("cpu")
IDS = torch.randint(3, 259, (2, 64), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder, its recipe, and the weights before and after a plain run."""
    folder, recipe = swapped(tmp_path_factory.mktemp("tiny"), lengths=(32, 64))
    return folder, recipe, prepared(folder, recipe).job.student.state(), trained(folder, recipe)


def logits_of(student, teacher=False):
    student.weights.fill(student.model)
    hidden = student.embed(IDS)
    for layer, block in enumerate(student.blocks):
        with student.as_teacher(layer) if teacher else torch.no_grad():
            hidden = block(hidden, **student.block_kwargs(hidden))
    return student.logits(hidden)


def losses_of(folder, stage, key="loss"):
    records = map(json.loads, (folder / ".linconvert/metrics.jsonl").read_text().splitlines())
    return [record[key] for record in records if record["stage"] == stage and key in record]


# Those that differ in how blocks, embeddings, projections or logits are wired.
DISTINCT = ("llama", "gpt2", "gpt_neox", "gemma2", "granite", "phi3", "mixtral")


@pytest.mark.parametrize("family", [pytest.param(f, marks=[] if f in DISTINCT else pytest.mark.slow) for f in FAMILIES])
def test_every_family_trains_against_its_true_teacher_and_exports_what_it_trained(tmp_path, monkeypatch, family):
    monkeypatch.setitem(schedule.BUDGET_STEPS, "cpu", 1)
    folder, recipe = swapped(tmp_path, family, tokens=256, budgets="learned")
    started = prepared(folder, recipe)
    run.train(folder, started)
    student = started.job.student
    assert all(tensor.any() for name, tensor in student.state().items() if "lora_B" in name)
    assert_close("teacher", logits_of(student, teacher=True), make_teacher(family)(IDS).logits, 1e-5)
    run.distill(folder, recipe, report=False)
    # The merge rounds differently, which can flip a held token's code.
    assert_close("export", load_student(folder, CPU, torch.float32)(IDS).logits, logits_of(student), 5e-4)


@pytest.mark.parametrize("kind", ["gated", "loglinear"])
def test_both_stages_learn_and_the_run_ends_with_its_report(tmp_path, capsys, kind):
    folder, recipe = swapped(tmp_path, to=kind, tokens=8192, step_tokens=256, device=DEVICE, budgets="learned")
    expected = make_teacher("llama")(IDS).logits.log_softmax(-1)

    def divergence():
        actual = load_student(folder, CPU, torch.float32)(IDS).logits.log_softmax(-1)
        return (expected.exp() * (expected - actual)).sum(-1).mean()

    before = divergence()
    run.distill(folder, recipe)
    assert divergence() < 0.7 * before
    errors = losses_of(folder, "layerwise")
    assert sum(errors[len(errors) // 2 :]) < 0.95 * sum(errors[: len(errors) // 2])
    assert "erplexity" in capsys.readouterr().out
    assert is_finished(folder) and resume.read_position(folder) is None


@pytest.mark.parametrize("settings", [{"window": 0}, {"hold": 0}, {"decay": "key", "hold_bits": 16}])
def test_every_shape_of_mixer_trains_all_its_parts(tmp_path, settings):
    folder, recipe = swapped(tmp_path, tokens=512, device=DEVICE, **settings)
    before, after = prepared(folder, recipe).job.student.state(), trained(folder, recipe)
    assert [name for name in before if torch.equal(before[name], after[name])] == []


def test_a_teacher_with_huge_queries_is_not_wrecked(tmp_path, monkeypatch):
    """As in Pythia's last layers: one dimension of the queries is huge, and the keys hardly vary along it."""
    teacher = make_teacher("gpt_neox")
    projection = teacher.gpt_neox.layers[1].attention.query_key_value.requires_grad_(False)
    projection.bias.view(4, 3, 16)[:, 0, -1] = 3000
    projection.weight.view(4, 3, 16, 64)[:, 1, -1] /= 3000
    monkeypatch.setattr("support.tiny.make_teacher", lambda *_: teacher)
    # Such queries would also magnify the rounding of quantised keys, which no rate can help.
    folder, recipe = swapped(tmp_path, "gpt_neox", layerwise_share=1, hold_bits=16)
    trained(folder, recipe)
    monkeypatch.setattr(calibration, "USUAL", calibration.Sizes(*[torch.inf] * 3))
    trained(folder, recipe)
    errors = losses_of(folder, "layerwise")
    damped, undamped = errors[:8], errors[8:]
    assert damped[-1] < 0.7 * damped[0] and sum(damped[1:]) < 0.9 * sum(undamped[1:])


def test_fp16_learns_what_float32_does(tmp_path):
    folder, recipe = swapped(tmp_path, device=DEVICE, dtype="float32")
    before, expected = prepared(folder, recipe).job.student.state(), trained(folder, recipe)
    assert distance(trained(folder, recipe, dtype="float16"), expected, before) < 0.3


def test_the_shipped_adapters_load_in_peft_and_give_the_merged_weights(tiny, tmp_path):
    folder = copy_of(tiny[0], tmp_path / "student")
    run.distill(folder, tiny[1], report=False)
    teacher = AutoModelForCausalLM.from_pretrained(tiny[1].model)
    name = "model.layers.1.self_attn.q_proj.weight"
    original = teacher.state_dict()[name].clone()
    merged = PeftModel.from_pretrained(teacher, folder / "adapters").merge_and_unload().state_dict()[name]
    assert_close("change", exported(folder)[name] - original, merged - original, 1e-3)


@pytest.mark.parametrize("activation_memory", ["4GB", "100kB", "1kB"])
def test_streaming_gives_the_resident_weights_with_one_block_at_a_time(tiny, monkeypatch, activation_memory):
    folder, recipe, _, expected = tiny
    loaded, buffers, teach = set(), set(), layerwise.Layerwise._run_student

    def watching(self, *arguments):
        loaded.add(sum(not block.mlp.up_proj.weight.is_meta for block in self.student.blocks))
        buffers.add(self._buffer.nbytes)
        return teach(self, *arguments)

    monkeypatch.setattr(layerwise.Layerwise, "_run_student", watching)
    assert_same(trained(folder, recipe, placement="streamed", activation_memory=activation_memory), expected)
    step = 128 * 64 * 4
    assert loaded == {1} and buffers == {{"4GB": 4 * step, "100kB": 99_840, "1kB": step}[activation_memory]}


@pytest.mark.parametrize("keep_layers", [(0,), (1,), (2,)])
def test_streaming_passes_over_kept_layers(tmp_path, keep_layers):
    folder, recipe = swapped(tmp_path, config={"num_hidden_layers": 3}, keep_layers=keep_layers, tokens=512)
    assert_same(trained(folder, recipe, placement="streamed"), trained(folder, recipe))


def test_running_out_of_memory_shrinks_the_micro_batch_then_recomputes_then_offloads(tiny, monkeypatch):
    folder, recipe, before, expected = tiny
    tried, teach, backward = [], Student.run_teacher, end_to_end.backward_kl

    def small_run_teacher(self, layer, hidden, kwargs):
        if layer == 1 and len(hidden) > 1:
            raise torch.OutOfMemoryError
        return teach(self, layer, hidden, kwargs)

    def relieved(block, hidden, checkpointing, original=end_to_end._checkpointed):
        tried.append((*hidden.shape[:2], checkpointing))
        return original(block, hidden, checkpointing)

    def small_backward(*arguments):
        losses = backward(*arguments)
        if tried[-1][2] != Checkpointing.OFFLOAD:
            raise torch.OutOfMemoryError
        return losses

    monkeypatch.setattr(Student, "run_teacher", small_run_teacher)
    monkeypatch.setattr(end_to_end, "_checkpointed", relieved)
    monkeypatch.setattr(end_to_end, "backward_kl", small_backward)
    monkeypatch.setattr("gc.collect", lambda: 0)
    assert distance(trained(folder, recipe), expected, before) < 1e-3
    assert list(dict.fromkeys(tried))[:5] == [(4, 32, 0), (2, 32, 0), (1, 32, 0), (1, 32, 1), (1, 32, 2)]


@pytest.mark.parametrize(
    ("owner", "name", "budgets", "advice"),
    [
        (layerwise, "relative_error", "equal", "--placement streamed"),
        (end_to_end, "backward_kl", "learned", "--budgets equal"),
        (end_to_end, "backward_kl", "equal", "--layerwise-share 1"),
    ],
)
def test_running_out_of_memory_for_good_names_a_flag(tiny, monkeypatch, owner, name, budgets, advice):
    monkeypatch.setattr(owner, name, lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match=f"ran out of memory.*{advice}"):
        trained(*tiny[:2], budgets=budgets)


@pytest.mark.parametrize("stage", ["layerwise", "end to end"])
def test_a_loss_that_is_not_finite_never_reaches_the_weights(tiny, monkeypatch, capsys, stage):
    folder, recipe, before, _ = tiny
    recipe = replace(recipe, layerwise_share=float(stage == "layerwise"), restart=True)
    calls, embed = iter(range(100)), Stack.embed
    monkeypatch.setattr(Stack, "embed", lambda *args: embed(*args) * (torch.nan if next(calls) == 4 else 1))
    assert all(tensor.isfinite().all() for tensor in trained(folder, recipe).values())
    assert f"Skipped 1 of the {stage} steps up to 3" in capsys.readouterr().err

    monkeypatch.setattr(Stack, "embed", lambda *args: embed(*args) * torch.nan)
    started = prepared(folder, recipe)
    with pytest.raises(UserError, match="not finite for 8 steps in a row"):
        run.train(folder, started)
    unfitted = {name: torch.zeros_like(center) for name, center in before.items() if "quantizer" in name}
    assert_same(started.job.student.state(), before | unfitted)


@pytest.mark.parametrize("placement", ["resident", "streamed"])
def test_selection_keeps_the_heads_that_the_mixer_serves_worst(tmp_path, monkeypatch, placement):
    folder, recipe = swapped(tmp_path, "gpt_neox", keep=0.25, placement=placement, device=DEVICE, tokens=2048)
    forward = Mixer.forward

    def spoiled(self, *arguments):
        harm = [8.0 if (self.layer, head) in [(0, 2), (1, 1)] else 1.0 for head in self.spec.mixed_heads(self.layer)]
        return torch.stack([o * n for o, n in zip(forward(self, *arguments).unbind(1), harm, strict=True)], 1)

    monkeypatch.setattr(Mixer, "forward", spoiled)
    run.distill(folder, recipe, report=False)
    assert [layer.kept for layer in read_spec(folder).layers] == [(2,), (1,)]
    assert Checkpoint(folder).layouts["gpt_neox.layers.0.attention.mixer.priority.weight"].shape[0] == 3
    assert "selection" not in [stage.name for stage in prepared(folder, recipe).position.schedule.stages]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gated", "loglinear"])
def test_cuda_graphs_give_the_eager_weights(tmp_path, monkeypatch, capsys, kind):
    """With a dense cache. test_budgets.py has the ragged one."""
    settings = {"lengths": (32, 64), "tokens": 2048, "keep": 0.25, "device": "cuda", "dtype": "float32"}
    folder, recipe = swapped(tmp_path, to=kind, hold_bits=16, **settings)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    graphed = trained(folder, recipe)
    assert "without CUDA graphs" not in capsys.readouterr().err and len(replays) == 6 + 14 + 6
    eager = trained(folder, recipe, cuda_graphs=False)
    assert distance(graphed, eager, dict.fromkeys(eager, 0)) < 1e-3


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_runs_eagerly_after_a_warning(tmp_path, monkeypatch, capsys):
    folder, recipe = swapped(tmp_path, lengths=(32, 64), layerwise_share=1, device="cuda", dtype="float32")
    before, expected = prepared(folder, recipe).job.student.state(), trained(folder, recipe, cuda_graphs=False)
    error = layerwise.relative_error
    monkeypatch.setattr(layerwise, "relative_error", lambda a, b, w: error(a, b, w) * b.new_ones(()).item())
    assert distance(trained(folder, recipe), expected, before) < 1e-2
    assert capsys.readouterr().err.count("without CUDA graphs") == 1


@pytest.mark.gpu
def test_streaming_and_offloading_on_a_gpu_give_the_resident_weights(tmp_path, monkeypatch):
    folder, recipe = swapped(tmp_path, lengths=(32, 64), device="cuda", dtype="float32")
    before, expected = prepared(folder, recipe).job.student.state(), trained(folder, recipe)
    monkeypatch.setattr(TrainingPlan, "full_model_config", lambda *_: MicroBatchConfig(1, Checkpointing.OFFLOAD))
    assert distance(trained(folder, recipe, placement="streamed", activation_memory="100kB"), expected, before) < 1e-2
