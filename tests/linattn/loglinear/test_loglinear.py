"""Log-linear attention against its float64 reference: outputs, states and every gradient."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from linconvert.linattn.loglinear import LogLinearState, loglinear_attention, loglinear_attention_with_mass
from linconvert.linattn.loglinear.reference import loglinear_reference
from support.loglinear import BACKENDS, HALF, Case, check, with_gradients
from support.numerics import DEVICE, assert_close

every_backend = pytest.mark.parametrize("backend", BACKENDS)

CASES = {
    "many chunks": Case(lengths=(1130,), levels=12),
    "the mixer": Case(lengths=(400,), heads=(2, 1, 1), block=128, levels=3, mass=True, dtype=HALF),
    "a batch": Case(lengths=(70, 70), dtype=HALF, final=True),
    "a clamped last level": Case(lengths=(150,), levels=3, dtype=HALF),
    "one level": Case(lengths=(70,), levels=1, before=(3,), final=True, dtype=HALF),
    "a small odd block": Case(lengths=(150,), block=3, dtype=HALF),
    "a small even block": Case(lengths=(100,), block=4, dtype=HALF),
    "a large odd block": Case(lengths=(260,), block=101, before=(77,), dtype=HALF),
    "fewer query heads": Case(lengths=(70,), heads=(1, 2, 4), dtype=HALF),
    "fewer value heads": Case(lengths=(20,), heads=(4, 2, 1), before=(21,), final=True, mass=True, levels=3),
    "several tiles": Case(lengths=(40,), sizes=(40, 72), mass=True, before=(2,), final=True, levels=2),
    "each its own start": Case(lengths=(70, 1, 9), before=(500, 0, 63), mass=True, final=True, levels=4, dtype=HALF),
    "across a high boundary": Case(lengths=(330,), before=(1000,), levels=12),
}


@every_backend
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name, backend):
    check(CASES[name], backend)


def test_gradients_skip_only_the_nodes_that_a_decay_erases():
    """Each head forgets at one token: wholly, or in the last head by only a factor of 20."""
    case = Case(lengths=(500,), heads=(4, 4, 4), levels=10, decay=0.001, dtype=HALF)
    inputs = case.inputs(1, 500)
    for head, (token, g) in enumerate([(127, -40), (300, -40), (384, -40), (300, -3)]):
        inputs[3][0, token, head] = g
    check(case, "triton", inputs)


def test_the_reference_on_numbers_worked_out_by_hand():
    ones = torch.ones(1, 5, 1, 1)
    v = torch.tensor([1.0, 2, 3, 4, 5]).view(1, 5, 1, 1)
    scales = torch.tensor([1.0, 10, 100]).expand(1, 5, 1, 3)
    o = loglinear_reference(ones, ones, v, torch.zeros(1, 5, 1), scales)
    assert o.flatten().tolist() == [1, 12, 303, 334, 1005]
    o = loglinear_reference(ones, ones, v, torch.full((1, 5, 1), 0.5).double().log(), scales, scale=2, block=2)
    assert o.flatten().tolist() == pytest.approx([2, 5, 31, 23.5, 622.5])


@st.composite
def cases(draw, longest):
    lengths = draw(st.lists(st.integers(0, longest), min_size=1, max_size=3).filter(any))
    before = st.tuples(*[st.integers(0, 300)] * len(lengths))
    return Case(
        lengths=tuple(lengths),
        heads=draw(st.tuples(*[st.sampled_from([1, 2])] * 3)),
        sizes=draw(st.tuples(st.integers(8, 20), st.integers(8, 20))),
        levels=draw(st.integers(1, 7)),
        block=draw(st.sampled_from([1, 2, 5, 16, 33, 64, 65, 128, 200])),
        decay=draw(st.sampled_from([0, 0.01, 1, 5])),
        mass=draw(st.booleans()),
        packed=draw(st.booleans()),
        before=draw(st.none() | before),
        final=draw(st.booleans()),
        seed=draw(st.integers(0, 100)),
    )


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(cases(400))
def test_any_shape_cut_and_decay_in_torch(case):
    check(case, "torch")


@pytest.mark.parametrize("examples", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_any_shape_cut_and_decay_in_triton(examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(cases(150))
    def holds(case):
        check(case, "triton")

    holds()


@every_backend
def test_calls_in_a_chain_equal_one_call(backend):
    case = Case(levels=5, block=2)
    leaves = dict(enumerate(x.requires_grad_() for x in case.inputs(1, 50)))
    state, parts = None, []
    for chunk in zip(*(x.split([31, 1, 18], dim=1) for x in leaves.values()), strict=True):
        o, state = loglinear_attention(*chunk, block=2, initial_state=state, output_final_state=True, backend=backend)
        parts.append(o)
    found = with_gradients({"o": torch.cat(parts, dim=1)}, leaves)
    for name, value in with_gradients({"o": loglinear_reference(*leaves.values(), block=2)}, leaves).items():
        assert_close(name, found[name], value, 1e-5)


@every_backend
def test_a_position_beyond_2_to_the_32(backend):
    """Past the last level's reach, adding a high power of two to every position changes no level."""
    inputs = Case(levels=4).inputs(1, 40)
    levels = torch.randn(1, 1, 4, 16, 16, device=DEVICE)
    near, far = (
        loglinear_attention(
            *inputs,
            initial_state=LogLinearState(levels, torch.tensor([start - 8], device=DEVICE)),
            output_final_state=True,
            backend=path,
        )
        for start, path in ((1024, "torch"), (2**33, backend))
    )
    assert_close("o", far[0], near[0], 1e-5)
    assert_close("levels", far[1].levels, near[1].levels, 1e-5)
    assert far[1].position.item() == 2**33 + 32


def test_no_scale_means_the_inverse_root_of_the_head_size():
    inputs = Case().inputs(1, 9)
    assert_close("o", loglinear_attention(*inputs, scale=None)[0], loglinear_reference(*inputs, scale=0.25), 1e-5)


def test_float64_stays_float64():
    inputs = [x.double() for x in Case().inputs(2, 150)]
    o, state = loglinear_attention(*inputs, output_final_state=True)
    assert_close("o", o, loglinear_reference(*inputs), 1e-13)
    assert state.levels.dtype == torch.float64


def test_bfloat16_in_torch():
    check(replace(CASES["each its own start"], dtype=torch.bfloat16), "torch")


@every_backend
def test_under_autocast(backend):
    inputs = Case(levels=4).inputs(1, 70)
    with torch.autocast(DEVICE, dtype=HALF):
        o, mass, state = loglinear_attention_with_mass(*inputs, output_final_state=True, backend=backend)
    rounded = [x.to(HALF) for x in inputs[:3]] + inputs[3:]
    plain = loglinear_attention_with_mass(*rounded, output_final_state=True, backend=backend)
    assert (o.dtype, mass.dtype, state.levels.dtype) == (HALF, torch.float32, torch.float32)
    assert torch.equal(o, plain[0]) and torch.equal(mass, plain[1]) and torch.equal(state.levels, plain[2].levels)


def _compiled_equals_eager(backend, compiler, stateful):
    def function(q, k, v, g, scales, offsets, levels, position):
        if not stateful:
            return {"o": loglinear_attention(q, k, v, g, scales, backend=backend)[0]}
        state = LogLinearState(levels, position, levels[..., 0])
        o, mass, state = loglinear_attention_with_mass(
            q, k, v, g, scales, initial_state=state, output_final_state=True, cu_seqlens=offsets, backend=backend
        )
        return {"o": o, "mass": mass, "levels": state.levels}

    compiled = torch.compile(function, fullgraph=True, backend=compiler)
    for length in (20, 35):
        leaves = dict(enumerate(x.requires_grad_() for x in Case(levels=2).inputs(1, length)))
        offsets, position = torch.tensor([[0, 7, length], [0, 4, 30]], device=DEVICE)
        arguments = *leaves.values(), offsets, torch.randn(2, 1, 2, 16, 16, device=DEVICE), position[1:].clone()
        found = with_gradients(compiled(*arguments), leaves)
        for name, value in with_gradients(function(*arguments), leaves).items():
            assert_close(name, found[name], value, 1e-5)
    torch.compiler.reset()


def test_the_kernels_run_inside_one_compiled_graph():
    _compiled_equals_eager("triton", "inductor" if DEVICE == "cuda" else "aot_eager", stateful=False)


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("stateful", [False, True])
def test_every_path_runs_inside_one_compiled_graph(backend, stateful):
    _compiled_equals_eager(backend, "aot_eager", stateful)


def _state(levels=(1, 1, 9, 16, 16), dtype=torch.float32, position=(3,)):
    return LogLinearState(torch.zeros(levels, dtype=dtype), torch.tensor(position))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(1, 4, 1, 8)}, "^k has head size 8"),
        ({"v": torch.zeros(1, 4, 1, 16).half()}, "^v has dtype"),
        ({"g": None}, "^g must be a tensor"),
        ({"g": torch.zeros(1, 4, 2)}, "^g must have shape"),
        ({"g": torch.zeros(1, 4, 1, device="meta")}, "^g is on device meta"),
        ({"level_scales": torch.zeros(1, 4, 1)}, "^level_scales must have shape"),
        ({"level_scales": torch.zeros(1, 4, 1, 0)}, "^level_scales must have shape"),
        ({"level_scales": torch.zeros(1, 4, 1, 9).long()}, "^level_scales must have a floating-point dtype"),
        ({"block": 0}, "^block must be an integer"),
        ({"block": 2.0}, "^block must be an integer"),
        ({"scale": torch.tensor(1.0)}, "^scale must be a number"),
        ({"cu_seqlens": torch.tensor([0, 3])}, "^cu_seqlens must run from 0 to 4"),
        ({"initial_state": torch.zeros(1, 1, 9, 16, 16)}, "^initial_state must be a LogLinearState"),
        ({"initial_state": _state(levels=(1, 1, 8, 16, 16))}, "^initial_state.levels must have shape"),
        ({"initial_state": _state(dtype=torch.float16)}, "^initial_state.levels must have dtype"),
        ({"initial_state": _state(position=(3.0,))}, "^initial_state.position must have dtype"),
        ({"initial_state": _state(position=(-1,))}, "^initial_state.position must not be negative"),
        ({"backend": "cuda"}, "^backend must be"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    arguments = dict(zip(("q", "k", "v", "g", "level_scales"), (x.cpu() for x in Case().inputs(1, 4)), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        loglinear_attention(**arguments | changes)


def test_the_normalizer_needs_a_state_that_has_one():
    with pytest.raises(ValueError, match="initial_state has no mass"):
        loglinear_attention_with_mass(*(x.cpu() for x in Case().inputs(1, 4)), initial_state=_state())
