"""The exact part: softmax over the sinks, the window and the held tokens."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .backend import apply, use_triton
from .batch import Batch
from .exact_layout import Layout
from .exact_torch import attend_torch
from .exact_view import UNLIMITED, View
from .held import choose_held
from .rotary import rotate
from .spec import Rotation
from .tokens import Tokens, join_rows, pick


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, view: View, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        from .exact_kernels import launch_forward

        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        o, lse = launch_forward(q, k, v, view, scale, softcap)
        ctx.save_for_backward(q, k, v, o, lse, *view[:-2])
        ctx.constants = view.window, view.paired, scale, softcap
        return o, lse

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        from .exact_gradient_kernels import launch_backward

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
    result: tuple[Tensor, Tensor] = apply(_Attend, q, k, v, view, scale, softcap)
    return result


def view_of(layout: Layout, held: Tensor, position: Tensor, reach: int | None, triton: bool) -> View:
    """Every block's keys, given its `held` rows [blocks, H, hold] and each row's `position` [R, H]."""
    if triton:
        from .exact_view_kernels import launch_view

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
    layout = Layout.of(batch, window, sinks, hold)
    held = choose_held(priority.flatten(0, 1), layout, triton)
    view = view_of(layout, held, batch.positions[:, None].expand(-1, heads), reach, triton)
    scale = size**-0.5 if scale is None else scale
    o, lse = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), view, scale, softcap, triton)
    return o.view(q.shape), lse.view(q.shape[:3])
