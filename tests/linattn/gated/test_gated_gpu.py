"""Each launch configuration of gated attention on the GPU: the interpreter cannot show a miscompilation or a race."""

import pytest
import torch

from linconvert.linattn.gated import gated_attention_with_mass
from support.gated import PATHS, attend, check, draw, in_float64, results
from support.numerics import TOLERANCE, assert_close

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PACKED = [700, 0, 1, 323]
# Length, heads, head sizes, decays, dtype, and further arguments of `draw`.
CASES = {
    "scalar 64": (1100, (32, 32, 32), (64, 64), ("g",), BF16, {"state": False, "batch": 2}),
    "scalar 128": (1100, (32, 32, 32), (128, 128), ("g",), BF16, {"state": False, "batch": 2}),
    "mixer 64": (PACKED, (9, 3, 3), (64, 64), ("g",), BF16, {"mass": True, "state": False}),
    "mixer 128": (PACKED, (32, 8, 8), (128, 128), ("g",), BF16, {"mass": True}),
    "mixer float32": (PACKED, (9, 3, 3), (64, 64), ("g",), FP32, {"mass": True}),
    "mixer float16": (PACKED, (9, 3, 3), (64, 64), ("g_gamma",), FP16, {"mass": True}),
    "no decay": (600, (2, 4, 2), (32, 16), (), BF16, {}),
    "odd sizes": (600, (4, 2, 4), (80, 96), ("g", "g_gamma"), BF16, {"decay_dtype": BF16}),
    "256": (600, (2, 2, 2), (256, 256), ("g",), BF16, {}),
    "128 float32": (600, (2, 2, 2), (128, 128), ("g", "g_gamma"), FP32, {}),
    "key 64": (1100, (32, 32, 32), (64, 64), ("gk",), BF16, {"state": False, "decay_dtype": BF16}),
    "key 128": (1100, (32, 32, 32), (128, 128), ("gk",), BF16, {"state": False, "decay_dtype": BF16}),
    "key mixer": (PACKED, (9, 3, 3), (64, 64), ("gk",), BF16, {"mass": True}),
    "key and value": (600, (2, 2, 2), (64, 64), ("gk", "gv"), BF16, {}),
    "value float16": (600, (2, 2, 2), (64, 64), ("g", "gv"), FP16, {}),
    "all float32": (600, (2, 2, 2), (32, 32), ("g", "g_gamma", "gk", "gv"), FP32, {}),
}


def schedules_of(case):
    """Split and parallel share their kernels, so one test covers both."""
    channels = {"gk", "gv"} & set(CASES[case][3])
    return [("split", "parallel")] if channels else [("split", "parallel"), ("fused",)]


@pytest.mark.parametrize(("case", "schedules"), [(c, s) for c in CASES for s in schedules_of(c)], ids=str)
def test_outputs_and_gradients(case, schedules):
    *arguments, options = CASES[case]
    for strength in (0.02, 0.7, 1.6, 3.0):
        x = draw(*arguments, **options, strength=strength)
        for schedule in schedules:
            check(x, reference=in_float64, **PATHS[schedule])
    first, second = (results(attend, x, **PATHS[schedules[0]]) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first), "two runs differ"


def test_the_mixers_training_call():
    """Dense rows, no states, and gradients that arrive broadcast: other kernels than any case above."""
    x = draw(2048, (9, 3, 3), (64, 64), dtype=BF16, batch=2, state=False)
    found = []
    for dtype, backend in ((None, "triton"), (torch.float64, "torch")):
        leaves = {name: tensor.detach().to(dtype or tensor.dtype).requires_grad_() for name, tensor in x.items()}
        o, mass, _, _ = gated_attention_with_mass(**leaves, scale=1.0, backend=backend)
        found.append([o, mass, *torch.autograd.grad(o.sum() + mass.sum(), list(leaves.values()))])
    for name, actual, expected in zip(["o", "mass", *x], *found, strict=True):
        assert_close(name, actual, expected, TOLERANCE[BF16])


@pytest.mark.parametrize("length", [16_384, 65_536])
@pytest.mark.parametrize("size", [64, 128])
def test_gradients_do_not_drift_with_the_length(length, size):
    """A dg that is summed to the end of the sequence gathers a rounding error that grows with the length."""
    x = draw(length, (2, 2, 2), (size, size), dtype=BF16, state=False, strength=1 / 16, decay_dtype=BF16)
    expected = results(in_float64, x, torch.float64, ["o"])
    for schedule in ("fused", "split"):
        for name, value in results(attend, x, outputs=["o"], **PATHS[schedule]).items():
            assert_close(f"{name}, {schedule}", value, expected[name], TOLERANCE[BF16])


def test_packed_sequences_need_no_host_synchronisation():
    *arguments, options = CASES["mixer 64"]
    x = draw(*arguments, **options)
    x["g"].requires_grad_()
    attend(**x)[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend(**x)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
