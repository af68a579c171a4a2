"""How a needle is stated and asked for. {a} is what the value is, {s} whose it is, and {v} the value."""

from collections.abc import Callable
from typing import NamedTuple

from linconvert.data.synthetic.values import KINDS, Draw, make_value

OWN_FRACTION = 0.1

# Most do not announce themselves, or the retention score would learn to wait for "remember".
# In some the value comes first.
_STATEMENTS = (
    "The {a} of {s} is {v}.",
    "The {a} for {s} is {v}.",
    "The {a} for {s} was {v}, and it has not changed since.",
    "{s}'s {a} is {v}.",
    "{s} has the {a} {v}.",
    "{s} was given {v} as its {a}.",
    'For {s}, the {a} is "{v}".',
    "{v} is the {a} of {s}.",
    '"{v}" turned out to be the {a} for {s}.',
    "They settled on {v} for the {a} of {s}.",
    "Everyone knew that the {a} of {s} was {v}.",
    "According to the records, {s} has {v} as the {a}.",
    "Asked for the {a} of {s}, she answered: {v}.",
    '"The {a} of {s}," he said, "is {v}."',
    "By the way, the {a} we use for {s} is {v}.",
    "Last week the {a} of {s} was changed to {v}.",
    "(The {a} of {s}: {v})",
    "Note: the {a} for {s} is {v}. Keep it safe.",
    "Remember this. The {a} of {s} is {v}.",
    "Important: {s} uses the {a} {v}.",
    "One of the things on file for {s} is its {a}, {v}.",
    "{s}, whose {a} is {v}, was mentioned only once.",
    "{s} - {a}: {v}",
    "{a} ({s}): {v}",
    "- **{s}**, {a}: `{v}`",
    "| {s} | {a} | {v} |",
    '{{"name": "{s}", "{a}": "{v}"}}',
    'settings["{s}"]["{a}"] = "{v}"',
    "# {a} for {s}: {v}",
    "[info] {s} {a}={v}",
)
_QUESTIONS = (
    "What is the {a} of {s}?",
    "What was the {a} for {s}?",
    "Which {a} does {s} have?",
    "Tell me the {a} of {s}.",
    "Going by the text above, what is {s}'s {a}?",
    "Can you find the {a} that was given for {s}?",
    "I forgot the {a} for {s}. What was it?",
    "Earlier, a {a} was mentioned for {s}. Please repeat it exactly.",
)
_ANSWERS = (
    "The {a} of {s} is {v}.",
    "The {a} for {s} is {v}.",
    "{s}'s {a} is {v}.",
    'The {a} given for {s} was "{v}".',
    "As stated earlier, {s} has the {a} {v}.",
)
_SHORT_ANSWERS = ("{v}", "It is {v}.", "That would be {v}.")
EXCHANGES = ("Question: {0}\nAnswer: {1}", "Q: {0}\nA: {1}", "{0} {1}", "{0}\n{1}")

_OWN_STATEMENTS = (
    "My {a} is {v}.",
    "Before I forget, my {a} is {v}.",
    "I use {v} as my {a}.",
    "Hi! My {a} is {v}.",
    "In case it matters, I have the {a} {v}.",
    "They gave me {v} as my {a}.",
    "Here is my {a}: {v}",
    "I checked, and my {a} is still {v}.",
    "Could you note that {v} is my {a}?",
    "Good morning. I am writing about my {a}, {v}.",
)
_OWN_QUESTIONS = (
    "What is my {a}?",
    "Do you remember my {a}?",
    "What did I say my {a} was?",
    "Which {a} did I give you?",
    "Remind me of my {a}, please.",
)
_OWN_ANSWERS = ("Your {a} is {v}.", "You said that your {a} is {v}.", "The {a} you gave me is {v}.")

_THINGS = "project team ship room vault account shipment server club garden experiment library office expedition"
_QUALIFIERS = "||||||secret |special |new |official |backup |original "


class Fact(NamedTuple):
    kind: str
    attribute: str
    subject: str
    """Empty if the speaker states it of themselves."""
    value: str
    wording: str

    def fill(self, wording: str) -> str:
        text = wording.format(a=self.attribute, s=self.subject, v=self.value)
        return text if wording.startswith("{v}") else text[0].upper() + text[1:]

    @property
    def statement(self) -> str:
        return self.fill(self.wording)


class Query(NamedTuple):
    question: str
    lead: str
    """The answer up to the value."""
    value: str
    tail: str


def new_fact(draw: Draw, own: float = OWN_FRACTION) -> Fact:
    """`own` is the chance that the speaker states it of themselves."""
    kind = draw.rng.choices(list(KINDS), [kind.weight for kind in KINDS.values()])[0]
    # A label that does not suit the value, or means nothing, keeps the labels from becoming the cue.
    labels = KINDS[kind if draw.rng.random() < 0.8 else draw.rng.choice(list(KINDS))].labels
    attribute = draw.one(_QUALIFIERS, "|") + (draw.one(labels, ",") if draw.rng.random() < 0.9 else draw.word())
    if draw.rng.random() < own:
        return Fact(kind, attribute, "", make_value(kind, draw), draw.rng.choice(_OWN_STATEMENTS))
    return Fact(kind, attribute, _subject(draw), make_value(kind, draw), draw.rng.choice(_STATEMENTS))


def look_alike(fact: Fact, draw: Draw) -> Fact:
    """The same wording and kind of value, for another subject or, less often, another attribute."""
    other = fact._replace(value=make_value(fact.kind, draw))
    if fact.subject and draw.rng.random() < 0.75:
        return other._replace(subject=_subject(draw))
    return other._replace(attribute=draw.one(KINDS[fact.kind].labels, ","))


def terse_fact(draw: Draw) -> Fact:
    """For sequences of a few dozen tokens."""
    value = draw.rng.choice([draw.digits(3, 5), draw.word()[:6]])
    return Fact("word", draw.one("key code name tag"), draw.characters("ABCDEFGH", 1, 1), value, "{s} {a}: {v}")


def ask(fact: Fact, draw: Draw, *, chat: bool) -> Query:
    """In plain form the question is part of the lead. Often there is none, and the statement just begins again."""
    question = fact.fill(draw.rng.choice(_QUESTIONS if fact.subject else _OWN_QUESTIONS))
    answers = _ANSWERS if fact.subject else _OWN_ANSWERS
    short = draw.rng.random() < (0.3 if chat else 0.1)
    query = _cued(fact, draw.rng.choice(_SHORT_ANSWERS if short else answers))
    if chat:
        return query._replace(question=question)
    if not short and draw.rng.random() < 0.5:
        # A statement that gives the value before its subject cannot be its own cue.
        cues = max(fact.wording.find("{s}"), fact.wording.find("{a}")) < fact.wording.find("{v}")
        query = restate(fact) if cues else query
        if draw.rng.random() < 0.6:
            return query
    return query._replace(lead=draw.rng.choice(EXCHANGES).format(question, query.lead))


def restate(fact: Fact) -> Query:
    return _cued(fact, fact.wording)


def _cued(fact: Fact, wording: str) -> Query:
    lead, _, tail = fact._replace(value="\0").fill(wording).rpartition("\0")
    return Query("", lead, fact.value, tail)


def _subject(draw: Draw) -> str:
    return draw.rng.choice(subject_makers(draw))()


def subject_makers(draw: Draw) -> tuple[Callable[[], str], ...]:
    """Each makes subjects of one form."""
    thing = draw.one(_THINGS)
    return (
        lambda: draw.several(draw.proper, 1, 2),
        lambda: f"the {draw.word()} {thing}",
        lambda: f"{thing.capitalize()} {draw.proper()}",
        lambda: f"{thing} {draw.between(2, 999)}",
        lambda: draw.several(draw.word, 2, 2, "-"),
        lambda: f"the {draw.word()}",
    )
