"""Recall (needle in a haystack): facts are stated somewhere in natural text, and asked for at its end."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.data.corpus import Corpus
from linconvert.data.synthetic.facts import shared_prefix
from linconvert.evaluate.metrics import predict
from linconvert.evaluate.recall_facts import KINDS
from linconvert.evaluate.recall_hard import HARD_KINDS, PROSE, QUESTION_FRACTION, Reply

DEPTHS = (0.05, 0.25, 0.45, 0.65, 0.85)
"""The fraction of the text that comes before the fact."""
SENTENCE_SEARCH = 32
"""How many tokens a fact may move back to stand at the end of a sentence."""

_LONGER_WORD = re.compile(r"[-/@.,]?\w")
# Many tokenizers give the space before a digit a token of its own.
_LONGER_VALUE = re.compile(r"[-/@ .,]?\w|[-/@ ]\Z")


class Answer(NamedTuple):
    text: int
    """Its row in `Probes.ids`."""
    spans: tuple[range, ...]
    """The tokens to recall, counted back from the text's end. A chain has a span for each link."""
    kind: str
    depth: float | None = None


@dataclass(frozen=True)
class Probes:
    """Texts of one length that end with questions and their true answers."""

    ids: Tensor
    """[texts, length]"""
    answers: tuple[Answer, ...]
    tokenizer: PreTrainedTokenizerBase
    hard: "Probes | None" = None
    """Texts of the hard kinds, if the length has room for any."""


class _Haystack:
    """Builds texts of one length from the held-out text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, corpus: Corpus, length: int) -> None:
        self.tokenizer, self.opening = tokenizer, list(corpus.opening)
        self.room = length - len(self.opening)
        text = torch.tensor(corpus.evaluation, dtype=torch.long)
        # After an end token, a model may rightly ignore all that came before.
        self.text = text[~torch.isin(text, torch.tensor(tokenizer.all_special_ids, dtype=text.dtype))]
        ids = self.text.unique().tolist()
        pieces = zip(ids, tokenizer.batch_decode([[token] for token in ids]), strict=True)
        self.sentence_ends = {token for token, piece in pieces if piece.endswith((".", "?", "!", "\n"))}
        self.last = self.encode("\n")[-1:]

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def filler(self, random: Random) -> list[int]:
        return self.text[(random.randrange(len(self.text)) + torch.arange(self.room)) % len(self.text)].tolist()

    def reply(self, reply: Reply) -> tuple[list[int], list[range]]:
        """Its tokens, and the spans of its answers. A token that crosses into an answer belongs to it."""
        beginnings = [self.encode("\n\n" + "".join(reply[: end + 1])) for end in range(len(reply))]
        whole = beginnings[-1]
        pairs = zip(beginnings[::2], beginnings[1::2], strict=True)
        return whole, [range(shared_prefix(given, whole), len(answered)) for given, answered in pairs]

    def build(self, filler: list[int], statements: Sequence[tuple[float, str]], ending: list[int]) -> list[int] | None:
        """`filler` with each statement at its depth, then `ending`. None if there is no room for those.

        One more token follows, since its prediction shows whether the last answer ends.
        """
        inserts = [(depth, self.encode(f"\n\n{statement}\n\n")) for depth, statement in sorted(statements)]
        if (size := self.room - len(ending + self.last) - sum(len(tokens) for _, tokens in inserts)) < 0:
            return None
        text, done = list(self.opening), 0
        for depth, tokens in inserts:
            cut = max(done, int(depth * size))
            earlier = range(cut, max(done, cut - SENTENCE_SEARCH), -1)
            cut = next((place for place in earlier if filler[place - 1] in self.sentence_ends), cut)
            text += filler[done:cut] + tokens
            done = cut
        return text + filler[done:size] + ending + self.last


def _from_end(spans: Iterable[range], ending: list[int]) -> tuple[range, ...]:
    """Spans of `ending`, as negative indices into the text that `_Haystack.build` makes with it."""
    return tuple(range(span.start - len(ending) - 1, span.stop - len(ending) - 1) for span in spans)


def make_probes(
    tokenizer: PreTrainedTokenizerBase, corpus: Corpus, length: int, texts_per_kind: int, seed: int = 0
) -> Probes | None:
    """Inserts facts of every kind into slices of the held-out text. None if `length` has no room for one."""
    random, haystack = Random(f"recall {seed} {length}"), _Haystack(tokenizer, corpus, length)
    texts, answers = [], []
    for row, kind in enumerate(kind for kind in KINDS for _ in range(texts_per_kind)):
        fact, depth = KINDS[kind].draw(random), DEPTHS[row % len(DEPTHS)]
        ending, spans = haystack.reply((fact.prompt, fact.answer))
        if (text := haystack.build(haystack.filler(random), [(depth, fact.statement)], ending)) is None:
            return None
        texts.append(text)
        answers.append(Answer(row, _from_end(spans, ending), kind, depth))
    hard = _hard_probes(haystack, texts_per_kind, Random(f"hard recall {seed} {length}"))
    return Probes(torch.tensor(texts), tuple(answers), tokenizer, hard)


def _hard_probes(haystack: _Haystack, texts_per_kind: int, random: Random) -> Probes | None:
    """Each text has as many of its questions as fit. One with none is left out."""
    texts, answers = list[list[int]](), list[Answer]()
    for kind in (kind for kind in HARD_KINDS for _ in range(texts_per_kind)):
        filler = haystack.filler(random)
        early = int((1 - QUESTION_FRACTION) * len(filler))
        before, rest = (str(haystack.tokenizer.decode(part)) for part in (filler[:early], filler[early:]))
        statements, replies = HARD_KINDS[kind](random, len(filler), before, rest)
        ending, asked = list[int](), []
        for tokens, spans in map(haystack.reply, replies):
            if len(ending + tokens) < len(filler) - early:
                asked.append([range(len(ending) + span.start, len(ending) + span.stop) for span in spans])
                ending += tokens
        if asked and (text := haystack.build(filler, statements, ending)):
            answers += [Answer(len(texts), _from_end(spans, ending), kind) for spans in asked]
            texts.append(text)
    return Probes(torch.tensor(texts), tuple(answers), haystack.tokenizer) if texts else None


def runs_on(tokenizer: PreTrainedTokenizerBase, answer: list[int], following: int, kind: str) -> bool:
    """Whether the token `following` makes `answer` a longer one. A word from prose may be followed by another."""
    # Decoded alone, a token can lose the space before it.
    alone, longer = (str(tokenizer.decode(ids, skip_special_tokens=True)) for ids in (answer, [*answer, following]))
    return (_LONGER_WORD if kind == PROSE else _LONGER_VALUE).match(longer[len(alone) :]) is not None


def recalled(model: PreTrainedModel, probes: Probes, device: torch.device) -> list[bool]:
    """Whether greedy decoding gives each answer and ends it there.

    One pass tells: it gives an answer if every token of it is the likeliest after the true ones.
    """
    predictions = predict(model, probes.ids, device, last=-min(answer.spans[0].start for answer in probes.answers))
    likeliest, true = predictions.likeliest(device).tolist(), predictions.targets.tolist()

    def gives(answer: Answer, span: range) -> bool:
        said, expected = likeliest[answer.text], true[answer.text][span.start : span.stop]
        right = said[span.start : span.stop] == expected
        return right and not runs_on(probes.tokenizer, expected, said[span.stop], answer.kind)

    return [all(gives(answer, span) for span in answer.spans) for answer in probes.answers]


def _means(labels: Iterable[object], hits: Sequence[bool]) -> dict[str, float]:
    groups = defaultdict(list)
    for label, hit in zip(labels, hits, strict=True):
        groups[str(label)].append(hit)
    return {label: fmean(group) for label, group in groups.items()}


def measure_recall(model: PreTrainedModel, probes: Probes, device: torch.device) -> dict[str, Any]:
    """The fraction of exact answers: in all, by kind of fact and by depth. The hard kinds stand apart, under "hard"."""
    hits = recalled(model, probes, device)
    figures = {
        "texts": len(hits),
        "mean": fmean(hits),
        "by_kind": _means((answer.kind for answer in probes.answers), hits),
        "by_depth": _means((answer.depth for answer in probes.answers), hits),
    }
    if hard := probes.hard:
        kinds = [answer.kind for answer in hard.answers]
        by_kind = _means(kinds, recalled(model, hard, device))
        figures["hard"] = {"texts": len(hard.ids), "questions": dict(Counter(kinds)), "by_kind": by_kind}
    return figures
