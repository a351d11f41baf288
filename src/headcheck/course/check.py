"""Check one folder: verify its implementation, and grade its tests on the mutants."""

from dataclasses import dataclass
from pathlib import Path

from headcheck.course.assignment import Assignment
from headcheck.course.handin.obstacles import Obstacle, find_obstacles
from headcheck.course.handin.prepare import prepared
from headcheck.course.implementations import find_solution
from headcheck.course.mutate import MutateResult, mutate
from headcheck.course.options import Options, runner_for
from headcheck.course.snapshot import take_solution, take_suite
from headcheck.course.verify import VerifyResult, verify
from headcheck.engine.caching.reuse import Reuse
from headcheck.engine.model import Executor, Outcome, Plan, Role, Suite
from headcheck.support.errors import HarnessError, UsageError


@dataclass(frozen=True)
class CheckResult:
    """Both verdicts on a folder."""

    verify: VerifyResult | None  # None when the folder has no implementation
    mutate: MutateResult
    own_code: list[Outcome] | None  # the folder's valid tests on its own implementation
    notes: tuple[str, ...] = ()  # on what was repaired or left out
    obstacles: tuple[Obstacle, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether both parts pass. An implementation may be left out only where it earns no points."""
        implemented = self.verify.passed if self.verify else not self.mutate.assignment.points.implementation
        return self.mutate.passed and implemented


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
    verified = solution = own_code = None
    with prepared(folder, assignment) as work:
        suite = take_suite(work.folder, assignment.module, confined=True)
        if file := find_solution(work.folder, assignment.module, assignment.is_package):
            solution = take_solution(file, assignment.module, confined=True, also=assignment.siblings)
    if file is not None:
        name = file.relative_to(work.folder).as_posix()
        verified = verify(assignment, executor, options, solution, name, student=True)
    graded = mutate(assignment, executor, options, suite, "your tests")
    if graded.errors:
        raise HarnessError(graded.errors[0])
    tested = bool(assignment.mutants) or assignment.server is not None
    if tested and suite.targets and solution and verified and not (verified.problem or graded.problem):
        own_code = _on_own_code(assignment, executor, options, suite, solution, graded)
    obstacles = find_obstacles(work, verified, graded)
    return CheckResult(verified, graded, own_code, tuple(work.draft.told()), tuple(obstacles))


def check_assignment(assignment: Assignment, executor: Executor, options: Options) -> CheckResult:
    """Check the reference against the properties, and the properties against every mutant."""
    return CheckResult(verify(assignment, executor, options), mutate(assignment, executor, options), None)
