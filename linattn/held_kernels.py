"""The scan of held tokens in Triton: one program walks a sequence's blocks with its held set in registers."""

import torch
from torch import Tensor

from .backend import on_card
from .held import NOBODY
from .ops_card import padded
from .ops_device import kernel

try:
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton kernels need the triton package") from error

_NOBODY = tl.constexpr(NOBODY)


@kernel()
def scan_kernel(
    first: tl.tensor, candidates: tl.tensor, block_offsets: tl.tensor, held: tl.tensor,
    H: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    i_n, i_h = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i_block, end = tl.load(block_offsets + i_n), tl.load(block_offsets + i_n + 1)
    o_s = tl.arange(0, BS)
    m_held, m_new = o_s < HOLD, (o_s >= HOLD) & (o_s < HOLD + W)
    b_rank = tl.load(first + (i_n * HOLD + o_s) * H + i_h, m_held, _NOBODY)
    tl.store(held + (i_block * H + i_h) * HOLD + o_s, b_rank.to(tl.int32), m_held)
    i_block += 1
    while i_block < end:
        b_new = tl.load(candidates + (i_block * W + o_s - HOLD) * H + i_h, m_new, _NOBODY)
        b_rank = tl.sort(tl.where(m_held, b_rank, b_new), descending=True)
        tl.store(held + (i_block * H + i_h) * HOLD + o_s, b_rank.to(tl.int32), m_held)
        i_block += 1


def launch_scan(first: Tensor, candidates: Tensor, block_offsets: Tensor) -> Tensor:
    """The held rows [blocks, H, hold], from ranks: each sequence's first [N, hold, H] and [blocks, window, H]."""
    (sequences, hold, heads), (blocks, window, _) = first.shape, candidates.shape
    held = torch.full((blocks, heads, hold), -1, dtype=torch.int64, device=first.device)
    with on_card(held):
        scan_kernel[(sequences, heads)](
            first.contiguous(), candidates.contiguous(), block_offsets, held,
            H=heads, HOLD=hold, W=window, BS=padded(hold + window), num_warps=4,
        )  # fmt: skip
    return held
