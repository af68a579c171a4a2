"""RoPE with integer phases.

A full turn is 2**32, so position * step wraps to the exact angle. Scores then depend on distance alone at any
position, where float32 angles are off by a twentieth of a radian after a million tokens.
"""

from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, apply, use_triton
from linconvert.linattn.rotary.eager import apply_rope, cos_sin, phase_steps
from linconvert.linattn.spec import Rotation

if HAS_TRITON:
    from linconvert.linattn.rotary.kernels import launch_rotate


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, steps: Tensor, rope_scale: float) -> Tensor:
        ctx.launch = lambda x, direction: launch_rotate(x, positions, steps, rope_scale, direction)
        return launch_rotate(x, positions, steps, rope_scale, 1.0)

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
    return apply_rope(x, *cos_sin(positions.unsqueeze(1), steps, rotation.gain))
