"""Are the verdicts those of plain pytest? `pytest bench/test_agreement.py -m full -s`

A seeded sample of the generated mutants of two real packages, half from each, is judged by headcheck with
no settings. Each mutant is then written into a new copy of its package, where a new pytest process runs the
whole suite, up to its first failure. HEADCHECK_BENCH_AGREEMENT=100,0 sets the sample's size and seed.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from headcheck.engine.cache import Cache
from headcheck.engine.local import available_cores
from headcheck.generated.plan import plan
from headcheck.generated.target import project

from .packages import INFLECTION, NUMPY_FINANCIAL, ONE_THREAD, headcheck

pytestmark = pytest.mark.full

PACKAGES = (INFLECTION, NUMPY_FINANCIAL)
SIZE, SEED = map(int, os.environ.get("HEADCHECK_BENCH_AGREEMENT", "100,0").split(","))
CPU_SECONDS = 15  # either suite takes under 2, with Python's start
# `python -m pytest`, within limits on CPU time and memory.
PYTEST = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS}, {CPU_SECONDS}))
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
runpy.run_module("pytest", run_name="__main__", alter_sys=True)
"""
VERDICTS = {"killed": "killed", "timeout": "timeout", "survived": "survived", "uncovered": "survived"}


def fresh_verdict(tree, mutant=None):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(tree, Path(scratch, "copy"))
        if mutant:
            (copy / mutant.file).write_text(mutant.mutant.apply(mutant.source), encoding="utf-8")
        command = [sys.executable, "-c", PYTEST, "-x", "-q", "--tb=no"]
        code = subprocess.run(command, cwd=copy, env=os.environ | ONE_THREAD, capture_output=True).returncode
    # 2 is a test file that cannot be imported; the CPU limit ends a process by a signal.
    return "timeout" if code < 0 else {0: "survived", 1: "killed", 2: "killed"}[code]


def judge(package, folder):
    """How many mutants the package has, and for each of the sample, our status and plain pytest's verdict."""
    tree = package.fetch(folder / package.name)
    assert fresh_verdict(tree) == "survived"
    mutants = plan(project([tree / package.source]), Cache(enabled=False))
    sample = random.Random(SEED).sample(mutants, min(len(mutants), SIZE // len(PACKAGES)))
    _, ours = headcheck(tree, package.source, [mutant.id for mutant in sample], "--no-explain")
    with ThreadPoolExecutor(available_cores()) as pool:
        fresh = pool.map(partial(fresh_verdict, tree), sample)
        return len(mutants), {m.id: (ours[m.id], verdict) for m, verdict in zip(sample, fresh, strict=True)}


def test_verdicts_equal_those_of_a_fresh_process(benchmark, tmp_path):
    judged = benchmark.pedantic(lambda: [judge(package, tmp_path) for package in PACKAGES], rounds=1)
    pairs = {}
    for package, (generated, sample) in zip(PACKAGES, judged, strict=True):
        statuses = dict(Counter(ours for ours, _ in sample.values()).most_common())
        benchmark.extra_info[package.name] = {"generated": generated, "statuses": statuses}
        print(f"\n{package.name} {package.version}: {len(sample)} of {generated} mutants; {statuses}")
        pairs |= sample

    differing = {mutant: pair for mutant, pair in pairs.items() if VERDICTS.get(pair[0]) != pair[1]}
    benchmark.extra_info.update(sampled=len(pairs), disagreements=len(differing))
    print(f"{len(differing)} disagreements in {len(pairs)} mutants")
    assert differing == {}
    assert {"killed", "survived"} <= {fresh for _, fresh in pairs.values()}, "one verdict alone shows little"
