"""Points by part, held-out properties, banned names, variables, preloading, the kit, and drafting."""

import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from headcheck import api
from headcheck.course.assignment import load_assignment
from headcheck.course.report import CourseReport
from headcheck.engine.preloading import heavy_imports
from headcheck.support.schema import schema

RETRIEVAL = Path(__file__).parents[2] / "examples" / "retrieval"
DECOY = (RETRIEVAL / "decoys" / "by_scanning.py").read_text()
HEAD = 'module = "hw"\nreference = "reference.py"\nproperties = "tests"\n'
REFERENCE = "def least(xs): return min(xs)\ndef double(x): return 2 * x\n"
PROPERTIES = """
import heapq, statistics, pytest
from hw import double, least
def test_least(): assert least([3, 1, 2]) == heapq.nsmallest(1, [3, 1, 2])[0] == sorted([3, 1])[0]
@pytest.mark.parametrize("x", [0, 1, 2, 3])
def test_double(x): assert double(x) == x + x
"""


@pytest.fixture
def course(folder):
    def write(toml="", **files):
        base = {"assignment.toml": HEAD + toml, "reference.py": REFERENCE, "tests/test_hw.py": PROPERTIES}
        return folder(base | files)

    return write


def test_an_assignment_needs_no_mutants(check, course):
    assignment = load_assignment(course())
    assert (assignment.points.tests, assignment.points.implementation) == (0, 100)
    report = check({"hw.py": REFERENCE}, assignment)
    assert report["passed"] and "Mutants" not in str(CourseReport(report))
    assert not check({"notes.txt": ""}, assignment)["passed"]
    with pytest.raises(api.UsageError, match="it has no mutants"):
        api.mutate(assignment=assignment.path)


PARTS = """[points.parts]
l = {points = 30, properties = ["test_least"]}
d = {points = 10, properties = ["*_double"]}"""


def test_a_parametrised_property_counts_once_in_its_part(check, course):
    report = check({"hw.py": REFERENCE.replace("2 * x", "x * x")}, load_assignment(course(PARTS)))
    jsonschema.validate(report, schema("check"))
    assert report["verify"]["score"] == (30 + 10 * 2 / 4) / 40
    assert "d: 0.5 of 1 property, so 5 of 10 points.\nIn all 35 of 40 points." in str(CourseReport(report))


@pytest.mark.parametrize(
    ("toml", "said"),
    [
        (PARTS.rpartition("\n")[0], "test_hw.py::test_double is in no part"),
        (PARTS + '\nx = {points = 1, properties = ["test_x"]}', "points.parts.x matches no scored property"),
        (f"[points]\nimplementation = 50\n{PARTS}", "add up to 40, but points.implementation is 50"),
        ("[points]\ntests = 5", "mutants is missing"),
        ('[imports]\nbanned = ["torch softmax"]', "a dotted name"),
    ],
)
def test_a_mistake_in_the_rules_is_named(course, toml, said):
    with pytest.raises(api.UsageError, match=said):
        load_assignment(course(toml))


def test_a_held_out_property_counts_and_tells_nothing(check):
    faulty = DECOY.replace("    terms = {}\n", "    terms = {}\n    1 / sum(map(len, index.documents))\n")
    report = check({"retrieval.py": faulty}, load_assignment(RETRIEVAL))["verify"]
    assert report["score"] == pytest.approx(1 - 20 / 50 / 5)
    assert "Held out, and so not shown: 1 failing" in str(CourseReport(report))
    assert not any(word in json.dumps(report) for word in ("empty", "edges", "ZeroDivision"))


@pytest.mark.parametrize(
    ("banned", "least", "line"),
    [
        ("heapq.nsmallest", "from heapq import nsmallest as f\ndef least(xs): return f(1, xs)[0]", 2),
        ("heapq", "import heapq\ndef least(xs): return getattr(heapq, 'heapi' + 'fy')(xs) or xs[0]", 2),
        ("heapq.nsmallest", "import functools, heapq\nleast = functools.partial(heapq.nsmallest, 1)", 2),
        ("xml", "def least(xs):\n    from xml.sax import saxutils\n    return saxutils.escape('')", 3),
        ("len", "def least(xs): return min(xs[: len(xs)])", 1),
        ("sorted", "def least(xs): return next(map(sorted, [xs]))[0]", 1),
        ("collections.deque", "import collections\ndef least(xs): return min(collections.deque(xs))", 2),
        ("collections.Counter", "import collections\nclass C(collections.Counter): pass\nleast = C", 2),
        ("collections.Counter", "from collections import Counter as least", 1),
        ("heapq.nsmallest", "import heapq\ndef nsmallest(xs): return min(xs)\nleast = nsmallest", None),
        ("heapq", "import heapq\nleast = min\nassert least([1]) == heapq.nsmallest(1, [1])[0]", None),
        ("sorted", "import statistics\ndef least(xs): return statistics.median_low(xs) - 1", None),
    ],
)
def test_a_banned_name_costs_only_the_part_that_calls_it(check, course, banned, least, line):
    assignment = load_assignment(course(f'[imports]\nbanned = ["{banned}"]'))
    report = check({"hw.py": f"{least}\ndef double(x): return 2 * x"}, assignment)["verify"]
    failed = {found["name"]: found["failure"] for found in report["properties"] if found["failure"]}
    assert failed == ({"test_least": "banned"} if line else {})
    assert not line or f"Not allowed: hw.py:{line} uses {banned}" in str(CourseReport(report))


@pytest.mark.parametrize("name", ["heapq.nsmalest", "list.sort"])
def test_a_name_that_cannot_be_watched_is_no_students_fault(check, course, name):
    with pytest.raises(api.HarnessError, match=f"{name} cannot be watched"):
        check({"hw.py": REFERENCE}, load_assignment(course(f'[imports]\nbanned = ["{name}"]')))


@pytest.mark.full
def test_a_banned_torch_function_is_banned_in_every_spelling(check, folder):
    spellings = [
        "torch.softmax(x, 0)",
        "x.softmax(0)",
        "F.softmax(x, 0)",
        "torch.nn.Softmax(0)(x)",
        "x.exp() / x.exp().sum()",
    ]
    code = "import torch, torch.nn.functional as F\n"
    tests = code + "import hw\nx = torch.ones(2)\n"
    for number, spelling in enumerate(spellings):
        code += f"def f{number}(x): return {spelling}\n"
        tests += f"def test_{number}(): assert hw.f{number}(x).equal(torch.nn.Softmax(0)(x))\n"
    toml = HEAD + '[imports]\nbanned = ["torch.softmax"]'
    assignment = load_assignment(
        folder({"assignment.toml": toml, "reference.py": code, "tests/test_hw.py": tests})
    )
    found = check({"hw.py": code}, assignment)["verify"]["properties"]
    assert [result["failure"] for result in found] == ["banned"] * 4 + [None]


@pytest.mark.full
@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("numpy", "numpy.exp(0.0)"),
        ("numpy", "numpy.linalg.norm([1.0])"),
        ("scipy", "scipy.special.softmax([3.0])[0]"),
        ("torch.nn.functional", "torch.nn.functional.relu(torch.ones(()))"),
        ("torch.optim", "len(torch.optim.SGD([torch.ones(1)]).param_groups)"),
    ],
)
def test_a_banned_library_still_works_as_the_tests_oracle(check, folder, package, call):
    code = f"import {call.removeprefix('len(').partition('(')[0].rpartition('.')[0]}\n"
    tests = f"{code}import hw\ndef test_own(): assert hw.own() == {call}\ndef test_lent(): hw.borrowed()"
    code += f"def own(): return 1\ndef borrowed(): return {call}"
    toml = f'{HEAD}[imports]\nbanned = ["{package}"]'
    assignment = load_assignment(
        folder({"assignment.toml": toml, "reference.py": "", "tests/test_hw.py": tests})
    )
    found = check({"hw.py": code}, assignment)["verify"]["properties"]
    assert [result["failure"] for result in found] == [None, "banned"]


def test_tests_see_only_the_variables_that_are_named(course, monkeypatch):
    tests = (
        "import os\ndef test_it(): assert [*map(os.getenv, ['DATA', 'MODE', 'TOKEN'])] == ['here', 'x', None]"
    )
    path = course('[environment]\npass = ["DATA"]\nset = {MODE = "x"}', **{"tests/test_hw.py": tests})
    monkeypatch.setenv("TOKEN", "secret")
    for value, passed in (("here", True), ("there", False)):
        monkeypatch.setenv("DATA", value)
        assert api.verify(assignment=path).passed is passed


def test_heavy_imports_are_found_without_being_listed():
    found = heavy_imports(["import json, scipy.stats", "def f():\n    from torch import optim"])
    assert found == ("scipy", "scipy.stats", "torch", "torch._dynamo", "torch.optim")


def test_a_kit_checks_code_without_holding_an_answer(tmp_path):
    kit, work = tmp_path / "kit", tmp_path / "work"
    assert api.kit(kit, assignment=RETRIEVAL).server == {"mutants": 7, "properties": 2}
    handed_out = "".join(path.read_text() for path in kit.rglob("*") if path.is_file())
    assert not any(secret in handed_out for secret in ("findall", "setdefault", "empty_index", "[[edits]]"))
    api.start(work, assignment=kit)
    assert api.check(work, assignment=kit).verify["score"] == 0
    (work / "retrieval" / "__init__.py").write_text(DECOY)
    report = api.check(work, assignment=kit)
    assert report and [test["status"] for test in report.own_code] == ["passed"]
    assert "Left to the server: which of 7 mutants your tests kill" in str(report)
    with pytest.raises(api.UsageError, match="new or empty"):
        api.kit(kit, assignment=RETRIEVAL)


def test_a_draft_is_sound_and_shows_the_holes_in_the_tests(course):
    root = course(
        **{"reference.py": REFERENCE.replace("min(xs)", "sorted(xs)[0]") + "def spare(x): return x + 1\n"}
    )
    report = api.draft(root / "reference.py", root / "tests", out=root / "drafted")
    jsonschema.validate(report.to_dict(), schema("draft"))
    assert [mutant["title"].partition(":")[0] for mutant in report.mutants] == ["least", "double"]
    assert {(hole["function"], hole["status"]) for hole in report.holes} == {("spare", "uncovered")}
    settings = tomllib.loads((root / "drafted" / "assignment.toml").read_text())
    assert (settings["module"], [*settings["points"]["parts"]]) == ("hw", ["least", "double"])
    checked = api.assignment(root / "drafted")
    assert checked and "no decoy" in str(checked) and "only 2 graded mutants" in str(checked)
    with pytest.raises(api.UsageError, match="already there"):
        api.draft(root / "reference.py", root / "tests", out=root / "drafted")


def test_nothing_is_drafted_from_tests_that_fail(course):
    root = course(**{"reference.py": REFERENCE.replace("min", "max")})
    with pytest.raises(api.UsageError, match="must pass on it first, but test_least"):
        api.draft(root / "reference.py", root / "tests", out=root / "drafted")
    assert not (root / "drafted").exists()
