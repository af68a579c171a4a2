"""Gets through a peer's autotuning quickly: compiles all its candidates on all cores, then times each one briefly."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from timing import times_ms
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import MockTensor


class Launch(NamedTuple):
    kernel: Any
    arguments: list[Any]
    options: dict[str, Any]


# Kernels cannot be pickled, so the compiling processes inherit this by forking.
_launches: dict[str, Launch] = {}


def _signature(launch: Launch) -> str:
    """Equal for launches that Triton serves with the same binary."""
    constants = {parameter.name for parameter in launch.kernel.params if parameter.is_constexpr}

    def matters(name: str, value: Any) -> object:
        if isinstance(value, MockTensor):
            return value.dtype
        if isinstance(value, tuple):
            return [matters(name, part) for part in value]
        if type(value) is int and name in launch.kernel.arg_names and name not in constants:
            return value == 1, value % 16 == 0, value >= 2**31
        return value

    named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.options
    return repr((id(launch.kernel), [(name, matters(name, value)) for name, value in sorted(named.items())]))


@contextmanager
def _tuning_by(measure: Callable[[Callable[[], None]], float]) -> Iterator[None]:
    """Autotuners rank their candidates by `measure`, and forget the ranking afterwards."""
    bench, tuners = Autotuner._bench, []

    def replaced(tuner: Any, *arguments: Any, **options: Any) -> Any:
        tuners.append(tuner)
        tuner.do_bench = lambda call, quantiles: [measure(call)] * len(quantiles)
        return bench(tuner, *arguments, **options)

    try:
        with patch.object(Autotuner, "_bench", replaced):
            yield
    finally:
        for tuner in tuners:
            tuner.cache.clear()


@contextmanager
def quick_tuning() -> Iterator[None]:
    """Times each candidate for about 3 ms, where Triton takes 125."""

    def measure(call: Callable[[], None]) -> float:
        first = times_ms(call, 2)[1]
        return first if first > 3 else min(times_ms(call, min(int(3 / first) + 1, 8)))

    with _tuning_by(measure):
        yield


def _mocked(value: Any) -> Any:
    """`value` without its tensors, which would stay on the GPU."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_mocked, value))
    return MockTensor(value.dtype) if isinstance(value, torch.Tensor) else value


@contextmanager
def recording() -> Iterator[None]:
    """Notes every launch, with every candidate of an autotuner, and runs none."""

    def note(kernel: Any, *arguments: Any, grid: object, warmup: bool, **options: Any) -> None:
        launch = Launch(kernel, list(map(_mocked, arguments)), {name: _mocked(x) for name, x in options.items()})
        _launches.setdefault(_signature(launch), launch)

    def measure(call: Callable[[], None]) -> float:
        call()
        return 1.0

    run = Autotuner.run

    # Launches that share a ranking can still need binaries of their own, and any candidate may win it.
    def tune_afresh(tuner: Any, *arguments: Any, **options: Any) -> Any:
        tuner.cache.clear()
        return run(tuner, *arguments, **options)

    with (
        patch.object(triton.JITFunction, "run", note),
        patch.object(Autotuner, "run", tune_afresh),
        _tuning_by(measure),
    ):
        yield


class _AbsentDriver:
    """Answers for the GPU in a forked process, which cannot use CUDA."""

    def __init__(self, target: object) -> None:
        self.get_current_target = lambda: target
        self.get_current_device = lambda: -1
        self.get_current_stream = lambda device: 0


def _compile(signature: str) -> str | None:
    kernel, arguments, options = _launches[signature]
    try:
        kernel.run(*arguments, grid=(1,), warmup=True, **options)
    except Exception as error:  # An autotuner skips candidates that do not compile.
        return f"{kernel.__name__}: {error!r:.200}"
    return None


def compile_recorded(seconds: float) -> None:
    """Compiles the noted launches into Triton's cache on disk, for at most `seconds`."""
    driver, deadline = _AbsentDriver(triton.runtime.driver.active.get_current_target()), time.monotonic() + seconds
    context, cores = multiprocessing.get_context("fork"), len(os.sched_getaffinity(0))
    with context.Pool(cores, triton.runtime.driver.set_active, (driver,)) as pool:
        results = pool.imap_unordered(_compile, list(_launches))
        for done in range(len(_launches)):
            try:
                if failure := results.next(max(deadline - time.monotonic(), 0)):
                    print(f"not compiled: {failure}", flush=True)
            except multiprocessing.TimeoutError:
                print(f"compiled {done} of {len(_launches)} kernels in the time allowed; run again to go on")
                return
    print(f"compiled {len(_launches)} kernels")
