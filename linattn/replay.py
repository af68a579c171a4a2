"""Records the launches of one call and makes them again on other tensors, without the Python between them.

A short prompt waits for the host, and all layers of a pass launch the same things. A CUDA graph would do as well, but
capturing one disturbs other threads, and it keeps memory of its own.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .ops_launch import intercepting, local
from .replay_plan import Launch, Operation, Plan

_MOST_RECORDINGS = 2
"""On a device. Each keeps its scratch tensors until its pass ends: 250 MiB for 4,096 tokens of Llama-3-8B."""
_alive: defaultdict[torch.device, WeakSet[Plan]] = defaultdict(WeakSet)
_PLAIN = {Tensor, nn.Parameter}
# A dispatch mode saves and restores flags of the whole process, so two must not overlap.
_recording = threading.Lock()


def repeat(call: Callable[[], Tensor], inputs: Sequence[Tensor], kind: Hashable, recordings: dict[Any, Any]) -> Tensor:
    """`call()`, without gradients. Once a call of this `kind` is recorded, its launches run on the new `inputs`.

    Among calls of one kind, the launches may depend on nothing but the layout of `inputs`, and every other tensor that
    they read must stay as it is. If the recorded call builds such a tensor, so does every replay.
    The very first call is recorded, and another kind when it comes a second time.
    """
    if not _PLAIN.issuperset(map(type, inputs)):
        return call()
    device = inputs[0].device
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    # Triton compiles for a pointer's alignment, and a recording reuses its scratch tensors.
    key = kind, stream, *[(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for x in inputs]
    plan: Plan | None = recordings.get(key)
    if plan:
        return plan.run(inputs)

    wanted = (key in recordings or not recordings) and len(_alive[device]) < _MOST_RECORDINGS
    recordings[key] = None
    distinct = len({id(x) for x in inputs if x.device == device}) == len(inputs)
    if not (wanted and distinct and _recording.acquire(False)):
        return call()
    recorder = _Recorder(stream)
    try:
        with recorder, intercepting(recorder.launch):
            result = call()
    finally:
        _recording.release()
    recordings[key] = plan = Plan(inputs, recorder.events, result)
    _alive[device].add(plan)
    return result


class _Recorder(TorchDispatchMode):
    def __init__(self, stream: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stream = stream
        self.events: list[Operation | Launch] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A number can only come from a check of arguments on the CPU.
        if local.intercept is not None and not isinstance(result, (int, float)):
            self.events.append(Operation(func, args, kwargs or {}, [result] if isinstance(result, Tensor) else result))
        return result

    def launch(self, function: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        with intercepting(None):  # Triton's interpreter calls torch.
            compiled = function[grid](*args, **kwargs)
        arguments = (*args, *[kwargs[name] for name in function.arg_names[len(args) :]])
        if compiled is None:
            self.events.append(Launch(function[grid], arguments, takes_addresses=False))
        else:
            runner = partial(compiled[(*grid, 1, 1)[:3]], stream=self.stream)
            self.events.append(Launch(runner, arguments, takes_addresses=True))
