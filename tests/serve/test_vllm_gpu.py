"""Real models in `vllm serve` on a GPU, compiled and under CUDA graphs, against transformers."""

import shutil
from contextlib import ExitStack

import pytest

if not shutil.which("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

from linconvert.serve.server import Server
from support import load, serving

pytestmark = pytest.mark.gpu

# The servers share the GPU. Their blocks are too few for the requests, so that some are preempted.
FLAGS = "--kv-cache-memory-bytes 2G --gpu-memory-utilization 0.02 --max-num-seqs 64 --enable-prompt-tokens-details"
BLOCKS = {"teacher": 2000, "gated": 32, "loglinear": 32, "budgets-4bit": 32}
BLOCKS |= {"kept-layers": 300, "kept-heads-16bit": 1000}


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    return load.make_models(tmp_path_factory.mktemp("models"), load.selected(request, "test_"))


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")

    def start(name, model):
        command = ["vllm", "serve", model, *FLAGS.split(), "--num-gpu-blocks-override", str(BLOCKS[name])]
        return Server(command, logs / f"{name}.log", load.probe_environment(logs / f"{name}.log"))

    with ExitStack() as stack:
        yield {name: stack.enter_context(start(name, model)) for name, model in models.items()}


@pytest.fixture(scope="module")
def loads(request, models, servers):
    text, soaked = serving.real_text(models["teacher"]), load.selected(request, "test_mixed_load")
    with load.loading(servers, text, "vllm:num_preemptions_total", soaked) as loads:
        yield loads


@pytest.fixture(scope="module")
def teacher_errors(models, loads):
    return serving.errors(serving.reference(models["teacher"]), loads["teacher"].concurrent.result()[0])


@pytest.mark.parametrize("name", [*load.KINDS, *load.VARIANTS])
def test_concurrent_requests_are_as_close_to_transformers_as_the_teacher(name, models, loads, teacher_errors):
    load.check_concurrent(name, models[name], loads, teacher_errors)


@pytest.mark.parametrize("name", load.KINDS)
def test_mixed_load_with_cancelled_requests_leaks_nothing(name, models, servers, loads, teacher_errors):
    load.check_soak(name, models[name], loads, teacher_errors)
    assert [servers[name].metric(f"vllm:{gauge}") for gauge in ("num_requests_running", "kv_cache_usage_perc")] == [
        0,
        0,
    ]
