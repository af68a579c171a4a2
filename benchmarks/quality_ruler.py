"""RULER (Hsieh et al., 2024), scored by generating.

A record has "task", "length", "context", "question", "answer_prefix", "answers" and "max_new_tokens".
"""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from quality_conversation import greedy_replies
from quality_tasks import rows_of
from transformers import PreTrainedModel, PreTrainedTokenizerBase

Record = dict[str, Any]


def score(record: Record, reply: str) -> float:
    """The fraction of the answers that the reply contains. For a question about prose, any one of them is enough."""
    found = [answer.lower() in reply.lower() for answer in record["answers"]]
    return float(any(found)) if record["task"].startswith("qa") else fmean(found)


def _prompt(tokenizer: PreTrainedTokenizerBase, record: Record) -> list[int]:
    text: Any = record["context"] + record["question"]
    if chat := bool(tokenizer.chat_template):
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return list(tokenizer.encode(text + record["answer_prefix"], add_special_tokens=not chat))


def measure_ruler(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, file: Path, texts: int
) -> dict[str, dict[str, Any]]:
    """By length, the score out of 100 on the first `texts` records of each task, and the mean over the tasks."""
    groups = defaultdict[tuple[int, str], list[Record]](list)
    for record in rows_of(file):
        groups[record["length"], record["task"]].append(record)
    by_length = defaultdict[str, dict[str, float]](dict)
    for (length, task), records in sorted(groups.items()):
        records = records[:texts]
        prompts = [_prompt(tokenizer, record) for record in records]
        replies = greedy_replies(model, tokenizer, prompts, max(record["max_new_tokens"] for record in records))
        scores = (score(record, reply) for record, (reply, _) in zip(records, replies, strict=True))
        by_length[str(length)][task] = 100 * fmean(scores)
    return {length: {"mean": fmean(tasks.values()), "by_task": tasks} for length, tasks in by_length.items()}
