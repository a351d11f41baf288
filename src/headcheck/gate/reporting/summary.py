"""The sentences that every format of the gate's report shares."""

import re
from collections import Counter, defaultdict

from headcheck.gate.reporting.report import (
    BY_CHANCE,
    Entry,
    GateDocument,
    Stale,
    TestEntry,
    is_asserted,
    is_killed,
    left_out,
    percent,
    place,
    skipped,
    tally,
    unloadable,
)
from headcheck.support.names import listed
from headcheck.support.reporting.blocks import plural

_WHERE = re.compile(r" \([^()]*:\d+\)$")  # the file and line that end a reason


def short_form(entry: Entry) -> str:
    """The mutated code on one line."""
    added = (line[1:] for line in entry["diff"].split("\n") if line.startswith("+"))
    return " ".join(" ".join(added).split())[:120].rstrip() or "(removed)"


def stale_line(stale: Stale) -> str:
    """Why a listed id no longer holds, and what to do."""
    why = "a test now kills it" if stale["reason"] == "killed" else "the code no longer has that mutant"
    return f"{stale['id']} is listed in the {stale['list']}, but {why}: remove it"


def stale_equivalents(report: GateDocument) -> list[str]:
    """A sentence for each stale entry that fails the gate."""
    return [stale_line(stale) for stale in report["stale"] if stale["list"] == "equivalents"]


def stopped_lines(report: GateDocument) -> list[str]:
    """A line for each mutant that no test failed on, and that a limit stopped."""
    stopped = (entry for entry in report["mutants"] if entry.get("limit"))
    return [f"{e['id']}  {place(e)}  {short_form(e)}: {e['killed_by']} {e['reason']}" for e in stopped]


def chance_lines(report: GateDocument) -> list[str]:
    """A line for each kill that other random numbers would not give."""
    lucky = (entry for entry in report["mutants"] if entry.get("by_chance"))
    return [f"{e['id']}  {place(e)}  {short_form(e)}: {e['killed_by']} {BY_CHANCE}" for e in lucky]


def left_out_lines(report: GateDocument) -> list[tuple[str, bool]]:
    """For each reason, one line that names the tests left out for it, and whether they fail the gate."""
    fatal = {test["id"] for test in unloadable(report)}
    groups: dict[tuple[bool, str], list[TestEntry]] = defaultdict(list)
    for test in sorted(left_out(report), key=lambda test: test["id"] not in fatal):
        groups[test["id"] in fatal, _WHERE.sub("", test["reason"] or "")].append(test)
    return [
        (f"{listed((test['id'] for test in tests), 3)}: {tests[0]['reason']}".replace("\n", " "), fails)
        for (fails, _), tests in groups.items()
    ]


def untested_ranges(report: GateDocument) -> list[tuple[str, int, int, str]]:
    """Each run of adjacent untested lines: its file, first and last line, and its first line's code."""
    ranges: list[tuple[str, int, int, str]] = []
    for line in report.get("untested", []):
        if ranges and (ranges[-1][0], ranges[-1][2] + 1) == (line["file"], line["line"]):
            ranges[-1] = line["file"], ranges[-1][1], line["line"], ranges[-1][3]
        else:
            ranges.append((line["file"], line["line"], line["line"], line["code"]))
    return ranges


def counts(report: GateDocument) -> str:
    """Such as "5 killed by an assertion, 2 survived"."""
    return ", ".join(f"{count:,} {name}" for name, count in tally(report).items())


def interruption(report: GateDocument, resumes: bool) -> str:
    """What had been done when the user stopped a run."""
    done = len(report["mutants"])
    said = f"stopped after {done:,} of {plural(done + report['scope'].get('not_run', 0), 'mutant')}"
    if not done:
        return said
    said += f": {counts(report)}"
    return f"{said}. The same command goes on from there" if resumes else said


def verdict(report: GateDocument) -> str:
    """Passed or failed, with the reasons and the score."""
    counted = [entry for entry in report["mutants"] if entry["status"] != "equivalent"]
    killed = sum(map(is_killed, counted))
    score = f"{killed:,} of {plural(len(counted), 'mutant')} killed ({percent(report['score'])})"
    asserted = sum(map(is_asserted, counted))
    score += f", {asserted:,} by an assertion ({percent(report.get('assertion_score', 0))})"
    score = score if counted else "no mutant to run"
    if report["scope"].get("partial") and not counted:
        score = "no mutant has a verdict"
    if report["passed"]:
        return f"Passed: {score}"
    return f"Failed: {'; '.join(report['problems'])}. {score.capitalize()}"


def notes(report: GateDocument) -> list[str]:
    """How far the run went, and what it took from the baseline and the cache."""
    scope, found = report["scope"], []
    part = f"{len(report['mutants']):,} of {plural(scope['generated'], 'mutant')}"
    if scope["shard"]:
        found.append(f"Shard {scope['shard'][0]}/{scope['shard'][1]} has {part}; --merge judges the whole")
    elif scope["since"]:
        found.append(f"Changes since {scope['since']} touch {part}")
    if accepted := sum(entry["accepted"] for entry in report["mutants"]):
        found.append(f"The baseline accepts {plural(accepted, 'survivor')}")
    if outdated := sum(stale["list"] == "baseline" for stale in report["stale"]):
        found.append(f"--update-baseline would remove {plural(outdated, 'mutant')}, now killed or gone")
    if written := [entry["written"]["test"] for entry in report["mutants"] if "written" in entry]:
        tests = [test for test in written if test]
        files = ", ".join(dict.fromkeys(test.rpartition("::")[0] for test in tests))
        served = f"{len(tests):,} of {plural(len(written), 'survivor')}"
        wrote = f"Wrote {plural(len(set(tests)), 'test')} for {served}"
        found.append(f"{wrote}: {files}" if files else wrote)
    if quick := sum(entry.get("quick", False) for entry in report["mutants"] if not is_killed(entry)):
        found.append(f"--quick gave {plural(quick, 'survivor')} only the tests that reach them")
    if unrun := skipped(report):
        reasons = Counter((test["reason"] or "")[:200].replace("\n", " ") for test in unrun)
        reason, count = reasons.most_common(1)[0]
        if len(reasons) > 1:
            reason = f"skipped, of which {count:,} {reason}"
        found.append(f"{plural(len(unrun), 'test')} {reason}")
    if idle := [test["id"] for test in report["tests"] if test.get("adds_kill") is False]:
        found.append(f"Tests that add no kill: {listed(idle, 10)}")
    if unloadable(report):
        found.append("--allow-import-errors judges the run without the files that cannot be imported")
    if report["reused"]:
        found.append(f"{plural(report['reused'], 'verdict')} reused from earlier runs")
    return found
