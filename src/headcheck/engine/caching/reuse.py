"""Validations, verdicts and runs of a suite: from the cache where they still stand, and else afresh."""

import contextlib
import dataclasses
import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from headcheck.engine.cache import Cache, digest, installed, own_digest
from headcheck.engine.caching import places
from headcheck.engine.caching.dependencies import Kind, whole_files, without
from headcheck.engine.caching.journal import Journal
from headcheck.engine.caching.observed import Evidence, ObservedRunner
from headcheck.engine.caching.stamps import IMPORTABLE, Stamps
from headcheck.engine.caching.verdicts import StoredVerdicts, Terms
from headcheck.engine.compiling import parse, quiet_compile
from headcheck.engine.hunt import Hunter, Verdict
from headcheck.engine.model import Mutant, Outcome, Plan, Record, Role, file_of, is_within
from headcheck.engine.runner import REFERENCE, Runner
from headcheck.engine.validity import SETS, Cause, Validation
from headcheck.support.pytest_settings import INI_FILES
from headcheck.support.trees import matches

# Variables that Python, pytest, Hypothesis or a C library reads, before or beneath what is observed.
_READ_UNOBSERVED = (
    *("PYTHON", "PYTEST_", "HYPOTHESIS_", "LANG", "LC_", "TZ", "LD_", "DYLD_", "CUDA_"),
    *("TORCH", "PYTORCH_", "ATEN_", "NPY_", "OMP_", "MKL_", "OPENBLAS_", "TOKENIZERS_"),
)
# pytest loads the first two unasked. The others only keep a validation for each version of the tests.
_IN_THE_KEY = ("conftest.py", "__init__.*", "test_*.py", "*_test.py")


def _with_sources(runner: Runner) -> Runner:
    """The runner with the source of each of its subject's files that compiles, for probes to go into."""
    subject = runner.subject
    sources = dict(subject.modules)
    for name in subject.paths.keys() - sources.keys():
        with contextlib.suppress(LookupError, SyntaxError, ValueError, RecursionError, MemoryError):
            source = importlib.util.decode_source(runner.suite.files[subject.paths[name]])
            quiet_compile(parse(source), name)
            sources[name] = source
    if len(sources) == len(subject.modules):
        return runner
    subject = dataclasses.replace(subject, modules=dict(sorted(sources.items())))
    return dataclasses.replace(runner, subject=subject)


class Reuse:
    """The cache, for one suite and subject. Make every run with `runner`, so that it is observed.

    `terms` is all else that can change a result. Results with one `scope` share a journal, and by default
    that is those with the same settings. With `by_function`, a result depends only on those functions of
    the subject that its runs entered.
    """

    def __init__(
        self, runner: Runner, cache: Cache, terms: object, scope: object = None, by_function: bool = False
    ) -> None:
        guard = runner.settings.guard
        self._by_function = by_function and not (guard and guard.role == Role.TESTS)
        runner = _with_sources(runner) if self._by_function and cache.enabled else runner
        self._observed = ObservedRunner.like(runner, self._by_function)
        self.runner = self._observed if cache.enabled else runner
        self.reused: set[str] = set()  # ids of the mutants whose verdicts were not found anew
        self._cache, self._terms, self._scope = cache, terms, scope
        self._stamps = Stamps(runner)
        self._unobserved = {n: v for n, v in self._stamps.variables.items() if n.startswith(_READ_UNOBSERVED)}
        # `validate` sets these.
        self._validation, self._validated, self._keep_failures = Validation(), Evidence(), False
        self._verdicts: StoredVerdicts | None = None

    @cached_property
    def _setting(self) -> str:
        """Of what every result depends on."""
        runner = self.runner
        suite, subject, native = runner.suite, runner.subject, runner.environment.native
        if self._by_function:  # a project's modules count where they are imported
            subject = dataclasses.replace(subject, modules={}, paths={} if native else subject.paths)
        return digest(
            (own_digest(("headcheck",)) if native else own_digest(), installed(), self._terms),
            sorted(self._unobserved.items()),
            (
                dataclasses.replace(runner.environment, preload=(), under_test=()),
                runner.settings,
                runner.limits,
            ),
            (suite.options, suite.import_roots, suite.independent, suite.start, suite.ini, suite.links),
            sorted(
                (path, data) for path, data in suite.files.items() if path.rpartition("/")[2] in INI_FILES
            ),
            subject,
        )

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._cache.folder / f"{digest(self._scope or self._setting)}.log")

    def sweep(self, shard: Runner, plan: Plan, max_hangs: int = 0) -> Record:
        """`shard.sweep` on the reference, for `runner` or one of its shards. Thread-safe.

        A record that is reused has its outcomes and their names, and nothing else.
        """
        if not self._cache.enabled:
            return shard.sweep(REFERENCE, plan, max_hangs=max_hangs)
        files, stamps = shard.suite.files, self._stamps
        name = digest(shard.suite.targets, dataclasses.replace(plan, exclude=frozenset()), max_hangs)
        # These runs are not watched for native reads, so all data counts.
        key = self._setting, sorted(plan.exclude), sorted(files), stamps.stamp(Kind.NATIVE.of())
        stored = self._journal.get(name, key, stamps)
        if stored and (text := places.relocate(stored["outcomes"], stored["places"], files)):
            outcomes = [Outcome(**fields) for fields in json.loads(text)]
            return Record(outcomes=outcomes, finished=True, names=stored["names"])

        observed = ObservedRunner.like(shard, self._by_function)
        record = observed.sweep(REFERENCE, plan, max_hangs=max_hangs)
        evidence = observed.log.take_all()
        if evidence.finished and not (record.violation or record.unimportable):
            found = whole_files(evidence.dependencies)
            unprobed = (
                p for name, p in shard.subject.paths.items() if Kind.FUNCTION.of(f"{name}:") not in found
            )
            plain = [{k: v for k, v in vars(o).items() if k not in SETS} for o in record.outcomes]
            text = json.dumps(plain, ensure_ascii=False)
            value = {"outcomes": text, "names": record.names, "places": places.anchor(text, files)}
            self._journal.put(name, key, value, found.union(map(Kind.CONTENT.of, unprobed)), stamps)
        return record

    def validate(self, afresh: Callable[[Runner], Validation], keep_failures: bool) -> Validation:
        """The stored validation, or `afresh(runner)`. Call this before any of the methods below.

        Without `keep_failures`, a test that failed is run again next time: its cause may have been mended.
        """
        if not self._cache.enabled:
            self._validation = afresh(self.runner)
            return self._validation
        self._keep_failures = keep_failures
        stored = self._cache.get(self._validation_key)
        if stored and stored["seal"] == self._stamps.seal(stored["sealed"]):
            self._validation = Validation.from_json(stored["validation"])
            self._validated = Evidence(frozenset(stored["dependencies"]))
        else:
            self._validation = afresh(self.runner)
            evidence = self._observed.log.take_all()
            # All the code is sealed with it, and its key has the variables that always count.
            read = without(evidence.dependencies, Kind.FUNCTION, Kind.TEST)
            read -= {Kind.PRELOAD_VARIABLE.of(name) for name in self._unobserved}
            self._validated = dataclasses.replace(evidence, dependencies=read)
            self._store_validation()
        if self._validation.unprobed:
            self.runner = self._observed = ObservedRunner.like(self._observed, by_function=False)
        stamps = Stamps(self.runner, set(map(file_of, self._validation.order)), self._stamps.since)
        self._verdicts = StoredVerdicts(
            self._observed, self._journal, stamps, self._setting, self._validation, self._validated
        )
        return self._validation

    @cached_property
    def _validation_key(self) -> str:
        """The survey says which other files count."""
        suite = self.runner.suite
        code = sorted(
            (path, data)
            for path, data in suite.files.items()
            if matches(path.rpartition("/")[2], _IN_THE_KEY)
        )
        may_hold_code = [
            path
            for path in suite.borrowed
            if path.endswith(IMPORTABLE) or Path(suite.origin or "", path).is_dir()
        ]
        return digest("validation", self._setting, suite.targets, code, may_hold_code, self.runner.subject)

    def _all_code(self) -> set[str]:
        """Each file of code, as native code may read it unseen. A new one counts if the survey was blind."""
        files, validation = self.runner.suite.files, self._validation
        found = {Kind.CONTENT.of(path) for path in files if path.endswith(IMPORTABLE)}
        unwatched = validation.unprobed or Kind.NATIVE.of() in self._validated.dependencies
        if unwatched or not self.runner.environment.native:
            found |= {Kind.NAMES.of(f"*{suffix}") for suffix in IMPORTABLE}
        return found

    def _store_validation(self) -> None:
        validation, evidence = self._validation, self._validated
        lasting = all(drop.cause in (Cause.FLAKY, Cause.SKIPPED) for drop in validation.dropped.values())
        wanted = self._keep_failures or (lasting and validation.valid)
        if wanted and evidence.finished and not validation.violation:
            sealed = sorted(whole_files(evidence.dependencies) | self._all_code())
            if seal := self._stamps.seal(sealed):
                entry = {"validation": validation.to_json(), "dependencies": sorted(evidence.dependencies)}
                self._cache.put(self._validation_key, entry | {"sealed": sealed, "seal": seal})

    def killers(self, mutants: Sequence[Mutant]) -> dict[str, str]:
        """The test that last killed each mutant, whether or not that verdict still stands."""
        return self._verdicts.killers(mutants) if self._verdicts else {}

    def hunt_all(
        self,
        hunter: Hunter,
        mutants: Sequence[Mutant],
        done: Callable[[Verdict], None],
        *,
        announce: Callable[[int], None],
        terms: Terms,
        threads: int | None = None,
        afresh: bool = False,
    ) -> list[Verdict]:
        """`hunter.hunt_all` for the mutants whose verdicts do not stand. `announce` hears how many they are.

        `done` hears the reused verdicts first, and a mutant again if its killer turns out to be flaky.
        """
        stored, validation = self._verdicts, self._validation
        by_id = {mutant.id: mutant for mutant in mutants}
        found: dict[str, Verdict] = {}
        for mutant in mutants:
            if stored and not afresh and (verdict := stored.get(mutant, terms, hunter.quick)):
                found[mutant.id] = verdict
                self.reused.add(mutant.id)
                done(verdict)

        def keep(verdict: Verdict) -> None:
            if verdict.killed:  # other tests may come to reach it, while the kill stands
                verdict = dataclasses.replace(verdict, reached_by=())
            found[verdict.id] = verdict
            if stored:
                stored.put(by_id[verdict.id], verdict, terms)
            done(verdict)

        def pending() -> list[Mutant]:
            excluded = validation.excluded
            return [
                m for m in mutants if m.id not in found or is_within(found[m.id].killed_by or "", excluded)
            ]

        dropped = len(validation.dropped)
        try:
            while batch := pending():  # each round but the first follows the drop of a test, so they end
                self.reused -= {mutant.id for mutant in batch}
                announce(len(batch))
                hunter.hunt_all(batch, keep, threads)
        finally:
            if stored and len(validation.dropped) > dropped:  # so that a flaky test stays left out
                self._store_validation()
        return [found[mutant.id] for mutant in mutants]

    def recall(self, topic: str, mutant: Mutant) -> Any:
        """What `remember` stored, if nothing that the suite depends on has changed, and else None."""
        return self._verdicts and self._verdicts.recall(topic, mutant)

    def remember(self, topic: str, mutant: Mutant, value: object) -> None:
        """Store something besides its verdict that running the suite's tests on a mutant has shown."""
        if self._verdicts:
            self._verdicts.remember(topic, mutant, value)
