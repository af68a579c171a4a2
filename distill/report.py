"""Prints an evaluation report."""

import rich.box
import rich.table
from rich.console import Console

from linconvert.convert.tables import Report, Table, tables
from linconvert.convert.terminal import plain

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
