"""Launches the gated delta rule's kernels, two forward and two backward, for autograd and `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from linconvert.linattn.common.backend import apply, contiguous, dot_precision, gpu_of, on_device, torch_operator
from linconvert.linattn.common.checks import Heads, sum_heads
from linconvert.linattn.common.chunks import cdiv, count_segments
from linconvert.linattn.delta.kernels.backward import delta_gradients_kernel, delta_states_kernel
from linconvert.linattn.delta.kernels.config import DeltaConfig, DeltaSizes, delta_config
from linconvert.linattn.delta.kernels.forward import delta_output_kernel, delta_solve_kernel
from linconvert.linattn.delta.kernels.tiles import KEY_FACTORS
from linconvert.linattn.delta.types import DeltaInputs


def _configure_delta(x: DeltaInputs, l2norm: bool) -> DeltaConfig:
    precision = dot_precision() if x.q.dtype == torch.float32 else "ieee"
    # Under torch.compile sizes can be symbolic, and these must be constants.
    heads, key_size, value_size = Heads(*map(int, x.heads)), int(x.q.shape[3]), int(x.v.shape[3])
    return delta_config(heads, key_size, value_size, x.q.dtype, l2norm, precision, gpu_of(x.q))


def _delta_buffers(q: Tensor, cu_seqlens: Tensor | None, with_state: bool, sizes: DeltaSizes) -> list[Tensor]:
    """o, the matrices, the factors and, if wanted, the final state."""
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    chunks = count_segments(sequences, q.shape[1], sizes.C, cu_seqlens is not None)
    return [
        q.new_empty((*q.shape[:2], sizes.HO, sizes.V)),
        q.new_empty((chunks, sizes.H, 1 + sizes.GROUP, sizes.C, sizes.C)),
        q.new_empty((chunks, sizes.H, KEY_FACTORS.value + 2 * sizes.GROUP, sizes.C), dtype=torch.float32),
        *([q.new_empty((sequences, sizes.H, sizes.K, sizes.V), dtype=torch.float32)] if with_state else []),
    ]


def _fake_delta_forward(
    tensors: Sequence[Any], cu_seqlens: Tensor | None, scale: float, l2norm: bool, with_state: bool
) -> list[Tensor]:
    x = DeltaInputs(*tensors)
    return _delta_buffers(x.q, cu_seqlens, with_state, _configure_delta(x, l2norm).sizes)


@torch_operator(_fake_delta_forward)
def _delta_forward(
    tensors: Sequence[Tensor | None], cu_seqlens: Tensor | None, scale: float, l2norm: bool, with_state: bool
) -> list[Tensor]:
    """Fills the `_delta_buffers`. `tensors` are the contiguous `DeltaInputs`."""
    x = DeltaInputs._make(tensors)
    config = _configure_delta(x, l2norm)
    sizes, tiling, length = config.sizes, config.forward, x.q.shape[1]
    sequences = x.q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    o, matrices, factors, *final = buffers = _delta_buffers(x.q, cu_seqlens, with_state, sizes)
    with on_device(o):
        delta_solve_kernel[(matrices.shape[0] * sizes.H,)](
            x.q, x.k, x.g, x.beta, matrices, factors, cu_seqlens, sequences, length, scale, sizes,
            num_warps=config.solve_warps,
        )  # fmt: skip
        delta_output_kernel[(sequences * sizes.HO * cdiv(sizes.V, tiling.values),)](
            x.q, x.k, x.v, matrices, factors, x.state, o, final[0] if final else None, cu_seqlens, length,
            tiling.values, tiling.stages, sizes, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    return buffers


@torch_operator(lambda tensors, *_: [x.new_empty(x.shape) for x in tensors if x is not None])
def _delta_backward(
    tensors: Sequence[Tensor | None], cu_seqlens: Tensor | None, matrices: Tensor, factors: Tensor, do: Tensor,
    d_final: Tensor | None, scale: float, l2norm: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the `DeltaInputs` that are present."""
    x, (do, d_final) = DeltaInputs._make(tensors), contiguous([do, d_final])
    config = _configure_delta(x, l2norm)
    sizes, (batch, length), chunks = config.sizes, x.q.shape[:2], matrices.shape[0]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    states, d_states = (do.new_empty((chunks, sizes.H, sizes.V, sizes.K)) for _ in range(2))
    u, y, dv = (do.new_empty((batch, length, sizes.H, sizes.V)) for _ in range(3))
    d_initial = None if x.state is None else x.state.new_empty(x.state.shape)
    with on_device(do):
        tiling = config.backward
        delta_states_kernel[(2 * sequences * sizes.H * cdiv(sizes.V, tiling.values),)](
            x.q, x.k, x.v, do, matrices, factors, x.state, d_final, states, d_states, u, y, d_initial, cu_seqlens,
            length, tiling.values, tiling.stages, sizes, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        dq, dk = (do.new_empty((batch, length, heads, sizes.K)) for heads in (sizes.HO, sizes.H))
        dg, d_beta, tiling = x.g.new_empty(x.g.shape), x.beta.new_empty(x.g.shape), config.gradients
        delta_gradients_kernel[(chunks * sizes.H,)](
            x.q, x.k, x.v, x.g, do, matrices, factors, states, d_states, u, y, dq, dk, dv, dg, d_beta, cu_seqlens,
            sequences, length, scale, tiling.values, sizes, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    del states, d_states, u, y
    gradients = [sum_heads(dq, sizes.HQ), sum_heads(dk, sizes.HK), sum_heads(dv, sizes.HV), dg, d_beta]
    return gradients if d_initial is None else [*gradients, d_initial]


class _DeltaAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None,
        cu_seqlens: Tensor | None, scale: float, l2norm: bool, with_state: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        o, matrices, factors, *final = _delta_forward([q, k, v, g, beta, state], cu_seqlens, scale, l2norm, with_state)
        ctx.save_for_backward(q, k, v, g, beta, state, cu_seqlens, matrices, factors)
        ctx.scale, ctx.l2norm = scale, l2norm
        return o, final[0] if with_state else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        *x, cu_seqlens, matrices, factors = ctx.saved_tensors
        dq, dk, dv, dg, d_beta, *d_initial = _delta_backward(
            x, cu_seqlens, matrices, factors, do, d_final, ctx.scale, ctx.l2norm
        )
        return dq, dk, dv, dg, d_beta, d_initial[0] if d_initial else None, None, None, None, None


def delta_triton(
    x: DeltaInputs, cu_seqlens: Tensor | None, scale: float, l2norm: bool, with_state: bool
) -> tuple[Tensor, Tensor | None]:
    """`delta_attention` on checked inputs."""
    o, state = apply(_DeltaAttention, *contiguous([*x, cu_seqlens]), scale, l2norm, with_state)
    return o, state
