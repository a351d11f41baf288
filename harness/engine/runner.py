"""One suite, one subject and one set of settings, ready to be run on any variant."""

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
    Subject,
    Suite,
)
from headcheck.engine.reach import Probes

Variant: TypeAlias = Mapping[str, str]  # the sources that differ from the reference's
REFERENCE: Variant = {}
# After this many tests have run out of time, the rest get a quarter of it.
PATIENCE = 2


@functools.lru_cache(maxsize=4)
def _probes(modules: tuple[tuple[str, str], ...]) -> Probes:
    return Probes(dict(modules))


@dataclass(frozen=True)
class Runner:
    """Turns a plan and a variant into a job, and has the executor run it."""

    executor: Executor
    environment: Environment
    suite: Suite
    subject: Subject
    settings: Settings
    limits: Limits

    @cached_property
    def probes(self) -> Probes:
        return _probes(tuple(self.subject.modules.items()))

    @cached_property
    def _bytecode(self) -> dict[str, bytes]:
        """A project keeps its own between runs. Other suites get a new folder each time."""
        return {} if self.environment.native else bytecode_files(self.suite.files)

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
        return {mutant.module: mutant.apply(self.subject.modules[mutant.module])}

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
        subject, compiled = self.subject, self.code_of(variant, plan.probes)
        overlay = self._bytecode | {
            subject.paths[name]: source.encode() for name, source in variant.items() if name in subject.paths
        }
        job = Job(
            self.environment,
            self.suite,
            subject,
            self.settings,
            plan,
            limits or self.limits,
            compiled,
            overlay,
        )
        return self.executor.run(job)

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
            if (
                sum(outcome.seconds + 0.25 * outcome.bad for outcome in whole.outcomes)
                >= limits.suite_seconds
            ):
                reason = f"not run: the suite's {limits.suite_seconds:g} s had run out"
                whole.outcomes += [
                    Outcome(test, "timeout", reason) for test in whole.collected if test not in seen
                ]
                break
            hangs = sum(outcome.status == "timeout" for outcome in whole.outcomes)
            if hangs == max_hangs > 0:
                break
            if hangs == PATIENCE and latest.outcomes[-1].status == "timeout":
                limits = dataclasses.replace(limits, test_seconds=limits.test_seconds / 4)
            latest = self.run(variant, plan, limits)
            whole.outcomes += latest.outcomes
            whole.collected = whole.collected or latest.collected
            whole.names = latest.names | whole.names
            whole.violation = whole.violation or latest.violation
            whole.import_reach |= latest.import_reach
        return whole
