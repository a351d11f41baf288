"""What real runs are seen to read, and what a student's `check` redoes after an edit."""

import dataclasses
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.course.check import check_folder
from headcheck.course.options import Options
from headcheck.engine.cache import Cache
from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import CodeUnderTest, Environment, Limits, Plan, Settings, Suite
from headcheck.engine.runner import REFERENCE, Runner

INTERVALS = Path(__file__).parents[2] / "examples" / "intervals"


class Noting:
    """An executor that keeps the jobs that it is given."""

    slots = 1

    def __init__(self, executor):
        self.jobs, self._executor = [], executor

    def run(self, job):
        self.jobs.append(job)
        return self._executor.run(job)


@pytest.fixture(scope="module")
def warm():
    with LocalExecutor(1) as executor:
        yield executor


def dependencies(executor, body):
    test = f"import os, pathlib\ndef test_it(tmp_path):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    files = {"test_it.py": test.encode(), "data/a.txt": b"1", "data/b.txt": b"2", "helper.py": b""}
    runner = Runner(executor, Environment(), Suite(files, (".",)), CodeUnderTest({}), Settings(), Limits())
    record = runner.run(REFERENCE, Plan(observe=True, probes="statements", explain=True))
    assert [(outcome.status, outcome.reason) for outcome in record.outcomes] == [("passed", "")]
    standard = {f"module:{name}" for name in sys.stdlib_module_names}  # which ones varies with the version
    return set(record.dependencies) - standard


@pytest.fixture(scope="module")
def idle(warm):
    return dependencies(warm, "pass")


def test_what_pytest_reads_to_find_the_tests_is_left_out(idle):
    assert "import:test_it.py" in idle
    assert not [each for each in idle if each.startswith(("variable", "unseen", "native")) or ":data" in each]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("(tmp_path / 'a').write_text(''); (tmp_path / 'a').read_text(); open('new', 'w')", set()),
        ("os.chdir('data'); open('../data/a.txt')", {"content:data/a.txt"}),
        ("os.listdir('data'); os.path.getsize('helper.py')", {"content:data", "content:helper.py"}),
        (
            "pathlib.Path(__file__).resolve(); os.access('no', 0)",
            {"existence:.", "existence:test_it.py", "existence:no"},
        ),
        (
            "os.getenv('A'); b'B' in os.environb; os.environ.copy(); dict(os.environ)",
            {"variable:A", "variable:B", "variable:"},
        ),
        (
            "import helper, importlib.util; importlib.util.find_spec('data')",
            {"import:helper.py", "module:helper", "module:data"},
        ),
        (
            "import sqlite3; sqlite3.connect('file:data/a.txt?mode=ro', uri=True)",
            {"content:data/a.txt", "content:data/a.txt-wal"},
        ),
        ("os.system('true')", {"unseen:os.system"}),
        (
            """
            import socket
            server = socket.create_server(("127.0.0.1", 0))
            socket.create_connection(server.getsockname())
            """,
            {"unseen:socket.connect"},
        ),
        ("import ctypes; ctypes.CDLL(None).open(b'data/b.txt', 0)", {"native:data/b.txt"}),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere all data counts as read natively")
def test_what_a_test_reads(warm, idle, body, expected):
    assert dependencies(warm, body) - idle == expected


def test_the_wrapped_functions_of_os_behave_as_before(warm):
    body = """
        import pickle, shutil
        assert type("Holder", (), {"stat": os.stat})().stat(path="helper.py").st_size == 0
        assert pickle.loads(pickle.dumps(os.stat)) is os.stat and os.stat in os.supports_dir_fd
        shutil.copytree("data", tmp_path / "copy", symlinks=True)
        shutil.rmtree(tmp_path / "copy")
        from unittest import mock
        with mock.patch("os.getcwd") as getcwd:
            os.stat("helper.py")
        assert not getcwd.called
    """
    assert "content:data/a.txt" in dependencies(warm, body)


@pytest.fixture
def check(warm, tmp_path):
    """Checks a folder with two wrong functions, and gives what a fresh check would, and the jobs run."""
    course, work = Path(shutil.copytree(INTERVALS, tmp_path / "course")), tmp_path / "work"
    (course / "test_model.py").unlink()
    (course / "properties").mkdir()
    for name, claim in {"merge": "merge([]) == []", "length": "length([(0, 1)]) == 1"}.items():
        text = f"import intervals\ndef test_{name}(): assert intervals.{claim}"
        (course / "properties" / f"test_{name}.py").write_text(text)
    settings = course / "assignment.toml"
    settings.write_text("independent = true\n" + settings.read_text().replace("test_model.py", "properties"))
    work.mkdir()
    cache = Cache()
    cache.folder = tmp_path / "cache"

    def facts(executor, options):
        found = check_folder(work, load_assignment(course), executor, options)
        own_code = [dataclasses.astuple(outcome)[:4] for outcome in found.own_code]
        return found.verify.properties, found.mutate.verdicts, found.mutate.tests, own_code

    def check(code, tests, compare=True):
        (work / "intervals.py").write_text(code)
        (work / "test_it.py").write_text(tests)
        noting = Noting(warm)
        found = facts(noting, Options(cache=cache))
        assert not compare or found == facts(warm, Options())
        return found, noting.jobs

    return check


CODE = "def merge(intervals):\n    raise ValueError\n\n\ndef length(intervals):\n    raise KeyError\n"
TESTS = """from intervals import length, merge
def test_touching(): assert list(map(tuple, merge([(0, 1), (1, 2)]))) == [(0, 2)]
def test_twice(): assert length([(0, 2), (1, 3)]) == 3
"""


def test_a_check_redoes_only_what_an_edit_reaches(check):
    check(CODE, TESTS, compare=False)
    assert check(CODE, TESTS, compare=False)[1] == []

    longer = CODE.replace("raise ValueError", "merged = []\n    return merged")
    (properties, verdicts, *_), jobs = check(longer, TESTS)
    assert [job.suite.targets for job in jobs] == [("test_merge.py",), (".",)]
    assert [found.reason for found in properties] == ["KeyError (intervals.py:7)", None]

    killer = next(verdict.killed_by for mutant, verdict in verdicts if mutant.id == "touching")
    _, jobs = check(longer, TESTS.replace("== 3", "> 0"))
    assert killer == "test_it.py::test_touching" and jobs
    assert (killer,) not in [job.plan.select for job in jobs]
    assert all(job.suite.targets == (".",) for job in jobs)
