"""Adam and Muon, which never synchronize with the GPU, skip a step that is not finite, and move with their block."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from linconvert.distill.muon import muon
from linconvert.methods.base import Preconditioner, Rates

BETAS = (0.9, 0.95)
LOSS_SCALE = "loss_scale"
"""How the loss scale's key in a checkpoint ends."""
MUON_BATCH = 2**27
"""The most weights in one batch of Muon, unless a single matrix has more."""
_MOMENTS = ("mean", "square", "count")
_FP16_SCALE = 2.0**12


def loss_scale(dtype: torch.dtype) -> Tensor:
    """The factor on a loss that keeps its gradients from underflowing in `dtype`."""
    return torch.tensor(_FP16_SCALE if dtype == torch.float16 else 1.0)


class Optimizer:
    """Trains named float32 parameters. With `clip`, each group's gradients have at most that norm.

    `group_of` names a parameter's field of `rates`. Gradients stay at one address, as a CUDA graph needs.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        group_of: Callable[[str], str],
        rates: Rates,
        preconditioners: Mapping[str, Preconditioner],
        dtype: torch.dtype,
        clip: float | None = None,
    ) -> None:
        self.parameters, self.rates, self.clip = dict(parameters), rates, clip
        self.scale = loss_scale(dtype)
        self.gradients: list[Tensor] = []
        self._factors = {name: preconditioners[name].scale for name in parameters}
        self._whitening = {name: p for name in parameters if (p := preconditioners[name].whitening) is not None}
        self._muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self._groups: dict[str, list[str]] = {}
        self.state: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            self._groups.setdefault(group := group_of(name), []).append(name)
            for moment in _MOMENTS[:1] if group == "matrix" else _MOMENTS:
                self.state[f"{name}:{moment}"] = torch.zeros(() if moment == "count" else parameter.shape)

    def checkpoint(self) -> dict[str, Tensor]:
        """The moments, and the loss scale under the first parameter's name: a stage may have several optimizers."""
        return self.state | {f"{next(iter(self.parameters))}:{LOSS_SCALE}": self.scale}

    def to(self, device: torch.device) -> None:
        """Moves the parameters and their moments, and drops the gradients."""
        self.state = {name: tensor.to(device) for name, tensor in self.state.items()}
        # A layer's projections share one matrix, and must go on sharing it.
        moved = {matrix: matrix.to(device, self._muon_dtype) for matrix in set(self._whitening.values())}
        self._whitening = {name: moved[matrix] for name, matrix in self._whitening.items()}
        self.scale, self.gradients = self.scale.to(device), []
        for parameter in self.parameters.values():
            parameter.grad = None
            parameter.data = parameter.data.to(device)

    def zero(self) -> None:
        if self.gradients:
            torch._foreach_zero_(self.gradients)
            return
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            self.gradients.append(parameter.grad)

    @torch.no_grad()
    def step(self, factor: float, losses: Tensor) -> Tensor:
        """Updates at `factor` times the peak rates. Returns 1 if the step was skipped, else 0."""
        gradients = dict(zip(self.parameters, self.gradients, strict=True))
        groups = {group: [gradients[name] for name in names] for group, names in self._groups.items()}
        norms = {group: nn.utils.get_total_norm(tensors) for group, tensors in groups.items()}
        skipped = (~(torch.stack(list(norms.values())).sum() + losses.sum()).isfinite()).float()
        # Apple's fused Adam takes no flag, so there the host must look.
        on_host = skipped.device.type == "mps"
        for group, names in () if on_host and skipped.item() else self._groups.items():
            divisor = self.scale if self.clip is None else self.scale.maximum(norms[group] / self.clip)
            torch._foreach_div_(groups[group], divisor)
            rate = factor * getattr(self.rates, group)
            if group == "matrix":
                self._step_muon(names, rate, skipped)
            else:
                self._step_adam(names, rate, None if on_host else skipped)
        # In fp16, a scale that is too large is the usual cause.
        self.scale.div_(1 + 3 * skipped).clamp_(min=1)
        return skipped

    def _step_adam(self, names: list[str], rate: float, skipped: Tensor | None) -> None:
        for factor, batch in _grouped(names, self._factors.__getitem__).items():
            parameters: list[Any] = [self.parameters[name] for name in batch]
            means, squares, counts = ([self.state[f"{name}:{moment}"] for name in batch] for moment in _MOMENTS)
            adam(
                *(parameters, [parameter.grad for parameter in parameters], means, squares, [], counts),
                fused=True,
                found_inf=skipped,
                lr=rate * factor,
                beta1=BETAS[0],
                beta2=BETAS[1],
                eps=1e-8,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )

    def _step_muon(self, names: list[str], rate: float, skipped: Tensor) -> None:
        """The same matrix of all layers is one batch, so that a small model's step takes few launches."""
        alike = _grouped(names, lambda name: (self.parameters[name].shape, name in self._whitening))
        for (shape, whitened), same in alike.items():
            size = max(1, MUON_BATCH // shape.numel())
            for batch in (same[first : first + size] for first in range(0, len(same), size)):
                weights: list[Any] = [self.parameters[name] for name in batch]
                muon(
                    weights,
                    [weight.grad for weight in weights],
                    [self.state[f"{name}:mean"] for name in batch],
                    [rate * self._factors[name] for name in batch],
                    torch.stack([self._whitening[name] for name in batch]) if whitened else None,
                    skipped,
                    self._muon_dtype,
                )


def _grouped(names: list[str], key: Callable[[str], Any]) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups
