"""The backward kernels of log-linear attention: the nodes' gradients, and from them those of the inputs.

Each (key, query) pair s < t gives one term: its part of the output, times that output's gradient. dg[r] is the sum of
the terms with s < r <= t. It is also a cumulative sum of q . dq - k . dk, but the rounding error of that sum grows with
the length. So each chunk stores partial sums of its own terms, and `decay_gradients_kernel` adds those that span r.

A row of `dg_partials` has C + 32 numbers: the sum at each token, then for each bit the sum over the terms that go
through nodes of that bit or higher.
"""

import triton.language as tl

from linconvert.linattn.common.kernels import device_function, head_at, kernel, load_tile, store_tile
from linconvert.linattn.loglinear.kernels.tiles import (
    SequenceAt,
    chunk_tokens,
    count_remembered,
    fill_low_bits,
    level_scale,
    locate_chunk,
    lowest_bit,
    node_level,
    node_tile,
    node_z,
    pair_decays,
    pair_products,
    pair_scales,
    store_node,
    tile_offsets,
    times_node,
)


@device_function
def _readers_scales(
    scales: tl.tensor, seq: SequenceAt, begin: tl.tensor, i_head: tl.tensor, step: tl.tensor, level: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One level's scales for the `step`-th pair of a chunk from `begin` on and an output head."""
    MEMBERS: tl.constexpr = S.HO // S.H
    o_t = tl.arange(0, S.C)
    token, m_t = chunk_tokens(seq, begin + step // MEMBERS, o_t, S)
    scales = head_at(scales, token, i_head * MEMBERS + step % MEMBERS, S.HO, S.HO, S.L)
    return tl.load(scales + level + o_t * (S.HO * S.L), mask=m_t, other=0.0)


@kernel("sequences", "length", "rows", "partials")
def node_gradients_kernel(
    q: tl.tensor, scales: tl.tensor, do: tl.tensor, d_denom: tl.tensor, g_cumsum: tl.tensor,
    dnodes: tl.tensor, totals: tl.tensor, scale: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor, rows: tl.tensor,
    partials: tl.tensor, BK: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile of what a group's queries send back to one node: one of its own 7, or an earlier one.

    Partial sum p of a group belongs to the node that it reads for bit p + 3. The last one also serves all higher bits:
    those at the last level, or the one boundary that a continued sequence can cross beyond what its length suggests.
    """
    MEMBERS: tl.constexpr = S.HO // S.H
    program, o_k, o_v = tile_offsets(tl.program_id(0), BK, BV, S)
    i_partial, program = program % (7 + partials) - 7, program // (7 + partials)
    i_head, i_group = program % S.H, program // S.H
    seq, begin = locate_chunk(cu_seqlens, starts, sequences, length, i_group, 8, S)
    if i_partial < 0:
        node = begin + 8 + i_partial
        begin, count, row = node, node & -node, seq.row + node - 1
    else:
        node = begin >> (i_partial + 3) << (i_partial + 3)
        count = tl.where((lowest_bit(node) == i_partial + 3) | (i_partial == partials - 1), 8, 0)
        row = rows + i_group.to(tl.int64) * partials + i_partial
    count = tl.minimum(count, seq.last + 1 - begin)
    if (count <= 0) | (node <= seq.first):
        return

    o_t, level = tl.arange(0, S.C), node_level(node, S)
    b_state, b_z, total = tl.zeros([BK, BV], tl.float32), tl.zeros([BK], tl.float32), 0.0
    b_next = _readers_scales(scales, seq, begin, i_head, 0, level, S)
    # Stages named on the loop apply to its small loads too, and not only to those that feed the product.
    for step in tl.range(count * MEMBERS, num_stages=STAGES):
        chunk, i_out = begin + step // MEMBERS, i_head * MEMBERS + step % MEMBERS
        token, m_t = chunk_tokens(seq, chunk, o_t, S)
        p_g_cumsum = g_cumsum + ((seq.row + chunk) * S.H + i_head) * S.C
        b_weight = b_next.to(tl.float32) * tl.exp(total + tl.load(p_g_cumsum + o_t).to(tl.float32)) * scale
        # Fetched a step ahead by hand: Triton does not pipeline scattered 16-bit loads.
        b_next = _readers_scales(scales, seq, begin, i_head, step + 1, level, S)
        b_q = load_tile(head_at(q, token, i_out, S.HO, S.HQ, S.K), o_t, m_t, S.HQ * S.K, o_k, S.K)
        b_do = load_tile(head_at(do, token, i_out, S.HO, S.HO, S.V), o_t, m_t, S.HO * S.V, o_v, S.V)
        b_q = tl.trans(b_q) * b_weight[None, :]
        b_state = tl.dot(b_q.to(b_do.dtype), b_do, b_state, input_precision=S.PRECISION)
        if S.NORMALIZER:
            b_z += tl.sum(b_q * tl.load(d_denom + token * S.HO + i_out + o_t * S.HO, mask=m_t, other=0.0)[None, :], 1)
        total += tl.where(step % MEMBERS == MEMBERS - 1, tl.load(p_g_cumsum + (S.C - 1)).to(tl.float32), 0.0)
    store_node(dnodes, totals, row * S.H + i_head, o_k, o_v, b_state, b_z, total, S)


@device_function
def _level_sums(b_pairs: tl.tensor, o_level: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[t, s] -> [t, level]: the gradient of `pair_scales`, for pairs that are 0 where s > t.

    Each run of keys outside the query's own has a single level, so it is summed first.
    """
    RUN: tl.constexpr = 8 if 8 % S.BLOCK == 0 else S.C
    o_t, o_run, o_within = tl.arange(0, S.C)[:, None], tl.arange(0, S.C // RUN)[None, :], tl.arange(0, RUN)[None, :]
    b_runs = tl.reshape(b_pairs, (S.C, S.C // RUN, RUN))
    b_own, b_runs = tl.sum(tl.where((o_t // RUN == o_run)[:, :, None], b_runs, 0.0), 1), tl.sum(b_runs, 2)
    b_within, b_across = (o_t % RUN // S.BLOCK) ^ (o_within // S.BLOCK), ((o_t // RUN) ^ o_run) * (RUN // S.BLOCK)
    b_sums = tl.where(o_level[None, :] == 0, tl.sum(tl.where(b_within == 0, b_own, 0.0), 1)[:, None], 0.0)
    for bit in tl.static_range(max(S.SHIFT, 0)):
        if S.BLOCK << bit < RUN:
            b_sum = tl.sum(tl.where(b_within >> bit == 1, b_own, 0.0), 1)
        else:
            b_sum = tl.sum(tl.where(b_across >> bit == 1, b_runs, 0.0), 1)
        b_sums += tl.where(o_level[None, :] == min(bit + 1, S.L - 1), b_sum[:, None], 0.0)
    return b_sums


@device_function
def _query_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, scales: tl.tensor, do: tl.tensor, d_denom: tl.tensor,
    b_g_cumsum: tl.tensor, nodes: tl.tensor, totals: tl.tensor, dq: tl.tensor, dscales: tl.tensor,
    dg_partial: tl.tensor, scale: tl.tensor, seq: SequenceAt, chunk: tl.tensor, i_out: tl.tensor, i_tile: tl.tensor,
    BK: tl.constexpr, BV: tl.constexpr, BL: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """BK columns of dq for one output head, and those columns' part of dscales [T, HO, tiles, L] and of dg."""
    NK: tl.constexpr = (S.K + BK - 1) // BK
    o_t, o_k, o_level, o_bit = tl.arange(0, S.C), i_tile * BK + tl.arange(0, BK), tl.arange(0, BL), tl.arange(0, 32)
    token, m_t = chunk_tokens(seq, chunk, o_t, S)
    v, do = head_at(v, token, i_out, S.HO, S.HV, S.V), head_at(do, token, i_out, S.HO, S.HO, S.V)
    scales = head_at(scales, token, i_out, S.HO, S.HO, S.L)
    b_q = load_tile(head_at(q, token, i_out, S.HO, S.HQ, S.K), o_t, m_t, S.HQ * S.K, o_k, S.K)
    b_k = load_tile(head_at(k, token, i_out, S.HO, S.HK, S.K), o_t, m_t, S.HK * S.K, o_k, S.K)
    b_do = load_tile(do, o_t, m_t, S.HO * S.V, tl.arange(0, BV), S.V)

    count = count_remembered(totals, seq, chunk, i_out // (S.HO // S.H), False, S)
    b_dscores = pair_products(b_do, do, S.HO * S.V, v, S.HV * S.V, m_t, S.V, S)
    if S.NORMALIZER:
        b_d_denom = tl.load(d_denom + token * S.HO + i_out + o_t * S.HO, mask=m_t, other=0.0)
        b_dscores += b_d_denom[:, None]
    b_dscores *= pair_decays(b_g_cumsum, S)
    b_pairs = b_dscores * tl.dot(b_q, tl.trans(b_k), input_precision=S.PRECISION)
    b_dscales = _level_sums(b_pairs, o_level, S) * scale
    b_scales = pair_scales(scales, m_t, scale, S)
    b_pairs = tl.where(o_t[:, None] > o_t[None, :], b_pairs * b_scales, 0.0)
    b_dg = tl.sum(b_pairs, 1) - tl.sum(b_pairs, 0)
    b_dq = tl.dot((b_dscores * b_scales).to(b_k.dtype), b_k, input_precision=S.PRECISION)

    b_log, b_bits, node = b_g_cumsum.to(tl.float32), tl.zeros([32], tl.float32), chunk
    for _ in range(count):
        index, level = (seq.row + node - 1) * S.H + i_out // (S.HO // S.H), node_level(node, S)
        total = tl.load(totals + index)
        if S.NORMALIZER:
            b_node_z = node_z(nodes + index * S.NODE, o_k, S)
        b_scale, b_decay = level_scale(scales, level, m_t, S), tl.exp(b_log) * scale
        b_read = times_node(b_do, do, S.HO * S.V, m_t, nodes + index * S.NODE, o_k, False, S)
        if S.NORMALIZER:
            b_read += b_d_denom[:, None] * b_node_z[None, :]
        b_dq += b_read * (b_scale * b_decay)[:, None]
        b_dscale = tl.sum(b_read * b_q, 1) * b_decay
        b_dscales += tl.where(o_level[None, :] == level, b_dscale[:, None], 0.0)
        b_dg += b_dscale * b_scale
        b_bits += tl.where(o_bit <= lowest_bit(node), tl.sum(b_dscale * b_scale), 0.0)
        b_log += total
        node &= node - 1

    store_tile(head_at(dq, token, i_out, S.HO, S.HO, S.K), o_t, m_t, S.HO * S.K, o_k, S.K, b_dq)
    dscales = head_at(dscales, token, i_out, S.HO, S.HO, NK * S.L) + i_tile * S.L
    store_tile(dscales, o_t, m_t, S.HO * NK * S.L, o_level, S.L, b_dscales)
    tl.store(dg_partial + o_t, b_dg)
    tl.store(dg_partial + S.C + o_bit, b_bits)


@device_function
def _key_value_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, scales: tl.tensor, do: tl.tensor, d_denom: tl.tensor,
    b_g_cumsum: tl.tensor, total: tl.tensor, dnodes: tl.tensor, totals: tl.tensor, dx: tl.tensor, dg_partial: tl.tensor,
    scale: tl.tensor, seq: SequenceAt, chunk: tl.tensor, i_head: tl.tensor, i_tile: tl.tensor, KEYS: tl.constexpr,
    BX: tl.constexpr, BY: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """BX columns of dk, with their part of dg, or else of dv. x is that tensor and y is the other.

    The result is built as [BX, C], so that the pairs stay [t, s] and no product's result is ever transposed:
    Triton 3.4 to 3.7 can miscompile that on Hopper.
    """
    X: tl.constexpr = S.K if KEYS else S.V
    Y: tl.constexpr = S.V if KEYS else S.K
    HX: tl.constexpr = S.HK if KEYS else S.HV
    HY: tl.constexpr = S.HV if KEYS else S.HK
    o_t, o_x, o_y, o_bit = tl.arange(0, S.C), i_tile * BX + tl.arange(0, BX), tl.arange(0, BY), tl.arange(0, 32)
    token, m_t = chunk_tokens(seq, chunk, o_t, S)
    y = head_at(v if KEYS else k, token, i_head, S.H, HY, Y)
    b_y = tl.trans(load_tile(y, o_t, m_t, HY * Y, o_y, Y)).to(dnodes.dtype.element_ty)
    b_to_end = tl.exp((total - b_g_cumsum).to(tl.float32))
    if KEYS:
        p_k = head_at(k, token, i_head, S.H, HX, X)
        b_k = tl.trans(load_tile(p_k, o_t, m_t, HX * X, o_x, X)) * b_to_end[None, :]

    count = count_remembered(totals, seq, chunk, i_head, True, S)
    b_dx, b_bits, log, node = tl.zeros([BX, o_t.numel], tl.float32), tl.zeros([32], tl.float32), 0.0, chunk + 1
    for _ in range(count):
        index = (seq.row + node - 1) * S.H + i_head
        dnode, across = dnodes + index * S.NODE, tl.load(totals + index)
        if KEYS and S.NORMALIZER:
            b_node_z = node_z(dnode, o_x, S)
        b_from_node = tl.dot(node_tile(dnode, o_x, o_y, KEYS, S), b_y, input_precision=S.PRECISION)
        if Y > BY:
            for i_y in range(BY, Y, BY):
                b_more = tl.trans(load_tile(y, o_t, m_t, HY * Y, i_y + o_y, Y)).to(b_y.dtype)
                b_from_node = tl.dot(
                    node_tile(dnode, o_x, i_y + o_y, KEYS, S), b_more, b_from_node, input_precision=S.PRECISION
                )
        if KEYS:
            if S.NORMALIZER:
                b_from_node += b_node_z[:, None]
            term = tl.sum(tl.sum(b_from_node * b_k, 1)) * tl.exp(log)
            b_bits += tl.where(o_bit <= lowest_bit(node), term, 0.0)
        b_dx += b_from_node * tl.exp(log)
        log += across
        node += node & -node
    if KEYS:
        tl.store(dg_partial + o_t, tl.sum(b_dx * b_k, 0))
        tl.store(dg_partial + S.C + o_bit, b_bits)
    b_dx *= b_to_end[None, :]

    for i_member in tl.range(S.HO // S.H, num_stages=1):
        i_out = i_head * (S.HO // S.H) + i_member
        p_q, p_do = head_at(q, token, i_out, S.HO, S.HQ, S.K), head_at(do, token, i_out, S.HO, S.HO, S.V)
        if KEYS:
            b_do = load_tile(p_do, o_t, m_t, S.HO * S.V, o_y, S.V)
            b_reader = load_tile(p_q, o_t, m_t, S.HQ * S.K, o_x, S.K)
            b_pairs = pair_products(b_do, p_do, S.HO * S.V, y, HY * Y, m_t, Y, S)
            if S.NORMALIZER:
                b_pairs += tl.load(d_denom + token * S.HO + i_out + o_t * S.HO, mask=m_t, other=0.0)[:, None]
        else:
            b_q = load_tile(p_q, o_t, m_t, S.HQ * S.K, o_y, S.K)
            b_reader = load_tile(p_do, o_t, m_t, S.HO * S.V, o_x, S.V)
            b_pairs = pair_products(b_q, p_q, S.HQ * S.K, y, HY * Y, m_t, Y, S)
        b_pairs *= pair_decays(b_g_cumsum, S) * pair_scales(
            head_at(scales, token, i_out, S.HO, S.HO, S.L), m_t, scale, S
        )
        b_dx = tl.dot(tl.trans(b_reader), b_pairs.to(b_reader.dtype), b_dx, input_precision=S.PRECISION)

    p_dx = head_at(dx, token, i_head, S.H, S.H, X) + (o_x[:, None] + o_t[None, :] * (S.H * X))
    tl.store(p_dx, b_dx.to(dx.dtype.element_ty), mask=(o_x < X)[:, None] & m_t[None, :])


@kernel("sequences", "length")
def gradients_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, scales: tl.tensor, do: tl.tensor, d_denom: tl.tensor, g_cumsum: tl.tensor,
    nodes: tl.tensor, totals: tl.tensor, dnodes: tl.tensor, dnode_totals: tl.tensor,
    dq: tl.tensor, dk: tl.tensor, dv: tl.tensor, dscales: tl.tensor, dg_partials: tl.tensor, scale: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    BK: tl.constexpr, BV: tl.constexpr, INNER_K: tl.constexpr, INNER_V: tl.constexpr, BL: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one tile of dq, dk or dv for one chunk. Those of a chunk run together and share their reads."""
    NK: tl.constexpr = (S.K + BK - 1) // BK
    QUERIES: tl.constexpr = S.HO // S.H * NK
    TASKS: tl.constexpr = QUERIES + NK + (S.V + BV - 1) // BV
    i_task, i_head = tl.program_id(0) % TASKS, tl.program_id(0) // TASKS % S.H
    seq, chunk = locate_chunk(cu_seqlens, starts, sequences, length, tl.program_id(0) // (TASKS * S.H), 1, S)
    if chunk > seq.last:
        return
    index = (seq.row + chunk) * S.H + i_head
    b_g_cumsum, total = tl.load(g_cumsum + index * S.C + tl.arange(0, S.C)), tl.load(g_cumsum + index * S.C + (S.C - 1))
    dg_partial = dg_partials + (index * (QUERIES + NK) + i_task) * (S.C + 32)
    if i_task < QUERIES:
        _query_gradients(
            q, k, v, scales, do, d_denom, b_g_cumsum, nodes, totals, dq, dscales, dg_partial, scale,
            seq, chunk, i_head * (S.HO // S.H) + i_task // NK, i_task % NK, BK, INNER_V, BL, S,
        )  # fmt: skip
    elif i_task < QUERIES + NK:
        _key_value_gradients(
            q, k, v, scales, do, d_denom, b_g_cumsum, total, dnodes, dnode_totals, dk, dg_partial, scale,
            seq, chunk, i_head, (i_task - QUERIES) % NK, True, BK, INNER_V, S,
        )  # fmt: skip
    else:
        _key_value_gradients(
            q, k, v, scales, do, d_denom, b_g_cumsum, total, dnodes, dnode_totals, dv, dg_partial, scale,
            seq, chunk, i_head, (i_task - QUERIES - NK) % (TASKS - QUERIES - NK), False, BV, INNER_K, S,
        )  # fmt: skip


@device_function
def _spanning_terms(
    dg_partials: tl.tensor, seq: SequenceAt, chunk: tl.tensor, o_other: tl.tensor, m_other: tl.tensor,
    QUERIES: tl.constexpr, NK: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The part of dg from (key, query) pairs that span all of `chunk`, from the partial sums of the chunks `o_other`.

    Later chunks count as queries and earlier ones as keys. Such a pair goes through a node whose bit lies above all
    those in which the two chunks differ.
    """
    m_other &= (o_other >= seq.first) & (o_other <= seq.last) & (o_other != chunk)
    o_bit, later = lowest_bit(fill_low_bits(o_other ^ chunk) + 1), o_other > chunk
    p_dg = dg_partials + ((seq.row + o_other) * (S.H * (QUERIES + NK)) + tl.where(later, 0, QUERIES)) * (S.C + 32)
    b_dg = tl.zeros(o_bit.shape, tl.float32)
    for i_partial in range(QUERIES):
        m_partial = m_other & (later | (i_partial < NK))
        b_dg += tl.load(p_dg + i_partial * (S.C + 32) + S.C + o_bit, mask=m_partial, other=0.0)
    return b_dg


@kernel("sequences", "length")
def decay_gradients_kernel(
    dg_partials: tl.tensor, dg: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    CHUNKS: tl.constexpr, NK: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes dg for an aligned run of CHUNKS chunks and one head."""
    QUERIES: tl.constexpr = S.HO // S.H * NK
    i_head = tl.program_id(0) % S.H
    seq, begin = locate_chunk(cu_seqlens, starts, sequences, length, tl.program_id(0) // S.H, CHUNKS, S)
    if begin > seq.last:
        return
    dg_partials += i_head * ((QUERIES + NK) * (S.C + 32))
    o_t, o_chunk = tl.arange(0, S.C)[None, :], begin + tl.arange(0, CHUNKS)[:, None]
    m_chunk = (o_chunk >= seq.first) & (o_chunk <= seq.last)

    # A pair that spans the whole run spans each of its chunks.
    b_far = tl.zeros([512], tl.float32)
    for i_other in range(seq.first, seq.last + 1, 512):
        o_other = i_other + tl.arange(0, 512)
        b_far += _spanning_terms(dg_partials, seq, begin, o_other, (o_other ^ begin) >= CHUNKS, QUERIES, NK, S)
    o_near = tl.broadcast_to(begin + tl.arange(0, CHUNKS)[None, :], (CHUNKS, CHUNKS))
    b_near = _spanning_terms(
        dg_partials, seq, o_chunk, o_near, tl.broadcast_to(m_chunk, (CHUNKS, CHUNKS)), QUERIES, NK, S
    )

    p_dg = dg_partials + (seq.row + o_chunk) * (S.H * (QUERIES + NK) * (S.C + 32)) + o_t
    b_read, b_written = tl.zeros(p_dg.shape, tl.float32), tl.zeros(p_dg.shape, tl.float32)
    for i_partial in range(QUERIES):
        b_read += tl.load(p_dg + i_partial * (S.C + 32), mask=m_chunk, other=0.0)
    for i_partial in range(QUERIES, QUERIES + NK):
        b_written += tl.load(p_dg + (i_partial * (S.C + 32) - 1), mask=m_chunk & (o_t > 0), other=0.0)
    b_dg = tl.cumsum(b_read, 1, reverse=True) + tl.cumsum(b_written, 1) + tl.sum(b_near, 1)[:, None] + tl.sum(b_far)
    o_token, m_t = chunk_tokens(seq, o_chunk, o_t, S)
    tl.store(dg + (o_token + o_t) * S.H + i_head, b_dg.to(dg.dtype.element_ty), mask=m_t)
