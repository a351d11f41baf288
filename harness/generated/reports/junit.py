"""JUnit XML: a suite for each file, a case for each mutant, and a case for the gate."""

import itertools
from xml.etree import ElementTree

from headcheck.generated.report import Entry, Report, explanation, is_alive, is_killed, left_out
from headcheck.generated.reports import printable, text


def _add(parent: ElementTree.Element, tag: str, body: str = "", **attributes: str) -> ElementTree.Element:
    element = ElementTree.SubElement(
        parent, tag, {name: printable(value) for name, value in attributes.items()}
    )
    element.text = printable(body) or None
    return element


def _case(suite: ElementTree.Element, entry: Entry) -> None:
    line = str(entry["location"]["start"]["line"])
    case = _add(suite, "testcase", classname=entry["file"], name=entry["id"], file=entry["file"], line=line)
    body = "\n".join([text.change(entry), *explanation(entry)])
    if is_killed(entry):
        _add(case, "system-out", body)
    elif entry["accepted"] or not is_alive(entry):
        _add(
            case,
            "skipped",
            body,
            message="in the baseline" if entry["accepted"] else f"equivalent: {entry['reason']}",
        )
    else:
        _add(case, "error" if entry["status"] == "error" else "failure", body, message=entry["status"])


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites", name="headcheck")
    for file, entries in itertools.groupby(report["mutants"], key=lambda entry: entry["file"]):
        suite = _add(root, "testsuite", name=file)
        for entry in entries:
            _case(suite, entry)
    suite = _add(root, "testsuite", name="gate")
    for test in left_out(report):
        _add(
            _add(suite, "testcase", classname="gate", name=test["id"]),
            "skipped",
            message=test["reason"] or "",
        )
    case = _add(suite, "testcase", classname="gate", name="mutation score")
    if not report["passed"]:
        _add(case, "failure", "\n".join(map(text.stale_line, report["stale"])), message=text.verdict(report))
    for element in (root, *root):
        for name, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            element.set(name, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
