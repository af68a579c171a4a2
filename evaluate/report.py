"""Prints an evaluation report, and draws its plots."""

from io import BytesIO

import rich.box
import rich.table
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from rich.console import Console

from linconvert.common.terminal import plain
from linconvert.convert.tables import LABELS, PLOTS, Report, Table, models_in, tables

PIPE_WIDTH = 160


def _drawn(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for i, name in enumerate(table.header):
        drawn.add_column(name, justify="right" if i else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(plain, row))
    return drawn


def print_tables(shown: list[Table]) -> None:
    """On stdout, which is for results."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    for table in shown:
        console.print(plain(table.title), style="bold")
        console.print(_drawn(table))


def print_report(report: Report) -> None:
    print_tables(tables(report))
    if "verdict" in report:
        print(plain(report["verdict"]))


STYLES = {
    LABELS["teacher"]: {"color": "#222222", "linestyle": "-", "marker": "o"},
    LABELS["window"]: {"color": "#e69f00", "linestyle": ":", "marker": "s"},
    LABELS["student_without_state"]: {"color": "#56b4e9", "linestyle": "--", "marker": "^"},
    LABELS["student"]: {"color": "#0072b2", "linestyle": "-", "marker": "D"},
}


def panels(count: int, *, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(2 + 4 * count, 3.8), layout="constrained")
    row = list(figure.subplots(1, count, sharey=sharey, squeeze=False)[0])
    for panel in row:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, row


def _line(panel: Axes, label: str, points: dict[str, float]) -> None:
    panel.plot([float(x) for x in points], list(points.values()), label=label, markersize=4, **STYLES.get(label, {}))  # type: ignore[arg-type]


def _legend(figure: Figure) -> Figure:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def perplexity_by_position(report: Report) -> Figure:
    figure, (absolute, relative) = panels(2)
    teacher = report["teacher"]["perplexity_by_position"]
    for label, figures in models_in(report).items():
        ours = figures["perplexity_by_position"]
        _line(absolute, label, ours)
        _line(relative, label, {position: ours[position] / teacher[position] for position in ours})
    absolute.set(xlabel="position", ylabel="perplexity")
    relative.set(xlabel="position", ylabel="perplexity over the teacher's")
    return _legend(figure)


def recall_by_depth(report: Report) -> Figure:
    lengths = report["teacher"]["recall"]
    figure, row = panels(len(lengths), sharey=True)
    for panel, length in zip(row, lengths, strict=True):
        for label, figures in models_in(report).items():
            _line(panel, label, figures["recall"][length]["by_depth"])
        panel.set(title=f"{int(length):,} tokens", xlabel="text before the fact", xlim=(0, 1), ylim=(-0.04, 1.04))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    row[0].set_ylabel("exact recall")
    return _legend(figure)


def error_by_layer(report: Report) -> Figure:
    figure, (panel,) = panels(1)
    for label, figures in models_in(report).items():
        if "error_by_layer" in figures:
            _line(panel, label, {str(layer): error for layer, error in enumerate(figures["error_by_layer"])})
    panel.set(xlabel="layer", ylabel="relative squared error of attention", ylim=(0, None))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _legend(figure)


def png(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def draw_plots(report: Report) -> dict[str, bytes]:
    """The PNG of each plot for which the report has figures, by its path in the model's folder."""
    drawers = {
        "perplexity_by_position": perplexity_by_position,
        "recall": recall_by_depth,
        "error_by_layer": error_by_layer,
    }
    plots = zip(PLOTS, drawers.items(), strict=True)
    return {path: png(draw(report)) for path, (figure, draw) in plots if figure in report["student"]}
