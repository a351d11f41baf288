"""Real projects from PyPI, fetched when a benchmark needs them, and a timed command."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
import venv
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
MAX_BYTES = 4 * 2**30  # for each process of a timed command


@dataclass(frozen=True)
class Installed:
    """A source tree, and the virtual environment in which it is installed editable."""

    tree: Path
    environment: Path

    @property
    def python(self) -> Path:
        return self.environment / "bin" / "python"

    def run(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        """Run `python ARGUMENTS` in the tree, with the environment activated."""
        path = os.pathsep.join([str(self.python.parent), os.environ["PATH"]])
        return subprocess.run(
            [self.python, *arguments],
            cwd=self.tree,
            env=os.environ | ONE_THREAD | {"PATH": path} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )


@dataclass(frozen=True)
class Package:
    """A source distribution, and the part of it to mutate."""

    name: str
    version: str
    source: str
    habits: str = ""  # what it does that others in the sweep do not
    needs: tuple[str, ...] = ()  # to run its tests
    parts: int = 1  # of a large module, the sweep runs the first of this many shards
    pip_options: tuple[str, ...] = ()  # to fetch and to install it

    @cached_property
    def _archive(self) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            options = ["--no-deps", "--no-binary", self.name, "--dest", scratch, *self.pip_options]
            subprocess.run([*PIP, "download", *options, f"{self.name}=={self.version}"], check=True)
            return next(Path(scratch).iterdir()).read_bytes()

    def fetch(self, tree: Path) -> Path:
        """Unpack the source distribution, unchanged, as `tree`."""
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(fileobj=io.BytesIO(self._archive)) as tar:
            tar.extractall(scratch, filter="data")
            shutil.move(next(Path(scratch).iterdir()), tree)
        return tree

    def install(self, folder: Path) -> "Installed":
        """Unpack it in `folder`, and install it there as its developer would, unless that has been done.

        The new virtual environment also sees this one's packages, so torch and headcheck are not fetched.
        """
        found = Installed(folder / "tree", folder / "env")
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self.fetch(found.tree)
            venv.create(found.environment, symlinks=True)
            site = Path(sysconfig.get_path("purelib", "venv", {"base": found.environment}))
            (site / "zz_shared.pth").write_text(
                f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
            )
            wanted = [*self.pip_options, *self.needs, "--editable", found.tree]
            subprocess.run([found.python, *PIP[1:], "install", *wanted], check=True)
            (folder / "installed").touch()
        return found


INFLECTION = Package("inflection", "0.6.1", "inflection")
# The last release with no compiled part.
NUMPY_FINANCIAL = Package("numpy-financial", "1.0.0", "numpy_financial")

# One small module each, of projects with different habits.
SWEEP = (
    Package("humanize", "4.12.3", "src/humanize/filesize.py", "hatch; warnings as errors", ("freezegun",)),
    Package(
        "async-timeout", "4.0.3", "async_timeout/__init__.py", "asyncio", ("pytest-asyncio", "pytest-cov")
    ),
    Package(
        "itsdangerous",
        "2.2.0",
        "src/itsdangerous/encoding.py",
        "flit; pytest 8",
        ("freezegun", "pytest<9"),
        parts=6,
    ),
    Package("shortuuid", "1.0.13", "shortuuid/cli.py", "Poetry; a console script; unittest"),
    Package("markupsafe", "3.0.2", "src/markupsafe/_native.py", "a C extension beside the Python"),
    Package("semver", "3.0.4", "src/semver/cli.py", "doctests; a console script", ("pytest-cov",), parts=3),
    Package("cachetools", "5.5.2", "src/cachetools/keys.py", "unittest; mixins"),
    Package("inflection", "0.6.1", "inflection/__init__.py", "tables at module level", parts=8),
    Package("pytorch-warmup", "0.2.0", "pytorch_warmup/untuned.py", "torch; optimizers", parts=2),
    Package(
        "entmax",
        "1.0",
        "entmax/losses.py",
        "torch; custom gradients",
        parts=24,
        pip_options=("--no-build-isolation",),  # its setup.py imports torch
    ),
    Package("numpy-financial", "1.0.0", "numpy_financial/_financial.py", "NumPy; Decimal", parts=2),
    Package("transforms3d", "0.4.2", "transforms3d/reflections.py", "NumPy; a slow suite", parts=12),
)


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float


def _limit_memory() -> None:
    """A mutant may allocate without end, and not every tool stops it."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))


def timed(
    tree: Path,
    arguments: list[str],
    codes: tuple[int, ...] = (0,),
    program: Path | str = sys.executable,
    **variables: str,
) -> Cost:
    """Run `PROGRAM ARGUMENTS` in `tree`. It must end with one of `codes`."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(
        [program, *arguments],
        cwd=tree,
        preexec_fn=_limit_memory,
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
