"""The exact part in plain torch, a few blocks at a time: linear in time and memory.

Chooses the held tokens of every block, as a scan: the best of the last held set and the last block.

The table of tokens that a pass attends to, and its way out of a Memory and back in.

The exact part's decoding step in plain torch.

It takes one row at a time, with its position on the host: slices of a slot then stand in for gathered copies, and a
CPU spends most of a step on the number of calls.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.common.backend import apply, wide
from linconvert.linattn.exact.types import NOBODY, BlockTables, Constants, Stepped, Stored, Tokens, View
from linconvert.linattn.memory import Memory
from linconvert.linattn.rotary.eager import cos_sin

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


def rank(priority: Tensor, order: Tensor) -> Tensor:
    """An int64 that sorts by float32 `priority` and then by `order`, which is its low half and at least 0."""
    bits = priority.float().view(torch.int32)
    return torch.add(order, (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long(), alpha=2**32)


def scan_held(first: Tensor, candidates: Tensor, layout: BlockTables) -> Tensor:
    blocks = len(candidates)
    # Sequences that have run out of blocks write to a spare one.
    held = first.new_full((blocks + 1, *first.shape[1:]), NOBODY)
    best, block, end = first, layout.block_offsets[:-1], layout.block_offsets[1:]
    held[block] = best
    for _ in range(layout.most_blocks - 1):
        block = block + 1
        best = torch.cat([best, candidates[block.clamp_max(blocks - 1)]], -1).topk(layout.hold).values
        held[torch.where(block < end, block, blocks)] = best
    return held[:blocks]


def pick(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows[n, h, i], h]: [N, H, I, ...] from a table [R, H, ...]. Where a row is -1 the result is arbitrary."""
    heads = torch.arange(table.shape[1], device=table.device)
    return table[rows, heads[:, None]]


def join_rows(sinks: Tensor, held: Tensor, near: Tensor) -> Tensor:
    """[N, H, sinks + hold + near] from rows that all heads share and each head's own held rows [N, H, hold]."""
    shared = (rows[:, None].expand(-1, held.shape[1], -1) for rows in (sinks, near))
    return torch.cat([next(shared), held, next(shared)], -1)


def recall(memory: Memory, slots: Tensor, layout: BlockTables, new: Tokens) -> Tokens:
    """The tokens that `slots` remember, followed by the `new` ones."""
    sinks, hold, window = layout.sinks, layout.hold, layout.window
    unused = (layout.held_before < 0)[:, None]
    held_position, by_age = memory.position[slots].masked_fill(unused, torch.iinfo(torch.int32).max).sort()
    first = torch.arange(sinks, device=slots.device).expand(len(slots), -1)
    position = join_rows(first, held_position, layout.window_before)
    entry = join_rows(first, sinks + by_age, sinks + hold + layout.window_before % window)
    slot, head = slots[:, None, None], torch.arange(entry.shape[1], device=slots.device)[:, None]

    def read(stored: Tensor) -> Tensor:
        # A tensor that covers fewer entries covers the last ones. The rows before those are never looked at.
        return stored[slot, head, (entry - layout.capacity + stored.shape[2]).clamp_min(0)]

    priority = read(memory.priority) if hold else torch.zeros_like(position, dtype=torch.float32)
    old = (read(memory.keys), read(memory.values), read(memory.gates), priority, position)
    return Tokens(*(torch.cat([a.transpose(1, 2).flatten(0, 1).to(b.dtype), b]) for a, b in zip(old, new, strict=True)))


@lru_cache(maxsize=8)
def turns(steps: tuple[int, ...], gain: float, size: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A table [count, 2, D] of each distance's cos and sin, and the matrix [D, 2 D] that spreads a query over both.

    Then q R(distance) k = (q @ spread) . (table[distance] * k), which needs one pass over the keys.
    """
    n, phases = len(steps), torch.tensor(steps, dtype=torch.int32, device=device)
    same = torch.eye(size, dtype=torch.float32, device=device)
    table = same.new_zeros(count, 2, size)
    table[:, 0] = 1
    table[..., : 2 * n] = torch.stack(cos_sin(torch.arange(count, device=device), phases, gain**2), 1).repeat(1, 1, 2)
    return table.flatten(1), torch.cat([same, -same[:, n : 2 * n], same[:, :n], same[:, 2 * n :]], 1)


@lru_cache(maxsize=64)
def fixed_positions(t: int, heads: int, sinks: int, window: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions [H, n] in the entries for sinks and window once token t is written. All layers ask for the same."""
    entry = torch.arange(max(sinks, window), dtype=torch.int32, device=device).expand(heads, -1)
    return entry[:, :sinks], t - (t - entry[:, :window]) % window


def _slide(slot: Stored, new: list[Tensor], t: int) -> list[Tensor]:
    """Puts token t in the window, and returns the key, value and gates that it displaces."""
    sinks, hold, window = slot.sizes
    ring, leaving = t % window, []
    for table, token, entry in zip(slot, new, (sinks + hold + ring, sinks + hold + ring, ring), strict=False):
        place = table.select(1, entry)
        leaving.append(place.to(token.dtype, copy=True) if t >= window else torch.zeros_like(token))
        place.copy_(token)
    if hold:
        slot.priority.select(1, hold + ring).copy_(new[3])
    if t < sinks:
        slot.keys[:, t], slot.values[:, t] = new[:2]
    return leaving


def _stored_scores(q: Tensor, keys: Tensor, distance: Tensor, window: int, c: Constants) -> Tensor:
    """[H, G, C]: q [H, G, D] times keys [H, C, D] that are turned back by `distance` [H, C]."""
    if not c.steps.numel():
        return torch.bmm(q, keys.mT)
    table, spread = turns(tuple(c.steps.tolist()), c.gain, q.shape[-1], c.max_age + window, q.device)
    turned = torch.embedding(table, distance).to(q.dtype)
    turned.view(*distance.shape, 2, -1).mul_(keys.unsqueeze(2))
    return torch.bmm(q @ spread.to(q.dtype), turned.mT)


def _attend_stored(q: Tensor, slot: Stored, t: int, c: Constants) -> list[Tensor]:
    """The output [H, G, D] and log-sum-exp [H, G] of the scaled query q [H, G, D] at position t."""
    (sinks, hold, window), values = slot.sizes, slot.values
    far, start = sinks + hold, t - t % window
    first, near = fixed_positions(t, len(q), sinks, window, q.device)
    position = torch.cat([first, slot.position, near], 1)
    hidden = position > t - window
    hidden[:, far:] = False
    if t >= c.reach:
        hidden |= position <= t - c.reach
    if start < max(far, window):  # Entries that are not yet in use may hold anything.
        hidden[:, start:far], hidden[:, far + t + 1 :] = True, True
        values = values.masked_fill(hidden.unsqueeze(-1), 0)
    scores = _stored_scores(q, wide(slot.keys), t - position.clamp_(start - c.max_age, t), window, c)
    if c.softcap:
        scores = c.softcap * torch.tanh(scores / c.softcap)
    weights = scores.masked_fill_(hidden.unsqueeze(1), -torch.inf).softmax(-1)
    return [torch.bmm(weights, wide(values)), scores.amax(-1).sub_(weights.amax(-1).log_())]


def renew(slot: Stored, length: int) -> None:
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


def step_torch(q: Tensor, new: Tokens, slots: Tensor, stored: Stored, constants: Constants) -> Stepped:
    """See `step.exact_step`."""
    (_, hold, window), rows = stored.sizes, []
    grouped = (wide(q) * constants.scale).view(len(q), new.keys.shape[1], -1, q.shape[-1])
    for row, (place, t) in enumerate(zip(slots.tolist(), new.position.tolist(), strict=True)):
        query, token = grouped[row], [x[row] for x in new[:4]]
        if place < 0:
            rows.append([torch.zeros_like(x) for x in (query, query[..., 0], *token[:3])])
            continue
        slot = Stored(*(x[place] for x in stored))
        leaving = _slide(slot, token, t)
        rows.append(_attend_stored(query, slot, t, constants) + leaving)
        if hold and (t + 1) % window == 0:
            renew(slot, t + 1)
    o, lse, k, v, gates = map(torch.stack, zip(*rows, strict=True))
    return o.view(q.shape).to(q.dtype), lse.view(q.shape[:2]), k, v, gates
