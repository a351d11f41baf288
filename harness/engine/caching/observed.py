"""A runner that has each run observed, and keeps a log of what the runs depended on."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from headcheck.engine.caching.dependencies import Kind, split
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


def whole_files(dependencies: Iterable[str]) -> frozenset[str]:
    """The same dependencies, with each imported file counting as a whole and not test by test."""
    return frozenset(
        Kind.CONTENT.of(name) if kind is Kind.IMPORT and not name.startswith("/") else kind.of(name)
        for kind, name in map(split, dependencies)
        if kind is not Kind.TEST
    )


def _identity(variant: Variant) -> int:
    return hash(frozenset(variant.items()))  # two that collide only share their dependencies


class Log:
    """Evidence by variant. For the reference it is by test, since many mutants share a control."""

    def __init__(self) -> None:
        self._variants: defaultdict[int, list[Evidence]] = defaultdict(list)
        self._controls: defaultdict[str | None, set[Evidence]] = defaultdict(set)

    def add(self, variant: Variant, plan: Plan, evidence: Evidence) -> None:
        if variant:
            self._variants[_identity(variant)].append(evidence)
        else:
            for test in plan.select or (None,):
                self._controls[test].add(evidence)

    def of(self, variant: Variant, killer: str | None = None) -> Evidence:
        """Of all runs on a variant, and of the controls that may have proved its killer."""
        found = sum_of(self._variants.get(_identity(variant), ()))
        for test in [] if killer is None else [killer] if found.by_test else [killer, None]:
            found |= sum_of(self._controls.get(test, ()))
        return found

    def take_all(self) -> Evidence:
        """Of every run so far. The log is then empty."""
        groups = [*self._variants.values(), *self._controls.values()]
        self._variants.clear()
        self._controls.clear()
        return sum_of({evidence for group in groups for evidence in group})


def sum_of(evidence: Iterable[Evidence]) -> Evidence:
    total = Evidence()
    for each in tuple(evidence):  # another thread may be adding to it
        total |= each
    return total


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
        probes = plan.probes or ("functions" if self.by_function else None)
        record = super().run(variant, dataclasses.replace(plan, probes=probes, observe=True), limits)
        tests = {outcome.id.partition("[")[0] for outcome in record.outcomes}
        found = {*record.dependencies, *map(Kind.TEST.of, tests)}
        if probes == "functions":
            reach = record.import_reach.union(*(outcome.reach for outcome in record.outcomes))
            found.update(Kind.FUNCTION.of(self.probes.units.get(number, "")) for number in reach)
        by_test = plan.select is not None and all(is_test(o.id) for o in record.outcomes if o.bad)
        self.log.add(variant, plan, Evidence(frozenset(found), by_test, record.finished))
        return record
