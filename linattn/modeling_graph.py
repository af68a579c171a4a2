"""Replays a decoding step as one CUDA graph. Nothing is compiled, so it is ready after two tokens."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# torch can capture only one graph at a time.
_capturing = threading.Lock()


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
        if not self._fits(inputs):
            # This ordinary call also compiles Triton's kernels and makes whatever is made on first use.
            self.forget()
            self.inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
            return self.forward(**self.inputs)

        for name, x in inputs.items():
            if isinstance(x, Tensor):
                self.inputs[name].copy_(x)
        if self.graph is None:
            self._capture()
        if self.graph is None:
            return self.forward(**inputs)
        self.graph.replay()
        return self.output

    def _fits(self, inputs: dict[str, Any]) -> bool:
        return inputs.keys() == self.inputs.keys() and all(_alike(x, self.inputs[name]) for name, x in inputs.items())

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            try:
                with torch.cuda.graph(graph, stream=_side_stream(self.device), capture_error_mode="thread_local"):
                    self.output = self.forward(**self.inputs)
            except RuntimeError as error:
                # Capturing runs no kernel, so the cache is as it was. A failed capture leaves its own stream current.
                torch.cuda.set_stream(stream)
                reason = str(error.__context__ or error).splitlines()[0]
                warnings.warn(f"Decoding without a CUDA graph, which could not be captured: {reason}", stacklevel=2)
                self.failed = True
            else:
                self.graph = graph


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures on a card, since cuBLAS keeps a workspace for each stream that it has seen."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        # Made during a capture, the workspace would pin that graph's memory for good.
        square = torch.ones(16, 16, device=device)
        torch.addmm(square[0], square @ square, square)
    return stream


def _alike(new: Any, old: Any) -> bool:
    if isinstance(new, Tensor):
        return isinstance(old, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
    return new is old


class GraphedDecoder:
    """A student's forward for one call of `generate`. Kept heads grow between replays, and are then captured anew."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.step = GraphedStep(model, model.device)
        self.length: int | None = None

    def __call__(self, **inputs: Any) -> Any:
        cache, ids = inputs[self.model.base_model.hooks.cache_name], inputs.get("input_ids")
        if ids is None or ids.shape[1] != 1:
            self.length = None
            return self.model(**inputs)
        self.length = (cache.get_seq_length() if self.length is None else self.length) + 1
        moved = [layer.kept.reserve(self.length) for layer in cache.layers if layer.kept is not None]
        if any(moved):
            self.step.forget()
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = inputs["attention_mask"][:, -1:]
        # The cache knows the positions.
        inputs.pop("position_ids", None)
        return self.step(**inputs)
