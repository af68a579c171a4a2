"""What every reader shares: rows, their limits, and the spelling of field names and text."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from linconvert.common.errors import UserError

MAX_ROW = 2**26
"""Characters in one row."""
MAX_DEPTH = 100
"""Lists and objects inside one another."""


class Row(NamedTuple):
    value: Any
    """Whatever the format gave, or a `Malformed`."""
    where: str
    """The file and line, for messages."""
    note: str = ""
    """What the user should know about how this row was read."""


@dataclass
class Malformed(Exception):
    """One row cannot be used. A few are skipped; many mean that we misread the file."""

    reason: str
    detail: str = ""
    about_fields: bool = False


class NoTextField(UserError):
    """A file's rows have no field that we know to hold text."""


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a row of more than {MAX_ROW:,} characters. Split it, with one row on each line.")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: nested more than {MAX_DEPTH} deep.")


@lru_cache(maxsize=1024)
def field_name(name: object) -> str:
    """The canonical spelling: field names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\u00a0\u200b\"'").lower())


def by_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    """`row` under canonical field names, with pandas' NaN as the missing value that it stands for."""
    # Where names differ only in case, the one in lower case wins.
    names = sorted(row, key=lambda name: name == field_name(name))
    return {field_name(name): _none_if_nan(row[name]) for name in names}


def composed(text: str) -> str:
    """In NFC, which is how a tokenizer knows accented letters. macOS writes them decomposed."""
    return unicodedata.normalize("NFC", text)


def clean_text(value: object) -> str:
    """A field's text with LF line ends, in NFC. A missing value is empty. Raises `Malformed`."""
    if _none_if_nan(value) is None:
        return ""
    if not isinstance(value, str):
        raise Malformed("not text", f" (found {type(value).__name__})")
    text = value.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else composed(text.encode("utf-8", "replace").decode("utf-8"))


def _none_if_nan(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value
