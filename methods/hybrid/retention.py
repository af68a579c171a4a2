"""Teaches each KV head which tokens to hold: those that the teacher draws on after they have left the window.

A token's worth to a query is the squared size of what it adds to the head's output: its attention times its value.
Unsquared, a little attention from every query would outweigh all of it from the few that look a fact up.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, MAX_HEAD_SIZE, use_triton
from linconvert.linattn.mixer.hybrid import Mixer
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Layer, Spec
from linconvert.methods.base import AuxiliaryLoss

if HAS_TRITON:
    from linconvert.methods.hybrid.kernels import pool_triton

QUERIES = 512
"""The most queries that are sampled from a sequence."""
STRETCH = 2.0
"""The loss sees positions this much further apart, so tokens age more slowly than the teacher's attention says.

A rare lookup far back is worth more than its share of that attention.
"""
QUESTION_WEIGHT = 44.0
"""Of a query in a needle's question or its answer."""
QUESTION_TOKENS = 32
"""About the length of a needle's question, with the words that lead to its answer."""
_SCORES = 2**25  # Attention scores at a time.


class Queries(NamedTuple):
    """The queries whose attention stands for a sequence's. Each field is [batch, n]."""

    positions: Tensor
    weights: Tensor
    stands_for: Tensor
    """How many of the sequence's queries each one represents."""


class Target(NamedTuple):
    """The two marginals of p(t, s), the worth of token s to query t. Either sums to 1 over a sequence's heads."""

    given: Tensor
    """[batch, heads, n], by sampled query."""
    received: Tensor
    """[batch, heads, T], by token."""


def with_questions(weights: Tensor) -> Tensor:
    """The weights of a sequence's queries, from its loss `weights` [T], which mark the answers but not the questions.

    A model finds the fact while it reads the question, by other tokens than the value's own. However many
    questions a sequence has, they stand together at its end, so all from the first one on counts.
    """
    query_weights = weights.clone()
    if len(answers := (weights > 1).nonzero()):
        query_weights[max(0, int(answers[0]) - QUESTION_TOKENS) :] = QUESTION_WEIGHT
    return query_weights


def sample_queries(weights: Tensor, first: int, random: np.random.Generator) -> Queries:
    """Queries from position `first` on, for one sequence's `weights` [T]. Those above 1 get up to half the places."""
    candidates = np.arange(first, len(weights))
    count = min(len(candidates), QUERIES, len(weights) // 4)
    is_answer = weights.numpy()[first:] > 1
    answers, others = candidates[is_answer], candidates[~is_answer]
    asked = min(len(answers), max(count // 2, count - len(others)))
    strata = [(answers, asked), (others, count - asked)]
    positions = torch.from_numpy(np.concatenate([random.choice(pool, n, replace=False) for pool, n in strata]))
    stands_for = torch.cat([torch.full((n,), len(pool) / max(n, 1)) for pool, n in strata])
    # In order, a block of queries can stop at its last one's position.
    positions, order = positions.sort()
    return Queries(positions, weights[positions].float(), stands_for[order])


@torch.no_grad()
def retention_target(
    q: Tensor, k: Tensor, queries: Queries, spec: Spec, layer: int, backend: str = "auto", v: Tensor | None = None
) -> Target:
    """From the teacher's q [B, T, Hq, D] and k, v [B, T, H, D] before RoPE, for the heads that the mixer covers.

    Without `v`, all values count as equally large.
    """
    settings, (batch, length) = spec.layers[layer], k.shape[:2]
    pool = pool_triton if use_triton(backend, k.device, k.dtype) and k.shape[-1] <= MAX_HEAD_SIZE else pool_torch
    rotation, positions = spec.rotations[settings.rotation], torch.arange(length, device=k.device)
    q = q.gather(1, queries.positions[..., None, None].expand(-1, -1, *q.shape[2:]))
    q = rotate(q.flatten(0, 1), queries.positions.flatten(), rotation).view(q.shape)
    k = rotate(k.flatten(0, 1), positions.repeat(batch), rotation).view(k.shape)

    value_norms = None if v is None else torch.linalg.vector_norm(v, dim=-1, dtype=torch.float32).square().mT
    received, given = pool(q, k, queries.positions, queries.weights * queries.stands_for, spec, settings, value_norms)
    if settings.kept:
        # Indexing by a list would copy it to the device, and wait.
        given, received = (torch.stack([x[:, head] for head in spec.mixed_heads(layer)], 1) for x in (given, received))
    total = given.sum((1, 2), keepdim=True).clamp_min(1e-20)
    return Target(given / total, received / total)


def pool_torch(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    weights: Tensor,
    spec: Spec,
    layer: Layer,
    value_norms: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Pools the worth of far k [B, T, H, D] to q [B, n, Hq, D] at `positions` [B, n], times `weights` [B, n].

    `value_norms` [B, H, T] is the values' squared size.
    Returns what each token receives [B, H, T], and what each query gives [B, H, n].
    """
    tokens, query_positions = torch.arange(k.shape[1], device=k.device), positions[:, None, :, None]
    unseen = (tokens > query_positions) | (tokens <= query_positions - (layer.reach or len(tokens)))
    far = ((tokens <= query_positions - spec.window) & (tokens >= spec.sinks)) * weights[:, None, :, None]
    q, k = (q * layer.scale).unflatten(2, (-1, spec.group)).permute(0, 2, 3, 1, 4), k.transpose(1, 2)

    heads, parts = max(1, _SCORES // (far.numel() * spec.group)), list[Any]()
    value_norms = weights.new_ones(k.shape[:3]) if value_norms is None else value_norms
    for q_part, k_part, norms_part in zip(*(x.split(heads, 1) for x in (q, k, value_norms)), strict=True):
        scores = (q_part.flatten(2, 3) @ k_part.mT).unflatten(2, (spec.group, -1))
        if layer.softcap:
            scores = layer.softcap * torch.tanh(scores / layer.softcap)
        attention = scores.masked_fill_(unseen.unsqueeze(2), -torch.inf).softmax(-1, dtype=torch.float32)
        worth = attention.square_().sum(2).mul_(far).mul_(norms_part.unsqueeze(2))
        parts.append((worth.sum(2), worth.sum(3)))
    received, given = (torch.cat(x, 1) for x in zip(*parts, strict=True))
    return received, given


def retention_loss(mixer: Mixer, x: Tensor, queries: Queries, target: Target) -> Tensor:
    """[batch]: the cross-entropy of p(t, .) under a softmax of the scores of tokens sinks <= s <= t - window."""
    spec, positions = mixer.spec, torch.arange(x.shape[1], device=x.device)
    priority = mixer.priority(x.detach(), STRETCH * positions.expand(x.shape[:2])).mT
    running = priority[..., spec.sinks :].logcumsumexp(-1)
    last = (queries.positions - spec.window - spec.sinks).unsqueeze(1).expand_as(target.given)
    loss: Tensor = (target.given * running.gather(-1, last)).sum((1, 2)) - (target.received * priority).sum((1, 2))
    return loss


def _prepare(spec: Spec, weights: Tensor, random: np.random.Generator) -> Queries:
    return sample_queries(with_questions(weights), spec.sinks + spec.window, random)


def _compute(mixer: Mixer, x: Tensor, teacher: list[Tensor], prepared: tuple[Tensor, ...]) -> Tensor:
    (q, k, v), queries = teacher, Queries(*prepared)
    return retention_loss(mixer, x, queries, retention_target(q, k, queries, mixer.spec, mixer.layer, v=v))


RETENTION_LOSS = AuxiliaryLoss(_prepare, _compute)
