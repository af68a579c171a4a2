"""What each block of queries sees: the interface between choosing keys and attending to them."""

from typing import NamedTuple

from torch import Tensor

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
