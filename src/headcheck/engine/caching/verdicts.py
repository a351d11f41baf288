"""Store verdicts, each against as little of the suite as it can be shown to depend on.

A kill by chosen tests depends on those tests, and on what bears on every test. Any other verdict depends on
all the code, all that validation read, and all that it found.
"""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from headcheck.engine.cache import digest
from headcheck.engine.caching import places
from headcheck.engine.caching.dependencies import Kind, split, whole_files, without
from headcheck.engine.caching.journal import Journal
from headcheck.engine.caching.observed import Evidence, ObservedRunner
from headcheck.engine.caching.stamps import Stamps, UnknowableError
from headcheck.engine.hunt import Verdict
from headcheck.engine.model import Mutant, Trait, is_within
from headcheck.engine.validity import Validation

# What else a verdict depends on, given the mutant and its killer if it has one.
Terms = Callable[[Mutant, str | None], object]
_BEAR_ON_EVERY_TEST = (Kind.IMPORT, Kind.PROBED_IMPORT, Kind.NATIVE, Kind.PRELOAD_VARIABLE, Kind.INSTALLED)
_NEVER_REUSED = Evidence(frozenset({Kind.UNSEEN.of()}))


class StoredVerdicts:
    """The journal's verdicts, given today's validation and the evidence of its runs. Thread-safe."""

    def __init__(
        self,
        runner: ObservedRunner,
        journal: Journal,
        stamps: Stamps,
        setting: str,
        validation: Validation,
        validated: Evidence,
    ) -> None:
        self._runner, self._journal, self._stamps, self._setting = runner, journal, stamps, setting
        self._validation, self._validated = validation, validated
        # These two are part of each key, so no verdict need list them among its own dependencies.
        self._of_every_test = frozenset(
            d for d in validated.dependencies if split(d)[0] in _BEAR_ON_EVERY_TEST
        )
        self._of_the_suite = without(whole_files(validated.dependencies), Kind.UNSEEN, Kind.NAMES)
        self._suite_keys: dict[int, str | None] = {}  # by how many tests had been dropped
        runner.log.understood = self._of_every_test

    def killers(self, mutants: Iterable[Mutant]) -> dict[str, str]:
        """The test that last killed each mutant, whether or not that verdict still stands."""
        stored = (value for mutant in mutants for value in reversed(self._journal.values(mutant.id)))
        return {value["id"]: value["killed_by"] for value in stored if value["killed_by"]}

    def get(self, mutant: Mutant, terms: Terms, quick: bool) -> Verdict | None:
        """The mutant's verdict, if one still stands. Only a `quick` run takes a quick one."""
        validation, files = self._validation, self._runner.suite.files
        for killer in dict.fromkeys(value["killed_by"] for value in self._journal.values(mutant.id)):
            counts = killer in validation.tests and not is_within(killer, validation.dropped)
            for by_test in (True, False):
                if by_test and not counts:
                    continue
                stored = self._get(mutant.id, mutant, self._terms(mutant, killer, terms), by_test)
                if not stored or (stored["quick"] and not quick):
                    continue
                if (reason := places.relocate(stored["reason"], stored["places"], files)) is not None:
                    fields = {field.name: stored[field.name] for field in dataclasses.fields(Verdict)}
                    fields |= {"reason": reason, "reached_by": tuple(stored["reached_by"]), "refused": ()}
                    return Verdict(**fields)
        return None

    def put(self, mutant: Mutant, verdict: Verdict, terms: Terms) -> None:
        """Store a verdict that `runner`'s runs have just given."""
        runner, killer = self._runner, verdict.killed_by
        evidence = runner.log.of(runner.variant(mutant), killer)
        if verdict.status == "error" or verdict.refused:
            evidence |= _NEVER_REUSED
        probed = not runner.by_function or Kind.FUNCTION.of(f"{mutant.module}:") in evidence.dependencies
        by_test = killer is not None and evidence.by_test and evidence.finished and probed
        fields = dataclasses.asdict(verdict) | {"places": places.anchor(verdict.reason, runner.suite.files)}
        self._put(mutant.id, mutant, self._terms(mutant, killer, terms), fields, evidence, by_test)

    def recall(self, topic: str, mutant: Mutant) -> Any:
        """What `remember` stored, if nothing that the suite depends on has changed, and else None."""
        return self._get(f"{topic} {mutant.id}", mutant, None, by_test=False)

    def remember(self, topic: str, mutant: Mutant, value: object) -> None:
        """Store something else that running the suite's tests on a mutant has shown."""
        evidence = self._runner.log.of(self._runner.variant(mutant)) | self._validated
        self._put(f"{topic} {mutant.id}", mutant, None, value, evidence, by_test=False)

    def _terms(self, mutant: Mutant, killer: str | None, terms: Terms) -> object:
        """A change to an earlier test may leave the killer other state, or other random numbers."""
        surveyed = self._validation.tests.get(killer or "")
        inherited = surveyed and (Trait.LEANS in surveyed.traits, sorted(surveyed.draws))
        return killer, terms(mutant, killer), inherited

    def _get(self, name: str, mutant: Mutant, terms: object, by_test: bool) -> Any:
        key = self._key(mutant, terms, by_test)
        return key and self._journal.get(name, key, self._stamps)

    def _put(
        self, name: str, mutant: Mutant, terms: object, value: object, evidence: Evidence, by_test: bool
    ) -> None:
        key, found = self._key(mutant, terms, by_test), evidence.dependencies
        if key is None:
            found = _NEVER_REUSED.dependencies
        elif not by_test:
            if not evidence.finished:  # it may have read any file of the tree, and all that the reference did
                found |= {Kind.TREE.of(), *self._validated.dependencies}
            found = without(whole_files(found), Kind.FUNCTION) - self._of_the_suite
        self._journal.put(name, key, value, found, self._stamps)

    def _key(self, mutant: Mutant, terms: object, by_test: bool) -> object:
        """None if the suite depends on something unknowable."""
        shared = self._key_of_every_test if by_test else self._key_of_the_suite()
        source = self._runner.subject.modules[mutant.module]
        change = [(source[edit.start : edit.end], edit.text) for edit in mutant.edits]
        return shared and (self._setting, shared, mutant.module, change, terms)

    @cached_property
    def _key_of_every_test(self) -> str | None:
        """A new test file that only defines tests has no stamp, and so leaves this as it was."""
        try:
            return self._stamps.seal(d for d in self._of_every_test if self._stamps.stamp(d) is not None)
        except UnknowableError:
            return None

    def _key_of_the_suite(self) -> str | None:
        validation = self._validation
        if (dropped := len(validation.dropped)) not in self._suite_keys:
            seal = self._stamps.seal(self._of_the_suite)
            ran = (*validation.tests.values(), *validation.skipped.values())
            tests = [(outcome.id, sorted(outcome.reach), sorted(outcome.traits)) for outcome in ran]
            found = tests, sorted(validation.import_reach), sorted(validation.dropped)
            self._suite_keys[dropped] = seal and digest(seal, found, self._runner.subject.modules)
        return self._suite_keys[dropped]
