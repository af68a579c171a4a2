"""A mixer's gates and priority in Triton, each from the layer's input in one launch."""

import torch
from torch import Tensor

from .backend import dot_precision, on_card, opaque
from .exact_kernels import tanh
from .ops_card import padded
from .ops_chunks import cdiv
from .ops_device import device_function, kernel, load_tile
from .spec import Spec

try:
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton kernels need the triton package") from error


@device_function
def _project(
    x: tl.tensor, weight: tl.tensor, o_t: tl.tensor, m_t: tl.tensor, o_c: tl.tensor, m_c: tl.tensor,
    HIDDEN: tl.constexpr, PRECISION: tl.constexpr, BI: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows `o_t` of x times rows `o_c` of the weight, which is rounded to x's dtype on the way."""
    b_sum = tl.zeros([o_t.shape[0], o_c.shape[0]], tl.float32)
    for i in range(0, HIDDEN, BI):
        o_i = i + tl.arange(0, BI)
        b_x, b_w = load_tile(x, o_t, m_t, HIDDEN, o_i, HIDDEN), load_tile(weight, o_c, m_c, HIDDEN, o_i, HIDDEN)
        b_sum = tl.dot(b_x, tl.trans(b_w.to(b_x.dtype)), b_sum, input_precision=PRECISION)
    return b_sum


@kernel("tokens")
def gates_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    token: tl.tensor, merge: tl.tensor, scales: tl.tensor, tokens: tl.tensor,
    gain: tl.tensor, decay_gain: tl.tensor, decay_offset: tl.tensor, least_decay: tl.tensor,
    strength_limit: tl.tensor, level_limit: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, L: tl.constexpr, SINKS: tl.constexpr, DECAYS: tl.constexpr,
    HIDDEN: tl.constexpr, PRECISION: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr,
) -> None:  # fmt: skip
    N: tl.constexpr = 2 + G * (1 + L)
    o_t, o_c = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.program_id(1) * BC + tl.arange(0, BC)
    m_t, m_c = o_t < tokens, o_c < H * N
    b_e = _project(x, weight, o_t, m_t, o_c, m_c, HIDDEN, PRECISION, BI)
    o_n = (o_c % N)[None, :]
    b_e = b_e * tl.where(o_n == 0, decay_gain, gain) + tl.load(bias + o_c, m_c, 0)[None, :]

    b_z = b_e - decay_offset
    b_small = tl.exp(-tl.abs(b_z))
    # log(1 + y) loses the digits of a small y, and decays are small.
    b_log = tl.where(
        b_small < 0.03, b_small * (1 - b_small * (1 / 2 - b_small * (1 / 3 - b_small / 4))), tl.log(1 + b_small)
    )
    b_decay = -least_decay - (tl.maximum(b_z, 0.0) + b_log) * DECAYS
    b_strength = (
        tl.exp(strength_limit * tanh(b_e / strength_limit)) * (tl.load(positions + o_t, m_t, 0) >= SINKS)[:, None]
    )

    o_head, m_out = o_t[:, None] * H + (o_c // N)[None, :], m_t[:, None] & m_c[None, :]
    tl.store(token + o_head * 2 + o_n, tl.where(o_n == 0, b_decay, b_strength), m_out & (o_n < 2))
    o_query, o_level = o_head * G + (o_n - 2) // (1 + L), (o_n - 2) % (1 + L) - 1
    tl.store(merge + o_query, b_e, m_out & (o_n >= 2) & (o_level < 0))
    if L > 0:
        b_scale = tl.exp(tl.minimum(tl.maximum(b_e, -level_limit), level_limit))
        tl.store(scales + o_query * L + o_level, b_scale, m_out & (o_n >= 2) & (o_level >= 0))


@kernel("tokens")
def priority_kernel(
    x: tl.tensor, hidden_weight: tl.tensor, hidden_bias: tl.tensor, weight: tl.tensor, positions: tl.tensor,
    parts: tl.tensor, tokens: tl.tensor, slope: tl.tensor,
    H: tl.constexpr, WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr, PRECISION: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile of hidden units writes its own part of the sum, to parts [tiles, tokens, H]."""
    i_c = tl.program_id(1)
    o_t, o_c = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), i_c * BC + tl.arange(0, BC)
    m_t, m_c = o_t < tokens, o_c < WIDTH
    b_hidden = _project(x, hidden_weight, o_t, m_t, o_c, m_c, HIDDEN, PRECISION, BI)
    b_hidden += tl.load(hidden_bias + o_c, m_c, 0)[None, :]
    b_hidden *= tl.sigmoid(b_hidden)
    b_recent = tl.load(positions + o_t, m_t & (i_c == 0), 0) * slope
    for i_h in range(H):
        b_part = tl.sum(b_hidden * tl.load(weight + i_h * WIDTH + o_c, m_c, 0)[None, :], 1)
        tl.store(parts + (i_c * tokens + o_t) * H + i_h, b_part + b_recent, m_t)


def tiles(x: Tensor) -> dict[str, int]:
    """Few tokens leave the card idle, so their weights are spread over more programs."""
    if len(x) <= 256:
        return {"BT": 16, "BC": 16, "BI": min(256, padded(x.shape[1])), "num_warps": 4, "num_stages": 3}
    return {"BT": 64, "BC": 64, "BI": 128 // x.element_size(), "num_warps": 4, "num_stages": 3}


@opaque("token", "merge", "scales")
def _mixer_gates(
    x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor, token: Tensor, merge: Tensor, scales: Tensor,
    constants: list[float], sinks: int, decays: bool,
) -> None:  # fmt: skip
    tile, heads = tiles(x), len(bias)
    with on_card(x):
        gates_kernel[cdiv(len(x), tile["BT"]), cdiv(bias.numel(), tile["BC"])](
            x.contiguous(), weight.contiguous(), bias.contiguous(), positions.contiguous(),
            token, merge, scales, len(x), *constants,
            H=heads, G=merge.shape[1] // heads, L=scales.shape[2], SINKS=sinks, DECAYS=int(decays),
            HIDDEN=x.shape[1], PRECISION=dot_precision(), **tile,
        )  # fmt: skip


def launch_gates(
    x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor, spec: Spec, levels: int, least_decay: float
) -> tuple[Tensor, Tensor, Tensor]:
    """See `Gates.forward`."""
    heads, query_heads = len(bias), len(bias) * spec.group
    shapes = (heads, 2), (query_heads,), (query_heads, levels)
    token, merge, scales = (x.new_empty(len(x), *shape, dtype=torch.float32) for shape in shapes)
    decay_gain = 0.0 if spec.decay == "constant" else spec.gate_gain
    constants = [spec.gate_gain, decay_gain, spec.decay_offset, least_decay, spec.strength_limit, spec.level_limit]
    _mixer_gates(x, weight, bias, positions, token, merge, scales, constants, spec.sinks, spec.decay != "none")
    return token, merge, scales


@opaque("parts")
def _mixer_priority(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor,
    weight: Tensor,
    positions: Tensor,
    parts: Tensor,
    slope: float,
) -> None:
    tile = tiles(x)
    with on_card(x):
        priority_kernel[cdiv(len(x), tile["BT"]), len(parts)](
            *(t.contiguous() for t in (x, hidden_weight, hidden_bias, weight, positions)), parts, len(x), slope,
            H=len(weight), WIDTH=len(hidden_bias), HIDDEN=x.shape[1], PRECISION=dot_precision(), **tile,
        )  # fmt: skip


def launch_priority(
    x: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, weight: Tensor, positions: Tensor, slope: float
) -> Tensor:
    """See `Priority.forward`; x is [T, hidden]."""
    parts = x.new_empty(cdiv(len(hidden_bias), tiles(x)["BC"]), len(x), len(weight), dtype=torch.float32)
    _mixer_priority(x, hidden_weight, hidden_bias, weight, positions, parts, float(slope))
    return parts.sum(0)
