"""The activation of a gated MLP and its gradient in Triton, each in one pass over the MLP's widest tensors."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from linconvert.linattn.common.backend import apply, on_device
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel

_BLOCK = 2048


@kernel()
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, dgate: tl.tensor, dup: tl.tensor, size: tl.tensor, B: tl.constexpr
) -> None:
    """Forward: out = silu(gate) * up, rounded twice as in torch. Backward, given dgate: `out` holds its gradient."""
    o_x = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    m_x = o_x < size
    b_gate, b_up = tl.load(gate + o_x, m_x, 0).to(tl.float32), tl.load(up + o_x, m_x, 0).to(tl.float32)
    b_sigmoid = tl.sigmoid(b_gate)
    b_silu = (b_gate * b_sigmoid).to(out.dtype.element_ty).to(tl.float32)
    if dgate is None:
        tl.store(out + o_x, b_silu * b_up, m_x)
    else:
        b_dout = tl.load(out + o_x, m_x, 0).to(tl.float32)
        tl.store(dup + o_x, b_dout * b_silu, m_x)
        tl.store(dgate + o_x, b_dout * b_up * b_sigmoid * (1 + b_gate * (1 - b_sigmoid)), m_x)


def _launch(gate: Tensor, *others: Tensor | None) -> None:
    with on_device(gate):
        swiglu_kernel[(cdiv(gate.numel(), _BLOCK),)](gate, *others, gate.numel(), B=_BLOCK, num_warps=8)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        _launch(gate, up, out := torch.empty_like(gate), None, None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gradients = torch.empty_like(gate), torch.empty_like(up)
        _launch(gate, up, dout.contiguous(), *gradients)
        return gradients


def swiglu_triton(gate: Tensor, up: Tensor) -> Tensor:
    out: Tensor = apply(_SwiGlu, gate.contiguous(), up.contiguous())
    return out
