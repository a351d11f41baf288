"""The result of a run, as `--json` writes it. Every other format is a function of it."""

from collections import Counter
from typing import Literal, NotRequired, TypedDict

Status = Literal["killed", "timeout", "survived", "uncovered", "equivalent", "error"]
Kind = Literal["unnoticed", "indistinct"]
ListName = Literal["equivalents", "baseline"]
Unwritten = Literal["no-call", "no-difference", "no-small-test", "not-proven", "unfinished"]
VERSION = 1

KINDS: dict[Kind, str] = {
    "unnoticed": "It behaved differently and no assertion noticed",
    "indistinct": "No input told it from the original",
}
UNWRITTEN: dict[Unwritten, str] = {
    "no-call": "the tests make no call to it that a small test can repeat",
    "no-difference": "no input that was tried told it from the original",
    "no-small-test": "it differs, but no small test holds: the input is too large, or the result unsteady",
    "not-proven": "the test that was found did not hold under pytest",
    "unfinished": "the search crashed or ran out of time",
}


class Written(TypedDict):
    """What --write-tests did for a survivor."""

    test: str | None  # FILE::NAME
    style: Literal["invariance", "error", "pin"] | None
    reason: Unwritten | None  # why there is no test


class Position(TypedDict):
    line: int  # both from 1
    column: int


class Location(TypedDict):
    start: Position
    end: Position  # just past the last character


class Entry(TypedDict):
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


class TestEntry(TypedDict):
    id: str
    valid: bool
    reason: str | None


class Stale(TypedDict):
    id: str
    list: ListName
    reason: Literal["gone", "killed"]


class Scope(TypedDict):
    generated: int  # how many mutants the source has, whether or not this run took them
    since: str | None
    shard: list[int] | None  # K and N
    only: bool
    digest: str  # of the code, the tests and the choice of mutants: equal among the shards of one run
    folder: NotRequired[str]  # from the repository's root to the project's, with a closing slash


class Gate(TypedDict):
    fail_under: float | None
    baseline: bool


class Report(TypedDict):
    format: Literal["headcheck.generated"]
    version: int
    passed: bool
    score: float
    problems: list[str]  # why it did not pass
    gate: Gate
    scope: Scope
    reused: int  # verdicts taken from earlier runs
    stale: list[Stale]
    mutants: list[Entry]
    tests: list[TestEntry]
    sources: dict[str, str]


def is_killed(entry: Entry) -> bool:
    return entry["status"] in ("killed", "timeout")


def is_alive(entry: Entry) -> bool:
    return entry["status"] in ("survived", "uncovered", "error")


def new_survivors(report: Report) -> list[Entry]:
    return [entry for entry in report["mutants"] if is_alive(entry) and not entry["accepted"]]


def place(entry: Entry) -> str:
    return f"{entry['file']}:{entry['location']['start']['line']}"


def outcome(entry: Entry) -> str:
    """The status, with kills told apart by what made them."""
    if entry["status"] == "killed":
        return "killed by a crash" if entry["crash"] else "killed by an assertion"
    return "timed out" if entry["status"] == "timeout" else entry["status"]


def tally(report: Report) -> dict[str, int]:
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
    """Rounded down, so that a score under a threshold never reads as meeting it."""
    return f"{int(score * 1000 + 1e-9) / 10:g}%"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def explanation(entry: Entry, tests: int = 5) -> list[str]:
    """What a reader needs beside the diff, a sentence to a line."""
    return [line.replace("\n", "\\n") for line in _sentences(entry, tests)]


def _sentences(entry: Entry, tests: int) -> list[str]:
    if is_killed(entry):
        by = f" in {entry['killed_by']}" if entry["killed_by"] else ""
        return [outcome(entry).capitalize() + by + (f": {entry['reason']}" if entry["reason"] else "")]
    lines = []
    if entry["reason"]:
        label = "Listed as equivalent" if entry["status"] == "equivalent" else "No verdict"
        lines.append(f"{label}: {entry['reason']}")
    if entry["kind"]:
        lines.append(f"{KINDS[entry['kind']]}: {entry['evidence']}")
    if written := entry.get("written"):
        why = written["reason"]
        lines.append(f"No test written: {UNWRITTEN[why]}" if why else f"Test written: {written['test']}")
    if reached := entry["reached_by"]:
        more = f" and {len(reached) - tests} more" if len(reached) > tests else ""
        lines.append(f"Reached by {', '.join(reached[:tests])}{more}")
    elif entry["status"] in ("survived", "uncovered"):
        lines.append(
            "No test reaches it" if entry["status"] == "uncovered" else "The whole suite passes with it"
        )
    return lines


def left_out(report: Report) -> list[TestEntry]:
    """The tests that failed or were flaky on the unchanged code. Skipped ones are no news."""
    return [t for t in report["tests"] if not t["valid"] and not (t["reason"] or "").startswith("skipped")]
