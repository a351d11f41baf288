"""What the engine's benchmarks time: a `pytest -x` process for each mutant on every core, and a `check`."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from headcheck.course.assignment import load_assignment
from headcheck.engine.local import available_cores


def check(folder, cache, jobs="1", variables=()):
    """The CPU seconds that `headcheck check` takes, and its report."""
    report, before = cache.with_suffix(".json"), resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "headcheck", "check", folder, "--jobs", jobs, "--json", report]
    environment = os.environ | {"HEADCHECK_CACHE_DIR": str(cache)} | dict(variables)
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(after[:2]) - sum(before[:2]), json.loads(report.read_bytes())


def process_per_mutant(suites, root):
    """The seconds that it takes, and each suite's kills."""
    assignment = load_assignment("heads")
    folders = {}
    for suite in suites:
        for mutant in assignment.mutants:
            if mutant.graded:
                folder = folders[suite.name, mutant.id] = shutil.copytree(
                    suite, root / suite.name / mutant.id
                )
                (folder / "heads.py").write_text(mutant.apply(assignment.reference), "utf-8")

    def killed(folder):
        # Plugins that happen to be installed are not the baseline's cost.
        variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-x", "-q", f"--basetemp={folder / 'tmp'}"]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stdout
        return done.returncode == 1

    start = time.perf_counter()
    with ThreadPoolExecutor(available_cores()) as pool:
        kills = dict(zip(folders, pool.map(killed, folders.values()), strict=True))
    return time.perf_counter() - start, kills
