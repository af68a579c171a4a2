"""The chunk scan of gated attention: a program goes through one split's chunks with a tile of the state in registers.

Every gradient is itself gated attention with the tensors in other roles, so one kernel computes them all:

    out   query  key  value  state   direction
    o     q      k    v      S       forward
    dq    do     v    k      S^T     forward
    dv    k      q    do     dS      reverse
    dk    v      do   q      dS^T    reverse

Queries and keys meet along the inner dimension, which a program holds whole. Values and outputs lie along the outer
dimension, which is tiled across programs. No product's result is ever transposed: Triton miscompiles that on Hopper.

dg at token r sums over the (key, query) pairs that span r. The dq scan stores q . dq for each token, and the state
at some chunks, the anchors. The dk scan subtracts k . dk, sums to the end of the next anchor, and adds the pairs that
reach beyond it, which it gets from S and dS. Summing q . dq - k . dk to the end of the sequence would need no states,
but its rounding error would grow with the length.

When a sequence has several splits, a first scan sums what each split adds to the state (see splits.py).
In 16 bits, a sum leaves out the chunks that g erases.
"""

from typing import Any

import triton.language as tl

from linconvert.linattn.common.kernels import clamp_decay, decay_gradient, device_function, kernel, read_state
from linconvert.linattn.gated.kernels.channel_decay import (
    ChannelDecay,
    load_channels,
    output_decay,
    read_by_level,
    scale_states,
    score_by_level,
)
from linconvert.linattn.gated.kernels.scalar_decay import (
    ScalarDecay,
    accumulate_state,
    apply_pair_decay,
    causal,
    forgotten_chunks,
    is_anchor,
    scalar_decay_factors,
)
from linconvert.linattn.gated.kernels.splits import SplitAt, load_start, split_at, store_totals
from linconvert.linattn.gated.kernels.tiles import (
    ChunkAt,
    chunk_at,
    column_pointers,
    dot_chunk_states,
    load_d_denom,
    load_dg_partials,
    load_rows,
    load_scalar_decay,
    next_head,
    per_decay,
    prefetch_chunk,
    store_chunk_states,
    store_dg_partials,
    store_per_decay,
    store_rows,
    store_states,
)


@kernel("sequences", "length", "span", "reduced")
def chunk_scan_kernel(
    p: tl.tuple,
    p_other: tl.tuple,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    reduced: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Runs the scan S on the `Operands` p. A second scan of as many heads, OTHER, may share the launch.

    Its programs alternate with the first's, to share their reads in the L2 cache. But those of sums, which are brief,
    come last and fill the processors that are left.
    """
    TILES: tl.constexpr = S.tiles if OTHER is None or OTHER.sums_only else S.tiles + OTHER.tiles
    program, layout = tl.program_id(0), (cu_seqlens, sequences, length, span, reduced)
    if OTHER is None:
        _scan_split(p, program % TILES, split_at(program // TILES, layout, S), scale, S)
    elif OTHER.sums_only:
        first = tl.num_programs(0) // (S.tiles + OTHER.tiles) * S.tiles
        if program < first:
            _scan_split(p, program % TILES, split_at(program // TILES, layout, S), scale, S)
        else:
            program -= first
            _scan_split(p_other, program % OTHER.tiles, split_at(program // OTHER.tiles, layout, OTHER), scale, OTHER)
    elif program % TILES < S.tiles:
        _scan_split(p, program % TILES, split_at(program // TILES, layout, S), scale, S)
    else:
        _scan_split(p_other, program % TILES - S.tiles, split_at(program // TILES, layout, OTHER), scale, OTHER)


@device_function
def _scan_split(p: tl.tuple, i_tile: tl.tensor, split: SplitAt, scale: tl.tensor, S: tl.constexpr) -> None:
    first_chunk, start, tokens = split.chunk, split.token, split.tokens
    i_head = split.head * (S.out_heads // S.heads)
    i_state = i_head // (S.out_heads // S.state_heads)
    # The programs of a group all hold the same state, and the first one stores it.
    owner = i_head % (S.out_heads // S.state_heads) == 0
    o_inner, o_outer = tl.arange(0, S.width), i_tile * S.tile + tl.arange(0, S.tile)
    b_state, b_z = load_start(p, split, i_state, o_inner, o_outer, S)
    b_inner_log, b_outer_log = tl.full([S.width], 0.0, tl.float32), tl.full([S.tile], 0.0, tl.float32)

    chunks = tl.cdiv(tokens, S.chunk)
    SKIPS: tl.constexpr = S.sums_only and p.g is not None and not S.float32
    skipped = forgotten_chunks(p.g, start, tokens, i_head, S) if SKIPS else chunks * 0
    i_chunk = chunks - 1 - skipped if S.reverse else skipped
    scalar_log = tl.where(skipped > 0, float("-inf"), 0.0)
    b_next_g = load_scalar_decay(p, start, tokens, i_chunk, i_head, S)
    b_later = tl.full([S.tile], 0.0, tl.float32) if S.outer_decay else 0.0
    for step in tl.range(skipped, chunks, num_stages=S.stages):
        i_chunk = chunks - 1 - step if S.reverse else step
        at = chunk_at(start, tokens, i_chunk, i_head, S)
        # Triton does not prefetch loads this narrow.
        b_g, i_next = b_next_g, i_chunk - 1 if S.reverse else i_chunk + 1
        b_next_g = load_scalar_decay(p, start, tokens, i_next, i_head, S)
        if S.prefetch:
            prefetch_chunk(p, start, tokens, i_next, first_chunk, i_head, i_tile, S)
        scalar = _scalar_factors(p, b_g, i_state, at.mask, chunks - 1 - i_chunk, scale, S)
        inner = load_channels(p.inner_decay, at, o_inner, S.inner, S)
        outer = load_channels(p.outer_decay, at, o_outer, S.outer, S)
        b_state, b_z, b_later = chunk_step(
            p, b_state, b_z, b_later, at, scalar, inner, outer, i_tile, first_chunk + i_chunk, owner, scale, S
        )
        scalar_log += scalar.total
        b_inner_log += inner.total.to(tl.float32)
        b_outer_log += outer.total.to(tl.float32)

    i_final = split.final * S.state_heads + i_state
    if p.state_out is not None:  # noqa: SIM102 (this branch is chosen when compiling, and the next when running)
        if owner & (i_final >= 0):
            store_states(p, i_final, i_tile, b_state, b_z, o_inner, o_outer, S)
            if S.sums_only:
                store_totals(p.totals, i_final, i_tile, scalar_log, b_inner_log, b_outer_log, o_inner, o_outer, S)


@device_function
def _scalar_factors(
    p: tl.tuple, b_g: tl.tensor, i_state: tl.tensor, m_t: tl.tensor, later: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> Any:
    """The `ScalarDecay` of g + g_gamma, with `scale` on the side that q is on. The split has `later` more chunks."""
    if S.scalar_decay:
        b_g = b_g.to(tl.float32)
        if p.g_gamma is not None:
            b_g += tl.where(m_t, tl.load(p.g_gamma + i_state).to(tl.float32), 0.0)
        b_read, b_write, b_cumsum, total = scalar_decay_factors(clamp_decay(b_g), S)
    else:
        b_read = tl.full([S.chunk], 1.0, tl.float32)
        b_write, b_cumsum, total = b_read, tl.zeros_like(b_read), tl.zeros([], tl.float32)
    if S.reverse:
        b_write *= scale
    else:
        b_read *= scale
    return ScalarDecay(b_read, b_write, b_cumsum, total, is_anchor(p, b_g, later, S))


@device_function
def chunk_step(
    p: tl.tuple,
    b_state: tl.tensor,
    b_z: tl.tensor,
    b_later: tl.tensor,
    at: ChunkAt,
    scalar: ScalarDecay,
    inner: ChannelDecay,
    outer: ChannelDecay,
    i_tile: tl.tensor,
    i_chunk: tl.tensor,
    owner: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> Any:
    """A chunk's queries read the state and the chunk, and its keys write to the state.

    Returns the new state, z and `b_later`, which in a reverse scan is dg at the first token of the chunk done last.
    """
    o_inner, o_outer = tl.arange(0, S.width), i_tile * S.tile + tl.arange(0, S.tile)
    i_stored = i_chunk * S.state_heads + at.head // (S.out_heads // S.state_heads)
    b_read, b_write, b_cumsum, total = scalar.read, scalar.write, scalar.g_cumsum, scalar.total
    b_state, b_z = scale_states(b_state, b_z, inner.shift, outer.shift, S)
    if S.decay_grad and not S.reverse:  # noqa: SIM102 (this branch is chosen when compiling, and the next when running)
        if scalar.anchor:
            store_chunk_states(p, i_stored, owner, b_state, b_z, o_inner, o_outer, S)

    if not S.sums_only:
        b_query = load_rows(p.query, at, S.query_heads, o_inner, S.inner, S)
        b_out, b_denom = _read(p, b_query, b_state, b_z, b_read, at, S)
        b_off_diagonal = tl.zeros_like(b_out)
    if S.decay_grad:
        b_beyond = per_decay(
            _times_dg_factor(p, b_out, at, o_outer, S) if S.split_diagonal else tl.zeros_like(b_out), S
        )
    b_state, b_z = scale_states(b_state, b_z, inner.total - 2 * inner.shift, outer.total - 2 * outer.shift, S)
    if S.scalar_decay:
        b_state, b_z = b_state * tl.exp2(total), b_z * tl.exp2(total)
    if S.decay_grad and S.reverse:  # noqa: SIM102 (as above)
        if scalar.anchor:
            b_later = dot_chunk_states(p, i_stored, b_state, b_z, o_inner, o_outer, S)
            if not S.split_diagonal:
                b_later += tl.sum(per_decay(_times_dg_factor(p, b_out, at, o_outer, S), S), 0)

    for i_member in tl.range(S.group, num_stages=S.stages, disable_licm=True):
        member = next_head(at, i_member)
        b_key = load_rows(p.key, member, S.key_heads, o_inner, S.inner, S)
        b_value = load_rows(p.value, member, S.value_heads, o_outer, S.outer, S)
        if not S.sums_only:
            b_scores = _scores(p, b_query, b_key, b_cumsum, inner.factorable, member, scale, S)
            if S.normalizer and not S.transposed:
                b_denom += tl.sum(b_scores, 1)
            if S.outer_decay:
                b_scores = tl.where(outer.factorable, b_scores, 0.0)
            b_out, b_off_diagonal = _read_chunk(b_out, b_off_diagonal, b_scores.to(b_value.dtype), b_value, S)
        b_state, b_z = _write(p, b_state, b_z, b_key, b_value, b_write, member, S)

    if not S.sums_only:
        b_partial = tl.zeros_like(b_out)
        if S.decay_grad:
            b_partial = _times_dg_factor(p, b_off_diagonal if S.split_diagonal else b_out, at, o_outer, S)
        if S.split_diagonal:
            b_out += b_off_diagonal
        if S.outer_decay:
            b_out, b_partial = _finish_channels(p, b_out, b_partial, b_cumsum, at, inner, outer, o_outer, scale, S)
        if p.out is not None:
            store_rows(p.out, at, S.heads, o_outer, S.outer, b_out, S)
        if S.normalizer and not S.transposed:
            tl.store(column_pointers(p.denom, at, S.out_heads, 1, S), b_denom, mask=at.mask & (i_tile == 0))
    if S.decay_grad and S.reverse:
        b_net = -per_decay(b_partial, S)
        GROUP: tl.constexpr = S.group
        for i_reader in tl.static_range(GROUP):
            b_net += load_dg_partials(p, next_head(at, i_reader), i_chunk, i_tile, o_outer, S)
        store_per_decay(p.d_decay, at, i_tile, o_outer, decay_gradient(b_net, b_beyond, b_later, S.float32), S)
        b_later += tl.sum(b_net, 0)
    elif S.decay_grad:
        b_own = per_decay(b_partial, S)
        store_dg_partials(p, at, i_chunk, i_tile, o_outer, b_own + b_beyond if S.split_diagonal else b_own, S)
    b_state, b_z = scale_states(b_state, b_z, inner.shift, outer.shift, S)
    return b_state, b_z, b_later


@device_function
def _times_dg_factor(p: tl.tuple, b_out: tl.tensor, at: ChunkAt, o_outer: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The factor is loaded at each use, since there are no registers to keep it in."""
    return b_out * load_rows(p.dg_factor, at, S.dg_factor_heads, o_outer, S.outer, S)


@device_function
def _times_vector(b_x: tl.tensor, b_y: tl.tensor) -> tl.tensor:
    """b_x @ b_y for a float32 vector. Beside a bfloat16 tile it is rounded, as the state is; float16 lacks the range.

    Triton double-buffers a tile only if nothing but matrix products reads it. The vector's copies are stored as rows,
    since ptxas miscompiles narrow columns.
    """
    if b_x.dtype == tl.bfloat16:
        b_copies = tl.broadcast_to(b_y.to(b_x.dtype)[None, :], 16, b_x.shape[1])
        b_out = tl.max(tl.dot(b_x, tl.trans(b_copies)), 1)
    else:
        b_out = tl.sum(b_x * b_y[None, :], 1)
    return b_out


@device_function
def _read(
    p: tl.tuple,
    b_query: tl.tensor,
    b_state: tl.tensor,
    b_z: tl.tensor,
    b_read: tl.tensor,
    at: ChunkAt,
    S: tl.constexpr,
) -> Any:
    """What a chunk's queries read from the state [C, tile], and from z [C]."""
    PRECISION: tl.constexpr = S.precision
    b_out, b_denom = read_state(b_query, b_state, PRECISION), b_read
    if S.normalizer and not S.transposed:
        b_denom *= _times_vector(b_query, b_z)
    elif S.normalizer and S.reverse:
        b_out += b_z[None, :]
    elif S.normalizer:
        b_out += load_d_denom(p, at, S)[:, None] * b_z[None, :]
    return b_out * b_read[:, None], b_denom


@device_function
def _scores(
    p: tl.tuple,
    b_query: tl.tensor,
    b_key: tl.tensor,
    b_cumsum: tl.tensor,
    factorable: tl.tensor,
    at: ChunkAt,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The weights [C, C] with which a chunk's queries read its own values."""
    b_scores = tl.dot(b_query, tl.trans(b_key), input_precision=S.precision)
    if S.inner_decay:  # noqa: SIM102 (this branch is chosen when compiling, and the next when running)
        if not factorable:
            b_scores = score_by_level(p, at, S)
    if S.normalizer and S.transposed:
        # The denominator is one more channel of o. There v holds 1, and do holds the denominator's gradient.
        b_d_denom = load_d_denom(p, at, S)
        b_scores += b_d_denom[None, :] if S.reverse else b_d_denom[:, None]
    return apply_pair_decay(b_scores, b_cumsum, S) * scale


@device_function
def _read_chunk(
    b_out: tl.tensor, b_off_diagonal: tl.tensor, b_scores: tl.tensor, b_value: tl.tensor, S: tl.constexpr
) -> Any:
    """Adds b_scores @ b_value to b_out. With `split_diagonal`, other tokens' terms go to b_off_diagonal instead."""
    if S.split_diagonal:
        _, m_strict = causal(S)
        b_off_diagonal = tl.dot(tl.where(m_strict, b_scores, 0.0), b_value, b_off_diagonal, input_precision=S.precision)
        b_scores = tl.where(m_strict, 0.0, b_scores)
    return tl.dot(b_scores, b_value, b_out, input_precision=S.precision), b_off_diagonal


@device_function
def _finish_channels(
    p: tl.tuple,
    b_out: tl.tensor,
    b_partial: tl.tensor,
    b_cumsum: tl.tensor,
    at: ChunkAt,
    inner: ChannelDecay,
    outer: ChannelDecay,
    o_outer: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> Any:
    """Applies the readers' factor of the outer decay, and adds the intra-chunk part if that decay was not factorable.

    Everything is loaded again, so that the factorable route keeps no registers for this one.
    """
    b_out *= output_decay(p, at, o_outer, outer, S)
    if not outer.factorable:
        o_inner = tl.arange(0, S.width)
        for i_member in range(S.group):
            member = next_head(at, i_member)
            b_query = load_rows(p.query, at, S.query_heads, o_inner, S.inner, S)
            b_key = load_rows(p.key, member, S.key_heads, o_inner, S.inner, S)
            b_scores = _scores(p, b_query, b_key, b_cumsum, inner.factorable, member, scale, S).to(b_key.dtype)
            b_out, b_partial = read_by_level(p, b_out, b_partial, b_scores, member, o_outer, S)
    return b_out, b_partial


@device_function
def _write(
    p: tl.tuple,
    b_state: tl.tensor,
    b_z: tl.tensor,
    b_key: tl.tensor,
    b_value: tl.tensor,
    b_write: tl.tensor,
    at: ChunkAt,
    S: tl.constexpr,
) -> Any:
    """Adds a chunk's keys and values to the state and to z."""
    b_written = b_value * b_write[:, None]
    b_state = accumulate_state(b_state, tl.trans(b_key), b_written.to(b_key.dtype), S)
    if S.normalizer and not S.transposed:
        b_z += _times_vector(tl.trans(b_key), b_write)
    elif S.normalizer and S.reverse:
        b_z += tl.sum(b_written * load_d_denom(p, at, S)[:, None], 0)
    elif S.normalizer:
        b_z += tl.sum(b_written, 0)
    return b_state, b_z
