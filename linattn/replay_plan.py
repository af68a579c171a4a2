"""Turns what one call did into the fewest steps that do it again for other inputs.

Allocations are made once and reused, except the result's. Views cost no step: a kernel is given an address, and a
torch operation one `as_strided` of the tensor behind the view.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)
_NUMBERS = {int, float, bool, type(None)}

Values = list[Tensor]
"""The inputs, then every result so far that is made anew in each replay."""
Filler = Callable[[Values], Any]
Changing = list[tuple[int, Filler]]
"""The places among a step's arguments that are filled in from the values, and how."""


class Operation(NamedTuple):
    call: Any
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    results: Sequence[Tensor]


class Launch(NamedTuple):
    call: Callable[..., Any]
    arguments: Sequence[Any]
    takes_addresses: bool
    """A compiled kernel does, and Triton then spares itself asking the driver about each. The interpreter does not."""


class Plan:
    def __init__(self, inputs: Sequence[Tensor], events: Sequence[Operation | Launch], result: Tensor) -> None:
        self._steps: list[tuple[Callable[..., Any], list[Any], Changing, bool]] = []
        tensors = _Tensors(inputs)
        for event in events:
            if isinstance(event, Launch):
                self._steps.append((event.call, *tensors.split(event.arguments, event.takes_addresses), False))
            elif _only_views(event):
                tensors.add_views(event.results, event.arguments[0])
            elif event.call.overloadpacket not in _ALLOCATIONS or _shares_memory(event.results[0], result):
                assert not tensors.split(list(event.keywords.values()), False)[1], f"{event.call} has a tensor keyword"
                call = partial(event.call, **event.keywords) if event.keywords else event.call
                self._steps.append((call, *tensors.split(event.arguments, False), True))
                tensors.add_values(event.results)
        self._result = tensors.split([result], False)
        self._scratch = tensors.addressed

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        values = list(inputs)
        for call, fixed, changing, keeps_results in self._steps:
            results = call(*_filled(fixed, changing, values))
            if keeps_results:
                values += [results] if isinstance(results, Tensor) else results
        result: Tensor = _filled(*self._result, values)[0]
        return result


def _filled(fixed: list[Any], changing: Changing, values: Values) -> list[Any]:
    arguments = fixed.copy()
    for place, fill in changing:
        arguments[place] = fill(values)
    return arguments


def _only_views(operation: Operation) -> bool:
    """In inference mode, `to` and `reshape` arrive as views even where they copy."""
    if not operation.call.is_view:
        return False
    base, view = operation.arguments[0], operation.results[0]
    return view.dtype == base.dtype and _shares_memory(view, base)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


class _Tensors:
    """Where a replay finds the counterpart of each recorded tensor. The others are the same in every replay."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._values: Values = []
        self._places: dict[int, int] = {}
        self.addressed: list[Tensor] = []
        """Those others that steps know only by address, and that must therefore be kept alive."""
        self.add_values(inputs)

    def add_values(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._places[id(tensor)] = len(self._values)
            self._values.append(tensor)

    def add_views(self, views: Sequence[Tensor], base: Tensor) -> None:
        if id(base) in self._places:
            self._places |= dict.fromkeys(map(id, views), self._places[id(base)])

    def split(self, arguments: Sequence[Any], addresses: bool) -> tuple[list[Any], Changing]:
        """The arguments that are the same in all replays, and how to get the rest."""
        fixed, changing = list(arguments), []
        for place, argument in enumerate(arguments):
            if type(argument) not in _NUMBERS:
                fixed[place], fill = self._argument(argument, addresses)
                if fill:
                    changing.append((place, fill))
        return fixed, changing

    def _argument(self, argument: Any, addresses: bool) -> tuple[Any, Filler | None]:
        if isinstance(argument, (tuple, list)):
            fixed, changing = self.split(argument, addresses)
            make = getattr(type(argument), "_make", type(argument))
            return (None, lambda values: make(_filled(fixed, changing, values))) if changing else (make(fixed), None)
        if not isinstance(argument, Tensor):
            return argument, None
        if id(argument) in self._places:
            return None, self._filler(argument, addresses)
        if not addresses:
            return argument, None
        self.addressed.append(argument)
        return argument.data_ptr(), None

    def _filler(self, tensor: Tensor, address: bool) -> Filler:
        place = self._places[id(tensor)]
        base = self._values[place]
        if address:
            offset = tensor.data_ptr() - base.data_ptr()
            return (lambda values: values[place].data_ptr() + offset) if tensor.numel() else lambda _: 0
        if tensor is base:
            return itemgetter(place)
        shape, strides, skipped = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        return lambda values: values[place].as_strided(shape, strides, values[place].storage_offset() + skipped)
