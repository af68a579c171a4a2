"""Log-linear attention written as its formula, in float64 and quadratic in time. The tests hold every path to it."""

import torch
from torch import Tensor


def _level(t: Tensor, s: Tensor, block: int, levels: int) -> Tensor:
    """min(levels - 1, bit_length((t // block) xor (s // block)))."""
    return torch.frexp(((t // block) ^ (s // block)).double()).exponent.long().clamp(max=levels - 1)


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x.double().repeat_interleave(heads // x.shape[2], dim=2)


def _decays(g: Tensor) -> Tensor:
    """exp(g[s+1] + ... + g[t]) as [B, H, t, s], and 0 where s > t."""
    terms = g.transpose(1, 2).unsqueeze(-1).expand(-1, -1, -1, g.shape[1])
    return terms.tril(-1).cumsum(2).exp().tril()


def loglinear_reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, level_scales: Tensor, *, scale: float = 1.0, block: int = 1
) -> Tensor:
    """The output [B, T, Hout, V] of whole sequences. With ones for `v`, it is the denominator."""
    heads, levels = level_scales.shape[2:]
    q, k, v, g = (_repeated(x, heads) for x in (q, k, v, g))
    t = torch.arange(q.shape[1], device=q.device)
    scales = level_scales.double().transpose(1, 2)[:, :, t[:, None], _level(t[:, None], t, block, levels)]
    weights = scale * scales * _decays(g) * torch.einsum("bthk,bshk->bhts", q, k)
    return torch.einsum("bhts,bshv->bthv", weights, v)


def loglinear_state_reference(k: Tensor, v: Tensor, g: Tensor, *, levels: int, block: int = 1) -> Tensor:
    """The matrices [B, H, L, K, V] after whole sequences: each token, decayed, at its level from the last token."""
    k, v, g = (_repeated(x, g.shape[2]) for x in (k, v, g))
    t = torch.arange(k.shape[1], device=k.device)
    member = _level(t[-1:], t, block, levels)[:, None] == torch.arange(levels, device=k.device)
    decays = _decays(g)[:, :, -1:].sum(2)
    return torch.einsum("sl,bhs,bshk,bshv->bhlkv", member.double(), decays, k, v)
