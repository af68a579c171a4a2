"""The retention loss's target in Triton: two passes in the manner of FlashAttention, which store no attention."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel
from linconvert.linattn.spec import Layer, Spec

_MASKED = tl.constexpr(-1e30)


@device_function
def load_head(
    x: tl.tensor, i_b: tl.tensor, o_t: tl.tensor, i_h: tl.tensor, length: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, BD] of x [batch, length, H, D]."""
    o_d = tl.arange(0, BD)
    o_x = ((i_b.to(tl.int64) * length + o_t[:, None]) * H + i_h) * D + o_d[None, :]
    return tl.load(x + o_x, (o_t < length)[:, None] & (o_d < D)[None, :], 0)


@device_function
def scores_of(
    b_q: tl.tensor, b_k: tl.tensor, b_age: tl.tensor, scale: tl.tensor, sliding_window: tl.tensor,
    SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    b_s = tl.dot(b_q, tl.trans(b_k), input_precision=PRECISION) * scale
    if SOFTCAP > 0:
        b_s = SOFTCAP * (2 * tl.sigmoid(2 * b_s / SOFTCAP) - 1)
    return tl.where((b_age >= 0) & (b_age < sliding_window), b_s, _MASKED)


@kernel("count", "length", "sliding_window", "window", "sinks")
def given_kernel(
    q: tl.tensor, k: tl.tensor, positions: tl.tensor, value_norms: tl.tensor,
    lse: tl.tensor, given: tl.tensor, scale: tl.tensor,
    count: tl.tensor, length: tl.tensor, sliding_window: tl.tensor, window: tl.tensor, sinks: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
    BN: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Each query's log-sum-exp, and the worth of all far tokens to it."""
    o_n, i_h, i_b = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1), tl.program_id(2)
    b_t = tl.load(positions + i_b * count + o_n, o_n < count, 0).to(tl.int32)
    b_q = load_head(q, i_b, o_n, i_h, count, H * G, D, BD)
    b_max, b_sum, b_far = tl.full([BN], _MASKED, tl.float32), tl.zeros([BN], tl.float32), tl.zeros([BN], tl.float32)
    for first in range(0, tl.max(b_t) + 1, BS):
        o_s = first + tl.arange(0, BS)
        b_age = b_t[:, None] - o_s[None, :]
        b_s = scores_of(
            b_q, load_head(k, i_b, o_s, i_h // G, length, H, D, BD), b_age, scale, sliding_window, SOFTCAP, PRECISION
        )
        # What a query adds up before it has seen a key is rescaled to 0 when it does.
        b_new_max = tl.maximum(b_max, tl.max(b_s, 1))
        b_p, b_rescale = tl.exp(b_s - b_new_max[:, None]), tl.exp(b_max - b_new_max)
        b_sum = b_sum * b_rescale + tl.sum(b_p, 1)
        b_norms = tl.load(value_norms + (i_b * H + i_h // G) * length + o_s, (o_s >= sinks) & (o_s < length), 0)
        b_far = b_far * b_rescale * b_rescale + tl.sum(tl.where(b_age >= window, b_p * b_p * b_norms[None, :], 0), 1)
        b_max = b_new_max
    o_out = (i_b * H * G + i_h) * count + o_n
    tl.store(lse + o_out, b_max + tl.log(b_sum), o_n < count)
    tl.store(given + o_out, b_far / (b_sum * b_sum), o_n < count)


@kernel("count", "length", "sliding_window", "window", "sinks")
def received_kernel(
    q: tl.tensor, k: tl.tensor, positions: tl.tensor, lse: tl.tensor, weights: tl.tensor,
    received: tl.tensor, scale: tl.tensor,
    count: tl.tensor, length: tl.tensor, sliding_window: tl.tensor, window: tl.tensor, sinks: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
    BN: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The weighted sum of the squares of the far attention that each token receives."""
    o_s, i_h, i_b = tl.program_id(0) * BS + tl.arange(0, BS), tl.program_id(1), tl.program_id(2)
    b_k = load_head(k, i_b, o_s, i_h, length, H, D, BD)
    b_received = tl.zeros([BS], tl.float32)
    for i_tile in range(tl.cdiv(count, BN) * G):
        first, i_q = i_tile // G * BN, i_h * G + i_tile % G
        o_n = first + tl.arange(0, BN)
        b_age = tl.load(positions + i_b * count + o_n, o_n < count, 0).to(tl.int32)[:, None] - o_s[None, :]
        b_weight = tl.load(weights + i_b * count + o_n, o_n < count, 0)
        b_lse = tl.load(lse + (i_b * H * G + i_q) * count + o_n, o_n < count, 0)
        b_s = scores_of(
            load_head(q, i_b, o_n, i_q, count, H * G, D, BD), b_k, b_age, scale, sliding_window, SOFTCAP, PRECISION
        )
        b_worth = tl.exp((b_s - b_lse[:, None]) * 2)
        b_received += tl.sum(tl.where(b_age >= window, b_worth * b_weight[:, None], 0), 0)
    o_out = (i_b * H + i_h) * length + o_s
    tl.store(received + o_out, tl.where(o_s >= sinks, b_received, 0), o_s < length)


def pool_triton(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    weights: Tensor,
    spec: Spec,
    layer: Layer,
    value_norms: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See `retention.pool_torch`."""
    q, k, positions, weights = (x.contiguous() for x in (q, k, positions, weights))
    (batch, length, heads, size), count = k.shape, q.shape[1]
    lse, given = weights.new_empty(2, batch, heads, spec.group, count)
    received = weights.new_empty(batch, heads, length)
    value_norms = torch.ones_like(received) if value_norms is None else value_norms.contiguous()
    sizes = float(layer.scale), count, length, layer.reach or length, spec.window, spec.sinks
    tile = 64 if padded(size) * k.element_size() <= 256 else 32
    constants = {"H": heads, "G": spec.group, "D": size, "BN": 32, "BS": tile, "BD": padded(size), "num_stages": 2}
    options = {"SOFTCAP": float(layer.softcap or 0), "PRECISION": dot_precision(), **constants}
    with on_device(k):
        given_kernel[(cdiv(count, 32), heads * spec.group, batch)](
            q, k, positions, value_norms, lse, given, *sizes, **options
        )
        received_kernel[(cdiv(length, tile), heads, batch)](q, k, positions, lse, weights, received, *sizes, **options)
    return received.mul_(value_norms), given.sum(2).mul_(weights.unsqueeze(1))
