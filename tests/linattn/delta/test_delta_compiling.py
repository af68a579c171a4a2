"""The kernels of the gated delta rule compile without a GPU, fit it, and compile once for all lengths."""

import pytest
import torch

from linconvert.linattn.delta import delta_step
from support.compiling import compile_for
from support.delta import attend, draw
from support.gated import results

CAPABILITIES = [80, 89, 90]


def train_and_decode(lengths, heads, size, dtype):
    options = {"use_qk_l2norm_in_kernel": True, "backend": "triton"}
    for length in lengths:
        x = {name: t.cpu() for name, t in draw(length, heads, (size, size), getattr(torch, dtype)).items()}
        results(attend, x, **options)
        token = (x[name][:, 0] for name in ("q", "k", "v", "g", "beta"))
        delta_step(*token, x["initial_state"], slots=torch.arange(1), **options)


def test_the_kernels_compile_once_for_all_lengths():
    kernels = compile_for(90, train_and_decode, [[1], [16, 3], [64] * 16, [5000]], (3, 3, 9), 64, "bfloat16")
    assert [kernel.wgmma for kernel in kernels] == [True] * 4 + [False]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_kernels_of_a_split_fit_every_gpu(dtype):
    assert len(compile_for(CAPABILITIES, train_and_decode, [9000], (1, 1, 1), 128, dtype)) == 9 * len(CAPABILITIES)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("heads", [(2, 2, 4), (8, 2, 2)], ids=str)
def test_every_tiling_fits_every_gpu(heads, size, dtype):
    assert len(compile_for(CAPABILITIES, train_and_decode, [9], heads, size, dtype)) == 5 * len(CAPABILITIES)
