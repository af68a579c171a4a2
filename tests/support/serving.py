"""Real servers of any engine, on loopback, through the openai client: their log-probabilities, and a soak test."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from linconvert.convert.load import load_student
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


@cache
def reference(model, dtype=torch.float32):
    """The model in transformers."""
    if str(model) == TEACHER or not Path(model, "modeling_student.py").exists():
        return AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE).eval()
    return load_student(model, torch.device(DEVICE), dtype)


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


def concurrent_replies(server, text):
    """Replies to many requests at once, long enough to cross pages. Some continue a prefix that was sent before."""
    generator = random.Random(0)
    complete(server, text[: PREFIX_TOKENS + 1], 1)
    requests = [(random_prompt(text, generator), generator.randint(40, 200)) for _ in range(CONCURRENT)]
    with ThreadPoolExecutor(CONCURRENT) as pool:
        return list(pool.map(lambda request: complete(server, *request), requests))


def soak(server, text, seconds, seed):
    """The replies to `seconds` of mixed load, in which a third of the requests are cancelled partway."""
    deadline = time.monotonic() + seconds

    def user(number):
        generator, replies = random.Random(seed * CONCURRENT + number), []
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
    # Greedy like the others: for a mixed batch, SGLang stops to compile FlashInfer's sampler, which takes minutes.
    body = {"prompt": prompt, "ignore_eos": True, "temperature": 0}
    request = server.client.completions.create(
        model=server.model, prompt="", max_tokens=2000, stream=True, extra_body=body
    )
    with request as stream, suppress(StopIteration):
        for _ in range(chunks):
            next(stream)


@torch.no_grad()
def scored_by(model, reply):
    """`reply` with the log-probabilities that `model` in transformers gives its tokens."""
    ids, count = torch.tensor([reply.prompt + reply.tokens], device=model.device), len(reply.tokens)
    scores = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0].float().log_softmax(-1)
    return reply._replace(logprobs=scores[range(count), ids[0, -count:]].tolist())


def errors(model, replies):
    """How far each generated token's log-probability is from that of `model` in transformers, for each reply."""
    return [(torch.tensor(scored_by(model, reply).logprobs) - torch.tensor(reply.logprobs)).abs() for reply in replies]


def errors_in_bfloat16(folder, replies):
    """The `errors` of transformers itself in bfloat16, on the tokens of `replies`."""
    return errors(reference(folder), [scored_by(reference(folder, torch.bfloat16), reply) for reply in replies])


def rounding_errors(folder, reply):
    """[tokens]: the largest `errors` of transformers itself in bfloat16, over a few roundings of the embeddings.

    They are large where two held tokens nearly tie, and where the model is ill-conditioned: in a run of newlines,
    SmolLM2-135M-Instruct's own log-probability can move by 3.
    """
    model, generator = reference(folder, torch.bfloat16), torch.Generator().manual_seed(0)

    def jitter(module, ids, embeddings):
        return embeddings * (1 + torch.randn(embeddings.shape, generator=generator) / 256).to(embeddings)

    rounded = [scored_by(model, reply)]
    with model.get_input_embeddings().register_forward_hook(jitter):
        rounded += [scored_by(model, reply) for _ in range(3)]
    return torch.stack(errors(reference(folder), rounded)).amax(0)


def assert_as_close(folder, replies, teacher):
    """The replies of the student in `folder` are about as close to transformers as the `teacher`'s `errors`.

    A reply that stands out is a fault, unless rounding moves the same reply about as far in transformers.
    """
    theirs, ordinary, faults = torch.cat(teacher), [], []
    for reply, error in zip(replies, errors(reference(folder), replies), strict=True):
        # The mean of a few tokens says little, so a short reply counts as one of ten.
        length = max(len(error), 10)
        excess_mean, excess_max = error.sum() / length - 5 * theirs.mean(), error.max() - 1
        if excess_mean <= 0 and excess_max <= 0:
            ordinary.append(error)
            continue
        rounding = rounding_errors(folder, reply)
        explained = excess_mean <= 2 * rounding.sum() / length and excess_max <= 2 * rounding.max()
        verdict = (
            f"{'rounding' if explained else 'FAULT'}: prompt of {len(reply.prompt)}, {reply.cached_tokens} cached, "
            f"reply of {len(error)}: mean {error.mean():.3f}, max {error.max():.3f} at {int(error.argmax())}; "
            f"in transformers: mean {rounding.mean():.3f}, max {rounding.max():.3f} at {int(rounding.argmax())}"
        )
        print(verdict)
        faults += [] if explained else [verdict]
    assert not faults, f"beyond rounding and near ties: {faults}"
    assert len(ordinary) >= 0.9 * len(replies)
    ours = torch.cat(ordinary)
    for name, error in (("student", ours), ("teacher", theirs)):
        print(f"{name}: mean {error.mean():.4f}, p99 {error.quantile(0.99):.4f}, max {error.max():.3f} of {len(error)}")
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.quantile(0.99) <= 2 * theirs.quantile(0.99)
