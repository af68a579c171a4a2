"""Cuts sequences into segments of `span` tokens, such as chunks, without reading `cu_seqlens` on the host.

Segments are numbered through the batch. Packed sequence n starts at segment `cu_seqlens[n] // span + n`, which leaves
room for all of its segments, and for one if it is empty. So the count follows from the shapes alone, a segment finds
its sequence by bisection, and no table is needed. Up to one segment per sequence is spare, and holds no token.
`locate` in common/kernels.py is the same rule inside a kernel.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def count_segments(sequences: int, length: int, span: int, packed: bool) -> int:
    """`length` is the size of the time dimension: of each sequence, or of all together if they are packed."""
    return length // span + sequences if packed else sequences * max(1, cdiv(length, span))


class Chunks:
    """Moves tokens between [B, T, ...] and [B, chunks, size, ...], in which no chunk spans two sequences.

    For packed sequences B is 1. Padding is zero.
    """

    def __init__(self, length: int, size: int, cu_seqlens: Tensor | None) -> None:
        self.length, self.size = length, size
        self.first: Tensor | None = None
        """[sequences + 1]: where each packed sequence's chunks start, and the count."""
        self.token_index: Tensor | None = None
        """[T]: where each packed token lies among the padded ones."""
        sequences = 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1
        self.count = count_segments(sequences, length, size, cu_seqlens is not None)
        if cu_seqlens is not None:
            offsets = cu_seqlens.long()
            self.first = offsets // size + torch.arange(sequences + 1, device=offsets.device)
            tokens = torch.arange(length, device=offsets.device)
            sequence = torch.searchsorted(offsets[1:].contiguous(), tokens, right=True)
            self.token_index = tokens + (self.first * size - offsets)[sequence]

    def cut(self, x: Tensor) -> Tensor:
        padded = self.count * self.size
        if self.token_index is not None:
            x = x.new_zeros(1, padded, *x.shape[2:]).index_copy(1, self.token_index, x)
        elif padded != self.length:
            x = torch.cat([x, x.new_zeros(x.shape[0], padded - self.length, *x.shape[2:])], 1)
        return torch.unflatten(x, 1, (self.count, self.size))

    def join(self, x: Tensor) -> Tensor:
        x = x.flatten(1, 2)
        return x[:, : self.length] if self.token_index is None else x.index_select(1, self.token_index)

    def scan(self, advance: Callable[..., Tensor], initial: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        """Runs `state = advance(state, *one chunk of each tensor)` along each sequence. `tensors` are [B, chunks, ...].

        Returns the state that enters each chunk [B, chunks, ...], and each sequence's last, shaped like `initial`.
        """
        steps, entering = zip(*(x.unbind(1) for x in tensors), strict=True), []
        if self.first is None:
            state = initial
            for step in steps:
                entering.append(state)
                state = advance(state, *step)
            return torch.stack(entering, 1), state

        chunk = torch.arange(tensors[0].shape[1], device=initial.device)
        sequence = torch.searchsorted(self.first, chunk, right=True) - 1
        state, after, is_first = initial[:1], [], self.first[sequence] == chunk
        for step, opens, own in zip(steps, is_first, initial.index_select(0, sequence), strict=True):
            # Not a product with 0, which would carry a NaN into the next sequence.
            entering.append(torch.where(opens, own, state))
            state = advance(entering[-1], *step)
            after.append(state)
        return torch.stack(entering, 1), torch.cat(after).index_select(0, self.first[1:] - 1)
