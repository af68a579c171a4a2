"""`delta_step`: one token per sequence, on states addressed by slot."""

import math

import pytest
import torch

from linconvert.linattn.delta import delta_step
from linconvert.linattn.delta.reference import delta_reference
from support.delta import BACKENDS, draw
from support.gated import HALF
from support.numerics import DEVICE, TOLERANCE, assert_close

both_paths = pytest.mark.parametrize("backend", BACKENDS)


def indices(*values):
    return torch.tensor(values, device=DEVICE)


def token(x, t):
    return {name: x[name][:, t] for name in ("q", "k", "v", "g", "beta")}


@both_paths
@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "l2norm"),
    [((1, 1, 2), (128, 80), HALF, True), ((4, 2, 1), (12, 20), torch.float32, False)],
    ids=str,
)
def test_steps_equal_the_full_pass(backend, heads, sizes, dtype, l2norm):
    x, slots = draw(3, heads, sizes, dtype, batch=2, state=False, unit_keys=not l2norm), indices(2, 0)
    # Slots are strided, and hold NaN that position 0 must ignore.
    memory = torch.full((3, 2, max(heads[1:]), *sizes), math.nan, device=DEVICE)
    options = {"state": memory[:, 0], "slots": slots, "use_qk_l2norm_in_kernel": l2norm, "backend": backend}
    o = torch.stack([delta_step(**token(x, t), positions=indices(t, t), **options) for t in range(3)], 1)
    for ours, expected in zip((o, memory[slots, 0]), delta_reference(**x, use_qk_l2norm_in_kernel=l2norm), strict=True):
        assert_close("step", ours, expected, TOLERANCE[dtype])
    assert memory[1].isnan().all() and memory[:, 1].isnan().all()


@both_paths
@pytest.mark.parametrize("slots", [(-1, 2, 0), (-1, -1, -1), (0, 1, 2)], ids=str)
def test_each_sequence_updates_its_slot_unless_that_is_negative(backend, slots):
    x, slots = draw(1, batch=3), indices(*slots)
    live, before = slots >= 0, x["initial_state"]
    x["k"][~live] = math.nan
    state = before.clone()
    o = delta_step(**token(x, 0), state=state, slots=slots.int(), backend=backend)
    expected, after = delta_reference(**x | {"initial_state": before[slots]})
    assert not o[~live].any()
    assert_close("o", o[live], expected[live, 0], 1e-5)
    assert_close("state", state, before.index_put((slots[live],), after[live].float()), 1e-5)


@both_paths
def test_a_step_compiles_as_one_graph(backend):
    x = draw(1, batch=2)
    compiled = torch.compile(delta_step, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    found = []
    for step in (compiled, delta_step):
        state = x["initial_state"].clone()
        found.append((step(**token(x, 0), state=state, slots=indices(1, 0), backend=backend), state))
    for ours, expected in zip(*found, strict=True):
        assert_close("step", ours, expected, 1e-6)


def test_a_step_refuses_a_state_that_it_cannot_update_in_place():
    x = draw(1)
    with pytest.raises(ValueError, match="state must be contiguous within each slot"):
        delta_step(**token(x, 0), state=x["initial_state"].mT, slots=indices(0))


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph():
    x = draw(1, (3, 3, 9), (64, 64), batch=700)
    arguments = token(x, 0) | {"slots": torch.arange(700, device=DEVICE)}
    expected, state, graph = x["initial_state"], x["initial_state"].clone(), torch.cuda.CUDAGraph()
    for _ in range(2):
        delta_step(**arguments, state=expected)
    with torch.cuda.graph(graph):
        delta_step(**arguments, state=state)
    for _ in range(2):
        graph.replay()
    assert torch.equal(state, expected)
