"""Draw a report's blocks as text: coloured on a terminal, plain anywhere else."""

import io
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from headcheck.support.reporting.blocks import (
    Block,
    Code,
    Conclusion,
    Gap,
    Heading,
    Line,
    Paragraph,
    Span,
    Table,
    spans,
)
from headcheck.support.reporting.markup import printable, without_commands

TEXT_WIDTH, PIPE_WIDTH = 120, 160
_STYLES = {"": "", "strong": "bold", "faint": "dim", "good": "green", "bad": "red", "warn": "yellow"}


def _text(line: Line, style: str = "") -> Text:
    return Text.assemble(*((printable(span.text), _STYLES[span.style]) for span in spans(line)), style=style)


def _draw(console: Console, block: Block) -> None:
    match block:
        case Heading(text, style):
            console.print(_text(Span(text, style), "bold"))
        case Paragraph(line, indent):
            console.print(Padding(_text(line), (0, 0, 0, indent), expand=False) if indent else _text(line))
        case Code(text, language, indent):
            lines = (f"{' ' * indent}{line}".rstrip() for line in text.split("\n"))
            console.print(_text("\n".join(lines).rstrip("\n"), "cyan" if language else ""), soft_wrap=True)
        case Table(headings, rows):
            grid = Grid(box=None, header_style="dim", pad_edge=False, show_header=any(headings))
            for heading in headings:
                grid.add_column(_text(heading), overflow="fold")
            for row in rows:
                grid.add_row(*map(_text, row))
            console.print(grid)
        case Conclusion(passed, text):
            word = ("PASS", "bold green") if passed else ("FAIL", "bold red")
            console.print(Text.assemble(word, "  ", _text(text)))
        case Gap():
            console.print()


def as_text(blocks: Iterable[Block], width: int = TEXT_WIDTH) -> str:
    """The blocks as plain text, wrapped at `width` columns."""
    file = io.StringIO()
    console = Console(file=file, width=width, color_system=None, force_terminal=False, emoji=False)
    for block in blocks:
        _draw(console, block)
    return without_commands("".join(f"{line.rstrip()}\n" for line in file.getvalue().split("\n")[:-1]))


def show(blocks: Iterable[Block], width: int) -> None:
    """Print the blocks on standard output."""
    if sys.stdout.isatty():
        console = Console(highlight=False, emoji=False)
        for block in blocks:
            _draw(console, block)
    else:
        sys.stdout.write(as_text(blocks, width))
