"""A run's numbers: always to a JSON Lines file, and to TensorBoard or Weights & Biases on request."""

import importlib.util
import json
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from linconvert.common.errors import UserError
from linconvert.common.terminal import warn

FORMAT = 1

Tracker = Callable[[str, int, Mapping[str, float]], None]


def check_trackers(report_to: Sequence[str]) -> None:
    for name in report_to:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--report-to {name} needs a package that is not installed. Run: pip install {name}")


class Metrics:
    """Appends to `path`, so a resumed run goes on in the same file. Trackers keep their files beside it."""

    def __init__(self, path: Path, report_to: Sequence[str] = (), run_name: str = "", *, enabled: bool = True) -> None:
        check_trackers(report_to)
        self.path, self.report_to, self.run_name, self.enabled = path, report_to, run_name, enabled
        self._trackers: dict[str, Tracker] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self.enabled:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _drop_torn_line(self.path)
            for name in self.report_to:
                try:
                    self._trackers[name] = self._tensorboard() if name == "tensorboard" else self._wandb()
                except Exception as error:
                    self._give_up(name, error)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        if not self.enabled:
            return
        # JSON has no NaN.
        numbers = {name: value if math.isfinite(value) else None for name, value in values.items()}
        record = {"format": FORMAT, "time": round(time.time(), 3), "stage": stage, "step": step, **numbers}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for name, tracker in list(self._trackers.items()):
            try:
                tracker(stage, step, values)
            except Exception as error:
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        """Hours of training are worth more than their charts."""
        self._trackers.pop(name, None)
        warn(f"{name} failed ({error}). The metrics still go to {self.path}.")

    def _tensorboard(self) -> Tracker:
        from torch.utils.tensorboard import SummaryWriter

        writer = self._stack.enter_context(SummaryWriter(str(self.path.parent / "tensorboard"), flush_secs=10))

        def track(stage: str, step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(f"{stage}/{name}", value, step)

        return track

    def _wandb(self) -> Tracker:
        import wandb

        project = os.environ.get("WANDB_PROJECT", "linconvert")
        run = wandb.init(project=project, name=self.run_name or None, dir=str(self.path.parent))
        self._stack.callback(run.finish)
        stages: set[str] = set()

        def track(stage: str, step: int, values: Mapping[str, float]) -> None:
            # wandb's own step may only rise, and each of our stages counts from zero.
            if stage not in stages:
                run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
                stages.add(stage)
            run.log({f"{stage}/{name}": value for name, value in {"step": step, **values}.items()})

        return track


def _drop_torn_line(path: Path) -> None:
    """A killed run or a full disk can leave half a line."""
    with path.open("a+b") as file:
        start = file.seek(max(0, file.tell() - 2**16))
        file.truncate(start + file.read().rfind(b"\n") + 1)
