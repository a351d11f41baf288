"""What a class costs: `pytest bench/test_class.py -m full -s`, on an idle machine.

`headcheck grade` runs from a cold start, with containment and decoys on, on distinct suites from
make_class.py. The baseline starts one `pytest -x` process for each mutant, as many at a time as there are
cores; it runs neither the reference nor a decoy. It is timed on the class's first few suites, and must find
the same kills in them. HEADCHECK_BENCH_CLASS=30,300,3 sets the two class sizes and how many suites.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass

import psutil
import pytest

from headcheck.engine.local import available_cores

from .baseline import process_per_mutant
from .make_class import make_class

pytestmark = pytest.mark.full

SMALL, LARGE, SAMPLE = map(int, os.environ.get("HEADCHECK_BENCH_CLASS", "30,300,3").split(","))


@dataclass(frozen=True)
class Cost:
    students: int
    seconds: float
    tree_mib: float  # the peak of all processes' proportional set sizes together, sampled each second
    grader_mib: float  # the peak resident size of the process that holds the class

    def __str__(self):
        return (
            f"{self.students} submissions on {available_cores()} cores: {self.seconds:.1f} s, "
            f"{self.seconds / self.students:.2f} s each; "
            f"peak {self.tree_mib:.0f} MiB in all, {self.grader_mib:.0f} MiB in the grader"
        )


def grade(root, students):
    make_class(root / "class", students)
    command = [sys.executable, "-m", "headcheck", "grade", root / "class", "--out", root / "out"]
    tree = own = 0
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        grader = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                own = max(own, grader.memory_info().rss)
                tree = max(tree, sum(map(proportional_size, [grader, *grader.children(recursive=True)])))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
    seconds = time.perf_counter() - start
    assert process.returncode == 0
    for path in (root / "out" / "reports").iterdir():
        assert all(test["valid"] for test in json.loads(path.read_bytes())["check"]["mutate"]["tests"]), path
    return Cost(students, seconds, tree / 2**20, own / 2**20)


def proportional_size(process):
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return 0


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    return root, grade(root, SMALL)


def test_a_submission_beside_a_process_per_mutant(small, benchmark, tmp_path):
    root, cost = small
    suites = sorted((root / "class").iterdir())[:SAMPLE]
    seconds, kills = benchmark.pedantic(process_per_mutant, (suites, tmp_path), rounds=1)
    ratio = (seconds / len(suites)) / (cost.seconds / cost.students)
    benchmark.extra_info.update(asdict(cost), baseline_seconds_each=seconds / len(suites), ratio=ratio)
    print(f"\n{cost}\na process per mutant: {seconds / len(suites):.1f} s each, {ratio:.1f} times as long")
    assert kills == {
        (suite.name, mutant["id"]): mutant["status"] in ("killed", "timeout")
        for suite in suites
        for mutant in json.loads((root / "out/reports" / f"{suite.name}.json").read_bytes())["check"][
            "mutate"
        ]["mutants"]
    }
    print(f"the target of 20 is {'met' if ratio >= 20 else 'MISSED'}")


def test_time_grows_with_the_class_and_memory_does_not(small, benchmark, tmp_path):
    _, before = small
    after = benchmark.pedantic(grade, (tmp_path, LARGE), rounds=1)
    benchmark.extra_info.update(small=asdict(before), large=asdict(after))
    print(f"\n{before}\n{after}\n{after.seconds / before.seconds:.1f} times as long")
    assert after.tree_mib <= 1.15 * before.tree_mib
    assert after.grader_mib <= 1.15 * before.grader_mib
