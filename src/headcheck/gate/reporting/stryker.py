"""Write the report in the mutation-testing schema that Stryker's viewer and dashboard read."""

import json
from typing import Any

import headcheck
from headcheck.gate.reporting.report import Entry, GateDocument, explanation

_STATUS = {
    "killed": "Killed",
    "timeout": "Timeout",
    "survived": "Survived",
    "uncovered": "NoCoverage",
    "equivalent": "Ignored",
    "error": "RuntimeError",
}


def _mutant(entry: Entry) -> dict[str, Any]:
    found = {
        "id": entry["id"],
        "mutatorName": entry["operator"],
        "replacement": entry["replacement"],
        "location": entry["location"],
        "status": _STATUS[entry["status"]],
        "statusReason": ". ".join(explanation(entry)),
    }
    return found | (
        {"killedBy": [entry["killed_by"]]} if entry["killed_by"] else {"coveredBy": entry["reached_by"]}
    )


def render(report: GateDocument) -> str:
    """The report as JSON of that schema's version 2."""
    files: dict[str, Any] = {
        file: {"language": "python", "source": source, "mutants": []}
        for file, source in report["sources"].items()
    }
    for entry in report["mutants"]:
        files[entry["file"]]["mutants"].append(_mutant(entry))
    tests: dict[str, Any] = {}
    # A killer may also be a file that could not be collected; the viewer needs every id to be defined.
    for test in dict.fromkeys(
        [*(t["id"] for t in report["tests"]), *(e["killed_by"] for e in report["mutants"])]
    ):
        if test:
            file, _, name = test.partition("::")
            tests.setdefault(file, {"tests": []})["tests"].append({"id": test, "name": name or file})
    threshold = report["gate"]["fail_under"]
    high = 100 if threshold is None else round(100 * threshold)
    document = {
        "schemaVersion": "2",
        "thresholds": {"high": high, "low": min(high, 60)},
        "framework": {"name": "headcheck", "version": headcheck.__version__},
        "files": files,
        "testFiles": tests,
    }
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
