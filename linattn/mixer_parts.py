"""The mixer's learned functions of queries and keys.

Its modules hold bare parameters, not `nn.Linear`, so that quantisers and LoRA's "all-linear" leave them alone. A
parameter that belongs to heads has the KV head as its first dimension. Each is read only in its own module's
`forward`, around which offloading brings it to the device.
"""

import torch
from torch import Tensor, nn

from .backend import use_triton
from .spec import Spec


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32))


def wide(x: Tensor) -> Tensor:
    """x in float32, or in float64 if it is already."""
    return x if x.element_size() >= 4 else x.float()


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
            from .mixer_features_kernels import features

            return features(x, weight, bias, strength)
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
            from .mixer_merge_kernels import merge

            return merge(q, exact, total, mass, lse, gate, c, u, positions, spec)
        (c0, c1, c2), mass, asking = c.to(mass.dtype).unbind(-1), mass + spec.mass_floor, wide(q)
        asked = (asking * u).sum(-1) * (asking * asking).mean(-1).clamp_min(1).rsqrt()
        a = (gate + c2).addcmul(c0, mass.log()).addcmul(c1, lse.clamp(-spec.lse_limit, spec.lse_limit))
        share = a.add(asked, alpha=spec.gate_gain).sigmoid() * (positions >= spec.sinks + spec.window).unsqueeze(1)
        return torch.lerp(wide(exact), total / mass.unsqueeze(-1), share.unsqueeze(-1)).to(q.dtype)
