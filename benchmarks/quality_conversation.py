"""Whether a chat model answers a question about the start of a long conversation, and then stops."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from quality_decoding import Request, greedy_replies
from quality_tasks import rows_of
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.evaluate.recall_facts import FAMILY_NAMES, GIVEN_NAMES, NOUNS

Messages = list[dict[str, str]]

REPLY_TOKENS = 96
SHORT_QUESTIONS = (
    "What is the capital of France?",
    "Name three primary colours.",
    "Say hello in Spanish.",
    "Which planet is closest to the sun? Answer in one sentence.",
)


class Topic(NamedTuple):
    statement: str
    confirmation: str
    """The smallest chat models can answer only what their own first reply has confirmed."""
    question: str
    value: Callable[[Random], str]


BOOKING = Topic(
    "Hello! My name is {name}. Please remember that my booking code is {value}.",
    "Hello {name}! Your booking code is {value}. How can I help you today?",
    "What is my booking code?",
    lambda random: str(random.randrange(10_000, 100_000)),
)
OTHERS = (
    Topic(
        "I am {name}, and I have just adopted a dog called {value}.",
        "Congratulations, {name}! {value} is a lovely name for a dog.",
        "What is the name of the dog that I adopted?",
        lambda random: random.choice(FAMILY_NAMES),
    ),
    Topic(
        "Tomorrow's rehearsal has moved to room {value}.",
        "Understood. Tomorrow's rehearsal will be in room {value}.",
        "In which room is tomorrow's rehearsal?",
        lambda random: str(random.randrange(200, 1000)),
    ),
    Topic(
        "This is {name}. If we get cut off, write to {value}.",
        "Thank you, {name}. I have {value} down as your e-mail address.",
        "Which e-mail address do you have down for me?",
        lambda random: f"{random.choice(NOUNS)}{random.randrange(10, 100)}@post.example",
    ),
    Topic(
        "I have to buy a birthday present for my aunt. She wants a new {value}.",
        "A new {value} will make a fine birthday present for your aunt.",
        "What does my aunt want for her birthday?",
        lambda random: random.choice(NOUNS),
    ),
)
"""The defaults of `distill` were chosen with an eye on `BOOKING`. Keep these out of such choices."""


def texts_checksum(chat: Path) -> int:
    """Of what the conversations are made of."""
    wordings = "".join(topic.statement + topic.confirmation + topic.question for topic in (BOOKING, *OTHERS))
    return zlib.crc32(chat.read_bytes() + wordings.encode())


def _prompt(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> list[int]:
    ids: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return list(ids)


def _conversation(
    tokenizer: PreTrainedTokenizerBase, topic: Topic, exchanges: list[Messages], length: int, random: Random
) -> tuple[list[int], str]:
    """A prompt of at least `length` tokens, and the value that its last message asks for."""
    name, value = random.choice(GIVEN_NAMES), topic.value(random)
    messages = [
        {"role": "user", "content": topic.statement.format(name=name, value=value)},
        {"role": "assistant", "content": topic.confirmation.format(name=name, value=value)},
    ]
    question = {"role": "user", "content": topic.question}
    while len(ids := _prompt(tokenizer, [*messages, question])) < length:
        messages += random.choice(exchanges)
    return ids, value


def gives(reply: str, value: str) -> bool:
    """A longer number or word that only contains the value is a wrong answer."""
    return re.search(rf"\b{re.escape(value)}\b", reply) is not None


def measure_conversations(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: Path, count: int, length: int
) -> dict[str, Any]:
    """The turns between the fact and the question are the first exchanges of rows of `chat`."""
    random = Random(0)
    openings = (row["messages"][:2] for row in rows_of(chat))
    exchanges = [pair for pair in openings if sum(len(message["content"]) for message in pair) < 1000]
    short = [_prompt(tokenizer, [{"role": "user", "content": question}]) for question in SHORT_QUESTIONS]
    replies = greedy_replies(model, tokenizer, [Request(prompt, REPLY_TOKENS) for prompt in short])
    samples = {question: text for question, (text, _) in zip(SHORT_QUESTIONS, replies, strict=True)}
    figures: dict[str, Any] = {"conversations": count, "length": length}
    for key, topics in (("answered", [BOOKING]), ("answered_others", OTHERS)):
        drawn = [_conversation(tokenizer, topics[i % len(topics)], exchanges, length, random) for i in range(count)]
        answers = greedy_replies(model, tokenizer, [Request(prompt, REPLY_TOKENS) for prompt, _ in drawn])
        replies += answers
        pairs = [(text, value) for (text, _), (_, value) in zip(answers, drawn, strict=True)]
        figures[key] = fmean(gives(*pair) for pair in pairs)
        samples |= {f"{i}: {value}": text for i, (text, value) in enumerate(pairs[:4])}
    return figures | {"stopped": fmean(stopped for _, stopped in replies), "replies": samples}
