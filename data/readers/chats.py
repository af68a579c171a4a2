"""Conversations in the layouts that data sets use, normalised to transformers' chat format."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from linconvert.common.terminal import plain
from linconvert.data.readers.fields import Malformed, by_name, clean_text, field_name

Message = dict[str, Any]
"""Always "role" and "content"; at times "tool_calls", "tool_call_id" or "name". The first may hold the "tools"."""
Messages = list[Message]

_ALIASES = {
    "system": "system developer system_prompt",
    "user": "user human prompter",
    "assistant": "assistant ai gpt chatgpt bot chatbot model bard bing function_call tool_call",
    "tool": "tool function observation ipython function_response tool_response tool_result",
}
_ROLES = {alias: role for role, aliases in _ALIASES.items() for alias in aliases.split()}
_ROLE_KEYS = ("role", "from", "speaker", "author", "sender", "type")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_CALL_KEYS = ("tool_calls", "toolcalls", "function_call", "function_calls", "functioncall")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def is_message(value: object) -> bool:
    """Whether a JSON array that starts with `value` is one conversation, and not a list of documents."""
    if not isinstance(value, Mapping):
        return False
    fields = by_name(value)
    if fields.keys() & {"role", "from"} and fields.keys() & {"content", "value"}:
        return True
    return field_name(str(_first(fields, _ROLE_KEYS))) in _ROLES and _has_content(fields)


def to_messages(turns: object, notes: Counter[str], system: object = None, tools: object = None) -> Messages:
    """The turns that say something. What is left out or not recognised is counted in `notes`. Raises `Malformed`."""
    turns = parsed_list(turns, "messages")
    if system_text := content_text(system, notes):
        turns = [{"role": "system", "content": system_text}, *turns]
    messages = [message for turn in turns for message in _messages(turn, notes)]
    messages = [message for message in messages if message["content"].strip() or "tool_calls" in message]
    if messages and tools and (definitions := parsed_list(tools, "tools")):
        messages[0]["tools"] = _plain_json(definitions)
    return messages


def history_turns(history: object) -> list[object]:
    """Earlier turns, given as messages or as [question, answer] pairs."""
    turns: list[object] = []
    for item in parsed_list(history, "history") if history else ():
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return turns


def parsed_list(value: object, name: str) -> list[Any]:
    """A list, which a table's cell holds as JSON."""
    value = _parsed(value)
    if not isinstance(value, list):
        raise Malformed(f'"{name}" is not a JSON list')
    return value


def content_text(content: object, notes: Counter[str]) -> str:
    """The text of a string, a number or a list of content parts."""
    if not isinstance(content, list):
        return str(content) if isinstance(content, int | float) else clean_text(content)
    texts = []
    for part in content:
        fields = by_name(part) if isinstance(part, Mapping) else {"text": part}
        if (text := _first(fields, ("text", "content", "value"))) is not None:
            texts.append(clean_text(text))
        elif thought := _first(fields, _REASONING_KEYS):
            texts.append(_thinking(thought) + "\n")
        elif fields.get("type") != "text":
            kind = fields.get("type") or next(iter(fields), "empty")
            notes[f'Left out message parts that have no text ("{plain(kind, limit=40)}")'] += 1
    return "\n".join(filter(None, texts))


def message_text(message: Message) -> str:
    """The content, with any tool calls spelled out as Hermes and Qwen do."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


def _messages(turn: object, notes: Counter[str]) -> Iterator[Message]:
    """One turn is one message, unless it holds tool results as content parts."""
    fields = by_name(turn) if isinstance(turn, Mapping) else {}
    given = _first(fields, _ROLE_KEYS)
    if not isinstance(given, str) or not _has_content(fields):
        raise Malformed('a message without "role" and "content", or "from" and "value"')
    given = field_name(clean_text(given))
    if given not in _ROLES:
        notes[f'Kept the unknown role "{plain(given, limit=40)}" (not system, user, assistant or tool)'] += 1
    role, content = _ROLES.get(given, given), _first(fields, _CONTENT_KEYS)

    calls = _parsed(_first(fields, _CALL_KEYS) or [])
    if isinstance(calls, str):
        # Calls that are written as code, such as f(x=1), stay text.
        calls, content = [], f"{content_text(content, notes)}\n{calls}".strip()
    calls = list(calls) if isinstance(calls, list) else [calls]
    if given in ("function_call", "tool_call") and isinstance(call := _parsed(content), Mapping) and "name" in call:
        calls, content = [*calls, call], None
    if role == "tool" and _is_record(content):
        content = json.dumps(_plain_json(content), ensure_ascii=False)
    if isinstance(content, list):
        calls += _parts_of_type(content, "tool_use")
        for result in _parts_of_type(content, "tool_result"):
            yield {"role": "tool", "content": content_text(result.get("content"), notes)}
        content = [part for part in content if _part_type(part) not in ("tool_use", "tool_result")]

    message: Message = {"role": role, "content": content_text(content, notes)}
    if thought := _first(fields, _REASONING_KEYS):
        message["content"] = f"{_thinking(thought)}\n\n{message['content']}"
    if calls:
        message["tool_calls"] = list(map(_tool_call, calls))
    if role == "tool":
        message |= {key: clean_text(str(fields[key])) for key in ("tool_call_id", "name") if fields.get(key)}
    yield message


def _tool_call(call: object) -> dict[str, Any]:
    """With its arguments as an object, which is what chat templates expect. OpenAI's format has them as a string."""
    outer = by_name(call) if isinstance(call, Mapping) else {}
    function = by_name(outer["function"]) if isinstance(outer.get("function"), Mapping) else outer
    if not isinstance(function.get("name"), str):
        raise Malformed('a tool call without a "name"')
    arguments = _parsed(_first(function, ("arguments", "parameters", "args", "input")) or {})
    identifier = {"id": str(outer["id"])} if outer.get("id") else {}
    normalised = {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return dict(_plain_json(normalised))


def _thinking(thought: object) -> str:
    """Reasoning as part of the content, where the templates of reasoning models look for it."""
    return f"<think>\n{clean_text(thought).strip()}\n</think>"


def _has_content(fields: Mapping[str, Any]) -> bool:
    return bool(fields.keys() & {*_CONTENT_KEYS, *_CALL_KEYS})


def _is_record(content: object) -> bool:
    """Whether a tool's result is data, as opposed to text or a list of content parts."""
    if not isinstance(content, list):
        return isinstance(content, Mapping)
    return not all(isinstance(part, str) or _part_type(part) for part in content)


def _part_type(part: object) -> object:
    return part.get("type") if isinstance(part, Mapping) else None


def _parts_of_type(parts: list[Any], kind: str) -> list[Any]:
    return [part for part in parts if _part_type(part) == kind]


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of these fields that is filled in. Parquet gives every message every key, most of them null."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "", [])), None)


def _parsed(value: object) -> Any:
    """What a string spells in JSON, or else `value` itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _plain_json(value: object) -> Any:
    """`value` with only JSON's types and valid text in it."""
    try:
        return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode("utf-8", "replace"))
    except (ValueError, TypeError, RecursionError):
        raise Malformed("a tool's fields cannot be written as JSON") from None
