"""What the gate's report shows: as text and Markdown, as a page with the source, and as JUnit cases."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, cast

from headcheck.gate.reporting import github, stryker, summary
from headcheck.gate.reporting.ranking import Group, ranked
from headcheck.gate.reporting.report import (
    VERSION,
    Entry,
    GateDocument,
    explanation,
    is_alive,
    is_killed,
    left_out,
    percent,
    place,
    place_of,
)
from headcheck.support import reporting
from headcheck.support.reporting.blocks import Block, Case, Code, Gap, Heading, Paragraph, Span
from headcheck.support.reporting.markup import printable, without_commands

MAX_SHOWN, MAX_PER_GROUP = 50, 5
MAX_DIFF = 2000  # characters; GitHub drops a summary of more than 1 MiB


def _place(entry: Entry) -> str:
    """A mutant's line, or the lines of a block."""
    start, end = (entry["location"][side]["line"] for side in ("start", "end"))
    return place_of(entry["file"], start, start if ":" in entry["id"] else end)


def _name(entry: Entry) -> str:
    return f"{entry['id']}  {_place(entry)}  {entry['operator']}"


def _change(entry: Entry) -> str:
    return f"{_name(entry)}\n{textwrap.indent(entry['diff'], '  ')}"


def _mutant_blocks(entry: Entry, tests: int) -> Iterator[Block]:
    yield Paragraph(
        [Span(entry["status"].upper(), "good" if is_killed(entry) else "bad"), "  ", _name(entry)]
    )
    yield Code(entry["diff"][:MAX_DIFF], "diff", indent=2)
    yield from (Paragraph(line, indent=2) for line in explanation(entry, tests))
    yield Gap()


def _mutant_case(entry: Entry) -> Case:
    file, body = entry["file"], "\n".join([_change(entry), *explanation(entry)])
    where = {"file": file, "line": str(entry["location"]["start"]["line"])}
    if is_killed(entry):
        return Case(file, entry["id"], "passed", "", body, where)
    if entry["accepted"] or not is_alive(entry):
        why = "in the baseline" if entry["accepted"] else f"equivalent: {entry['reason']}"
        return Case(file, entry["id"], "skipped", why, body, where)
    return Case(
        file, entry["id"], "error" if entry["status"] == "error" else "failure", entry["status"], body, where
    )


def _tone(entry: Entry) -> str:
    if is_killed(entry):
        return "killed"
    return "alive" if is_alive(entry) and not entry["accepted"] else "known"


def _listings(report: GateDocument) -> list[dict[str, Any]]:
    """For the page: each file's counts, and its lines with their mutants."""
    by_file: dict[str, list[Entry]] = defaultdict(list)
    for entry in report["mutants"]:
        by_file[entry["file"]].append(entry)
    listings = []
    for file, entries in by_file.items():
        by_line: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            by_line[entry["location"]["start"]["line"]].append(entry)
        killed, alive = sum(map(is_killed, entries)), sum(map(is_alive, entries))
        accepted = sum(entry["accepted"] for entry in entries)
        lines = enumerate(report["sources"][file].removesuffix("\n").split("\n"), 1)
        listings.append(
            {
                "file": file,
                "killed": killed,
                "new": alive - accepted,
                "accepted": accepted,
                "score": percent(killed / (killed + alive) if killed + alive else 1),
                "lines": [(text, by_line[number]) for number, text in lines],
            }
        )
    return listings


class GateReport(reporting.Report):
    """The report of `headcheck.api.gate`. It also renders as "stryker" and as "github" annotations."""

    width = 100_000  # so that a sentence stays on one line of a log

    @property
    def _report(self) -> GateDocument:
        return cast(GateDocument, self._fields)

    def title(self) -> str:
        return "Mutation testing"

    def _groups(self) -> dict[Group, list[Entry]]:
        """What is shown first. Where no test passes, every mutant survives, and that says nothing."""
        report = self._report
        return (
            ranked(report, report["scope"]["only"]) if any(test["valid"] for test in report["tests"]) else {}
        )

    def blocks(self) -> Iterator[Block]:
        groups, only = self._groups(), self._report["scope"]["only"]
        total = sum(map(len, groups.values()))
        # In a long report, one function that no test calls must not crowd out the others.
        room, per_group = MAX_SHOWN, MAX_SHOWN if only or total <= MAX_SHOWN else MAX_PER_GROUP
        for group, entries in groups.items():
            if taken := entries[: min(room, per_group)]:
                room -= len(taken)
                part = f" ({len(taken)} of {len(entries):,})" if len(taken) < len(entries) else ""
                yield Heading(group.title() + part)
                for entry in taken:
                    yield from _mutant_blocks(entry, 100 if only else 3)
        if more := total - (MAX_SHOWN - room):
            yield Paragraph(f"... and {more:,} more: --html and --json have them all")
            yield Gap()
        yield from self._closing_blocks()

    def _closing_blocks(self) -> Iterator[Block]:
        report = self._report
        remarks = {
            "UNTESTED": [
                f"{place_of(file, first, last)}: no test runs this change: {code}"
                for file, first, last, code in summary.untested_ranges(report)
            ],
            "STOPPED": summary.stopped_lines(report),
            "BY CHANCE": summary.chance_lines(report),
            "LEFT OUT": [line for line, _ in summary.left_out_lines(report)],
            "STALE": summary.stale_equivalents(report),
        }
        for word, lines in remarks.items():
            yield from (Paragraph([Span(word, "warn"), "  ", line]) for line in lines[:MAX_SHOWN])
            if len(lines) > MAX_SHOWN:
                yield Paragraph(f"... and {len(lines) - MAX_SHOWN:,} more: --json has them all")
            if lines:
                yield Gap()
        yield from map(Paragraph, filter(None, [summary.counts(report), *summary.notes(report)]))
        yield Paragraph(Span(summary.verdict(report), "good" if self else "bad"))

    def cases(self) -> Iterator[Case]:
        report = self._report
        yield from map(_mutant_case, report["mutants"])
        for file, line, _, code in summary.untested_ranges(report):
            where = {"file": file, "line": str(line)}
            yield Case(file, f"line {line}", "failure", "no test runs this change", code, where)
        yield from (Case("gate", test["id"], "skipped", test["reason"] or "") for test in left_out(report))
        if self:
            yield Case("gate", "mutation score", "passed")
        else:
            body = "\n".join(map(summary.stale_line, report["stale"]))
            yield Case("gate", "mutation score", "failure", summary.verdict(report), body)

    def render(self, format: str) -> str:
        match format:
            case "stryker":
                return stryker.render(self._report)
            case "github":
                return github.annotations(self._report)
            case "html":
                from headcheck.support.reporting import html

                return html.page(
                    "generated.html",
                    title="Mutation report",
                    blocks=list(self._closing_blocks()),
                    groups=self._groups(),
                    listings=_listings(self._report),
                    place=_place,
                    tone=_tone,
                    explanation=explanation,
                )
        return super().render(format)


class MutantList(reporting.Report):
    """The report of `headcheck.api.list_mutants`: "text" has a line for each, and "diff" each one's diff."""

    @classmethod
    def of(cls, mutants: Sequence[Entry]) -> Self:
        """The list of these mutants."""
        return cls(
            {"format": "headcheck.mutants", "version": VERSION, "passed": True, "mutants": list(mutants)}
        )

    def blocks(self) -> Iterable[Block]:
        return [Code(_change(entry), "diff") for entry in self["mutants"]]

    def render(self, format: str) -> str:
        def line(entry: Entry) -> str:
            return f"{place(entry)}  {entry['operator']}  {entry['id']}  # {summary.short_form(entry)}"

        if format not in ("text", "diff"):
            return super().render(format)
        texts = map(line if format == "text" else _change, self["mutants"])
        return without_commands(printable("".join(f"{text}\n" for text in texts)))
