"""Shares the held tokens out among the KV heads of all layers, greedily by marginal gain, as in LU-KV."""

from functools import partial

import torch
from torch import Tensor

from linconvert.linattn.spec import Spec
from linconvert.methods.base import Budgets

MOST_CACHED = 4096
"""A head's sinks, window and held tokens together. A layer's memory in training follows its largest budget."""
_MULTIPLES = (0.25, 1, 2, 4, 8)
_DISTINCT = 1.25


def held_token_budgets(spec: Spec, length: int) -> Budgets | str:
    """The budgets to choose from, or why no head can get more or less than `spec.hold`."""
    cached = spec.sinks + spec.window + spec.hold
    if spec.hold <= 1:
        return "No head can hold fewer than one token"
    if cached >= MOST_CACHED:
        return f"Learned budgets end at {MOST_CACHED:,} cached tokens and each head already has {cached:,}"
    if cached >= length:
        return f"Sequences of {length:,} tokens are too short to tell budgets apart (a head caches {cached:,})"
    sizes, layers = ladder(spec, length), range(len(spec.layers))
    variants = tuple(spec.holding(dict.fromkeys(layers, (size,) * spec.kv_heads)) for size in sizes)
    return Budgets(variants, partial(_share_out, spec, sizes))


def ladder(spec: Spec, length: int) -> tuple[int, ...]:
    """The budgets that a head may get, as far as texts of `length` tokens can tell them apart.

    There are at most five, since the kernels are compiled for each layer's largest budget.
    """
    top = min(MOST_CACHED, length) - spec.window - spec.sinks
    wanted = (max(1, int(multiple * spec.hold)) for multiple in _MULTIPLES)
    sizes = {size if size <= spec.hold or _DISTINCT * size < top else top for size in wanted}
    return tuple(sorted(sizes if len(sizes) == len(_MULTIPLES) else {*sizes, spec.hold // 2}))


def _share_out(spec: Spec, sizes: tuple[int, ...], costs: Tensor) -> Spec:
    heads = [(layer, head) for layer in range(len(spec.layers)) for head in spec.mixed_heads(layer)]
    limits = torch.tensor([spec.layers[layer].reach or sizes[-1] for layer, _ in heads])
    rungs = torch.tensor(sizes)
    chosen = greedy(costs.masked_fill(rungs > limits.clamp_min(sizes[0])[:, None], torch.inf), rungs, spec.hold)
    holds = {layer: [spec.hold] * spec.kv_heads for layer, _ in heads}
    for (layer, head), size in zip(heads, chosen.tolist(), strict=True):
        holds[layer][head] = size
    return spec.holding({layer: tuple(budgets) for layer, budgets in holds.items()})


def greedy(costs: Tensor, sizes: Tensor, mean: int) -> Tensor:
    """One of the rising `sizes` [n] for each head, with at most that `mean`, from their `costs` [heads, n].

    All heads start at the smallest. The move that saves the most for each token is then made, until none fits.
    A move may skip sizes: a head that looks facts up gains little until it can hold them all.
    """
    at = torch.zeros(len(costs), 1, dtype=torch.long)
    while True:
        tokens, left = sizes - sizes[at], len(costs) * mean - sizes[at].sum()
        gains = ((costs.gather(1, at) - costs) / tokens).masked_fill((tokens <= 0) | (tokens > left), 0)
        head, rung = divmod(int(gains.argmax()), len(sizes))
        if gains[head, rung] <= 0:
            return sizes[at[:, 0]]
        at[head] = rung
