"""Paths as users type them, JSON, atomic writes and disk space."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from linconvert.common.errors import UserError
from linconvert.common.terminal import short_bytes


def user_path(typed: str | os.PathLike[str]) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise at a name such as ~notes.txt."""
    if not isinstance(typed, str | os.PathLike):
        raise UserError(f"Expected a path, as a str or a Path, not {type(typed).__name__}.")
    text = os.path.expanduser(typed)  # noqa: PTH111
    # Python turns bytes that are not UTF-8 into surrogates, which safetensors and tokenizers reject in a path.
    if re.search("[\0\ud800-\udfff]", text):
        raise UserError(f"The path {text!r} holds a null character or is not valid UTF-8. Rename it.")
    try:
        os.stat(text)  # noqa: PTH116
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise UserError(f"{text}: {error.strerror}.") from error
    return Path(text)


def cache_folder() -> Path:
    """Where files go that several conversions can share. Deleting it loses no model."""
    if chosen := os.environ.get("LINCONVERT_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "linconvert"


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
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
            f"{folder} needs {short_bytes(needed, 1000)} for {purpose}, and its disk has {short_bytes(free, 1000)} "
            "free. Free some space, or use another disk."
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
    """Replaces `path` atomically, in UTF-8."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, stored: dict[str, Any]) -> None:
    write_text(path, json.dumps(stored, indent=2) + "\n")
