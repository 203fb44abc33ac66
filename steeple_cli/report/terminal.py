"""The report as text."""

import sys
import textwrap

from rich.console import Console
from rich.table import Column, Table

from steeple_cli.report import tables
from steeple_cli.report.advice import Advice
from steeple_cli.report.summary import Summary

# Wide enough that no request id is folded, so that a saved report can be searched.
PIPE_WIDTH = 240


def show(summary: Summary, advice: list[Advice]) -> None:
    lines = [*tables.overview(summary), *(f"Note: {note}" for note in summary.notes)]
    kinds = (tables.models, tables.phases, tables.causes, tables.workers, tables.slowest)
    console = _console(None if sys.stdout.isatty() else PIPE_WIDTH)
    _print(console, lines, [table(summary) for table in kinds])
    console.print("\nWhat to change", style="bold")
    for number, item in enumerate(advice, 1):
        for indent, text in ((f"{number}. ", item.finding), ("   ", item.change)):
            wrapper = textwrap.TextWrapper(min(console.width, 100), indent, "   ", break_on_hyphens=False)
            console.print(wrapper.fill(text))
    if not advice:
        console.print("No cause stands out.")


def show_unfolded(lines: list[str], all_cells: list[tables.Cells]) -> None:
    """Runs past a narrow terminal's edge, since fitting so many columns would split names and numbers."""
    _print(_console(PIPE_WIDTH), lines, all_cells)


def _print(console: Console, lines: list[str], all_cells: list[tables.Cells]) -> None:
    for line in lines:
        console.print(line, soft_wrap=True)
    for cells in all_cells:
        if cells.rows:
            console.print(f"\n{cells.title}", style="bold")
            console.print(_table(cells))


def _console(width: int | None) -> Console:
    # Without markup or emoji codes, a request called "[red]" or ":smile:" is printed as it is.
    return Console(markup=False, emoji=False, highlight=False, width=width)


def _table(cells: tables.Cells) -> Table:
    columns = [
        Column(header, overflow="fold", justify="left" if index in cells.text_columns else "right")
        for index, header in enumerate(cells.headers)
    ]
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in cells.rows:
        table.add_row(*row)
    return table
