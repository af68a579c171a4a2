"""An evaluation report as tables and plots, which the terminal and the model card both show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from linconvert.common.terminal import short_bytes

Report = dict[str, Any]

REPORT_NAME = "evaluation.json"
PLOTS = {
    "plots/perplexity.png": "Perplexity by position",
    "plots/recall.png": "Recall by depth and length",
    "plots/layers.png": "Error by layer",
}
LABELS = {
    "teacher": "teacher",
    "window": "plain window",
    "student_without_state": "student, state off",
    "student": "student",
}
ANSWERABLE = 0.25
"""A fraction of the teacher's score means nothing for a kind that the teacher gets right less often than this."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def models_in(report: Report) -> dict[str, dict[str, Any]]:
    """The figures of each model that the report has, by its label."""
    others = (name for name in report if name.startswith("student_") and name not in LABELS)
    return {label_of(name): report[name] for name in (*LABELS, *others) if name in report}


def label_of(name: str) -> str:
    """A model's name in tables, from its key in the report."""
    return LABELS.get(name, name.replace("_", " "))


def _quality(report: Report) -> Table:
    lengths = list(report["teacher"].get("recall", ()))
    header = ["Model", "Perplexity", "Over teacher", "KL", "Cache", *(f"Recall at {int(n):,}" for n in lengths)]
    rows = [
        [
            f"{label} of {figures['tokens']:,}" if "tokens" in figures else label,
            f"{figures['perplexity']:.2f}",
            f"{figures['perplexity'] / report['teacher']['perplexity']:.3f}",
            f"{figures['kl']:.4f}",
            short_bytes(figures["cache_bytes"]),
            *(f"{figures['recall'][n]['mean']:.2f}" for n in lengths),
        ]
        for label, figures in models_in(report).items()
    ]
    claim = "that the student did not train on" if report.get("held_out") else "that may overlap the training text"
    title = f"{report['windows']} x {report['length']:,} tokens {claim}, {report['dtype']}"
    return Table(title, header, rows)


def _by_model(title: str, corner: str, report: Report, column: Callable[[dict[str, Any]], dict[str, str]]) -> Table:
    columns = {label: cells for label, figures in models_in(report).items() if (cells := column(figures))}
    names = next(iter(columns.values()))
    return Table(title, [corner, *columns], [[name, *(cells[name] for cells in columns.values())] for name in names])


def _recall(report: Report, length: str) -> Table:
    def column(figures: dict[str, Any]) -> dict[str, str]:
        by_kind = figures["recall"][length]["by_kind"].items()
        return {
            kind + " (not in training)" * (kind in report["untrained_kinds"]): f"{fraction:.2f}"
            for kind, fraction in by_kind
        }

    texts = report["teacher"]["recall"][length]["texts"]
    return _by_model(f"Exact recall of one fact in {int(length):,} tokens, {texts:,} texts", "Fact", report, column)


def _hard_recall(report: Report, length: str) -> Table:
    teacher = report["teacher"]["recall"][length]["hard"]

    def column(figures: dict[str, Any]) -> dict[str, str]:
        by_kind = figures["recall"][length]["hard"]["by_kind"].items()
        return {
            kind + " (too hard for the teacher)" * (teacher["by_kind"][kind] < ANSWERABLE): f"{fraction:.2f}"
            for kind, fraction in by_kind
        }

    title = f"Hard look-ups in {int(length):,} tokens, {sum(teacher['questions'].values()):,} questions"
    return _by_model(title, "Kind", report, column)


def _tasks(report: Report) -> Table:
    def column(figures: dict[str, Any]) -> dict[str, str]:
        tasks = figures.get("tasks", {}).items()
        return {f"{task} {metric}": f"{score:.3f}" for task, scores in tasks for metric, score in scores.items()}

    return _by_model("lm-eval", "Task", report, column)


def tables(report: Report) -> list[Table]:
    """Cells are plain text, and those of tasks come from outside: escape them for wherever they go."""
    teacher = report["teacher"]
    recall = [_recall(report, length) for length in teacher.get("recall", ())]
    recall += [_hard_recall(report, length) for length, found in teacher.get("recall", {}).items() if "hard" in found]
    return [_quality(report), *recall, *([_tasks(report)] if any(teacher.get("tasks", {}).values()) else [])]
