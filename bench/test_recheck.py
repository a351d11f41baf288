"""A student's `check` after one edit, beside a cold one.

Each `check` is a new process on one core, and its CPU time includes its children's. What is asserted is that
the report after all the edits is the one that an empty cache gives.
"""

import shutil
from pathlib import Path

from .baseline import check

ROOT = Path(__file__).parents[1]
# `pool` is the function that most properties run, and `predict` is at the median.
FUNCTIONS = ("head_metrics", "predict", "pool")


def edit(path, function):
    """Add a statement that changes nothing, at the end of a function."""
    before, mark, rest = path.read_text().partition(f"\ndef {function}(")
    body, gap, after = rest.partition("\n\n\n")
    assert gap
    path.write_text(f"{before}{mark}{body}\n    pass{gap}{after}")


def test_check_after_an_edit(benchmark, tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    code = Path(shutil.copy(ROOT / "impl" / "heads.py", work))
    tests = Path(shutil.copy(ROOT / "bench" / "class_suite.py", work / "test_heads.py"))
    cold, _ = benchmark.pedantic(check, (work, tmp_path / "cache"), rounds=1)
    print(f"\na cold check: {cold:.1f} CPU s")
    for path, function in [*((code, name) for name in FUNCTIONS), (tests, "test_one_reward_for_each_row")]:
        edit(path, function)
        seconds, report = check(work, tmp_path / "cache")
        benchmark.extra_info[function] = seconds / cold
        print(f"after an edit to {function}: {seconds:.1f} CPU s, {seconds / cold:.0%} of that")
    assert report == check(work, tmp_path / "empty")[1]
