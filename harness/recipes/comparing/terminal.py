"""The main tables of a comparison, on standard output."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from headcheck.recipes.comparing import tables
from headcheck.recipes.comparing.protocol import Report

SHOWN = ("classification", "temperature", "regression", "distribution", "buckets", "cost")


def show(report: Report) -> None:
    console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 100)
    console.print(tables.summary(report))
    for name in SHOWN:
        table = tables.TABLES[name]
        grid = Table(box=None, header_style="dim", pad_edge=False)
        grid.add_column(min_width=11)
        for _, heading, _ in table.columns:
            grid.add_column(heading, justify="right", overflow="fold")
        for row in tables.rows(report, name):
            grid.add_row(*row)
        console.print(Text(f"\n{table.title}", "bold"), grid, Text(table.note, "dim"))
    word = ("PASS", "bold green") if report["passed"] else ("FAIL", "bold red")
    console.print(Text.assemble("\n", word, "  ", tables.verdict(report)))
    for fault in report["faults"]:
        console.print(f"  {fault}")
