"""Copies slots inside a CUDA graph, where the host cannot know which."""

import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.kernels import kernel

PROGRAMS_PER_SLOT = 128


@kernel()
def copy_slots_kernel(
    pool: tl.tensor, sources: tl.tensor, targets: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BW: tl.constexpr
) -> None:
    target = tl.load(targets + tl.program_id(1)).to(tl.int64)
    if target < 0:
        return
    source = tl.load(sources + tl.program_id(1)).to(tl.int64)
    for first in range(tl.program_id(0) * BW, WIDTH, tl.num_programs(0) * BW):
        o_w = first + tl.arange(0, BW)
        tl.store(pool + target * STRIDE + o_w, tl.load(pool + source * STRIDE + o_w, o_w < WIDTH), o_w < WIDTH)


def launch_copy_slots(pool: Tensor, sources: Tensor, targets: Tensor) -> None:
    """pool[targets] = pool[sources] for `pool` [slots, width], except where a target is negative."""
    copy_slots_kernel[(PROGRAMS_PER_SLOT, len(targets))](
        pool, sources, targets, WIDTH=pool.shape[1], STRIDE=pool.stride(0), BW=4096, num_warps=8
    )
