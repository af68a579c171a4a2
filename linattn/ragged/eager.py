"""The ragged cache in torch: quantisation, reading and writing it around a prefill, and the decoding step."""

from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from linconvert.linattn.common.backend import wide
from linconvert.linattn.exact.eager import cached_scores, softmax_attend, step_torch
from linconvert.linattn.exact.types import (
    Attended,
    BlockTables,
    DecodeConstants,
    DecodeTensors,
    ExactCache,
    Tokens,
    rank,
)
from linconvert.linattn.ragged.types import SMALLEST_STEP, Budgets, Codes, Quantization, RaggedCache, hadamard_order


@lru_cache(maxsize=8)
def _halves_basis(size: int, pairs: int, device: torch.device) -> Tensor:
    """[D, D]: takes a vector to its two halves, each multiplied by S."""
    with torch.inference_mode(False):
        signs = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(signs) < hadamard_order(size):
            signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
        a, a_rest, b, b_rest = torch.block_diag(*[signs] * (size // len(signs))).split([pairs, size // 2 - pairs] * 2)
        return torch.cat([a, b, a_rest, b_rest])


def quantize_torch(x: Tensor, quantization: Quantization) -> Codes:
    """`quantize` in torch."""
    (bits, pairs, center), size = quantization, x.shape[-1]
    y = (x.float() - center) @ _halves_basis(size, pairs, x.device)
    step = (y.abs().amax(-1, keepdim=True) * (2 / (2**bits - 1))).clamp_min(SMALLEST_STEP)
    codes = (y / step + 2 ** (bits - 1)).clamp_(0, 2**bits - 1).to(torch.uint8)
    along = (y * (codes.float() - (2**bits - 1) / 2)).sum(-1).clamp_min(SMALLEST_STEP)
    if bits == 4:
        codes = codes[..., : size // 2] | codes[..., size // 2 :] << 4
    return Codes(codes, y.square().sum(-1) / along / hadamard_order(size))


def dequantize_torch(stored: Codes, quantization: Quantization) -> Tensor:
    """`dequantize` in torch, in float32."""
    bits, pairs, center = quantization
    codes = torch.cat([stored.codes & 15, stored.codes >> 4], -1) if bits == 4 else stored.codes
    y = codes.float().sub_((2**bits - 1) / 2) @ _halves_basis(center.shape[-1], pairs, center.device).T
    return y.mul_(stored.scales.unsqueeze(-1)).add_(center)


def read_ragged_cache(
    cache: ExactCache, ragged: RaggedCache, slots: Tensor, tables: BlockTables, budgets: Budgets, new: Tokens
) -> tuple[Tokens, Codes]:
    """The token table of a continued batch, and what is stored of its held tokens [sequences, hold, H, ...].

    Every head has `tables.hold` rows for them. Their keys and values in the table are zero.
    """
    (sinks, _, window), slot = cache.sizes, slots[:, None, None]
    head, place = (torch.arange(n, device=slots.device) for n in (len(budgets.sizes), tables.hold))
    unused = (tables.held_before < 0).unsqueeze(2) | (place[:, None] >= budgets.sizes)
    entry = budgets.bounds[:-1] + torch.minimum(place[:, None], budgets.sizes - 1)
    held_position, by_age = ragged.position[slot, entry].masked_fill(unused, torch.iinfo(torch.int32).max).sort(1)
    entry = entry.expand_as(by_age).gather(1, by_age)
    ring, first = tables.window_before[..., None] % window, torch.arange(sinks, device=slots.device)[:, None]

    def table(new_rows: Tensor, sink_rows: Tensor | None, held_rows: Tensor | None, window_rows: Tensor) -> Tensor:
        old = new_rows.new_zeros(len(slots), tables.capacity, *new_rows.shape[1:])
        for part, rows in zip(
            old.split([sinks, tables.hold, window], 1), (sink_rows, held_rows, window_rows), strict=True
        ):
            if rows is not None:
                part.copy_(rows)
        return torch.cat([old.flatten(0, 1), new_rows])

    held_priority = ragged.priority[slot, entry].masked_fill(unused, -torch.inf)
    tokens = Tokens(
        table(new.keys, cache.keys[slot, head, first], None, cache.keys[slot, head, sinks + ring]),
        table(new.values, cache.values[slot, head, first], None, cache.values[slot, head, sinks + ring]),
        table(new.gates, None, None, cache.gates[slot, head, ring]),
        table(new.priority, None, held_priority, cache.priority[slot, head, ring]),
        table(new.position, first, held_position, tables.window_before[..., None]),
    )
    return tokens, Codes(ragged.codes[slot, entry], ragged.scales[slot, entry])


def write_ragged_cache(
    ragged: RaggedCache, slots: Tensor, held: Tensor, budgets: Budgets, tokens: Tokens, stored: Codes
) -> None:
    """Writes the rows `held` [sequences, H, hold] of a token table, whose keys and values are `stored`."""
    rows = held[:, budgets.head, budgets.place.clamp_max(held.shape[-1] - 1)]
    for cached, table in zip(ragged, (*stored, tokens.priority, tokens.position), strict=True):
        cached[slots] = table.detach()[rows, budgets.head].to(cached.dtype)


def _attend_held(q: Tensor, held: RaggedCache, x: Tensor, t: int, window: int, c: DecodeConstants) -> Attended:
    """Of one head's queries q [G, D] at position t, to its `held` tokens, whose keys and values are x."""
    distance = t - held.position.clamp_min(t - t % window - c.max_age)
    scores = cached_scores(q[None], x[None, :, 0], distance[None], window, c)[0]
    hidden = (held.position > t - window) | (held.position <= t - c.sliding_window)
    # Finite, since a head may see none of them.
    return Attended(*softmax_attend(scores.masked_fill_(hidden, -1e30), x[:, 1]))


def _reselect_head(held: RaggedCache, used: int, block: RaggedCache) -> None:
    """Makes one head's `held` tokens, of which `used` are in use, the best of themselves and of `block`."""
    candidates = RaggedCache(
        *(torch.cat([old[:used], new.to(old.dtype)]) for old, new in zip(held, block, strict=True))
    )
    best = (
        rank(candidates.priority, candidates.position).topk(min(len(held.position), len(candidates.position))).indices
    )
    for cached, table in zip(held, candidates, strict=True):
        cached[: len(best)] = table[best]


def store_torch(keys: Tensor, values: Tensor, quantization: Quantization | None) -> Codes:
    """What the cache stores of keys and values [rows, H, D]."""
    x = torch.stack([keys, values], -2)
    if quantization is None:
        return Codes(x, x.new_empty(*keys.shape[:-1], 0, dtype=torch.float32))
    return quantize_torch(x.detach(), quantization)


def ragged_step_torch(
    q: Tensor, new: Tokens, slots: Tensor, cache: ExactCache, ragged: RaggedCache,
    holds: tuple[int, ...], quantization: Quantization | None, c: DecodeConstants,
) -> DecodeTensors:  # fmt: skip
    """`ragged_step` in torch, one sequence and head at a time."""
    o, lse, *evicted = step_torch(q, new, slots, cache, c)
    (sinks, _, window), spans = cache.sizes, [slice(*span) for span in pairwise((0, *accumulate(holds)))]
    grouped = wide(q).view(len(q), len(holds), -1, q.shape[-1])
    far = Attended(torch.zeros_like(grouped), torch.full_like(grouped[..., 0], -torch.inf))
    for i, (slot, t) in enumerate(zip(slots.tolist(), new.position.tolist(), strict=True)):
        if slot < 0:
            continue
        start, heads = t - t % window, [RaggedCache(*(x[slot, span] for x in ragged)) for span in spans]
        cache.priority[slot, :, t % window] = new.priority[i]
        for h, entries in enumerate(heads if start > sinks else ()):
            held = RaggedCache(*(x[: start - sinks] for x in entries))
            x = held.codes
            if quantization is not None:
                x = dequantize_torch(Codes(x, held.scales), quantization._replace(center=quantization.center[h]))
            far.output[i, h], far.lse[i, h] = _attend_held(grouped[i, h], held, x.to(grouped.dtype), t, window, c)
        if t % window == window - 1 and t >= sinks:
            first = max(sinks - start, 0)
            keys, values = (x[slot, :, sinks + first :].transpose(0, 1) for x in (cache.keys, cache.values))
            stored, position = (
                store_torch(keys, values, quantization),
                torch.arange(start + first, t + 1, device=q.device),
            )
            for h, entries in enumerate(heads):
                block = RaggedCache(stored.codes[:, h], stored.scales[:, h], cache.priority[slot, h, first:], position)
                _reselect_head(entries, max(start - sinks, 0), block)
    o, lse = Attended(o, lse).merged(Attended(far.output.view(q.shape), far.lse.view(q.shape[:2])))
    return o, lse, evicted[0], evicted[1], evicted[2]
