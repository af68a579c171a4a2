"""Whether a chat model answers a question about the start of a long conversation, and then stops."""

import re
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
from quality_tasks import rows_of
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.distill.recall_facts import GIVEN_NAMES

Messages = list[dict[str, str]]

REPLY_TOKENS = 96
SHORT_QUESTIONS = (
    "What is the capital of France?",
    "Name three primary colours.",
    "Say hello in Spanish.",
    "Which planet is closest to the sun? Answer in one sentence.",
)


def _prompt(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> list[int]:
    ids: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return list(ids)


def _conversation(
    tokenizer: PreTrainedTokenizerBase, exchanges: list[Messages], length: int, random: Random
) -> tuple[list[int], str]:
    """A prompt of at least `length` tokens, and the code that its last message asks for.

    The smallest chat models can answer only what their own first reply has confirmed.
    """
    name, code = random.choice(GIVEN_NAMES), str(random.randrange(10_000, 100_000))
    messages = [
        {"role": "user", "content": f"Hello! My name is {name}. Please remember that my booking code is {code}."},
        {"role": "assistant", "content": f"Hello {name}! Your booking code is {code}. How can I help you today?"},
    ]
    question = {"role": "user", "content": "What is my booking code?"}
    while len(ids := _prompt(tokenizer, [*messages, question])) < length:
        messages += random.choice(exchanges)
    return ids, code


def _replies(model: Any, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]]) -> list[tuple[str, bool]]:
    """Each greedy reply, and whether it came to its end."""
    ends = torch.tensor(model.generation_config.eos_token_id).flatten()
    width, pad = max(map(len, prompts)), int(ends[0])
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.arange(width, 0, -1) <= torch.tensor([len(prompt) for prompt in prompts])[:, None]
    written = model.generate(
        ids, attention_mask=mask.long().to(ids.device), max_new_tokens=REPLY_TOKENS, do_sample=False, pad_token_id=pad
    )[:, width:].cpu()
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    return list(zip(texts, torch.isin(written, ends).any(dim=1).tolist(), strict=True))


def gives(reply: str, code: str) -> bool:
    """A longer number that only contains the code is a wrong answer."""
    return code in re.findall(r"\d+", reply)


def measure_conversations(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: Path, count: int, length: int
) -> dict[str, Any]:
    """The turns between the fact and the question are the first exchanges of rows of `chat`."""
    random = Random(0)
    openings = (row["messages"][:2] for row in rows_of(chat))
    exchanges = [pair for pair in openings if sum(len(message["content"]) for message in pair) < 1000]
    prompts, codes = zip(*(_conversation(tokenizer, exchanges, length, random) for _ in range(count)), strict=True)
    short = [_prompt(tokenizer, [{"role": "user", "content": question}]) for question in SHORT_QUESTIONS]
    replies = _replies(model, tokenizer, [*prompts, *short])
    return {
        "conversations": count,
        "length": length,
        "answered": fmean(gives(text, code) for code, (text, _) in zip(codes, replies, strict=False)),
        "stopped": fmean(stopped for _, stopped in replies),
        "replies": {f"{i}: {code}": replies[i][0] for i, code in enumerate(codes[:4])}
        | {question: text for question, (text, _) in zip(SHORT_QUESTIONS, replies[count:], strict=True)},
    }
