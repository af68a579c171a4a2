"""The decode step of log-linear attention."""

import math

import pytest
import torch

from linconvert.linattn.loglinear import loglinear_attention_with_mass, loglinear_step
from support.loglinear import BACKENDS, HALF, Case
from support.numerics import DEVICE, TOLERANCE, assert_close

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def slots_of_nan(case, count):
    """States with a gap between slots, as a serving engine lays them out."""
    shape = (count, 2, max(case.heads[1:]), case.levels, *case.sizes)
    return torch.full(shape, math.nan, device=DEVICE)[:, 0], torch.full(shape[:-1], math.nan, device=DEVICE)[:, 0]


@every_backend
@pytest.mark.parametrize(
    ("case", "start"),
    [
        (Case(heads=(4, 2, 1), sizes=(12, 20), levels=3), 61),
        (Case(heads=(1, 1, 2), levels=6, block=3), 45),
        (Case(heads=(3, 1, 1), levels=5, block=128, dtype=HALF), 1022),
        (Case(levels=1), 2),
        pytest.param(Case(heads=(9, 3, 3), sizes=(64, 64), levels=5, block=128), 254, marks=pytest.mark.gpu),
        pytest.param(Case(heads=(8, 2, 2), sizes=(128, 128), levels=7, dtype=HALF), 94, marks=pytest.mark.gpu),
        pytest.param(Case(sizes=(256, 256), levels=17, dtype=HALF), 509, marks=pytest.mark.gpu),
    ],
)
def test_steps_continue_a_prefill_and_start_afresh(case, start, backend):
    steps, options = 5, {"scale": case.scale, "block": case.block}
    inputs = case.inputs(1, start + steps)

    def prefill(length):
        exact = (x[:, :length].double() for x in inputs)
        return loglinear_attention_with_mass(*exact, **options, output_final_state=True, backend="torch")

    (state, masses), (o, mass, final), before = slots_of_nan(case, 4), prefill(start + steps), prefill(start)[2]
    state[3], masses[3] = before.levels[0], before.mass[0]
    slots = torch.tensor([3, -1, 1], dtype=torch.int32, device=DEVICE)
    for step in range(steps):
        positions = torch.tensor([start + step, 0, step], device=DEVICE)
        rows = (x[0, positions] for x in inputs)
        found = loglinear_step(*rows, state, mass=masses, slots=slots, positions=positions, backend=backend, **options)
        for name, ours, theirs in zip(("o", "mass"), found, (o, mass), strict=True):
            assert_close(name, ours[::2], theirs[0, positions[::2]], TOLERANCE[case.dtype])
            assert not ours[1].any()
    for slot, wanted in ((3, final), (1, prefill(steps)[2])):
        assert_close("levels", state[slot], wanted.levels[0], 1e-5)
        assert_close("mass levels", masses[slot], wanted.mass[0], 1e-5)
    assert state[::2].isnan().all() and masses[::2].isnan().all()


@every_backend
def test_the_step_compiles_into_one_graph(backend):
    def step(state, *rows):
        index = torch.arange(2, device=DEVICE)
        return loglinear_step(*rows, state, slots=index, positions=index * 7, backend=backend)[0]

    rows, state = Case(levels=3).inputs(2), torch.randn(2, 1, 3, 16, 16, device=DEVICE)
    twin = state.clone()
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(state, *rows), step(twin, *rows))
    assert torch.equal(state, twin)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": torch.zeros(2, 1, 8, 16, 16)}, "^state must have shape"),
        ({"state": torch.zeros(2, 1, 9, 16, 16).mT}, "^state must be contiguous"),
        ({"mass": torch.zeros(2, 1, 9, 16).half()}, "^mass must have dtype"),
        ({"positions": None}, "^positions must be a tensor"),
        ({"slots": torch.arange(3)}, "^slots must have shape"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    arguments = {"state": torch.zeros(2, 1, 9, 16, 16), "slots": torch.arange(2), "positions": torch.arange(2)}
    with pytest.raises((TypeError, ValueError), match=message):
        loglinear_step(*(x.cpu() for x in Case().inputs(2)), **arguments | changes)
