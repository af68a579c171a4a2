"""One step of a walk (see gated_walk): a chunk reads the state and itself, and then writes to the state.

`scalar` is the chunk's `scalar_fades`. `inner` and `outer` are its `load_channels`.
"""

from __future__ import annotations

from typing import Any

from .gated_channels import output_fade, read_by_level, scale_states, score_by_level
from .gated_chunk import accumulate, causal, decay_gradient, fade_between
from .gated_tiles import (
    column,
    load_d_mass,
    load_rows,
    load_shares,
    meet_chunk_states,
    per_decay,
    store_chunk_states,
    store_per_decay,
    store_rows,
)
from .ops_device import device_function, read_state

try:
    import triton.language as tl
except ImportError:
    tl = None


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
