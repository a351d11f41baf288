"""What a person reads of a verify, mutate or check report, and what a CI service lists."""

from collections.abc import Iterator, Mapping
from typing import Any

from headcheck.course import report_mutants, report_properties
from headcheck.course.marks import Document
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Case, Conclusion, Gap, Heading, Paragraph, Span, plural


class CourseReport(Report):
    """The report of `verify`, `mutate` or `check`. A `brief` one shows only the first findings."""

    def __init__(self, fields: Mapping[str, Any], brief: bool = False) -> None:
        super().__init__(fields)
        self._brief = brief

    def _part(self, kind: str) -> Document | None:
        part: Document | None = self._fields if self["format"] == f"headcheck.{kind}" else self.get(kind)
        return part

    def title(self) -> str:
        return f"{super().title()}: {self['assignment']}"

    def blocks(self) -> Iterator[Block]:
        match self["format"]:
            case "headcheck.verify":
                yield from report_properties.blocks(self._fields)
            case "headcheck.mutate":
                yield from report_mutants.blocks(self._fields)
            case _:
                yield from _check_blocks(self._fields, self._brief)
        if "server" in self:
            yield Paragraph(Span(left_to_the_server(self["server"]), "warn"))

    def cases(self) -> Iterator[Case]:
        if (verified := self._part("verify")) is not None:
            yield from report_properties.cases(verified)
        if (
            (graded := self._part("mutate")) is not None
            and graded["mutants"]
            and (graded["passed"] or not self)
        ):
            yield from report_mutants.cases(graded)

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


def _handed_in(report: Document) -> Iterator[Block]:
    if notes := report["notes"]:
        yield from (Gap(), Heading("About your files"))
        yield from (Paragraph(note, 2) for note in notes)
    if obstacles := [each for each in report["obstacles"] if each["kind"] != "absent"]:
        yield from (Gap(), Heading("Mend this before you hand in", "warn"))
        yield from (Paragraph(f"{each['cause']} {each['advice']}", 2) for each in obstacles)


def _check_blocks(report: Document, brief: bool) -> Iterator[Block]:
    verified, graded = report["verify"], report["mutate"]
    if verified:
        yield from report_properties.blocks(verified, brief)
    tested = bool(graded["mutants"]) and (graded["passed"] or not report["passed"])
    if tested:
        if verified:
            yield Gap()
        yield from report_mutants.blocks(graded)
    if report["own_code"]:
        yield from (Gap(), *_own_code(report["own_code"]))
    yield from _handed_in(report)
    if points := report["points"]:
        halves = f" ({points['tests']:g} for the tests, {points['implementation']:g} for the code)"
        both = halves if points["tests"] and points["implementation"] else ""
        yield from (
            Gap(),
            Paragraph(Span(f"{points['earned']:g} of {points['most']:g} points{both}", "strong")),
        )
    if verified is None and graded["passed"] and not report["passed"]:
        yield Conclusion(
            False, "there is no implementation in the folder, and this assignment gives points for one"
        )
    elif verified is None:
        yield Paragraph(
            Span("There is no implementation in the folder, so only the tests were checked.", "faint")
        )
    elif tested:
        parts = {"the implementation": verified["passed"], "the tests": graded["passed"]}
        said = "; ".join(f"{part}: {'passed' if passed else 'fell short'}" for part, passed in parts.items())
        yield Conclusion(report["passed"], said)


def left_to_the_server(server: Mapping[str, int]) -> str:
    """What a students' kit cannot check, in a sentence."""
    mutants, properties = server.get("mutants"), server.get("properties")
    left = []
    if mutants:
        left.append(f"which of {plural(mutants, 'mutant')} your tests kill, and whether your tests are valid")
    if properties:
        left.append(f"{properties} held-out {'property' if properties == 1 else 'properties'}")
    return f"Left to the server: {'; '.join(left) or 'nothing, as it runs these same properties'}."
