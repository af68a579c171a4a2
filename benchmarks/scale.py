"""Speed and memory of converting big models, with random weights of the real shapes.

    python benchmarks/scale.py [ROW]... [--work DIR] [--json FILE] [--tiny]

Every measurement has a process of its own. They all start at once. Those that measure only memory share the GPU;
the others then take turns on it, so that reading and writing weights overlap with training, but no two trainings do.
The rows swap, 12gb and 24gb need 50 GB of disk; the others keep their teacher in memory.
Each mamba2 row needs 35 GB of disk for its checkpoints and 50 GB of host memory, so those run only when named.
"""

import argparse
import json
import multiprocessing
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

GB = 1e9
ROWS = {
    "resident": ["resident"],
    "swap": ["teacher", "swap"],
    "12gb": ["teacher", "swap", "12gb"],
    "24gb": ["teacher", "swap", "24gb"],
    "mamba2-80gb": ["mamba2-80gb"],
    "mamba2-24gb": ["mamba2-24gb"],
    "70b": ["70b-2-layers", "70b-8-layers"],
    "tenfold": ["tenfold-base", "tenfold-data", "tenfold-tokens"],
}
_BY_DEFAULT = [row for row in ROWS if not row.startswith("mamba2")]
_HOST_MEMORY = ["swap", *ROWS["tenfold"]]


def measure(*arguments: Any) -> None:
    # Only the measuring processes wait for torch to load.
    import scale_rows

    scale_rows.measure(*arguments)


def own_memory(pid: int | None) -> int:
    """A process's anonymous pages. Those of mapped files belong to the system's cache, which drops them at will."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Anonymous:"))
    return 0


def measure_all(
    work: Path, teacher: Path, tiny: bool, names: list[str]
) -> Generator[tuple[str, dict[str, Any]], None, None]:
    """Each measurement as it ends."""
    context, began = multiprocessing.get_context("spawn"), time.time()
    running = {name: context.Process(target=measure, args=(name, work, teacher, tiny, names)) for name in names}
    peaks = {name: 0 for name in names if name in _HOST_MEMORY}
    for process in running.values():
        process.start()
    try:
        while running:
            time.sleep(0.1)
            peaks |= {name: max(peaks[name], own_memory(running[name].pid)) for name in peaks.keys() & running.keys()}
            for name in [name for name, process in running.items() if not process.is_alive()]:
                path, status = work / f"{name}.json", running.pop(name).exitcode
                if not path.exists():
                    path.write_text(json.dumps({"failed": f"exit status {status}"}))
                host = {"host GB": round(peaks[name] / GB, 2)} if name in peaks else {}
                yield name, json.loads(path.read_text()) | host | {"ended at second": round(time.time() - began)}
    finally:
        for process in running.values():
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all but mamba2's")
    parser.add_argument("--work", help="where the temporary files go")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the script itself")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row is called {unknown.pop()}")
    names = list(dict.fromkeys(name for row in options.rows or _BY_DEFAULT for name in ROWS[row]))

    in_memory = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 20 * GB
    results = {}
    # Stopped by `timeout`, it still removes its files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with (
        tempfile.TemporaryDirectory(dir=options.work) as work,
        tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else options.work) as teacher,
        closing(measure_all(Path(work), Path(teacher), options.tiny, names)) as measurements,
    ):
        for name, figures in measurements:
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
