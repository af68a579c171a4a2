"""Each step's batch, with the weights that the losses need, built on the host."""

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


class TrainingBatch(NamedTuple):
    """A batch or a micro-batch. Weights are normalized over the whole step, so micro-batches' losses just add up."""

    inputs: Tensor
    """Token ids [B, T], or a block's input [B, T, hidden]."""
    sequence_weights: Tensor
    """[B]: each sequence's weight in the step's loss."""
    token_weights: Tensor
    """[B, T]: that weight, spread over the sequence's predictions."""
    auxiliary: tuple[Tensor, ...] = ()
    """[B, ...] each: what the method has prepared for its auxiliary loss."""

    @property
    def shape(self) -> tuple[int, int]:
        """The batch size and the sequence length."""
        return self.inputs.shape[0], self.inputs.shape[1]

    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs, self.sequence_weights, self.token_weights, *self.auxiliary

    def map(self, change: Callable[[Tensor], Tensor]) -> "TrainingBatch":
        inputs, sequence_weights, token_weights, *auxiliary = map(change, self.tensors())
        return TrainingBatch(inputs, sequence_weights, token_weights, tuple(auxiliary))

    def split(self, size: int) -> list["TrainingBatch"]:
        return [self.map(itemgetter(slice(first, first + size))) for first in range(0, len(self.inputs), size)]

    def to(self, device: torch.device) -> "TrainingBatch":
        return self.map(lambda field: field.to(device, non_blocking=device.type == "cuda"))


@dataclass(frozen=True)
class Batches:
    """A sequence depends only on the seed, the step and its index, however the run is resumed or distributed."""

    sampler: Sampler
    schedule: Schedule
    spec: Spec
    seed: int
    processes: Processes

    def get(self, stage: Stage, step: int) -> TrainingBatch:
        """This process's part of a step's batch."""
        (batch_size, seq_len), global_step = self.schedule.of(stage).shape(step), stage.first + step
        indices = self.processes.local_indices(batch_size)
        ids, weights = self.sampler.batch(global_step, seq_len, batch_size, indices)
        weights, prepared = weights.float(), []
        if loss := get_method(self.spec.kind).auxiliary_loss(self.spec):
            rngs = (np.random.default_rng([self.seed, global_step, index]) for index in indices)
            prepared = [loss.prepare(self.spec, sequence, rng) for sequence, rng in zip(weights, rngs, strict=True)]
        batch = TrainingBatch(
            inputs=ids,
            sequence_weights=torch.full((len(indices),), 1 / batch_size),
            token_weights=weights / (batch_size * weights.sum(1, keepdim=True)),
            auxiliary=tuple(torch.stack(field) for field in zip(*prepared, strict=True)),
        )
        # A copy from pinned memory is asynchronous, so the host builds the next batch while the GPU works.
        return batch.map(Tensor.pin_memory) if self.processes.device.type == "cuda" else batch
