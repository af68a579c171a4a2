"""Records the launches of one call and makes them again on other tensors, without the Python between them.

A short prompt waits for the host, and all layers of a pass launch the same things. A CUDA graph would do as well, but
capturing one disturbs other threads, and it keeps memory of its own.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .ops_launch import intercepting, local

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)
_MOST_RECORDINGS = 2
"""Each keeps its scratch tensors until the pass ends: 250 MiB for 4,096 tokens of Llama-3-8B."""
# A dispatch mode saves and restores flags of the whole process, so two must not overlap.
_recording = threading.Lock()

Values = list[Tensor]
"""The inputs, then every result so far that is made anew in each replay."""
Changing = list[tuple[int, Callable[[Values], Any]]]
"""The places among a step's arguments that are filled in from the values, and how."""


class _Step(NamedTuple):
    call: Callable[..., Any]
    fixed: list[Any]
    changing: Changing
    keeps_result: bool


def repeat(call: Callable[[], Tensor], inputs: Sequence[Tensor], kind: Hashable, recordings: dict[Any, Any]) -> Tensor:
    """`call()`, without gradients. From the third call of a `kind` on, its recorded launches run on the new `inputs`.

    Among calls of one kind, the launches may depend on nothing but the layout of `inputs`, and every other tensor that
    they read must stay as it is. The first call may build such tensors, so the second is the one recorded.
    """
    device = inputs[0].device
    if len({id(x) for x in inputs if type(x) in (Tensor, nn.Parameter) and x.device == device}) < len(inputs):
        return call()
    # Triton compiles for a pointer's alignment, and a recording reuses its scratch tensors.
    layout = tuple((x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in inputs)
    key = kind, layout, torch.cuda.current_stream(device) if device.type == "cuda" else None
    if steps := recordings.get(key):
        return _replay(steps, list(inputs))
    if steps is None or sum(map(bool, recordings.values())) >= _MOST_RECORDINGS or not _recording.acquire(False):
        recordings[key] = []
        return call()
    recorder = _Recorder(inputs)
    try:
        with recorder, intercepting(recorder.launch):
            result = call().clone()
    finally:
        _recording.release()
    recordings[key] = recorder.steps
    return result


def _replay(steps: list[_Step], values: Values) -> Tensor:
    for call, fixed, changing, keeps_result in steps:
        result = call(*_filled(fixed, changing, values))
        if keeps_result:
            values += _tensors(result)
    return values[-1]


def _filled(fixed: list[Any], changing: Changing, values: Values) -> list[Any]:
    arguments = fixed.copy()
    for place, fill in changing:
        arguments[place] = fill(values)
    return arguments


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[_Step] = []
        self.values: Values = []
        self.places: dict[int, int] = {}
        self._keep(inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A number can only come from a check of arguments on the CPU.
        if local.intercept is None or func.overloadpacket in _ALLOCATIONS or isinstance(result, (int, float)):
            return result
        if func.is_view and id(args[0]) not in self.places and _shares_memory(_tensors(result)[0], args[0]):
            return result
        assert not any(map(self._filler, (kwargs or {}).values())), f"{func} has a tensor among its keywords"
        self._add(partial(func, **kwargs) if kwargs else func, args, True)
        self._keep(_tensors(result))
        return result

    def launch(self, function: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        with intercepting(None):  # Triton's interpreter calls torch.
            compiled = function[grid](*args, **kwargs)
        named = [kwargs[name] for name in function.arg_names[len(args) :]]
        self._add(function[grid] if compiled is None else compiled[(*grid, 1, 1)[:3]], (*args, *named), False)

    def _keep(self, tensors: Sequence[Tensor]) -> None:
        self.places |= {id(x): len(self.values) + i for i, x in enumerate(tensors)}
        self.values += tensors

    def _add(self, call: Callable[..., Any], arguments: Sequence[Any], keeps_result: bool) -> None:
        self.steps.append(_Step(call, *self._split(arguments), keeps_result))

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], Changing]:
        fillers = [self._filler(argument) for argument in arguments]
        fixed = [None if fill else argument for argument, fill in zip(arguments, fillers, strict=True)]
        return fixed, [(place, fill) for place, fill in enumerate(fillers) if fill]

    def _filler(self, argument: Any) -> Callable[[Values], Any] | None:
        """How a replay gets this argument, unless it is the same in all."""
        if isinstance(argument, Tensor):
            return itemgetter(self.places[id(argument)]) if id(argument) in self.places else None
        if not isinstance(argument, (tuple, list)):
            return None
        fixed, changing = self._split(argument)
        make = getattr(type(argument), "_make", type(argument))
        return (lambda values: make(_filled(fixed, changing, values))) if changing else None


def _tensors(result: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
