"""Recall (needle in a haystack): a fact is stated somewhere in natural text, and asked for at its end."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.data.corpus import Corpus
from linconvert.evaluate.metrics import predict
from linconvert.evaluate.recall_facts import KINDS, Fact

DEPTHS = (0.05, 0.25, 0.45, 0.65, 0.85)
"""The fraction of the text that comes before the fact."""
SENTENCE_SEARCH = 32
"""How many tokens a fact may move back to stand at the end of a sentence."""


@dataclass(frozen=True)
class Probes:
    """Texts of one length, each of which ends with its answer."""

    ids: Tensor
    """[texts, length]"""
    answer_lengths: Tensor
    """[texts]"""
    kinds: tuple[str, ...]
    depths: tuple[float, ...]


def _encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def _ending(tokenizer: PreTrainedTokenizerBase, fact: Fact) -> tuple[list[int], int]:
    """The tokens of the prompt and its answer, and how many of them are the answer's."""
    prompt = _encode(tokenizer, f"\n\n{fact.prompt}")
    whole = _encode(tokenizer, f"\n\n{fact.prompt}{fact.answer}")
    # A token that spans the boundary belongs to the answer.
    shared = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    return whole, len(whole) - shared


def _sentence_ends(tokenizer: PreTrainedTokenizerBase, tokens: Tensor) -> Tensor:
    """The ids among `tokens` with which a sentence can end."""
    ids = tokens.unique()
    pieces = tokenizer.batch_decode(ids[:, None].tolist())
    ends: Tensor = ids[torch.tensor([piece.endswith((".", "?", "!", "\n")) for piece in pieces])]
    return ends


def _insert_needle(filler: Tensor, statement: Tensor, depth: float, sentence_ends: Tensor) -> Tensor:
    cut = int(depth * len(filler))
    first = max(0, cut - SENTENCE_SEARCH)
    if len(ends := torch.isin(filler[first:cut], sentence_ends).nonzero()):
        cut = first + int(ends[-1]) + 1
    return torch.cat([filler[:cut], statement, filler[cut:]])


def make_probes(
    tokenizer: PreTrainedTokenizerBase, corpus: Corpus, length: int, texts_per_kind: int, seed: int = 0
) -> Probes | None:
    """Inserts facts of every kind into slices of the held-out text. None if `length` has no room for one."""
    random = Random(f"recall {seed} {length}")
    text = torch.tensor(corpus.evaluation, dtype=torch.long)
    # After an end token, a model may rightly ignore all that came before.
    text = text[~torch.isin(text, torch.tensor(tokenizer.all_special_ids, dtype=text.dtype))]
    sentence_ends = _sentence_ends(tokenizer, text)
    start = torch.tensor(corpus.opening, dtype=torch.long)
    kinds = tuple(kind for kind in KINDS for _ in range(texts_per_kind))
    depths = tuple(DEPTHS[i % len(DEPTHS)] for i in range(len(kinds)))
    texts, answer_lengths = [], []
    for kind, depth in zip(kinds, depths, strict=True):
        fact = KINDS[kind].draw(random)
        statement = torch.tensor(_encode(tokenizer, f"\n\n{fact.statement}\n\n"))
        ending, answer_length = _ending(tokenizer, fact)
        if (room := length - len(start) - len(statement) - len(ending)) < 0:
            return None
        filler = text[(random.randrange(len(text)) + torch.arange(room)) % len(text)]
        texts.append(torch.cat([start, _insert_needle(filler, statement, depth, sentence_ends), torch.tensor(ending)]))
        answer_lengths.append(answer_length)
    return Probes(torch.stack(texts), torch.tensor(answer_lengths), kinds, depths)


def recalled(model: PreTrainedModel, probes: Probes, device: torch.device) -> list[bool]:
    """Whether greedy decoding gives each answer: it does if every token of it is the likeliest after the true ones."""
    span = int(probes.answer_lengths.max())
    predictions = predict(model, probes.ids, device, last=span)
    in_answer = torch.arange(span, 0, -1) <= probes.answer_lengths[:, None]
    wrong = predictions.likeliest(device) != predictions.targets
    return list((~(wrong & in_answer).any(dim=1)).tolist())


def _means(labels: Iterable[object], hits: Sequence[bool]) -> dict[str, float]:
    groups = defaultdict(list)
    for label, hit in zip(labels, hits, strict=True):
        groups[str(label)].append(hit)
    return {label: fmean(group) for label, group in groups.items()}


def measure_recall(model: PreTrainedModel, probes: Probes, device: torch.device) -> dict[str, Any]:
    """The fraction of exact answers: in all, by kind of fact and by depth."""
    hits = recalled(model, probes, device)
    return {
        "texts": len(hits),
        "mean": fmean(hits),
        "by_kind": _means(probes.kinds, hits),
        "by_depth": _means(probes.depths, hits),
    }
