"""Passages wait on disk between reading and tokenising, so that a fair sample of any source takes no memory."""

import errno
import hashlib
import json
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from linconvert.data.readers.files import PIECE
from linconvert.data.sources import Passage, Tally, text_passages
from linconvert.data.tokens import Encoder

RUN = 2**13
"""Neighbouring rows stay together up to this many characters: in some data sets a row is one line of an article."""
_BATCH_CHARACTERS = 2**20
_BATCH_ROWS = 2048
_TURN_CHARACTERS = 32
"""About what a chat template adds to each turn."""

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE passages (key INTEGER, source INTEGER, rank INTEGER, first INTEGER, last INTEGER, content TEXT);
CREATE INDEX by_key ON passages (key);
CREATE INDEX by_rank ON passages (source, rank);
"""


class Entry(NamedTuple):
    number: int
    """The passage's place in the order of reading."""
    key: int
    passage: Passage


def passage_key(passage: Passage) -> int:
    """63 bits that texts share if they differ only in case or white space."""
    words = "".join(passage.text.casefold().split())
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest()) >> 1


class Pool:
    """Passages in SQLite, in runs of neighbours.

    A run's rank is the hash of its first passage, so the order of ranks is random and depends on the text alone.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        database.executescript(_SCHEMA)

    def add(self, source: int, passages: Iterable[Passage], tally: Tally, *, distinct: bool = True) -> int:
        """Stores the passages of source number `source`, without duplicates if `distinct`. Returns their characters."""
        kept, rank, run = 0, 0, RUN
        for passage in passages:
            key, size = passage_key(passage), len(passage.text)
            if distinct and self.database.execute("SELECT 1 FROM passages WHERE key = ?", (key,)).fetchone():
                tally.skipped["duplicate"] += 1
                continue
            rank, run = (key, size) if run >= RUN else (rank, run + size)
            values = (key, source, rank, passage.first, passage.last, json.dumps(passage.content))
            self.database.execute("INSERT INTO passages VALUES (?, ?, ?, ?, ?, ?)", values)
            kept += size
        return kept

    def sample(self, source: int, start: int = 0) -> Iterator[Entry]:
        """Every passage of a source by rank, from `start` and round again."""
        for side in (">=", "<"):
            query = f"SELECT rowid, key, first, last, content FROM passages WHERE source = ? AND rank {side} ?"
            for number, key, first, last, content in self.database.execute(f"{query} ORDER BY rank", (source, start)):
                yield Entry(number, key, Passage(json.loads(content), bool(first), bool(last)))


@contextmanager
def open_pool(parent: Path | None) -> Iterator[Pool]:
    """An empty pool in a temporary folder under `parent`."""
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        closing(sqlite3.connect(Path(folder, "pool.sqlite"))) as database,
    ):
        try:
            yield Pool(database)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise OSError(errno.ENOSPC, str(error), folder) from error
            raise


def split_long_chats(passages: Iterable[Passage], encoder: Encoder) -> Iterator[Passage]:
    """Renders long conversations into pieces of text, since tokenising takes hundreds of bytes a character."""
    for passage in passages:
        if isinstance(passage.content, str) or _size(passage) <= PIECE:
            yield passage
        else:
            yield from text_passages(encoder.render(passage.content))


def _size(passage: Passage) -> int:
    """The characters that the tokenizer will be given."""
    if isinstance(passage.content, str):
        return len(passage.content)
    return len(passage.text) + _TURN_CHARACTERS * len(passage.content) + len(str(passage.content[0].get("tools", "")))


def tokenised(entries: Iterable[Entry], encoder: Encoder, wanted: float) -> Iterator[tuple[Entry, list[int]]]:
    """Entries with their tokens, encoded in batches that go little beyond the `wanted` tokens."""
    entries = iter(entries)
    while batch := _take(entries, min(_BATCH_CHARACTERS, max(4 * wanted, RUN))):
        contents = (entry.passage.content for entry in batch)
        texts = [content if isinstance(content, str) else encoder.render(content) for content in contents]
        for entry, ids in zip(batch, encoder.encode(texts), strict=True):
            wanted -= len(ids)
            ids = encoder.opened(ids) if entry.passage.first else ids
            yield entry, encoder.ended(ids) if entry.passage.last else ids


def _take(entries: Iterator[Entry], characters: float) -> list[Entry]:
    batch = []
    for entry in entries:
        batch.append(entry)
        characters -= _size(entry.passage)
        if characters <= 0 or len(batch) == _BATCH_ROWS:
            break
    return batch
