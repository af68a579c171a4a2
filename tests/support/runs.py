"""Tiny conversions, and real processes to run them in."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from linconvert.common.devices import pick_device
from linconvert.common.errors import UserError
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.data.sampler import Sampler
from linconvert.distill import run
from linconvert.distill.parallel import Processes
from linconvert.distill.stages import end_to_end
from support.tiny import SHAPE, save_teacher

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def write_text(path, seed=0):
    """Made-up words, in the same order on every machine."""
    chance = random.Random(seed)

    def pick(options):
        return options[int(chance.random() * len(options))]

    words = ["".join(pick("aeioubdgklmnrst") for _ in range(3 + i % 4)) for i in range(300)]
    lines = ('{"text": "' + " ".join(pick(words) for _ in range(40)) + '"}\n' for _ in range(60))
    Path(path).write_text("".join(lines))
    return Path(path)


def swapped(root, family="llama", config=None, **settings):
    """A swapped tiny model in `root`, and a recipe for a few steps of both training stages.

    The budgets stage would take as long again, so tests ask for it.
    """
    teacher = save_teacher(family, root / "teacher", **(config or {}))
    defaults = {"tokens": 1024, "step_tokens": 128, "seq_len": 64, "layerwise_share": 0.5, "device": "cpu"}
    defaults |= {"budgets": "equal"}
    recipe = Recipe(str(teacher), data=(str(write_text(root / "text.jsonl")),), **SHAPE | defaults | settings)
    return swap(recipe, root / "student", False), recipe


def copy_of(folder, target):
    return Path(shutil.copytree(folder, target))


def prepared(folder, recipe):
    return run.prepare(folder, recipe, None, Processes(pick_device(recipe.device)))


def trained(folder, recipe, **settings):
    """The mixers and adapters after a fresh run's training, without exporting them."""
    started = prepared(folder, replace(recipe, restart=True, **settings))
    run.train(folder, started)
    return {name: tensor.cpu() for name, tensor in started.job.student.state().items()}


def exported(folder):
    return load_file(folder / "model.safetensors") | load_file(folder / "adapters/adapter_model.safetensors")


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]


def distance(actual, expected, start):
    """How far two runs ended from each other, over how far `expected` moved from `start`."""
    assert actual.keys() == expected.keys()
    apart = sum((actual[name] - expected[name]).square().sum() for name in expected)
    moved = sum((expected[name] - start[name]).square().sum() for name in expected)
    return float(apart / moved) ** 0.5


def start(target, *arguments):
    """A real process, forked from one that has already imported everything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["linconvert.distill.run", "transformers.models.llama.modeling_llama", "pytest"])
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def exit_code(process, seconds=180):
    process.join(seconds)
    if process.is_alive():
        process.kill()
        raise TimeoutError("the run did not end")
    return process.exitcode


def distill_alone(folder, recipe):
    torch.set_num_threads(1)
    run.distill(folder, recipe, report=False)


def distill_until(folder, recipe, disaster, event, delay, changes_file=None):
    """Distil, with a real `disaster` `delay` seconds after the `event`-th change to the folder.

    `changes_file` gets the name of the file that each change made or removed.
    """
    changes = []

    def strike():
        if disaster == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        else:
            os.kill(os.getpid(), getattr(signal, disaster))

    def audit(name, arguments):
        if name in ("os.rename", "os.link", "os.remove", "os.rmdir") and str(folder) in str(arguments[0]):
            changes.append(Path(arguments[name in ("os.rename", "os.link")]).name)
            if len(changes) == event:
                threading.Timer(delay, strike).start() if delay else strike()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(audit)
    distill_alone(folder, recipe)
    if changes_file:
        changes_file.write_text("\n".join(changes))


def expect_refusal(folder, recipe):
    with pytest.raises(UserError, match="in use by another"):
        run.distill(folder, recipe)


def one_of_two(folder, recipe, rank, port, sharded):
    os.environ.update(LOOPBACK, MASTER_PORT=port, WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    read, shards, batch, finish = set(), set(), Sampler.batch, end_to_end.EndToEnd.finish

    def reading(self, step, length, count, indices=None):
        read.add((count, indices))
        return batch(self, step, length, count, indices)

    def finishing(self):
        shards.update(isinstance(block.mlp.up_proj.weight, DTensor) for block in self.student.blocks)
        finish(self)

    Sampler.batch, end_to_end.EndToEnd.finish = reading, finishing
    run.distill(folder, recipe, report=False)
    assert {entry for entry in read if entry[1] is not None} == {
        (4, range(2 * rank, 2 * rank + 2)),
        (2, range(rank, rank + 1)),
    }
    assert shards == {sharded}
