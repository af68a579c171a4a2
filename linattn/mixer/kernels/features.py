"""The state's feature map (Hedgehog) in Triton, with a program for each head and tile of tokens."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import apply, dot_precision, on_device, padded, torch_operator
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel, load_tile, store_tile


@device_function
def _softmax(b_z: tl.tensor, m_f: tl.tensor) -> tl.tensor:
    b_z = tl.where(m_f[None, :], b_z, float("-inf"))
    b_p = tl.exp(b_z - tl.max(b_z, 1)[:, None])
    return b_p * (1 / tl.sum(b_p, 1))[:, None]


@kernel("tokens")
def features_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, beta: tl.tensor, out: tl.tensor,
    dx: tl.tensor, dz: tl.tensor, dbeta: tl.tensor, tokens: tl.tensor, beta_stride: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, F: tl.constexpr, PRECISION: tl.constexpr,
    BT: tl.constexpr, BD: tl.constexpr, BF: tl.constexpr,
) -> None:  # fmt: skip
    """Forward: out = beta * [softmax(z), softmax(-z)] with z = xA + b. Backward, given dx: `out` holds its gradient."""
    i_h, o_t = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64) * BT + tl.arange(0, BT)
    o_row, m_t, o_f = o_t * H + i_h, o_t < tokens, tl.arange(0, BF)
    weight += i_h * D * F
    b_z = tl.zeros([BT, BF], tl.float32)
    for i_d in range(0, D, BD):
        o_d = i_d + tl.arange(0, BD)
        b_x = load_tile(x, o_row, m_t, D, o_d, D)
        b_z = tl.dot(b_x, load_tile(weight, o_d, o_d < D, F, o_f, F).to(b_x.dtype), b_z, input_precision=PRECISION)
    b_z += tl.load(bias + i_h * F + o_f, o_f < F, 0)[None, :]
    b_up, b_down = _softmax(b_z, o_f < F), _softmax(-b_z, o_f < F)
    b_beta = 1.0 if beta is None else tl.load(beta + o_row * beta_stride, m_t, 0)[:, None]

    if dx is None:
        store_tile(out, o_row, m_t, 2 * F, o_f, F, b_up * b_beta)
        store_tile(out + F, o_row, m_t, 2 * F, o_f, F, b_down * b_beta)
    else:
        b_dup, b_ddown = load_tile(out, o_row, m_t, 2 * F, o_f, F), load_tile(out + F, o_row, m_t, 2 * F, o_f, F)
        b_up_mean, b_down_mean = tl.sum(b_up * b_dup, 1), tl.sum(b_down * b_ddown, 1)
        if beta is not None:
            tl.store(dbeta + o_row, b_up_mean + b_down_mean, m_t)
        b_dz = (b_up * (b_dup - b_up_mean[:, None]) - b_down * (b_ddown - b_down_mean[:, None])) * b_beta
        b_dz = b_dz.to(dz.dtype.element_ty)
        store_tile(dz, o_row, m_t, F, o_f, F, b_dz)
        for i_d in range(0, D, BD):
            o_d = i_d + tl.arange(0, BD)
            b_weight = load_tile(weight, o_d, o_d < D, F, o_f, F).to(b_dz.dtype)
            store_tile(dx, o_row, m_t, D, o_d, D, tl.dot(b_dz, tl.trans(b_weight), input_precision=PRECISION))


@torch_operator(mutates=("out",))
def _mixer_features(x: Tensor, weight: Tensor, bias: Tensor, beta: Tensor | None, out: Tensor) -> None:
    _launch_features(x, weight, bias, beta, out, None, None, None)


def _launch_features(x: Tensor, weight: Tensor, bias: Tensor, beta: Tensor | None, *results: Tensor | None) -> None:
    (tokens, heads, size), half = x.shape, weight.shape[-1]
    # The input gate is usually one column of the gates, and is read there without a copy.
    if beta is not None and beta.stride() != (2 * heads, 2):
        beta = beta.contiguous()
    stride = 2 if beta is not None and not beta.is_contiguous() else 1
    # Narrow tiles beside 64 rows are miscompiled for Hopper (see docs/development.md).
    rows = 16 if tokens <= 64 else 64 if x.element_size() == 2 and 16 < half <= 64 and size > 16 else 32
    width = min(padded(size), max(16, 16384 // x.element_size() // padded(half)))
    with on_device(x):
        features_kernel[(cdiv(tokens, rows) * heads,)](
            x.contiguous(), weight.contiguous(), bias.contiguous(), beta, *results, tokens, stride,
            H=heads, D=size, F=half, PRECISION=dot_precision(), BT=rows, BD=width, BF=padded(half), num_stages=1,
        )  # fmt: skip


class _Features(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, beta: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias, beta)
        out = x.new_empty(*x.shape[:2], 2 * weight.shape[-1])
        _mixer_features(x, weight, bias, beta, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        x, weight, bias, beta = ctx.saved_tensors
        dx, dz = x.new_empty(x.shape), x.new_empty(*x.shape[:2], weight.shape[-1])
        dbeta = None if beta is None else beta.new_empty(beta.shape)
        _launch_features(x, weight, bias, beta, gradient.contiguous(), dx, dz, dbeta)
        dweight = torch.bmm(x.permute(1, 2, 0), dz.transpose(0, 1))
        return dx, dweight, dz.sum(0, dtype=torch.float32).unsqueeze(1), dbeta


def launch_features(x: Tensor, weight: Tensor, bias: Tensor, beta: Tensor | None) -> Tensor:
    """`Features.forward` in Triton; weight is [H, D, F] and bias is [H, 1, F]."""
    result: Tensor = apply(_Features, x, weight, bias, beta)
    return result
