"""Show a verify report: which properties hold, and why the others do not."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from headcheck.support.reporting.blocks import (
    Block,
    Case,
    Code,
    Gap,
    Heading,
    Paragraph,
    Span,
    Table,
    Verdict,
)

Document = Mapping[str, Any]
MAX_FAILURES_SHOWN, MAX_VALUE = 8, 400


def evidence(found: Document) -> Iterator[Block]:
    """The counterexample of a failure, with the expected and the actual value."""
    if found["counterexample"]:
        yield Code(found["counterexample"], "python", 4)
    for key in ("expected", "actual"):
        if value := found[key]:
            yield Paragraph(f"{key + ':':<9} {value[:MAX_VALUE]}{'…' * (len(value) > MAX_VALUE)}", 2)


def _groups(results: list[Document]) -> Table:
    rows = []
    for group in dict.fromkeys(result["group"] for result in results):
        members = [result for result in results if result["group"] == group]
        held, unwritten = sum(m["status"] == "passed" for m in members), sum(m["unwritten"] for m in members)
        broken = len(members) - held - unwritten
        notes = [Span(f"{broken} broken", "bad")] * bool(broken) + [Span(", ")] * bool(broken and unwritten)
        notes += [Span(f"{unwritten} not written yet", "warn")] * bool(unwritten)
        rows.append((group, f"{held}/{len(members)}", notes or [Span("ok", "good")]))
    return Table(("group", "hold", ""), rows)


def blocks(report: Document) -> Iterator[Block]:
    """The report for a person."""
    results = report["properties"]
    yield Heading(f"Properties of {report['implementation']}")
    if report["problem"]:
        yield Verdict(False, f"no property could be checked: {report['problem']}")
        return
    yield _groups(results)
    for result in results:
        if result["status"] == "passed" and result["reason"]:
            yield Paragraph(Span(f"{result['name']} {result['reason']}", "faint"))

    failed = [result for result in results if result["status"] == "failed" and not result["unwritten"]]
    # The shortest reproduction of each group first: one fault tends to break many sentences.
    failed.sort(key=lambda result: len(result["counterexample"] or "") or math.inf)
    firsts = list({result["group"]: result for result in reversed(failed)}.values())[::-1]
    failed = firsts + [result for result in failed if result not in firsts]
    for result in failed[:MAX_FAILURES_SHOWN]:
        yield from (Gap(), Heading(f"Broken: {result['name']}", "bad"))
        if result["sentence"]:
            yield Paragraph(result["sentence"], 2)
        yield from evidence(result)
        if not result["actual"]:
            yield Paragraph(result["reason"], 2)
    if rest := failed[MAX_FAILURES_SHOWN:]:
        yield from (Gap(), Heading("Also broken (--json has their counterexamples):", "bad"))
        yield from (Paragraph(f"{r['name']}: {r['sentence'] or r['reason']}", 2) for r in rest)
    held, unwritten = sum(r["status"] == "passed" for r in results), sum(r["unwritten"] for r in results)
    waiting = f"; {unwritten} wait for code that is not written yet" if unwritten else ""
    yield Verdict(report["passed"], f"{held} of {len(results)} properties hold{waiting}")


def cases(report: Document) -> Iterator[Case]:
    """A JUnit case for each property."""
    if report["problem"]:
        yield Case("properties", report["implementation"], "error", report["problem"])
        return
    for result in report["properties"]:
        place = {"classname": f"properties.{result['group']}"}
        if result["status"] == "passed":
            yield Case("properties", result["name"], "passed", attributes=place)
        else:
            body = "\n\n".join(filter(None, (result["sentence"], result["counterexample"])))
            yield Case("properties", result["name"], "failure", result["reason"] or "", body, place)
