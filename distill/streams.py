"""Side streams for work that the main stream need not wait for. In a CUDA graph their small kernels overlap."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Self

import torch

LAYERWISE = 4
"""Layers that learn at once, beside the teacher's pass."""
END_TO_END = 1
"""The teacher's pass and the priorities run beside the student's pass."""


@cache
def _stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    # cuBLAS keeps a workspace for each stream that it has seen. The high priority is a pool of streams of its own.
    return torch.cuda.Stream(device, priority=-1)


class Streams:
    """`count` streams, which the current one waits for at the block's end. With none, work runs where it stands."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._device, self._count = device, count
        self._busy: dict[int, tuple[object, ...]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for lane in list(self._busy):
            self._join(lane)

    def lane(self, task: int) -> int:
        return task % self._count if self._count else 0

    @contextmanager
    def fork(self, task: int, *inputs: object) -> Iterator[None]:
        """Run the block after all that is queued so far.

        `inputs` are the main stream's tensors that it reads. They are held, or that stream would reuse their memory.
        """
        if not self._count:
            yield
            return
        lane = self.lane(task)
        if lane in self._busy:
            self._join(lane)
        stream, self._busy[lane] = _stream(self._device, lane), inputs
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            yield

    def _join(self, lane: int) -> None:
        torch.cuda.current_stream(self._device).wait_stream(_stream(self._device, lane))
        del self._busy[lane]
