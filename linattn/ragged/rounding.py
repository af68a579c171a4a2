"""A token's two forms in a prefill: as it is within the window, and rounded beyond it."""

from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, apply
from linconvert.linattn.exact.types import Tokens
from linconvert.linattn.ragged.eager import dequantize_torch
from linconvert.linattn.ragged.types import Codes, Quantization
from linconvert.linattn.rotary import rotate
from linconvert.linattn.rotary.eager import phase_steps
from linconvert.linattn.spec import Rotation

if HAS_TRITON:
    from linconvert.linattn.ragged.kernels.prefill import launch_near_and_far
    from linconvert.linattn.rotary.kernels import launch_rotate


def near_and_far(
    tokens: Tokens, positions: Tensor, stored: Codes, quantization: Quantization | None,
    sinks: int, rotation: Rotation, with_unrotated: bool, triton: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Keys after RoPE and values [2 * rows, H, D]: all rows as they are, then all as seen from beyond the window.

    If asked, also the far keys before RoPE. `positions` is [rows] or [rows, H]. Gradients pass straight through.
    """
    if quantization is not None and triton:
        options = stored, quantization, sinks, rotation, with_unrotated
        result: tuple[Tensor, Tensor, Tensor | None] = apply(_NearAndFar, *tokens[:2], positions, *options)
        return result
    if quantization is None:
        keys, values = stored.codes.unbind(2)
    else:
        is_rounded = (tokens.position >= sinks).unsqueeze(-1)
        pairs = zip(tokens[:2], dequantize_torch(stored, quantization).unbind(2), strict=True)
        keys, values = (apply(_StraightThrough, x, rounded, is_rounded) for x, rounded in pairs)
    both = rotate(torch.cat([tokens.keys, keys]), torch.cat([positions] * 2), rotation, "triton" if triton else "torch")
    return both, torch.cat([tokens.values, values]), keys if with_unrotated else None


class _StraightThrough(torch.autograd.Function):
    """Takes the value of `rounded` where `is_rounded`, and gives x the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Tensor, is_rounded: Tensor) -> Tensor:
        return torch.where(is_rounded, rounded.to(x.dtype), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class _NearAndFar(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, keys: Tensor, values: Tensor, positions: Tensor, stored: Codes, quantization: Quantization,
        sinks: int, rotation: Rotation, with_unrotated: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
        steps, by_head = phase_steps(rotation.frequencies, keys.device), positions.view(len(keys), -1)
        ctx.rope = positions.flatten(), steps, rotation.gain
        return launch_near_and_far(
            keys,
            values,
            by_head.expand(keys.shape[:2]),
            stored,
            quantization,
            sinks,
            steps,
            rotation.gain,
            with_unrotated,
        )

    @staticmethod
    def backward(ctx: Any, d_keys: Tensor, d_values: Tensor, d_unrotated: Tensor | None) -> tuple[Tensor | None, ...]:
        (positions, steps, gain), dk, dv = ctx.rope, torch.add(*d_keys.chunk(2)), torch.add(*d_values.chunk(2))
        dk = launch_rotate(dk.reshape(len(positions), -1, dk.shape[-1]), positions, steps, gain, -1.0).view(dk.shape)
        return dk if d_unrotated is None else dk + d_unrotated, dv, *[None] * 6
