"""Sequences that make a model look far back: needles (facts that are asked for later), and repeated passages."""

import itertools
import math
from collections.abc import Sequence
from functools import cache
from random import Random
from typing import NamedTuple

from linconvert.data.synthetic.values import Draw
from linconvert.data.synthetic.wordings import OWN_FRACTION, Fact, Query, ask, look_alike, new_fact, restate, terse_fact
from linconvert.data.tokens import ChatForm, Encoder

CHAT_FRACTION = 0.6
"""Of the sequences with needles, if the tokenizer has a template."""
NEEDLE_FRACTION = 0.45
"""The most of a sequence that facts and questions take."""
QUOTED_FRACTION = 0.25

_TOKENS_PER_FACT = 160
_MOST_FACTS = 24
_LOOK_ALIKES = 0.4
_UNASKED = 0.2
_CONVERSATIONS = 0.75
"""Of the chats. The others are one long message."""
_CONFIRMED = 0.25
"""Of the facts in a conversation."""
_OWN_IN_CHATS = 0.4
"""Of the facts. In a chat, users speak of themselves."""
_BOUNDARY_SEARCH = 48
_QUOTE_CUES = ("\n\n", "\n\nTo quote from above: ", "\n\nAs it said earlier:\n", "\n\n> ", "\n\nOnce more: ")


class _Needle(NamedTuple):
    statement: list[int]
    question: list[int]
    """With its answer, and empty for a fact that only distracts."""
    answer: range
    """Where in `question` the value stands, with the space before it and the token after it.

    A model that holds a value but not what follows it cannot tell where it ends, and writes 651251 for 65125.
    """
    by_user: bool = False
    """`statement` must open a turn of the user: it is their own fact, or it goes on to the assistant's confirmation."""


class _Insert(NamedTuple):
    depth: float
    tokens: list[int]
    ends_turn: bool = False
    """Some text must come before it, or the turn would be empty."""


class NeedleWriter:
    """Inserts needles or quotes into a text. Every method returns exactly as many tokens as it is given."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._special = set(encoder.special)
        self._gap, self._paragraph, *self._cues = encoder.encode(["\n", "\n\n", *_QUOTE_CUES])
        self._ends_sentence = cache(lambda token: encoder.decode([token]).endswith(("\n", ".", "?", "!", "。")))
        self._blank = cache(lambda token: not encoder.decode([token]).strip())

    def with_facts(self, text: list[int], rng: Random) -> tuple[list[int], list[range]]:
        """`text` with facts at any depth and questions at its end, and where their answers stand."""
        text = self._without_special(text)
        draw = Draw(rng, self.encoder, text)
        chat = self.encoder.chat_form if rng.random() < CHAT_FRACTION else None
        facts = _draw_facts(draw, len(text), _OWN_IN_CHATS if chat else OWN_FRACTION)
        for form in (chat, None) if chat else (None,):
            opening, closing = self._frame(form)
            queries = [ask(fact, draw, chat=form is not None) for fact in facts]
            candidates, conversation = self._encode(facts, queries, form, rng), False
            if form is not None and (conversation := rng.random() < _CONVERSATIONS):
                candidates = [self._maybe_confirmed(*pair, form, draw) for pair in zip(candidates, facts, strict=True)]
            if needles := _select(candidates, NEEDLE_FRACTION * len(text) - len(opening) - len(closing), rng):
                return self._assemble(text, needles, form, conversation, rng)
        fact = terse_fact(draw)
        needles = _select(self._encode([fact], [restate(fact)], None, rng), 0.9 * len(text), rng)
        return self._assemble(text, needles, None, False, rng)

    def with_quotes(self, text: list[int], rng: Random) -> list[int]:
        """`text`, ending in passages from all over it. Their first words are the only cue to the rest.

        Nothing marks these passages when they are first read, so the retention score must favour the unpredictable.
        """
        body = text[: len(text) - int(QUOTED_FRACTION * len(text))]
        cue, quotes = rng.choice(self._cues), list[int]()
        while len(body) + len(quotes) < len(text):
            size = min(rng.randint(16, 64), len(body) // 2)
            start = self._boundary(body, rng.randrange(len(body) - size), len(body) - size)
            quotes += cue + [token for token in body[start : start + size] if token not in self._special]
        return (body + quotes)[: len(text)]

    def _without_special(self, text: list[int]) -> list[int]:
        """An end token between fact and question tells the teacher to forget, and would break a chat's turn."""
        return [self._gap[-1] if token in self._special else token for token in text]

    def _frame(self, form: ChatForm | None) -> tuple[list[int], list[int]]:
        if form is None:
            return [], []
        opening, closing = self.encoder.encode([form.opening, form.closing])
        return self.encoder.opened(opening)[len(self.encoder.opening) :], closing

    def _encode(
        self, facts: Sequence[Fact], queries: Sequence[Query], form: ChatForm | None, rng: Random
    ) -> list[_Needle]:
        """Sentences are tokenised whole, and the value is found by tokenising their beginnings too."""
        texts = []
        for number, (fact, query) in enumerate(zip(facts, queries, strict=True)):
            before, after = rng.choice([(" ", ""), ("\n", "\n"), ("\n\n", "\n\n")])
            lead = "\n\n" + query.lead
            if form is not None:
                lead = (form.to_user if number else "") + query.question + form.to_assistant + query.lead
            answered = lead + query.value
            texts += [before + _stated(fact, after), lead.rstrip(" "), answered, answered + query.tail]
        encoded = self.encoder.encode(texts)
        return [
            _Needle(statement, whole, range(shared_prefix(lead, whole), self._covering(answered, whole) + 1))
            for statement, lead, answered, whole in zip(*(encoded[start::4] for start in range(4)), strict=True)
        ]

    def _maybe_confirmed(self, needle: _Needle, fact: Fact, form: ChatForm, draw: Draw) -> _Needle:
        if draw.rng.random() < _CONFIRMED:
            _, lead, value, tail = ask(fact, draw, chat=True)
            sequel = form.to_assistant + lead + value + tail + form.to_user
        elif fact.subject:
            return needle
        else:
            sequel = draw.rng.choice(["", "\n"])
        return needle._replace(statement=self.encoder.encode([_stated(fact, sequel)])[0], by_user=True)

    def _covering(self, beginning: list[int], whole: list[int]) -> int:
        """How many tokens of `whole` cover the text of `beginning`, whose last ones may have merged with the rest."""
        count = shared_prefix(beginning, whole)
        if count < len(beginning):
            size = len(self.encoder.decode(beginning))
            while count < len(whole) and len(self.encoder.decode(whole[:count])) < size:
                count += 1
        return count

    def _assemble(
        self, text: list[int], needles: list[_Needle], form: ChatForm | None, conversation: bool, rng: Random
    ) -> tuple[list[int], list[range]]:
        opening, closing = self._frame(form)
        spare = len(text) - len(opening + closing) - sum(len(fact.statement + fact.question) for fact in needles)
        statements = [_Insert(_depth(rng), fact.statement) for fact in needles if not fact.by_user]
        rng.shuffle(statements)
        turns = self._turns(form, needles, spare if conversation else 0, rng) if form else []
        inserts = [insert.tokens for insert in statements + turns]
        filler = text[: spare + sum(len(fact.statement) for fact in needles) - sum(map(len, inserts))]
        places = [self._boundary(filler, int(fact.depth * len(filler)), len(filler)) for fact in statements]
        places += self._turn_places(filler, turns)
        sequence, done = opening, 0
        for place, insert in sorted(zip(places, inserts, strict=True), key=lambda pair: pair[0]):
            sequence, done = sequence + filler[done:place] + insert, place
        sequence += filler[done:]
        answers = []
        for fact in needles:
            if fact.question:
                answers.append(
                    range(len(sequence) + fact.answer.start, min(len(sequence) + fact.answer.stop, len(text)))
                )
                sequence += fact.question
        return sequence + closing, answers

    def _turns(self, form: ChatForm, needles: list[_Needle], spare: int, rng: Random) -> list[_Insert]:
        """Changes of speaker, which take up to an eighth of `spare`, and between them the user's facts.

        They are in order, and the last one leads to the first question.
        """
        to_assistant, to_user = self.encoder.encode([form.to_assistant, form.to_user])
        count = math.ceil(rng.random() * (spare // (8 * len(to_assistant + to_user) + 1)))
        question_alone = count > 0 and rng.random() < 0.5
        # Depths count exchanges at first.
        turns = [_Insert(exchange + rng.uniform(0.1, 0.6), to_assistant, True) for exchange in range(count)]
        turns += [_Insert(exchange + 1, to_user, True) for exchange in range(count)]
        last = count - question_alone
        turns += [_Insert(round(_depth(rng) * last), fact.statement) for fact in needles if fact.by_user]
        whole = count if question_alone else count + rng.uniform(0.1, 1)
        turns += [] if question_alone else [_Insert(whole, self._paragraph)]
        return [turn._replace(depth=turn.depth / whole) for turn in sorted(turns, key=lambda turn: turn.depth)]

    def _turn_places(self, filler: list[int], turns: list[_Insert]) -> list[int]:
        """Where each of `turns` goes, none before the last one."""
        places, place = [], 0
        for turn in turns:
            if turn.ends_turn:
                place = next((i + 1 for i in range(place, len(filler)) if not self._blank(filler[i])), place)
            place = self._boundary(filler, max(place, int(turn.depth * len(filler))), len(filler))
            places.append(place)
        return places

    def _boundary(self, text: list[int], start: int, stop: int) -> int:
        """The first start of a sentence soon after `start`, or else `start`."""
        places = range(start, min(start + min(_BOUNDARY_SEARCH, len(text) // 8), stop))
        return next((place for place in places if place == 0 or self._ends_sentence(text[place - 1])), start)


def _stated(fact: Fact, sequel: str) -> str:
    """A statement that ends in its value must not run into the text after it."""
    if not sequel and fact.statement.endswith(fact.value):
        sequel = "\n"
    return fact.statement + sequel


def _depth(rng: Random) -> float:
    """A fact at the very start is what users test first, and chance alone would rarely put one there."""
    return 0.0 if rng.random() < 0.05 else rng.random()


def _draw_facts(draw: Draw, length: int, own: float) -> list[Fact]:
    """No two have the same subject and attribute, so every question has one answer."""
    facts = [new_fact(draw, own)]
    for _ in range(draw.between(0, min(_MOST_FACTS - 1, math.ceil(length / _TOKENS_PER_FACT)))):
        alike = draw.rng.random() < _LOOK_ALIKES
        facts.append(look_alike(draw.rng.choice(facts), draw) if alike else new_fact(draw, own))
    return list({(fact.subject.lower(), fact.attribute): fact for fact in facts}.values())


def _select(candidates: list[_Needle], room: float, rng: Random) -> list[_Needle]:
    """As many as fit. The first must, and is always asked for: in a chat its question ends the open turn."""
    chosen: list[_Needle] = []
    for fact in candidates:
        fact = fact._replace(question=[]) if chosen and rng.random() < _UNASKED else fact
        if (size := len(fact.statement) + len(fact.question)) <= room:
            chosen.append(fact)
            room -= size
        elif not chosen:
            break
    return chosen


def shared_prefix(first: list[int], second: list[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
