"""CUDA streams for work that the main stream need not wait for. In a CUDA graph their small kernels overlap."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Self

import torch

LAYERWISE_STREAMS = 4
"""The layers that train at once, beside the teacher's pass."""
END_TO_END_STREAMS = 1
"""The teacher's pass and the auxiliary loss run beside the student's pass."""


@cache
def _stream(device: torch.device, index: int) -> torch.cuda.Stream:
    # Cached, since cuBLAS keeps a workspace for each stream. High-priority streams come from their own pool.
    return torch.cuda.Stream(device, priority=-1)


class SideStreams:
    """`count` streams, which are joined on exit. With a count of 0, all work runs on the current stream."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._device, self._count = device, count
        self._busy: dict[int, tuple[object, ...]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for index in list(self._busy):
            self._join(index)

    def index(self, task: int) -> int:
        return task % self._count if self._count else 0

    @contextmanager
    def fork(self, task: int, *inputs: object) -> Iterator[None]:
        """Runs the block on a side stream, after all that the main stream has queued so far.

        `inputs` are the main stream's tensors that it reads. They are held, or that stream would reuse their memory.
        """
        if not self._count:
            yield
            return
        index = self.index(task)
        if index in self._busy:
            self._join(index)
        stream, self._busy[index] = _stream(self._device, index), inputs
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            yield

    def _join(self, index: int) -> None:
        torch.cuda.current_stream(self._device).wait_stream(_stream(self._device, index))
        del self._busy[index]
