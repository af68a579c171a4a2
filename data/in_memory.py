"""Data that the API is handed as objects. It is saved as JSON Lines, so that a stopped run can read it again."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from linconvert.common.errors import UserError
from linconvert.common.terminal import say, short_bytes
from linconvert.data.readers.files import SUFFIXES
from linconvert.data.sources import parse_source

# Enough for the corpus to draw its sample from. An iterable may have no end.
_BYTES_PER_TOKEN = 8
_SPARE_BYTES = 2**26


class Sources(tuple[str, ...]):
    """Strings that are values of --data, whatever they look like."""


def as_sources(data: object) -> tuple[str, ...] | None:
    """`data` as values of --data, or None if it is rows of text."""
    if isinstance(data, str | os.PathLike):
        return (os.fspath(data),)
    if isinstance(data, Sources):
        return data
    if not isinstance(data, list | tuple) or not data:
        return None
    # Among single words, one source shows that the others are mistyped sources.
    enough = any if all(isinstance(item, str) and len(item.split()) == 1 for item in data) else all
    if any(isinstance(item, os.PathLike) for item in data) or enough(map(_names_a_source, data)):
        return tuple(map(str, data))
    return None


def _names_a_source(item: object) -> bool:
    if not isinstance(item, str):
        return False
    try:
        parse_source(item)
    except UserError:
        # A mistyped file name should be refused, not trained on.
        return len(item.split()) == 1 and item.lower().endswith(SUFFIXES)
    return True


def save_rows(data: Any, root: Path, tokens: int) -> Path:
    """Writes enough of `data` for a run of `tokens` to a file in `root`, which is named after its content."""
    limit, digest = _BYTES_PER_TOKEN * tokens + _SPARE_BYTES, hashlib.sha256()
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        partial = Path(scratch, "rows.jsonl")
        with partial.open("wb") as file:
            for line in _lines(_rows(data, limit)):
                file.write(line)
                digest.update(line)
                if file.tell() >= limit:
                    say(f"Read {short_bytes(limit, 1000)} of the data, which is enough for this run.")
                    break
        if not partial.stat().st_size:
            raise UserError("data has no rows. If it is a generator, it may be used up.")
        path = root / f"{digest.hexdigest()[:16]}.jsonl"
        # The tokenised corpus is reused as long as its file's modification time stays.
        return path if path.exists() else partial.replace(path)


def _rows(data: Any, limit: int) -> Iterable[object]:
    if isinstance(data, Mapping):
        raise UserError(f'data is a {type(data).__name__}. Pass one split or column of it, such as data["train"].')
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise UserError(f"data takes paths, Hub ids, a Dataset, or strings or chats, not {type(data).__name__}.")
    # Iterating over a DataFrame gives its columns' names.
    if hasattr(data, "iterrows"):
        return (row.to_dict() for _, row in data.iterrows())
    # By its method, since `datasets` is slow to import.
    if hasattr(data, "flatten_indices") and data.data.nbytes > limit:  # type: ignore[attr-defined]
        # The first rows of a sorted data set are no sample of it.
        data = data.shuffle(seed=0, keep_in_memory=True)  # type: ignore[attr-defined]
    rows: Iterable[object] = data
    return rows


def _lines(rows: Iterable[object]) -> Iterator[bytes]:
    for number, row in enumerate(rows):
        if isinstance(row, str):
            record: object = {"text": row}
        elif isinstance(row, list | tuple):
            record = {"messages": row}
        elif isinstance(row, Mapping):
            record = dict(row)
        else:
            advice = "Pass files in a list" if isinstance(row, os.PathLike) else "Expected a string, a chat or a dict"
            raise UserError(f"data[{number}] is of type {type(row).__name__}. {advice}.")
        line = json.dumps(record, ensure_ascii=False, skipkeys=True, default=_plain_value) + "\n"
        # A lone surrogate becomes the escape that JSON has for it.
        yield line.encode(errors="backslashreplace")


def _plain_value(value: object) -> object:
    """Arrays as lists. Other columns, such as images and dates, hold no text."""
    return value.tolist() if hasattr(value, "tolist") else None
