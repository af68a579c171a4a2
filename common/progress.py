"""A stage's progress: a bar on a terminal, plain lines anywhere else, or else the API's callback."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Self

import rich.progress

from linconvert.common.metrics import Metrics
from linconvert.common.terminal import console, plain, say, short_count

LINE_SECONDS = 15.0
_RECENT = 50
_SMOOTHING = 10


class Update(NamedTuple):
    """What a progress callback receives."""

    stage: str
    done: int
    total: int
    unit: str
    """What `done` and `total` count, such as "tokens"."""
    metrics: Mapping[str, float]
    """In training: "loss", "tokens_per_second" and the stage's other numbers."""


Callback = Callable[[Update], object]
_callback: ContextVar[Callback | None] = ContextVar("callback", default=None)


@contextmanager
def reporting_to(callback: Callback | None) -> Iterator[None]:
    """Within the block, progress goes to `callback` in place of the terminal."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def notify(stage: str, done: int, total: int, unit: str, **metrics: float) -> None:
    """Tells the callback, if there is one. For work that has no bar of its own."""
    if (callback := _callback.get()) is not None:
        callback(Update(stage, done, total, unit, metrics))


class Progress:
    """Counts tokens up to `total`, of which a resumed run has already `done` some. Every number goes to `metrics`."""

    def __init__(
        self, stage: str, total: int, *, done: int = 0, metrics: Metrics | None = None, enabled: bool = True
    ) -> None:
        self.stage, self.total, self.done, self.metrics, self.enabled = stage, total, done, metrics, enabled
        self._started = self._printed = time.monotonic()
        self._marks = deque([(self._started, done)], maxlen=_RECENT)
        self._losses: deque[float] = deque(maxlen=_SMOOTHING)
        self._updates = 0
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(plain(stage), total=total, completed=done, status="")
        self._shown = enabled and _callback.get() is None
        self._live = self._shown and console.is_interactive

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if self._live:
            self._bar.stop()
        if self._shown and kind is None and self._updates:
            say(f"{self.stage}: {self._status()}, took {duration(time.monotonic() - self._started)}")

    def update(self, done: int, *, step: int | None = None, **values: float) -> None:
        """`done` tokens are finished in all. `values` go to the metrics, and "loss" is also shown."""
        now = time.monotonic()
        # The first interval holds compilation and loading, which say nothing about the rest.
        if self._updates == 1:
            self._marks.popleft()
        self._marks.append((now, done))
        self.done, self._updates = done, self._updates + 1
        if math.isfinite(values.get("loss", math.nan)):
            self._losses.append(values["loss"])
        if self.metrics is not None:
            numbers = {"tokens": done, "tokens_per_second": round(self.speed, 1), **values}
            self.metrics.log(self.stage, self._updates if step is None else step, numbers)
        if self.enabled:
            notify(self.stage, done, self.total, "tokens", tokens_per_second=self.speed, **values)
        if self._live:
            self._bar.update(self._task, completed=done, status=self._status() + self._left())
        elif self._shown and done < self.total and (self._updates == 1 or now - self._printed >= LINE_SECONDS):
            self._printed = now
            say(f"{self.stage}: {self._status()}{self._left()}")

    @property
    def speed(self) -> float:
        """Tokens per second, lately."""
        (then, before), (now, after) = self._marks[0], self._marks[-1]
        return (after - before) / max(now - then, 1e-9)

    def _status(self) -> str:
        loss = f", loss {sum(self._losses) / len(self._losses):.4g}" if self._losses else ""
        return f"{short_count(self.done)}/{short_count(self.total)} tokens, {self.speed:,.0f} tokens/s{loss}"

    def _left(self) -> str:
        return f", {duration(max(self.total - self.done, 0) / self.speed)} left" if self.speed > 0 else ""


def duration(seconds: float) -> str:
    """3725 as 1:02:05."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
