"""A step's rows, with all that the losses need of them, built on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from linconvert.distill.parallel import Processes
from linconvert.distill.priority import Queries, sample_queries, with_questions
from linconvert.distill.rows import Rows
from linconvert.distill.schedule import Schedule, Stage
from linconvert.linattn.spec import Spec


class StepRows(NamedTuple):
    """Each field has one entry for each row."""

    inputs: Tensor
    """Token ids [rows, T], or a block's input [rows, T, hidden]."""
    share: Tensor
    """[rows]: the row's weight in the step's loss."""
    weights: Tensor
    """[rows, T]: that share, spread over the row's predictions."""
    positions: Tensor
    query_weights: Tensor
    stands_for: Tensor

    @property
    def queries(self) -> Queries:
        return Queries(self.positions, self.query_weights, self.stands_for)

    def split(self, rows: int) -> list["StepRows"]:
        return [StepRows(*part) for part in zip(*(field.split(rows) for field in self), strict=True)]

    def to(self, device: torch.device) -> "StepRows":
        return StepRows(*(field.to(device, non_blocking=device.type == "cuda") for field in self))


@dataclass(frozen=True)
class Batches:
    """A row depends only on the seed, the step and its number, however the run is resumed or spread."""

    rows: Rows
    schedule: Schedule
    spec: Spec
    seed: int
    processes: Processes

    def of(self, stage: Stage, step: int) -> StepRows:
        """This process's share of a step."""
        (count, length), number = self.schedule.shape(step), stage.first + step
        mine, first = self.processes.share(count), self.spec.sinks + self.spec.window
        ids, weights = self.rows.batch(number, length, count, mine)
        weights = weights.float()
        sampled = [
            sample_queries(with_questions(row), first, np.random.default_rng([self.seed, number, index]))
            for index, row in zip(mine, weights, strict=True)
        ]
        queries = (torch.stack(field) for field in zip(*sampled, strict=True))
        fields = (ids, torch.full((len(mine),), 1 / count), weights / (count * weights.sum(1, keepdim=True)), *queries)
        # A copy from pinned memory does not wait, so the host builds the next step while the card works.
        return StepRows(*(field.pin_memory() if self.processes.device.type == "cuda" else field for field in fields))
