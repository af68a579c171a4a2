"""The values of --to. Each is a `Method`: all that the tool knows about a kind of layer, and an export does not need.

This file imports no torch, so that a recipe can be checked at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from linconvert.common.errors import UserError

if TYPE_CHECKING:
    from linconvert.methods.base import Method

_BUILT_IN = {
    "gated": "hybrid",
    "loglinear": "hybrid",
    "mamba2": "mamba2",
    "loglinear-mamba2": "mamba2",
    "delta": "delta",
}
"""Each name's module in this package. Importing it registers the method."""
_registered: dict[str, "Method"] = {}


def register(method: "Method") -> None:
    """Makes `method.name` a value of --to in this process."""
    _registered[method.name] = method


def method_names() -> tuple[str, ...]:
    return tuple(dict.fromkeys([*_BUILT_IN, *_registered]))


def get_method(name: str) -> "Method":
    if name not in method_names():
        raise UserError(f"{name!r} is not a kind of layer that this linconvert has: {', '.join(method_names())}.")
    if name not in _registered:
        import_module(f"{__name__}.{_BUILT_IN[name]}")
    return _registered[name]
