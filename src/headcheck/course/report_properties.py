"""Show a verify report: which properties hold, and why the others do not."""

import itertools
from collections import Counter
from collections.abc import Iterator

from headcheck.course.marks import Document
from headcheck.support.reporting.blocks import (
    Block,
    Case,
    Code,
    Conclusion,
    Folded,
    Gap,
    Heading,
    Paragraph,
    Span,
    Table,
)

FIRST_FINDINGS = 3
MAX_VALUE = 400  # characters of an expected or actual value


def evidence(found: Document) -> Iterator[Block]:
    """The counterexample of a failure, with the expected and the actual value."""
    if found["counterexample"]:
        yield Code(found["counterexample"], "python", 4)
    for key in ("expected", "actual"):
        if value := found[key]:
            yield Paragraph(f"{key + ':':<9} {value[:MAX_VALUE]}{'…' if value[MAX_VALUE:] else ''}", 2)


def _groups(results: list[Document]) -> Table:
    rows = []
    for group in dict.fromkeys(result["group"] for result in results):
        members = [result for result in results if result["group"] == group]
        held, unwritten = sum(m["status"] == "passed" for m in members), sum(m["unwritten"] for m in members)
        broken = len(members) - held - unwritten
        counts = {"fail": broken, "not written yet": unwritten}
        said = ", ".join(f"{count} {words}" for words, count in counts.items() if count)
        state = Span(said, "bad" if broken else "warn") if said else Span("ok", "good")
        rows.append((group, f"{held}/{len(members)}", state))
    return Table(("group", "hold", ""), rows)


def _others(members: list[Document], lead: str) -> Iterator[Block]:
    if members:
        names = Counter(member["name"].partition("[")[0] for member in members)
        listed = ", ".join(name if count == 1 else f"{name} ({count} cases)" for name, count in names.items())
        yield Paragraph(Span(f"{lead}: {listed}", "faint"), 2)


def _known_fault(fault: Document) -> str:
    where = f" in {fault['function']}" if fault["function"] else ""
    what = fault.get("title") or fault.get("symptom")
    return f"It fails just as the known fault {fault['id']}{where} does" + (f": {what}" if what else ".")


def _finding(finding: Document, results: list[Document]) -> Iterator[Block]:
    """A sentence is quoted only if its own check failed, and not if the code raised on the way there."""
    shown, *others = (results[number] for number in finding["properties"])
    raised = finding["raised"] or shown["reason"] or ""
    match finding["kind"]:
        case "wrong" | "refusal":
            yield Heading(f"Broken: {shown['name']}", "bad")
            if shown["sentence"]:
                yield Paragraph(shown["sentence"], 2)
            yield from evidence(shown)
            if not shown["actual"]:
                yield Paragraph(shown["reason"], 2)
            elif finding["rounding"]:
                yield Paragraph(f"That is {finding['rounding']}.", 2)
            if fault := finding["known_fault"]:
                yield Paragraph(Span(_known_fault(fault), "warn"), 2)
            yield from _others(others, f"Perhaps from the same fault, {len(others)} more")
            return
        case "raised":
            where = f"Raised at {finding['line']}" if finding["line"] else "A result could not be used"
            yield from (Heading(where, "bad"), Paragraph(raised, 2))
            if shown["counterexample"]:
                yield Code(shown["counterexample"], "python", 4)
        case "banned":
            yield Heading(f"Not allowed: {raised.partition(': ')[2]}", "bad")
        case "import":
            yield from (Heading("An import fails", "bad"), Paragraph(shown["reason"], 2))
        case _:
            yield from (Heading(f"Unfinished: {shown['name']}", "bad"), Paragraph(shown["reason"], 2))
    yield from _others([shown, *others], f"This stops {_properties(1 + len(others))}")


def _findings(report: Document, brief: bool) -> Iterator[Block]:
    results, findings = report["properties"], report["findings"]
    shown = [[Gap(), *_finding(finding, results)] for finding in findings]
    rest = shown[FIRST_FINDINGS:] if brief else []
    yield from itertools.chain(*shown[: len(shown) - len(rest)])
    if rest:
        more = f"{len(rest)} more {'finding' if len(rest) == 1 else 'findings'}"
        yield from (Gap(), Paragraph(Span(f"{more}: mend these first, or add --all-findings.", "warn")))
        yield Folded(more, list(itertools.chain(*rest)))
    secret = [result for result in results if result["held_out"] and result["status"] == "failed"]
    if secret := [result for result in secret if not result["unwritten"]]:
        yield from (Gap(), Heading(f"Held out, and so not shown: {len(secret)} failing", "bad"))
        yield from (Paragraph(r, 2) for r in {s["reason"]: 0 for s in secret if s["failure"] == "banned"})
    if findings or secret:
        yield Gap()


def _properties(count: int) -> str:
    return f"{count} {'property' if count == 1 else 'properties'}"


def _score_lines(report: Document) -> list[str]:
    """How the score comes from the properties, so that a student can work it out by hand."""
    if parts := report["parts"]:
        earned = [part["weight"] * part["held"] / (part["counted"] or 1) for part in parts]
        held = [f"{round(part['held'], 3):g} of {_properties(part['counted'])}" for part in parts]
        rows = zip(parts, held, earned, strict=True)
        return [
            *(f"{p['name']}: {h}, so {round(e, 2):g} of {p['weight']:g} points." for p, h, e in rows),
            f"In all {round(sum(earned), 2):g} of {sum(p['weight'] for p in parts):g} points. "
            "A property with several cases counts once, by the share of them that hold.",
        ]
    return [
        f"{report['held']} of {report['counted']} scored properties hold, which is {report['score']:.1%}."
    ]


def blocks(report: Document, brief: bool = False) -> Iterator[Block]:
    """The report for a person. A `brief` one folds away all but the first findings."""
    results = report["properties"]
    yield Heading(f"Properties of {report['implementation']}")
    if report["problem"]:
        yield Conclusion(False, f"no property could be checked: {report['problem']}")
        return
    if report["untouched"]:
        yield Conclusion(False, "nothing is written yet: these are the stubs, so no property was run")
        return
    yield _groups(results)
    yield from _findings(report, brief)
    if not (report["passed"] or report["only"]) and (report["parts"] or report["counted"] != len(results)):
        yield from map(Paragraph, _score_lines(report))
    held, unwritten = sum(r["status"] == "passed" for r in results), sum(r["unwritten"] for r in results)
    waiting = f"; {unwritten} wait for code that is not written yet" if unwritten else ""
    yield Conclusion(report["passed"], f"{held} of {len(results)} properties hold{waiting}")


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
