"""Every launch configuration of log-linear attention on a real GPU, where the compiler's faults can show."""

from dataclasses import replace

import pytest
import torch

from linconvert.linattn.common.backend import gpu_of
from linconvert.linattn.loglinear import loglinear_attention_with_mass
from linconvert.linattn.loglinear.kernels import config
from support.loglinear import NAMES, Case, check

pytestmark = pytest.mark.gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Long enough for merged nodes, and for pairs that span a whole run of chunks.
LONG = Case(lengths=(4500,), heads=(2, 2, 2), levels=14, decay=0.002, dtype=BF16)
MIXER = Case(lengths=(2100, 2100), heads=(9, 3, 3), sizes=(64, 64), levels=5, block=128, mass=True, dtype=BF16)
CONTINUED = replace(MIXER, lengths=(1500, 0, 1, 700), before=(1000, 7, 0, 2040), final=True)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        *[(BF16, (size, size)) for size in (8, 32, 64, 80, 128, 256)],
        *[(BF16, sizes) for sizes in ((64, 128), (128, 32), (16, 96))],
        *[(FP16, (size, size)) for size in (32, 64, 128)],
        *[(FP32, sizes) for sizes in ((16, 16), (64, 64), (256, 80))],
    ],
    ids=str,
)
def test_every_tiling(dtype, sizes):
    check(replace(LONG, dtype=dtype, sizes=sizes), "triton")


@pytest.mark.parametrize(
    "case",
    [
        MIXER,
        replace(MIXER, dtype=FP32),
        replace(MIXER, heads=(8, 2, 2), sizes=(128, 128), lengths=(2500, 300)),
        replace(MIXER, heads=(2, 2, 2), sizes=(256, 256)),
        CONTINUED,
        replace(CONTINUED, dtype=FP32),
        replace(CONTINUED, dtype=FP16, block=3, levels=9, heads=(1, 2, 4), sizes=(128, 96)),
    ],
    ids=lambda case: f"{case.dtype}-{case.sizes}-{case.before}",
)
def test_with_the_normalizer(case):
    check(case, "triton")


def test_the_tiles_of_a_gpu_with_less_shared_memory(monkeypatch):
    monkeypatch.setattr(config, "gpu_of", lambda x: gpu_of(x)._replace(shared_memory=99 * 1024))
    check(replace(LONG, sizes=(128, 128)), "triton")


def test_packed_and_continued_sequences_never_wait_for_the_gpu_and_repeat_exactly():
    inputs = [x.requires_grad_() for x in CONTINUED.inputs(1, 900)]
    options = {"block": 128, "output_final_state": True, "cu_seqlens": torch.tensor([0, 1, 900]).int().cuda()}

    def twice():
        state = loglinear_attention_with_mass(*inputs, **options)[2]
        o, mass, state = loglinear_attention_with_mass(*inputs, initial_state=state, **options)
        return torch.autograd.grad(o.sum() + mass.sum() + state.levels.sum(), inputs)

    first = twice()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = twice()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [name for name, a, b in zip(NAMES, first, second, strict=True) if not torch.equal(a, b)]
