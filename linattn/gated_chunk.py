"""The arithmetic of one chunk of gated attention, as device functions. `W` is a `gated_plan.Walk`.

Rows are the tokens that read, and columns the tokens that are read: earlier ones, or in a reverse walk later ones.
A pair's weight is rounded alike in both directions, so that its terms cancel exactly in the decays' gradient.
"""

from __future__ import annotations

from typing import Any

from .ops_device import device_function

try:
    import triton.language as tl
except ImportError:
    tl = None


@device_function
def clamp_decay(b_g: tl.tensor) -> tl.tensor:
    """Forgets as completely as any stronger decay, and keeps -inf out of the sums."""
    return tl.where(b_g < -80.0, -80.0, b_g).to(b_g.dtype)


@device_function
def causal(W: tl.constexpr) -> Any:
    """Masks [C, C] of the tokens that a row reads: with its own, and without."""
    o_t = tl.arange(0, W.chunk)
    b_distance = o_t[None, :] - o_t[:, None] if W.reverse else o_t[:, None] - o_t[None, :]
    return b_distance >= 0, b_distance > 0


@device_function
def scalar_fades(b_g: tl.tensor, W: tl.constexpr) -> Any:
    """For log decays [C]: the factors [C] on reading the state and on writing to it, the running sum and the total.

    Both sums are powers of two.
    """
    # Differences of running sums lose digits that float32 inputs cannot spare.
    b_g = b_g.to(tl.float64 if W.exact else tl.float32) * 1.4426950408889634
    b_sum, total = tl.cumsum(b_g, 0), tl.sum(b_g)
    b_read, b_write = tl.exp2(b_sum.to(tl.float32)), tl.exp2((total - b_sum).to(tl.float32))
    if W.reverse:
        b_read, b_write = b_write, b_read
    return b_read, b_write, b_sum, total.to(tl.float32)


@device_function
def fade_between(b_scores: tl.tensor, b_sum: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The causal part of b_scores [C, C], times the scalar decay between each pair."""
    m_causal, _ = causal(W)
    if W.scalar_decay:
        b_between = b_sum[None, :] - b_sum[:, None] if W.reverse else b_sum[:, None] - b_sum[None, :]
        # Mask before exp: masked entries are positive and overflow.
        b_scores *= tl.exp2(tl.where(m_causal, b_between.to(tl.float32), float("-inf")))
    else:
        b_scores = tl.where(m_causal, b_scores, 0.0)
    return b_scores


@device_function
def _weighted_sums(b_weights: tl.tensor, b_g: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """b_weights [C, C] @ b_g [C, D] on the matrix units, in two parts if `dtype` would round the decays."""
    b_weights, b_high = b_weights.to(dtype), b_g.to(dtype)
    b_sums = tl.dot(b_weights, b_high, input_precision="ieee")
    if b_g.dtype != dtype and dtype != tl.float32:
        b_sums = tl.dot(b_weights, (b_g.to(tl.float32) - b_high.to(tl.float32)).to(dtype), b_sums)
    return b_sums


@device_function
def vector_fade(b_g: tl.tensor, dtype: tl.constexpr, TO_END: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """For log decays [C, D]: the decay from each token to the chunk's end, or from its start to each token."""
    o_t = tl.arange(0, W.chunk)
    m_passed = o_t[None, :] > o_t[:, None] if TO_END else o_t[None, :] <= o_t[:, None]
    return tl.exp(_weighted_sums(tl.where(m_passed, 1.0, 0.0), b_g, dtype))


@device_function
def _centred_fades(b_g: tl.tensor, dtype: tl.constexpr, W: tl.constexpr) -> Any:
    """Factors [C, D] for rows and for columns whose product is any pair's decay. Only gentle decays stay in range."""
    o_t = tl.arange(0, W.chunk)
    b_sums = _weighted_sums(tl.where(o_t[None, :] <= o_t[:, None], 0.5, -0.5), b_g, dtype)
    if W.reverse:
        b_sums = -b_sums
    return tl.exp(b_sums), tl.exp(-b_sums)


@device_function
def _level_fade(b_g: tl.tensor, level: tl.tensor, dtype: tl.constexpr, W: tl.constexpr) -> Any:
    """In blocks of 2 << level tokens: each token's decay to or from the middle [C, D], and the pairs that cross it.

    No factor exceeds 1, however strong the decay, and every pair of different tokens is in exactly one level.
    """
    o_row, o_column = tl.arange(0, W.chunk)[:, None], tl.arange(0, W.chunk)[None, :]
    o_middle = ((o_row >> level) | 1) << level
    m_passed = (o_column <= o_row) == (o_column >= o_middle)
    _, m_strict = causal(W)
    m_level = m_strict & ((o_row ^ o_column) >> level == 1)
    return tl.exp(_weighted_sums(tl.where(m_passed, 1.0, 0.0), b_g, dtype)), m_level


@device_function
def faded(b_x: tl.tensor, b_fade: tl.tensor) -> tl.tensor:
    return (b_x * b_fade).to(b_x.dtype)


@device_function
def accumulate(b_sum: tl.tensor, b_x: tl.tensor, b_y: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """b_sum + b_x @ b_y, for a sum that runs over the whole sequence."""
    if W.exact:
        # One rounding per chunk. Triton would fold an addition into the product, which rounds once per token.
        b_sum -= tl.dot(b_x, -b_y, input_precision=W.precision)
    else:
        b_sum = tl.dot(b_x, b_y, b_sum)
    return b_sum


@device_function
def decayed_scores(
    b_query: tl.tensor, b_key: tl.tensor, b_g: tl.tensor, gentle: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """Causal query . key [C, C], with each channel of the product decayed by b_g [C, D]."""
    m_causal, m_strict = causal(W)
    if gentle:
        b_row, b_column = _centred_fades(b_g, b_key.dtype, W)
        b_scores = tl.dot(faded(b_query, b_row), tl.trans(faded(b_key, b_column)), input_precision=W.precision)
        b_scores = tl.where(m_causal, b_scores, 0.0)
    else:
        b_scores = tl.dot(b_query, tl.trans(b_key), input_precision=W.precision)
        b_scores = tl.where(m_causal != m_strict, b_scores, 0.0)
        for level in range(W.levels):
            b_fade, m_level = _level_fade(b_g, level, b_key.dtype, W)
            b_level = tl.dot(faded(b_query, b_fade), tl.trans(faded(b_key, b_fade)), input_precision=W.precision)
            b_scores = tl.where(m_level, b_level, b_scores)
    return b_scores


@device_function
def _add_pairs(
    b_out: tl.tensor,
    b_share: tl.tensor,
    b_scores: tl.tensor,
    b_value: tl.tensor,
    b_partner: tl.tensor,
    b_row: tl.tensor,
    W: tl.constexpr,
) -> Any:
    b_read = tl.dot(b_scores, b_value, input_precision=W.precision)
    if W.shares:
        b_share += b_read * faded(b_partner, b_row)
    return b_out + b_read * b_row, b_share


@device_function
def add_values(
    b_out: tl.tensor,
    b_share: tl.tensor,
    b_scores: tl.tensor,
    b_value: tl.tensor,
    b_partner: tl.tensor,
    b_g: tl.tensor,
    gentle: tl.tensor,
    W: tl.constexpr,
) -> Any:
    """Adds b_scores @ b_value to b_out, with each channel decayed by b_g [C, D], and b_partner times that to b_share.

    What a token reads from itself passes no decay. It stays out of the share, where it would drown a strong decay's.
    """
    m_causal, m_strict = causal(W)
    b_none = tl.zeros_like(b_scores)
    b_out = tl.dot(tl.where(m_causal != m_strict, b_scores, b_none), b_value, b_out, input_precision=W.precision)
    if not W.outer_decay:
        b_out, b_share = _add_pairs(b_out, b_share, tl.where(m_strict, b_scores, b_none), b_value, b_partner, 1.0, W)
    elif gentle:
        b_row, b_column = _centred_fades(b_g, b_value.dtype, W)
        b_pairs = tl.where(m_strict, b_scores, b_none)
        b_out, b_share = _add_pairs(b_out, b_share, b_pairs, faded(b_value, b_column), b_partner, b_row, W)
    else:
        for level in range(W.levels):
            b_fade, m_level = _level_fade(b_g, level, b_value.dtype, W)
            b_crossing = tl.where(m_level, b_scores, b_none)
            b_out, b_share = _add_pairs(b_out, b_share, b_crossing, faded(b_value, b_fade), b_partner, b_fade, W)
    return b_out, b_share


@device_function
def decay_gradient(b_net: tl.tensor, b_beyond: tl.tensor, b_across: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """For each token, the sum over the pairs that its decay lies between. Tiles are [C] or [C, D].

    b_net is what a token reads, less what the chunk reads from it. b_beyond is what later chunks read from it, and
    b_across what they read from earlier chunks.
    """
    # The last token's b_beyond has passed no decay in this chunk, and can dwarf all that it is subtracted from.
    b_step = b_beyond.to(tl.float64 if W.exact else tl.float32) - b_net
    return (tl.cumsum(b_step, 0) - b_step).to(tl.float32) + (tl.sum(b_net, 0) + b_across)
