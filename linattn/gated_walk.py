"""The kernel of gated attention: a program walks the chunks of one split with a tile of the state in registers.

Every gradient is itself gated attention with the tensors in other roles, so one walk computes them all:

    out   query  key  value  state   direction
    o     q      k    v      S       forward
    dq    do     v    k      S^T     forward
    dv    k      q    do     dS      reverse
    dk    v      do   q      dS^T    reverse

Queries and keys meet along the inner dimension, which a program holds whole. Values and outputs lie along the outer
dimension, which programs share out in tiles. No product's result is ever transposed: Triton miscompiles that on Hopper.

A decay's gradient at token t is the sum over the pairs of tokens that it lies between. A forward walk stores each
token's share `partner * out` (q * dq) and each chunk's state. The reverse walk subtracts its own shares (k * dk), sums
to the end of the chunk, and adds the pairs that reach beyond the chunk, which it gets from the two states. Summing
shares to the end of the sequence would need no states, but its rounding errors would grow with the length.
"""

from __future__ import annotations

from typing import Any

from .gated_chunk import (
    accumulate,
    add_values,
    clamp_decay,
    decay_gradient,
    decayed_scores,
    fade_between,
    faded,
    scalar_fades,
    vector_fade,
)
from .gated_tiles import (
    column,
    load_d_mass,
    load_rows,
    load_scalar_decay,
    load_shares,
    load_states,
    load_vector_decay,
    meet_chunk_states,
    per_decay,
    prefetch_chunk,
    store_chunk_states,
    store_per_decay,
    store_rows,
    store_states,
    store_totals,
)
from .ops_device import bounds, device_function, first_piece, kernel, locate, read_state

try:
    import triton.language as tl
except ImportError:
    tl = None


@kernel("sequences", "length", "span")
def walk_kernel(
    p: tl.tuple,
    p_other: tl.tuple,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    W: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Runs the walk W on the `gated_launch.Operands` p. A second walk runs beside it, so that they share the cache."""
    TILES: tl.constexpr = W.tiles if OTHER is None else W.tiles + OTHER.tiles
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % W.heads
    i_split = tl.program_id(0) // (TILES * W.heads)
    i_sequence, index = locate(cu_seqlens, i_split, sequences, length, span)
    start, tokens = bounds(cu_seqlens, i_sequence, length)
    left = tokens - index * span
    last = index == 0 if W.reverse else left <= span
    if (index > 0) & (left <= 0):
        return
    if W.sums_only:
        # No split starts from what the last one adds.
        if last:
            return
        i_final = i_split
    else:
        i_final = tl.where(last, i_sequence, -1)
    i_chunk = first_piece(cu_seqlens, i_sequence, length, W.chunk) + index * (span // W.chunk)
    place = (i_head, i_split.to(tl.int64), i_final.to(tl.int64), i_chunk, start + index * span, tl.minimum(left, span))
    if OTHER is None:  # noqa: SIM114 (this branch is chosen when compiling, and the next when running)
        _walk(p, i_tile, place, scale, W)
    elif i_tile < W.tiles:
        _walk(p, i_tile, place, scale, W)
    else:
        _walk(p_other, i_tile - W.tiles, place, scale, OTHER)


@device_function
def _walk(p: tl.tuple, i_tile: tl.tensor, place: tl.tuple, scale: tl.tensor, W: tl.constexpr) -> None:
    i_program, i_split, i_final, first_chunk, start, tokens = place
    i_head = i_program * (W.out_heads // W.heads)
    i_state = i_head // (W.out_heads // W.state_heads)
    # The programs of a group all hold the same state, and the first one stores it.
    owner = i_head % (W.out_heads // W.state_heads) == 0
    o_t, o_inner, o_outer = tl.arange(0, W.chunk), tl.arange(0, W.width), i_tile * W.tile + tl.arange(0, W.tile)
    b_state, b_mass = load_states(p, i_split * W.state_heads + i_state, o_inner, o_outer, W)
    b_inner_log, b_outer_log = tl.full([W.width], 0.0, tl.float32), tl.full([W.tile], 0.0, tl.float32)
    scalar_log = tl.zeros([], tl.float32)

    chunks = tl.cdiv(tokens, W.chunk)
    i_chunk = chunks - 1 if W.reverse else chunks * 0
    b_next_g = load_scalar_decay(p, start, tokens, i_chunk, i_head, W)
    for step in tl.range(chunks, num_stages=W.stages):
        i_chunk = chunks - 1 - step if W.reverse else step
        i_token, m_t = start + i_chunk * W.chunk, o_t < tokens - i_chunk * W.chunk
        at = (i_token, i_head, m_t)
        # Triton does not prefetch loads this narrow.
        b_g, i_next = b_next_g, i_chunk - 1 if W.reverse else i_chunk + 1
        b_next_g = load_scalar_decay(p, start, tokens, i_next, i_head, W)
        if W.prefetch:
            prefetch_chunk(p, start, tokens, i_next, first_chunk, i_head, i_tile, W)
        b_read, b_write, b_sum, total = _scalar_factors(p, b_g, i_state, m_t, scale, W)
        b_inner_g, b_inner_total = load_vector_decay(p.inner_decay, at, o_inner, W.inner, W)
        b_outer_g, b_outer_total = load_vector_decay(p.outer_decay, at, o_outer, W.outer, W)
        inner_gentle, outer_gentle = tl.min(b_inner_total) > -W.gentle, tl.min(b_outer_total) > -W.gentle
        i_stored = (first_chunk + i_chunk) * W.state_heads + i_state

        if W.sums_only:
            scalar_log += total * 0.6931471805599453
            b_inner_log += b_inner_total
            b_outer_log += b_outer_total
        else:
            b_query = load_rows(p.query, at, W.query_heads, o_inner, W.inner, W)
            b_out, b_out_mass = _read(p, b_query, b_state, b_mass, b_read, b_inner_g, b_outer_g, at, W)
            b_partner, b_share, b_beyond = 0.0, 0.0, 0.0
            if W.shares:
                b_partner = load_rows(p.partner, at, W.partner_heads, o_outer, W.outer, W)
                b_share = b_out * b_partner
                b_beyond = per_decay(b_share, W)
                if W.reverse:
                    b_share = tl.zeros_like(b_share)
                else:
                    store_chunk_states(p, i_stored, owner, b_state, b_mass, o_inner, o_outer, W)
        b_state, b_mass = _decay_states(b_state, b_mass, total, b_inner_total, b_outer_total, W)
        if W.shares and W.reverse:
            b_across = meet_chunk_states(p, i_stored, b_state, b_mass, o_inner, o_outer, W)
            b_later = tl.zeros_like(b_beyond)

        for i_member in tl.range(W.members, num_stages=W.stages, disable_licm=True):
            member = (i_token, i_head + i_member, m_t)
            b_key = load_rows(p.key, member, W.key_heads, o_inner, W.inner, W)
            b_value = load_rows(p.value, member, W.value_heads, o_outer, W.outer, W)
            if not W.sums_only:
                b_scores = _scores(p, b_query, b_key, b_sum, b_inner_g, inner_gentle, member, scale, W)
                if W.mass and not W.transposed:
                    b_out_mass += tl.sum(b_scores, 1)
                b_scores = b_scores.to(b_value.dtype)
                if W.pairwise:
                    b_out, b_share = add_values(
                        b_out, b_share, b_scores, b_value, b_partner, b_outer_g, outer_gentle, W
                    )
                else:
                    b_out = tl.dot(b_scores, b_value, b_out, input_precision=W.precision)
                if W.shares and W.reverse:
                    b_later += load_shares(p, member, i_tile, o_outer, W)
            b_state, b_mass = _write(p, b_state, b_mass, b_key, b_value, b_write, b_inner_g, b_outer_g, member, W)

        if p.out is not None:
            store_rows(p.out, at, W.heads, o_outer, W.outer, b_out, W)
            if W.mass and not W.transposed:
                tl.store(column(p.mass, at, W.out_heads, 1, W), b_out_mass, mask=m_t & (i_tile == 0))
        if W.shares:
            b_own = per_decay(b_share if W.pairwise else b_out * b_partner, W)
            if W.reverse:
                b_net = b_later - (b_own if W.pairwise else b_own - b_beyond)
                b_gradient = decay_gradient(b_net, b_beyond, b_across, W)
                store_per_decay(p.d_decay, at, i_tile, o_outer, b_gradient, W)
            else:
                store_per_decay(p.shares, at, i_tile, o_outer, b_own, W)

    i_final = i_final * W.state_heads + i_state
    if p.state_out is not None:  # noqa: SIM102 (as above)
        if owner & (i_final >= 0):
            store_states(p, i_final, i_tile, b_state, b_mass, o_inner, o_outer, W)
    if W.sums_only:
        store_totals(p.totals, i_final, i_tile, scalar_log, b_inner_log, b_outer_log, o_inner, o_outer, W)


@device_function
def _scalar_factors(
    p: tl.tuple, b_g: tl.tensor, i_state: tl.tensor, m_t: tl.tensor, scale: tl.tensor, W: tl.constexpr
) -> Any:
    """`scalar_fades` of g + g_gamma, with `scale` on the side that q is on."""
    if W.scalar_decay:
        b_g = b_g.to(tl.float32)
        if p.g_gamma is not None:
            b_g += tl.where(m_t, tl.load(p.g_gamma + i_state).to(tl.float32), 0.0)
        b_read, b_write, b_sum, total = scalar_fades(clamp_decay(b_g), W)
    else:
        b_read = tl.full([W.chunk], 1.0, tl.float32)
        b_write, b_sum, total = b_read, tl.zeros_like(b_read), tl.zeros([], tl.float32)
    if W.reverse:
        b_write *= scale
    else:
        b_read *= scale
    return b_read, b_write, b_sum, total


@device_function
def _read(
    p: tl.tuple,
    b_query: tl.tensor,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    b_read: tl.tensor,
    b_inner_g: tl.tensor,
    b_outer_g: tl.tensor,
    at: tl.tuple,
    W: tl.constexpr,
) -> Any:
    """What a chunk's queries read from the state [C, tile], and from the mass [C]."""
    PRECISION: tl.constexpr = W.precision
    if W.inner_decay:
        b_query = faded(b_query, vector_fade(b_inner_g, b_query.dtype, W.reverse, W))
    b_out, b_out_mass = read_state(b_query, b_state, PRECISION), b_read
    if W.mass and not W.transposed:
        b_out_mass *= tl.sum(b_query * b_mass[None, :], 1)
    elif W.mass and W.reverse:
        b_out += b_mass[None, :]
    elif W.mass:
        b_out += load_d_mass(p, at, W)[:, None] * b_mass[None, :]
    b_out *= b_read[:, None]
    if W.outer_decay:
        b_out *= vector_fade(b_outer_g, b_query.dtype, W.reverse, W)
    return b_out, b_out_mass


@device_function
def _scores(
    p: tl.tuple,
    b_query: tl.tensor,
    b_key: tl.tensor,
    b_sum: tl.tensor,
    b_inner_g: tl.tensor,
    gentle: tl.tensor,
    at: tl.tuple,
    scale: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """The weights [C, C] with which a chunk's queries read its own values."""
    if W.inner_decay:
        b_scores = decayed_scores(b_query, b_key, b_inner_g, gentle, W)
    else:
        b_scores = tl.dot(b_query, tl.trans(b_key), input_precision=W.precision)
    if W.mass and W.transposed:
        # The mass is one more channel of v, which holds 1, and of do, which holds the mass's gradient.
        b_d_mass = load_d_mass(p, at, W)
        b_scores += b_d_mass[None, :] if W.reverse else b_d_mass[:, None]
    return fade_between(b_scores, b_sum, W) * scale


@device_function
def _decay_states(
    b_state: tl.tensor,
    b_mass: tl.tensor,
    total: tl.tensor,
    b_inner_total: tl.tensor,
    b_outer_total: tl.tensor,
    W: tl.constexpr,
) -> Any:
    if W.scalar_decay:
        b_state *= tl.exp2(total)
        b_mass *= tl.exp2(total)
    if W.inner_decay:
        b_state *= tl.exp(b_inner_total)[:, None]
        if not W.transposed:
            b_mass *= tl.exp(b_inner_total)
    if W.outer_decay:
        b_state *= tl.exp(b_outer_total)[None, :]
        if W.transposed:
            b_mass *= tl.exp(b_outer_total)
    return b_state, b_mass


@device_function
def _write(
    p: tl.tuple,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    b_key: tl.tensor,
    b_value: tl.tensor,
    b_write: tl.tensor,
    b_inner_g: tl.tensor,
    b_outer_g: tl.tensor,
    at: tl.tuple,
    W: tl.constexpr,
) -> Any:
    """Adds a chunk's keys and values to the state and to the mass."""
    dtype: tl.constexpr = b_key.dtype
    if W.inner_decay:
        b_key = faded(b_key, vector_fade(b_inner_g, dtype, not W.reverse, W))
    b_value = b_value * b_write[:, None]
    if W.outer_decay:
        b_value *= vector_fade(b_outer_g, dtype, not W.reverse, W)
    b_state = accumulate(b_state, tl.trans(b_key), b_value.to(dtype), W)
    if W.mass and not W.transposed:
        b_mass += tl.sum(b_key * b_write[:, None], 0)
    elif W.mass and W.reverse:
        b_mass += tl.sum(b_value * load_d_mass(p, at, W)[:, None], 0)
    elif W.mass:
        b_mass += tl.sum(b_value, 0)
    return b_state, b_mass
