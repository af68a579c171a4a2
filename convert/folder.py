"""A conversion's folder: the names in it, its state among the working files, and its lock."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import UnionType
from typing import Any

from filelock import FileLock, Timeout

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, user_path, write_json
from linconvert.convert.recipe import RECIPE_NAME, Recipe

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CARD = "README.md"
RECIPE = RECIPE_NAME
ADAPTERS = "adapters"
ADAPTER_CONFIG = f"{ADAPTERS}/adapter_config.json"
ADAPTER_WEIGHTS = f"{ADAPTERS}/adapter_model.safetensors"
TRAINING = f"{ADAPTERS}/training.json"
PLOTS = "plots"
TEMPLATES = "additional_chat_templates"
WORK = ".linconvert"
CORPUS = "corpus"
LOCK = "lock"
STATE = "folder.json"

SPEC_KEY = "linconvert"
TEACHER_KEY = "linconvert_teacher"
FORMAT = 1

_STATE_TYPES: dict[str, type | UnionType] = {
    "finished": bool,
    "teacher": str | None,  # The path of a teacher that is a folder.
    "request": str,  # The recipe of the `convert` that made the folder.
    "history": dict,  # The sum of the finished runs.
    "origin": str,  # The Hub id that `distill` copied the model from.
    "trained_elsewhere": bool,  # Whether it came with training whose text is not recorded here.
}


def work_dir(folder: Path) -> Path:
    """Where working files go. They are never pushed."""
    work = folder / WORK
    work.mkdir(parents=True, exist_ok=True)
    # Keeps the training text out of a `git add` too.
    if not (work / ".gitignore").exists():
        (work / ".gitignore").write_text("*\n")
    return work


def is_converted(folder: Path) -> bool:
    """Whether `folder` has a readable config of a converted model."""
    try:
        return SPEC_KEY in read_json(folder / CONFIG)
    except (OSError, UserError):
        return False


def is_hub_id(given: str | os.PathLike[str]) -> bool:
    """Whether `given` names a conversion on the Hub: it is a string of the form owner/name, and no local path."""
    return isinstance(given, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given)) and not os.path.lexists(given)


def require_converted(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder. Make one with `linconvert swap MODEL`.")
    # A damaged config gets its own message, since a new swap would be the wrong cure.
    if not (folder / CONFIG).is_file() or SPEC_KEY not in read_json(folder / CONFIG):
        raise UserError(f"{folder} holds no converted model. Make one with `linconvert swap MODEL`.")


def teacher_record(folder: Path) -> dict[str, Any]:
    """What `config.json` says of the teacher: its id or name, revision, fingerprint and licence."""
    require_converted(folder)
    record = read_json(folder / CONFIG).get(TEACHER_KEY)
    if not isinstance(record, dict) or not {"id", "name", "revision", "fingerprint"} <= record.keys():
        raise UserError(f'{folder / CONFIG} has lost its "{TEACHER_KEY}" entry, which says what the teacher is.')
    return record


def output_folder(recipe: Recipe) -> Path:
    """--out, or else ./<model name>-<kind>."""
    if not recipe.model:
        raise UserError("Name a model: its id on the Hub, or its folder.")
    if recipe.out:
        return user_path(recipe.out)
    return Path(f"{user_path(recipe.model).resolve().name}-{recipe.to}")


def default_folder() -> Path:
    """The current folder if it is a conversion, or else the only unfinished conversion in it."""
    if is_converted(Path()):
        return Path()
    found = sorted(path for path in Path().iterdir() if is_converted(path))
    unfinished = [path for path in found if not is_finished(path)]
    if len(unfinished) == 1:
        return unfinished[0]
    if not found:
        raise UserError("There is no conversion here. Name its folder, or make one with `linconvert swap MODEL`.")
    problem = "Several conversions here are unfinished" if unfinished else "Every conversion here is finished"
    raise UserError(f"{problem}. Name the one to distil: {', '.join(map(str, unfinished or found))}.")


def read_state(folder: Path) -> dict[str, Any]:
    """What only this machine should know about the conversion. `_STATE_TYPES` lists the keys."""
    path = folder / WORK / STATE
    if not path.is_file():
        return {"format": FORMAT}
    try:
        state = read_json(path)
    except UserError as error:
        raise damaged(path, "it is not a JSON object") from error
    if isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise UserError(f"{path} has format {state['format']}, and this version reads {FORMAT}. Upgrade linconvert.")
    for key, kind in _STATE_TYPES.items():
        if key in state and not isinstance(state[key], kind):
            raise damaged(path, f'"{key}" is {state[key]!r}')
    return state | {"format": FORMAT}


def damaged(path: Path, detail: object) -> UserError:
    """The error for a working file that can be done without."""
    return UserError(f"{path} is damaged ({detail}). Delete it and repeat the command: the model is not lost.")


def update_state(folder: Path, **changes: Any) -> None:
    """Sets keys of the state, atomically."""
    write_json(work_dir(folder) / STATE, read_state(folder) | changes)


def is_finished(folder: Path) -> bool:
    """Whether the last distillation ran to its end. A download has no working files, and its adapters tell."""
    return bool(read_state(folder).get("finished", (folder / ADAPTERS).is_dir()))


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Refuses a second run in `folder`. One process may nest this, and the lock ends with the process.

    If the block writes nothing, the folders that were made for the lock are removed again.
    """
    work = folder / WORK
    made = [path for path in (work, *work.parents) if not path.exists()]
    held = FileLock((work_dir(folder) / LOCK).resolve(), is_singleton=True)
    try:
        held.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"{folder} is in use by another linconvert run. Wait for it, or stop it.") from error
    try:
        yield
    finally:
        if made and work.is_dir() and {path.name for path in work.iterdir()} <= {LOCK, ".gitignore"}:
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):
                for path in made[1:]:
                    path.rmdir()
        held.release()
