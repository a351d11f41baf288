"""Find the tests that pass under plain pytest in the user's checkout, and not in the workspace.

The plain run loads this module as a plugin, to tell which tests passed.
"""

import json
import os
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from headcheck.engine.isolated import run_isolated
from headcheck.engine.model import SESSION, Plan, file_of, is_test, is_within
from headcheck.engine.runner import REFERENCE, Runner
from headcheck.engine.validity import SLOWDOWN, Cause, Drop, Validation

_RESULTS = "headcheck-passed.json"
_OURS = "passes in the checkout and not in headcheck's copy, so the fault is headcheck's. There it"
_passed: dict[str, bool] = {}


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or report.failed:
        _passed[report.nodeid] = report.passed and not hasattr(report, "wasxfail")


def pytest_sessionfinish(session: Any) -> None:
    passed = [item for item in getattr(session, "items", ()) if _passed.get(item.nodeid)]
    places = [(str(item.path), item.nodeid.partition("::")[2]) for item in passed]
    Path(tempfile.gettempdir(), _RESULTS).write_text(json.dumps(places))


def _passing_in_place(runner: Runner, validation: Validation, targets: Collection[str]) -> set[str]:
    """pytest's ids of the tests that pass there. Whatever they write is taken back."""
    suite, root = runner.suite, Path(runner.suite.origin or "")
    arguments = [*suite.options, "-oaddopts=", "-p", __name__, "--continue-on-collection-errors"]
    arguments.append(f"--rootdir={root / suite.rootdir}")
    if suite.ini:
        arguments += ["-c", str(root / suite.ini)]
    else:  # pytest would look for conftest files in every folder above, readable or not
        arguments += ["-c", os.devnull, f"--confcutdir={root / suite.rootdir}"]
    seconds = runner.limits.test_seconds + SLOWDOWN * sum(test.seconds for test in validation.tests.values())
    with run_isolated(
        suite,
        "pytest",
        [*arguments, "-ocache_dir=$TMPDIR/cache", *(str(root / target) for target in targets)],
        seconds=seconds,
        variables={"PYTHONDONTWRITEBYTECODE": "1", "PYTEST_ADDOPTS": ""},
        in_place=True,
    ) as run:
        results = run.space.temp / _RESULTS
        places = json.loads(results.read_text()) if results.exists() else []
    return {f"{Path(os.path.relpath(file, root)).as_posix()}::{name}" for file, name in places}


def blame_the_workspace(runner: Runner, validation: Validation, skips_too: bool) -> None:
    """Give the cause OURS to each test or file that is left out, though plain pytest passes it."""
    causes = {Cause.FAILS, Cause.UNLOADABLE, Cause.UNFINISHED}
    if skips_too:
        causes.add(Cause.SKIPPED)
    suspects = {
        test for test, drop in validation.dropped.items() if drop.cause in causes and not drop.by_limit
    }

    def among(passed: set[str]) -> set[str]:
        def passes(place: str) -> bool:
            if is_test(place) and validation.name(place) in passed:
                return True
            return any(place == SESSION or is_within(test, [place]) for test in passed)

        return set(filter(passes, suspects))

    # Their files are a quick first look. A test may also pass alone and fail among the others.
    files = {file_of(test) for test in suspects} & runner.suite.files.keys()
    if files and SESSION not in suspects:
        suspects = among(_passing_in_place(runner, validation, sorted(files)))
    if suspects:
        suspects = among(_passing_in_place(runner, validation, runner.suite.targets))
    if suspects:  # one that passes now, it left out by chance
        others = frozenset(validation.excluded - suspects)
        outcomes = runner.sweep(REFERENCE, Plan(exclude=others)).outcomes
        suspects &= {outcome.id for outcome in outcomes if outcome.status != "passed"}
    for test in sorted(suspects):
        reason = re.sub(",? on the reference", "", validation.dropped[test].reason, count=1)
        validation.drop(test, Drop(Cause.OURS, f"{_OURS} {reason.replace('skipped', 'is skipped', 1)}"))
