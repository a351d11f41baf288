"""A project is imported once, and each mutant is swapped into a fork. The verdicts must not show it."""

import textwrap

import pytest

from headcheck.gate.project import target

ADD, TIMES = "return a - b", "return a / b"
CHECK = "def test_add():\n    assert calc.add(2, 3) == 5\n"


@pytest.fixture
def logged(tmp_path):
    """A line of Python that counts how often it is run, by a route that no parent objects to."""
    log = tmp_path / "log"
    log.touch()

    class Logged:
        line = (
            "import ctypes; libc = ctypes.CDLL(None); "
            f"fd = libc.open({bytes(log)!r}, 0o2001); libc.write(fd, b'x', 1); libc.close(fd)\n"
        )

        def __len__(self):
            return log.stat().st_size

    return Logged()


def only_add(calc, test, code=None):
    calc.write({"test_add.py": "import calc, pytest\n" + textwrap.dedent(test), "test_times.py": ""})
    calc.write({"calc.py": code or "def add(a, b):\n    return a + b\n"})
    report = calc.report("--no-explain")
    assert [test for test in report["tests"] if not test["valid"]] == []
    return {entry["diff"].rpartition("\n+")[2].strip(): entry["status"] for entry in report["mutants"]}


def test_the_import_is_not_repeated_for_each_mutant(calc, logged):
    statuses = only_add(
        calc, logged.line + CHECK, "def add(a, b, c=0):\n    return a + b + c + 0 + 0 + 0 + 0\n"
    )
    assert len(statuses) >= 10 and {"killed", "survived"} == set(statuses.values())
    assert len(logged) <= 4  # the survey, its repeat, and one for each slot


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="an older -p does not look in pythonpath")
def test_a_question_to_git_while_pytest_starts_costs_no_fork(calc, logged):
    ask = "import os\ndef pytest_configure(): os.system('git describe --dirty --always')"
    calc.write({"../site/asks.py": ask}).commit()
    calc.edit(
        "pyproject.toml", "repeats", f'pytest-args = ["-opythonpath={calc.root}/../site", "-pasks"]\nrepeats'
    )
    assert len(only_add(calc, logged.line + CHECK, "def add(a, b):\n    return a + b + 0 + 0 + 0\n")) >= 7
    assert len(logged) <= 4


def test_a_survivor_is_spared_the_tests_before_its_first_use_and_keeps_their_files(calc, logged):
    tests = f"""
        import time
        @pytest.fixture(scope="session")
        def saved(tmp_path_factory):
            return tmp_path_factory.mktemp("saved") / "number"
        def test_slow(saved):
            {logged.line.strip()}
            time.sleep(0.15)
            saved.write_text("3")
        def test_uses(saved):
            test_uses.total = calc.add(2, int(saved.read_text()))
            saved.unlink()
        def test_later():
            assert test_uses.total > 0
    """
    statuses = only_add(calc, tests, "def add(a, b):\n    return a + b - 0 - 0 - 0 - 0\n")
    killed = [line for line, status in statuses.items() if status == "killed"]
    assert killed == ["return a - b - 0 - 0 - 0 - 0"] and len(statuses) >= 9
    assert len(logged) <= 6  # also the kill's run and control


def test_a_preloaded_library_cannot_bring_in_the_installed_project(calc, tmp_path, monkeypatch):
    calc.write({"../site/library.py": "from calc import add", "../site/calc.py": "from operator import add"})
    calc.edit("pyproject.toml", "repeats", 'preload = ["library"]\nrepeats')
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    assert only_add(calc, "import library\ndef test(): assert library.add(2, 3) == 5") == {ADD: "killed"}


@pytest.fixture
def slow_library(calc, tmp_path, monkeypatch):
    """Writes the `part` of a stand-in for one of the heavy libraries."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    monkeypatch.setattr(target, "HEAVY", frozenset({"slow", tmp_path.name}))  # so it gets a zygote of its own
    return lambda part: calc.write({"../site/slow/__init__.py": "", "../site/slow/part.py": part})


def test_what_a_test_imports_of_a_heavy_library_is_not_imported_for_each_mutant(calc, logged, slow_library):
    slow_library(
        logged.line + "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    statuses = only_add(
        calc,
        logged.line + "def test(): import slow.part; assert calc.add(2, 3) == 5",
        "def add(a, b, c=0):\n    return a + b + c + 0 + 0 + 0 + 0\n",
    )
    assert len(statuses) >= 10 and {"killed", "survived"} == set(statuses.values())
    assert len(logged) <= 8  # both lines: in the survey, its repeat, and once for each slot


def test_a_test_that_minds_an_early_import_kills_nothing_by_it(calc, slow_library):
    slow_library("")
    test = "import sys\ndef test(): calc.add(2, 3); assert 'slow.part' not in sys.modules; import slow.part"
    assert only_add(calc, test) == {ADD: "survived"}


def test_a_part_that_calls_the_project_is_left_to_the_test(calc, slow_library):
    slow_library("import calc; FIVE = calc.add(2, 3)")
    assert only_add(calc, "def test(): import slow.part; assert slow.part.FIVE == 5") == {ADD: "killed"}


CLOSURE = "def adder(a):\n    def add(b):\n        return a + b\n    return add\n"
METHOD = """
class Base:
    def start(self): return int()
class Outer:
    class Sum(Base):
        __scale = True
        @property
        def add(self):
            return lambda a, b: super(Outer.Sum, self).start() or self.__scale and sum([a + b])
"""


@pytest.mark.parametrize(
    ("test", "code", "line"),
    [
        ("add = calc.adder(2)\ndef test(): assert add(3) == 5", CLOSURE, ADD),
        (
            "sums = calc.sums(2, 3)\ndef test(): assert list(sums) == [5]",
            "def sums(a, b):\n    yield a + b\n",
            "yield a - b",
        ),
        (
            "import types\nadd = types.FunctionType(calc.add.__code__.replace(co_qualname='copy'), {})\n"
            "def test(): calc.add(0, 0); assert add(2, 3) == 5",
            None,
            ADD,
        ),
        (
            "import inspect\ntext = inspect.getsource(calc)\n"
            "def test(): calc.add(0, 0); assert 'a + b' in text",
            None,
            ADD,
        ),
        (
            "import inspect\nshown = str(inspect.signature(calc.add))\n"
            "def test(): calc.add(); assert shown == '(a=1)'",
            "def add(a=1):\n    pass\n",
            "def add(a=2):",
        ),
        ("def test(): assert calc.add() == 1", "def add(*, a=1):\n    return a\n", "def add(*, a=2):"),
        ("import gc\ngc.freeze()\n" + CHECK, None, ADD),
        ("import importlib\ndef test(): assert importlib.reload(calc).add(2, 3) == 5", None, ADD),
        (
            "def test():\n    add = calc.Outer.Sum().add\n"
            "    assert add.__qualname__.startswith('Outer.Sum.add')\n"
            "    assert add(2, 3) == 5",
            METHOD,
            "return lambda a, b: super(Outer.Sum, self).start() or self.__scale and sum([a - b])",
        ),
    ],
    ids=["closure", "generator", "copy", "source", "signature", "default", "frozen", "reload", "method"],
)
def test_code_that_was_captured_at_import_is_mutated_too(calc, test, code, line):
    assert only_add(calc, test, code)[line] == "killed"


@pytest.mark.full
@pytest.mark.parametrize(
    ("at_import", "check"),
    [
        ("import os; pid = os.getpid()", "os.getpid() == pid"),
        ("source = open(__file__)", "source.read()"),
        ("import multiprocessing; runs = multiprocessing.RawValue('i')", "not runs.value; runs.value = 1"),
        ("import os; open('made', 'w').close()", "not os.remove('made')"),
        ("import os, tempfile; made = tempfile.mkdtemp()", "not os.rmdir(made)"),
        (
            "from concurrent.futures import ThreadPoolExecutor\n"
            "pool = ThreadPoolExecutor(1); pool.submit(int)",
            "pool.submit(int).result(1) == 0",
        ),
    ],
    ids=["pid", "open file", "shared memory", "file in the tree", "temporary folder", "thread"],
)
def test_state_that_a_fork_would_share_or_lose_kills_nothing(calc, at_import, check):
    test = f"{at_import}\ndef test():\n    calc.add(2, 3)\n    assert {check}\n"
    assert set(only_add(calc, test, "def add(a, b):\n    return a + b + 0\n").values()) == {"survived"}


@pytest.mark.full
def test_a_parent_that_has_aged_kills_nothing(calc, tmp_path):
    """The count of runs since the import stands in for a clock."""
    test = f"""
        import os
        log = {str(tmp_path / "log")!r} + os.getcwd().replace(os.sep, "-")[-20:]
        born = os.path.getsize(log) if os.path.exists(log) else 0
        def test():
            calc.add(2, 3)
            with open(log, "a") as file:
                assert file.tell() - born < 3 and file.write("x")
    """
    code = "def add(a, b):\n    return a + b + 0 + 0 + 0\n"
    assert set(only_add(calc, test, code).values()) == {"survived"}


def test_only_what_the_tests_can_reach_is_preloaded(calc):
    files = {
        "calc.py": "from parts import near\ndef add(a, b):\n    import pandas\n    return a + b",
        "parts/near.py": "try:\n    import scipy.stats\nexcept ImportError: pass\nfrom . import further",
        "parts/further.py": "import torch  # optim",
        "parts/far.py": "import sklearn",
        "conftest.py": "import numpy.typing",
    }
    environment = target.project([calc.write(files).root / "calc.py"]).environment
    assert environment.preload[:-1] == ("numpy", "numpy.typing", "scipy", "scipy.stats", "torch")
    assert "pandas" in environment.shareable
    calc.edit("pyproject.toml", "repeats", "preload = []\nrepeats")
    assert target.project([calc.root / "calc.py"]).environment.shareable == ()
