"""Swap, distil, push, and use the result where there is only torch and transformers."""

import json
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard, hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from linconvert.convert.load import load_student, load_tokenizer
from support.converting import BRIEF, CPU, SHAPE_FLAGS, linconvert, logits
from support.runs import write_text

CHAT = [{"role": "user", "content": "Who are you?"}]
STRANGER = f"""
import json, sys
sys.modules.update(dict.fromkeys(["linconvert", "triton", "peft", "accelerate"]))
from transformers import pipeline
answers = [pipeline("text-generation", model=name, trust_remote_code=True, device="cpu") for name in sys.argv[1:]]
print(json.dumps([answer({CHAT}, max_new_tokens=24, do_sample=False) for answer in answers]))
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def answer_of(folder):
    model, tokenizer = load_student(folder, CPU, torch.float32), load_tokenizer(folder)
    generate = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    return generate(CHAT, max_new_tokens=24, do_sample=False)


@pytest.mark.parametrize("as_typed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_four_lines(as_typed, hub, here, llama):
    """As typed, each command is a process with the default shape and budget. Both ways, the teacher writes the text."""
    command = (lambda *words: python("-m", "linconvert.cli", *words)) if as_typed else linconvert
    hub.publish("maker/Tiny-Instruct", llama)
    expected = []
    for kind in ("gated", "loglinear"):
        folder = here / f"Tiny-Instruct-{kind}"
        command("swap", "maker/Tiny-Instruct", "--to", kind, *([] if as_typed else SHAPE_FLAGS))
        swapped = logits(folder, 40)
        command("distill", *([] if as_typed else BRIEF))
        command("push", folder.name, f"someone/tiny-{kind}")
        assert not torch.equal(logits(folder, 40), swapped)
        expected.append(answer_of(folder))

    answers = json.loads(python("-c", STRANGER, "someone/tiny-gated", "someone/tiny-loglinear"))

    assert answers == expected
    assert all(answer[0]["generated_text"][-1]["content"] for answer in answers)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("EleutherAI/pythia-70m", "gated"), ("openai-community/gpt2", "loglinear")])
def test_real_models(name, kind, here):
    out, text = here / "out", "It was the best of times, it was the worst of times; in 1859 it wasn't either.\n" * 4
    linconvert("swap", name, "--to", kind, "--out", out)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert load_tokenizer(out).encode(text) == ids[0].tolist()
    teacher = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = teacher(ids).logits.log_softmax(-1)

    def divergence():
        found = load_student(out, CPU, torch.float32)(ids).logits.log_softmax(-1)
        return (expected.exp() * (expected - found)).sum(-1).mean()

    assert divergence() < 1e-4
    licence = ModelCard.load(hf_hub_download(name, "README.md")).data.license
    assert ModelCard.load(out / "README.md").data.license == licence

    data = write_text(here / "text.jsonl")
    linconvert("distill", out, "--data", data, "--tokens", 2048, "--seq-len", 1024, "--step-tokens", 1024)

    report = json.loads((out / "evaluation.json").read_text())
    assert report["student"]["perplexity"] < 1.2 * report["teacher"]["perplexity"]
    assert 0 < divergence() < 0.5
