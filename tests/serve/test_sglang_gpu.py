"""Real models in SGLang on a GPU, under CUDA graphs and with its prefix cache, against transformers."""

from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch

if not find_spec("sglang"):
    pytest.skip("needs SGLang: run `make test-sglang`", allow_module_level=True)

from support import load, serving
from support.sglang_server import PREEMPT, sglang_server

pytestmark = pytest.mark.gpu

# The servers share the GPU. Some batches are too large for the graphs.
FLAGS = "--mem-fraction-static 0.95 --max-total-tokens 48000 --max-mamba-cache-size 200 --chunked-prefill-size 2048"
FLAGS += " --cuda-graph-max-bs-decode 32 --disable-prefill-cuda-graph"


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    return load.make_models(tmp_path_factory.mktemp("models"), load.selected(request, "test_"))


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")

    def start(name, model):
        log = logs / f"{name}.log"
        return sglang_server(model, log, FLAGS, **PREEMPT, **load.probe_environment(log))

    with ExitStack() as stack:
        yield {name: stack.enter_context(start(name, model)) for name, model in models.items()}


@pytest.fixture(scope="module")
def loads(request, models, servers):
    text, soaked = serving.real_text(models["teacher"]), load.selected(request, "test_mixed_load")
    with load.loading(servers, text, "sglang:num_retracted_requests_total", soaked) as loads:
        yield loads


@pytest.fixture(scope="module")
def teacher_errors(models, loads):
    return serving.errors(serving.reference(models["teacher"]), loads["teacher"].concurrent.result()[0])


# Here a kept layer is no different from kept heads, and that model has one.
@pytest.mark.parametrize("name", [*load.KINDS, "kept-heads-16bit", "budgets-4bit"])
def test_concurrent_requests_are_as_close_to_transformers_as_the_teacher(name, models, servers, loads, teacher_errors):
    load.check_concurrent(name, models[name], loads, teacher_errors)
    assert "cuda graph: True" in servers[name].log.read_text() or not torch.cuda.is_available()


@pytest.mark.parametrize("name", load.KINDS)
def test_mixed_load_with_cancelled_requests_leaks_nothing(name, models, servers, loads, teacher_errors):
    load.check_soak(name, models[name], loads, teacher_errors)
    # Whenever it is idle, SGLang counts its free and cached slots and tokens, and exits if one is missing.
    assert servers[name].process.poll() is None and "leak detected" not in servers[name].log.read_text()
