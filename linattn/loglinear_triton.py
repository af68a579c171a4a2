"""Launches log-linear attention's kernels: three forward and four backward, whatever the lengths and levels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import on_card, operator
from .loglinear_carry import read, running_sum, write
from .loglinear_gradients import decay_gradients_kernel, gradients_kernel
from .loglinear_layout import Sequences
from .loglinear_nodes import GROUP, merge_kernel, node_gradients_kernel, nodes_kernel
from .loglinear_outputs import outputs_kernel
from .loglinear_plan import Plan, fitted, plan_for
from .loglinear_state import Sums
from .ops_arguments import sum_heads
from .ops_card import padded
from .ops_chunks import cdiv

_MERGE_WIDTH = 1024
_DECAY_CHUNKS = 32


def _sequences(q: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None) -> Sequences:
    number = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return Sequences(number, q.shape[0] * q.shape[1], None if cu_seqlens is None else cu_seqlens.contiguous(), starts)


def _where(sequences: Sequences) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The arguments by which a program finds its sequence."""
    return sequences.cu_seqlens, sequences.starts, sequences.number, sequences.longest


def _count_partials(plan: Plan, sequences: Sequences) -> int:
    """How many nodes before its own group a chunk can read."""
    chunks = plan.chunking.most(Sequences(1, sequences.longest, None, sequences.starts))
    return ((chunks - 1) // GROUP).bit_length() + (sequences.starts is not None)


def _new_nodes(q: Tensor, plan: Plan, rows: int) -> tuple[Tensor, Tensor]:
    # A node sums many tokens, and can outgrow float16.
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    shape = rows, plan.sizes.H
    return q.new_empty((*shape, plan.sizes.NODE), dtype=dtype), q.new_empty(shape, dtype=torch.float32)


def _merge(nodes: Tensor, totals: Tensor, plan: Plan, sequences: Sequences, gradient: bool) -> None:
    if partials := _count_partials(plan, sequences):
        sizes, rows, groups = plan.sizes, plan.chunking.most(sequences), plan.chunking.most(sequences, GROUP)
        slices = cdiv(sizes.K * (sizes.V + sizes.MASS), _MERGE_WIDTH)
        merge_kernel[(groups * sizes.H * slices,)](
            nodes, totals, *_where(sequences), rows, partials, gradient, _MERGE_WIDTH, sizes, num_stages=1
        )


def _forward_buffers(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None,
    scale: float, block: int, with_mass: bool,
) -> list[Tensor]:  # fmt: skip
    """o, the running sums of g, the nodes, their log decays and, if wanted, the mass."""
    plan, sequences = plan_for(q, k, v, scales, block, with_mass), _sequences(q, cu_seqlens, starts)
    rows = plan.chunking.most(sequences)
    # Decays are differences of these sums, which in float32 would be less exact than float32 inputs deserve.
    wide = torch.float64 if q.dtype == torch.float32 else torch.float32
    return [
        q.new_empty((*scales.shape[:3], v.shape[3])),
        q.new_empty((rows, plan.sizes.H, plan.sizes.C), dtype=wide),
        *_new_nodes(q, plan, rows + plan.chunking.most(sequences, GROUP)),
        *([q.new_empty(scales.shape[:3], dtype=torch.float32)] if with_mass else []),
    ]


def _loglinear_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None,
    scale: float, block: int, with_mass: bool,
) -> list[Tensor]:  # fmt: skip
    q, k, v, g, scales = (x.contiguous() for x in (q, k, v, g, scales))
    buffers = _forward_buffers(q, k, v, g, scales, cu_seqlens, starts, scale, block, with_mass)
    (o, gone, nodes, totals), mass = buffers[:4], buffers[4] if with_mass else None
    plan, sequences = plan_for(q, k, v, scales, block, with_mass), _sequences(q, cu_seqlens, starts)
    sizes, where, rows = plan.sizes, _where(sequences), gone.shape[0]
    with on_card(q):
        tile = plan.tiles.nodes
        (bk, key_tiles), (bv, value_tiles) = fitted(sizes.K, tile.outer), fitted(sizes.V, tile.inner)
        nodes_kernel[((nodes.shape[0] - rows) * sizes.H * key_tiles * value_tiles,)](
            k, v, g, gone, nodes, totals, *where, rows, bk, bv, sizes, **tile.options
        )
        _merge(nodes, totals, plan, sequences, gradient=False)
        tile = plan.tiles.outputs
        (bk, _), (bv, value_tiles) = fitted(sizes.K, tile.inner), fitted(sizes.V, tile.outer)
        outputs_kernel[(rows * sizes.HO * value_tiles,)](
            q, k, v, scales, gone, nodes, totals, o, mass, scale, *where, bk, bv, sizes, **tile.options
        )
    return buffers


def _node_gradients(
    q: Tensor,
    scales: Tensor,
    do: Tensor,
    dmass: Tensor | None,
    gone: Tensor,
    scale: float,
    plan: Plan,
    sequences: Sequences,
) -> tuple[Tensor, Tensor]:
    sizes, tile, rows = plan.sizes, plan.tiles.node_gradients, gone.shape[0]
    groups, partials = plan.chunking.most(sequences, GROUP), _count_partials(plan, sequences)
    dnodes, totals = _new_nodes(q, plan, rows + groups * partials)
    (bk, key_tiles), (bv, value_tiles) = fitted(sizes.K, tile.outer), fitted(sizes.V, tile.inner)
    node_gradients_kernel[(groups * sizes.H * (GROUP - 1 + partials) * key_tiles * value_tiles,)](
        q, scales, do, dmass, gone, dnodes, totals, scale, *_where(sequences), rows, partials, bk, bv, sizes,
        **tile.options,
    )  # fmt: skip
    _merge(dnodes, totals, plan, sequences, gradient=True)
    return dnodes, totals


def _loglinear_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None,
    gone: Tensor, nodes: Tensor, totals: Tensor, do: Tensor, dmass: Tensor | None, scale: float, block: int,
) -> list[Tensor]:  # fmt: skip
    q, k, v, scales, do = (x.contiguous() for x in (q, k, v, scales, do))
    dmass = None if dmass is None else dmass.contiguous()
    plan, sequences = plan_for(q, k, v, scales, block, dmass is not None), _sequences(q, cu_seqlens, starts)
    sizes, tile, where, rows = plan.sizes, plan.tiles.gradients, _where(sequences), gone.shape[0]
    (bk, key_tiles), (bv, value_tiles) = fitted(sizes.K, tile.outer), fitted(sizes.V, tile.outer)
    inner = fitted(sizes.K, tile.inner)[0], fitted(sizes.V, tile.inner)[0]
    with on_card(q):
        dnodes, dnode_totals = _node_gradients(q, scales, do, dmass, gone, scale, plan, sequences)
        dq, dk, dv = (
            q.new_empty((*scales.shape[:3], sizes.K)),
            q.new_empty((*g.shape, sizes.K)),
            q.new_empty((*g.shape, sizes.V)),
        )
        dg = g.new_empty(g.shape)
        dscales = (
            scales.new_empty(scales.shape) if key_tiles == 1 else totals.new_empty((*dq.shape[:3], key_tiles, sizes.L))
        )
        records = totals.new_empty((rows, sizes.H, (sizes.HO // sizes.H + 1) * key_tiles, sizes.C + 32))
        gradients_kernel[(rows * sizes.H * (records.shape[2] + value_tiles),)](
            q, k, v, scales, do, dmass, gone, nodes, totals, dnodes, dnode_totals, dq, dk, dv, dscales, records, scale,
            *where, bk, bv, *inner, padded(sizes.L), sizes, **tile.options,
        )  # fmt: skip
        decay_gradients_kernel[(plan.chunking.most(sequences, _DECAY_CHUNKS) * sizes.H,)](
            records, dg, *where, _DECAY_CHUNKS, key_tiles, sizes, num_stages=1
        )
    dscales = dscales if key_tiles == 1 else dscales.sum(3).to(scales.dtype)
    return [sum_heads(dq, sizes.HQ), sum_heads(dk, sizes.HK), sum_heads(dv, sizes.HV), dg, dscales]


_forward_operator = operator()(_loglinear_forward)
_forward_operator.register_fake(_forward_buffers)
_backward_operator = operator()(_loglinear_backward)
_backward_operator.register_fake(lambda *arguments: [x.new_empty(x.shape) for x in arguments[:5]])


class _Attend(torch.autograd.Function):
    """Goes through the operators only under torch.compile: their dispatch costs as much as a launch."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, cu_seqlens: Tensor | None,
        starts: Tensor | None, scale: float, block: int, with_mass: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        launch = _forward_operator if torch.compiler.is_compiling() else _loglinear_forward
        o, gone, nodes, totals, *mass = launch(q, k, v, g, scales, cu_seqlens, starts, scale, block, with_mass)
        ctx.save_for_backward(q, k, v, g, scales, cu_seqlens, starts, gone, nodes, totals)
        ctx.scale, ctx.block = scale, block
        return o, mass[0] if with_mass else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, dmass: Tensor | None) -> tuple[Tensor | None, ...]:
        launch = _backward_operator if torch.compiler.is_compiling() else _loglinear_backward
        return *launch(*ctx.saved_tensors, do, dmass, ctx.scale, ctx.block), None, None, None, None, None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scales: Tensor,
    sequences: Sequences,
    scale: float,
    block: int,
    mass: bool,
) -> tuple[Tensor, Tensor | None]:
    outputs: tuple[Tensor, Tensor | None]
    outputs = _Attend.apply(q, k, v, g, scales, sequences.cu_seqlens, sequences.starts, scale, block, mass)
    return outputs


TRITON_SUMS = Sums(attend, running_sum, read, write)
