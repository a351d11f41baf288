import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from headcheck.cli import main

INTERVALS = Path(__file__).parents[2] / "examples" / "intervals"
SECRET = """title = "the secret fault"
symptom = "A secret symptom."
[[edits]]
old = "return sum(end - start for start, end in merge(intervals))"
new = "return min(1000, sum(end - start for start, end in merge(intervals)))"
"""


class StandIn:
    """A platform's folder tree, with a bundle unpacked as that platform unpacks it."""

    def __init__(self, root, platform, *options):
        self.root, self.platform = root, platform
        out = root / ("upload.zip" if platform == "gradescope" else "upload")
        assert main(["bundle", platform, "--out", str(out), *map(str, options)]) == 0
        if platform == "gradescope":
            self.programs, self.work = root / "autograder/source", root / "autograder/submission"
            with zipfile.ZipFile(out) as archive:
                archive.extractall(self.programs)
                self.script = Path(shutil.copy(self.programs / "run_autograder", root / "autograder"))
                self.script.chmod(archive.getinfo("run_autograder").external_attr >> 16)
            self.results = root / "autograder/results/results.json"
        elif platform == "classroom50":
            self.programs, self.work = out, root / "checkout"
            self.script, self.results = out / "autograder.py", self.work / "result.json"
        else:
            shutil.copytree(out / "question/tests", root / "grade/tests")
            self.programs, self.work = out / "image", root / "grade/student"
            self.script, self.results = self.programs / "run_autograder", root / "grade/results/results.json"
        self.work.mkdir(exist_ok=True)
        self.variables = os.environ | {"HEADCHECK_ROOT": str(root)}
        self.variables |= dict.fromkeys(("CLASSROOM", "ASSIGNMENT", "COMMIT_URL", "RELEASE_URL"), "x")
        self.variables |= {"SUBMISSION_TAG": "submit/1", "RUNNER_TEMP": str(root / "temp")}

    def hand_in(self, files):
        for name, text in files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self

    def borrow_python(self):
        """In place of setup.sh: this interpreter, with the bundle's own ahead of any other headcheck."""
        shutil.unpack_archive(self.programs / "headcheck.zip", self.root / "site")
        self.variables |= {"HEADCHECK_PYTHON": sys.executable, "PYTHONPATH": str(self.root / "site")}
        return self

    def run(self, *prefix):
        in_checkout = self.platform == "classroom50"
        command = [*prefix, *[sys.executable] * in_checkout, self.script]
        folder = self.work if in_checkout else self.root
        done = subprocess.run(command, env=self.variables, cwd=folder, capture_output=True)
        self.log, self.printed = done.stderr.decode(), done.stdout.decode()
        if in_checkout and done.returncode:
            assert not self.results.exists()
            return {"error": self.log}
        assert done.returncode == 0, self.log
        return json.loads(self.results.read_text())


@pytest.fixture
def stand_in(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the platforms run Linux")
    return lambda platform, *options: StandIn(tmp_path, platform, *options)


@pytest.fixture
def course(tmp_path):
    """The example assignment, extended from another folder with a held-out mutant and decoy."""
    folder = tmp_path / "the course"
    (folder / "held").mkdir(parents=True)
    (folder / "held/secret.toml").write_text(SECRET)
    shutil.copy(INTERVALS / "decoys/by_points.py", folder / "held/secret_decoy.py")
    lines = [f"extends = {json.dumps(str(INTERVALS))}", "[held_out]", 'mutants = "held"', 'decoys = "held"']
    (folder / "assignment.toml").write_text("\n".join(lines))
    return folder


@pytest.fixture
def good_work():
    """It kills the six public mutants and not the held-out one, and is saved and nested untidily."""
    return {
        "hw 3/test_intervals-1.py": (INTERVALS / "test_model.py").read_text().encode("utf-16"),
        "hw 3/intervals.py": (INTERVALS / "reference.py").read_text(),
    }
