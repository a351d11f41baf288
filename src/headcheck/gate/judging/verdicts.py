"""Get the validation and the verdicts of one run: from the cache where they stand, else from the engine."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from headcheck.engine.cache import Cache
from headcheck.engine.caching.reuse import Reuse
from headcheck.engine.hunt import Hunter, Verdict
from headcheck.engine.model import Executor
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation, validate
from headcheck.gate.explaining.explain import Explanation, explain
from headcheck.gate.finding.plan import Planned
from headcheck.gate.finding.selection import Selection, in_turns
from headcheck.gate.project.target import Target
from headcheck.support.progress import Progress


class Verdicts:
    """The runs that a report rests on. Nothing outside this class knows what is cached."""

    def __init__(self, target: Target, executor: Executor, cache: Cache, progress: Progress) -> None:
        self._target, self._progress = target, progress
        self.runner = Runner(
            executor, target.environment, target.suite, target.subject, target.settings, target.limits
        )
        terms, scope = (target.decoys, target.config.repeats), (str(target.root), target.suite.targets)
        self._reuse = Reuse(self.runner, cache, terms, scope, by_function=True)
        self.found: dict[str, dict[str, Any]] = {}  # by id, the fields of an entry, as soon as they are known
        self.reused = self._reuse.reused

    @cached_property
    def validation(self) -> Validation:
        """Which tests pass on the unchanged code, and what they reach."""
        target = self._target
        return self._reuse.validate(
            lambda runner: validate(runner, target.decoys, target.config.repeats, defer=True),
            keep_failures=False,
        )

    def hunt(self, planned: Sequence[Planned], selection: Selection) -> None:
        """Put each mutant's verdict in `found`."""
        planned = in_turns(planned) if selection.spread else planned
        reuse, mutants = self._reuse, [mutant.mutant for mutant in planned]
        hunter = Hunter(
            reuse.runner,
            self.validation,
            import_error_kills=True,
            hints=reuse.killers(mutants),
            learn=True,
            spared=selection.spared.__contains__,
            quick=selection.quick,
        )

        def done(verdict: Verdict) -> None:
            lists = {"reached_by": list(verdict.reached_by), "refused": list(verdict.refused)}
            self.found[verdict.id] = dataclasses.asdict(verdict) | lists
            if verdict.id not in self.reused:
                self._progress.step()

        reuse.hunt_all(
            hunter,
            mutants,
            done,
            announce=lambda count: self._progress.stage("Running the tests on mutants", count),
            terms=lambda mutant, killer: killer is None and [mutant.id in selection.spared, selection.quick],
            afresh=bool(selection.only),
        )

    def _test_seconds(self) -> float:
        """About how long the tests have run, to give these verdicts."""
        seconds = {test: outcome.seconds for test, outcome in self.validation.tests.items()}
        total = suite = sum(seconds.values())
        for fields in self.found.values():
            if fields["status"] == "survived" and not fields["quick"]:
                total += suite
            elif fields["killed_by"]:
                total += seconds.get(fields["killed_by"], 0)
            else:
                total += sum(seconds.get(test, 0) for test in fields["reached_by"])
        return total

    def explain(self, mutants: Sequence[Planned], in_full: bool) -> None:
        """Add `kind` and `evidence` to the survivors among these mutants, after `hunt`."""
        unexplained = []
        for mutant in (mutant for mutant in mutants if self.found[mutant.id]["status"] == "survived"):
            if stored := mutant.id in self.reused and self._reuse.recall("finding", mutant.mutant):
                self.found[mutant.id] |= stored
            else:
                unexplained.append(mutant)

        def done(mutant: Planned, finding: Explanation) -> None:
            fields = {"kind": finding.kind, "evidence": finding.evidence}
            self.found[mutant.id] |= fields
            self._reuse.remember("finding", mutant.mutant, fields)
            self._progress.step()

        if unexplained:
            self._progress.stage("Comparing the survivors' calls", len(unexplained))
            explain(
                self.runner, self.validation, unexplained, done, math.inf if in_full else self._test_seconds()
            )
