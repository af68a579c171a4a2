"""`gated_attention` against its reference: outputs, final states and every gradient."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from linconvert.linattn import gated_attention
from linconvert.linattn.common.backend import assumed_gpu
from linconvert.linattn.gated.kernels.config import FEW_SPLITS, gated_problem, split_span
from linconvert.linattn.gated.reference import gated_reference
from support.gated import HALF, PATHS, attend, check, draw, in_float64, results
from support.numerics import DEVICE, TOLERANCE, assert_close

DECAYS = [chosen for count in range(5) for chosen in combinations(("g", "g_gamma", "gk", "gv"), count)]
HEADS = [(4, 2, 2), (1, 2, 2), (2, 1, 2), (2, 2, 1), (4, 1, 2), (2, 4, 1)]


def by_default(cases, chosen):
    return [pytest.param(case, marks=() if case in chosen else pytest.mark.slow, id=str(case)) for case in cases]


def test_the_reference_is_the_sum_over_pairs():
    x = {name: tensor.double() for name, tensor in draw(9, (2, 1, 1), (3, 5), DECAYS[-1], state=False).items()}
    a = (x["g"][..., None] + x["g_gamma"][:, None] + x["gk"])[0, :, 0].cumsum(0)
    b = x["gv"][0, :, 0].cumsum(0)
    scores = torch.einsum("thk,sk->hts", x["q"][0] * a.exp()[:, None], x["k"][0, :, 0] / a.exp()).tril()
    expected = torch.einsum("hts,sv,tv->thv", scores, x["v"][0, :, 0] / b.exp(), b.exp()) * 3**-0.5
    assert_close("o", gated_reference(**x)[0][0], expected, 1e-12)


@pytest.mark.parametrize("decays", DECAYS, ids=str)
def test_every_decay_on_the_torch_path(decays):
    check(draw(140, (2, 1, 1), (8, 12), decays, batch=2), backend="torch")


@pytest.mark.parametrize("decays", by_default(DECAYS, [(), ("g_gamma",), ("gk",), ("g", "gv"), DECAYS[-1]]))
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_every_decay_on_the_kernels(decays, dtype):
    length = 20 if dtype == torch.float32 else 80
    check(draw(length, decays=decays, dtype=dtype, strength=0.03), backend="triton", schedule="parallel")


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_channel_decays_too_strong_to_factor(dtype):
    x = draw(20 if dtype == torch.float32 else 80, decays=("gk", "gv"), dtype=dtype, strength=4, decay_dtype=dtype)
    check(x, backend="triton")


@pytest.mark.parametrize("path", PATHS)
def test_the_normalizer_with_grouped_heads_over_several_splits(path):
    check(draw(270, (2, 1, 1), decays=("g", "g_gamma"), dtype=HALF, mass=True), **PATHS[path])


@pytest.mark.parametrize("splits", [FEW_SPLITS, FEW_SPLITS + 1])
@pytest.mark.parametrize(("heads", "decays"), [((1, 1, 1), ("g",)), ((2, 1, 1), ("gk",)), ((1, 1, 1), ("gk", "gv"))])
def test_splits_start_right_with_and_without_a_reduction(splits, heads, decays):
    """In float32 a chunk has 16 tokens. The decays are weak enough for the first split to show in the last."""
    lengths = [0, 16 * splits - 23, 20]
    x = draw(lengths, heads, (16, 40), decays, mass="gv" not in decays, strength=0.01)
    check(x, **PATHS["parallel"])


@pytest.mark.parametrize("path", ["fused", "split"])
def test_the_decays_gradient_between_anchors_and_at_resets(path):
    """Gates multiply dg by about g, so at a reset even the rounding error of the tokens around it is too much."""
    x = draw(700, (4, 2, 2), dtype=HALF, mass=True, strength=0.01)
    x["g"][0, [70, 200, 333, 600], 0] = -30
    actual, expected = results(attend, x, **PATHS[path])["d g"], results(in_float64, x, torch.float64)["d g"]
    assert_close("dg", actual, expected, TOLERANCE[HALF])
    assert_close("g * dg", x["g"] * actual, x["g"] * expected, TOLERANCE[HALF])


def test_short_sequences_train_without_splits():
    problem = gated_problem(2, 2, 2, 64, 64, torch.bfloat16, "ieee", True, False, False, False, assumed_gpu)
    assert split_span(problem, "auto", 2, 2 * 1024, packed=False) is None
    assert split_span(problem, "auto", 2, 2 * 1025, packed=False) == 64
    assert split_span(problem, "auto", 2, 2 * 1024, packed=False, forward_only=True) == 64


def test_a_split_skips_only_what_its_decay_erases():
    """Each head forgets at other tokens of the second split: wholly, or in the last head by only a factor of 20."""
    x = draw(600, (5, 5, 5), dtype=HALF, mass=True, strength=0.001)
    for head, token in enumerate((257, 383, 384, 500)):
        x["g"][0, token, head] = -40
    x["g"][0, 400, 4] = -3
    check(x, reference=in_float64, **PATHS["split"])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_normalizer_with_a_decay_per_key(backend):
    check(draw([20, 3], (2, 1, 1), decays=("gk",), mass=True), backend=backend)


@pytest.mark.parametrize("heads", by_default(HEADS, HEADS[-2:]))
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_heads_repeat_in_either_direction(backend, heads):
    check(draw(9, heads), backend=backend)


@pytest.mark.parametrize("sizes", by_default([(8, 8), (80, 96), (96, 24), (256, 8), (17, 256)], [(80, 96)]))
def test_any_head_size(sizes):
    check(draw(70, sizes=sizes, dtype=HALF, mass=True), backend="triton", schedule="parallel")


@pytest.mark.parametrize("outputs", [["o"], ["mass"], ["state"], ["mass state"]], ids=str)
def test_gradients_from_one_output_without_an_initial_state(outputs):
    check(draw(9, state=False, mass=True), outputs=outputs, **PATHS["fused"])


@pytest.mark.parametrize("frozen", [("g", "gk", "gv"), ("gk",), ("q", "k", "v", "g")], ids=str)
def test_frozen_inputs_leave_the_other_gradients_right(frozen):
    x = draw(9, decays=("g", "gk", "gv"))
    fixed = {name: x.pop(name) for name in frozen}
    actual, expected = (results(attend, x, backend=backend, **fixed) for backend in ("triton", "torch"))
    for name, value in expected.items():
        assert_close(name, actual[name], value, 1e-5)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_final_state_is_returned_only_on_request(backend):
    x = draw(5)
    o, state = gated_attention(**x, backend=backend)
    assert state is None
    assert torch.equal(o, attend(**x, backend=backend)[0])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_autocast_chooses_the_dtype(backend):
    x = draw(20)
    with torch.autocast(DEVICE, HALF):
        actual = results(attend, x | {"k": x["k"].to(HALF)}, backend=backend)
    assert (actual["o"].dtype, actual["state"].dtype, actual["d q"].dtype) == (HALF, torch.float32, torch.float32)
    for name, value in results(attend, x, backend="torch").items():
        assert_close(name, actual[name], value, TOLERANCE[HALF])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_it_compiles_as_one_graph(backend):
    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    x = draw([5, 0, 6], (2, 1, 1), decays=("g", "g_gamma"), mass=True)
    actual = results(compiled, x, backend=backend)
    for name, value in results(attend, x, backend="torch").items():
        assert_close(name, actual[name], value, 1e-5)


def test_it_compiles_when_one_tensor_is_both_q_and_k():
    def attend_to_itself(q, **x):
        return attend(q=q, k=q, **x)

    x = {name: tensor for name, tensor in draw(5, state=False).items() if name != "k"}
    actual = results(torch.compile(attend_to_itself, fullgraph=True, backend="aot_eager"), x, backend="triton")
    for name, value in results(attend_to_itself, x, backend="torch").items():
        assert_close(name, actual[name], value, 1e-5)


@st.composite
def calls(pick, longest):
    decays = pick(st.sampled_from(DECAYS))
    return draw(
        pick(st.integers(0, longest) | st.lists(st.integers(0, longest), min_size=1, max_size=3)),
        pick(st.sampled_from([(1, 1, 1), *HEADS[:4]])),
        (pick(st.integers(8, 40)), pick(st.integers(8, 40))),
        decays,
        state=pick(st.booleans()),
        mass="gv" not in decays and pick(st.booleans()),
        strength=pick(st.sampled_from([0.0, 0.01, 1.0])),
        seed=pick(st.integers(0, 1000)),
    )


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(calls(140).filter(lambda x: x["q"].numel()))
def test_any_call_on_the_torch_path(x):
    check(x, backend="torch")


@pytest.mark.parametrize("examples", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_any_call_on_the_kernels(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(calls(36).filter(lambda x: x["q"].numel()), st.sampled_from(["split", "parallel"]))
    def holds(x, schedule):
        check(x, **PATHS[schedule])

    holds()


@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(cut=st.integers(0, 40))
def test_a_sequence_continues_from_any_cut(path, cut):
    x = draw(40, state=False)
    first, state = attend(**{name: tensor[:, :cut] for name, tensor in x.items()}, **PATHS[path])
    rest, state = attend(**{name: tensor[:, cut:] for name, tensor in x.items()}, initial_state=state, **PATHS[path])
    o, final = gated_reference(**x)
    assert_close("o", torch.cat([first, rest], 1), o, 1e-5)
    assert_close("state", state, final, 1e-5)
