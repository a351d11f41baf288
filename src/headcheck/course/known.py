"""What runs of the instructor's own code show: the properties' cases, witnesses, and how each mutant fails.

None of it depends on a student, so it is found once for a class, and cached.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from headcheck.course.assignment import Assignment
from headcheck.course.options import Options, runner_for
from headcheck.course.patches import Curated
from headcheck.engine.hunt import Hunter
from headcheck.engine.model import Executor, Outcome, Plan, file_of
from headcheck.engine.runner import REFERENCE, Runner
from headcheck.engine.validation import validate

# A class shares an executor. Each of its questions has a lock, and then an answer.
_ASKED: WeakKeyDictionary[Executor, dict[object, tuple[threading.Lock, list[Any]]]] = WeakKeyDictionary()


@dataclasses.dataclass
class Known:
    """The answers for one assignment. Thread-safe."""

    assignment: Assignment
    executor: Executor
    options: Options
    _hunter: Hunter | None = None

    def _once(self, find: Callable[[], object], *question: object) -> Any:
        key = (self.assignment.fingerprint, self.options.seed, self.options.profile, *question)
        lock, found = _ASKED.setdefault(self.executor, {}).setdefault(key, (threading.Lock(), []))
        with lock:
            if not found:
                if (answer := self.options.cache.get(key)) is None:
                    self.options.cache.put(key, answer := find())
                found.append(answer)
            return found[0]

    def _runner(self, *files: str) -> Runner:
        secret = not {*files}.isdisjoint(self.assignment.held_out_files)
        suite = dataclasses.replace(
            self.assignment.suites[-1 if secret else 0], targets=files, independent=False
        )
        return runner_for(self.assignment, self.executor, self.options, suite)

    def cases(self) -> dict[str, str]:
        """The name of each case of every property, by its id. Empty if they cannot be collected."""

        def collect() -> dict[str, str]:
            records = [
                self._runner(*suite.targets).run(REFERENCE, Plan(collect_only=True))
                for suite in self.assignment.suites
            ]
            if any(record.failure for record in records):
                return {}
            return {test: record.name(test) for record in records for test in record.collected}

        return dict(self._once(collect, "cases"))

    def failure(self, mutant: Curated, test: str) -> Outcome | None:
        """How one property fails on a mutant, with its shrunk example."""

        def run() -> dict[str, Any]:
            runner, plan = self._runner(file_of(test)), Plan(select=(test,), explain=True, shrink=True)
            failed = runner.run(runner.variant(mutant), plan).failure
            return {"reason": failed.reason, "details": failed.details} if failed else {}

        found = self._once(run, "failure", mutant.id, test)
        return Outcome(test, "failed", **found) if found else None

    def failing(self, mutant: Curated, file: str) -> set[str]:
        """The properties of one file that fail on a mutant."""

        def run() -> list[str]:
            runner = self._runner(file)
            return [o.id for o in runner.sweep(runner.variant(mutant), Plan(), max_hangs=1).outcomes if o.bad]

        return set(self._once(run, "failing", mutant.id, file))

    def witness(self, mutant: Curated) -> dict[str, str]:
        """An input on which the properties tell a mutant from the reference. Empty if they do not."""

        def killer() -> str:
            if self._hunter is None:
                runner = self._runner(*self.assignment.suite.targets)
                self._hunter = Hunter(runner, validate(runner, repeats=0))
            return self._hunter.hunt(mutant).killed_by or ""

        test = self._once(killer, "killer", mutant.id)
        failed = self.failure(mutant, test) if test else None
        # A plain test's reason has the values.
        return {"actual": failed.reason, **failed.details} if failed else {}
