"""Draw a report's blocks as Markdown, for a pull request or a job's summary."""

import re
from collections.abc import Iterable

from headcheck.support.reporting.blocks import (
    Block,
    Code,
    Conclusion,
    Folded,
    Heading,
    Line,
    Paragraph,
    Table,
    spans,
)
from headcheck.support.reporting.markup import fenced, printable

MAX_TEXT = 2000  # characters


def _text(line: Line) -> str:
    """Text that Markdown will show as it is."""
    words = printable("".join(span.text for span in spans(line))[:MAX_TEXT])
    return re.sub(r"([\\`*_{}\[\]<>()#+!|~&$@:])", r"\\\1", " ".join(words.split()))


def _draw(block: Block) -> str:
    match block:
        case Heading(text):
            return f"### {_text(text)}"
        case Paragraph(line, indent):
            text = _text(line).removeprefix("- ")
            return f"- {text}" if indent else text
        case Code(text, language):
            return fenced(text.rstrip(), language)
        case Table(headings, rows):
            lines = [map(_text, headings), ["---"] * len(headings), *(map(_text, row) for row in rows)]
            return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        case Conclusion(passed, text):
            return f"**{'PASS' if passed else 'FAIL'}** {_text(text)}"
        case Folded(summary, blocks):
            return f"<details><summary>\n\n{_text(summary)}\n\n</summary>\n\n{render(blocks)}\n</details>"
    return ""


def render(blocks: Iterable[Block], title: str = "") -> str:
    """The blocks as a Markdown document."""
    return "\n\n".join(filter(None, [title and f"## {_text(title)}", *map(_draw, blocks)])) + "\n"
