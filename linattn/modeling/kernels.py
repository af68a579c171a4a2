"""Copies several tensors in one launch. Around a mixer's CUDA graph, 15 launches would take a tenth of its time."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel

_ELEMENTS = 2048


@kernel()
def copy_kernel(targets: tl.tuple, sources: tl.tuple, counts: tl.tuple, BLOCK: tl.constexpr) -> None:
    o_x = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(sources)):
        if tl.program_id(0) * BLOCK < counts[i]:
            tl.store(targets[i] + o_x, tl.load(sources[i] + o_x, o_x < counts[i]), o_x < counts[i])


def launch_copies(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Writes each source to the front of its target, which is contiguous."""
    pairs = [(target, x.contiguous()) for target, x in zip(targets, sources, strict=True) if x.numel()]
    counts = tuple(x.numel() for _, x in pairs)
    with on_device(sources[0]):
        copy_kernel[(cdiv(max(counts), _ELEMENTS),)](*zip(*pairs, strict=True), counts, BLOCK=_ELEMENTS)
