"""Faults that users have met in such kernels, for log-linear attention."""

import math

import pytest
import torch

from linconvert.linattn.loglinear import LogLinearState, loglinear_attention
from linconvert.linattn.loglinear.reference import loglinear_reference
from support.loglinear import BACKENDS, HALF, NAMES, Case, check, with_gradients
from support.numerics import DEVICE, TOLERANCE, assert_close
from support.poison import among_nans, poisoned_memory

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def results(inputs, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in zip(NAMES, inputs, strict=True)}
    return with_gradients({"o": loglinear_attention(**leaves, **options)[0]}, leaves)


def check_against_torch(inputs, backend, **options):
    """For lengths at which the reference is too large: the chunked torch path, in float64."""
    found = results(inputs, backend=backend, **options)
    for name, value in results([x.double() for x in inputs], backend="torch", **options).items():
        assert_close(name, found[name], value, TOLERANCE[inputs[0].dtype])


@every_backend
@pytest.mark.parametrize("length", [1, 63, 64, 65, 129])
def test_nan_around_inputs_and_outputs(backend, length):
    case = Case(lengths=(length,), sizes=(12, 20), levels=3, dtype=HALF, mass=True, final=True, packed=True)
    with poisoned_memory() as allocations:
        check(case, backend, prepare=lambda x: among_nans(x.shape, x.dtype, DEVICE)[0].copy_(x))
    assert allocations or backend == "torch"


@every_backend
def test_empty_sequences_pass_their_states_through(backend):
    case = Case((0, 64, 0, 3, 0), sizes=(12, 20), levels=3, dtype=HALF, mass=True, before=(5, 9, 0, 0, 64), final=True)
    with poisoned_memory():
        check(case, backend)


@every_backend
@pytest.mark.parametrize("packed", [False, True])
def test_no_tokens_at_all(backend, packed):
    check(Case(lengths=(0, 0), before=(9, 0), final=True, packed=packed), backend)


@every_backend
def test_an_empty_batch(backend):
    o, state = loglinear_attention(*Case().inputs(0, 5), output_final_state=True, backend=backend)
    assert (o.shape, state.levels.shape) == ((0, 5, 1, 16), (0, 1, 9, 16, 16))


@every_backend
def test_a_state_at_position_0_is_ignored(backend):
    inputs = Case(levels=2).inputs(1, 9)
    state = LogLinearState(torch.full((1, 1, 2, 16, 16), math.nan, device=DEVICE), torch.tensor([0], device=DEVICE))
    o, final = loglinear_attention(*inputs, initial_state=state, output_final_state=True, backend=backend)
    assert_close("o", o, loglinear_reference(*inputs), 1e-5)
    assert final.levels.isfinite().all()


@every_backend
def test_non_contiguous_inputs(backend):
    case = Case(lengths=(9,), heads=(2, 2, 2), levels=2, before=(30,), final=True)
    check(case, backend, prepare=lambda x: torch.stack([x, x * 0], -1)[..., 0])


@every_backend
def test_a_broadcast_gradient(backend):
    inputs = [x.requires_grad_() for x in Case().inputs(1, 40)]
    found = torch.autograd.grad(loglinear_attention(*inputs, backend=backend)[0].sum(), inputs)
    wanted = torch.autograd.grad(loglinear_reference(*inputs).sum(), inputs)
    for name, ours, theirs in zip(NAMES, found, wanted, strict=True):
        assert_close(name, ours, theirs, 1e-5)


@every_backend
@pytest.mark.parametrize("scale", [0.0, -2.5])
def test_gradients_when_the_scale_is_not_one(backend, scale):
    check(Case(lengths=(40,), scale=scale), backend)


@every_backend
def test_packed_sequences_do_not_leak(backend):
    inputs, offsets = Case(dtype=HALF).inputs(1, 210), torch.tensor([0, 70, 140, 210], device=DEVICE)
    clean = results(inputs, cu_seqlens=offsets, backend=backend)
    for x in inputs:
        x[:, :70] = x[:, 140:] = math.nan
    for name, value in results(inputs, cu_seqlens=offsets, backend=backend).items():
        assert torch.equal(value[:, 70:140], clean[name][:, 70:140]), name


@every_backend
def test_a_log_decay_of_minus_20(backend):
    inputs = Case().inputs(1, 70)
    inputs[3].fill_(-20)
    # The decay's gradient is about 1e-9 of the others, and must still be right.
    check(Case(lengths=(70,)), backend, inputs)
    half = [x.to(HALF) for x in inputs[:3]] + inputs[3:]
    assert all(value.isfinite().all() for value in results(half, backend=backend).values())


@every_backend
def test_a_decay_of_zero_resets_every_level(backend):
    inputs = Case().inputs(1, 70)
    inputs[3][:, 2::25] = -math.inf
    check(Case(lengths=(70,)), backend, inputs)


@every_backend
def test_nodes_beyond_the_range_of_float16(backend):
    case = Case(lengths=(130,), dtype=torch.float16, decay=0, scale=1e-3)
    q, k, v, g, scales = case.inputs(1, 130)
    check(case, backend, [q, k.abs() * 50, v.abs() * 50, g, scales])


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("torch", torch.float32), *(pytest.param("triton", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCE)],
)
def test_no_decay_over_100_000_tokens(backend, dtype):
    check_against_torch(Case(sizes=(8, 8), levels=18, decay=0, dtype=dtype, scale=0.01).inputs(1, 100_000), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("decay", [1e-6, 0.1])
def test_a_million_tokens(decay):
    """With the stronger decay, dg would drown in rounding if it were a running sum over the sequence."""
    check_against_torch(Case(levels=21, decay=decay, dtype=torch.bfloat16).inputs(1, 2**20 + 5), "triton")


def check_the_end(q, k, v, do, levels):
    """Decays cut the last tokens off from all but a few hundred before them, so these alone are compared."""
    g = -torch.rand(q.shape[:3], device=DEVICE)
    inputs = [q, k, v, g, torch.rand(*g.shape, levels, device=DEVICE, dtype=q.dtype)]

    def run(function, inputs, do):
        leaves = [x.detach().requires_grad_() for x in inputs]
        o = function(*leaves)
        return [x[:, -150:].clone() for x in (o, *torch.autograd.grad(o, leaves, do))]

    # The tail begins at a multiple of 512, so its tokens keep their levels.
    tail = q.shape[1] % 512
    found = run(lambda *x: loglinear_attention(*x, backend="triton")[0], inputs, do)
    wanted = run(loglinear_reference, [x[:, -tail:].double() for x in inputs], do[:, -tail:].double())
    for name, ours, theirs in zip(["o", *NAMES], found, wanted, strict=True):
        assert_close(name, ours, theirs, 1e-2)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 48e9:
        pytest.skip("needs 48 GB free on the GPU")
    x = torch.randn(1, 2**20 + 400, 32, 64, dtype=torch.bfloat16, device=DEVICE)
    check_the_end(x, x, x, x, levels=4)
    del x
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_more_than_65_535_chunks():
    check_the_end(*torch.randn(4, 1, 2**16 * 128 + 400, 1, 16, dtype=torch.bfloat16, device=DEVICE), levels=21)


@pytest.mark.gpu
def test_more_than_65_535_sequences_times_heads():
    inputs = Case(heads=(32, 32, 32), levels=3, dtype=HALF).inputs(2100, 3)
    found, leaves = results(inputs, backend="triton"), [x.double().requires_grad_() for x in inputs]
    wanted = with_gradients({"o": loglinear_reference(*leaves)}, dict(zip(NAMES, leaves, strict=True)))
    for name, value in wanted.items():
        assert_close(name, found[name], value, TOLERANCE[HALF])
