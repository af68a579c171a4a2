"""RoPE in torch."""

from functools import cache

import torch
from torch import Tensor

from linconvert.linattn.spec import RADIANS, Rotation


def _phase_steps(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor([(round(f / RADIANS) + 2**31) % 2**32 - 2**31 for f in frequencies], device=device).int()


_stored_phase_steps = cache(torch.inference_mode(False)(_phase_steps))


def phase_steps(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    """[n] int32: the phase that each frequency gains with a token."""
    return (_phase_steps if torch.compiler.is_compiling() else _stored_phase_steps)(frequencies, device)


def cos_sin(positions: Tensor, steps: Tensor, rope_scale: float) -> tuple[Tensor, Tensor]:
    """rope_scale * cos and rope_scale * sin of each position's angles: [*positions.shape, n] in float32."""
    angles = (positions.int().unsqueeze(-1) * steps).float() * RADIANS
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if rope_scale == 1 else (cos * rope_scale, sin * rope_scale)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates dimensions i and i + n of x [..., D] by the angles [..., n]."""
    n = cos.shape[-1]
    a, b, rest = x.split([n, n, x.shape[-1] - 2 * n], -1)
    return torch.cat([torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin), rest], -1).to(x.dtype)


def deinterleave(x: Tensor, rotation: Rotation) -> Tensor:
    """Moves the pairs (2i, 2i + 1) of x [..., D] to (i, i + n), if `rotation` is interleaved. q . k stays the same."""
    if not rotation.interleaved:
        return x
    width = 2 * len(rotation.frequencies)
    return torch.cat([x[..., 0:width:2], x[..., 1:width:2], x[..., width:]], -1)
