"""A row of any format becomes a document: a text or a conversation."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from linconvert.common.terminal import plain
from linconvert.data.readers.chats import Messages, content_text, history_turns, is_message, parsed_list, to_messages
from linconvert.data.readers.fields import Malformed, by_name, clean_text, field_name


class _Exchange(NamedTuple):
    """The field names of a question and its answer, as in Alpaca, Dolly and their relatives."""

    question: str
    context: str
    answer: str


_CONVERSATIONS = ("messages", "conversations", "conversation")
_EXCHANGES = (
    _Exchange("instruction", "input", "output"),
    _Exchange("instruction", "context", "response"),
    _Exchange("prompt", "input", "completion"),
    _Exchange("prompt", "input", "response"),
    _Exchange("question", "context", "answer"),
)
# Fields beside a conversation or an exchange that belong to it.
_CHAT_FIELDS = ("system", "system_prompt", "history", "tools", "functions")


class Document(NamedTuple):
    content: str | Messages
    field: str
    """Where it was found, for the summary."""


def text_fields(names: Iterable[object], text_field: str | None) -> tuple[str, ...]:
    """The canonical names of the fields that a row's document is made from, best first; none if we cannot tell."""
    present = set(map(field_name, names))
    if text_field is not None:
        return tuple({field_name(text_field), field_name(text_field.partition(".")[0])} & present)
    found = [name for name in (*_CONVERSATIONS, "text") if name in present]
    for exchange in _EXCHANGES:
        if {exchange.question, exchange.answer} <= present:
            found += [name for name in (*exchange, "input", "context") if name in present]
    if set(found) - {"text"}:
        found += [name for name in _CHAT_FIELDS if name in present]
    return tuple(dict.fromkeys(found)) or (("content",) if "content" in present and "role" not in present else ())


def no_field(names: Iterable[object], text_field: str | None, guess: object = None) -> Malformed:
    """The complaint about a row with these fields. `guess` is the one to suggest."""
    listed = [plain(name, limit=40) for name in names][:12]
    wanted = f'"{text_field}"' if text_field else '"text" or "messages"'
    found = ", ".join(f'"{name}"' for name in listed) or "none"
    advice = f"Pass --text-field {plain(guess or 'NAME', limit=40)}"
    return Malformed(f"no {wanted} field", f" (found {found}). {advice}", about_fields=True)


def to_document(value: object, text_field: str | None, notes: Counter[str]) -> Document:
    """The row's text or conversation, which may be empty. `notes` counts what was left out. Raises `Malformed`."""
    if isinstance(value, Malformed):
        raise value
    if value is None or isinstance(value, str | list):
        return Document(_content(value, notes), "messages" if isinstance(value, list) else "text")
    if not isinstance(value, Mapping):
        raise Malformed("not a text or an object", about_fields=True)
    row = by_name(value)
    names = text_fields(row, text_field)
    if not names:
        strings = [name for name in value if isinstance(value[name], str | list)]
        raise no_field(value, text_field, max(strings, key=lambda name: len(str(value[name])), default=None))
    if text_field is not None:
        content = _follow(row, text_field)
        is_chat = isinstance(content, list) and not all(isinstance(item, str) for item in content)
        return Document(_chat(row, content, notes) if is_chat else _content(content, notes), text_field)
    for name in _CONVERSATIONS:
        if row.get(name):
            return Document(_chat(row, parsed_list(row[name], "messages"), notes), name)
    # Before "text": Alpaca's repeats the other fields in a prompt format that the teacher never saw.
    for exchange in _EXCHANGES:
        asks = exchange.question in row and (row[exchange.question] or row.get(exchange.context))
        if asks and row.get(exchange.answer) not in (None, ""):
            turns = _exchange_turns(row, exchange, notes)
            return Document(_chat(row, turns, notes), f"{exchange.question} and {exchange.answer}")
    name = "content" if names == ("content",) else "text"
    return Document(_content(row.get(name), notes), name)


def _follow(row: dict[str, Any], path: str) -> Any:
    """The field `path`, or else the nested field that its dots spell."""
    if field_name(path) in row:
        return row[field_name(path)]
    value: Any = row
    for name in path.split("."):
        if not isinstance(value, Mapping) or field_name(name) not in (fields := by_name(value)):
            raise no_field(value if isinstance(value, Mapping) else row, path)
        value = fields[field_name(name)]
    return value


def _content(value: object, notes: Counter[str]) -> str | Messages:
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return clean_text("\n".join(value))
    return to_messages(value, notes) if isinstance(value, list) else clean_text(value)


def _chat(row: dict[str, Any], turns: list[object], notes: Counter[str]) -> Messages:
    system, tools = row.get("system") or row.get("system_prompt"), row.get("tools") or row.get("functions")
    # --text-field may have named the history itself.
    earlier = [] if turns is row.get("history") else history_turns(row.get("history"))
    return to_messages([*earlier, *turns], notes, system, tools)


def _exchange_turns(row: dict[str, Any], exchange: _Exchange, notes: Counter[str]) -> list[object]:
    """Either side may be a text, or a list of messages."""
    question, answer = row[exchange.question], row[exchange.answer]
    if not _is_chat(question):
        parts = (content_text(part, notes) for part in (question, row.get("input"), row.get("context")))
        question = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    return [*question, *(answer if _is_chat(answer) else [{"role": "assistant", "content": answer}])]


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])
