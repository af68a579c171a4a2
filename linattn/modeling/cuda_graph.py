"""Replays a decoding step as one CUDA graph. Nothing is compiled, so it is ready after two tokens."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.modeling.attention import text_model
from linconvert.linattn.modeling.cache import student_layers
from linconvert.linattn.modeling.hooks import RESERVED

# A capture breaks other threads' sampling. So a call of `generate` waits for one to end before it starts, and
# nothing is captured while several are running.
_capturing = threading.Lock()
_generating: list[None] = []


@contextmanager
def generating() -> Iterator[None]:
    with _capturing:
        _generating.append(None)
    try:
        yield
    finally:
        _generating.pop()


def generating_alone() -> bool:
    return len(_generating) <= 1


@contextmanager
def capturing() -> Iterator[bool]:
    """Keeps other threads from starting `generate`, and says whether a graph may be captured."""
    with _capturing:
        yield generating_alone()


class GraphedStep:
    """Calls `forward` with keyword arguments, from a CUDA graph once it has seen the same kind of call before.

    Tensors are copied into the graph's own. Any other argument must stay the same object, and what `forward` changes
    must change in place. The result is overwritten by the next call.
    """

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self.forward, self.device = forward, device
        self.inputs: dict[str, Any] = {}
        self.graph: torch.cuda.CUDAGraph | None = None
        self.output: Any = None
        self.failed = False

    def forget(self) -> None:
        """Call this when something that the graph reads has moved."""
        self.inputs, self.graph, self.output = {}, None, None

    def __call__(self, **inputs: Any) -> Any:
        if self.failed:
            return self.forward(**inputs)
        if not self._matches(inputs):
            # This ordinary call also compiles Triton's kernels and makes whatever is made on first use.
            self.forget()
            self.inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
            return self.forward(**self.inputs)

        for name, x in inputs.items():
            if isinstance(x, Tensor):
                self.inputs[name].copy_(x)
        if self.graph is None:
            with capturing() as allowed:
                if allowed:
                    self._capture()
        if self.graph is None:
            return self.forward(**inputs)
        self.graph.replay()
        return self.output

    def _matches(self, inputs: dict[str, Any]) -> bool:
        return inputs.keys() == self.inputs.keys() and all(
            _same_signature(x, self.inputs[name]) for name, x in inputs.items()
        )

    def _capture(self) -> None:
        # During a capture the allocator cannot free cached memory to make room.
        torch.cuda.empty_cache()
        try:
            self.graph, self.output = capture(lambda: self.forward(**self.inputs), self.device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Capturing runs no kernel, so the cache is as it was.
            reason = str(error).partition("\n")[0]
            warnings.warn(f"Decoding without a CUDA graph, which could not be captured: {reason}", stacklevel=2)
            self.failed = True


def capture(run: Callable[[], Any], device: torch.device, pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Records `run` without executing it. Returns the graph, and the output that each replay overwrites.

    Unlike `torch.cuda.graph` it neither synchronizes nor empties the allocator's cache, so it is cheap to repeat.
    Graphs that never run at the same time may share a memory `pool`.
    """
    graph, stream, collecting = torch.cuda.CUDAGraph(), capture_stream(device), gc.isenabled()
    stream.wait_stream(torch.cuda.current_stream(device))
    # If the garbage collector destroyed an older graph now, that would invalidate the capture.
    gc.disable()
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            # Other threads may go on using CUDA, for example to pin memory.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with _forbidding_sync():
                    return graph, run()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
        if collecting:
            gc.enable()


@contextmanager
def _forbidding_sync() -> Iterator[None]:
    """Makes torch raise on a host synchronization. If the driver refused it, torch could not end the capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures on a GPU, since cuBLAS keeps a workspace for each stream that it has seen."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        # Made during a capture, the workspace would pin that graph's memory for good.
        square = torch.ones(16, 16, device=device)
        torch.addmm(square[0], square @ square, square)
    return stream


def _same_signature(new: Any, old: Any) -> bool:
    if isinstance(new, Tensor):
        return isinstance(old, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
    return new is old


class GraphedDecoder:
    """A student's forward for one call of `generate`. Kept heads grow between replays, and are then captured anew."""

    def __init__(self, model: Any) -> None:
        self.model, self.hooks = model, text_model(model).hooks
        self.step = GraphedStep(model, model.device)
        self.length: int | None = None
        self.seen: Tensor | None = None

    def __call__(self, **inputs: Any) -> Any:
        layers, ids = student_layers(inputs[self.hooks.cache_name]), inputs.get("input_ids")
        if ids is None or ids.shape[1] != 1 or not layers or (seen := layers[0].seen) is None:
            self.length = None
            return self.model(**inputs)
        if self.length is None or seen is not self.seen:
            # Reordering a cache's batch gives it new tensors.
            self.seen, self.length = seen, int(seen.max())
            self.step.forget()
        self.length += 1
        self.hooks.check_length(self.length)
        moved = [layer.kept.reserve(self.length) for layer in layers if layer.kept is not None]
        if any(moved):
            self.step.forget()
        # `generate` lets these grow with the text, but a graph needs fixed shapes.
        for name in ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][..., -1:]
        return self.step(**inputs, **{RESERVED: True})
