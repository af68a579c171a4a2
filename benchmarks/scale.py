"""Speed and memory of converting big models, with random weights of the real shapes.

    python benchmarks/scale.py [ROW]... [--work DIR] [--json FILE] [--tiny]

Every measurement has a process of its own. They all start at once and take turns on the card, so that reading and
writing weights overlap with training, but no two trainings do. The rows swap, 12gb and 24gb need 50 GB of disk; the
others keep their weights in memory.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock
from scale_models import RandomTeacher, make_tokenizer, write_text

from linconvert.convert.export import export_bytes
from linconvert.convert.families import make_spec
from linconvert.convert.folder import work_dir
from linconvert.convert.load import pick_device
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.distill import run
from linconvert.distill.budget import impose_cap
from linconvert.distill.data import open_corpus
from linconvert.distill.parallel import Processes
from linconvert.distill.plan import check_plan
from linconvert.distill.resume import History, Position
from linconvert.distill.rows import Rows
from linconvert.distill.student import Student

Figures = dict[str, Any]
GB = 1e9


@dataclass(frozen=True)
class Setting:
    """What all measurements share."""

    work: Path
    teacher: Path
    tiny: bool

    def recipe(self, folder: Path, tokens: int, characters: int = 2_000_000, **fields: Any) -> Recipe:
        folder.mkdir(parents=True, exist_ok=True)
        data = write_text(folder / "text.jsonl", characters // (50 if self.tiny else 1))
        return Recipe(data=(data,), tokens=tokens // (50 if self.tiny else 1), **fields)

    @contextmanager
    def turn(self, resource: str) -> Iterator[None]:
        with FileLock(self.work / f"{resource}.lock"):
            yield

    def wait_for(self, name: str) -> None:
        while not (self.work / f"{name}.json").exists():
            time.sleep(0.2)


def timed_training(setting: Setting, folder: Path, started: run.Run, train: Callable[..., None]) -> Figures:
    """Speeds are the first stage's: over all its steps, loading included, and after its first cycle of lengths."""
    schedule, on_card = started.position.schedule, started.job.plan.device.type == "cuda"
    with setting.turn("card"):
        began = time.time()
        train(folder, started)
    records = [json.loads(line) for line in (work_dir(folder) / run.METRICS).read_text().splitlines()]
    steps = [record for record in records if record["stage"] == schedule.stages[0].name and "loss" in record]
    warm, last = next((record for record in steps if record["step"] >= len(schedule.shapes)), steps[-1]), steps[-1]
    figures: Figures = {
        "stages": ", ".join(stage.name for stage in schedule.stages),
        "blocks": "streamed" if started.job.plan.streamed else "resident",
        "tokens/s": round(last["tokens"] / (last["time"] - began)),
        "skipped steps": sum(record.get("skipped", 0) for record in records),
    }
    if warm is not last:
        figures["warm tokens/s"] = round((last["tokens"] - warm["tokens"]) / (last["time"] - warm["time"]))
    if on_card:
        figures["training GPU GB"] = round(torch.cuda.max_memory_allocated() / GB, 2)
    return figures


def layerwise(setting: Setting, name: str, shape: str, layers: int | None, tokens: int, **fields: Any) -> Figures:
    """The layerwise stage alone, on a teacher that is never written to disk."""
    folder = setting.work / name
    recipe = setting.recipe(folder, tokens, layerwise_share=1, **fields)
    teacher = RandomTeacher(folder, "tiny" if setting.tiny else shape, layers)
    spec, device, tokenizer = make_spec(teacher.config), pick_device(), make_tokenizer()
    impose_cap(device, recipe.max_memory)
    plan = check_plan(recipe, teacher.config, spec)
    corpus = open_corpus(recipe, tokenizer, work_dir(folder), plan.schedule.total_tokens, quiet=True)
    student, alone = Student(teacher, spec, recipe.lora_rank, 0, device, plan.dtype), Processes(device)
    teacher.read("lm_head.weight")
    with setting.turn("card"):
        job = run.make_job(student, recipe, plan, Rows(corpus, tokenizer, 0), alone)
    position = Position({}, [], corpus.fingerprint, "", plan.schedule, History(), [])
    return timed_training(setting, folder, run.Run(job, position, teacher, corpus), run.train)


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
    timed = mock.patch.object(
        run, "train", lambda _, ready: figures.update(timed_training(setting, folder, ready, train))
    )
    # Two exports at once need room for both.
    roomy = shutil.disk_usage(folder).free > 2.2 * export_bytes(folder)
    with timed, setting.turn(name if roomy else "disk"):
        if report and roomy:
            time.sleep(3)  # The other row is timed, and goes first: this one's report does not wait for its turn.
        run.distill(folder, recipe, report=report)
        shutil.rmtree(folder)
    return figures | {"completed": "export and report" if report else "export"}


def _link_weights(source: str, target: str) -> None:
    (os.link if source.endswith(".safetensors") else shutil.copy)(source, target)


_SMALL = partial(layerwise, shape="8b", layers=2, placement="streamed", activation_memory="256MB")
_HUGE = partial(layerwise, shape="70b", tokens=20_000, placement="streamed", max_memory="24GB")
MEASUREMENTS: dict[str, Callable[[Setting, str], Figures]] = {
    "teacher": make_teacher,
    "swap": swap_teacher,
    "resident": partial(layerwise, shape="8b", layers=None, tokens=100_000),
    "12gb": partial(capped, tokens=300_000, report=False, max_memory="12GB", layerwise_share=1),
    "24gb": partial(capped, tokens=40_000, report=True, max_memory="24GB", layerwise_share=0.5),
    "70b-2-layers": partial(_HUGE, layers=2),
    "70b-8-layers": partial(_HUGE, layers=8),
    "tenfold-base": partial(_SMALL, tokens=40_000),
    "tenfold-data": partial(_SMALL, tokens=40_000, characters=20_000_000),
    "tenfold-tokens": partial(_SMALL, tokens=400_000),
}
ROWS = {
    "resident": ["resident"],
    "swap": ["teacher", "swap"],
    "12gb": ["teacher", "swap", "12gb"],
    "24gb": ["teacher", "swap", "24gb"],
    "70b": ["70b-2-layers", "70b-8-layers"],
    "tenfold": ["tenfold-base", "tenfold-data", "tenfold-tokens"],
}
_HOST_MEMORY = ["swap", *ROWS["tenfold"]]


def measure(setting: Setting, name: str) -> None:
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


def own_memory(pid: int | None) -> int:
    """A process's anonymous pages. Those of mapped files belong to the system's cache, which drops them at will."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Anonymous:"))
    return 0


def measure_all(setting: Setting, names: list[str]) -> Iterator[tuple[str, Figures]]:
    """Each measurement as it ends."""
    context, began = multiprocessing.get_context("spawn"), time.time()
    running = {name: context.Process(target=measure, args=(setting, name), daemon=True) for name in names}
    peaks = {name: 0 for name in names if name in _HOST_MEMORY}
    for process in running.values():
        process.start()
    while running:
        time.sleep(0.1)
        for name, process in list(running.items()):
            if name in peaks:
                peaks[name] = max(peaks[name], own_memory(process.pid))
            if not process.is_alive():
                del running[name]
                path = setting.work / f"{name}.json"
                if not path.exists():
                    path.write_text(json.dumps({"failed": f"exit status {process.exitcode}"}))
                host = {"host GB": round(peaks[name] / GB, 2)} if name in peaks else {}
                yield name, json.loads(path.read_text()) | host | {"ended at second": round(time.time() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--work", help="where the temporary files go")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the script itself")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row is called {unknown.pop()}")
    names = list(dict.fromkeys(name for row in options.rows or ROWS for name in ROWS[row]))

    in_memory = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 20 * GB
    results = {}
    with (
        tempfile.TemporaryDirectory(dir=options.work) as work,
        tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else options.work) as teacher,
    ):
        for name, figures in measure_all(Setting(Path(work), Path(teacher), options.tiny), names):
            results[name] = figures
            print(f"{name}: {figures}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2))

    streamed, resident = results.get("12gb", {}).get("tokens/s"), results.get("resident", {}).get("warm tokens/s")
    if streamed and resident:
        results["12gb"]["share of the resident speed"] = round(streamed / resident, 2)
    print("\n| Measurement | Figures |\n|---|---|")
    for name in names:
        print(f"| {name} | {'; '.join(f'{key} {value}' for key, value in results[name].items())} |")
    raise SystemExit(any("failed" in figures for figures in results.values()))


if __name__ == "__main__":
    main()
