"""Lets a thread's kernel launches be intercepted, and uses that to compile a first call's kernels side by side."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch


class _Local(threading.local):
    intercept: Callable[..., None] | None = None
    """Is given the Triton function, the grid and the arguments, in place of a launch."""


local = _Local()
_compiled: set[Hashable] = set()


class Kernel:
    """A Triton kernel whose launches can be intercepted."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        intercept = local.intercept
        return self.function[grid] if intercept is None else partial(intercept, self.function, grid)


@contextmanager
def intercepting(intercept: Callable[..., None] | None) -> Iterator[None]:
    before, local.intercept = local.intercept, intercept
    try:
        yield
    finally:
        local.intercept = before


def compiled_together(kind: Hashable) -> AbstractContextManager[None]:
    """The first block of each `kind` makes its launches only at its end, having compiled them in a thread each.

    So nothing in the block but a kernel may read what a kernel writes.
    """
    return nullcontext() if kind in _compiled or local.intercept else _postponed(kind)


@contextmanager
def _postponed(kind: Hashable) -> Iterator[None]:
    launches: list[Callable[..., Any]] = []

    def postpone(function: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        launches.append(partial(function.run, *args, grid=grid, **kwargs))

    with intercepting(postpone):
        yield
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def compile_only(launch: Callable[..., Any]) -> None:
        # The launch compiles again whatever failed here, and reports it.
        with suppress(Exception), torch.cuda.device(card):
            launch(warmup=True)

    # Triton 3.6 saves and restores the warning filters in each thread. No pool starts once the main thread has ended.
    with warnings.catch_warnings(), suppress(RuntimeError), ThreadPoolExecutor(max(len(launches), 1)) as pool:
        pool.map(compile_only, launches)
    for launch in launches:
        launch(warmup=False)
    _compiled.add(kind)
