"""The gates and the retention score in Triton, for inference: one projection of the input, and one fused kernel."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, on_device, padded, torch_operator
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel, load_tile, store_tile, tanh
from linconvert.linattn.spec import Spec

FEW_TOKENS = 16
_SPLITS = 16


@kernel("tokens")
def project_kernel(
    x: tl.tensor, weight: tl.tensor, parts: tl.tensor, tokens: tl.tensor,
    C: tl.constexpr, HIDDEN: tl.constexpr, PRECISION: tl.constexpr, SPAN: tl.constexpr, BI: tl.constexpr,
) -> None:  # fmt: skip
    """16 columns over SPAN inputs, for at most 16 tokens. The weight is rounded to x's dtype on the way."""
    o_t, o_c, i_split = tl.arange(0, 16), tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1)
    b_sum = tl.zeros([16, 16], tl.float32)
    for i in range(0, SPAN, BI):
        o_i = i_split * SPAN + i + tl.arange(0, BI)
        b_x = load_tile(x, o_t, o_t < tokens, HIDDEN, o_i, HIDDEN)
        b_w = load_tile(weight, o_c, o_c < C, HIDDEN, o_i, HIDDEN).to(b_x.dtype)
        b_sum = tl.dot(b_x, tl.trans(b_w), b_sum, input_precision=PRECISION)
    store_tile(parts, i_split * tokens + o_t, o_t < tokens, C, o_c, C, b_sum)


def _project(x: Tensor, weight: Tensor) -> Tensor:
    """[splits, T, C], whose sum is x @ weight.T. Few tokens would leave the GPU idle, unless the inputs are split."""
    if len(x) > FEW_TOKENS:
        return torch.nn.functional.linear(x, weight.to(x.dtype)).unsqueeze(0)
    columns, hidden = weight.shape
    span = cdiv(hidden, 256 * _SPLITS) * 256
    parts = x.new_empty(cdiv(hidden, span), len(x), columns, dtype=torch.float32)
    project_kernel[cdiv(columns, 16), len(parts)](
        x.contiguous(), weight.contiguous(), parts, len(x),
        C=columns, HIDDEN=hidden, PRECISION=dot_precision(), SPAN=span, BI=256, num_stages=2,
    )  # fmt: skip
    return parts


@device_function
def _sum_parts(
    parts: tl.tensor, tokens: tl.tensor, o_t: tl.tensor, o_c: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    b_sum = tl.zeros([o_t.shape[0], o_c.shape[0]], tl.float32)
    for i_split in tl.static_range(SPLITS):
        b_sum += load_tile(parts, i_split * tokens + o_t, o_t < tokens, C, o_c, C)
    return b_sum


@kernel("tokens")
def gates_kernel(
    parts: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    token: tl.tensor, merge: tl.tensor, scales: tl.tensor, tokens: tl.tensor,
    gain: tl.tensor, decay_gain: tl.tensor, decay_offset: tl.tensor, min_decay: tl.tensor,
    beta_limit: tl.tensor, level_limit: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, L: tl.constexpr, SINKS: tl.constexpr, DECAYS: tl.constexpr,
    SPLITS: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Each KV head has N columns: log decay, input gate, then each query head's merge gate and L level scales."""
    N: tl.constexpr = 2 + G * (1 + L)
    o_t, o_c = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.program_id(1) * BC + tl.arange(0, BC)
    m_t, m_c = o_t < tokens, o_c < H * N
    b_e = _sum_parts(parts, tokens, o_t, o_c, H * N, SPLITS)
    o_n = (o_c % N)[None, :]
    b_e = b_e * tl.where(o_n == 0, decay_gain, gain) + tl.load(bias + o_c, m_c, 0)[None, :]

    b_z = b_e - decay_offset
    b_small = tl.exp(-tl.abs(b_z))
    # log(1 + y) loses the digits of a small y, and decays are small.
    b_log = tl.where(
        b_small < 0.03, b_small * (1 - b_small * (1 / 2 - b_small * (1 / 3 - b_small / 4))), tl.log(1 + b_small)
    )
    b_decay = -min_decay - (tl.maximum(b_z, 0.0) + b_log) * DECAYS
    b_beta = tl.exp(beta_limit * tanh(b_e / beta_limit)) * (tl.load(positions + o_t, m_t, 0) >= SINKS)[:, None]

    o_head, m_out = o_t[:, None] * H + (o_c // N)[None, :], m_t[:, None] & m_c[None, :]
    tl.store(token + o_head * 2 + o_n, tl.where(o_n == 0, b_decay, b_beta), m_out & (o_n < 2))
    o_query, o_level = o_head * G + (o_n - 2) // (1 + L), (o_n - 2) % (1 + L) - 1
    tl.store(merge + o_query, b_e, m_out & (o_n >= 2) & (o_level < 0))
    if L > 0:
        b_scale = tl.exp(tl.minimum(tl.maximum(b_e, -level_limit), level_limit))
        tl.store(scales + o_query * L + o_level, b_scale, m_out & (o_n >= 2) & (o_level >= 0))


@kernel("tokens")
def priority_kernel(
    parts: tl.tensor, bias: tl.tensor, weight: tl.tensor, recency: tl.tensor, positions: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, slope: tl.tensor,
    H: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr, BH: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each token."""
    o_t, o_h, o_c = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, BH), tl.arange(0, BC)
    b_hidden = _sum_parts(parts, tokens, o_t, o_c, C, SPLITS) + tl.load(bias + o_c, o_c < C, 0)[None, :]
    b_priority = tl.sum(b_hidden * tl.sigmoid(b_hidden) * load_tile(weight, o_h, o_h < H, C, o_c, C), 1)
    b_slope = slope * tl.exp(tl.load(recency + o_h, o_h < H, 0).to(tl.float32))
    tl.store(out + o_t * H + o_h, b_priority + tl.load(positions + o_t) * b_slope, o_h < H)


@torch_operator(mutates=("token", "merge", "scales"))
def _mixer_gates(
    x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor, token: Tensor, merge: Tensor, scales: Tensor,
    constants: list[float], sinks: int, decays: bool,
) -> None:  # fmt: skip
    heads, rows = len(bias), 2 if len(x) <= FEW_TOKENS else 16
    with on_device(x):
        parts = _project(x, weight.flatten(0, 1))
        gates_kernel[cdiv(len(x), rows), cdiv(bias.numel(), 64)](
            parts, bias.contiguous(), positions.contiguous(), token, merge, scales, len(x), *constants,
            H=heads, G=merge.shape[1] // heads, L=scales.shape[2], SINKS=sinks, DECAYS=int(decays),
            SPLITS=len(parts), BT=rows, BC=64,
        )  # fmt: skip


def launch_gates(
    x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor, spec: Spec, levels: int, min_decay: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`Gates.forward` in Triton, from x [T, hidden] and positions [T]."""
    heads, query_heads = len(bias), len(bias) * spec.group
    shapes = (heads, 2), (query_heads,), (query_heads, levels)
    token, merge, scales = (x.new_empty(len(x), *shape, dtype=torch.float32) for shape in shapes)
    decay_gain = 0.0 if spec.decay == "constant" else spec.gate_gain
    constants = [spec.gate_gain, decay_gain, spec.decay_offset, min_decay, spec.strength_limit, spec.level_limit]
    _mixer_gates(x, weight, bias, positions, token, merge, scales, constants, spec.sinks, spec.decay != "none")
    return token, merge, scales


@torch_operator(mutates=("out",))
def _mixer_priority(x: Tensor, weights: list[Tensor], positions: Tensor, out: Tensor, slope: float) -> None:
    hidden_weight, hidden_bias, weight, recency = (w.contiguous() for w in weights)
    heads, width = weight.shape
    with on_device(x):
        parts = _project(x, hidden_weight)
        priority_kernel[(len(x),)](
            parts, hidden_bias, weight, recency, positions.contiguous(), out, len(x), slope,
            H=heads, C=width, SPLITS=len(parts), BH=padded(heads), BC=padded(width), num_warps=2,
        )  # fmt: skip


def launch_priority(x: Tensor, weights: list[Tensor], positions: Tensor, slope: float) -> Tensor:
    """`RetentionScore.forward` in Triton; x is [T, hidden]."""
    out = x.new_empty(len(x), len(weights[-1]), dtype=torch.float32)
    _mixer_priority(x, weights, positions, out, float(slope))
    return out
