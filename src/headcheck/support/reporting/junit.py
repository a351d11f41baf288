"""Write a report's cases as JUnit XML."""

from collections.abc import Iterable
from xml.etree import ElementTree

from headcheck.support.reporting.blocks import Case
from headcheck.support.reporting.markup import add_element, junit_document


def render(cases: Iterable[Case], seconds: float | None = None) -> str:
    """One `testsuite` for each suite that the cases name, in the order of their first cases."""
    root = ElementTree.Element("testsuites", name="headcheck")
    timed = {} if seconds is None else {"time": str(seconds)}
    suites: dict[str, ElementTree.Element] = {}
    for case in cases:
        if case.suite not in suites:
            suites[case.suite] = add_element(root, "testsuite", name=case.suite, **timed)
        attributes = {"classname": case.suite, "name": case.name, **case.attributes}
        element = add_element(suites[case.suite], "testcase", **attributes)
        if case.status != "passed":
            typed = {"type": case.type} if case.type else {}
            add_element(element, case.status, case.body, **typed, message=case.message)
        elif case.body:
            add_element(element, "system-out", case.body)
    return junit_document(root)
