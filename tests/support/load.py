"""What the GPU tests of every engine share: the models, the load that their servers get, and the checks."""

import os
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from linconvert.convert.load import load_student
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.linattn.mixer import make_mixer
from linconvert.linattn.modeling.attention import attention_modules, set_mixer
from linconvert.serve.configs import spec_of
from support import serving

KINDS = ("gated", "loglinear")
SOAK_SECONDS = 120
_LADDER = (176, 176, 704, 176, 1408, 176, 176, 2816, 176, 704, 176)


def _uneven(spec):
    """A student that is only swapped has equal budgets."""
    heads = range(spec.kv_heads)
    holds = {i: tuple(_LADDER[(3 * i + head) % len(_LADDER)] for head in heads) for i in range(len(spec.layers))}
    return spec.holding(holds)


def _kept_layers(spec):
    return _uneven(spec).keeping(dict.fromkeys(range(3, len(spec.layers), 8), tuple(range(spec.kv_heads))))


def _dense_kept_heads(spec):
    """The cache is not ragged, and most requests are longer than the context."""
    dense = replace(spec.holding(dict.fromkeys(range(len(spec.layers)), ())), hold=384, hold_bits=16)
    return replace(dense.keeping({0: (1,), 1: (0, 2), 3: (0, 1, 2), len(spec.layers) - 2: (2,)}), context=1024)


def _budgets_in_4_bits(spec):
    return replace(_uneven(spec), hold_bits=4)


VARIANTS = {"kept-layers": _kept_layers, "kept-heads-16bit": _dense_kept_heads, "budgets-4bit": _budgets_in_4_bits}
"""Each changes the spec of the gated student."""


def selected(request, test, parameter="name"):
    """The values of `parameter`, by default the models, for which tests whose names begin with `test` were selected."""
    items = (item for item in request.session.items if item.module is request.module and item.name.startswith(test))
    return [item.callspec.params[parameter] for item in items]


def make_models(folder, names):
    """The folders of the teacher and of the students `names`.

    Students are only swapped, unless LINCONVERT_TEST_MODELS names a folder with distilled ones and their teacher.
    """
    prepared = os.environ.get("LINCONVERT_TEST_MODELS")
    found = {"teacher": Path(prepared, "teacher") if prepared else serving.TEACHER}
    for kind in {name if name in KINDS else "gated" for name in names}:
        found[kind] = Path(prepared, kind) if prepared else swap(Recipe(serving.TEACHER, to=kind), folder / kind)
    return {name: found.get(name) or _variant(found["gated"], folder / name) for name in ("teacher", *names)}


def _variant(model, folder):
    student = load_student(model, torch.device("cpu"), torch.bfloat16)
    spec = VARIANTS[folder.name](spec_of(student.config))
    for layer, attention in enumerate(attention_modules(student)):
        if (mixer := make_mixer(spec, layer)) is not None:
            narrow = attention.mixer.narrowed(attention.mixer.spec.keeping({layer: spec.layers[layer].kept}))
            mixer.load_state_dict(narrow.state_dict(), strict=False)
        set_mixer(attention, spec, mixer)
    student.config.linconvert = spec.to_dict()
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*", ".*", "adapters"))
    student.save_pretrained(folder)
    return folder


def probe_environment(log):
    """For a server whose memory `Memory.of` is to read."""
    (folder := log.with_suffix(".memory")).mkdir()
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("probe")), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "LINCONVERT_TEST_PROBE": str(folder)}


class Memory(NamedTuple):
    """In MiB, over all the processes of a server."""

    gpu: int
    host: int

    @classmethod
    def of(cls, server):
        """Once the server is idle. A last request makes it report, which a cancelled one may not."""
        time.sleep(1)
        serving.complete(server, [5] * 10, 1)
        time.sleep(2)
        gpu = sum(int(file.read_text()) for file in server.log.with_suffix(".memory").glob("*.bytes"))
        first = psutil.Process(server.process.pid)
        return cls(gpu >> 20, sum(process.memory_info().rss for process in [first, *first.children(True)]) >> 20)


class Loads(NamedTuple):
    concurrent: Future
    """The replies, and the number of preemptions."""
    soak: Future | None
    """The replies, and the `Memory` after a quarter of the time and at the end."""


@contextmanager
def loading(servers, text, preemptions_metric, soaked):
    """The `Loads` of all `servers`. They run side by side, since each server first compiles its kernels."""

    def concurrent(server):
        return serving.concurrent_replies(server.ready(), text), server.metric(preemptions_metric)

    def soak(server, first):
        first.result()
        replies = serving.soak(server, text, SOAK_SECONDS / 4, seed=0)
        before = Memory.of(server)
        replies += serving.soak(server, text, SOAK_SECONDS * 3 / 4, seed=1)
        return replies, before, Memory.of(server)

    pool, loads = ThreadPoolExecutor(2 * len(servers)), {}
    for name, server in servers.items():
        first = pool.submit(concurrent, server)
        loads[name] = Loads(first, pool.submit(soak, server, first) if name in soaked else None)
    yield loads
    # What still runs ends when its server does.
    pool.shutdown(wait=False)


def check_concurrent(name, model, loads, teacher_errors):
    replies, preemptions = loads[name].concurrent.result()
    hits = sum(reply.cached_tokens > 0 for reply in replies)
    print(f"\n{name}: {preemptions:.0f} preemptions, {hits} prefix hits")
    # Rounding that flips a 4-bit code moves a key far more than it moves the teacher's.
    baseline = serving.errors_in_bfloat16(model, replies) if name.endswith("4bit") else teacher_errors
    serving.assert_as_close(model, replies, baseline)
    # With kept heads a block may be longer than the shared prefix, and the number of blocks is not tuned to preempt.
    assert name not in KINDS or (preemptions > 0 and hits > 0)


def check_soak(name, model, loads, teacher_errors):
    replies, before, after = loads[name].soak.result()
    print(f"\n{name}: {len(replies)} replies, {before} -> {after}")
    serving.assert_as_close(model, replies[:: max(1, len(replies) // 64)], teacher_errors)
    assert before.gpu > 0 or not torch.cuda.is_available()
    assert after.gpu <= before.gpu + 64 and after.host <= 1.2 * before.host
