"""The kernel benchmark's tables and plot, from its records."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernels_cases import OURS, Shape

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


def _label(shape: Shape) -> str:
    heads = f"{shape.query_heads}/{shape.kv_heads} heads, " if shape.kind == "mixer" else ""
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

    def peers(self, operation: str, shape: Shape) -> list[Record]:
        return [r for (op, name, at), r in self.timed.items() if (op, at) == (operation, shape) and name != OURS]

    def speedup(self, operation: str, shape: Shape, figure: str) -> float | None:
        """Over the fastest peer for this shape and pass."""
        times = [peer[figure] for peer in self.peers(operation, shape)]
        return min(times) / self.timed[operation, OURS, shape][figure] if times else None

    def memory_ratio(self, operation: str, shape: Shape) -> float | None:
        """Over the peer that keeps its chunks' states; fla's fused form keeps none."""
        peaks = [peer["peak_bytes"] for peer in self.peers(operation, shape) if not peer["name"].startswith("fused")]
        return self.timed[operation, OURS, shape]["peak_bytes"] / peaks[0] if peaks and peaks[0] else None


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known else None


def _summary(results: Results) -> Table:
    rows = []
    for operation, title in TITLES.items():
        if not (shapes := results.shapes(operation, "main")):
            continue
        compared = [shape for shape in shapes if results.peers(operation, shape)]
        speedups = [[results.speedup(operation, shape, figure) for shape in compared] for figure in PASSES]
        ours = [results.timed[operation, OURS, shape] for shape in shapes]
        first = [r["seconds"] for r in results.records if r["operation"] == operation and "seconds" in r]
        rows.append(
            [
                title,
                str(len(compared)),
                _pair(map(_mean, speedups)),
                _pair(min(filter(None, ratios), default=None) for ratios in speedups),
                _pair(_mean([r[figure] / r[f"floor_{figure}"] for r in ours]) for figure in PASSES),
                _pair([_mean([results.memory_ratio(operation, shape) for shape in compared])]),
                _pair([max(first, default=None)], 1),
            ]
        )
    header = ["Operation", "Shapes compared", "Speed-up", "Worst speed-up", "Over the floor", "Memory over peer's"]
    return Table("Geometric means, forward / forward and backward", [*header, "First call, s"], rows)


def _detail(results: Results, operation: str) -> Table:
    names = sorted({name for op, name, _ in results.timed if op == operation and name != OURS})
    rows = []
    for shape in results.shapes(operation, "main", "mixer"):
        ours = results.timed[operation, OURS, shape]
        rows.append(
            [
                _label(shape),
                _pair((ours[f"floor_{figure}"] for figure in PASSES), 3),
                *(_times(results.timed.get((operation, name, shape))) for name in (OURS, *names)),
                _times(next(iter(results.peers("softmax", shape)), None)),
                _pair(results.speedup(operation, shape, figure) for figure in PASSES),
                _pair([results.memory_ratio(operation, shape)]),
                f"{ours['error']:.1e}",
            ]
        )
    header = ["Head size, batch x length", "Floor", "Ours", *names, "Softmax", "Speed-up", "Memory over peer's"]
    return Table(f"{TITLES[operation].capitalize()}: ms, forward / forward and backward", [*header, "Our error"], rows)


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
    return [table for table in (_summary(results), *details, _scaling(results), last) if table.rows]


def markdown(results: Results) -> str:
    lines = [*sorted({record["machine"] for record in results.records}), ""]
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
        panel.set(title=title, ylabel="speed-up over the fastest peer", xlabel="head size, batch x length")
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}x")
        panel.tick_params("x", labelrotation=30, labelsize=8)
    scaling.set(title="Forward and backward", xlabel="length, K tokens", ylabel="ns per token", ylim=(0, None))
    figure.legend(*scaling.get_legend_handles_labels(), loc="outside lower center", ncols=len(TITLES), frameon=False)
    figure.savefig(path, dpi=110)
