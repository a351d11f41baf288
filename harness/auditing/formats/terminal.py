"""The report as a person reads it: coloured on a terminal, plain anywhere else."""

import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from headcheck.auditing.formats import wording
from headcheck.auditing.formats.wording import Report
from headcheck.support.reporting.markup import printable

_STYLES = {"passed": "green", "failed": "bold red", "warning": "yellow", "waived": "cyan", "skipped": "dim"}


def _grid(rows: Iterable[tuple[Text | str, ...]]) -> Padding:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        for i in range(len(grid.columns), len(row)):
            grid.add_column(no_wrap=i < len(row) - 1, overflow="fold")
        grid.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def _labelled(lines: list[tuple[str, str]]) -> Padding:
    return _grid((Text(printable(label), "dim"), text) for label, text in lines)


def _parts(report: Report, scripts: Path | None) -> Iterator[RenderableType]:
    yield Text(printable(f"Audit of {report['model']['name']}"), "bold")
    yield _labelled([*wording.overview(report), *(("note", note) for note in report["notes"])])
    yield ""
    yield _grid((Text(c["status"], _STYLES[c["status"]]), c["check"], c["detail"]) for c in report["checks"])
    told = set()
    for status, entry in wording.entries(report):
        if (key := (entry["fault"], entry.get("reason"))) in told:  # another check has already shown it
            continue
        told.add(key)
        yield ""
        yield Text.assemble(
            (status.upper(), _STYLES[status]), (f" {entry['check']}: {entry['fault']}", "bold")
        )
        yield Padding(Text(printable(entry["message"])), (0, 0, 0, 2), expand=False)
        where = [("script", str(scripts / wording.script_name(entry)))] if scripts else []
        yield _labelled(wording.details(entry) + where)
    yield ""
    if told and not scripts:
        yield Text("--scripts DIR writes a script that reproduces each of these.", "dim")
    yield Text(
        f"{report['verdict']} ({wording.tally(report)})", "bold green" if report["passed"] else "bold red"
    )


def as_text(report: Report, scripts: Path | None = None) -> str:
    file = io.StringIO()
    console = Console(file=file, width=120, color_system=None, force_terminal=False, emoji=False)
    for part in _parts(report, scripts):
        console.print(part)
    return "".join(f"{line.rstrip()}\n" for line in file.getvalue().split("\n")[:-1])


def show(report: Report, scripts: Path | None = None) -> None:
    if not sys.stdout.isatty():
        sys.stdout.write(as_text(report, scripts))
        return
    console = Console(highlight=False, emoji=False)
    for part in _parts(report, scripts):
        console.print(part)
