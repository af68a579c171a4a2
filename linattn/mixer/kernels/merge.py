"""The merge of the softmax branch with the state in Triton, with a program for each query head and tile of tokens."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import apply, on_device, padded, torch_operator
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel, load_tile, store_tile
from linconvert.linattn.mixer.kernels.gates import FEW_TOKENS
from linconvert.linattn.spec import Spec

_TOKENS = 32


@kernel("tokens")
def merge_kernel(
    q: tl.tensor, exact: tl.tensor, numerator: tl.tensor, z: tl.tensor, lse: tl.tensor, gate: tl.tensor,
    c: tl.tensor, u: tl.tensor, positions: tl.tensor, out: tl.tensor,
    dq: tl.tensor, dexact: tl.tensor, dnumerator: tl.tensor, dz: tl.tensor, dlse: tl.tensor, dgate: tl.tensor,
    dweights: tl.tensor, tokens: tl.tensor, gain: tl.tensor, floor: tl.tensor, limit: tl.tensor,
    FIRST: tl.constexpr, H: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Forward: out = lerp(exact, numerator / z, sigmoid(a)). Backward, given dq: `out` holds its gradient.

    Each program writes its partial sum of the gradients of u and c, side by side, to dweights [tiles, H, D + 3].
    """
    i_h, o_t = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64) * BT + tl.arange(0, BT)
    o_row, m_t, o_d = o_t * H + i_h, o_t < tokens, tl.arange(0, BD)
    b_q = load_tile(q, o_row, m_t, D, o_d, D).to(tl.float32)
    b_exact = load_tile(exact, o_row, m_t, D, o_d, D).to(tl.float32)
    b_z, b_lse = tl.load(z + o_row, m_t, 1) + floor, tl.load(lse + o_row, m_t, 0)
    b_state = load_tile(numerator, o_row, m_t, D, o_d, D).to(tl.float32) * (1 / b_z)[:, None]
    b_u = tl.load(u + i_h * D + o_d, o_d < D, 0).to(tl.float32)[None, :]
    c0, c1, c2 = tl.load(c + i_h * 3), tl.load(c + i_h * 3 + 1), tl.load(c + i_h * 3 + 2)

    b_square = tl.sum(b_q * b_q, 1) / D
    b_rnorm = tl.rsqrt(tl.maximum(b_square, 1.0))
    b_qu, b_clamped = tl.sum(b_q * b_u, 1) * b_rnorm, tl.minimum(tl.maximum(b_lse, -limit), limit)
    b_a = c0 * tl.log(b_z) + c1 * b_clamped + c2 + tl.load(gate + o_row, m_t, 0) + gain * b_qu
    b_mix = tl.where(tl.load(positions + o_t, m_t, -1) >= FIRST, tl.sigmoid(b_a), 0.0)

    if dq is None:
        store_tile(out, o_row, m_t, D, o_d, D, b_exact + b_mix[:, None] * (b_state - b_exact))
    else:
        b_do = load_tile(out, o_row, m_t, D, o_d, D).to(tl.float32)
        b_da = b_mix * (1 - b_mix) * tl.sum(b_do * (b_state - b_exact), 1)
        store_tile(dexact, o_row, m_t, D, o_d, D, b_do * (1 - b_mix)[:, None])
        store_tile(dnumerator, o_row, m_t, D, o_d, D, b_do * (b_mix / b_z)[:, None])
        tl.store(dz + o_row, (c0 * b_da - b_mix * tl.sum(b_do * b_state, 1)) / b_z, m_t)
        tl.store(dlse + o_row, tl.where(b_lse == b_clamped, c1 * b_da, 0.0), m_t)
        tl.store(dgate + o_row, b_da, m_t)
        b_dqu, b_along = gain * b_da * b_rnorm, tl.where(b_square > 1, b_qu * b_rnorm / D, 0.0)
        store_tile(dq, o_row, m_t, D, o_d, D, b_dqu[:, None] * (b_u - b_along[:, None] * b_q))
        dweights += tl.program_id(0).to(tl.int64) * (D + 3)
        tl.store(dweights + o_d, tl.sum(b_dqu[:, None] * b_q, 0), o_d < D)
        tl.store(dweights + D, tl.sum(b_da * tl.log(b_z)))
        tl.store(dweights + D + 1, tl.sum(b_da * b_clamped))
        tl.store(dweights + D + 2, tl.sum(b_da))


def _launch_merge(inputs: list[Tensor], out: Tensor, gradients: list[Any], constants: list[float], first: int) -> None:
    tokens, heads, size = out.shape
    # In decoding, a kernel's time follows the length of its code.
    rows, warps = (1, 1) if tokens <= FEW_TOKENS and gradients[0] is None else (_TOKENS, max(2, padded(size) // 16))
    with on_device(out):
        merge_kernel[(cdiv(tokens, rows) * heads,)](
            *(x.contiguous() for x in inputs), out, *gradients, tokens, *constants,
            FIRST=first, H=heads, D=size, BT=rows, BD=padded(size), num_warps=warps,
        )  # fmt: skip


@torch_operator(mutates=("out",))
def _mixer_merge(inputs: list[Tensor], out: Tensor, constants: list[float], first: int) -> None:
    _launch_merge(inputs, out, [None] * 7, constants, first)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constants: list[float], first: int, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.constants = constants, first
        out = inputs[0].new_empty(inputs[0].shape)
        _mixer_merge(list(inputs), out, constants, first)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (tokens, heads, size) = list(ctx.saved_tensors), gradient.shape
        gradients = [x.new_empty(x.shape) for x in inputs[:6]]
        parts = gradient.new_empty(cdiv(tokens, _TOKENS), heads, size + 3, dtype=torch.float32)
        _launch_merge(inputs, gradient.contiguous(), [*gradients, parts], *ctx.constants)
        du, dc = parts.sum(0).split([size, 3], -1)
        return None, None, *gradients, dc, du, None


def launch_merge(
    q: Tensor, exact: Tensor, numerator: Tensor, z: Tensor, lse: Tensor, gate: Tensor,
    c: Tensor, u: Tensor, positions: Tensor, spec: Spec,
) -> Tensor:  # fmt: skip
    """`Merge.forward` in Triton; c is [Hq, 3] and u is [Hq, D]."""
    constants = [spec.gate_gain, spec.mass_floor, spec.lse_limit]
    result: Tensor = apply(
        _Merge, constants, spec.sinks + spec.window, q, exact, numerator, z, lse, gate, c, u, positions
    )
    return result
