"""Replacing a model in place, so that at every moment the folder loads as the old model or the new one.

The new files are written to the working folder. One rename of `config.json`, whose `transformers_weights` points
at them there, switches models. They are then linked to their usual names, which nothing reads meanwhile, and a
second rename of `config.json` drops the pointer. Every step can be repeated, so the next command finishes the job.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, replacing, sync, write_json
from linconvert.convert.contents import code_files, goes_with_weights, model_files
from linconvert.convert.folder import CONFIG, INDEX, LOCK, TEACHER_KEY, WEIGHTS, WORK, is_converted, lock

_STAGING = f"{WORK}/staging"
_STAGED = f"{WORK}/staged"
_JOURNAL = "journal.json"
_STAGED_INDEX = "staged.safetensors.index.json"


class _Journal(NamedTuple):
    """What is left to do once the new files are whole."""

    fresh: bool
    """Whether this is a new conversion, which takes over nothing of the old one."""
    unrelated: bool
    """Whether it has another teacher."""
    new: list[str]
    stale: list[str]


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, having finished any export that was interrupted."""
    with lock(folder):
        _finish(folder)
        yield


def is_interrupted(folder: Path) -> bool:
    """Whether new files are whole but not all in place. `writing` finishes the move."""
    return (folder / _STAGED).is_dir()


def is_interrupted_swap(folder: Path) -> bool:
    """Whether a new conversion was moving in. Then the folder holds no training that could be lost."""
    return is_interrupted(folder) and _read_journal(folder).fresh


@contextmanager
def staging(folder: Path, *, fresh: bool = False) -> Iterator[Path]:
    """An empty folder for new weights, their config and any other files. They move in if the block succeeds.

    With `fresh`, nothing of the old model or its working files survives; otherwise only what goes with weights is lost.
    """
    with writing(folder):
        stage = folder / _STAGING
        stage.mkdir()
        try:
            yield stage
            _write_journal(folder, stage, fresh)
            stage.rename(folder / _STAGED)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        sync(folder / WORK)
        _finish(folder)


def _write_journal(folder: Path, stage: Path, fresh: bool) -> None:
    """Write down what is to be done, while the old config still says which files are the old model's."""
    new = sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())
    old, unrelated = [], True
    if is_converted(folder):
        code = code_files(folder)
        old = [name for name in model_files(folder) if fresh or goes_with_weights(name) or name in code]
        unrelated = _fingerprint(folder) != _fingerprint(stage)
    if (stage / INDEX).exists():
        index = read_json(stage / INDEX)
        index["weight_map"] = {name: f"{_STAGED}/{file}" for name, file in index["weight_map"].items()}
        write_json(stage / _STAGED_INDEX, index)
    for name in new:
        sync(stage / name)
    stale = [name for name in old if name not in new]
    write_json(stage / _JOURNAL, _Journal(fresh, unrelated, new, stale)._asdict())


def _read_journal(folder: Path) -> _Journal:
    stage = folder / _STAGED
    try:
        journal = _Journal(**read_json(stage / _JOURNAL))
        journal = journal._replace(new=_inside(journal.new), stale=_inside(journal.stale))
        for name in (CONFIG, *journal.new):
            (stage / name).stat()
    except (UserError, OSError, TypeError) as error:
        raise UserError(
            f"{stage} holds an interrupted export that is damaged ({error}). Restore the folder from a copy, or "
            "convert into another."
        ) from error
    return journal


def _fingerprint(folder: Path) -> str | None:
    fingerprint: str | None = (read_json(folder / CONFIG).get(TEACHER_KEY) or {}).get("fingerprint")
    return fingerprint


def _finish(folder: Path) -> None:
    """Moves the staged files in, if there are any."""
    shutil.rmtree(folder / _STAGING, ignore_errors=True)
    if not is_interrupted(folder):
        return
    stage = folder / _STAGED
    journal = _read_journal(folder)
    if journal.unrelated:
        # Another teacher brings its own tokenizer and code, and no rename switches those too. Better none than a mix.
        (folder / CONFIG).unlink(missing_ok=True)
    else:
        weights = _STAGED_INDEX if (stage / _STAGED_INDEX).exists() else WEIGHTS
        write_json(folder / CONFIG, read_json(stage / CONFIG) | {"transformers_weights": f"{_STAGED}/{weights}"})
    if journal.fresh:
        _clear_working_files(folder)
    for name in journal.new:
        if name != CONFIG:
            _link(stage / name, folder / name)
    for name in journal.stale:
        _remove(folder, name)
    _link(stage / CONFIG, folder / CONFIG)
    stage.rename(folder / _STAGING)
    shutil.rmtree(folder / _STAGING)


def _inside(names: list[str]) -> list[str]:
    """The journal may have come with the folder, from anyone."""
    return [name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts]


def _link(source: Path, target: Path) -> None:
    with replacing(target) as temporary:
        try:
            temporary.hardlink_to(source)
        except OSError:
            # Mounted drives and exFAT have no hard links.
            shutil.copyfile(source, temporary)


def _remove(folder: Path, name: str) -> None:
    path = folder / name
    path.unlink(missing_ok=True)
    if path.parent != folder and path.parent.is_dir() and not any(path.parent.iterdir()):
        path.parent.rmdir()


def _clear_working_files(folder: Path) -> None:
    for path in (folder / WORK).iterdir():
        if path.name in (LOCK, ".gitignore") or path == folder / _STAGED:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
