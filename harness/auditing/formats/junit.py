"""JUnit XML: a case for each check, and one for the verdict."""

from xml.etree import ElementTree

from headcheck.auditing.formats import wording
from headcheck.support.reporting.markup import add_element, junit_document


def render(report: wording.Report) -> str:
    root = ElementTree.Element("testsuites", name="headcheck")
    name = report["model"]["name"]
    suite = add_element(root, "testsuite", name=f"audit {name}", time=str(report["seconds"]))
    for check in report["checks"]:
        case = add_element(suite, "testcase", classname=name, name=check["check"])
        own = [
            (status, entry) for status, entry in wording.entries(report) if entry["check"] == check["check"]
        ]
        lines = [
            line
            for status, entry in own
            for line in [(status, f"{entry['fault']}: {entry['message']}"), *wording.details(entry)]
        ]
        body = "\n".join(f"{label}: {text}" for label, text in lines)
        if check["status"] == "failed":
            first = own[0][1]
            add_element(
                case, "failure", f"{body}\n\n{first['script']}", type=first["fault"], message=first["message"]
            )
        elif check["status"] == "skipped" and check["required"]:
            add_element(case, "failure", message=f"required, but skipped: {check['detail']}")
        elif check["status"] in ("skipped", "waived"):
            add_element(
                case, "skipped", body, message=f"waived: {own[0][1]['reason']}" if own else check["detail"]
            )
        elif body or check["detail"]:
            add_element(case, "system-out", body or check["detail"])
    if not report["passed"] and suite.find("testcase/failure") is None:
        add_element(
            add_element(suite, "testcase", classname=name, name="verdict"),
            "failure",
            message=report["verdict"],
        )
    return junit_document(root)
