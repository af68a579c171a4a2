"""Real servers of any engine, on loopback, through the openai client: their log-probabilities, and a soak test."""

import os
import random
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from linconvert.convert.load import load_student
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.linattn.modeling.attention import attention_modules, set_mixer
from linconvert.serve.configs import spec_of
from support.numerics import DEVICE

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONCURRENT = 64
PREFIX_TOKENS = 2500
"""Long enough to be cached even where kept heads make an engine's pages large."""


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int


def real_models(folder):
    """The teacher and a student of each kind, by name.

    Students are only swapped, unless LINCONVERT_TEST_MODELS names a folder with distilled ones and their teacher.
    """
    if prepared := os.environ.get("LINCONVERT_TEST_MODELS"):
        return {name: Path(prepared, name) for name in ("teacher", "gated", "loglinear")}
    return {"teacher": TEACHER} | {
        kind: swap(Recipe(TEACHER, to=kind), folder / kind) for kind in ("gated", "loglinear")
    }


def with_kept(model, folder, kept, **fields):
    """A copy of the student in `model` that keeps the heads `kept`, by layer, and has other `fields` in its spec."""
    student = load_student(model, torch.device("cpu"), torch.bfloat16)
    spec = replace(spec_of(student.config).keeping(kept), **fields)
    for layer, attention in enumerate(attention_modules(student)):
        set_mixer(attention, spec, attention.mixer.narrowed(spec) if spec.mixed_heads(layer) else None)
    student.config.linconvert = spec.to_dict()
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*", ".*", "adapters"))
    student.save_pretrained(folder)
    return folder


def reference(model):
    """The model in transformers, in float32."""
    if str(model) == TEACHER or not Path(model, "modeling_student.py").exists():
        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(DEVICE).eval()
    return load_student(model, torch.device(DEVICE), torch.float32)


def real_text(teacher):
    """The token ids of this project's manual."""
    pages = sorted((Path(__file__).parents[2] / "docs").rglob("*.md"))
    text = "\n\n".join(page.read_text(encoding="utf-8") for page in pages)
    return AutoTokenizer.from_pretrained(teacher).encode(text, verbose=False)


def random_prompt(text, generator):
    """A few tokens, a few hundred or a few thousand. One in four begins with the text's shared prefix."""
    length = generator.randint(1, generator.choice([8, 300, 1000, 3000]))
    start = generator.randrange(len(text) - length)
    return (text[:PREFIX_TOKENS] if generator.random() < 0.25 else []) + text[start : start + length]


def complete(server, prompt, tokens):
    response = server.client.completions.create(
        model=server.model,
        prompt="",
        max_tokens=tokens,
        temperature=0,
        logprobs=1,
        # Here the client does not inspect each token of the prompt, which takes it longer than the server's reply.
        extra_body={"prompt": prompt, "ignore_eos": True, "return_token_ids": True},
    )
    (choice,), details = response.choices, response.usage.prompt_tokens_details
    return Reply(prompt, choice.token_ids, choice.logprobs.token_logprobs, (details and details.cached_tokens) or 0)


def concurrent_replies(server, text, complete=complete):
    """Replies to many requests at once, long enough to cross pages. Some continue a prefix that was sent before."""
    generator = random.Random(0)
    complete(server, text[: PREFIX_TOKENS + 1], 1)
    requests = [(random_prompt(text, generator), generator.randint(40, 200)) for _ in range(CONCURRENT)]
    with ThreadPoolExecutor(CONCURRENT) as pool:
        return list(pool.map(lambda request: complete(server, *request), requests))


def soak(server, text, seconds, complete=complete):
    """The replies to `seconds` of mixed load, in which a third of the requests are cancelled partway."""
    deadline = time.monotonic() + seconds

    def user(seed):
        generator, replies = random.Random(seed), []
        while time.monotonic() < deadline:
            prompt = random_prompt(text, generator)
            if generator.random() < 1 / 3:
                _cancel(server, prompt, generator.choice([0, 1, 5, 30]))
            else:
                replies.append(complete(server, prompt, generator.randint(1, 150)))
        return replies

    with ThreadPoolExecutor(CONCURRENT) as pool:
        return [reply for replies in pool.map(user, range(CONCURRENT)) for reply in replies]


def _cancel(server, prompt, chunks):
    """Hangs up after some chunks of a long reply. With none, the request is still waiting or in prefill."""
    body = {"prompt": prompt, "ignore_eos": True}
    request = server.client.completions.create(
        model=server.model, prompt="", max_tokens=2000, stream=True, extra_body=body
    )
    with request as stream, suppress(StopIteration):
        for _ in range(chunks):
            next(stream)


def gpu_mebibytes(server):
    processes = {process.pid for process in psutil.Process(server.process.pid).children(recursive=True)}
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = [line.split(",") for line in subprocess.check_output(query, text=True).splitlines()]
    return sum(int(used) for pid, used in rows if int(pid) in processes)


@torch.no_grad()
def errors(model, replies):
    """How far each generated token's log-probability is from that of `model` in transformers, for each reply."""
    found = []
    for reply in replies:
        ids = torch.tensor([reply.prompt + reply.tokens], device=model.device)
        count = len(reply.tokens)
        scores = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0].float().log_softmax(-1)
        found.append((scores[range(count), ids[0, -count:]].cpu() - torch.tensor(reply.logprobs)).abs())
    return found


def assert_as_close(student, teacher):
    """The student's `errors` are like those of the teacher, which are the engine's own rounding.

    Rounding can also swap two held tokens whose scores nearly tie. A wrong state moves a whole reply far more.
    """
    ours, theirs = torch.cat(student), torch.cat(teacher)
    worst_reply = max(float(error.mean()) for error in student if len(error) >= 10)
    for name, error in (("student", ours), ("teacher", theirs)):
        print(f"{name}: mean {error.mean():.4f}, p99 {error.quantile(0.99):.4f}, max {error.max():.3f} of {len(error)}")
    print(f"the student's worst reply: mean {worst_reply:.4f}")
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.quantile(0.99) <= 2 * theirs.quantile(0.99)
    assert worst_reply <= 10 * theirs.mean()
