"""Selects the held tokens of every block in Triton, and builds the `BlockView`.

Selection is a top-k scan. All blocks sort their candidates in parallel. A program then scans one segment of a sequence
with the held set in registers, at one bitonic merge for each block. It starts from the top-k of the earlier segments,
which a first launch computes. A set too large for registers is found by one sort, which each block then filters.
In short, fresh sequences each candidate just counts those that beat it.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel
from linconvert.linattn.exact.types import LARGEST_SORT, NO_TOKEN, BlockTables, BlockView, rank

_NO_TOKEN = tl.constexpr(NO_TOKEN)
SEGMENT = 20
"""The most blocks of a sequence that one program scans. Longer ones are cut into about the root of as many parts."""
COUNTED = 2**17
"""Counting is the quicker way up to this many comparisons for each held token."""
FILTERED = 1024
"""The candidates that a program filters at a time."""
COLUMNS = 4096
"""The most columns of a view that a program writes at a time."""


@device_function
def load_rank(priority: tl.tensor, b_order: tl.tensor, m_used: tl.tensor) -> tl.tensor:
    """`rank` of types.py, for the priorities at these pointers."""
    b_bits = tl.load(priority, m_used, 0).to(tl.int32, bitcast=True)
    return tl.where(m_used, ((b_bits ^ ((b_bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) + b_order, _NO_TOKEN)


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
    """[BS]: N descending ranks, reversed so that they ascend to the last entry."""
    o_back = BS - 1 - tl.arange(0, BS)
    return tl.load(ranks + o_back, (o_back < N) & wanted, _NO_TOKEN)


@device_function
def _merge(b_falling: tl.tensor, b_rising: tl.tensor) -> tl.tensor:
    """The better half of two sorted lists, best first. Their maximum is that half, and is bitonic."""
    return tl.bitonic_merge(tl.maximum(b_falling, b_rising), descending=True)


@kernel("segment", "segments", "summing")
def scan_held_kernel(
    first: tl.tensor, candidates: tl.tensor, block_offsets: tl.tensor, totals: tl.tensor, held: tl.tensor,
    segment: tl.tensor, segments: tl.tensor, summing: tl.tensor,
    H: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a segment's held rows or, if `summing`, its total: the best ranks that it hands to later segments."""
    i_n, i_h, o_s = (tl.program_id(0) // segments).to(tl.int64), tl.program_id(1), tl.arange(0, BS)
    begin, end = tl.load(block_offsets + i_n), tl.load(block_offsets + i_n + 1)
    start = begin + tl.program_id(0) % segments * segment
    if start + summing * segment >= end:
        return
    b_rank = tl.full([BS], _NO_TOKEN, tl.int64)
    if summing == 0:
        if first is not None:
            b_rank = tl.load(first + (i_n * H + i_h) * HOLD + o_s, o_s < HOLD, _NO_TOKEN)
        # Segments with a total are whole, so no two of them share a place.
        for i_total in range(begin // segment, start // segment):
            b_rank = _merge(b_rank, _load_rising(totals + (i_total * H + i_h) * HOLD, True, HOLD, BS))
    b_next = _load_rising(candidates + ((start + 1) * H + i_h) * W, start + 1 < end, W, BS)
    for i_block in range(start, tl.minimum(start + segment, end)):
        tl.store(held + (i_block * H + i_h) * HOLD + o_s, b_rank.to(tl.int32), (o_s < HOLD) & (summing == 0))
        # The next candidates arrive while these are merged.
        b_new, b_next = b_next, _load_rising(candidates + ((i_block + 2) * H + i_h) * W, i_block + 2 < end, W, BS)
        b_rank = _merge(b_rank, b_new)
    tl.store(totals + (start // segment * H + i_h) * HOLD + o_s, b_rank, (o_s < HOLD) & (summing != 0))


def _sorted_ranks(priority: Tensor, rows: Tensor) -> Tensor:
    (lists, count), heads = rows.shape, priority.shape[1]
    ranks = rows.new_empty(lists, heads, count)
    shape = {"H": heads, "N": count, "BN": padded(count)}
    sort_ranks_kernel[lists, heads](priority, rows.contiguous(), ranks, **shape, num_warps=1 if count <= 128 else 4)
    return ranks


def launch_scan(priority: Tensor, tables: BlockTables) -> Tensor:
    """`choose_held` in Triton."""
    priority, heads, hold = priority.float().contiguous(), priority.shape[1], tables.hold
    held = torch.full((tables.start.shape[0], heads, hold), -1, dtype=torch.int64, device=priority.device)
    segment = SEGMENT if tables.max_blocks <= SEGMENT else math.isqrt(tables.max_blocks)
    totals, segments = held.new_empty(cdiv(held.shape[0], segment), heads, hold), cdiv(tables.max_blocks, segment)
    with on_device(held):
        first = _sorted_ranks(priority, tables.held_before) if tables.cached_rows else None
        candidates, width = _sorted_ranks(priority, tables.candidates), padded(max(hold, tables.window))
        # One warp merges without shared memory, and twice as fast as several.
        warps = cdiv(width, 512)
        for summing in (1, 0) if segments > 1 else (0,):
            scan_held_kernel[(tables.block_offsets.shape[0] - 1) * segments, heads](
                first, candidates, tables.block_offsets, totals, held, segment, segments, summing,
                H=heads, HOLD=hold, W=tables.window, BS=width, num_warps=warps,
            )  # fmt: skip
    return held


@kernel("entries")
def filter_held_kernel(
    order: tl.tensor, rows: tl.tensor, since: tl.tensor, owner: tl.tensor, bounds: tl.tensor, held: tl.tensor,
    entries: tl.tensor, hold: tl.tensor, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Walks a sequence's candidates in their `order` [H, entries], and takes those that compete `since` this block."""
    i_block, i_h = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    p_bound = bounds + tl.load(owner + i_block)
    i_n, end, found = tl.load(p_bound), tl.load(p_bound + 1), 0
    held += (i_block * tl.num_programs(1) + i_h) * hold
    while (i_n < end) & (found < hold):
        o_n = i_n + tl.arange(0, BN)
        b_entry = tl.load(order + i_h * entries + o_n, o_n < end, 0)
        b_row = tl.load(rows + b_entry, o_n < end, -1)
        m_taken = (b_row >= 0) & (tl.load(since + b_entry) <= i_block)
        o_to = found + tl.cumsum(m_taken.to(tl.int32), 0) - 1
        tl.store(held + o_to, b_row, m_taken & (o_to < hold))
        found += tl.sum(m_taken.to(tl.int32))
        i_n += BN


def launch_filter(priority: Tensor, tables: BlockTables) -> Tensor:
    """`choose_held` in Triton, for any number of held tokens."""
    (rows, since, bounds), (blocks, heads) = tables.all_candidates, (len(tables.start), priority.shape[1])
    order = rank(priority.detach().T[:, rows], rows.clamp_min(0)).argsort(descending=True)
    if len(bounds) > 2:
        order = order.gather(1, tables.owner[since][order].argsort(stable=True))
    held = rows.new_full((blocks, heads, tables.hold), -1)
    with on_device(held):
        filter_held_kernel[blocks, heads](
            order.contiguous(), rows, since, tables.owner, bounds, held, len(rows), tables.hold, BN=FILTERED
        )
    return held


@kernel("hold")
def count_held_kernel(
    priority: tl.tensor, candidates: tl.tensor, owner: tl.tensor, block_offsets: tl.tensor, held: tl.tensor,
    hold: tl.tensor, H: tl.constexpr, W: tl.constexpr, BC: tl.constexpr, BW: tl.constexpr,
) -> None:  # fmt: skip
    """BC of a block's candidates. One's place in a later block's list is the number of better ones up to there."""
    TILES: tl.constexpr = (W + BC - 1) // BC
    i_own, i_h = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(1)
    o_c, p_offset = tl.program_id(0) % TILES * BC + tl.arange(0, BC), block_offsets + tl.load(owner + i_own)
    b_row = tl.load(candidates + i_own * W + o_c, o_c < W, -1)
    b_rank, b_place = load_rank(priority + b_row * H + i_h, b_row, b_row >= 0), tl.zeros([BC], tl.int32)
    for i_block in tl.range(tl.load(p_offset), tl.load(p_offset + 1), num_stages=5):
        for i_w in range(0, W, BW):
            o_w = i_w + tl.arange(0, BW)
            b_other = tl.load(candidates + i_block * W + o_w, o_w < W, -1)
            b_others = load_rank(priority + b_other * H + i_h, b_other, b_other >= 0)
            b_place += tl.sum((b_others[:, None] > b_rank[None, :]).to(tl.int32), 0)
        m_held = (b_row >= 0) & (b_place < hold) & (i_block >= i_own)
        tl.store(held + (i_block * H + i_h) * hold + b_place, b_row, m_held)


def counting_is_quicker(tables: BlockTables, heads: int) -> bool:
    comparisons = len(tables.start) * tables.max_blocks * tables.window**2 * heads
    return not tables.cached_rows and comparisons <= COUNTED * tables.hold


def launch_count(priority: Tensor, tables: BlockTables) -> Tensor:
    """`choose_held` in Triton, for sequences that have nothing in the cache."""
    (blocks, window), heads = tables.candidates.shape, priority.shape[1]
    held = tables.start.new_full((blocks, heads, tables.hold), -1)
    with on_device(held):
        count_held_kernel[blocks * cdiv(window, 32), heads](
            priority.float().contiguous(), tables.candidates.contiguous(), tables.owner, tables.block_offsets, held,
            tables.hold, H=heads, W=window, BC=32, BW=min(padded(window), 128),
        )  # fmt: skip
    return held


@device_function
def _row_offsets(b_row: tl.tensor, block: tl.tuple) -> tl.tensor:
    """How far after a block's start these rows stand. Only a cached row's position has to be looked up."""
    position, row_stride, cached_rows, start, own_row = block
    b_position = tl.load(position + b_row.to(tl.int64) * row_stride, (b_row >= 0) & (b_row < cached_rows), 0)
    return tl.where(b_row < cached_rows, (b_position - start).to(tl.int32), b_row - own_row)


@device_function
def _next_offsets(held: tl.tensor, m_held: tl.tensor, block: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The `_row_offsets` of the rows at the pointers `held`, and which of them are rows."""
    b_row = tl.load(held, m_held, -1).to(tl.int32)
    return _row_offsets(b_row, block), b_row >= 0


@device_function
def _far_columns(
    sink_rows: tl.tensor, held: tl.tensor, o_f: tl.tensor, block: tl.tuple, sliding_window: tl.tensor,
    max_age: tl.tensor, SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, CLAMPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A block's far keys `o_f`: their rows and offsets, which of them some query sees, and which all queries see."""
    b_row = tl.load(tl.where(o_f < SINKS, sink_rows + o_f, held + (o_f - SINKS)), o_f < SINKS + HOLD, -1).to(tl.int32)
    b_offset = _row_offsets(b_row, block)
    m_seen = (b_row >= 0) & (b_offset < 0) & (b_offset + sliding_window > 0)
    if max_age is not None:
        m_seen &= (b_offset + max_age < 0) if CLAMPED else (b_offset + max_age >= 0)
    return b_row, b_offset, m_seen, m_seen & (b_offset + W <= 0) & (b_offset + sliding_window >= W)


@kernel("row_stride", "head_stride", "sliding_window", "cached_rows", "max_age", "far_shift")
def view_kernel(
    sink_rows: tl.tensor, held: tl.tensor, near: tl.tensor, starts: tl.tensor, queries: tl.tensor, position: tl.tensor,
    rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor,
    row_stride: tl.tensor, head_stride: tl.tensor, cached_rows: tl.tensor,
    sliding_window: tl.tensor, max_age: tl.tensor, far_shift: tl.tensor,
    H: tl.constexpr, SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, BF: tl.constexpr, BN: tl.constexpr,
    CLAMPED: tl.constexpr,
) -> None:  # fmt: skip
    """Orders far keys so that attention can skip work: those that all queries see, that some see, and empty columns."""
    FAR: tl.constexpr = SINKS + HOLD
    i_list = tl.program_id(0).to(tl.int64)
    i_block, first = i_list // H, i_list * (FAR + 2 * W)
    start, own_row = tl.load(starts + i_block), cached_rows + tl.load(queries + i_block * 3)
    block = position + i_list % H * head_stride, row_stride, cached_rows, start, own_row
    leads = (i_block % 2 == 0) & (tl.load(queries + i_block * 3 + 2) == W)
    sink_rows, held = sink_rows + i_block * SINKS, held + i_list * HOLD
    rows, since, until = rows + first, since + first, until + first

    unmasked, seen, staying = 0, 0, 0
    for i_f in range(0, FAR, BF):
        o_f = i_f + tl.arange(0, BF)
        b_row, b_offset, m_seen, m_unmasked = _far_columns(
            sink_rows, held, o_f, block, sliding_window, max_age, SINKS, HOLD, W, CLAMPED
        )
        unmasked += tl.sum(m_unmasked.to(tl.int32))
        seen += tl.sum(m_seen.to(tl.int32))
        # The next block holds the best of these, and some of this block's own tokens.
        b_next, m_next = _next_offsets(held + H * HOLD + o_f, leads & (o_f < HOLD), block)
        staying += tl.sum((m_next & (b_next < 0)).to(tl.int32))
    tl.store(counts + i_list * 2, unmasked)
    tl.store(counts + i_list * 2 + 1, seen)

    unmasked_before, seen_before = 0, 0
    for i_f in range(0, FAR, BF):
        o_f = i_f + tl.arange(0, BF)
        b_row, b_offset, m_seen, m_unmasked = _far_columns(
            sink_rows, held, o_f, block, sliding_window, max_age, SINKS, HOLD, W, CLAMPED
        )
        if max_age is not None:
            b_row += far_shift
        b_unmasked = unmasked_before + tl.cumsum(m_unmasked.to(tl.int32), 0)
        b_seen = seen_before + tl.cumsum(m_seen.to(tl.int32), 0)
        unmasked_before, seen_before = tl.max(b_unmasked), tl.max(b_seen)
        o_far = tl.where(
            m_unmasked, b_unmasked - 1, tl.where(m_seen, unmasked + b_seen - b_unmasked - 1, seen + o_f - b_seen)
        )
        b_until = b_offset + sliding_window
        tl.store(rows + o_far, tl.where(m_seen, b_row, -1).to(tl.int32), o_f < FAR)
        tl.store(since + o_far, tl.where(m_seen, b_offset + W, 2 * W), o_f < FAR)
        tl.store(until + o_far, tl.where(o_f < SINKS + staying, b_until, tl.minimum(b_until, W)), o_f < FAR)

    for i_n in range(0, 2 * W, BN):
        o_n = i_n + tl.arange(0, BN)
        b_near = tl.load(near + i_block * (2 * W) + o_n, o_n < (0 if CLAMPED else 2 * W), -1)
        tl.store(rows + FAR + o_n, b_near.to(tl.int32), o_n < 2 * W)
        tl.store(since + FAR + o_n, tl.where(b_near >= 0, o_n - W, 2 * W), o_n < 2 * W)
        m_sink = leads & (o_n >= W) & (start + o_n - W < SINKS)
        b_span = tl.where(m_sink, sliding_window, tl.minimum(sliding_window, W))
        tl.store(until + FAR + o_n, o_n - W + b_span, o_n < 2 * W)
    tl.debug_barrier()  # Some of those are now overwritten, by other threads.
    for i_f in range(0, HOLD, BF):
        o_f = i_f + tl.arange(0, BF)
        b_next, m_next = _next_offsets(held + H * HOLD + o_f, leads & (o_f < HOLD), block)
        tl.store(until + FAR + W + b_next, b_next + sliding_window, m_next & (b_next >= 0))


def launch_view(
    tables: BlockTables,
    held: Tensor,
    position: Tensor,
    sliding_window: int,
    max_age: int | None = None,
    far_shift: int = 0,
    clamped: bool = False,
) -> BlockView:
    """`build_view` in Triton."""
    (blocks, heads, hold), sinks, window = held.shape, tables.sinks, tables.window
    rows, since, until = (held.new_empty(blocks, heads, sinks + hold + 2 * window, dtype=torch.int32) for _ in range(3))
    counts, whole = rows.new_empty(blocks, heads, 2), max_age is None
    far, near = (min(padded(columns), COLUMNS) for columns in (sinks + hold, 2 * window))
    with on_device(rows):
        view_kernel[(blocks * heads,)](
            tables.sink_rows, held.contiguous(), tables.near, tables.start, tables.queries, position,
            rows, since, until, counts, *position.stride(), tables.cached_rows,
            sliding_window, max_age, None if whole else far_shift,
            H=heads, SINKS=sinks, HOLD=hold, W=window, BF=far, BN=near, CLAMPED=clamped,
            num_warps=max(far // 256, 1), num_stages=1,
        )  # fmt: skip
    paired, seen = whole and hold + window <= LARGEST_SORT, 0 if clamped else min(window, sliding_window)
    return BlockView(tables.queries, rows, since, until, counts, window, paired, seen, not tables.cached_rows)
