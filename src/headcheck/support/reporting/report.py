"""The object that every function of `headcheck.api` returns."""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck import __version__
from headcheck.support.errors import UsageError
from headcheck.support.redaction import own_credentials

if TYPE_CHECKING:
    from headcheck.support.reporting.blocks import Block, Case


def heading(kind: str, passed: bool = True, **fields: Any) -> dict[str, Any]:
    """A JSON document: the fields that every report begins with, and then its own."""
    return {"format": f"headcheck.{kind}", "version": 1, "headcheck": __version__, "passed": passed, **fields}


class Report(Mapping[str, Any]):
    """A JSON report, read by key or by attribute. It is true if it passed, and prints as text.

    A subclass says what it shows with `blocks` and `cases`, and gets every format from those.
    """

    width: int | None = None  # the column at which its text is wrapped, off a terminal
    quotes_programs = False  # it has the words of users' code that the engine did not run

    def __init__(self, fields: Mapping[str, Any]) -> None:
        if self.quotes_programs:
            fields = own_credentials().hide_within(fields)
        self._fields = dict(fields)

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __bool__(self) -> bool:
        return bool(self._fields["passed"])

    def __repr__(self) -> str:
        return f"<{self.title()}: {'passed' if self else 'failed'}>"

    def __str__(self) -> str:
        return self.render("text")

    def to_dict(self) -> dict[str, Any]:
        """A copy of the JSON document."""
        return copy.deepcopy(self._fields)

    def title(self) -> str:
        """The heading of a page that shows the report."""
        return str(self._fields["format"]).replace(".", " ")

    def blocks(self) -> Iterable["Block"]:
        """What a person reads, in text, Markdown and HTML."""
        from headcheck.support.reporting.blocks import Conclusion

        return [Conclusion(bool(self), self.title())]

    def cases(self) -> Iterable["Case"]:
        """What a CI service lists, in JUnit XML."""
        from headcheck.support.reporting.blocks import Case

        return [Case(self.title(), "verdict", "passed" if self else "failure")]

    def errors(self) -> list[str]:
        """Where headcheck or the assignment failed. With any of these the report is no verdict."""
        return []

    def render(self, format: str) -> str:
        """The report as "text", "json", "markdown", "html" or "junit"."""
        match format:
            case "json":
                return json.dumps(self._fields, indent=2, ensure_ascii=False) + "\n"
            case "text":
                from headcheck.support.reporting import terminal

                return terminal.as_text(self.blocks(), self.width or terminal.TEXT_WIDTH)
            case "markdown":
                from headcheck.support.reporting import markdown

                return markdown.render(self.blocks(), self.title())
            case "html":
                from headcheck.support.reporting import html

                return html.render(self.blocks(), self.title())
            case "junit":
                from headcheck.support.reporting import markup

                return markup.junit(self.cases(), self._fields.get("seconds"))
        raise UsageError(f"{format!r} is not a format of this report")

    def write(self, path: str | os.PathLike[str], format: str = "json") -> None:
        """Write `render(format)` to a file, whole or not at all."""
        from headcheck.support.files import write_atomic

        write_atomic(Path(path), self.render(format))

    def show(self) -> None:
        """Print the report, in colour on a terminal."""
        from headcheck.support.reporting import terminal

        terminal.show(self.blocks(), self.width or terminal.PIPE_WIDTH)
