"""Attention for one new token in Triton. It reads the token's position on the GPU, so one CUDA graph serves all."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, on_device, padded
from linconvert.linattn.common.kernels import kernel

_MASKED = tl.constexpr(-1e30)


@kernel("length", "window")
def decode_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, position: tl.tensor, out: tl.tensor,
    scale: tl.tensor, length: tl.tensor, window: tl.tensor,
    G: tl.constexpr, D: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
    BG: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    i_h, end = tl.program_id(0).to(tl.int64), tl.load(position).to(tl.int32) + 1
    o_g, o_d = tl.arange(0, BG), tl.arange(0, BD)
    o_q, m_q = (i_h * G + o_g[:, None]) * D + o_d[None, :], (o_g < G)[:, None] & (o_d < D)[None, :]
    b_q = tl.load(q + o_q, m_q, 0)
    b_max, b_sum, b_o = tl.full([BG], _MASKED, tl.float32), tl.zeros([BG], tl.float32), tl.zeros([BG, BD], tl.float32)
    for first in range(tl.maximum(end - window, 0), end, BS):
        o_s = first + tl.arange(0, BS)
        o_k, m_k = (i_h * length + o_s[:, None]) * D + o_d[None, :], (o_s < end)[:, None] & (o_d < D)[None, :]
        b_s = tl.dot(b_q, tl.trans(tl.load(keys + o_k, m_k, 0)), input_precision=PRECISION) * scale
        if SOFTCAP > 0:
            b_s = SOFTCAP * (2 * tl.sigmoid(2 * b_s / SOFTCAP) - 1)
        b_s = tl.where((o_s < end)[None, :], b_s, _MASKED)
        b_new = tl.maximum(b_max, tl.max(b_s, 1))
        b_p, b_rescale = tl.exp(b_s - b_new[:, None]), tl.exp(b_max - b_new)
        b_v = tl.load(values + o_k, m_k, 0)
        b_o = b_o * b_rescale[:, None] + tl.dot(b_p.to(b_v.dtype), b_v, input_precision=PRECISION)
        b_sum, b_max = b_sum * b_rescale + tl.sum(b_p, 1), b_new
    tl.store(out + o_q, b_o / b_sum[:, None], m_q)


def decode_triton(
    q: Tensor, keys: Tensor, values: Tensor, position: Tensor, scale: float, window: int, softcap: float
) -> Tensor:
    """q [B, H, group, D] over the `window` keys and values [B, H, length, D] that end at `position` [1]."""
    q = q.contiguous()
    (batch_size, heads, group, size), out = q.shape, torch.empty_like(q)
    with on_device(q):
        decode_kernel[(batch_size * heads,)](
            q, keys, values, position, out, scale, keys.shape[2], window,
            G=group, D=size, SOFTCAP=softcap, PRECISION=dot_precision(), BG=padded(group), BD=padded(size),
            BS=64 if padded(size) * q.element_size() <= 256 else 32, num_stages=2,
        )  # fmt: skip
    return out
