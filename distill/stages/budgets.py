"""The budgets stage: measures what each size of each head's cache costs in the final KL, and lets the method choose.

A change e in a head's output at one token costs about (g . e)^2 / 2, averaged over gradients g whose covariance is the
KL's Hessian (the Fisher information). So one backward pass prices every head at every size, all in nats.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from linconvert.common.terminal import say
from linconvert.distill.batches import TrainingBatch
from linconvert.distill.losses import kl_with_fisher_sample
from linconvert.distill.memory import MicroBatchConfig
from linconvert.distill.optimizer import LOSS_SCALE, loss_scale
from linconvert.distill.schedule import Stage
from linconvert.distill.stages import Job, Trainer
from linconvert.distill.stages.end_to_end import backward_full_model, full_model_accumulator, load_full_model
from linconvert.linattn.common.backend import apply
from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.spec import Spec


class BudgetSelection(Trainer):
    """Nothing trains here. A step adds its sequences' costs to each head's."""

    def __init__(self, job: Job, stage: Stage) -> None:
        super().__init__(job, stage)
        load_full_model(job)
        spec, device = self.student.spec, self.student.device
        budgets = self.student.method.budgets(spec, job.plan.schedule.longest)
        assert budgets is not None
        self._budgets = budgets
        self._mixers = [attention.mixer for attention in self.student.attentions if attention.mixer is not None]
        self._heads = [len(spec.mixed_heads(mixer.layer)) for mixer in self._mixers]
        self._costs = torch.zeros(sum(self._heads), len(budgets.variants), device=device)
        # A step's costs arrive as this tensor's gradient, which also draws the backward pass through frozen layers.
        self._probe = nn.Parameter(torch.zeros_like(self._costs))
        self._probe.grad = self._step_costs = torch.zeros_like(self._costs)
        self._scale, self._seed = loss_scale(self.student.dtype).to(device), 0
        self._accumulator = full_model_accumulator(job, self._forward_backward, self._first_config)
        self.student.set_training(False)

    def _first_config(self, batch_size: int, length: int) -> MicroBatchConfig:
        """One sequence at a time, so that each gets the same noise however a step is split. Too few for a graph."""
        return self.job.plan.full_model_config(1, length)._replace(graph=False)

    def state(self) -> dict[str, Tensor]:
        return {"costs": self._costs, LOSS_SCALE: self._scale}

    def advance(self, steps: range, on_progress: Callable[[float], None]) -> Tensor:
        self._seed = self.job.recipe.seed + self.stage.first + steps.start
        losses = self._accumulator(self.job.batches.get(self.stage, steps.start), self._zero_grad)
        self.job.processes.all_reduce_sum([losses, self._step_costs])
        finite = (self._step_costs.sum() + losses.sum()).isfinite()
        self._costs += (self._step_costs / self._scale).where(finite, 0)
        self._scale.div_(1 + 3 * ~finite).clamp_(min=1)
        return torch.cat([losses, (~finite).float().view(1)]).unsqueeze(0)

    def _zero_grad(self) -> None:
        self._step_costs.zero_()

    def _forward_backward(self, batch: TrainingBatch, config: MicroBatchConfig) -> Tensor:
        noise = torch.Generator(self.student.device).manual_seed(self._seed)
        with ExitStack() as hooks:
            for mixer, probe in zip(self._mixers, self._probe.split(self._heads), strict=True):
                hooks.enter_context(mixer.register_forward_hook(partial(self._watch, probe), with_kwargs=True))
            divergence = partial(kl_with_fisher_sample, noise)
            return backward_full_model(self.job, batch, config, self._scale, False, divergence)

    def _watch(self, probe: Tensor, mixer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], o: Tensor) -> Tensor:
        x, q, k, v, *rest = args
        price = partial(_costs, mixer, self._budgets.variants, rest, kwargs)
        output: Tensor = apply(_Priced, o, probe, price, *(tensor.detach() for tensor in (x, q, k, v)))
        return output

    def finish(self) -> None:
        self.student.set_training(True)
        self.student.follow(self._budgets.choose(self._costs.cpu()))
        if self.job.processes.is_main:
            say(self.student.method.describe_budgets(self.student.spec))


class _Priced(torch.autograd.Function):
    """Passes a mixer's output on. As saved tensors, its inputs are recomputed under activation checkpointing."""

    @staticmethod
    def forward(ctx: Any, o: Tensor, probe: Tensor, price: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.price = price
        ctx.save_for_backward(*inputs)
        return o.clone()

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        return do, ctx.price(inputs, do), None, *[None] * len(inputs)


def _costs(
    mixer: SequenceMixer,
    variants: tuple[Spec, ...],
    args: list[Any],
    kwargs: dict[str, Any],
    inputs: tuple[Any, ...],
    do: Tensor,
) -> Tensor:
    """[KV heads, variants]: the cost of each head's output under each variant, against that under the last one."""
    spec, heads, products = mixer.spec, len(mixer.spec.mixed_heads(mixer.layer)), []
    try:
        for variant in variants:
            mixer.follow(variant)
            o = mixer.forward(*inputs, *args, **kwargs)
            products.append((o.float() * do).reshape(len(do), heads, -1).sum(-1))
    finally:
        mixer.follow(spec)
    return (torch.stack(products, -1) - products[-1].unsqueeze(-1)).square().sum(0) / 2
