"""Computes a step's gradients in micro-batches, and makes them smaller when memory runs out.

Replays a micro-batch's forward and backward passes as one CUDA graph. A small model is otherwise launch-bound.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from linconvert.common.devices import release_memory
from linconvert.common.terminal import plain, warn
from linconvert.distill.batches import StepRows
from linconvert.distill.memory import Checkpointing, MicroBatch
from linconvert.linattn.modeling.cuda_graph import refusing_to_wait

Compute = Callable[[StepRows, MicroBatch], Tensor]
"""Adds a micro-batch's gradients to those there are, and returns its losses."""


class Stepper:
    """`guess` gives the first fit for a step of (rows, length). `most` relief may follow; None allows no retry."""

    def __init__(
        self,
        compute: Compute,
        guess: Callable[[int, int], MicroBatch],
        most: Checkpointing | None,
        device: torch.device,
    ) -> None:
        self._compute, self._guess, self._most, self._device = compute, guess, most, device
        self._fits: dict[int, MicroBatch] = {}
        self._graphs: Graphs | None = None

    def outdate_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.outdate()

    def __call__(
        self, rows: StepRows, begin: Callable[[], None], after: Callable[[StepRows], None] | None = None
    ) -> Tensor:
        """The step's losses. `begin` clears the gradients before each attempt, and `after` follows each micro-batch."""
        count, length = rows.inputs.shape[:2]
        if length not in self._fits:
            self._fits[length] = self._guess(count, length)
        while True:
            try:
                begin()
                losses = []
                for part in rows.split(self._fits[length].rows):
                    losses.append(self._run(part, length))
                    if after:
                        after(part)
                return torch.stack(losses).sum(0)
            except torch.OutOfMemoryError:
                if not self._retreat(length):
                    raise
            # Only out here has the traceback let go of the failed attempt's tensors.
            release_memory()

    def _run(self, rows: StepRows, length: int) -> Tensor:
        fit = self._fits[length]
        if not fit.graph:
            return self._compute(rows.to(self._device), fit)
        if self._graphs is None:
            self._graphs = Graphs(self._compute_for_graph, self._device)
        return self._graphs(rows)

    def _retreat(self, length: int) -> bool:
        """Give up the next thing that costs memory, if any is left."""
        fit = self._fits[length]
        if self._most is None:
            return False
        if self._graphs is not None:
            self._graphs = None
            self._fits = {length: fit._replace(graph=False) for length, fit in self._fits.items()}
        elif fit.rows > 1:
            self._fits[length] = fit._replace(rows=(fit.rows + 1) // 2)
        elif fit.relief < self._most:
            self._fits[length] = fit._replace(relief=Checkpointing(fit.relief + 1))
        else:
            return False
        return True

    def _compute_for_graph(self, rows: StepRows) -> Tensor:
        return self._compute(rows, self._fits[rows.inputs.shape[1]])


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
        for place, field in zip(static.tensors(), rows.tensors(), strict=True):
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
