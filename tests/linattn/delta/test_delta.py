"""`delta_attention` against its reference: outputs, final states and every gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from linconvert.linattn import delta_attention
from linconvert.linattn.common.backend import assumed_gpu
from linconvert.linattn.common.checks import Heads
from linconvert.linattn.delta.kernels import launch
from linconvert.linattn.delta.kernels.config import delta_config, segment_span
from linconvert.linattn.delta.reference import delta_reference
from support.delta import BACKENDS, attend, check, draw
from support.gated import HALF, results
from support.numerics import DEVICE, TOLERANCE, assert_close

HEADS = [(2, 2, 4), (4, 2, 2), (2, 4, 1), (4, 1, 2)]
both_paths = pytest.mark.parametrize("backend", BACKENDS)


def test_the_reference_is_what_transformers_computes_for_qwen():
    x = draw(9, (2, 2, 2), (8, 12), unit_keys=False)
    options = {"initial_state": x.pop("initial_state"), "use_qk_l2norm_in_kernel": True}
    theirs = torch_recurrent_gated_delta_rule(*x.values(), output_final_state=True, **options)
    for name, ours, expected in zip(("o", "state"), delta_reference(**x, **options), theirs, strict=True):
        assert_close(name, ours, expected, 1e-6)


@both_paths
def test_a_second_write_to_a_key_replaces_its_value(backend):
    k = torch.eye(8, device=DEVICE)[[0, 1, 0]].view(1, 3, 1, 8)
    v = torch.tensor([1.0, 2.0, 5.0], device=DEVICE).view(1, 3, 1, 1)
    ones = torch.ones(1, 3, 1, device=DEVICE)
    o, state = delta_attention(k, k, v, 0 * ones, ones, 1.0, None, True, backend=backend)
    assert o.flatten().tolist() == [1, 2, 5] and state.flatten().tolist() == [5, 2, 0, 0, 0, 0, 0, 0]


@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("l2norm", [False, True])
def test_several_chunks(backend, dtype, l2norm):
    x = draw(40 if dtype == torch.float32 else 140, dtype=dtype, unit_keys=not l2norm, strength=0.02)
    check(x, backend, use_qk_l2norm_in_kernel=l2norm)


@pytest.mark.parametrize(
    ("length", "heads", "sizes", "options"),
    [
        (75, (1, 1, 1), (16, 16), {"strength": 0.0}),
        (40, (2, 1, 1), (24, 20), {"batch": 2, "state": False}),
        ([35, 0, 32, 3], (1, 1, 2), (16, 8), {}),
        (200, (1, 1, 1), (80, 72), {"dtype": HALF}),
    ],
)
def test_long_sequences_are_scanned_in_segments(monkeypatch, length, heads, sizes, options):
    monkeypatch.setattr(launch, "segment_span", lambda config, *_: 2 * config.sizes.C)
    check(draw(length, heads, sizes, **{"strength": 0.01} | options), "triton")


@pytest.mark.parametrize(
    ("heads", "sequences", "length", "span"),
    [(4, 1, 50_000, 3136), (1, 1, 8192, 512), (4, 1, 4096, None), (32, 1, 50_000, None), (4, 8, 50_000, None)],
)
def test_only_few_long_sequences_are_split(heads, sequences, length, span):
    config = delta_config(Heads(heads, heads, heads), 128, 128, torch.bfloat16, True, "ieee", assumed_gpu)
    assert segment_span(config, sequences, length, False, assumed_gpu) == span


@both_paths
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_heads_repeat_in_either_direction(backend, heads):
    check(draw(9, heads, unit_keys=False), backend, use_qk_l2norm_in_kernel=True)


@both_paths
@pytest.mark.parametrize("sizes", [(80, 136), pytest.param((256, 8), marks=pytest.mark.slow)], ids=str)
def test_any_head_size(backend, sizes):
    check(draw(70, sizes=sizes, dtype=HALF, unit_keys=False), backend, use_qk_l2norm_in_kernel=True)


@both_paths
@pytest.mark.parametrize("outputs", [["o"], ["state"]], ids=str)
def test_gradients_from_one_output_without_an_initial_state(backend, outputs):
    check(draw(20, batch=2, state=False), backend, outputs=outputs)


@both_paths
def test_the_final_state_is_returned_only_on_request(backend):
    x = draw(5)
    o, state = delta_attention(**x, backend=backend)
    assert state is None
    assert torch.equal(o, attend(**x, backend=backend)[0])


@both_paths
def test_autocast_chooses_the_dtype(backend):
    x = draw(20)
    with torch.autocast(DEVICE, HALF):
        actual = results(attend, x, backend=backend)
    assert (actual["o"].dtype, actual["state"].dtype, actual["d q"].dtype) == (HALF, torch.float32, torch.float32)
    for name, value in results(attend, x, backend="torch").items():
        assert_close(name, actual[name], value, TOLERANCE[HALF])


@pytest.mark.parametrize("backend", [pytest.param("torch", marks=pytest.mark.slow), "triton"])
def test_it_compiles_as_one_graph(backend):
    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    x = draw([5, 0, 6], (1, 1, 2))
    actual = results(compiled, x, backend=backend)
    for name, value in results(attend, x, backend="torch").items():
        assert_close(name, actual[name], value, 1e-5)


@st.composite
def calls(pick, longest):
    return draw(
        pick(st.integers(0, longest) | st.lists(st.integers(0, longest), min_size=1, max_size=3)),
        pick(st.sampled_from([(1, 1, 1), *HEADS])),
        (pick(st.integers(8, 40)), pick(st.integers(8, 40))),
        state=pick(st.booleans()),
        strength=pick(st.sampled_from([0.0, 0.01, 1.0])),
        seed=pick(st.integers(0, 1000)),
    )


@pytest.mark.parametrize(
    ("backend", "longest", "examples"), [("torch", 140, 15), pytest.param("triton", 36, 20, marks=pytest.mark.slow)]
)
def test_any_call(backend, longest, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(calls(longest).filter(lambda x: x["q"].numel()), st.booleans())
    def holds(x, l2norm):
        check(x, backend, use_qk_l2norm_in_kernel=l2norm)

    holds()


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda x: x[:, :, :3], ValueError, "q, k and v have 3, 2 and 4 heads"),
        ("g", lambda x: x[..., :2], ValueError, r"g must have shape \[batch, time, max\(k heads, v heads\)\]"),
        ("beta", lambda x: x[..., None], ValueError, "beta must have shape"),
        ("beta", lambda x: x.long(), ValueError, "beta must have a floating-point dtype"),
        ("beta", lambda _: 0.5, TypeError, "beta must be a tensor"),
        ("initial_state", lambda x: x.mT, ValueError, "initial_state must have shape"),
        ("initial_state", lambda x: x.half(), ValueError, "initial_state must have dtype torch.float32"),
        ("cu_seqlens", lambda x: x.float(), ValueError, "cu_seqlens must have dtype"),
        ("scale", lambda _: torch.ones(1), TypeError, "scale must be a number"),
        ("backend", lambda _: "cuda", ValueError, "backend must be"),
    ],
)
def test_a_wrong_argument_is_named(name, spoil, error, message):
    x = draw([2, 3], (4, 2, 4), (8, 12))
    with pytest.raises(error, match=message):
        delta_attention(**x | {name: spoil(x.get(name))})
