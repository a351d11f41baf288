"""Show a mutate report: which mutants were killed, hints on the others, and the tests that did not count."""

import itertools
from collections import Counter
from collections.abc import Iterator

from headcheck.course.marks import CAUGHT, Document
from headcheck.course.report_properties import evidence
from headcheck.engine.model import SESSION
from headcheck.support.names import listed
from headcheck.support.reporting.blocks import (
    Block,
    Case,
    Conclusion,
    Gap,
    Heading,
    Line,
    Paragraph,
    Span,
    Style,
    Table,
    plural,
)

_STYLES: dict[str, Style] = {"killed": "good", "timeout": "good", "uncovered": "warn"}


def _table(report: Document) -> Table:
    files = {test["id"].partition("::")[0] for test in report["tests"]}
    names = Counter(test["id"].partition("::")[2] for test in report["tests"])
    starred = not all(mutant["required"] for mutant in report["mutants"])
    rows: list[list[Line]] = []
    for mutant in report["mutants"]:
        killer = mutant["killed_by"] or ""
        name = killer.partition("::")[2]
        killer = name if name and (len(files) == 1 or names[name] == 1) else killer
        if len(mutant.get("killers", ())) > 1:
            killer += f" and {len(mutant['killers']) - 1} more"
        where = f"in {mutant['function']}" if mutant.get("function") else ""
        if mutant["held_out"] and not where:
            where = "held out"
        mark = "" if mutant["graded"] else " (ungraded)"
        if mutant["required"] and starred:
            mark = "*"
        status = Span(mutant["status"], _STYLES.get(mutant["status"], "bad"))
        rows.append([mutant["id"] + mark, status, mutant.get("title", where), Span(killer, "faint")])
    return Table(("mutant", "result", "fault", "killed by"), rows)


def _hints(survivors: list[Document]) -> Iterator[Block]:
    for mutant in survivors:
        if mutant.get("symptom") or mutant.get("hints") or mutant.get("witness") or mutant.get("error"):
            where = f" in {mutant['function']}" if mutant.get("function") else ""
            unreached = " No valid test runs the faulty code." if mutant["status"] == "uncovered" else ""
            said = mutant.get("error") or mutant.get("symptom", "") + unreached
            yield Paragraph([Span(f"{mutant['id']}{where}: ", "strong"), said])
            yield from (Paragraph(f"- {hint}", 2) for hint in mutant.get("hints", ()))
            if witness := mutant.get("witness"):
                yield Paragraph("Witness: the reference passes this, and the mutant does not.", 2)
                yield from (*evidence(witness), Gap())
        if refused := mutant.get("refused"):
            yield Paragraph(
                f"{mutant['id']} tried to {refused[0]}. That was refused, and a refusal is no kill."
            )


def _summary(report: Document) -> str:
    if report["problem"]:
        return f"score 0: {report['problem']}"
    graded = [mutant for mutant in report["mutants"] if mutant["graded"]]
    alive = [mutant for mutant in graded if mutant["status"] not in CAUGHT]
    summary = f"score {report['score']:.2f}: {len(graded) - len(alive)} of {len(graded)} mutants killed"
    if report["score"] < report["threshold"]:
        summary += f"; {report['threshold']:.2f} is needed"
    if missed := [mutant["id"] for mutant in alive if mutant["required"]]:
        summary += f"; required but alive: {', '.join(missed)}"
    return summary


def blocks(report: Document) -> Iterator[Block]:
    """The report for a person."""
    tests, mutants, problem = report["tests"], report["mutants"], report["problem"]
    valid = plural(sum(test["valid"] for test in tests), "valid test")
    yield Heading(f"Mutants against {report['suite']} ({valid})")
    if not problem:
        yield _table(report)
        if len({mutant["required"] for mutant in mutants}) > 1:
            yield Paragraph(Span("* must be killed", "faint"))
        if hints := list(_hints([mutant for mutant in mutants if mutant["status"] not in CAUGHT])):
            yield from (Gap(), *hints)
    if dropped := [t for t in tests if not t["valid"] and t["reason"] != problem and t["id"] != SESSION]:
        yield from (Gap(), Heading("Dropped, and so not counted:", "warn"))
        for reason, group in itertools.groupby(dropped, key=lambda test: test["reason"]):
            yield from (Paragraph(test["id"], 2) for test in group)
            yield Paragraph(Span(reason, "faint"), 4)
    for mutant in mutants:
        if tests_that := mutant.get("noticed_by"):
            yield Paragraph(
                f"{listed(tests_that, 3)} notices {mutant['id']}, and would kill it once mended.", 2
            )
    if report["slips"]:
        yield from (Gap(), Heading("Tests that never ran, or cannot fail:", "warn"))
        yield from (Paragraph(slip, 2) for slip in report["slips"])
    if idle := [test for test in tests if test.get("adds_kill") is False]:
        yield from (Gap(), Heading("Tests that add no kill to the others:"))
        yield from (Paragraph(f"{t['id']} (kills {', '.join(t['kills']) or 'nothing'})", 2) for t in idle)
    yield Conclusion(report["passed"], _summary(report))


def cases(report: Document) -> Iterator[Case]:
    """A JUnit case for each mutant and for the verdict. A survivor fails only if the suite falls short."""
    for mutant in report["mutants"]:
        said = mutant.get("error") or mutant.get("symptom") or mutant["status"]
        if mutant["status"] in CAUGHT:
            yield Case("mutants", mutant["id"], "passed")
        elif mutant["status"] == "error":
            yield Case("mutants", mutant["id"], "error", said)
        else:
            counts = mutant["graded"] and not report["passed"]
            yield Case(
                "mutants", mutant["id"], "failure" if counts else "skipped", said, type=mutant["status"]
            )
    yield Case("mutants", "score", "passed" if report["passed"] else "failure", _summary(report))
