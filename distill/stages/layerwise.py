"""The layerwise stage: given the teacher's input, each attention module learns to give the teacher's output.

Layers learn independently, so the stage visits a group of blocks for a round of steps, and then the next group.
A resident model is one group, and a round is one step. A streamed model has a group for each block, and a round is as
many steps as the buffer of activations holds. Both give the same weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linconvert.distill.batches import TrainingBatch
from linconvert.distill.losses import relative_error
from linconvert.distill.memory import Checkpointing, MicroBatchConfig
from linconvert.distill.microbatch import GradientAccumulator
from linconvert.distill.optimizer import Optimizer
from linconvert.distill.schedule import Stage
from linconvert.distill.stages import Job, Trainer
from linconvert.methods.base import Rates, TeacherSample

RATES = Rates(mixer=1e-2, auxiliary=1e-2, lora=3e-4, matrix=2e-3)
FIRST_TOKEN_WEIGHT = 0.01
"""For a mixer without softmax, which must learn the first token's output: later layers make a sink of it."""


class _Group(NamedTuple):
    layers: range
    optimizer: Optimizer | None
    """None if the group has no mixer."""


class Layerwise(Trainer):
    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        self._converted = [layer for layer in range(len(self.student.blocks)) if self.student.spec.mixed_heads(layer)]
        layers = range(self._converted[-1] + 1)
        groups = [layers[i : i + 1] for i in layers] if job.plan.streamed else [layers]
        self._groups = [_Group(group, self._optimizer(group)) for group in groups]
        self._group = self._groups[0]
        self._outputs: list[Tensor] = []
        self._static_outputs: dict[tuple[int, ...], Tensor] = {}
        """Where a micro-batch of each shape leaves its output. A CUDA graph needs a fixed address."""
        self._accumulator = GradientAccumulator(
            self._forward_backward, job.plan.layerwise_config, Checkpointing.NONE, self.student.device
        )
        size = job.plan.buffer_tokens(stage) * self.student.stack.width if len(groups) > 1 else 0
        self._buffer = torch.empty(size, dtype=self.student.dtype, pin_memory=self.student.device.type == "cuda")
        if job.plan.streamed:
            # An earlier stage may have run the whole model.
            self.student.weights.free(self.student.model)
            self.student.move_added(None, torch.device("cpu"))
        else:
            self._load(self._group)

    def _optimizer(self, layers: range) -> Optimizer | None:
        student, recipe = self.student, self.job.recipe
        trainable = student.trainable([layer for layer in layers if layer in self._converted])
        if not (parameters := {name: weight for name, weight in trainable.items() if student.in_attention(name)}):
            return None
        rates = RATES.overridden(recipe.layerwise_lr, recipe.layerwise_lora_lr)
        return Optimizer(parameters, student.rate_group, rates, self.job.preconditioners, student.dtype)

    def state(self) -> dict[str, Tensor]:
        optimizers = (group.optimizer for group in self._groups if group.optimizer)
        return {name: tensor for optimizer in optimizers for name, tensor in optimizer.checkpoint().items()}

    def rounds(self, start: int) -> Iterator[range]:
        if not self.job.plan.streamed:
            yield from super().rounds(start)
            return
        tokens = self.job.plan.schedule.tokens
        buffered = self.job.plan.buffer_tokens(self.stage) * self.job.processes.world_size
        for step in range(start + 1, self.stage.steps + 1):
            if step == self.stage.steps or tokens(step + 1) - tokens(start) > buffered:
                yield range(start, step)
                start = step

    def advance(self, steps: range, on_progress: Callable[[float], None]) -> Tensor:
        batches = [self.job.batches.get(self.stage, step) for step in steps]
        results = torch.zeros(len(steps), 3, device=self.student.device)
        for done, group in enumerate(self._groups):
            if done:
                on_progress(done / len(self._groups))
            with self._loaded(group):
                free = self._buffer
                for i, step in enumerate(steps):
                    results[i] += self._step(batches[i], step)
                    if self._outputs:
                        output = torch.cat(self._outputs)
                        stored, free = free[: output.numel()].view(output.shape), free[output.numel() :]
                        stored.copy_(output, non_blocking=stored.is_pinned())
                        batches[i] = batches[i]._replace(inputs=stored)
        return results

    @contextmanager
    def _loaded(self, group: _Group) -> Iterator[None]:
        self._group = group
        if not self.job.plan.streamed:
            yield
            return
        self._load(group)
        self._accumulator.invalidate_graphs()
        if group is not self._groups[-1]:
            self.student.weights.expect(self.student.blocks[group.layers.stop])
        yield
        for module in (self.student.embeddings, *(self.student.blocks[layer] for layer in group.layers)):
            self.student.weights.free(module)
        self._move(group, torch.device("cpu"))

    def _load(self, group: _Group) -> None:
        if group.layers.start == 0:
            self.student.weights.fill(self.student.embeddings)
        for layer in group.layers:
            self.student.weights.fill(self.student.blocks[layer])
        self._move(group, self.student.device)

    def _move(self, group: _Group, device: torch.device) -> None:
        if group.optimizer:
            group.optimizer.to(device)

    def _step(self, batch: TrainingBatch, step: int) -> Tensor:
        losses, optimizer = self._accumulator(batch, self._zero_grad, self._collect), self._group.optimizer
        if optimizer is None:
            return losses.new_zeros(3)
        self.job.processes.all_reduce_sum([losses, *optimizer.gradients])
        return torch.cat([losses / len(self._converted), optimizer.step(self.stage.rate(step), losses).view(1)])

    def _zero_grad(self) -> None:
        self._outputs.clear()
        if self._group.optimizer:
            self._group.optimizer.zero()

    def _collect(self, batch: TrainingBatch) -> None:
        if self._group is not self._groups[-1]:
            self._outputs.append(self._static_outputs[batch.shape].clone())

    def _forward_backward(self, batch: TrainingBatch, config: MicroBatchConfig) -> Tensor:
        hidden = self.student.embed(batch.inputs) if self._group.layers.start == 0 else batch.inputs
        kwargs, losses = self.student.block_kwargs(hidden), [torch.zeros(2, device=hidden.device)]
        for layer in self._group.layers:
            hidden, sample = self.student.run_teacher(layer, hidden, kwargs)
            if layer in self._converted:
                losses.append(self._run_student(layer, sample, batch, kwargs))
        if self._group is not self._groups[-1]:
            if (shape := hidden.shape[:2]) not in self._static_outputs:
                self._static_outputs[shape] = torch.empty_like(hidden)
            self._static_outputs[shape].copy_(hidden)
        return torch.stack(losses).sum(0)

    def _run_student(self, layer: int, sample: TeacherSample, batch: TrainingBatch, kwargs: dict[str, Any]) -> Tensor:
        """Accumulates one layer's gradients, and returns its error and its auxiliary loss."""
        assert self._group.optimizer is not None
        mixer, output = self.student.attentions[layer].mixer, self.student.attend(layer, sample, kwargs)
        first_weight = FIRST_TOKEN_WEIGHT if mixer.replaces == "attention" else None
        error = relative_error(output, sample.output, first_weight) @ batch.sequence_weights
        auxiliary = torch.zeros_like(error)
        if loss := self.student.method.auxiliary_loss(self.student.spec):
            heads = [sample.q, sample.k, sample.v]
            auxiliary = loss.compute(mixer, sample.x, heads, batch.auxiliary) @ batch.sequence_weights
        (error + auxiliary).backward(self._group.optimizer.scale)
        return torch.stack([error.detach(), auxiliary.detach()])
