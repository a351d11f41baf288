"""From the verdicts on generated mutants to pass or fail."""

import copy
import json
from pathlib import Path

import pytest

from headcheck.gate.judging import gate
from headcheck.gate.reporting.report import read_report
from headcheck.support.errors import UsageError


def entry(name, status, line=1, **fields):
    place = {"start": {"line": line, "column": 1}, "end": {"line": line, "column": 2}}
    words = dict.fromkeys(("reason", "operator", "function", "replacement", "diff", "evidence"), "")
    rest = {"killed_by": None, "crash": False, "accepted": False, "reached_by": [], "kind": None}
    return {"id": name, "status": status, "file": "m.py", "location": place} | words | rest | fields


def report(*statuses, fail_under=None, baseline=False, shard=None, valid=True, **fields):
    return {
        "format": "headcheck.generated",
        "version": 1,
        "passed": False,
        "score": 0.0,
        "problems": [],
        "gate": {"fail_under": fail_under, "baseline": baseline},
        "scope": {"generated": 9, "since": None, "shard": shard, "only": False, "digest": "d"},
        "reused": 1,
        "stale": [],
        "mutants": [entry(f"m{n}", status, n + 1) for n, status in enumerate(statuses)],
        "tests": [{"id": "t", "valid": valid, "reason": None if valid else "flaky"}],
        "sources": {"m.py": ""},
    } | fields


PASSING = {"id": "t", "valid": True, "reason": None}
BROKEN = {"id": "t.py", "valid": False, "reason": "", "cause": "unloadable"}
ALLOWING = {"fail_under": None, "baseline": False, "allow_import_errors": True}
LINE = {"file": "m.py", "line": 1, "code": "pass"}
CUT_SHORT = {"partial": True, "not_run": 3}


def stale(*lists):
    return [{"id": "x", "list": name, "reason": "gone"} for name in lists]


@pytest.mark.parametrize(
    ("given", "score", "problems"),
    [
        (report(valid=False), 1, ["no test passes on the unchanged code"]),
        (report(tests=[]), 1, []),
        (report(tests=[PASSING, BROKEN], fail_under=0), 1, ["1 test file cannot be imported"]),
        (report(tests=[PASSING, BROKEN], gate=ALLOWING), 1, []),
        (report(untested=[LINE], fail_under=0), 1, ["1 changed line that no test runs"]),
        (report(scope=report()["scope"] | CUT_SHORT), 1, ["the time budget ran out with 3 mutants not run"]),
        (report("killed", "timeout", "equivalent"), 1, []),
        (report("killed", "uncovered"), 0.5, ["1 survivor"]),
        (report("killed", "survived", fail_under=0.5), 0.5, []),
        (report("killed", "survived", fail_under=0.5 + 1e-12), 0.5, []),
        (report("killed", "survived", fail_under=0.501), 0.5, ["the score of 50% is under 50.1%"]),
        (report("survived", fail_under=0.5, shard=[1, 2]), 0, []),
        (report("killed", "survived", fail_under=0.5, baseline=True), 0.5, ["1 new survivor"]),
        (report("killed", "error", fail_under=0.5), 0.5, ["1 mutant without a verdict"]),
        (report("uncovered", fail_under=0, valid=False), 0, ["no test passes on the unchanged code"]),
        (report(stale=stale("baseline", "baseline", "equivalents")), 1, ["1 stale equivalent"]),
    ],
)
def test_the_gate(given, score, problems):
    judged = gate.judge(given)
    del judged["assertion_score"]
    assert judged == given | {"score": score, "problems": problems, "passed": not problems}


def test_only_failed_checks_count_in_the_assertion_score():
    found = report("killed", "killed", "timeout", "survived", "equivalent")
    found["mutants"][0]["crash"] = True
    assert gate.judge(found)["assertion_score"] == 0.25


def test_the_lists_excuse_survivors_and_go_stale():
    found = report("survived", "uncovered", "survived", "killed", "timeout")
    equivalents = {"m0": "why", "m3": "wrong", "old": "gone", "elsewhere": "not run"}
    gate.apply_lists(found, equivalents, ["m1", "m4"], lambda name: name == "old")
    assert [(e["status"], e["reason"], e["accepted"]) for e in found["mutants"][:4]] == [
        ("equivalent", "why", False),
        ("uncovered", "", True),
        ("survived", "", False),
        ("killed", "", False),
    ]
    assert found["stale"] == [
        {"id": "m3", "list": "equivalents", "reason": "killed"},
        {"id": "old", "list": "equivalents", "reason": "gone"},
        {"id": "m4", "list": "baseline", "reason": "killed"},
    ]


def merged(*reports):
    return gate.merge([(Path(f"{n}.json"), found) for n, found in enumerate(reports)])


def test_shards_merge_in_the_order_of_the_source():
    places = [("a", "a.py", 9, ""), ("b", "m.py", 1, "z"), ("c", "m.py", 2, "x"), ("d", "m.py", 2, "y")]
    a, b, c, d = (entry(n, "survived", line, file=file, replacement=text) for n, file, line, text in places)
    first = report(shard=[2, 2], mutants=[d, a], stale=stale("baseline"), sources={"a.py": "a"})
    second = report(shard=[1, 2], mutants=[c, b], stale=stale("baseline", "equivalents"), score=1.0)
    sources, both = {"a.py": "a", "m.py": ""}, stale("baseline", "equivalents")
    whole = report(mutants=[a, b, c, d], reused=2, stale=both, sources=sources, untested=[])
    whole["scope"] |= {"partial": False, "not_run": 0}
    assert merged(first, second) == whole


def test_a_merge_keeps_what_any_shard_left_undone():
    cut = [report(scope=report(shard=[k, 3])["scope"] | CUT_SHORT, untested=[LINE] * (k - 2)) for k in (2, 3)]
    whole = merged(report(shard=[1, 3]), *cut)
    assert (whole["scope"]["partial"], whole["scope"]["not_run"], whole["untested"]) == (True, 6, [LINE])


@pytest.mark.parametrize("order", [1, -1])
def test_a_kill_by_a_test_that_another_shard_found_flaky_is_no_verdict(order):
    kills = [entry("a", "killed", killed_by="t", crash=True), entry("b", "killed", 2, killed_by="file.py")]
    shards = [report(shard=[1, 2], mutants=kills), report(shard=[2, 2], valid=False)][::order]
    before = copy.deepcopy(shards)
    expected = entry("a", "error", reason="another shard left out its killer t: flaky")
    assert merged(*shards)["mutants"] == [expected, kills[1]] and shards == before
    assert merged(report(shard=[1, 1], mutants=kills))["mutants"] == kills


ONE = report(shard=[1, 2])


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([report()], "0.json: not the report of a shard"),
        ([ONE], "shard 2/2$"),
        ([report(shard=[2, 2])], "shard 1/2$"),
        ([ONE, ONE], "0.json and 1.json are both shard 1/2"),
        ([ONE, report(shard=[2, 3])], "different code"),
        ([ONE, report(shard=[2, 2], fail_under=0.5)], "different code"),
        ([ONE, report(scope=ONE["scope"] | {"shard": [2, 2], "digest": "e"})], "different code"),
    ],
)
def test_a_merge_refuses_missing_repeated_and_foreign_shards(shards, message):
    with pytest.raises(UsageError, match=message):
        merged(*shards)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cut short"),
        ("[]", "not a --json report"),
        ('{"format": "other"}', "not a --json report"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps(report(extra=json.loads("[" * 600 + "]" * 600))), "nested too deeply"),
        (json.dumps(report(shard=[3, 2])), "no shard 3/2"),
        (json.dumps(report("killed", tests=[])), "the tests are missing"),
        (json.dumps(report(reused="many")), "reused"),
        (json.dumps(report("killed", sources={})), "the source of m.py is missing"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_report_is_refused(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(UsageError, match=rf"r\.json.*{message}"):
        read_report(tmp_path / "r.json")


def test_a_report_reads_back_up_to_the_limit(tmp_path):
    (path := tmp_path / "r.json").write_text(json.dumps(report("killed")))
    assert read_report(path) == report("killed")
    with path.open("ab") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(UsageError, match="256 MiB"):
        read_report(path)
