"""What every serving engine needs: a batch of requests, a mixer's cache in pages of bytes, and a layer's heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from linconvert.linattn.batch import Batch
from linconvert.linattn.exact.types import Attended
from linconvert.linattn.mixer import SequenceMixer, cache_layout, make_mixer, mixer_class
from linconvert.linattn.rotary.eager import deinterleave
from linconvert.linattn.spec import Spec

ALIGNMENT = 128
"""Every tensor of a page starts at a multiple of this many bytes, so that kernels can load whole cache lines."""
PROMPTS_AT_ONCE = 64
"""Prefill works on a copy of each prompt's page, so its memory is bounded by taking no more prompts than this."""
COPIED_AT_ONCE = 42_000
"""Nor more of their `copied_tokens` than this."""
_KEY_COPIES = 16
"""About how many tensors as large as its keys a prefill has at its peak."""


@dataclass(frozen=True)
class Requests:
    """The requests of one forward pass. Those with a single new token come first, then the prompts."""

    slots: Tensor
    """[decodes]: the slot of each request with one new token, and -1 in the rows that pad a CUDA graph."""
    positions: Tensor
    """[decodes]"""
    prompts: Batch | None
    lengths: Sequence[int] = ()
    """Each prompt's new tokens, on the host. Without them, all prompts are mixed at once."""
    _groups: dict[int, list[Batch]] = field(default_factory=dict, init=False, repr=False)
    """By their size. Layers share them, and so their index tables."""

    def mix(
        self,
        mixer: SequenceMixer,
        memory: Any,
        x: Tensor,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        """Writes the mixer's output for x [T, hidden] and q, k, v [T, heads, D] to `out`, and updates the slots.

        Tokens beyond the last request's are padding, and get zeros. `sinks` [Hq] are the teacher's learned ones.
        """

        def options(rows: slice) -> dict[str, Any]:
            if sinks is None:
                return {}
            shape = out[rows].shape
            return {"extra": Attended(out.new_zeros(()).expand(shape), sinks.float().expand(shape[:2]))}

        def inputs(rows: slice) -> tuple[Tensor, Any, Any, Any]:
            if q is None or k is None or v is None:
                return x[rows], None, None, None
            return x[rows], q[rows], k[rows], v[rows]

        rows = slice(0, len(self.slots))
        if rows.stop:
            out[rows] = mixer.step(*inputs(rows), memory, self.slots, self.positions, **options(rows))
        for batch in self._groups_for(mixer):
            rows = slice(rows.stop, rows.stop + batch.tokens)
            out[rows] = mixer(*inputs(rows), batch, memory, **options(rows))
        if rows.stop < len(out):
            out[rows.stop :] = 0

    def _groups_for(self, mixer: SequenceMixer) -> list[Batch]:
        if (prompts := self.prompts) is None:
            return []
        if len(self.lengths) <= (size := _prompts_at_once(mixer, prompts)):
            return [prompts]
        if size not in self._groups:
            self._groups[size] = self._split(prompts, size)
        return self._groups[size]

    def _split(self, prompts: Batch, size: int) -> list[Batch]:
        groups = []
        for first in range(0, len(self.lengths), size):
            own = slice(first, first + size)
            offsets, lengths = prompts.offsets[first : own.stop + 1], self.lengths[own]
            starts, slots = None if prompts.starts is None else prompts.before[own].clone(), prompts.places[own].clone()
            groups.append(Batch(offsets - offsets[0], sum(lengths), max(lengths), starts, slots, prompts.end))
        return groups


def _prompts_at_once(mixer: SequenceMixer, prompts: Batch | None = None) -> int:
    """The size of a group of these `prompts`, or of long ones that continue."""
    return max(1, min(PROMPTS_AT_ONCE, COPIED_AT_ONCE // max(mixer.copied_tokens(prompts), 1)))


def prefill_bytes(spec: Spec, tokens: int, dtype: torch.dtype) -> int:
    """An estimate of what a mixer needs beside the cache, in a pass of at most that many `tokens`."""
    return _KEY_COPIES * (tokens + COPIED_AT_ONCE) * spec.kv_heads * spec.head_size * dtype.itemsize


def served_mixer(spec: Spec, layer: int, dtype: torch.dtype) -> SequenceMixer | None:
    """The mixer of `layer`, if it has one, ready to be loaded: its weights have the dtypes of a model in `dtype`."""
    if (mixer := make_mixer(spec, layer)) is None:
        return None
    for name, weight in mixer.named_parameters():
        weight.data = weight.data.to(torch.float32 if name.startswith(mixer.float32_weights) else dtype)
    return mixer.requires_grad_(False)


def decodes_in_graphs(spec: Spec) -> bool:
    """Whether a CUDA graph can capture every mixer's step. One without kernels reads slots on the host."""
    with torch.device("meta"):
        mixers = [make_mixer(spec, layer) for layer in range(len(spec.layers))]
    return all(mixer is None or mixer.backend != "torch" for mixer in mixers)


def profile(mixer: SequenceMixer, x: Tensor, q: Tensor | None, k: Tensor | None, v: Tensor | None, out: Tensor) -> None:
    """`Requests.mix` at its largest, on scratch pages, for an engine that measures memory before it has a cache.

    That is one long prompt beside as many short ones as are mixed at once. The inputs may hold anything.
    """
    short = min(_prompts_at_once(mixer), len(x)) - 1
    lengths = [*[1] * short, len(x) - short]
    pages = x.new_zeros(1, page_bytes(mixer.spec, mixer.layer, x.dtype), dtype=torch.uint8)
    zeros = x.new_zeros(len(lengths), dtype=torch.long)
    offsets = torch.tensor([0, *accumulate(lengths)], device=x.device)
    requests = Requests(zeros[:0], zeros[:0], Batch(offsets, len(x), lengths[-1], zeros, zeros))
    q, k, v = (None if heads is None else torch.zeros_like(heads) for heads in (q, k, v))
    requests.mix(mixer, memory_in(pages, mixer.spec, mixer.layer, x.dtype), torch.zeros_like(x), q, k, v, out)


def _spans(spec: Spec, layer: int, dtype: torch.dtype) -> tuple[dict[str, slice], int]:
    """Each tensor's bytes in a page, and the size of the page."""
    spans, start = {}, 0
    for name, (shape, kind) in cache_layout(spec, layer, dtype).items():
        size = math.prod(shape) * kind.itemsize
        spans[name] = slice(start, start + size)
        start += math.ceil(size / ALIGNMENT) * ALIGNMENT
    return spans, start


def page_bytes(spec: Spec, layer: int, dtype: torch.dtype) -> int:
    """The size of one request's cache in the mixer of `layer`."""
    return _spans(spec, layer, dtype)[1]


def memory_in(pages: Tensor, spec: Spec, layer: int, dtype: torch.dtype) -> Any:
    """The mixer's `memory` as views of `pages` [slots, bytes] uint8, whose rows may be any aligned distance apart."""
    spans, _ = _spans(spec, layer, dtype)
    layout = cache_layout(spec, layer, dtype).items()
    return mixer_class(spec).cache_view(
        {name: pages[:, spans[name]].view(kind).unflatten(1, shape) for name, (shape, kind) in layout}
    )


class Heads:
    """Separates a layer's mixed heads from its kept ones, by slicing alone, so that it can be compiled and captured."""

    def __init__(self, spec: Spec, layer: int) -> None:
        self.kv_heads, self.group = spec.kv_heads, spec.group
        runs = groupby(range(spec.kv_heads), lambda head: int(head in spec.layers[layer].kept))
        self.runs = [(kept, len(list(heads))) for kept, heads in runs]
        self.rotation = spec.rotations[spec.layers[layer].rotation]

    def standard(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A family's q, k and v [T, heads, D] in the one form that mixers know: they then lack only plain RoPE."""
        if offset := self.rotation.offset:
            q, k = q.roll(-offset, -1), k.roll(-offset, -1)
        if missing := q.shape[-1] - v.shape[-1]:  # Latent attention's values are narrower than its keys.
            v = pad(v, (0, missing))
        return deinterleave(q, self.rotation), deinterleave(k, self.rotation), v

    def run(
        self, mix: Any, attend: Any, x: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """[T, Hq, D] from a family's heads, by `mix(x, q, k, v, sinks)` and for the kept `attend(q, k, v, sinks)`."""
        size, heads = v.shape[-1], self.standard(q, k, v)
        if len(self.runs) == 1:
            out: Tensor = attend(*heads, sinks) if self.runs[0][0] else mix(x, *heads, sinks)
        else:
            mixed, kept = zip(*(self.split(part) for part in heads), strict=True)
            own = (None, None) if sinks is None else [part[0] for part in self.split(sinks[None])]
            out = self.join(mix(x, *mixed, own[0]), attend(*kept, own[1]))
        return out if size == out.shape[-1] else out[..., :size]

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mixed and the kept heads of x [T, query or KV heads, D], in a layer that has both."""
        parts = x.split([count * x.shape[1] // self.kv_heads for _, count in self.runs], 1)
        first_kept = 1 - self.runs[0][0]
        return torch.cat(parts[1 - first_kept :: 2], 1), torch.cat(parts[first_kept::2], 1)

    def join(self, mixed: Tensor, kept: Tensor) -> Tensor:
        """The inverse of `split`, for query heads."""
        parts = [
            list(x.split([count * self.group for is_kept, count in self.runs if is_kept == side], 1))
            for side, x in enumerate((mixed, kept))
        ]
        return torch.cat([parts[is_kept].pop(0) for is_kept, _ in self.runs], 1)


def shard(spec: Spec, rank: int, ranks: int) -> Spec:
    """The spec of one rank's consecutive heads under tensor parallelism. `ranks` must divide the KV heads."""
    heads = spec.kv_heads // ranks
    first = rank * heads
    kept = {
        index: tuple(head - first for head in layer.kept if first <= head < first + heads)
        for index, layer in enumerate(spec.layers)
    }
    layers = tuple(replace(layer, holds=layer.holds[first : first + heads]) for layer in spec.keeping(kept).layers)
    return replace(spec, layers=layers, query_heads=heads * spec.group, kv_heads=heads)


def shard_weight(spec: Spec, layer: int, name: str, weight: Tensor, rank: int, ranks: int) -> Tensor:
    """One rank's part of the weight `name` of a mixer. A mixer with its own projections is whole on every rank."""
    mixer = mixer_class(spec)
    if mixer.replaces == "attention" or name in mixer.shared_weights:
        return weight
    return weight[[row for row, head in enumerate(spec.mixed_heads(layer)) if head * ranks // spec.kv_heads == rank]]
