"""The interface of every layer that replaces softmax attention, and the table of their kinds."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from linconvert.linattn.batch import Batch
from linconvert.linattn.memory import CacheLayout
from linconvert.linattn.spec import Spec


class SequenceMixer(nn.Module):
    """One layer's mixing of tokens, with a cache of fixed size. transformers and the engines know only this class.

    Weights are stored under the attention module's `mixer`.
    """

    replaces: ClassVar[Literal["softmax", "attention"]] = "softmax"
    """What of the teacher's layer the mixer takes over.

    "softmax": the teacher's projections stay. The mixer gets q [T, Hq, D] and k, v [T, H, D] before RoPE, for the heads
    that are not kept, and returns [T, Hq, D].
    "attention": the mixer has its own projections. q, k and v are None, and it returns [T, hidden].
    """
    float32_weights: ClassVar[tuple[str, ...]] = ("",)
    """Prefixes of the weights that are stored and loaded in float32. The others take the model's dtype."""
    shared_weights: ClassVar[tuple[str, ...]] = ()
    """The weights that all heads share. Every other weight's first dimension is the KV head."""

    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.layer, self.backend = layer, "auto"
        self.follow(spec)

    def follow(self, spec: Spec) -> None:
        """Changes to a spec with the same weights, such as one with other budgets."""
        self.spec = spec

    @classmethod
    def cache_layout(cls, spec: Spec, layer: int, dtype: torch.dtype) -> CacheLayout:
        """The tensors that one sequence's cache needs in a model that runs in `dtype`."""
        raise NotImplementedError

    @classmethod
    def cache_view(cls, tensors: dict[str, Tensor]) -> Any:
        """What `forward` and `step` take as `memory`, from tensors [slots, ...] of the layout.

        The tensors start uninitialised. Each is contiguous within a slot, but slots may lie any distance apart.
        """
        return tensors

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Sets the untrained weights."""
        raise NotImplementedError

    def forward(self, x: Tensor, q: Any, k: Any, v: Any, batch: Batch, memory: Any = None) -> Tensor:
        """Prefill or training, on the layer's input x [T, hidden]: the packed sequences of `batch`.

        With `memory`, each sequence continues from its slot, and updates it in place. At position 0 the slot's contents
        are ignored.

        Some teachers put terms in the softmax that are not past tokens: learned sinks, or the rest of an image. There,
        a mixer that replaces "softmax" gets them as the keyword `extra`, an `Attended`, both here and in `step`.
        """
        raise NotImplementedError

    def step(self, x: Tensor, q: Any, k: Any, v: Any, memory: Any, slots: Tensor, positions: Tensor) -> Tensor:
        """Decodes one token at `positions` [N] for each of `slots` [N]. A token with a negative slot is skipped.

        On a GPU it must not wait for the device, since it is captured in CUDA graphs. It needs no gradient.
        """
        raise NotImplementedError

    def copied_tokens(self, batch: Batch | None = None) -> int:
        """The cached tokens that `forward` copies for each head and sequence of `batch`, or of any batch at most."""
        return 0

    def narrowed(self, spec: Spec) -> Self:
        """A copy without the heads that `spec` keeps and this mixer's own spec does not."""
        covered = self.spec.mixed_heads(self.layer)
        remaining = [covered.index(head) for head in spec.mixed_heads(self.layer)]
        narrow = type(self)(spec, self.layer).to(next(self.parameters()).device)
        narrow.backend = self.backend
        weights = self.state_dict().items()
        narrow.load_state_dict({name: w if name in self.shared_weights else w[remaining] for name, w in weights})
        return narrow


MixerClass = TypeVar("MixerClass", bound=type[SequenceMixer])
_MIXERS: dict[str, type[SequenceMixer]] = {}


def register_mixer(*kinds: str) -> Callable[[MixerClass], MixerClass]:
    """Decorates the class that runs every `Spec` of these `kinds`."""

    def register(mixer: MixerClass) -> MixerClass:
        _MIXERS.update(dict.fromkeys(kinds, mixer))
        return mixer

    return register


def mixer_class(spec: Spec) -> type[SequenceMixer]:
    if spec.kind not in _MIXERS:
        raise ValueError(f"kind must be {' or '.join(_MIXERS)}, not {spec.kind!r}")
    return _MIXERS[spec.kind]


def make_mixer(spec: Spec, layer: int) -> SequenceMixer | None:
    """The untrained mixer of `layer`, or None if the layer keeps all its heads."""
    return mixer_class(spec)(spec, layer) if spec.mixed_heads(layer) else None


def cache_layout(spec: Spec, layer: int, dtype: torch.dtype) -> CacheLayout:
    """The cache of `layer`'s mixer. It is empty if the layer keeps all its heads."""
    return mixer_class(spec).cache_layout(spec, layer, dtype) if spec.mixed_heads(layer) else {}
