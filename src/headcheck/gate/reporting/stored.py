"""Read a report that `--json` wrote, and refuse one that is damaged."""

import json
from pathlib import Path

from headcheck.gate.reporting.report import Report
from headcheck.support.errors import UsageError
from headcheck.support.files import read_text
from headcheck.support.schema import require

MAX_REPORT_BYTES = 256 * 2**20
MAX_NESTING = 20  # a whole report has five levels
# A report of headcheck 0.1.0 gives no `cause` for a test that does not count, only a reason that begins so.
_EARLIER_CAUSES = {"skipped on ": "skipped", "cannot be loaded: ": "unloadable"}


def _is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_NESTING):
        holders = (
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list)
        )
        level = [item for holder in holders for item in holder]
    return bool(level)


def read_report(path: Path) -> Report:
    """The report in this file."""
    try:
        report: Report = json.loads(read_text(path, MAX_REPORT_BYTES))
    except ValueError as error:
        raise UsageError(f"{path}: cut short, or not JSON: {error}") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply to be a report") from None
    if not isinstance(report, dict) or report.get("format") != "headcheck.generated":
        raise UsageError(f"{path}: not a --json report of `headcheck mutate --generated`")
    if _is_too_deep(report):
        raise UsageError(f"{path}: nested too deeply to be a report")
    require(report, "generated", path)
    if missing := {entry["file"] for entry in report["mutants"]} - report["sources"].keys():
        raise UsageError(f"{path}: the source of {min(missing)} is missing from the report")
    if (shard := report["scope"]["shard"]) and shard[0] > shard[1]:
        raise UsageError(f"{path}: there is no shard {shard[0]}/{shard[1]}")
    if report["mutants"] and not report["tests"]:
        raise UsageError(f"{path}: the tests are missing from the report")
    for test in report["tests"]:
        for words, cause in _EARLIER_CAUSES.items():
            if (test["reason"] or "").startswith(words):
                test.setdefault("cause", cause)
    return report
