"""The files of a --data folder or pattern, with an account of everything that is left out."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from linconvert.convert.folder import WORK


class SkippedFile(NamedTuple):
    kind: str
    """The summary gives an example of each kind."""
    message: str


@dataclass
class Listing:
    """Files in a fixed order, each once however many links lead to it."""

    files: list[Path] = field(default_factory=list)
    linked: set[Path] = field(default_factory=set)
    """Those of `files` that lie behind a link to a folder."""
    skipped: list[SkippedFile] = field(default_factory=list)
    _seen: set[str] = field(default_factory=set)

    def add(self, path: Path, linked: bool = False) -> None:
        """Adds a file, or a folder at any depth."""
        if (real := os.path.realpath(path)) in self._seen:
            return
        self._seen.add(real)
        try:
            if path.is_file():
                self.files.append(path)
                self.linked.update([path] * linked)
            elif path.is_dir():
                self._add_folder(path, linked)
            else:
                self._skip(path, "not a regular file" if path.exists() else "a link that leads nowhere")
        except OSError as error:
            self._skip(path, f"cannot be read ({error.strerror})")

    def _add_folder(self, folder: Path, linked: bool) -> None:
        entries = sorted(folder.iterdir(), key=lambda path: (os.path.isdir(path), path.name))  # noqa: PTH112
        names = {path.name for path in entries}
        for path in entries:
            if reason := _reason_to_skip(path, names):
                self._skip(path, reason)
            elif not _is_bookkeeping(path.name, names):
                self.add(path, linked or (path.is_symlink() and os.path.isdir(path)))  # noqa: PTH112

    def _skip(self, path: Path, reason: str) -> None:
        self.skipped.append(SkippedFile(reason, f"{path}: {reason}."))


def _reason_to_skip(path: Path, siblings: set[str]) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    # Its files change while it runs.
    if os.path.lexists(path / WORK):
        return "a conversion"
    if _is_bookkeeping(path.name, siblings):
        return None
    if _is_saved_dataset(siblings) and not (path.suffix == ".arrow" and not path.name.startswith("cache-")):
        return "not among the rows that save_to_disk wrote"
    if {"dataset_dict.json", "train"} <= siblings and path.name != "train":
        return "outside the train split"
    return None


def _is_saved_dataset(names: set[str]) -> bool:
    return {"state.json", "dataset_info.json"} <= names


def _is_bookkeeping(name: str, siblings: set[str]) -> bool:
    """Whether this is one of the files in which `datasets` describes the rows beside it."""
    return name == "dataset_dict.json" or (name in ("state.json", "dataset_info.json") and _is_saved_dataset(siblings))
