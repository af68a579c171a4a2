"""Index tables and tensor tuples of the sparse softmax branch, which works on blocks of `window` positions.

Keys and values are rows of one token table, and "row" always means an index into it; -1 means no token. For a batch
that continues a cache, the table begins with sinks + hold + window rows for each sequence, read from the cache in the
order of their positions. The new tokens follow.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch


class BlockTables:
    """The blocks of a batch, and the rows of their sinks and windows. All layers share them.

    A sequence's blocks run from that of its first new token to that of the token which will come next. The number of
    blocks is an upper bound that needs no device synchronisation; the spare blocks have no queries.
    """

    def __init__(self, batch: Batch, window: int, sinks: int, hold: int) -> None:
        self.window, self.sinks, self.hold = window, sinks, hold
        self.capacity = sinks + hold + window
        # No reference to the batch, which holds these tables: a cycle would keep both on the GPU until a collection.
        self._before, self._after = batch.before, batch.after
        self._spans: dict[int, tuple[Tensor, Tensor]] = {}
        continued = batch.starts is not None
        self.cached_rows = batch.sequences * self.capacity * continued
        self.max_blocks = batch.longest // window + 1 + continued
        # Per sequence: the index that its position 0 would have among the new tokens, and the lengths before and after.
        self._extents = torch.stack([batch.offsets[:-1] - batch.before, batch.before, batch.after], 1)

        first, last = (self._extents[:, 1:] // window).unbind(1)
        counts = last - first + 1
        self.block_offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        blocks = self._range(batch.tokens // window + batch.sequences * (1 + continued))
        self.owner = torch.searchsorted(self.block_offsets[1:-1], blocks, right=True)
        self.start = (blocks + (first - self.block_offsets[:-1])[self.owner]) * window

        # Per block: the index that its first position would have, and the offsets at which its queries begin and end.
        extents, start = self._extents[self.owner], self.start[:, None]
        self.queries = (
            torch.cat([extents[:, :1] + start, (extents[:, 1:] - start).clamp(0, window)], 1).int().contiguous()
        )

        owner = self.owner[:, None]
        self.near_positions = start + torch.arange(-window, window, device=start.device)
        self.near = self.rows(owner, self.near_positions).contiguous()
        self.sink_rows = self.rows(owner, self._range(sinks)).contiguous()
        # The row that each token evicts from the window. If it evicts none, its own row, which is sure to be finite.
        evicts = batch.positions >= window
        self.evicted = self.rows(batch.owners, batch.positions - window * evicts)
        self.evicts = evicts.view(-1, 1, 1)

    @staticmethod
    def of(batch: Batch, window: int, sinks: int, hold: int) -> "BlockTables":
        """The tables of `batch`, built on first use."""
        if (key := (window, sinks, hold)) not in batch.tables:
            batch.tables[key] = BlockTables(batch, window, sinks, hold)
        tables: BlockTables = batch.tables[key]
        return tables

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._after.device)

    def rows(self, sequence: Tensor, position: Tensor) -> Tensor:
        """The row of a token that is new, in the cached window, or a sink."""
        origin, before, after = self._extents[sequence].unbind(-1)
        row = origin + position
        if self.cached_rows:
            since, entries = position - before, sequence * self.capacity
            sink = torch.where(position < self.sinks, entries + position, -1)
            old = torch.where(since >= -self.window, entries + self.capacity + since, sink)
            row = torch.where(since >= 0, row + self.cached_rows, old)
        return row.masked_fill_((position < 0) | (position >= after), -1)

    def spans(self, sliding_window: int) -> tuple[Tensor, Tensor]:
        """[blocks, 1, columns]: what to add to a key's position for a `BlockView`'s `since` and `until`."""
        if sliding_window not in self._spans:
            far, start = self._range(self.capacity + self.window) < self.sinks + self.hold, self.start[:, None, None]
            self._spans[sliding_window] = (
                far * self.window - start,
                torch.where(far, sliding_window, min(sliding_window, self.window)) - start,
            )
        return self._spans[sliding_window]

    @cached_property
    def candidates(self) -> Tensor:
        """[blocks, window]: the previous block's rows, which compete for a place among each block's held tokens."""
        return self.near[:, : self.window].masked_fill(self.near_positions[:, : self.window] < self.sinks, -1)

    @cached_property
    def held_before(self) -> Tensor:
        """[sequences, hold]: the rows of the tokens that the cache holds."""
        entry = self._range(self.hold)
        row = self._range(len(self._before))[:, None] * self.capacity + self.sinks + entry
        return torch.where(entry < self._before[:, None] // self.window * self.window - self.sinks, row, -1)

    @cached_property
    def all_candidates(self) -> tuple[Tensor, Tensor, Tensor]:
        """`candidates` and `held_before` as one list: the rows, and the block from which each competes.

        The third tensor [sequences + 1] says where each sequence would begin if the list were sorted by sequence.
        """
        blocks, first = self._range(len(self.start)), self.block_offsets[:-1]
        # The cache has had its pick of what precedes a sequence's first block.
        rows = self.candidates.masked_fill((blocks == first[self.owner])[:, None], -1)
        since = torch.cat([blocks[:, None].expand_as(rows).flatten(), first[:, None].expand(-1, self.hold).flatten()])
        bounds = torch.nn.functional.pad(
            first * self.window + self._range(len(first)) * self.hold, (0, 1), value=len(since)
        )
        return torch.cat([rows.flatten(), self.held_before.flatten()]), since, bounds

    @cached_property
    def window_before(self) -> Tensor:
        """[sequences, window]: the positions of the cached window, oldest first."""
        return self._before[:, None] - self.window + self._range(self.window)

    @cached_property
    def rows_to_cache(self) -> tuple[Tensor, Tensor]:
        """The rows that go into each sequence's entries for sinks [sequences, sinks] and window [sequences, window]."""
        sequence, last = self._range(len(self._after))[:, None], self._after[:, None] - 1
        ring = last - (last - self._range(self.window)) % self.window
        return self.rows(sequence, self._range(self.sinks)), self.rows(sequence, ring)


UNLIMITED = 2**30


class BlockView(NamedTuple):
    """The keys that each block of queries sees: the interface between selecting keys and attending to them.

    A block's columns are its far keys (sinks and held tokens), then its near keys (the previous block and itself).
    With S the teacher's sliding window, a query sees a far key at distances in [window, S) and a near one in
    [0, min(window, S)), so no token counts twice. A column may name any row, so a caller can substitute a key with
    another rotation. All tensors are int32, and contiguous if kernels read them.
    """

    queries: Tensor
    """[blocks, 3]: the token at the block's offset 0, and the offsets at which its queries begin and end.

    If they end at `window`, the next block continues the same sequence.
    """
    rows: Tensor
    """[blocks, H, far + 2 * window]: each column's row of k and v, or -1."""
    since: Tensor
    """Like `rows`: the first offset in the block from which queries see the column. Without a row, beyond the last."""
    until: Tensor
    """The first offset from which they no longer do."""
    counts: Tensor
    """[blocks, H, 2]: how many leading columns every query sees, and after how many the far columns have no row."""
    window: int
    paired: bool = False
    """In each even block that its sequence fills, the far and own columns' `until` also holds for the next block.

    They then include all of that block's far keys.
    """
    near: int = 0
    """How many near keys a query sees: min(window, S). With 0 it may see no key, and gets zeros and a very low lse."""
    fresh: bool = False
    """No sequence continues from a cache, so none has far or previous keys in its first block."""

    @property
    def far(self) -> int:
        """The number of far columns."""
        return self.rows.shape[-1] - 2 * self.window

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.queries, self.rows, self.since, self.until, self.counts


class ClampedKeys(NamedTuple):
    """Far keys whose RoPE distance is clamped. They stand at one position for a block, so its queries turn instead."""

    keys: Tensor
    """Before RoPE."""
    values: Tensor
    view: BlockView
    turns: Tensor
    """[blocks]: by how many positions a block's rotated queries are rotated further."""
    steps: Tensor
    """RoPE's phase steps."""
    gain: float


NO_TOKEN = -(2**63) + 2**32 - 1
"""Ranks below every token, and its low half reads as row -1."""

LARGEST_SORT = 2048  # Beyond this a sort in registers spills and takes minutes to compile.


def rank(priority: Tensor, order: Tensor) -> Tensor:
    """An int64 that sorts by float32 `priority` and then by `order`, which is its low half and at least 0."""
    bits = priority.float().view(torch.int32)
    return torch.add(order, (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long(), alpha=2**32)


class Tokens(NamedTuple):
    """The token table. Each tensor is [rows, KV heads, ...]."""

    keys: Tensor
    """Before RoPE."""
    values: Tensor
    gates: Tensor
    """[2]: the log decay and input gate with which the token enters the state once it is evicted."""
    priority: Tensor
    """The retention score."""
    position: Tensor


class Attended(NamedTuple):
    """Softmax attention over a set of keys."""

    output: Tensor
    """[..., Hq, D]"""
    lse: Tensor
    """[..., Hq]: the log-sum-exp of the scores."""

    def merged(self, other: "Attended | None") -> "Attended":
        """Softmax over the keys of both. `other` may be empty, with an lse of -inf."""
        if other is None:
            return self
        weight = (other.lse - self.lse).sigmoid().unsqueeze(-1).to(self.output.dtype)
        output = self.output.lerp(other.output.to(self.output.dtype), weight)
        return Attended(output, torch.logaddexp(self.lse, other.lse.to(self.lse.dtype)))


class Evicted(NamedTuple):
    """For each new token, the one that it evicts from the window, as [T, H, ...]. Without one, the gates are 0."""

    keys: Tensor
    values: Tensor
    gates: Tensor


DecodeTensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""The fields of `Attended` and `Evicted` in one flat tuple, as a torch operator must return them."""


class ExactCache(NamedTuple):
    """This branch's tensors of a `Memory`, or of one of its slots."""

    keys: Tensor
    values: Tensor
    gates: Tensor
    priority: Tensor
    position: Tensor

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Sinks, hold and window."""
        hold, window = self.position.shape[-1], self.gates.shape[-2]
        return self.keys.shape[-2] - hold - window, hold, window


class DecodeConstants(NamedTuple):
    steps: Tensor
    """RoPE's phase steps."""
    rope_scale: float
    scale: float
    softcap: float
    sliding_window: int
    max_age: int
    """The RoPE distance of a far key is clamped to this many positions before the query's block."""
