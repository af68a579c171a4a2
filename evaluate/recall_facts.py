"""The facts that evaluation asks for. Training shares neither their wordings nor their values."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

OWNERS = ("Aldous", "Brunhilde", "Cornelius", "Drusilla", "Ebenezer", "Filomena", "Gulliver", "Hortensia")
GIVEN_NAMES = ("Anselm", "Bronwen", "Caspian", "Delphine", "Evander", "Fenella", "Ignatius", "Leopold", "Rosalind")
FAMILY_NAMES = ("Ashcombe", "Birtwistle", "Cattermole", "Dunwoody", "Eddleston", "Fairclough", "Hollingworth", "Loxley")
NOUNS = (
    *("abacus", "bagpipe", "chisel", "dumpling", "eggplant", "ferret", "gondola", "hammock", "igloo", "jigsaw"),
    *("kayak", "lobster", "mitten", "nutmeg", "ostrich", "pretzel", "quiver", "raccoon", "sardine", "trombone"),
)
ADJECTIVES = ("bashful", "crooked", "drowsy", "frugal", "grumpy", "jolly", "lanky", "nimble", "rowdy", "soggy")
VERBS = ("admires", "borrows", "chases", "forgives", "juggles", "outruns", "polishes", "tickles")
MONTHS = ("Jan", "Feb", "Mar", "Apr", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


@dataclass(frozen=True)
class Fact:
    statement: str
    prompt: str
    """A question, and its reply up to the answer."""
    answer: str


@dataclass(frozen=True)
class FactKind:
    value: Callable[[Random], str]
    wordings: tuple[tuple[str, str], ...]
    """Pairs of a question and the words that come before the value, in the statement and in the reply."""
    trained: bool = True
    """Whether training has needles of this kind, in other words and with other values."""

    def draw(self, random: Random) -> Fact:
        owner, value = random.choice(OWNERS), self.value(random)
        question, lead = (part.format(owner=owner) for part in random.choice(self.wordings))
        return Fact(f"{lead} {value}", f"{question}\n{lead}", f" {value}")


def _letters(random: Random, count: int) -> str:
    return "".join(random.choices(string.ascii_uppercase, k=count))


def _digits(random: Random) -> str:
    return f"{random.randrange(100, 1000)} {random.randrange(100, 1000)}"


def _words(random: Random) -> str:
    return " ".join(random.sample(NOUNS, 3))


def _name(random: Random) -> str:
    return f"{random.choice(GIVEN_NAMES)} {random.choice(FAMILY_NAMES)}"


def _identifier(random: Random) -> str:
    return f"{_letters(random, 1)}{random.randrange(10, 100)}/{_letters(random, 2)}/{random.randrange(100, 1000)}"


def _date(random: Random) -> str:
    return f"{random.randrange(1, 29):02}-{random.choice(MONTHS)}-{random.randrange(1700, 2100)}"


def _phrase(random: Random) -> str:
    subject, thing = random.sample(NOUNS, 2)
    return f"every {random.choice(ADJECTIVES)} {subject} {random.choice(VERBS)} my {thing}"


def _code(random: Random) -> str:
    module, function, argument = random.sample(NOUNS, 3)
    return f"{module}.{function}({argument}={random.randrange(10, 100)})"


def _email(random: Random) -> str:
    user = f"{random.choice(FAMILY_NAMES).lower()}{random.randrange(10, 100)}"
    return f"{user}@{random.choice(NOUNS)}.example"


def _url(random: Random) -> str:
    host, page = random.sample(NOUNS, 2)
    return f"https://{host}.example/{page}/{random.randrange(100, 1000)}"


def _coordinates(random: Random) -> str:
    return f"{random.uniform(-90, 90):.2f}, {random.uniform(-180, 180):.2f}"


def _plate(random: Random) -> str:
    return f"{_letters(random, 2)}{random.randrange(10, 100)} {_letters(random, 3)}"


KINDS = {
    "digits": FactKind(
        _digits,
        (
            ("Which digits did {owner} stamp on the anvil?", "On the anvil, {owner} stamped the digits"),
            ("Which lottery ticket won {owner} a pony?", "{owner} won a pony with lottery ticket"),
        ),
    ),
    "words": FactKind(
        _words,
        (
            ("Which three words did {owner} embroider?", "{owner} embroidered these three words:"),
            ("Which words does {owner}'s cockatoo squawk?", "{owner}'s cockatoo squawks the words"),
        ),
    ),
    "names": FactKind(
        _name,
        (
            ("Who tunes {owner}'s harpsichord?", "{owner}'s harpsichord gets tuned by"),
            ("Who taught {owner} to yodel?", "{owner} learned to yodel from"),
        ),
    ),
    "identifiers": FactKind(
        _identifier,
        (
            ("Which shelf mark does {owner}'s atlas bear?", "{owner}'s atlas bears the shelf mark"),
            ("How did {owner} catalogue the meteorite?", "{owner} catalogued the meteorite as"),
        ),
    ),
    "dates": FactKind(
        _date,
        (
            ("When did {owner} bottle the cider?", "{owner} bottled the cider on"),
            ("When did {owner}'s tortoise hatch?", "{owner}'s tortoise hatched on"),
        ),
    ),
    "phrases": FactKind(
        _phrase,
        (
            ("How does {owner}'s tattoo read?", "{owner}'s tattoo reads:"),
            ("How does {owner}'s lullaby begin?", "{owner}'s lullaby begins:"),
        ),
    ),
    "code": FactKind(
        _code,
        (
            ("Which call crashed {owner}'s robot?", "{owner}'s robot crashed while executing"),
            ("Which Python line did {owner} chalk up?", "{owner} chalked up this Python line:"),
        ),
    ),
    "e-mail addresses": FactKind(
        _email,
        (
            ("Where can {owner}'s beekeeper be e-mailed?", "{owner}'s beekeeper can be e-mailed at"),
            ("Which mailbox gets {owner}'s sonnets?", "{owner}'s sonnets go to the mailbox"),
        ),
        trained=False,
    ),
    "URLs": FactKind(
        _url,
        (
            ("Where does {owner} blog about mosses?", "{owner} blogs about mosses at"),
            ("Which link shows {owner}'s webcam?", "{owner}'s webcam streams under the link"),
        ),
        trained=False,
    ),
    "coordinates": FactKind(
        _coordinates,
        (
            ("Where did {owner}'s schooner sink?", "{owner}'s schooner sank at"),
            ("Where did {owner} land the zeppelin?", "{owner} landed the zeppelin at"),
        ),
        trained=False,
    ),
    "licence plates": FactKind(
        _plate,
        (
            ("Which plate does {owner}'s hearse carry?", "{owner}'s hearse carries the plate"),
            ("Which plate hangs on {owner}'s moped?", "{owner}'s moped sports the licence plate"),
        ),
        trained=False,
    ),
}
