"""Faults that users have met in such kernels, on every schedule."""

import math

import pytest
import torch

from linconvert.linattn import gated_attention
from support.gated import HALF, PATHS, attend, by_reference, check, draw, in_float64, results
from support.numerics import DEVICE, assert_close
from support.poison import among_nans, poisoned_memory

SCHEDULES = list(PATHS)[1:]
every_path = pytest.mark.parametrize("path", PATHS)


@every_path
@pytest.mark.parametrize("length", [1, 63, 64, 65, 129])
def test_nan_around_inputs_and_outputs(path, length):
    x = draw(length, sizes=(12, 20), dtype=HALF, mass=True)
    x = {name: among_nans(tensor.shape, tensor.dtype, DEVICE)[0].copy_(tensor) for name, tensor in x.items()}
    with poisoned_memory() as allocations:
        check(x, **PATHS[path])
    assert allocations or path == "torch"


@every_path
def test_empty_sequences_pass_their_states_through(path):
    x = draw([0, 64, 0, 0, 3, 0], dtype=HALF, mass=True)
    with poisoned_memory():
        check(x, **PATHS[path])
    assert torch.equal(attend(**x, **PATHS[path])[2][2], x["initial_state"][2])


@every_path
@pytest.mark.parametrize("shape", [{"length": 0}, {"length": [0, 0]}, {"batch": 0}], ids=str)
def test_no_tokens_at_all(path, shape):
    x = draw(**shape)
    found = results(attend, x, **PATHS[path])
    assert found["o"].shape == x["v"].shape
    assert torch.equal(found["state"], x["initial_state"])
    assert found["d initial_state"].isfinite().all()


@every_path
def test_non_contiguous_inputs(path):
    x = draw([5, 4], (2, 2, 2), mass=True)
    strided = {name: torch.stack([tensor, tensor * 0], -1)[..., 0] for name, tensor in x.items()}
    strided["k"] = x["k"].transpose(1, 2).contiguous().transpose(1, 2)
    assert not any(tensor.is_contiguous() for tensor in strided.values())
    check(strided, **PATHS[path])


@every_path
def test_a_broadcast_gradient(path):
    x = draw(9)
    gradients = []
    for function in (by_reference, lambda **x: attend(**x, **PATHS[path])):
        k = x["k"].clone().requires_grad_()
        gradients += torch.autograd.grad(sum(output.sum() for output in function(**x | {"k": k})), k)
    assert_close("d k", *gradients, 1e-5)


@every_path
@pytest.mark.parametrize("scale", [0.0, -2.5])
def test_gradients_when_the_scale_is_not_one(path, scale):
    check(draw(20, mass=True), scale=scale, **PATHS[path])


@every_path
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_packed_sequences_do_not_leak(path):
    x = draw([3, 66, 5], dtype=HALF)
    clean = results(attend, x, **PATHS[path])
    for name in ("q", "k", "v", "g"):
        x[name][:, :3] = x[name][:, 69:] = math.nan
    x["initial_state"][0::2] = math.nan
    for name, value in results(attend, x, **PATHS[path]).items():
        middle = 1 if "state" in name else (0, slice(3, 69))
        assert torch.equal(value[middle], clean[name][middle]), name


@pytest.mark.parametrize(
    ("path", "decays"),
    [(path, ("g",)) for path in PATHS] + [(path, ("gk", "gv")) for path in ("torch", "split", "parallel")],
    ids=str,
)
def test_a_log_decay_of_minus_20(path, decays):
    x = draw(20, decays=decays)
    x |= {name: torch.full_like(x[name], -20 / len(decays)) for name in decays}
    # The decays' gradients are about 1e-9 of the others, and must still be right.
    check(x, **PATHS[path])
    half = x | {name: x[name].to(HALF) for name in "qkv"}
    assert all(value.isfinite().all() for value in results(attend, half, **PATHS[path]).values())


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("decay", ["g", "gk"])
def test_a_decay_of_zero_resets_the_state(backend, decay):
    x = draw(30, decays=(decay,))
    x[decay][:, 2::7] = -math.inf
    check(x, backend=backend)


@every_path
def test_a_state_beyond_the_range_of_float16(path):
    x = draw(9, dtype=torch.float16, mass=True)
    x["initial_state"] *= 1e5
    x["initial_mass"] *= 1e5
    check(x, scale=1e-3, outputs=["o", "mass"], **PATHS[path])


@pytest.mark.parametrize("path", ["torch", *(pytest.param(path, marks=pytest.mark.gpu) for path in SCHEDULES)])
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_no_decay_over_100_000_tokens(path, dtype):
    x = draw(100_000, sizes=(8, 8), dtype=dtype, strength=0)
    check(x, reference=in_float64, **PATHS[path])


def check_the_end(x, do, **options):
    """Decays make the last tokens independent of all but a few hundred before them, so these alone are compared."""

    def run(function, x, do):
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in x.items()}
        o, _ = function(**leaves)
        return [tensor[:, -150:] for tensor in (o, *torch.autograd.grad(o, list(leaves.values()), do))]

    actual = run(lambda **x: gated_attention(**x, **options), x, do)
    expected = run(by_reference, {name: tensor[:, -300:].double() for name, tensor in x.items()}, do[:, -300:].double())
    for name, ours, theirs in zip(["o", *x], actual, expected, strict=True):
        assert_close(name, ours, theirs, 1e-2)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("needs 70 GB on the GPU")
    x = torch.randn(1, 2**20 + 200, 32, 64, dtype=torch.bfloat16, device=DEVICE)
    g = -torch.rand(x.shape[:-1], device=DEVICE)
    for schedule in SCHEDULES:
        check_the_end({"q": x, "k": x, "v": x, "g": g}, x, **PATHS[schedule])
        torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("path", SCHEDULES)
def test_more_than_65_535_chunks(path):
    q, k, v, do = torch.randn(4, 1, 2**16 * 128 + 8, 1, 16, dtype=torch.bfloat16, device=DEVICE)
    check_the_end({"q": q, "k": k, "v": v, "g": -torch.rand(q.shape[:-1], device=DEVICE)}, do, **PATHS[path])


@pytest.mark.gpu
@pytest.mark.parametrize("path", SCHEDULES)
def test_more_than_65_535_sequences_times_heads(path):
    check(draw(3, (32, 32, 32), dtype=HALF, batch=2100), reference=in_float64, **PATHS[path])
