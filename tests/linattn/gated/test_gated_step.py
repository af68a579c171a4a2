"""`gated_step`: one token per row, on states addressed by slot."""

import math

import pytest
import torch

from linconvert.linattn.gated import gated_step
from support.gated import HALF, by_reference, draw
from support.numerics import DEVICE, TOLERANCE, assert_close

both_paths = pytest.mark.parametrize("backend", ["torch", "triton"])


def indices(*values):
    return torch.tensor(values, device=DEVICE)


def token(x, t):
    """The arguments of `gated_step` for token t of every sequence."""
    per_token = {name: x[name][:, t] for name in ("q", "k", "v", "g", "gk", "gv") if name in x}
    return {"g": None, "g_gamma": x.get("g_gamma")} | per_token


@both_paths
@pytest.mark.parametrize(
    ("heads", "sizes", "decays", "dtype"),
    [
        ((6, 2, 2), (64, 64), ("g",), HALF),
        ((2, 1, 1), (128, 80), ("g_gamma", "gk"), torch.float32),
        ((1, 2, 1), (12, 20), ("g", "gv"), torch.float32),
        ((2, 1, 2), (8, 8), (), torch.float32),
    ],
    ids=str,
)
def test_steps_equal_the_full_pass(backend, heads, sizes, decays, dtype):
    x = draw(3, heads, sizes, decays, dtype, batch=2, state=False, mass="gv" not in decays)
    slots = indices(2, 0)
    # Slots are strided, and hold NaN that position 0 must ignore.
    memory = torch.full((3, 2, max(heads[1:]), *sizes), math.nan, device=DEVICE)
    state, mass = memory[:, 0], memory[:, 0, :, :, 0].clone() if "initial_mass" in x else None
    steps = [
        gated_step(**token(x, t), state=state, mass=mass, slots=slots, positions=indices(t, t), backend=backend)
        for t in range(3)
    ]
    o, masses = zip(*steps, strict=True)
    actual = [torch.stack(o, 1), state[slots]]
    if mass is not None:
        actual = [actual[0], torch.stack(masses, 1), actual[1], mass[slots]]
    for ours, expected in zip(actual, by_reference(**x), strict=True):
        assert_close("step", ours, expected, TOLERANCE[dtype])
    assert memory[1].isnan().all() and memory[:, 1].isnan().all()


@both_paths
@pytest.mark.parametrize("slots", [(-1, 0, 1), (-1, 2, 0), (-1, -1, -1), (0, 1, 2)], ids=str)
def test_each_sequence_updates_its_slot_unless_that_is_negative(backend, slots):
    x, slots = draw(1, batch=3, mass=True), indices(*slots)
    live, before = slots >= 0, (x["initial_state"], x["initial_mass"])
    x["k"][~live] = math.nan
    state, mass = (tensor.clone() for tensor in before)
    outputs = gated_step(**token(x, 0), state=state, mass=mass, slots=slots, backend=backend)
    *expected, new_state, new_mass = by_reference(
        **x | {"initial_state": before[0][slots], "initial_mass": before[1][slots]}
    )
    for ours, theirs in zip(outputs, expected, strict=True):
        assert not ours[~live].any()
        assert_close("output", ours[live], theirs[live, 0], 1e-5)
    for ours, old, new in zip((state, mass), before, (new_state, new_mass), strict=True):
        assert_close("state", ours, old.index_put((slots[live],), new[live].float()), 1e-5)


@both_paths
@pytest.mark.parametrize("with_mass", [False, True])
def test_a_step_compiles_as_one_graph(backend, with_mass):
    x = draw(1, batch=2, mass=True)
    compiled = torch.compile(gated_step, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    found = []
    for step in (compiled, gated_step):
        state, mass = x["initial_state"].clone(), x["initial_mass"].clone()
        arguments = {"state": state, "mass": mass if with_mass else None, "slots": indices(1, 0)}
        found.append((step(**token(x, 0), **arguments, backend=backend)[0], state, mass))
    for ours, expected in zip(*found, strict=True):
        assert_close("step", ours, expected, 1e-6)


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph():
    x = draw(1, (9, 3, 3), (64, 64), batch=700)
    arguments = token(x, 0) | {"slots": torch.arange(700, device=DEVICE)}
    expected, state, graph = x["initial_state"], x["initial_state"].clone(), torch.cuda.CUDAGraph()
    for _ in range(2):
        gated_step(**arguments, state=expected)
    with torch.cuda.graph(graph):
        gated_step(**arguments, state=state)
    for _ in range(2):
        graph.replay()
    assert torch.equal(state, expected)
