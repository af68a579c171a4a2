"""What every stage works with, and what the loop asks of a stage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from linconvert.convert.recipe import Recipe
from linconvert.distill.batches import Batches
from linconvert.distill.parallel import Processes
from linconvert.distill.plan import TrainingPlan
from linconvert.distill.schedule import Stage
from linconvert.distill.student import Student
from linconvert.methods.base import Preconditioner


@dataclass(frozen=True)
class Job:
    """All that a run trains with."""

    student: Student
    recipe: Recipe
    plan: TrainingPlan
    batches: Batches
    processes: Processes
    preconditioners: dict[str, Preconditioner]
    """By the name of each weight that may train."""


class Trainer:
    """One stage's work, in rounds of steps. Between two rounds the run can be saved."""

    def __init__(self, job: Job, stage: Stage) -> None:
        self.job, self.stage, self.student = job, stage, job.student

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint needs besides the student's weights. Resuming copies into these tensors."""
        raise NotImplementedError

    def rounds(self, start: int) -> Iterator[range]:
        """The steps from `start` on, grouped into rounds."""
        return (range(step, step + 1) for step in range(start, self.stage.steps))

    def advance(self, steps: range, on_progress: Callable[[float], None]) -> Tensor:
        """Takes a round's steps. Returns [steps, 3]: the loss, the auxiliary loss, and 1 for a skipped step.

        A long round reports the fraction that is done to `on_progress`.
        """
        raise NotImplementedError

    def finish(self) -> None:
        """Frees what the next stage does not need."""
        for parameter in self.student.trainable().values():
            parameter.grad = None
