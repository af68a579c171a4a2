"""Faults that users have met in such kernels, on both paths."""

import math

import pytest
import torch

from linconvert.linattn import delta_attention
from support.delta import BACKENDS, attend, check, draw, in_float64
from support.gated import HALF, results
from support.numerics import DEVICE, assert_close
from support.poison import among_nans, poisoned_memory

both_paths = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("length", [1, 65, [0, 64, 0, 3, 0]], ids=str)
def test_nan_around_inputs_and_outputs(length):
    x = draw(length, sizes=(12, 20), dtype=HALF)
    for name in x.keys() - {"cu_seqlens"}:
        x[name] = among_nans(x[name].shape, x[name].dtype, DEVICE)[0].copy_(x[name])
    with poisoned_memory() as allocations:
        check(x, "triton", use_qk_l2norm_in_kernel=True)
    assert allocations


@both_paths
@pytest.mark.parametrize("shape", [{"length": 0}, {"length": [0, 0]}, {"batch": 0}], ids=str)
def test_no_tokens_at_all(backend, shape):
    x = draw(**shape)
    found = results(attend, x, backend=backend)
    assert found["o"].shape == x["v"].shape
    assert torch.equal(found["state"], x["initial_state"])
    assert found["d initial_state"].isfinite().all()


@both_paths
def test_non_contiguous_inputs_and_a_negative_scale(backend):
    strided = {name: torch.stack([tensor, tensor * 0], -1)[..., 0] for name, tensor in draw([5, 4]).items()}
    assert not any(tensor.is_contiguous() for tensor in strided.values())
    check(strided, backend, scale=-2.5)


@both_paths
@pytest.mark.filterwarnings("ignore:invalid value")
def test_packed_sequences_do_not_leak(backend):
    x = draw([3, 20, 5], dtype=HALF)
    clean = results(attend, x, backend=backend)
    for name in ("q", "k", "v", "g", "beta"):
        x[name][:, :3] = x[name][:, 23:] = math.nan
    x["initial_state"][0::2] = math.nan
    for name, value in results(attend, x, backend=backend).items():
        middle = 1 if "state" in name else (0, slice(3, 23))
        assert torch.equal(value[middle], clean[name][middle]), name


@both_paths
def test_a_log_decay_of_minus_20(backend):
    x = draw(20)
    # dg is about 1e-9 of the other gradients, and must still be right.
    check(x | {"g": torch.full_like(x["g"], -20)}, backend)


@both_paths
def test_gates_at_their_limits_and_keys_of_zero(backend):
    x = draw(30, unit_keys=False)
    x["g"][:, 2::7], x["beta"][:, 1::5], x["beta"][:, 3::5], x["k"][:, 4::9] = -math.inf, 0, 2, 0
    check(x, backend, use_qk_l2norm_in_kernel=True)


@both_paths
def test_a_run_of_nearly_equal_keys(backend):
    """As a repeated token gives. A power series for the inverse would have terms of 1e18 here."""
    x = draw(64, dtype=HALF, strength=0.001, unit_keys=False)
    x["k"], x["beta"] = x["k"][:, :1] + 0.2 * x["k"], 0.9 + 0.1 * x["beta"]
    actual = attend(**x, use_qk_l2norm_in_kernel=True, backend=backend)
    wide = {name: tensor.double() for name, tensor in x.items()}
    expected = in_float64(**wide, use_qk_l2norm_in_kernel=True)
    for name, ours, theirs in zip(("o", "state"), actual, expected, strict=True):
        assert_close(name, ours, theirs, 4 * torch.finfo(HALF).eps)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_no_decay_over_50_000_tokens(dtype):
    check(draw(50_000, dtype=dtype, strength=0), "triton", reference=in_float64)


@pytest.mark.gpu
def test_more_than_65_535_sequences_times_heads():
    check(draw(3, (32, 32, 32), dtype=HALF, batch=2100), "triton", reference=in_float64)


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    """Decays make the last tokens independent of all but a few hundred before them, so these alone are compared."""
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB free on the GPU")

    def run(x, g, backend):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, x, x, g, -g)]
        o, _ = delta_attention(*leaves, use_qk_l2norm_in_kernel=True, backend=backend)
        return [tensor[:, -150:] for tensor in (o, *torch.autograd.grad(o, leaves, x.flip(-1)))]

    x = torch.randn(1, 2**20 + 200, 32, 64, dtype=torch.bfloat16, device=DEVICE)
    g = -torch.rand(x.shape[:-1], device=DEVICE)
    expected = run(x[:, -300:].double(), g[:, -300:].double(), "torch")
    for name, ours, theirs in zip(("o", "dq", "dk", "dv", "dg", "d beta"), run(x, g, "triton"), expected, strict=True):
        assert_close(name, ours, theirs, 2e-2)
