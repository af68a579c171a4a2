"""RoPE in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import NVIDIA, device_function, kernel, load_tile
from linconvert.linattn.spec import RADIANS

_INTERPRETED = triton.knobs.runtime.interpret
_RADIANS = tl.constexpr(RADIANS)


@device_function
def device_cos_sin(b_position: tl.tensor, b_step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[positions, steps]. The angles lie within half a turn, where the GPU's own sine is good to 5e-7."""
    b_angle = (b_position.to(tl.int32)[:, None] * b_step[None, :]).to(tl.float32) * _RADIANS
    if NVIDIA:
        b_cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=r,r", [b_angle], tl.float32, True, 1)
        b_sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=r,r", [b_angle], tl.float32, True, 1)
    else:
        b_cos, b_sin = tl.cos(b_angle), tl.sin(b_angle)
    return b_cos, b_sin


@device_function
def rope_halves(N: tl.constexpr, D: tl.constexpr, BP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The dimensions as D / 2 pairs: their two offsets, and a mask. Pairs from N on are not rotated."""
    o_p = tl.arange(0, BP)
    if N == 0 or 2 * N == D:
        o_a, o_b = o_p, o_p + D // 2
    else:
        o_a, o_b = o_p + tl.where(o_p < N, 0, N), o_p + tl.where(o_p < N, N, D // 2)
    return o_a, o_b, o_p < D // 2


@device_function
def rope_pairs(
    steps: tl.tensor, rope_scale: tl.tensor, N: tl.constexpr, D: tl.constexpr, BP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`rope_halves`, and each pair's step and scale."""
    o_p = tl.arange(0, BP)
    o_a, o_b, m_p = rope_halves(N, D, BP)
    b_step = tl.load(steps + o_p, o_p < N, 0) if N > 0 else tl.zeros([BP], tl.int32)
    return o_a, o_b, m_p, b_step, tl.where(o_p < N, rope_scale, 1.0)


@device_function
def rotated(b_a: tl.tensor, b_b: tl.tensor, b_cos: tl.tensor, b_sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return b_a * b_cos - b_b * b_sin, b_b * b_cos + b_a * b_sin


@device_function
def load_turned(
    x: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, position: tl.tensor, steps: tl.tensor, rope_scale: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whole rows of x [rows, D] after RoPE at one position, which may be negative."""
    o_d = tl.arange(0, BD)
    b_step = tl.load(steps + o_d % N, o_d < 2 * N, 0)
    # The first half takes its partner's sine negated.
    b_cos, b_sin = device_cos_sin(position + tl.zeros([1], tl.int32), tl.where(o_d < N, -b_step, b_step))
    o_partner = o_d + tl.where(o_d < N, N, tl.where(o_d < 2 * N, -N, 0))
    b_scale = tl.where(o_d < 2 * N, rope_scale, 1.0)[None, :]
    b_x, b_partner = load_tile(x, o_row, m_row, D, o_d, D), load_tile(x, o_row, m_row, D, o_partner, D)
    return (b_x * (b_cos * b_scale) + b_partner * (b_sin * b_scale)).to(b_x.dtype)


@kernel("tokens")
def rotate_kernel(
    x: tl.tensor, out: tl.tensor, positions: tl.tensor, steps: tl.tensor,
    rope_scale: tl.tensor, direction: tl.tensor, tokens: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, N: tl.constexpr, BT: tl.constexpr, BP: tl.constexpr,
) -> None:  # fmt: skip
    o_t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    o_a, o_b, m_p, b_step, b_rope_scale = rope_pairs(steps, rope_scale, N, D, BP)
    b_cos, b_sin = device_cos_sin(tl.load(positions + o_t, o_t < tokens, 0), b_step)
    b_cos, b_sin = b_cos * b_rope_scale[None, :], b_sin * (b_rope_scale * direction)[None, :]
    m_x = (o_t < tokens)[:, None] & m_p[None, :]
    for i_h in tl.range(H, num_stages=4):
        o_x = (o_t[:, None] * H + i_h) * D
        b_a = tl.load(x + o_x + o_a[None, :], m_x, 0).to(tl.float32)
        b_b = tl.load(x + o_x + o_b[None, :], m_x, 0).to(tl.float32)
        b_a, b_b = rotated(b_a, b_b, b_cos, b_sin)
        tl.store(out + o_x + o_a[None, :], b_a, m_x)
        tl.store(out + o_x + o_b[None, :], b_b, m_x)


def launch_rotate(x: Tensor, positions: Tensor, steps: Tensor, rope_scale: float, direction: float) -> Tensor:
    """x [T, H, D] rotated forwards (direction 1) or backwards (-1)."""
    x = x.contiguous()
    (tokens, heads, size), out = x.shape, torch.empty_like(x)
    tile = 64 if _INTERPRETED else max(1, 256 // padded(size // 2)) * (4 if heads == 1 else 1)
    with on_device(x):
        rotate_kernel[(cdiv(tokens, tile),)](
            x, out, positions.contiguous(), steps, float(rope_scale), direction, tokens,
            H=heads, D=size, N=len(steps), BT=tile, BP=padded(size // 2), num_warps=2,
        )  # fmt: skip
    return out
