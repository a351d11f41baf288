import contextlib
import json
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from headcheck import cli
from headcheck.engine import executors
from headcheck.engine.local import LocalExecutor
from headcheck.support.schema import require

DATA = Path(__file__).parent / "data"
RELEASED_OPERATORS = 'operators = ["mutmut", "tensor"]\n'


class Project:
    """A folder in which the command line is run, on one warm executor for all the tests."""

    def __init__(self, root, capsys):
        self.root, self._capsys = root, capsys
        self.out = self.err = ""
        self.code = None

    def copy(self, sample):
        shutil.copytree(DATA / sample, self.root, dirs_exist_ok=True)
        return self

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(
                text if isinstance(text, bytes) else textwrap.dedent(text).encode()
            )
        return self

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def git(self, *arguments):
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        subprocess.run(["git", *identity, *arguments], cwd=self.root, check=True, capture_output=True)

    def commit(self):
        self.git("init")
        self.git("add", ".")
        self.git("commit", "-m", "Start")

    def command(self, *arguments):
        try:
            self.code = cli.main(["mutate", "--generated", *map(str, arguments)])
        except SystemExit as stop:
            self.code = stop.code
        self.out, self.err = self._capsys.readouterr()
        return self.code

    def report(self, *arguments):
        path = self.root.parent / "report.json"
        path.unlink(missing_ok=True)
        assert self.command(*arguments, "--json", path) in (0, 1), self.err
        report = json.loads(path.read_text())
        require(report, "generated", path)
        assert report["passed"] == (self.code == 0)
        return report

    def mutants(self, *arguments):
        """Each mutant, under the text of its changed line."""
        entries = self.report(*arguments)["mutants"]
        return {entry["diff"].rpartition("\n+")[2].strip(): entry for entry in entries}

    def statuses(self, *arguments):
        return {line: entry["status"] for line, entry in self.mutants(*arguments).items()}


@pytest.fixture(scope="package")
def warm_executor():
    with LocalExecutor(2) as executor:
        yield executor


@pytest.fixture
def project(tmp_path, monkeypatch, capsys, warm_executor):
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("HEADCHECK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(executors, "open_executor", lambda *_: contextlib.nullcontext(warm_executor))
    return Project(root, capsys)


@pytest.fixture
def calc(project):
    """Two functions of one mutant each, and a test file for each."""
    return project.write(
        {
            "pyproject.toml": '[tool.headcheck]\nsource = "calc.py"\nrepeats = 1\n' + RELEASED_OPERATORS,
            "calc.py": "def add(a, b):\n    return a + b\n\n\ndef times(a, b):\n    return a * b\n",
            "test_add.py": "import calc\n\n\ndef test_add():\n    assert calc.add(2, 3) == 5\n",
            "test_times.py": "import calc\n\n\ndef test_times():\n    assert calc.times(2, 3) == 6\n",
        }
    )
