"""What validation found: the tests that count, and why each of the others was dropped."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

from headcheck.engine.model import SESSION, Fork, Limits, Outcome, Record, Trait, enclosing, is_within
from headcheck.engine.reach import Site

# On a mutant, a test gets a fixed grace plus this many times what it took on the reference.
GRACE_SECONDS, SLOWDOWN = 1.5, 10
SETS = ("reach", "traits", "draws")  # the fields of an Outcome that JSON has no type for
_TUPLES = ("late_imports", "deferred_salts", "deferred_random_salts")  # and those of a Validation


class Cause(enum.StrEnum):
    """Why a test, or a whole file, does not count."""

    FAILS = "fails"  # on the reference
    FAILS_ON_DECOY = "fails-on-decoy"
    UNLOADABLE = "unloadable"  # a file that cannot be collected
    UNFINISHED = "unfinished"  # it hangs, or ends the process
    SKIPPED = "skipped"
    FLAKY = "flaky"
    INSEPARABLE = "inseparable"  # the suite goes on failing whatever is left out
    OURS = "ours"  # it passes in the user's checkout, and not in the workspace
    UNSELECTED = "unselected"  # the caller has no use for it


@dataclass(frozen=True)
class Drop:
    """A cause to decide by, and the sentence that reports show."""

    cause: Cause
    reason: str
    by_limit: bool = field(default=False, compare=False)  # we stopped it


FLAKY = Drop(Cause.FLAKY, "flaky: it passes and fails on the same code")


@dataclass
class Validation:
    """The result of running a suite on correct code. Tests are known by their ids: see `Outcome.id`."""

    tests: dict[str, Outcome] = field(default_factory=dict)  # what passed the survey, in the suite's order
    dropped: dict[str, Drop] = field(default_factory=dict)  # by the id of a test, file or folder
    order: list[str] = field(default_factory=list)  # every id seen
    random_tests: set[str] = field(default_factory=set)  # they drew random numbers that they had not seeded
    import_reach: frozenset[int] = frozenset()  # the probes passed outside every test
    import_seconds: float = 0.0
    late_imports: tuple[str, ...] = ()  # see Fork.imports
    violation: str | None = None
    unprobed: bool = False  # some test or file needs the code as it is, so later runs have no probes
    # Skipped tests and files that stay in every run of the whole suite, since a mutant may lift the skip.
    skipped: dict[str, Outcome] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # pytest's ids, where they differ from ours
    # The repeats on the reference that are still owed before a kill: by every test, and by `random_tests`.
    deferred_salts: tuple[int, ...] = ()
    deferred_random_salts: tuple[int, ...] = ()

    def drop(self, test: str, drop: Drop) -> None:
        """Stop counting a test. Threads that are reading `dropped` keep a whole dictionary."""
        self.dropped = self.dropped | {test: drop}

    @property
    def valid(self) -> list[str]:
        """The tests that count, in the suite's order."""
        dropped = self.dropped.keys()
        if self.violation or SESSION in dropped:
            return []
        return [test for test in self.tests if not is_within(test, dropped)]

    @property
    def excluded(self) -> frozenset[str]:
        """What a run of the whole suite leaves out."""
        return frozenset(
            test
            for test, drop in self.dropped.items()
            if not (drop.cause is Cause.SKIPPED and test in self.skipped)
        )

    @property
    def fork(self) -> Fork:
        """The point at which the suite has been collected."""
        return Fork(self.excluded, imports=self.late_imports)

    def with_traits(self, traits: Collection[Trait]) -> list[str]:
        """The valid tests that have one of these traits."""
        return [test for test in self.valid if not self.tests[test].traits.isdisjoint(traits)]

    def place(self, test: str) -> str:
        """The id itself if the survey saw it, or else the innermost function, class or file that it saw.

        A suite may make up new tests in every run. They take their verdict from what holds them.
        """
        if test in self.order:
            return test
        known = {place for seen in self.order for place in enclosing(seen)}
        return next((place for place in enclosing(test) if place in known), test.partition("::")[0])

    def name(self, test: str) -> str:
        """What reports call a test: pytest's id if that was the same in every run, and otherwise ours."""
        return self.names.get(test, test)

    def learn_names(self, record: Record) -> None:
        """Take pytest's ids from the first run of the reference that has them."""
        self.compare_names(record)
        self.names = record.names | self.names

    def compare_names(self, record: Record) -> None:
        """Give up each name that this run spelled differently: it may hold a clock or a decoy's result."""
        for test, name in record.names.items():
            if self.names.get(test, name) != name:
                self.names[test] = test

    def reason(self, test: str) -> str | None:
        """Why the test, or the function, class or file that holds it, was dropped."""
        return next((self.dropped[place].reason for place in enclosing(test) if place in self.dropped), None)

    def reaching(self, site: Site) -> list[str]:
        """The valid tests that were seen to reach a site, the likeliest killer first."""
        words = [name.replace("_", "").lower() for name in site.names]

        def unlikeliness(test: str) -> tuple[bool, int]:
            name = self.name(test).partition("::")[2].replace("_", "").lower()
            return not any(word in name for word in words), len(self.tests[test].reach)

        dropped = self.dropped.keys()
        if self.violation or SESSION in dropped:
            return []
        found = (test for test, outcome in self.tests.items() if not site.probes.isdisjoint(outcome.reach))
        return sorted((test for test in found if not is_within(test, dropped)), key=unlikeliness)

    def limits(self, limits: Limits) -> Limits:
        """The limits for a run on a mutant, from the times on the reference."""
        per_test = {test: GRACE_SECONDS + SLOWDOWN * outcome.seconds for test, outcome in self.tests.items()}
        if limits.patience >= limits.test_seconds:  # the user has chosen it, so it is also the most
            per_test = {test: min(seconds, limits.patience) for test, seconds in per_test.items()}
        # The reference says nothing of how long a skipped test takes once it runs.
        per_test |= dict.fromkeys(self.skipped, limits.test_seconds)
        others = 2 * GRACE_SECONDS + SLOWDOWN * self.import_seconds
        return replace(
            limits, test_seconds=others, suite_seconds=SLOWDOWN * limits.suite_seconds, per_test=per_test
        )

    def to_json(self) -> dict[str, Any]:
        """Plain data, for a cache."""

        def plain(outcomes: dict[str, Outcome]) -> list[dict[str, Any]]:
            return [vars(o) | {name: sorted(getattr(o, name)) for name in SETS} for o in outcomes.values()]

        return vars(self) | {
            "tests": plain(self.tests),
            "skipped": plain(self.skipped),
            "dropped": {test: [drop.cause.value, drop.reason] for test, drop in self.dropped.items()},
            "random_tests": sorted(self.random_tests),
            "import_reach": sorted(self.import_reach),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""

        def outcome(plain: dict[str, Any]) -> Outcome:
            sets: dict[str, Any] = {name: frozenset(plain[name]) for name in SETS}
            return Outcome(**plain | sets)

        rebuilt: dict[str, Any] = {
            "tests": {o["id"]: outcome(o) for o in stored["tests"]},
            "skipped": {o["id"]: outcome(o) for o in stored["skipped"]},
            "dropped": {test: Drop(Cause(cause), why) for test, (cause, why) in stored["dropped"].items()},
            "random_tests": set(stored["random_tests"]),
            "import_reach": frozenset(stored["import_reach"]),
        }
        rebuilt |= {name: tuple(stored[name]) for name in _TUPLES}
        return cls(**stored | rebuilt)
