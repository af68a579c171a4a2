"""How far the student is from its teacher. Losses are per row, so that cutting a step differently changes nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

LOGITS = 2**25
"""Logits at a time."""
_FIRST = 4  # The outputs of the first tokens are huge.


def relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    """[rows]: the mean squared error of outputs [rows, T, hidden], over the teacher's mean square."""
    error, size = (_mean_square(x) for x in (student - teacher, teacher[:, _FIRST:]))
    return error / size.clamp_min(1e-20)


def _mean_square(x: Tensor) -> Tensor:
    return x.float().square().mean((1, 2))


def backward_kl(
    student: Tensor, teacher: Tensor, weights: Tensor, head: Callable[[Tensor], Tensor], vocabulary: int, scale: Tensor
) -> Tensor:
    """The sum of weights * KL(teacher || student) over positions. `scale` times its gradient flows into `student`.

    Both are final hidden states [rows, T, hidden], which the frozen `head` turns into logits a chunk at a time.
    """
    size = max(1, LOGITS // vocabulary)
    chunks = (x.detach().flatten(0, 1).split(size) for x in (student, teacher, weights))
    losses, gradients = [], []
    for ours, theirs, weight in zip(*chunks, strict=True):
        logits = head(ours.requires_grad_())
        with torch.no_grad():
            log_p, log_q = (x.log_softmax(-1, dtype=torch.float32) for x in (head(theirs), logits))
            p = log_p.exp()
            losses.append(log_p.sub_(log_q).mul_(p).sum(-1) @ weight)
            slope = log_q.exp_().sub_(p).mul_((weight * scale).unsqueeze(-1)).to(logits.dtype)
        gradients.append(torch.autograd.grad(logits, ours, slope)[0])
    student.backward(torch.cat(gradients).view(student.shape))
    return torch.stack(losses).sum()
