"""Head selection: blends softmax into every KV head, and keeps the heads where a fixed amount of it helps most."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from linconvert.common.terminal import say
from linconvert.distill.batches import TrainingBatch
from linconvert.distill.memory import MicroBatchConfig
from linconvert.distill.optimizer import LOSS_SCALE, loss_scale
from linconvert.distill.plan import heads_to_choose
from linconvert.distill.schedule import Stage
from linconvert.distill.stages import Job, Trainer
from linconvert.distill.stages.end_to_end import backward_full_model, full_model_accumulator, load_full_model

RATE = 0.1
"""The root mean square of a step, before it is projected."""
MOMENTUM = 0.8


def project(blends: Tensor, budget: int) -> Tensor:
    """The nearest vector whose entries lie in [0, 1] and add up to `budget`: a common shift, found by bisection."""
    low, high = blends.min() - 1, blends.max()
    for _ in range(30):
        shift = (low + high) / 2
        too_much = (blends - shift).clamp(0, 1).sum() > budget
        low, high = shift.where(too_much, low), high.where(too_much, shift)
    return (blends - high).clamp(0, 1)


class HeadSelection(Trainer):
    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        load_full_model(job)
        spec, device = self.student.spec, self.student.device
        self._heads = [(layer, head) for layer in range(len(spec.layers)) for head in spec.mixed_heads(layer)]
        self._indices = torch.tensor([layer * spec.kv_heads + head for layer, head in self._heads], device=device)
        self._budget = heads_to_choose(job.recipe, spec)
        self._blends = nn.Parameter(torch.full((len(self._heads),), self._budget / len(self._heads), device=device))
        self._blends.grad = self._gradient = torch.zeros_like(self._blends)
        self._velocity = torch.zeros_like(self._blends)
        self._scale = loss_scale(self.student.dtype).to(device)
        self._accumulator = full_model_accumulator(job, self._forward_backward)
        self._set_blending(True)

    def _set_blending(self, blending: bool) -> None:
        self.student.set_training(not blending)
        for layer in {layer for layer, _ in self._heads}:
            self.student.attentions[layer].controller.mode = "blend" if blending else "student"

    def state(self) -> dict[str, Tensor]:
        return {"blends": self._blends.detach(), "velocity": self._velocity, LOSS_SCALE: self._scale}

    def advance(self, steps: range, on_progress: Callable[[float], None]) -> Tensor:
        losses = self._accumulator(self.job.batches.get(self.stage, steps.start), self._zero_grad)
        self.job.processes.all_reduce_sum([losses, self._gradient])
        finite = (self._gradient.norm() + losses.sum()).isfinite()
        # One scale for all heads: Adam's, head by head, would hide which gradients are the large ones.
        velocity = self._velocity.lerp(self._gradient / self._scale, 1 - MOMENTUM)
        direction = velocity / velocity.square().mean().sqrt().clamp_min(1e-20)
        blends = self._blends.detach()
        moved = project(blends - RATE * self.stage.rate(steps.start) * direction, self._budget)
        self._velocity.copy_(velocity.where(finite, self._velocity))
        blends.copy_(moved.where(finite, blends))
        self._scale.div_(1 + 3 * ~finite).clamp_(min=1)
        return torch.cat([losses, (~finite).float().view(1)]).unsqueeze(0)

    def _zero_grad(self) -> None:
        self._gradient.zero_()

    def _forward_backward(self, batch: TrainingBatch, config: MicroBatchConfig) -> Tensor:
        attentions = self.student.attentions
        table = self._blends.new_ones(len(attentions) * self.student.spec.kv_heads).scatter(
            0, self._indices, self._blends
        )
        try:
            for attention, blend in zip(attentions, table.view(len(attentions), -1), strict=True):
                attention.controller.blend = blend
            return backward_full_model(self.job, batch, config, self._scale, with_auxiliary=False)
        finally:
            for attention in attentions:
                attention.controller.blend = None

    def finish(self) -> None:
        self._set_blending(False)
        kept = {layer: settings.kept for layer, settings in enumerate(self.student.spec.layers)}
        chosen = sorted(self._heads[i] for i in self._blends.topk(self._budget).indices.tolist())
        for layer, head in chosen:
            kept[layer] += (head,)
        self.student.keep(kept)
        if self.job.processes.is_main:
            say(f"Kept heads, as layer.head: {', '.join(f'{layer}.{head}' for layer, head in chosen)}")
