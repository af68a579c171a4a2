"""Time and memory on the GPU. Without one, the host's clock stands in, so that a benchmark's logic can be tested."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def times_ms(call: Callable[[], object], count: int) -> list[float]:
    """The times of `count` calls in a row. The host runs ahead, so its time shows only where it holds the GPU up."""
    if DEVICE == "cpu":
        clock = [time.perf_counter()]
        for _ in range(count):
            call()
            clock.append(time.perf_counter())
        return [(end - start) * 1e3 for start, end in itertools.pairwise(clock)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def median_ms(call: Callable[[], object], budget_ms: float = 80) -> float:
    """After two calls to warm up, the median of as many as fit in `budget_ms`, and of 3 to 100."""
    estimate = times_ms(call, 2)[1]
    return statistics.median(times_ms(call, min(max(int(budget_ms / estimate), 3), 100)))


def host_ms(call: Callable[[], object]) -> float:
    """The median time that `call` takes to return. A whole call that takes no longer than this waits for the host."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return statistics.median(times)


def peak_bytes(call: Callable[[], object]) -> int | None:
    """The most that `call` allocates on the GPU at once, results included."""
    if DEVICE == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def flops_per_second() -> float:
    """The rate of a large matrix product: in bfloat16 on a GPU, and in float32 on a CPU."""
    size, dtype = (8192, torch.bfloat16) if DEVICE == "cuda" else (512, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
    return 2e3 * size**3 / median_ms(lambda: matrix @ matrix)


def bytes_per_ms() -> float:
    """The bandwidth of a large copy, counting what it reads and what it writes."""
    source = torch.randn(2**28 if DEVICE == "cuda" else 2**20, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source))
