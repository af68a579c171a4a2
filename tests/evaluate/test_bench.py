import copy
import json
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from linconvert import api
from linconvert.common.errors import UserError
from linconvert.convert.families import make_spec
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.data.teacher.cache import static_decoding
from linconvert.evaluate.bench import SHAPES, _subjects, bench, models, parse_lengths, timing
from linconvert.evaluate.bench.report import table
from linconvert.linattn.modeling.cache import cache_bytes, teacher_cache_bytes
from linconvert.linattn.modeling.prefill_graph import GraphedPrefill
from support.numerics import DEVICE
from support.students import assert_same, cache_of, random_ids
from support.tiny import SHAPE, make_teacher, save_teacher, teacher_config


def test_bench_times_a_converted_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "GENERATED", 4)
    monkeypatch.setattr(timing, "SINGLE_SEQUENCE_STEPS", 4)
    monkeypatch.setattr(timing, "_ENOUGH_SECONDS", 0)
    monkeypatch.setattr("linconvert.evaluate.bench.free_memory", lambda _: 2**20)
    teacher = save_teacher("gpt2", tmp_path / "teacher", max_position_embeddings=64)
    folder = swap(Recipe(model=str(teacher), keep_layers=(0,), **SHAPE), tmp_path / "student")
    results = bench(str(folder), (32, 100), DEVICE, out=tmp_path / "out")

    assert json.loads((tmp_path / "out/bench.json").read_text()) == results
    assert (tmp_path / "out/bench.png").read_bytes().startswith(b"\x89PNG")
    measured = {(m["model"], m["measure"], m["length"]) for m in results["measurements"] if m["tokens_per_second"] > 0}
    with pytest.raises(UserError, match="--hold-bits is for a named shape"):
        api.bench(folder, hold_bits=4)
    assert measured >= {(m, what, n) for m in ("teacher", "gated") for what in ("prefill", "decode") for n in (32, 48)}


def test_a_named_shape_is_timed_with_bits_and_uneven_budgets_beside_the_plain_one(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "GENERATED", 2)
    monkeypatch.setattr(timing, "SINGLE_SEQUENCE_STEPS", 2)
    monkeypatch.setattr(timing, "_ENOUGH_SECONDS", 0)
    monkeypatch.setattr("linconvert.evaluate.bench.free_memory", lambda _: 2**21)
    monkeypatch.setattr("linconvert.evaluate.bench.plot", lambda _: Mock())
    monkeypatch.setitem(SHAPES, "tiny", teacher_config("llama").to_diff_dict())
    results = api.bench("tiny", lengths=[32], device=DEVICE, out=tmp_path, cache="99KB", hold_bits=4, budgets="learned")
    sizes = {m["model"]: m["cache_bytes"] for m in results["measurements"] if m["measure"] == "prefill"}
    assert list(sizes) == ["teacher", "gated in 16 bits", "--hold-bits 4 --cache 99KB --budgets learned"]
    assert 90_000 < list(sizes.values())[2] <= 99_000 < sizes["gated in 16 bits"]


@torch.no_grad()
def test_a_students_prefill_is_timed_with_the_graphs_that_generate_uses(monkeypatch):
    teacher = make_teacher("llama").to(DEVICE)
    student = models.student_of(teacher, make_spec(teacher.config, **SHAPE))
    graphed = Mock(side_effect=lambda mixer, inputs, cache: inputs.q)
    monkeypatch.setattr(GraphedPrefill, "__call__", graphed)
    monkeypatch.setattr(timing, "best_seconds", timing.seconds)
    for can_capture in (False, True):
        monkeypatch.setattr(type(student), "_can_capture", Mock(return_value=can_capture))
        timing.prefill(student, 20)
        timing.prefill(teacher, 20)
        assert graphed.call_count == can_capture * teacher.config.num_hidden_layers


def test_the_teachers_generate_is_spared_cudnns_planning(monkeypatch):
    teacher, enabled = make_teacher("llama").to(DEVICE), set()
    teacher.register_forward_hook(lambda *_: enabled.add(torch.backends.cuda.cudnn_sdp_enabled()))
    monkeypatch.setattr(timing, "GENERATED", 3)
    timing.generate(teacher, 8)
    assert enabled == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_made_up_budgets_use_every_size_within_the_mean():
    spec = models.spec_for_timing(_subjects("llama-3-8b", None)[1], Recipe())
    holds = [hold for layer in range(32) for hold in spec.holds(layer)]
    assert set(holds) == {176, 704, 1408, 2816, 3964} and 700 < sum(holds) / len(holds) <= 704


def test_the_table_compares_each_model_at_its_best():
    speeds = [("teacher", False, 10), ("teacher", True, 20), ("gated", False, 50), ("gated", True, 40)]
    common = {"measure": "batch", "length": 1024, "rows": 3}
    measurements = [common | {"model": m, "compiled": c, "tokens_per_second": speed} for m, c, speed in speeds]
    (row,) = table({"model": "m", "device": "cpu", "dtype": "float32", "measurements": measurements}).rows
    assert row[1:] == ["1,024", "20.0 (3 sequences, compiled)", "50.0 (3 sequences, 2.50 x)"]


@torch.no_grad()
def test_the_teachers_fast_step_is_its_real_step():
    teacher, ids = make_teacher("llama"), random_ids(2, 20)
    whole = teacher(ids)
    cache = models.teacher_cache(teacher, make_spec(teacher.config, **SHAPE), 2, 20)
    for layer, real in zip(cache.layers, cache_of(whole).layers, strict=True):
        layer.keys[:, :, :-1], layer.values[:, :, :-1] = real.keys[:, :, :-1], real.values[:, :, :-1]
    with static_decoding(teacher):
        step = teacher(ids[:, -1:], position_ids=torch.tensor([[19]]), past_key_values=cache)
    assert_same(step.logits, whole.logits[:, -1:])


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "bits", "holds", "compiles"),
    [
        ("teacher", 16, {}, 1),
        ("gated", 16, {}, 1),
        ("gated", 4, {1: (4, 12)}, 2),
        pytest.param("loglinear", 16, {}, 1, marks=pytest.mark.slow),
    ],
)
def test_one_compiled_block_serves_all_layers_that_are_alike(kind, bits, holds, compiles, monkeypatch):
    teacher = make_teacher("llama", num_hidden_layers=3).to(DEVICE)
    spec = make_spec(teacher.config, "gated" if kind == "teacher" else kind, hold_bits=bits, **SHAPE).holding(holds)
    model = teacher if kind == "teacher" else models.student_of(teacher, spec)
    make_cache = models.teacher_cache if kind == "teacher" else models.student_cache
    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counter, **options))
    torch.compiler.reset()

    ids, cache = random_ids(2, 1).to(DEVICE), make_cache(model, spec, 2, 40)
    with static_decoding(teacher), torch.compiler.config.patch(recompile_limit=1):
        expected = model(ids, past_key_values=copy.deepcopy(cache)).logits
        with models.compiled_blocks(model):
            assert_same(model(ids, past_key_values=cache).logits, expected)
    assert counter.frame_count == compiles


def test_the_cache_at_128k_is_far_smaller_than_llamas():
    _, _, (gated, loglinear) = _subjects("Llama-3-8B", None)
    teacher = teacher_cache_bytes(gated, 2**17, torch.bfloat16)
    assert teacher == 16 * 2**30
    assert teacher / cache_bytes(gated, 2**17, torch.bfloat16) >= 150
    assert teacher / cache_bytes(loglinear, 2**17, torch.bfloat16) >= 60


def test_bad_input_is_named(tmp_path):
    assert parse_lengths("32k, 512,2K") == (512, 2048, 32768)
    for text in ("0", "2k,", "-1", "long"):
        with pytest.raises(UserError, match="--lengths"):
            parse_lengths(text)
    with pytest.raises(UserError, match=", ".join(SHAPES)):
        bench(str(tmp_path / "missing"))
    with pytest.raises(UserError, match=tmp_path.name):
        bench(str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--out"):
        bench("llama-3-1b", out=tmp_path / "file")
