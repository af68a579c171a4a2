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

from .gated_channels import load_channels
from .gated_chunk import clamp_decay, scalar_fades
from .gated_chunk_step import chunk_step
from .gated_tiles import load_scalar_decay, load_states, prefetch_chunk, store_states, store_totals
from .ops_device import bounds, device_function, first_piece, kernel, locate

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
