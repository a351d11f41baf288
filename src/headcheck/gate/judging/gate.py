"""Decide whether a run passes, from its verdicts, the two lists and the threshold; and merge shards."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from headcheck.gate.reporting.report import (
    Entry,
    GateDocument,
    ListName,
    Stale,
    TestEntry,
    is_alive,
    is_asserted,
    is_killed,
    new_survivors,
    percent,
    unloadable,
)
from headcheck.support.errors import UsageError
from headcheck.support.reporting.blocks import plural


def apply_lists(
    report: GateDocument,
    equivalents: Mapping[str, str],
    accepted: Collection[str],
    is_gone: Callable[[str], bool],
) -> None:
    """Mark what the two lists name, and note each entry that no longer holds."""
    killed = {entry["id"] for entry in report["mutants"] if is_killed(entry)}
    for entry in filter(is_alive, report["mutants"]):
        if entry["id"] in equivalents:
            entry["status"], entry["reason"] = "equivalent", equivalents[entry["id"]]
        else:
            entry["accepted"] = entry["id"] in accepted
    lists: dict[ListName, Collection[str]] = {"equivalents": equivalents, "baseline": accepted}
    report["stale"] = [
        Stale(id=mutant, list=name, reason="killed" if mutant in killed else "gone")
        for name, listed in lists.items()
        for mutant in listed
        if mutant in killed or is_gone(mutant)
    ]


def _share(entries: Sequence[Entry], counts: Callable[[Entry], bool]) -> float:
    return sum(map(counts, entries)) / len(entries) if entries else 1.0


def _lacking_evidence(report: GateDocument) -> Iterator[str]:
    """What keeps a run from passing, whatever its score."""
    scope = report["scope"]
    if scope.get("partial"):
        yield f"the time budget ran out with {plural(scope['not_run'], 'mutant')} not run"
    if report["tests"] and not any(test["valid"] for test in report["tests"]):
        yield "no test passes on the unchanged code"
    elif broken := unloadable(report):
        yield f"{plural(len(broken), 'test file')} cannot be imported"
    if errors := sum(entry["status"] == "error" for entry in report["mutants"]):
        yield f"{plural(errors, 'mutant')} without a verdict"
    if untested := report.get("untested"):
        yield f"{plural(len(untested), 'changed line')} that no test runs"


def judge(report: GateDocument) -> GateDocument:
    """The report with its scores, `problems` and `passed` filled in."""
    counted = [entry for entry in report["mutants"] if entry["status"] != "equivalent"]
    threshold, problems = report["gate"]["fail_under"], list(_lacking_evidence(report))
    score = _share(counted, is_killed)
    # One shard's score says nothing of the whole, so the threshold waits for the merge.
    if threshold is not None and not report["scope"]["shard"] and score < threshold - 1e-12:
        problems.append(f"the score of {percent(score)} is under {threshold * 100:g}%")
    if (threshold is None or report["gate"]["baseline"]) and (alive := new_survivors(report)):
        problems.append(plural(len(alive), "new survivor" if report["gate"]["baseline"] else "survivor"))
    if stale := sum(entry["list"] == "equivalents" for entry in report["stale"]):
        problems.append(plural(stale, "stale equivalent"))
    return report | {
        "score": score,
        "assertion_score": _share(counted, is_asserted),
        "problems": problems,
        "passed": not problems,
    }


def merge(shards: Sequence[tuple[Path, GateDocument]]) -> GateDocument:
    """The report of the whole run, not yet judged. Refuses a missing, repeated or foreign shard."""
    first_path, first = shards[0]
    numbers: dict[int, Path] = {}
    total = (first["scope"]["shard"] or [0])[-1]
    for path, report in shards:
        if not (shard := report["scope"]["shard"]):
            raise UsageError(f"{path}: not the report of a shard: run with --shard K/N")
        if (report["scope"]["digest"], shard[1], report["gate"]) != (
            first["scope"]["digest"],
            total,
            first["gate"],
        ):
            raise UsageError(f"{path} and {first_path} come from different code, tests or options")
        if shard[0] in numbers:
            raise UsageError(f"{numbers[shard[0]]} and {path} are both shard {shard[0]}/{total}")
        numbers[shard[0]] = path
    if missing := [f"{k}/{total}" for k in range(1, total + 1) if k not in numbers]:
        raise UsageError(f"no report was given for shard {', '.join(missing[:10])}")

    reports = [copy.deepcopy(report) for _, report in shards]
    tests: dict[str, TestEntry] = {}
    for test in (test for report in reports for test in report["tests"]):
        if test["id"] not in tests or not test["valid"]:
            tests[test["id"]] = test
    mutants = [entry for report in reports for entry in report["mutants"]]
    for entry in mutants:
        if (killer := tests.get(entry["killed_by"] or "")) and not killer["valid"]:
            entry["status"], entry["killed_by"], entry["crash"] = "error", None, False
            entry["reason"] = f"another shard left out its killer {killer['id']}: {killer['reason']}"
    mutants.sort(
        key=lambda e: (
            e["file"],
            *e["location"]["start"].values(),
            *e["location"]["end"].values(),
            e["replacement"],
        )
    )
    stale = {(entry["list"], entry["id"]): entry for report in reports for entry in report["stale"]}
    return reports[0] | {
        "scope": first["scope"]
        | {
            "shard": None,
            "partial": any(report["scope"].get("partial") for report in reports),
            "not_run": sum(report["scope"].get("not_run", 0) for report in reports),
        },
        "untested": [line for report in reports for line in report.get("untested", [])],
        "reused": sum(report["reused"] for report in reports),
        "stale": list(stale.values()),
        "mutants": mutants,
        "tests": list(tests.values()),
        "sources": {file: text for report in reports for file, text in report["sources"].items()},
    }
