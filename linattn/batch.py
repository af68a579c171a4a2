"""Which sequence and position each token of a pass belongs to."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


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
