"""Does an implementation hold every property?"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from headcheck.course.assignment import Assignment
from headcheck.course.options import Options, runner_for
from headcheck.course.screening import sentences
from headcheck.engine.caching.reuse import Reuse
from headcheck.engine.model import SOLUTION, Executor, Outcome, Plan, Record, Role, file_of
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import Runner
from headcheck.support.errors import HarnessError


@dataclass(frozen=True)
class Property:
    name: str
    file: str
    sentence: str
    passed: bool
    unwritten: bool = False  # the code that it checks is still a stub
    reason: str | None = None
    counterexample: str | None = None
    expected: str | None = None
    actual: str | None = None


@dataclass(frozen=True)
class VerifyResult:
    assignment: Assignment
    options: Options
    implementation: str
    properties: list[Property]
    problem: str | None  # what kept the properties from being checked at all

    @property
    def passed(self) -> bool:
        return self.problem is None and all(result.passed for result in self.properties)

    @property
    def score(self) -> float:
        """The share that hold, leaving out those that hold for a file of stubs."""
        points = self.assignment.points
        counted = [p.passed for p in self.properties if not p.passed or points.scores(p.file, p.name)]
        return sum(counted) / len(counted) if counted else float(self.passed)


def tidy(text: str) -> str:
    """Without the private folder's name for the solution."""
    return text.replace(f"{SOLUTION}/", "")


def _property(outcome: Outcome, said: dict[tuple[str, str], str]) -> Property:
    file, name = file_of(outcome.id), outcome.id.partition("::")[2] or outcome.id
    sentence = said.get((file, name.partition("[")[0].rpartition("::")[2]), "")
    if outcome.status == "passed":
        return Property(name, file, sentence, True)
    if outcome.status == "skipped" and outcome.error == "Skipped":
        return Property(name, file, sentence, True, reason=f"does not apply: {outcome.reason}")
    reason = tidy(f"skipped: {outcome.reason}" if outcome.status == "skipped" else outcome.reason)
    if outcome.error == "NotImplementedError":
        return Property(name, file, sentence, False, True, reason)
    details = {key: outcome.details.get(key) for key in ("counterexample", "expected", "actual")}
    return Property(name, file, sentence, False, False, reason, **details)


def _judge(records: list[Record], said: dict[tuple[str, str], str]) -> dict[str, Any]:
    problem = next(filter(None, (record.violation for record in records)), None)
    if broken := next(filter(None, (record.unimportable for record in records)), None):
        problem = problem or f"it cannot be imported: {broken}"
    outcomes = [dataclasses.replace(o, id=record.name(o.id)) for record in records for o in record.outcomes]
    results = [_property(outcome, said) for outcome in outcomes]
    # The run is not asked which properties exist: one that did not report has not passed.
    heard = {(result.file, part.partition("[")[0]) for result in results for part in result.name.split("::")}
    silent = tidy(problem or "not run: an earlier property of its group did not finish")
    results += [
        Property(n, f, text, False, reason=silent) for (f, n), text in said.items() if (f, n) not in heard
    ]
    return {"properties": [dataclasses.asdict(r) for r in results], "problem": problem and tidy(problem)}


def verify(
    assignment: Assignment,
    executor: Executor,
    options: Options,
    solution: dict[str, bytes] | None = None,
    name: str = "the reference",
    student: bool = False,
) -> VerifyResult:
    """`solution` is from `take_solution`, or None for the reference. A student's has import rules."""
    suite = assignment.suite
    runner = runner_for(
        assignment, executor, options, suite, solution, Role.IMPLEMENTATION if student else None
    )
    reuse = Reuse(runner, options.cache, assignment.fingerprint, by_function=solution is not None)
    shards = reuse.runner.shards()
    options.progress.stage(f"Checking the properties of {name}", len(shards))
    hopeless: list[Record] = []

    def check(shard: Runner) -> Record:
        if hopeless:
            return hopeless[0]
        record = reuse.sweep(shard, Plan(explain=True, shrink=True), max_hangs=1)
        hopeless.extend([record] * bool(record.unimportable))
        options.progress.step()
        return record

    # Later files tend to be slower, and the slowest should not start last.
    records = thread_map(check, shards[::-1], options.threads or executor.slots)[::-1]
    found = _judge(records, sentences({target: suite.files[target] for target in suite.targets}))
    if not found["properties"] or (solution is None and found["problem"]):
        raise HarnessError(f"{name}: {found['problem'] or 'the assignment has no properties'}")
    return VerifyResult(
        assignment, options, name, [Property(**p) for p in found["properties"]], found["problem"]
    )
