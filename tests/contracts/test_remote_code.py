"""Real exports, in the hands of people and tools that have never heard of linconvert."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch

from linconvert.convert.load import load_student, load_tokenizer
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from support.hub import running_hub
from support.students import assert_same, random_ids
from support.tiny import FAMILIES, SHAPE, save_teacher

CHAT = [{"role": "user", "content": "Who are you?"}]


def export(root, family, **settings):
    teacher = save_teacher(family, root / f"{family}-teacher")
    return swap(Recipe(str(teacher), **SHAPE | settings), root / family)


def installed(folder):
    return load_student(folder, torch.device("cpu"), torch.float32)


def answer(folder):
    """The ids of the chat and of the installed code's reply, and the reply as text."""
    tokenizer = load_tokenizer(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = installed(folder).generate(prompt, max_new_tokens=6, do_sample=False)[0]
    return ids.tolist(), tokenizer.decode(ids[prompt.shape[1] :], skip_special_tokens=True)


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "home") as running:
        yield running


@pytest.mark.parametrize("families", [["llama", "gpt_neox"], pytest.param(list(FAMILIES), marks=pytest.mark.slow)])
def test_exports_load_side_by_side_from_folders_and_the_hub(families, hub, tmp_path):
    shapes = [{"to": "gated"}, {"to": "loglinear", "keep_layers": (0,)}]
    folders = [export(tmp_path, family, **shapes[i % 2]) for i, family in enumerate(families)]
    hub.publish("someone/model", folders[1])
    names = ["someone/model" if i == 1 else folder for i, folder in enumerate(folders)]
    torch.save(ids := random_ids(2, 40), tmp_path / "ids.pt")
    subprocess.run([sys.executable, Path(__file__).with_name("downloader.py"), tmp_path, *names], check=True)

    for number, (folder, result) in enumerate(zip(folders, torch.load(tmp_path / "results.pt"), strict=True)):
        assert result["reply"] == answer(folder)[0]
        for logits in result["logits"]:
            assert_same(logits, installed(folder)(ids).logits)
        saved, original = (json.loads((f / "config.json").read_text()) for f in (tmp_path / f"saved-{number}", folder))
        assert saved["architectures"] == original["architectures"]
        assert saved["auto_map"] == original["auto_map"]


def test_lm_eval_scores_a_task(hub, tmp_path):
    pytest.importorskip("lm_eval")
    folder, text = export(tmp_path, "llama"), "The quick brown fox jumps over the lazy dog"
    (tmp_path / "rows.jsonl").write_text(json.dumps({"context": text[:-4], "word": text[-4:]}))
    task = {
        "task": "fox",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{word}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/fox.yaml").write_text(json.dumps(task))
    model = ["--model", "hf", "--model_args", f"pretrained={folder},trust_remote_code=True", "--device", "cpu"]
    tasks = ["--tasks", tmp_path / "tasks/fox.yaml", "--output_path", tmp_path / "scores"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", "lm_eval", "run", *model, *tasks], check=True, env=offline, cwd=tmp_path)

    (scores,) = (tmp_path / "scores").rglob("results*.json")
    ids = load_tokenizer(folder)(text, return_tensors="pt")["input_ids"]
    likelihood = installed(folder)(ids).logits[0, -5:-1].log_softmax(-1).gather(1, ids[0, -4:, None]).sum()
    perplexity = json.loads(scores.read_text())["results"]["fox"]["perplexity,none"]
    assert perplexity == pytest.approx((-likelihood).exp().item(), rel=1e-3)


def test_transformers_serve_answers_a_chat(hub, tmp_path):
    for package in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(package)
    folder = export(tmp_path, "llama", to="loglinear")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--trust-remote-code", "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    body = json.dumps({"model": str(folder), "messages": CHAT, "max_tokens": 6, "temperature": 0}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"})

    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, *options]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            reply = reply_once_listening(request, server)
        finally:
            server.kill()
    assert reply["choices"][0]["message"]["content"] == answer(folder)[1]


def reply_once_listening(request, server):
    deadline = time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return json.load(build_opener(ProxyHandler({})).open(request, timeout=120))
        except URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.2)
    raise TimeoutError("the server never listened")


@pytest.mark.gpu
def test_a_triton_that_cannot_compile_costs_one_warning(hub, tmp_path):
    script = (
        "import sys, torch, transformers, warnings; warnings.simplefilter('always');"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True).cuda();"
        "print(model.generate(torch.arange(3, 33).cuda()[None], max_new_tokens=6, do_sample=False)[0].tolist())"
    )
    folder = export(tmp_path, "llama")
    broken = os.environ | {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    run = subprocess.run([sys.executable, "-c", script, folder], env=broken, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("Warning: Triton cannot compile") == 1
    expected = installed(folder).generate(torch.arange(3, 33)[None], max_new_tokens=6, do_sample=False)
    assert json.loads(run.stdout) == expected[0].tolist()
