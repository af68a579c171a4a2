"""The distillation losses. They are per sequence, so that the size of a micro-batch does not change them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, use_triton

if HAS_TRITON:
    from linconvert.distill.losses_kernels import kl_triton

LOGITS = 2**25
"""The number of logits that are held at once."""
_SINKS = 4  # The first tokens are attention sinks, whose outputs are huge.

Divergence = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""A function like `kl_torch`."""


def relative_error(student: Tensor, teacher: Tensor, first_weight: float | None = None) -> Tensor:
    """[B]: the mean squared error of outputs [B, T, hidden], over the teacher's mean square.

    With `first_weight`, the first token has that weight of its own, relative to a mean square that includes it.
    """
    errors, sizes = _mean_squares(student - teacher), _mean_squares(teacher).clamp_min(1e-20)
    if first_weight is None:
        return errors.mean(1) / sizes[:, _SINKS:].mean(1)
    return errors[:, 1:].mean(1) / sizes[:, 1:].mean(1) + first_weight * errors[:, 0] / sizes.mean(1)


def _mean_squares(x: Tensor) -> Tensor:
    squares: Tensor = torch.linalg.vector_norm(x, dim=2, dtype=torch.float32).square()
    return squares / x.shape[2]


def kl_torch(student: Tensor, teacher: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """KL(teacher || student) [N] from logits [N, vocabulary], and its gradient times `factors` [N]."""
    log_p, log_q = (x.log_softmax(-1, dtype=torch.float32) for x in (teacher, student))
    p = log_p.exp()
    return log_p.sub_(log_q).mul_(p).sum(-1), log_q.exp_().sub_(p).mul_(factors.unsqueeze(-1)).to(student.dtype)


def kl(student: Tensor, teacher: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    return (kl_triton if use_triton("auto", student.device, student.dtype) else kl_torch)(student, teacher, factors)


def kl_with_fisher_sample(
    noise: torch.Generator, student: Tensor, teacher: Tensor, factors: Tensor
) -> tuple[Tensor, Tensor]:
    """The KL, and in its gradient's place a random vector whose covariance is `factors` times the KL's Hessian.

    That Hessian, where the student equals the teacher, is diag(p) - p p^T.
    """
    p = teacher.softmax(-1, dtype=torch.float32)
    z = torch.randn(p.shape, generator=noise, device=p.device).mul_(p.sqrt())
    sample = z.sub_(p.mul_(z.sum(-1, keepdim=True))).mul_(factors.sqrt().unsqueeze(-1))
    return kl(student, teacher, factors)[0], sample.to(student.dtype)


def _chunks(vocabulary: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The tokens of `tensors` [B, T, ...], as many at a time as have `LOGITS` logits."""
    return zip(*(x.detach().flatten(0, 1).split(max(1, LOGITS // vocabulary)) for x in tensors), strict=True)


def weighted_kl(
    student: Tensor, teacher: Tensor, weights: Tensor, head: Callable[[Tensor], Tensor], vocabulary: int
) -> Tensor:
    """The loss of `backward_kl`, without a gradient."""
    chunks = _chunks(vocabulary, student, teacher, weights)
    return torch.stack([kl(head(ours), head(theirs), weight)[0] @ weight for ours, theirs, weight in chunks]).sum()


def backward_kl(
    student: Tensor,
    teacher: Tensor,
    weights: Tensor,
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    scale: Tensor,
    divergence: Divergence = kl,
) -> Tensor:
    """The sum of weights * KL(teacher || student) over positions. `scale` times its gradient flows into `student`.

    Both are final hidden states [B, T, hidden], which the frozen `head` turns into logits a chunk at a time.
    """
    losses, gradients = [], []
    for student_chunk, teacher_chunk, weight in _chunks(vocabulary, student, teacher, weights):
        logits = head(student_chunk.requires_grad_())
        loss, gradient = divergence(logits.detach(), head(teacher_chunk), weight * scale)
        losses.append(loss @ weight)
        gradients.append(torch.autograd.grad(logits, student_chunk, gradient)[0])
    student.backward(torch.cat(gradients).view(student.shape))
    return torch.stack(losses).sum()
