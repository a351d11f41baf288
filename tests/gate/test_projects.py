"""Sample projects, from the command line to the verdicts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from headcheck.gate.project.target import project as find_target
from headcheck.gate.settings import scored_options

ROOT = Path(__file__).parents[2]
ADD = "def add(a, b):\n    return a + b\n"
TEST = "def test_add():\n    assert add(2, 3) == 5\n"


def tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_a_src_project_from_end_to_end(project):
    before = tree(project.copy("shop").root)
    found = project.mutants("--source", "src", "--operators", "mutmut")
    assert tree(project.root) == before
    assert project.code == 1 and "9 of 14 mutants killed (64.2%)" in project.out
    assert {line: (e["status"], e["kind"]) for line, e in found.items() if e["status"] != "killed"} == {
        "if total <= 0:": ("survived", "indistinct"),
        "if total < 1:": ("survived", "indistinct"),
        "return total * 4": ("survived", "unnoticed"),
        "return total / 5": ("survived", "unnoticed"),
        "return +total": ("uncovered", None),
    }
    assert "tax(8) returned 32, where the original returned 2.0" in found["return total * 4"]["evidence"]
    assert found["return total * 4"]["reached_by"] == ["tests/test_prices.py::test_tax_is_positive"]
    assert (found["FREE_FROM = 51"]["crash"], found["FREE_FROM = None"]["crash"]) == (False, True)
    assert found["return sum(None)"]["killed_by"] == "tests/test_basket.py::test_total"


@pytest.mark.full
def test_tensor_operators_find_the_untested_mask(project):
    found = project.copy("pooling").mutants("--source", "pooling.py", "--operators", "tensor")
    alive = {entry["operator"] for entry in found.values() if entry["status"] == "survived"}
    assert alive == {"tensor.masked-mean", "tensor.mask-dropped"}


@pytest.mark.full
def test_without_a_source_the_assignment_s_reference_is_mutated(project):
    report = project.report("--assignment", ROOT / "examples" / "intervals")
    assert report["score"] > 0.9 and set(report["sources"]) != set()


LAYOUTS = {
    "flat": ({"pkg/__init__.py": "", "pkg/m.py": ADD}, "pkg", "pkg.m"),
    "src": ({"src/pkg/__init__.py": "", "src/pkg/sub/m.py": ADD}, "src/pkg/sub/m.py", "pkg.sub.m"),
    "file": ({"m.py": ADD, "setup.py": "x = 1"}, ".", "m"),
    "package": ({"lib/pkg/__init__.py": ADD}, "lib", "pkg"),
    "namespace": ({"src/space/pkg/m.py": ADD}, "src", "space.pkg.m"),
    "through src": ({"src/m.py": ADD}, "src", "src.m"),
    "mapped": (
        {
            "code/__init__.py": "",
            "code/m.py": ADD,
            "pyproject.toml": '[tool.setuptools.package-dir]\npkg = "code"',
        },
        "code",
        "pkg.m",
    ),
}


def lay_out(project, layout):
    files, source, module = LAYOUTS[layout]
    project.write({"pyproject.toml": "", "tests/test_m.py": f"from {module} import add\n{TEST}"} | files)
    return source, module


@pytest.mark.parametrize("layout", LAYOUTS)
def test_module_names(project, layout):
    source, module = lay_out(project, layout)
    target = find_target([Path(source)])
    assert [name for name in target.mutated if target.subject.modules[name]] == [module]


@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=() if n == "mapped" else pytest.mark.full) for n in LAYOUTS]
)
def test_each_layout_runs(project, layout):
    assert project.statuses("--source", lay_out(project, layout)[0]) == dict.fromkeys(
        ("return a - b", "return None"), "killed"
    )


@pytest.mark.full
@pytest.mark.parametrize("installed", ["src", "../site-packages"], ids=["editable", "copied"])
def test_an_installed_project_is_mutated_all_the_same(project, installed):
    files = {"pkg/__init__.py": "", "pkg/m.py": ADD}
    project.write({f"{place}/{name}": text for place in ("src", installed) for name, text in files.items()})
    project.write({"pyproject.toml": "", "tests/test_m.py": f"from pkg.m import add\n{TEST}"})
    variables = os.environ | {"PYTHONPATH": str(project.root / installed)}
    command = [sys.executable, "-m", "headcheck", "mutate", "--generated", "--source", "src"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "2 of 2 mutants killed" in done.stdout


@pytest.mark.full
def test_code_that_only_a_subprocess_runs_is_mutated(calc):
    code = "import calc; assert calc.add(2, 3) == 5"
    run = f"subprocess.run([sys.executable, '-c', {code!r}], check=True)"
    test = f"import subprocess, sys\ndef test_add():\n    {run}"
    assert calc.write({"test_add.py": test}).statuses("--only", "calc.add") == {"return a - b": "killed"}


@pytest.mark.full
def test_an_endless_loop_is_a_timeout(calc):
    calc.write({"calc.py": "def add(a, b):\n    while a is b:\n        pass\n    return 5\n"})
    assert calc.statuses("test_add.py")["while a is not b:"] == "timeout"


def test_failing_and_flaky_tests_are_named_and_kill_nothing(calc, tmp_path):
    counter = tmp_path / "runs"
    tests = f"""
        import calc
        def test_wrong():
            assert calc.add(2, 3) == 6
        def test_every_other_time():
            with open({str(counter)!r}, "a") as file:
                file.write("x")
                assert calc.add(2, 3) == 5 and file.tell() % 2
    """
    report = calc.write({"test_add.py": tests}).report("--only", "calc.add")
    assert [entry["status"] for entry in report["mutants"]] == ["uncovered"]
    reasons = {test["id"]: test["reason"] for test in report["tests"] if not test["valid"]}
    assert reasons["test_add.py::test_wrong"].startswith("fails on the reference")
    assert "LEFT OUT  test_add.py::test_every_other_time" in calc.out


@pytest.mark.full
def test_a_test_that_draws_on_the_system_s_entropy_gets_further_runs(calc, tmp_path):
    test = f"""
        import os, calc
        def test():
            os.urandom(1)
            with open({str(tmp_path / "runs")!r}, "a") as file:
                file.write("x")
                assert calc.add(2, 3) == 5 and file.tell() != 6
    """
    report = calc.write({"test_add.py": test}).report("--only", "calc.add")
    assert report["mutants"][0]["killed_by"] is None and "test_add.py::test: flaky" in calc.out


def test_a_suite_with_no_passing_test_fails_whatever_the_threshold(calc):
    report = calc.write({"conftest.py": "import missing_package"}).report("--fail-under", "0")
    assert report["problems"] == ["no test passes on the unchanged code"]
    assert "missing_package" in calc.out


def test_options_that_only_report_or_spread_a_run_are_dropped():
    addopts = "--cov pkg --cov-report=xml -n auto -x --import-mode=importlib -m slow --cov --doctest-modules"
    assert scored_options(addopts.split()) == ["--import-mode=importlib", "-m", "slow", "--doctest-modules"]


def test_what_git_ignores_is_copied_only_within_the_code_and_not_mutated(project):
    files = {".gitignore": "data/\n_version.py\n", "data/big.bin": "", "pkg/_version.py": "", "pkg/m.py": ADD}
    project.write(files | {"env/pyvenv.cfg": "", "notes.md": ""}).git("init")
    assert list(find_target([Path("pkg")]).mutated.values()) == ["pkg/m.py"]
    assert set(find_target([Path("pkg")]).suite.files) == {
        ".gitignore",
        "notes.md",
        "pkg/_version.py",
        "pkg/m.py",
    }


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, ["--source", "nowhere"], "nowhere: no such file"),
        ({"calc.py": "def f(:"}, [], "calc.py: not valid Python"),
        ({"calc.py": b"\0\1\2\3\xff"}, [], "calc.py: not valid Python"),
        ({"calc.py": "import os"}, [], "no code to mutate"),
        ({"docs/a.md": ""}, ["--source", "docs"], "no Python file to mutate"),
        ({"pyproject.toml": "[tool.headcheck]\nsorce = 'a'"}, [], "did you mean source?"),
        ({"pyproject.toml": "[tool.headcheck]\nfail-under = 'high'"}, [], "fail-under must be a score"),
        ({"pyproject.toml": "[tool.headcheck"}, [], "not valid TOML"),
        ({}, ["--shard", "3/2"], "is not K/N"),
        ({}, ["--fail-under", "nan"], "must be a score"),
        ({}, ["--only", "calc.sub"], "no mutant is named calc.sub"),
        ({}, ["--since", "main"], "not in a repository"),
        ({}, ["--html", "calc.py"], "--html needs the name of a file"),
        ({}, ["--all-mutants"], "for curated mutants"),
        ({}, ["--operators", "mutmut,other"], "'other' is not one of"),
        ({}, ["--ignore-operators", "mutmut.strnig"], "did you mean mutmut.string"),
        ({"pyproject.toml": "[tool.headcheck]\nignore-patterns = ['(']"}, [], "not a regular expression"),
        ({"pyproject.toml": "[tool.headcheck]\nrepeats = 0"}, [], "repeats: must be a positive integer"),
        ({"pyproject.toml": "a = " + "[" * 5000 + "]" * 5000}, [], "pyproject.toml"),
        ({}, ["--time-budget", "soon"], "is not a time"),
        ({}, ["--update-baseline"], "needs a file"),
        ({}, ["--baseline", "known.txt"], "no baseline yet"),
        ({"known.txt": "<<<<<<< HEAD"}, ["--baseline", "known.txt"], "known.txt:1:"),
        ({"e.toml": '"calc.add:01234567" = " "'}, ["--equivalents", "e.toml"], "needs a reason"),
        ({"a.json": "{"}, ["--merge", "a.json"], "a.json: cut short"),
        ({"a.json": "[]"}, ["--merge", "a.json"], "not a --json report"),
    ],
)
def test_bad_input_is_refused_by_name(calc, files, arguments, message):
    assert calc.write(files).command(*arguments) == 2
    assert message in calc.err
