"""Launches log-linear attention's kernels: three forward and four backward, whatever the lengths and levels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from linconvert.linattn.common.backend import apply, on_device, torch_operator
from linconvert.linattn.common.checks import sum_heads
from linconvert.linattn.loglinear.kernels.backward import (
    decay_gradients_kernel,
    gradients_kernel,
    node_gradients_kernel,
)
from linconvert.linattn.loglinear.kernels.config import BufferSizes, LaunchPlan, LogLinearProblem, Sizes, plan_launches
from linconvert.linattn.loglinear.kernels.forward import (
    final_state_kernel,
    merge_nodes_kernel,
    nodes_kernel,
    outputs_kernel,
)
from linconvert.linattn.loglinear.kernels.state import cumsum_triton, read_triton, write_triton
from linconvert.linattn.loglinear.types import LogLinearOps, LogLinearState, Sequences


def _node_dtype(q: Tensor) -> torch.dtype:
    # A node sums many tokens, and can outgrow float16.
    return torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32


def _new_nodes(q: Tensor, rows: int, sizes: Sizes) -> tuple[Tensor, Tensor]:
    nodes = q.new_empty((rows, sizes.H, sizes.NODE), dtype=_node_dtype(q))
    return nodes, q.new_empty((rows, sizes.H), dtype=torch.float32)


def _forward_buffers(q: Tensor, plan: BufferSizes) -> list[Tensor]:
    """o, the cumulative sums of g, the nodes, their log decays and, if wanted, the denominator."""
    sizes, shape = plan.sizes, (q.shape[0], plan.length, plan.sizes.HO)
    # Decays are differences of these sums, which in float32 would be less exact than float32 inputs deserve.
    wide = torch.float64 if q.dtype == torch.float32 else torch.float32
    return [
        q.new_empty((*shape, sizes.V)),
        q.new_empty((plan.rows, sizes.H, sizes.C), dtype=wide),
        *_new_nodes(q, plan.rows + plan.groups, sizes),
        *([q.new_empty(shape, dtype=torch.float32)] if sizes.NORMALIZER else []),
    ]


def _as_nodes(state: LogLinearState, q: Tensor, sizes: Sizes) -> Tensor:
    nodes, matrix = q.new_empty((*state.levels.shape[:3], sizes.NODE), dtype=_node_dtype(q)), sizes.K * sizes.V
    nodes[..., :matrix] = state.levels.flatten(3)
    if state.mass is not None:
        nodes[..., matrix : matrix + sizes.K] = state.mass
    return nodes


def _launch_loglinear_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, initial: Tensor | None,
    where: tuple[Tensor | None, Tensor | None], scale: float, plan: LaunchPlan,
) -> list[Tensor]:  # fmt: skip
    q, k, v, g, scales = q.contiguous(), k.contiguous(), v.contiguous(), g.contiguous(), scales.contiguous()
    buffers = _forward_buffers(q, plan)
    (o, g_cumsum, nodes, totals), denom = buffers[:4], buffers[4] if plan.sizes.NORMALIZER else None
    with on_device(q):
        plan.nodes(nodes_kernel, k, v, g, g_cumsum, nodes, totals, *where)
        plan.merge(merge_nodes_kernel, nodes, totals, *where)
        plan.outputs(outputs_kernel, q, k, v, scales, g_cumsum, nodes, totals, initial, o, denom, scale, *where)
    return buffers


def _fake_loglinear_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None,
    scale: float, block: int, with_z: bool,
) -> list[Tensor]:  # fmt: skip
    return _forward_buffers(q, BufferSizes(LogLinearProblem.of(q, k, v, scales, cu_seqlens, starts, block, with_z)))


@torch_operator(_fake_loglinear_forward)
def _loglinear_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None,
    scale: float, block: int, with_z: bool,
) -> list[Tensor]:  # fmt: skip
    where = None if cu_seqlens is None else cu_seqlens.contiguous(), starts
    plan = plan_launches(LogLinearProblem.of(q, k, v, scales, *where, block, with_z))
    return _launch_loglinear_forward(q, k, v, g, scales, None, where, scale, plan)


def loglinear_inference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, sequences: Sequences, scale: float, block: int,
    with_z: bool, state: LogLinearState | None, with_state: bool,
) -> tuple[Tensor, Tensor | None, LogLinearState | None]:  # fmt: skip
    """A whole call with states but without gradients. It adds at most three launches, where `Continuation` adds 70."""
    where = None if sequences.cu_seqlens is None else sequences.cu_seqlens.contiguous(), sequences.starts
    plan = plan_launches(LogLinearProblem.of(q, k, v, scales, *where, block, with_z))
    k, v, sizes = k.contiguous(), v.contiguous(), plan.sizes
    initial = None if state is None else _as_nodes(state, q, sizes)
    o, g_cumsum, nodes, totals, *denom = _launch_loglinear_forward(q, k, v, g, scales, initial, where, scale, plan)
    final = None
    if with_state:
        old = [None if x is None else x.contiguous() for x in ((state.levels, state.mass) if state else (None, None))]
        shape = sequences.number, sizes.H, sizes.L, sizes.K
        new = totals.new_empty((*shape, sizes.V)), totals.new_empty(shape) if with_z else None
        final = LogLinearState(new[0], torch.empty(shape[0], dtype=torch.int64, device=q.device), new[1])
        with on_device(q):
            plan.final_state(final_state_kernel, k, v, g_cumsum, nodes, totals, *old, *new, final.position, *where)
    return o, denom[0] if with_z else None, final


@torch_operator(lambda *arguments: [x.new_empty(x.shape) for x in arguments[:5]])
def _loglinear_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None,
    g_cumsum: Tensor, nodes: Tensor, totals: Tensor, do: Tensor, d_denom: Tensor | None, scale: float, block: int,
) -> list[Tensor]:  # fmt: skip
    q, k, v, scales, do = q.contiguous(), k.contiguous(), v.contiguous(), scales.contiguous(), do.contiguous()
    d_denom = None if d_denom is None else d_denom.contiguous()
    where = None if cu_seqlens is None else cu_seqlens.contiguous(), starts
    plan = plan_launches(LogLinearProblem.of(q, k, v, scales, *where, block, d_denom is not None))
    sizes, split, tokens = plan.sizes, plan.key_tiles > 1, (q.shape[0], plan.length)
    with on_device(q):
        dnodes = _new_nodes(q, plan.rows + plan.groups * plan.partials, sizes)
        plan.node_gradients(node_gradients_kernel, q, scales, do, d_denom, g_cumsum, *dnodes, scale, *where)
        plan.merge_gradients(merge_nodes_kernel, *dnodes, *where)

        dq, dg = q.new_empty((*tokens, sizes.HO, sizes.K)), g.new_empty((*tokens, sizes.H))
        dk, dv = q.new_empty((*tokens, sizes.H, sizes.K)), q.new_empty((*tokens, sizes.H, sizes.V))
        dscales = (totals if split else scales).new_empty((*tokens, sizes.HO, plan.key_tiles * sizes.L))
        dg_partials = totals.new_empty((plan.rows, sizes.H, plan.partials_per_chunk, sizes.C + 32))
        read = q, k, v, scales, do, d_denom, g_cumsum, nodes, totals, *dnodes
        plan.gradients(gradients_kernel, *read, dq, dk, dv, dscales, dg_partials, scale, *where)
        plan.decay_gradients(decay_gradients_kernel, dg_partials, dg, *where)
    if split:
        dscales = dscales.unflatten(3, (-1, sizes.L)).sum(3).to(scales.dtype)
    return [sum_heads(dq, sizes.HQ), sum_heads(dk, sizes.HK), sum_heads(dv, sizes.HV), dg, dscales]


class _LogLinearAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None,
        starts: Tensor | None, scale: float, block: int, with_z: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        o, g_cumsum, nodes, totals, *denom = _loglinear_forward(
            q, k, v, g, scales, cu_seqlens, starts, scale, block, with_z
        )
        ctx.save_for_backward(q, k, v, g, scales, cu_seqlens, starts, g_cumsum, nodes, totals)
        ctx.scale, ctx.block = scale, block
        return o, denom[0] if with_z else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, d_denom: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments: tuple[Any, ...] = (*ctx.saved_tensors, do, d_denom, ctx.scale, ctx.block)
        return *_loglinear_backward(*arguments), None, None, None, None, None


def loglinear_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scales: Tensor,
    sequences: Sequences,
    scale: float,
    block: int,
    with_z: bool,
) -> tuple[Tensor, Tensor | None]:
    o, denom = apply(
        _LogLinearAttention, q, k, v, g, scales, sequences.cu_seqlens, sequences.starts, scale, block, with_z
    )
    return o, denom


TRITON_OPS = LogLinearOps(loglinear_triton, cumsum_triton, read_triton, write_triton)
