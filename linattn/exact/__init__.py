"""The exact part: softmax over the sinks, the window and the held tokens.

The exact part for one token of each slot: slide the window, attend, and renew the held tokens.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import HAS_TRITON, apply, operator, use_triton
from linconvert.linattn.exact.eager import attend_torch, join_rows, pick, rank, scan_held, step_torch
from linconvert.linattn.exact.types import (
    LARGEST_SORT,
    NOBODY,
    UNLIMITED,
    BlockTables,
    Constants,
    Stepped,
    Stored,
    Tokens,
    View,
)
from linconvert.linattn.memory import Memory
from linconvert.linattn.rotary import rotate
from linconvert.linattn.rotary.eager import phase_steps
from linconvert.linattn.spec import Layer, Rotation, Spec

if HAS_TRITON:
    from linconvert.linattn.exact.kernels.backward import launch_backward
    from linconvert.linattn.exact.kernels.cache import launch_leaving, launch_remember
    from linconvert.linattn.exact.kernels.decode import launch_step
    from linconvert.linattn.exact.kernels.forward import launch_forward
    from linconvert.linattn.exact.kernels.select import launch_scan, launch_view


class _ExactAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, view: View, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        o, lse = launch_forward(q, k, v, view, scale, softcap)
        ctx.save_for_backward(q, k, v, o, lse, *view[:-2])
        ctx.constants = view.window, view.paired, scale, softcap
        return o, lse

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, o, lse, *tables = ctx.saved_tensors
        window, paired, scale, softcap = ctx.constants
        view = View._make([*tables, window, paired])
        return *launch_backward(q, k, v, o, lse, do, dlse, view, scale, softcap), None, None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, view: View, scale: float, softcap: float | None, triton: bool
) -> tuple[Tensor, Tensor]:
    """Attention of q [T, Hq, D] to the rows of k, v [R, H, D] in `view`: the output, and its log-sum-exp [T, Hq]."""
    if not triton:
        return attend_torch(q, k, v, view, scale, softcap)
    result: tuple[Tensor, Tensor] = apply(_ExactAttention, q, k, v, view, scale, softcap)
    return result


def view_of(layout: BlockTables, held: Tensor, position: Tensor, reach: int | None, triton: bool) -> View:
    """Every block's keys, given its `held` rows [blocks, H, hold] and each row's `position` [R, H]."""
    if triton:
        return launch_view(layout, held, position, reach or UNLIMITED)
    rows = join_rows(layout.sink_rows, held, layout.near)
    key_position, (since, until) = pick(position, rows), layout.spans(reach or UNLIMITED)
    since = (key_position + since).masked_fill_(rows < 0, layout.window)
    counts = rows.new_zeros(*rows.shape[:2], 2, dtype=torch.int32)
    counts[..., 1].fill_(layout.sinks + layout.hold)
    return View(layout.queries, rows.int(), since.int(), (key_position + until).int(), counts, layout.window)


def bring_closer(
    tokens: Tokens, view: View, earliest: Tensor, rotation: Rotation, backend: str
) -> tuple[Tensor, Tensor, View]:
    """Gives every block its own copy of its far keys, rotated as if none stood before its position `earliest` [blocks].

    Returns the rows to append to the rotated keys and to the values, and the view that names them.
    """
    (blocks, heads, _), far = view.rows.shape, view.far
    rows = view.rows[..., :far].clamp_min(0).mT
    entry = (rows * heads + torch.arange(heads, device=rows.device)).flatten()
    keys, values, position = (
        x.flatten(0, 1).index_select(0, entry).unflatten(0, (-1, heads))
        for x in (tokens.keys, tokens.values, tokens.position)
    )
    keys = rotate(keys, torch.maximum(position.view(blocks, -1), earliest[:, None]).view(-1, heads), rotation, backend)
    copies = len(tokens.keys) + torch.arange(blocks * far, device=rows.device, dtype=torch.int32).view(blocks, 1, far)
    renamed = torch.cat([torch.where(view.rows[..., :far] < 0, -1, copies), view.rows[..., far:]], -1)
    return keys, values, view._replace(rows=renamed, paired=False)


@lru_cache(maxsize=4)
def _shared_dense(rows: int, length: int, device: torch.device, inference: bool) -> Batch:
    return Batch.dense(rows, length, device)


def _dense(rows: int, length: int, device: torch.device) -> Batch:
    """Calls of one shape share their index tables, as a model's layers do. Tables made inside a graph stay there."""
    if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return Batch.dense(rows, length, device)
    return _shared_dense(rows, length, device, torch.is_inference_mode_enabled())


def exact_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    priority: Tensor,
    *,
    window: int,
    sinks: int,
    hold: int,
    scale: float | None = None,
    softcap: float | None = None,
    reach: int | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The exact part alone, on q [B, T, Hq, D] and k, v [B, T, H, D] after RoPE, with priority [B, T, H].

    Returns the output [B, T, Hq, D] and its log-sum-exp [B, T, Hq] in float32. Both are differentiable.
    """
    rows, length, heads, size = k.shape
    if not rows * length:
        return q.clone(), q.new_empty(q.shape[:3], dtype=torch.float32)
    batch = _dense(rows, length, q.device) if cu_seqlens is None else Batch(cu_seqlens, length, length)
    triton = use_triton(backend, q.device, q.dtype)
    layout = BlockTables.of(batch, window, sinks, hold)
    held = choose_held(priority.flatten(0, 1), layout, triton)
    view = view_of(layout, held, batch.positions[:, None].expand(-1, heads), reach, triton)
    scale = size**-0.5 if scale is None else scale
    o, lse = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), view, scale, softcap, triton)
    return o.view(q.shape), lse.view(q.shape[:3])


def _exact_step(
    q: Tensor, k: Tensor, v: Tensor, new_gates: Tensor, new_priority: Tensor, positions: Tensor, slots: Tensor,
    keys: Tensor, values: Tensor, gates: Tensor, priority: Tensor, position: Tensor,
    steps: Tensor, gain: float, scale: float, softcap: float, reach: int, max_age: int, triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    new, stored = Tokens(k, v, new_gates, new_priority, positions), Stored(keys, values, gates, priority, position)
    constants = Constants(steps, gain, scale, softcap, reach, max_age)
    if triton:
        return launch_step(q, new, slots, stored, constants)
    return step_torch(q, new, slots, stored, constants)


_step_operator = operator(mutates=Stored._fields)(_exact_step)


@_step_operator.register_fake  # type: ignore[untyped-decorator]
def _(q: Tensor, k: Tensor, v: Tensor, new_gates: Tensor, *_: object) -> Stepped:
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return q.new_empty(q.shape), lse, k.new_empty(k.shape), v.new_empty(v.shape), new_gates.new_empty(new_gates.shape)


def exact_step(q: Tensor, new: Tokens, memory: Memory, slots: Tensor, spec: Spec, own: Layer, backend: str) -> Stepped:
    """The output [N, Hq, D] and log-sum-exp [N, Hq], and the key, value and gates of the token that leaves the window.

    `new.position` is [N]. Where no token leaves, those three are zero; where the slot is negative, all five are.
    """
    rotation = spec.rotations[own.rotation]
    # Dispatching an operator costs as much as a small step, and only the compiler needs it.
    step = _step_operator if torch.compiler.is_compiling() else _exact_step
    result: Stepped = step(
        q, *new, slots, memory.keys, memory.values, memory.gates, memory.priority, memory.position,
        phase_steps(rotation.frequencies, q.device), rotation.gain, own.scale, own.softcap or 0.0,
        own.reach or UNLIMITED, spec.max_age, use_triton(backend, q.device, q.dtype),
    )  # fmt: skip
    return result


@torch.no_grad()
def choose_held(priority: Tensor, layout: BlockTables, triton: bool) -> Tensor:
    """[blocks, H, hold]: the rows that each block holds, those in use first, given each row's priority [rows, H].

    Within a sequence a later row is a later position, so the later position wins a tie.
    The kernels, which take up to LARGEST_SORT held and window tokens, list the best first.
    """
    rows, heads = priority.shape
    if not layout.hold:
        return layout.near.new_empty(len(layout.near), heads, 0)
    if triton and layout.hold + layout.window <= LARGEST_SORT:
        return launch_scan(priority, layout)
    ranks = rank(priority, torch.arange(rows, device=priority.device)[:, None])
    ranks = torch.nn.functional.pad(ranks, (0, 0, 0, 1))
    ranks[-1].fill_(NOBODY)
    return scan_held(ranks[layout.held_before].mT, ranks[layout.candidates].mT, layout).int().long()


def remember(memory: Memory, slots: Tensor, layout: BlockTables, tokens: Tokens, held: Tensor, triton: bool) -> None:
    """Writes each sequence's sinks, window and the `held` rows [blocks, H, hold] of its last block to its slot."""
    if triton:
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


def leaving(tokens: Tokens, layout: BlockTables, triton: bool) -> list[Tensor]:
    """The key, value and gates that leave the window with each new token. Where none does, the gates are 0."""
    if triton and not torch.is_grad_enabled():
        return launch_leaving(tokens, layout)
    keys, values, gates = (x.index_select(0, layout.leaving) for x in tokens[:3])
    return [keys, values, gates * layout.leaves]
