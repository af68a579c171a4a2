"""Teaches each KV head which tokens to hold: those that the teacher attends to after they have left the window."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from linconvert.linattn.mixer import Mixer
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Spec

QUERIES = 512
"""The most queries that are sampled from a row."""
ANSWER_BOOST = 1.0
"""A factor on the weight that a planted answer already has."""
_SCORES = 2**25  # Attention scores at a time.


class Queries(NamedTuple):
    """The queries whose attention stands for a row's. Each field is [rows, n]."""

    positions: Tensor
    weights: Tensor
    stands_for: Tensor
    """How many of the row's queries each one represents."""


class Target(NamedTuple):
    """The two marginals of p(t, s), the worth of token s to query t. In each row, either sums to 1 over all heads."""

    given: Tensor
    """[rows, heads, n], by sampled query."""
    received: Tensor
    """[rows, heads, T], by token."""


def sample_queries(weights: Tensor, first: int, random: np.random.Generator) -> Queries:
    """Queries from position `first` on, for one row of `weights` [T]. Planted answers get up to half of the places."""
    candidates = np.arange(first, len(weights))
    count = min(len(candidates), QUERIES, len(weights) // 4)
    is_answer = weights.numpy()[first:] > 1
    answers, others = candidates[is_answer], candidates[~is_answer]
    asked = min(len(answers), max(count // 2, count - len(others)))
    strata = [(answers, asked), (others, count - asked)]
    positions = torch.from_numpy(np.concatenate([random.choice(pool, n, replace=False) for pool, n in strata]))
    stands_for = torch.cat([torch.full((n,), len(pool) / max(n, 1)) for pool, n in strata])
    chosen = weights[positions].float()
    return Queries(positions, torch.where(chosen > 1, chosen * ANSWER_BOOST, chosen), stands_for)


@torch.no_grad()
def priority_target(q: Tensor, k: Tensor, v: Tensor, queries: Queries, spec: Spec, layer: int, pooling: str) -> Target:
    """From the teacher's q [B, T, Hq, D], k and v [B, T, H, D] before RoPE, for the heads that the mixer covers.

    With "sum" pooling a token is worth all the attention that it receives. With "peak" it is worth the most that one
    query gives it, times the size of its value, so that a fact asked for once can outrank a token glanced at often.
    """
    settings, (rows, length) = spec.layers[layer], k.shape[:2]
    rotation, positions = spec.rotations[settings.rotation], torch.arange(length, device=k.device)
    q = q.take_along_dim(queries.positions[..., None, None], 1)
    q = rotate(q.flatten(0, 1), queries.positions.flatten(), rotation).view(q.shape) * settings.scale
    k = rotate(k.flatten(0, 1), positions.repeat(rows), rotation).view(k.shape)
    q, k, v = q.unflatten(2, (-1, spec.group)).permute(0, 2, 3, 1, 4), k.transpose(1, 2), v.transpose(1, 2)

    asking = queries.positions[:, None, :, None]
    unseen = positions > asking
    if settings.reach:
        unseen |= positions <= asking - settings.reach
    weights = queries.weights * queries.stands_for if pooling == "sum" else queries.weights
    far = ((positions <= asking - spec.window) & (positions >= spec.sinks)) * weights[:, None, :, None]

    pool, parts = _pool_sum if pooling == "sum" else _pool_peak, []
    for heads in _runs(spec.mixed_heads(layer), max(1, _SCORES // (far.numel() * spec.group))):
        scores = (q[:, heads].flatten(2, 3) @ k[:, heads].mT).unflatten(2, (spec.group, -1))
        if settings.softcap:
            scores = settings.softcap * torch.tanh(scores / settings.softcap)
        attention = scores.masked_fill_(unseen.unsqueeze(2), -torch.inf).softmax(-1, dtype=torch.float32)
        parts.append(pool(attention, far, v[:, heads]))
    given, received = (torch.cat(marginal, 1) for marginal in zip(*parts, strict=True))
    total = given.sum((1, 2), keepdim=True).clamp_min(1e-20)
    return Target(given / total, received / total)


def _pool_sum(attention: Tensor, far: Tensor, _: Tensor) -> Target:
    worth = attention.sum(2).mul_(far)
    return Target(worth.sum(3), worth.sum(2))


def _pool_peak(attention: Tensor, far: Tensor, v: Tensor) -> Target:
    peak, asker = attention.amax(2).mul_(far).max(2)
    size = torch.linalg.vector_norm(v, dim=-1, dtype=torch.float32)
    worth = peak * size / size.mean(-1, keepdim=True).clamp_min(1e-20)
    return Target(worth.new_zeros(*worth.shape[:2], far.shape[2]).scatter_add_(2, asker, worth), worth)


def _runs(heads: tuple[int, ...], longest: int) -> list[slice]:
    """`heads` as slices. Indexing by a list would copy it to the device, and wait."""
    runs: list[slice] = []
    for head in heads:
        if runs and runs[-1].stop == head and head - runs[-1].start < longest:
            runs[-1] = slice(runs[-1].start, head + 1)
        else:
            runs.append(slice(head, head + 1))
    return runs


def priority_loss(mixer: Mixer, x: Tensor, queries: Queries, target: Target) -> Tensor:
    """[rows]: the cross-entropy of p(t, .) under a softmax of the priorities of tokens sinks <= s <= t - window."""
    spec, positions = mixer.spec, torch.arange(x.shape[1], device=x.device)
    priority = mixer.priority(x.detach(), positions.expand(x.shape[:2])).mT
    running = priority[..., spec.sinks :].logcumsumexp(-1)
    last = (queries.positions - spec.window - spec.sinks).unsqueeze(1).expand_as(target.given)
    loss: Tensor = (target.given * running.gather(-1, last)).sum((1, 2)) - (target.received * priority).sum((1, 2))
    return loss
