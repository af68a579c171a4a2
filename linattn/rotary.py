"""RoPE with whole-number phases.

A full turn is 2**32, so position * step wraps to the exact angle. Scores then depend on distance alone at any
position, where float32 angles are off by a twentieth of a radian after a million tokens.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .backend import apply, use_triton
from .spec import Rotation

RADIANS = 2 * math.pi / 2**32


def _phase_steps(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor([(round(f / RADIANS) + 2**31) % 2**32 - 2**31 for f in frequencies], device=device).int()


_stored_phase_steps = cache(torch.inference_mode(False)(_phase_steps))


def phase_steps(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    """[n] int32: the phase that each frequency gains with a token."""
    return (
        _phase_steps(frequencies, device) if torch.compiler.is_compiling() else _stored_phase_steps(frequencies, device)
    )


def cos_sin(positions: Tensor, steps: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    """gain * cos and gain * sin of each position's angles: [*positions.shape, n] in float32."""
    angles = (positions.int().unsqueeze(-1) * steps).float() * RADIANS
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if gain == 1 else (cos * gain, sin * gain)


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns dimensions i and i + n of x [..., D] by the angles [..., n]."""
    n = cos.shape[-1]
    a, b, rest = x.split([n, n, x.shape[-1] - 2 * n], -1)
    return torch.cat([torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin), rest], -1).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, steps: Tensor, gain: float) -> Tensor:
        from .rotary_kernels import launch_rotate

        ctx.launch = lambda x, direction: launch_rotate(x, positions, steps, gain, direction)
        return launch_rotate(x, positions, steps, gain, 1.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.launch(gradient, -1.0), None, None, None


def rotate(x: Tensor, positions: Tensor, rotation: Rotation, backend: str = "auto") -> Tensor:
    """x [T, H, D] after RoPE at `positions`, which are [T] or, head by head, [T, H]."""
    if not rotation.frequencies:
        return x
    if positions.dim() == 2:
        return rotate(x.reshape(-1, 1, x.shape[-1]), positions.flatten(), rotation, backend).view(x.shape)
    steps = phase_steps(rotation.frequencies, x.device)
    if not torch.compiler.is_compiling() and use_triton(backend, x.device, x.dtype):
        rotated: Tensor = apply(_Rotate, x, positions, steps, rotation.gain)
        return rotated
    return turn(x, *cos_sin(positions.unsqueeze(1), steps, rotation.gain))
