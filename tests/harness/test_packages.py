"""References, decoys and submissions that are packages or several modules."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headcheck import api
from headcheck.course.assignment import load_assignment
from headcheck.course.stubs import stub_files
from headcheck.support.errors import UsageError

RETRIEVAL = Path(__file__).parents[2] / "examples" / "retrieval"
MUTANT = 'title = "t"\n[[edits]]\nold = "{}"\nnew = "{}"\n'
SHAPES = {
    "assignment.toml": """
        module = "shapes"
        reference = "solution/shapes"
        properties = "tests"
        mutants = "mutants"
        decoys = "decoys"
        [imports]
        allowed = ["stdlib"]
    """,
    "solution/shapes/__init__.py": "from .area import area\nfrom .sides import *",
    "solution/shapes/area.py": """
        def area(w, h):
            from ._maths import _times
            return _times(w, h)
    """,
    "solution/shapes/_maths.py": "def _times(a, b): return a * b",
    "solution/shapes/sides.py": "import utils\ndef perimeter(w, h): return utils.twice(w + h)",
    "solution/utils.py": "def twice(x): return 2 * x",
    "decoys/flat.py": "def area(w, h): return h * w\ndef perimeter(w, h): return w + h + w + h",
    "decoys/nested/shapes/__init__.py": "from .all import area, perimeter",
    "decoys/nested/shapes/all.py": "area = lambda w, h: w * h\nperimeter = lambda w, h: 2 * w + 2 * h",
    "mutants/sum.toml": MUTANT.format("a * b", "a + b"),
    "mutants/thrice.toml": MUTANT.format("2 * x", "3 * x"),
    "tests/utils.py": "SIDES = 2, 3",
    "tests/test_shapes.py": """
        import shapes, utils
        from shapes.sides import perimeter
        def test_area(): assert shapes.area(*utils.SIDES) == 6
        def test_perimeter(): assert perimeter(*utils.SIDES) == 10
    """,
}
TESTS = "import shapes\ndef test_both(): assert (shapes.area(1, 3), shapes.perimeter(1, 3)) == (3, 8)"
AREA, PERIMETER = "def area(w, h): return w * h\n", "def perimeter(w, h): return 2 * (w + h)\n"


@pytest.fixture
def shapes(folder):
    return folder(SHAPES)


def test_the_example_is_sound_and_has_no_warning():
    report = api.assignment(RETRIEVAL)
    assert [(check["faults"], check["warnings"]) for check in report.checks] == [([], [])] * 6


@pytest.mark.parametrize(
    "files",
    [
        {"shapes.py": AREA + PERIMETER, "test_it.py": TESTS},
        {  # a helper with the name of the reference's, and of the model suite's
            "shapes.py": AREA
            + "def perimeter(w, h):\n    from utils import double\n    return double(w + h)",
            "utils.py": "def double(x): return x + x",
            "test_it.py": f"from utils import double\n{TESTS}",
        },
        {  # its own layout, with the tests inside it
            "shapes/__init__.py": "from .mine import area, perimeter",
            "shapes/mine.py": AREA + PERIMETER,
            "shapes/tests/__init__.py": "",
            "shapes/tests/test_it.py": TESTS.replace("import shapes", "from .. import mine as shapes"),
        },
        {
            "src/__init__.py": "",
            "src/shapes/__init__.py": "from .area import area\nfrom .sides import perimeter",
            "src/shapes/area.py": AREA,
            "src/shapes/sides.py": PERIMETER,
            "test_it.py": TESTS.replace("import shapes", "from src import shapes"),
        },
    ],
    ids=["one file", "same helper name", "tests inside", "src"],
)
def test_any_layout_earns_everything(check, shapes, files):
    report = check(files, load_assignment(shapes))
    assert (report["verify"]["score"], report["mutate"]["score"]) == (1, 1), report
    assert [test["status"] for test in report["own_code"]] == ["passed"]


def test_tests_see_only_the_public_names_of_every_module(grade, shapes):
    tests = """
        import sys, pytest, shapes, shapes.sides
        def test_public(): assert shapes.sides.perimeter(1, 1) == 4 and shapes.area(2, 3) == 6
        def test_private(): assert not hasattr(sys.modules["shapes._maths"], "_times")
        def test_imported(): assert not hasattr(shapes.sides, "utils")
        def test_code(): assert not hasattr(shapes.sides.perimeter, "__code__")
        def test_helper():
            with pytest.raises(ImportError): import utils
    """
    report = grade({"test_it.py": tests}, assignment=load_assignment(shapes))
    assert (report.dropped, report.killed) == ({}, {"sum", "thrice"})


def test_modules_side_by_side_are_all_under_test(check, folder):
    course = folder(
        {
            "assignment.toml": 'module = "a"\nreference = "solution"\nproperties = "tests"\nmutants = "m"',
            "solution/a.py": "def one(): return 1",
            "solution/b.py": "import a\ndef two(): return a.one() * 2",
            "m/b.toml": MUTANT.format("* 2", "* 3"),
            "tests/test_ab.py": "import a, b\ndef test_two(): assert b.two() == 2",
        }
    )
    work = {"a.py": "def one(): return 1", "test_b.py": "import b\ndef test_mine(): assert b.two() == 2"}
    report = check(work | {"b.py": "def two(): return 5"}, load_assignment(course))
    assert (report["verify"]["score"], report["mutate"]["score"]) == (0, 1)
    assert check(work | {"b.py": "def two(): return 2"}, load_assignment(course))["passed"]


def test_stubs_have_the_public_modules_and_no_private_one(shapes):
    assignment = load_assignment(shapes)
    files = stub_files(assignment.files, assignment.public_modules)
    assert sorted(files) == ["shapes/__init__.py", "shapes/area.py", "shapes/sides.py"]
    assert assignment.public == ("area", "perimeter")
    assert not any(word in "".join(files.values()) for word in ("_times", "utils"))


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        (
            'old = "(w, h):"\nnew = "(h, w):"',
            "2 times, not once; say which with `file`: shapes/area.py, shapes/sides.py",
        ),
        ('file = "gone.py"\nold = "a"\nnew = "b"', "the reference has no file 'gone.py'"),
        *(
            (f'file = "{name}"\nold = "(w, h):"\nnew = "(h, w):"', None)
            for name in ("area.py", "solution/shapes/area.py")
        ),
    ],
)
def test_an_edit_names_its_file_where_it_is_not_unique(shapes, edits, said):
    (shapes / "mutants" / "a.toml").write_text(f'title = "t"\n[[edits]]\n{edits}')
    if said is None:
        assert load_assignment(shapes).mutants[0].module == "shapes.area"
        return
    with pytest.raises(UsageError, match=said):
        load_assignment(shapes)


def test_a_mutant_may_change_two_files(grade, shapes):
    edits = '[[edits]]\nold = "a * b"\nnew = "a * b + 0"\n[[edits]]\nold = "twice(w + h)"\nnew = "twice(w)"'
    (shapes / "mutants" / "both.toml").write_text(f'title = "t"\n{edits}')
    tests = "import shapes\ndef test_it(): assert shapes.perimeter(0, 1) > 0"
    assert grade({"test_it.py": tests}, assignment=load_assignment(shapes)).killed == {"both"}


def test_generated_mutants_come_from_every_file(shapes):
    files = {mutant["file"] for mutant in api.list_mutants(assignment=shapes)["mutants"]}
    assert files == {"shapes/_maths.py", "shapes/area.py", "shapes/sides.py", "utils.py"}


def test_diff_compares_file_by_file(tmp_path):
    shutil.copytree(RETRIEVAL / "solution", tmp_path / "work")
    (tmp_path / "assignment.toml").write_text(f"extends = {str(RETRIEVAL)!r}\n[points]\ntests = 0")
    text = tmp_path / "work" / "retrieval" / "text.py"
    text.write_text(f"{text.read_text()}# mine\n")
    lines = api.diff(tmp_path / "work", assignment=tmp_path).diff.splitlines()
    assert [line for line in lines if line[0] in "+-"][1:] == [
        "+++ the reference's retrieval/text.py",
        "-# mine",
    ]


@pytest.mark.parametrize(("choice", "code"), [("reference", 0), ("thrice", 1)])
def test_plain_pytest_runs_a_variant_of_a_package(shapes, choice, code):
    options = ["-p", "no:benchmark", f"--headcheck-assignment={shapes}", f"--headcheck-impl={choice}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=shapes / "tests", capture_output=True
    )
    assert done.returncode == code, done.stdout.decode()
