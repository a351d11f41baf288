"""Escape users' text for a terminal, a CI log and XML, so that it stays text; and write JUnit XML."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

from headcheck.support.reporting.blocks import Case

_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_LOG_COMMANDS = re.compile(r"^\s*::|##(?:vso|teamcity)?\[", re.MULTILINE)
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def printable(text: str) -> str:
    """The text with escapes in place of the characters that steer a terminal or that XML forbids."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def without_commands(text: str) -> str:
    """The text with a backslash in whatever a CI log would obey, such as `::error::` or `##[error]`."""
    return _LOG_COMMANDS.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", text)


def _add(parent: ElementTree.Element, tag: str, body: str = "", **attributes: str) -> ElementTree.Element:
    """Append an XML element whose text and attributes hold no character that XML forbids."""
    element = ElementTree.SubElement(
        parent, tag, {name: printable(text) for name, text in attributes.items()}
    )
    element.text = printable(body) or None
    return element


def fenced(code: str, language: str) -> str:
    """A block of Markdown code that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{printable(code)}\n{fence}"


def junit(cases: Iterable[Case], seconds: float | None = None) -> str:
    """One `testsuite` for each suite that the cases name, in the order of their first cases."""
    root = ElementTree.Element("testsuites", name="headcheck")
    timed = {} if seconds is None else {"time": str(seconds)}
    suites: dict[str, ElementTree.Element] = {}
    for case in cases:
        if case.suite not in suites:
            suites[case.suite] = _add(root, "testsuite", name=case.suite, **timed)
        attributes = {"classname": case.suite, "name": case.name, **case.attributes}
        element = _add(suites[case.suite], "testcase", **attributes)
        if case.status != "passed":
            typed = {"type": case.type} if case.type else {}
            _add(element, case.status, case.body, **typed, message=case.message)
        elif case.body:
            _add(element, "system-out", case.body)
    for element in (root, *root):
        for name, tag in _COUNTED.items():
            element.set(name, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
