"""Run an assignment's properties on an implementation, and say which hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any

from headcheck.course.assignment import Assignment
from headcheck.course.known import Known
from headcheck.course.options import Options, runner_for
from headcheck.course.points import Judged, function_of, score
from headcheck.course.problems import ProblemKind, kind_of_violation
from headcheck.course.subjects import properties_of
from headcheck.engine.caching.reuse import Reuse
from headcheck.engine.model import (
    SESSION,
    SOLUTION,
    Executor,
    Outcome,
    Plan,
    Record,
    Role,
    enclosing,
    file_of,
    is_test,
)
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import HANGS_AT_FULL_TIME, REFERENCE, Runner
from headcheck.support.errors import HarnessError


class FailureKind(StrEnum):
    """How a property came not to hold. Only WRONG and REFUSAL show that its own sentence is broken."""

    WRONG = auto()  # a check of a result failed
    REFUSAL = auto()  # an exception that it expects did not come
    RAISED = auto()
    BANNED = auto()  # the implementation used a name in `imports.banned`
    IMPORT = auto()  # its file could not be loaded, or an import failed while it ran
    UNFINISHED = auto()  # it hung or crashed, or was not run


@dataclass(frozen=True)
class Property:
    """What became of one test of the model suite. `sentence` is its docstring."""

    name: str
    file: str
    sentence: str
    passed: bool
    unwritten: bool = False  # the code that it checks is still a stub
    reason: str | None = None
    counterexample: str | None = None
    expected: str | None = None
    actual: str | None = None
    failure: FailureKind | None = field(default=None, compare=False)
    raised: str | None = None  # the exception, unless that was a check that failed
    line: str | None = None  # of the implementation, which that exception came through
    rounding: str | None = None  # how small the difference is, if that is all
    obstacle: str | None = None  # what kept it from a verdict: "import", "file", "refused" or "not-run"
    id: str = field(default="", compare=False)  # the engine's
    counts: bool = True  # false for a case that the reference does not have
    held_out: bool = False  # students are told only that it holds or fails


@dataclass(frozen=True)
class VerifyResult:
    """The properties' verdicts on one implementation."""

    assignment: Assignment
    options: Options
    implementation: str
    properties: list[Property]
    problem: str | None  # what kept the properties from being checked at all
    problem_kind: ProblemKind | None = None
    solution: Mapping[str, bytes] | None = field(default=None, repr=False)
    untouched: bool = False  # it is the stubs, so nothing was run

    @property
    def passed(self) -> bool:
        """Whether every property holds."""
        return not (self.problem or self.untouched) and all(result.passed for result in self.properties)

    @property
    def results(self) -> list[Judged]:
        """Each property's file, name and verdict."""
        return [(found.file, found.name, found.passed) for found in self.properties if found.counts]

    @property
    def score(self) -> float:
        """The share of the implementation's points that it earns."""
        share = score(self.assignment.points, self.results)
        return float(self.passed) if share is None else share


def tidy(text: str) -> str:
    """The text without the private folder's name for the solution."""
    return text.replace(f"{SOLUTION}/", "")


def _failure(outcome: Outcome) -> FailureKind:
    if outcome.error == "BannedCallError":
        return FailureKind.BANNED
    if not is_test(outcome.id) or outcome.details.get("obstacle") == "import":
        return FailureKind.IMPORT
    if outcome.status != "failed":
        return FailureKind.UNFINISHED
    if "refusal" in outcome.details:
        return FailureKind.REFUSAL
    return FailureKind.RAISED if "raised" in outcome.details else FailureKind.WRONG


def _judged(found: Property, outcome: Outcome) -> Property:
    """The property with the outcome of its test, or of the file or suite that could not be loaded."""
    if outcome.status == "passed":
        return replace(found, passed=True)
    if outcome.status == "skipped" and is_test(outcome.id):
        return replace(found, passed=True, reason=f"does not apply: {outcome.reason}")
    found = replace(found, reason=tidy(outcome.reason))
    if outcome.error == "NotImplementedError" and is_test(outcome.id):
        return replace(found, unwritten=True)
    keys = ("counterexample", "expected", "actual", "raised", "line", "rounding", "obstacle")
    details: dict[str, Any] = {key: outcome.details.get(key) for key in keys}
    if is_test(outcome.id) and outcome.status == "timeout" and not outcome.seconds:
        details["obstacle"] = "not-run"
    return replace(found, failure=_failure(outcome), **details)


def _problem(records: list[Record]) -> tuple[str | None, ProblemKind | None]:
    if violation := next(filter(None, (record.violation for record in records)), None):
        return tidy(violation), kind_of_violation(violation)
    if broken := next(filter(None, (record.unimportable for record in records)), None):
        return tidy(f"it cannot be imported: {broken}"), ProblemKind.UNIMPORTABLE
    return None, None


def _cases(heard: dict[str, str], known: Known) -> dict[str, str]:
    """The cases that everyone is marked out of, which are the reference's. A student's run may lack some."""
    functions = {(file_of(test), function_of(test)) for test in heard}
    silent = [f"{file}::{name}" for file, name in known.assignment.sentences if (file, name) not in functions]
    may_differ = silent or any("[" in test for test in heard)
    return (may_differ and known.cases()) or heard | {test: test for test in silent}


def _properties(records: list[Record], known: Known, problem: str | None) -> list[Property]:
    outcomes = {outcome.id: outcome for record in records for outcome in record.outcomes}
    heard = {o.id: record.name(o.id) for record in records for o in record.outcomes if is_test(o.id)}
    cases, found = _cases(heard, known), []
    holders = {place for test in cases for place in (*enclosing(test), SESSION)}
    cases |= {
        place: place for place in outcomes if not is_test(place) and place not in holders
    }  # it has no case
    for test, name in (cases | heard).items():
        file, name = file_of(test), name.partition("::")[2] or name
        sentence = known.assignment.sentences.get((file, function_of(name)), "")
        blank = Property(
            name,
            file,
            sentence,
            False,
            id=test,
            counts=test in cases,
            held_out=file in known.assignment.held_out_files,
        )
        places = [place for place in (*enclosing(test), SESSION) if place in outcomes]
        if places and (places[0] == test or not problem):
            found.append(_judged(blank, outcomes[places[0]]))
        else:
            reason = problem or "it was not run, or has fewer cases than on the reference"
            found.append(replace(blank, reason=reason, failure=FailureKind.UNFINISHED, obstacle="not-run"))
    return found


def _sweep(reuse: Reuse, shard: Runner, plan: Plan) -> Record:
    """Go on after each property that hangs, so that an endless function costs only those that reach it."""
    whole = latest = reuse.sweep(shard, plan, max_hangs=1)
    limits, hangs = shard.limits, 0
    while latest.outcomes and latest.outcomes[-1].status == "timeout" and latest.outcomes[-1].seconds:
        seen, hangs = {outcome.id for outcome in whole.outcomes}, hangs + 1
        if latest.outcomes[-1].id in plan.exclude | {SESSION} or (
            whole.collected and seen >= {*whole.collected}
        ):
            break
        if hangs == HANGS_AT_FULL_TIME:
            limits = replace(limits, test_seconds=max(limits.test_seconds / 4, min(limits.test_seconds, 5)))
        plan = replace(plan, exclude=plan.exclude | seen)
        latest = shard.sweep(REFERENCE, plan, limits, max_hangs=1)
        whole.outcomes += latest.outcomes
        whole.names |= latest.names
        whole.violation = whole.violation or latest.violation
    return whole


def not_written(assignment: Assignment, options: Options, name: str) -> VerifyResult:
    """The result for the untouched stubs, which needs no run."""
    properties = [
        Property(
            test,
            file,
            sentence,
            False,
            unwritten=True,
            reason="not written yet",
            held_out=file in assignment.held_out_files,
        )
        for (file, test), sentence in assignment.sentences.items()
        if assignment.points.scores(file, test)
    ]
    return VerifyResult(assignment, options, name, properties, None, untouched=True)


def verify(
    assignment: Assignment,
    executor: Executor,
    options: Options,
    solution: dict[str, bytes] | None = None,
    name: str = "the reference",
    student: bool = False,
) -> VerifyResult:
    """Check a solution from `take_solution`, or else the reference. A student's has import rules."""
    role, known = Role.IMPLEMENTATION if student else None, Known(assignment, executor, options)
    plan, wanted = Plan(explain=True, shrink=True), None
    if options.only:
        wanted = properties_of(options.only, assignment)
        others = (test for test in known.cases() if (file_of(test), function_of(test)) not in wanted)
        plan = replace(plan, exclude=frozenset(others))
    shards = []
    for suite in assignment.suites:
        if wanted is not None:
            files = {file for file, _ in wanted if suite is assignment.suite}
            suite = replace(suite, targets=tuple(sorted(files)))
        if suite.targets:
            runner = runner_for(assignment, executor, options, suite, solution, role)
            reuse = Reuse(runner, options.cache, assignment.fingerprint, by_function=solution is not None)
            shards += [(reuse, shard) for shard in reuse.runner.shards()]
    options.progress.stage(f"Checking the properties of {name}", len(shards))
    hopeless: list[Record] = []

    def check(job: tuple[Reuse, Runner]) -> Record:
        if hopeless:
            return hopeless[0]
        record = _sweep(*job, plan)
        if record.unimportable:
            hopeless.append(record)
        options.progress.step()
        return record

    # Later files tend to be slower, and the slowest should not start last.
    records = thread_map(check, shards[::-1], options.threads or executor.slots)[::-1]
    problem, kind = _problem(records)
    properties = _properties(records, known, problem)
    if wanted is not None:
        properties = [found for found in properties if (found.file, function_of(found.name)) in wanted]
    if not properties or (solution is None and problem):
        raise HarnessError(f"{name}: {problem or 'the assignment has no properties'}")
    return VerifyResult(assignment, options, name, properties, problem, kind, solution)
