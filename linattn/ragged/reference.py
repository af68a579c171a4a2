"""Quantisation written out in float64: what the fast forms are tested against."""

import math

import torch
from torch import Tensor


def rounded_reference(x: Tensor, center: Tensor, bits: int, pairs: int) -> Tensor:
    """What is left of x [T, H, D] after quantisation around `center` [H, D]. Its gradient is that of x itself."""
    size = x.shape[-1]
    order, unrotated = math.gcd(size // 2, 2**30), range(2 * pairs, size)
    middle = len(unrotated) // 2
    halves = [*range(pairs), *unrotated[:middle], *range(pairs, 2 * pairs), *unrotated[middle:]]
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(order)] for i in range(order)]).double()
    basis = torch.zeros(size, size, dtype=torch.float64)
    basis[halves] = torch.block_diag(*[hadamard / order**0.5] * (size // order))
    y = (x.double() - center) @ basis.to(x.device)
    levels = y.abs().amax(-1, keepdim=True) * torch.linspace(-1, 1, 2**bits, dtype=torch.float64, device=x.device)
    nearest = levels.gather(-1, (y.unsqueeze(-1) - levels.unsqueeze(-2)).abs().argmin(-1))
    nearest = nearest * (y * y).sum(-1, keepdim=True) / (y * nearest).sum(-1, keepdim=True).clamp_min(1e-300)
    return x + ((nearest - y) @ basis.T.to(x.device)).detach()
