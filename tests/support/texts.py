"""Made-up text in which no passage comes twice, and files of it."""

import json
import random
from pathlib import Path


def prose(seed, words=60, letters="abcdefghijklmnopqrstuvwxyz"):
    chance = random.Random(seed)
    made = ("".join(chance.choices(letters, k=chance.randint(2, 7))) for _ in range(words))
    return " ".join(word + "." * (i % 9 == 8) for i, word in enumerate(made))


def write_rows(path, rows):
    """JSON Lines. A string stands for {"text": string}."""
    rows = ({"text": row} if isinstance(row, str) else row for row in rows)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
