"""The scan of held tokens in Triton.

All blocks sort their candidates at once. A program then walks a leg of a sequence with its held set in registers, and
each block costs it only a bitonic merge. It starts from the totals of the legs before, which a first walk finds.
"""

import torch
from torch import Tensor

from .backend import on_card
from .exact_layout import Layout
from .held import NOBODY
from .ops_card import padded
from .ops_chunks import cdiv
from .ops_device import device_function, kernel

try:
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton kernels need the triton package") from error

_NOBODY = tl.constexpr(NOBODY)
LEG = 20
"""The most blocks that one program walks."""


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


@device_function
def _load_rising(ranks: tl.tensor, wanted: tl.tensor, N: tl.constexpr, BS: tl.constexpr) -> tl.tensor:
    """[BS]: N ranks that fall, turned so that they rise to the back."""
    o_back = BS - 1 - tl.arange(0, BS)
    return tl.load(ranks + o_back, (o_back < N) & wanted, _NOBODY)


@device_function
def _merge(b_falling: tl.tensor, b_rising: tl.tensor) -> tl.tensor:
    """The better half of two sorted lists, best first. Their maximum is that half, and is bitonic."""
    return tl.bitonic_merge(tl.maximum(b_falling, b_rising), descending=True)


@kernel("legs", "summing")
def walk_held_kernel(
    first: tl.tensor, candidates: tl.tensor, block_offsets: tl.tensor, totals: tl.tensor, held: tl.tensor,
    legs: tl.tensor, summing: tl.tensor,
    H: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, BS: tl.constexpr, LEG: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a leg's held rows or, if `summing`, its total: the best ranks that it hands to later legs."""
    i_n, i_h, o_s = (tl.program_id(0) // legs).to(tl.int64), tl.program_id(1), tl.arange(0, BS)
    begin, end = tl.load(block_offsets + i_n), tl.load(block_offsets + i_n + 1)
    start = begin + tl.program_id(0) % legs * LEG
    if start + summing * LEG >= end:
        return
    b_rank = tl.full([BS], _NOBODY, tl.int64)
    if summing == 0:
        if first is not None:
            b_rank = tl.load(first + (i_n * H + i_h) * HOLD + o_s, o_s < HOLD, _NOBODY)
        # Legs with a total are whole, so no two of them share a place.
        for i_total in range(begin // LEG, start // LEG):
            b_rank = _merge(b_rank, _load_rising(totals + (i_total * H + i_h) * HOLD, True, HOLD, BS))
    b_next = _load_rising(candidates + ((start + 1) * H + i_h) * W, start + 1 < end, W, BS)
    for i_block in range(start, tl.minimum(start + LEG, end)):
        tl.store(held + (i_block * H + i_h) * HOLD + o_s, b_rank.to(tl.int32), (o_s < HOLD) & (summing == 0))
        # The next candidates arrive while these are merged.
        b_new, b_next = b_next, _load_rising(candidates + ((i_block + 2) * H + i_h) * W, i_block + 2 < end, W, BS)
        b_rank = _merge(b_rank, b_new)
    tl.store(totals + (start // LEG * H + i_h) * HOLD + o_s, b_rank, (o_s < HOLD) & (summing != 0))


def _sorted_ranks(priority: Tensor, rows: Tensor) -> Tensor:
    (lists, count), heads = rows.shape, priority.shape[1]
    ranks = rows.new_empty(lists, heads, count)
    sort_ranks_kernel[lists, heads](priority, rows.contiguous(), ranks, H=heads, N=count, BN=padded(count))
    return ranks


def launch_scan(priority: Tensor, layout: Layout) -> Tensor:
    """See `held.choose_held`."""
    priority, heads, hold = priority.float().contiguous(), priority.shape[1], layout.hold
    held = torch.full((len(layout.start), heads, hold), -1, dtype=torch.int64, device=priority.device)
    totals, legs = held.new_empty(cdiv(len(held), LEG), heads, hold), cdiv(layout.most_blocks, LEG)
    with on_card(held):
        first = _sorted_ranks(priority, layout.held_before) if layout.remembered else None
        candidates, width = _sorted_ranks(priority, layout.candidates), padded(max(hold, layout.window))
        # One warp merges without shared memory, and twice as fast as several.
        warps = cdiv(width, 512)
        for summing in (1, 0) if legs > 1 else (0,):
            walk_held_kernel[(len(layout.block_offsets) - 1) * legs, heads](
                first, candidates, layout.block_offsets, totals, held, legs, summing,
                H=heads, HOLD=hold, W=layout.window, BS=width, LEG=LEG, num_warps=warps,
            )  # fmt: skip
    return held
