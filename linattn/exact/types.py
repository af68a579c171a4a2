"""Index tables for the exact part, which works on blocks of `window` positions.

Keys live in a table of rows. For a continued batch it begins with sinks + hold + window rows for each sequence, copied
from its memory in the order of their positions; the new tokens follow. Row -1 means that there is no such token.

What each block of queries sees: the interface between choosing keys and attending to them.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch


class BlockTables:
    """A sequence has every block from the one of its first new token to the one of the token that will come next.

    The number of blocks is an upper bound that the host can compute; those that are left over have no queries.
    """

    def __init__(self, batch: Batch, window: int, sinks: int, hold: int) -> None:
        self.window, self.sinks, self.hold = window, sinks, hold
        self.capacity = sinks + hold + window
        # No reference to the batch, which holds this layout: a cycle would keep both on the card until a collection.
        self._before, self._after = batch.before, batch.after
        self._spans: dict[int, tuple[Tensor, Tensor]] = {}
        continued = batch.starts is not None
        self.remembered = batch.sequences * self.capacity * continued
        self.most_blocks = batch.longest // window + 1 + continued
        # Per sequence: the token at position 0, real or not, and the lengths before and after.
        self._facts = torch.stack([batch.offsets[:-1] - batch.before, batch.before, batch.after], 1)

        first, last = (self._facts[:, 1:] // window).unbind(1)
        counts = last - first + 1
        self.block_offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        blocks = self._range(batch.tokens // window + batch.sequences * (1 + continued))
        self.owner = torch.searchsorted(self.block_offsets[1:-1], blocks, right=True)
        self.start = (blocks + (first - self.block_offsets[:-1])[self.owner]) * window

        # Per block: the token at its first position, real or not, and the offsets at which its queries begin and end.
        facts, start = self._facts[self.owner], self.start[:, None]
        self.queries = torch.cat([facts[:, :1] + start, (facts[:, 1:] - start).clamp(0, window)], 1).int()

        owner = self.owner[:, None]
        self.near_positions = start + torch.arange(-window, window, device=start.device)
        self.near = self.rows(owner, self.near_positions)
        self.sink_rows = self.rows(owner, self._range(sinks))
        # The row that leaves the window with each token. Where none does, the token's own, which is sure to be finite.
        leaves = batch.positions >= window
        self.leaving = self.rows(batch.owners, batch.positions - window * leaves)
        self.leaves = leaves.view(-1, 1, 1)

    @staticmethod
    def of(batch: Batch, window: int, sinks: int, hold: int) -> "BlockTables":
        if (key := (window, sinks, hold)) not in batch.tables:
            batch.tables[key] = BlockTables(batch, window, sinks, hold)
        layout: BlockTables = batch.tables[key]
        return layout

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._after.device)

    def rows(self, sequence: Tensor, position: Tensor) -> Tensor:
        """The row of a token that is new, in the remembered window, or a sink."""
        origin, before, after = self._facts[sequence].unbind(-1)
        row = origin + position
        if self.remembered:
            since, entries = position - before, sequence * self.capacity
            sink = torch.where(position < self.sinks, entries + position, -1)
            old = torch.where(since >= -self.window, entries + self.capacity + since, sink)
            row = torch.where(since >= 0, row + self.remembered, old)
        return row.masked_fill_((position < 0) | (position >= after), -1)

    def spans(self, reach: int) -> tuple[Tensor, Tensor]:
        """[blocks, 1, columns]: what to add to a key's position for a `View`'s `since` and `until`."""
        if reach not in self._spans:
            far, start = self._range(self.capacity + self.window) < self.sinks + self.hold, self.start[:, None, None]
            self._spans[reach] = far * self.window - start, torch.where(far, reach, min(reach, self.window)) - start
        return self._spans[reach]

    @cached_property
    def candidates(self) -> Tensor:
        """[blocks, window]: the rows that compete to be held from each block on, which are the previous block's."""
        return self.near[:, : self.window].masked_fill(self.near_positions[:, : self.window] < self.sinks, -1)

    @cached_property
    def held_before(self) -> Tensor:
        """[sequences, hold]: the rows of the tokens that the memory holds."""
        entry = self._range(self.hold)
        row = self._range(len(self._before))[:, None] * self.capacity + self.sinks + entry
        return torch.where(entry < self._before[:, None] // self.window * self.window - self.sinks, row, -1)

    @cached_property
    def window_before(self) -> Tensor:
        """[sequences, window]: the positions of the remembered window, oldest first."""
        return self._before[:, None] - self.window + self._range(self.window)

    @cached_property
    def kept_after(self) -> tuple[Tensor, Tensor]:
        """The rows that go into each sequence's entries for sinks [sequences, sinks] and window [sequences, window]."""
        sequence, last = self._range(len(self._after))[:, None], self._after[:, None] - 1
        ring = last - (last - self._range(self.window)) % self.window
        return self.rows(sequence, self._range(self.sinks)), self.rows(sequence, ring)


UNLIMITED = 2**30


class View(NamedTuple):
    """A block's columns are its far keys (sinks and held tokens), then the previous block and the block itself.

    A query sees a far key at distances in [window, reach) and a near one in [0, min(window, reach)), so no token counts
    twice. As a column may name any row, a caller can substitute a key that is rotated otherwise. All tensors are int32.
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

    @property
    def far(self) -> int:
        return self.rows.shape[-1] - 2 * self.window


NOBODY = -(2**63) + 2**32 - 1
"""Ranks below every token, and its low half reads as row -1."""

LARGEST_SORT = 2048  # Beyond this a sort in registers spills and takes minutes to compile.


class Tokens(NamedTuple):
    """Each tensor is [rows, KV heads, ...], with rows in the order that `BlockTables` describes."""

    keys: Tensor
    """Before RoPE."""
    values: Tensor
    gates: Tensor
    priority: Tensor
    position: Tensor


Stepped = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Stored(NamedTuple):
    """The exact part's tensors of a `Memory`, or of one of its slots."""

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


class Constants(NamedTuple):
    steps: Tensor
    gain: float
    scale: float
    softcap: float
    reach: int
    max_age: int
