"""Texts and conversations as the teacher's tokens, and files of tokens."""

import datetime
import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from linconvert.data.readers.records import Messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokens = NDArray[np.int32]

# Some templates print today's date, and a run that resumes tomorrow must see the same tokens.
_TEMPLATE_DAY = datetime.datetime(2025, 1, 15)


class ChatForm(NamedTuple):
    """A conversation is opening, user's text, to_assistant, answer, to_user, user's text, ..., answer, closing."""

    opening: str
    to_assistant: str
    to_user: str
    closing: str


class Encoder:
    """What we need of a tokenizer, whichever special tokens and template it has."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer: Any = tokenizer
        begin, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self.opening: list[int] = [begin] if self.tokenizer("a")["input_ids"][0] == begin else []
        """What the teacher expects at the start of every text."""
        self.vocabulary = len(self.tokenizer)
        self.end: list[int] = self.encode(["\n\n"])[0] if end is None else [end]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def ended(self, ids: list[int]) -> list[int]:
        """A template ends its last turn itself, at times with a line break after the end token."""
        return ids if self.end[-1] in ids[-2:] else ids + self.end

    def render(self, messages: Messages) -> str:
        """Through the chat template, or as a plain transcript if there is none or it refuses these turns."""
        for turns in (messages, _alternating(messages)):
            if (text := self._templated(turns)) is not None:
                return text
        return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)

    @cached_property
    def chat_form(self) -> ChatForm | None:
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

    def _templated(self, messages: Messages) -> str | None:
        if self.tokenizer.chat_template:
            # A template is a program, and may raise anything at roles or an order that it does not expect.
            with suppress(Exception):
                day = _TEMPLATE_DAY.strftime
                return str(self.tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=day))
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
