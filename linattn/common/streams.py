"""Lets independent launches overlap, where a chain of small kernels would leave the GPU idle."""

from collections.abc import Callable
from functools import cache
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

Computed = TypeVar("Computed")

LARGE = 2**26
"""With more elements than this, the host is far enough ahead of the GPU for launches to overlap without a graph."""


@cache
def _side_stream(device: torch.device, number: int, urgent: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-urgent)


class Branch(Generic[Computed]):
    """Work that was started on a stream of its own, or on the current one if `stream` is None."""

    def __init__(self, call: Callable[[], Computed], stream: torch.cuda.Stream | None) -> None:
        # The allocator knows only the stream that made a tensor, so what `call` reads must live until the join.
        self.call, self.stream = call, stream
        if stream is None:
            self.result = call()
        else:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
            with torch.cuda.stream(stream):
                self.result = call()

    def join(self) -> Computed:
        """Makes the current stream wait for the result."""
        if self.stream is not None:
            torch.cuda.current_stream(self.stream.device).wait_stream(self.stream)
        return self.result


class Branches:
    """A block in which branches start, and at whose end all are joined: a capture with a loose stream cannot end.

    Outside a capture they run in turn, which costs the host less, unless `like` is `LARGE`.
    """

    def __init__(self, like: Tensor, enabled: bool) -> None:
        self.device = like.device
        self.streams: list[torch.cuda.Stream] = []
        """Those to join, which include that of a branch that raised."""
        self.started: list[Branch[Any]] = []
        """They keep their tensors alive until the join."""
        self.overlap = enabled and like.is_cuda and (like.numel() > LARGE or torch.cuda.is_current_stream_capturing())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self.streams:
            torch.cuda.current_stream(self.device).wait_stream(stream)
        self.started.clear()

    def start(self, call: Callable[[], Computed], urgent: bool = False) -> Branch[Computed]:
        """`call` must not use cuBLAS, whose workspace for a new stream would pin the graph's memory for good.

        An `urgent` branch's programs start before those that are waiting, which suits a chain of small kernels.
        """
        if not self.overlap:
            return Branch(call, None)
        self.streams.append(_side_stream(self.device, len(self.streams), urgent))
        self.started.append(branch := Branch(call, self.streams[-1]))
        return branch
