"""JUnit XML: a suite for each file, a case for each mutant, and a case for the gate."""

import itertools
from xml.etree import ElementTree

from headcheck.generated.report import Entry, Report, explanation, is_alive, is_killed, left_out
from headcheck.generated.reports import text
from headcheck.support.reporting.markup import add_element, junit_document


def _case(suite: ElementTree.Element, entry: Entry) -> None:
    line = str(entry["location"]["start"]["line"])
    case = add_element(
        suite, "testcase", classname=entry["file"], name=entry["id"], file=entry["file"], line=line
    )
    body = "\n".join([text.change(entry), *explanation(entry)])
    if is_killed(entry):
        add_element(case, "system-out", body)
    elif entry["accepted"] or not is_alive(entry):
        add_element(
            case,
            "skipped",
            body,
            message="in the baseline" if entry["accepted"] else f"equivalent: {entry['reason']}",
        )
    else:
        add_element(case, "error" if entry["status"] == "error" else "failure", body, message=entry["status"])


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites", name="headcheck")
    for file, entries in itertools.groupby(report["mutants"], key=lambda entry: entry["file"]):
        suite = add_element(root, "testsuite", name=file)
        for entry in entries:
            _case(suite, entry)
    suite = add_element(root, "testsuite", name="gate")
    for test in left_out(report):
        add_element(
            add_element(suite, "testcase", classname="gate", name=test["id"]),
            "skipped",
            message=test["reason"] or "",
        )
    case = add_element(suite, "testcase", classname="gate", name="mutation score")
    if not report["passed"]:
        add_element(
            case, "failure", "\n".join(map(text.stale_line, report["stale"])), message=text.verdict(report)
        )
    return junit_document(root)
