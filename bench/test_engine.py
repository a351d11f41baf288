"""The engine beside a process for each mutant, and the commands whose delay a user feels.

Each command is a new process, timed from its start to its exit. The figures are reported beside their
targets; what is asserted is that both sides give the same verdicts.
"""

import json
import os
import subprocess
import sys
import time

import pytest

from .baseline import process_per_mutant
from .make_class import make_class


def headcheck(*arguments, cache=""):
    """The seconds that the command takes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "headcheck", *arguments]
    done = subprocess.run(command, env=os.environ | {"HEADCHECK_CACHE_DIR": str(cache)}, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return time.perf_counter() - start


def test_mutate_beside_a_process_per_mutant(benchmark, tmp_path):
    suite, report = make_class(tmp_path / "class", 1)[0].parent, tmp_path / "report.json"
    baseline, kills = process_per_mutant([suite], tmp_path / "baseline")
    arguments = ("mutate", suite, "--json", report)
    cold = benchmark.pedantic(headcheck, arguments, {"cache": tmp_path / "cache"}, rounds=1)
    cached = headcheck(*arguments, cache=tmp_path / "cache")
    mutants = json.loads(report.read_bytes())["mutants"]
    assert {(suite.name, m["id"]): m["status"] in ("killed", "timeout") for m in mutants} == kills
    benchmark.extra_info.update(baseline=baseline, cold=cold, cached=cached, ratio=baseline / cold)
    print(
        f"\na process per mutant {baseline:.1f} s; cold {cold:.1f} s: {baseline / cold:.1f} times (target 10)"
    )
    print(f"from the cache {cached:.2f} s (target 1)")


@pytest.mark.parametrize(("command", "rounds", "target"), [("--help", 10, 0.3), ("verify --no-cache", 1, 30)])
def test_command(benchmark, command, rounds, target):
    seconds = benchmark.pedantic(headcheck, command.split(), rounds=rounds)
    print(f"\nheadcheck {command}: {seconds:.2f} s (target {target})")
