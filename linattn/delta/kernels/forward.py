"""The forward kernels of the gated delta rule. tiles.py defines c, the factors and the buffers.

With q and k normalised, a chunk that starts from the state S computes

    M = (I + diag(beta) strict_tril(D * K K^T))^-1      P = scale tril(D * Q K^T)
    U = M diag(beta) (V - diag(exp(c)) K S)             O = scale diag(exp(c)) Q S + P U
    S' = exp(c[-1]) S + K^T diag(exp(c[-1] - c)) U

M and P do not depend on S, so `delta_solve_kernel` makes them for all chunks at once. The scan then works on the
transposes S^T, U^T and O^T. That way each product's result is the next one's left operand, which stays in registers,
and every right operand comes straight from memory, loaded ahead of time.
"""

import triton.language as tl

from linconvert.linattn.common.kernels import device_function, kernel
from linconvert.linattn.delta.kernels.tiles import (
    BETA,
    ERASE,
    FROM_START,
    KEY_NORM,
    QUERY_NORM,
    READ,
    WRITE,
    DeltaSegment,
    chunk_of_program,
    decay_between,
    delta_chunk,
    delta_segment,
    factor_at,
    gate_at,
    inverse_norm,
    load_chunk_decay,
    load_g_cumsum,
    load_head,
    load_outer_state,
    matrix_at,
    outer_state_at,
    store_inner_state,
    store_values_first,
)


@device_function
def _invert_unit_lower(b_a: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """(I + A)^-1 for a strictly lower triangular A [C, C], by doubling the size of the inverted diagonal blocks.

    Two neighbouring blocks' inverses X and Y join with -Y A X below the diagonal. Unlike a power series, this stays
    accurate when keys repeat. The entries are of the order of 1, so float16 serves: it has more digits than bfloat16.
    """
    o_t = tl.arange(0, S.C)
    b_apart = o_t[:, None] ^ o_t[None, :]
    b_minus_a = (-b_a).to(tl.float32 if S.FLOAT32 else tl.float16)
    b_m = tl.where(b_apart == 0, 1.0, tl.where(b_apart == 1, -b_a, 0.0)).to(b_minus_a.dtype)
    for level in range(1, S.LEVELS):
        b_left = tl.dot(b_m, b_minus_a, input_precision=S.PRECISION).to(b_m.dtype)
        b_m = tl.where(b_apart >> level == 1, tl.dot(b_left, b_m, input_precision=S.PRECISION).to(b_m.dtype), b_m)
    return b_m


@kernel("sequences", "length")
def delta_solve_kernel(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, beta: tl.tensor, matrices: tl.tensor, factors: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes the matrices and the factors of one chunk and state head."""
    at, spare = chunk_of_program(cu_seqlens, sequences, length, S)
    if spare:
        return
    o_t, o_k = tl.arange(0, S.C), tl.arange(0, S.BK)
    b_k = load_head(k, at, 0, S.HK, o_k, S.K, S)
    b_beta = tl.load(gate_at(beta, at, S), mask=at.mask, other=0.0).to(tl.float32)
    b_g_cumsum, total = load_g_cumsum(g, at, S)
    b_key_norm, b_from_start = inverse_norm(b_k, S.L2NORM), tl.exp2(b_g_cumsum.to(tl.float32))
    b_decay = tl.where(o_t[:, None] >= o_t[None, :], decay_between(b_g_cumsum) * b_key_norm[None, :], 0.0)

    for i_member in tl.range(S.GROUP, num_stages=1):
        b_q = load_head(q, at, i_member, S.HQ, o_k, S.K, S)
        b_query_norm = inverse_norm(b_q, S.L2NORM)
        b_p = tl.dot(b_q, tl.trans(b_k), input_precision=S.PRECISION) * b_decay * (b_query_norm * scale)[:, None]
        tl.store(matrix_at(matrices, at, 1 + i_member, S), b_p.to(b_k.dtype))
        tl.store(factor_at(factors, at, READ + 2 * i_member, S), b_from_start * b_query_norm * scale)
        tl.store(factor_at(factors, at, QUERY_NORM + 2 * i_member, S), b_query_norm)

    tl.store(factor_at(factors, at, BETA, S), b_beta)
    tl.store(factor_at(factors, at, ERASE, S), b_beta * b_from_start * b_key_norm)
    tl.store(factor_at(factors, at, WRITE, S), tl.exp2((total - b_g_cumsum).to(tl.float32)) * b_key_norm)
    tl.store(factor_at(factors, at, KEY_NORM, S), b_key_norm)
    tl.store(factor_at(factors, at, FROM_START, S), b_from_start)
    b_a = tl.dot(b_k, tl.trans(b_k), input_precision=S.PRECISION) * b_decay * (b_beta * b_key_norm)[:, None]
    b_m = _invert_unit_lower(tl.where(o_t[:, None] > o_t[None, :], b_a, 0.0), S)
    tl.store(matrix_at(matrices, at, 0, S), b_m.to(tl.float32).to(b_k.dtype))


@device_function
def scan_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, matrices: tl.tensor, factors: tl.tensor, b_state: tl.tensor,
    o: tl.tensor, states: tl.tensor, u: tl.tensor, segment: DeltaSegment,
    i_head: tl.tensor, i_member: tl.tensor, o_v: tl.tensor, STAGES: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Carries S^T [values, BK] through a segment. Stores o, or U and each chunk's S, unless they are None."""
    chunks, o_k = tl.cdiv(segment.tokens, S.C), tl.arange(0, S.BK)
    next_decay = load_chunk_decay(factors, segment.first * S.H + i_head, chunks > 0, S)
    for index in tl.range(chunks, num_stages=STAGES):
        at = delta_chunk(segment, index, i_head, S)
        # Fetched a step ahead by hand: Triton does not pipeline the load of a scalar.
        decay, next_decay = next_decay, load_chunk_decay(factors, at.entry + S.H, index + 1 < chunks, S)
        b_k = load_head(k, at, 0, S.HK, o_k, S.K, S)
        b_v = tl.trans(load_head(v, at, 0, S.HV, o_v, S.V, S))
        b_rounded = b_state.to(b_k.dtype)

        b_known = tl.dot(b_rounded, tl.trans(b_k), input_precision=S.PRECISION)
        b_error = b_v * tl.load(factor_at(factors, at, BETA, S))[None, :]
        b_error -= b_known * tl.load(factor_at(factors, at, ERASE, S))[None, :]
        b_m = tl.load(matrix_at(matrices, at, 0, S))
        b_u = tl.dot(b_error.to(b_k.dtype), tl.trans(b_m), input_precision=S.PRECISION)

        if u is not None:
            store_inner_state(states, at, o_v, b_rounded, S)
            store_values_first(u, at, 0, S.H, o_v, b_u, S)
        if o is not None:
            b_q = load_head(q, at, i_member, S.HQ, o_k, S.K, S)
            b_o = tl.dot(b_rounded, tl.trans(b_q), input_precision=S.PRECISION)
            b_o *= tl.load(factor_at(factors, at, READ + 2 * i_member, S))[None, :]
            b_p = tl.load(matrix_at(matrices, at, 1 + i_member, S))
            b_o = tl.dot(b_u.to(b_k.dtype), tl.trans(b_p), b_o, input_precision=S.PRECISION)
            store_values_first(o, at, i_member, S.HO, o_v, b_o, S)

        b_written = b_u * tl.load(factor_at(factors, at, WRITE, S))[None, :]
        b_state = tl.dot(b_written.to(b_k.dtype), b_k, b_state * decay, input_precision=S.PRECISION)
    return b_state


@kernel("sequences", "length", "span")
def delta_output_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, matrices: tl.tensor, factors: tl.tensor, initial: tl.tensor,
    o: tl.tensor, final: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, span: tl.tensor,
    BV: tl.constexpr, STAGES: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes BV value channels of one segment and output head. `initial` and `final` may be None."""
    TILES: tl.constexpr = (S.V + BV - 1) // BV
    o_v, i_member = tl.program_id(0) % TILES * BV + tl.arange(0, BV), tl.program_id(0) // TILES % S.GROUP
    i_state = tl.program_id(0) // (TILES * S.GROUP)
    segment = delta_segment(cu_seqlens, i_state // S.H, sequences, length, span, S)
    b_state = scan_forward(
        q, k, v, matrices, factors, load_outer_state(initial, i_state, o_v, S), o, None, None, segment,
        i_state % S.H, i_member, o_v, STAGES, S,
    )  # fmt: skip
    if final is not None:
        # The members of a group all hold the same state, and the first one stores it.
        pointers, mask = outer_state_at(final, i_state, o_v, S)
        tl.store(pointers, b_state, mask=mask & (i_member == 0))
