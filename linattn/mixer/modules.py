"""The mixer's learned parts: feature maps, gates, the retention score, and the merge of its two branches.

Its modules hold bare parameters, not `nn.Linear`, so that quantisers and LoRA's "all-linear" leave them alone. A
parameter that belongs to heads has the KV head as its first dimension. Offloading brings it to the device around its
own module's `forward`, so an offloaded mixer reads it only there.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import linear, silu, softplus

from linconvert.linattn.common.backend import HAS_TRITON, use_triton, wide, without_autocast
from linconvert.linattn.spec import Spec

if HAS_TRITON:
    from linconvert.linattn.mixer.kernels.features import launch_features
    from linconvert.linattn.mixer.kernels.gates import launch_gates, launch_priority
    from linconvert.linattn.mixer.kernels.merge import launch_merge


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32))


def _zero_before(first: int, positions: Tensor, x: Tensor) -> Tensor:
    """x [T, ...], with zeros for the tokens whose position [T] is below `first`. In decoding there is rarely one."""
    if positions.is_cpu and not torch.compiler.is_compiling() and min(positions.tolist(), default=0) >= first:
        return x
    return x * (positions >= first).view(-1, *[1] * (x.dim() - 1))


class Features(nn.Module):
    """Hedgehog's feature map for each head, times the input gate: beta * [softmax(xA + b), softmax(-xA - b)]."""

    def __init__(self, spec: Spec, heads: int, group: int) -> None:
        super().__init__()
        self.weight = parameter(heads, group, spec.head_size, spec.feature_size // 2)
        self.bias = parameter(heads, group, 1, spec.feature_size // 2)

    def forward(self, x: Tensor, beta: Tensor | None, backend: str) -> Tensor:
        """[T, heads * group, features] from x [T, heads * group, head size] and beta [T, heads * group]."""
        weight, bias = self.weight.flatten(0, 1), self.bias.flatten(0, 1)
        if use_triton(backend, x.device, x.dtype):
            return launch_features(x, weight, bias, beta)
        z = torch.baddbmm(bias.to(x.dtype), x.transpose(0, 1), weight.to(x.dtype)).transpose(0, 1)
        both = torch.stack([z, -z], 2).softmax(-1).flatten(2)
        return both if beta is None else both * beta.unsqueeze(-1).to(x.dtype)


class KeyDecay(nn.Module):
    """Each feature's multiple of a token's log decay: a function of the key, so that the cache need not hold it."""

    def __init__(self, spec: Spec, heads: int, min_decay: float) -> None:
        super().__init__()
        self.gain, self.limit, self.min_decay = spec.gate_gain, spec.level_limit, min_decay
        self.weight = parameter(heads, spec.head_size, spec.feature_size)
        self.bias = parameter(heads, spec.feature_size)

    def forward(self, keys: Tensor, g: Tensor) -> Tensor:
        """[T, H, features] from keys [T, H, D] and g [T, H]."""
        own = self.bias + self.gain * wide(torch.einsum("thd,hdf->thf", keys, self.weight.to(keys.dtype)))
        return (g.unsqueeze(-1) * own.clamp(-self.limit, self.limit).exp()).clamp_max(-self.min_decay)


class Merge(nn.Module):
    """exact + sigmoid(a) * (numerator / normalizer - exact), or just exact while the state is empty.

    `exact` is the output of the sparse softmax branch, and `lse` its log-sum-exp.

    a = c0 log(normalizer) + c1 lse + c2 + gate + gain u.q. Some heads have queries and scores in the hundreds, where
    one step of training would saturate the sigmoid, so q is shrunk to a root mean square of 1 and lse is clamped.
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
        numerator: Tensor,
        normalizer: Tensor,
        lse: Tensor,
        gate: Tensor,
        positions: Tensor,
        backend: str,
    ) -> Tensor:
        """q, exact and numerator are [T, Hq, D]; normalizer, lse and gate are [T, Hq]; positions is [T]."""
        spec, c, u = self.spec, self.coefficients.flatten(0, 1), self.query_weight.flatten(0, 1)
        if use_triton(backend, q.device, q.dtype):
            return launch_merge(q, exact, numerator, normalizer, lse, gate, c, u, positions, spec)
        (c0, c1, c2), normalizer, query = c.to(normalizer.dtype).unbind(-1), normalizer + spec.mass_floor, wide(q)
        root = q.shape[-1] ** 0.5
        a = (gate + c2).addcmul(c0, normalizer.log()).addcmul(c1, lse.clamp(-spec.lse_limit, spec.lse_limit))
        a = a.addcdiv((query * u).sum(-1), vector_norm(query, dim=-1).clamp_min(root), value=spec.gate_gain * root)
        mixing_weight = _zero_before(spec.sinks + spec.window, positions, a.sigmoid())
        return torch.lerp(wide(exact), numerator / normalizer.unsqueeze(-1), mixing_weight.unsqueeze(-1)).to(q.dtype)


class GateValues(NamedTuple):
    token: Tensor
    """[T, H, 2]: the log decay and input gate with which the token will enter the state."""
    merge: Tensor
    """[T, Hq]: the query's term in the merge's logit."""
    levels: Tensor
    """[T, Hq, levels]: the query's level scales. A gated mixer has none."""

    @classmethod
    def unused(cls, k: Tensor) -> "GateValues":
        """For keys [T, H, D] that enter no state: the window's kernels still store two gates with each."""
        token = k.new_zeros(*k.shape[:2], 2, dtype=torch.float32)
        return cls(token, token[:, :0, 0], token[:, :0, :0])


def _fused(x: Tensor, backend: str) -> bool:
    """The fused gate kernels have no backward pass: only inference is bound by the overhead of their launches."""
    return not torch.is_grad_enabled() and use_triton(backend, x.device, x.dtype)


class Gates(nn.Module):
    """From e = gain * W x + b. Per KV head: decay and input gate, then each query head's merge and levels."""

    def __init__(self, spec: Spec, heads: int, min_decay: float) -> None:
        super().__init__()
        self.spec, self.min_decay = spec, min_decay
        self.levels = spec.levels if spec.kind == "loglinear" else 0
        self.weight = parameter(heads, 2 + spec.group * (1 + self.levels), spec.hidden_size)
        self.bias = parameter(heads, 2 + spec.group * (1 + self.levels))

    def forward(self, x: Tensor, positions: Tensor, backend: str) -> GateValues:
        """From x [T, hidden] and positions [T]."""
        spec, weight, bias = self.spec, self.weight, self.bias
        if _fused(x, backend):
            return GateValues(*launch_gates(x, weight, bias, positions, spec, self.levels, self.min_decay))
        tokens, (heads, width) = x.shape[0], bias.shape
        e = wide(linear(x, weight.flatten(0, 1).to(x.dtype))).view(tokens, heads, width)
        decay, beta, query = torch.add(bias, e, alpha=spec.gate_gain).split_with_sizes([1, 1, width - 2], -1)
        if spec.decay == "constant":
            decay = bias[:, :1].to(decay.dtype).expand_as(decay)
        g = torch.zeros_like(decay) if spec.decay == "none" else softplus(decay - spec.decay_offset).neg()
        beta = (torch.tanh(beta / spec.strength_limit) * spec.strength_limit).exp()
        token = torch.cat([g - self.min_decay if self.min_decay else g, _zero_before(spec.sinks, positions, beta)], -1)
        query = query.reshape(tokens, -1, 1 + self.levels)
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
