"""RULER (Hsieh et al., 2024), scored by generating.

A record has "task", "length", "context", "question", "answer_prefix", "answers" and "max_new_tokens".
"""

from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from quality_decoding import Request, greedy_replies
from quality_tasks import rows_of
from transformers import PreTrainedModel, PreTrainedTokenizerBase

Record = dict[str, Any]


def score(record: Record, reply: str) -> float:
    """The fraction of the answers that the reply contains. For a question about prose, any one of them is enough."""
    found = [answer.lower() in reply.lower() for answer in record["answers"]]
    return float(any(found)) if record["task"].startswith("qa") else fmean(found)


def _prompts(tokenizer: PreTrainedTokenizerBase, records: list[Record]) -> list[list[int]]:
    texts: Any = [record["context"] + record["question"] for record in records]
    if chat := bool(tokenizer.chat_template):
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    texts = [text + record["answer_prefix"] for text, record in zip(texts, records, strict=True)]
    return list(tokenizer(texts, add_special_tokens=not chat, verbose=False)["input_ids"])


def _is_perfect(record: Record, reply: str) -> bool:
    return score(record, reply) == 1


def measure_ruler(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, file: Path, texts: int
) -> dict[str, dict[str, Any]]:
    """By length, the score out of 100 on the first `texts` records of each task, and the mean over the tasks."""
    groups = defaultdict[tuple[int, str], list[Record]](list)
    for record in rows_of(file):
        groups[record["length"], record["task"]].append(record)
    by_length = {}
    for length in sorted({length for length, _ in groups}):
        records = [record for key, group in sorted(groups.items()) if key[0] == length for record in group[:texts]]
        requests = [
            Request(prompt, record["max_new_tokens"], partial(_is_perfect, record))
            for record, prompt in zip(records, _prompts(tokenizer, records), strict=True)
        ]
        scores = defaultdict[str, list[float]](list)
        for record, reply in zip(records, greedy_replies(model, tokenizer, requests), strict=True):
            scores[record["task"]].append(100 * score(record, reply.text))
        by_task = {task: fmean(marks) for task, marks in scores.items()}
        by_length[str(length)] = {"mean": fmean(by_task.values()), "by_task": by_task}
    return by_length
