"""The ragged cache in torch: quantisation, reading and writing it around a prefill, and the decoding step."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.common.backend import one_of, wide
from linconvert.linattn.exact.eager import attend_cached, cached_softmax, slide_window, step_each, step_tables
from linconvert.linattn.exact.types import (
    Attended,
    BlockTables,
    DecodeConstants,
    DecodeTensors,
    ExactCache,
    Tokens,
    rank,
)
from linconvert.linattn.ragged.types import (
    SMALLEST_STEP,
    Budgets,
    Codes,
    Quantization,
    RaggedCache,
    budgets_on,
    hadamard_order,
)

_JOINT_KEYS = 2**18
"""Heads decode together while their keys have at most this many elements, and so stay in a CPU's cache."""


@lru_cache(maxsize=8)
def _hadamard(order: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        signs = torch.ones(1, 1, dtype=torch.float32, device=device)
        while len(signs) < order:
            signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
        return signs


def _spread(x: Tensor) -> Tensor:
    """x [..., D] with each half multiplied by S."""
    order = hadamard_order(x.shape[-1])
    return torch.mm(x.reshape(-1, order), _hadamard(order, x.device)).view_as(x)


def _swap_middle(x: Tensor, ends: tuple[int, int]) -> Tensor:
    """x [..., D] with its second and third parts exchanged. `ends` are the sizes of the first two."""
    rest = x.shape[-1] // 2 - ends[0]
    if not rest or not ends[0]:
        return x
    a, b, c, d = x.split([*ends, x.shape[-1] // 2 - ends[1], rest], -1)
    return torch.cat([a, c, b, d], -1)


def _zero_point(bits: int) -> float:
    return ((1 << bits) - 1) / 2


def _code_levels(codes: Tensor, bits: int) -> Tensor:
    """[..., D] in float32: the codes less their zero point."""
    return (torch.cat([codes & 15, codes >> 4], -1) if bits == 4 else codes).float().sub_(_zero_point(bits))


def _from_halves(y: Tensor, pairs: int) -> Tensor:
    """y [..., D] times S, with its dimensions back in the order of a key."""
    return _swap_middle(_spread(y), (pairs, y.shape[-1] // 2 - pairs))


def quantize_torch(x: Tensor, quantization: Quantization) -> Codes:
    """`quantize` in torch."""
    (bits, pairs, center), size = quantization, x.shape[-1]
    y = _spread(_swap_middle(x.float() - center, (pairs, pairs)))
    step = (y.abs().amax(-1, keepdim=True) * (2 / (2**bits - 1))).clamp_min(SMALLEST_STEP)
    codes = (y / step + 2 ** (bits - 1)).clamp_(0, 2**bits - 1).to(torch.uint8)
    along = (y * (codes.float() - _zero_point(bits))).sum(-1).clamp_min(SMALLEST_STEP)
    if bits == 4:
        codes = codes[..., : size // 2] | codes[..., size // 2 :] << 4
    return Codes(codes, y.square().sum(-1) / along / hadamard_order(size))


def dequantize_torch(stored: Codes, quantization: Quantization) -> Tensor:
    """`dequantize` in torch, in float32."""
    bits, pairs, center = quantization
    return torch.addcmul(center, _from_halves(_code_levels(stored.codes, bits), pairs), stored.scales.unsqueeze(-1))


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
    return tokens, Codes(_words(ragged.codes)[slot, entry].view(ragged.codes.dtype), ragged.scales[slot, entry])


def write_ragged_cache(
    ragged: RaggedCache, window_priority: Tensor, slots: Tensor, tables: BlockTables, held: Tensor, budgets: Budgets,
    tokens: Tokens, stored: Codes,
) -> None:  # fmt: skip
    """Writes the window's retention scores, and the `stored` form of what each sequence's last block holds."""
    window_priority[slots] = tokens.priority[tables.rows_to_cache[1]].mT.to(window_priority.dtype)
    rows = held[tables.block_offsets[1:] - 1][:, budgets.head, budgets.place.clamp_max(held.shape[-1] - 1)]
    for cached, table in zip(ragged, (*stored, tokens.priority, tokens.position), strict=True):
        _words(cached)[slots] = _words(table.detach().to(cached.dtype))[rows, budgets.head]


def _words(x: Tensor) -> Tensor:
    """Bytes as 8-byte words, where they fit. On a GPU, indexing takes its time for each element, whatever its size."""
    return x.view(torch.int64) if x.dtype == torch.uint8 and x.shape[-1] % 8 == 0 else x


def store_torch(keys: Tensor, values: Tensor, quantization: Quantization | None) -> Codes:
    """What the cache stores of keys and values [rows, H, D]."""
    x = torch.stack([keys, values], -2)
    if quantization is None:
        return Codes(x, x.new_empty(*keys.shape[:-1], 0, dtype=torch.float32))
    return quantize_torch(x.detach(), quantization)


class _StepColumns(NamedTuple):
    """The keys of a step, in one list for all heads: each head's sinks and window, then the held tokens in use."""

    entries: Tensor | None
    """[held]: the held tokens' entries, or None if those are all."""
    held_head: Tensor
    """[held]: their heads."""
    nearest: Tensor
    """[columns]: the least distance at which a key is seen."""
    foreign: Tensor
    """[Hq, columns]: whether a key is not of the query's KV head."""


@lru_cache(maxsize=512)
def _step_columns(
    holds: tuple[int, ...], used: int, sinks: int, window: int, group: int, device: torch.device
) -> _StepColumns:
    """Where each head uses at most `used` entries."""
    budgets, heads = budgets_on(holds, device), torch.arange(len(holds), device=device)
    entries = (budgets.place < used).nonzero().flatten()
    head = torch.cat([heads.repeat_interleave(sinks + window), budgets.head[entries]])
    nearest = torch.full_like(head, window, dtype=torch.int32)
    nearest[: -len(entries)].view(len(holds), -1)[:, sinks:] = 0
    foreign = head != heads.repeat_interleave(group).unsqueeze(1)
    return _StepColumns(entries if used < max(holds) else None, head[-len(entries) :], nearest, foreign)


def _attend_with_held(
    q: Tensor, near: ExactCache, held: RaggedCache, holds: tuple[int, ...], t: int,
    quantization: Quantization | None, c: DecodeConstants,
) -> Attended:  # fmt: skip
    """`attend_cached` once tokens are held. Queries also score other heads' keys, which costs less than a loop."""
    (sinks, _, window), (_, query_heads, size), heads = near.sizes, q.shape, len(holds)
    used, group = min(t - t % window - sinks, max(holds)), query_heads // heads
    if heads > 1 and sum(sinks + window + min(hold, used) for hold in holds) * size > _JOINT_KEYS:
        parts, half = [], heads // 2
        for some in (slice(0, half), slice(half, heads)):
            part = _attend_with_held(
                q[:, some.start * group : some.stop * group],
                ExactCache(*(x[:, some] for x in near)),
                RaggedCache(*(x[sum(holds[: some.start]) : sum(holds[: some.stop])] for x in held)),
                holds[some], t, quantization and quantization._replace(center=quantization.center[some]), c,
            )  # fmt: skip
            parts.append(part)
        return Attended(*(torch.cat(x, 1) for x in zip(*parts, strict=True)))

    columns = _step_columns(holds, used, sinks, window, group, q.device)
    codes, scales, position = (
        x if columns.entries is None else x.index_select(0, columns.entries)
        for x in (held.codes, held.scales, held.position)
    )
    query, (keys, values) = wide(q), codes.unbind(1)
    if quantization is not None:
        (key_scales, value_scales), (key_center, value_center) = scales.unbind(1), quantization.center.unbind(1)
        center = key_center.index_select(0, columns.held_head)
        keys = dequantize_torch(Codes(keys, key_scales), quantization._replace(center=center))

    tables = step_tables(t, heads, near.sizes, q.device)
    distance = torch.sub(tables.now, torch.cat([tables.both, position])).unsqueeze(0)
    keys = torch.cat([near.keys.view(-1, size), keys]).to(query.dtype).unsqueeze(0)
    weights, lse = cached_softmax(query, keys, distance, columns.foreign | (distance < columns.nearest), t, window, c)
    near_weights, weights = weights[0].split_with_sizes([tables.both.shape[0], position.shape[0]], 1)
    if quantization is None:
        far = torch.mm(weights, values.to(query.dtype))
    else:  # Values are summed as codes, and their sum is dequantised.
        far = torch.mm((weights * value_scales).float(), _code_levels(values, quantization.bits))
        far = _from_halves(far, quantization.pairs).to(query.dtype)
        far.view(heads, -1, size).addcmul_(value_center.unsqueeze(1), weights.sum(1).view(heads, -1, 1))
    return Attended(far.addmm_(near_weights, near.values.view(-1, size).to(query.dtype)).view_as(q).to(q.dtype), lse)


def _reselect_ragged(
    near: ExactCache, held: RaggedCache, holds: tuple[int, ...], start: int, quantization: Quantization | None
) -> None:
    """Makes each head's held tokens the best of themselves and of the block at `start`, which fills the window."""
    sinks, _, window = near.sizes
    first, used = max(sinks - start, 0), max(start - sinks, 0)
    keys, values = (x[0, :, sinks + first :].transpose(0, 1) for x in (near.keys, near.values))
    codes, scales = store_torch(keys, values, quantization)
    position = torch.arange(start + first, start + window, device=keys.device)
    for h, entries in enumerate(zip(*(x.split_with_sizes(holds) for x in held), strict=True)):
        block = codes[:, h], scales[:, h], near.priority[0, h, first:], position
        both = RaggedCache(*(torch.cat([x[:used], new.to(x.dtype)]) for x, new in zip(entries, block, strict=True)))
        best = rank(both.priority, both.position).topk(min(holds[h], len(both.position)), sorted=False).indices
        for cached, table in zip(entries, both, strict=True):
            cached[: len(best)] = table.index_select(0, best)


def ragged_step_torch(
    q: Tensor, new: Tokens, slots: Tensor, cache: ExactCache, ragged: RaggedCache,
    holds: tuple[int, ...], quantization: Quantization | None, c: DecodeConstants,
) -> DecodeTensors:  # fmt: skip
    """`ragged_step` in torch."""
    sinks, _, window = cache.sizes

    def step(q: Tensor, new: Tokens, slot: int, t: int) -> DecodeTensors:
        near, held = ExactCache(*one_of(cache, slot)), RaggedCache(*[x[slot] for x in ragged])
        evicted, start = slide_window(near, new, t), t - t % window
        if start > sinks:
            attended = _attend_with_held(q, near, held, holds, t, quantization, c)
        else:
            attended = attend_cached(q, near, t, c)
        if t == start + window - 1 and t >= sinks:
            _reselect_ragged(near, held, holds, start, quantization)
        return *attended, *evicted

    return step_each(step, q, new, slots)
