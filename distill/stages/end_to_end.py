"""The end-to-end stage: mixers and adapters learn together to give the teacher's logits.

Passes through the whole model, for the stages that compare the student's logits with the teacher's.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from linconvert.distill import streams
from linconvert.distill.batches import TrainingBatch
from linconvert.distill.losses import backward_kl
from linconvert.distill.memory import Checkpointing, MicroBatchConfig
from linconvert.distill.microbatch import ForwardBackward, GradientAccumulator
from linconvert.distill.optimizer import Adam, Rates
from linconvert.distill.schedule import Stage
from linconvert.distill.stages import Job, Trainer

RATES = Rates(mixer=2e-3, auxiliary=2e-3, lora=5e-4)
CLIP = 1.0


class EndToEnd(Trainer):
    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        load_full_model(job)
        self._optimizer = Adam(
            self.student.trainable(), self.student.rate_group, RATES, job.damping, self.student.dtype, CLIP
        )
        self._optimizer.to(self.student.device)
        self._accumulator = full_model_accumulator(job, self._compute)

    def state(self) -> dict[str, Tensor]:
        return self._optimizer.state

    def advance(self, steps: range, tick: Callable[[float], None]) -> Tensor:
        losses = self._accumulator(self.job.batches.get(self.stage, steps.start), self._optimizer.zero)
        self.job.processes.all_reduce_sum([losses, *self._optimizer.gradients])
        skipped = self._optimizer.step(self.stage.rate(steps.start), losses)
        return torch.cat([losses, skipped.view(1)]).unsqueeze(0)

    def _compute(self, rows: TrainingBatch, fit: MicroBatchConfig) -> Tensor:
        return backward_full_model(self.job, rows, fit, self._optimizer.scale, with_auxiliary=True)


def load_full_model(job: Job) -> None:
    """Put on the device all that stays there: every weight, this process's shard of each block, or no block."""
    student = job.student
    for parameter in student.trainable().values():
        parameter.data = parameter.data.to(student.device)
    # Filled together, tied embeddings share their memory.
    ends = nn.ModuleList([student.embeddings, student.output_head])
    student.weights.free(ends)
    student.weights.fill(ends)
    if job.plan.placement == "streamed" or student.sharded:
        return
    for layer, block in enumerate(student.blocks):
        student.weights.fill(block)
        if job.plan.placement == "sharded":
            job.processes.shard(block, student.trainable([layer]).values())
    student.sharded = job.plan.placement == "sharded"


def full_model_accumulator(job: Job, compute: ForwardBackward) -> GradientAccumulator:
    # Shards are gathered in lockstep, so one process cannot start a step over.
    most = None if job.plan.placement == "sharded" else Checkpointing.OFFLOAD
    return GradientAccumulator(compute, job.plan.full_model_config, most, job.student.device)


def backward_full_model(
    job: Job, rows: TrainingBatch, fit: MicroBatchConfig, scale: Tensor, with_auxiliary: bool
) -> Tensor:
    """Add `scale` times the gradients of the KL and, if asked, of the mean auxiliary loss. Returns both losses."""
    student, spec = job.student, job.student.spec
    layers = range(len(student.blocks))
    auxiliary = student.method.auxiliary_loss(spec) if with_auxiliary else None
    taught = [layer for layer in layers if spec.mixed_heads(layer)]
    hidden = expected = student.embed(rows.inputs)
    # Each stream has its own index tables, since they are built on first use.
    ours, theirs = student.block_kwargs(hidden), student.block_kwargs(hidden)
    holding = torch.zeros((), device=hidden.device)

    with streams.Streams(hidden.device, streams.END_TO_END * fit.graph) as beside:
        for layer in layers:
            with student.observing(layer) as inputs:
                hidden = _checkpointed(partial(_run_block, job, ours, layer), hidden, fit.checkpointing)
            with beside.fork(0, expected, *inputs[:1]):
                with student.as_teacher(layer) as seen:
                    expected = _run_block(job, theirs, layer, expected)
                if auxiliary and layer in taught:
                    loss = auxiliary.compute(student.attentions[layer].mixer, inputs[0], seen[1:], rows.auxiliary)
                    loss = loss @ rows.sequence_weights / len(taught)
                    loss.backward(scale)
                    holding += loss.detach()
    divergence = backward_kl(hidden, expected, rows.token_weights, student.logits, student.config.vocab_size, scale)
    return torch.stack([divergence, holding])


def _run_block(job: Job, keywords: dict[str, Any], layer: int, hidden: Tensor) -> Tensor:
    """A streamed block is read again when the backward pass recomputes it."""
    block = job.student.blocks[layer]
    with job.student.weights.filled(block) if job.plan.placement == "streamed" else nullcontext():
        output: Tensor = block(hidden, **keywords)
    return output


def _checkpointed(block: Callable[[Tensor], Tensor], hidden: Tensor, checkpointing: Checkpointing) -> Tensor:
    if checkpointing == Checkpointing.NONE:
        return block(hidden)
    with save_on_cpu(pin_memory=hidden.is_cuda) if checkpointing == Checkpointing.OFFLOAD else nullcontext():
        output: Tensor = checkpoint(block, hidden, use_reentrant=False, preserve_rng_state=False)
    return output
