"""What a person reads of a verify, mutate or check report, and what a CI service lists."""

from collections.abc import Iterator, Mapping
from typing import Any

from headcheck.course import view_mutants, view_properties
from headcheck.course.view_properties import Document
from headcheck.support.reporting import Report, terminal
from headcheck.support.reporting.blocks import Block, Case, Gap, Heading, Paragraph, Span, Verdict


class CourseReport(Report):
    """The report of `verify`, `mutate` or `check`."""

    def _part(self, kind: str) -> Document | None:
        part: Document | None = self if self["format"] == f"headcheck.{kind}" else self.get(kind)
        return part

    def title(self) -> str:
        return f"{super().title()}: {self['assignment']}"

    def blocks(self) -> Iterator[Block]:
        match self["format"]:
            case "headcheck.verify":
                return view_properties.blocks(self)
            case "headcheck.mutate":
                return view_mutants.blocks(self)
        return _check_blocks(self)

    def cases(self) -> Iterator[Case]:
        if (verified := self._part("verify")) is not None:
            yield from view_properties.cases(verified)
        if (graded := self._part("mutate")) is not None:
            yield from view_mutants.cases(graded)

    def errors(self) -> list[str]:
        """What is wrong with the assignment's own mutants. With any of these the report is no verdict."""
        graded = self._part("mutate")
        mutants = [] if graded is None else graded["mutants"]
        return [f"mutant {mutant['id']} {mutant['error']}" for mutant in mutants if "error" in mutant]


def _own_code(results: list[Document]) -> Iterator[Block]:
    failed = [result for result in results if result["status"] == "failed"]
    yield Heading(f"Your tests on your own code: {len(results) - len(failed)} of {len(results)} pass")
    for result in failed:
        yield Paragraph(
            f"{result['id']}: {'not written yet' if result['unwritten'] else result['reason']}", 2
        )


def _check_blocks(report: Document) -> Iterator[Block]:
    if report["verify"]:
        yield from (*view_properties.blocks(report["verify"]), Gap())
    yield from view_mutants.blocks(report["mutate"])
    if report["own_code"] is not None:
        yield from (Gap(), *_own_code(report["own_code"]))
    if report["verify"] is None:
        said = "There is no implementation in the folder, so only the tests were checked."
        yield Paragraph(Span(said, "faint"))
    else:
        parts = {"the implementation": report["verify"]["passed"], "the tests": report["mutate"]["passed"]}
        said = "; ".join(f"{part}: {'passed' if passed else 'fell short'}" for part, passed in parts.items())
        yield from (Gap(), Verdict(report["passed"], said))


def as_text(report: Mapping[str, Any], width: int = 120) -> str:
    """A report's JSON document as plain text."""
    return terminal.as_text(CourseReport(report).blocks(), width)


def show(report: Mapping[str, Any]) -> None:
    """Print a report's JSON document, in colour on a terminal."""
    CourseReport(report).show()
