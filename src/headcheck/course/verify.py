"""Run an assignment's properties on an implementation, and say which hold."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from headcheck.course.assignment import HELD_OUT, Assignment
from headcheck.course.options import Options, runner_for
from headcheck.course.points import Judged, function_of, score
from headcheck.course.problems import ProblemKind, kind_of_violation
from headcheck.engine.caching.reuse import Reuse
from headcheck.engine.model import SOLUTION, Executor, Outcome, Plan, Record, Role, file_of
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import Runner
from headcheck.support.errors import HarnessError


class FailureKind(StrEnum):
    """How a property came not to hold. Only WRONG and REFUSAL show that its own sentence is broken."""

    WRONG = auto()  # a check of a result failed
    REFUSAL = auto()  # an exception that it expects did not come
    RAISED = auto()
    BANNED = auto()  # the implementation used a name in `imports.banned`
    IMPORT = auto()  # its file could not be loaded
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

    @property
    def held_out(self) -> bool:
        """Whether students are told only that it holds or fails."""
        return self.file.startswith(f"{HELD_OUT}/")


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

    @property
    def passed(self) -> bool:
        """Whether every property holds."""
        return self.problem is None and all(result.passed for result in self.properties)

    @property
    def results(self) -> list[Judged]:
        """Each property's file, name and verdict."""
        return [(found.file, found.name, found.passed) for found in self.properties]

    @property
    def score(self) -> float:
        """The share of the implementation's points that it earns."""
        share = score(self.assignment.points, self.results)
        return float(self.passed) if share is None else share


def tidy(text: str) -> str:
    """The text without the private folder's name for the solution."""
    return text.replace(f"{SOLUTION}/", "")


def _failure(outcome: Outcome) -> FailureKind:
    if outcome.status != "failed":
        return FailureKind.UNFINISHED
    if outcome.error == "BannedCallError":
        return FailureKind.BANNED
    if "::" not in outcome.id:
        return FailureKind.IMPORT
    if "refusal" in outcome.details:
        return FailureKind.REFUSAL
    return FailureKind.RAISED if "raised" in outcome.details else FailureKind.WRONG


def _property(outcome: Outcome, said: dict[tuple[str, str], str]) -> Property:
    file, name = file_of(outcome.id), outcome.id.partition("::")[2] or outcome.id
    sentence = said.get((file, function_of(name)), "")
    if outcome.status == "passed":
        return Property(name, file, sentence, True)
    if outcome.status == "skipped" and outcome.error == "Skipped":
        return Property(name, file, sentence, True, reason=f"does not apply: {outcome.reason}")
    reason = tidy(f"skipped: {outcome.reason}" if outcome.status == "skipped" else outcome.reason)
    if outcome.error == "NotImplementedError":
        return Property(name, file, sentence, False, True, reason)
    keys = ("counterexample", "expected", "actual", "raised", "line")
    details = {key: outcome.details.get(key) for key in keys}
    return Property(name, file, sentence, False, False, reason, failure=_failure(outcome), **details)


def _problem(records: list[Record]) -> tuple[str | None, ProblemKind | None]:
    if violation := next(filter(None, (record.violation for record in records)), None):
        return tidy(violation), kind_of_violation(violation)
    if broken := next(filter(None, (record.unimportable for record in records)), None):
        return tidy(f"it cannot be imported: {broken}"), ProblemKind.UNIMPORTABLE
    return None, None


def _judge(records: list[Record], said: dict[tuple[str, str], str], problem: str | None) -> list[Property]:
    outcomes = [dataclasses.replace(o, id=record.name(o.id)) for record in records for o in record.outcomes]
    results = [_property(outcome, said) for outcome in outcomes]
    # The run is not asked which properties exist: one that did not report has not passed.
    heard = {(result.file, part.partition("[")[0]) for result in results for part in result.name.split("::")}
    unloaded = {result.file: result for result in results if result.failure == FailureKind.IMPORT}
    reason = problem or "not run: an earlier property of its group did not finish"
    missing = [
        dataclasses.replace(unloaded[file], name=name, sentence=sentence)
        if file in unloaded
        else Property(name, file, sentence, False, reason=reason, failure=FailureKind.UNFINISHED)
        for (file, name), sentence in said.items()
        if (file, name) not in heard
    ]
    explained = {result.file for result in missing}  # their properties stand for such files
    return [result for result in results if result.name not in explained] + missing


def verify(
    assignment: Assignment,
    executor: Executor,
    options: Options,
    solution: dict[str, bytes] | None = None,
    name: str = "the reference",
    student: bool = False,
) -> VerifyResult:
    """Check a solution from `take_solution`, or else the reference. A student's has import rules."""
    role = Role.IMPLEMENTATION if student else None
    runners = (
        runner_for(assignment, executor, options, suite, solution, role) for suite in assignment.suites
    )
    reuses = (
        Reuse(r, options.cache, assignment.fingerprint, by_function=solution is not None) for r in runners
    )
    shards = [(reuse, shard) for reuse in reuses for shard in reuse.runner.shards()]
    options.progress.stage(f"Checking the properties of {name}", len(shards))
    hopeless: list[Record] = []

    def check(job: tuple[Reuse, Runner]) -> Record:
        if hopeless:
            return hopeless[0]
        reuse, shard = job
        record = reuse.sweep(shard, Plan(explain=True, shrink=True), max_hangs=1)
        if record.unimportable:
            hopeless.append(record)
        options.progress.step()
        return record

    # Later files tend to be slower, and the slowest should not start last.
    records = thread_map(check, shards[::-1], options.threads or executor.slots)[::-1]
    problem, kind = _problem(records)
    properties = _judge(records, assignment.sentences, problem)
    if not properties or (solution is None and problem):
        raise HarnessError(f"{name}: {problem or 'the assignment has no properties'}")
    return VerifyResult(assignment, options, name, properties, problem, kind, solution)
