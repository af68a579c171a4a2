"""Real models in SGLang on a GPU, under CUDA graphs and with its prefix cache, against transformers."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

if not find_spec("sglang"):
    pytest.skip("needs SGLang: run `make test-sglang`", allow_module_level=True)

from support import serving
from support.sglang_server import PREEMPT, sglang_server

pytestmark = pytest.mark.gpu

KINDS = ("gated", "loglinear")
SOAK_SECONDS = 120
# The servers share the GPU. Some batches are too large for the graphs.
FLAGS = "--mem-fraction-static 0.95 --max-total-tokens 48000 --max-mamba-cache-size 200 --chunked-prefill-size 2048"
FLAGS += " --cuda-graph-max-bs-decode 32 --disable-prefill-cuda-graph"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = serving.real_models(folder)
    heads = {3: (1,), 7: (0,), 11: (0, 1, 2), 19: (0, 2), 23: (2,), 27: (0, 1, 2)}
    # Most requests are longer than this context.
    return models | {"kept": serving.with_kept(models["gated"], folder / "kept", heads, context=1024)}


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(sglang_server(model, logs / f"{name}.log", FLAGS, **PREEMPT))
            for name, model in models.items()
        }


@pytest.fixture(scope="module")
def text(models):
    return serving.real_text(models["teacher"])


@pytest.fixture(scope="module")
def replies(servers, text):
    """Of all servers at once, since each first compiles its kernels."""

    def ask(server):
        return serving.concurrent_replies(server.ready(), text)

    with ThreadPoolExecutor() as pool:
        return {name: pool.submit(ask, server) for name, server in servers.items()}


@pytest.fixture(scope="module")
def teacher_errors(models, replies):
    return serving.errors(serving.reference(models["teacher"]), replies["teacher"].result())


@pytest.mark.parametrize("name", [*KINDS, "kept"])
def test_concurrent_requests_are_as_close_to_transformers_as_the_teacher(
    models, servers, replies, teacher_errors, name
):
    own, log = replies[name].result(), servers[name].log.read_text()
    preemptions, hits = (
        servers[name].metric("sglang:num_retracted_requests_total"),
        sum(r.cached_tokens > 0 for r in own),
    )
    print(f"\n{name}: {preemptions:.0f} preemptions, {hits} prefix hits")
    serving.assert_as_close(serving.errors(serving.reference(models[name]), own), teacher_errors)
    assert preemptions > 0 and hits > 0 and "cuda graph: True" in log


def test_mixed_load_with_cancelled_requests_leaks_nothing_and_mixes_up_no_state(models, servers, text, teacher_errors):
    def soak(kind):
        server = servers[kind].ready()
        # The allocator's pool grows until it has seen the largest batches.
        replies = serving.soak(server, text, SOAK_SECONDS / 4)
        before = serving.gpu_mebibytes(server)
        replies += serving.soak(server, text, SOAK_SECONDS * 3 / 4)
        time.sleep(2)
        return replies, before, serving.gpu_mebibytes(server)

    with ThreadPoolExecutor() as pool:
        results = dict(zip(KINDS, pool.map(soak, KINDS), strict=True))
    for kind, (replies, before, after) in results.items():
        print(f"\n{kind}: {len(replies)} replies, {before} -> {after} MiB")
        sample = replies[:: max(1, len(replies) // 100)]
        serving.assert_as_close(serving.errors(serving.reference(models[kind]), sample), teacher_errors)
        # Whenever it is idle, SGLang counts its free and cached slots and tokens, and exits if one is missing.
        serving.complete(servers[kind], text[:10], 1)
        assert "leak" not in servers[kind].log.read_text()
        assert 0 < after <= 1.05 * before
