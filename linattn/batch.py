"""Which sequence and position each token of a pass belongs to.

Reads a padding mask, position ids and the cache's counts once a pass, for all layers to share.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(eq=False)
class Batch:
    """Sequences packed along time, with no padding. Built once a pass and shared by all layers.

    The integers are what the host must know to size tensors, so that nothing here waits for the device.
    """

    cu_seqlens: Tensor
    """[sequences + 1]: where each sequence's tokens begin. A sequence may be empty."""
    tokens: int
    longest: int
    """At least the most tokens that one sequence has in this pass."""
    starts: Tensor | None = None
    """[sequences]: the tokens that each has already seen. At 0, what its slot holds is ignored."""
    slots: Tensor | None = None
    """[sequences]: each one's place in the memory. By default, its number."""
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
        """Whether some sequence may be longer than `length` after this pass."""
        end = self.longest if self.starts is None else self.end
        return end is None or end > length

    @cached_property
    def offsets(self) -> Tensor:
        return self.cu_seqlens.long()

    @cached_property
    def before(self) -> Tensor:
        """[sequences]: each one's length before this pass."""
        return torch.zeros_like(self.offsets[1:]) if self.starts is None else self.starts.long()

    @cached_property
    def after(self) -> Tensor:
        return self.before + self.offsets.diff()

    @cached_property
    def places(self) -> Tensor:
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
    """What each column of the [rows, columns] input is. Padding has no position and reaches no mixer."""

    positions: Tensor
    """[rows, columns]: counted in real tokens from the start of each document."""
    end: int | None
    """More than any position. None inside a captured or compiled step, where the host cannot know."""
    batch: Batch | None = None
    """The real tokens, packed. None in a decoding step."""
    slots: Tensor | None = None
    """[rows], in a decoding step: the row's number, or -1 for padding."""
    real: Tensor | None = None
    """[rows, columns] bool, if there may be padding."""
    index: Tensor | None = None
    """[tokens]: where the packed tokens stand in the flattened input, if there is padding."""
    documents: Tensor | None = None
    """[rows, columns]: each token's document, if some row has several."""
    starts: Tensor | None = None
    """[rows]: the real tokens that the cache already holds, if there are any."""
    copies: dict[torch.device, "AttentionMetadata"] = field(default_factory=dict, repr=False)

    @classmethod
    def dense(cls, rows: int, columns: int, device: torch.device) -> "AttentionMetadata":
        """Fresh rows of one document each, without padding."""
        positions = torch.arange(columns, device=device).expand(rows, columns)
        return cls(positions, columns, Batch.dense(rows, columns, device))

    @classmethod
    def step(cls, real: Tensor | None, seen: Tensor, end: int | None) -> "AttentionMetadata":
        """One column after `seen` [rows] tokens. Nothing waits for the device."""
        slots = torch.arange(len(seen), device=seen.device)
        if real is not None:
            slots = torch.where(real[:, 0], slots, -1)
        return cls(seen.unsqueeze(1).clone(), end, slots=slots, real=real)

    @classmethod
    def read(cls, real: Tensor, position_ids: Tensor | None, seen: Tensor | None) -> "AttentionMetadata":
        """Any input, for one host synchronisation. A document begins wherever `position_ids` start again."""
        counts = real.cumsum(1)
        begins = real & (counts == 1)
        if position_ids is not None:
            begins = begins | _restarts(real, position_ids)
        offsets = counts - torch.where(begins, counts, 0).cummax(1).values
        starts = counts.new_zeros(len(real)) if seen is None else seen.clone()
        positions = offsets + starts.unsqueeze(1)

        lengths = counts[:, -1]
        summary = [lengths.sum(), begins.sum(), begins.sum(1).max(), offsets.max(), positions.max(), starts.max()]
        tokens, documents, most_in_a_row, last_offset, last_position, continued = torch.stack(summary).tolist()

        packed, padded = most_in_a_row > 1, tokens < real.numel()
        cu_seqlens = pad(lengths.cumsum(0), (1, 0))
        if packed:
            firsts = (counts - 1 + cu_seqlens[:-1, None]).flatten()[_true_places(begins, documents)]
            cu_seqlens = torch.cat([firsts, cu_seqlens[-1:]])
        end = last_position + 1
        return cls(
            positions,
            end,
            Batch(cu_seqlens, tokens, last_offset + 1, starts if continued else None, end=end),
            real=real if padded else None,
            index=_true_places(real, tokens) if padded else None,
            documents=begins.cumsum(1) if packed else None,
            starts=starts if continued else None,
        )

    def on(self, device: torch.device) -> "AttentionMetadata":
        """This pass on `device`, for a model that is spread over several."""
        if device == self.positions.device:
            return self
        if device not in self.copies:
            parts = {part.name: getattr(self, part.name) for part in fields(self)}
            self.copies[device] = replace(self, **{n: p.to(device) for n, p in parts.items() if hasattr(p, "to")})
        return self.copies[device]

    def pack(self, x: Tensor) -> Tensor:
        """[rows, columns, ...] -> [tokens, ...]"""
        x = x.flatten(0, 1)
        return x if self.index is None else x.index_select(0, self.index)

    def unpack(self, x: Tensor) -> Tensor:
        """[tokens, ...] -> [rows, columns, ...], with zeros for padding."""
        if self.index is not None:
            x = x.new_zeros(self.positions.numel(), *x.shape[1:]).index_copy(0, self.index, x)
        return torch.unflatten(x, 0, self.positions.shape)


def _restarts(real: Tensor, position_ids: Tensor) -> Tensor:
    """Real tokens whose position id is 0, or no larger than that of the real token beside them."""
    falls = real[:, :-1] & (position_ids[:, 1:] <= position_ids[:, :-1])
    return real & ((position_ids == 0) | pad(falls, (1, 0)))


def _true_places(flags: Tensor, count: int) -> Tensor:
    """`nonzero` of the flattened flags, without its synchronisation."""
    return (~flags).flatten().byte().argsort(stable=True)[:count]
