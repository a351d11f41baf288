"""Annotations for GitHub Actions, which shows only ten of each level for a step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from headcheck.gate.reporting import summary
from headcheck.gate.reporting.ranking import Rank, ranked
from headcheck.gate.reporting.report import GateDocument, explanation
from headcheck.support.git import folder_in_repository
from headcheck.support.reporting.markup import printable

PER_LEVEL = 10
MAX_MESSAGE = 4000  # characters
MAX_REMARKS = 3  # annotations of each level that are about no line of the source


@dataclass(frozen=True)
class _Annotation:
    level: str
    title: str
    message: str
    file: str = ""
    line: int = 0
    end_line: int = 0
    function: str = ""
    rank: Rank = Rank.PROVEN

    def command(self, folder: str) -> str:
        place = {"file": folder + self.file, "line": self.line, "endLine": self.end_line} if self.file else {}
        properties = (
            f"{name}={_escaped(str(value), ':,')}" for name, value in (place | {"title": self.title}).items()
        )
        return f"::{self.level} {','.join(properties)}::{_escaped(self.message[:MAX_MESSAGE])}\n"


def _escaped(value: str, also: str = "") -> str:
    return "".join(f"%{ord(char):02X}" if char in f"%\r\n{also}" else char for char in printable(value))


def _remarks(report: GateDocument) -> Iterator[_Annotation]:
    """What is wrong with the tests or the lists."""
    if stale := summary.stale_equivalents(report):
        yield _Annotation("error", "Stale equivalent", "\n".join(stale))
    for line, fatal in summary.left_out_lines(report):
        yield _Annotation("error" if fatal else "warning", "Test left out", line)


def _findings(report: GateDocument) -> Iterator[_Annotation]:
    """Survivors by rank, then the changed lines that no test runs."""
    for group, entries in ranked(report).items():
        for entry in entries:
            yield _Annotation(
                "warning" if report["passed"] else "error",
                f"Mutant {entry['status']}: {entry['id']}",
                "\n".join([entry["diff"][: MAX_MESSAGE // 2], *explanation(entry)]),
                entry["file"],
                entry["location"]["start"]["line"],
                entry["location"]["end"]["line"],
                entry["function"],
                group.rank,
            )
    for file, first, last, code in summary.untested_ranges(report):
        yield _Annotation("error", "No test runs this change", code, file, first, last, rank=Rank.UNCOVERED)


def _most_telling(findings: list[_Annotation]) -> list[_Annotation]:
    """One for each line. Certain gaps go before doubtful ones, and each function's first before seconds."""
    by_line: dict[tuple[str, int], _Annotation] = {}
    for finding in findings:
        by_line.setdefault((finding.file, finding.line), finding)
    seen: Counter[tuple[str, str]] = Counter()

    def turn(finding: _Annotation) -> tuple[bool, int, Rank]:
        seen[finding.file, finding.function] += 1
        return finding.rank >= Rank.UNKNOWN, seen[finding.file, finding.function], finding.rank

    return sorted(by_line.values(), key=turn)


def annotations(report: GateDocument) -> str:
    """The report as workflow commands, with paths from the repository's root."""
    # A report without its folder is taken to be of the project at the working directory.
    folder = report["scope"].get("folder", folder_in_repository(Path.cwd()))
    chosen: list[_Annotation] = []
    for level in ("error", "warning"):
        remarks = [one for one in _remarks(report) if one.level == level][:MAX_REMARKS]
        findings = _most_telling([one for one in _findings(report) if one.level == level])
        chosen += [*findings[: PER_LEVEL - len(remarks)], *remarks]
    return "".join(annotation.command(folder) for annotation in chosen)
