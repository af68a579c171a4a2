"""A serving engine's throughput on converted models, over that on their teacher, with random weights of a real shape.

python benchmarks/serving.py --engine vllm

Each model gets a real server and the whole GPU in turn, and is measured through the openai client.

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
import shlex
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import openai
from scale_models import LLAMA_3, SHAPES
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast

from linconvert.convert.families import make_spec
from linconvert.convert.stub import student_config
from linconvert.methods import method_names
from linconvert.methods.engines import SGLANG, VLLM, Engine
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
        "--enable-metrics --decode-log-interval 10",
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
        # Steps count too, since a server stands still while it compiles a kernel.
        while time.perf_counter() - grown < self.seconds or steps[0] - grown_step < STEADY_STEPS:
            if tasks[0].done():
                raise RuntimeError(f"the streamed request ended before the batch was full: {tasks[0].exception()}")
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
        while await self.running():
            await asyncio.sleep(0.1)
        return statistics.mean(counts), statistics.mean(counts) * rate


async def measure(bench: Bench, options: argparse.Namespace, context: int, converted: bool) -> dict[str, float]:
    figures: dict[str, float] = {}

    def record(name: str, value: float) -> None:
        figures[name] = value
        print(f"  {name}: {value:,.2f}", flush=True)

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
    return figures


def write_model(folder: Path, fields: dict[str, Any], kind: str) -> None:
    """A config and a tokenizer. The engine makes up the weights."""
    config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **fields)
    (config if kind == "teacher" else student_config(config, make_spec(config, kind))).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)


def print_table(results: dict[str, dict[str, float]]) -> None:
    (first, teacher), *students = results.items()
    columns = ["", *results, *(f"{name} / {first}" for name, _ in students)]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in teacher:
        ratios = [f"{figures[row] / teacher[row]:.2f} x" for _, figures in students]
        print("|", " | ".join([row, *(f"{figures[row]:,.1f}" for figures in results.values()), *ratios]), "|")


def run(model: str, options: argparse.Namespace, scratch: Path) -> dict[str, float]:
    launch, name = LAUNCHES[options.engine], Path(model).name
    if model in ("teacher", *method_names()):
        fields = LLAMA_3 | SHAPES[options.shape] | {"max_position_embeddings": options.length * 5 // 4}
        fields["num_hidden_layers"] = options.layers or fields["num_hidden_layers"]
        write_model(scratch / name, fields, model)
        model, flags = str(scratch / name), ["--load-format", "dummy"]
    else:
        flags = []
    config = PreTrainedConfig.get_config_dict(model)[0]
    converted = "linconvert" in config
    flags += shlex.split(f"{launch.flags} {'' if converted else launch.teacher_flags} {options.flags}")
    flags += ["--dtype", options.dtype] if options.dtype else []
    flags += ["--kv-cache-memory-bytes", str(int(options.cache_gib * 2**30))] if options.cache_gib else []
    command = [*(word.format(model=model) for word in launch.engine.command.split()), *flags]
    print(shlex.join(command), flush=True)
    with Server(command, (options.logs or scratch) / f"{options.engine}-bench-{name}.log") as server:
        bench = Bench(server.ready(), launch, config["vocab_size"], options.seconds)
        return asyncio.run(measure(bench, options, config["max_position_embeddings"], converted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models",
        nargs="*",
        default=["teacher", "gated", "loglinear"],
        help="the teacher, then its students: folders, or `teacher` and values of --to for random weights",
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
    parser.add_argument("--cache-gib", type=float, help="in vLLM; by default all the free memory")
    parser.add_argument("--dtype")
    parser.add_argument("--compile", action="store_true", help="the default; --flags=--enforce-eager turns it off")
    parser.add_argument("--fit-only", action="store_true", help="only count the requests that run at once")
    parser.add_argument("--flags", default="", help="more flags for every server")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--out", type=Path, help="also write the figures as JSON")
    options = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model in options.models:
            results[Path(model).name] = run(model, options, Path(scratch))
            if options.out:
                options.out.write_text(json.dumps(results, indent=2), encoding="utf-8")
    print_table(results)


if __name__ == "__main__":
    main()
