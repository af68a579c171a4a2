"""Paths as users type them, JSON, atomic writes and disk space."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from linconvert.common.errors import UserError


def user_path(typed: str | Path) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise at a name such as ~notes.txt."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(stored, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return stored


def require_disk(folder: Path, needed: int, purpose: str = "the model") -> None:
    """Refuse to start unless the disk that holds `folder`, which need not exist yet, has `needed` bytes free."""
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(
            f"{folder} needs {needed / 1e9:.2f} GB for {purpose}, and its disk has {free / 1e9:.2f} GB free. "
            "Free some space, or use another disk."
        )


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk. Some systems cannot do the latter."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file)
        return
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It takes the place of `path` in one step, unless the block fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    temporary.unlink(missing_ok=True)
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, stored: dict[str, Any]) -> None:
    write_text(path, json.dumps(stored, indent=2) + "\n")
