"""The mixer's learned pieces.

They hold bare parameters, not `nn.Linear`, so that quantisers and LoRA's "all-linear" leave them alone. A parameter
that belongs to heads has the KV head as its first dimension. Each is read only in its own module's `forward`, around
which offloading brings it to the device.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from .spec import Spec


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32))


def wide(x: Tensor) -> Tensor:
    """x in float32, or in float64 if it is already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Gates(nn.Module):
    """gain * W x + b. Per KV head: decay and write strength, then each query head's merge gate and level scales."""

    def __init__(self, spec: Spec, heads: int) -> None:
        super().__init__()
        self.gain, self.query_heads = spec.gate_gain, heads * spec.group
        count = 2 + spec.group * (1 + spec.levels * (spec.kind == "loglinear"))
        self.weight = parameter(heads, count, spec.hidden_size)
        self.bias = parameter(heads, count)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of each token of x [T, hidden] as a key [T, H, 2], and as a query [T, Hq, 1 + levels]."""
        logits = wide(linear(x, self.weight.flatten(0, 1).to(x.dtype))).unflatten(1, self.bias.shape)
        logits = torch.add(self.bias, logits, alpha=self.gain)
        return logits[..., :2], logits[..., 2:].reshape(len(x), self.query_heads, -1)


class Decay(nn.Module):
    """The logarithm of the share of the state that outlives a token: -softplus(logit - offset)."""

    def __init__(self, spec: Spec, heads: int, reach: int | None) -> None:
        super().__init__()
        self.spec = spec
        self.least = spec.reach_decay / max(reach - spec.window, 1) if reach else 0.0
        if spec.decay == "key":
            # Computed from the key when it leaves the window, so that the cache need not hold a decay per feature.
            self.weight = parameter(heads, spec.head_size, spec.feature_size)
            self.bias = parameter(heads, spec.feature_size)
        elif spec.decay == "constant":
            self.bias = parameter(heads)

    def _log(self, logit: Tensor) -> Tensor:
        return -self.least - softplus(logit - self.spec.decay_offset)

    def forward(self, keys: Tensor, logit: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """g [T, H] and gk [T, H, features], from keys [T, H, D] and the decay's logit [T, H]."""
        match self.spec.decay:
            case "scalar":
                return self._log(logit), None
            case "constant":
                return self._log(self.bias.to(logit.dtype)).expand_as(logit), None
            case "key":
                own = wide(torch.einsum("thd,hdf->thf", keys, self.weight.to(keys.dtype)))
                return None, self._log(logit.unsqueeze(-1) + self.spec.gate_gain * own + self.bias)
        needed = self.least or self.spec.kind == "loglinear"
        return (torch.full_like(logit, -self.least) if needed else None), None


class Priority(nn.Module):
    """How much each KV head wants to hold a token: a small MLP of the layer's input, plus a bonus for being recent."""

    SHARED = ("hidden_weight", "hidden_bias")

    def __init__(self, spec: Spec, heads: int) -> None:
        super().__init__()
        self.slope = spec.priority_slope
        self.hidden_weight = parameter(spec.priority_width, spec.hidden_size)
        self.hidden_bias = parameter(spec.priority_width)
        self.weight = parameter(heads, spec.priority_width)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """[..., heads] in float32, from x [..., hidden] and positions [...]."""
        with torch.autocast(x.device.type, enabled=False):
            hidden = silu(linear(x, self.hidden_weight.to(x.dtype)).float() + self.hidden_bias.float())
            return torch.add(linear(hidden, self.weight.float()), positions.unsqueeze(-1), alpha=self.slope)


class Features(nn.Module):
    """[softmax(xA + b), softmax(-xA - b)], with A and b for each head."""

    def __init__(self, spec: Spec, heads: int, group: int) -> None:
        super().__init__()
        self.weight = parameter(heads, group, spec.head_size, spec.feature_size // 2)
        self.bias = parameter(heads, group, 1, spec.feature_size // 2)

    def forward(self, x: Tensor) -> Tensor:
        """[T, heads * group, features] from x [T, heads * group, head size]."""
        weight, bias = (p.flatten(0, 1).to(x.dtype) for p in (self.weight, self.bias))
        z = torch.baddbmm(bias, x.transpose(0, 1), weight).transpose(0, 1)
        return torch.stack([z, -z], 2).softmax(-1).flatten(2)


class Merge(nn.Module):
    """Weighs the state's answer against the exact part's, for each query head."""

    START = (0.3, 0.0, -3.0)

    def __init__(self, spec: Spec, heads: int) -> None:
        super().__init__()
        self.gain = spec.gate_gain
        self.coefficients = parameter(heads, spec.group, 3)
        self.query_weight = parameter(heads, spec.group, spec.head_size)

    def forward(self, q: Tensor, mass: Tensor, lse: Tensor, gate: Tensor) -> Tensor:
        """The state's share, sigmoid(c0 log(mass) + c1 lse + c2 + gate + gain u.q), as [T, Hq]; q is [T, Hq, D]."""
        c0, c1, c2 = self.coefficients.flatten(0, 1).to(mass.dtype).unbind(-1)
        asked = (q * self.query_weight.flatten(0, 1).to(q.dtype)).sum(-1, dtype=mass.dtype)
        return (gate + c2).addcmul(c0, mass.log()).addcmul(c1, lse).add(asked, alpha=self.gain).sigmoid()
