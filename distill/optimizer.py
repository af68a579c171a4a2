"""Adam that never synchronizes with the GPU, skips a step that is not finite, and is offloaded with its block."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

BETAS = (0.9, 0.95)
_MOMENTS = ("mean", "square", "count")
LOSS_SCALE = "loss_scale"
"""How the loss scale's key in a checkpoint ends."""
_FP16_SCALE = 2.0**12


class Rates(NamedTuple):
    """Peak learning rates."""

    mixer: float
    auxiliary: float
    lora: float

    def overridden(self, mixer: float | None, lora: float | None) -> "Rates":
        """With the rates that a recipe sets. The auxiliary rate keeps its ratio to the mixers'."""
        rates = self if lora is None else self._replace(lora=lora)
        return rates if mixer is None else rates._replace(mixer=mixer, auxiliary=mixer * self.auxiliary / self.mixer)


def loss_scale(dtype: torch.dtype) -> Tensor:
    """The factor on a loss that keeps its gradients from underflowing in `dtype`."""
    return torch.tensor(_FP16_SCALE if dtype == torch.float16 else 1.0)


class Adam:
    """Trains named float32 parameters. With `clip`, each of the three groups' gradients has at most that norm.

    `group_of` names a parameter's field of `rates`, and `damping` has a factor on that rate. Gradients stay at one
    address, as a CUDA graph needs.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        group_of: Callable[[str], str],
        rates: Rates,
        damping: Mapping[str, float],
        dtype: torch.dtype,
        clip: float | None = None,
    ) -> None:
        self.parameters, self.rates, self.damping, self.clip = dict(parameters), rates, damping, clip
        self.scale = loss_scale(dtype)
        self.gradients: list[Tensor] = []
        self._groups: dict[str, list[str]] = {}
        self.state: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            self._groups.setdefault(group_of(name), []).append(name)
            for moment, shape in zip(_MOMENTS, (parameter.shape, parameter.shape, ()), strict=True):
                self.state[f"{name}:{moment}"] = torch.zeros(shape)

    def checkpoint(self) -> dict[str, Tensor]:
        """The moments, and the loss scale under the first parameter's name: a stage may have several optimizers."""
        return self.state | {f"{next(iter(self.parameters))}:{LOSS_SCALE}": self.scale}

    def to(self, device: torch.device) -> None:
        """Move the parameters and their moments, and drop the gradients."""
        self.state = {name: tensor.to(device) for name, tensor in self.state.items()}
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
        """Update at `factor` times the peak rates, and return 1 if the step was skipped, else 0."""
        gradients = dict(zip(self.parameters, self.gradients, strict=True))
        groups = {group: [gradients[name] for name in names] for group, names in self._groups.items()}
        norms = {group: nn.utils.get_total_norm(tensors) for group, tensors in groups.items()}
        skipped = (~(torch.stack(list(norms.values())).sum() + losses.sum()).isfinite()).float()
        # Apple's fused Adam takes no flag, so there the host must look.
        on_host = skipped.device.type == "mps"
        for group, names in () if on_host and skipped.item() else self._groups.items():
            divisor = self.scale if self.clip is None else self.scale.maximum(norms[group] / self.clip)
            torch._foreach_div_(groups[group], divisor)
            for damping in dict.fromkeys(self.damping[name] for name in names):
                alike = [name for name in names if self.damping[name] == damping]
                self._update(alike, factor * damping * getattr(self.rates, group), None if on_host else skipped)
        # In fp16, a scale that is too large is the usual cause.
        self.scale.div_(1 + 3 * skipped).clamp_(min=1)
        return skipped

    def _update(self, names: list[str], rate: float, skipped: Tensor | None) -> None:
        parameters: list[Any] = [self.parameters[name] for name in names]
        means, squares, counts = ([self.state[f"{name}:{moment}"] for name in names] for moment in _MOMENTS)
        adam(
            *(parameters, [parameter.grad for parameter in parameters], means, squares, [], counts),
            fused=True,
            found_inf=skipped,
            lr=rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
