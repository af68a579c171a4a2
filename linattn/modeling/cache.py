"""The student's side of a transformers `Cache`: for each layer, the mixer's memory and the kept heads' keys."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from linconvert.linattn.memory import allocate, slot_bytes
from linconvert.linattn.mixer import cache_layout, mixer_class
from linconvert.linattn.mixer.softmax import KeptTokens, Span
from linconvert.linattn.spec import Spec


class CacheLayer(CacheLayerMixin):
    """Row i of the batch has slot i. Tensors are made on first use, and then only updated in place."""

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
        # Only the first layer counts. These are tensors, so that a captured or compiled step can advance them.
        self.columns: Tensor | None = None
        """[]: the columns of input so far, padding included."""
        self.seen: Tensor | None = None
        """[rows]: each row's real tokens so far."""

    def counters(self, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """`columns` and `seen`."""
        if self.columns is None or self.seen is None:
            self.columns = _static(torch.zeros((), dtype=torch.long, device=device))
            self.seen = _static(torch.zeros(rows, dtype=torch.long, device=device))
            self.is_initialized = True
        if len(self.seen) != rows:
            raise ValueError(f"the cache holds {len(self.seen)} rows, but the input has {rows}")
        return self.columns, self.seen

    def memory_for(self, rows: int, dtype: torch.dtype, device: torch.device) -> Any:
        if self.memory is None:
            self._store(allocate(cache_layout(self.spec, self.layer, dtype), rows, device))
        return self.memory

    def _store(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = {name: _static(tensor) for name, tensor in tensors.items()}
        self.memory = mixer_class(self.spec).cache_view(self.tensors)

    def get_seq_length(self) -> int:
        return 0 if self.columns is None else int(self.columns)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        for counter in (self.columns, self.seen):
            if counter is not None:
                counter.zero_()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_rows(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_rows(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_rows(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.seen is not None:
            self.seen = _static(change(self.seen))
        if self.memory is not None:
            self._store({name: change(tensor) for name, tensor in self.tensors.items()})
        if self.kept is not None and self.kept.store is not None:
            self.kept.store = _static(change(self.kept.store))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove < 0 or 0 < tokens_to_remove < self.get_seq_length():
            raise ValueError(
                "a linear-attention cache cannot be cropped, since its state cannot take tokens back. Assisted "
                "decoding needs that and is not supported; to return to a prompt, keep a copy.deepcopy of its cache."
            )

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> NoReturn:
        self.update(key_states, value_states)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache belongs to a linear-attention model, and softmax attention cannot continue it")


class StudentCache(Cache):
    """With `max_length`, kept heads get all their room at once, so that `torch.compile` sees fixed shapes."""

    def __init__(self, spec: Spec, max_length: int | None = None) -> None:
        super().__init__(layers=[CacheLayer(spec, i, max_length) for i in range(len(spec.layers))])


def adopt(cache: Cache, spec: Spec) -> CacheLayer:
    """Makes an empty cache of any class the student's, in place. Returns the layer that counts."""
    if not cache.layers or not isinstance(cache.layers[0], CacheLayer):
        if cache.get_seq_length() > 0:
            raise ValueError("this cache was filled by another model: start from an empty one")
        max_length = cache.get_max_length() if cache.is_compileable else None
        cache.layers = StudentCache(spec, max_length).layers
    first = cache.layers[0]
    assert isinstance(first, CacheLayer)
    return first


def _static(tensor: Tensor) -> Tensor:
    # Without the mark, torch.compile leaves a step that mutates this tensor out of its CUDA graph.
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def cache_bytes(spec: Spec, length: int, dtype: torch.dtype) -> int:
    """What the student holds for one sequence of `length` tokens."""
    mixers = sum(slot_bytes(cache_layout(spec, i, dtype)) for i in range(len(spec.layers)))
    kept = sum(len(layer.kept) * min(length, Span.of(spec, i).size) for i, layer in enumerate(spec.layers))
    return mixers + kept * 2 * spec.head_size * dtype.itemsize


def teacher_cache_bytes(spec: Spec, length: int, dtype: torch.dtype) -> int:
    """What the teacher holds for one sequence of `length` tokens."""
    tokens = sum(min(length, layer.reach or length) for layer in spec.layers)
    return tokens * spec.kv_heads * 2 * spec.head_size * dtype.itemsize
