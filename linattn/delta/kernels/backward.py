"""The backward kernels of the gated delta rule, in the notation of forward.py.

With dS' the gradient of the state after a chunk, a reverse scan computes

    Y = M^T (P^T dO + diag(exp(c[-1] - c)) K dS')       the gradient of diag(beta) (V - diag(exp(c)) K S)
    dS = exp(c[-1]) dS' + scale Q^T diag(exp(c)) dO - K^T diag(beta exp(c)) Y

It needs nothing from the forward scan, which runs beside it to recompute S and U. Given S, dS', U and Y, the chunks are
independent. P's gradient is dO U^T, and that of the matrix which M inverts is -Y U^T.

No product's result is ever transposed, since Triton miscompiles that on Hopper: its transpose is a product of its own.
"""

from typing import Any

import triton.language as tl

from linconvert.linattn.common.kernels import decay_gradient, device_function, kernel
from linconvert.linattn.delta.kernels.forward import scan_forward
from linconvert.linattn.delta.kernels.tiles import (
    BETA,
    ERASE,
    FROM_START,
    KEY_NORM,
    QUERY_NORM,
    READ,
    WRITE,
    DeltaChunk,
    DeltaSegment,
    chunk_of_program,
    decay_between,
    delta_chunk,
    delta_segment,
    factor_at,
    gate_at,
    load_chunk_decay,
    load_g_cumsum,
    load_head,
    load_inner_state,
    load_outer_state,
    matrix_at,
    store_head,
    store_inner_state,
    store_outer_state,
    store_values_first,
)


@device_function
def scan_reverse(
    q: tl.tensor, k: tl.tensor, do: tl.tensor, matrices: tl.tensor, factors: tl.tensor, b_d_state: tl.tensor,
    d_states: tl.tensor, y: tl.tensor, segment: DeltaSegment,
    i_head: tl.tensor, o_v: tl.tensor, STAGES: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Carries dS^T [values, BK] back through a segment. Stores Y and each chunk's dS', unless they are None."""
    chunks, o_k = tl.cdiv(segment.tokens, S.C), tl.arange(0, S.BK)
    next_decay = load_chunk_decay(factors, (segment.first + chunks - 1) * S.H + i_head, chunks > 0, S)
    for step in tl.range(chunks, num_stages=STAGES):
        at = delta_chunk(segment, chunks - 1 - step, i_head, S)
        decay, next_decay = next_decay, load_chunk_decay(factors, at.entry - S.H, step + 1 < chunks, S)
        b_k = load_head(k, at, 0, S.HK, o_k, S.K, S)
        b_rounded = b_d_state.to(b_k.dtype)
        if d_states is not None:
            store_inner_state(d_states, at, o_v, b_rounded, S)

        b_du = tl.dot(b_rounded, tl.trans(b_k), input_precision=S.PRECISION)
        b_du *= tl.load(factor_at(factors, at, WRITE, S))[None, :]
        b_d_state *= decay
        for i_member in tl.range(S.GROUP, num_stages=STAGES, disable_licm=True):
            b_do = tl.trans(load_head(do, at, i_member, S.HO, o_v, S.V, S))
            b_du = tl.dot(b_do, tl.load(matrix_at(matrices, at, 1 + i_member, S)), b_du, input_precision=S.PRECISION)
            b_read = b_do * tl.load(factor_at(factors, at, READ + 2 * i_member, S))[None, :]
            b_q = load_head(q, at, i_member, S.HQ, o_k, S.K, S)
            b_d_state = tl.dot(b_read.to(b_k.dtype), b_q, b_d_state, input_precision=S.PRECISION)

        b_y = tl.dot(b_du.to(b_k.dtype), tl.load(matrix_at(matrices, at, 0, S)), input_precision=S.PRECISION)
        if y is not None:
            store_values_first(y, at, 0, S.H, o_v, b_y, S)
        b_erased = b_y * -tl.load(factor_at(factors, at, ERASE, S))[None, :]
        b_d_state = tl.dot(b_erased.to(b_k.dtype), b_k, b_d_state, input_precision=S.PRECISION)
    return b_d_state


@kernel("sequences", "length", "span")
def delta_states_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, do: tl.tensor, matrices: tl.tensor, factors: tl.tensor,
    initial: tl.tensor, d_final: tl.tensor, states: tl.tensor, d_states: tl.tensor, u: tl.tensor, y: tl.tensor,
    d_initial: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, span: tl.tensor,
    BV: tl.constexpr, STAGES: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program runs one of the two scans for BV value channels of one segment and state head."""
    TILES: tl.constexpr = (S.V + BV - 1) // BV
    scans = tl.num_programs(0) // 2
    o_v, i_state = tl.program_id(0) % TILES * BV + tl.arange(0, BV), tl.program_id(0) % scans // TILES
    segment, i_head = delta_segment(cu_seqlens, i_state // S.H, sequences, length, span, S), i_state % S.H
    # The reverse scans take longer, so they start first.
    if tl.program_id(0) < scans:
        b_d_state = scan_reverse(
            q, k, do, matrices, factors, load_outer_state(d_final, i_state, o_v, S), d_states, y, segment,
            i_head, o_v, STAGES, S,
        )  # fmt: skip
        if d_initial is not None:
            store_outer_state(d_initial, i_state, o_v, b_d_state, S)
    else:
        scan_forward(
            None, k, v, matrices, factors, load_outer_state(initial, i_state, o_v, S), None, states, u, segment,
            i_head, 0, o_v, STAGES, S,
        )  # fmt: skip


@device_function
def _row_sums(b_x: tl.tensor) -> tl.tensor:
    """[C, 1]. Kept as a column, a sum stays in its product's layout; for a vector Triton would move the whole tile."""
    return tl.sum(b_x, 1, keep_dims=True)


@device_function
def _through_l2norm(b_dx: tl.tensor, b_x: tl.tensor, b_norm: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The gradient of x, from the one that treats `b_norm` = 1 / |x| as a constant."""
    if S.L2NORM:
        b_dx -= b_x * (_row_sums(b_dx * b_x) * (b_norm * b_norm)[:, None])
    return b_dx


@device_function
def _delta_query_gradient(
    q: tl.tensor, k: tl.tensor, do: tl.tensor, u: tl.tensor, states: tl.tensor, matrices: tl.tensor,
    factors: tl.tensor, dq: tl.tensor, b_g_cumsum: tl.tensor, scale: tl.tensor, at: DeltaChunk, i_member: tl.tensor,
    BV: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores one output head's dq, and returns its part of the gradient of c."""
    o_t, o_k = tl.arange(0, S.C), tl.arange(0, S.BK)
    b_dq, b_dp = tl.zeros([o_t.numel, o_k.numel], tl.float32), tl.zeros([o_t.numel, o_t.numel], tl.float32)
    for i_v in range(0, S.V, BV):
        o_v = i_v + tl.arange(0, BV)
        b_do = load_head(do, at, i_member, S.HO, o_v, S.V, S)
        b_dq = tl.dot(b_do, load_inner_state(states, at, o_v, S), b_dq, input_precision=S.PRECISION)
        b_dp = tl.dot(b_do, tl.trans(load_head(u, at, 0, S.H, o_v, S.V, S)), b_dp, input_precision=S.PRECISION)

    b_k = load_head(k, at, 0, S.HK, o_k, S.K, S)
    b_query_norm = tl.load(factor_at(factors, at, QUERY_NORM + 2 * i_member, S))
    b_key_norm = tl.load(factor_at(factors, at, KEY_NORM, S))
    # A token's pair with itself passes no decay. It would cancel below, but drown the other pairs first.
    b_pairs = tl.where(o_t[:, None] > o_t[None, :], b_dp * tl.load(matrix_at(matrices, at, 1 + i_member, S)), 0.0)
    b_dc = _row_sums(b_pairs) - tl.trans(tl.sum(b_pairs, 0, keep_dims=True))

    b_dp *= decay_between(b_g_cumsum) * (b_query_norm * scale)[:, None] * b_key_norm[None, :]
    b_dp = tl.where(o_t[:, None] >= o_t[None, :], b_dp, 0.0).to(b_k.dtype)
    b_q = load_head(q, at, i_member, S.HQ, o_k, S.K, S)
    b_dq *= tl.load(factor_at(factors, at, READ + 2 * i_member, S))[:, None]
    b_dc += _row_sums(b_dq * b_q)
    b_dq = tl.dot(b_dp, b_k, b_dq, input_precision=S.PRECISION)
    store_head(dq, at, i_member, S.HO, o_k, S.K, _through_l2norm(b_dq, b_q, b_query_norm, S), S)
    return b_dc


@device_function
def _key_gradient_from_states(
    k: tl.tensor, u: tl.tensor, y: tl.tensor, states: tl.tensor, d_states: tl.tensor, factors: tl.tensor,
    at: DeltaChunk, BV: tl.constexpr, S: tl.constexpr,
) -> Any:  # fmt: skip
    """dk from reading S and writing S', with the gradient of beta from the first and k . dk from the second."""
    o_t, o_k = tl.arange(0, S.C), tl.arange(0, S.BK)
    b_dk = tl.zeros([o_t.numel, o_k.numel], tl.float32)
    for i_v in range(0, S.V, BV):
        o_v = i_v + tl.arange(0, BV)
        b_y = load_head(y, at, 0, S.H, o_v, S.V, S)
        b_dk = tl.dot(b_y, load_inner_state(states, at, o_v, S), b_dk, input_precision=S.PRECISION)
    b_k = load_head(k, at, 0, S.HK, o_k, S.K, S)
    b_erase, b_write = tl.load(factor_at(factors, at, ERASE, S)), tl.load(factor_at(factors, at, WRITE, S))
    b_known = _row_sums(b_dk * b_k)
    b_dk *= -b_erase[:, None]

    # Both parts share one tile, since two would not fit in the registers.
    for i_v in range(0, S.V, BV):
        o_v = i_v + tl.arange(0, BV)
        b_written = (load_head(u, at, 0, S.H, o_v, S.V, S) * b_write[:, None]).to(b_k.dtype)
        b_dk = tl.dot(b_written, load_inner_state(d_states, at, o_v, S), b_dk, input_precision=S.PRECISION)
    b_from_start = tl.load(factor_at(factors, at, FROM_START, S)) * tl.load(factor_at(factors, at, KEY_NORM, S))
    return b_dk, -b_known * b_from_start[:, None], _row_sums(b_dk * b_k) + b_known * b_erase[:, None]


@device_function
def _gradients_through_inverse(
    k: tl.tensor, v: tl.tensor, u: tl.tensor, y: tl.tensor, factors: tl.tensor, dv: tl.tensor, b_dk: tl.tensor,
    b_g_cumsum: tl.tensor, at: DeltaChunk, BV: tl.constexpr, S: tl.constexpr,
) -> Any:  # fmt: skip
    """Stores dv. Returns `b_dk` plus the part from M, the gradient of beta from V and M, and that of c from M."""
    o_t, o_k = tl.arange(0, S.C), tl.arange(0, S.BK)
    b_beta, b_key_norm = tl.load(factor_at(factors, at, BETA, S)), tl.load(factor_at(factors, at, KEY_NORM, S))
    b_yu, b_uy = tl.zeros([o_t.numel, o_t.numel], tl.float32), tl.zeros([o_t.numel, o_t.numel], tl.float32)
    b_d_beta = tl.zeros_like(b_beta)
    for i_v in range(0, S.V, BV):
        o_v = i_v + tl.arange(0, BV)
        b_u, b_y = load_head(u, at, 0, S.H, o_v, S.V, S), load_head(y, at, 0, S.H, o_v, S.V, S)
        b_yu = tl.dot(b_y, tl.trans(b_u), b_yu, input_precision=S.PRECISION)
        b_uy = tl.dot(b_u, tl.trans(b_y), b_uy, input_precision=S.PRECISION)
        b_d_beta += tl.sum(b_y.to(tl.float32) * load_head(v, at, 0, S.HV, o_v, S.V, S), 1)
        store_head(dv, at, 0, S.H, o_v, S.V, b_y * b_beta[:, None], S)

    # K K^T is symmetric, so one tile holds a key's pairs with earlier keys (lower) and with later ones (upper).
    m_lower, m_upper = o_t[:, None] > o_t[None, :], o_t[:, None] < o_t[None, :]
    b_d_pairs = tl.where(m_lower, b_yu, tl.where(m_upper, b_uy * b_beta[None, :], 0.0))
    b_d_pairs *= decay_between(b_g_cumsum) * -b_key_norm[:, None] * b_key_norm[None, :]
    b_k = load_head(k, at, 0, S.HK, o_k, S.K, S)
    b_pairs = b_d_pairs * tl.dot(b_k, tl.trans(b_k), input_precision=S.PRECISION)
    b_as_later, b_as_earlier = _row_sums(tl.where(m_lower, b_pairs, 0.0)), _row_sums(tl.where(m_upper, b_pairs, 0.0))
    b_d_pairs = tl.where(m_lower, b_d_pairs * b_beta[:, None], b_d_pairs)
    b_dk = tl.dot(b_d_pairs.to(b_k.dtype), b_k, b_dk, input_precision=S.PRECISION)
    return b_dk, b_d_beta[:, None] + b_as_later, b_beta[:, None] * b_as_later - b_as_earlier


@device_function
def _key_gradient_from_queries(
    q: tl.tensor, do: tl.tensor, u: tl.tensor, factors: tl.tensor, b_dk: tl.tensor, b_g_cumsum: tl.tensor,
    scale: tl.tensor, at: DeltaChunk, i_member: tl.tensor, BV: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`b_dk` plus the part from one output head's P."""
    o_t = tl.arange(0, S.C)
    b_dp = tl.zeros([o_t.numel, o_t.numel], tl.float32)
    for i_v in range(0, S.V, BV):
        o_v = i_v + tl.arange(0, BV)
        b_u, b_do = load_head(u, at, 0, S.H, o_v, S.V, S), load_head(do, at, i_member, S.HO, o_v, S.V, S)
        b_dp = tl.dot(b_u, tl.trans(b_do), b_dp, input_precision=S.PRECISION)
    b_q = load_head(q, at, i_member, S.HQ, tl.arange(0, S.BK), S.K, S)
    b_query_norm = tl.load(factor_at(factors, at, QUERY_NORM + 2 * i_member, S))
    b_key_norm = tl.load(factor_at(factors, at, KEY_NORM, S))
    b_dp *= decay_between(b_g_cumsum) * (b_key_norm * scale)[:, None] * b_query_norm[None, :]
    b_dp = tl.where(o_t[:, None] <= o_t[None, :], b_dp, 0.0)
    return tl.dot(b_dp.to(b_q.dtype), b_q, b_dk, input_precision=S.PRECISION)


@device_function
def _dot_states(states: tl.tensor, d_states: tl.tensor, at: DeltaChunk, BV: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """<S, dS'>."""
    b_sums = tl.zeros([BV], tl.float32)
    for i_v in range(0, S.V, BV):
        o_v = i_v + tl.arange(0, BV)
        b_state = load_inner_state(states, at, o_v, S).to(tl.float32)
        b_sums += tl.sum(b_state * load_inner_state(d_states, at, o_v, S), 1)
    return tl.sum(b_sums)


@kernel("sequences", "length")
def delta_gradients_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, do: tl.tensor, matrices: tl.tensor, factors: tl.tensor,
    states: tl.tensor, d_states: tl.tensor, u: tl.tensor, y: tl.tensor,
    dq: tl.tensor, dk: tl.tensor, dv: tl.tensor, dg: tl.tensor, d_beta: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, scale: tl.tensor, BV: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes all gradients of one chunk and state head: dq [tokens, HO, K], and the others with H heads.

    It works in phases that each load what they need, mostly from the L2 cache, so that few tiles are live at once.
    """
    at, spare = chunk_of_program(cu_seqlens, sequences, length, S)
    if spare:
        return
    b_g_cumsum, total = load_g_cumsum(g, at, S)
    across = _dot_states(states, d_states, at, BV, S) * tl.exp2(total.to(tl.float32))
    b_dc = tl.zeros([b_g_cumsum.numel, 1], tl.float32)
    for i_member in tl.range(S.GROUP, num_stages=1, disable_licm=True):
        b_dc += _delta_query_gradient(
            q, k, do, u, states, matrices, factors, dq, b_g_cumsum, scale, at, i_member, BV, S
        )

    b_dk, b_d_beta, b_beyond = _key_gradient_from_states(k, u, y, states, d_states, factors, at, BV, S)
    b_dc += b_d_beta * tl.load(factor_at(factors, at, BETA, S))[:, None]
    b_g_cumsum, _ = load_g_cumsum(g, at, S)
    b_dk, b_more_d_beta, b_more_dc = _gradients_through_inverse(k, v, u, y, factors, dv, b_dk, b_g_cumsum, at, BV, S)
    b_dg = decay_gradient(tl.sum(b_dc + b_more_dc, 1), tl.sum(b_beyond, 1), across, S.FLOAT32)
    tl.store(gate_at(dg, at, S), b_dg.to(dg.dtype.element_ty), mask=at.mask)
    tl.store(gate_at(d_beta, at, S), tl.sum(b_d_beta + b_more_d_beta, 1).to(d_beta.dtype.element_ty), mask=at.mask)

    for i_member in tl.range(S.GROUP, num_stages=1, disable_licm=True):
        b_dk = _key_gradient_from_queries(q, do, u, factors, b_dk, b_g_cumsum, scale, at, i_member, BV, S)
    o_k = tl.arange(0, S.BK)
    b_k, b_key_norm = load_head(k, at, 0, S.HK, o_k, S.K, S), tl.load(factor_at(factors, at, KEY_NORM, S))
    store_head(dk, at, 0, S.H, o_k, S.K, _through_l2norm(b_dk, b_k, b_key_norm, S), S)
