"""The tensors of one call of gated attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.common.checks import Heads, check_tensor


class Inputs(NamedTuple):
    """Everything that takes a gradient. `state` [N, H, K, V] and the normalizer `z` [N, H, K] are initial values."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    gk: Tensor | None
    gv: Tensor | None
    g_gamma: Tensor | None
    state: Tensor | None
    z: Tensor | None

    @property
    def heads(self) -> Heads:
        return Heads.of(self.q, self.k, self.v)

    def check_decays(self, heads: int, layout: str) -> None:
        """`layout` names the dimensions in front of the heads."""
        q, shape = self.q, (*tuple(self.q.shape)[:-2], heads)
        check_tensor("g", self.g, shape, f"{layout}, heads", q)
        if self.gk is not None or self.gv is not None:
            check_tensor("gk", self.gk, (*shape, q.shape[-1]), f"{layout}, heads, K", q)
            check_tensor("gv", self.gv, (*shape, self.v.shape[-1]), f"{layout}, heads, V", q)
        check_tensor("g_gamma", self.g_gamma, (heads,), "heads", q)

    def key_decay(self, dtype: torch.dtype) -> Tensor:
        """g + g_gamma + gk, as [..., H, K] with gk and as [..., H, 1] without."""
        total = self.q.new_zeros(*self.q.shape[:-2], self.heads.state, dtype=dtype) if self.g is None else self.g
        total = total.to(dtype)
        total = (total if self.g_gamma is None else total + self.g_gamma.to(dtype)).unsqueeze(-1)
        return total if self.gk is None else total + self.gk.to(dtype)


class Outputs(NamedTuple):
    """`denom` [B, T, Hout] is q . z, the output for v = 1. `state` and `z` are final values."""

    o: Tensor
    denom: Tensor | None
    state: Tensor | None
    z: Tensor | None


SCHEDULES = ("auto", "fused", "split", "parallel")
