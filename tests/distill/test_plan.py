import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from linconvert.common.errors import UserError
from linconvert.convert.families import make_spec
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import student_spec
from linconvert.distill import plan
from linconvert.distill.dry_run import estimate
from linconvert.distill.memory import Checkpointing
from linconvert.distill.resume import History
from linconvert.distill.schedule import Schedule, Stage, step_shapes
from support.tiny import SHAPE, teacher_config

LLAMA_3_8B = LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192, dtype="bfloat16"
)
LLAMA_3_70B = LlamaConfig.from_dict(
    LLAMA_3_8B.to_dict()
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80}
)
SPEC = student_spec(LLAMA_3_8B, Recipe())


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Plans Llama-3-8B for a GPU of so many GB, in a `host` of so many."""

    def make(gigabytes, processes=1, config=LLAMA_3_8B, host=256, schedule=None, **settings):
        monkeypatch.setenv("WORLD_SIZE", str(processes))
        monkeypatch.setattr(plan, "host_memory", lambda: host * 10**9)
        recipe, room = Recipe(dtype="bfloat16", **settings), int(gigabytes * 10**9)
        spec = student_spec(config, recipe)
        return plan.make_plan(recipe, config, spec, torch.device("cuda"), room, History(), schedule)

    return make


def names(made):
    return [stage.name for stage in made.schedule.stages]


def test_a_large_gpu_holds_everything(on_a_gpu):
    made = on_a_gpu(80, keep=0.1)
    assert names(made) == ["layerwise", "selection", "budgets", "end to end"]
    assert not made.streamed and made.placement == "resident" and not made.notes
    assert [stage.first for stage in made.schedule.stages] == [0, 313, 393, 425]
    assert made.schedule.tokens(313) == pytest.approx(1.6e6, rel=0.01)
    assert made.footprint.parameters == 8_030_261_248


def test_budgets_are_measured_on_the_longest_sequences_and_plan_for_the_largest(on_a_gpu):
    made, equal = on_a_gpu(80), on_a_gpu(80, budgets="equal")
    assert names(equal) == ["layerwise", "end to end"]
    assert made.schedule.total_tokens - equal.schedule.total_tokens == 32 * 8192
    assert 1 < made.footprint.attention / equal.footprint.attention < 1.5


def test_blocks_are_not_sharded_before_a_layerwise_stage(on_a_gpu):
    made = on_a_gpu(80, processes=2, placement="sharded", layerwise_share=1)
    assert names(made) == ["layerwise", "budgets", "layerwise"] and made.placement == "streamed"


def test_24_gb_runs_both_stages_with_checkpointing(on_a_gpu):
    made = on_a_gpu(24)
    assert names(made) == ["layerwise", "budgets", "end to end"] and made.placement == "resident"
    assert made.full_model_config(2, 2048).checkpointing >= Checkpointing.RECOMPUTE
    assert all(made.peak(stage) < 24e9 for stage in made.schedule.stages)


def test_12_gb_streams_and_says_that_it_does_without_the_second_stage(on_a_gpu):
    made = on_a_gpu(12)
    assert names(made) == ["layerwise", "budgets", "layerwise"] and made.streamed and made.schedule.total_tokens >= 4e6
    assert "does without it" in made.describe()[-1]
    assert max(map(made.peak, made.schedule.stages)) < 12e9
    assert made.buffer_tokens(made.schedule.stages[0]) * 4096 * 2 <= 4e9


def test_budgets_are_left_out_where_their_stage_would_not_fit_the_gpu(on_a_gpu):
    assert "budgets" in names(on_a_gpu(24, config=LLAMA_3_70B))
    made = on_a_gpu(15, config=LLAMA_3_70B)
    assert names(made) == ["layerwise"] and made.peak(made.schedule.stages[0]) < 15e9
    assert made.schedule == on_a_gpu(15, config=LLAMA_3_70B, budgets="equal").schedule
    assert made.describe()[-1].startswith("Learning budgets would need about 16.5 GB, so all heads keep equal budgets.")
    assert on_a_gpu(15, config=LLAMA_3_70B, schedule=made.schedule).footprint == made.footprint


def test_budgets_are_left_out_where_the_blocks_inputs_would_not_fit_the_host(on_a_gpu):
    made = on_a_gpu(24, config=LLAMA_3_70B, host=16)
    assert names(made) == ["layerwise"] and "GB of host memory, so all heads" in made.describe()[-1]
    # A larger GPU keeps them itself.
    assert "budgets" in names(on_a_gpu(48, config=LLAMA_3_70B, host=16))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"seq_len": 836}, "Sequences of 836 tokens are too short to tell budgets apart (a head caches 836)"),
        ({"hold": 3964}, "Learned budgets end at 4,096 cached tokens and each head already has 4,096"),
        ({"hold": 5000, "seq_len": 512}, "Learned budgets end at 4,096 cached tokens and each head already has 5,132"),
        ({"hold": 1, "to": "loglinear"}, "No head can hold fewer than one token"),
    ],
)
def test_the_plan_says_why_there_are_no_budgets_to_choose_from(on_a_gpu, settings, cause):
    made = on_a_gpu(80, **settings)
    assert "budgets" not in names(made)
    assert made.describe()[1 + len(names(made)) :] == [f"{cause}, so all heads keep equal budgets."]
    assert not on_a_gpu(80, **settings, budgets="equal").notes


@pytest.mark.parametrize("settings", [{"hold": 0}, {"window": 0}, {"to": "mamba2"}, {"to": "delta"}], ids=str)
def test_a_plan_without_held_tokens_says_nothing_of_budgets(on_a_gpu, settings):
    assert "budgets" not in "".join(on_a_gpu(80, seq_len=512, **settings).describe())


def test_budgets_that_can_be_or_have_been_learned_need_no_note(on_a_gpu):
    made = on_a_gpu(80, seq_len=837)
    assert "budgets" in names(made) and not made.notes
    learned = SPEC.holding({0: (176, 1232) * 4})
    recipe = Recipe(dtype="bfloat16", seq_len=512)
    assert not plan.make_plan(recipe, LLAMA_3_8B, learned, torch.device("cuda"), 80 * 10**9, History()).notes


def test_on_a_cpu_offloading_makes_no_room_for_budgets():
    def planned(room):
        recipe = Recipe(dtype="bfloat16", placement="streamed")
        return plan.make_plan(recipe, LLAMA_3_8B, SPEC, torch.device("cpu"), room, History())

    roomy = planned(10**11)
    kept, offloaded = (roomy.footprint.end_to_end(2048, mode, 1) for mode in list(Checkpointing)[1:])
    assert "budgets" in names(planned(kept)) and "budgets" not in names(planned(offloaded))


def test_budgets_never_cost_the_end_to_end_stage(on_a_gpu):
    needed = on_a_gpu(80, budgets="equal").footprint.end_to_end(8192, Checkpointing.OFFLOAD, 32)
    made = on_a_gpu(needed / 1e9 + 0.001)
    assert names(made) == ["layerwise", "end to end"] and "no room for the end-to-end stage" in made.describe()[-1]


@pytest.mark.parametrize("kind", ["mamba2", "delta"])
def test_recurrent_layers_take_all_stages_on_80_gb_and_go_layer_by_layer_on_24(on_a_gpu, kind):
    large, small = on_a_gpu(80, to=kind), on_a_gpu(24, to=kind)
    assert names(large) == ["layerwise", "selection", "end to end"] and large.placement == "resident"
    assert names(small) == ["layerwise", "selection"] and small.streamed and small.layers_to_keep == 8
    for made in (large, small):
        assert all(made.peak(stage) < made.capacity for stage in made.schedule.stages)
        assert made.schedule.total_tokens <= 20e6


def test_every_seventh_end_to_end_step_of_recurrent_layers_takes_short_sequences(on_a_gpu):
    schedule = on_a_gpu(80, processes=2, to="mamba2").schedule
    layerwise, *_, end_to_end = schedule.stages
    assert schedule.of(layerwise).shapes == ((2, 4096), (4, 2048))
    assert schedule.of(end_to_end).shapes == (*3 * schedule.shapes, (128, 64))
    assert Schedule.from_dict(json.loads(json.dumps(asdict(schedule)))) == schedule
    for settings in ({}, {"to": "mamba2", "lengths": (4096,)}):
        other = on_a_gpu(80, **settings).schedule
        assert other.of(other.stages[-1]).shapes == other.shapes


@pytest.mark.parametrize("gigabytes", [80, 85, 140])
def test_short_sequences_pass_in_as_many_tokens_at_once_as_the_shortest_usual_ones(on_a_gpu, gigabytes):
    made = on_a_gpu(gigabytes, to="mamba2")
    usual = made.full_model_config(4, 2048)
    assert made.full_model_config(128, 64) == usual._replace(batch_size=32 * usual.batch_size)


@pytest.mark.parametrize("settings", [{}, {"step_tokens": 2048}, {"seq_len": 5000}, {"seq_len": 100}], ids=str)
def test_short_steps_count_towards_the_tokens(on_a_gpu, settings):
    schedule = on_a_gpu(140, to="mamba2", tokens=2_000_000, **settings).schedule
    assert 1_000_000 <= schedule.stage_tokens(schedule.stages[-1]) < 1_010_000


def test_several_small_gpus_shard_the_model(on_a_gpu):
    made = on_a_gpu(12, processes=8)
    assert names(made) == ["layerwise", "budgets", "end to end"] and made.placement == "sharded"
    assert {rows for rows, _ in made.schedule.shapes} == {8}


def test_a_resumed_run_must_be_shared_evenly(on_a_gpu, monkeypatch):
    schedule = on_a_gpu(80, processes=2).schedule
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(UserError, match="2 sequences, which 3 processes cannot share"):
        plan.make_plan(Recipe(), LLAMA_3_8B, SPEC, torch.device("cpu"), 10**12, History(), schedule)


@pytest.mark.parametrize(
    ("device", "context", "settings", "lengths"),
    [
        ("cuda", 131072, {}, [4096, 8192, 4096, 2048]),
        ("cuda", 131072, {"seq_len": 16384}, [4096, 8192, 4096, 16384, 4096, 8192, 4096, 2048]),
        ("cuda", 4096, {}, [4096, 2048]),
        ("cuda", 1024, {}, [1024]),
        ("cuda", 8192, {"seq_len": 3000}, [3000]),
        ("cuda", 8192, {"lengths": (512, 1024)}, [512, 1024]),
        ("cpu", 8192, {}, [2048]),
    ],
)
def test_lengths_are_mixed_up_to_the_teachers_context(device, context, settings, lengths):
    shapes = step_shapes(Recipe(**settings), replace(SPEC, context=context), device, 1)
    assert [length for _, length in shapes] == lengths


def test_sequences_outgrow_a_large_window():
    assert step_shapes(Recipe(), replace(SPEC, window=1536), "cpu", 1) == ((1, 4096),)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": 1024}, "reads at most 512 tokens.*--seq-len"),
        ({"lengths": (16, 64)}, "nothing to learn"),
        ({"keep": 0.9}, "would keep all 4 KV heads"),
        ({"max_memory": "24"}, "--max-memory.*such as 24GB"),
        ({"activation_memory": "lots"}, "--activation-memory"),
        ({"placement": "sharded"}, "needs several processes"),
    ],
)
def test_settings_that_cannot_work_are_refused_from_the_config(settings, message):
    config = teacher_config("llama")
    with pytest.raises(UserError, match=message):
        plan.check_plan(Recipe(device="cpu", **settings), config, make_spec(config, **SHAPE | {"window": 16}))


def test_whole_kept_layers_are_outside_the_share_and_chosen_heads_inside_it():
    spec = make_spec(LLAMA_3_8B, keep_layers=(0, 1))
    assert plan.heads_to_choose(Recipe(keep=0.1, keep_layers=(0, 1)), spec) == 24
    assert plan.heads_to_choose(Recipe(keep=0.1, keep_layers=(0, 1)), spec.keeping({5: (1, 2)})) == 22


def test_the_rate_warms_up_holds_and_falls():
    rates = [Stage("layerwise", 0, 100).rate(step) for step in (0, 4, 50, 75, 99)]
    assert rates == pytest.approx([0.2, 1, 1, 0.5, 0.02])


def test_a_dry_run_needs_only_the_config_and_writes_nothing(tmp_path):
    printed = str(estimate(Recipe(device="cpu"), LLAMA_3_8B, SPEC, tmp_path / "out"))
    for part in ("Parameters: 8B", "at 131,072 tokens: 17.2 GB -> ", "Disk: 16.3 GB", "layerwise: 12 steps", "Time: "):
        assert part in printed
    assert not list(tmp_path.iterdir())


def test_a_dry_run_plans_for_a_gpu_that_is_not_here(tmp_path):
    def planned(**settings):
        recipe = Recipe(device="cuda:99", tokens=4_000_000, budgets="equal", **settings)
        return estimate(recipe, LLAMA_3_8B, SPEC, tmp_path)

    small, large = planned(max_memory="12GB"), planned(max_memory="80GB", layerwise_share=1)
    assert "cuda in bfloat16 with Triton kernels" in str(small)
    assert "blocks streamed" in str(small)
    assert max(small.peak_memory.values()) < 12e9 < large.peak_memory["layerwise"]
    # The layerwise speeds on an H100 that the estimate was fitted to.
    assert (4e6 / large.seconds, 4e6 / small.seconds) == pytest.approx((19_800, 11_400), rel=0.15)
    with pytest.raises(UserError, match="--max-memory"):
        planned()


@pytest.mark.slow
def test_the_scale_benchmark_runs_on_tiny_shapes(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/scale.py"
    command = [sys.executable, script, "--tiny", "--work", tmp_path, "resident", "24gb"]
    assert "completed export and report" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
