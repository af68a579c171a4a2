"""Scalar decays and the causal mask within a chunk, as device functions. `S` is a `Scan` (config.py).

In a [C, C] tile, rows are queries and columns are keys: earlier tokens, or in a reverse scan later ones.
A pair's weight is rounded alike in both directions, so that its terms cancel exactly in the decay's gradient.
Constants are locals or defaults, because Triton compares every global that a kernel uses at each launch.
"""

from typing import Any, NamedTuple

import triton.language as tl

from linconvert.linattn.common.kernels import LOG2E, clamp_decay, device_function, is_forgotten, uniform
from linconvert.linattn.gated.kernels.tiles import ChunkAt, first_row


class ScalarDecay(NamedTuple):
    """One chunk's scalar decay."""

    read: tl.tensor
    """[C]: the factor on what each token reads from the state."""
    write: tl.tensor
    """[C]: the factor on what each token writes to the state."""
    g_cumsum: tl.tensor
    """[C], as a base-2 logarithm."""
    total: tl.tensor
    """The whole chunk's decay, as a base-2 logarithm."""
    anchor: tl.tensor
    """See `is_anchor`."""


@device_function
def causal(S: tl.constexpr) -> Any:
    """Masks [C, C] of the tokens that a row reads: with its own, and without."""
    o_t = tl.arange(0, S.chunk)
    b_distance = o_t[None, :] - o_t[:, None] if S.reverse else o_t[:, None] - o_t[None, :]
    return b_distance >= 0, b_distance > 0


@device_function
def scalar_decay_factors(b_g: tl.tensor, S: tl.constexpr, BASE_2: tl.constexpr = LOG2E) -> Any:
    """The first four fields of a `ScalarDecay`, from log decays [C]."""
    # Differences of cumulative sums lose digits that float32 inputs cannot spare.
    b_g = b_g.to(tl.float64 if S.float32 else tl.float32) * BASE_2
    b_cumsum, total = tl.cumsum(b_g, 0), tl.sum(b_g)
    b_read, b_write = tl.exp2(b_cumsum.to(tl.float32)), tl.exp2((total - b_cumsum).to(tl.float32))
    if S.reverse:
        b_read, b_write = b_write, b_read
    return b_read, b_write, b_cumsum, total.to(tl.float32)


@device_function
def is_anchor(p: tl.tuple, b_g: tl.tensor, later: tl.tensor, S: tl.constexpr) -> Any:
    """Whether dg starts afresh from a stored state in a chunk with log decays [C], and `later` chunks in its split.

    Other chunks inherit the rounding error of those after them. At a strong decay, dg is too small to bear that, and
    in g_gamma's gradient such shared errors would add up.
    """
    STRONG: tl.constexpr = -1.0
    if S.decay_grad and S.anchor_period > 1 and p.g_gamma is None:
        anchor = (later % S.anchor_period == 0) | (uniform(tl.min(b_g)) < STRONG)
    else:
        anchor = True
    return anchor


@device_function
def forgotten_chunks(g: tl.tensor, start: tl.tensor, tokens: tl.tensor, i_head: tl.tensor, S: tl.constexpr) -> Any:
    """How many of a scan's first steps leave no trace in its last state, because of the decay in its last few."""
    SEARCHED: tl.constexpr = 16
    chunks, o_back = tl.cdiv(tokens, S.chunk), tl.arange(0, SEARCHED)
    o_t = (o_back if S.reverse else chunks - 1 - o_back)[:, None] * S.chunk + tl.arange(0, S.chunk)[None, :]
    first = first_row(g, ChunkAt(start, 0, i_head, True, 0), S.state_heads, 1, S)
    b_g = tl.load(first + o_t.to(tl.int64) * S.state_heads, (o_t >= 0) & (o_t < tokens), 0.0).to(tl.float32)
    m_forgotten = is_forgotten(tl.cumsum(tl.sum(clamp_decay(b_g), 1), 0))
    return tl.max(tl.where(m_forgotten, chunks - 1 - o_back, 0))


@device_function
def apply_pair_decay(b_scores: tl.tensor, b_cumsum: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The causal part of b_scores [C, C], times the scalar decay between each pair."""
    m_causal, _ = causal(S)
    # With a decay per channel, masked entries may have overflowed.
    if S.inner_decay or not S.scalar_decay:
        b_scores = tl.where(m_causal, b_scores, 0.0)
    if S.scalar_decay:
        b_between = b_cumsum[None, :] - b_cumsum[:, None] if S.reverse else b_cumsum[:, None] - b_cumsum[None, :]
        # Mask before exp: masked entries are positive and overflow.
        b_scores *= tl.exp2(tl.where(m_causal, b_between.to(tl.float32), float("-inf")))
    return b_scores


@device_function
def accumulate_state(b_state: tl.tensor, b_x: tl.tensor, b_y: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """b_state + b_x @ b_y, for a sum that runs over the whole sequence."""
    if S.float32:
        # One rounding per chunk. Triton would fold an addition into the product, which rounds once per token.
        b_state -= tl.dot(b_x, -b_y, input_precision=S.precision)
    else:
        b_state = tl.dot(b_x, b_y, b_state)
    return b_state
