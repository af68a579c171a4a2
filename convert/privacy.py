"""What the machine that saved a config left in it, and a published model must not carry: paths and credentials."""

import re
from typing import Any

# Absolute, home-relative, dot-relative, Windows, UNC and storage URLs. Also inside a longer string, as in "--out=/x".
_PATH = re.compile(
    r"""(?:^|[\s=:,;'"(\[])(?:/\.?\w|~[\w.-]*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\](?!/)|\\\\\w|\$\{?\w+\}?/)"""
    r"|\b(?!https?:)[a-z][a-z0-9+]*://"
)
_CREDENTIAL = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
# A relative path looks like a Hub id, so only its key gives it away.
_PATH_KEY = re.compile(r"(^|_)(paths?|dirs?|directory|folders?|files?)$")
# These hold a model's own text, in which "/think" is a word.
_TEXT_KEY = re.compile(r"(_token|_tokens|_tokens_decoder|_template|stop_strings|id2label|label2id|license_link)$")


def without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """`fields` without the entries, at any depth, that name a file or hold an access token."""
    kept = {}
    for key, value in fields.items():
        if _TEXT_KEY.search(str(key)) and not _CREDENTIAL.search(str(value)):
            kept[key] = value
        elif not (_is_private(key) or _is_private(value) or (_PATH_KEY.search(str(key)) and _has_text(value))):
            kept[key] = _cleaned(value)
    return kept


def _cleaned(value: object) -> object:
    if isinstance(value, list):
        return list(map(_cleaned, value))
    return without_paths(value) if isinstance(value, dict) else value


def _is_private(value: object) -> bool:
    """A list goes whole, since its other items mean something else once one is missing."""
    if isinstance(value, list):
        return any(map(_is_private, value))
    return isinstance(value, str) and bool(_PATH.search(value) or _CREDENTIAL.search(value))


def _has_text(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return any(map(_has_text, items)) if items is not None else isinstance(value, str) and bool(value)
