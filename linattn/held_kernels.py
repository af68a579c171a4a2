"""The scan of held tokens in Triton.

All blocks sort their candidates at once. One program then walks a sequence with its held set sorted in registers, and
each block costs it only a bitonic merge.
"""

import torch
from torch import Tensor

from .backend import on_card
from .exact_layout import Layout
from .held import NOBODY
from .ops_card import padded
from .ops_device import device_function, kernel

try:
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton kernels need the triton package") from error

_NOBODY = tl.constexpr(NOBODY)


@device_function
def load_rank(priority: tl.tensor, b_order: tl.tensor, m_used: tl.tensor) -> tl.tensor:
    """As `held.rank`, for the priorities at these pointers."""
    b_bits = tl.load(priority, m_used, 0).to(tl.int32, bitcast=True)
    return tl.where(m_used, ((b_bits ^ ((b_bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) + b_order, _NOBODY)


@kernel()
def sort_ranks_kernel(
    priority: tl.tensor, rows: tl.tensor, ranks: tl.tensor, H: tl.constexpr, N: tl.constexpr, BN: tl.constexpr
) -> None:
    """The ranks [lists, H, N] of the rows [lists, N], best first."""
    i_list, i_h, o_n = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BN)
    b_row = tl.load(rows + i_list * N + o_n, o_n < N, -1)
    b_rank = tl.sort(load_rank(priority + b_row * H + i_h, b_row, b_row >= 0), descending=True)
    tl.store(ranks + (i_list * H + i_h) * N + o_n, b_rank, o_n < N)


@kernel()
def walk_held_kernel(
    first: tl.tensor, candidates: tl.tensor, block_offsets: tl.tensor, held: tl.tensor,
    H: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    i_n, i_h, o_s = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BS)
    i_block, end = tl.load(block_offsets + i_n), tl.load(block_offsets + i_n + 1)
    # The held ranks fall from the front and the candidates rise to the back, which makes the list bitonic.
    m_held, m_new, p_new = o_s < HOLD, o_s >= BS - W, candidates + i_h * W + (BS - 1 - o_s)
    if first is None:
        b_rank = tl.full([BS], _NOBODY, tl.int64)
    else:
        b_rank = tl.load(first + (i_n * H + i_h) * HOLD + o_s, m_held, _NOBODY)
    b_next = tl.load(p_new + (i_block + 1) * H * W, m_new & (i_block + 1 < end), _NOBODY)
    while i_block < end:
        tl.store(held + (i_block * H + i_h) * HOLD + o_s, b_rank.to(tl.int32), m_held)
        i_block += 1
        # The next candidates arrive while these are merged.
        b_new = b_next
        b_next = tl.load(p_new + (i_block + 1) * H * W, m_new & (i_block + 1 < end), _NOBODY)
        b_rank = tl.bitonic_merge(tl.where(m_held, b_rank, b_new), descending=True)


def _sorted_ranks(priority: Tensor, rows: Tensor) -> Tensor:
    (lists, count), heads = rows.shape, priority.shape[1]
    ranks = rows.new_empty(lists, heads, count)
    sort_ranks_kernel[lists, heads](priority, rows.contiguous(), ranks, H=heads, N=count, BN=padded(count))
    return ranks


def launch_scan(priority: Tensor, layout: Layout) -> Tensor:
    """See `held.choose_held`."""
    priority, heads, hold = priority.float().contiguous(), priority.shape[1], layout.hold
    held = torch.full((len(layout.start), heads, hold), -1, dtype=torch.int64, device=priority.device)
    with on_card(held):
        first = _sorted_ranks(priority, layout.held_before) if layout.remembered else None
        walk_held_kernel[len(layout.block_offsets) - 1, heads](
            first, _sorted_ranks(priority, layout.candidates), layout.block_offsets, held,
            H=heads, HOLD=hold, W=layout.window, BS=padded(hold + layout.window), num_warps=4,
        )  # fmt: skip
    return held
