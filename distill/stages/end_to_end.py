"""The end-to-end stage: mixers and adapters learn together to give the teacher's logits.

The selection of heads and of budgets shares its passes through the whole model.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from linconvert.distill.batches import TrainingBatch
from linconvert.distill.losses import Divergence, backward_kl, kl
from linconvert.distill.memory import Checkpointing, MicroBatchConfig
from linconvert.distill.microbatch import ForwardBackward, GradientAccumulator
from linconvert.distill.optimizer import Optimizer
from linconvert.distill.schedule import Stage
from linconvert.distill.stages import Job, Trainer

CLIP = 1.0


class EndToEnd(Trainer):
    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        load_full_model(job)
        usual = self.student.method.training.end_to_end_rates
        rates = usual.overridden(job.recipe.end_to_end_lr, job.recipe.end_to_end_lora_lr)
        self._optimizer = Optimizer(
            self.student.trainable(), self.student.rate_group, rates, job.preconditioners, self.student.dtype, CLIP
        )
        self._optimizer.to(self.student.device)
        self._accumulator = full_model_accumulator(job, self._forward_backward)

    def state(self) -> dict[str, Tensor]:
        return self._optimizer.checkpoint()

    def advance(self, steps: range, on_progress: Callable[[float], None]) -> Tensor:
        losses = self._accumulator(self.job.batches.get(self.stage, steps.start), self._optimizer.zero)
        self.job.processes.all_reduce_sum([losses, *self._optimizer.gradients])
        skipped = self._optimizer.step(self.stage.rate(steps.start), losses)
        return torch.cat([losses, skipped.view(1)]).unsqueeze(0)

    def _forward_backward(self, batch: TrainingBatch, config: MicroBatchConfig) -> Tensor:
        return backward_full_model(self.job, batch, config, self._optimizer.scale, with_auxiliary=True)


def load_full_model(job: Job) -> None:
    """Loads what stays on the device: every weight, this process's shard of each block, or no block."""
    student = job.student
    student.move_added(None, student.device)
    # Filled together, tied embeddings share their memory.
    outer = nn.ModuleList([student.embeddings, student.output_head])
    student.weights.free(outer)
    student.weights.fill(outer)
    if job.plan.placement == "streamed" or student.sharded:
        return
    for layer, block in enumerate(student.blocks):
        student.weights.fill(block)
        if job.plan.placement == "sharded":
            job.processes.shard(block, student.added([layer]).values())
    student.sharded = job.plan.placement == "sharded"


def full_model_accumulator(
    job: Job, forward_backward: ForwardBackward, first_config: Callable[[int, int], MicroBatchConfig] | None = None
) -> GradientAccumulator:
    # FSDP gathers shards in lockstep, so one process cannot retry a step alone.
    max_level = None if job.plan.placement == "sharded" else Checkpointing.OFFLOAD
    return GradientAccumulator(
        forward_backward, first_config or job.plan.full_model_config, max_level, job.student.device
    )


def backward_full_model(
    job: Job,
    batch: TrainingBatch,
    config: MicroBatchConfig,
    scale: Tensor,
    with_auxiliary: bool,
    divergence: Divergence = kl,
) -> Tensor:
    """Accumulates `scale` times the gradients of the KL and, if asked, of the mean auxiliary loss. Returns both."""
    student, spec = job.student, job.student.spec
    layers = range(len(student.blocks))
    auxiliary = student.method.auxiliary_loss(spec) if with_auxiliary else None
    converted = [layer for layer in layers if spec.mixed_heads(layer)]
    hidden = expected = student.embed(batch.inputs)
    kwargs, auxiliary_loss = student.block_kwargs(hidden), torch.zeros((), device=hidden.device)

    for layer in layers:
        run_block = partial(_run_block, job, kwargs, layer)
        with student.observing(layer) as inputs:
            hidden = _checkpointed(run_block, hidden, config.checkpointing)
        with student.as_teacher(layer) as seen:
            expected = run_block(expected)
        if auxiliary and layer in converted:
            loss = auxiliary.compute(student.attentions[layer].mixer, inputs[0], seen[1:], batch.auxiliary)
            loss = loss @ batch.sequence_weights / len(converted)
            loss.backward(scale)
            auxiliary_loss += loss.detach()
    vocabulary = student.config.vocab_size
    loss = backward_kl(hidden, expected, batch.token_weights, student.logits, vocabulary, scale, divergence)
    return torch.stack([loss, auxiliary_loss])


def _run_block(job: Job, kwargs: dict[str, Any], layer: int, hidden: Tensor) -> Tensor:
    """A streamed block is read again when the backward pass recomputes it."""
    block = job.student.blocks[layer]
    with job.student.weights.filled(block) if job.plan.placement == "streamed" else nullcontext():
        output: Tensor = block(hidden, **kwargs)
    return output


def _checkpointed(block: Callable[[Tensor], Tensor], hidden: Tensor, checkpointing: Checkpointing) -> Tensor:
    if checkpointing == Checkpointing.NONE:
        return block(hidden)
    with save_on_cpu(pin_memory=hidden.is_cuda) if checkpointing == Checkpointing.OFFLOAD else nullcontext():
        output: Tensor = checkpoint(block, hidden, use_reentrant=False, preserve_rng_state=False)
    return output
