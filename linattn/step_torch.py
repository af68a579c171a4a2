"""The exact part's decoding step in plain torch.

It takes one row at a time, with its position on the host: slices of a slot then stand in for gathered copies, and a
CPU spends most of a step on the number of calls.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .held import rank
from .mixer_parts import wide
from .rotary import cos_sin
from .tokens import Tokens

Stepped = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Stored(NamedTuple):
    """The exact part's tensors of a `Memory`, or of one of its slots."""

    keys: Tensor
    values: Tensor
    gates: Tensor
    priority: Tensor
    position: Tensor

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Sinks, hold and window."""
        hold, window = self.position.shape[-1], self.gates.shape[-2]
        return self.keys.shape[-2] - hold - window, hold, window


class Constants(NamedTuple):
    steps: Tensor
    gain: float
    scale: float
    softcap: float
    reach: int
    max_age: int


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


def _scores(q: Tensor, keys: Tensor, distance: Tensor, window: int, c: Constants) -> Tensor:
    """[H, G, C]: q [H, G, D] times keys [H, C, D] that are turned back by `distance` [H, C]."""
    if not c.steps.numel():
        return torch.bmm(q, keys.mT)
    table, spread = turns(tuple(c.steps.tolist()), c.gain, q.shape[-1], c.max_age + window, q.device)
    turned = torch.embedding(table, distance).to(q.dtype)
    turned.view(*distance.shape, 2, -1).mul_(keys.unsqueeze(2))
    return torch.bmm(q @ spread.to(q.dtype), turned.mT)


def _attend(q: Tensor, slot: Stored, t: int, c: Constants) -> list[Tensor]:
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
    scores = _scores(q, wide(slot.keys), t - position.clamp_(start - c.max_age, t), window, c)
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
        rows.append(_attend(query, slot, t, constants) + leaving)
        if hold and (t + 1) % window == 0:
            renew(slot, t + 1)
    o, lse, k, v, gates = map(torch.stack, zip(*rows, strict=True))
    return o.view(q.shape).to(q.dtype), lse.view(q.shape[:2]), k, v, gates
