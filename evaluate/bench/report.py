"""The table and the plot of a benchmark."""

from typing import Any

from matplotlib.figure import Figure

from linconvert.common.terminal import short_bytes
from linconvert.convert.tables import Table
from linconvert.evaluate.report import print_tables

Results = dict[str, Any]

# A label, the measurement that it comes from, and the figure that it shows.
_SECTIONS = [
    ("prefill, tokens/s", "prefill", "tokens_per_second"),
    ("decoding one sequence, tokens/s", "decode", "tokens_per_second"),
    ("decoding the largest batch, tokens/s", "batch", "tokens_per_second"),
    ("plain generate(), tokens/s", "generate", "tokens_per_second"),
    ("prefill's peak memory", "prefill", "peak_bytes"),
    ("cache", "prefill", "cache_bytes"),
]


def _models(results: Results) -> list[str]:
    return list(dict.fromkeys(["teacher", *(measurement["model"] for measurement in results["measurements"])]))


def _best(results: Results, measure: str, figure: str) -> dict[int, dict[str, dict[str, Any]]]:
    """By length and model, the faster of the compiled and the uncompiled measurement."""
    best: dict[int, dict[str, dict[str, Any]]] = {}
    for measurement in sorted(results["measurements"], key=lambda m: (m["length"], m["tokens_per_second"])):
        if measurement["measure"] == measure and figure in measurement:
            best.setdefault(measurement["length"], {})[measurement["model"]] = measurement
    return best


def _cell(measurement: dict[str, Any] | None, teacher: dict[str, Any] | None, figure: str) -> str:
    if measurement is None:
        return "-"
    value, is_size = measurement[figure], figure.endswith("bytes")
    notes = [f"{measurement['rows']:,} sequences"] if measurement["measure"] == "batch" else []
    if measurement["compiled"]:
        notes.append("compiled")
    if teacher is not None and teacher is not measurement:
        notes.append(f"{teacher[figure] / value if is_size else value / teacher[figure]:.2f} x")
    return (short_bytes(value) if is_size else f"{value:,.1f}") + (f" ({', '.join(notes)})" if notes else "")


def table(results: Results) -> Table:
    """Factors say how many times faster or smaller than the teacher a student is."""
    models = _models(results)
    rows = [
        [label, f"{length:,}", *(_cell(by_model.get(model), by_model.get("teacher"), figure) for model in models)]
        for label, measure, figure in _SECTIONS
        for length, by_model in _best(results, measure, figure).items()
    ]
    return Table(f"{results['model']} on {results['device']}, {results['dtype']}", ["", "Tokens", *models], rows)


def print_results(results: Results) -> None:
    print_tables([table(results)])


def plot(results: Results) -> Figure:
    """A panel for each figure that is measured by length."""
    sections = [(label, _best(results, measure, name), name) for label, measure, name in _SECTIONS]
    sections = [section for section in sections if len(section[1]) > 1] or sections[:1]
    figure = Figure(figsize=(4 * len(sections), 3.8), layout="constrained")
    for panel, (label, best, name) in zip(figure.subplots(1, len(sections), squeeze=False)[0], sections, strict=True):
        unit = 2**20 if name.endswith("bytes") else 1
        for model in _models(results):
            points = {length: by_model[model][name] / unit for length, by_model in best.items() if model in by_model}
            panel.plot(list(points), list(points.values()), marker="o", markersize=4, label=model)
        panel.set(title=label + ", MiB" * (unit > 1), xlabel="tokens", xscale="log", yscale="log")
        panel.set_xticks(list(best), [f"{n // 1024}K" if n % 1024 == 0 else str(n) for n in best])
        panel.set_xticks([], minor=True)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure
