"""Each launch configuration of the gated delta rule on a GPU, where a miscompilation or a race can show."""

import pytest
import torch

from linconvert.linattn.common.backend import gpu_of
from linconvert.linattn.delta.kernels import launch
from support.delta import attend, check, draw, in_float64
from support.gated import results

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PACKED = [700, 0, 1, 323]
# Length, heads, head sizes, dtype, whether the kernels normalise q and k, and further arguments of `draw`.
CASES = {
    "64": (1100, (32, 32, 32), (64, 64), BF16, True, {"state": False, "batch": 2}),
    "128": (1100, (32, 32, 32), (128, 128), BF16, True, {"state": False, "batch": 2}),
    "grouped values 64": (PACKED, (3, 3, 9), (64, 64), BF16, True, {}),
    "grouped values 128": (PACKED, (8, 8, 32), (128, 128), BF16, True, {"decay_dtype": BF16}),
    "grouped queries": (PACKED, (8, 2, 2), (128, 128), BF16, False, {}),
    "split 64": (9000, (3, 3, 9), (64, 64), BF16, True, {}),
    "split 128": ([9000, 0, 700], (2, 2, 2), (128, 128), BF16, True, {}),
    "split float32": (8200, (2, 1, 1), (64, 64), FP32, True, {}),
    "narrow": (600, (2, 4, 2), (32, 16), BF16, False, {}),
    "odd sizes": (600, (4, 2, 4), (80, 96), BF16, True, {}),
    "wide values": (600, (2, 2, 2), (128, 256), BF16, False, {}),
    # With so large a state and a strong decay, a few tokens at each sequence's ends make up nearly all of dg's norm.
    # It takes many sequences for an RMS error to be more than the luck of a handful of values.
    "256": (300, (2, 2, 2), (256, 256), BF16, True, {"batch": 16}),
    "float16": (PACKED, (3, 3, 9), (64, 64), FP16, True, {}),
    "float32": (PACKED, (3, 3, 9), (64, 64), FP32, True, {}),
    "128 float32": (600, (4, 2, 2), (128, 128), FP32, False, {}),
}


def check_case(case):
    *arguments, l2norm, options = CASES[case]
    for strength in (0.02, 0.7, 3.0):
        x = draw(*arguments, **options, strength=strength, unit_keys=not l2norm)
        check(x, "triton", reference=in_float64, use_qk_l2norm_in_kernel=l2norm)
    first, second = (results(attend, x, backend="triton", use_qk_l2norm_in_kernel=l2norm) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first), "two runs differ"


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case):
    check_case(case)


def test_the_tiles_of_a_gpu_with_less_shared_memory(monkeypatch):
    monkeypatch.setattr(launch, "gpu_of", lambda x: gpu_of(x)._replace(shared_memory=99 * 1024))
    check_case("grouped values 128")


def test_packed_sequences_need_no_host_synchronisation():
    x = draw(PACKED, (3, 3, 9), (64, 64), BF16) | {"use_qk_l2norm_in_kernel": True}
    x["g"].requires_grad_()
    attend(**x)[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend(**x)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
