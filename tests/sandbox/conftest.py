import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from headcheck import sandbox

NOBODY = 65534
SCRIPT = Path(__file__).with_name("warm_parent.py")
BOOT = f"import runpy, site; [site.addsitedir(p) for p in {site.getsitepackages()!r}]; "


class Parent:
    """A warm parent, running as one user, and a folder that belongs to that user."""

    def __init__(self, python, uid):
        self.uid = uid
        self.python = python
        self.user = {} if uid == os.getuid() else {"user": uid, "group": uid, "extra_groups": []}
        self.root = self.own(Path(tempfile.mkdtemp(prefix="headcheck-test-")))
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(self.root), "OMP_NUM_THREADS": "1"}
        command = [python, "-B", "-c", BOOT + f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, cwd=self.root, env=environment, **pipes, **self.user)

    def own(self, path):
        if self.user:
            for each in (path, *path.rglob("*")):
                os.lchown(each, self.uid, self.uid)
        return path

    def folder(self, files=None):
        path = Path(tempfile.mkdtemp(dir=self.root))
        for name, text in (files or {}).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_text(textwrap.dedent(text))
        return self.own(path)

    def run(self, code, names=None, private=None, warm="", before_fork="", **policy):
        job = {"code": textwrap.dedent(code), "names": names or {}, "private": private or self.folder()}
        job |= {"warm": warm, "before_fork": before_fork, "policy": policy}
        print(json.dumps(job, default=str), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate(timeout=30)
        shutil.rmtree(self.root)


def python_for_nobody():
    """Root's own Python often lies in a folder closed to others. The system's will do if it is as new."""
    check = f"import sys; assert sys.version_info[:2] == {sys.version_info[:2]}; "
    check += BOOT + f"import headcheck.sandbox.linux; open({str(SCRIPT)!r})"
    for python in (sys.executable, "/usr/bin/python3"):
        try:
            subprocess.run([python, "-c", check], user=NOBODY, cwd="/", capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    pytest.skip("no Python with this environment's packages is open to a plain user")


@pytest.fixture(scope="module", params=["root", "plain user"])
def parent(request):
    if missing := [each for each in sandbox.available() if not each.on]:
        pytest.skip(f"{missing[0].name}: {missing[0].detail}")
    if os.getuid() and request.param == "root":
        pytest.skip("needs root")
    if os.getuid() or request.param == "root":
        started = Parent(sys.executable, os.getuid())
    else:
        started = Parent(python_for_nobody(), NOBODY)
    yield started
    started.close()
