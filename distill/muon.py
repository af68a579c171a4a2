"""Muon: momentum whose update is made orthogonal, for the matrices of layers that train in full."""

import torch
from torch import Tensor

MOMENTUM = 0.9
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_RMS = 0.2
"""An update's root mean square. Adam's is about the same, so that their rates compare."""


def orthogonalize(x: Tensor) -> Tensor:
    """Matrices [N, m, n] with their singular values brought near 1, by a quintic Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-30)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def muon(
    weights: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    rates: list[float],
    whitening: Tensor | None,
    skipped: Tensor,
    dtype: torch.dtype,
) -> None:
    """One Nesterov step for matrices [m, n] of one shape, as a batch. Nothing changes if `skipped` is 1.

    With `whitening` P [N, n, n], the step is that of a weight W0 + U P in its parameter U, which sees whitened inputs.
    The products run in `dtype`.
    """
    gradient = torch.stack(gradients).masked_fill_(skipped.bool(), 0)
    momentum = torch.stack(momenta).lerp_(gradient, (1 - MOMENTUM) * (1 - skipped))
    torch._foreach_copy_(momenta, momentum.unbind())
    direction = gradient.lerp_(momentum, MOMENTUM * (1 - skipped)).to(dtype)
    updates = orthogonalize(direction) if whitening is None else orthogonalize(direction @ whitening.mT) @ whitening
    for weight, update, rate in zip(weights, updates, rates, strict=True):
        weight.sub_(update, alpha=rate * _RMS * max(weight.shape) ** 0.5)
