"""A runner that has each run observed, and keeps a log of what the runs depended on."""

import dataclasses
import functools
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from headcheck.engine.caching.dependencies import Kind
from headcheck.engine.model import Limits, Plan, Record, is_test
from headcheck.engine.runner import Runner, Variant


@dataclass(frozen=True)
class Evidence:
    """What some runs depended on."""

    dependencies: frozenset[str] = frozenset()
    by_test: bool = True  # each ran chosen tests and no others, and no file or hook failed
    finished: bool = True  # none was cut short, before it could say what it had read

    def __or__(self, other: Self) -> Self:
        both = self.by_test and other.by_test, self.finished and other.finished
        return type(self)(self.dependencies | other.dependencies, *both)


def _identity(variant: Variant) -> int:
    return hash(frozenset(variant.items()))  # two that collide only share their dependencies


class Log:
    """Evidence by variant, and for the reference by test, since many mutants share a control. Thread-safe."""

    def __init__(self) -> None:
        self.understood: frozenset[str] = frozenset()  # dependencies of every run, which need no keeping
        self._evidence: defaultdict[int | str | None, Evidence] = defaultdict(Evidence)
        self._lock = threading.Lock()

    def add(self, variant: Variant, plan: Plan, evidence: Evidence) -> None:
        own = frozenset(map(sys.intern, evidence.dependencies - self.understood))
        keys = [_identity(variant)] if variant else plan.select or [None]
        with self._lock:
            for key in keys:
                self._evidence[key] |= dataclasses.replace(evidence, dependencies=own)

    def of(self, variant: Variant, killer: str | None = None) -> Evidence:
        """Of all runs on a variant, and of the controls that may have proved its killer."""
        with self._lock:
            found = self._evidence[_identity(variant)]
            if killer is None:
                return found
            return found | self._evidence[killer] | (Evidence() if found.by_test else self._evidence[None])

    def take_all(self) -> Evidence:
        """Of every run so far. The log is then empty."""
        with self._lock:
            found = functools.reduce(operator.or_, self._evidence.values(), Evidence())
            self._evidence.clear()
        return found


@dataclass(frozen=True)
class ObservedRunner(Runner):
    """With `by_function`, it also learns which functions of the subject each run entered.

    Validation's reach cannot say: a mutant may lead a test into code that it never reaches on the reference.
    """

    by_function: bool = False
    log: Log = field(default_factory=Log, compare=False)

    @classmethod
    def like(cls, runner: Runner, by_function: bool) -> Self:
        """The same suite, subject and settings as `runner`, with an empty log."""
        same = {each.name: getattr(runner, each.name) for each in dataclasses.fields(Runner)}
        return cls(**same, by_function=by_function)

    def run(self, variant: Variant, plan: Plan, limits: Limits | None = None) -> Record:
        plan = self._observing(plan)
        record = super().run(variant, plan, limits)
        self._add_to_log(variant, plan, record)
        return record

    def run_batch(
        self, batch: Sequence[tuple[Variant, tuple[str, ...]]], plan: Plan, limits: Limits
    ) -> list[Record]:
        plan = self._observing(plan)
        records = super().run_batch(batch, plan, limits)
        for (variant, tests), record in zip(batch, records, strict=False):
            if record.failure:
                self._add_to_log(variant, dataclasses.replace(plan, select=tests), record)
        return records

    def _observing(self, plan: Plan) -> Plan:
        probes = plan.probes or ("functions" if self.by_function and not plan.unprobed else None)
        return dataclasses.replace(plan, probes=probes, observe=True)

    def _add_to_log(self, variant: Variant, plan: Plan, record: Record) -> None:
        tests = {outcome.id.partition("[")[0] for outcome in record.outcomes}
        found = {*record.dependencies, *map(Kind.TEST.of, tests)}
        if plan.probes == "functions":
            reach = record.import_reach.union(*(outcome.reach for outcome in record.outcomes))
            found.update(Kind.FUNCTION.of(self.probes.units.get(number, "")) for number in reach)
        by_test = plan.select is not None and all(is_test(o.id) for o in record.outcomes if o.bad)
        self.log.add(variant, plan, Evidence(frozenset(found), by_test, record.finished))
