"""The held-out split, and decontamination: training and evaluation share no passage, however rows were cut."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from linconvert.data.pool import Entry, Pool, tokenised
from linconvert.data.sources import DataSource, Tally
from linconvert.data.tokens import Encoder, TokenFile, Tokens

HELD_OUT_FRACTION = 0.1
SPAN = 48
"""This many equal tokens in a row are the same passage. Fewer happen by chance: idioms, templates, indentation."""
_BLOCK = 2**17
_BASE = 0x9E3779B97F4A7C15
_FILTER_BITS = 24

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


@dataclass
class Part:
    """One source of the mix, and how far its preparation has come."""

    number: int
    source: DataSource
    text_field: str | None
    tally: Tally = field(default_factory=Tally)
    characters: int = 0
    """In the pool, so without duplicates."""
    fraction: float = 0.0
    """Of the training tokens."""
    taken: set[int] = field(default_factory=set)
    """The numbers of the entries that are held out."""
    remainder: list[int] = field(default_factory=list)
    """The tokens for training of an entry that is only partly held out."""
    sample: str = ""
    """Its first text, for the summary."""


class Trained:
    """All the text that runs in one folder have trained on."""

    def __init__(self, root: Path | None) -> None:
        folders = sorted(root.glob("[!.]*/")) if root else []
        self.files = [TokenFile(path) for folder in folders for path in sorted(folder.glob("train-*.tokens"))]
        keys = [np.fromfile(path, np.int64) for folder in folders for path in folder.glob("train-*.keys")]
        self.keys = np.sort(np.concatenate([np.array([-1]), *keys]))

    def __contains__(self, entry: Entry) -> bool:
        """Rows too short to share a passage are known by their keys."""
        return bool(self.keys[np.searchsorted(self.keys, entry.key, side="right") - 1] == entry.key)


def hold_out(pool: Pool, part: Part, encoder: Encoder, tokens: float, least: int, trained: Trained) -> list[int]:
    """A tenth of the source, up to `tokens`, or up to a quarter if it takes that to reach `least`.

    The lowest ranks are taken, so that seed and budget do not change which text it is.
    """
    held: list[int] = []
    characters = 0
    fresh = (entry for entry in pool.sample(part.number) if entry not in trained)
    for entry, ids in tokenised(fresh, encoder, min(tokens, HELD_OUT_FRACTION * part.characters / 4)):
        part.taken.add(entry.number)
        size, room = len(entry.passage.text), part.characters / 4 - characters
        if size > room:
            needed = max(HELD_OUT_FRACTION * part.characters - characters, (least - len(held)) * size / len(ids))
            cut = len(ids) - int(len(ids) * min(room, needed) / size)
            part.remainder = ids[:cut]
            return held + ids[cut:]
        held += ids
        characters += size
        if len(held) >= tokens or (characters >= HELD_OUT_FRACTION * part.characters and len(held) >= least):
            break
    return held


def write_training(pool: Pool, part: Part, encoder: Encoder, tokens: float, seed: int, folder: Path) -> TokenFile:
    """Tokenises about `tokens` of what is not held out into a file in `folder`, with the passages' keys beside it."""
    path = folder / f"train-{part.number}.tokens"
    entries = pool.sample(part.number, random.Random(seed).getrandbits(63))
    written = 0
    with path.open("wb") as file, path.with_suffix(".keys").open("wb") as keys:
        for entry, ids in tokenised((entry for entry in entries if entry.number not in part.taken), encoder, tokens):
            file.write(np.array(ids, np.int32).tobytes())
            keys.write(np.int64(entry.key).tobytes())
            if (written := written + len(ids)) >= tokens:
                break
        else:
            file.write(np.array(part.remainder, np.int32).tobytes())
    return TokenFile(path)


def decontaminate(held: Tokens, files: Sequence[TokenFile]) -> tuple[Tokens, list[TokenFile]]:
    """Remove the passages that both sides have from one of them.

    They leave the held-out side, since they are mostly boilerplate that training should see. Where the data repeats
    itself so much that little would be left, they leave the training side, if that can spare them.
    """
    index = SpanIndex(held)
    unseen = index.absent_from(files)
    if len(unseen) >= len(held) / 2:
        return unseen, list(files)
    if any(sum(map(len, index.removed_from(file))) < len(file) / 2 for file in files):
        return unseen, list(files)
    files = [_rewrite(file, index.removed_from(file)) for file in files]
    # Closing a gap can join two short matches into a long one.
    return index.absent_from(files), files


def _rewrite(file: TokenFile, blocks: Iterator[Tokens]) -> TokenFile:
    partial = file.path.with_suffix(".partial")
    with partial.open("wb") as stream:
        for block in blocks:
            stream.write(block.tobytes())
    return TokenFile(partial.replace(file.path))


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


class SpanIndex:
    """The spans of a sequence that fits in memory, to be looked for in files of any size."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.hashes, self.order = np.unique(span_hashes(tokens), return_inverse=True)
        # A Bloom filter with one hash: it rejects nearly every span, far more quickly than a search would.
        self.filter = np.zeros(2**_FILTER_BITS, bool)
        self.filter[self.hashes >> np.uint64(64 - _FILTER_BITS)] = True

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
        starts = np.flatnonzero(self.filter[hashes >> np.uint64(64 - _FILTER_BITS)])
        which = np.searchsorted(self.hashes, hashes[starts]).clip(max=len(self.hashes) - 1)
        equal = self.hashes[which] == hashes[starts]
        return starts[equal], which[equal]


def _covered(starts: NDArray[np.intp], size: int) -> Mask:
    edges = np.zeros(size + 1, np.int32)
    edges[starts] += 1
    edges[starts + SPAN] -= 1
    return edges.cumsum()[:size] > 0
