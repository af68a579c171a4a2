"""The kernels that read an initial state and write a final one when gradients are needed. eager.py defines each.

`read` and `write` are each other's gradients, so the same two kernels serve both directions.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from linconvert.linattn.common.backend import apply, contiguous, on_device, torch_operator
from linconvert.linattn.common.checks import sum_heads
from linconvert.linattn.common.chunks import cdiv, count_segments
from linconvert.linattn.common.kernels import bounds, kernel, load_tile, locate, store_tile
from linconvert.linattn.loglinear.kernels.config import fit_tiles, precision_for
from linconvert.linattn.loglinear.types import Sequences


@kernel("length")
def _cumsum_kernel(
    x: tl.tensor, sums: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor,
    H: tl.constexpr, REVERSE: tl.constexpr, SKIP: tl.constexpr,
) -> None:  # fmt: skip
    start, count = bounds(cu_seqlens, tl.program_id(0) // H, length)
    STEP: tl.constexpr = -H if REVERSE else H
    origin = (start + count - 1 if REVERSE else start) * H + tl.program_id(0) % H
    total = 0.0
    for done in range(0, count, 2048):
        o_t = done + tl.arange(0, 2048).to(tl.int64)
        b_x = tl.load(x + origin + (o_t - SKIP) * STEP, mask=(o_t >= SKIP) & (o_t < count), other=0.0)
        tl.store(sums + origin + o_t * STEP, total + tl.cumsum(b_x, 0), mask=o_t < count)
        total += tl.sum(b_x)


@kernel("sequences", "length")
def _read_kernel(
    x: tl.tensor, matrices: tl.tensor, weights: tl.tensor, probe: tl.tensor, y: tl.tensor, probed: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    HX: tl.constexpr, HP: tl.constexpr, H: tl.constexpr, HO: tl.constexpr, L: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, C: tl.constexpr, BX: tl.constexpr, BY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes BY columns of C tokens. `probed` [T, HO, tiles, L] gets each level's product with `probe`."""
    NY: tl.constexpr = (Y + BY - 1) // BY
    i_tile, i_out = tl.program_id(0) % NY, tl.program_id(0) // NY % HO
    sequence, chunk = locate(cu_seqlens, tl.program_id(0) // (NY * HO), sequences, length, C)
    start, count = bounds(cu_seqlens, sequence, length)
    o_t, o_y, token = tl.arange(0, C), i_tile * BY + tl.arange(0, BY), start + chunk * C
    m_t = chunk * C + o_t < count
    x += (token * HX + i_out // (HO // HX)) * X
    matrices += (sequence.to(tl.int64) * H + i_out // (HO // H)) * (L * X * Y)
    if probe is not None:
        b_probe = load_tile(probe + (token * HP + i_out // (HO // HP)) * Y, o_t, m_t, HP * Y, o_y, Y)

    b_y = tl.zeros([C, BY], tl.float32)
    for level in range(L):
        b_read = tl.zeros([C, BY], tl.float32)
        for i_x in range(0, X, BX):
            o_x = i_x + tl.arange(0, BX)
            b_x = load_tile(x, o_t, m_t, HX * X, o_x, X).to(tl.float32)
            b_matrix = load_tile(matrices + level * (X * Y), o_x, o_x < X, Y, o_y, Y)
            b_read = tl.dot(b_x, b_matrix, b_read, input_precision=PRECISION)
        b_y += b_read * tl.load(weights + ((token + o_t) * HO + i_out) * L + level, mask=m_t, other=0.0)[:, None]
        if probe is not None:
            p_probed = probed + (((token + o_t) * HO + i_out) * NY + i_tile) * L + level
            tl.store(p_probed, tl.sum(b_read * b_probe, 1), mask=m_t)
    store_tile(y + (token * HO + i_out) * Y, o_t, m_t, HO * Y, o_y, Y, b_y)


@kernel("length", "splits")
def _write_kernel(
    x: tl.tensor, y: tl.tensor, weights: tl.tensor, matrices: tl.tensor, cu_seqlens: tl.tensor,
    length: tl.tensor, splits: tl.tensor,
    HX: tl.constexpr, HY: tl.constexpr, H: tl.constexpr, L: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, C: tl.constexpr, BX: tl.constexpr, BY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one tile of `matrices` [N, splits, H, L, X, Y], from every `splits`-th run of C tokens."""
    NX: tl.constexpr = (X + BX - 1) // BX
    NY: tl.constexpr = (Y + BY - 1) // BY
    o_x, o_y = tl.program_id(0) // NY % NX * BX + tl.arange(0, BX), tl.program_id(0) % NY * BY + tl.arange(0, BY)
    i_matrix, o_t = tl.program_id(0) // (NX * NY), tl.arange(0, C)
    level, i_head, i_split = i_matrix % L, i_matrix // L % H, i_matrix // (L * H)
    start, count = bounds(cu_seqlens, i_split // splits, length)

    b_matrix = tl.zeros([BX, BY], tl.float32)
    for done in range(i_split % splits * C, count, splits * C):
        token, m_t = start + done, done + o_t < count
        b_weight = tl.load(weights + ((token + o_t) * H + i_head) * L + level, mask=m_t, other=0.0)
        # In a final state each token has one level, so most programs have nothing to add.
        if tl.sum((b_weight != 0).to(tl.int32)) > 0:
            b_x = load_tile(x + (token * HX + i_head // (H // HX)) * X, o_t, m_t, HX * X, o_x, X)
            b_y = load_tile(y + (token * HY + i_head // (H // HY)) * Y, o_t, m_t, HY * Y, o_y, Y)
            b_x = (tl.trans(b_x) * b_weight[None, :]).to(b_y.dtype)
            b_matrix = tl.dot(b_x, b_y, b_matrix, input_precision=PRECISION)
    store_tile(matrices + i_matrix.to(tl.int64) * (X * Y), o_x, o_x < X, Y, o_y, Y, b_matrix)


def _tile(precision: str) -> int:
    return 32 if precision == "ieee" else 64


def _offsets(x: Tensor, cu_seqlens: Tensor | None, number: int) -> tuple[Tensor | None, int]:
    return (None, x.shape[0] // number) if cu_seqlens is None else (cu_seqlens.contiguous(), x.shape[0])


@torch_operator(lambda x, *_: x.new_empty(x.shape))
def _loglinear_cumsum(x: Tensor, cu_seqlens: Tensor | None, number: int, reverse: bool, skip: int) -> Tensor:
    sums = x.new_empty(x.shape)
    with on_device(x):
        _cumsum_kernel[(number * x.shape[1],)](
            x.contiguous(), sums, *_offsets(x, cu_seqlens, number), x.shape[1], reverse, skip, num_warps=8
        )
    return sums


def _fake_read(x: Tensor, matrices: Tensor, weights: Tensor, probe: Tensor | None, _: object) -> list[Tensor]:
    y = weights.new_empty(*weights.shape[:2], matrices.shape[4])
    return [y] if probe is None else [y, weights.new_empty(weights.shape)]


@torch_operator(_fake_read)
def _loglinear_read(
    x: Tensor, matrices: Tensor, weights: Tensor, probe: Tensor | None, cu_seqlens: Tensor | None
) -> list[Tensor]:
    """`read`, and with a `probe` [T, heads, Y] the gradient that it would give `weights` as the output's gradient."""
    (number, heads, levels, inner, outer), (tokens, out_heads, _) = matrices.shape, weights.shape
    precision = precision_for(x) if probe is None else precision_for(x, probe)
    tile, (offsets, length) = _tile(precision), _offsets(x, cu_seqlens, number)
    (bx, _), (by, tiles) = fit_tiles(inner, tile), fit_tiles(outer, tile)
    y = weights.new_empty(tokens, out_heads, outer)
    probed = None if probe is None else weights.new_empty(tokens, out_heads, tiles, levels)
    tensors = contiguous([x, matrices, weights, probe])
    sizes = x.shape[1], 1 if probe is None else probe.shape[1], heads, out_heads, levels, inner, outer
    with on_device(x):
        _read_kernel[(count_segments(number, length, tile, offsets is not None) * out_heads * tiles,)](
            *tensors, y, probed, offsets, number, length, *sizes, tile, bx, by, precision, num_stages=1
        )
    return [y] if probed is None else [y, probed.sum(2)]


@torch_operator(lambda x, y, weights, _, number: weights.new_empty(number, *weights.shape[1:], x.shape[2], y.shape[2]))
def _loglinear_write(x: Tensor, y: Tensor, weights: Tensor, cu_seqlens: Tensor | None, number: int) -> Tensor:
    precision, splits = precision_for(x, y), min(cdiv(x.shape[0], number * 2048), 32)
    tile, shape = _tile(precision), (*weights.shape[1:], x.shape[2], y.shape[2])
    (bx, x_tiles), (by, y_tiles) = fit_tiles(x.shape[2], tile), fit_tiles(y.shape[2], tile)
    matrices = weights.new_empty(number, splits, *shape)
    with on_device(x):
        _write_kernel[(matrices.shape[:4].numel() * x_tiles * y_tiles,)](
            x.contiguous(), y.contiguous(), weights.contiguous(), matrices, *_offsets(x, cu_seqlens, number), splits,
            x.shape[1], y.shape[1], *shape, tile, bx, by, precision, num_stages=1,
        )  # fmt: skip
    return matrices.sum(1)


class _Cumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cu_seqlens: Tensor | None, number: int, later: bool) -> Tensor:
        ctx.save_for_backward(cu_seqlens)
        ctx.number, ctx.later = number, later
        return _loglinear_cumsum(x, cu_seqlens, number, later, int(later))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dsums: Tensor) -> tuple[Tensor | None, ...]:
        (cu_seqlens,) = ctx.saved_tensors
        return _loglinear_cumsum(dsums, cu_seqlens, ctx.number, not ctx.later, int(ctx.later)), None, None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, weights: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, matrices, weights, cu_seqlens)
        return _loglinear_read(x, matrices, weights, None, cu_seqlens)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, weights, cu_seqlens = ctx.saved_tensors
        dx, dweights = _loglinear_read(dy, matrices.mT, weights, x, cu_seqlens)
        dmatrices = _loglinear_write(x, dy, weights, cu_seqlens, matrices.shape[0])
        dmatrices = dmatrices.unflatten(1, (matrices.shape[1], -1)).sum(2)
        return sum_heads(dx, x.shape[1]).to(x.dtype), dmatrices, dweights, None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, weights: Tensor, cu_seqlens: Tensor | None, number: int) -> Tensor:
        ctx.save_for_backward(x, y, weights, cu_seqlens)
        return _loglinear_write(x, y, weights, cu_seqlens, number)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dmatrices: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weights, cu_seqlens = ctx.saved_tensors
        dx, dweights = _loglinear_read(y, dmatrices.mT, weights, x, cu_seqlens)
        dy = _loglinear_read(x, dmatrices, weights, None, cu_seqlens)[0]
        return sum_heads(dx, x.shape[1]).to(x.dtype), sum_heads(dy, y.shape[1]).to(y.dtype), dweights, None, None


def cumsum_triton(g: Tensor, sequences: Sequences, later: bool) -> Tensor:
    sums: Tensor = apply(_Cumsum, g, sequences.cu_seqlens, sequences.number, later)
    return sums


def read_triton(x: Tensor, matrices: Tensor, weights: Tensor, sequences: Sequences) -> Tensor:
    y: Tensor = apply(_Read, x, matrices, weights.float(), sequences.cu_seqlens)
    return y


def write_triton(x: Tensor, y: Tensor, weights: Tensor, sequences: Sequences) -> Tensor:
    matrices: Tensor = apply(_Write, x, y, weights, sequences.cu_seqlens, sequences.number)
    return matrices
