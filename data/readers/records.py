"""A row of any format becomes a text or a conversation."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from linconvert.common.errors import UserError
from linconvert.common.terminal import plain

MAX_ROW = 2**26
"""Characters in one row."""
MAX_DEPTH = 100
"""Lists and objects inside one another."""

Messages = list[dict[str, str]]

_CONVERSATIONS = ("messages", "conversations", "conversation")
# The field of the question, of what comes with it, and of the answer: Alpaca's, Dolly's and their relatives.
_EXCHANGES = (
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("prompt", "input", "completion"),
    ("prompt", "input", "response"),
    ("question", "context", "answer"),
)
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Row(NamedTuple):
    value: Any
    """Whatever the format gave, or a `Malformed`."""
    where: str


@dataclass
class Malformed(Exception):
    """One row cannot be used. A few are skipped; many mean that we misread the file."""

    reason: str
    detail: str = ""
    about_fields: bool = False


class NoTextField(UserError):
    """A file's rows have no field that we know to hold text."""


class Document(NamedTuple):
    content: str | Messages
    field: str


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a row of more than {MAX_ROW:,} characters. Split it, with one row on each line.")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: nested more than {MAX_DEPTH} deep.")


@lru_cache(maxsize=1024)
def field_name(name: object) -> str:
    """Field names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\u00a0\u200b\"'").lower())


def composed(text: str) -> str:
    """Accents as one character with their letter, which is how a teacher knows them. macOS writes them apart."""
    return unicodedata.normalize("NFC", text)


def text_fields(names: Iterable[object], text_field: str | None) -> tuple[str, ...]:
    """Which of a row's fields hold its text, best first; none if we cannot tell."""
    present = set(map(field_name, names))
    if text_field is not None:
        return tuple({field_name(text_field), field_name(text_field.partition(".")[0])} & present)
    found = [name for name in (*_CONVERSATIONS, "text") if name in present]
    for exchange in _EXCHANGES:
        if {exchange[0], exchange[2]} <= present:
            found += [name for name in (*exchange, "system") if name in present]
    return tuple(dict.fromkeys(found)) or (("content",) if "content" in present and "role" not in present else ())


def is_message(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and bool({"role", "from"} & set(map(field_name, value)))
        and bool({"content", "value"} & set(map(field_name, value)))
    )


def no_field(names: Iterable[object], text_field: str | None, guess: object = None) -> Malformed:
    listed = [plain(name, limit=40) for name in names][:12]
    wanted = f'"{text_field}"' if text_field else '"text" or "messages"'
    found = ", ".join(f'"{name}"' for name in listed) or "none"
    return Malformed(
        f"no {wanted} field", f" (found {found}). Pass --text-field {plain(guess or 'NAME', limit=40)}", True
    )


def to_document(value: object, text_field: str | None) -> Document:
    """The row's text or conversation, which may be empty. Raises `Malformed`."""
    if isinstance(value, Malformed):
        raise value
    if value is None or isinstance(value, str | list):
        return Document(_content(value), "messages" if isinstance(value, list) else "text")
    if not isinstance(value, Mapping):
        raise Malformed("not a text or an object", about_fields=True)
    row = _by_name(value)
    names = text_fields(row, text_field)
    if not names:
        strings = [name for name in value if isinstance(value[name], str | list)]
        raise no_field(value, text_field, max(strings, key=lambda name: len(str(value[name])), default=None))
    if text_field is not None:
        return Document(_content(_follow(row, text_field)), text_field)
    for name in _CONVERSATIONS:
        if row.get(name):
            return Document(_conversation(row[name], row.get("system")), name)
    # Alpaca's own "text" field repeats the others in a prompt format that the teacher never saw.
    for question, extra, answer in _EXCHANGES:
        if row.get(question) and row.get(answer) not in (None, ""):
            return Document(_exchange(row, question, extra, answer), f"{question} and {answer}")
    name = "content" if names == ("content",) else "text"
    return Document(_content(row.get(name)), name)


def _by_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    # Where names differ only in case, the one in lower case wins.
    return {field_name(name): row[name] for name in sorted(row, key=lambda name: name == field_name(name))}


def _follow(row: dict[str, Any], path: str) -> Any:
    """The field `path`, or else the nested field that its dots spell."""
    if field_name(path) in row:
        return row[field_name(path)]
    value: Any = row
    for name in path.split("."):
        if not isinstance(value, Mapping) or field_name(name) not in (fields := _by_name(value)):
            raise no_field(value if isinstance(value, Mapping) else row, path)
        value = fields[field_name(name)]
    return value


def _content(value: object) -> str | Messages:
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return _text("\n".join(value))
    return _conversation(value) if isinstance(value, list) else _text(value)


def _text(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise Malformed("not text", f" (found {type(value).__name__})")
    text = value.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else composed(text.encode("utf-8", "replace").decode("utf-8"))


def _exchange(row: dict[str, Any], question: str, extra: str, answer: str) -> Messages:
    if isinstance(row[question], list) and isinstance(row[answer], list):
        return _conversation(row[question] + row[answer])
    asked = "\n\n".join(filter(None, (_turn_text(row[question]), _turn_text(row.get(extra)))))
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": row[answer]}]
    return _conversation(turns, row.get("system"))


def _conversation(turns: object, system: object = None) -> Messages:
    if isinstance(turns, str):  # A table's cell holds it as JSON.
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            raise Malformed("the messages are not a JSON list") from None
    if not isinstance(turns, list):
        raise Malformed("the messages are not a list")
    if system and isinstance(system, str):
        turns = [{"role": "system", "content": system}, *turns]
    return [message for message in map(_message, turns) if message["content"].strip()]


def _message(turn: object) -> dict[str, str]:
    fields = _by_name(turn) if isinstance(turn, Mapping) else {}
    role = fields.get("role") or fields.get("from")
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "text", "tool_calls"}:
        raise Malformed('a message without "role" and "content", or "from" and "value"')
    role = field_name(_text(role))
    content = fields.get("content") or fields.get("value") or fields.get("text")
    return {"role": _ROLES.get(role, role), "content": _turn_text(content)}


def _turn_text(content: object) -> str:
    if isinstance(content, list):  # Parts, of which images and sounds have no text.
        parts = (_by_name(part).get("text") if isinstance(part, Mapping) else part for part in content)
        return "\n".join(filter(None, map(_text, parts)))
    return str(content) if isinstance(content, int | float) else _text(content)
