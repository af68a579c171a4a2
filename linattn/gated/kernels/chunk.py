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

One step of a walk (see gated_walk): a chunk reads the state and itself, and then writes to the state.

`scalar` is the chunk's `scalar_fades`. `inner` and `outer` are its `load_channels`.

The reduction over splits: from what each split adds to the state, the state that each split starts from.
"""

from typing import Any

import triton.language as tl

from linconvert.linattn.common.kernels import bounds, device_function, first_piece, kernel, locate, read_state
from linconvert.linattn.gated.kernels.channel_decay import (
    load_channels,
    output_fade,
    read_by_level,
    scale_states,
    score_by_level,
)
from linconvert.linattn.gated.kernels.scalar_decay import (
    accumulate,
    causal,
    clamp_decay,
    decay_gradient,
    fade_between,
    scalar_fades,
)
from linconvert.linattn.gated.kernels.tiles import (
    column,
    load_d_mass,
    load_rows,
    load_scalar_decay,
    load_shares,
    load_states,
    meet_chunk_states,
    per_decay,
    prefetch_chunk,
    store_chunk_states,
    store_per_decay,
    store_rows,
    store_states,
    store_totals,
)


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
        at = (i_token, i_head, m_t, tl.minimum(tokens - i_chunk * W.chunk, W.chunk) - 1)
        # Triton does not prefetch loads this narrow.
        b_g, i_next = b_next_g, i_chunk - 1 if W.reverse else i_chunk + 1
        b_next_g = load_scalar_decay(p, start, tokens, i_next, i_head, W)
        if W.prefetch:
            prefetch_chunk(p, start, tokens, i_next, first_chunk, i_head, i_tile, W)
        scalar = _scalar_factors(p, b_g, i_state, m_t, scale, W)
        inner = load_channels(p.inner_decay, at, o_inner, W.inner, W)
        outer = load_channels(p.outer_decay, at, o_outer, W.outer, W)
        i_stored = (first_chunk + i_chunk) * W.state_heads + i_state
        b_state, b_mass = chunk_step(p, b_state, b_mass, at, scalar, inner, outer, i_tile, i_stored, owner, scale, W)
        scalar_log += scalar[3]
        b_inner_log += inner[0].to(tl.float32)
        b_outer_log += outer[0].to(tl.float32)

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
def chunk_step(
    p: tl.tuple,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    at: tl.tuple,
    scalar: tl.tuple,
    inner: tl.tuple,
    outer: tl.tuple,
    i_tile: tl.tensor,
    i_stored: tl.tensor,
    owner: tl.tensor,
    scale: tl.tensor,
    W: tl.constexpr,
) -> Any:
    """Stores the chunk's results, and returns the state and the mass that the next chunk starts from."""
    o_inner, o_outer = tl.arange(0, W.width), i_tile * W.tile + tl.arange(0, W.tile)
    b_read, b_write, b_sum, total = scalar
    b_state, b_mass = scale_states(b_state, b_mass, inner[1], outer[1], W)

    if not W.sums_only:
        b_query = load_rows(p.query, at, W.query_heads, o_inner, W.inner, W)
        b_out, b_out_mass = _read(p, b_query, b_state, b_mass, b_read, at, W)
        b_apart = tl.zeros_like(b_out)
    if W.shares:
        b_partner = load_rows(p.partner, at, W.partner_heads, o_outer, W.outer, W)
        b_beyond = per_decay(b_out * b_partner, W)
        if not W.reverse:
            store_chunk_states(p, i_stored, owner, b_state, b_mass, o_inner, o_outer, W)
    b_state, b_mass = scale_states(b_state, b_mass, inner[0] - 2 * inner[1], outer[0] - 2 * outer[1], W)
    if W.scalar_decay:
        b_state, b_mass = b_state * tl.exp2(total), b_mass * tl.exp2(total)
    if W.shares and W.reverse:
        b_across = meet_chunk_states(p, i_stored, b_state, b_mass, o_inner, o_outer, W)
        if not W.apart:
            b_across, b_beyond = b_across + tl.sum(b_beyond, 0), tl.zeros_like(b_beyond)

    for i_member in tl.range(W.members, num_stages=W.stages, disable_licm=True):
        member = (at[0], at[1] + i_member, at[2], at[3])
        b_key = load_rows(p.key, member, W.key_heads, o_inner, W.inner, W)
        b_value = load_rows(p.value, member, W.value_heads, o_outer, W.outer, W)
        if not W.sums_only:
            b_scores = _scores(p, b_query, b_key, b_sum, inner[2], member, scale, W)
            if W.mass and not W.transposed:
                b_out_mass += tl.sum(b_scores, 1)
            if W.outer_decay:
                b_scores = tl.where(outer[2], b_scores, 0.0)
            b_out, b_apart = _read_chunk(b_out, b_apart, b_scores.to(b_value.dtype), b_value, W)
        b_state, b_mass = _write(p, b_state, b_mass, b_key, b_value, b_write, member, W)

    if not W.sums_only:
        b_share = tl.zeros_like(b_out)
        if W.shares:
            b_share = (b_apart if W.apart else b_out) * b_partner
        if W.apart:
            b_out += b_apart
        if W.outer_decay:
            b_out, b_share = _finish_channels(p, b_out, b_share, b_sum, at, inner, outer, o_outer, scale, W)
        if p.out is not None:
            store_rows(p.out, at, W.heads, o_outer, W.outer, b_out, W)
        if W.mass and not W.transposed:
            tl.store(column(p.mass, at, W.out_heads, 1, W), b_out_mass, mask=at[2] & (i_tile == 0))
    if W.shares and W.reverse:
        b_net = -per_decay(b_share, W)
        MEMBERS: tl.constexpr = W.members
        for i_reader in tl.static_range(MEMBERS):
            b_net += load_shares(p, (at[0], at[1] + i_reader, at[2]), i_tile, o_outer, W)
        store_per_decay(p.d_decay, at, i_tile, o_outer, decay_gradient(b_net, b_beyond, b_across, W), W)
    elif W.shares:
        b_own = per_decay(b_share, W)
        store_per_decay(p.shares, at, i_tile, o_outer, b_own + b_beyond if W.apart else b_own, W)
    return scale_states(b_state, b_mass, inner[1], outer[1], W)


@device_function
def _read(
    p: tl.tuple,
    b_query: tl.tensor,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    b_read: tl.tensor,
    at: tl.tuple,
    W: tl.constexpr,
) -> Any:
    """What a chunk's queries read from the state [C, tile], and from the mass [C]."""
    PRECISION: tl.constexpr = W.precision
    b_out, b_out_mass = read_state(b_query, b_state, PRECISION), b_read
    if W.mass and not W.transposed:
        b_out_mass *= tl.sum(b_query * b_mass[None, :], 1)
    elif W.mass and W.reverse:
        b_out += b_mass[None, :]
    elif W.mass:
        b_out += load_d_mass(p, at, W)[:, None] * b_mass[None, :]
    return b_out * b_read[:, None], b_out_mass


@device_function
def _scores(
    p: tl.tuple,
    b_query: tl.tensor,
    b_key: tl.tensor,
    b_sum: tl.tensor,
    gentle: tl.tensor,
    at: tl.tuple,
    scale: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """The weights [C, C] with which a chunk's queries read its own values."""
    b_scores = tl.dot(b_query, tl.trans(b_key), input_precision=W.precision)
    if W.inner_decay:  # noqa: SIM102 (this branch is chosen when compiling, and the next when running)
        if not gentle:
            b_scores = score_by_level(p, at, W)
    if W.mass and W.transposed:
        # The mass is one more channel of v, which holds 1, and of do, which holds the mass's gradient.
        b_d_mass = load_d_mass(p, at, W)
        b_scores += b_d_mass[None, :] if W.reverse else b_d_mass[:, None]
    return fade_between(b_scores, b_sum, W) * scale


@device_function
def _read_chunk(b_out: tl.tensor, b_apart: tl.tensor, b_scores: tl.tensor, b_value: tl.tensor, W: tl.constexpr) -> Any:
    """Adds b_scores @ b_value to b_out or, where the walk keeps it apart, what comes from other tokens to b_apart."""
    if W.apart:
        _, m_strict = causal(W)
        b_apart = tl.dot(tl.where(m_strict, b_scores, 0.0), b_value, b_apart, input_precision=W.precision)
        b_scores = tl.where(m_strict, 0.0, b_scores)
    return tl.dot(b_scores, b_value, b_out, input_precision=W.precision), b_apart


@device_function
def _finish_channels(
    p: tl.tuple,
    b_out: tl.tensor,
    b_share: tl.tensor,
    b_sum: tl.tensor,
    at: tl.tuple,
    inner: tl.tuple,
    outer: tl.tuple,
    o_outer: tl.tensor,
    scale: tl.tensor,
    W: tl.constexpr,
) -> Any:
    """Applies the readers' half of the outer decay, and adds the chunk's own values if that was too strong so far.

    Everything is loaded again, so that the usual route keeps no registers for this one.
    """
    b_out *= output_fade(p, at, o_outer, outer, W)
    if not outer[2]:
        o_inner = tl.arange(0, W.width)
        for i_member in range(W.members):
            member = (at[0], at[1] + i_member, at[2], at[3])
            b_query = load_rows(p.query, at, W.query_heads, o_inner, W.inner, W)
            b_key = load_rows(p.key, member, W.key_heads, o_inner, W.inner, W)
            b_scores = _scores(p, b_query, b_key, b_sum, inner[2], member, scale, W).to(b_key.dtype)
            b_out, b_share = read_by_level(p, b_out, b_share, b_scores, member, o_outer, W)
    return b_out, b_share


@device_function
def _write(
    p: tl.tuple,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    b_key: tl.tensor,
    b_value: tl.tensor,
    b_write: tl.tensor,
    at: tl.tuple,
    W: tl.constexpr,
) -> Any:
    """Adds a chunk's keys and values to the state and to the mass."""
    b_written = b_value * b_write[:, None]
    b_state = accumulate(b_state, tl.trans(b_key), b_written.to(b_key.dtype), W)
    if W.mass and not W.transposed:
        b_mass += tl.sum(b_key * b_write[:, None], 0)
    elif W.mass and W.reverse:
        b_mass += tl.sum(b_written * load_d_mass(p, at, W)[:, None], 0)
    elif W.mass:
        b_mass += tl.sum(b_written, 0)
    return b_state, b_mass


@kernel("length", "span")
def scan_kernel(
    initial: tl.tensor,
    initial_mass: tl.tensor,
    sums: tl.tensor,
    mass_sums: tl.tensor,
    totals: tl.tensor,
    states: tl.tensor,
    masses: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program carries BK rows of one state. `totals` [splits, H, K + V] holds each split's decays, as powers of 2."""
    TILES: tl.constexpr = (K + BK - 1) // BK
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_sequence = tl.program_id(0) // (TILES * H)
    o_k, o_v = i_tile * BK + tl.arange(0, BK), tl.arange(0, BV)
    m_k, m_v = o_k < K, o_v < V
    o_state, m_state = o_k[:, None] * V + o_v[None, :], m_k[:, None] & m_v[None, :]

    i_state = i_sequence.to(tl.int64) * H + i_head
    b_state, b_mass = tl.zeros([BK, BV], tl.float32), tl.zeros([BK], tl.float32)
    if initial is not None:
        b_state = tl.load(initial + i_state * K * V + o_state, mask=m_state, other=0.0)
    if initial_mass is not None:
        b_mass = tl.load(initial_mass + i_state * K + o_k, mask=m_k, other=0.0)

    _, tokens = bounds(cu_seqlens, i_sequence, length)
    steps = tl.maximum(tl.cdiv(tokens, span) - 1, 0)
    STRIDE: tl.constexpr = -H if REVERSE else H
    i_first = (first_piece(cu_seqlens, i_sequence, length, span) + (steps if REVERSE else 0)) * H + i_head
    for step in tl.range(steps + 1, num_stages=4):
        i_split, more = i_first + step * STRIDE, step < steps
        b_keys = tl.exp2(tl.load(totals + i_split * (K + V) + o_k, mask=m_k & more, other=0.0))
        b_values = tl.exp2(tl.load(totals + i_split * (K + V) + K + o_v, mask=m_v & more, other=0.0))
        b_sum = tl.load(sums + i_split * K * V + o_state, mask=m_state & more, other=0.0)
        tl.store(states + i_split * K * V + o_state, b_state, mask=m_state)
        b_state = b_state * b_keys[:, None] * b_values[None, :] + b_sum
        if masses is not None:
            tl.store(masses + i_split * K + o_k, b_mass, mask=m_k)
            b_mass = b_mass * b_keys + tl.load(mass_sums + i_split * K + o_k, mask=m_k & more, other=0.0)
