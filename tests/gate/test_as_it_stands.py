"""The gate on what `tests/agreement` cannot compare with plain pytest: its words, marks and limits."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from headcheck import api
from headcheck.engine import cache, executors
from headcheck.engine.executors import open_executor
from headcheck.gate.project import target

ADD = "return a - b"


def verdict(calc, *flags):
    return calc.mutants("--only", "calc.add", "--no-explain", *flags)[ADD]


def test_two_files_of_one_name_are_both_mutated(project):
    test = """
        import importlib, sys, pytest
        @pytest.mark.parametrize("name, expected", [("users", 3), ("orders", -1)])
        def test(name, expected, monkeypatch):
            monkeypatch.syspath_prepend(f"lambdas/{name}")
            sys.modules.pop("handler", None)
            assert importlib.import_module("handler").handle(1, 2) == expected
    """
    code = "def handle(a, b):\n    return a {} b\n"
    files = {"lambdas/users/handler.py": code.format("+"), "lambdas/orders/handler.py": code.format("-")}
    report = project.write(files | {"test_it.py": test}).report("--source", "lambdas")
    assert report["passed"] and len({entry["id"] for entry in report["mutants"]}) == 4


def test_where_pytest_looks_in_every_file_the_code_is_still_mutated(project):
    code = "def add(a, b):\n    return a + b\ndef test_add():\n    assert add(1, 2) == 3\n"
    project.write(
        {"pkg/sums.py": code, "pkg/test_more.py": "LIMIT = 3", "pytest.ini": "[pytest]\npython_files = *.py"}
    )
    assert [entry["function"] for entry in api.list_mutants(source="pkg")["mutants"]] == ["add", "add"]


def test_the_settings_are_those_of_the_file_that_pytest_takes(project, monkeypatch):
    test = """
        import calc
        def test_root(pytestconfig): assert pytestconfig.rootpath.name == "tests" and calc.add(0, 0) == 0
        def test_live(): assert calc.add(2, 3) == 5
        def test_slow(): assert calc.add(2, 3) == 5
    """
    ini = "[pytest]\naddopts = --deselect test_it.py::test_live"
    project.write({"calc.py": "def add(a, b):\n    return a + b\n", "pyproject.toml": ""})
    project.write({"tests/test_it.py": test, "tests/pytest.ini": ini})
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k 'not slow'")
    assert verdict(project, "tests", "--source", "calc.py")["reached_by"] == ["tests/test_it.py::test_root"]


def test_tests_run_from_the_folder_of_the_command(calc, monkeypatch):
    calc.git("init", "..")
    calc.write({"../b.txt": "3"}).edit("test_add.py", "(2, 3)", "(2, int(open('b.txt').read()))")
    monkeypatch.chdir(calc.root.parent)
    assert verdict(calc, "--source", "project/calc.py")["killed_by"] == "test_add.py::test_add"


@pytest.mark.parametrize(
    "test",
    [
        "def test():\n    open('left.txt', 'w').close()\n    assert os.getcwd() == {root!r}",
        pytest.param("assert os.getcwd() == {root!r}\ndef test(): pass", marks=pytest.mark.full),
        pytest.param(
            "@pytest.mark.skipif(os.getcwd() != {root!r}, reason='moved')\ndef test(): pass",
            marks=pytest.mark.full,
        ),
    ],
    ids=["fails", "cannot be loaded", "is skipped"],
)
def test_a_test_that_fails_only_with_us_is_our_fault_and_gives_no_baseline(calc, test, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    wrong = "def test_wrong(): assert False"
    calc.write(
        {"test_place.py": f"import os, pytest\n{test.format(root=str(calc.root))}", "test_wrong.py": wrong}
    )
    before = set(calc.root.rglob("*"))
    assert calc.command("--baseline", "known.txt", "--update-baseline") == 3
    assert "test_place.py" in calc.err and "the fault is headcheck's" in calc.err
    assert set(calc.root.rglob("*")) == before


DRAWS = {
    "global": ("", "random.randrange(2)"),
    "entropy": ("", "random.SystemRandom().randrange(2)"),
    "at import": ("B = random.randrange(2)", "B"),
    "numpy": ("import numpy", "numpy.random.randint(2)"),
    "torch": ("import torch", "torch.randint(2, ()).item()"),
}


@pytest.mark.parametrize(
    "draw", [pytest.param(name, marks=() if name == "global" else pytest.mark.full) for name in DRAWS]
)
def test_a_kill_that_depends_on_the_draw_is_marked_and_no_other_is(calc, draw):
    start, number = DRAWS[draw]
    test = f"""
        import random, calc
        {start}
        def test_add():
            b = {number}
            assert calc.add(2, b) == 2 + b
        def test_times():
            b = 2 + {number}
            assert calc.times(2, b) == 2 * b
    """
    calc.write({"test_add.py": test, "test_times.py": ""})
    for seed in range(40):
        found = calc.mutants("--seed", seed, "--no-explain", "--no-cache")
        assert (found["return a / b"]["status"], found["return a / b"]["by_chance"]) == ("killed", False)
        if found[ADD]["status"] == "killed":
            break
    assert found[ADD]["by_chance"] and f"BY CHANCE  {found[ADD]['id']}" in calc.out


@pytest.mark.full
def test_a_kill_by_an_example_that_hypothesis_draws_is_marked(calc):
    test = """
        import calc
        from hypothesis import given, settings, strategies as st
        @settings(max_examples=2)
        @given(st.integers(0, 1000))
        def test_add(n):
            assert calc.add(2, n % 2) == 2 + n % 2
    """
    calc.write({"test_add.py": test})
    kills = (found for seed in range(40) if (found := verdict(calc, "--seed", seed))["status"] == "killed")
    assert next(kills)["by_chance"]


@pytest.mark.full
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_library_that_the_suite_seeds_once_draws_as_under_pytest(calc, library):
    seed, draw = {"numpy": ("random.seed", "random.rand()"), "torch": ("manual_seed", "rand(())")}[library]
    test = f"""
        import calc, {library} as library
        library.{seed}(1)
        _, SECOND = library.{draw}, library.{draw}
        library.{seed}(1)
        def test_first():
            library.{draw}
        def test_add():
            b = int(library.{draw} != SECOND)
            assert calc.add(2, b) == 2 + b
    """
    assert verdict(calc.write({"test_add.py": test}))["status"] == "survived"


SLOW = {
    "sleeps": "time.sleep(2.2)",
    "counts": "end, now = time.process_time() + 2.5, 0\n"
    "    while now < end:\n        now = time.process_time()",
    "spins on a clock": "end = time.process_time() + 2.5\n    while time.process_time() < end:\n        pass",
}


def on_the_mutant(calc, body):
    test = f"import time, calc\ndef test():\n    if calc.add(2, 3) == 5:\n        return\n    {body}\n"
    return calc.write({"test_add.py": test})


@pytest.mark.full
@pytest.mark.parametrize("way", SLOW)
def test_a_mutant_that_is_only_slower_survives_unless_the_timeout_says_otherwise(calc, way):
    assert verdict(on_the_mutant(calc, SLOW[way]))["status"] == "survived"
    assert verdict(calc, "--timeout", 1)["reason"] == "did not finish in 1 s"


@pytest.mark.skipif(sys.platform == "win32", reason="there a loop gets the whole of the patience")
def test_a_loop_that_comes_no_closer_to_its_end_is_stopped_at_once_and_named(calc):
    found = verdict(on_the_mutant(calc, "i = 0\n    while i < 3:\n        i -= 1"), "--timeout", 600)
    assert found["status"] == "timeout" and found["reason"].endswith(
        "in a loop that came no closer to its end"
    )
    assert f"STOPPED  {found['id']}" in calc.out


@pytest.mark.full
def test_a_blocked_test_is_stopped_when_the_patience_ends(calc, monkeypatch):
    monkeypatch.setattr(target, "PATIENCE_SECONDS", 2.0)
    assert verdict(on_the_mutant(calc, "time.sleep(50)"))["reason"] == "did not finish in 2 s"


def test_a_deadline_that_is_missed_once_kills_nothing(calc, tmp_path):
    missed = tmp_path / "missed"
    once = f"with open({str(missed)!r}, 'a') as log:\n        if calc.add(2, 3) != 5 and not log.tell():"
    test = f"import calc\ndef test():\n    {once}\n            log.write('x')\n            raise TimeoutError"
    assert verdict(calc.write({"test_add.py": test}))["status"] == "survived" and missed.read_text() == "x"


def test_a_package_that_is_installed_again_at_its_version_renews_the_cache(tmp_path, monkeypatch):
    (record := tmp_path / "common-0.1.dist-info" / "RECORD").parent.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = []
    for text in ("common.py,sha256=one,9", "common.py,sha256=two,9", "common.py,sha256=one,9"):
        record.write_text(text)
        found.append(cache.installed.__wrapped__())
    assert found[0] == found[2] != found[1]


@pytest.mark.full
def test_an_installed_package_that_is_edited_in_place_renews_the_cache(calc, tmp_path):
    variables = os.environ | {"PYTHONUSERBASE": str(tmp_path / "user")}
    packages = Path(sysconfig.get_path("purelib", f"{os.name}_user", {"userbase": tmp_path / "user"}))
    calc.write({packages / "limits/__init__.py": "B = 3", packages / "limits-1.dist-info/RECORD": ""})
    start = f"import calc, sys\nsys.path.append({str(packages)!r})\nfrom limits import B\n"
    calc.write({"test_add.py": f"{start}def test(): assert calc.add(2, B) == 2 + B"})
    command = [sys.executable, "-m", "headcheck", "mutate", "--generated", "--no-explain"]
    assert subprocess.run(command, env=variables).returncode == 0
    (packages / "limits/__init__.py").write_text("B = 0 ")
    assert subprocess.run(command, env=variables).returncode == 1


def test_an_installed_plugin_is_configured_once_and_gets_the_mutant(calc, tmp_path, monkeypatch):
    plugin = """
        import pytest
        from calc import add
        configured = []
        def pytest_configure():
            configured.append(1)
        @pytest.fixture
        def total():
            assert configured == [1]
            return add(2, 3)
    """
    points = {
        "../site/sums-1.dist-info/entry_points.txt": "[pytest11]\nsums = sums",
        "../site/sums.py": plugin,
    }
    calc.write(points | {"../site/sums-1.dist-info/METADATA": "Name: sums\nVersion: 1"})
    calc.write({"test_add.py": "def test(total): assert total == 5"})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(calc.root)]))
    monkeypatch.setattr(executors, "open_executor", open_executor)
    assert verdict(calc, "--jobs", 1)["killed_by"] == "test_add.py::test"
