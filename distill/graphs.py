"""Replays a micro-batch's forward and backward passes as one CUDA graph. A small model is otherwise launch-bound."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from linconvert.convert.terminal import plain, warn
from linconvert.distill.batches import StepRows


class Graphs:
    """One graph for each shape of input, in one pool of memory.

    `compute` must add its gradients to tensors that never move, and return its losses.
    """

    def __init__(self, compute: Callable[[StepRows], Tensor], device: torch.device) -> None:
        self._compute, self._device = compute, device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, StepRows, Tensor]] = {}
        self._broken = False

    def __call__(self, rows: StepRows) -> Tensor:
        if self._broken:
            return self._compute(rows.to(self._device))
        if rows.inputs.shape not in self._graphs:
            return self._run_and_capture(rows.to(self._device))
        graph, static, losses = self._graphs[rows.inputs.shape]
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
        # An older graph that the collector happened to destroy meanwhile would spoil the capture.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream), _refusing_syncs():
                losses = self._compute(static)
        except RuntimeError as error:
            warn(f"Training without CUDA graphs: {plain(error, limit=200)}")
            self._broken = True
            self._graphs.clear()
        else:
            self._graphs[static.inputs.shape] = graph, static, losses


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Have torch refuse to wait for the card. If the driver refused instead, the capture could not be ended cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
