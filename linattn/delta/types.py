"""The tensors of one call of the gated delta rule."""

from typing import NamedTuple

from torch import Tensor

from linconvert.linattn.common.checks import Heads

L2NORM_EPSILON = 1e-6
"""q and k are divided by sqrt(sum of squares + this), as in the engines that run Gated DeltaNet."""


class DeltaInputs(NamedTuple):
    """Everything that takes a gradient. `state` [N, H, K, V] is the initial one."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor | None

    @property
    def heads(self) -> Heads:
        return Heads.of(self.q, self.k, self.v)
