"""Times one model's prefill and decoding."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.cache_utils import Cache

from linconvert.convert.folder import SPEC_KEY
from linconvert.data.teacher.cache import cache_keyword
from linconvert.data.teacher.sampling import ATTENTION_BACKENDS
from linconvert.linattn.common.backend import use_triton
from linconvert.linattn.modeling.attention import text_model
from linconvert.linattn.modeling.cache import StudentCache
from linconvert.linattn.modeling.cuda_graph import GraphedDecoder, GraphedStep
from linconvert.linattn.modeling.prefill_graph import allow_prefill_graphs

_ENOUGH_SECONDS = 0.5
_SLOW_CPU_SECONDS = 5.0
GENERATED = 32
SINGLE_SEQUENCE_STEPS = 128
"""A default window, so that choosing the held tokens counts once."""


def seconds(call: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    call()
    return now() - start


def best_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The best of several runs. On a GPU there are at least three: the first may compile, and the second capture."""
    times = [seconds(call, device)]
    if device.type != "cpu" or times[0] < _SLOW_CPU_SECONDS:
        while len(times) < (2 if device.type == "cpu" else 3) or (sum(times[1:]) < _ENOUGH_SECONDS and len(times) < 10):
            times.append(seconds(call, device))
    return min(times)


def fastest_attention(q: tuple[int, ...], k: tuple[int, ...], model: Any) -> AbstractContextManager[None]:
    """Prefers whichever of torch's fused attention kernels is faster on queries and keys of these shapes."""
    if model.device.type != "cuda":
        return nullcontext()
    queries, keys = (torch.randn(shape, dtype=model.dtype, device=model.device) for shape in (q, k))

    def attend() -> None:
        for _ in range(4):
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, keys, is_causal=q[2] == k[2], enable_gqa=True
            )

    times = {}
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with suppress(RuntimeError), sdpa_kernel(backend):
            times[backend] = best_seconds(attend, model.device)
    order = [*sorted(times, key=times.__getitem__), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    preferred: AbstractContextManager[None] = sdpa_kernel(order, set_priority=True)
    return preferred


def prefill(model: Any, length: int) -> dict[str, Any]:
    """Reading one prompt into a cache, as `generate` does. The peak leaves out the weights."""
    ids = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    graphed = hasattr(model.config, SPEC_KEY) and model._can_capture()

    def read() -> None:
        cache = None
        if graphed:
            cache = StudentCache(text_model(model).hooks.spec, config=model.config)
            allow_prefill_graphs(model, cache)
        model(ids, use_cache=True, logits_to_keep=1, **{cache_keyword(model): cache})

    with _peak_memory(model.device) as peak:
        best = best_seconds(read, model.device)
    return {"tokens_per_second": length / best, **peak}


@contextmanager
def _peak_memory(device: torch.device) -> Iterator[dict[str, int]]:
    """Afterwards holds "peak_bytes", the most that was allocated beyond what was there. Only CUDA keeps count."""
    peak: dict[str, int] = {}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    yield peak
    if device.type == "cuda":
        peak["peak_bytes"] = torch.cuda.max_memory_allocated(device) - before


def decode(model: Any, cache: Cache, batch_size: int, length: int) -> dict[str, Any]:
    """Greedy steps from `cache`, on a GPU from a CUDA graph."""
    device, is_student = model.device, hasattr(model.config, "linconvert")
    step: Any = model
    if device.type == "cuda" and not is_student:
        step = GraphedStep(model, device)
    elif use_triton("auto", device, model.dtype):
        step = GraphedDecoder(model)
    ids = torch.randint(model.config.vocab_size, (batch_size, 1), device=device)
    positions = None if is_student else torch.full_like(ids, min(length, model.config.max_position_embeddings) - 1)
    cache_name = cache_keyword(model)

    def run(steps: int) -> None:
        for _ in range(steps):
            logits = step(input_ids=ids, position_ids=positions, use_cache=True, **{cache_name: cache}).logits
            ids.copy_(logits.argmax(-1))

    run(3)
    steps = SINGLE_SEQUENCE_STEPS if batch_size == 1 else 16
    return {"tokens_per_second": batch_size * steps / seconds(lambda: run(steps), device)}


def generate(model: Any, length: int) -> dict[str, Any]:
    """Decoding one sequence through `generate` as it comes, Python included."""
    times: list[float] = []

    def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    ids = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    options = {"max_new_tokens": GENERATED, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    with sdpa_kernel(ATTENTION_BACKENDS):
        model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[clock], **options)
    return {"tokens_per_second": 1 / statistics.median(later - earlier for earlier, later in pairwise(times))}
