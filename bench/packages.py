"""Real projects from PyPI, fetched when a benchmark needs them, and a timed command."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    source: str

    @cached_property
    def _archive(self) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            options = ["--no-deps", "--no-binary", self.name, "--dest", scratch]
            subprocess.run([*PIP, "download", *options, f"{self.name}=={self.version}"], check=True)
            return next(Path(scratch).iterdir()).read_bytes()

    def fetch(self, tree: Path) -> Path:
        """Unpack the source distribution, unchanged, as `tree`."""
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(fileobj=io.BytesIO(self._archive)) as tar:
            tar.extractall(scratch, filter="data")
            shutil.move(next(Path(scratch).iterdir()), tree)
        return tree


INFLECTION = Package("inflection", "0.6.1", "inflection")
# The last release with no compiled part.
NUMPY_FINANCIAL = Package("numpy-financial", "1.0.0", "numpy_financial")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float


def timed(tree: Path, arguments: list[str], codes: tuple[int, ...] = (0,), **variables: str) -> Cost:
    """Run `python ARGUMENTS` in `tree`. It must end with one of `codes`."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=tree,
        env=os.environ | ONE_THREAD | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode in codes, done.stdout[-3000:]
    return Cost(seconds, sum(after[:2]) - sum(before[:2]))


def headcheck(tree: Path, source: str, ids: list[str], *options: str) -> tuple[Cost, dict[str, str]]:
    """The cost of these mutants from an empty cache, and their statuses."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        command = ["-P", "-m", "headcheck", "mutate", "--generated", "--source", source, *options]
        command += ["--json", str(report), *(f"--only={mutant}" for mutant in ids)]
        cost = timed(tree, command, (0, 1), HEADCHECK_CACHE_DIR=scratch)
        found = json.loads(report.read_bytes())
    assert [test for test in found["tests"] if not test["valid"] and test["cause"] != "skipped"] == []
    statuses = {entry["id"]: entry["status"] for entry in found["mutants"]}
    assert statuses.keys() == set(ids)
    return cost, statuses
