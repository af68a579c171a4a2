"""Decays per channel, gk and gv. `W` is a `gated_plan.Walk`, and `at` a chunk (see gated_tiles).

Let c be the running sum of a channel's log decay within a chunk. A pair's decay exp(c_late - c_early) is the product
of exp(c_late - shift) and exp(shift - c_early), where `shift` is half of the chunk's total. `fade_kernel` multiplies
the tensors by these factors, and the walks then use ordinary matrix products, on a state that is scaled to match.

If a channel's decay is too strong, the factors would overflow. Its tokens then fade from the chunk's start and to its
end, which serves the state alone, and the walks take the chunk's own pairs level by level from the `raw` tensors.
"""

from typing import Any

import triton.language as tl

from linconvert.linattn.common.kernels import bounds, device_function, kernel, load_tile, locate, store_tile
from linconvert.linattn.gated.kernels.scalar_decay import causal, clamp_decay
from linconvert.linattn.gated.kernels.tiles import first_row, load_rows


@device_function
def _shift(b_total: tl.tensor, GENTLE: tl.constexpr) -> Any:
    m_gentle = b_total > -1.4426950408889634 * GENTLE
    return tl.where(m_gentle, b_total * 0.5, 0.0), m_gentle


@device_function
def _faded(b_x: tl.tensor, b_fade: tl.tensor) -> tl.tensor:
    return (b_x * b_fade).to(b_x.dtype)


@kernel("sequences", "length")
def fade_kernel(
    decay: tl.tensor,
    late: tl.tensor,
    early: tl.tensor,
    sums: tl.tensor,
    faded_late: tl.tensor,
    faded_early: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    GENTLE: tl.constexpr,
) -> None:
    """For a decay [tokens, H, SIZE], stores c as a power of two, and fades `late` (q or do) and `early` (k or v).

    `late` has H * GROUP heads, and may be None.
    """
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_sequence, index = locate(cu_seqlens, tl.program_id(0) // (TILES * H), sequences, length, CHUNK)
    start, tokens = bounds(cu_seqlens, i_sequence, length)
    o_t, o_column = tl.arange(0, CHUNK), i_tile * TILE + tl.arange(0, TILE)
    i_row, m_t = (start + index * CHUNK) * H + i_head, o_t < tokens - index * CHUNK

    b_g = load_tile(decay + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE).to(sums.dtype.element_ty)
    b_early = load_tile(early + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE)
    b_sums = tl.cumsum(clamp_decay(b_g) * 1.4426950408889634, 0)
    store_tile(sums + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE, b_sums)
    # The very value that the walks will load, so that they find the same channels gentle.
    b_total = tl.sum(tl.where((o_t == tl.minimum(tokens - index * CHUNK, CHUNK) - 1)[:, None], b_sums, 0.0), 0)
    b_shift, _ = _shift(b_total, GENTLE)
    b_early *= tl.exp2(((b_total - b_shift)[None, :] - b_sums).to(tl.float32))
    store_tile(faded_early + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE, b_early)
    if late is not None:
        b_fade = tl.exp2((b_sums - b_shift[None, :]).to(tl.float32))
        for i_member in range(GROUP):
            first = (i_row * GROUP + i_member) * SIZE
            b_late = load_tile(late + first, o_t, m_t, H * GROUP * SIZE, o_column, SIZE)
            store_tile(faded_late + first, o_t, m_t, H * GROUP * SIZE, o_column, SIZE, b_late * b_fade)


@device_function
def _load_sums(
    sums: tl.tensor, at: tl.tuple, o_t: tl.tensor, o_column: tl.tensor, SIZE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """c at the rows o_t. Past the last token it stays as it is."""
    o_row = tl.minimum(o_t, at[3]) * (W.state_heads * SIZE)
    pointers = first_row(sums, at, W.state_heads, SIZE, W) + (o_row[:, None] + o_column[None, :])
    return tl.load(pointers, mask=(o_column < SIZE)[None, :], other=0.0)


@device_function
def load_channels(sums: tl.tensor, at: tl.tuple, o_column: tl.tensor, SIZE: tl.constexpr, W: tl.constexpr) -> Any:
    """A chunk's total [D] and shift [D], and whether all these channels are gentle. `sums` may be None."""
    if sums is None:
        b_total = tl.zeros(o_column.shape, tl.float32)
        b_shift, gentle = b_total, tl.full([], 1, tl.int1)
    else:
        last = first_row(sums, at, W.state_heads, SIZE, W) + at[3] * (W.state_heads * SIZE)
        b_total = tl.load(last + o_column, mask=o_column < SIZE, other=0.0)
        GENTLE: tl.constexpr = W.gentle
        b_shift, m_gentle = _shift(b_total, GENTLE)
        gentle = tl.min(m_gentle.to(tl.int32)) > 0
    return b_total, b_shift, gentle


@device_function
def output_fade(p: tl.tuple, at: tl.tuple, o_outer: tl.tensor, outer: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """The readers' factor [C, tile] of the outer decay, which no input carries. `outer` is from `load_channels`."""
    b_total, b_shift, _ = outer
    b_sums = _load_sums(p.outer_decay, at, tl.arange(0, W.chunk), o_outer, W.outer, W)
    b_log = (b_total - b_shift)[None, :] - b_sums if W.reverse else b_sums - b_shift[None, :]
    return tl.exp2(b_log.to(tl.float32))


@device_function
def scale_states(b_state: tl.tensor, b_mass: tl.tensor, b_inner: tl.tensor, b_outer: tl.tensor, W: tl.constexpr) -> Any:
    """Multiplies the state's rows by 2 ** b_inner and its columns by 2 ** b_outer, and the mass as the keys."""
    if W.inner_decay:
        b_rows = tl.exp2(b_inner.to(tl.float32))
        b_state *= b_rows[:, None]
        if not W.transposed:
            b_mass *= b_rows
    if W.outer_decay:
        b_columns = tl.exp2(b_outer.to(tl.float32))
        b_state *= b_columns[None, :]
        if W.transposed:
            b_mass *= b_columns
    return b_state, b_mass


@device_function
def _level_fade(
    sums: tl.tensor, at: tl.tuple, o_column: tl.tensor, level: tl.tensor, SIZE: tl.constexpr, W: tl.constexpr
) -> Any:
    """In blocks of 2 << level tokens: each token's decay to or from the middle [C, D], and the pairs that cross it.

    No factor exceeds 1, however strong the decay, and every pair of different tokens is in exactly one level.
    """
    o_t = tl.arange(0, W.chunk)
    o_half = o_t >> level
    b_middle = _load_sums(sums, at, ((o_half | 1) << level) - 1, o_column, SIZE, W)
    b_between = (_load_sums(sums, at, o_t, o_column, SIZE, W) - b_middle).to(tl.float32)
    return tl.exp2(-tl.abs(b_between)), o_half[:, None] == (o_half ^ 1)[None, :]


@device_function
def score_by_level(p: tl.tuple, at: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """query . key [C, C] under any inner decay, before the causal mask."""
    o_inner = tl.arange(0, W.width)
    b_query = load_rows(p.raw_query, at, W.query_heads, o_inner, W.inner, W)
    b_key = load_rows(p.raw_key, at, W.key_heads, o_inner, W.inner, W)
    b_scores = tl.dot(b_query, tl.trans(b_key), input_precision=W.precision)
    for level in range(W.levels):
        b_fade, m_level = _level_fade(p.inner_decay, at, o_inner, level, W.inner, W)
        b_level = tl.dot(_faded(b_query, b_fade), tl.trans(_faded(b_key, b_fade)), input_precision=W.precision)
        b_scores = tl.where(m_level, b_level, b_scores)
    return b_scores


@device_function
def read_by_level(
    p: tl.tuple,
    b_out: tl.tensor,
    b_share: tl.tensor,
    b_scores: tl.tensor,
    at: tl.tuple,
    o_outer: tl.tensor,
    W: tl.constexpr,
) -> Any:
    """Adds causal b_scores @ value to b_out under any outer decay, and to b_share the partner times that.

    What a token reads from itself passes no decay. It stays out of the share, where it would drown the rest.
    """
    m_causal, m_strict = causal(W)
    b_value, b_none = load_rows(p.raw_value, at, W.value_heads, o_outer, W.outer, W), tl.zeros_like(b_scores)
    b_out = tl.dot(tl.where(m_causal != m_strict, b_scores, b_none), b_value, b_out, input_precision=W.precision)
    for level in range(W.levels):
        b_fade, m_level = _level_fade(p.outer_decay, at, o_outer, level, W.outer, W)
        b_read = tl.dot(tl.where(m_level, b_scores, b_none), _faded(b_value, b_fade), input_precision=W.precision)
        b_out += b_read * b_fade
        if W.shares:
            b_share += b_read * _faded(load_rows(p.raw_partner, at, W.partner_heads, o_outer, W.outer, W), b_fade)
    return b_out, b_share
