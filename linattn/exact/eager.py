"""The sparse softmax branch in plain torch: attention, the selection of held tokens, cache access and decoding."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.common.backend import apply, one_of, wide, without_autocast
from linconvert.linattn.exact.types import (
    NO_TOKEN,
    Attended,
    BlockTables,
    BlockView,
    DecodeConstants,
    DecodeTensors,
    Evicted,
    ExactCache,
    Tokens,
    rank,
)
from linconvert.linattn.memory import Memory
from linconvert.linattn.rotary.eager import cos_sin

_SCORES = {"cpu": 2**19}  # Scores computed at a time. On a CPU, as many as stay in its cache.
_MASKED = -1e30  # Finite, so that the queries that pad a block, which may see nothing, give no NaN.


def _bias(since: Tensor, until: Tensor, window: int, dtype: torch.dtype) -> Tensor:
    """[N, window, 1, columns] from the spans [N, columns]: 0 where a query sees a key."""
    offset = torch.arange(window, device=since.device, dtype=torch.int32)[:, None]
    return ((offset < since.unsqueeze(1)) | (offset >= until.unsqueeze(1))).to(dtype).mul_(_MASKED).unsqueeze(2)


def _softmax_with_lse(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the log-sum-exp, with one exponential for each score."""
    weights = scores.softmax(-1)
    return weights, scores.amax(-1) - weights.amax(-1).log_()


class _SoftmaxAttend(torch.autograd.Function):
    """Attention of q [N, window * G, D] to k, v [N, C, D], with a `_bias` on the last columns.

    Autograd's own backward would pass over the scores three times as often.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        scores, slope = q @ k.mT, None
        if softcap:
            capped = scores.div_(softcap).tanh_()
            scores, slope = softcap * capped, 1 - capped.square()
        scores.unflatten(1, (bias.shape[1], -1))[..., k.shape[1] - bias.shape[3] :].add_(bias)
        weights, lse = _softmax_with_lse(scores)
        o = weights @ v
        ctx.save_for_backward(q, k, v, o, weights, slope)
        return o, lse

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, o, weights, slope = ctx.saved_tensors
        ds = (do @ v.mT).sub_(((do * o).sum(-1) - dlse).unsqueeze(-1)).mul_(weights)
        ds = ds if slope is None else ds.mul_(slope)
        return ds @ k, ds.mT @ q, weights.mT @ do, None, None


class _AttentionTile(NamedTuple):
    """Pairs of a block and a KV head that attend together."""

    pairs: slice
    unmasked: int
    """All their queries see this many leading columns."""
    width: int
    """None sees more."""


def _plan_tiles(unmasked: list[int], widths: list[int], limit: int) -> list[_AttentionTile]:
    """Groups pairs, which come widest first, into tiles of at most `limit` columns in all, or of one pair."""
    tiles, first = [], 0
    while first < len(widths):
        width = max(widths[first], 1)
        last = min(first + max(limit // width, 1), len(widths))
        while last > first + 1 and 8 * widths[last - 1] < 7 * widths[first]:  # At most an eighth is padding.
            last -= 1
        tiles.append(_AttentionTile(slice(first, last), min(unmasked[first:last]), width))
        first = last
    return tiles


def _gather_tiles(x: Tensor, entries: list[Tensor], heads: int) -> Iterable[Tensor]:
    """For each of `entries` [N, I], those rows [N, I, ...] of x [rows, ...] as [(rows + 1) * heads, ...].

    The added row is zero and stands in for missing ones, since other rows may hold NaN.
    """
    table = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 1)).reshape((len(x) + 1) * heads, -1)
    if not table.requires_grad:
        return (torch.embedding(table, entry) for entry in entries)
    # All at once, or each tile would get a gradient as large as the table.
    parts = table.index_select(0, torch.cat([e.flatten() for e in entries])).split([e.numel() for e in entries])
    return (part.view(*entry.shape, -1) for part, entry in zip(parts, entries, strict=True))


def attend_torch(
    q: Tensor, k: Tensor, v: Tensor, view: BlockView, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """`attend` in torch. It takes a few heads of a few blocks at a time, so time and memory are linear in length."""
    (tokens, query_heads, size), heads, window = q.shape, k.shape[1], view.window
    group, head, queries = query_heads // heads, torch.arange(heads, device=q.device)[:, None], view.queries.long()
    # On a CPU, reading the tables costs no synchronisation: skip the blocks, offsets and columns that no query uses.
    window = int(queries[:, 2].max()) if q.is_cpu else window
    offset = torch.arange(window, device=q.device)
    real = (offset >= queries[:, 1:2]) & (offset < queries[:, 2:])
    seen = (view.rows >= 0) & (view.since < view.until.clamp_max(window)) & (view.until > 0)
    # From here on, the first dimension is the pair of a block and a KV head.
    token = (torch.where(real, queries[:, :1] + offset, tokens).unsqueeze(1) * heads + head).flatten(0, 1)
    entry = (torch.where(seen, view.rows, len(k)) * heads + head).flatten(0, 1)
    since, until, seen = (x.flatten(0, 1) for x in (view.since, view.until, seen))
    unmasked, widths = [0] * len(entry), [entry.shape[1]] * len(entry)
    if q.is_cpu:
        used = real.any(1).repeat_interleave(heads).nonzero().flatten()
        counts, widest_first = seen[used].sum(1).sort(descending=True)
        pairs = used[widest_first]
        always = (seen & (since <= 0) & (until >= window))[pairs]
        columns = (always.byte() + seen[pairs]).argsort(dim=1, descending=True, stable=True)[:, : max(counts[0], 1)]
        entry, since, until = (x[pairs].gather(1, columns) for x in (entry, since, until))
        token, unmasked, widths = token[pairs], always.sum(1).tolist(), counts.tolist()

    tiles, parts = _plan_tiles(unmasked, widths, _SCORES.get(q.device.type, 2**26) // (group * window)), []
    q_tiles = _gather_tiles(wide(q) * scale, [token[tile.pairs] for tile in tiles], heads)
    k_tiles, v_tiles = (_gather_tiles(wide(x), [entry[t.pairs, : t.width] for t in tiles], heads) for x in (k, v))
    for tile, q_tile, k_tile, v_tile in zip(tiles, q_tiles, k_tiles, v_tiles, strict=True):
        masked = tile.pairs, slice(tile.unmasked, tile.width)
        bias = _bias(since[masked], until[masked], window, q_tile.dtype)
        with without_autocast(q):
            parts.append(apply(_SoftmaxAttend, q_tile.view(len(q_tile), -1, size), k_tile, v_tile, bias, softcap))

    place = token.new_empty((tokens + 1) * heads)
    place = place.scatter_(0, token.flatten(), torch.arange(token.numel(), device=q.device))[:-heads]
    o, lse = (torch.cat(x).view(token.numel(), -1).index_select(0, place) for x in zip(*parts, strict=True))
    return o.view(q.shape).to(q.dtype), lse.view(tokens, query_heads)


def choose_held_torch(priority: Tensor, tables: BlockTables) -> Tensor:
    """`choose_held` as a scan: a block holds the best of the previous block's held tokens and own tokens."""
    ranks = rank(priority, torch.arange(len(priority), device=priority.device)[:, None])
    ranks = torch.nn.functional.pad(ranks, (0, 0, 0, 1))
    ranks[-1].fill_(NO_TOKEN)
    first, candidates = ranks[tables.held_before].mT, ranks[tables.candidates].mT
    blocks = len(candidates)
    # Sequences that have run out of blocks write to a spare one.
    held = first.new_full((blocks + 1, *first.shape[1:]), NO_TOKEN)
    best, block, end = first, tables.block_offsets[:-1], tables.block_offsets[1:]
    held[block] = best
    for _ in range(tables.max_blocks - 1):
        block = block + 1
        best = torch.cat([best, candidates[block.clamp_max(blocks - 1)]], -1).topk(tables.hold).values
        held[torch.where(block < end, block, blocks)] = best
    return held[:blocks].int().long()  # The low half of a rank is its row.


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows[n, h, i], h]: [N, H, I, ...] from a table [R, H, ...]. Where a row is -1 the result is arbitrary."""
    heads = torch.arange(table.shape[1], device=table.device)
    return table[rows, heads[:, None]]


def join_rows(sinks: Tensor, held: Tensor, near: Tensor) -> Tensor:
    """[N, H, sinks + hold + near] from rows that all heads share and each head's own held rows [N, H, hold]."""
    shared = (rows[:, None].expand(-1, held.shape[1], -1) for rows in (sinks, near))
    return torch.cat([next(shared), held, next(shared)], -1)


def build_view_torch(
    tables: BlockTables, held: Tensor, position: Tensor, sliding_window: int,
    max_age: int | None = None, far_shift: int = 0, clamped: bool = False,
) -> BlockView:  # fmt: skip
    """`build_view` in torch."""
    rows, far = join_rows(tables.sink_rows, held, tables.near), tables.sinks + tables.hold
    key_position, (since, until) = gather_rows(position, rows), tables.spans(sliding_window)
    if max_age is not None:
        too_old = key_position < tables.start[:, None, None] - max_age
        rows.masked_fill_(too_old != clamped, -1)
        rows[..., :far] += far_shift * (rows[..., :far] >= 0)
    since = (key_position + since).masked_fill_(rows < 0, tables.window)
    counts = rows.new_zeros(*rows.shape[:2], 2, dtype=torch.int32)
    counts[..., 1].fill_(far)
    until = (key_position + until).int()
    near = 0 if clamped else min(tables.window, sliding_window)
    return BlockView(tables.queries, rows.int(), since.int(), until, counts, tables.window, near=near)


def write_cache_torch(memory: Memory, slots: Tensor, tables: BlockTables, tokens: Tokens, held: Tensor) -> None:
    """`write_cache` in torch."""
    (sinks, ring), tokens = tables.rows_to_cache, Tokens(*(x.detach() for x in tokens))
    held = held[tables.block_offsets[1:] - 1]
    rows = join_rows(sinks, held, ring)
    memory.keys[slots] = gather_rows(tokens.keys, rows).to(memory.keys.dtype)
    memory.values[slots] = gather_rows(tokens.values, rows).to(memory.values.dtype)
    memory.gates[slots] = tokens.gates[ring].transpose(1, 2).to(memory.gates.dtype)
    if held.shape[-1]:
        memory.priority[slots] = gather_rows(tokens.priority, rows[..., tables.sinks :]).to(memory.priority.dtype)
        memory.position[slots] = gather_rows(tokens.position, held).int()


def gather_evicted_torch(tokens: Tokens, tables: BlockTables) -> Evicted:
    """`gather_evicted` in torch."""
    keys, values, gates = (x.index_select(0, tables.evicted) for x in (tokens.keys, tokens.values, tokens.gates))
    return Evicted(keys, values, gates * tables.evicts)


def read_cache(memory: Memory, slots: Tensor, tables: BlockTables, new: Tokens) -> Tokens:
    """The token table of a continued batch: the tokens cached in `slots` [sequences], then the `new` ones."""
    sinks, hold, window = tables.sinks, tables.hold, tables.window
    unused = (tables.held_before < 0)[:, None]
    held_position, by_age = memory.position[slots].masked_fill(unused, torch.iinfo(torch.int32).max).sort()
    first = torch.arange(sinks, device=slots.device).expand(len(slots), -1)
    position = join_rows(first, held_position, tables.window_before)
    entry = join_rows(first, sinks + by_age, sinks + hold + tables.window_before % window)
    slot, head = slots[:, None, None], torch.arange(entry.shape[1], device=slots.device)[:, None]

    def read(cache: Tensor) -> Tensor:
        # A tensor that covers fewer entries covers the last ones. The rows before those are never looked at.
        return cache[slot, head, (entry - tables.capacity + cache.shape[2]).clamp_min(0)]

    priority = read(memory.priority) if hold else torch.zeros_like(position, dtype=torch.float32)
    old = (read(memory.keys), read(memory.values), read(memory.gates), priority, position)
    return Tokens(*(torch.cat([a.transpose(1, 2).flatten(0, 1).to(b.dtype), b]) for a, b in zip(old, new, strict=True)))


@lru_cache(maxsize=8)
def rope_tables(
    steps: tuple[int, ...], rope_scale: float, size: int, count: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Each distance's cos and signed sin [count, D], and the dimension `partner` [D] that RoPE pairs with each.

    Then q R(distance) k = q . (cos[distance] * k) + q[partner] . (sin[distance] * k), so no key is rearranged.
    """
    n, phases = len(steps), torch.tensor(steps, dtype=torch.int32, device=device)
    cos, sin = cos_sin(torch.arange(count, device=device), phases, rope_scale**2)
    rest = cos.new_ones(count, size - 2 * n)
    first, second, unpaired = torch.arange(size, device=device).split([n, n, size - 2 * n])
    return torch.cat([cos, cos, rest], 1), torch.cat([-sin, sin, 0 * rest], 1), torch.cat([second, first, unpaired])


class StepTables(NamedTuple):
    """What all layers share at one position, once its token is written. All are int32."""

    now: Tensor
    """[]: the position."""
    sinks: Tensor
    """[1, H, sinks]: the positions in the sinks' entries."""
    window: Tensor
    """[1, H, window]: those in the window's."""
    both: Tensor
    """[H * (sinks + window)]: both, head after head."""
    nearest: Tensor
    """[entries]: the least distance at which an entry is seen, so that no token counts twice."""


@lru_cache(maxsize=64)
def step_tables(t: int, heads: int, sizes: tuple[int, int, int], device: torch.device) -> StepTables:
    sinks, hold, window = sizes
    entry = torch.arange(sum(sizes), dtype=torch.int32, device=device)
    first, near = (x.expand(1, heads, -1) for x in (entry[:sinks], t - (t - entry[:window]) % window))
    both = torch.cat([first, near], 2).flatten()
    return StepTables(entry.new_full((), t), first, near, both, (entry < sinks + hold).int() * window)


def slide_window(slot: ExactCache, new: Tokens, t: int) -> Evicted:
    """Writes token t to the window, and returns the one that it evicts."""
    sinks, hold, window = slot.sizes
    ring, evicted = t % window, []
    for table, token, entry in zip(slot, new, (sinks + hold + ring, sinks + hold + ring, ring), strict=False):
        place = table.select(2, entry)
        evicted.append(place.to(token.dtype, copy=True) if t >= window else token.new_zeros(token.shape))
        place.copy_(token)
    if slot.priority.shape[2]:
        slot.priority.select(2, hold + ring).copy_(new.priority)
    if t < sinks:
        slot.keys[:, :, t], slot.values[:, :, t] = new.keys, new.values
    return Evicted(*evicted)


def cached_softmax(
    q: Tensor, keys: Tensor, distance: Tensor, masked: Tensor, t: int, window: int, c: DecodeConstants
) -> tuple[Tensor, Tensor]:
    """The weights [H, G, C] and log-sum-exp [H, G] of q [H, G, D] at position t, for keys [H, C, D] before RoPE.

    `distance` [H, C] is how far back each key stands, and is overwritten. `masked` broadcasts to the weights.
    """
    if t >= c.sliding_window:
        masked = masked | (distance >= c.sliding_window).unsqueeze(1)
    if steps := tuple(c.steps.tolist()):
        cos, sin, partner = rope_tables(steps, c.rope_scale, q.shape[-1], c.max_age + window, q.device)
        distance.clamp_(0, t % window + c.max_age)
        # One product at a time: the second then reuses the first one's memory, which is in the CPU's cache.
        scores = torch.bmm(q, torch.embedding(cos, distance).to(q.dtype).mul_(keys).mT)
        turned = torch.embedding(sin, distance).to(q.dtype).mul_(keys)
        scores.baddbmm_(q.index_select(2, partner), turned.mT, beta=c.scale, alpha=c.scale)
    else:
        scores = torch.bmm(q * c.scale, keys.mT)
    if c.softcap:
        scores = c.softcap * torch.tanh(scores / c.softcap)
    return _softmax_with_lse(scores.masked_fill_(masked, -torch.inf))


def attend_cached(q: Tensor, slot: ExactCache, t: int, c: DecodeConstants) -> Attended:
    """Attention of the query q [1, Hq, D] at position t to its slot."""
    sinks, hold, window = sizes = slot.sizes
    (_, heads, _, size), values = slot.values.shape, slot.values[0]
    far, start, tables = sinks + hold, t - t % window, step_tables(t, heads, sizes, q.device)
    distance = torch.sub(tables.now, torch.cat([tables.sinks, slot.position, tables.window], 2)[0])
    masked = distance < tables.nearest
    if start < max(far, window):  # Entries that are not yet in use may hold anything.
        masked[:, start:far], masked[:, far + t + 1 :] = True, True
        values = values.masked_fill(masked.unsqueeze(-1), 0)
    grouped = wide(q).view(heads, -1, size)
    weights, lse = cached_softmax(grouped, wide(slot.keys[0]), distance, masked.unsqueeze(1), t, window, c)
    return Attended(torch.bmm(weights, wide(values)).view_as(q).to(q.dtype), lse.view(1, -1))


def _reselect(slot: ExactCache, length: int) -> None:
    """Makes the held tokens the best of themselves and of the block that ends at `length`."""
    sinks, hold, window = slot.sizes
    entry = torch.arange(hold + window, device=slot.keys.device)
    block = length - window + entry[:window]
    position = torch.cat([slot.position, block.int().expand(len(slot.keys), -1)], -1)
    used = torch.cat([entry[:hold] < length - window - sinks, block >= sinks])
    best = rank(slot.priority, position).masked_fill(~used, -(2**63)).topk(hold).indices
    head = torch.arange(len(best), device=best.device)[:, None]
    for table in (slot.keys, slot.values):
        table[:, sinks : sinks + hold] = table[head, sinks + best]
    slot.priority[:, :hold] = slot.priority[head, best]
    slot.position[:] = position[head, best]


def step_each(
    step: Callable[[Tensor, Tokens, int, int], DecodeTensors], q: Tensor, new: Tokens, slots: Tensor
) -> DecodeTensors:
    """Calls `step` with each sequence's query and token, whose first dimension is 1, and its slot and position.

    With the position on the host, slices of a slot replace gathered copies. That matters on a CPU, where the number of
    calls decides the time of a step.
    """
    results: list[Any] = []
    for i, (slot, t) in enumerate(zip(slots.tolist(), new.position.tolist(), strict=True)):
        query, *token = one_of((q, *new), i)
        if slot < 0:
            results.append([x.new_zeros(x.shape) for x in (query, wide(query[..., 0]), *token[:3])])
        else:
            results.append(step(query, Tokens(*token), slot, t))
    o, lse, k, v, gates = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    return o, lse, k, v, gates


def step_torch(q: Tensor, new: Tokens, slots: Tensor, cache: ExactCache, c: DecodeConstants) -> DecodeTensors:
    """`exact_step` in torch."""
    _, hold, window = cache.sizes

    def step(q: Tensor, new: Tokens, slot: int, t: int) -> DecodeTensors:
        own = ExactCache(*one_of(cache, slot))
        evicted = slide_window(own, new, t)
        attended = attend_cached(q, own, t, c)
        if hold and (t + 1) % window == 0:
            _reselect(ExactCache(*(x[0] for x in own)), t + 1)
        return *attended, *evicted

    return step_each(step, q, new, slots)
