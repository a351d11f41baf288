"""How a check is declared, what it hands back, and the one runner."""

import collections
import functools
import importlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from headcheck.auditing.catalog import DECLARED, topic_files
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.containing import seed_generators
from headcheck.support.errors import one_line

T = TypeVar("T")
S = TypeVar("S", bound="Subject")
F = TypeVar("F", bound=Callable[..., Any])


class Skip(Exception):
    """The check could not be made, so the report lists it as not checked. The message says why."""


class Inapplicable(Skip):
    """The subject has nothing of what the check is about."""


class ModelError(Exception):
    """The audited code raised."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(one_line(error))


class Fault(NamedTuple):
    """What a report says of a fault, whatever the subject."""

    name: str
    cause: str
    fix: str


UPGRADE = "If the code is a library's, try its newest release."  # the end of many a fix


class LoadCall(NamedTuple):
    """How a script gets the subject: a function of `standalone` and its literal arguments."""

    loader: Callable[..., Any]
    arguments: dict[str, Any]


@dataclass
class Finding:
    """A fault, with the comparison that shows it."""

    fault: Fault
    message: str
    comparison: Comparison
    example: dict[str, Any] = field(default_factory=dict)  # by default, the measurement's input
    fails: bool = True  # or else it warns
    usual: bool = False  # true of most correct subjects too, so that in place of a warning it is a remark
    in_own_dtype: Comparison | None = None  # the same input, if a half-precision model was judged in float32
    recipe: LoadCall | None = None  # if what was measured is not the subject


# What a check returns or yields: its findings, and a few words on what it saw.
Outcome = Finding | str | Iterable[Finding | str] | None


@dataclass
class Result:
    """How one check ended."""

    findings: list[Finding] = field(default_factory=list)
    detail: str = ""
    skipped: str | None = None
    applies: bool = True
    unchecked: list[str] = field(default_factory=list)  # sentences on what it did not cover
    facts: dict[str, Any] = field(default_factory=dict)  # for the report, and for checks that need this one

    def found(self, *faults: Fault) -> bool:
        """Whether it named one of these faults."""
        return any(finding.fault in faults for finding in self.findings)


class Subject:
    """What is audited. A subclass says how it is called, and what its noise is."""

    model: Any
    recipe: LoadCall | None = None
    target: object = None  # the user's own function or module, on which a check may be declared

    def __init__(self, name: str) -> None:
        self.name = name
        self.notes: list[str] = []
        self.unchecked: list[str] = []  # sentences on what no check covers
        self.unfit: str | None = None  # set by a `first` check: why the others cannot be made
        self.earlier: Mapping[str, Result] = collections.defaultdict(Result)  # what the running check needs
        self.result = Result()  # the running check's own
        self.memo: dict[str, Any] = {}

    def attempt(self, function: Callable[[Any], Outcome]) -> list[Finding | str]:
        """Call a check's function."""
        outcome = function(self)
        return [outcome] if isinstance(outcome, Finding | str) else list(outcome or ())

    def finish(self, results: dict[str, Result]) -> None:
        """Called once the checks have run."""

    def describe(self) -> dict[str, Any]:
        """The report's `model`: at least its `class`, `kind`, `dtype` and `device`."""
        raise NotImplementedError


def once(work: Callable[[S], T]) -> Callable[[S], T]:
    """Remember for each subject what a function gives, or its reason to skip."""

    @functools.wraps(work)
    def remembered(subject: S) -> T:
        if work.__name__ not in subject.memo:
            try:
                subject.memo[work.__name__] = work(subject)
            except Skip as reason:
                subject.memo[work.__name__] = reason
        found: T = subject.memo[work.__name__]
        if isinstance(found, Skip):
            raise found
        return found

    return remembered


class Check(NamedTuple):
    """A declared check."""

    name: str
    function: Callable[[Any], Outcome]
    on: tuple[object, ...]
    needs: Sequence[str]
    faults: Sequence[Fault]
    first: bool


CHECKS: list[Check] = []


def check(
    name: str, on: object, needs: Sequence[str] = (), faults: Sequence[Fault] = (), first: bool = False
) -> Callable[[F], F]:
    """Declare a check. Its docstring's first line is what must hold.

    It is `on` the subjects of exactly one class, or on one function or module, or on a tuple of those.

    `subject.earlier` has the results of `needs`, and of the `first` checks. Those always run, and pass on
    almost anything, so alone they make no audit.
    """

    def declare(function: F) -> F:
        CHECKS.append(Check(name, function, on if isinstance(on, tuple) else (on,), needs, faults, first))
        DECLARED.setdefault(name, []).extend(fault.name for fault in faults)
        return function

    return declare


@functools.cache
def _topics() -> list[str]:
    """Import the files of `checks/`, and give their modules' names."""
    names = [f"headcheck.auditing.checks.{path.stem}" for path in topic_files()]
    return [importlib.import_module(name).__name__ for name in names]


def checks_of(kind: type[Subject], target: object = None) -> dict[str, Check]:
    """The checks of a class of subject, and those declared on a function, in the report's order."""
    places = {module: place for place, module in enumerate(_topics())}
    ordered = sorted(CHECKS, key=lambda one: (not one.first, places.get(one.function.__module__, math.inf)))
    return {one.name: one for one in ordered if kind in one.on or target in one.on}


def run_check(subject: Subject, name: str, results: dict[str, Result], seed: int) -> Result:
    """A check's result. It and those that it needs are run and added to `results`, unless they are there."""
    if name in results:
        return results[name]
    checks = checks_of(type(subject), subject.target)
    if name not in checks:
        return Result(skipped="it is no check of such a subject", applies=False)
    first = itertools.takewhile(lambda other: other != name and checks[other].first, checks)
    needs = [*first, *checks[name].needs]
    subject.earlier = {need: run_check(subject, need, results, seed) for need in needs}
    results[name] = subject.result = result = Result()
    try:
        if subject.unfit and not checks[name].first:
            raise Skip(subject.unfit)
        seed_generators(seed)
        outcome = subject.attempt(checks[name].function)
        result.findings = [part for part in outcome if isinstance(part, Finding)]
        result.detail = "; ".join(part for part in outcome if isinstance(part, str))
    except Skip as reason:
        result.skipped, result.applies = str(reason), not isinstance(reason, Inapplicable)
    except ModelError as error:
        if os.environ.get("HEADCHECK_DEBUG"):
            raise
        result.skipped = f"the model raised {error}"
    return result
