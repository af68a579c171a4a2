"""Gradient accumulation over micro-batches, with a retry on out-of-memory and CUDA graphs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from linconvert.common.devices import release_memory
from linconvert.common.terminal import plain, warn
from linconvert.distill.batches import TrainingBatch
from linconvert.distill.memory import Checkpointing, MicroBatchConfig
from linconvert.linattn.modeling.cuda_graph import capture, capture_stream

ForwardBackward = Callable[[TrainingBatch, MicroBatchConfig], Tensor]
"""Adds a micro-batch's gradients to the accumulated ones, and returns its losses."""


class GradientAccumulator:
    """Accumulates a step's gradients over micro-batches.

    `first_config` gives the micro-batch config to try first for a (batch size, sequence length). On out-of-memory it
    drops CUDA graphs, halves the micro-batch, then raises checkpointing up to `max_level`. With None it re-raises.
    """

    def __init__(
        self,
        forward_backward: ForwardBackward,
        first_config: Callable[[int, int], MicroBatchConfig],
        max_level: Checkpointing | None,
        device: torch.device,
    ) -> None:
        self._forward_backward, self._first_config = forward_backward, first_config
        self._max_level, self._device = max_level, device
        self._configs: dict[int, MicroBatchConfig] = {}
        """By sequence length."""
        self._graphs: TrainingGraphs | None = None

    def invalidate_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.invalidate()

    def __call__(
        self, batch: TrainingBatch, zero_grad: Callable[[], None], after: Callable[[TrainingBatch], None] | None = None
    ) -> Tensor:
        """The step's losses. `zero_grad` runs before each attempt, and `after` follows each micro-batch."""
        batch_size, seq_len = batch.shape
        if seq_len not in self._configs:
            self._configs[seq_len] = self._first_config(batch_size, seq_len)
        while True:
            try:
                zero_grad()
                losses = []
                for micro_batch in batch.split(self._configs[seq_len].batch_size):
                    losses.append(self._run(micro_batch))
                    if after:
                        after(micro_batch)
                return torch.stack(losses).sum(0)
            except torch.OutOfMemoryError:
                if not self._use_less_memory(seq_len):
                    raise
            # Inside the except block, the traceback still holds the failed attempt's tensors.
            release_memory()

    def _run(self, batch: TrainingBatch) -> Tensor:
        if not self._configs[batch.shape[1]].graph:
            return self._run_on_device(batch.to(self._device))
        if self._graphs is None:
            self._graphs = TrainingGraphs(self._run_on_device, self._device)
        return self._graphs(batch)

    def _run_on_device(self, batch: TrainingBatch) -> Tensor:
        return self._forward_backward(batch, self._configs[batch.shape[1]])

    def _use_less_memory(self, seq_len: int) -> bool:
        """Takes the next measure that saves memory. False if none is left."""
        config = self._configs[seq_len]
        if self._max_level is None:
            return False
        if self._graphs is not None:
            self._graphs = None
            self._configs = {length: other._replace(graph=False) for length, other in self._configs.items()}
        elif config.batch_size > 1:
            self._configs[seq_len] = config._replace(batch_size=(config.batch_size + 1) // 2)
        elif config.checkpointing < self._max_level:
            self._configs[seq_len] = config._replace(checkpointing=Checkpointing(config.checkpointing + 1))
        else:
            return False
        return True


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: TrainingBatch
    losses: Tensor


class TrainingGraphs:
    """Replays the forward and backward passes as one CUDA graph: a small model is otherwise bound by kernel launches.

    Each input shape has a graph, and all share one memory pool. `run` must accumulate its gradients in tensors that
    never move, and return its losses.
    """

    def __init__(self, run: Callable[[TrainingBatch], Tensor], device: torch.device) -> None:
        self._run, self._device, self._pool = run, device, torch.cuda.graph_pool_handle()
        self._captured: dict[tuple[int, int], _Captured] = {}
        self._valid: set[tuple[int, int]] = set()
        self._failed = False

    def invalidate(self) -> None:
        """Call this when `run` has come to use other tensors. Graphs stay until replaced, to keep the pool alive."""
        self._valid.clear()

    def __call__(self, batch: TrainingBatch) -> Tensor:
        if self._failed:
            return self._run(batch.to(self._device))
        if batch.shape not in self._valid:
            return self._run_and_capture(batch.to(self._device))
        captured = self._captured[batch.shape]
        for static, tensor in zip(captured.inputs.tensors(), batch.tensors(), strict=True):
            static.copy_(tensor, non_blocking=True)
        captured.graph.replay()
        return captured.losses.clone()

    def _run_and_capture(self, batch: TrainingBatch) -> Tensor:
        """The first micro-batch of a shape runs eagerly, which compiles the kernels. The capture executes nothing."""
        # Autograd ties a parameter's gradient to the stream of its first use, so that must be the capture's.
        current, stream = torch.cuda.current_stream(self._device), capture_stream(self._device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                losses = self._run(batch)
        finally:
            current.wait_stream(stream)
        if batch.shape not in self._captured:
            # The pool is about to grow, and during a capture the allocator cannot free cached memory to make room.
            release_memory()
        try:
            graph, static_losses = capture(lambda: self._run(batch), self._device, self._pool)
        except RuntimeError as error:
            warn(f"Training without CUDA graphs: {plain(error, limit=200)}")
            self._failed = True
            self._captured.clear()
        else:
            self._captured[batch.shape] = _Captured(graph, batch, static_losses)
            self._valid.add(batch.shape)
        return losses
