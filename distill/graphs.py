"""Replays a micro-batch's forward and backward passes as one CUDA graph. A small model is otherwise launch-bound."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from linconvert.convert.terminal import plain, warn
from linconvert.distill.batches import StepRows
from linconvert.distill.budget import release_memory
from linconvert.linattn.modeling_graph import refusing_to_wait


class Graphs:
    """One graph for each shape of input, in one pool of memory.

    `compute` must add its gradients to tensors that never move, and return its losses.
    """

    def __init__(self, compute: Callable[[StepRows], Tensor], device: torch.device) -> None:
        self._compute, self._device = compute, device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, StepRows, Tensor]] = {}
        self._current: set[torch.Size] = set()
        self._broken = False

    def outdate(self) -> None:
        """Call this when `compute` has come to use other tensors. Graphs stay until replaced, to keep the pool."""
        self._current.clear()

    def __call__(self, rows: StepRows) -> Tensor:
        if self._broken:
            return self._compute(rows.to(self._device))
        if rows.inputs.shape[:2] not in self._current:
            return self._run_and_capture(rows.to(self._device))
        graph, static, losses = self._graphs[rows.inputs.shape[:2]]
        for place, field in zip(static, rows, strict=True):
            place.copy_(field, non_blocking=True)
        graph.replay()
        return losses.clone()

    def _run_and_capture(self, static: StepRows) -> Tensor:
        """The first micro-batch of a shape runs eagerly, which compiles the kernels. Capturing then runs nothing."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                losses = self._compute(static)
                self._capture(static)
        finally:
            current.wait_stream(self._stream)
        return losses

    def _capture(self, static: StepRows) -> None:
        graph, shape = torch.cuda.CUDAGraph(), static.inputs.shape[:2]
        if shape not in self._graphs:
            # The pool is about to grow, and nothing can be given back to the driver during a capture.
            release_memory()
        try:
            with _capturing(graph, self._pool), refusing_to_wait():
                losses = self._compute(static)
        except RuntimeError as error:
            warn(f"Training without CUDA graphs: {plain(error, limit=200)}")
            self._broken = True
            self._graphs.clear()
        else:
            self._graphs[shape] = graph, static, losses
            self._current.add(shape)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph` without its wait and clean-up, which would cost a streamed block more than its steps do."""
    # An older graph that the collector happened to destroy meanwhile would spoil the capture.
    collecting = gc.isenabled()
    gc.disable()
    try:
        # Another thread may be pinning the next block's weights.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        if collecting:
            gc.enable()
