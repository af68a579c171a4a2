"""JSON and JSON Lines, a row at a time whatever the file's size. The content tells them apart, not the name."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from linconvert.common.errors import UserError
from linconvert.data.readers import fields
from linconvert.data.readers.chats import is_message
from linconvert.data.readers.fields import Malformed, Row, field_name, too_deep, too_long
from linconvert.data.readers.records import text_fields

# Not strict: raw tabs inside strings are common and mean what they say.
_DECODER = json.JSONDecoder(strict=False)
_CONTENT = re.compile(r"\S")
# Comments, and the fence around what was copied from a chat or a README. No JSON value starts like these.
_COMMENTS = ("#", "//", "```")
_CHAT_START = re.compile(r'\[\s*\{\s*"(role|from|content|value)"', re.IGNORECASE)
_ROLE = re.compile(r'"(role|from)"\s*:\s*"(system|user|human)"', re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')


def looks_like_json(head: str) -> bool:
    """Whether a text starts with a JSON object or an array of them, or else most of its first lines do."""
    lines = _first_lines(head)
    return bool(_JSON_START.match(head)) or sum(bool(_JSON_START.match(line)) for line in lines) > max(
        2, len(lines) / 2
    )


def split_lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Lines with their ends. Only LF ends one: `str.splitlines` also breaks at characters that texts contain."""
    pending: list[str] = []
    size, number = 0, 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        if size + len(ended[0] if ended else rest) > fields.MAX_ROW:
            raise too_long(f"{name}, line {number}")
        for line in ended:
            yield "".join([*pending, line, "\n"])
            pending, size, number = [], 0, number + 1
        pending.append(rest)
        size += len(rest)
    if size:
        yield "".join(pending)


def read_json(chunks: Iterator[str], name: str, text_field: str | None) -> Iterator[Row]:
    """The rows of a file's text. A bad line of JSON Lines is one `Malformed` row; bad JSON refuses the file."""
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    rows = _read_values(_Buffer(chunks, name)) if _spans_lines(head) else _read_lines(chunks, name)
    for row in rows:
        yield from _unwrapped(row, text_field)


def _first_lines(head: str) -> list[str]:
    lines = (line for line in head.split("\n", 200) if line.strip() and not line.lstrip().startswith(_COMMENTS))
    return list(itertools.islice(lines, 20))


def _is_whole_chat(line: str) -> bool:
    try:
        return line.startswith("[") and is_message(_DECODER.decode(line)[0])
    except (ValueError, RecursionError, IndexError):
        return False


def _spans_lines(head: str) -> bool:
    """Whether a file's values may span lines. Its second line decides where the first could be a row cut short."""
    lines = _first_lines(head)
    if sum(map(_is_whole_chat, lines)) > len(lines) / 2:
        return False
    first, second, *_ = [*lines, "", ""]
    first = first.strip()
    # An array of documents may begin {"content": ...} too, but no line after it then begins the same way.
    if _CHAT_START.match(first) and (_CHAT_START.match(second) or _ROLE.search(first)):
        return second[:1] not in ("[", "") and not first.endswith("]")
    is_open_object = first.startswith("{") and not first.rstrip(" ,").endswith("}")
    return first.startswith("[") or (is_open_object and second[:1] not in ("{", ""))


def _read_lines(chunks: Iterator[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(split_lines(chunks, name), 1):
        where = f"{name}, line {number}"
        if not (line := line.strip().strip("\x1a\x1e").removesuffix(",")) or line.startswith(_COMMENTS):
            continue
        try:
            value = _DECODER.decode(line)
        except RecursionError:
            raise too_deep(where) from None
        except ValueError as error:
            value = Malformed("not valid JSON", f" ({_cause(error)})")
        yield Row(_shallow(value, where), where)


def _read_values(buffer: "_Buffer") -> Iterator[Row]:
    """Top-level values one after another, with an array's items taken singly."""
    while start := buffer.peek():
        if start != "[":
            yield buffer.value()
        elif (first := next(items := _read_items(buffer), None)) is None:
            continue
        elif is_message(first.value):
            yield Row([first.value, *(item.value for item in items)], first.where)
        else:
            yield first
            yield from items


def _read_items(buffer: "_Buffer") -> Iterator[Row]:
    buffer.take("[")
    while not buffer.take("]"):
        yield buffer.value()
        if not buffer.take(",") and buffer.peek() != "]":
            raise UserError(f"{buffer.where}: not valid JSON (expected a comma or a closing bracket).")


def _unwrapped(row: Row, text_field: str | None) -> Iterator[Row]:
    """The rows in {"data": [...]} and in pandas' {"text": {"0": ...}}, or else `row` itself."""
    if not isinstance(row.value, dict):
        yield row
        return
    names = text_fields(row.value, text_field)
    tables = [value for value in row.value.values() if _is_table(value, text_field)]
    columns = [value for name, value in row.value.items() if field_name(name) in names]
    if not names and tables:
        values = list(itertools.chain.from_iterable(tables))
    elif columns and all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns):
        whole = {name: column for name, column in row.value.items() if isinstance(column, dict)}
        values = [{name: column.get(index) for name, column in whole.items()} for index in columns[0]]
    else:
        yield row
        return
    yield from (Row(value, f"{row.where}, item {number}") for number, value in enumerate(values, 1))


def _is_table(value: object, text_field: str | None) -> bool:
    return isinstance(value, list) and any(isinstance(row, dict) and text_fields(row, text_field) for row in value[:8])


def _shallow(value: Any, where: str) -> Any:
    level = [value]
    for _ in range(fields.MAX_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, list | dict)]):
            return value
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)


def _cause(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting").lower()
    return "a number is too long"


class _Buffer:
    """A window that slides over the text of a JSON file."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name = chunks, name
        self.text, self.at, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def peek(self) -> str:
        """The next character outside white space and comments, or "" at the end."""
        while True:
            match = _CONTENT.search(self.text, self.at)
            self._advance(match.start() if match else len(self.text))
            if match and match[0] not in "#/`":
                return match[0]
            if match and (end := self.text.find("\n", self.at)) > 0:
                self._advance(end)
            elif not self._grow():
                return ""

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Row:
        self.peek()
        where = self.where
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise too_deep(where) from None
            except ValueError as error:
                stop = getattr(error, "pos", self.at)
                line = self.line + self.text.count("\n", self.at, stop)
                cut_off = stop > len(self.text) - 16 or "unterminated" in _cause(error)
                if not (cut_off and self._grow()):
                    raise UserError(f"{self.name}, line {line}: not valid JSON ({_cause(error)}).") from None
                continue
            if end - self.at > fields.MAX_ROW:
                raise too_long(where)
            if end < len(self.text) or not self._grow():  # A number may go on in the next chunk.
                self._advance(end)
                return Row(_shallow(value, where), where)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _grow(self) -> bool:
        """Double the unread text, so that a long row is parsed only a few times."""
        parts, size = [self.text[self.at :]], len(self.text) - self.at
        if size > fields.MAX_ROW:
            raise too_long(self.where)
        goal = min(2 * size, fields.MAX_ROW)
        while size <= goal and (chunk := next(self.chunks, "")):
            parts.append(chunk)
            size += len(chunk)
        if len(parts) > 1:
            self.text, self.at = "".join(parts), 0
        return len(parts) > 1
