"""A serving engine's throughput on converted models, over that on their teacher, with random weights of a real shape.

python benchmarks/serving.py --engine vllm

Each model gets a real server and is measured through the openai client, while the GPU does nothing else. With
--together 2, two servers start side by side and are then measured in turn, which saves half the wait.

- Decoding: as many long requests as fit. A converted model's requests share one prompt, which spares the wait for
  hundreds of prefills and nothing else, since each request gets its own copy of the state. The teacher's do not.
- Requests a second: distinct prompts that arrive at once. There are no more than fit in the cache together, so that
  the teacher is not left with a last, half-empty batch.
- Time to the first token: a request on an idle server.
"""

import argparse
import asyncio
import json
import random
import re
import shlex
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import openai
import torch
from scale_models import LLAMA_3, SHAPES
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast

from linconvert.convert.families import fixed_cache_bytes, teacher_spec
from linconvert.convert.recipe import Recipe
from linconvert.convert.stub import read_student_config, student_config
from linconvert.convert.swap import student_spec
from linconvert.evaluate.bench.models import spec_for_timing
from linconvert.linattn.spec import Spec
from linconvert.methods import method_names
from linconvert.methods.engines import SGLANG, VLLM, Engine
from linconvert.serve.configs import spec_of
from linconvert.serve.server import Server


class Launch(NamedTuple):
    engine: Engine
    flags: str
    teacher_flags: str
    """What else serves the teacher's throughput. Converted models need prefix caching to share a prompt."""
    running: str
    """The metric that counts the requests in the batch."""


LAUNCHES = {
    "vllm": Launch(VLLM, "--max-num-batched-tokens 16384", "--no-enable-prefix-caching", "vllm:num_requests_running"),
    "sglang": Launch(
        SGLANG,
        # SGLang's greedy warm-up request beside ours would make it stop to compile FlashInfer's top-k sampler.
        "--enable-metrics --decode-log-interval 10 --skip-server-warmup",
        "--disable-radix-cache --mem-fraction-static 0.9",
        "sglang:num_running_reqs",
    ),
}


class Workload(NamedTuple):
    prompt: int
    output: int
    requests: int


PER_CALL = 32
"""Requests that share one HTTP call, since the client is slow with hundreds of connections."""
STEADY_STEPS = 20
"""The batch is full when it has not grown for this many steps."""
PATIENCE = 150
"""A measurement fails after this many seconds without a step. A server stands still while it compiles a kernel."""
WITH_BITS = re.compile(r"(?P<kind>.+)-(?P<bits>4|8|16)bit")


class Bench:
    def __init__(self, server: Server, launch: Launch, vocabulary: int, seconds: float) -> None:
        self.server, self.launch, self.vocabulary, self.seconds = server, launch, vocabulary, seconds
        self.client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=3600)
        self.random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(range(1, self.vocabulary), k=length)

    async def complete(self, prompts: Any, tokens: int, **options: Any) -> Any:
        # In `extra_body` the client does not inspect each token of the prompts.
        body = {"prompt": prompts, "ignore_eos": True}
        return await self.client.completions.create(
            model=self.server.model, prompt="", max_tokens=tokens, extra_body=body, **options
        )

    async def running(self) -> float:
        return await asyncio.to_thread(self.server.metric, self.launch.running)

    async def first_token_seconds(self, length: int) -> float:
        """The better of two, since the first may compile kernels."""
        times = []
        for _ in range(2):
            prompt, start = self.prompt(length), time.perf_counter()
            await self.complete(prompt, 1)
            times.append(time.perf_counter() - start)
        return min(times)

    async def requests_a_second(self, workload: Workload) -> float:
        # Not timed: batches of several uneven prompts have kernels of their own to compile.
        await self.complete([self.prompt(workload.prompt - i) for i in range(min(workload.requests, 5))], 4)
        prompts = [self.prompt(workload.prompt) for _ in range(workload.requests)]
        size, start = max(1, PER_CALL * 512 // workload.prompt), time.perf_counter()
        calls = [self.complete(prompts[i : i + size], workload.output) for i in range(0, len(prompts), size)]
        written = sum(reply.usage.completion_tokens for reply in await asyncio.gather(*calls))
        if written != workload.requests * workload.output:
            raise RuntimeError(f"{workload} wrote {written} tokens")
        return workload.requests / (time.perf_counter() - start)

    async def decoding(self, length: int, tokens: int, shared: bool) -> tuple[float, float]:
        """The requests that run at once, and the tokens a second that they decode together.

        One request is streamed, and each of its tokens is a step of the whole batch. More join until some must wait.
        """
        prompt, steps = self.prompt(length), [0]
        stream = await self.complete(prompt, tokens, stream=True, logprobs=0)
        await anext(stream)

        async def count_steps() -> None:
            async for chunk in stream:
                steps[0] += len(chunk.choices[0].logprobs.token_logprobs)

        tasks, sent = [asyncio.create_task(count_steps())], 1
        most, grown, grown_step = 0.0, time.perf_counter(), 0
        while time.perf_counter() - grown < self.seconds or steps[0] - grown_step < STEADY_STEPS:
            if tasks[0].done():
                raise RuntimeError(f"the streamed request ended before the batch was full: {tasks[0].exception()}")
            if time.perf_counter() - grown > PATIENCE:
                raise RuntimeError(f"{most:.0f} requests ran, and then {steps[0] - grown_step} steps in {PATIENCE} s")
            if (running := await self.running()) > most:
                most, grown, grown_step = running, time.perf_counter(), steps[0]
            if sent - running < (2 * PER_CALL if shared else 2):
                call = (
                    self.complete(prompt, tokens, n=PER_CALL) if shared else self.complete(self.prompt(length), tokens)
                )
                tasks.append(asyncio.create_task(call))
                sent += PER_CALL if shared else 1
            await asyncio.sleep(0.05)

        counts, first, start = [], steps[0], time.perf_counter()
        while (elapsed := time.perf_counter() - start) < self.seconds:
            counts.append(await self.running())
            await asyncio.sleep(0.2)
        rate = (steps[0] - first) / elapsed
        for task in tasks:
            if task.done():
                raise RuntimeError(f"a request ended while decoding was timed: {task.exception()}")
            task.cancel()
        await stream.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        # This waits behind the cancelled requests, and makes the server update its metrics.
        await self.complete(self.prompt(8), 2 * STEADY_STEPS)
        while await self.running() > 1:
            await self.complete(self.prompt(8), STEADY_STEPS)
        return statistics.mean(counts), statistics.mean(counts) * rate


async def measure(
    bench: Bench, options: argparse.Namespace, context: int, converted: bool, record: Callable[[str, float], None]
) -> None:
    length = min(options.length, context * 4 // 5)
    workloads = [load for load in options.workloads if load.prompt + load.output <= context and not options.fit_only]
    for tokens in () if options.fit_only else sorted({length, *(load.prompt for load in workloads)}):
        record(f"time to the first token at {tokens}, ms", 1000 * await bench.first_token_seconds(tokens))
    running, rate = await bench.decoding(length, context - length - 8, converted)
    record(f"requests at once at {length}", running)
    if not options.fit_only:
        record(f"decoding at {length}, tokens/s", rate)
    for load in workloads:
        fit = running if converted else running * length / (load.prompt + load.output)
        rate = await bench.requests_a_second(load._replace(requests=min(load.requests, int(fit))))
        record(f"requests/s, {load.prompt} in and {load.output} out", rate)


def timed_spec(config: PreTrainedConfig, name: str) -> Spec:
    """The student `name` with the default settings, or with other bits in as many bytes. Budgets are made up."""
    if not (match := WITH_BITS.fullmatch(name)):
        return spec_for_timing(config, Recipe(to=name))
    size, bits = fixed_cache_bytes(student_spec(config, Recipe(to=match["kind"])), torch.bfloat16), int(match["bits"])
    recipe = Recipe(to=match["kind"], cache=f"{size / 1024:.3f}KiB", hold_bits=bits)
    return spec_for_timing(config, replace(recipe, budgets="equal") if bits == 16 else recipe)


def write_model(folder: Path, fields: dict[str, Any], name: str) -> None:
    """A config and a tokenizer. The engine makes up the weights."""
    config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **fields)
    (config if name == "teacher" else student_config(config, timed_spec(config, name))).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)


def print_table(results: dict[str, dict[str, float]]) -> None:
    """A figure that could not be measured shows as nan."""
    first, *students = results
    columns = ["", *results, *(f"{name} / {first}" for name in students)]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in dict.fromkeys(row for figures in results.values() for row in figures):
        values = [figures.get(row, float("nan")) for figures in results.values()]
        ratios = [f"{value / values[0]:.2f} x" for value in values[1:]]
        print("|", " | ".join([row, *(f"{value:,.1f}" for value in values), *ratios]), "|")


def cache_flags(engine: str, config: PreTrainedConfig, size: int) -> str:
    """What gives a server `size` bytes of cache in bfloat16, whatever else is on the GPU."""
    if engine == "vllm":
        return f"--kv-cache-memory-bytes {size} --gpu-memory-utilization 0.02"
    if hasattr(config, "linconvert"):
        limit = f"--max-mamba-cache-size {size // fixed_cache_bytes(spec_of(config), torch.bfloat16)}"
    else:
        spec = teacher_spec(config)
        limit = f"--max-total-tokens {size // (len(spec.layers) * spec.kv_heads * spec.head_size * 4)}"
    return f"{limit} --mem-fraction-static 0.97"


def start(model: str, options: argparse.Namespace, scratch: Path) -> tuple[Server, PreTrainedConfig]:
    launch, name, flags = LAUNCHES[options.engine], Path(model).name, []
    if WITH_BITS.sub(r"\g<kind>", model) in ("teacher", *method_names()):
        fields = LLAMA_3 | SHAPES[options.shape] | {"max_position_embeddings": options.length * 5 // 4}
        fields["num_hidden_layers"] = options.layers or fields["num_hidden_layers"]
        write_model(scratch / name, fields, model)
        model, flags = str(scratch / name), ["--load-format dummy"]
    stored = PreTrainedConfig.get_config_dict(model)[0]
    config = read_student_config(stored) if "linconvert" in stored else AutoConfig.from_pretrained(model)
    flags += [launch.flags, "" if "linconvert" in stored else launch.teacher_flags]
    flags += [cache_flags(options.engine, config, int(options.cache_gib * 2**30))] if options.cache_gib else []
    flags += [f"--dtype {options.dtype}" if options.dtype else "", options.flags]
    command = [*(word.format(model=model) for word in launch.engine.command.split()), *shlex.split(" ".join(flags))]
    print(shlex.join(command), flush=True)
    return Server(command, (options.logs or scratch) / f"{options.engine}-bench-{name}.log"), config


def run(names: list[str], options: argparse.Namespace, scratch: Path, results: dict[str, dict[str, float]]) -> bool:
    """Starts the servers of `names`, and measures them once all are idle. Returns whether none failed."""

    def record(model: str, figure: str, value: float) -> None:
        results[model][figure] = value
        print(f"  {model}, {figure}: {value:,.2f}", flush=True)
        if options.out:
            options.out.write_text(json.dumps(results, indent=2), encoding="utf-8")

    succeeded = True
    with ExitStack() as stack:
        started = {}
        for model in names:
            server, config = start(model, options, scratch)
            started[Path(model).name] = stack.enter_context(server), config
        for server, _ in started.values():
            with suppress(RuntimeError):  # It is raised again below.
                server.ready()
        for name, (server, config) in started.items():
            results[name], converted = {}, hasattr(config, "linconvert")
            try:
                with server:
                    bench = Bench(server.ready(0), LAUNCHES[options.engine], config.vocab_size, options.seconds)
                    context = config.max_position_embeddings
                    asyncio.run(measure(bench, options, context, converted, partial(record, name)))
            except (RuntimeError, openai.APIError):
                traceback.print_exc()
                succeeded = False
    return succeeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models",
        nargs="*",
        default=["teacher", "gated", "loglinear"],
        help="the teacher, then its students: folders, or for random weights `teacher` and values of --to. gated-4bit "
        "has held tokens of 4 bits in the bytes of gated, and gated-16bit also has equal budgets",
    )
    parser.add_argument("--engine", choices=LAUNCHES, default="vllm")
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="of the random weights")
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a quick trial")
    parser.add_argument("--length", type=int, default=32768, help="for decoding; at most 4/5 of a model's context")
    parser.add_argument("--seconds", type=float, default=3.0, help="how long decoding is timed")
    parser.add_argument(
        "--workloads",
        nargs="*",
        type=lambda text: Workload(*map(int, text.split(","))),
        default=[Workload(8192, 1024, 96), Workload(512, 128, 512)],
        metavar="IN,OUT,REQUESTS",
    )
    parser.add_argument("--cache-gib", type=float, help="for each server; by default all the free memory")
    parser.add_argument("--together", type=int, default=1, help="servers that start side by side; needs --cache-gib")
    parser.add_argument("--dtype")
    parser.add_argument("--compile", action="store_true", help="the default; --flags=--enforce-eager turns it off")
    parser.add_argument("--fit-only", action="store_true", help="only count the requests that run at once")
    parser.add_argument("--flags", default="", help="more flags for every server")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--out", type=Path, help="also write the figures as JSON")
    options = parser.parse_args()
    if options.together > 1 and not options.cache_gib:
        parser.error("--together needs --cache-gib")

    results: dict[str, dict[str, float]] = {}
    groups = [options.models[i : i + options.together] for i in range(0, len(options.models), options.together)]
    with tempfile.TemporaryDirectory() as scratch:
        succeeded = [run(group, options, Path(scratch), results) for group in groups]
    print_table(results)
    sys.exit(0 if all(succeeded) else 1)


if __name__ == "__main__":
    main()
