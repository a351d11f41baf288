"""Put a project on disk, and ask both headcheck's command line and plain pytest about its mutants."""

import contextlib
import io
import json
import os
import signal
import sqlite3
import subprocess
import sys
import venv
from pathlib import Path
from unittest import mock

from headcheck import cli
from headcheck.engine.local import LocalExecutor
from headcheck.support.trees import remove_tree

SECONDS = 120  # a run of a few mutants that takes longer is taken to have no end
# The projects use no plugin, and loading the installed ones would be most of each run.
VARIABLES = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
# headcheck leaves out a test that fails on the unchanged code, and so must the oracle.
PYTEST = ["-x", "-k", "not test_broken", "--assert=plain", "--tb=no", "-pno:cacheprovider"]
KILLED = {"killed": True, "timeout": True, "survived": False, "uncovered": False}


class EndlessError(BaseException):
    """Not an Exception, which the command line would report as its own failure."""


@contextlib.contextmanager
def deadline(seconds):
    def stop(*_):
        raise EndlessError

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    except EndlessError:
        raise AssertionError(f"the run did not end in {seconds} s") from None
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def verdicts(report):
    """Whether each mutant was killed. Any other status stands as it is, and so equals neither answer."""
    return {entry["id"]: KILLED.get(entry["status"], entry["status"]) for entry in report["mutants"]}


def apply(source, entry):
    """The source with a report's mutant written into it."""
    lines = source.split("\n")
    start, end = (
        sum(len(line) + 1 for line in lines[: place["line"] - 1]) + place["column"] - 1
        for place in (entry["location"]["start"], entry["location"]["end"])
    )
    return source[:start] + entry["replacement"] + source[end:]


def write(path, text):
    """A text file; or a database from SQL, a link from "-> TARGET", a folder from "/", or a large file."""
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript(text)
    elif text.startswith("-> "):
        path.symlink_to(text.removeprefix("-> "))
    elif text == "/":
        path.mkdir()
    else:
        path.write_text(text.ljust(2**23 if path.suffix == ".large" else 0))


class Lab:
    """One project at a time, in `folder`. It is installed editable into a virtual environment beside it."""

    def __init__(self, folder):
        self.root, self.outside, self.cache = folder / "git/project", folder / "outside", folder / "cache"
        subprocess.run(["git", "init", "-q", "--template=", self.root.parent], check=True)
        (self.root.parent / ".gitignore").write_text("ignored*/")
        self.folder, self.seconds = folder, SECONDS
        self._written, self._variables, self._executors = {}, {}, {}
        venv.create(self.outside / "venv", symlinks=True)
        [packages] = self.outside.glob("venv/lib/*/site-packages")
        self._link = packages / "shop.pth"
        self._oracle = subprocess.Popen(
            [sys.executable, "-BP", Path(__file__).with_name("plain_pytest.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self._oracle.communicate()
        self.cool()

    def cool(self):
        """Make the next run start new processes."""
        while self._executors:
            self._executors.popitem()[1].close()

    @contextlib.contextmanager
    def _kept_warm(self):
        """Let runs share warm parents, whose start costs more than a project does.

        A parent keeps the variables that it began with, so a project with its own gets new ones.
        """
        start = LocalExecutor.__init__

        def share(executor, *arguments, **named):
            key = repr((arguments, named))
            if key not in self._executors:
                start(executor, *arguments, **named)
            executor.__dict__ = self._executors.setdefault(key, executor).__dict__

        if self._variables != VARIABLES:
            yield
            return
        try:
            with mock.patch.multiple(LocalExecutor, __init__=share, close=lambda _: None):
                yield
        except BaseException:
            self.cool()
            raise

    def start(self, project):
        """Begin anew, with an empty cache."""
        for path in (*self.root.parent.glob("[!.]*"), self.cache):
            remove_tree(path)
        self._written = {path: None for path in self._written if path.is_relative_to(self.outside)}
        self.edit(project)

    def edit(self, project):
        """Write the files that differ from the last project's."""
        files = {
            Path(os.path.normpath(self.root / path)): text
            for path, text in project.files(self.outside).items()
        }
        for path, text in self._written.items():
            if path not in files or files[path] != text:
                remove_tree(path)
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path):
                write(path, text)
        self._link.write_text(str(self.root / project.sources))
        self._written, self._variables = files, VARIABLES | project.variables()

    def gate(self, *flags):
        """The JSON report of `headcheck mutate --generated`."""
        report, said = self.outside / "report.json", io.StringIO()
        report.unlink(missing_ok=True)
        with (
            mock.patch.dict(os.environ, self._variables, HEADCHECK_CACHE_DIR=str(self.cache)),
            contextlib.chdir(self.root),
            contextlib.redirect_stdout(said),
            contextlib.redirect_stderr(said),
            self._kept_warm(),
            deadline(self.seconds),
        ):
            code = cli.main(["mutate", "--generated", "--json", str(report), *map(str, flags)])
        assert code in (0, 1), said.getvalue()
        return json.loads(report.read_text())

    def pytest_fails(self):
        print(json.dumps([str(self.root), self._variables, PYTEST]), file=self._oracle.stdin, flush=True)
        return int(self._oracle.stdout.readline()) != 0

    def plain_verdicts(self, report):
        """Whether plain pytest fails with each of the report's mutants written into the checkout."""
        found = {}
        for entry in report["mutants"]:
            file = self.root / entry["file"]
            source = file.read_text()
            file.write_text(apply(source, entry))
            try:
                found[entry["id"]] = self.pytest_fails()
            finally:
                file.write_text(source)
                for left in self.root.glob("*.tmp"):  # by a test that failed
                    left.unlink()
        if all(found.values()):
            assert not self.pytest_fails(), "the suite fails on the unchanged code, so it is no oracle"
        return found
