"""The forward kernels of log-linear attention: the Fenwick array of chunk states, the output and the final state.

Node j sums the `lowbit(j)` chunks before chunk j, decayed to that point, and the `lowbit(j)` chunks from j on read
it. Nodes inside an aligned group of 8 chunks are made directly. The others are merged from one partial sum for each
group, which is kept in the same buffer, after the chunks' rows. Beside each row, `totals` has the log decay across
the chunks that went into it.

A chunk's output comes from its own tokens, and from one node for each set bit of its number.
"""

from typing import Any

import triton.language as tl

from linconvert.linattn.common.kernels import device_function, head_at, kernel, load_tile, store_tile
from linconvert.linattn.loglinear.kernels.tiles import (
    chunk_tokens,
    count_earlier,
    level_of,
    level_scale,
    locate_chunk,
    lowest_bit,
    node_level,
    node_tile,
    node_z,
    occupied_levels,
    pair_decays,
    pair_products,
    pair_scales,
    sequence_at,
    store_node,
    tile_offsets,
    times_node,
)


@kernel("sequences", "length", "rows")
def nodes_kernel(
    k: tl.tensor, v: tl.tensor, g: tl.tensor, g_cumsum: tl.tensor, nodes: tl.tensor, totals: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor, rows: tl.tensor,
    BK: tl.constexpr, BV: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one tile of a group's 7 nodes and of its sum. `g_cumsum` gets g summed within each chunk."""
    program, o_k, o_v = tile_offsets(tl.program_id(0), BK, BV, S)
    i_head, i_group = program % S.H, program // S.H
    seq, begin = locate_chunk(cu_seqlens, starts, sequences, length, i_group, 8, S)
    if begin > seq.last:
        return
    o_t, o_chunk = tl.arange(0, S.C), begin + tl.arange(0, 8)[:, None]
    o_token, m_g = chunk_tokens(seq, o_chunk, o_t[None, :], S)
    b_g = tl.load(g + (o_token + o_t[None, :]) * S.H + i_head, mask=m_g, other=0.0).to(g_cumsum.dtype.element_ty)
    # Nothing survives this decay in float32, and a larger one would swamp the others in the cumulative sum.
    b_g = tl.where(b_g < -110.0, -110.0, b_g)
    p_g_cumsum = g_cumsum + ((seq.row + o_chunk) * S.H + i_head) * S.C + o_t[None, :]
    tl.store(p_g_cumsum, tl.cumsum(b_g, 1), mask=(o_chunk >= seq.first) & (o_chunk <= seq.last))
    tl.debug_barrier()

    # Two sums give all 8: the current pair of chunks (nodes 1, 3, 5, 7; 2, 6) and the whole group so far (4; 8).
    b_pair, b_whole = tl.zeros([BK, BV], tl.float32), tl.zeros([BK, BV], tl.float32)
    b_pair_z, b_whole_z = tl.zeros([BK], tl.float32), tl.zeros([BK], tl.float32)
    pair_total, whole_total = 0.0, 0.0
    for chunk in range(tl.maximum(begin, seq.first), tl.minimum(begin + 8, seq.last)):
        token, m_t = chunk_tokens(seq, tl.cast(chunk, tl.int32), o_t, S)
        index = (seq.row + chunk) * S.H + i_head
        total = tl.load(g_cumsum + index * S.C + (S.C - 1))
        b_to_end = tl.exp((total - tl.load(g_cumsum + index * S.C + o_t)).to(tl.float32))
        b_k = load_tile(head_at(k, token, i_head, S.H, S.HK, S.K), o_t, m_t, S.HK * S.K, o_k, S.K)
        b_v = load_tile(head_at(v, token, i_head, S.H, S.HV, S.V), o_t, m_t, S.HV * S.V, o_v, S.V)
        b_k = tl.trans(b_k) * b_to_end[None, :]

        second = chunk % 2 == 1
        decay = tl.where(second, tl.exp(total.to(tl.float32)), 0.0)
        b_pair = tl.dot(b_k.to(b_v.dtype), b_v, b_pair * decay, input_precision=S.PRECISION)
        if S.NORMALIZER:
            b_pair_z = b_pair_z * decay + tl.sum(b_k, 1)
        pair_total = tl.where(second, pair_total, 0.0) + total.to(tl.float32)
        if second:
            b_whole = b_whole * tl.exp(pair_total) + b_pair
            b_whole_z = b_whole_z * tl.exp(pair_total) + b_pair_z
            whole_total += pair_total

        whole = chunk % 4 == 3
        index = tl.where(chunk % 8 == 7, (rows + i_group).to(tl.int64) * S.H + i_head, index)
        b_state, b_z = tl.where(whole, b_whole, b_pair), tl.where(whole, b_whole_z, b_pair_z)
        store_node(nodes, totals, index, o_k, o_v, b_state, b_z, tl.where(whole, whole_total, pair_total), S)


@kernel("sequences", "length", "rows", "partials")
def merge_nodes_kernel(
    nodes: tl.tensor, totals: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor, rows: tl.tensor,
    partials: tl.tensor, GRADIENT: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes WIDTH elements of the node at a group's start, from the groups that it holds or that read it."""
    STEP: tl.constexpr = 8
    USED: tl.constexpr = S.K * S.V + (S.K if S.NORMALIZER else 0)
    SLICES: tl.constexpr = (USED + WIDTH - 1) // WIDTH
    # The largest nodes come last in a sequence, and are started first.
    program = tl.program_id(0) if GRADIENT else tl.num_programs(0) - 1 - tl.program_id(0)
    o_element = program % SLICES * WIDTH + tl.arange(0, WIDTH)
    i_head, i_group = program // SLICES % S.H, (program // (SLICES * S.H)).to(tl.int64)
    seq, node = locate_chunk(cu_seqlens, starts, sequences, length, i_group.to(tl.int32), 8, S)
    if (node <= seq.first) | (node > seq.last):
        return
    if GRADIENT:
        count = tl.minimum((node & -node) // 8, (seq.last - node) // 8 + 1)
        nearest, stride = rows + i_group * partials + tl.minimum(lowest_bit(node) - 3, partials - 1), partials
    else:
        count = tl.minimum((node & -node) // 8, node // 8 - seq.first // 8)
        nearest, stride = rows + i_group - 1, -1

    b_sum, total = tl.zeros([WIDTH], tl.float32), 0.0
    for done in range(0, count, STEP):
        for step in tl.static_range(STEP):
            present = done + step < count
            index = (nearest + (done + step) * stride) * S.H + i_head
            b_part = tl.load(nodes + index * S.NODE + o_element, mask=(o_element < USED) & present, other=0.0)
            b_sum += b_part.to(tl.float32) * tl.exp(total)
            total += tl.load(totals + index, mask=present, other=0.0)
    target = (seq.row + node - 1) * S.H + i_head
    tl.store(nodes + target * S.NODE + o_element, b_sum.to(nodes.dtype.element_ty), mask=o_element < USED)
    tl.store(totals + target, total)


@device_function
def _add_node(
    b_o: tl.tensor, b_denom: tl.tensor, b_weight: tl.tensor, b_q: tl.tensor, q: tl.tensor, m_t: tl.tensor,
    node: tl.tensor, o_v: tl.tensor, S: tl.constexpr,
) -> Any:  # fmt: skip
    """The output and the denominator, with what the queries read from one node. `b_q` is the first tile of q."""
    BK: tl.constexpr = b_q.shape[1]
    o_k = tl.arange(0, BK)
    if S.NORMALIZER:
        b_node_z = node_z(node, o_k, S)
    b_o += b_weight[:, None] * times_node(b_q, q, S.HQ * S.K, m_t, node, o_v, True, S)
    if S.NORMALIZER:
        b_denom += b_weight * tl.sum(b_q * b_node_z[None, :], 1)
        if S.K > BK:
            for i_k in range(BK, S.K, BK):
                b_more = load_tile(q, tl.arange(0, S.C), m_t, S.HQ * S.K, i_k + o_k, S.K)
                b_denom += b_weight * tl.sum(b_more * node_z(node, i_k + o_k, S)[None, :], 1)
    return b_o, b_denom


@kernel("sequences", "length")
def outputs_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, scales: tl.tensor, g_cumsum: tl.tensor, nodes: tl.tensor,
    totals: tl.tensor, initial: tl.tensor, o: tl.tensor, denom: tl.tensor, scale: tl.tensor, cu_seqlens: tl.tensor,
    starts: tl.tensor, sequences: tl.tensor, length: tl.tensor, BK: tl.constexpr, BV: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes BV columns of one chunk for one output head. `initial` is None, or a state as nodes."""
    NV: tl.constexpr = (S.V + BV - 1) // BV
    i_tile, i_out = tl.program_id(0) % NV, tl.program_id(0) // NV % S.HO
    seq, chunk = locate_chunk(cu_seqlens, starts, sequences, length, tl.program_id(0) // (NV * S.HO), 1, S)
    if chunk > seq.last:
        return
    i_head = i_out // (S.HO // S.H)
    o_t, o_k, o_v = tl.arange(0, S.C), tl.arange(0, BK), i_tile * BV + tl.arange(0, BV)
    token, m_t = chunk_tokens(seq, chunk, o_t, S)
    q, k = head_at(q, token, i_out, S.HO, S.HQ, S.K), head_at(k, token, i_out, S.HO, S.HK, S.K)
    scales = head_at(scales, token, i_out, S.HO, S.HO, S.L)

    b_q = load_tile(q, o_t, m_t, S.HQ * S.K, o_k, S.K)
    b_v = load_tile(head_at(v, token, i_out, S.HO, S.HV, S.V), o_t, m_t, S.HV * S.V, o_v, S.V)
    b_g_cumsum = tl.load(g_cumsum + ((seq.row + chunk) * S.H + i_head) * S.C + o_t)
    b_weights = pair_decays(b_g_cumsum, S) * pair_scales(scales, m_t, scale, S)
    b_scores = pair_products(b_q, q, S.HQ * S.K, k, S.HK * S.K, m_t, S.K, S)
    b_scores = (b_scores * b_weights).to(b_v.dtype)
    b_o = tl.dot(b_scores, b_v, input_precision=S.PRECISION)
    b_denom = tl.sum(b_scores.to(tl.float32), 1)

    b_g_cumsum, node = b_g_cumsum.to(tl.float32), chunk
    for _ in range(count_earlier(seq, chunk)):
        index = (seq.row + node - 1) * S.H + i_head
        # The small loads come first, so that the product hides their latency.
        total = tl.load(totals + index)
        b_weight = level_scale(scales, node_level(node, S), m_t, S) * tl.exp(b_g_cumsum) * scale
        b_o, b_denom = _add_node(b_o, b_denom, b_weight, b_q, q, m_t, nodes + index * S.NODE, o_v, S)
        b_g_cumsum += total
        node &= node - 1

    if initial is not None:
        previous = tl.maximum(seq.start - 1, 0) // S.BLOCK
        o_floor = level_of(((token - seq.origin + o_t) // S.BLOCK) ^ previous, S.L)
        levels, count = occupied_levels(previous, S.L)
        initial += (seq.sequence.to(tl.int64) * S.H + i_head) * (S.L * S.NODE)
        for _ in range(tl.where(seq.start > 0, count, 0)):
            level = lowest_bit(levels)
            b_weight = level_scale(scales, tl.maximum(o_floor, level), m_t, S) * tl.exp(b_g_cumsum) * scale
            b_o, b_denom = _add_node(b_o, b_denom, b_weight, b_q, q, m_t, initial + level * S.NODE, o_v, S)
            levels &= levels - 1

    store_tile(head_at(o, token, i_out, S.HO, S.HO, S.V), o_t, m_t, S.HO * S.V, o_v, S.V, b_o)
    if S.NORMALIZER:
        tl.store(denom + token * S.HO + i_out + o_t * S.HO, b_denom, mask=m_t & (i_tile == 0))


@kernel("sequences", "length")
def final_state_kernel(
    k: tl.tensor, v: tl.tensor, g_cumsum: tl.tensor, nodes: tl.tensor, totals: tl.tensor,
    old: tl.tensor, old_z: tl.tensor, new: tl.tensor, new_z: tl.tensor, ends: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    BK: tl.constexpr, BV: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """For inference. A program writes one tile of one level: from the last chunk, its nodes, and the `old` state."""
    i_matrix, o_k, o_v = tile_offsets(tl.program_id(0), BK, BV, S)
    level, i_head, sequence = i_matrix % S.L, i_matrix // S.L % S.H, i_matrix // (S.L * S.H)
    seq, m_k = sequence_at(cu_seqlens, starts, sequence, length, S), o_k < S.K
    newest = tl.maximum(seq.end - 1, 0) // S.BLOCK

    b_state, b_z, log = tl.zeros([BK, BV], tl.float32), tl.zeros([BK], tl.float32), 0.0
    if seq.last >= 0:
        o_t, p_g_cumsum = tl.arange(0, S.C), g_cumsum + ((seq.row + seq.last) * S.H + i_head) * S.C
        token, m_t = chunk_tokens(seq, seq.last, o_t, S)
        m_t &= level_of(((token - seq.origin + o_t) // S.BLOCK) ^ newest, S.L) == level
        total = tl.load(p_g_cumsum + (S.C - 1))
        b_k = load_tile(head_at(k, token, i_head, S.H, S.HK, S.K), o_t, m_t, S.HK * S.K, o_k, S.K)
        b_v = load_tile(head_at(v, token, i_head, S.H, S.HV, S.V), o_t, m_t, S.HV * S.V, o_v, S.V)
        b_written = tl.trans(b_k) * tl.exp((total - tl.load(p_g_cumsum + o_t)).to(tl.float32))[None, :]
        b_state = tl.dot(b_written.to(b_v.dtype), b_v, input_precision=S.PRECISION)
        b_z, log, node = tl.sum(b_written, 1), total.to(tl.float32), seq.last
        for _ in range(count_earlier(seq, seq.last)):
            index = (seq.row + node - 1) * S.H + i_head
            if node_level(node, S) == level:
                b_state += node_tile(nodes + index * S.NODE, o_k, o_v, True, S).to(tl.float32) * tl.exp(log)
                if S.NORMALIZER:
                    b_z += node_z(nodes + index * S.NODE, o_k, S) * tl.exp(log)
            log += tl.load(totals + index)
            node &= node - 1

    if old is not None:
        floor = level_of(newest ^ (tl.maximum(seq.start - 1, 0) // S.BLOCK), S.L)
        stop = tl.where((level >= floor) & (seq.start > 0), level + 1, 0)
        for source in range(tl.where(level == floor, 0, level), stop):
            i_old = (i_matrix - level + source).to(tl.int64)
            b_state += load_tile(old + i_old * (S.K * S.V), o_k, m_k, S.V, o_v, S.V) * tl.exp(log)
            if S.NORMALIZER:
                b_z += tl.load(old_z + i_old * S.K + o_k, mask=m_k, other=0.0) * tl.exp(log)

    store_tile(new + i_matrix.to(tl.int64) * (S.K * S.V), o_k, m_k, S.V, o_v, S.V, b_state)
    if S.NORMALIZER:
        tl.store(new_z + i_matrix.to(tl.int64) * S.K + o_k, b_z, mask=m_k)
    tl.store(ends + sequence, seq.end)
