"""Find witnesses: shrunk inputs on which the properties tell a mutant from the reference."""

import dataclasses
import threading

from headcheck.course.assignment import Assignment
from headcheck.course.options import Options, runner_for
from headcheck.course.patches import Curated
from headcheck.engine.hunt import Hunter
from headcheck.engine.model import Executor, Plan
from headcheck.engine.parallel import thread_map
from headcheck.engine.validation import validate

_FOUND: dict[tuple[str, str, str], dict[str, str]] = {}  # a class shares them
_LOCK = threading.Lock()


def witnesses(
    assignment: Assignment, executor: Executor, options: Options, mutants: list[Curated]
) -> dict[str, dict[str, str]]:
    """A witness for each mutant, by its id. A mutant that the properties do not kill has none."""
    keys = {mutant.id: ("witness", assignment.fingerprint, mutant.id) for mutant in mutants}
    with _LOCK:
        for key in keys.values():
            if key not in _FOUND and (cached := options.cache.get(key)) is not None:
                _FOUND[key] = cached
        if missing := [mutant for mutant in mutants if keys[mutant.id] not in _FOUND]:
            options.progress.stage("Finding a witness for each survivor", len(missing))
            plain = dataclasses.replace(options, seed=0, profile="default", timeout=None)
            runner = runner_for(assignment, executor, plain, assignment.suite)
            hunter = Hunter(runner, validate(runner, repeats=0))

            def find(mutant: Curated) -> None:
                details: dict[str, str] = {}
                if killer := hunter.hunt(mutant).killed_by:
                    plan = Plan(select=(killer,), explain=True, shrink=True)
                    if failure := runner.run(runner.variant(mutant), plan).failure:
                        details = dict(failure.details)
                        if "actual" not in details:  # a plain test: its message has the values
                            details["actual"] = failure.reason
                _FOUND[keys[mutant.id]] = details
                options.cache.put(keys[mutant.id], details)
                options.progress.step()

            thread_map(find, missing, executor.slots)
        return {name: _FOUND[key] for name, key in keys.items() if _FOUND[key]}
