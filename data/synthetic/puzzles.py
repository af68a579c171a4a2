"""Look-ups in which nothing marks out what will be asked for: one record among many, a chain, or ordinary prose.

Each kind is a stream of items. `hard.py` takes as many as a sequence has room for, and asks about some of them.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from linconvert.data.synthetic.values import RESERVED, Draw, make_value
from linconvert.data.synthetic.wordings import ask, new_fact, restate, subject_makers

_RETRIES = 20
"""A stream ends after this many draws in a row that repeat an earlier one, or are of no use."""
_REWORDED = 0.15
"""Of the sequences with records: their replies do not repeat the record's words. Small teachers then mostly fail."""


class Question(NamedTuple):
    text: str
    """Empty if the reply is its own cue."""
    reply: tuple[str, ...]
    """Given words and words to look up, in turn. It begins and ends with given ones, which may be empty."""


class Item(NamedTuple):
    statements: tuple[str, ...]
    question: Question


def _distinct(make: Callable[[], str]) -> Iterator[str]:
    seen, misses = set[str](), 0
    while misses < _RETRIES:
        if (made := make()).lower() in seen:
            misses += 1
        else:
            seen.add(made.lower())
            misses = 0
            yield made


def records(draw: Draw, chat: bool) -> Iterator[Item]:
    """Facts that differ only in subject and value, so that neither wording nor surprise tells them apart."""
    model = new_fact(draw, own=0)
    # A record that gives its value before its subject cannot be found by reading on from the subject.
    while model.wording.find("{v}") < model.wording.find("{s}"):
        model = new_fact(draw, own=0)
    reworded, spoken = draw.rng.random() < _REWORDED, chat or draw.rng.random() < 0.5
    for subject in _distinct(draw.rng.choice(subject_makers(draw))):
        fact = model._replace(subject=subject, value=make_value(model.kind, draw))
        query = ask(fact, draw, chat=True)
        _, lead, value, tail = query if reworded else restate(fact)
        yield Item((fact.statement,), Question(query.question if spoken else "", (lead, value, tail)))


class _Link(NamedTuple):
    statement: str
    """{x} leads to {y}, which comes last."""
    question: str
    onward: str
    """Between two names of a reply that does not say each link again."""
    name: Callable[[Draw], str]


def _person(draw: Draw) -> str:
    return draw.invented().capitalize()


def _page(draw: Draw) -> str:
    return f"{draw.word()}/{draw.invented()}".lower()


def _ticket(draw: Draw) -> str:
    return f"#{draw.between(100, 99999)}"


_LINKS = (
    _Link("{x} reports to {y}.", "Who is above {x}, all the way up?", ", who reports to ", _person),
    _Link("{x} handed the parcel to {y}.", "Trace the parcel from {x}.", ", who handed the parcel to ", _person),
    _Link("{x} heard it from {y}.", "How did the news reach {x}?", ", who heard it from ", _person),
    _Link("{x} was renamed {y}.", "Which names has {x} had since?", ", which was renamed ", Draw.proper),
    _Link("The road from {x} leads to {y}.", "Where do I get to from {x}?", ", and from there to ", _person),
    _Link("{x} flows into {y}.", "Follow the water from {x}.", ", which flows into ", _person),
    _Link("{x} redirects to {y}", "Where does a request for {x} end up?", ", which redirects to ", _page),
    _Link("{x} -> {y}", "Resolve the link {x}, step by step.", " -> ", _page),
    _Link("`{x}` calls `{y}`.", "What runs when `{x}` is called?", "`, which calls `", Draw.variable),
    _Link("Ticket {x} is blocked by {y}.", "What holds up ticket {x}?", ", which is blocked by ", _ticket),
)
_RESTATED = 0.5
"""Of the sequences with chains: their replies say each link again in full."""


def chains(draw: Draw, chat: bool) -> Iterator[Item]:
    """Names that each lead to another. The reply goes link by link: few teachers can jump to the end."""
    link, restated = draw.rng.choice(_LINKS), draw.rng.random() < _RESTATED
    names = _distinct(lambda: link.name(draw))
    opening, closing = link.statement.split("{y}")
    while len(chain := list(itertools.islice(names, draw.between(3, 6)))) > 2:
        statements = [link.statement.format(x=x, y=y) for x, y in itertools.pairwise(chain)]
        reply = [opening.format(x=chain[0]), chain[1]]
        for x, y in itertools.pairwise(chain[1:]):
            reply += [f"{closing or '.'} {opening.format(x=x)}" if restated else link.onward, y]
        if draw.rng.random() < 0.3:
            draw.rng.shuffle(statements)
        yield Item(tuple(statements), Question(link.question.format(x=chain[0]), (*reply, closing)))


_SENTENCE = re.compile(r"[^\s.!?。](?:[^\n.!?。]|[.!?](?=\S))*[.!?。]?")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|\S+")
"""Chinese and Japanese have no spaces."""
_DETAIL = re.compile(r"\b\d+(?:[.,:]\d+)*[a-z]*|\b[A-Z][^\W\d_]{2,}(?: [A-Z][^\W\d_]+){0,3}")
_LONG_WORD = re.compile(r"[\u3040-\u9fff]{2}|\b[^\W\d_]{6,20}\b")
_CUE_WORDS = (5, 9)
_SENTENCE_WORDS = (11, 32)
_DETAILS = 0.6
"""Of the questions about prose. The others ask for the rest of a sentence."""
_QUOTING = 0.2
"""Of the questions about prose: they quote their cue. Small teachers then copy from the question, and not the text."""

# A question, and its reply before and after the answer. {topic} is a word of {cue}, the words that lead to the answer.
_BY_TOPIC = (
    ('What was said about "{topic}"?', 'It said: "{cue}', '"'),
    ("Quote the place where {topic} comes up.", '"{cue}', '"'),
    ("Where does the writer bring in {topic}?", "In this passage: {cue}", ""),
    ("Look up {topic} in what you have read.", "{cue}", ""),
    ("I missed the part on {topic}. Read it to me again.", "Here it is: {cue}", ""),
)
_CONTINUE = (
    ('How does the passage that begins "{cue}" go on?', '"{cue}', '"'),
    ("Finish this sentence from earlier: {cue}", "{cue}", ""),
)
_GAP = (
    ('Fill the gap from what you have read: "{cue} ___{after}"', "{cue}", ""),
    ("Which words are missing here? {cue} [...]{after}", 'The original has "{cue}', '"'),
)


def passages(draw: Draw, chat: bool) -> Iterator[Item]:
    """Questions about sentences of the text itself: how one goes on, or which detail stood in it."""
    text = draw.encoder.decode(draw.text)
    sentences = _SENTENCE.findall(text)
    draw.rng.shuffle(sentences)
    for sentence in sentences:
        ends = [word.end() for word in _WORD.finditer(sentence)][: _SENTENCE_WORDS[1]]
        if len(ends) < _SENTENCE_WORDS[0] or RESERVED.search(sentence := sentence[: ends[-1]]):
            continue
        cue, question = _about(sentence, ends, draw)
        # A cue that stands in two places has two answers.
        if text.count(cue) == 1:
            yield Item((), question)


def _about(sentence: str, ends: list[int], draw: Draw) -> tuple[str, Question]:
    """A question, and the words that locate its answer. `ends` are where the sentence's words end."""
    words = draw.between(*_CUE_WORDS)
    # People ask for names and numbers most.
    details = [*_DETAIL.finditer(sentence, ends[words - 1])] or [*_LONG_WORD.finditer(sentence, ends[words - 1])]
    if details and draw.rng.random() < _DETAILS:
        detail, quoting = draw.rng.choice(details), _GAP
        before = [0, *(end for end in ends if end < detail.start())]
        cue, value = sentence[before[-words - 1] if len(before) > words else 0 : detail.start()].lstrip(), detail[0]
        after = sentence[detail.end() : [end for end in ends if end >= detail.end()][:4][-1]]
    else:
        cue, value, after, quoting = sentence[: ends[words - 1]], sentence[ends[words - 1] :], "", _CONTINUE
    # The first word may have a capital only because it opens the sentence.
    topics = _DETAIL.findall(cue, 1) or _LONG_WORD.findall(cue)
    question, lead, tail = draw.rng.choice(_BY_TOPIC if topics and draw.rng.random() > _QUOTING else quoting)
    asked = question.format(cue=cue.rstrip(), after=after, topic=max(topics, key=len, default=""))
    return cue, Question(asked, (lead.format(cue=cue), value, after + tail))
