"""The gated RMS norm in Triton, with a program for each group of channels and tile of tokens."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import apply, on_device, padded, torch_operator
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel, load_tile, store_tile

_NORM_TILE = 4096


@kernel("tokens")
def gated_norm_kernel(
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, y: tl.tensor, dx: tl.tensor, dz: tl.tensor, d_weight: tl.tensor,
    tokens: tl.tensor, eps: tl.tensor, GATE_FIRST: tl.constexpr, SHARED: tl.constexpr,
    G: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y [tokens, G, D]. With SHARED, all groups have the same weight.

    Given dx, it reads y's gradient from `y` instead, and writes this tile's part of the weight's to [tiles, G, D].
    """
    i_p = tl.program_id(0).to(tl.int64)
    o_t, o_d = i_p // G * BT + tl.arange(0, BT), tl.arange(0, BD)
    o_row, m_t = o_t * G + i_p % G, o_t < tokens
    b_x = load_tile(x, o_row, m_t, D, o_d, D).to(tl.float32)
    b_z = load_tile(z, o_row, m_t, D, o_d, D).to(tl.float32)
    b_w = tl.load(weight + (0 if SHARED else i_p % G * D) + o_d, o_d < D, 0).to(tl.float32)[None, :]
    b_sigmoid = tl.sigmoid(b_z)
    b_gate = b_z * b_sigmoid
    b_u = b_x * b_gate if GATE_FIRST else b_x
    b_rstd = tl.rsqrt(tl.sum(b_u * b_u, 1) / D + eps)[:, None]
    b_normed = b_u * b_rstd

    if dx is None:
        store_tile(y, o_row, m_t, D, o_d, D, b_normed * b_w if GATE_FIRST else b_normed * b_w * b_gate)
    else:
        b_dy = load_tile(y, o_row, m_t, D, o_d, D).to(tl.float32)
        b_dscaled = b_dy if GATE_FIRST else b_dy * b_gate
        b_dnormed = b_dscaled * b_w
        b_du = b_rstd * (b_dnormed - b_normed * (tl.sum(b_dnormed * b_normed, 1) / D)[:, None])
        b_dgate = b_du * b_x if GATE_FIRST else b_dy * b_normed * b_w
        store_tile(dx, o_row, m_t, D, o_d, D, b_du * b_gate if GATE_FIRST else b_du)
        store_tile(dz, o_row, m_t, D, o_d, D, b_dgate * b_sigmoid * (1 + b_z * (1 - b_sigmoid)))
        tl.store(d_weight + i_p * D + o_d, tl.sum(b_dscaled * b_normed, 0), o_d < D)


def _norm_tokens(size: int) -> int:
    return max(1, _NORM_TILE // padded(size))


def _launch_norm(
    x: Tensor, z: Tensor, weight: Tensor, y: Tensor, gradients: list[Any], eps: float, gate_first: bool
) -> None:
    tokens, groups, size = x.shape
    with on_device(x):
        gated_norm_kernel[(cdiv(tokens, _norm_tokens(size)) * groups,)](
            x.contiguous(), z.contiguous(), weight, y, *gradients, tokens, eps, GATE_FIRST=gate_first,
            SHARED=len(weight) == size, G=groups, D=size, BT=_norm_tokens(size), BD=padded(size), num_warps=8,
        )  # fmt: skip


@torch_operator(mutates=("y",))
def _gated_norm_forward(x: Tensor, z: Tensor, weight: Tensor, y: Tensor, eps: float, gate_first: bool) -> None:
    _launch_norm(x, z, weight, y, [None] * 3, eps, gate_first)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, weight: Tensor, eps: float, gate_first: bool) -> Tensor:
        ctx.save_for_backward(x, z, weight)
        ctx.constants = eps, gate_first
        y = z.new_empty(x.shape)
        _gated_norm_forward(x, z, weight, y, eps, gate_first)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, z, weight), (tokens, groups, size) = ctx.saved_tensors, dy.shape
        dx, dz = x.new_empty(x.shape), z.new_empty(x.shape)
        d_weight = x.new_empty(cdiv(tokens, _norm_tokens(size)), groups, size, dtype=torch.float32)
        _launch_norm(x, z, weight, dy.contiguous(), [dx, dz, d_weight], *ctx.constants)
        return dx, dz, d_weight.view(-1, len(weight)).sum(0), None, None


def gated_norm_triton(x: Tensor, z: Tensor, weight: Tensor, eps: float, gate_first: bool) -> Tensor:
    """See `GatedNorm.forward`. x and z are [T, groups, group size]."""
    y: Tensor = apply(_GatedNorm, x, z, weight, eps, gate_first)
    return y
