"""How many survivors of real projects get a written test, and at what cost? `tox -e writing`

The survivors of one module each of five source distributions are listed, with labels, in
writing_survivors.toml. The cost is the CPU time of all processes while tests are captured, searched for,
proven and saved. HEADCHECK_BENCH_WRITING=roma,entmax runs only those projects, and checks no share.
"""

import contextlib
import os
import tomllib
from collections import Counter
from pathlib import Path

import psutil
import pytest

from headcheck import api
from headcheck.gate.writing.run import Writer

from .packages import INFLECTION, Package, timed

pytestmark = pytest.mark.full

# Each project, with the tests that are run for its module.
PROJECTS = {
    INFLECTION: ["test_inflection.py"],
    Package("numpy-financial", "1.0.0", "numpy_financial/_financial.py"): ["numpy_financial/tests"],
    Package("entmax", "1.0", "entmax/activations.py"): ["entmax/test_topk.py", "entmax/test_mask.py"],
    Package("roma", "1.6", "roma/euler.py"): ["test/test_euler.py"],
    Package("pytorch-warmup", "0.2.0", "pytorch_warmup/base.py"): ["test/test_base.py"],
}
LABELS = tomllib.loads(Path(__file__).with_name("writing_survivors.toml").read_text())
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
    write = Writer.write

    def timed_write(*arguments):
        start = cpu_seconds()
        written = write(*arguments)
        counts["seconds"] = cpu_seconds() - start
        return written

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tree)
        patch.setattr(Writer, "write", timed_write)
        choice = {"source": package.source, "only": list(labels), "quick": True, "no_cache": True, "jobs": 1}
        report = api.gate(PROJECTS[package], **choice, write_tests="written")
    report.write(folder / f"{package.name}.json", "json")

    assert {entry["id"] for entry in report["mutants"] if "written" in entry} == labels.keys()
    for entry in report["mutants"]:
        groups = ["survivors", *["differed"] * (entry["kind"] == "unnoticed")]
        for group in [*groups, *["real"] * (labels[entry["id"]] == "real")]:
            counts[group] += 1
            counts[f"{group} with a test"] += bool(entry["written"]["test"])
    counts["tests"] = len({entry["written"]["test"] for entry in report["mutants"]} - {None})
    if counts["tests"]:
        timed(tree, ["-m", "pytest", "-q", "written"])  # they pass under the project's plain pytest
    print(f"\n{line(package.name, counts)}")
    return counts


def line(name, counts):
    shares = [f"{g} {counts[f'{g} with a test']}/{counts[g]}" for g in ("survivors", "differed", "real")]
    each = counts["seconds"] / counts["survivors"]
    return f"{name}: with a test: {', '.join(shares)}; {counts['tests']} tests; {each:.1f} CPU s a survivor"


@pytest.fixture(scope="module")
def total(tmp_path_factory):
    packages = [package for package in PROJECTS if package.name in CHOSEN]
    assert len(packages) == len(CHOSEN), f"choose among {', '.join(LABELS)}"
    total = sum((measure(package, tmp_path_factory.mktemp("writing")) for package in packages), Counter())
    print(line("all", total))
    if len(packages) < len(PROJECTS):
        pytest.skip("the shares are of all five projects")
    return total


def test_survivors_that_behaved_differently_get_a_test(total):
    assert total["differed with a test"] >= 0.9 * total["differed"] > 0


@pytest.mark.xfail(
    reason="23 of 33: most of the rest need another string", raises=AssertionError, strict=True
)
def test_most_real_survivors_get_a_test(total):
    assert total["real with a test"] >= 0.7 * total["real"]
