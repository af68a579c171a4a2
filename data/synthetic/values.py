"""The values of needles. The retention score learns to hold what has been asked for, so they are of every sort.

E-mail addresses, URLs, coordinates and licence plates are never in a needle: evaluation measures with them whether
recall carries over to kinds that training did not see.
"""

import calendar
import re
import string
import uuid
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from linconvert.data.tokens import Encoder

RESERVED = re.compile(r"[@°\ufffd]|://|www\.|\.(com|org|net|edu|gov|io)\b|\d\.\d+\W+\d+\.\d|\b[A-Z]{1,3}[ -]?\d{2,4}")
_WORD = re.compile(r"[^\W\d_]{3,16}")

_ONSETS = "b br c ch d dr f g gr h j k kl l m n p pr qu r s sh st t th tr v w y z"
_VOWELS = "a e i o u a e i o ai ea ia ou y"
_CODAS = "n r l s m th k nd rt x sh tt"
_EVERYDAY = (
    "red blue green yellow black white purple orange brown grey pink silver apple bread cheese lemon pepper rice soup "
    "tea dog horse owl rabbit salmon wolf bee sheep chair clock door knife lamp mirror rope spoon wheel window bridge "
    "forest island market river station tower valley winter summer north south east west morning night baker doctor "
    "farmer judge pilot teacher piano drum chess tennis iron glass wool stone paper quiet heavy narrow sweet empty"
)
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_UNITS = "kg|grams|litres|miles|km|metres|feet|hours|days|percent|volts|MB|dollars|euros|pages|tonnes"


class Draw:
    """Random material: made up, from the sequence's own text, and from the vocabulary."""

    def __init__(self, rng: Random, encoder: Encoder, text: list[int]) -> None:
        self.rng, self.encoder, self.text = rng, encoder, text

    def one(self, choices: str, separator: str = " ") -> str:
        return self.rng.choice(choices.split(separator))

    def between(self, low: int, high: int) -> int:
        return self.rng.randint(low, high)

    def several(self, make: Callable[[], str], low: int, high: int, joint: str = " ") -> str:
        return joint.join(make() for _ in range(self.between(low, high)))

    def characters(self, alphabet: str, low: int, high: int) -> str:
        return "".join(self.rng.choices(alphabet, k=self.between(low, high)))

    def digits(self, low: int, high: int) -> str:
        return self.characters(string.digits, low, high)

    def invented(self) -> str:
        syllables = self.several(lambda: self.one(_ONSETS) + self.one(_VOWELS), 1, 3, "")
        return syllables + self.one(_CODAS) * (len(syllables) < 4 or self.rng.random() < 0.5)

    def token(self) -> str:
        for _ in range(8):
            text = self.encoder.decode([self.rng.randrange(self.encoder.vocabulary)])
            if text.strip() and text.isprintable() and not RESERVED.search(text):
                return text
        return self.invented()

    def vocabulary_word(self) -> str:
        for _ in range(4):
            if (text := self.token()).startswith(" ") and _WORD.fullmatch(text[1:]):
                return text[1:]
        return self.one(_EVERYDAY)

    def span(self, low: int, high: int) -> str:
        """Consecutive words of the text."""
        start = self.rng.randrange(max(1, len(self.text) - 32))
        words = self.encoder.decode(self.text[start : start + 32]).split()[1:-1]
        span = " ".join(words[: self.between(low, high)]).strip(string.punctuation + "“”‘’ ")[:100]  # noqa: RUF001
        return span if span and not RESERVED.search(span) else self.several(self.vocabulary_word, low, high)

    def word(self) -> str:
        draw = self.rng.random()
        if draw < 0.25 and (words := _WORD.findall(self.span(4, 8))):
            return str(self.rng.choice(words))
        return self.one(_EVERYDAY) if draw < 0.45 else self.vocabulary_word() if draw < 0.9 else self.invented()

    def proper(self) -> str:
        return (self.invented() if self.rng.random() < 0.6 else self.vocabulary_word()).capitalize()

    def variable(self) -> str:
        return self.several(self.word, 1, 2, "_").lower()


def _number(draw: Draw) -> str:
    number = draw.between(10, 10 ** draw.between(2, 9))
    return draw.rng.choice([str(number), str(number), f"{number:,}", draw.digits(4, 12)])


def _amount(draw: Draw) -> str:
    amount = f"{draw.between(1, 10 ** draw.between(1, 4))}" + draw.rng.choice(["", f".{draw.digits(1, 2)}"])
    return draw.one("$ £ €") + amount if draw.rng.random() < 0.3 else f"{amount} {draw.one(_UNITS, '|')}"


def _grouped(draw: Draw) -> str:
    return draw.several(lambda: draw.digits(2, 4), 3, 4, draw.one("-| |/|.", "|"))


def _date(draw: Draw) -> str:
    year, month = draw.between(1400, 2099), draw.between(1, 12)
    day, name = draw.between(1, calendar.monthrange(year, month)[1]), _MONTHS.split()[month - 1]
    forms = [f"{year}-{month:02}-{day:02}", f"{day} {name} {year}", f"{name} {day}, {year}", f"{month}/{day}/{year}"]
    return draw.rng.choice([*forms, f"{name} {year}", f"{draw.one(_DAYS)}, {name[:3]} {day}"])


def _time(draw: Draw) -> str:
    clock = f"{draw.between(1, 12)}:{draw.between(0, 59):02}{draw.one('| am| pm| p.m.', '|')}"
    return draw.rng.choice([clock, f"{draw.one(_DAYS)} at {clock}"])


def _person(draw: Draw) -> str:
    return draw.one("||||Dr. |Mrs. |Captain |Professor ", "|") + draw.several(draw.proper, 1, 3)


def _place(draw: Draw) -> str:
    street = f"{draw.between(1, 999)} {draw.proper()} {draw.one('Street Road Lane Avenue Square')}"
    return draw.rng.choice([street, draw.proper(), f"{draw.one('Port Lake New Mount Fort')} {draw.proper()}"])


def _identifier(draw: Draw) -> str:
    makers: list[Callable[[], str]] = [
        lambda: draw.characters("0123456789abcdef", 6, 20),
        lambda: draw.characters(string.ascii_letters + string.digits, 9, 16),
        lambda: draw.characters(string.ascii_uppercase, 4, 8),
        lambda: str(uuid.UUID(int=draw.rng.getrandbits(128), version=4)),
        lambda: draw.word().lower() + draw.one("-|_|#|", "|") + draw.digits(2, 6),
        lambda: draw.several(lambda: draw.word().capitalize(), 2, 3, ""),
        lambda: "v" + draw.several(lambda: str(draw.between(0, 40)), 2, 3, "."),
    ]
    return draw.rng.choice(makers)()


def _path(draw: Draw) -> str:
    return draw.several(draw.variable, 1, 3, "/") + "." + draw.one("py txt csv json log png cfg")


def _code(draw: Draw) -> str:
    a, b, c, n = draw.variable(), draw.variable(), draw.variable(), draw.between(0, 999)
    forms = [f"{a}({b}, {n})", f"{a} = {b} {draw.one('+ - * / %')} {n}", f"{a}.{b}[{n}]", f"{a} --{b}={n}"]
    return draw.rng.choice([*forms, f'{{"{a}": {n}, "{b}": "{c}"}}', f"SELECT {a} FROM {b} WHERE {c} > {n}"])


class Kind(NamedTuple):
    make: Callable[[Draw], str]
    labels: str
    """What such a value may be called, separated by commas."""
    weight: float = 1


# Ordinary words weigh most: unlike digits, nothing but their context shows that they are worth holding.
KINDS = {
    "number": Kind(_number, "number,serial number,account number,PIN,score,population,order number,count", 2),
    "amount": Kind(_amount, "price,weight,budget,balance,limit,size,total,measurement"),
    "grouped digits": Kind(_grouped, "phone number,card number,combination,tracking number,ISBN"),
    "date": Kind(_date, "date,birthday,deadline,opening date,anniversary,expiry date"),
    "time": Kind(_time, "departure time,appointment,closing time,slot", 0.5),
    "word": Kind(Draw.word, "keyword,password,nickname,symbol,favourite word,call sign,theme,mascot", 2),
    "words": Kind(lambda draw: draw.several(draw.word, 2, 5), "passphrase,code name,title,watchword,secret,clue", 3),
    "list": Kind(lambda draw: draw.several(draw.word, 2, 5, ", "), "list,inventory,sequence,set of tags,menu"),
    "person": Kind(_person, "owner,author,contact,manager,founder,witness,name,best friend", 2),
    "place": Kind(_place, "address,home town,destination,meeting place,birthplace"),
    "identifier": Kind(_identifier, "ID,key,token,reference,checksum,user name,access code,version", 2),
    "path": Kind(_path, "file,path,log file,script", 0.5),
    "code": Kind(_code, "command,formula,query,expression,snippet,rule"),
    "phrase": Kind(lambda draw: draw.span(3, 12), "motto,message,quotation,slogan,first line,remark,inscription", 2),
    "tokens": Kind(lambda draw: draw.several(draw.token, 2, 6, "").strip(), "string,signature,cipher,marker,text", 2),
}


def make_value(kind: str, draw: Draw) -> str:
    """Pieces that are harmless alone can join into a reserved kind, so the whole is checked too."""
    for _ in range(4):
        if not RESERVED.search(value := KINDS[kind].make(draw)):
            return value
    return draw.invented()
