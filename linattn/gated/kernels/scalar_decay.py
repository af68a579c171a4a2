"""The arithmetic of one chunk of gated attention, as device functions. `W` is a `gated_plan.Walk`.

Rows are the tokens that read, and columns the tokens that are read: earlier ones, or in a reverse walk later ones.
A pair's weight is rounded alike in both directions, so that its terms cancel exactly in the decays' gradient.
"""

from typing import Any

import triton.language as tl

from linconvert.linattn.common.kernels import device_function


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
    # With a decay per channel, masked entries may have overflowed.
    if W.inner_decay or not W.scalar_decay:
        b_scores = tl.where(m_causal, b_scores, 0.0)
    if W.scalar_decay:
        b_between = b_sum[None, :] - b_sum[:, None] if W.reverse else b_sum[:, None] - b_sum[None, :]
        # Mask before exp: masked entries are positive and overflow.
        b_scores *= tl.exp2(tl.where(m_causal, b_between.to(tl.float32), float("-inf")))
    return b_scores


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
def decay_gradient(b_net: tl.tensor, b_beyond: tl.tensor, b_across: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """For each token, the sum over the pairs that its decay lies between. Tiles are [C] or [C, D].

    b_net is what a token reads, less what the chunk reads from it. b_beyond is what later chunks read from it, and
    b_across what they read from earlier chunks.
    """
    # The last token's b_beyond has passed no decay in this chunk, and can dwarf all that it is subtracted from.
    b_step = b_beyond.to(tl.float64 if W.exact else tl.float32) - b_net
    return (tl.cumsum(b_step, 0) - b_step).to(tl.float32) + (tl.sum(b_net, 0) + b_across)
