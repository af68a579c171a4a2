"""An unfinished run's checkpoint: one safetensors file, replaced atomically. And what finished runs have done."""

import errno
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from linconvert.common.errors import UserError
from linconvert.common.files import replacing
from linconvert.convert.folder import STATE, WORK, damaged, read_state, update_state
from linconvert.convert.recipe import LEARNING_RATES, Recipe, default_recipe
from linconvert.distill.schedule import Schedule

FORMAT = 1
NAME = "checkpoint.safetensors"

# The settings that decide what is learned. The others say where and how fast, and may change.
_DECISIVE = (
    *("keep", "text_field", "fact_share", "hard_share", "repeat_share", "noise_share", "tokens", "seq_len", "seed"),
    *("step_tokens", "lengths", "layerwise_share", "lora_rank", "budgets"),
    *LEARNING_RATES,
)


@dataclass(frozen=True)
class History:
    """The sum of a model's finished runs."""

    steps: int = 0
    tokens: int = 0
    end_to_end: bool = False

    def after(self, schedule: Schedule) -> "History":
        return History(
            self.steps + sum(stage.steps for stage in schedule.stages),
            self.tokens + schedule.total_tokens,
            schedule.ends_end_to_end,
        )


def read_history(folder: Path) -> History:
    stored = read_state(folder).get("history", {})
    if not all(key in asdict(History()) and isinstance(value, int) and value >= 0 for key, value in stored.items()):
        raise damaged(folder / WORK / STATE, f'"history" is {stored}')
    return History(**stored)


def record_finish(folder: Path, history: History) -> None:
    """The checkpoint goes last: until then the same command repeats the export, and does not train again."""
    update_state(folder, history=asdict(history), finished=True)
    discard(folder)


@dataclass(frozen=True)
class Position:
    """Which run this is, and how far it has come."""

    settings: dict[str, Any]
    data: list[str]
    fingerprint: str
    """Of the training tokens."""
    hardware: str
    schedule: Schedule
    history: History
    """Before this run."""
    kept: list[list[int]]
    """Each layer's kept heads."""
    stage: int = 0
    step: int = 0
    model_digest: str | None = None
    """Of the weights in the folder, which the export will replace."""
    holds: list[list[int]] = field(default_factory=list)
    """Each layer's budgets."""


def decisive_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that a resumed run must share, as they read back from JSON."""
    settings: dict[str, Any] = json.loads(json.dumps({name: getattr(recipe, name) for name in _DECISIVE}))
    return settings


def check_settings(position: Position, recipe: Recipe) -> None:
    """Refuses to resume with settings that would train another model."""
    # A setting that is newer than the checkpoint had its default then.
    before = decisive_settings(default_recipe(1)) | position.settings
    changes = [
        f"{name} was {_spelled(before[name])} and is now {_spelled(value)}"
        for name, value in decisive_settings(recipe).items()
        if value != before[name]
    ]
    if changes:
        raise _changed("; ".join(changes))


def check_data(position: Position, recipe: Recipe, fingerprint: str) -> None:
    """Files may move, as long as they give the same tokens."""
    if fingerprint != position.fingerprint:
        before, now = (", ".join(data) or "the teacher's own text" for data in (position.data, recipe.data))
        raise _changed(f"the text of {now} has changed" if before == now else f"data was {before} and is now {now}")


def check_model(position: Position, folder: Path, digest: str) -> None:
    """The run's mixers began as the folder's, so its export would undo whatever was done to those since."""
    if position.model_digest not in (None, digest):
        raise _changed(f"the weights in {folder} were edited after it began, and its export would undo that")


def _spelled(value: object) -> str:
    return "the default" if value in (None, []) else str(value)


def _changed(what: str) -> UserError:
    return UserError(f"This folder holds an unfinished run, but {what}. Undo that to resume, or pass --restart.")


def save(folder: Path, position: Position, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    """`weights` are the student's and `state` is the stage's."""
    parts = {"weights": weights, "state": state}
    tensors = {f"{part}/{name}": tensor.cpu() for part, named in parts.items() for name, tensor in named.items()}
    path = folder / WORK / NAME
    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, {"linconvert": json.dumps({"format": FORMAT, **asdict(position)})})
        except SafetensorError as error:
            raise OSError(errno.ENOSPC if "os error 28" in str(error) else errno.EIO, str(error), str(path)) from error


def read_position(folder: Path) -> Position | None:
    """None if no run is unfinished."""
    path = folder / WORK / NAME
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            stored = json.loads((file.metadata() or {})["linconvert"])
        if (number := stored.pop("format")) != FORMAT:
            raise UserError(f"{path} has format {number}, and this version reads {FORMAT}. Upgrade, or pass --restart.")
        parsed = {"schedule": Schedule.from_dict(stored["schedule"]), "history": History(**stored["history"])}
        position = Position(**stored | parsed | {"settings": dict(stored["settings"])})
        if position.stage not in range(len(position.schedule.stages) + 1):
            raise ValueError(f"there is no stage {position.stage}")
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged_checkpoint(folder, error) from error
    return position


def damaged_checkpoint(folder: Path, detail: object) -> UserError:
    return UserError(
        f"{folder / WORK / NAME} is damaged ({detail}). Pass --restart to train from the model in the folder."
    )


def read_tensors(folder: Path, part: str) -> dict[str, Tensor]:
    """The checkpoint's "weights" or "state"."""
    with safe_open(folder / WORK / NAME, "pt") as file:
        names = [name for name in file.offset_keys() if name.startswith(f"{part}/")]
        return {name.removeprefix(f"{part}/"): file.get_tensor(name) for name in names}


def discard(folder: Path) -> None:
    (folder / WORK / NAME).unlink(missing_ok=True)
