"""The teacher's licence and notices, which bind the student too."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from linconvert.common.terminal import plain
from linconvert.convert.contents import NOTICE
from linconvert.convert.folder import CARD
from linconvert.convert.source import Source

_NOTICE_FILE = re.compile(
    r"([\w -]*[_ -])?(licen[cs]e|notices?|copying|use[_ -]policy)([_ -][\w .-]*)?(\.(txt|md|rst|pdf|docx))?", re.I
)
_META = "Meta Platforms, Inc. All Rights Reserved."


@dataclass(frozen=True)
class Terms:
    """What a licence asks of whoever distributes a derived model."""

    heading: str
    """How the licence's own text begins, for teachers whose card does not name it."""
    notice: str
    credit: str | None = None
    """Words to display prominently."""
    prefix: str | None = None
    """How the derived model's name must begin."""


# By the Hub's identifier for the licence.
TERMS = {
    "llama2": Terms(
        "llama 2 community license", f"Llama 2 is licensed under the LLAMA 2 Community License, Copyright (c) {_META}"
    ),
    "llama3": Terms(
        "meta llama 3 community license",
        f"Meta Llama 3 is licensed under the Meta Llama 3 Community License, Copyright © {_META}",
        "Built with Meta Llama 3",
        "Llama 3",
    ),
    **{
        f"llama{version}": Terms(
            f"llama {version} community license",
            f"Llama {version} is licensed under the Llama {version} Community License, Copyright © {_META}",
            "Built with Llama",
            "Llama",
        )
        for version in ("3.1", "3.2", "3.3")
    },
    "gemma": Terms(
        "gemma terms of use",
        "Gemma is provided under and subject to the Gemma Terms of Use found at ai.google.dev/gemma/terms",
    ),
}


def read_licence(source: Source) -> dict[str, Any]:
    """The entries of the teacher's record: "card", its licence and language; "notices", its files; and "terms"."""
    card = _card_metadata(source)
    notices = sorted(name for name in source.files if _NOTICE_FILE.fullmatch(name) and not name.endswith(".py"))
    openings = " ".join(source.fetch(name).read_bytes()[:500].decode(errors="replace") for name in notices).lower()
    declared = [str(card.get(key)).lower() for key in ("license", "license_name")]
    terms = next((key for key, terms in TERMS.items() if key in declared or terms.heading in openings), None)
    if terms and "license" not in card:
        card["license"] = terms
    return {"card": card, "notices": notices, "terms": terms}


def _card_metadata(source: Source) -> dict[str, Any]:
    text = source.fetch(CARD).read_text(encoding="utf-8-sig", errors="replace") if source.has(CARD) else ""
    try:
        metadata = yaml.load(block[2], yaml.BaseLoader) if (block := REGEX_YAML_BLOCK.search(text)) else None
    except (yaml.YAMLError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        return {}
    fields = {key: metadata.get(key) for key in ("license", "license_name", "license_link", "language")}
    return {key: value for key, value in fields.items() if value and _is_words(value)}


def _is_words(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def licence_name(record: dict[str, Any]) -> str | None:
    card = record.get("card", {})
    name = card.get("license_name") or card.get("license")
    return ", ".join(name) if isinstance(name, list) else name


def terms_of(record: dict[str, Any]) -> Terms | None:
    return TERMS.get(record.get("terms", ""))


def write_notices(folder: Path, source: Source, record: dict[str, Any]) -> None:
    """Copy the teacher's files, and add to its NOTICE that the model was changed and what its licence asks."""
    inherited = b""
    for name in record["notices"]:
        # On some file systems "Notice" is the same file.
        if name.upper() == NOTICE:
            inherited += source.fetch(name).read_bytes().rstrip() + b"\n\n"
        else:
            shutil.copyfile(source.fetch(name), folder / name)
    lines = [f"This model is a modified version of {record['name']}: linconvert replaced its attention."]
    if name := licence_name(record):
        link = record["card"].get("license_link")
        lines.append(f"The original's licence, {name}{f' ({link})' if link else ''}, applies to it.")
    if terms := terms_of(record):
        lines += filter(None, (terms.credit, terms.notice))
    (folder / NOTICE).write_bytes(inherited + "".join(f"{plain(line)}\n" for line in lines).encode())


def licence_warnings(folder: Path, record: dict[str, Any], name: str) -> list[str]:
    """What the user must still do before publishing the student as `name`."""
    warnings = []
    terms, has_text = terms_of(record), bool(record.get("notices")) or (folder / "LICENSE").is_file()
    if not has_text and not licence_name(record):
        warnings.append(f"{record['name']} declares no licence. Check that you may publish a model derived from it.")
    if terms and not has_text:
        warnings.append("The teacher's licence must go with the model, but it has no copy: add one as LICENSE.")
    if terms and terms.prefix and not _letters(name).startswith(_letters(terms.prefix)):
        warnings.append(f"The teacher's licence asks that a published model's name begin with \"{terms.prefix}\".")
    return warnings


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
