"""The kernel benchmark's tables and plot, from its records."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
from kernels_cases import OURS, SCHEDULES, Shape
from kernels_peers import OPTIONAL

from linconvert.convert.tables import Table
from linconvert.evaluate.report import panels

Record = dict[str, Any]

TITLES = {
    "loglinear": "log-linear",
    "scalar": "scalar decay",
    "key": "per-key decay",
    "delta": "gated delta rule",
    "exact": "sparse softmax branch",
}
PASSES = ("forward_ms", "both_ms")
_USUAL = "fla or flex_attention"


def _label(shape: Shape) -> str:
    heads = f"{shape.query_heads}/{shape.kv_heads} heads, " if shape.kind in ("mixer", "unusual") else ""
    return f"{heads}{shape.size}, {shape.batch} x {shape.length:,}"


def _pair(values: Iterable[float | None], digits: int = 2) -> str:
    return " / ".join("-" if value is None else f"{value:.{digits}f}" for value in values)


def _times(record: Record | None) -> str:
    return _pair((record[name] for name in PASSES), 3) if record else "-"


class Results:
    """A later record of the same measurement replaces an earlier one."""

    def __init__(self, path: Path) -> None:
        lines = map(json.loads, path.read_text().splitlines())
        latest = {(r["operation"], r["name"], Shape(*r["shape"]), r["phase"]): r for r in lines}
        self.records = list(latest.values())
        self.timed = {key[:3]: record for key, record in latest.items() if "both_ms" in record}

    def shapes(self, operation: str, *kinds: str) -> list[Shape]:
        found = (shape for op, name, shape in self.timed if (op, name) == (operation, OURS) and shape.kind in kinds)
        return sorted(found, key=lambda shape: (shape.kind, shape.size, shape.length))

    def others(self, operation: str, shape: Shape) -> list[Record]:
        """Every other library's records."""
        found = (r for (op, _, at), r in self.timed.items() if (op, at) == (operation, shape))
        return [r for r in found if r["name"] != OURS and r["name"] not in SCHEDULES]

    def peers(self, operation: str, shape: Shape, optional: str | None = None) -> list[Record]:
        """The records of this `optional` peer, or else those of fla or torch.

        There are none unless each form in the run was timed at this shape, since the missing one may be the fastest.
        """
        forms = {r["name"] for r in self.records if r["operation"] == operation} - {OURS, *SCHEDULES, *OPTIONAL}
        keys = [(operation, name, shape) for name in ([optional] if optional else sorted(forms))]
        return [self.timed[key] for key in keys] if all(key in self.timed for key in keys) else []

    def speedup(self, operation: str, shape: Shape, figure: str, optional: str | None = None) -> float | None:
        """Over the fastest peer for this shape and pass."""
        times = [peer[figure] for peer in self.peers(operation, shape, optional) if peer[figure]]
        return min(times) / self.timed[operation, OURS, shape][figure] if times else None

    def memory_ratio(self, operation: str, shape: Shape, optional: str | None = None) -> float | None:
        """Over the peer that keeps its chunks' states. fla's fused form keeps none, and shows among the losses."""
        peaks = [r["peak_bytes"] for r in self.peers(operation, shape, optional) if not r["name"].startswith("fused")]
        return self.timed[operation, OURS, shape]["peak_bytes"] / peaks[0] if peaks and peaks[0] else None


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known else None


def _summary(results: Results) -> Table:
    rows = []
    for operation, optional in [*((op, None) for op in TITLES), *((x.operation, name) for name, x in OPTIONAL.items())]:
        shapes = results.shapes(operation, "main")
        compared = [shape for shape in shapes if results.peers(operation, shape, optional)]
        if not (compared if optional else shapes):
            continue
        speedups = [[results.speedup(operation, shape, figure, optional) for shape in compared] for figure in PASSES]
        ours = [results.timed[operation, OURS, shape] for shape in (compared if optional else shapes)]
        first = [r["seconds"] for r in results.records if r["operation"] == operation and "seconds" in r]
        rows.append(
            [
                TITLES[operation] + (f", against {optional}" if optional else ""),
                str(len(compared)),
                _pair(map(_mean, speedups)),
                _pair(min(filter(None, ratios), default=None) for ratios in speedups),
                _pair(_mean([r[figure] / r[f"floor_{figure}"] for r in ours]) for figure in PASSES),
                _pair([_mean([results.memory_ratio(operation, shape, optional) for shape in compared])]),
                _pair([max(first, default=None)], 1),
            ]
        )
    header = ["Operation", "Shapes compared", "Speed-up", "Worst speed-up", "Over the floor", "Memory over peer's"]
    return Table("Geometric means, forward / forward and backward", [*header, "First call, s"], rows)


def _detail(results: Results, operation: str) -> Table:
    names = sorted({name for op, name, _ in results.timed if op == operation and name != OURS})
    rows = []
    for shape in results.shapes(operation, "main", "unusual", "mixer"):
        ours = results.timed[operation, OURS, shape]
        errors = [peer["error"] for peer in results.others(operation, shape)]
        rows.append(
            [
                _label(shape),
                _pair((ours[f"floor_{figure}"] for figure in PASSES), 3),
                _pair((ours.get(f"host_{figure}") for figure in PASSES), 3),
                *(_times(results.timed.get((operation, name, shape))) for name in (OURS, *names)),
                _times(next(iter(results.peers("softmax", shape)), None)),
                _pair(results.speedup(operation, shape, figure) for figure in PASSES),
                _pair([results.memory_ratio(operation, shape)]),
                f"{ours['error']:.1e}",
                f"{numpy.max(errors):.1e}" if errors else "-",
            ]
        )
    header = ["Head size, batch x length", "Floor", "Our host", "Ours", *names, "Softmax", f"Speed-up over {_USUAL}"]
    header += ["Memory over peer's", "Our error", "Peers' largest error"]
    return Table(f"{TITLES[operation].capitalize()}: ms, forward / forward and backward", header, rows)


def _losses(results: Results) -> Table:
    rows = []
    for operation, title in TITLES.items():
        for shape in results.shapes(operation, "main", "unusual", "mixer"):
            ours = results.timed[operation, OURS, shape]
            for peer in results.others(operation, shape):
                speedups = [peer[figure] and peer[figure] / ours[figure] for figure in PASSES]
                memory = peer["peak_bytes"] and ours["peak_bytes"] / peer["peak_bytes"]
                if min(filter(None, speedups)) < 1 or (memory and memory > 1):
                    rows.append([title, _label(shape), peer["name"], _pair(speedups), _pair([memory])])
    header = ["Operation", "Head size, batch x length", "Peer", "Speed-up", "Memory over peer's"]
    return Table("Losses: every peer that is faster in a pass, or takes less memory", header, rows)


def _drift(results: Results) -> Table:
    records = sorted((r for r in results.records if "errors" in r), key=lambda r: (r["shape"][-1], r["shape"]))
    rows = [[_label(Shape(*r["shape"])), r["name"], *(f"{x:.1e}" for x in r["errors"].values())] for r in records]
    header = ["Head size, batch x length", "Implementation", *(records[0]["errors"] if records else ())]
    return Table("Scalar decay in bfloat16: relative RMS error against float64, over every token", header, rows)


def _per_token(record: Record) -> tuple[float, float | None]:
    """Nanoseconds and KiB, forward and backward."""
    tokens = record["shape"][1] * record["shape"][2]
    return record["both_ms"] * 1e6 / tokens, record["peak_bytes"] and record["peak_bytes"] / 1024 / tokens


def _scaling(results: Results) -> Table:
    shapes = sorted({shape for operation in TITLES for shape in results.shapes(operation, "scaling")})
    rows = []
    for operation, title in TITLES.items():
        records = [results.timed.get((operation, OURS, shape)) for shape in shapes]
        if any(records):
            rows.append([title, *(_pair(_per_token(record), 1) if record else "-" for record in records)])
    return Table("Per token, forward and backward: ns / KiB", ["Tokens", *(f"{s.length:,}" for s in shapes)], rows)


def tables(results: Results) -> list[Table]:
    failed = [r for r in results.records if "failure" in r]
    failures = [[r["operation"], r["name"], _label(Shape(*r["shape"])), r["failure"]] for r in failed]
    details = [_detail(results, operation) for operation in TITLES]
    last = Table("Failures", ["Operation", "Implementation", "Shape", "Cause"], failures)
    every = _summary(results), *details, _losses(results), _scaling(results), _drift(results), last
    return [table for table in every if table.rows]


def markdown(results: Results) -> str:
    about = (sorted({r[key] for r in results.records if key in r}) for key in ("machine", "library"))
    lines = [*(f"- {line}" for group in about for line in group), ""]
    for table in tables(results):
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        lines += [f"### {table.title}", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    figure, (forward, both, scaling) = panels(3)
    for number, (operation, title) in enumerate(TITLES.items()):
        style: dict[str, Any] = {"color": f"C{number}", "marker": "osDv^"[number], "label": title}
        shapes = [shape for shape in results.shapes(operation, "main") if results.peers(operation, shape)]
        for panel, name in zip((forward, both), PASSES, strict=True):
            speedups = [results.speedup(operation, shape, name) or 0.0 for shape in shapes]
            if shapes:
                panel.plot([_label(shape) for shape in shapes], speedups, linestyle="", **style)
        shapes = results.shapes(operation, "scaling")
        times = [_per_token(results.timed[operation, OURS, shape])[0] for shape in shapes]
        scaling.plot([shape.length / 1024 for shape in shapes], times, **style)
    for panel, title in ((forward, "Forward"), (both, "Forward and backward")):
        panel.axhline(1, color="#222222", linewidth=1)
        panel.set(title=title, ylabel=f"speed-up over {_USUAL}", xlabel="head size, batch x length")
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}x")
        panel.tick_params("x", labelrotation=30, labelsize=8)
    scaling.set(title="Forward and backward", xlabel="length, K tokens", ylabel="ns per token", ylim=(0, None))
    figure.legend(*scaling.get_legend_handles_labels(), loc="outside lower center", ncols=len(TITLES), frameon=False)
    figure.savefig(path, dpi=110)
