"""The sentences that every format of the gate's report shares."""

from headcheck.generated.report import Entry, Report, Stale, is_killed, percent
from headcheck.support.reporting.blocks import plural


def short_form(entry: Entry) -> str:
    """The mutated code on one line."""
    added = (line[1:] for line in entry["diff"].split("\n") if line.startswith("+"))
    return " ".join(" ".join(added).split())[:120].rstrip() or "(removed)"


def stale_line(stale: Stale) -> str:
    """Why a listed id no longer holds, and what to do."""
    why = "a test now kills it" if stale["reason"] == "killed" else "the code no longer has that mutant"
    return f"{stale['id']} is listed in the {stale['list']}, but {why}: remove it"


def stale_equivalents(report: Report) -> list[str]:
    """A sentence for each stale entry that fails the gate."""
    return [stale_line(stale) for stale in report["stale"] if stale["list"] == "equivalents"]


def verdict(report: Report) -> str:
    """Passed or failed, with the reasons and the score."""
    counted = [entry for entry in report["mutants"] if entry["status"] != "equivalent"]
    killed = sum(map(is_killed, counted))
    score = f"{killed:,} of {plural(len(counted), 'mutant')} killed ({percent(report['score'])})"
    score = score if counted else "no mutant to run"
    if report["passed"]:
        return f"Passed: {score}"
    return f"Failed: {'; '.join(report['problems'])}. {score.capitalize()}"


def notes(report: Report) -> list[str]:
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
        found.append(f"Wrote {plural(len(set(tests)), 'test')} for {served}" + f": {files}" * bool(files))
    if report["reused"]:
        found.append(f"{plural(report['reused'], 'verdict')} reused from earlier runs")
    return found
