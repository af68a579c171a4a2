"""Passages that two token sequences share, however their rows were cut, titled or repeated."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from linconvert.distill.data_tokens import TokenFile, Tokens

SPAN = 48
"""This many equal tokens in a row are the same passage. Fewer happen by chance: idioms, templates, indentation."""
_BLOCK = 2**17
_BASE = 0x9E3779B97F4A7C15
_SIEVE_BITS = 24

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def span_hashes(tokens: Tokens) -> Hashes:
    """[len(tokens) - SPAN + 1]: a polynomial hash, modulo 2^64, of the span that starts at each token."""
    if len(tokens) < SPAN:
        return np.empty(0, np.uint64)
    hashes, width = tokens.astype(np.uint64) + np.uint64(1), 1
    while width < SPAN:
        step = min(width, SPAN - width)
        hashes = hashes[:-step] * np.uint64(pow(_BASE, step, 2**64)) + hashes[step:]
        width += step
    return hashes * np.uint64(_BASE)


class Passages:
    """The spans of a sequence that fits in memory, to be looked for in files of any size."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.hashes, self.order = np.unique(span_hashes(tokens), return_inverse=True)
        # Nearly every span is rejected here, which is far quicker than searching for it.
        self.sieve = np.zeros(2**_SIEVE_BITS, bool)
        self.sieve[self.hashes >> np.uint64(64 - _SIEVE_BITS)] = True

    def absent_from(self, files: Iterable[TokenFile]) -> Tokens:
        """Our tokens, less every passage that occurs in one of `files`."""
        found = np.zeros(len(self.hashes), bool)
        for file in files:
            for block in file.blocks(_BLOCK, overlap=SPAN - 1):
                found[self._matches(block)[1]] = True
        return self.tokens[~_covered(np.flatnonzero(found[self.order]), len(self.tokens))]

    def removed_from(self, file: TokenFile) -> Iterator[Tokens]:
        """The file's tokens in blocks, less every passage of ours."""
        for start in range(0, len(file), _BLOCK):
            margin = min(start, SPAN - 1)
            block = file.read(start - margin, margin + _BLOCK + SPAN - 1)
            inner = slice(margin, margin + _BLOCK)
            yield block[inner][~_covered(self._matches(block)[0], len(block))[inner]]

    def _matches(self, tokens: Tokens) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where in `tokens` one of our spans starts, and which of `self.hashes` it is."""
        hashes = span_hashes(tokens)
        starts = np.flatnonzero(self.sieve[hashes >> np.uint64(64 - _SIEVE_BITS)])
        which = np.searchsorted(self.hashes, hashes[starts]).clip(max=len(self.hashes) - 1)
        equal = self.hashes[which] == hashes[starts]
        return starts[equal], which[equal]


def _covered(starts: NDArray[np.intp], size: int) -> Mask:
    edges = np.zeros(size + 1, np.int32)
    edges[starts] += 1
    edges[starts + SPAN] -= 1
    return edges.cumsum()[:size] > 0
