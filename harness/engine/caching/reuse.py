"""Validations, verdicts and runs of a suite: from the cache where they still stand, and else afresh."""

import contextlib
import dataclasses
import importlib.util
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from headcheck.engine.cache import Cache, digest, installed, own_digest
from headcheck.engine.caching.dependencies import Kind, split
from headcheck.engine.caching.functions import function_at, places, relocate
from headcheck.engine.caching.journal import Journal
from headcheck.engine.caching.observed import Evidence, ObservedRunner, whole_files
from headcheck.engine.caching.stamps import Stamps, UnknowableError
from headcheck.engine.compiling import parse, quiet_compile
from headcheck.engine.hunt import Hunter, Verdict
from headcheck.engine.model import Mutant, Outcome, Plan, Record, Role, file_of, is_within
from headcheck.engine.runner import REFERENCE, Runner
from headcheck.engine.validity import Cause, Validation
from headcheck.support.pytest_settings import INI_FILES

# Variables that Python, pytest, Hypothesis or a C library reads, before or beneath what is observed.
_READ_UNOBSERVED = ("PYTHON", "PYTEST_", "HYPOTHESIS_", "LANG", "LC_", "TZ", "LD_", "DYLD_", "CUDA_")
_READ_UNOBSERVED += ("TORCH", "PYTORCH_", "ATEN_", "NPY_", "OMP_", "MKL_", "OPENBLAS_", "TOKENIZERS_")
# What validation saw of these kinds bears on every test.
_OF_THE_SUITE = (Kind.IMPORT, Kind.PROBED_IMPORT, Kind.NATIVE, Kind.PRELOAD_VARIABLE)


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
    return dataclasses.replace(
        runner, subject=dataclasses.replace(subject, modules=dict(sorted(sources.items())))
    )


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

    @cached_property
    def _setting(self) -> str:
        """Of what every result depends on."""
        runner = self.runner
        suite, subject, native = runner.suite, runner.subject, runner.environment.native
        return digest(
            (own_digest(("headcheck",)) if native else own_digest(), installed(), self._terms),
            sorted(item for item in self._stamps.variables.items() if item[0].startswith(_READ_UNOBSERVED)),
            (dataclasses.replace(runner.environment, preload=()), runner.settings, runner.limits),
            dataclasses.replace(suite, files={}, targets=(), executable=frozenset()),
            sorted(
                (path, data) for path, data in suite.files.items() if path.rpartition("/")[2] in INI_FILES
            ),
            dataclasses.replace(subject, modules={}) if self._by_function else subject,
        )

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._cache.folder / f"{digest(self._scope or self._setting)}.log")

    # One run of the whole suite

    def sweep(self, shard: Runner, plan: Plan, max_hangs: int = 0) -> Record:
        """`shard.sweep` on the reference, for `runner` or one of its shards. Thread-safe.

        A record that is reused has its outcomes and their names, and nothing else.
        """
        if not self._cache.enabled:
            return shard.sweep(REFERENCE, plan, max_hangs=max_hangs)
        suite, stamps = shard.suite, self._stamps
        name = digest(suite.targets, dataclasses.replace(plan, exclude=frozenset()), max_hangs)
        # No run of these has its native reads watched, so all data counts.
        key = self._setting, sorted(plan.exclude), sorted(suite.files), stamps.stamp(Kind.NATIVE.of())
        if stored := self._journal.get(name, key, stamps):
            then = {function: (span[0], span[1], span[2]) for function, span in stored["spans"].items()}
            outcomes = json.loads(relocate(stored["outcomes"], then, stamps.functions.spans))
            return Record(outcomes=[Outcome(**o) for o in outcomes], finished=True, names=stored["names"])

        observed = ObservedRunner.like(shard, self._by_function)
        record = observed.sweep(REFERENCE, plan, max_hangs=max_hangs)
        evidence = observed.log.take_all()
        if evidence.finished and not (record.violation or record.unimportable):
            found = set(whole_files(evidence.dependencies))
            text = json.dumps(
                [{k: v for k, v in vars(o).items() if k not in ("reach", "traits")} for o in record.outcomes]
            )
            spans = {f: span for f, span in stamps.functions.spans.items() if Kind.FUNCTION.of(f) in found}
            for module, path in shard.subject.paths.items():
                # A line outside these functions cannot be followed, and without probes nothing can.
                lines = (int(place[2]) for place in places(path).finditer(text))
                probed = Kind.FUNCTION.of(f"{module}:") in found
                if not (probed and all(function_at(spans, path, line) for line in lines)):
                    found.add(Kind.CONTENT.of(path))
            self._journal.put(
                name, key, {"outcomes": text, "names": record.names, "spans": spans}, found, stamps
            )
        return record

    # Validation

    def validate(self, afresh: Callable[[Runner], Validation], keep_failures: bool) -> Validation:
        """The stored validation, or `afresh(runner)`. Call this before any method below.

        Without `keep_failures`, a test that failed is run again next time: its cause may have been mended.
        """
        self._keep_failures = keep_failures
        stored = self._cache.get(self._validation_key) if self._cache.enabled else None
        if stored and stored["seal"] == self._stamps.seal(whole_files(stored["dependencies"])):
            self._validation = Validation.from_json(stored["validation"])
            self._validated = Evidence(frozenset(stored["dependencies"]))
        else:
            self._validation = afresh(self.runner)
            evidence = self._observed.log.take_all()
            read = (d for d in evidence.dependencies if split(d)[0] not in (Kind.FUNCTION, Kind.TEST))
            self._validated = dataclasses.replace(evidence, dependencies=frozenset(read))
            self._store_validation()
        self._test_stamps = Stamps(self.runner, set(map(file_of, self._validation.order)), self._stamps.since)
        self._observed.log.understood = self._of_every_test
        self._suite_keys: dict[int, object] = {}
        return self._validation

    @cached_property
    def _validation_key(self) -> str:
        """pytest searches the whole tree for tests, so the name of every file counts."""
        suite = self.runner.suite
        code = sorted((path, data if path.endswith(".py") else b"") for path, data in suite.files.items())
        return digest("validation", self._setting, suite.targets, code, self.runner.subject.modules)

    def _store_validation(self) -> None:
        validation, evidence = self._validation, self._validated
        lasting = all(drop.cause in (Cause.FLAKY, Cause.SKIPPED) for drop in validation.dropped.values())
        wanted = self._keep_failures or (lasting and validation.valid)
        if self._cache.enabled and wanted and evidence.finished and not validation.violation:
            dependencies = sorted(evidence.dependencies)
            if seal := self._stamps.seal(whole_files(dependencies)):
                entry = {"validation": validation.to_json(), "dependencies": dependencies, "seal": seal}
                self._cache.put(self._validation_key, entry)

    # Verdicts

    def killers(self, mutants: Sequence[Mutant]) -> dict[str, str]:
        """The test that last killed each mutant, whether or not that verdict still stands."""
        stored = (value for m in mutants if self._cache.enabled for value in self._journal.values(m.id)[::-1])
        return {value["id"]: value["killed_by"] for value in stored if value["killed_by"]}

    def hunt_all(
        self,
        hunter: Hunter,
        mutants: Sequence[Mutant],
        done: Callable[[Verdict], None],
        *,
        announce: Callable[[int], None],
        terms: Callable[[Mutant, str | None], object] = lambda *_: None,
        threads: int | None = None,
        afresh: bool = False,
    ) -> list[Verdict]:
        """`hunter.hunt_all` for the mutants whose verdicts do not stand. `announce` hears how many they are.

        `terms(mutant, killer)` is what else a verdict depends on. `done` hears the reused verdicts first, and
        a mutant again if its killer turns out to be flaky.
        """
        by_id, found = {mutant.id: mutant for mutant in mutants}, {}
        for mutant in mutants if self._cache.enabled and not afresh else ():
            if verdict := self._stored_verdict(mutant, terms):
                found[mutant.id] = verdict
                self.reused.add(mutant.id)
                done(verdict)

        def store(verdict: Verdict) -> None:
            found[verdict.id], mutant = verdict, by_id[verdict.id]
            if self._cache.enabled:
                evidence = self._observed.log.of(self.runner.variant(mutant), verdict.killed_by)
                if verdict.status == "error":  # that is no verdict, so it is always tried again
                    evidence |= Evidence(frozenset({Kind.UNSEEN.of()}))
                probed = (
                    not self._by_function or Kind.FUNCTION.of(f"{mutant.module}:") in evidence.dependencies
                )
                by_test = bool(verdict.killed_by) and evidence.by_test and evidence.finished and probed
                fields = dataclasses.asdict(verdict) | ({"reached_by": ()} if verdict.killed else {})
                self._put(mutant.id, mutant, terms(mutant, verdict.killed_by), fields, evidence, by_test)
            done(verdict)

        dropped = len(self._validation.dropped)
        try:
            # Each round but the last follows the drop of a test, so the rounds are as few as the tests.
            while pending := [m for m in mutants if m.id not in found or self._is_void(found[m.id])]:
                self.reused -= {mutant.id for mutant in pending}
                announce(len(pending))
                hunter.hunt_all(pending, store, threads)
        finally:
            if len(self._validation.dropped) > dropped:  # so that a flaky test stays left out
                self._store_validation()
        return [found[mutant.id] for mutant in mutants]

    def recall(self, topic: str, mutant: Mutant) -> Any:
        """What `remember` stored of a mutant, if nothing that the suite depends on has changed, or None."""
        return self._get(f"{topic} {mutant.id}", mutant, None, by_test=False) if self._cache.enabled else None

    def remember(self, topic: str, mutant: Mutant, value: object) -> None:
        """Store what running the suite's tests on a mutant has shown, beside its verdict."""
        if self._cache.enabled:
            evidence = self._observed.log.of(self.runner.variant(mutant)) | self._validated
            self._put(f"{topic} {mutant.id}", mutant, None, value, evidence, by_test=False)

    def _is_void(self, verdict: Verdict) -> bool:
        """Is it a kill by a test that has since been dropped?"""
        return is_within(verdict.killed_by or "", self._validation.excluded)

    def _stored_verdict(
        self, mutant: Mutant, terms: Callable[[Mutant, str | None], object]
    ) -> Verdict | None:
        for killer in dict.fromkeys(value["killed_by"] for value in self._journal.values(mutant.id)):
            counts = killer in self._validation.tests and not is_within(killer, self._validation.dropped)
            for by_test in (True, False) if counts else (False,):
                fields: Mapping[str, Any] = self._get(mutant.id, mutant, terms(mutant, killer), by_test)
                if fields and fields["killed_by"] == killer:
                    return Verdict(**{**fields, "reached_by": tuple(fields["reached_by"])})
        return None

    def _get(self, name: str, mutant: Mutant, terms: object, by_test: bool) -> Any:
        key = self._key(mutant, terms, by_test)
        return key and self._journal.get(name, key, self._test_stamps)

    def _put(
        self, name: str, mutant: Mutant, terms: object, value: object, evidence: Evidence, by_test: bool
    ) -> None:
        """What is in the key need not be listed among the dependencies as well."""
        found = evidence.dependencies
        if not by_test:
            own = {d for d in whole_files(evidence.dependencies) if split(d)[0] is not Kind.FUNCTION}
            if not evidence.finished:  # it may have read any file, and whatever the reference did
                own |= {Kind.TREE.of(), *whole_files(self._validated.dependencies)}
            found = frozenset(own - self._of_the_whole_suite)
        key = self._key(mutant, terms, by_test)
        self._journal.put(name, key, value, found if key else [Kind.UNSEEN.of()], self._test_stamps)

    def _key(self, mutant: Mutant, terms: object, by_test: bool) -> object:
        """None if the suite depends on something unknowable."""
        shared = self._test_key if by_test else self._suite_key()
        source = self.runner.subject.modules[mutant.module]
        change = [(source[edit.start : edit.end], edit.text) for edit in mutant.edits]
        return shared and (self._setting, shared, mutant.module, change, terms)

    @cached_property
    def _of_every_test(self) -> frozenset[str]:
        return frozenset(d for d in self._validated.dependencies if split(d)[0] in _OF_THE_SUITE)

    @cached_property
    def _of_the_whole_suite(self) -> frozenset[str]:
        found = whole_files(self._validated.dependencies)
        return frozenset(d for d in found if split(d)[0] is not Kind.UNSEEN)

    @cached_property
    def _test_key(self) -> str | None:
        """A new test file that only defines tests has no stamp, and so leaves this as it was."""
        stamps = self._test_stamps
        try:
            return stamps.seal(d for d in self._of_every_test if stamps.stamp(d) is not None)
        except UnknowableError:
            return None

    def _suite_key(self) -> object:
        """Of all code, all that validation read, and all that it found."""
        validation = self._validation
        if (dropped := len(validation.dropped)) not in self._suite_keys:
            seal = self._stamps.seal(self._of_the_whole_suite)
            ran = (*validation.tests.values(), *validation.skipped.values())
            tests = [(outcome.id, sorted(outcome.reach), sorted(outcome.traits)) for outcome in ran]
            found = tests, sorted(validation.import_reach), sorted(validation.dropped)
            self._suite_keys[dropped] = seal and digest(seal, found, self.runner.subject.modules)
        return self._suite_keys[dropped]
