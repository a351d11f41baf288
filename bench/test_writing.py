"""How many survivors of real projects get a written test, and at what cost? `tox -e writing`

The survivors of one module each of five source distributions are listed, with labels, in
writing_survivors.toml, and the tests that were written for them in writing_tests.toml. The cost is the CPU
time of all processes while tests are captured, searched for, proven and saved.
HEADCHECK_BENCH_WRITING=julius,zuko runs only those projects, and checks no share.
"""

import contextlib
import os
import subprocess
import tomllib
from collections import Counter
from pathlib import Path

import psutil
import pytest

from headcheck import api
from headcheck.gate.writing.run import Writer

from .packages import PIP, Package, timed

pytestmark = pytest.mark.full

_SURVIVAL = (
    "autograd autograd-gamma formulaic interface-meta lifelines lightning-utilities torchmetrics wrapt"
)
# Each project, with the tests that are run for its module. What it needs is installed without its own needs.
PROJECTS = {
    Package("julius", "0.2.8", "julius/lowpass.py"): "tests/test_lowpass.py",
    Package(
        "torch-optimizer", "0.3.0", "torch_optimizer/lookahead.py", needs=("pytorch-ranger",)
    ): "tests/test_optimizer_with_nn.py",
    Package("torch-pca", "1.1.0", "src/torch_pca/pca_main.py", needs=("pytest-check",)): "tests",
    Package(
        "torchsurv", "0.2.0", "src/torchsurv/loss/weibull.py", needs=tuple(_SURVIVAL.split())
    ): "tests/test_weibull.py",
    Package("zuko", "1.6.0", "zuko/nn.py"): "tests/test_nn.py",
}
LABELS = tomllib.loads(Path(__file__).with_name("writing_survivors.toml").read_text())
TEST_LABELS = tomllib.loads(Path(__file__).with_name("writing_tests.toml").read_text())
CHOSEN = os.environ.get("HEADCHECK_BENCH_WRITING", ",".join(LABELS)).split(",")


def cpu_seconds():
    """Of this process and all below it, the living and the ended."""
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def measure(package, folder):
    tree, labels, counts = package.fetch(folder / package.name), LABELS[package.name], Counter()
    write, libraries = Writer.write, folder / "libraries"
    if package.needs:
        subprocess.run([*PIP, "install", "--no-deps", "--target", libraries, *package.needs], check=True)
    if package.name == "torch-optimizer":  # that file has a case for each of thirty optimizers
        (tree / "pytest.ini").write_text("[pytest]\naddopts = -k lookahead\n")

    def timed_write(*arguments):
        start = cpu_seconds()
        written = write(*arguments)
        counts["seconds"] = cpu_seconds() - start
        return written

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tree)
        patch.setenv("PYTHONPATH", str(libraries))
        patch.setattr(Writer, "write", timed_write)
        choice = {"source": package.source, "only": list(labels), "quick": True, "no_cache": True, "jobs": 1}
        report = api.gate(PROJECTS[package], **choice, write_tests="written")
    report.write(folder / f"{package.name}.json", "json")

    assert {entry["id"] for entry in report["mutants"] if "written" in entry} == labels.keys()
    for entry in report["mutants"]:
        for group in {"survivors", labels[entry["id"]]}:
            counts[group] += 1
            counts[f"{group} with a test"] += bool(entry["written"]["test"])
    tests = {entry["written"]["test"] for entry in report["mutants"]} - {None}
    counts["tests"] = len(tests)
    counts.update(TEST_LABELS[package.name].get(test.partition("::")[2], "unlabelled") for test in tests)
    if tests:  # they pass under the project's plain pytest
        path = os.pathsep.join([str(libraries), "src"])
        timed(tree, ["-m", "pytest", "-q", "-oaddopts=", "written"], PYTHONPATH=path)
    print(f"\n{line(package.name, counts)}")
    return counts


def line(name, counts):
    shares = [f"{g} {counts[f'{g} with a test']}/{counts[g]}" for g in ("survivors", "real")]
    each = counts["seconds"] / counts["survivors"]
    tests = f"{counts['tests']} tests, {counts['merge']} fit to merge and {counts['unlabelled']} unlabelled"
    return f"{name}: with a test: {', '.join(shares)}; {tests}; {each:.1f} CPU s a survivor"


@pytest.fixture(scope="module")
def total(tmp_path_factory):
    packages = [package for package in PROJECTS if package.name in CHOSEN]
    assert len(packages) == len(CHOSEN), f"choose among {', '.join(LABELS)}"
    total = sum((measure(package, tmp_path_factory.mktemp("writing")) for package in packages), Counter())
    print(line("all", total))
    if len(packages) < len(PROJECTS):
        pytest.skip("the shares are of all five projects")
    return total


def test_two_thirds_of_the_real_survivors_get_a_test(total):
    assert total["real with a test"] >= 2 / 3 * total["real"]


def test_four_in_five_tests_are_fit_to_merge(total):
    """One that has no label yet counts as unfit."""
    assert total["merge"] >= 0.8 * total["tests"]
