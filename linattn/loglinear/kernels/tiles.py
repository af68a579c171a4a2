"""Device functions of log-linear attention's kernels. `S` is a `Sizes` (config.py).

Chunks are numbered by position, so a continued sequence's first chunk is not chunk 0. Buffers have one row for each
chunk, numbered through the batch as `Chunking.max_count` counts them. Node j is kept in the row of chunk j - 1, and
exists for first < j <= last.
"""

from typing import Any, NamedTuple

import triton.language as tl

from linconvert.linattn.common.kernels import (
    LOG2E,
    bounds,
    device_function,
    is_forgotten,
    load_tile,
    store_tile,
    uniform,
)


class SequenceAt(NamedTuple):
    """The sequence that a program works on."""

    sequence: tl.tensor
    origin: tl.tensor
    """Position p is token origin + p of the batch."""
    start: tl.tensor
    end: tl.tensor
    first: tl.tensor
    """The first chunk."""
    last: tl.tensor
    """The last chunk, or -1 if there is none."""
    row: tl.tensor
    """Chunk c has row + c."""


@device_function
def _first_segment_of(
    cu_seqlens: tl.tensor,
    sequence: tl.tensor,
    length: tl.tensor,
    SPARE: tl.constexpr,
    SPAN: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    if cu_seqlens is None:
        segment = sequence * ((((length - 1).to(tl.int64) << S.HALVINGS) // SPAN).to(tl.int32) + SPARE)
    else:
        start, _ = bounds(cu_seqlens, sequence, length)
        segment = ((start << S.HALVINGS) // SPAN).to(tl.int32) + sequence * SPARE
    return segment


@device_function
def sequence_at(
    cu_seqlens: tl.tensor, starts: tl.tensor, sequence: tl.tensor, length: tl.tensor, S: tl.constexpr
) -> SequenceAt:
    token, count = bounds(cu_seqlens, sequence, length)
    start = token * 0 if starts is None else tl.maximum(tl.load(starts + sequence), 0)
    first = ((start << S.HALVINGS) // S.SPAN).to(tl.int32)
    last = (((start + count - 1) << S.HALVINGS) // S.SPAN).to(tl.int32)
    row = _first_segment_of(cu_seqlens, sequence, length, 1 if starts is None else 2, S.SPAN, S).to(tl.int64) - first
    return SequenceAt(sequence, token - start, start, start + count, first, tl.where(count > 0, last, -1), row)


@device_function
def locate_chunk(
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor, segment: tl.tensor,
    GROUP: tl.constexpr, S: tl.constexpr,
) -> Any:  # fmt: skip
    """The sequence and the first chunk of a segment of GROUP chunks. A spare segment lies beyond the last chunk."""
    SPARE: tl.constexpr = 1 if starts is None else 2
    if cu_seqlens is None:
        sequence = segment // _first_segment_of(cu_seqlens, 1, length, SPARE, S.SPAN * GROUP, S)
    else:
        sequence = segment * 0
        beyond = sequence + sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = _first_segment_of(cu_seqlens, middle, length, SPARE, S.SPAN * GROUP, S) <= segment
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
    seq = sequence_at(cu_seqlens, starts, sequence, length, S)
    rank = tl.maximum(segment - _first_segment_of(cu_seqlens, sequence, length, SPARE, S.SPAN * GROUP, S), 0)
    return seq, (seq.first // GROUP + rank) * GROUP


@device_function
def tile_offsets(program: tl.tensor, BK: tl.constexpr, BV: tl.constexpr, S: tl.constexpr) -> Any:
    """The rest of a program's number, and its rows and columns of a node."""
    NK: tl.constexpr = (S.K + BK - 1) // BK
    NV: tl.constexpr = (S.V + BV - 1) // BV
    return program // (NK * NV), program // NV % NK * BK + tl.arange(0, BK), program % NV * BV + tl.arange(0, BV)


@device_function
def chunk_tokens(seq: SequenceAt, chunk: tl.tensor, o_t: tl.tensor, S: tl.constexpr) -> Any:
    """The token at offset 0 of a chunk (int64), and which of the offsets `o_t` hold tokens of this sequence."""
    begin = (chunk.to(tl.int64) * S.SPAN + ((1 << S.HALVINGS) - 1)) >> S.HALVINGS
    stop = ((chunk + 1).to(tl.int64) * S.SPAN + ((1 << S.HALVINGS) - 1)) >> S.HALVINGS
    low, high = (seq.start - begin).to(tl.int32), (tl.minimum(stop, seq.end) - begin).to(tl.int32)
    return seq.origin + begin, (o_t >= low) & (o_t < high)


@device_function
def fill_low_bits(x: tl.tensor) -> tl.tensor:
    """x with every bit below its highest one set."""
    for i in tl.static_range(5):
        x |= x >> (1 << i)
    return x


@device_function
def count_bits(x: tl.tensor) -> tl.tensor:
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F
    x += x >> 8
    return (x + (x >> 16)) & 63


@device_function
def lowest_bit(x: tl.tensor) -> tl.tensor:
    """The index of the lowest set bit, read from the exponent of that power of two."""
    return ((x & -x).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@device_function
def node_level(node: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The level at which a node is read."""
    return tl.minimum(tl.maximum(lowest_bit(node) + (1 + S.SHIFT), 0), S.L - 1)


@device_function
def level_of(apart: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The level at which two blocks meet, from the xor of their numbers (int64)."""
    level = (apart * 0).to(tl.int32)
    for bit in tl.static_range(min(L - 1, 62)):
        level += (apart >> bit != 0).to(tl.int32)
    return level


@device_function
def occupied_levels(block: tl.tensor, L: tl.constexpr) -> Any:
    """A bit for each level at which a token of this block (int64) sees tokens, and how many there are."""
    LAST: tl.constexpr = min(L - 1, 62)
    bits = block * 2 + 1
    bits = bits - (bits >> LAST << LAST) + ((bits >> LAST != 0).to(tl.int64) << LAST)
    return bits, count_bits((bits & 0x7FFFFFFF).to(tl.int32)) + count_bits((bits >> 31).to(tl.int32))


@device_function
def count_earlier(seq: SequenceAt, chunk: tl.tensor) -> tl.tensor:
    """How many nodes a chunk reads: chunk, then that less its lowest bit, and so on."""
    return count_bits(chunk & fill_low_bits(chunk ^ seq.first))


@device_function
def count_remembered(
    totals: tl.tensor, seq: SequenceAt, chunk: tl.tensor, i_head: tl.tensor, LATER: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`count_earlier` or, if LATER, how many nodes hold a chunk: chunk + 1, then that plus its lowest bit, and so on.

    In 16 bits it leaves out the far nodes, if the decay across the nearer ones `is_forgotten`.
    """
    o_bit = tl.arange(0, 32)
    b_high = chunk >> o_bit
    b_node = (b_high + 1 if LATER else b_high) << o_bit
    m_node = (b_high % 2 == (0 if LATER else 1)) & (b_node > seq.first) & (b_node <= seq.last)
    if not S.FLOAT32:
        b_total = tl.load(totals + (seq.row + b_node - 1) * S.H + i_head, m_node, 0.0)
        m_node &= ~is_forgotten(tl.cumsum(b_total, 0) - b_total)
    return uniform(tl.sum(m_node.to(tl.float32))).to(tl.int32)


@device_function
def pair_products(
    b_x: tl.tensor, x: tl.tensor, X_STRIDE: tl.constexpr, y: tl.tensor, Y_STRIDE: tl.constexpr, m_t: tl.tensor,
    WIDTH: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x[t] . y[s] for a chunk's tokens, as [t, s]. `b_x` is the first tile of x."""
    TILE: tl.constexpr = b_x.shape[1]
    o_t, o_d = tl.arange(0, S.C), tl.arange(0, TILE)
    b_out = tl.dot(b_x, tl.trans(load_tile(y, o_t, m_t, Y_STRIDE, o_d, WIDTH)), input_precision=S.PRECISION)
    if WIDTH > TILE:
        for i_d in range(TILE, WIDTH, TILE):
            b_more = load_tile(x, o_t, m_t, X_STRIDE, i_d + o_d, WIDTH)
            b_y = load_tile(y, o_t, m_t, Y_STRIDE, i_d + o_d, WIDTH)
            b_out = tl.dot(b_more, tl.trans(b_y), b_out, input_precision=S.PRECISION)
    return b_out


@device_function
def pair_decays(b_g_cumsum: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """exp(g[s+1] + ... + g[t]) as [t, s] from the cumulative sum of g, and 0 where s > t."""
    o_t = tl.arange(0, S.C)
    b_log2 = b_g_cumsum * LOG2E
    b_log = (b_log2[:, None] - b_log2[None, :]).to(tl.float32)
    # Mask before exp: masked entries are positive and overflow. exp2 is one instruction, where exp takes five.
    return tl.exp2(tl.where(o_t[:, None] >= o_t[None, :], b_log, float("-inf")))


@device_function
def level_scale(scales: tl.tensor, level: tl.tensor, m_t: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(scales + level + tl.arange(0, S.C) * (S.HO * S.L), mask=m_t, other=0.0).to(tl.float32)


@device_function
def pair_scales(scales: tl.tensor, m_t: tl.tensor, scale: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """scale * level_scales[t, level(t, s)] as [t, s], for s <= t in one chunk."""
    o_block = tl.arange(0, S.C) // S.BLOCK
    b_scales = tl.broadcast_to((level_scale(scales, 0, m_t, S) * scale)[:, None], (S.C, S.C))
    # A bit at a time, because a thread's elements then share most of the choices.
    for bit in tl.static_range(max(S.SHIFT, 0)):
        m_bit = o_block & (1 << bit) != 0
        b_level = level_scale(scales, min(bit + 1, S.L - 1), m_t, S) * scale
        b_scales = tl.where(m_bit[:, None] != m_bit[None, :], b_level[:, None], b_scales)
    return b_scales


@device_function
def node_tile(node: tl.tensor, o_a: tl.tensor, o_b: tl.tensor, KEYS_FIRST: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Rows `o_a` and columns `o_b` of a node's state [K, V], or else of its transpose."""
    if KEYS_FIRST:
        b_tile = load_tile(node, o_a, o_a < S.K, S.V, o_b, S.V)
    else:
        b_tile = tl.trans(load_tile(node, o_b, o_b < S.K, S.V, o_a, S.V))
    return b_tile


@device_function
def node_z(node: tl.tensor, o_k: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(node + S.K * S.V + o_k, mask=o_k < S.K, other=0.0).to(tl.float32)


@device_function
def times_node(
    b_x: tl.tensor, x: tl.tensor, STRIDE: tl.constexpr, m_t: tl.tensor, node: tl.tensor, o_out: tl.tensor,
    OVER_KEYS: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Columns `o_out` of x @ state, or else of x @ state^T. `b_x` is the first tile of x."""
    TILE: tl.constexpr = b_x.shape[1]
    WIDTH: tl.constexpr = S.K if OVER_KEYS else S.V
    o_d = tl.arange(0, TILE)
    b_node = node_tile(node, o_d, o_out, OVER_KEYS, S)
    b_out = tl.dot(b_x.to(b_node.dtype), b_node, input_precision=S.PRECISION)
    if WIDTH > TILE:
        for i_d in range(TILE, WIDTH, TILE):
            b_more = load_tile(x, tl.arange(0, S.C), m_t, STRIDE, i_d + o_d, WIDTH).to(b_node.dtype)
            b_out = tl.dot(b_more, node_tile(node, i_d + o_d, o_out, OVER_KEYS, S), b_out, input_precision=S.PRECISION)
    return b_out


@device_function
def store_node(
    nodes: tl.tensor, totals: tl.tensor, index: tl.tensor, o_k: tl.tensor, o_v: tl.tensor,
    b_state: tl.tensor, b_z: tl.tensor, total: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that share a node's z or total all write the same value.
    store_tile(nodes + index * S.NODE, o_k, o_k < S.K, S.V, o_v, S.V, b_state)
    if S.NORMALIZER:
        tl.store(nodes + index * S.NODE + S.K * S.V + o_k, b_z.to(nodes.dtype.element_ty), mask=o_k < S.K)
    tl.store(totals + index, total)
