"""The KL between two rows of logits and its gradient in Triton, with no float32 copy of either."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device
from linconvert.linattn.common.kernels import device_function, kernel

_ABSENT = tl.constexpr(-1e30)


@device_function
def load_logits(row: tl.tensor, o_v: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.where(o_v < V, tl.load(row + o_v, o_v < V, 0).to(tl.float32), _ABSENT)


@kernel()
def kl_kernel(
    student: tl.tensor, teacher: tl.tensor, factors: tl.tensor, divergence: tl.tensor, slope: tl.tensor,
    V: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    i_t = tl.program_id(0).to(tl.int64)
    top_q, top_p = tl.full([], _ABSENT, tl.float32), tl.full([], _ABSENT, tl.float32)
    total_q, total_p = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for first in range(0, V, BV):
        o_v = first + tl.arange(0, BV)
        b_q = load_logits(student + i_t * V, o_v, V)
        b_p = load_logits(teacher + i_t * V, o_v, V)
        new_q, new_p = tl.maximum(top_q, tl.max(b_q)), tl.maximum(top_p, tl.max(b_p))
        total_q = total_q * tl.exp(top_q - new_q) + tl.sum(tl.exp(b_q - new_q))
        total_p = total_p * tl.exp(top_p - new_p) + tl.sum(tl.exp(b_p - new_p))
        top_q, top_p = new_q, new_p

    factor, b_sum = tl.load(factors + i_t), tl.zeros([BV], tl.float32)
    for first in range(0, V, BV):
        o_v = first + tl.arange(0, BV)
        b_log_q = load_logits(student + i_t * V, o_v, V) - top_q - tl.log(total_q)
        b_log_p = load_logits(teacher + i_t * V, o_v, V) - top_p - tl.log(total_p)
        b_sum += tl.exp(b_log_p) * (b_log_p - b_log_q)
        tl.store(slope + i_t * V + o_v, factor * (tl.exp(b_log_q) - tl.exp(b_log_p)), o_v < V)
    tl.store(divergence + i_t, tl.sum(b_sum))


def kl_triton(student: Tensor, teacher: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """See `losses.kl_torch`."""
    student, teacher = student.contiguous(), teacher.contiguous()
    divergence, slope = torch.empty_like(factors), torch.empty_like(student)
    with on_device(student):
        kl_kernel[(len(student),)](
            student, teacher, factors, divergence, slope, V=student.shape[1], BV=4096, num_warps=8
        )
    return divergence, slope
