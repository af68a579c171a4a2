"""The exact part in plain torch, a few blocks at a time: linear in time and memory."""

from typing import Any

import torch
from torch import Tensor

from .backend import apply
from .exact_view import View

_SCORES = {"cpu": 2**20}  # Scores at a time: on a CPU, what stays in its cache.
_HIDDEN = -1e30  # Finite, so that the rows that pad a block, which may see nothing, give no NaN.


def _bias(since: Tensor, until: Tensor, window: int, dtype: torch.dtype) -> Tensor:
    """[blocks, H, window, 1, columns]: 0 where a query sees a key."""
    offset = torch.arange(window, device=since.device, dtype=torch.int32)[:, None]
    return ((offset < since.unsqueeze(2)) | (offset >= until.unsqueeze(2))).to(dtype).mul_(_HIDDEN).unsqueeze(3)


class _SoftmaxAttend(torch.autograd.Function):
    """Autograd's own backward would pass over the scores three times as often."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        weights = scores.softmax(-1)
        o = weights @ v
        ctx.save_for_backward(weights, v, o)
        return o, scores.amax(-1) - weights.amax(-1).log()

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor]:
        weights, v, o = ctx.saved_tensors
        return (do @ v.mT).sub_(((do * o).sum(-1) - dlse).unsqueeze(-1)).mul_(weights), weights.mT @ do


def softmax_attend(scores: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """softmax(scores) @ v, and the log-sum-exp of the scores."""
    result: tuple[Tensor, Tensor] = apply(_SoftmaxAttend, scores, v)
    return result


def attend_torch(
    q: Tensor, k: Tensor, v: Tensor, view: View, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """See `exact.attend`."""
    (tokens, query_heads, size), heads, window = q.shape, k.shape[1], view.window
    dtype = torch.promote_types(q.dtype, torch.float32)
    queries, rows, since, until = view.queries.long(), view.rows.long(), view.since, view.until
    if q.device.type == "cpu":  # Where looking costs no wait, skip the blocks, offsets and columns that no query uses.
        used, window = queries[:, 1] < queries[:, 2], int(queries[:, 2].max())
        queries, rows, since, until = (x[used] for x in (queries, rows, since, until))
        seen = (since < window).flatten(0, 1).any(0)
        rows, since, until = (x[..., seen] for x in (rows, since, until))

    offset = torch.arange(window, device=q.device)
    real = (offset >= queries[:, 1:2]) & (offset < queries[:, 2:])
    token = torch.where(real, queries[:, :1] + offset, tokens).flatten()
    blocked = torch.nn.functional.pad(q.to(dtype) * scale, (0, 0, 0, 0, 0, 1)).index_select(0, token)
    blocked = blocked.view(-1, window, heads, query_heads // heads, size).transpose(1, 2).flatten(2, 3)
    # A row of zeros stands in for the missing keys: other rows may hold NaN, or belong to another sequence.
    entry = (torch.where(rows < 0, len(k), rows) * heads + torch.arange(heads, device=q.device)[:, None]).flatten()
    k, v = (torch.nn.functional.pad(x.to(dtype), (0, 0, 0, 0, 0, 1)).flatten(0, 1) for x in (k, v))
    k, v = (x.index_select(0, entry).view(*rows.shape, size) for x in (k, v))

    count = max(1, _SCORES.get(q.device.type, 2**26) // (query_heads * window * rows.shape[-1]))
    parts = []
    for q_part, k_part, v_part, *span in zip(*(x.split(count) for x in (blocked, k, v, since, until)), strict=True):
        scores = q_part @ k_part.mT
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        scores = (scores.unflatten(2, (window, -1)) + _bias(span[0], span[1], window, dtype)).flatten(2, 3)
        parts.append(softmax_attend(scores, v_part))

    place = token.new_empty(tokens + 1).scatter_(0, token, torch.arange(len(token), device=q.device))[:tokens]
    o, lse = (torch.cat(x).unflatten(2, (window, -1)).transpose(1, 2).flatten(2, 3) for x in zip(*parts, strict=True))
    return o.flatten(0, 1).index_select(0, place).to(q.dtype), lse.flatten(0, 1).index_select(0, place)
