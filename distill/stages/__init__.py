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


@dataclass(frozen=True)
class Job:
    student: Student
    recipe: Recipe
    plan: TrainingPlan
    batches: Batches
    processes: Processes
    damping: dict[str, float]


class Trainer:
    """One stage's work, in rounds of steps. Between two rounds the run can be saved."""

    def __init__(self, job: Job, stage: Stage) -> None:
        self.job, self.stage, self.student = job, stage, job.student

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint needs besides the student's weights. Resuming copies into these tensors."""
        raise NotImplementedError

    def rounds(self, start: int) -> Iterator[range]:
        return (range(step, step + 1) for step in range(start, self.stage.steps))

    def advance(self, steps: range, tick: Callable[[float], None]) -> Tensor:
        """Take a round's steps, and return [steps, 3]: the loss, the priority's loss, and whether it was skipped.

        A long round tells `tick` what share of it is done.
        """
        raise NotImplementedError

    def finish(self) -> None:
        """Free what the next stage does not need."""
        for parameter in self.student.trainable().values():
            parameter.grad = None
