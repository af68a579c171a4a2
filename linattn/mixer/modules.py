"""The mixer's learned functions of queries and keys.

Its modules hold bare parameters, not `nn.Linear`, so that quantisers and LoRA's "all-linear" leave them alone. A
parameter that belongs to heads has the KV head as its first dimension. Each is read only in its own module's
`forward`, around which offloading brings it to the device.

What a mixer reads from the layer's input: each token's gates and its priority.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from linconvert.linattn.common.backend import HAS_TRITON, use_triton, wide, without_autocast
from linconvert.linattn.spec import Spec

if HAS_TRITON:
    from linconvert.linattn.mixer.kernels.features import launch_features
    from linconvert.linattn.mixer.kernels.gates import launch_gates, launch_priority
    from linconvert.linattn.mixer.kernels.merge import launch_merge


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32))


class Features(nn.Module):
    """strength * [softmax(xA + b), softmax(-xA - b)], with A and b for each head."""

    def __init__(self, spec: Spec, heads: int, group: int) -> None:
        super().__init__()
        self.weight = parameter(heads, group, spec.head_size, spec.feature_size // 2)
        self.bias = parameter(heads, group, 1, spec.feature_size // 2)

    def forward(self, x: Tensor, strength: Tensor | None, backend: str) -> Tensor:
        """[T, heads * group, features] from x [T, heads * group, head size] and strength [T, heads * group]."""
        weight, bias = self.weight.flatten(0, 1), self.bias.flatten(0, 1)
        if use_triton(backend, x.device, x.dtype):
            return launch_features(x, weight, bias, strength)
        z = torch.baddbmm(bias.to(x.dtype), x.transpose(0, 1), weight.to(x.dtype)).transpose(0, 1)
        both = torch.stack([z, -z], 2).softmax(-1).flatten(2)
        return both if strength is None else both * strength.unsqueeze(-1).to(x.dtype)


class KeyDecay(nn.Module):
    """Each feature's multiple of a token's log decay: a function of the key, so that the cache need not hold it."""

    def __init__(self, spec: Spec, heads: int, least_decay: float) -> None:
        super().__init__()
        self.gain, self.limit, self.least_decay = spec.gate_gain, spec.level_limit, least_decay
        self.weight = parameter(heads, spec.head_size, spec.feature_size)
        self.bias = parameter(heads, spec.feature_size)

    def forward(self, keys: Tensor, g: Tensor) -> Tensor:
        """[T, H, features] from keys [T, H, D] and g [T, H]."""
        own = self.bias + self.gain * wide(torch.einsum("thd,hdf->thf", keys, self.weight.to(keys.dtype)))
        return (g.unsqueeze(-1) * own.clamp(-self.limit, self.limit).exp()).clamp_max(-self.least_decay)


class Merge(nn.Module):
    """exact + sigmoid(a) * (total / mass - exact), or just exact while the state is empty.

    a = c0 log(mass) + c1 lse + c2 + gate + gain u.q. Some heads have queries and scores in the hundreds, where one step
    of training would saturate the sigmoid, so q is shrunk to a root mean square of 1 and lse is clamped.
    """

    START = (0.3, 0.0, -3.0)

    def __init__(self, spec: Spec, heads: int) -> None:
        super().__init__()
        self.spec = spec
        self.coefficients = parameter(heads, spec.group, 3)
        self.query_weight = parameter(heads, spec.group, spec.head_size)

    def forward(
        self,
        q: Tensor,
        exact: Tensor,
        total: Tensor,
        mass: Tensor,
        lse: Tensor,
        gate: Tensor,
        positions: Tensor,
        backend: str,
    ) -> Tensor:
        """q, exact and total are [T, Hq, D]; mass, lse and gate are [T, Hq]; positions is [T]."""
        spec, c, u = self.spec, self.coefficients.flatten(0, 1), self.query_weight.flatten(0, 1)
        if use_triton(backend, q.device, q.dtype):
            return launch_merge(q, exact, total, mass, lse, gate, c, u, positions, spec)
        (c0, c1, c2), mass, asking = c.to(mass.dtype).unbind(-1), mass + spec.mass_floor, wide(q)
        asked = (asking * u).sum(-1) * (asking * asking).mean(-1).clamp_min(1).rsqrt()
        a = (gate + c2).addcmul(c0, mass.log()).addcmul(c1, lse.clamp(-spec.lse_limit, spec.lse_limit))
        share = a.add(asked, alpha=spec.gate_gain).sigmoid() * (positions >= spec.sinks + spec.window).unsqueeze(1)
        return torch.lerp(wide(exact), total / mass.unsqueeze(-1), share.unsqueeze(-1)).to(q.dtype)


class GateValues(NamedTuple):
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

    def forward(self, x: Tensor, positions: Tensor, backend: str) -> GateValues:
        """From x [T, hidden] and positions [T]."""
        spec = self.spec
        if _fused(x, backend):
            return GateValues(*launch_gates(x, self.weight, self.bias, positions, spec, self.levels, self.least_decay))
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
        return GateValues(
            token, query[..., 0], scales.clamp(-spec.level_limit, spec.level_limit).exp() if self.levels else scales
        )


class RetentionScore(nn.Module):
    """How much each KV head wants to hold a token: a small MLP of the layer's input, plus a bonus for being recent."""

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
            weights: list[Tensor] = [self.hidden_weight, self.hidden_bias, self.weight, self.ageing]
            return launch_priority(x, weights, positions, self.slope)
        with without_autocast(x):
            hidden = silu(linear(x, self.hidden_weight.to(x.dtype)).float() + self.hidden_bias)
            return linear(hidden, self.weight.float()) + positions.unsqueeze(-1) * (
                self.slope * self.ageing.float().exp()
            )
