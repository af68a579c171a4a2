"""The loads and stores of the gated delta rule's kernels. `S` is a `DeltaSizes` (config.py).

`delta_solve_kernel` leaves two buffers for the others, with an entry for each chunk and state head. Let c be the
cumulative sum of g within the chunk, and 1 / |q| and 1 / |k| be 1 unless q and k are to be normalised.

`matrices` [chunks, H, 1 + GROUP, C, C] holds the inverse M, and then each output head's causal scores P.
`factors` [chunks, H, KEY_FACTORS + 2 * GROUP, C] holds the float32 vectors that are numbered below.
"""

from typing import Any, NamedTuple

import triton.language as tl

from linconvert.linattn.common.kernels import (
    LOG2E,
    bounds,
    clamp_decay,
    device_function,
    first_segment,
    head_at,
    load_tile,
    locate,
    store_tile,
)
from linconvert.linattn.delta.types import L2NORM_EPSILON

BETA = tl.constexpr(0)
ERASE = tl.constexpr(1)
"""beta exp(c) / |k|: the factor on what a key reads from the state."""
WRITE = tl.constexpr(2)
"""exp(c[-1] - c) / |k|: the factor on what a key writes to the state."""
KEY_NORM = tl.constexpr(3)
"""1 / |k|."""
FROM_START = tl.constexpr(4)
"""exp(c)."""
KEY_FACTORS = tl.constexpr(5)
READ = tl.constexpr(5)
"""scale exp(c) / |q|: the factor on what a query reads from the state. Member m of the group has READ + 2 * m."""
QUERY_NORM = tl.constexpr(6)
"""1 / |q|, likewise."""

_EPSILON = tl.constexpr(L2NORM_EPSILON)


class DeltaChunk(NamedTuple):
    """One chunk of one state head."""

    entry: tl.tensor
    """Its index in the buffers [chunks * H, ...] (int64)."""
    token: tl.tensor
    """The first token, counted through the batch (int64)."""
    head: tl.tensor
    mask: tl.tensor
    """[C]: which rows hold tokens."""


class DeltaSegment(NamedTuple):
    """What one scan covers: a sequence, or a part of it that begins with a chunk."""

    first: tl.tensor
    """Its first chunk (int64)."""
    start: tl.tensor
    """Its first token, counted through the batch (int64)."""
    tokens: tl.tensor


@device_function
def delta_segment(
    cu_seqlens: tl.tensor, number: tl.tensor, sequences: tl.tensor, length: tl.tensor, span: tl.tensor, S: tl.constexpr
) -> DeltaSegment:
    """Among the batch's segments of `span` tokens or, if that is None, among its sequences."""
    if span is not None:
        number, index = locate(cu_seqlens, number, sequences, length, span)
    start, tokens = bounds(cu_seqlens, number, length)
    first = first_segment(cu_seqlens, number, length, S.C)
    if span is not None:
        first, start = first + index * (span // S.C), start + index * span
        tokens = tl.minimum(tl.maximum(tokens - index * span, 0), span)
    return DeltaSegment(first, start, tokens)


@device_function
def delta_chunk(segment: DeltaSegment, index: tl.tensor, head: tl.tensor, S: tl.constexpr) -> DeltaChunk:
    first, start, tokens = segment
    return DeltaChunk((first + index) * S.H + head, start + index * S.C, head, tl.arange(0, S.C) < tokens - index * S.C)


@device_function
def chunk_of_program(cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, S: tl.constexpr) -> Any:
    """For a grid of chunks * H programs: this one's chunk, and whether that is a spare one, without tokens."""
    chunk = tl.program_id(0) // S.H
    sequence, index = locate(cu_seqlens, chunk, sequences, length, S.C)
    start, tokens = bounds(cu_seqlens, sequence, length)
    at = delta_chunk(DeltaSegment(chunk.to(tl.int64) - index, start, tokens), index, tl.program_id(0) % S.H, S)
    return at, tokens <= index * S.C


@device_function
def load_head(
    x: tl.tensor, at: DeltaChunk, member: tl.tensor, HEADS: tl.constexpr, o_column: tl.tensor, WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[C, columns] of x [tokens, HEADS, WIDTH], for one member of the chunk's group of output heads."""
    first = head_at(x, at.token, at.head * S.GROUP + member, S.HO, HEADS, WIDTH)
    return load_tile(first, tl.arange(0, S.C), at.mask, HEADS * WIDTH, o_column, WIDTH)


@device_function
def store_head(
    x: tl.tensor, at: DeltaChunk, member: tl.tensor, HEADS: tl.constexpr, o_column: tl.tensor, WIDTH: tl.constexpr,
    b_x: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    first = head_at(x, at.token, at.head * S.GROUP + member, S.HO, HEADS, WIDTH)
    store_tile(first, tl.arange(0, S.C), at.mask, HEADS * WIDTH, o_column, WIDTH, b_x)


@device_function
def store_values_first(
    x: tl.tensor, at: DeltaChunk, member: tl.tensor, HEADS: tl.constexpr, o_v: tl.tensor, b_x: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """`store_head` for a tile [values, C]."""
    first = head_at(x, at.token, at.head * S.GROUP + member, S.HO, HEADS, S.V)
    pointers = first + (o_v[:, None] + tl.arange(0, S.C)[None, :] * (HEADS * S.V))
    tl.store(pointers, b_x.to(x.dtype.element_ty), mask=(o_v < S.V)[:, None] & at.mask[None, :])


@device_function
def gate_at(x: tl.tensor, at: DeltaChunk, S: tl.constexpr) -> tl.tensor:
    """Pointers [C] into x [tokens, H]."""
    return x + (at.token * S.H + at.head) + tl.arange(0, S.C) * S.H


@device_function
def matrix_at(matrices: tl.tensor, at: DeltaChunk, number: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Pointers [C, C] to M (number 0) or to member m's P (number 1 + m)."""
    o_t = tl.arange(0, S.C)
    return matrices + (at.entry * (1 + S.GROUP) + number) * (S.C * S.C) + (o_t[:, None] * S.C + o_t[None, :])


@device_function
def factor_at(factors: tl.tensor, at: DeltaChunk, number: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Pointers [C] to one of the chunk's vectors."""
    return factors + (at.entry * (KEY_FACTORS + 2 * S.GROUP) + number) * S.C + tl.arange(0, S.C)


@device_function
def load_chunk_decay(factors: tl.tensor, entry: tl.tensor, exists: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """exp(c[-1]): the factor by which a whole chunk decays the state."""
    return tl.load(factors + (entry * (KEY_FACTORS + 2 * S.GROUP) + FROM_START) * S.C + (S.C - 1), mask=exists)


@device_function
def outer_state_at(states: tl.tensor, index: tl.tensor, o_v: tl.tensor, S: tl.constexpr) -> Any:
    """Pointers [values, BK] into the caller's states [..., K, V], and their mask."""
    o_k = tl.arange(0, S.BK)
    pointers = states + index.to(tl.int64) * (S.K * S.V) + (o_v[:, None] + o_k[None, :] * S.V)
    return pointers, (o_v < S.V)[:, None] & (o_k < S.K)[None, :]


@device_function
def load_outer_state(states: tl.tensor, index: tl.tensor, o_v: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[values, BK] of the caller's states. None stands for zeros."""
    if states is None:
        b_state = (o_v[:, None] * 0 + tl.arange(0, S.BK)[None, :] * 0).to(tl.float32)
    else:
        pointers, mask = outer_state_at(states, index, o_v, S)
        b_state = tl.load(pointers, mask=mask, other=0.0)
    return b_state


@device_function
def store_outer_state(states: tl.tensor, index: tl.tensor, o_v: tl.tensor, b_state: tl.tensor, S: tl.constexpr) -> None:
    pointers, mask = outer_state_at(states, index, o_v, S)
    tl.store(pointers, b_state, mask=mask)


@device_function
def load_inner_state(states: tl.tensor, at: DeltaChunk, o_v: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[values, BK] of the backward pass's states [chunks, H, V, K]."""
    return load_tile(states + at.entry * (S.V * S.K), o_v, o_v < S.V, S.K, tl.arange(0, S.BK), S.K)


@device_function
def store_inner_state(states: tl.tensor, at: DeltaChunk, o_v: tl.tensor, b_state: tl.tensor, S: tl.constexpr) -> None:
    store_tile(states + at.entry * (S.V * S.K), o_v, o_v < S.V, S.K, tl.arange(0, S.BK), S.K, b_state)


@device_function
def load_g_cumsum(g: tl.tensor, at: DeltaChunk, S: tl.constexpr) -> Any:
    """c [C] and its last entry, as base-2 logarithms."""
    # Differences of cumulative sums lose digits that float32 inputs cannot spare.
    b_g = tl.load(gate_at(g, at, S), mask=at.mask, other=0.0).to(tl.float64 if S.FLOAT32 else tl.float32)
    b_g = clamp_decay(b_g) * LOG2E
    return tl.cumsum(b_g, 0), tl.sum(b_g)


@device_function
def decay_between(b_g_cumsum: tl.tensor) -> tl.tensor:
    """D [C, C] = exp(-|c_t - c_s|): the decay between two tokens, whichever comes first."""
    return tl.exp2(-tl.abs((b_g_cumsum[:, None] - b_g_cumsum[None, :]).to(tl.float32)))


@device_function
def inverse_norm(b_x: tl.tensor, L2NORM: tl.constexpr) -> tl.tensor:
    """1 / |x| along the last dimension if L2NORM, else ones."""
    b_x = b_x.to(tl.float32)
    b_squares = tl.sum(b_x * b_x, -1)
    return tl.rsqrt(b_squares + _EPSILON) if L2NORM else tl.zeros_like(b_squares) + 1.0
