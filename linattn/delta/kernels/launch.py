"""Launches the gated delta rule's kernels for autograd and `torch.compile`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from linconvert.linattn.common.backend import apply, contiguous, dot_precision, gpu_of, on_device, torch_operator
from linconvert.linattn.common.checks import Heads, sum_heads
from linconvert.linattn.common.chunks import cdiv, count_segments
from linconvert.linattn.delta.kernels.backward import delta_gradients_kernel, delta_states_kernel
from linconvert.linattn.delta.kernels.config import JOINED_VALUES, DeltaConfig, DeltaTiling, delta_config, segment_span
from linconvert.linattn.delta.kernels.forward import delta_output_kernel, delta_solve_kernel
from linconvert.linattn.delta.kernels.split import delta_gradient_sums_kernel, delta_join_kernel, delta_sums_kernel
from linconvert.linattn.delta.kernels.tiles import KEY_FACTORS
from linconvert.linattn.delta.types import DeltaInputs


class _Scans(NamedTuple):
    """How a call's sequences are scanned."""

    config: DeltaConfig
    cu_seqlens: Tensor | None
    sequences: int
    length: int
    span: int | None
    """The tokens in a segment (see split.py), or None if each sequence is one."""
    processors: int

    @classmethod
    def of(cls, x: DeltaInputs, cu_seqlens: Tensor | None, l2norm: bool) -> "_Scans":
        precision, gpu = dot_precision() if x.q.dtype == torch.float32 else "ieee", gpu_of(x.q)
        # Under torch.compile sizes can be symbolic, and these must be constants.
        heads, key_size, value_size = Heads(*map(int, x.heads)), int(x.q.shape[3]), int(x.v.shape[3])
        config = delta_config(heads, key_size, value_size, x.q.dtype, l2norm, precision, gpu)
        sequences, length = x.q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, x.q.shape[1]
        span = segment_span(config, sequences, length, cu_seqlens is not None, gpu)
        return cls(config, cu_seqlens, sequences, length, span, gpu.processors)

    def count(self, span: int | None) -> int:
        if span is None:
            return self.sequences
        return count_segments(self.sequences, self.length, span, self.cu_seqlens is not None)

    def launch(self, kernel: Any, tiling: DeltaTiling, heads: int, channels: int, *tensors: Tensor | None) -> None:
        """With a program for each segment, head and tile of channels."""
        programs, sizes = self.count(self.span) * heads * cdiv(channels, tiling.values), self.config.sizes
        # With two stages, two programs with wide keys fit on one processor.
        stages = min(tiling.stages, 2) if programs > self.processors and sizes.BK > 64 else tiling.stages
        kernel[(programs,)](
            *tensors, self.cu_seqlens, self.sequences, self.length, self.span, tiling.values, stages, sizes,
            num_warps=tiling.warps, num_stages=stages,
        )  # fmt: skip

    def join(self, *tensors: Tensor | None, reverse: bool) -> None:
        sizes = self.config.sizes
        delta_join_kernel[(self.sequences * sizes.H * cdiv(sizes.V, JOINED_VALUES),)](
            *tensors, self.cu_seqlens, self.length, self.span, JOINED_VALUES, reverse, sizes, num_warps=8
        )


def _delta_buffers(q: Tensor, scans: _Scans, with_state: bool) -> list[Tensor]:
    """o, the matrices, the factors, the segments' states and transitions if they are split, and the final state."""
    sizes = scans.config.sizes
    chunks, segments = scans.count(sizes.C), scans.count(scans.span)
    split = [] if scans.span is None else [(segments, sizes.K, sizes.V), (segments, sizes.BK, sizes.BK)]
    states = split + [(scans.sequences, sizes.K, sizes.V)] * with_state
    return [
        q.new_empty((*q.shape[:2], sizes.HO, sizes.V)),
        q.new_empty((chunks, sizes.H, 1 + sizes.GROUP, sizes.C, sizes.C)),
        q.new_empty((chunks, sizes.H, KEY_FACTORS.value + 2 * sizes.GROUP, sizes.C), dtype=torch.float32),
        *(q.new_empty((count, sizes.H, *shape), dtype=torch.float32) for count, *shape in states),
    ]


def _fake_delta_forward(
    tensors: Sequence[Any], cu_seqlens: Tensor | None, scale: float, l2norm: bool, with_state: bool
) -> list[Tensor]:
    x = DeltaInputs(*tensors)
    return _delta_buffers(x.q, _Scans.of(x, cu_seqlens, l2norm), with_state)


@torch_operator(_fake_delta_forward)
def _delta_forward(
    tensors: Sequence[Tensor | None], cu_seqlens: Tensor | None, scale: float, l2norm: bool, with_state: bool
) -> list[Tensor]:
    """Fills the `_delta_buffers`. `tensors` are the contiguous `DeltaInputs`."""
    x = DeltaInputs._make(tensors)
    scans = _Scans.of(x, cu_seqlens, l2norm)
    sizes, tiling = scans.config.sizes, scans.config.forward
    o, matrices, factors, *states = buffers = _delta_buffers(x.q, scans, with_state)
    initial, final = x.state, states.pop() if with_state else None
    with on_device(o):
        delta_solve_kernel[(matrices.shape[0] * sizes.H,)](
            x.q, x.k, x.g, x.beta, matrices, factors, cu_seqlens, scans.sequences, scans.length, scale, sizes,
            num_warps=scans.config.solve_warps,
        )  # fmt: skip
        if states:
            (starts, transitions), sums = states, torch.empty_like(states[0])
            channels = sizes.V + sizes.BK
            scans.launch(delta_sums_kernel, tiling, sizes.H, channels, x.k, x.v, matrices, factors, sums, transitions)
            scans.join(initial, sums, transitions, starts, final, reverse=False)
            initial, final = starts, None
        scans.launch(
            delta_output_kernel, tiling, sizes.HO, sizes.V, x.q, x.k, x.v, matrices, factors, initial, o, final
        )
    return buffers


@torch_operator(lambda tensors, *_: [x.new_empty(x.shape) for x in tensors if x is not None])
def _delta_backward(
    tensors: Sequence[Tensor | None], cu_seqlens: Tensor | None, saved: Sequence[Tensor], do: Tensor,
    d_final: Tensor | None, scale: float, l2norm: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the `DeltaInputs` that are present. `saved` leaves out o and the final state."""
    x, (do, d_final), (matrices, factors, *split) = DeltaInputs._make(tensors), contiguous([do, d_final]), saved
    scans = _Scans.of(x, cu_seqlens, l2norm)
    config, sequences = scans.config, scans.sequences
    sizes, (batch, length), chunks = config.sizes, x.q.shape[:2], matrices.shape[0]
    states, d_states = (do.new_empty((chunks, sizes.H, sizes.V, sizes.K)) for _ in range(2))
    u, y, dv = (do.new_empty((batch, length, sizes.H, sizes.V)) for _ in range(3))
    d_initial = None if x.state is None else x.state.new_empty(x.state.shape)
    with on_device(do):
        tiling, initial, d_start = config.backward, x.state, d_initial
        if split:
            initial, transitions = split
            sums, d_ends = torch.empty_like(initial), torch.empty_like(initial)
            scans.launch(delta_gradient_sums_kernel, tiling, sizes.H, sizes.V, x.q, x.k, do, matrices, factors, sums)
            scans.join(d_final, sums, transitions, d_ends, d_initial, reverse=True)
            d_final, d_start = d_ends, None
        read = x.q, x.k, x.v, do, matrices, factors, initial, d_final
        scans.launch(delta_states_kernel, tiling, 2 * sizes.H, sizes.V, *read, states, d_states, u, y, d_start)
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
        o, *saved = _delta_forward([q, k, v, g, beta, state], cu_seqlens, scale, l2norm, with_state)
        final = saved.pop() if with_state else None
        ctx.save_for_backward(q, k, v, g, beta, state, cu_seqlens, *saved)
        ctx.scale, ctx.l2norm = scale, l2norm
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, state, cu_seqlens, *saved = ctx.saved_tensors
        dq, dk, dv, dg, d_beta, *d_initial = _delta_backward(
            [q, k, v, g, beta, state], cu_seqlens, saved, do, d_final, ctx.scale, ctx.l2norm
        )
        return dq, dk, dv, dg, d_beta, d_initial[0] if d_initial else None, None, None, None, None


def delta_triton(
    x: DeltaInputs, cu_seqlens: Tensor | None, scale: float, l2norm: bool, with_state: bool
) -> tuple[Tensor, Tensor | None]:
    """`delta_attention` on checked inputs."""
    o, state = apply(_DeltaAttention, *contiguous([*x, cu_seqlens]), scale, l2norm, with_state)
    return o, state
