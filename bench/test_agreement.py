"""The gate on real projects: does it run, is it right, and does it put the real survivors first?

`tox -e sweep` runs the gate with no settings on one module of each source distribution in `SWEEP`. A seeded
sample of each module's mutants is then written into the tree, where a new pytest process runs the whole
suite, up to its first failure.

HEADCHECK_BENCH_AGREEMENT=8,0 sets the sample's size for each project, and its seed.
HEADCHECK_BENCH_PACKAGES names a folder that keeps the installed projects, and their reports, between runs.
"""

import functools
import json
import os
import random
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from headcheck.gate.reporting.ranking import Rank, rank
from headcheck.gate.reporting.report import is_alive
from headcheck.mutants.operators.source import line_starts

from .packages import SWEEP

pytestmark = pytest.mark.full

SIZE, SEED = map(int, os.environ.get("HEADCHECK_BENCH_AGREEMENT", "8,0").split(","))
LABELS = Path(__file__).parent / "survivors.toml"
CPU_SECONDS = 60  # the slowest suite takes under 20
# `python -m pytest`, within limits on CPU time and memory.
PYTEST = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS}, {CPU_SECONDS}))
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
runpy.run_module("pytest", run_name="__main__", alter_sys=True)
"""


def run_gate(project, package, report, *options):
    command = ["-P", "-m", "headcheck", "mutate", "--generated", "--source", package.source]
    done = project.run(*command, "--no-cache", f"--json={report}", *options)
    assert done.returncode in (0, 1), done.stderr[-3000:]
    return json.loads(report.read_bytes())


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """Installs a package and runs the gate on it, once. Gives the installation and the report."""
    home = Path(os.environ.get("HEADCHECK_BENCH_PACKAGES") or tmp_path_factory.mktemp("packages")).resolve()

    @functools.cache
    def gate(package):
        project, report = package.install(home / package.name), home / package.name / "report.json"
        return project, run_gate(project, package, report, f"--shard=1/{package.parts}")

    return gate


def mutated(source, entry):
    starts = line_starts(source)
    start, end = (starts[at["line"] - 1] + at["column"] - 1 for at in entry["location"].values())
    return source[:start] + entry["replacement"] + source[end:]


def passes_plain_pytest(project, report, entry=None):
    """Whether the suite passes with this mutant, less the tests that fail on the unchanged code."""
    failing = [test["id"] for test in report["tests"] if not test["valid"] and test.get("cause") != "skipped"]
    file = project.tree / next(iter(report["sources"]))
    original = file.read_bytes()
    try:
        if entry:
            file.write_text(mutated(report["sources"][entry["file"]], entry), encoding="utf-8")
        for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
            compiled.unlink()
        options = ["-x", "-q", "--tb=no", *(f"--deselect={test}" for test in failing)]
        # The plugins of the shared environment that this project's developer would not have.
        options += ["-pno:headcheck", "-pno:benchmark", "-pno:xdist"]
        return project.run("-B", "-c", PYTEST, *options).returncode == 0
    finally:
        file.write_bytes(original)


@pytest.mark.parametrize("package", SWEEP, ids=lambda package: package.name)
def test_verdicts_equal_those_of_plain_pytest(benchmark, gated, package):
    project, report = benchmark.pedantic(gated, [package], rounds=1)
    statuses = Counter(entry["status"] for entry in report["mutants"])
    assert statuses["killed"] and not statuses["error"]
    assert passes_plain_pytest(project, report)

    shuffled = random.Random(SEED).sample(report["mutants"], len(report["mutants"]))
    alive = [entry for entry in shuffled if is_alive(entry)][: SIZE // 2]
    sample = alive + [entry for entry in shuffled if not is_alive(entry)][: SIZE - len(alive)]
    differing = [e["id"] for e in sample if passes_plain_pytest(project, report, e) != is_alive(e)]
    benchmark.extra_info.update(statuses=dict(statuses), sampled=len(sample), disagreements=len(differing))
    print(f"\n{package.name} {package.version}: {dict(statuses)}; {len(differing)} of {len(sample)} differ")
    assert differing == []


def survivors(report):
    return [entry for entry in report["mutants"] if entry["status"] == "survived"]


def searched(package, project, report):
    """The survivors again, once `--write-tests` has looked for inputs that tell them apart."""
    if not survivors(report):
        return []
    with tempfile.TemporaryDirectory(dir=project.tree, prefix="written") as folder:
        result = Path(folder, "report.json")
        options = ["--quick", f"--write-tests={folder}", *(f"--only={e['id']}" for e in survivors(report))]
        return survivors(run_gate(project, package, result, *options))


UNSEARCHED = pytest.mark.xfail(
    reason="most real survivors need an input that no test gives", raises=AssertionError, strict=True
)


@pytest.mark.parametrize(
    "search", [pytest.param(False, id="recorded calls", marks=UNSEARCHED), pytest.param(True, id="searched")]
)
def test_the_survivors_put_first_are_real(gated, search):
    labels, counts = tomllib.loads(LABELS.read_text("utf-8")), Counter()
    for package in SWEEP:
        project, report = gated(package)
        for entry in searched(package, project, report) if search else survivors(report):
            if label := labels.get(package.name, {}).get(entry["id"]):
                counts[label.partition(":")[0], rank(entry) is Rank.PROVEN] += 1
    first, real = counts["real", True] + counts["noise", True], counts["real", True] + counts["real", False]
    print(
        f"\n{counts.total()} labelled survivors, {real} of them real. Of the {first} put first, "
        f"{counts['noise', True]} are noise and {counts['real', True]} real."
    )
    assert counts.total() >= 100
    assert counts["noise", True] < first / 5 and counts["real", True] >= real / 2
