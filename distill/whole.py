"""Passes through the whole model, for the stages that compare the student's logits with the teacher's."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from linconvert.distill import lanes
from linconvert.distill.batches import StepRows
from linconvert.distill.budget import Fit, Relief
from linconvert.distill.job import Job
from linconvert.distill.losses import backward_kl
from linconvert.distill.priority import priority_loss, priority_target
from linconvert.distill.stepper import Compute, Stepper


def load_whole(job: Job) -> None:
    """Put on the device all that stays there: every weight, this process's shard of each block, or no block."""
    student = job.student
    for parameter in student.trainable().values():
        parameter.data = parameter.data.to(student.device)
    # Filled together, tied embeddings share their memory.
    ends = nn.ModuleList([student.inlet, student.outlet])
    student.weights.free(ends)
    student.weights.fill(ends)
    if job.plan.whole == "streamed" or student.sharded:
        return
    for layer, block in enumerate(student.blocks):
        student.weights.fill(block)
        if job.plan.whole == "sharded":
            job.processes.shard(block, student.trainable([layer]).values())
    student.sharded = job.plan.whole == "sharded"


def whole_stepper(job: Job, compute: Compute) -> Stepper:
    # Shards are gathered in lockstep, so one process cannot start a step over.
    most = None if job.plan.whole == "sharded" else Relief.OFFLOAD
    return Stepper(compute, job.plan.whole_fit, most, job.student.device)


def backward_whole(job: Job, rows: StepRows, fit: Fit, scale: Tensor, priorities: bool) -> Tensor:
    """Add `scale` times the gradients of the KL and, if asked, of the priorities' mean loss. Returns both losses."""
    student, spec = job.student, job.student.spec
    layers = range(len(student.blocks))
    taught = [layer for layer in layers if priorities and spec.hold and spec.mixed_heads(layer)]
    hidden = expected = student.embed(rows.inputs)
    # Each stream has its own index tables, since they are built on first use.
    ours, theirs = student.keywords(hidden), student.keywords(hidden)
    holding = torch.zeros((), device=hidden.device)

    with lanes.Lanes(hidden.device, lanes.END_TO_END * fit.graph) as beside:
        for layer in layers:
            with student.observing(layer) as inputs:
                hidden = _relieved(partial(_run_block, job, ours, layer), hidden, fit.relief)
            with beside.fork(0, expected, *inputs[:1]):
                with student.as_teacher(layer) as seen:
                    expected = _run_block(job, theirs, layer, expected)
                if layer in taught:
                    _, q, k, v = seen
                    target = priority_target(q, k, rows.queries, spec, layer, v=v)
                    loss = priority_loss(student.attentions[layer].mixer, inputs[0], rows.queries, target)
                    loss = loss @ rows.share / len(taught)
                    loss.backward(scale)
                    holding += loss.detach()
    divergence = backward_kl(hidden, expected, rows.weights, student.logits, student.config.vocab_size, scale)
    return torch.stack([divergence, holding])


def _run_block(job: Job, keywords: dict[str, Any], layer: int, hidden: Tensor) -> Tensor:
    """A streamed block is read again when the backward pass recomputes it."""
    block = job.student.blocks[layer]
    with job.student.weights.filled(block) if job.plan.whole == "streamed" else nullcontext():
        output: Tensor = block(hidden, **keywords)
    return output


def _relieved(block: Callable[[Tensor], Tensor], hidden: Tensor, relief: Relief) -> Tensor:
    if relief == Relief.NONE:
        return block(hidden)
    with save_on_cpu(pin_memory=hidden.is_cuda) if relief == Relief.OFFLOAD else nullcontext():
        output: Tensor = checkpoint(block, hidden, use_reentrant=False, preserve_rng_state=False)
    return output
