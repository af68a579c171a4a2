"""The table of tokens that a pass attends to, and its way out of a Memory and back in."""

from typing import NamedTuple

import torch
from torch import Tensor

from .exact_layout import Layout
from .memory import Memory


class Tokens(NamedTuple):
    """Each tensor is [rows, KV heads, ...], with rows in the order that `Layout` describes."""

    keys: Tensor
    """Before RoPE."""
    values: Tensor
    gates: Tensor
    priority: Tensor
    position: Tensor


def pick(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows[n, h, i], h]: [N, H, I, ...] from a table [R, H, ...]. Where a row is -1 the result is arbitrary."""
    heads = torch.arange(table.shape[1], device=table.device)
    return table[rows, heads[:, None]]


def join_rows(sinks: Tensor, held: Tensor, near: Tensor) -> Tensor:
    """[N, H, sinks + hold + near] from rows that all heads share and each head's own held rows [N, H, hold]."""
    shared = (rows[:, None].expand(-1, held.shape[1], -1) for rows in (sinks, near))
    return torch.cat([next(shared), held, next(shared)], -1)


def recall(memory: Memory, slots: Tensor, layout: Layout, new: Tokens) -> Tokens:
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


def remember(memory: Memory, slots: Tensor, layout: Layout, tokens: Tokens, held: Tensor, triton: bool) -> None:
    """Writes each sequence's sinks, window and the `held` rows [blocks, H, hold] of its last block to its slot."""
    if triton:
        from .tokens_kernels import launch_remember

        launch_remember(memory, slots, layout, tokens, held)
        return
    (sinks, ring), tokens = layout.kept_after, Tokens(*(x.detach() for x in tokens))
    held = held[layout.block_offsets[1:] - 1]
    rows = join_rows(sinks, held, ring)
    memory.keys[slots] = pick(tokens.keys, rows).to(memory.keys.dtype)
    memory.values[slots] = pick(tokens.values, rows).to(memory.values.dtype)
    memory.gates[slots] = tokens.gates[ring].transpose(1, 2).to(memory.gates.dtype)
    if layout.hold:
        memory.priority[slots] = pick(tokens.priority, rows[..., layout.sinks :]).to(memory.priority.dtype)
        memory.position[slots] = pick(tokens.position, held).int()


def leaving(tokens: Tokens, layout: Layout, triton: bool) -> list[Tensor]:
    """The key, value and gates that leave the window with each new token. Where none does, the gates are 0."""
    if triton and not torch.is_grad_enabled():
        from .tokens_kernels import launch_leaving

        return launch_leaving(tokens, layout)
    keys, values, gates = (x.index_select(0, layout.leaving) for x in tokens[:3])
    return [keys, values, gates * layout.leaves]
