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
from linconvert.data.readers.files import SUFFIXES, Piece, pieces, read_file
from linconvert.data.readers.hub import HubData, read_hub
from linconvert.data.readers.records import Malformed, Messages, NoTextField, Row, composed, to_document

MALFORMED_SHARE = 0.1
"""With more malformed rows than this, we are probably misreading the file."""
_LEAST_PER_FILE = 2**20
_WEIGHT = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+))")
_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...] = ()
    hub: HubData | None = None
    weight: float | None = None
    gathered: bool = False
    """The files come from a folder or a pattern, and may have strays among them."""


class Passage(NamedTuple):
    """A document, or one piece of a long one."""

    content: str | Messages
    first: bool = True
    last: bool = True

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(turn["content"] for turn in self.content)


@dataclass
class Tally:
    """What reading one source came to."""

    rows: int = 0
    characters: int = 0
    complete: bool = True
    fields: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    strays: list[UserError] = field(default_factory=list)

    def skip(self, reason: str, where: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, where)


def parse_source(given: str) -> Source:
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
        if not path.is_file():
            raise UserError(f"--data {name}: not a regular file. Save a pipe's output to a file first.")
        return Source(name, (path,), weight=weight)
    matches = [str(path)] if os.path.lexists(path) else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if matches:
        files = tuple(dict.fromkeys(file for match in matches for file in _files_under(Path(match))))
        if not files:
            raise UserError(f"--data {name}: there are no files in it.")
        return Source(name, files, weight=weight, gathered=True)
    if (hub := _HUB.fullmatch(name)) and not hub[1].lower().endswith(SUFFIXES):
        return Source(name, hub=HubData(hub[1], hub[2], hub[3] or None, hub[4]), weight=weight)
    raise UserError(f"--data {name}: no such file or folder. A data set on the Hub is named OWNER/NAME.")


def read_source(
    source: Source, tally: Tally, text_field: str | None, *, limit: float = math.inf, seed: int = 0
) -> Iterator[Passage]:
    """About `limit` characters, shared among the files by size, so that the first ones do not use it all up."""
    if source.hub is not None:
        yield from _read_rows(read_hub(source.hub, seed), tally, text_field, limit)
    files = [(file, file.stat().st_size + 1) for file in source.files]
    unread = sum(size for _, size in files)
    if unread > limit:
        random.Random(seed).shuffle(files)
    for file, size in files:
        if tally.characters >= limit:
            tally.complete = False
            break
        share = max((limit - tally.characters) * size / unread, min(limit, _LEAST_PER_FILE))
        rows, unread = tally.rows, unread - size
        try:
            yield from _read_rows(read_file(file, text_field), tally, text_field, tally.characters + share)
        except (NotText, NoTextField) as error:
            if not source.gathered or tally.rows > rows:
                raise
            tally.strays.append(type(error)(str(error)))  # Without its traceback, which holds the rows.
    if not tally.characters:
        fieldless = (stray for stray in tally.strays if isinstance(stray, NoTextField))
        raise next(fieldless, UserError(f"--data {source.name}: there is no text in it."))


def _files_under(path: Path) -> Iterator[Path]:
    """Leaves out hidden files, and conversions, which change while they run."""
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and not Path(folder, name, ".linconvert").exists()
        )
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


def _read_rows(rows: Iterator[Row], tally: Tally, text_field: str | None, limit: float) -> Iterator[Passage]:
    """The rows of one file. Its malformed rows count as skipped only if there prove to be few."""
    good, first = 0, True
    bad, refusal = Tally(), UserError()
    for value, where in rows:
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
        if not any(passage.text.strip() for passage in passages):
            tally.skip("empty", where)
            continue
        for passage in passages:
            tally.characters += len(passage.text)
            yield passage
    if bad.skipped.total() > MALFORMED_SHARE * (good + bad.skipped.total()):
        raise refusal
    tally.rows += bad.skipped.total()
    tally.skipped += bad.skipped
    tally.first_skipped = bad.first_skipped | tally.first_skipped


def _passages(value: object, text_field: str | None, tally: Tally) -> list[Passage]:
    content, name = to_document(value, text_field)
    tally.fields[name] += bool(content)
    if not isinstance(content, str):
        return [Passage(content)]
    return [Passage(str(piece), number == 0, piece.last) for number, piece in enumerate(pieces([content]))]
