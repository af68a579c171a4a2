"""Where log-linear attention's tokens stand: in which sequence, at which level, in which chunk."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """How `tokens` packed tokens divide into `number` sequences."""

    number: int
    tokens: int
    cu_seqlens: Tensor | None
    """[number + 1]; None means equal lengths."""
    starts: Tensor | None
    """[number], the position of each sequence's first token; None means 0."""

    @property
    def longest(self) -> int:
        """An upper bound on a sequence's length."""
        return self.tokens // self.number if self.cu_seqlens is None else self.tokens

    def bounds(self, device: torch.device) -> Tensor:
        """`cu_seqlens` as int64, also for equal lengths."""
        if self.cu_seqlens is None:
            return torch.arange(self.number + 1, device=device) * self.longest
        return self.cu_seqlens.long()

    def locate(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's sequence and its position there, both [tokens]."""
        token = torch.arange(self.tokens, device=bounds.device)
        sequence = torch.searchsorted(bounds[1:-1], token, right=True)
        origins = bounds[:-1] if self.starts is None else bounds[:-1] - self.starts
        return sequence, token - origins[sequence]


class Chunking(NamedTuple):
    """Cuts positions into chunks of at most `size` tokens, so that any two chunks meet at a single level.

    Every `span` positions make `2**halvings` chunks. A small block is doubled until it fills a chunk, and a large one
    is halved until it fits. Chunks i and j then meet at level `bit_length(i xor j) + shift`, or 0 if that is negative.
    """

    size: int
    span: int
    halvings: int
    shift: int

    @classmethod
    def of(cls, block: int, size: int) -> "Chunking":
        doublings = halvings = 0
        while block << (doublings + 1) <= size:
            doublings += 1
        while block > size << halvings:
            halvings += 1
        return cls(size, block << doublings, halvings, doublings - halvings)

    def chunk(self, position: Tensor) -> Tensor:
        return position * (1 << self.halvings) // self.span

    def start(self, chunk: Tensor) -> Tensor:
        """The first position of `chunk`."""
        return -(-chunk * self.span // (1 << self.halvings))

    def most(self, number: int, length: int, packed: bool, continued: bool, group: int = 1) -> int:
        """An upper bound on the chunks, or aligned groups of chunks, that `number` sequences touch.

        `length` is that of each sequence, or of all together if they are packed.
        """
        span, spare = self.span * group, 2 if continued else 1
        if packed:
            return length * (1 << self.halvings) // span + number * spare
        return number * ((length - 1) * (1 << self.halvings) // span + spare)


def bit_length(x: Tensor, limit: int) -> Tensor:
    """min(limit, x.bit_length()) for each int64 in `x`."""
    return torch.bucketize(x, 2 ** torch.arange(min(limit, 62), device=x.device), right=True)


def level_between(t: Tensor, s: Tensor, block: int, levels: int) -> Tensor:
    """The level at which the token at position `t` sees the one at `s`."""
    return bit_length((t // block) ^ (s // block), levels - 1)
