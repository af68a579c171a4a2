"""The one training loop: it runs a stage's rounds, reports them, and saves the run between them."""

import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from linconvert.common.devices import release_memory
from linconvert.common.errors import UserError
from linconvert.common.metrics import Metrics
from linconvert.common.progress import Progress
from linconvert.common.terminal import say, warn
from linconvert.distill import resume
from linconvert.distill.plan import TrainingPlan
from linconvert.distill.resume import Position
from linconvert.distill.stages import Job, Trainer
from linconvert.distill.stages.end_to_end import EndToEnd
from linconvert.distill.stages.layerwise import Layerwise
from linconvert.distill.stages.selection import Selection

_TRAINERS: dict[str, type[Trainer]] = {"layerwise": Layerwise, "selection": Selection, "end to end": EndToEnd}
_STEPS_UNSEEN = 8  # Reading a loss waits for the card, so we read several steps' at once.
_MOST_SKIPS = 12
_SAVE = 1  # Below every signal's number.


class Loop:
    def __init__(self, job: Job, folder: Path, position: Position, metrics: Metrics) -> None:
        self.job, self.folder, self.position, self.metrics = job, folder, position, metrics
        self._saved_at = time.monotonic()
        self._signal = self._skips = 0

    def run(self) -> None:
        """Every stage that is left. Afterwards the checkpoint holds the final weights."""
        with self._deferring_signals():
            while self.position.stage < len(self.position.schedule.stages):
                with advising(f"{self.position.schedule.stages[self.position.stage].name} stage", self.job.plan):
                    self._run_stage()
                self._save({}, stage=self.position.stage + 1, step=0)
                self._stop_if(self._signal)
                if self.job.student.device.type == "cuda" or self.job.plan.streamed:
                    release_memory()  # The stage's graphs, or its buffer.

    def _run_stage(self) -> None:
        schedule, start = self.position.schedule, self.position.step
        stage = schedule.stages[self.position.stage]
        trainer = _TRAINERS[stage.name](self.job, stage)
        if start:
            stored = resume.read_tensors(self.folder, "state")
            for name, tensor in trainer.state().items():
                tensor.copy_(stored.pop(name))
        # The writer's next save must not overtake another process's reading.
        self.job.processes.all_reduce_max(0)

        total, done, writes = schedule.tokens(stage.steps), schedule.tokens(start), self.job.processes.is_main
        unseen: list[Tensor] = []
        with Progress(stage.name, total, done=done, metrics=self.metrics, enabled=writes) as progress:
            for steps in trainer.rounds(start):
                unseen.append(trainer.advance(steps, partial(self._tick, progress, steps)))
                last = steps.stop == stage.steps
                if self.job.student.device.type == "cuda" and sum(map(len, unseen)) < _STEPS_UNSEEN and not last:
                    continue
                self._report(progress, torch.cat(unseen), steps.stop, min(_MOST_SKIPS, stage.steps))
                unseen.clear()
                due = time.monotonic() - self._saved_at >= self.job.recipe.checkpoint_seconds
                if (verdict := self.job.processes.all_reduce_max(self._signal or _SAVE * due)) and not last:
                    self._save(trainer.state(), stage=self.position.stage, step=steps.stop)
                    self._stop_if(verdict)
        trainer.finish()

    def _tick(self, progress: Progress, steps: range, share: float) -> None:
        """Inside a round some blocks are ahead of others, so a signal falls back on the last checkpoint."""
        self._stop_if(self._signal)
        before, after = map(self.position.schedule.tokens, (steps.start, steps.stop))
        progress.update(round(before + share * (after - before)), step=steps.start)

    def _report(self, progress: Progress, results: Tensor, step: int, most_skips: int) -> None:
        results, good = results.cpu(), results[:, 2].cpu() == 0
        for succeeded in good.tolist():
            self._skips = 0 if succeeded else self._skips + 1
        if self._skips >= most_skips:
            raise UserError(
                f"The {progress.stage} loss was not finite for {self._skips} steps in a row. None of them reached the "
                "weights. Try --dtype bfloat16 or --dtype float32, and check the teacher's own logits."
            )
        if (skipped := int((~good).sum())) and self.job.processes.is_main:
            warn(f"Skipped {skipped} of the {progress.stage} steps up to {step}: a loss or gradient was not finite.")
        loss, holding, _ = results[good].mean(0).tolist()
        progress.update(
            self.position.schedule.tokens(step), step=step, loss=loss, priority_loss=holding, skipped=skipped
        )

    def _save(self, state: Mapping[str, Tensor], stage: int, step: int) -> None:
        student = self.job.student
        student.weights.checkpoint.require_unchanged()
        kept = [list(layer.kept) for layer in student.spec.layers]
        self.position = replace(self.position, kept=kept, stage=stage, step=step)
        if self.job.processes.is_main:
            resume.save(self.folder, self.position, student.state(), state)
        self._saved_at = time.monotonic()

    def _stop_if(self, number: int) -> None:
        if number > _SAVE:
            if self.job.processes.is_main:
                say("Stopped. The same command resumes.")
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the next point at which the run can be saved. A second one does not wait."""

        def note(number: int, _: object) -> None:
            # A launcher passes on the signal that its processes have already had from the terminal.
            if self.job.processes.world_size == 1:
                self._stop_if(self._signal)
            self._signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def advising(work: str, plan: TrainingPlan) -> Iterator[None]:
    """Turn running out of memory into advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has an exception of its own.
        told = "out of memory" in str(error) or "can't allocate memory" in str(error)
        if not (told or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        shorter = f"--restart --seq-len {plan.schedule.longest // 2}"
        if work in ("selection stage", "end to end stage"):
            cure = shorter if plan.placement == "streamed" else f"--placement streamed (slow), or {shorter}"
            cure += ", or --restart --layerwise-share 1" if work == "end to end stage" else ""
        else:
            cure = f"--activation-memory 1GB or {shorter}" if plan.streamed else "--placement streamed"
        raise UserError(f"The {work} ran out of memory. Pass {cure}.") from error
