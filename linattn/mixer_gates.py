"""What a mixer reads from the layer's input: each token's gates and its priority."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from .backend import use_triton, without_autocast
from .mixer_parts import parameter, wide
from .spec import Spec


class Gated(NamedTuple):
    token: Tensor
    """[T, H, 2]: the log decay and write strength with which the token will enter the state."""
    merge: Tensor
    """[T, Hq]: the query's term in the merge's logit."""
    levels: Tensor
    """[T, Hq, levels]: the query's level scales. A gated mixer has none."""


def _fused(x: Tensor, backend: str) -> bool:
    """These kernels have no backward pass: their tensors are small, and only inference is short of launches."""
    return not torch.is_grad_enabled() and use_triton(backend, x.device, x.dtype)


class Gates(nn.Module):
    """From e = gain * W x + b. Per KV head: decay and write strength, then each query head's merge and levels."""

    def __init__(self, spec: Spec, heads: int, least_decay: float) -> None:
        super().__init__()
        self.spec, self.least_decay = spec, least_decay
        self.levels = spec.levels if spec.kind == "loglinear" else 0
        self.weight = parameter(heads, 2 + spec.group * (1 + self.levels), spec.hidden_size)
        self.bias = parameter(heads, 2 + spec.group * (1 + self.levels))

    def forward(self, x: Tensor, positions: Tensor, backend: str) -> Gated:
        """From x [T, hidden] and positions [T]."""
        spec = self.spec
        if _fused(x, backend):
            from .mixer_gates_kernels import launch_gates

            return Gated(*launch_gates(x, self.weight, self.bias, positions, spec, self.levels, self.least_decay))
        e = wide(linear(x, self.weight.flatten(0, 1).to(x.dtype))).view(len(x), *self.bias.shape)
        e = torch.add(self.bias, e, alpha=spec.gate_gain)
        decay, strength, query = e.split([1, 1, e.shape[-1] - 2], -1)
        if spec.decay == "constant":
            decay = self.bias[:, :1].to(e.dtype).expand_as(decay)
        rate = torch.zeros_like(decay) if spec.decay == "none" else softplus(decay - spec.decay_offset)
        strength = (spec.strength_limit * torch.tanh(strength / spec.strength_limit)).exp()
        token = torch.cat([-self.least_decay - rate, strength * (positions >= spec.sinks).view(-1, 1, 1)], -1)
        query = query.reshape(len(x), -1, 1 + self.levels)
        scales = query[..., 1:]
        return Gated(
            token, query[..., 0], scales.clamp(-spec.level_limit, spec.level_limit).exp() if self.levels else scales
        )


class Priority(nn.Module):
    """How much each KV head wants to hold a token: a small MLP of the layer's input, plus a bonus for being recent."""

    SHARED = ("hidden_weight", "hidden_bias")

    def __init__(self, spec: Spec, heads: int) -> None:
        super().__init__()
        self.slope = spec.priority_slope
        self.hidden_weight = parameter(spec.priority_width, spec.hidden_size)
        self.hidden_bias = parameter(spec.priority_width)
        self.weight = parameter(heads, spec.priority_width)
        self.ageing = parameter(heads)
        """The logarithm of each head's multiple of the slope."""

    def forward(self, x: Tensor, positions: Tensor, backend: str = "torch") -> Tensor:
        """[..., heads] in float32, from x [..., hidden] and positions [...]."""
        if _fused(x, backend):
            from .mixer_gates_kernels import launch_priority

            weights: list[Tensor] = [self.hidden_weight, self.hidden_bias, self.weight, self.ageing]
            return launch_priority(x, weights, positions, self.slope)
        with without_autocast(x):
            hidden = silu(linear(x, self.hidden_weight.to(x.dtype)).float() + self.hidden_bias)
            return linear(hidden, self.weight.float()) + positions.unsqueeze(-1) * (
                self.slope * self.ageing.float().exp()
            )
