"""Layer selection: keeps the layers whose conversion, each one alone, moves the logits furthest from the teacher's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from linconvert.common.terminal import say
from linconvert.distill.batches import TrainingBatch
from linconvert.distill.losses import weighted_kl
from linconvert.distill.schedule import Stage
from linconvert.distill.stages import Job, Trainer


class LayerSelection(Trainer):
    """Nothing trains here. A step adds one batch's KL to each layer's cost, and visits each block once."""

    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        self._candidates = [layer for layer in range(len(self.student.blocks)) if self.student.spec.mixed_heads(layer)]
        self._costs = torch.zeros(len(self._candidates), device=self.student.device)
        self._outer = nn.ModuleList([self.student.embeddings, self.student.output_head])
        # Filled together, tied embeddings share their memory.
        self.student.weights.free(self._outer)
        self.student.weights.fill(self._outer)

    def state(self) -> dict[str, Tensor]:
        return {"costs": self._costs}

    @torch.no_grad()
    def advance(self, steps: range, on_progress: Callable[[float], None]) -> Tensor:
        costs = self._measure(self.job.batches.get(self.stage, steps.start).to(self.student.device))
        self.job.processes.all_reduce_sum([costs])
        finite = costs.isfinite().all()
        self._costs += costs.where(finite, 0)
        return torch.stack([costs.mean(), costs.new_zeros(()), (~finite).float()]).unsqueeze(0)

    def _measure(self, batch: TrainingBatch) -> Tensor:
        """[candidates]: the KL of the teacher with only that layer converted."""
        student, variants = self.student, list[Tensor]()
        hidden = student.embed(batch.inputs)
        kwargs = student.block_kwargs(hidden)
        for layer, block in enumerate(student.blocks):
            with student.on_device(layer, keep=not self.job.plan.streamed):
                converted = [block(hidden, **kwargs)] if layer in self._candidates else []
                for index, variant in enumerate(variants):
                    with student.as_teacher(layer):
                        variants[index] = block(variant, **kwargs)
                variants += converted
                with student.as_teacher(layer):
                    hidden = block(hidden, **kwargs)
        vocabulary = student.config.vocab_size
        return torch.stack([weighted_kl(x, hidden, batch.token_weights, student.logits, vocabulary) for x in variants])

    def finish(self) -> None:
        chosen = sorted(self._candidates[i] for i in self._costs.topk(self.job.plan.layers_to_keep).indices.tolist())
        self.student.keep(dict.fromkeys(chosen, tuple(range(self.student.spec.kv_heads))))
        if self.job.processes.is_main:
            blocks = self.student.family.softmax_blocks or range(len(self.student.blocks))
            say(f"Kept layers: {', '.join(str(blocks[layer]) for layer in chosen)}")
