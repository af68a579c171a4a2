"""The exact part's decoding step in plain torch. Unlike the kernel, it reads positions on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from .held import rank
from .mixer_parts import wide
from .rotary import cos_sin, turn
from .tokens import Tokens

Stepped = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Stored(NamedTuple):
    """The exact part's tensors of a `Memory`."""

    keys: Tensor
    values: Tensor
    gates: Tensor
    priority: Tensor
    position: Tensor

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Sinks, hold and window."""
        hold, window = self.position.shape[2], self.gates.shape[2]
        return self.keys.shape[2] - hold - window, hold, window


class Constants(NamedTuple):
    steps: Tensor
    gain: float
    scale: float
    softcap: float
    reach: int
    max_age: int


def _slide(new: Tokens, slots: Tensor, stored: Stored) -> list[Tensor]:
    """Puts the new tokens in the window, and returns the keys, values and gates that they displace."""
    sinks, hold, window = stored.sizes
    ring, absent = new.position % window, (new.position < window)[:, None, None]
    entry = ring + (sinks + hold)
    leaving = []
    for table, token, at in zip(stored[:3], new[:3], (entry, entry, ring), strict=True):
        leaving.append(table[slots, :, at].masked_fill_(absent, 0).to(token.dtype))
        table[slots, :, at] = token.to(table.dtype)
    if hold:
        stored.priority[slots, :, hold + ring] = new.priority
    return leaving


def _distances(t: Tensor, held: Tensor, sizes: tuple[int, int, int], c: Constants) -> tuple[Tensor, Tensor]:
    """For queries at t [N, 1, 1]: how far back each entry is rotated, and whether it is hidden. Both are [N, H, C]."""
    sinks, hold, window = sizes
    entry, start = torch.arange(sinks + hold + window, device=t.device), t - t % window
    far = torch.cat([entry[:sinks].expand(*held.shape[:2], -1), held], -1)
    near = ((t - entry[:window]) % window).expand(*held.shape[:2], -1)
    far_hidden = (far > t - window) | (entry[: sinks + hold] >= start.clamp_min(sinks)) | (far <= t - c.reach)
    hidden = torch.cat([far_hidden, near > t.clamp_max(c.reach - 1)], -1)
    return torch.cat([t - torch.maximum(far, start - c.max_age), near], -1), hidden


def _attend(q: Tensor, keys: Tensor, values: Tensor, distance: Tensor, hidden: Tensor, c: Constants) -> list[Tensor]:
    grouped = wide(q).unflatten(1, (keys.shape[1], -1)) * c.scale
    keys = turn(wide(keys), *cos_sin(-distance, c.steps, c.gain**2)) if len(c.steps) else wide(keys)
    scores = grouped @ keys.mT
    if c.softcap:
        scores = c.softcap * torch.tanh(scores / c.softcap)
    scores.masked_fill_(hidden.unsqueeze(2), -torch.inf)
    return [(scores.softmax(-1) @ wide(values)).flatten(1, 2).to(q.dtype), scores.logsumexp(-1).flatten(1)]


def _renew(slot: Stored, length: int) -> None:
    """Makes the held tokens of one slot the best of themselves and of the block that ends at `length`."""
    sinks, hold, window = slot.keys.shape[1] - slot.priority.shape[1], slot.position.shape[1], slot.gates.shape[1]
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
    rows = list(zip(slots.tolist(), new.position.tolist(), strict=True))
    if any(slot < 0 for slot, _ in rows):
        used = slots >= 0
        parts = step_torch(q[used], Tokens(*(x[used] for x in new)), slots[used], stored, constants)
        o, lse, k, v, gates = (x.new_zeros(len(slots), *x.shape[1:]).index_put_((used,), x) for x in parts)
        return o, lse, k, v, gates

    sinks, hold, window = stored.sizes
    k, v, gates = _slide(new, slots, stored)
    for row, (slot, t) in enumerate(rows):
        if t < sinks:
            stored.keys[slot, :, t], stored.values[slot, :, t] = new.keys[row], new.values[row]

    whole = [slot for slot, _ in rows] == list(range(len(stored.keys)))
    keys, values, held = (x if whole else x[slots] for x in (stored.keys, stored.values, stored.position))
    distance, hidden = _distances(new.position[:, None, None], held, stored.sizes, constants)
    if any(t < sinks + hold + window for _, t in rows):  # An entry that is not yet in use may hold NaN.
        values = values.masked_fill(hidden.unsqueeze(-1), 0)
    o, lse = _attend(q, keys, values, distance, hidden, constants)

    for slot, t in rows:
        if hold and (t + 1) % window == 0:
            _renew(Stored(*(x[slot] for x in stored)), t + 1)
    return o, lse, k.contiguous(), v.contiguous(), gates.contiguous()
