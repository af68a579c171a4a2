"""How many long requests fit in vLLM's cache, and how fast they run. The first model is the one to compare with.

.venv-vllm/bin/python benchmarks/serving.py HuggingFaceTB/SmolLM2-135M-Instruct gated loglinear

Decoding is timed with as many requests as fit. They share one prompt, so that a CPU need read it only once; that
spares a softmax model memory traffic, and a converted one nothing.
"""

import argparse
import json
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}

import vllm

BLOCK = 128
"""The prompt ends this far before the full length, where every model can cache a prefix."""
STEPS = 8


@contextmanager
def started(model: str, options: argparse.Namespace, *, caching: bool) -> Iterator[Any]:
    engine = vllm.LLM(
        model,
        dtype=options.dtype,
        max_model_len=options.length,
        kv_cache_memory_bytes=int(options.cache_gib * 2**30),
        enable_prefix_caching=caching,
        enforce_eager=not options.compile,
        max_num_seqs=1024,
    ).llm_engine
    try:
        yield engine
    finally:
        engine.engine_core.shutdown()
        vllm.distributed.cleanup_dist_env_and_memory()


def worst_case(engine: Any) -> float:
    """vLLM's own count of the full-length requests that fit: the "Maximum concurrency" of its log."""
    core = engine.engine_core.engine_core
    count = vllm.v1.core.kv_cache_utils.get_max_concurrency_for_kv_cache_config
    return float(count(core.vllm_config, core.scheduler.kv_cache_config))


def submit(engine: Any, name: str, prompt: list[int], tokens: int) -> None:
    sampling = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
    engine.add_request(name, {"prompt_token_ids": prompt}, sampling)


def read_seconds(engine: Any, prompt: list[int]) -> float:
    submit(engine, f"prompt of {len(prompt)}", prompt, 1)
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    return time.perf_counter() - start


def speeds(engine: Any, length: int, requests: int) -> dict[str, float]:
    prompt = random.Random(0).choices(range(10, 200), k=length - BLOCK + 1)
    read_seconds(engine, prompt[: -2 * BLOCK : -1])
    prefill = len(prompt) / read_seconds(engine, prompt)
    for number in range(requests):
        submit(engine, str(number), [*prompt[:-1], 10 + number % 190], BLOCK - 2)
    # The first steps admit the requests, and copy the prefix's state to each.
    for _ in range(4):
        engine.step()
    start = time.perf_counter()
    counts = [len(engine.step()) for _ in range(STEPS)]
    return {
        "running": min(counts),
        "prefill tokens/s": prefill,
        "decode tokens/s": sum(counts) / (time.perf_counter() - start),
    }


def measure(model: str, options: argparse.Namespace) -> dict[str, float]:
    with started(model, options, caching=False) as engine:
        figures = {"fit": worst_case(engine)}
    with started(model, options, caching=True) as engine:
        figures["fit with prefix caching, at worst"] = worst_case(engine)
        if not options.fit_only:
            figures |= speeds(engine, options.length, int(figures["fit"]))
    print(model, figures, file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="the teacher, then its students")
    parser.add_argument("--length", type=int, default=8192, help=f"a multiple of {BLOCK}")
    parser.add_argument("--cache-gib", type=float, default=1.0)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--compile", action="store_true", help="let vLLM compile the models, as it does by default")
    parser.add_argument("--fit-only", action="store_true", help="time nothing")
    parser.add_argument("--out", type=Path, help="also write the figures as JSON")
    options = parser.parse_args()

    results = {Path(model).name: measure(model, options) for model in options.models}
    teacher = next(iter(results.values()))
    print(f"| | {' | '.join(teacher)} |\n|{'---|' * (1 + len(teacher))}")
    for name, figures in results.items():
        print(f"| {name} |", *(f"{value:,.1f} ({value / teacher[key]:.1f} x) |" for key, value in figures.items()))
    if options.out:
        options.out.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
