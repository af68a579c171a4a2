"""Per-channel decays, gk and gv, as in GLA. `S` is a `Scan` (config.py).

Let c be the cumulative sum of a channel's log decay within a chunk. The decay exp(c_t - c_s) between a reader t and a
writer s factorises into exp(c_t - shift) and exp(shift - c_s), where `shift` is half of the chunk's total.
`apply_decay_kernel` multiplies the tensors by these factors, so the scans use ordinary matrix products, on a state that
is scaled to match.

If a channel's decay is too strong, the factors would overflow, and it is not `factorable`. Its shift is then 0, which
is right for the state alone, and the scans compute the chunk's own pairs level by level from the `raw` tensors.
"""

from typing import Any, NamedTuple

import triton.language as tl

from linconvert.linattn.common.kernels import (
    LOG2E,
    bounds,
    clamp_decay,
    device_function,
    kernel,
    load_tile,
    locate,
    store_tile,
)
from linconvert.linattn.gated.kernels.scalar_decay import causal
from linconvert.linattn.gated.kernels.tiles import ChunkAt, first_row, load_rows


class ChannelDecay(NamedTuple):
    """One chunk's decay for a tile of D channels, as base-2 logarithms."""

    total: tl.tensor
    shift: tl.tensor
    factorable: tl.tensor
    """Whether all D channels are safe to factorise."""


@device_function
def _decay_shift(b_total: tl.tensor, LIMIT: tl.constexpr, BASE_2: tl.constexpr = LOG2E) -> Any:
    m_factorable = b_total > -BASE_2 * LIMIT
    return tl.where(m_factorable, b_total * 0.5, 0.0), m_factorable


@device_function
def _decayed(b_x: tl.tensor, b_factor: tl.tensor) -> tl.tensor:
    return (b_x * b_factor).to(b_x.dtype)


@kernel("sequences", "length")
def apply_decay_kernel(
    decay: tl.tensor,
    reader: tl.tensor,
    writer: tl.tensor,
    sums: tl.tensor,
    decayed_reader: tl.tensor,
    decayed_writer: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """For a decay [tokens, H, SIZE], stores c in base 2, and scales `reader` (q or do) and `writer` (k or v).

    `reader` has H * GROUP heads, and may be None.
    """
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_sequence, index = locate(cu_seqlens, tl.program_id(0) // (TILES * H), sequences, length, CHUNK)
    start, tokens = bounds(cu_seqlens, i_sequence, length)
    o_t, o_column = tl.arange(0, CHUNK), i_tile * TILE + tl.arange(0, TILE)
    i_row, m_t = (start + index * CHUNK) * H + i_head, o_t < tokens - index * CHUNK

    b_g = load_tile(decay + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE).to(sums.dtype.element_ty)
    b_writer = load_tile(writer + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE)
    b_sums = tl.cumsum(clamp_decay(b_g) * LOG2E, 0)
    store_tile(sums + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE, b_sums)
    # The very value that the scans will load, so that they find the same channels factorable.
    b_total = tl.sum(tl.where((o_t == tl.minimum(tokens - index * CHUNK, CHUNK) - 1)[:, None], b_sums, 0.0), 0)
    b_shift, _ = _decay_shift(b_total, LIMIT)
    b_writer *= tl.exp2(((b_total - b_shift)[None, :] - b_sums).to(tl.float32))
    store_tile(decayed_writer + i_row * SIZE, o_t, m_t, H * SIZE, o_column, SIZE, b_writer)
    if reader is not None:
        b_factor = tl.exp2((b_sums - b_shift[None, :]).to(tl.float32))
        for i_member in range(GROUP):
            first = (i_row * GROUP + i_member) * SIZE
            b_reader = load_tile(reader + first, o_t, m_t, H * GROUP * SIZE, o_column, SIZE)
            store_tile(decayed_reader + first, o_t, m_t, H * GROUP * SIZE, o_column, SIZE, b_reader * b_factor)


@device_function
def _load_sums(
    sums: tl.tensor, at: ChunkAt, o_t: tl.tensor, o_column: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """c at the rows o_t. Past the last token it stays as it is."""
    o_row = tl.minimum(o_t, at.last) * (S.state_heads * SIZE)
    pointers = first_row(sums, at, S.state_heads, SIZE, S) + (o_row[:, None] + o_column[None, :])
    return tl.load(pointers, mask=(o_column < SIZE)[None, :], other=0.0)


@device_function
def load_channels(sums: tl.tensor, at: ChunkAt, o_column: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr) -> Any:
    """The `ChannelDecay` of a chunk. `sums` holds c, or is None for no decay."""
    if sums is None:
        b_total = tl.zeros(o_column.shape, tl.float32)
        b_shift, factorable = b_total, tl.full([], 1, tl.int1)
    else:
        last = first_row(sums, at, S.state_heads, SIZE, S) + at.last * (S.state_heads * SIZE)
        b_total = tl.load(last + o_column, mask=o_column < SIZE, other=0.0)
        LIMIT: tl.constexpr = S.factor_limit
        b_shift, m_factorable = _decay_shift(b_total, LIMIT)
        factorable = tl.min(m_factorable.to(tl.int32)) > 0
    return ChannelDecay(b_total, b_shift, factorable)


@device_function
def output_decay(p: tl.tuple, at: ChunkAt, o_outer: tl.tensor, outer: ChannelDecay, S: tl.constexpr) -> tl.tensor:
    """The readers' factor [C, tile] of the outer decay, which no input carries."""
    b_sums = _load_sums(p.outer_decay, at, tl.arange(0, S.chunk), o_outer, S.outer, S)
    b_log = (outer.total - outer.shift)[None, :] - b_sums if S.reverse else b_sums - outer.shift[None, :]
    return tl.exp2(b_log.to(tl.float32))


@device_function
def scale_states(b_state: tl.tensor, b_z: tl.tensor, b_inner: tl.tensor, b_outer: tl.tensor, S: tl.constexpr) -> Any:
    """Multiplies the state's rows by 2 ** b_inner and its columns by 2 ** b_outer, and z as the keys."""
    if S.inner_decay:
        b_rows = tl.exp2(b_inner.to(tl.float32))
        b_state *= b_rows[:, None]
        if not S.transposed:
            b_z *= b_rows
    if S.outer_decay:
        b_columns = tl.exp2(b_outer.to(tl.float32))
        b_state *= b_columns[None, :]
        if S.transposed:
            b_z *= b_columns
    return b_state, b_z


@device_function
def _level_decay(
    sums: tl.tensor, at: ChunkAt, o_column: tl.tensor, level: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr
) -> Any:
    """In blocks of 2 << level tokens: each token's decay to or from the middle [C, D], and the pairs that cross it.

    No factor exceeds 1, however strong the decay, and every pair of different tokens is in exactly one level.
    """
    o_t = tl.arange(0, S.chunk)
    o_half = o_t >> level
    b_middle = _load_sums(sums, at, ((o_half | 1) << level) - 1, o_column, SIZE, S)
    b_between = (_load_sums(sums, at, o_t, o_column, SIZE, S) - b_middle).to(tl.float32)
    return tl.exp2(-tl.abs(b_between)), o_half[:, None] == (o_half ^ 1)[None, :]


@device_function
def score_by_level(p: tl.tuple, at: ChunkAt, S: tl.constexpr) -> tl.tensor:
    """query . key [C, C] under any inner decay, before the causal mask."""
    o_inner = tl.arange(0, S.width)
    b_query = load_rows(p.raw_query, at, S.query_heads, o_inner, S.inner, S)
    b_key = load_rows(p.raw_key, at, S.key_heads, o_inner, S.inner, S)
    b_scores = tl.dot(b_query, tl.trans(b_key), input_precision=S.precision)
    for level in range(S.levels):
        b_factor, m_level = _level_decay(p.inner_decay, at, o_inner, level, S.inner, S)
        b_level = tl.dot(_decayed(b_query, b_factor), tl.trans(_decayed(b_key, b_factor)), input_precision=S.precision)
        b_scores = tl.where(m_level, b_level, b_scores)
    return b_scores


@device_function
def read_by_level(
    p: tl.tuple,
    b_out: tl.tensor,
    b_partial: tl.tensor,
    b_scores: tl.tensor,
    at: ChunkAt,
    o_outer: tl.tensor,
    S: tl.constexpr,
) -> Any:
    """Adds causal b_scores @ value to b_out under any outer decay, and that times `dg_factor` to b_partial.

    What a token reads from itself passes no decay. It stays out of b_partial, where it would drown the rest.
    """
    m_causal, m_strict = causal(S)
    b_value, b_none = load_rows(p.raw_value, at, S.value_heads, o_outer, S.outer, S), tl.zeros_like(b_scores)
    b_out = tl.dot(tl.where(m_causal != m_strict, b_scores, b_none), b_value, b_out, input_precision=S.precision)
    for level in range(S.levels):
        b_factor, m_level = _level_decay(p.outer_decay, at, o_outer, level, S.outer, S)
        b_read = tl.dot(tl.where(m_level, b_scores, b_none), _decayed(b_value, b_factor), input_precision=S.precision)
        b_out += b_read * b_factor
        if S.decay_grad:
            b_partial += b_read * _decayed(
                load_rows(p.raw_dg_factor, at, S.dg_factor_heads, o_outer, S.outer, S), b_factor
            )
    return b_out, b_partial
