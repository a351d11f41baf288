"""The gate's report, as `--json` writes it. Every other format is made from it."""

import json
from collections import Counter
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from headcheck.support.errors import UsageError
from headcheck.support.files import read_text
from headcheck.support.names import listed
from headcheck.support.schema import require

Status = Literal["killed", "timeout", "survived", "uncovered", "equivalent", "error"]
Kind = Literal["unnoticed", "indistinct"]
ListName = Literal["equivalents", "baseline"]
Unwritten = Literal["no-call", "no-difference", "no-small-test", "secret", "not-proven", "unfinished"]
VERSION = 1
BY_CHANCE = "draws unseeded random numbers, and kills it only on some"
MAX_REPORT_BYTES = 256 * 2**20
MAX_NESTING = 20  # a whole report has five levels
# A report of headcheck 0.1.0 gives no `cause` for a test that does not count, only a reason that begins so.
_EARLIER_CAUSES = {"skipped on ": "skipped", "cannot be loaded: ": "unloadable"}

KINDS: dict[Kind, str] = {
    "unnoticed": "It behaved differently and no assertion noticed",
    "indistinct": "No input told it from the original",
}
UNWRITTEN: dict[Unwritten, str] = {
    "no-call": "the tests make no call to it that a small test can repeat",
    "no-difference": "no input that was tried told it from the original",
    "no-small-test": "it differs, but only on a large input, or in what is private or random",
    "secret": "the test would give away the value of an environment variable",
    "not-proven": "the test that was found did not hold under pytest",
    "unfinished": "the search crashed or ran out of time",
}


class Written(TypedDict):
    """What --write-tests did for a survivor."""

    test: str | None  # FILE::NAME
    style: Literal["invariance", "error", "pin"] | None
    reason: Unwritten | None  # why there is no test


class Position(TypedDict):
    """A place in a file."""

    line: int  # both from 1
    column: int


class Location(TypedDict):
    """A stretch of a file."""

    start: Position
    end: Position  # just past the last character


class Entry(TypedDict):
    """One mutant and its verdict."""

    id: str
    status: Status
    killed_by: str | None
    crash: bool  # the killer raised or died, rather than failing a check
    reason: str
    accepted: bool  # a survivor that the committed baseline lists
    operator: str
    function: str
    file: str
    location: Location
    replacement: str
    diff: str
    reached_by: list[str]  # for a mutant that was not killed
    kind: Kind | None
    evidence: str
    written: NotRequired[Written]
    quick: NotRequired[bool]  # a survivor that got only the tests that reach it, or a kill in a batch
    refused: NotRequired[list[str]]  # what a survivor tried outside the workspace
    limit: NotRequired[str | None]  # the one that stopped its killer: time, memory, disk or processes
    by_chance: NotRequired[bool]  # its killer passes on other random numbers
    skipped_tests: NotRequired[list[str]]  # that would likely have covered it
    killers: NotRequired[list[str]]  # under --matrix


class TestEntry(TypedDict):
    """One test, or a file of them, and whether it counts."""

    id: str
    valid: bool
    reason: str | None
    cause: NotRequired[str]  # why it does not count: a value of the engine's `Cause`
    kills: NotRequired[list[str]]  # these two under --matrix
    adds_kill: NotRequired[bool]


class Untested(TypedDict):
    """A line that has changed since --since, and that no test runs."""

    file: str
    line: int
    code: str


class Stale(TypedDict):
    """A listed id that no longer names a survivor."""

    id: str
    list: ListName
    reason: Literal["gone", "killed"]


class Scope(TypedDict):
    """Which part of the mutants a run took."""

    generated: int  # how many mutants the source has, whether or not this run took them
    since: str | None
    shard: list[int] | None  # K and N
    only: bool
    digest: str  # of the code, the tests and the choice of mutants: equal among the shards of one run
    folder: NotRequired[str]  # from the repository's root to the project's, with a closing slash
    partial: NotRequired[bool]  # the time budget ran out before every verdict was known
    not_run: NotRequired[int]  # chosen mutants that are missing from a partial report


class Gate(TypedDict):
    """The rule that the run is judged by."""

    fail_under: float | None
    baseline: bool
    allow_import_errors: NotRequired[bool]


class Validated(TypedDict):
    """The part of a report that is known once the tests have run on the unchanged code."""

    gate: Gate
    tests: list[TestEntry]


class GateDocument(Validated):
    """The whole document."""

    format: Literal["headcheck.generated"]
    version: int
    passed: bool
    score: float
    assertion_score: NotRequired[float]  # counting only the kills by a failed check
    problems: list[str]  # why it did not pass
    scope: Scope
    reused: int  # verdicts taken from earlier runs
    stale: list[Stale]
    mutants: list[Entry]
    untested: NotRequired[list[Untested]]
    sources: dict[str, str]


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


def read_report(path: Path) -> GateDocument:
    """The report in this file."""
    try:
        report: GateDocument = json.loads(read_text(path, MAX_REPORT_BYTES))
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


def is_killed(entry: Entry) -> bool:
    """Whether a test failed, crashed or hung on it."""
    return entry["status"] in ("killed", "timeout")


def is_asserted(entry: Entry) -> bool:
    """Whether a failed check killed it. A crash or a hang shows only that the line ran."""
    return entry["status"] == "killed" and not entry["crash"]


def is_alive(entry: Entry) -> bool:
    """Whether it is neither killed nor listed as equivalent."""
    return entry["status"] in ("survived", "uncovered", "error")


def new_survivors(report: GateDocument) -> list[Entry]:
    """The living mutants that the baseline does not accept."""
    return [entry for entry in report["mutants"] if is_alive(entry) and not entry["accepted"]]


def place_of(file: str, first: int, last: int) -> str:
    """As `file:line`, or `file:first-last`."""
    return f"{file}:{first}-{last}" if last > first else f"{file}:{first}"


def place(entry: Entry) -> str:
    """As `file:line`."""
    return f"{entry['file']}:{entry['location']['start']['line']}"


def outcome(entry: Entry) -> str:
    """The status, with kills told apart by what made them."""
    if entry["status"] == "killed":
        return "killed by a crash" if entry["crash"] else "killed by an assertion"
    return "timed out" if entry["status"] == "timeout" else entry["status"]


def tally(report: GateDocument) -> dict[str, int]:
    """How many mutants have each outcome."""
    counts = Counter(map(outcome, report["mutants"]))
    order = (
        "killed by an assertion",
        "killed by a crash",
        "timed out",
        "survived",
        "uncovered",
        "equivalent",
        "error",
    )
    return {name: counts[name] for name in order if counts[name]}


def percent(score: float) -> str:
    """A score as a percentage, rounded down so that one under a threshold never reads as meeting it."""
    return f"{int(score * 1000 + 1e-9) / 10:g}%"


def explanation(entry: Entry, tests: int = 5) -> list[str]:
    """What a reader needs beside the diff, a sentence to a line."""
    return [line.replace("\n", "\\n") for line in _sentences(entry, tests)]


def _sentences(entry: Entry, tests: int) -> list[str]:
    if is_killed(entry):
        by = f" in {entry['killed_by']}" if entry["killed_by"] else ""
        killed = outcome(entry).capitalize() + by + (f": {entry['reason']}" if entry["reason"] else "")
        if entry.get("by_chance"):
            killed += f". That test {BY_CHANCE}"
        if len(killers := entry.get("killers", [])) > 1:
            return [killed, f"All killers: {listed(killers, tests)}"]
        return [killed]
    lines = []
    if entry["reason"]:
        label = "Listed as equivalent" if entry["status"] == "equivalent" else "No verdict"
        lines.append(f"{label}: {entry['reason']}")
    if refused := entry.get("refused"):
        lines.append(f"It tried to {listed(refused, 3)}. That was refused, and a refusal is no kill")
    written = entry.get("written")
    if entry["kind"] == "indistinct" and written and written["test"]:
        lines.append("The tests' inputs did not tell it from the original, but another input does")
    elif entry["kind"]:
        lines.append(f"{KINDS[entry['kind']]}: {entry['evidence']}")
    elif entry["evidence"] and not (written and written["test"]):
        lines.append(f"No evidence either way: {entry['evidence']}")
    if written:
        why = written["reason"]
        lines.append(f"No test written: {UNWRITTEN[why]}" if why else f"Test written: {written['test']}")
    if reached := entry["reached_by"]:
        lines.append(f"Reached by {listed(reached, tests)}")
    elif entry["status"] in ("survived", "uncovered") and not refused:
        passes = "The tests that reach it pass" if entry.get("quick") else "The whole suite passes with it"
        lines.append("No test reaches it" if entry["status"] == "uncovered" else passes)
    if entry.get("quick") and not is_killed(entry):
        lines.append("--quick: the rest of the suite was not run on it")
    if names := entry.get("skipped_tests"):
        lines.append(f"Skipped, and would likely have covered it: {listed(names, tests)}")
    return lines


def left_out(report: GateDocument) -> list[TestEntry]:
    """The tests that failed or were flaky on the unchanged code, or could not be loaded."""
    return [test for test in report["tests"] if not test["valid"] and test.get("cause") != "skipped"]


def skipped(report: GateDocument) -> list[TestEntry]:
    """The tests, and whole files, that were skipped or expected to fail on the unchanged code."""
    return [test for test in report["tests"] if test.get("cause") == "skipped"]


def unloadable(report: Validated) -> list[TestEntry]:
    """The test files that cannot be imported, unless the rule allows such files."""
    allowed = report["gate"].get("allow_import_errors")
    return [test for test in report["tests"] if test.get("cause") == "unloadable" and not allowed]
