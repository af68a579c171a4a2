"""A step's rows, with all that the losses need of them, built on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from linconvert.data.sampler import Sampler
from linconvert.distill.parallel import Processes
from linconvert.distill.schedule import Schedule, Stage
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method


class StepRows(NamedTuple):
    """Each field has one entry for each row."""

    inputs: Tensor
    """Token ids [rows, T], or a block's input [rows, T, hidden]."""
    share: Tensor
    """[rows]: the row's weight in the step's loss."""
    weights: Tensor
    """[rows, T]: that share, spread over the row's predictions."""
    auxiliary: tuple[Tensor, ...] = ()
    """What the method has prepared for its auxiliary loss."""

    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs, self.share, self.weights, *self.auxiliary

    def map(self, change: Callable[[Tensor], Tensor]) -> "StepRows":
        inputs, share, weights, *auxiliary = map(change, self.tensors())
        return StepRows(inputs, share, weights, tuple(auxiliary))

    def split(self, rows: int) -> list["StepRows"]:
        return [self.map(itemgetter(slice(first, first + rows))) for first in range(0, len(self.inputs), rows)]

    def to(self, device: torch.device) -> "StepRows":
        return self.map(lambda field: field.to(device, non_blocking=device.type == "cuda"))


@dataclass(frozen=True)
class Batches:
    """A row depends only on the seed, the step and its number, however the run is resumed or spread."""

    rows: Sampler
    schedule: Schedule
    spec: Spec
    seed: int
    processes: Processes

    def of(self, stage: Stage, step: int) -> StepRows:
        """This process's share of a step."""
        (count, length), number = self.schedule.shape(step), stage.first + step
        mine = self.processes.share(count)
        ids, weights = self.rows.batch(number, length, count, mine)
        weights, prepared = weights.float(), []
        if loss := get_method(self.spec.kind).auxiliary_loss(self.spec):
            randoms = (np.random.default_rng([self.seed, number, index]) for index in mine)
            prepared = [loss.prepare(self.spec, row, random) for row, random in zip(weights, randoms, strict=True)]
        auxiliary = tuple(torch.stack(field) for field in zip(*prepared, strict=True))
        share = torch.full((len(mine),), 1 / count)
        rows = StepRows(ids, share, weights / (count * weights.sum(1, keepdim=True)), auxiliary)
        # A copy from pinned memory does not wait, so the host builds the next step while the GPU works.
        return rows.map(Tensor.pin_memory) if self.processes.device.type == "cuda" else rows
