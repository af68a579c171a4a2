"""The kernels of gated attention compile without a GPU, fit it, and compile once for all lengths."""

from collections import Counter

import pytest
import torch

from linconvert.linattn.gated import gated_step
from support.compiling import compile_for
from support.gated import attend, draw, results

CAPABILITIES = [80, 89, 90]


def train(lengths, heads, size, decays, dtype, schedule):
    for length in lengths:
        x = draw(length, heads, (size, size), decays, getattr(torch, dtype), mass="gv" not in decays)
        results(attend, x, backend="triton", schedule=schedule)


def train_and_decode(schedule):
    train([[1], [16, 3], [64] * 16, [5000]], (9, 3, 3), 64, ["g"], "bfloat16", schedule)
    for rows in (1, 16):
        x = draw(1, (9, 3, 3), (64, 64), dtype=torch.bfloat16, batch=rows, mass=True)
        token = (x[name][:, 0] for name in "qkvg")
        gated_step(*token, x["initial_state"], mass=x["initial_mass"], slots=torch.arange(rows), backend="triton")


def test_the_mixers_kernels_compile_once_for_all_lengths():
    kernels = compile_for(90, train_and_decode, "auto")
    # Forward: sums, reduction and scan. Backward: sums, reduction, and scans for dq, dk and dv. Then the step.
    assert len(kernels) == 9
    assert all(kernel.wgmma for kernel in kernels if kernel.name == "chunk_scan_kernel")


def test_the_mixers_kernels_fit_older_gpus():
    kernels = compile_for([80, 89], train_and_decode, "fused")
    # sm89 has too little shared memory to pipeline the scans, so there dk and dv share a launch.
    assert Counter(kernel.capability for kernel in kernels) == {80: 5, 89: 4}


def test_a_decay_per_key_compiles():
    assert any(kernel.wgmma for kernel in compile_for(90, train, [9], (2, 2, 2), 64, ["gk"], "bfloat16", "split"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("decays", [["g"], ["gk"], ["g", "gk", "gv"]], ids=str)
@pytest.mark.parametrize("heads", [(2, 2, 2), (8, 2, 2)], ids=str)
def test_every_tiling_fits_every_gpu(heads, decays, size, dtype):
    kernels = compile_for(CAPABILITIES, train, [3000], heads, size, decays, dtype, "split")
    # Forward: sums, reduction and scan. Backward: a reduction, and at least two launches of scans.
    assert len(kernels) >= 6 * len(CAPABILITIES)
