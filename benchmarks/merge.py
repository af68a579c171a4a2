"""How much of the adapters' update survives its merge into the teacher's dtype.

    python benchmarks/merge.py DIR... [--teacher MODEL]

With U the update in float32 and S the stored weights less the teacher's, over all adapted weights:

    size       |U| over the norm of the teacher's weights
    survives   <S, U> / <U, U>: rounding to the nearest value loses an update that is under half a step
    error      |S - U| / |U|
    unchanged  the share of weights that are stored as the teacher's
"""

import argparse
from pathlib import Path

import torch

from linconvert.convert.adapters import read_adapters
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.families import family_of
from linconvert.convert.load import find_teacher


def survival(folder: Path, teacher: Checkpoint) -> dict[str, float]:
    if (adapters := read_adapters(folder)) is None:
        raise SystemExit(f"{folder} has no adapters.")
    student, transposed, sums = Checkpoint(folder), family_of(teacher.config).transposed, torch.zeros(6).double()
    for name, factors in adapters.factors().items():
        weight = teacher.read(name).float()
        update = adapters.merge(torch.zeros_like(weight), factors, transposed)
        stored = student.read(name).float() - weight
        terms = weight**2, update**2, stored * update, (stored - update) ** 2, stored == 0, torch.ones_like(weight)
        sums += torch.stack([term.sum(dtype=torch.float64) for term in terms])
    weights, updates, along, errors, unchanged, count = sums
    return {
        "size": float((updates / weights).sqrt()),
        "survives": float(along / updates),
        "error": float((errors / updates).sqrt()),
        "unchanged": float(unchanged / count),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--teacher", metavar="MODEL", help="if it has moved")
    options = parser.parse_args()
    for folder in options.folders:
        figures = survival(folder, find_teacher(folder, options.teacher))
        print(f"{folder}: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
