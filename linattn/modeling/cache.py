"""The student's side of a transformers `Cache`: for each layer, the mixer's tensors and the kept heads' keys."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.memory import allocate, slot_bytes
from linconvert.linattn.mixer import cache_layout, mixer_class
from linconvert.linattn.mixer.softmax import KeptTokens, Span
from linconvert.linattn.spec import Layer, Spec

MAX_ROLLBACK = 256
"""How many of the tokens since the last `crop` a recording cache can always take back."""
_ROLLBACK_MARGIN = 32
"""How much further than that it can go. A draft with a tokenizer of its own reaches back past its last `crop`."""


class LayerInputs(NamedTuple):
    """An attention module's input x [B, T, hidden], and its q, k, v [B, T, heads, D] before RoPE.

    A mixer with projections of its own gets only x.
    """

    x: Tensor
    q: Any = None
    k: Any = None
    v: Any = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "LayerInputs":
        return LayerInputs._make([None if tensor is None else change(tensor) for tensor in self])


Replay = Callable[[LayerInputs, AttentionMetadata, "CacheLayer"], None]
"""Writes tokens to a layer's cache."""


class CacheLayer(CacheLayerMixin):
    """Sequence i of the batch has slot i. Tensors are made on first use, and then only updated in place."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, spec: Spec, layer: int, max_length: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.spec, self.layer = spec, layer
        self.tensors: dict[str, Tensor] = {}
        """The mixer's cache, as its layout names it."""
        self.memory: Any = None
        """The mixer's own view of those tensors."""
        self.kept = KeptTokens(Span.of(spec, layer), max_length) if spec.layers[layer].kept else None
        self.is_compileable = self.kept is None or max_length is not None
        self.record_past = False
        self.history: History | None = None
        # Only the first layer has these. The counts are tensors, so that a captured or compiled step can advance them.
        self.length: Tensor | None = None
        """[]: the length of the input so far, padding included."""
        self.seen: Tensor | None = None
        """[B]: each sequence's real tokens so far."""
        self.rope_shifted = False
        """Whether M-RoPE's positions have departed from the tokens' own."""
        self.graphed_prefill: Any = None
        """The `GraphedPrefill` for the next call, which takes it away."""

    def counters(self, batch_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """`length` and `seen`."""
        if self.length is None or self.seen is None:
            self.length = _static(torch.zeros((), dtype=torch.long, device=device))
            self.seen = _static(torch.zeros(batch_size, dtype=torch.long, device=device))
            self.is_initialized = True
        if len(self.seen) != batch_size:
            raise ValueError(f"the cache has a batch size of {len(self.seen)}, but the input has {batch_size}")
        return self.length, self.seen

    def memory_for(self, inputs: LayerInputs) -> Any:
        """The mixer's view of its cache, which is allocated on first use."""
        if self.memory is None:
            like = inputs.x if inputs.v is None else inputs.v
            self.set_tensors(allocate(cache_layout(self.spec, self.layer, like.dtype), len(like), like.device))
        return self.memory

    def set_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = {name: _static(tensor) for name, tensor in tensors.items()}
        self.memory = mixer_class(self.spec).cache_view(self.tensors)

    def get_seq_length(self) -> int:
        return 0 if self.length is None else int(self.length)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.leave_inference_mode()
        self.history, self.rope_shifted = None, False
        for counter in (self.length, self.seen):
            if counter is not None:
                counter.zero_()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_batch(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batch(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        self.history = None
        self._replace_tensors(change)

    def _replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        """Replaces each tensor that has a batch dimension."""
        if self.seen is not None:
            self.seen = _static(change(self.seen))
        if self.memory is not None:
            self.set_tensors({name: change(tensor) for name, tensor in self.tensors.items()})
        if self.kept is not None and self.kept.store is not None:
            self.kept.store = _static(change(self.kept.store))

    def leave_inference_mode(self) -> None:
        """Copies the tensors that were made under `torch.inference_mode()`: outside it they cannot be updated."""
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return
        tensors = (self.length, self.seen, self.kept.store if self.kept else None, *self.tensors.values())
        if any(tensor is not None and tensor.is_inference() for tensor in tensors):
            self.length = None if self.length is None else _static(self.length.clone())
            self._replace_tensors(torch.clone)
        if self.history is not None:
            self.history.snapshot.leave_inference_mode()

    def activate_past_recording(self, **_: Any) -> None:
        """Lets `crop` take back the tokens that follow. Assisted decoding calls this."""
        self.record_past = self.is_croppable = True

    def record(self, inputs: LayerInputs, metadata: AttentionMetadata, replay: Replay) -> None:
        """Notes tokens that are about to be written."""
        if self.history is None:
            self.history = History(copy.deepcopy(self), metadata, replay)
        self.history.append(inputs, metadata)

    def crop(self, tokens_to_remove: int) -> None:
        """crop(-n) takes back the last n tokens."""
        count = -int(tokens_to_remove)
        if count < 0:  # transformers' deprecated spelling: the length to keep.
            if -count < self.get_seq_length():
                raise ValueError("this cache cannot be cropped to a length: crop(-n) takes back n tokens")
            return
        recorded = 0 if self.history is None else self.history.length
        if count > recorded and self.length is not None:
            raise ValueError(
                f"this cache cannot be cropped by {count} tokens. A linear-attention state takes back only the last "
                f"{MAX_ROLLBACK} tokens or so, and only after cache.activate_past_recording(). To return to a prompt, "
                "keep a copy.deepcopy of its cache."
            )
        if self.history is not None:
            self.leave_inference_mode()
            removed = self.history.rewind(self, count)
            if self.length is not None and self.seen is not None:
                self.length -= count
                self.seen -= removed.to(self.seen.device)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> NoReturn:
        self.update(key_states, value_states)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache belongs to a linear-attention model, and softmax attention cannot continue it")


class History:
    """A snapshot of a layer's cache, and the layer's inputs since then.

    A state cannot subtract a token. So tokens are taken back by restoring the snapshot and replaying those that stay,
    which works for any mixer.
    """

    def __init__(self, snapshot: CacheLayer, metadata: AttentionMetadata, replay: Replay) -> None:
        self.snapshot, self.replay = snapshot, replay
        self.seen = torch.zeros_like(metadata.positions[:, 0]) if metadata.starts is None else metadata.starts
        """[B]: the real tokens in the snapshot."""
        self.inputs: LayerInputs | None = None
        self.real = self.seen.new_zeros(len(self.seen), 0, dtype=torch.bool)
        """[B, length]: False where the recorded input is padding."""

    @property
    def length(self) -> int:
        return self.real.shape[1]

    def append(self, inputs: LayerInputs, metadata: AttentionMetadata) -> None:
        real = torch.ones_like(metadata.positions, dtype=torch.bool) if metadata.real is None else metadata.real
        self.real, inputs = torch.cat([self.real, real], 1), inputs.map(Tensor.detach)
        if self.inputs is not None:
            pairs = zip(self.inputs, inputs, strict=True)
            inputs = LayerInputs._make(None if new is None else torch.cat([old, new], 1) for old, new in pairs)
        self.inputs = inputs
        self._trim(MAX_ROLLBACK + _ROLLBACK_MARGIN)

    def rewind(self, layer: CacheLayer, count: int) -> Tensor:
        """Takes the last `count` tokens out of `layer`. Returns how many of them were real, [B]."""
        removed = self.real[:, self.length - count :].sum(1)
        self._narrow(slice(self.length - count))
        self._trim(_ROLLBACK_MARGIN)
        if count:
            # An empty snapshot has no tensors, and at position 0 the layer's own are ignored.
            for name, tensor in self.snapshot.tensors.items():
                layer.tensors[name].copy_(tensor)
            if layer.kept is not None and self.snapshot.kept is not None and self.snapshot.kept.store is not None:
                layer.kept.store = _static(self.snapshot.kept.store.clone())
            self._write(layer, self.length)
        return removed

    def _trim(self, length: int) -> None:
        """Once there are twice as many, moves all but the last `length` tokens into the snapshot."""
        if self.length > 2 * length:
            count = self.length - length
            self._write(self.snapshot, count)
            self.seen = self.seen + self.real[:, :count].sum(1)
            self._narrow(slice(count, None))

    @torch.no_grad()
    def _write(self, layer: CacheLayer, count: int) -> None:
        if count and self.inputs is not None:
            metadata = AttentionMetadata.read(self.real[:, :count], None, self.seen)
            self.replay(self.inputs.map(lambda tensor: tensor[:, :count]), metadata, layer)

    def _narrow(self, part: slice) -> None:
        # Copies, since a view would keep a whole prompt's activations alive.
        self.real = self.real[:, part]
        self.inputs = self.inputs and self.inputs.map(lambda tensor: tensor[:, part].clone())


class StudentCache(Cache):
    """The cache of the student `spec`.

    Args:
        max_length: if given, kept heads get all their room at once, so that `torch.compile` sees fixed shapes.
        config: needed for a hybrid teacher, whose recurrent layers keep transformers' own cache layers.
    """

    def __init__(self, spec: Spec, max_length: int | None = None, config: Any = None) -> None:
        layers: list[Any] = [CacheLayer(spec, i, max_length) for i in range(len(spec.layers))]
        if config is not None and is_hybrid(spec, config):
            ours, theirs = iter(layers), DynamicCache(config=config).layers
            layers = [next(ours) if isinstance(layer, CacheLayerMixin) else layer for layer in theirs]
        super().__init__(layers=layers)


def is_hybrid(spec: Spec, config: Any) -> bool:
    """Whether some blocks of the teacher have no softmax attention."""
    return len(getattr(config.get_text_config(), "layer_types", None) or ()) > len(spec.layers)


def student_layers(cache: Cache) -> list[CacheLayer]:
    """One for each of `Spec.layers`. The first one has the counters."""
    return [layer for layer in cache.layers if isinstance(layer, CacheLayer)]


def adopt(cache: Cache, spec: Spec, config: Any) -> None:
    """Makes an empty cache of any class the student's, in place. The student's own is made ready to continue."""
    if not student_layers(cache):
        if cache.get_seq_length() > 0:
            raise ValueError("this cache was filled by another model: start from an empty one")
        max_length = cache.get_max_length() if cache.is_compileable else None
        cache.layers = StudentCache(spec, max_length, config).layers
    for layer in student_layers(cache):
        layer.leave_inference_mode()


def _static(tensor: Tensor) -> Tensor:
    # Without the mark, torch.compile leaves a step that mutates this tensor out of its CUDA graph.
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def cache_bytes(spec: Spec, length: int, dtype: torch.dtype) -> int:
    """What the student's attention layers hold for one sequence of `length` tokens."""
    mixers = sum(slot_bytes(cache_layout(spec, i, dtype)) for i in range(len(spec.layers)))
    kept = sum(
        min(length, Span.of(spec, i).size) * _token_size(spec, layer) * len(layer.kept) // spec.kv_heads
        for i, layer in enumerate(spec.layers)
    )
    return mixers + kept * dtype.itemsize


def teacher_cache_bytes(spec: Spec, length: int, dtype: torch.dtype) -> int:
    """What the teacher's attention layers hold for one sequence of `length` tokens."""
    cached = ((x.reach or length, x.latent_size or _token_size(spec, x)) for x in spec.layers if not x.shared_kv)
    return sum(min(length, tokens) * size for tokens, size in cached) * dtype.itemsize


def _token_size(spec: Spec, layer: Layer) -> int:
    """The elements of one token's keys and values, over all heads."""
    return 2 * (layer.kv_heads or spec.kv_heads) * (layer.head_size or spec.head_size)
