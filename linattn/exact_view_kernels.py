"""Builds a `View` in one launch, with each block's far keys ordered so that the attention kernels can skip work."""

import torch
from torch import Tensor

from .backend import on_card
from .exact_layout import Layout
from .exact_view import View
from .held import LARGEST_SORT
from .ops_card import padded
from .ops_device import kernel

try:
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton kernels need the triton package") from error


@kernel("row_stride", "head_stride", "reach")
def view_kernel(
    sink_rows: tl.tensor, held: tl.tensor, near: tl.tensor, starts: tl.tensor, queries: tl.tensor, position: tl.tensor,
    rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor,
    row_stride: tl.tensor, head_stride: tl.tensor, reach: tl.tensor,
    H: tl.constexpr, SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, BF: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Far keys that every query sees come first, then those that some see, and then the columns without a row."""
    FAR: tl.constexpr = SINKS + HOLD
    i_list = tl.program_id(0).to(tl.int64)
    i_block, first = i_list // H, i_list * (FAR + 2 * W)
    start, position = tl.load(starts + i_block), position + i_list % H * head_stride
    leads = (i_block % 2 == 0) & (tl.load(queries + i_block * 3 + 2) == W)

    o_f = tl.arange(0, BF)
    b_sink = tl.load(sink_rows + i_block * SINKS + o_f, o_f < SINKS, -1)
    b_row = tl.maximum(b_sink, tl.load(held + i_list * HOLD + (o_f - SINKS), (o_f >= SINKS) & (o_f < FAR), -1))
    b_offset = (tl.load(position + b_row * row_stride, b_row >= 0, 0) - start).to(tl.int32)
    # The next block holds the best of these, and some of this block's own tokens.
    b_next = tl.load(held + (i_list + H) * HOLD + o_f, leads & (o_f < HOLD), -1)
    b_next_offset = (tl.load(position + b_next * row_stride, b_next >= 0, 0) - start).to(tl.int32)
    m_stays = o_f < SINKS + tl.sum(((b_next >= 0) & (b_next_offset < 0)).to(tl.int32))
    m_seen = (b_row >= 0) & (b_offset < 0) & (b_offset + reach > 0)
    m_plain = m_seen & (b_offset + W <= 0) & (b_offset + reach >= W)
    plain, seen = tl.sum(m_plain.to(tl.int32)), tl.sum(m_seen.to(tl.int32))
    b_plain, b_seen = tl.cumsum(m_plain.to(tl.int32), 0), tl.cumsum(m_seen.to(tl.int32), 0)
    o_far = first + tl.where(m_plain, b_plain - 1, tl.where(m_seen, plain + b_seen - b_plain - 1, seen + o_f - b_seen))
    tl.store(rows + o_far, tl.where(m_seen, b_row, -1).to(tl.int32), o_f < FAR)
    tl.store(since + o_far, tl.where(m_seen, b_offset + W, 2 * W), o_f < FAR)
    tl.store(until + o_far, tl.where(m_stays, b_offset + reach, tl.minimum(b_offset + reach, W)), o_f < FAR)
    tl.store(counts + i_list * 2, plain)
    tl.store(counts + i_list * 2 + 1, seen)

    o_n = tl.arange(0, BN)
    b_near = tl.load(near + i_block * (2 * W) + o_n, o_n < 2 * W, -1)
    tl.store(rows + first + FAR + o_n, b_near.to(tl.int32), o_n < 2 * W)
    tl.store(since + first + FAR + o_n, tl.where(b_near >= 0, o_n - W, 2 * W), o_n < 2 * W)
    m_sink = leads & (o_n >= W) & (start + o_n - W < SINKS)
    tl.store(until + first + FAR + o_n, o_n - W + tl.where(m_sink, reach, tl.minimum(reach, W)), o_n < 2 * W)
    tl.debug_barrier()  # Some of those are now overwritten, by other threads.
    tl.store(until + first + FAR + W + b_next_offset, b_next_offset + reach, (b_next >= 0) & (b_next_offset >= 0))


def launch_view(layout: Layout, held: Tensor, position: Tensor, reach: int) -> View:
    """See `exact.view_of`."""
    (blocks, heads, hold), sinks, window = held.shape, layout.sinks, layout.window
    rows, since, until = (held.new_empty(blocks, heads, sinks + hold + 2 * window, dtype=torch.int32) for _ in range(3))
    counts = rows.new_empty(blocks, heads, 2)
    with on_card(rows):
        view_kernel[(blocks * heads,)](
            layout.sink_rows.contiguous(), held.contiguous(), layout.near.contiguous(), layout.start,
            layout.queries.contiguous(), position,
            rows, since, until, counts, *position.stride(), reach,
            H=heads, SINKS=sinks, HOLD=hold, W=window, BF=padded(sinks + hold), BN=padded(2 * window),
        )  # fmt: skip
    return View(layout.queries, rows, since, until, counts, window, paired=hold + window <= LARGEST_SORT)
