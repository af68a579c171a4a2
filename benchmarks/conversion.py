"""Time to a result: one whole default conversion from empty caches, and each stage's share of the peak FLOP/s.

    python benchmarks/conversion.py [MODEL] [--data SOURCE] [--tokens N] [--peak TFLOPS] [--json FILE] [--tiny]

Without MODEL, the teacher has random weights of SmolLM2-1.7B's shape. Without --data it writes its own text, as in
any default conversion; `--data random` stands for text that is already there.

The conversion has a process of its own, whose start is second 0. A stage's time runs from the end of the one before,
so it includes loading and compiling. Its warm share leaves out its first half.

Only the FLOPs that the result needs are counted: not recomputation, and not the small products of LoRA, the linear
branch and the retention loss. A product costs 2 FLOPs for each weight and token. With B, P, O and H those of the
blocks, their attention projections, their output projections and the LM head, and with A(n) = 4 x layers x query heads
x head size x the mean number of keys that a query sees when it can see n, a token costs:

    teacher's text  B + H, and attention, which is left out
    layerwise       B + A(all) for the teacher, and P + O + 3 A(sinks + window + hold) for the student
    end to end      B + H + A(all) for the teacher, and 2 B + 2 H + 3 A(sinks + window + hold) for the student
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from linconvert import api


class Mark(NamedTuple):
    """One call of the progress callback."""

    stage: str
    second: float
    done: int


class Timeline(NamedTuple):
    marks: list[Mark]
    first_step: float
    end: float


def convert(began: float, settings: dict[str, Any]) -> Timeline:
    # Imported here, so that loading torch counts as a user's run would count it.
    from linconvert.distill.stages.layerwise import Layerwise

    marks: list[Mark] = []
    first_step: list[float] = []
    advance = Layerwise.advance

    # On a GPU the callback hears of several steps at once.
    def advance_and_note(*arguments: Any) -> Any:
        results = advance(*arguments)
        if not first_step:
            results.cpu()
            first_step.append(time.time() - began)
        return results

    def note(update: api.Update) -> None:
        marks.append(Mark(update.stage, time.time() - began, update.done))

    with mock.patch.object(Layerwise, "advance", advance_and_note):
        api.convert(progress=note, **settings)
    return Timeline(marks, first_step[0], time.time() - began)


def mean_keys(shapes: Sequence[tuple[int, int]], most: int) -> float:
    """How many keys a query sees, at most `most`, on average over steps of these (batch size, length)."""
    seen = sum(batch * sum(min(t + 1, most) for t in range(length)) for batch, length in shapes)
    return seen / sum(batch * length for batch, length in shapes)


def flops_per_token(folder: Path, device_type: str) -> dict[str, float]:
    """By stage, for the conversion in `folder`. The formulas are in this file's docstring, and need a dense teacher."""
    import torch

    from linconvert.convert.checkpoint import empty_model
    from linconvert.convert.config import read_spec, teacher_config
    from linconvert.convert.families import family_of
    from linconvert.convert.provenance import saved_recipe
    from linconvert.distill.schedule import step_shapes

    config, spec = teacher_config(folder), read_spec(folder)
    weights = empty_model(config, torch.float32).get_submodule(family_of(config).blocks).parameters()
    blocks = 2 * sum(weight.numel() for weight in weights if weight.ndim == 2)
    head = 2 * spec.hidden_size * config.get_text_config().vocab_size
    per_head = 2 * len(spec.layers) * spec.hidden_size * spec.head_size
    projections, output = 2 * (spec.query_heads + spec.kv_heads) * per_head, spec.query_heads * per_head
    shapes = step_shapes(saved_recipe(folder), spec, device_type, 1)
    full, sparse = (
        4 * len(spec.layers) * spec.query_heads * spec.head_size * mean_keys(shapes, most)
        for most in (spec.context, spec.sinks + spec.window + spec.hold)
    )
    return {
        "teacher's text": blocks + head,
        "layerwise": blocks + full + projections + output + 3 * sparse,
        "end to end": 3 * (blocks + head) + full + 3 * sparse,
    }


def stage_figures(timeline: Timeline, flops: dict[str, float], peak: float) -> list[dict[str, Any]]:
    """A row for each run of marks of one stage. The rows' seconds add up to the whole."""
    rows: list[dict[str, Any]] = []
    ended = 0.0
    for stage, group in groupby(timeline.marks, lambda mark: mark.stage):
        marks = list(group)
        last, middle = marks[-1], marks[(len(marks) - 1) // 2]
        row: dict[str, Any] = {"stage": stage if rows else "start-up and swap", "seconds": last.second - ended}
        if stage in flops:
            row |= {"tokens": last.done, "share": last.done * flops[stage] / row["seconds"] / peak}
            if last.second > middle.second:
                row["warm share"] = (last.done - middle.done) * flops[stage] / (last.second - middle.second) / peak
        rows.append(row)
        ended = last.second
    return [*rows, {"stage": "the rest", "seconds": timeline.end - ended}]


def _settings(options: argparse.Namespace, work: Path) -> dict[str, Any]:
    """The keywords of `api.convert`, with the teacher and the text written if they are random."""
    from scale_models import RandomTeacher, write_text

    model, data = options.model, options.data
    if model is None:
        RandomTeacher(model := work / "teacher", "tiny" if options.tiny else "1.7b").save()
    if data == "random":
        data = write_text(work / "text.jsonl", 200_000 if options.tiny else 8_000_000)
    settings = {"model": model, "data": data, "to": options.to, "tokens": options.tokens, "out": work / "student"}
    return settings | ({"tokens": options.tokens or 8192, "layerwise_share": 0.5} if options.tiny else {})


def _print(figures: dict[str, Any]) -> None:
    print(f"\n{figures['machine']}; peak {figures['peak TFLOP/s']:.3g} TFLOP/s, {figures['peak from']}")
    print(f"First training step done at {figures['first step']:.1f} s, and everything at {figures['seconds']:.1f} s.")
    print("\n| Stage | Seconds | Tokens | Share of the peak | Warm share |\n|---|---|---|---|---|")
    columns = {"stage": "", "seconds": ".1f", "tokens": ",", "share": ".1%", "warm share": ".1%"}
    for row in figures["stages"]:
        print("|", *(f"{row[name]:{form}} |" if name in row else "|" for name, form in columns.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument("--to", choices=("gated", "loglinear"), default="gated")
    parser.add_argument("--data", help='as for `linconvert convert`, or "random"')
    parser.add_argument("--tokens", help="fewer than the default, for a shorter run")
    parser.add_argument("--peak", type=float, help="in TFLOP/s, from the data sheet; else a matrix product is timed")
    parser.add_argument("--work", help="where the temporary files go")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--tiny", action="store_true", help="a tiny teacher, to try the script itself")
    options = parser.parse_args()

    import torch
    from timing import DEVICE, flops_per_second

    with tempfile.TemporaryDirectory(dir=options.work) as work:
        settings = _settings(options, Path(work))
        caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "LINCONVERT_CACHE")
        os.environ |= {name: str(Path(work) / name.lower()) for name in caches}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            timeline = process.submit(convert, time.time(), settings).result()
        flops = flops_per_token(settings["out"], DEVICE)
    peak = options.peak * 1e12 if options.peak else flops_per_second()
    figures = {
        "machine": f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, torch {torch.__version__}",
        "peak TFLOP/s": peak / 1e12,
        "peak from": "as given" if options.peak else "measured",
        "first step": timeline.first_step,
        "seconds": timeline.end,
        "FLOPs per token": flops,
        "stages": stage_figures(timeline, flops, peak),
    }
    _print(figures)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
