"""Made-up text in which no passage comes twice, and files of it."""

import json
import random
from pathlib import Path

from linconvert.data.sources import Tally, parse_source, read_source
from linconvert.data.summary import omissions


def prose(seed, words=60, letters="abcdefghijklmnopqrstuvwxyz"):
    chance = random.Random(seed)
    made = ("".join(chance.choices(letters, k=chance.randint(2, 7))) for _ in range(words))
    return " ".join(word + "." * (i % 9 == 8) for i, word in enumerate(made))


def write_rows(path, rows):
    """JSON Lines. A string stands for {"text": string}."""
    rows = ({"text": row} if isinstance(row, str) else row for row in rows)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_documents(path):
    """A source's documents, and what the user is told was left out."""
    tally = Tally()
    documents = [passage.content for passage in read_source(parse_source(str(path)), tally, None)]
    return documents, "\n".join(omissions(tally))
