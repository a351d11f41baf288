"""A mutant that plain pytest would fail on is killed, wherever that failure happens."""

import venv

import pytest

ADD = "return a - b"
RIGHT = "calc.add(2, 3) == 5"
NOTHING = "import calc\ndef test_nothing():\n    assert calc\n"


def verdict(calc):
    return calc.mutants("--only", "calc.add", "--no-explain")[ADD]


@pytest.mark.parametrize(
    "test",
    [
        f"@pytest.mark.skipif({RIGHT}, reason='right')\ndef test(): assert False",
        f"def test():\n    if {RIGHT}: pytest.skip()\n    assert False",
        f"if {RIGHT}: pytest.skip(allow_module_level=True)\ndef test(): assert False",
    ],
    ids=["mark", "call", "module"],
)
def test_a_lifted_skip_kills(calc, test):
    found = verdict(calc.write({"test_add.py": f"import calc, pytest\n{test}"}))
    assert found["status"] == "killed" and found["killed_by"].startswith("test_add.py")


@pytest.mark.parametrize(
    "hook",
    [
        f"def pytest_sessionfinish(session): session.exitstatus = int(not {RIGHT})",
        f"def pytest_unconfigure(): assert {RIGHT}",
        f"def pytest_terminal_summary(): assert {RIGHT}",
    ],
    ids=["status", "unconfigure", "summary"],
)
def test_a_hook_after_the_last_test_kills(calc, hook):
    found = verdict(calc.write({"test_add.py": NOTHING, "conftest.py": f"import calc\n{hook}"}))
    assert (found["status"], found["killed_by"]) == ("killed", "(end of the session)")


def test_a_session_that_always_ends_badly_is_named_and_the_tests_still_count(calc):
    calc.write({"conftest.py": "def pytest_sessionfinish(session): session.exitstatus = 1"})
    assert verdict(calc)["killed_by"] == "test_add.py::test_add"
    assert "(end of the session): fails on the reference: pytest ended with exit status 1" in calc.out


@pytest.fixture
def installed(calc, tmp_path):
    """Makes a test of a command, given a Python in which the project is installed, editable."""
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    next((tmp_path / "venv").glob("lib/*/site-packages")).joinpath("calc.pth").write_text(str(calc.root))

    def write(command):
        start = f"import os, subprocess\nPYTHON, CHECK = {str(python)!r}, 'import calc; assert {RIGHT}'\n"
        return calc.write({"test_add.py": f"{start}def test():\n    assert not {command}\n"})

    return write


NESTED = "f'import subprocess; subprocess.run({[PYTHON, \"-c\", CHECK]}, env={{}}, check=True)'"


@pytest.mark.parametrize(
    "command",
    [
        "subprocess.call([PYTHON, '-c', CHECK], env={}, cwd='/')",
        f"subprocess.call([PYTHON, '-c', {NESTED}], env={{'A': 'b'}}, cwd='/')",
        "os.waitpid(os.posix_spawn(PYTHON, [PYTHON, '-Pc', CHECK], {}), 0)[1]",
    ],
    ids=["subprocess", "its subprocess", "posix_spawn"],
)
def test_a_process_with_its_own_environment_gets_the_mutant(installed, command):
    assert verdict(installed(command))["status"] == "killed"


def test_a_process_that_cannot_be_given_the_mutant_leaves_no_survivor(installed):
    found = verdict(installed("subprocess.call([PYTHON, '-I', '-c', CHECK])"))
    assert found["status"] == "error" and "test_add.py::test starts a Python" in found["reason"]
