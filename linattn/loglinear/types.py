"""The types of log-linear attention: sequences, chunks, levels, and the state that carries a sequence across calls.

The state rests on one fact. For positions s <= p <= t, level(t, s) = max(level(t, p), level(p, s)): the matrix that
the last token p saw at level l is seen by a later token t at level max(l, level(t, p)).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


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

    def max_count(self, number: int, length: int, packed: bool, continued: bool, group: int = 1) -> int:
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


@dataclass(frozen=True)
class LogLinearState:
    """The recurrent state of N sequences. Its size does not depend on their lengths.

    Matrix l sums `outer(k, v)`, decayed, over the tokens that the last token saw at level l. A level that holds no
    token at `position` is zero. At position 0 the content is ignored.
    """

    levels: Tensor
    """[N, H, L, K, V], float32."""
    position: Tensor
    """[N], int64: how many tokens each sequence has seen."""
    mass: Tensor | None = None
    """[N, H, L, K], float32: the normalizer z, which is the same sums with v replaced by 1."""


class LogLinearOps(NamedTuple):
    """A backend's four differentiable operations on packed tokens, as eager.py defines them."""

    attend: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Sequences, float, int, bool], tuple[Tensor, Tensor | None]
    ]
    cumsum: Callable[[Tensor, Sequences, bool], Tensor]
    read: Callable[[Tensor, Tensor, Tensor, Sequences], Tensor]
    write: Callable[[Tensor, Tensor, Tensor, Sequences], Tensor]


def _merged_up_to(matrices: Tensor, floor: Tensor) -> Tensor:
    """`matrices` [N, H, L, K, V] with the levels below `floor` [N] added to that level."""
    level, floor = torch.arange(matrices.shape[2], device=floor.device).view(-1, 1, 1), floor.view(-1, 1, 1, 1, 1)
    merged = torch.where(level <= floor, matrices, 0).sum(2, keepdim=True)
    return torch.where(level > floor, matrices, torch.where(level == floor, merged, 0))


class Continuation:
    """Packed tokens that follow an optional state. The normalizer is carried as one more matrix, whose V is 1."""

    def __init__(
        self, ops: LogLinearOps, g: Tensor, sequences: Sequences, state: LogLinearState | None, block: int, levels: int
    ) -> None:
        self.ops, self.g, self.sequences, self.block, self.levels = ops, g, sequences, block, levels
        self.bounds = sequences.bounds(g.device)
        self.sequence, self.position = sequences.locate(self.bounds)
        self.level = torch.arange(levels, device=g.device)
        self.matrices: list[Tensor] = []
        if state is not None:
            live = (state.position > 0).view(-1, 1, 1, 1, 1)
            parts = [state.levels] if state.mass is None else [state.levels, state.mass.unsqueeze(-1)]
            self.matrices = [torch.where(live, part.to(g.dtype), 0) for part in parts]
            self.previous = (state.position - 1).clamp(min=0)
            self.decay = ops.cumsum(g, sequences, False).exp()

    def read(self, q: Tensor, scales: Tensor, scale: float) -> list[Tensor]:
        """What the state adds to the output [T, Hout, V], and to the denominator [T, Hout, 1] if it has one."""
        floor = level_between(self.position, self.previous[self.sequence], self.block, self.levels)
        # Gathering the floor once for each level below it would make the gradient depend on the order of atomic adds.
        floor = floor.view(-1, 1, 1)
        weights = torch.where(self.level > floor, scales, scales.gather(-1, floor.expand(-1, scales.shape[1], 1)))
        weights = (weights.unflatten(1, (self.g.shape[1], -1)) * (self.decay * scale)[..., None, None]).flatten(1, 2)
        return [self.ops.read(q, matrices, weights, self.sequences) for matrices in self.matrices]

    def final_state(self, k: Tensor, v: Tensor, with_z: bool) -> LogLinearState:
        lengths = self.bounds.diff()
        seen = lengths if self.sequences.starts is None else self.sequences.starts + lengths
        last = (seen - 1).clamp(min=0)
        level = level_between(last[self.sequence], self.position, self.block, self.levels)
        to_end = self.ops.cumsum(self.g, self.sequences, True).exp()
        weights = to_end.unsqueeze(-1) * (level.view(-1, 1, 1) == self.level)
        values = [v, v.new_ones(len(v), 1, 1)] if with_z else [v]
        parts = [self.ops.write(k, value, weights, self.sequences) for value in values]
        if self.matrices:
            floor = level_between(last, self.previous, self.block, self.levels)
            decay = pad(self.decay, (0, 0, 1, 0), value=1)[self.bounds[1:] * (lengths > 0)][..., None, None, None]
            parts = [
                new.addcmul(decay, _merged_up_to(old, floor)) for new, old in zip(parts, self.matrices, strict=True)
            ]
        return LogLinearState(parts[0], seen, parts[1].squeeze(-1) if with_z else None)
