"""Run one suite, with one subject and one set of settings, on any variant."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from headcheck.engine.compiling import bytecode_files, marshalled
from headcheck.engine.model import (
    SESSION,
    CodeUnderTest,
    Environment,
    Executor,
    Job,
    Limits,
    Mutant,
    Outcome,
    Plan,
    Probing,
    Record,
    Role,
    Settings,
    Suite,
    Swap,
)
from headcheck.engine.reach import Probes
from headcheck.engine.swaps import Swaps
from headcheck.sandbox.hooks import UNSUPERVISED
from headcheck.support.notes import note_once

Variant: TypeAlias = Mapping[str, str]  # the sources that differ from the reference's
REFERENCE: Variant = {}
# After this many tests have run out of time, the rest get a quarter of it.
HANGS_AT_FULL_TIME = 2
RESTART_SECONDS = 0.25  # what a sweep is charged for each test that fails
MAX_SECOND_TRIES = 3  # of a run whose result may not be its own doing
SLOW_IMPORT_SECONDS = 0.5
_ALWAYS_IMPORTED = (
    "each mutant has to import the project and its tests anew, which is slow, because that import {}. "
    "Move that into a function or a fixture, or name the slow libraries in the setting `preload`"
)
_SOMETIMES_IMPORTED = (
    "some mutants have to import the project anew, which is slow. "
    "Name the libraries that take the time in the setting `preload`"
)


@functools.lru_cache(maxsize=4)
def _probes(modules: tuple[tuple[str, str], ...]) -> Probes:
    return Probes(dict(modules))


@dataclass(frozen=True)
class Runner:
    """Turns a plan and a variant into a job, and has the executor run it."""

    executor: Executor
    environment: Environment
    suite: Suite
    subject: CodeUnderTest
    settings: Settings
    limits: Limits

    @cached_property
    def probes(self) -> Probes:
        return _probes(tuple(self.subject.modules.items()))

    @cached_property
    def _bytecode(self) -> dict[str, bytes]:
        """A project keeps its own between runs. Other suites get a new folder each time."""
        if self.environment.native:
            return {}
        varied = {self.subject.paths.get(name) for name in self.subject.modules}
        return bytecode_files({path: data for path, data in self.suite.files.items() if path not in varied})

    def shards(self) -> list["Runner"]:
        """A runner for each target of an independent suite. The split does not depend on the cores."""
        if not self.suite.independent:
            return [self]
        suites = [dataclasses.replace(self.suite, targets=(target,)) for target in self.suite.targets]
        shards = [dataclasses.replace(self, suite=suite) for suite in suites]
        for shard in shards:
            vars(shard).update(probes=self.probes, _bytecode=self._bytecode)
        return shards

    def variant(self, mutant: Mutant) -> Variant:
        return mutant.changed(self.subject.modules)

    def code_of(self, variant: Variant, probes: Probing | None = None) -> dict[str, bytes]:
        """The code of the modules that a run is not to read from files. It is remembered."""
        subject, guard = self.subject, self.settings.guard
        opaque = guard is not None and guard.role == Role.TESTS
        if probes == "statements":
            return self.probes.at_statements(opaque)
        sources = {**subject.modules, **variant}
        if probes == "functions":
            return {name: self.probes.at_entries(name, source, opaque) for name, source in sources.items()}
        return {
            name: marshalled(name, sources[name], opaque) for name in sources if name not in subject.paths
        }

    def compile_ahead(self, variants: Sequence[Variant]) -> None:
        """Use the wait for the warm parent. A variant that does not compile is reported when it is run."""

        def work() -> None:
            for variant in variants:
                with contextlib.suppress(SyntaxError, ValueError):
                    self.code_of(variant)

        threading.Thread(target=work, daemon=True).start()

    def run(self, variant: Variant, plan: Plan, limits: Limits | None = None) -> Record:
        """Carry out a plan on a variant, in one process. Raises SyntaxError if it does not compile."""
        limits = limits or self.limits
        record = self._attempt(variant, plan, limits)
        if self.settings.policy:
            return record
        if record.unsupervised:
            note_once(UNSUPERVISED)
        # The machine may not yet know all that the unchanged code does and needs, or have had it to spare.
        teach = bool(record.refused or record.capped)
        if timed := any(outcome.timed for outcome in record.outcomes):  # so that load and probes kill nothing
            plan = dataclasses.replace(plan, probes=None) if plan.probes == "functions" else plan
        for _ in range(MAX_SECOND_TRIES):
            if not (teach or timed or (record.disturbed and record.failure)):
                break
            alone = timed or record.capped or record.disturbed
            record, teach, timed = self._attempt(variant, plan, limits, alone, teach), False, False
        return record

    def _attempt(
        self, variant: Variant, plan: Plan, limits: Limits, alone: bool = False, teach: bool = False
    ) -> Record:
        """With `teach`, the same machine first carries out the plan on the reference."""
        fresh, control, obstacle = dataclasses.replace(plan, fork=None), None, None
        if teach and variant:
            control = self._job(
                REFERENCE, Plan(plan.select, plan.exclude), self.limits, self.code_of(REFERENCE)
            )
        if plan.fork is not None and (job := self._forked_job(variant, plan, limits)):
            record = self.executor.run(dataclasses.replace(job, alone=alone, control=control))
            if not record.declined:
                return record
            obstacle = record.obstacle
        job = self._job(variant, fresh, limits, self.code_of(variant, plan.probes))
        record = self.executor.run(dataclasses.replace(job, alone=alone, control=control))
        if variant and plan.select and self.can_fork and record.import_seconds > SLOW_IMPORT_SECONDS:
            note_once(_ALWAYS_IMPORTED.format(obstacle) if obstacle else _SOMETIMES_IMPORTED)
        return record

    def run_batch(
        self, batch: Sequence[tuple[Variant, tuple[str, ...]]], plan: Plan, limits: Limits
    ) -> list[Record]:
        """A record for each variant and its tests, and last that of their control: see `Plan.batch`.

        There are none if the process could not be forked, was refused something, or did not finish.
        """
        steps = tuple((self._swap(variant, plan), tests) for variant, tests in batch)
        select = tuple(dict.fromkeys(test for swap, tests in steps if swap for test in tests))
        plan = dataclasses.replace(plan, select=select, batch=steps)
        if not (select and (job := self._forked_job(REFERENCE, plan, limits))):
            return []
        record = self.executor.run(dataclasses.replace(job, unchanged=False))
        if not record.finished or record.refused or record.disturbed or record.capped:
            return []
        spans = itertools.pairwise([*record.swaps, None])
        return [dataclasses.replace(record, outcomes=record.outcomes[start:end]) for start, end in spans]

    @property
    def can_fork(self) -> bool:
        """Only a project's runs may share an import. A student's must never have held the reference."""
        in_files = self.subject.entry is None and self.subject.modules.keys() <= self.subject.paths.keys()
        return self.environment.native and in_files and not (self.settings.guard or self.settings.policy)

    def _forked_job(self, variant: Variant, plan: Plan, limits: Limits) -> Job | None:
        special = plan.explain or plan.shrink or plan.probes == "statements"
        if special or not self.can_fork:
            return None
        swap = self._swap(variant, plan)
        if variant and swap is None:
            return None
        reference = self._probed_reference if plan.probes else self._plain_reference
        return dataclasses.replace(self._job(variant, plan, limits, reference), swap=swap)

    def _swap(self, variant: Variant, plan: Plan) -> Swap | None:
        if len(variant) != 1:
            return None
        ((module, source),) = variant.items()
        return self._swaps.of(module, source, bool(plan.probes))

    @cached_property
    def _swaps(self) -> Swaps:
        return Swaps(self.probes)

    @cached_property
    def _plain_reference(self) -> dict[str, bytes]:
        """Compiled here, so that a parent can tell its own import from anything else that opens the files."""
        return {name: marshalled(name, source, False) for name, source in self.subject.modules.items()}

    @cached_property
    def _probed_reference(self) -> dict[str, bytes]:
        return self.code_of(REFERENCE, "functions")

    def _job(self, variant: Variant, plan: Plan, limits: Limits, compiled: dict[str, bytes]) -> Job:
        paths = self.subject.paths
        edited = {paths[name]: source.encode() for name, source in variant.items() if name in paths}
        overlay = self._bytecode | edited
        job = Job(self.environment, self.suite, self.subject, self.settings, plan, limits, compiled, overlay)
        if plan.probes == "statements" and self.environment.native:
            job = dataclasses.replace(job, places={name: m.places for name, m in self.probes.modules.items()})
        # What sends attachments is code of ours, which may bring in a mutant by itself.
        return dataclasses.replace(job, unchanged=not (variant or plan.attachments))

    def sweep(self, variant: Variant, plan: Plan, limits: Limits | None = None, max_hangs: int = 0) -> Record:
        """Give every test an outcome, going on in a new process after one that hangs or dies.

        With `max_hangs`, the tests after that many have run out of time get no outcome.
        """
        limits = limits or self.limits
        plan = dataclasses.replace(plan, stop=False)
        whole = latest = self.run(variant, plan, limits)
        restarts = itertools.count(1)
        while not (
            latest.finished or latest.unimportable or latest.outcomes[-1].id in plan.exclude | {SESSION}
        ):
            seen = {outcome.id for outcome in whole.outcomes}
            if next(restarts) > len(whole.collected) + len(self.suite.files):
                break  # the suite makes up new tests in every run
            plan = dataclasses.replace(plan, exclude=plan.exclude | seen)
            failures = [outcome for outcome in whole.outcomes if outcome.bad]
            spent = sum(outcome.seconds for outcome in whole.outcomes) + RESTART_SECONDS * len(failures)
            if spent >= limits.suite_seconds:
                reason = f"not run: the suite's {limits.suite_seconds:g} s had run out"
                whole.outcomes += [
                    Outcome(test, "timeout", reason) for test in whole.collected if test not in seen
                ]
                break
            hangs = sum(outcome.status == "timeout" for outcome in whole.outcomes)
            if hangs == max_hangs > 0:
                break
            if hangs == HANGS_AT_FULL_TIME and latest.outcomes[-1].status == "timeout":
                limits = dataclasses.replace(limits, test_seconds=limits.test_seconds / 4)
            latest = self.run(variant, plan, limits)
            whole.outcomes += latest.outcomes
            whole.collected = whole.collected or latest.collected
            whole.attachments += latest.attachments
            whole.refused += latest.refused
            whole.names = latest.names | whole.names
            whole.violation = whole.violation or latest.violation
            whole.import_reach |= latest.import_reach
        return whole
