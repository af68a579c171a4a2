"""The hard kinds of recall, where nothing marks what will be asked for. Training has their like in other words."""

import itertools
import re
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from linconvert.evaluate.recall_facts import FAMILY_NAMES, GIVEN_NAMES, NOUNS, OWNERS

QUESTIONS = 8
"""The most in one text."""
QUESTION_FRACTION = 0.25
"""The most of a text that they take."""
DEEPEST = 0.85
"""Nothing is asked about the text's last part, which any window still sees."""
TOKENS_PER_FACT = 48
LINKS = 2
PROSE = "prose"

_PEOPLE = (*OWNERS, *GIVEN_NAMES, *FAMILY_NAMES)
_NAME_OR_NUMBER = re.compile(r"(?<=\w )(?:[A-Z][^\W\d_]{3,}|\d{2,})(?=[ .,;:!?]\D)")
_ANY_WORD = re.compile(r"(?<=\w )[^\W\d_]{6,}\b")
_CUE_WORDS = 7

Reply = tuple[str, ...]
"""A question with the start of its reply, an answer, and then any further pairs of given words and an answer."""


class HardText(NamedTuple):
    statements: list[tuple[float, str]]
    """Each with its depth."""
    replies: list[Reply]


def _among_many(random: Random, length: int, before: str, rest: str) -> HardText:
    """Their number grows with the text, so a fixed cache must fail at some length."""
    things = list(itertools.product(_PEOPLE, NOUNS))
    things = random.sample(things, min(len(things), max(2, length // TOKENS_PER_FACT)))
    statements, replies = list[tuple[float, str]](), list[Reply]()
    for owner, noun in things:
        depth, lot = random.random(), f" {random.randrange(1000, 10000)}"
        lead = f"{owner}'s {noun} became lot"
        statements.append((depth, lead + lot))
        if depth < DEEPEST:
            replies.append((f"Which lot did {owner}'s {noun} become?\n{lead}", lot))
    return HardText(statements, replies[: min(QUESTIONS, len(things) // 2)])


def _chains(random: Random, length: int, before: str, rest: str) -> HardText:
    """The reply names each link. Small teachers could not jump to the end, and the kind would then measure nothing."""
    people = random.sample(_PEOPLE, len(_PEOPLE))
    statements, replies = list[tuple[float, str]](), list[Reply]()
    for first in range(0, min(len(people) - LINKS, length // 64), LINKS + 1):
        chain = people[first : first + LINKS + 1]
        depths = sorted(random.uniform(0, DEEPEST) for _ in range(LINKS))
        links = [(f"Bidder {giver} outbid", f" {taker}") for giver, taker in itertools.pairwise(chain)]
        statements += [(depth, "".join(link)) for depth, link in zip(depths, links, strict=True)]
        lead, *others = (part for lead, taker in links for part in (f"\n{lead}", taker))
        replies.append((f"Retrace the auction downwards.{lead}", *others))
    return HardText(statements, replies)


def _prose(random: Random, length: int, before: str, rest: str) -> HardText:
    """Asks for names and numbers that stand only once, or failing those for long words."""
    whole, replies, asked = before + rest, list[Reply](), list[str]()
    for pattern in (_NAME_OR_NUMBER, _ANY_WORD):
        found = list(pattern.finditer(before))
        for word in random.sample(found, len(found)):
            line = before[max(0, word.start() - 20 * _CUE_WORDS) : word.start() - 1].rpartition("\n")[2]
            cue = " ".join(line.split(" ")[-_CUE_WORDS:])
            if line.count(" ") < _CUE_WORDS or whole.count(word[0]) > 1 or whole.count(cue) > 1:
                continue
            # The end of a longer name can be guessed, and one question must not give away another's answer.
            if cue.rpartition(" ")[2][:1].isupper() or any(word[0] in other for other in asked):
                continue
            asked.append(f"{cue} {word[0]}")
            replies.append((f"Which word came next, further up?\n... {cue}", f" {word[0]}"))
            if len(replies) == QUESTIONS:
                return HardText([], replies)
    return HardText([], replies)


HARD_KINDS: dict[str, Callable[[Random, int, str, str], HardText]] = {
    "one among many": _among_many,
    "chains": _chains,
    PROSE: _prose,
}
"""Each takes the text's length in tokens, the part of it that is sure to stay, and the rest."""
