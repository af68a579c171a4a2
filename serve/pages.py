"""Packs the caches of a model's mixers into pages of one size, for an engine that has no others.

Budgets, kept heads and a hybrid teacher's own layers make caches differ severalfold. A page for each would be as
large as the largest.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

SLACK = 1.02
"""Smaller pages are preferred while a request takes no more than this times the least that it could."""


class Pages(NamedTuple):
    size: int
    """In bytes, on every rank."""
    blocks: list[list[int]]
    """For each page, the blocks whose caches lie in it, one after another and in this order."""

    @property
    def request_bytes(self) -> int:
        return self.size * len(self.blocks)

    def page_of(self, block: int) -> list[int]:
        return next(page for page in self.blocks if block in page)


def pack(sizes: Mapping[int, Sequence[int]], kept_layers: int = 0) -> Pages:
    """Pages for the caches of `sizes`, which has each block's bytes on every rank. Equal caches get a page each.

    The `kept_layers` that have keys and values take theirs in pages of the same size, and so favour small ones.
    """
    if len({max(ranks) for ranks in sizes.values()}) == 1:
        return _balanced(sizes, len(sizes))

    def cost(pages: Pages) -> int:
        # vLLM forms groups of equally many pages, each of one kind, and pads the last.
        group = min(len(pages.blocks), kept_layers) or 1
        return pages.size * group * (math.ceil(len(pages.blocks) / group) + math.ceil(kept_layers / group))

    packings = [_balanced(sizes, count) for count in range(len(sizes), 0, -1)]
    least = min(map(cost, packings))
    return next(pages for pages in packings if cost(pages) <= SLACK * least)


def _balanced(sizes: Mapping[int, Sequence[int]], count: int) -> Pages:
    """Longest-processing-time scheduling: the largest cache that is left goes to the page that is emptiest."""
    pages: list[list[int]] = [[] for _ in range(count)]

    def load(page: list[int]) -> int:
        return max(map(sum, zip(*(sizes[block] for block in page), strict=True)), default=0)

    for block in sorted(sizes, key=lambda block: -max(sizes[block])):
        min(pages, key=load).append(block)
    return Pages(max(map(load, pages)), sorted(map(sorted, pages)))
