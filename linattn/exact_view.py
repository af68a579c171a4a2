"""What each block of queries sees: the interface between choosing keys and attending to them."""

from typing import NamedTuple

from torch import Tensor

UNLIMITED = 2**30


class View(NamedTuple):
    """A block's columns are its far keys (sinks and held tokens), then the previous block and the block itself.

    The query at offset i of the block stands i + age behind a key. It sees a far key at distances in [window, reach)
    and a near one in [0, min(window, reach)), so no token counts twice. As a column may name any row, a caller can
    substitute a key that is rotated otherwise.
    """

    queries: Tensor
    """[blocks, 3] int32: the token at the block's offset 0, and the offsets at which its queries begin and end."""
    rows: Tensor
    """[blocks, H, far + 2 * window] int32: each column's row of k and v, or -1."""
    ages: Tensor
    """Like `rows`: the block's first position less the key's."""
    window: int
    reach: int

    @property
    def far(self) -> int:
        return self.rows.shape[-1] - 2 * self.window
