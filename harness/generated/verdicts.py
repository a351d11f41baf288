"""Get the validation and the verdicts of one run: from the cache where they stand, else from the engine."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from headcheck.engine.cache import Cache, digest
from headcheck.engine.hunt import Hunter, Verdict
from headcheck.engine.model import Executor, file_of
from headcheck.engine.validation import FLAKY, Cause, Validation, validate
from headcheck.generated.explain import Finding, explain
from headcheck.generated.inputs import Inputs
from headcheck.generated.journal import EVERYTHING, Journal
from headcheck.generated.plan import Planned
from headcheck.generated.selection import Selection
from headcheck.generated.target import Target
from headcheck.generated.traces import TracingRunner
from headcheck.support.progress import Progress


def _survey(target: Target, runner: TracingRunner, key: str, cache: Cache) -> Validation:
    if not (stored := cache.get(("survey", key))):
        validation = validate(runner, target.decoys, target.config.repeats, defer=True)
        _remember(validation, key, cache)
        return validation
    return Validation.from_json(stored)


def _remember(validation: Validation, key: str, cache: Cache) -> None:
    """A test seen to be flaky stays left out, but a plain failure is worth another look next time."""
    if validation.valid and all(
        drop.cause in (Cause.FLAKY, Cause.SKIPPED) for drop in validation.dropped.values()
    ):
        cache.put(("survey", key), validation.to_json(), validation.outside)


class _Hunt:
    """The verdicts of one run, kept in step with the journal."""

    def __init__(
        self,
        runner: TracingRunner,
        validation: Validation,
        journal: Journal,
        progress: Progress,
        spared: frozenset[str],
    ) -> None:
        self._runner, self._validation, self._journal, self._progress = runner, validation, journal, progress
        self.found: dict[str, dict[str, Any]] = {}  # the fields of each mutant's entry
        self.reused: set[str] = set()
        self._valid, self._spared = digest(validation.valid), spared

    def _keep(self, mutant: Planned, fields: dict[str, Any]) -> None:
        self.found[mutant.id] = fields
        killer = fields["killed_by"]
        ran = self._runner.ran(self._runner.variant(mutant.mutant), killer) if killer else None
        parts = EVERYTHING if ran is None else ("", file_of(killer), *ran)
        self._journal.put(mutant.id, self._change(mutant, bool(killer)), fields, parts)
        self._progress.step()

    def _change(self, mutant: Planned, killed: bool) -> object:
        """A survivor stands only while the same tests count; a kill, while its killer does."""
        return mutant.diff(), None if killed else (self._valid, mutant.id in self._spared)

    def verdicts(self, mutants: Sequence[Planned], afresh: bool) -> None:
        hints, valid = self._journal.killers(), set(self._validation.valid)
        for mutant in [] if afresh else mutants:
            killer = hints.get(mutant.id)
            stored = self._journal.get(mutant.id, self._change(mutant, bool(killer)))
            if stored and (killer is None or killer in valid or "::" not in killer):
                self.found[mutant.id] = stored
                self.reused.add(mutant.id)
        hunter = Hunter(
            self._runner,
            self._validation,
            import_error_kills=True,
            hints=hints,
            learn=True,
            spared=self._spared.__contains__,
        )
        by_id = {mutant.id: mutant for mutant in mutants}

        def done(verdict: Verdict) -> None:
            fields = dataclasses.asdict(verdict) | {
                "reached_by": [] if verdict.killed else list(verdict.reached_by)
            }
            self._keep(by_id[verdict.id], fields)

        # A test found flaky on the way takes back its kills, the reused ones too.
        while pending := [
            m for m in mutants if m.id not in self.found or self._is_flaky(self.found[m.id]["killed_by"])
        ]:
            self.reused -= {mutant.id for mutant in pending}
            self._progress.stage("Running the tests on mutants", len(pending))
            hunter.hunt_all([mutant.mutant for mutant in pending], done)

    def _is_flaky(self, test: str | None) -> bool:
        return self._validation.dropped.get(test or "") == FLAKY

    def kinds(self, mutants: Sequence[Planned]) -> None:
        def done(mutant: Planned, finding: Finding) -> None:
            self._keep(mutant, self.found[mutant.id] | {"kind": finding[0], "evidence": finding[1]})

        if survivors := [
            m for m in mutants if self.found[m.id]["status"] == "survived" and "kind" not in self.found[m.id]
        ]:
            self._progress.stage("Comparing the survivors' calls", len(survivors))
            explain(self._runner, self._validation, survivors, done)


class Verdicts:
    """The runs that a report rests on. Nothing outside this class knows what is cached."""

    def __init__(self, target: Target, executor: Executor, cache: Cache, progress: Progress) -> None:
        self._target, self._cache, self._progress = target, cache, progress
        self._inputs = Inputs(target)
        self.runner = TracingRunner(
            executor,
            target.environment,
            target.suite,
            target.subject,
            target.settings,
            target.limits,
            cache.enabled,
        )
        self.found: dict[str, dict[str, Any]] = {}  # by id, the fields of an entry, as soon as they are known
        self.reused: set[str] = set()

    @cached_property
    def validation(self) -> Validation:
        """Which tests pass on the unchanged code, and what they reach."""
        return _survey(self._target, self.runner, self._inputs.everything, self._cache)

    def hunt(self, mutants: Sequence[Planned], selection: Selection) -> None:
        """Put each mutant's verdict in `found`."""
        target, cache, validation = self._target, self._cache, self.validation
        path = cache.folder / "journals" / f"{digest(str(target.root), target.suite.targets)}.jsonl"
        parts = (
            self._inputs.parts(self.runner.units, validation.order, validation.outside)
            if cache.enabled
            else {}
        )
        journal = Journal(path if cache.enabled else None, parts)
        self._hunt = _Hunt(self.runner, validation, journal, self._progress, selection.spared)
        self.found, self.reused = self._hunt.found, self._hunt.reused
        dropped = len(validation.dropped)
        try:
            self._hunt.verdicts(mutants, afresh=bool(selection.only))
        finally:
            if len(validation.dropped) > dropped:
                _remember(validation, self._inputs.everything, cache)

    def explain(self, mutants: Sequence[Planned]) -> None:
        """Add `kind` and `evidence` to the survivors among these mutants, after `hunt`."""
        self._hunt.kinds(mutants)
