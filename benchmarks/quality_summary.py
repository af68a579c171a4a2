"""The table and the plot of benchmarks/quality.py."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from linconvert.evaluate.report import STYLES, panels, png

Figures = dict[str, Any]

ANSWERABLE = 0.1
"""A fraction of the teacher's score means nothing for a kind of fact that the teacher recalls less often than this."""


def perplexity_ratio(figures: Figures, model: str = "student") -> float:
    return float(figures[model]["perplexity"] / figures["teacher"]["perplexity"])


def recall_fractions(figures: Figures) -> dict[str, float]:
    ours, theirs = figures["student"]["by_kind"], figures["teacher"]["by_kind"]
    return {kind: ours[kind] / score for kind, score in theirs.items() if score >= ANSWERABLE}


def _cells(student: Figures) -> Iterator[tuple[str, str]]:
    if figures := student.get("perplexity"):
        yield "cache, MiB", f"{_mebibytes(student):.2f}"
        if "length" in figures:
            yield "tokens in a window", f"{figures['length']:,}"
        yield "teacher's perplexity", f"{figures['teacher']['perplexity']:.2f}"
        yield "perplexity over the teacher's", f"{perplexity_ratio(figures):.4f}"
        if "student_without_state" in figures:
            yield "the same, state off", f"{perplexity_ratio(figures, 'student_without_state'):.4f}"
        yield "the same, plain window", f"{perplexity_ratio(figures, 'window'):.4f}"
        yield "KL to the teacher", f"{figures['student']['kl']:.4f}"
    if figures := student.get("far-perplexity"):
        far, near = (figures[model]["length"] for model in ("student", "teacher"))
        yield f"perplexity at {far:,} over the teacher's at {near:,}", f"{perplexity_ratio(figures):.4f}"
    for figures in filter(None, (student.get("recall"), student.get("far-recall"))):
        at, fractions = f"recall at {figures['student']['length']:,}", recall_fractions(figures)
        yield f"{at}: student / teacher", f"{figures['student']['mean']:.2f} / {figures['teacher']['mean']:.2f}"
        if fractions:
            worst = min(fractions, key=fractions.__getitem__)
            yield f"{at}, fraction: mean over kinds", f"{fmean(fractions.values()):.2f}"
            yield f"{at}, fraction: worst kind", f"{fractions[worst]:.2f} ({worst})"
        for kind, score in figures["student"].get("hard", {}).get("by_kind", {}).items():
            yield f"{at}, {kind}: student / teacher", f"{score:.2f} / {figures['teacher']['hard']['by_kind'][kind]:.2f}"
    if figures := student.get("long", {}).get("student"):
        before = figures["before"]
        yield (
            f"perplexity after {before:,} tokens over after {before // 8:,}",
            f"{figures['far'] / figures['near']:.4f}",
        )
    if figures := student.get("conversation"):
        for name in (key for key in ("answered", "answered_others", "stopped") if key in figures["student"]):
            pair = f"{figures['student'][name]:.2f} / {figures['teacher'][name]:.2f}"
            yield f"conversations {name.replace('_', ', ')}: student / teacher", pair
    for length, ours in student.get("ruler", {}).get("student", {}).items():
        theirs = student["ruler"]["teacher"][length]
        yield f"RULER at {int(length):,}: student / teacher", f"{ours['mean']:.1f} / {theirs['mean']:.1f}"
        if theirs["mean"] >= 100 * ANSWERABLE:
            yield f"RULER at {int(length):,} over the teacher's", f"{ours['mean'] / theirs['mean']:.3f}"
    if figures := student.get("tasks"):
        lost = (100 * (scores["acc"] - figures["student"][task]["acc"]) for task, scores in figures["teacher"].items())
        yield "mean points lost on short tasks", f"{fmean(lost):.2f}"


def markdown(students: dict[str, Figures]) -> str:
    columns = [dict(_cells(student)) for student in students.values()]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [["", *students], ["---"] * (1 + len(students))]
    rows += [[name, *(column.get(name, "") for column in columns)] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _mebibytes(student: Figures, model: str = "student") -> float:
    return float(student["perplexity"][model]["cache_bytes"] / 2**20)


def _points(panel: Axes, students: dict[str, Figures], heights: dict[str, float], size: float) -> None:
    """Close points would hide each other's labels, so the legend names them."""
    for i, (name, student) in enumerate(students.items()):
        if name in heights:
            style = {"color": f"C{(0, 2, 3, 4, 5, 6, 8, 9)[i % 8]}", "marker": "D^v<>PX*"[i // 2 % 8]}
            panel.plot(_mebibytes(student), heights[name], linestyle="", label=name, **style)  # type: ignore[arg-type]
    panel.plot(size, 1, label="teacher", **STYLES["teacher"] | {"linestyle": ""})  # type: ignore[arg-type]
    panel.set(xscale="log", xlabel="cache for one sequence, MiB")
    panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter())
    panel.xaxis.set_minor_formatter(NullFormatter())


def draw(students: dict[str, Figures]) -> bytes:
    """Perplexity and recall against cache size, for the students of the first one's teacher."""
    students = {name: student for name, student in students.items() if "perplexity" in student}
    if not students:
        raise SystemExit("The plot needs the perplexity figure.")
    first = next(iter(students.values()))["perplexity"]
    students = {name: s for name, s in students.items() if s["perplexity"]["teacher"] == first["teacher"]}
    figure, (left, right) = panels(2)
    size = first["teacher_cache_bytes"] / 2**20

    windows = sorted((_mebibytes(s, "window"), perplexity_ratio(s["perplexity"], "window")) for s in students.values())
    left.plot(*zip(*windows, strict=True), label="plain window", markersize=4, **STYLES["plain window"])  # type: ignore[arg-type]
    _points(left, students, {name: perplexity_ratio(s["perplexity"]) for name, s in students.items()}, size)
    # Pure linear attention can be far worse than the rest, which differ by a few hundredths.
    left.set_yscale("function", functions=(lambda y: (y - 0.97).clip(1e-9) ** 0.25, lambda y: y**4 + 0.97))
    ticks = (1, 1.02, 1.05, 1.1, 1.2, 1.5, 2, 3, 5, 10, 30, 100)
    top = left.dataLim.ymax
    left.set(yticks=ticks, yticklabels=[f"{tick:g}" for tick in ticks], ylim=(0.99, 1.25 * top - 0.24))
    left.set_ylabel("perplexity over the teacher's")

    fractions = {name: recall_fractions(s["recall"]) for name, s in students.items() if "recall" in s}
    _points(right, students, {name: fmean(kinds.values()) for name, kinds in fractions.items() if kinds}, size)
    right.set(ylabel="recall, fraction of the teacher's", ylim=(-0.04, None), xlim=left.get_xlim())
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return png(figure)
