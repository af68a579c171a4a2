"""The end-to-end stage: mixers and adapters learn together to give the teacher's logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from linconvert.distill.batches import StepRows
from linconvert.distill.budget import Fit
from linconvert.distill.job import Job, Trainer
from linconvert.distill.optimizer import Adam, Rates
from linconvert.distill.schedule import Stage
from linconvert.distill.whole import backward_whole, load_whole, whole_stepper

RATES = Rates(mixer=2e-3, priority=2e-3, lora=5e-4)
CLIP = 1.0


class EndToEnd(Trainer):
    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        load_whole(job)
        self._optimizer = Adam(self.student.trainable(), RATES, job.damping, self.student.dtype, CLIP)
        self._optimizer.to(self.student.device)
        self._stepper = whole_stepper(job, self._compute)

    def state(self) -> dict[str, Tensor]:
        return self._optimizer.state

    def advance(self, steps: range, tick: Callable[[float], None]) -> Tensor:
        losses = self._stepper(self.job.batches.of(self.stage, steps.start), self._optimizer.zero)
        self.job.processes.add_up([losses, *self._optimizer.gradients])
        skipped = self._optimizer.step(self.stage.rate(steps.start), losses)
        return torch.cat([losses, skipped.view(1)]).unsqueeze(0)

    def _compute(self, rows: StepRows, fit: Fit) -> Tensor:
        return backward_whole(self.job, rows, fit, self._optimizer.scale, priorities=RATES.priority > 0)
