"""Check one folder: verify its implementation, and grade its tests on the mutants."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from headcheck.course import copies
from headcheck.course.assignment import Assignment
from headcheck.course.findings import FailureGroup, findings
from headcheck.course.handin.obstacles import Obstacle, find_obstacles
from headcheck.course.handin.prepare import prepare
from headcheck.course.handin.syntax import parsed
from headcheck.course.known import Known
from headcheck.course.modules import encoded
from headcheck.course.mutate import MutateResult, mutate
from headcheck.course.options import Options, runner_for
from headcheck.course.points import function_of
from headcheck.course.problems import ProblemKind
from headcheck.course.screening import sentences
from headcheck.course.verify import VerifyResult, not_written, verify
from headcheck.engine.caching.reuse import Reuse
from headcheck.engine.hunt import Verdict
from headcheck.engine.model import Executor, Outcome, Plan, Role, Suite, file_of
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.names import fold

_YOURS = "your tests"
_NOT_HANDED_IN = (ProblemKind.NO_TESTS, ProblemKind.HANDED_BACK)


@dataclass(frozen=True)
class CheckResult:
    """Both verdicts on a folder."""

    verify: VerifyResult | None  # None when the folder has no implementation
    mutate: MutateResult
    own_code: list[Outcome] | None  # the folder's valid tests on its own implementation
    findings: tuple[FailureGroup, ...]  # of the implementation
    notes: tuple[str, ...] = ()  # on what was repaired or left out
    obstacles: tuple[Obstacle, ...] = ()
    unexplained: tuple[str, ...] = ()  # test files with copies of properties that were not handed out

    @property
    def passed(self) -> bool:
        """Whether both parts pass. One may be left out only where it earns no points."""
        points, graded = self.mutate.assignment.points, self.mutate
        implemented = self.verify.passed if self.verify else not points.implementation
        untested = self.verify is not None and not points.tests and graded.problem_kind in _NOT_HANDED_IN
        return implemented and (graded.passed or untested)


def _is_untouched(solution: Mapping[str, bytes], assignment: Assignment) -> bool:
    """Whether an implementation is the stubs, but for comments and layout."""
    stubs = encoded(assignment.stubs)
    theirs, given = (
        {name: ast.dump(tree) for name, tree in parsed(files) if tree.body} for files in (solution, stubs)
    )
    broken = {name for name in solution if name.endswith(".py")} - dict(parsed(solution)).keys()
    return theirs == given and not broken and any(b"NotImplementedError" in data for data in stubs.values())


def verify_work(
    assignment: Assignment,
    executor: Executor,
    options: Options,
    solution: dict[str, bytes] | None,
    name: str,
    student: bool,
) -> tuple[VerifyResult, list[FailureGroup]]:
    """The properties' verdicts on somebody's work, and what they show to be wrong with it."""
    if solution is not None and not options.only and _is_untouched(solution, assignment):
        return not_written(assignment, options, name), []
    result = verify(assignment, executor, options, solution, name, student)
    return result, findings(result, Known(assignment, executor, options))


def _grade_tests(
    assignment: Assignment, executor: Executor, options: Options, suite: Suite, untouched: bool
) -> tuple[MutateResult, list[str]]:
    """Grade the tests that are the student's own. Also name the files whose copies had to count."""
    if not assignment.mutants:
        return MutateResult(assignment, options, _YOURS, False), []
    copied, unexplained = copies.copies_of_properties(suite, assignment)
    example = copies.copies_of_the_example(suite, assignment)
    examples = {(file, node.name) for file, nodes in example.items() for node in nodes}
    theirs = sentences(suite.files).keys() - {
        (file, node.name) for file, nodes in copied.items() for node in nodes
    }
    nothing_new = not theirs and (copied or assignment.repository)
    if nothing_new or (untouched and examples and theirs <= examples):
        verdicts = [
            (mutant, Verdict(mutant.id, "uncovered")) for mutant in assignment.mutants if mutant.graded
        ]
        problem = "there are only the course's own tests, which earn no points: add tests of your own"
        kind = ProblemKind.HANDED_BACK
        return MutateResult(
            assignment, options, _YOURS, False, verdicts, problem=problem, problem_kind=kind
        ), []
    suite = copies.set_aside(suite, copied)
    graded = mutate(assignment, executor, options, suite, _YOURS)
    killers = {(file_of(v.killed_by), function_of(v.killed_by)) for _, v in graded.verdicts if v.killed_by}
    if killers & examples:  # until then it stays, so that a beginner sees what survives it
        suite = copies.set_aside(suite, copies.copies_of_the_example(suite, assignment))
        graded = mutate(assignment, executor, options, suite, _YOURS)
    return graded, unexplained


def _on_own_code(
    assignment: Assignment,
    executor: Executor,
    options: Options,
    suite: Suite,
    solution: dict[str, bytes],
    graded: MutateResult,
) -> list[Outcome]:
    runner = runner_for(assignment, executor, options, suite, solution, student=Role.TESTS)
    plan = Plan(exclude=graded.dropped, explain=True)
    options.progress.stage("Running the tests on your own code")
    reuse = Reuse(runner, options.cache, assignment.fingerprint)
    record = reuse.sweep(reuse.runner, plan)
    return [Outcome(record.name(o.id), o.status, o.reason, o.error) for o in record.outcomes]


def check_folder(folder: Path, assignment: Assignment, executor: Executor, options: Options) -> CheckResult:
    """Check a student's folder. Thread-safe. Raises UsageError past a limit, and HarnessError if we fail."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: {'not a folder' if folder.exists() else 'no such folder'}")
    work, verified, own_code = prepare(folder, assignment), None, None
    suite, solution, groups = work.suite, work.solution, list[FailureGroup]()
    if solution is not None:
        verified, groups = verify_work(assignment, executor, options, solution, work.name, student=True)
    if options.only:
        about = (m for m in assignment.mutants if fold(m.function.partition(".")[0]) == fold(options.only))
        assignment = assignment.with_mutants(m for m in about if m.graded and not m.held_out)
    if assignment.repository and not assignment.points.tests:  # so its tests are not the work
        assignment = assignment.with_mutants(())
    untouched = verified is not None and verified.untouched
    graded, unexplained = _grade_tests(assignment, executor, options, suite, untouched)
    if graded.errors:
        raise HarnessError(graded.errors[0])
    tested = (bool(assignment.mutants) or assignment.server is not None) and not untouched
    if tested and suite.targets and solution and verified and not (verified.problem or graded.problem):
        own_code = _on_own_code(assignment, executor, options, suite, solution, graded)
    notes, obstacles = tuple(work.draft.told()), tuple(find_obstacles(work, verified, graded))
    return CheckResult(verified, graded, own_code, tuple(groups), notes, obstacles, tuple(unexplained))


def check_assignment(assignment: Assignment, executor: Executor, options: Options) -> CheckResult:
    """Check the reference against the properties, and the properties against every mutant."""
    verified, groups = verify_work(assignment, executor, options, None, "the reference", student=False)
    return CheckResult(verified, mutate(assignment, executor, options), None, tuple(groups))
