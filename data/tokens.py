"""Texts and conversations as the teacher's tokens, and files of tokens."""

import datetime
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from linconvert.data.readers.chats import Messages, message_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokens = NDArray[np.int32]

# Some templates print today's date, and a run that resumes tomorrow must see the same tokens.
_TEMPLATE_DAY = datetime.datetime(2025, 1, 15)
_MARK = "MARKED_TEXT"
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}


class ChatForm(NamedTuple):
    """A conversation is opening, user's text, to_assistant, answer, to_user, user's text, ..., answer, closing."""

    opening: str
    to_assistant: str
    to_user: str
    closing: str


class Encoder:
    """What we need of a tokenizer, whichever special tokens and template it has."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int | None = None) -> None:
        """`vocab_size` is the model's. Some tokenizers have more tokens than their model has embeddings."""
        self.tokenizer: Any = tokenizer
        self.vocabulary = len(self.tokenizer)
        self.vocab_size = vocab_size or 2**31
        self.unembedded = Counter[int]()
        """The tokens that `encode` has left out."""
        begin, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        adds_begin = self.tokenizer("a")["input_ids"][:1] == [begin] and begin < self.vocab_size
        self.opening: list[int] = [begin] if adds_begin else []
        """What the teacher expects at the start of every text."""
        self.end: list[int] = self.encode(["\n\n"])[0] if end is None or end >= self.vocab_size else [end]
        self._shows_role = cache(self._probe_role)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, without added special tokens, and without those that the model cannot embed."""
        if not texts:
            return []
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._embedded(ids) for ids in encoded["input_ids"]]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def opened(self, ids: list[int]) -> list[int]:
        """`ids` as the start of a document."""
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def ended(self, ids: list[int]) -> list[int]:
        """`ids` as the end of a document. A chat template adds the end token itself, at times before a line break."""
        return ids if self.end[-1] in ids[-2:] else ids + self.end

    def render(self, messages: Messages) -> str:
        """A conversation through the chat template, with nothing left out.

        What the template would drop or refuses is moved into plain turns. Without one, this is a transcript.
        """
        plain = _tools_as_text(messages)
        uses_tools = any("tools" in message or "tool_calls" in message for message in messages)
        candidates = [_alternating(plain)]
        if all(self._shows_role(message["role"]) for message in messages):
            candidates.insert(0, plain)
        if (
            uses_tools
            and self._shows_tools
            and all(self._shows_role(m["role"]) for m in messages if m["role"] != "tool")
        ):
            candidates.insert(0, messages)
        for turns in candidates:
            if (text := self._templated(turns)) is not None:
                return text
        return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in plain)

    @cached_property
    def chat_form(self) -> ChatForm | None:
        """The text that the template puts around turns, or None without a usable template."""
        roles = ("user", "assistant", "user", "assistant")
        text = self._templated([{"role": role, "content": f"TURN{i}TEXT"} for i, role in enumerate(roles)])
        parts = re.split(r"TURN\dTEXT", text or "")
        return ChatForm(parts[0], parts[1], parts[2], parts[4]) if len(parts) == 5 else None

    @cached_property
    def special(self) -> list[int]:
        added = (index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special)
        return sorted({*self.tokenizer.all_special_ids, *added})

    @cached_property
    def fingerprint(self) -> str:
        probe = self.encode(["A fox's 1,234.5 dens\n\n\tif x:  # naïve 東京"])
        facts = (self.vocabulary, self.opening, self.end, probe, self.chat_form)
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _embedded(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) < self.vocab_size:
            return ids
        self.unembedded.update(token for token in ids if token >= self.vocab_size)
        return [token for token in ids if token < self.vocab_size]

    def _probe_role(self, role: str) -> bool:
        """Whether the template prints a turn of this role. Many pass over a role that they do not know."""
        turn = {"role": role, "content": _MARK}
        turns = [turn, _QUESTION, _ANSWER] if role == "system" else [_QUESTION, _ANSWER, turn]
        return role in ("user", "assistant") or _MARK in (self._templated(turns) or "")

    @cached_property
    def _shows_tools(self) -> bool:
        """Whether the template prints a tool's definition, its call and its result."""
        call = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"x": _MARK + "1"}}}
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": _MARK + "0", "parameters": schema}}
        result = {"role": "tool", "content": _MARK + "2", "tool_call_id": call["id"], "name": "f"}
        turns: Messages = [{**_QUESTION, "tools": [tool]}, {**_ANSWER, "content": "", "tool_calls": [call]}, result]
        text = self._templated([*turns, _ANSWER]) or ""
        return all(_MARK + number in text for number in "012")

    def _templated(self, messages: Messages) -> str | None:
        if self.tokenizer.chat_template:
            # A template is a program, and may raise anything at roles or an order that it does not expect.
            with suppress(Exception):
                options = {"tools": messages[0].get("tools"), "strftime_now": _TEMPLATE_DAY.strftime}
                return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        return None


class TokenFile:
    """int32 tokens on disk. They are read and not mapped, since mapped pages count as the process's memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size // 4

    def __len__(self) -> int:
        return self.size

    def read(self, start: int = 0, count: int = -1) -> Tokens:
        return np.fromfile(self.path, np.int32, count, offset=4 * start)

    def read_cyclic(self, start: int, count: int) -> Tokens:
        """`count` tokens from `start`, going round at the end."""
        first = self.read(start % self.size, count)
        missing = count - len(first)
        return np.concatenate([first, np.resize(self.read(0, missing), missing)]) if missing else first

    def blocks(self, size: int, overlap: int = 0) -> Iterator[Tokens]:
        return (self.read(start, size + overlap) for start in range(0, self.size, size))


def _tools_as_text(messages: Messages) -> Messages:
    """Only roles and contents: tools are defined in the system turn, and calls are spelled out in their turns."""
    turns = [{"role": message["role"], "content": message_text(message)} for message in messages]
    if tools := messages[0].get("tools"):
        listed = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": "\n\n".join([*system, listed])})
    return turns


def _alternating(messages: Messages) -> Messages:
    """Only user and assistant, in turn: what every template takes."""
    turns: Messages = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += "\n\n" + message["content"]
        else:
            turns.append({"role": role, "content": message["content"]})
    return turns
