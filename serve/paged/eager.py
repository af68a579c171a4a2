"""Paged attention in torch, one request at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from linconvert.linattn.common.backend import wide
from linconvert.linattn.mixer.softmax import Span
from linconvert.linattn.spec import Layer
from linconvert.serve.paged.types import PagedCache, Queries


def attend_pages(
    queries: Queries, k: Tensor, v: Tensor, cache: PagedCache, span: Span, layer: Layer, out: Tensor
) -> None:
    """Writes k (after RoPE) and v [T, H, D] to the cache, and the queries' attention to `out` [T, Hq, D]."""
    heads, page_size = k.shape[1], cache.keys.shape[1]
    offsets = range(len(k) + 1) if queries.offsets is None else queries.offsets.tolist()
    for first, last in pairwise(offsets):
        if first == last or queries.rows[first] < 0:
            continue
        t, pages = queries.positions[first:last], cache.table[queries.rows[first]].long()
        new = pages[t // page_size], t % page_size
        cache.keys[new], cache.values[new] = k[first:last], v[first:last]

        s = torch.arange(int(t[-1]) + 1, device=k.device)
        s = s[(s < span.sinks) | (s > t[0] - span.recent)]
        keys, values = (wide(x[pages[s // page_size], s % page_size]) for x in (cache.keys, cache.values))
        q, q_sinks = (wide(x[first:last]).unflatten(1, (heads, -1)) for x in (queries.q, queries.q_sinks))
        parts = (q_sinks, keys[: span.sinks]), (q, keys[span.sinks :])
        scores = torch.cat([torch.einsum("thgd,shd->hgts", *part) for part in parts], -1) * layer.scale
        if layer.softcap is not None:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        visible = (s <= t[:, None]) & ((s < span.sinks) | (s > t[:, None] - span.recent))
        scores = scores.masked_fill(~visible, -torch.inf)
        weights = scores.softmax(-1)
        if queries.sink_logits is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - queries.sink_logits.view(heads, -1, 1, 1)).sigmoid()
        out[first:last] = torch.einsum("hgts,shd->thgd", weights, values).flatten(1, 2)
