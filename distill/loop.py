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
from linconvert.distill.optimizer import LOSS_SCALE
from linconvert.distill.plan import TrainingPlan
from linconvert.distill.resume import Position
from linconvert.distill.schedule import Stage
from linconvert.distill.stages import Job, Trainer
from linconvert.distill.stages.budgets import BudgetSelection
from linconvert.distill.stages.end_to_end import EndToEnd
from linconvert.distill.stages.head_selection import HeadSelection
from linconvert.distill.stages.layer_selection import LayerSelection
from linconvert.distill.stages.layerwise import Layerwise

_REPORT_STEPS = 8  # Reading a loss synchronizes with the GPU, so several steps are read at once.
_MAX_SKIPS = 12
_PAUSE_AFTER_SAVING = 10  # Times the seconds that saving took.
_SAVE = 1  # A request to save. Processes take the maximum, so any signal's number overrides it.
_WITHOUT_STAGE = {
    "budgets stage": ", or --restart --budgets equal",
    "end to end stage": ", or --restart --layerwise-share 1",
}


def _make_trainer(job: Job, stage: Stage) -> Trainer:
    selection = LayerSelection if job.plan.layers_to_keep else HeadSelection
    trainers: dict[str, type[Trainer]] = {
        "layerwise": Layerwise,
        "selection": selection,
        "budgets": BudgetSelection,
        "end to end": EndToEnd,
    }
    return trainers[stage.name](job, stage)


class Loop:
    """Trains `job` from `position` on, with checkpoints in `folder`."""

    def __init__(self, job: Job, folder: Path, position: Position, metrics: Metrics) -> None:
        self.job, self.folder, self.position, self.metrics = job, folder, position, metrics
        self._saved_at = time.monotonic()
        self._pause = 0.0
        self._signal = self._skips = 0

    def run(self) -> None:
        """Runs the remaining stages. Afterwards the checkpoint holds the final weights."""
        with self._deferring_signals():
            while self.position.stage < len(self.position.schedule.stages):
                with advising(f"{self._stage.name} stage", self.job.plan):
                    self._run_stage()
                self._save({}, stage=self.position.stage + 1, step=0)
                self._stop_if(self._signal)
                if self.job.student.device.type == "cuda" or self.job.plan.streamed:
                    release_memory()  # Frees the stage's CUDA graphs or its activation buffer.

    @property
    def _stage(self) -> Stage:
        return self.position.schedule.stages[self.position.stage]

    def _tokens(self, steps: int) -> int:
        return self.position.schedule.of(self._stage).tokens(steps)

    def _run_stage(self) -> None:
        stage, start = self._stage, self.position.step
        trainer = _make_trainer(self.job, stage)
        if start:
            stored = resume.read_tensors(self.folder, "state")
            for name, tensor in trainer.state().items():
                # Checkpoints that linconvert 0.1 wrote have no loss scale.
                if name in stored:
                    tensor.copy_(stored.pop(name))
                elif not name.endswith(LOSS_SCALE):
                    raise resume.damaged_checkpoint(self.folder, f"it lacks {name}")
        # The main process must not replace the checkpoint while another still reads it.
        self.job.processes.barrier()

        total, done, is_main = self._tokens(stage.steps), self._tokens(start), self.job.processes.is_main
        unreported: list[Tensor] = []
        with Progress(stage.name, total, done=done, metrics=self.metrics, enabled=is_main) as progress:
            for steps in trainer.rounds(start):
                unreported.append(trainer.advance(steps, partial(self._show_progress, progress, steps)))
                last = steps.stop == stage.steps
                if self.job.student.device.type == "cuda" and sum(map(len, unreported)) < _REPORT_STEPS and not last:
                    continue
                self._report(progress, torch.cat(unreported), steps.stop, min(_MAX_SKIPS, stage.steps))
                unreported.clear()
                # A layer that trains in full makes a large checkpoint, which must not take most of the time.
                interval = self.job.recipe.checkpoint_seconds and max(self.job.recipe.checkpoint_seconds, self._pause)
                due = time.monotonic() - self._saved_at >= interval
                if (request := self.job.processes.all_reduce_max(self._signal or _SAVE * due)) and not last:
                    self._save(trainer.state(), stage=self.position.stage, step=steps.stop)
                    self._stop_if(request)
        trainer.finish()

    def _show_progress(self, progress: Progress, steps: range, fraction: float) -> None:
        """Within a round some blocks are ahead of others, so a signal stops the run without saving."""
        self._stop_if(self._signal)
        before, after = map(self._tokens, (steps.start, steps.stop))
        progress.update(round(before + fraction * (after - before)), step=steps.start)

    def _report(self, progress: Progress, results: Tensor, step: int, max_skips: int) -> None:
        """Logs the `results` [steps, 3] of `Trainer.advance`, and stops a run whose steps all fail."""
        losses, skips = results.cpu().split([2, 1], dim=1)
        good = skips.squeeze(1) == 0
        for succeeded in good.tolist():
            self._skips = 0 if succeeded else self._skips + 1
        if self._skips >= max_skips:
            raise UserError(
                f"The {progress.stage} loss was not finite for {self._skips} steps in a row. None of them reached the "
                "weights. Try --dtype bfloat16 or --dtype float32, and check the teacher's own logits."
            )
        if (skipped := int((~good).sum())) and self.job.processes.is_main:
            warn(f"Skipped {skipped} of the {progress.stage} steps up to {step}: a loss or gradient was not finite.")
        loss, auxiliary = losses[good].mean(0).tolist()
        progress.update(self._tokens(step), step=step, loss=loss, priority_loss=auxiliary, skipped=skipped)

    def _save(self, state: Mapping[str, Tensor], stage: int, step: int) -> None:
        student, began = self.job.student, time.monotonic()
        student.weights.checkpoint.require_unchanged()
        kept = [list(layer.kept) for layer in student.spec.layers]
        holds = [list(layer.holds) for layer in student.spec.layers]
        self.position = replace(self.position, kept=kept, holds=holds, stage=stage, step=step)
        if self.job.processes.is_main:
            resume.save(self.folder, self.position, student.state(), state)
        self._saved_at = time.monotonic()
        self._pause = _PAUSE_AFTER_SAVING * (self._saved_at - began)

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
    """Turns an out-of-memory error in `work` into one that names the flag that cures it."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has an exception of its own.
        by_message = "out of memory" in str(error) or "can't allocate memory" in str(error)
        if not (by_message or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        shorter = f"--restart --seq-len {plan.schedule.longest // 2}"
        if work in ("selection stage", "budgets stage", "end to end stage"):
            advice = shorter if plan.placement == "streamed" else f"--placement streamed (slow), or {shorter}"
            advice += _WITHOUT_STAGE.get(work, "")
        else:
            advice = f"--activation-memory 1GB or {shorter}" if plan.streamed else "--placement streamed"
        raise UserError(f"The {work} ran out of memory. Pass {advice}.") from error
