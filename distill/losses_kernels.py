"""The KL between two rows of logits and its gradient in Triton, with no float32 copy of either."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device
from linconvert.linattn.common.kernels import device_function, kernel

_MASKED = tl.constexpr(-1e30)


@device_function
def load_logits(row: tl.tensor, o_v: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.where(o_v < V, tl.load(row + o_v, o_v < V, 0).to(tl.float32), _MASKED)


@kernel()
def kl_kernel(
    student: tl.tensor, teacher: tl.tensor, factors: tl.tensor, divergence: tl.tensor, gradient: tl.tensor,
    V: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token. The first pass finds both softmax normalizers, and the second uses them."""
    i_t = tl.program_id(0).to(tl.int64)
    max_q, max_p = tl.full([], _MASKED, tl.float32), tl.full([], _MASKED, tl.float32)
    sum_q, sum_p = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for first in range(0, V, BV):
        o_v = first + tl.arange(0, BV)
        b_q = load_logits(student + i_t * V, o_v, V)
        b_p = load_logits(teacher + i_t * V, o_v, V)
        new_q, new_p = tl.maximum(max_q, tl.max(b_q)), tl.maximum(max_p, tl.max(b_p))
        sum_q = sum_q * tl.exp(max_q - new_q) + tl.sum(tl.exp(b_q - new_q))
        sum_p = sum_p * tl.exp(max_p - new_p) + tl.sum(tl.exp(b_p - new_p))
        max_q, max_p = new_q, new_p

    factor, b_kl = tl.load(factors + i_t), tl.zeros([BV], tl.float32)
    for first in range(0, V, BV):
        o_v = first + tl.arange(0, BV)
        b_log_q = load_logits(student + i_t * V, o_v, V) - max_q - tl.log(sum_q)
        b_log_p = load_logits(teacher + i_t * V, o_v, V) - max_p - tl.log(sum_p)
        b_kl += tl.exp(b_log_p) * (b_log_p - b_log_q)
        tl.store(gradient + i_t * V + o_v, factor * (tl.exp(b_log_q) - tl.exp(b_log_p)), o_v < V)
    tl.store(divergence + i_t, tl.sum(b_kl))


def kl_triton(student: Tensor, teacher: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """See `losses.kl_torch`."""
    student, teacher = student.contiguous(), teacher.contiguous()
    divergence, gradient = torch.empty_like(factors), torch.empty_like(student)
    with on_device(student):
        kl_kernel[(len(student),)](
            student, teacher, factors, divergence, gradient, V=student.shape[1], BV=4096, num_warps=8
        )
    return divergence, gradient
