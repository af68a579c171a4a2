"""Our kernels against flash-linear-attention, flex_attention and fused softmax, beside the memory floor.

    python benchmarks/kernels.py [PHASE]... [--out DIR] [--operation NAME]... [--kind KIND]... [--ours] [--tiny]

The phases, all of them by default:
    warm    compiles everything, the peers' autotuning candidates included, on all cores
    first   times our first call, forward and backward, with an empty compile cache
    time    checks results against float64, then measures time and peak memory; needs an idle GPU
    report  writes kernels.md, kernels.json and kernels.png

The kinds of shape, all of them by default:
    main     the six shapes of the geometric means
    unusual  lengths that are no power of two, many short sequences, few heads
    mixer    grouped heads and the normalizer, as a converted layer calls the operations
    scaling  ours alone, by length
    drift    not timed: scalar decay's errors over 16K and 64K tokens, with a decay in bfloat16

FlashQLA (flash-qla), FlashInfer (flashinfer-python) and TFLA (mlstm_kernels) join the peers where they are installed.
Each implementation has its own process, and records go to DIR/kernels.jsonl as they come, so a failure loses nothing
else. The exit status is 1 if one of ours failed. On Hopper, fla refuses some backward passes under Triton 3.6.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import triton
from kernels_cases import IMPLEMENTATIONS, KINDS, OPERATIONS, OURS, SHAPES, TINY, Case, Implementation, Shape
from kernels_compile import compile_recorded, quick_tuning, recording
from kernels_peers import OPTIONAL, PEERS, describe, is_installed
from kernels_report import Results, draw, markdown
from timing import DEVICE, bytes_per_ms, host_ms, median_ms, peak_bytes

from linconvert.linattn.common.backend import use_triton

PHASES = ("warm", "first", "time", "report")
TOLERANCE = 1e-2

Work = dict[Implementation, list[Shape]]


@contextmanager
def _recorded(out: Path, phase: str, implementation: Implementation, shape: Shape) -> Iterator[dict[str, Any]]:
    """Appends a record with what the block puts in it, or with the error that ended the block."""
    gpu = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    record = {"phase": phase, **vars(implementation), "shape": shape}
    record["machine"] = f"{gpu}, torch {torch.__version__}, Triton {triton.__version__}, bfloat16"
    start = time.monotonic()
    try:
        yield record
    except Exception as error:
        traceback.print_exc()
        record["failure"] = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    record["elapsed"] = round(time.monotonic() - start, 1)
    with (out / "kernels.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")


def _start(function: Callable[..., None], *arguments: Any) -> BaseProcess:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    return process


def _finish(processes: list[BaseProcess], seconds: float) -> bool:
    """Whether all ended normally within `seconds`. The others are stopped."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    for process in processes:
        process.kill()
        process.join()
    return all(process.exitcode == 0 for process in processes)


def _call_once(implementation: Implementation, shapes: list[Shape]) -> None:
    for shape in shapes:
        try:
            case = Case(implementation, shape)
            case.forward()
            case.both()
        except Exception:
            traceback.print_exc()


def _compile_without_running(work: Work, seconds: float) -> None:
    start = time.monotonic()
    use_triton("auto", torch.device(DEVICE), torch.bfloat16)
    for implementation, shapes in work.items():
        for shape in shapes:
            with recording():
                _call_once(implementation, [shape])
    torch.cuda.empty_cache()
    compile_recorded(seconds - (time.monotonic() - start))


def warm(work: Work, seconds: float) -> None:
    processes, recorded = [], {}
    for implementation, shapes in work.items():
        # exact_attention indexes with what its kernels return, and these peers have other compilers: they must run.
        if implementation.name == "flex_attention":
            processes += [_start(_call_once, implementation, shapes[i::5]) for i in range(min(5, len(shapes)))]
        elif implementation.operation == "exact" or implementation.name in OPTIONAL:
            processes.append(_start(_call_once, implementation, shapes))
        elif implementation.operation != "softmax":
            recorded[implementation] = shapes
    _finish([*processes, _start(_compile_without_running, recorded, seconds)], seconds + 30)


def _first_call(out: Path, implementation: Implementation, shape: Shape) -> None:
    with tempfile.TemporaryDirectory() as cache, _recorded(out, "first", implementation, shape) as record:
        os.environ["TRITON_CACHE_DIR"] = cache
        case, start = Case(implementation, shape), time.perf_counter()
        case.both()[-1].sum().item()
        record["seconds"] = time.perf_counter() - start


def first_calls(work: Work, out: Path, seconds: float) -> bool:
    """One process for each of our operations and head sizes, with two cores each."""
    jobs = [
        (implementation, next(group))
        for implementation, shapes in work.items()
        if implementation.name == OURS
        for _, group in itertools.groupby((s for s in shapes if s.kind == "main"), lambda shape: shape.size)
    ]
    width = max(len(os.sched_getaffinity(0)) // 2, 1)
    rounds = [jobs[i : i + width] for i in range(0, len(jobs), width)]
    finished = [_finish([_start(_first_call, out, *job) for job in together], seconds) for together in rounds]
    return all(finished)


def _figures(case: Case, bandwidth: float) -> dict[str, Any]:
    errors = case.whole_errors() if case.shape.kind == "drift" else None
    error = float(torch.tensor(list(errors.values())).max()) if errors else case.error()
    if case.implementation.is_ours and not error <= TOLERANCE:
        raise ValueError(f"relative RMS error {error:.1e}")
    if errors:
        return {"errors": errors}
    if not case.implementation.has_backward:
        return {"error": error, "forward_ms": median_ms(case.forward), "both_ms": None, "peak_bytes": None}
    forward_bytes, both_bytes = case.least_bytes()
    return {
        "error": error,
        "forward_ms": median_ms(case.forward),
        "both_ms": median_ms(case.both),
        "host_forward_ms": host_ms(case.forward),
        "host_both_ms": host_ms(case.both),
        "peak_bytes": peak_bytes(case.both),
        "floor_forward_ms": forward_bytes / bandwidth,
        "floor_both_ms": both_bytes / bandwidth,
    }


def _measure(out: Path, implementation: Implementation, shapes: list[Shape], ready: Any, turn: Any) -> None:
    """Imports, and lets torch compile, alongside the other processes. Then waits for its turn on the GPU."""
    if implementation.name == "flex_attention":
        _call_once(implementation, shapes)
    else:
        with suppress(ImportError):  # It is recorded with each shape.
            implementation.function(shapes[0])
    torch.ones(1, device=DEVICE).item()
    torch.cuda.empty_cache()
    ready.set()
    turn.wait()
    bandwidth = bytes_per_ms()
    # fla would keep the first shape's tuning for all. It is given a new one whenever the parallelism changes.
    for _, group in itertools.groupby(shapes, lambda shape: shape._replace(length=0)):
        with quick_tuning():
            for shape in group:
                with _recorded(out, "time", implementation, shape) as record:
                    if implementation.name in PEERS:
                        record["library"] = describe(implementation.name)
                    record |= _figures(Case(implementation, shape), bandwidth)
    # Every record is written, and the next process is waiting: shutting torch down takes seconds.
    sys.stdout.flush()
    os._exit(0)


def _await_idle_gpu(processes: list[BaseProcess], readies: list[Any], deadline: float) -> None:
    for process, ready in zip(processes, readies, strict=True):
        while process.is_alive() and not ready.wait(0.1) and time.monotonic() < deadline:
            pass


def measure(work: Work, out: Path, seconds: float) -> bool:
    """One implementation at a time, ours first. None but the last may take more than half of the time left."""
    deadline, passed = time.monotonic() + seconds, True
    readies, turns = ([multiprocessing.get_context("spawn").Event() for _ in work] for _ in range(2))
    processes = [_start(_measure, out, *job, *own) for job, *own in zip(work.items(), readies, turns, strict=True)]
    _await_idle_gpu(processes, readies, deadline - seconds / 2)
    for implementation, turn, process in zip(work, turns, processes, strict=True):
        start = time.monotonic()
        turn.set()
        passed &= _finish([process], (deadline - start) / (1 if process is processes[-1] else 2))
        print(f"{implementation.operation}, {implementation.name}: {time.monotonic() - start:.0f} s", flush=True)
    return passed


def report(out: Path) -> bool:
    results = Results(out / "kernels.jsonl")
    (out / "kernels.json").write_text(json.dumps(results.records, indent=1))
    (out / "kernels.md").write_text(markdown(results))
    print(markdown(results))
    draw(results, out / "kernels.png")
    return not any(Implementation(r["operation"], r["name"]).is_ours and "failure" in r for r in results.records)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("phases", nargs="*", metavar="PHASE")
    parser.add_argument("--out", type=Path, default=Path("build/kernels"))
    parser.add_argument("--operation", action="append", choices=OPERATIONS)
    parser.add_argument("--kind", action="append", choices=KINDS, help="of shape")
    parser.add_argument("--ours", action="store_true", help="leave the peers out")
    parser.add_argument("--seconds", type=float, default=1800, help="the most that one phase may take")
    parser.add_argument("--tiny", action="store_true", help="small shapes, which also run without a GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.phases) - set(PHASES):
        parser.error(f"no phase {min(unknown)!r}: choose from {', '.join(PHASES)}")
    if DEVICE != "cuda" and not arguments.tiny and arguments.phases != ["report"]:
        parser.error("needs a CUDA GPU, or --tiny")
    return arguments


def main() -> int:
    arguments = _arguments()
    # A ranking made while other processes share the GPU must not be kept.
    os.environ |= {"FLA_CACHE_RESULTS": "0", "TRITON_CACHE_AUTOTUNING": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    os.environ["FLA_FLASH_QLA"] = "0"  # fla would hand its delta rule to FlashQLA, which has a row of its own.
    shapes = TINY if arguments.tiny else SHAPES
    shapes = [shape for shape in shapes if shape.kind in (arguments.kind or [shape.kind])]
    work = {
        each: taken
        for each in IMPLEMENTATIONS
        if each.operation in (arguments.operation or OPERATIONS) and (each.is_ours or not arguments.ours)
        if each.name not in OPTIONAL or is_installed(each.name)
        if (taken := list(filter(each.takes, shapes)))
    }
    out, seconds, passed = arguments.out, arguments.seconds, True
    out.mkdir(parents=True, exist_ok=True)
    (out / "kernels.jsonl").touch()
    for phase in (phase for phase in PHASES if phase in (arguments.phases or PHASES)):
        start = time.monotonic()
        if phase == "warm" and DEVICE == "cuda":
            warm(work, seconds)
        elif phase == "report":
            passed &= report(out)
        elif phase != "warm" and not (first_calls if phase == "first" else measure)(work, out, seconds):
            print(f"{phase}: a process crashed or ran out of time, so some records are missing")
            passed = False
        print(f"{phase} took {time.monotonic() - start:.0f} s", flush=True)
    return int(not passed)
