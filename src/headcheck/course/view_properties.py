"""Show a verify report: which properties hold, and why the others do not."""

from collections import Counter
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
MAX_VALUE = 400  # characters of an expected or actual value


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
        notes = [Span(f"{broken} fail", "bad")] * bool(broken) + [Span(", ")] * bool(broken and unwritten)
        notes += [Span(f"{unwritten} not written yet", "warn")] * bool(unwritten)
        rows.append((group, f"{held}/{len(members)}", notes or [Span("ok", "good")]))
    return Table(("group", "hold", ""), rows)


def _others(members: list[Document], lead: str) -> Iterator[Block]:
    if members:
        names = Counter(member["name"].partition("[")[0] for member in members)
        listed = ", ".join(name if count == 1 else f"{name} ({count} cases)" for name, count in names.items())
        yield Paragraph(Span(f"{lead}: {listed}", "faint"), 2)


def _finding(finding: Document, results: list[Document]) -> Iterator[Block]:
    """A sentence is quoted only if its own check failed, and not if the code raised on the way there."""
    shown, *others = (results[number] for number in finding["properties"])
    raised = finding["raised"] or shown["reason"] or ""
    match finding["kind"]:
        case "wrong" | "refusal":
            yield Heading(f"Broken: {shown['name']}", "bad")
            yield from [Paragraph(shown["sentence"], 2)] * bool(shown["sentence"])
            yield from evidence(shown)
            yield from [Paragraph(shown["reason"], 2)] * (not shown["actual"])
            yield from _others(others, f"Perhaps from the same fault, {len(others)} more")
            return
        case "raised":
            where = f"Raised at {finding['line']}" if finding["line"] else "A result could not be used"
            yield from (Heading(where, "bad"), Paragraph(raised, 2))
            yield from [Code(shown["counterexample"], "python", 4)] * bool(shown["counterexample"])
        case "banned":
            yield Heading(f"Not allowed: {raised.partition(': ')[2]}", "bad")
        case "import":
            yield from (Heading("Properties that cannot be loaded", "bad"), Paragraph(shown["reason"], 2))
        case _:
            yield from (Heading(f"Unfinished: {shown['name']}", "bad"), Paragraph(shown["reason"], 2))
    yield from _others([shown, *others], f"This stops {_properties(1 + len(others))}")


def _findings(report: Document) -> Iterator[Block]:
    results = report["properties"]
    if (findings := report.get("findings")) is None:  # a report from before there were any
        failed = (
            n for n, result in enumerate(results) if result["status"] == "failed" and not result["unwritten"]
        )
        findings = [{"kind": "wrong", "raised": None, "properties": [number]} for number in failed]
    for finding in findings:
        yield from (Gap(), *_finding(finding, results))
    secret = [result for result in results if result.get("held_out") and result["status"] == "failed"]
    if secret := [result for result in secret if not result["unwritten"]]:
        yield from (Gap(), Heading(f"Held out, and so not shown: {len(secret)} failing", "bad"))
        yield from (Paragraph(r, 2) for r in {s["reason"]: 0 for s in secret if s["failure"] == "banned"})
    yield from [Gap()] * bool(findings or secret)


def _properties(count: int) -> str:
    return f"{count} {'property' if count == 1 else 'properties'}"


def score_lines(report: Document) -> list[str]:
    """How the score comes from the properties, so that a student can work it out by hand."""
    if parts := report.get("parts"):
        earned = [part["weight"] * part["held"] / (part["counted"] or 1) for part in parts]
        held = [f"{round(part['held'], 3):g} of {_properties(part['counted'])}" for part in parts]
        rows = zip(parts, held, earned, strict=True)
        return [
            *(f"{p['name']}: {h}, so {round(e, 2):g} of {p['weight']:g} points." for p, h, e in rows),
            f"In all {round(sum(earned), 2):g} of {sum(p['weight'] for p in parts):g} points. "
            "A property with several cases counts once, by the share of them that hold.",
        ]
    if "counted" not in report:
        return []
    free = len(report["properties"]) - report["counted"]
    line = f"{report['held']} of {report['counted']} scored properties hold, which is {report['score']:.1%}."
    return [line + f" Another {free} hold, but earn nothing, as the stubs pass them too." * bool(free)]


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
    yield from _findings(report)
    if not report["passed"] and (report.get("parts") or report.get("counted") != len(results)):
        yield from map(Paragraph, score_lines(report))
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
