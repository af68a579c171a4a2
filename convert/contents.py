"""Which files in a conversion's folder are the model's. Only these are ever pushed, replaced or removed."""

import re
from pathlib import Path

from linconvert.common.files import read_json
from linconvert.convert.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    CONFIG,
    RECIPE,
    TEACHER_KEY,
    TEMPLATES,
    TRAINING,
)
from linconvert.convert.tables import PLOTS, REPORT_NAME

GENERATION_CONFIG = "generation_config.json"
NOTICE = "NOTICE"
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    rf"|(tokenizer|spiece|tiktoken)\.model(\.v\w+)?|[\w-]+\.tiktoken|(merges|vocab)\.txt"
    rf"|chat_template\.jinja|{TEMPLATES}/[\w.-]+\.jinja"
)
_SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


def is_tokenizer_file(name: str) -> bool:
    return _TOKENIZER.fullmatch(name) is not None


def goes_with_weights(name: str) -> bool:
    """Whether a file holds or describes one set of weights, and would be wrong beside another."""
    described = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, TRAINING, REPORT_NAME, *PLOTS)
    return _WEIGHTS.fullmatch(name) is not None or name in described


def model_files(folder: Path) -> list[str]:
    """Paths from `folder`, sorted."""
    config = read_json(folder / CONFIG)
    notices = (config.get(TEACHER_KEY) or {}).get("notices", ())
    named = {CONFIG, GENERATION_CONFIG, CARD, RECIPE, NOTICE, *PROCESSOR_FILES, *notices, *code_files(folder)}
    paths = [*folder.iterdir(), *folder.glob("[!.]*/*")]
    present = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(name for name in present if name in named or goes_with_weights(name) or is_tokenizer_file(name))


def code_files(folder: Path) -> set[str]:
    """The modules that transformers loads: those in the config's `auto_map`, and the siblings that they import."""
    auto_map = read_json(folder / CONFIG).get("auto_map")
    entries = auto_map.values() if isinstance(auto_map, dict) else ()
    waiting = [entry.partition(".")[0] for entry in entries if isinstance(entry, str)]
    found: set[str] = set()
    while waiting:
        name = f"{waiting.pop()}.py"
        if name not in found and Path(name).name == name and (folder / name).is_file():
            found.add(name)
            waiting += _SIBLING_IMPORT.findall((folder / name).read_text(encoding="utf-8", errors="replace"))
    return found
