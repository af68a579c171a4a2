"""`export --format native` in vLLM and SGLang with no plugin, against the conversion in transformers."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from linconvert import api
from linconvert.convert.config import read_spec, teacher_config
from linconvert.convert.load import load_tokenizer
from linconvert.convert.targets.fit import find_host
from support.stock import trained_model

ENGINES = [name for name in ("vLLM", "SGLang") if find_spec(name.lower())]
if not ENGINES:
    pytest.skip("needs vLLM or SGLang", allow_module_level=True)

from linconvert.serve.server import Server  # noqa: E402
from support import load, serving  # noqa: E402
from support.sglang_server import sglang_server  # noqa: E402

pytestmark = pytest.mark.gpu

# Conversions by name, with their kind and kept layers. SGLang takes only evenly spaced ones for `delta`.
MODELS = {"mamba2": ("mamba2", "25%"), "delta": ("delta", "3::4"), "delta-uneven": ("delta", "25%")}
CASES = [(engine, name) for engine in ENGINES for name in MODELS if (engine, name) != ("SGLang", "delta-uneven")]
# The servers share the GPU. Without graphs and FlashInfer's delta kernel, they have far less to compile.
FLAGS = {
    "vLLM": "--kv-cache-memory-bytes 3G --gpu-memory-utilization 0.02 --max-num-seqs 16 --enforce-eager"
    " --gdn-prefill-backend triton",
    "SGLang": "--mem-fraction-static 0.95 --max-total-tokens 32000 --max-mamba-cache-size 64 --watchdog-timeout 900"
    " --disable-decode-cuda-graph --disable-prefill-cuda-graph --linear-attn-prefill-backend triton",
}
QUESTION = [{"role": "user", "content": "Describe Paris in 1889, in a few sentences."}]
PROMPT_LENGTHS = (1, 7, 64, 300, 700, 1500, 2000, 3000)


@pytest.fixture(scope="module")
def cases(request):
    return list(zip(load.selected(request, "test_", "engine"), load.selected(request, "test_"), strict=True))


@pytest.fixture(scope="module")
def models(cases, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("models"), {name for _, name in cases}
    return {name: trained_model(name, folder, *MODELS[name]) for name in MODELS if name in names}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds each model's export under its name, and the servers' logs."""
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def servers(cases, models, root):
    started = {}
    with ExitStack() as stack:
        for name, folder in models.items():
            out = api.export(folder, out=root / name)
            for engine in (engine for engine in ENGINES if (engine, name) in cases):
                started[engine, name] = stack.enter_context(start(engine, folder, out, root / f"{engine}-{name}.log"))
        yield started


def start(engine, folder, out, log):
    host = find_host(teacher_config(folder), read_spec(folder), False)
    flags = f"{FLAGS[engine]} {host.serving_flags()[engine]}"
    if engine == "SGLang":
        return sglang_server(out, log, flags, SGLANG_PLUGINS="none")
    return Server([Path(sys.executable).with_name("vllm"), "serve", out, *flags.split()], log, {"VLLM_PLUGINS": ""})


def ask(server, text):
    """A chat's answer, and replies to prompts of many lengths at once."""
    server.ready()
    chat = server.client.chat.completions.create(model=server.model, messages=QUESTION, max_tokens=40, temperature=0)
    with ThreadPoolExecutor() as pool:
        return chat, list(pool.map(lambda n: serving.complete(server, text[n : 2 * n], 64), PROMPT_LENGTHS))


@pytest.fixture(scope="module")
def answers(models, servers, root):
    """Futures of `ask`. A server compiles its kernels at its first requests, so all are asked at once."""
    text = serving.real_text(root / next(iter(models)))
    with ThreadPoolExecutor(len(servers)) as pool:
        yield {case: pool.submit(ask, server, text) for case, server in servers.items()}


@pytest.mark.parametrize(("engine", "name"), CASES)
def test_a_stock_engine_answers_and_agrees_with_transformers_to_rounding(engine, name, models, answers):
    exact, rounded = (api.load(models[name], dtype=dtype) for dtype in ("float32", "bfloat16"))
    chat, replies = answers[engine, name].result()
    served = torch.cat(serving.errors(exact, replies))
    rounding = torch.cat(serving.errors(exact, [serving.scored_by(rounded, reply) for reply in replies]))
    print(f"\n{name} in {engine}: {chat.choices[0].message.content!r}")
    for where, error in ((engine, served), ("transformers' bfloat16", rounding)):
        print(f"error of log-probabilities in {where}: mean {error.mean():.4f}, max {error.max():.3f}")

    prompt = load_tokenizer(models[name]).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert chat.usage.prompt_tokens == len(prompt)
    assert len(chat.choices[0].message.content.split()) > 3
    assert served.mean() < 2 * rounding.mean()
