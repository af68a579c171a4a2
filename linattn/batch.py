"""Attention metadata: the sequence and position of each token of a forward call. All layers share it.

`Batch` describes packed sequences, as mixers and engines take them. `AttentionMetadata` maps transformers' padded
input onto one.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(eq=False)
class Batch:
    """Sequences packed along time, with no padding. Built once for each forward call, and shared by all layers.

    The integers are what the host must know to size tensors, so that nothing here waits for the device.
    """

    cu_seqlens: Tensor
    """[sequences + 1]: where each sequence's tokens begin. A sequence may be empty."""
    tokens: int
    longest: int
    """At least the most tokens that one sequence has in this call."""
    starts: Tensor | None = None
    """[sequences]: the tokens that each has already seen. At 0, what its slot holds is ignored."""
    slots: Tensor | None = None
    """[sequences]: each one's slot in the cache. By default, its index."""
    end: int | None = None
    """At least the largest start + length. Without it, a continued sequence may be of any length."""
    tables: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Index tables that the first layer builds and the others reuse."""

    @classmethod
    def dense(cls, rows: int, length: int, device: torch.device | str) -> "Batch":
        """`rows` fresh sequences of `length` tokens each."""
        return cls(torch.arange(rows + 1, device=device) * length, rows * length, length)

    @classmethod
    def shared(cls, batch_size: int, seq_len: int, device: torch.device) -> "Batch":
        """`dense`, but calls of one shape share the index tables. Tables made inside a graph stay there."""
        if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return cls.dense(batch_size, seq_len, device)
        return _shared_batch(batch_size, seq_len, device, torch.is_inference_mode_enabled())

    @property
    def sequences(self) -> int:
        return len(self.cu_seqlens) - 1

    @property
    def is_dense(self) -> bool:
        return self.tokens == self.sequences * self.longest

    def may_exceed(self, length: int) -> bool:
        """Whether some sequence may be longer than `length` after this call."""
        end = self.longest if self.starts is None else self.end
        return end is None or end > length

    @cached_property
    def offsets(self) -> Tensor:
        return self.cu_seqlens.long()

    @cached_property
    def before(self) -> Tensor:
        """[sequences]: each one's length before this call."""
        return torch.zeros_like(self.offsets[1:]) if self.starts is None else self.starts.long()

    @cached_property
    def after(self) -> Tensor:
        return self.before + self.offsets.diff()

    @cached_property
    def places(self) -> Tensor:
        """[sequences]: `slots` as int64, or their default."""
        return torch.arange(self.sequences, device=self.offsets.device) if self.slots is None else self.slots.long()

    @cached_property
    def owners(self) -> Tensor:
        """[tokens]: each token's sequence."""
        return torch.searchsorted(self.offsets[1:], torch.arange(self.tokens, device=self.offsets.device), right=True)

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: each token's position in its sequence."""
        return torch.arange(self.tokens, device=self.offsets.device) + (self.before - self.offsets[:-1])[self.owners]

    def to(self, device: torch.device | str | int) -> "Batch":
        """This batch on `device`, for a model that is spread over several."""
        if (device := torch.device(device)) == self.cu_seqlens.device:
            return self
        if device not in self.tables:
            starts, slots = (None if t is None else t.to(device) for t in (self.starts, self.slots))
            self.tables[device] = Batch(self.cu_seqlens.to(device), self.tokens, self.longest, starts, slots, self.end)
        moved: Batch = self.tables[device]
        return moved


@lru_cache(maxsize=4)
def _shared_batch(batch_size: int, seq_len: int, device: torch.device, inference_mode: bool) -> Batch:
    return Batch.dense(batch_size, seq_len, device)


@dataclass(eq=False)
class AttentionMetadata:
    """What each token of a padded input [B, T] is. Padding has no position and reaches no mixer."""

    positions: Tensor
    """[B, T]: counted in real tokens from the start of each document."""
    end: int | None = None
    """More than any position. None inside a captured or compiled call, where the host cannot know."""
    batch: Batch | None = None
    """The real tokens, packed. None in decoding, and in a prefill that torch.compile traces."""
    slots: Tensor | None = None
    """[B], only in decoding: the sequence's index, or -1 for padding."""
    real: Tensor | None = None
    """[B, T] bool, if there may be padding."""
    index: Tensor | None = None
    """[tokens]: where the packed tokens stand in the flattened input, if there is padding."""
    documents: Tensor | None = None
    """[B, T]: each token's document, if a sequence may have several."""
    starts: Tensor | None = None
    """[B]: the real tokens that the cache already holds, if there may be any."""
    images: Tensor | None = None
    """[B, T] bool: the image tokens, in a model where those of one image see each other."""
    rope_shift: Tensor | None = None
    """[2, B, T, 1, n]: cos and sin of the angles by which M-RoPE departs from RoPE at `positions`."""
    packing_error: str = ""
    """In a traced prefill: why the call cannot take packed documents, should they turn out to be there."""
    graphed_prefill: Any = None
    """If the call may replay its mixers from CUDA graphs, the `GraphedPrefill` that does so."""
    copies: dict[torch.device, "AttentionMetadata"] = field(default_factory=dict, repr=False)

    @classmethod
    def dense(cls, batch_size: int, seq_len: int, device: torch.device) -> "AttentionMetadata":
        """Fresh sequences of one document each, without padding."""
        positions = torch.arange(seq_len, device=device).expand(batch_size, seq_len)
        return cls(positions, seq_len, Batch.dense(batch_size, seq_len, device))

    @classmethod
    def step(cls, real: Tensor | None, seen: Tensor, end: int | None) -> "AttentionMetadata":
        """Decoding: one token after `seen` [B] tokens. It needs no synchronisation."""
        slots, starts = torch.arange(len(seen), device=seen.device), seen.clone()
        if real is not None:
            slots = torch.where(real[:, 0], slots, -1)
        return cls(starts.unsqueeze(1), end, slots=slots, real=real, starts=starts)

    @classmethod
    def read(cls, real: Tensor, begins: Tensor | None, seen: Tensor | None) -> "AttentionMetadata":
        """Any prefill, for one synchronisation.

        Args:
            real: [B, T] bool, False for padding.
            begins: [B, T] bool, the tokens that begin a document. A sequence's first token always does.
            seen: [B], the tokens in the cache.
        """
        counts, begins, offsets = _document_offsets(real, begins)
        starts = counts.new_zeros(len(real)) if seen is None else seen.clone()
        positions = offsets + starts.unsqueeze(1)

        lengths = counts[:, -1]
        summary = [lengths.sum(), begins.sum(), begins.sum(1).max(), offsets.max(), positions.max(), starts.max()]
        tokens, documents, most_documents, last_offset, last_position, continued = torch.stack(summary).tolist()

        packed, padded = most_documents > 1, tokens < real.numel()
        cu_seqlens = pad(lengths.cumsum(0), (1, 0))
        if packed:
            firsts = (counts - 1 + cu_seqlens[:-1, None]).flatten()[_true_indices(begins, documents)]
            cu_seqlens = torch.cat([firsts, cu_seqlens[-1:]])
        end = last_position + 1
        return cls(
            positions,
            end,
            Batch(cu_seqlens, tokens, last_offset + 1, starts if continued else None, end=end),
            real=real if padded else None,
            index=_true_indices(real, tokens) if padded else None,
            documents=begins.cumsum(1) if packed else None,
            starts=starts if continued else None,
        )

    @classmethod
    def traced(cls, real: Tensor, begins: Tensor | None, seen: Tensor | None) -> "AttentionMetadata":
        """The part of `read` that torch.compile can trace. The layers do the rest when they run."""
        _, first_tokens, offsets = _document_offsets(real, begins)
        starts = None if seen is None else seen.clone()
        positions = offsets if starts is None else offsets + starts.unsqueeze(1)
        return cls(positions, real=real, documents=None if begins is None else first_tokens.cumsum(1), starts=starts)

    @property
    def is_decode(self) -> bool:
        return self.slots is not None

    @property
    def is_traced(self) -> bool:
        return self.batch is None and self.slots is None

    @cached_property
    def image_spans(self) -> list[tuple[int, int, int]]:
        """Each run of image tokens as (sequence, start, stop). It costs a synchronisation."""
        if self.images is None:
            return []
        edges = pad(self.images.int(), (1, 1)).diff().nonzero().reshape(-1, 4).tolist()
        return [(sequence, start, stop) for sequence, start, _, stop in edges]

    def on(self, device: torch.device) -> "AttentionMetadata":
        """This metadata on `device`, for a model that is spread over several."""
        if device == self.positions.device:
            return self
        if device not in self.copies:
            parts = {part.name: getattr(self, part.name) for part in fields(self)}
            self.copies[device] = replace(self, **{n: p.to(device) for n, p in parts.items() if hasattr(p, "to")})
        return self.copies[device]

    def pack(self, x: Tensor) -> Tensor:
        """[B, T, ...] -> [tokens, ...]"""
        x = x.flatten(0, 1)
        return x if self.index is None else x.index_select(0, self.index)

    def unpack(self, x: Tensor) -> Tensor:
        """[tokens, ...] -> [B, T, ...], with zeros for padding."""
        if self.index is not None:
            x = x.new_zeros(self.positions.numel(), *x.shape[1:]).index_copy(0, self.index, x)
        return torch.unflatten(x, 0, self.positions.shape)


def _document_offsets(real: Tensor, begins: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each [B, T]: the running count of real tokens, each document's first token, and the offset in the document."""
    counts = real.cumsum(1)
    begins = real & (counts == 1 if begins is None else (counts == 1) | begins)
    return counts, begins, counts - torch.where(begins, counts, 0).cummax(1).values


def _true_indices(flags: Tensor, count: int) -> Tensor:
    """`nonzero` of the flattened flags, without its synchronisation."""
    return (~flags).flatten().byte().argsort(stable=True)[:count]
