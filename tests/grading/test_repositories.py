"""Repositories as they stand: three styles of course, each handed in in ten ways, beside plain pytest.

The styles are those of Stanford's CS336 (adapters and snapshots), Cornell's MiniTorch (a package that is
half given, with markers and Hypothesis) and CMU's Needle (folders that the tests put on the path).
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from headcheck import api, sandbox
from headcheck.course.assignment import load_assignment
from headcheck.course.packing import pack
from headcheck.support.trees import walk

EXAMPLE = Path(__file__).parents[2] / "examples" / "repository"
ADAPTERS = {
    path.relative_to(EXAMPLE / "course").as_posix(): path.read_text() for path in walk(EXAMPLE / "course")
}
ADAPTERS["basics/__init__.py"] = "import importlib.metadata\nVERSION = importlib.metadata.version('basics')\n"
HALF_GIVEN = {
    "setup.cfg": "[tool:pytest]\nmarkers = task1\n",
    "mini/__init__.py": "from .given import twice\nfrom .operators import *\n",
    "mini/given.py": "from . import operators\ndef twice(x): return operators.add(x, x)\n",
    "mini/operators.py": "def add(a, b):\n    return a + b\ndef relu(x):\n    return max(x, 0)\n",
    "tests/__init__.py": "",
    "tests/strategies.py": "from hypothesis.strategies import integers\nsmall = integers(-9, 9)\n",
    "tests/test_operators.py": """\
import pytest
from hypothesis import example, given
import mini
from mini.operators import relu
from .strategies import small

@pytest.mark.task1
@given(small)
@example(-1)
def test_relu(x): assert relu(x) == (x if x > 0 else 0)
@pytest.mark.parametrize("x", [1, 2])
def test_twice(x): assert mini.twice(x) == 2 * x
""",
}
ON_THE_PATH = {
    "python/thread/__init__.py": "from .ops import scale\n",
    "python/thread/ops.py": "def scale(xs, by):\n    return [x * by for x in xs]\n",
    "apps/reading.py": "import thread\ndef load(path): return thread.scale(open(path, 'rb').read(3), 2)",
    "data/images.bin": "\1" * 5_000_000,
    "tests/hw1/test_hw.py": """\
import sys
sys.path.append("./python")
sys.path.append("./apps")
from reading import *
import thread

def test_scale(): assert thread.scale([1, 2], 3) == [3, 6]
def test_load(): assert load("data/images.bin") == [2, 2, 2]
def test_size(): assert len(open("data/images.bin").read()) > len(load("data/images.bin")) == 3
""",
}
# The files, the student's among them, the one to edit, a line of it, and a wrong line for it.
STYLES = {
    "adapters": (
        ADAPTERS,
        ["tests/adapters.py", "basics"],
        "basics/layers.py",
        "top = max(scores)",
        "top = 0",
    ),
    "half given": (HALF_GIVEN, ["mini/operators.py"], "mini/operators.py", "return max(x, 0)", "return x"),
    "on the path": (
        ON_THE_PATH,
        ["python/thread", "apps/reading.py"],
        "python/thread/ops.py",
        "return [x * by for x in xs]",
        "return [x + by for x in xs]",
    ),
}


def ten_ways(files, student_files, file, right, wrong):
    """Each submission's files, and whether plain pytest can give it a grade."""
    faulty = files | {file: files[file].replace(right, wrong)}
    theirs = {path: text for path, text in faulty.items() if path.startswith(tuple(student_files))}
    tests = [path for path in files if path.startswith("tests/") and path not in student_files]
    emptied = {path: re.sub(r"\bassert ", "assert 1 or ", files[path]).replace("13", "14") for path in tests}
    hook = "def pytest_collection_modifyitems(items): items.clear()"
    litter = {
        "runs/a/model.pt": "0" * 9_000_000,
        "data.zip": "",
        "scripts/train.py": "1 / 0",
        "docs/a.md": "",
    }
    return {
        "whole": (files, True),
        "one fault": (faulty, True),
        "edited tests": (faulty | emptied | {"conftest.py": hook}, True),
        "only their files": (theirs, True),
        "wrapped and littered": ({f"hw1-main/{p}": text for p, text in (files | litter).items()}, True),
        "saved on Windows": (files | {file: "\ufeff" + files[file].replace("\n", "\r\n")}, True),
        "not written": (files | {file: files[file].replace(right, "raise NotImplementedError")}, True),
        "a file is missing": ({path: text for path, text in files.items() if path != file}, False),
        "imports inside": (files | {file: files[file].replace(right, f"import not_there; {right}")}, False),
        "syntax error": (files | {file: files[file] + "def ("}, False),
    }


def share_by_plain_pytest(course, student_files, work, lay_out):
    own = {p.removeprefix("hw1-main/"): text for p, text in work.items()}
    files = {path: text for path, text in course.items() if not path.startswith(tuple(student_files))}
    files |= {path: text for path, text in own.items() if path.startswith(tuple(student_files))}
    folder = lay_out(files | {"basics-1.0.dist-info/METADATA": "Name: basics\nVersion: 1.0\n"}, "plain")
    command = [sys.executable, "-B", "-m", "pytest", "-q", "tests"]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True).stdout
    shutil.rmtree(folder)
    counts = {word: int(count) for count, word in re.findall(r"(\d+) (passed|failed)", said.splitlines()[-1])}
    return round(100 * counts.get("passed", 0) / sum(counts.values()), 2)


@pytest.mark.parametrize(
    "style", ["on the path", *(pytest.param(s, marks=pytest.mark.full) for s in [*STYLES][:2])]
)
def test_every_grade_is_plain_pytests_or_is_left_with_its_cause(style, lay_out, tmp_path, monkeypatch):
    files, student_files, *edit = STYLES[style]
    ways = ten_ways(files, student_files, *edit)
    settings = f'student_files = {json.dumps(student_files)}\nreference = "."\nproperties = "tests"\n'
    work = {f"class/{way}/{path}": text for way, (theirs, _) in ways.items() for path, text in theirs.items()}
    course = lay_out(files | work | {"assignment.toml": settings}, "course")  # the class is inside it
    # As after `pip install -e`, the instructor's solution can be imported from anywhere.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(course / each) for each in (".", "python", "apps")))
    report = api.grade(course / "class", course / "grades", assignment=course, allow_uncontained=True)
    monkeypatch.delenv("PYTHONPATH")
    for student in report.students:
        theirs, gradable = ways[student["submission"]]
        if gradable:
            assert student["points"] == share_by_plain_pytest(files, student_files, theirs, lay_out), student
        else:
            assert student["points"] is None and re.search("Error|There is no", student["problem"]), student
    assert len(report.students) == 10
    assert not any(path.startswith(("class", "grades")) for path in load_assignment(course).suite.files)


@pytest.mark.parametrize(
    "style", [*STYLES][:1] + [pytest.param(s, marks=pytest.mark.full) for s in [*STYLES][1:]]
)
def test_a_draft_recognises_a_repository_and_is_sound(style, lay_out, tmp_path):
    files, student_files, *_ = STYLES[style]
    course = lay_out(files, "course")
    report = api.draft(course, course / "tests", out=course, mutants=2)
    assert sorted(report.student_files) == sorted(["mini"] if style == "half given" else student_files)
    assert report.mutants and len(str(report).splitlines()) < 15
    assert " sees " in tomllib.loads((course / "mutants" / "m01.toml").read_text())["symptom"]
    assert (checked := api.assignment(course)), str(checked)


def test_a_draft_falls_back_on_a_repository_and_needs_no_mutants(lay_out):
    test = "from calc import double\ndef test_double(): assert double(3) == int(open('tests/six').read())"
    course = lay_out({"calc.py": "def double(x): return 2 * x", "tests/test_calc.py": test, "tests/six": "6"})
    report = api.draft(course / "calc.py", course / "tests", out=course, mutants=0)
    assert (report.student_files, report.mutants) == (["calc.py"], [])
    assert api.check(course, assignment=course).points["earned"] == 10


def test_a_kit_holds_no_answer_and_checks_a_students_own_layout(tmp_path):
    course = shutil.copytree(EXAMPLE, tmp_path / "example")
    (course / "course" / "old_solution.py").write_text("top = max(scores)")
    api.kit(tmp_path / "kit", assignment=course)
    assert not any("top = max" in path.read_text() for path in walk(tmp_path / "kit"))
    api.start(work := tmp_path / "work", assignment=tmp_path / "kit")
    assert api.check(work, assignment=tmp_path / "kit").verify["untouched"]
    shutil.copy(course / "course/basics/layers.py", work / "basics/mine.py")
    (work / "tests/adapters.py").write_text(
        ADAPTERS["tests/adapters.py"].replace("import layers", "import mine as layers")
    )
    assert api.check(work, assignment=tmp_path / "kit").points["earned"] == 100


def test_no_run_has_a_spare_copy_of_the_solution(tmp_path):
    course = shutil.copytree(EXAMPLE, tmp_path / "example") / "course"
    for spare in ("layers.py", "tests/layers_v2.py"):
        shutil.copy(course / "basics/layers.py", course / spare)
    (course / "given.py").write_text("def main(): pass")
    files = load_assignment(course.parent).suite.files
    assert "given.py" in files and not any(b"top = max" in data for data in files.values())


OWN_TEST = """
from .adapters import run_rms_norm
def test_mine(): assert run_rms_norm([3.0]) == [1.0]
def test_reading(): assert open("basics/layers.py").read()
"""


def test_only_a_students_own_tests_earn_points_and_what_is_held_out_survives_packing(lay_out):
    settings = (
        f"extends = {json.dumps(str(EXAMPLE))}\n[points]\ntests = 10\n[held_out]\nproperties = 'staff'\n"
    )
    secret = "from .adapters import run_softmax\ndef test_secret(): assert run_softmax([5.0]) == [1.0]"
    course = lay_out({"assignment.toml": settings, "staff/test_secret.py": secret}, "course")
    packed = lay_out(pack(load_assignment(course), "whole"), "packed")
    assert not any("secret" in name for name in pack(load_assignment(course), "public"))
    work = lay_out(ADAPTERS | {"tests/test_copy.py": ADAPTERS["tests/test_layers.py"]}, "work")
    report = api.check(work, assignment=packed)
    assert (report.points["earned"], report.mutate["problem_kind"]) == (100, "handed-back")
    assert report.verify["counted"] == 5 and "secret" not in report.render("json")
    (work / "tests" / "test_mine.py").write_text(OWN_TEST)
    report = api.check(work, assignment=packed)
    assert report.points["tests"] == 5
    assert [test["id"] for test in report.mutate["tests"] if test["valid"]] == [
        "tests/test_mine.py::test_mine"
    ]


def test_a_ban_holds_and_a_known_fault_is_named_in_a_repository(lay_out):
    course = lay_out(
        {"assignment.toml": f"extends = {json.dumps(str(EXAMPLE))}\n[imports]\nbanned = ['math.fsum']"}
    )
    layers = ADAPTERS["basics/layers.py"].replace("sum(weights)", "math.fsum(weights)")
    layers = layers.replace("[x / size", "[(x - sum(row) / len(row)) / size")
    report = api.check(lay_out(ADAPTERS | {"basics/layers.py": layers}, "work"), assignment=course)
    assert "Not allowed: basics/layers.py:7 uses math.fsum" in str(report)
    assert "known fault centred in rms_norm does: the norm subtracts the mean" in str(report)


def test_what_containment_stops_is_left_for_the_instructor(lay_out, tmp_path):
    if not all(protection.on for protection in sandbox.available()):
        pytest.skip("needs containment")
    layers = ADAPTERS["basics/layers.py"].replace("top = ", "__import__('socket').socket(); top = ")
    work = {f"ann/{path}": text for path, text in (ADAPTERS | {"basics/layers.py": layers}).items()}
    (student,) = api.grade(
        lay_out(work | {"ann/conf/a.yaml": "", "ann/docs/a.md": ""}), tmp_path / "out", assignment=EXAMPLE
    ).students
    assert student["points"] is None and "containment stops 3 of the properties" in student["problem"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('student_files = ["."]', "name paths in the repository"),
        ('student_files = ["../x"]', "name paths in the repository"),
        ('student_files = ["nowhere"]', "which is not in"),
        ('student_files = ["pyproject.toml"]', "the tests import none of student_files"),
        ('properties = "."', "properties a folder in it"),
    ],
)
def test_bad_settings_are_refused(lay_out, line, message):
    with pytest.raises(api.UsageError, match=message):
        load_assignment(lay_out({"assignment.toml": f"extends = {json.dumps(str(EXAMPLE))}\n{line}"}))
