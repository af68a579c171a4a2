"""What swapping, distillation, evaluation and the model card ask about a kind of layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, final

import numpy as np
import torch
from torch import Tensor

from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.spec import Spec

LONGEST_TRAINING_TEXT = 8192


class ParameterGroup(NamedTuple):
    rate: Literal["mixer", "auxiliary", "matrix"] = "mixer"
    """Which of a stage's learning rates the weight takes. "matrix" trains with Muon, and the others with Adam.

    Gradients are clipped by these groups too.
    """
    damped_by: Literal["inputs", "heads"] | None = None
    """What the weight multiplies: the layer's input, or queries and keys. Where those are large, it learns slower."""


class Preconditioner(NamedTuple):
    """How the optimizer shapes one weight's updates."""

    scale: float = 1.0
    """A factor on the learning rate."""
    whitening: Tensor | None = None
    """For a "matrix": P [inputs, inputs], which whitens the weight's inputs. Steps are taken in those coordinates."""


class TeacherSample(NamedTuple):
    """What one of the teacher's attention modules took and gave on a few sequences."""

    x: Tensor
    """[B, T, hidden]"""
    q: Tensor
    """[B, T, heads, D], before RoPE; and so are k and v."""
    k: Tensor
    v: Tensor
    output: Tensor
    """[B, T, hidden]"""


class Rates(NamedTuple):
    """Peak learning rates, by parameter group. "matrix" trains with Muon, and the others with Adam."""

    mixer: float
    auxiliary: float
    lora: float
    matrix: float

    def overridden(self, mixer: float | None, lora: float | None) -> "Rates":
        """With the rates that a recipe sets. The auxiliary and matrix rates keep their ratios to the mixers'."""
        ratio = 1.0 if mixer is None else mixer / self.mixer
        return Rates(
            ratio * self.mixer, ratio * self.auxiliary, self.lora if lora is None else lora, ratio * self.matrix
        )


class TrainingDefaults(NamedTuple):
    """How a kind of layer trains where the recipe is silent. The first five hold on a GPU only."""

    tokens: int = 4_000_000
    step_tokens: int = 4096
    seq_len: int = LONGEST_TRAINING_TEXT
    layerwise_share: float = 0.4
    short_steps: bool = False
    """Whether some end-to-end steps take many short sequences, unless the recipe sets `lengths`."""
    keep_layers: float = 0.0
    """The fraction of the layers that `distill` chooses to keep."""
    adapts_mlp: bool = False
    """Whether the end-to-end stage also trains LoRA on the MLPs."""
    hard_per_fact: float = 2 / 3
    """Sequences with hard look-ups for each one with needles, as far as plain text leaves room."""
    noise_share: float = 0.0
    end_to_end_rates: Rates = Rates(mixer=2e-3, auxiliary=2e-3, lora=5e-4, matrix=1e-4)


class AuxiliaryLoss(NamedTuple):
    """A loss for weights that get no gradient from the mixer's output."""

    prepare: Callable[[Spec, Tensor, np.random.Generator], tuple[Tensor, ...]]
    """Tensors for one sequence, made on the host from its tokens' loss weights [T]. T decides their shapes."""
    compute: Callable[[Any, Tensor, list[Tensor], tuple[Tensor, ...]], Tensor]
    """The loss [B] from the mixer, its input [B, T, hidden], the teacher's q, k and v, and the prepared tensors."""


class Budgets(NamedTuple):
    """The sizes of cache among which `distill` chooses for each KV head. No weight's shape may depend on them."""

    variants: tuple[Spec, ...]
    """Each gives all heads one size, and the sizes rise. A mixer computes a variant once that is its `spec`."""
    choose: Callable[[Tensor], Spec]
    """The student's spec, from what each variant costs in KL [heads, variants], for every layer's mixed heads."""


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
    training: ClassVar[TrainingDefaults] = TrainingDefaults()

    def configure(self, teacher: Spec, settings: Mapping[str, Any]) -> Spec:
        """The student's spec, from one that describes its `teacher`. A ValueError names a setting that cannot be."""
        return replace(teacher, kind=self.name, options=dict(settings))

    def initialize(self, mixer: SequenceMixer, teacher: Callable[[str], Tensor], generator: torch.Generator) -> None:
        """Sets the weights at the swap. `teacher` reads those of the replaced attention, such as "v_proj.weight"."""
        mixer.reset_parameters(generator)

    def calibration_sequences(self, spec: Spec, fitting: int) -> int:
        """How many sequences `calibrate` sees. With none, it is not called.

        `fitting` of them have no more tokens than the longest training sequence.
        """
        return 0

    def calibrate(self, mixer: SequenceMixer, sample: TeacherSample) -> dict[str, Preconditioner]:
        """Runs before all training, resumed or not. It may fit an untrained mixer to the teacher's activations.

        Returns preconditioners for weights, by their names within the mixer.
        """
        return {}

    def advice(self, spec: Spec) -> str | None:
        """What `swap` should tell a user who has chosen a poor shape."""
        return None

    def parameter_group(self, name: str) -> ParameterGroup:
        """For a weight, by its name within the mixer."""
        return ParameterGroup()

    def auxiliary_loss(self, spec: Spec) -> AuxiliaryLoss | None:
        return None

    def budgets_or_cause(self, spec: Spec, length: int) -> Budgets | str | None:
        """What `--budgets learned` may choose from, on texts of `length` tokens.

        If there is no choice: a clause that says why, or None where nobody would expect one.
        """
        return None

    @final
    def budgets(self, spec: Spec, length: int) -> Budgets | None:
        """`budgets_or_cause`, with None for a cause."""
        found = self.budgets_or_cause(spec, length)
        return found if isinstance(found, Budgets) else None

    def describe_budgets(self, spec: Spec) -> str | None:
        """A line about the budgets in `spec`, or None if none have been chosen."""
        return None

    def exact_length(self, spec: Spec) -> int:
        """The longest text on which the untrained student equals its teacher."""
        return 0

    def cached_tokens(self, spec: Spec) -> int:
        """The tokens whose keys and values a head stores, on average. Training texts must be longer."""
        return 0

    def for_self_check(self, spec: Spec, length: int) -> Spec:
        """A variant of `spec` that must equal the teacher on `length` tokens.

        With every head kept, it still shows whether the teacher's RoPE, scale and softcap were read rightly.
        """
        return spec.keeping(dict.fromkeys(range(len(spec.layers)), tuple(range(spec.kv_heads))))

    def eager_bytes(self, spec: Spec) -> int:
        """What the torch path saves for its backward pass beyond the kernels', for each token and query head."""
        return 32 * spec.head_size

    def kernel_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """What the kernels save for their backward pass beyond a usual mixer's, for each token and query head."""
        return 0

    def ablations(self, spec: Spec) -> Mapping[str, Ablation]:
        """By their keys in the evaluation report."""
        return {}

    def describe(self, spec: Spec) -> Description:
        rows = [(name, str(value)) for name, value in spec.options.items()]
        return Description(f"Softmax is replaced by {self.title}.", rows)
