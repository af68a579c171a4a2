"""`vllm serve` on loopback, through the openai client."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from linconvert.convert.load import load_student, load_tokenizer
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.serve.server import Server
from support.hub import running_hub
from support.students import make_student, random_ids, save_student
from support.tiny import make_teacher

pytest.importorskip("vllm")


@contextmanager
def serving(model, log, *flags):
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--dtype", "float32"]
    with Server([*command, "--kv-cache-memory-bytes", str(2**29), *flags], log) as server:
        yield server.ready().client


def test_a_real_model_chats_and_streams_as_it_does_in_transformers(tmp_path):
    folder = swap(Recipe("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "gated")
    student, tokenizer = load_student(folder, torch.device("cpu"), torch.float32), load_tokenizer(folder)
    stock = " ".join(f"Shelf {i} holds {i * 7 % 31} jars." for i in range(85))
    messages = [{"role": "user", "content": f"{stock}\n\nWhat is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    assert length > Recipe.sinks + Recipe.window + Recipe.hold
    written = student.generate(**inputs, max_new_tokens=16, do_sample=False)[0, length:]
    expected = tokenizer.decode(written, skip_special_tokens=True)

    flags = ("--trust-remote-code", "--enforce-eager", "--enable-prompt-tokens-details")
    with serving(folder, tmp_path / "log", *flags) as client:
        request = {"model": str(folder), "messages": messages, "temperature": 0, "max_tokens": 16}
        pieces = [
            chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**request, stream=True)
        ]
        again = client.chat.completions.create(**request)
    assert "".join(pieces) == again.choices[0].message.content == expected and "Paris" in expected
    assert len(pieces) > 3
    assert again.usage.prompt_tokens_details.cached_tokens == length // 512 * 512


def test_a_hub_model_is_compiled_and_served_without_its_remote_code(tmp_path):
    teacher = make_teacher("qwen3", num_hidden_layers=3)
    student = make_student(variant="loglinear-kept", teacher=teacher, keep_layers=[1])
    folder = save_student(student, tmp_path / "model")
    (folder / "modeling_student.py").write_text("raise SystemExit('the remote code ran')\n")
    prompts = [random_ids(1, 12 + 19 * seed, seed)[0].tolist() for seed in range(16)]

    with running_hub(tmp_path / "hub") as hub:
        hub.publish("someone/tiny", folder)
        with serving("someone/tiny", tmp_path / "log", "--max-num-batched-tokens", "200") as client:

            def complete(prompt):
                options = {"ignore_eos": True, "return_token_ids": True}
                request = {"model": "someone/tiny", "prompt": prompt, "max_tokens": 30, "temperature": 0, "logprobs": 0}
                return client.completions.create(**request, extra_body=options).choices[0]

            with ThreadPoolExecutor(len(prompts)) as pool:
                replies = list(pool.map(complete, prompts))

    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            scores = student(torch.tensor([prompt + reply.token_ids])).logits[0, -31:-1].log_softmax(-1)
        expected = scores[range(30), reply.token_ids]
        torch.testing.assert_close(torch.tensor(reply.logprobs.token_logprobs), expected, atol=1e-3, rtol=0)
