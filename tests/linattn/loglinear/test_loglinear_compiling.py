"""The kernels of log-linear attention compile without a GPU, fit it, and compile once for all lengths."""

import pytest
import torch

from linconvert.linattn.loglinear import loglinear_attention_with_mass, loglinear_step
from support.compiling import compile_for
from support.loglinear import Case

CAPABILITIES = [80, 89, 90]


def train(size, dtype, block, lengths):
    case = Case(heads=(4, 2, 2), sizes=(size, size), levels=5, dtype=getattr(torch, dtype))
    for length in lengths:
        inputs = [x.cpu().requires_grad_() for x in case.inputs(1, length)]
        o, mass, _ = loglinear_attention_with_mass(*inputs, block=block, backend="triton")
        torch.autograd.grad(o.sum() + mass.sum(), inputs)


def carry_and_decode(size, dtype):
    case = Case(heads=(4, 2, 2), sizes=(size, size), levels=5, dtype=getattr(torch, dtype))
    inputs, state = [x.cpu().requires_grad_() for x in case.inputs(1, 9)], None
    options = {"block": 128, "backend": "triton"}
    packed = {"output_final_state": True, "cu_seqlens": torch.tensor([0, 4, 9])}
    for _ in range(2):
        o, _, state = loglinear_attention_with_mass(*inputs, initial_state=state, **packed, **options)
    torch.autograd.grad(o.sum() + state.levels.sum(), inputs)
    with torch.no_grad():
        loglinear_attention_with_mass(*inputs, initial_state=state, **packed, **options)
    rows, index = (x[0, :2] for x in inputs), torch.arange(2)
    loglinear_step(*rows, state.levels.detach(), mass=state.mass.detach(), slots=index, positions=index, **options)


def test_the_mixers_kernels_compile_once_for_all_lengths():
    kernels = compile_for(CAPABILITIES, train, 64, "bfloat16", 128, [1, 16, 65, 1024, 5000])
    assert len(kernels) == 7 * len(CAPABILITIES)
    assert sum(kernel.wgmma for kernel in kernels) == 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_every_tiling_fits_every_gpu(size, dtype):
    assert len(compile_for(CAPABILITIES, train, size, dtype, 1, [1024])) == 7 * len(CAPABILITIES)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(64, "bfloat16"), (128, "float32")])
def test_the_kernels_for_states_fit_every_gpu(size, dtype):
    names = {kernel.name for kernel in compile_for(CAPABILITIES, carry_and_decode, size, dtype)}
    assert names >= {"_cumsum_kernel", "_read_kernel", "_write_kernel", "final_state_kernel", "loglinear_step_kernel"}
