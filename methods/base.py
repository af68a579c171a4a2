"""What swapping, distillation, evaluation and the model card ask about a kind of layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.spec import Spec

LONGEST_TRAINING_TEXT = 8192


class ParameterGroup(NamedTuple):
    rate: Literal["mixer", "auxiliary"] = "mixer"
    """Which of a stage's learning rates the weight takes. Gradients are clipped by these groups too."""
    damped_by: Literal["inputs", "heads"] | None = None
    """What the weight multiplies: the layer's input, or queries and keys. Where those are large, it learns slower."""


class AuxiliaryLoss(NamedTuple):
    """A loss for weights that get no gradient from the mixer's output."""

    prepare: Callable[[Spec, Tensor, np.random.Generator], tuple[Tensor, ...]]
    """Tensors for one sequence, made on the host from its tokens' loss weights [T]. T decides their shapes."""
    compute: Callable[[Any, Tensor, list[Tensor], tuple[Tensor, ...]], Tensor]
    """The loss [B] from the mixer, its input [B, T, hidden], the teacher's q, k and v, and the prepared tensors."""


class Ablation(NamedTuple):
    """The student with a part switched off, which the report shows beside the whole."""

    switch: Callable[[Any, bool], None]
    """Turns the part on or off in a mixer."""
    cache: tuple[str, ...]
    """The tensors of the cache layout that only this part needs."""


class Description(NamedTuple):
    """A section of the model card."""

    summary: str
    rows: list[tuple[str, str]]


@dataclass(frozen=True)
class Method:
    """The defaults suit a mixer that holds no tokens and has no loss of its own. Subclasses override what differs."""

    name: str
    """The value of --to, and the kind under which the mixer is registered."""
    title: str
    """As in "converted to gated linear attention"."""
    options: tuple[str, ...] = ()
    """The recipe keys that shape the layer. Another method's keys are refused."""
    remedy: str = "more --keep-layers"
    """What a report suggests when the student falls short: the flag that buys quality with cache."""

    def configure(self, teacher: Spec, settings: Mapping[str, Any]) -> Spec:
        """The student's spec, from one that describes its `teacher`. A ValueError names a setting that cannot be."""
        return replace(teacher, kind=self.name, options=dict(settings))

    def initialize(self, mixer: SequenceMixer, teacher: Callable[[str], Tensor], generator: torch.Generator) -> None:
        """Sets the weights at the swap. `teacher` reads those of the replaced attention, such as "v_proj.weight"."""
        mixer.reset_parameters(generator)

    def parameter_group(self, name: str) -> ParameterGroup:
        """For a weight, by its name within the mixer."""
        return ParameterGroup()

    def auxiliary_loss(self, spec: Spec) -> AuxiliaryLoss | None:
        return None

    def exact_length(self, spec: Spec) -> int:
        """The longest text on which the untrained student equals its teacher."""
        return 0

    def cached_tokens(self, spec: Spec) -> int:
        """The tokens whose keys and values the mixer stores. A layer that slides over no more than these is kept."""
        return 0

    def for_self_check(self, spec: Spec, length: int) -> Spec:
        """A variant of `spec` that must equal the teacher on `length` tokens.

        With every head kept, it still shows whether the teacher's RoPE, scale and softcap were read rightly.
        """
        return spec.keeping(dict.fromkeys(range(len(spec.layers)), tuple(range(spec.kv_heads))))

    def eager_bytes(self, spec: Spec) -> int:
        """What the torch path saves for its backward pass beyond the kernels', for each token and query head."""
        return 32 * spec.head_size

    def ablations(self) -> Mapping[str, Ablation]:
        """By their keys in the evaluation report."""
        return {}

    def describe(self, spec: Spec) -> Description:
        rows = [(name, str(value)) for name, value in spec.options.items()]
        return Description(f"Softmax is replaced by {self.title}.", rows)
