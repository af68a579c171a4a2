"""The sparse softmax branch written out with a T x T mask, in float64: what the fast forms are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor


def visible(priority: Tensor, window: int, sinks: int, hold: int | Sequence[int], reach: int | None = None) -> Tensor:
    """[H, T, T]: whether query t of one sequence sees key s, given the priorities [T, H] and each head's hold."""
    length, heads = priority.shape
    t, s = torch.arange(length, device=priority.device)[:, None], torch.arange(length, device=priority.device)
    held = torch.zeros(heads, length, length, dtype=torch.bool, device=priority.device)
    for start in range(window, length, window):
        best = sinks + priority[sinks:start].argsort(dim=0, stable=True).flip(0)
        for head, budget in enumerate([hold] * heads if isinstance(hold, int) else hold):
            held[head, start : start + window, best[:budget, head]] = True
    return (s <= t) & (t - s < (reach or length)) & ((t - s < window) | (s < sinks) | held)


def exact_reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Softmax attention of one sequence under `mask` [H, T, T]: the output [T, Hq, D] and log-sum-exp [T, Hq]."""
    group = q.shape[1] // k.shape[1]
    scores = scale * torch.einsum("thd,shd->hts", q.double(), k.double().repeat_interleave(group, 1))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask.repeat_interleave(group, 0), -torch.inf)
    o = torch.einsum("hts,shd->thd", scores.softmax(-1), v.double().repeat_interleave(group, 1))
    return o, scores.logsumexp(-1).T
