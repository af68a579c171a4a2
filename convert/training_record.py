"""What a model was distilled on, as its card states it. The file is public, so it names no local data."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, write_json
from linconvert.common.terminal import warn
from linconvert.convert.folder import ADAPTER_WEIGHTS, TRAINING


class TrainingRun(NamedTuple):
    """A finished run. One of 0 tokens stands for any that left no record."""

    tokens: int = 0
    seq_len: int = 0
    """The longest sequence."""
    hub_data: tuple[str, ...] = ()
    local_sources: int = 0
    """With neither of these two, the text was the teacher's own."""


def read_runs(folder: Path) -> list[TrainingRun]:
    """The runs that made the weights in `folder`, in order."""
    if (path := folder / TRAINING).is_file():
        try:
            return [
                TrainingRun(
                    int(run["tokens"]), int(run["seq_len"]), tuple(map(str, run["hub_data"])), int(run["local_sources"])
                )
                for run in read_json(path)["runs"]
            ]
        except (UserError, LookupError, TypeError, ValueError, OverflowError):
            warn(f"{path} is damaged, so the card cannot say what this model was trained on.")
    return [TrainingRun()] if (folder / ADAPTER_WEIGHTS).is_file() else []


def write_runs(folder: Path, runs: Sequence[TrainingRun]) -> None:
    write_json(folder / TRAINING, {"runs": [run._asdict() for run in runs]})
