"""The measurements of scale.py. Each runs in a process of its own, and leaves its figures in a file."""

import json
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock
from scale_models import RandomTeacher, make_tokenizer, write_text

from linconvert.common.devices import pick_device
from linconvert.convert.folder import work_dir
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import student_spec, swap
from linconvert.data import open_corpus
from linconvert.data.sampler import Sampler
from linconvert.distill import run
from linconvert.distill.memory import limit_memory
from linconvert.distill.parallel import Processes
from linconvert.distill.plan import check_plan
from linconvert.distill.resume import History, Position
from linconvert.distill.schedule import SELECTION_STEPS
from linconvert.distill.student import Student

Figures = dict[str, Any]
GB = 1e9
LENGTHS = (2048, 4096, 2048, 8192, 2048, 4096, 2048)
_UNTIMED = ("70b", "tenfold")


@dataclass(frozen=True)
class Setting:
    """What all measurements share."""

    work: Path
    teacher: Path
    tiny: bool
    names: list[str]

    def recipe(self, folder: Path, tokens: int, characters: int = 2_000_000, **fields: Any) -> Recipe:
        folder.mkdir(parents=True, exist_ok=True)
        fields.setdefault("lengths", LENGTHS)
        if self.tiny:
            del fields["lengths"]
        data = write_text(folder / "text.jsonl", characters // (50 if self.tiny else 1))
        return Recipe(data=(data,), tokens=tokens // (50 if self.tiny else 1), **fields)

    @contextmanager
    def alone_on_the_gpu(self) -> Iterator[None]:
        self.wait_for(*(name for name in self.names if name.startswith(_UNTIMED)))
        with FileLock(self.work / "gpu.lock"):
            yield

    def wait_for(self, *names: str) -> None:
        """Until those of these measurements that were asked for have ended."""
        while not all((self.work / f"{name}.json").exists() for name in names if name in self.names):
            time.sleep(0.2)


def timed_training(setting: Setting, folder: Path, started: run.Run, train: Callable[..., None]) -> Figures:
    """Speeds are the first stage's: over all its steps, loading included, and after its first cycle of lengths."""
    schedule, on_gpu = started.position.schedule, started.job.plan.device.type == "cuda"
    with setting.alone_on_the_gpu():
        began = time.time()
        train(folder, started)
    records = [json.loads(line) for line in (work_dir(folder) / run.METRICS).read_text().splitlines()]
    trained = (record for record in records if "loss" in record)
    steps = list(takewhile(lambda record: record["stage"] == schedule.stages[0].name, trained))
    warm, last = next((record for record in steps if record["step"] >= len(schedule.shapes)), steps[-1]), steps[-1]
    figures: Figures = {
        "stages": ", ".join(stage.name for stage in schedule.stages),
        "blocks": "streamed" if started.job.plan.streamed else "resident",
        "tokens/s": round(last["tokens"] / (last["time"] - began)),
        "skipped steps": sum(record.get("skipped", 0) for record in records),
    }
    if warm is not last:
        figures["warm tokens/s"] = round((last["tokens"] - warm["tokens"]) / (last["time"] - warm["time"]))
    if on_gpu:
        figures["training GPU GB"] = round(torch.cuda.max_memory_allocated() / GB, 2)
    return figures


def in_memory(setting: Setting, name: str, shape: str, layers: int | None, tokens: int, **fields: Any) -> Figures:
    """Training, by default without the end-to-end stage, on a teacher that is never written to disk."""
    folder = setting.work / name
    recipe = setting.recipe(folder, tokens, **{"layerwise_share": 1} | fields)
    teacher = RandomTeacher(folder, "tiny" if setting.tiny else shape, layers)
    spec, device, tokenizer = student_spec(teacher.config, recipe), pick_device(), make_tokenizer()
    limit_memory(device, recipe.max_memory)
    # Every step of choosing layers takes the same memory, and as long as 16 passes of the teacher.
    with mock.patch.dict(SELECTION_STEPS, layers={"cuda": 2, "cpu": 2}):
        plan = check_plan(recipe, teacher.config, spec)
    corpus = open_corpus(recipe, tokenizer, work_dir(folder), plan.schedule.total_tokens, quiet=True)
    student, alone = Student(teacher, spec, recipe.lora_rank, 0, device, plan.dtype), Processes(device)
    sampler = Sampler.from_recipe(recipe, corpus, tokenizer, teacher.config.vocab_size)
    job = run.make_job(student, recipe, plan, sampler, alone)
    position = Position({}, [], corpus.fingerprint, "", plan.schedule, History(), [])
    if not name.startswith(_UNTIMED):
        return timed_training(setting, folder, run.Run(job, position, teacher, corpus), run.train)
    run.train(folder, run.Run(job, position, teacher, corpus))
    return {"tokens": plan.schedule.total_tokens}


def make_teacher(setting: Setting, _: str) -> Figures:
    RandomTeacher(setting.teacher, "tiny" if setting.tiny else "8b").save()
    return {"checkpoint GB": round(sum(file.stat().st_size for file in setting.teacher.iterdir()) / GB, 2)}


def swap_teacher(setting: Setting, _: str) -> Figures:
    setting.wait_for("teacher")
    began = time.time()
    swap(Recipe(str(setting.teacher)), setting.work / "swapped")
    return {"swap seconds": round(time.time() - began)}


def capped(setting: Setting, name: str, tokens: int, report: bool, **fields: Any) -> Figures:
    """The whole command, on a real checkpoint."""
    recipe, folder = setting.recipe(setting.work / name, tokens, **fields), setting.work / name / "student"
    figures: Figures = {}
    setting.wait_for("swap")
    shutil.copytree(setting.work / "swapped", folder, copy_function=_link_weights)
    train = run.train

    def train_in_turn(_: Path, started: run.Run) -> None:
        figures.update(timed_training(setting, folder, started, train))
        print(f"{name}, before the export: {figures}", flush=True)
        if report:  # Its export and report would slow the timed row, and need the disk that its export does.
            setting.wait_for("resident", "12gb")

    with mock.patch.object(run, "train", train_in_turn):
        run.distill(folder, recipe, report=report)
    shutil.rmtree(folder)
    return figures | {"completed": "export and report" if report else "export"}


def _link_weights(source: str, target: str) -> None:
    (os.link if source.endswith(".safetensors") else shutil.copy)(source, target)


_SMALL = partial(in_memory, shape="8b", layers=2, placement="streamed", activation_memory="200MB")
_HUGE = partial(in_memory, shape="70b", tokens=20_000, placement="streamed", max_memory="24GB")
_MAMBA2 = partial(in_memory, shape="8b", layers=None, tokens=64_000, to="mamba2", lengths=(4096, 2048))
MEASUREMENTS: dict[str, Callable[[Setting, str], Figures]] = {
    "teacher": make_teacher,
    "swap": swap_teacher,
    "resident": partial(in_memory, shape="8b", layers=None, tokens=70_000),
    "12gb": partial(capped, tokens=480_000, report=False, max_memory="12GB", layerwise_share=1),
    "24gb": partial(capped, tokens=32_000, report=True, max_memory="24GB", layerwise_share=0.5, lengths=(8192,)),
    "mamba2-80gb": partial(_MAMBA2, max_memory="80GB", layerwise_share=0.5),
    "mamba2-24gb": partial(_MAMBA2, max_memory="24GB"),
    "70b-2-layers": partial(_HUGE, layers=2),
    "70b-8-layers": partial(_HUGE, layers=8),
    "tenfold-base": partial(_SMALL, tokens=32_000),
    "tenfold-data": partial(_SMALL, tokens=32_000, characters=20_000_000),
    "tenfold-tokens": partial(_SMALL, tokens=320_000),
}


def measure(name: str, work: Path, teacher: Path, tiny: bool, names: list[str]) -> None:
    setting = Setting(work, teacher, tiny, names)
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))
    try:
        figures = MEASUREMENTS[name](setting, name)
    except Exception as error:
        traceback.print_exc()
        figures = {"failed": f"{type(error).__name__}: {error}"[:300]}
    if torch.cuda.is_initialized():
        figures["GPU GB"] = round(torch.cuda.max_memory_allocated() / GB, 2)
        figures["reserved GPU GB"] = round(torch.cuda.max_memory_reserved() / GB, 2)
    (setting.work / f"{name}.json").write_text(json.dumps(figures))
