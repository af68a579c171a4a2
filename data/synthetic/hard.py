"""Sequences with many look-ups that cannot be foreseen. The questions stand together at the end, as needles' do."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import NamedTuple

from linconvert.data.synthetic import puzzles
from linconvert.data.synthetic.facts import NeedleWriter, shared_prefix
from linconvert.data.synthetic.puzzles import Item, Question
from linconvert.data.synthetic.values import Draw
from linconvert.data.synthetic.wordings import EXCHANGES
from linconvert.data.tokens import ChatForm

CHAT_FRACTION = 0.4
"""Less than for needles: teachers find more answers in plain text."""
QUESTION_FRACTION = 0.25
"""The most of a sequence that questions and replies take."""
ASKED_FRACTION = 0.6
"""The most of the items that are asked about, so that the last replies cannot be found by elimination."""

_MOST_QUESTIONS = 32
_ENCODED_TOGETHER = 16


class Puzzle(NamedTuple):
    items: Callable[[Draw, bool], Iterator[Item]]
    weight: float
    stated: tuple[float, float] | None = None
    """The least and the most of the text before the questions that statements take. None if they are the text's own."""


PUZZLES = {
    "records": Puzzle(puzzles.records, 0.35, (0.05, 1)),
    "chains": Puzzle(puzzles.chains, 0.2, (0.1, 0.4)),
    "passages": Puzzle(puzzles.passages, 0.45),
}


class _Stated(NamedTuple):
    statements: list[list[int]]
    question: Question


class HardWriter(NeedleWriter):
    """Also writes the sequences of `PUZZLES`."""

    def with_puzzle(self, text: list[int], rng: Random, kind: str | None = None) -> tuple[list[int], list[range]]:
        """As many tokens as `text`, and where their answers stand. A text with no room for a puzzle gets needles."""
        text = self._without_special(text)
        puzzle = PUZZLES[kind] if kind else rng.choices([*PUZZLES.values()], [p.weight for p in PUZZLES.values()])[0]
        form = self.encoder.chat_form if rng.random() < CHAT_FRACTION else None
        opening, closing = self._frame(form)
        question_room = int(QUESTION_FRACTION * len(text))
        if (body := len(text) - question_room - len(opening + closing)) <= 0:
            return self.with_facts(text, rng)

        items = puzzle.items(Draw(rng, self.encoder, text[:body]), form is not None)
        if puzzle.stated:
            stated = self._fitting(items, body * math.exp(rng.uniform(*map(math.log, puzzle.stated))))
            asked = rng.sample(stated, min(math.ceil(ASKED_FRACTION * len(stated)), _MOST_QUESTIONS))
        else:
            stated, asked = [], [_Stated([], item.question) for item in itertools.islice(items, _MOST_QUESTIONS)]
        ending, answers = self._questions([item.question for item in asked], form, question_room, rng)
        if not answers:
            return self.with_facts(text, rng)
        start = len(text) - len(ending + closing)
        sequence = opening + self._scatter(stated, text, start - len(opening), rng) + ending + closing
        return sequence, [range(start + answer.start, min(start + answer.stop, len(text))) for answer in answers]

    def _fitting(self, items: Iterator[Item], room: float) -> list[_Stated]:
        """The first items whose statements fit in `room` tokens."""
        stated: list[_Stated] = []
        while batch := list(itertools.islice(items, _ENCODED_TOGETHER)):
            encoded = iter(self.encoder.encode([line + "\n" for item in batch for line in item.statements]))
            for item in batch:
                statements = list(itertools.islice(encoded, len(item.statements)))
                # Each may need a line break before it.
                if (room := room - sum(len(self._gap + line) for line in statements)) < 0:
                    return stated
                stated.append(_Stated(statements, item.question))
        return stated

    def _scatter(self, stated: list[_Stated], text: list[int], size: int, rng: Random) -> list[int]:
        """`size` tokens of statements and text. The statements lie in one block, each apart, or anything between.

        Those of one item keep their order.
        """
        lines: list[tuple[float, list[int]]] = []
        for item in stated:
            lines += zip(sorted(rng.random() for _ in item.statements), item.statements, strict=True)
        count = round((2 * len(lines)) ** rng.random())
        blocks = [
            self._gap + [token for _, line in block for token in line]
            for _, block in itertools.groupby(sorted(lines), key=lambda line: int(line[0] * count))
        ]
        filler = text[: size - sum(map(len, blocks))]
        places = sorted(self._boundary(filler, int(rng.random() * len(filler)), len(filler)) for _ in blocks)
        sequence, done = list[int](), 0
        for place, block in zip(places, blocks, strict=True):
            sequence += filler[done:place] + block
            done = place
        return sequence + filler[done:]

    def _questions(
        self, questions: Iterable[Question], form: ChatForm | None, room: int, rng: Random
    ) -> tuple[list[int], list[range]]:
        """As many questions with their replies as fit in `room` tokens, and where in them the answers stand."""
        exchange, tokens, answers = rng.choice(EXCHANGES), list[int](), list[range]()
        for text, (lead, *rest) in questions:
            if form is not None:
                lead = (form.to_user if tokens else "\n\n") + text + form.to_assistant + lead
            else:
                lead = "\n\n" + (exchange.format(text, lead) if text else lead)
            *beginnings, whole = self.encoder.encode(
                [part.rstrip(" ") for part in itertools.accumulate(rest, initial=lead)]
            )
            if len(tokens) + len(whole) > room:
                continue
            answers += [
                range(len(tokens) + shared_prefix(given, whole), len(tokens) + self._covering(answered, whole) + 1)
                for given, answered in zip(beginnings[::2], beginnings[1::2], strict=True)
            ]
            tokens += whole
        return tokens, answers
