"""What must hold for every project. Each raises AssertionError with the mutants on which it does not."""

from .lab import verdicts

QUICK = ("--no-explain", "--jobs", 1)


def same(found, expected, claim):
    wrong = {id: (found.get(id), expected.get(id)) for id in found | expected}
    wrong = {id: pair for id, pair in wrong.items() if pair[0] != pair[1]}
    assert not wrong, f"{claim}: (killed here, killed there) = {wrong}"


def statuses(report):
    return {entry["id"]: entry["status"] for entry in report["mutants"]}


def matches_pytest(lab, report):
    """Each verdict on the project that is on disk is plain pytest's, with the mutant written in."""
    assert report["mutants"] and "ours" not in [test.get("cause") for test in report["tests"]]
    same(verdicts(report), lab.plain_verdicts(report), "headcheck differs from plain pytest")


def agrees_with_pytest(lab, project):
    """The same for a new project, with an empty cache. Returns the report, and leaves the cache filled."""
    lab.start(project)
    report = lab.gate(*QUICK)
    matches_pytest(lab, report)
    return report


def quick_kills_are_exact(lab, report):
    """`--quick` may miss a kill, but makes none of its own."""
    exact, quick = verdicts(report), verdicts(lab.gate(*QUICK, "--no-cache", "--quick"))
    same({id: exact[id] and killed for id, killed in quick.items()}, quick, "--quick has a false kill")


def cache_changes_nothing(lab, edited):
    """After an edit to the project that was last run, a cached run equals the fresh one that is returned."""
    lab.edit(edited)
    cached, fresh = lab.gate(*QUICK), lab.gate(*QUICK, "--no-cache")
    same(statuses(cached), statuses(fresh), "a cached run differs from a fresh one")
    reasons = {(entry["id"], entry["killed_by"]): entry["reason"] for entry in fresh["mutants"]}
    for entry in cached["mutants"]:  # with the same killer, the line that failed is the same
        place = entry["reason"].rpartition("(")[2]
        assert reasons.get((entry["id"], entry["killed_by"]), place).endswith(place)
    assert cached["passed"] == fresh["passed"]
    assert [test["valid"] for test in cached["tests"]] == [test["valid"] for test in fresh["tests"]]
    return fresh


def division_changes_nothing(lab, report, way):
    """`way` is "jobs", "shards", or the address of a Dask scheduler."""
    runs = {
        "jobs": [("--jobs", 3)],
        "shards": [("--jobs", 1, "--shard", f"{shard}/2") for shard in (1, 2)],
    }.get(way, [("--scheduler", way)])
    found = {}
    for flags in runs:
        found |= statuses(lab.gate("--no-explain", "--no-cache", *flags))
    same(found, statuses(report), f"dividing the work ({way}) changes verdicts")
