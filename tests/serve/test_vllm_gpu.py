"""Real models in `vllm serve` on a GPU, compiled and under CUDA graphs, against transformers."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from linconvert.serve.server import Server
from support import serving

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("vllm"), reason="needs vLLM")]

KINDS = ("gated", "loglinear")
SOAK_SECONDS = 120
# The servers share the GPU. Their blocks are too few for the requests, so that some are preempted.
FLAGS = "--kv-cache-memory-bytes 2G --gpu-memory-utilization 0.02 --max-num-seqs 64 --enable-prompt-tokens-details"
BLOCKS = {"teacher": 2000, "gated": 48, "loglinear": 48, "kept layers": 500, "kept heads": 1500}
KEPT = {
    "kept layers": (dict.fromkeys((3, 11, 19, 27), (0, 1, 2)), {}),
    # Most requests are longer than this context.
    "kept heads": ({3: (1,), 7: (0,), 11: (0, 1, 2), 19: (0, 2), 23: (2,)}, {"context": 1024}),
}


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    """The teacher, both kinds, and those of KEPT that a selected test needs."""
    folder = tmp_path_factory.mktemp("models")
    models = serving.real_models(folder)
    for name, (kept, fields) in KEPT.items():
        if any(item.name.endswith(f"[{name}]") for item in request.session.items):
            models[name] = serving.with_kept(models["gated"], folder / name.replace(" ", "-"), kept, **fields)
    return models


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with ExitStack() as stack:
        yield {name: stack.enter_context(start(name, model, logs)) for name, model in models.items()}


def start(name, model, logs):
    command = ["vllm", "serve", model, *FLAGS.split(), "--num-gpu-blocks-override", str(BLOCKS[name])]
    return Server(command, logs / f"{name.replace(' ', '-')}.log")


@pytest.fixture(scope="module")
def text(models):
    return serving.real_text(models["teacher"])


@pytest.fixture(scope="module")
def teacher_errors(models, servers, text):
    replies = serving.concurrent_replies(servers["teacher"].ready(), text)
    return serving.errors(serving.reference(models["teacher"]), replies)


@pytest.mark.parametrize("name", [*KINDS, *KEPT])
def test_concurrent_requests_are_as_close_to_transformers_as_the_teacher(models, servers, text, teacher_errors, name):
    server = servers[name].ready()
    replies = serving.concurrent_replies(server, text)
    preemptions, hits = server.metric("vllm:num_preemptions_total"), sum(reply.cached_tokens > 0 for reply in replies)
    print(f"\n{name}: {preemptions:.0f} preemptions, {hits} prefix hits")
    serving.assert_as_close(serving.errors(serving.reference(models[name]), replies), teacher_errors)
    if name in KINDS:
        assert preemptions > 0 and hits > 0


def test_mixed_load_with_cancelled_requests_leaks_nothing_and_mixes_up_no_state(models, servers, text, teacher_errors):
    def soak(kind):
        server = servers[kind].ready()
        # The allocator's pool grows until it has seen the largest batches.
        replies = serving.soak(server, text, SOAK_SECONDS / 4)
        before = serving.gpu_mebibytes(server)
        replies += serving.soak(server, text, SOAK_SECONDS * 3 / 4)
        time.sleep(2)
        after = serving.gpu_mebibytes(server)
        running, used = (server.metric(f"vllm:{name}") for name in ("num_requests_running", "kv_cache_usage_perc"))
        print(f"\n{kind}: {len(replies)} replies, then {running} running, {used} of the cache, {before} -> {after} MiB")
        return replies, running + used, before, after

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(soak, KINDS))
    for kind, (replies, *_) in zip(KINDS, results, strict=True):
        sample = replies[:: max(1, len(replies) // 60)]
        serving.assert_as_close(serving.errors(serving.reference(models[kind]), sample), teacher_errors)
    for _, in_use, before, after in results:
        assert in_use == 0 and 0 < after <= 1.05 * before
