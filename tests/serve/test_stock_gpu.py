"""`export --format native` in vLLM and SGLang with no plugin, against the conversion in transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch

from linconvert import api
from linconvert.convert.config import read_spec, teacher_config
from linconvert.convert.targets.fit import find_host
from support.stock import trained_model

ENGINES = [name for name, found in (("vLLM", shutil.which("vllm")), ("SGLang", find_spec("sglang"))) if found]
if not ENGINES:
    pytest.skip("needs vLLM or SGLang", allow_module_level=True)

from linconvert.serve.server import Server  # noqa: E402
from support import serving  # noqa: E402
from support.sglang_server import sglang_server  # noqa: E402

pytestmark = pytest.mark.gpu

KINDS = ("mamba2", "delta")
# The servers share the GPU.
FLAGS = {
    "vLLM": "--kv-cache-memory-bytes 3G --gpu-memory-utilization 0.02 --max-num-seqs 16 --enforce-eager",
    "SGLang": "--mem-fraction-static 0.95 --max-total-tokens 32000 --max-mamba-cache-size 64"
    " --disable-decode-cuda-graph --disable-prefill-cuda-graph",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: trained_model(kind, tmp_path_factory.mktemp("models")) for kind in KINDS}


@pytest.fixture(scope="module", params=ENGINES)
def servers(request, models, tmp_path_factory):
    root, started = tmp_path_factory.mktemp("stock"), {}
    with ExitStack() as stack:
        for kind, folder in models.items():
            out, log = api.export(folder, out=root / kind), root / f"{kind}.log"
            host = find_host(teacher_config(folder), read_spec(folder), False)
            flags = f"{FLAGS[request.param]} {host.serving_flags()[request.param]}"
            if request.param == "vLLM":
                flags += " --gdn-prefill-backend triton"
                server = Server(["vllm", "serve", out, *flags.split()], log, {"VLLM_PLUGINS": ""})
            else:
                server = sglang_server(out, log, f"{flags} --attention-backend triton", SGLANG_PLUGINS="none")
            started[kind] = stack.enter_context(server)
        yield started


@pytest.mark.parametrize("kind", KINDS)
def test_a_stock_engine_answers_and_agrees_with_transformers_to_rounding(kind, models, servers):
    server, text = servers[kind].ready(), serving.real_text(servers[kind].ready().model)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = server.client.chat.completions.create(model=server.model, messages=question, max_tokens=40, temperature=0)
    with ThreadPoolExecutor() as pool:
        lengths = (1, 7, 64, 300, 700, 1500, 2000, 3000)
        replies = list(pool.map(lambda length: serving.complete(server, text[length : 2 * length], 64), lengths))

    exact, rounded = (api.load(models[kind], dtype=dtype) for dtype in ("float32", "bfloat16"))
    engine = torch.cat(serving.errors(exact, replies))
    rounding = torch.cat(serving.errors(exact, [serving.scored_by(rounded, reply) for reply in replies]))
    print(f"\n{kind}: {chat.choices[0].message.content!r}")
    print(f"mean error of log-probabilities: {engine.mean():.4f}, and {rounding.mean():.4f} in transformers' bfloat16")
    assert len(chat.choices[0].message.content.split()) > 3
    assert engine.mean() < 2 * rounding.mean()
