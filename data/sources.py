"""What one `--data` names, and its documents, with an account of the rows that were skipped."""

import glob
import math
import os
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from linconvert.common.errors import UserError
from linconvert.common.files import user_path
from linconvert.common.text import NotText
from linconvert.data.folders import Listing, SkippedFile
from linconvert.data.readers.chats import Messages, message_text
from linconvert.data.readers.fields import Malformed, NoTextField, Row, composed
from linconvert.data.readers.files import SUFFIXES, Piece, pieces, read_file
from linconvert.data.readers.hub import HubData, read_hub
from linconvert.data.readers.records import to_document

MAX_MALFORMED = 0.1
"""With a larger fraction of malformed rows, we are probably misreading the file."""
_LEAST_PER_FILE = 2**20
_WEIGHT = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+))")
_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")


@dataclass(frozen=True)
class DataSource:
    """One --data: local files or a data set on the Hub."""

    name: str
    files: tuple[Path, ...] = ()
    hub: HubData | None = None
    weight: float | None = None
    listing: Listing | None = None
    """Of a folder or a pattern. Among its files, those that hold no text are skipped and not refused."""


class Passage(NamedTuple):
    """A document, or one piece of a long one."""

    content: str | Messages
    first: bool = True
    last: bool = True

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(map(message_text, self.content))


@dataclass
class Tally:
    """Counts of what was read from one source, and of what was not."""

    files: int = 0
    rows: int = 0
    characters: int = 0
    complete: bool = True
    """Whether the source was read to its end."""
    fields: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    skipped_files: list[SkippedFile] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    """What else the user should know about rows that were used."""

    def skip(self, reason: str, where: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, where)


def parse_source(given: str) -> DataSource:
    """PATH, PATTERN or OWNER/NAME[@REVISION][:CONFIG[:SPLIT]], each with an optional :WEIGHT."""
    name, weight = given, None
    if not os.path.lexists(given) and (match := _WEIGHT.fullmatch(given)):
        name, weight = match[1], float(match[2])
        if not 0 < weight < math.inf:
            raise UserError(f"--data {given}: a weight must be above 0.")
    if not name.strip():
        raise UserError("--data is empty. Name a file, a folder or a data set on the Hub.")
    path = user_path(name)
    if os.path.lexists(path) and not path.is_dir():
        if not path.exists():
            raise UserError(f"--data {name}: a link that leads nowhere.")
        if not path.is_file():
            raise UserError(f"--data {name}: not a regular file. Save a pipe's output to a file first.")
        return DataSource(name, (path,), weight=weight)
    matches = [str(path)] if os.path.lexists(path) else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if matches:
        listing = Listing()
        for found in matches:
            listing.add(Path(found))
        if not listing.files:
            raise UserError(f"--data {name}: there are no files to read in it.{_example(listing.skipped)}")
        return DataSource(name, tuple(listing.files), weight=weight, listing=listing)
    if (hub := _HUB.fullmatch(name)) and not hub[1].lower().endswith(SUFFIXES):
        return DataSource(name, hub=HubData(hub[1], hub[2], hub[3] or None, hub[4]), weight=weight)
    raise UserError(f"--data {name}: no such file or folder. A data set on the Hub is named OWNER/NAME.")


def read_source(
    source: DataSource, tally: Tally, text_field: str | None, *, limit: float = math.inf, seed: int = 0
) -> Iterator[Passage]:
    """About `limit` characters, shared among the files by size, so that the first ones do not use it all up."""
    if source.hub is not None:
        yield from _read_rows(read_hub(source.hub, seed), tally, text_field, limit)
    tally.skipped_files += source.listing.skipped if source.listing else []
    fieldless: NoTextField | None = None
    files = [(file, file.stat().st_size + 1) for file in source.files]
    unread = sum(size for _, size in files)
    if unread > limit:
        random.Random(seed).shuffle(files)
    for file, size in files:
        if tally.characters >= limit:
            tally.complete = False
            break
        allowance = max((limit - tally.characters) * size / unread, min(limit, _LEAST_PER_FILE))
        rows_before, unread = tally.rows, unread - size
        try:
            yield from _read_rows(read_file(file, text_field), tally, text_field, tally.characters + allowance)
        except (NotText, NoTextField) as error:
            if source.listing is None or tally.rows > rows_before:
                raise
            tally.skipped_files.append(SkippedFile(type(error).__name__, str(error)))
            if isinstance(error, NoTextField):
                # A copy, since the error's traceback holds the rows.
                fieldless = fieldless or NoTextField(str(error))
            continue
        if tally.rows > rows_before:
            tally.files += 1
        elif source.listing is not None:
            tally.skipped_files.append(SkippedFile("no rows", f"{file}: no rows."))
    if not tally.characters:
        raise fieldless or UserError(f"--data {source.name}: there is no text in it.{_example(tally.skipped_files)}")


def text_passages(text: str) -> list[Passage]:
    """One document, in pieces if it is long."""
    return [Passage(str(piece), number == 0, piece.last) for number, piece in enumerate(pieces([text]))]


def _example(skipped: list[SkippedFile]) -> str:
    return f" Skipped {skipped[-1].message}" if skipped else ""


def _read_rows(rows: Iterator[Row], tally: Tally, text_field: str | None, limit: float) -> Iterator[Passage]:
    """The rows of one file. Its malformed rows count as skipped only if there prove to be few."""
    good, first = 0, True
    bad, refusal = Tally(), UserError()
    for value, where, note in rows:
        if tally.characters >= limit:
            tally.complete = False
            break
        try:
            passages = [Passage(composed(str(value)), first, value.last)] if isinstance(value, Piece) else None
            passages = passages or _passages(value, text_field, tally)
        except Malformed as problem:
            if not bad.skipped:
                kind = NoTextField if problem.about_fields else UserError
                refusal = kind(f"{where}: {problem.reason}{problem.detail}.")
            bad.skip(problem.reason, where)
            if bad.skipped.total() > 100 + good:
                break
            continue
        good, first = good + 1, passages[-1].last
        tally.rows += passages[0].first
        if note:
            tally.notes[note] += 1
        if not any(passage.text.strip() for passage in passages):
            tally.skip("empty", where)
            continue
        for passage in passages:
            tally.characters += len(passage.text)
            yield passage
    if bad.skipped.total() > MAX_MALFORMED * (good + bad.skipped.total()):
        raise refusal
    tally.rows += bad.skipped.total()
    tally.skipped += bad.skipped
    tally.first_skipped = bad.first_skipped | tally.first_skipped


def _passages(value: object, text_field: str | None, tally: Tally) -> list[Passage]:
    content, name = to_document(value, text_field, tally.notes)
    tally.fields[name] += bool(content)
    return text_passages(content) if isinstance(content, str) else [Passage(content)]
