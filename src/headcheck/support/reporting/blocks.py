"""What a report shows, apart from any format. All text is plain: each renderer does its own escaping."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Style = Literal["", "strong", "faint", "good", "bad", "warn"]


@dataclass(frozen=True)
class Span:
    """A run of text in one style."""

    text: str
    style: Style = ""


Line = str | Span | Sequence[str | Span]


def spans(line: Line) -> list[Span]:
    """A line as its spans, however it was given."""
    parts = [line] if isinstance(line, str | Span) else line
    return [Span(part) if isinstance(part, str) else part for part in parts]


@dataclass(frozen=True)
class Heading:
    """The title of a section."""

    text: str
    style: Style = ""


@dataclass(frozen=True)
class Paragraph:
    """Text that may be wrapped. `indent` is in columns."""

    line: Line
    indent: int = 0


@dataclass(frozen=True)
class Code:
    """Text that is never wrapped, so that it can be pasted."""

    text: str
    language: str = ""
    indent: int = 0


@dataclass(frozen=True)
class Table:
    """Rows of cells under headings."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Line]]


@dataclass(frozen=True)
class Conclusion:
    """PASS or FAIL, and why."""

    passed: bool
    text: str


@dataclass(frozen=True)
class Gap:
    """An empty line on a terminal. The other formats space their blocks themselves."""


@dataclass(frozen=True)
class Folded:
    """Long material that HTML and Markdown fold away, and a terminal leaves out."""

    summary: str
    blocks: Sequence["Block"]


Block = Heading | Paragraph | Code | Table | Conclusion | Gap | Folded


@dataclass(frozen=True)
class Case:
    """One result as a CI service lists it: a test case of JUnit XML."""

    suite: str
    name: str
    status: Literal["passed", "failure", "error", "skipped"]
    message: str = ""
    body: str = ""
    attributes: Mapping[str, str] = field(default_factory=dict)  # such as classname, file and line
    type: str = ""  # of a failure


def plural(number: int, noun: str) -> str:
    """`plural(1200, "mutant")` is "1,200 mutants"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
