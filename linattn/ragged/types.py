"""The tensors of a ragged cache, in which each KV head has its own budget, and of quantised tokens.

A key or value x is quantised before RoPE. Its dimensions are split into two halves, the first and the second of each
RoPE pair. Each half of x - center is multiplied by a Hadamard matrix S, which spreads outliers over all dimensions. The
result y is rounded to 2**bits even levels from -max|y| to max|y|. With a zero point of (2**bits - 1) / 2:

    x = center + scale * (codes - zero point) @ S

The scale is not the levels' distance, but the one that leaves the rounding error orthogonal to y (as in RaBitQ). A
query that points along a key, and so attends to it, then gets nearly the true score.

8-bit codes list one half after the other. With 4 bits, a byte has the first half's code in its low bits.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_STEP = 1e-30
"""Keeps a vector that equals the center from being divided by zero."""


class Quantization(NamedTuple):
    bits: int
    """8 or 4."""
    pairs: int
    """How many pairs of dimensions RoPE rotates."""
    center: Tensor
    """[H, 2, D]: each head's mean key and mean value."""


class Codes(NamedTuple):
    """Keys and values as the cache stores them."""

    codes: Tensor
    """[..., 2, D * bits / 8] uint8. Without quantisation, [..., 2, D] in the model's dtype."""
    scales: Tensor
    """[..., 2] float32. Without quantisation, [..., 0]."""


class RaggedCache(NamedTuple):
    """The held tokens of a `Memory`, or of one of its slots: each tensor is [slots, entries, ...], head after head."""

    codes: Tensor
    scales: Tensor
    priority: Tensor
    position: Tensor


class Budgets(NamedTuple):
    """Index tables of a ragged cache, on its device."""

    sizes: Tensor
    """[H]: each head's number of entries."""
    bounds: Tensor
    """[H + 1]: where they begin."""
    head: Tensor
    """[entries]: each entry's head."""
    place: Tensor
    """[entries]: its number among that head's."""
    by_size: Tensor
    """[H]: the heads, from the largest down."""
    beyond: Tensor
    """[H, the largest size]: the places that a head does not have."""


@cache
def budgets_on(holds: tuple[int, ...], device: torch.device) -> Budgets:
    """Built once, so that a CUDA graph copies nothing from the host."""
    head, index = zip(*((h, i) for h, size in enumerate(holds) for i in range(size)), strict=True)
    by_size = sorted(range(len(holds)), key=lambda h: -holds[h])
    tables = holds, (0, *accumulate(holds)), head, index, by_size, [[i >= n for i in range(max(holds))] for n in holds]
    with torch.inference_mode(False):
        return Budgets(*(torch.tensor(x, device=device) for x in tables))


def hadamard_order(head_size: int) -> int:
    """S is block-diagonal, in Hadamard matrices of this order: the largest power of two that divides half a head."""
    half = head_size // 2
    return half & -half
