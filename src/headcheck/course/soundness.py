"""Check that an assignment is fit to hand out, and warn of what would make its grades weak."""

import dataclasses
import importlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from headcheck import sandbox
from headcheck.course.assignment import Assignment
from headcheck.course.check import CheckResult, check_folder
from headcheck.course.handin.draft import write_files
from headcheck.course.modules import encoded
from headcheck.course.mutate import mutate
from headcheck.course.options import Options
from headcheck.course.points import function_of
from headcheck.course.problems import ProblemKind
from headcheck.course.verify import VerifyResult, verify
from headcheck.engine.model import Executor
from headcheck.support.names import listed
from headcheck.support.reporting import Report, heading
from headcheck.support.reporting.blocks import Block, Case, Gap, Paragraph, Span, plural

FEW_MUTANTS = 5  # with fewer, one mutant is worth more than a fifth of the tests' points
HEAVY_SHARE = 0.25  # of the implementation's points, for one parametrised property
# By the last part of a banned name, what does the same and cannot be watched.
_UNBANNABLE = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "linear", "Linear"), ("the operator @",)),
    **dict.fromkeys(("pow", "power", "sqrt", "square", "exp"), ("the operator **",)),
    **dict.fromkeys(("transpose", "t"), ("x.T",)),
    **dict.fromkeys(("embedding", "Embedding", "gather", "take", "index_select"), ("indexing",)),
    **dict.fromkeys(
        ("add", "sub", "subtract", "mul", "multiply", "div", "divide", "divmod"), ("the operator",)
    ),
    **dict.fromkeys(("reversed", "flip"), ("list.reverse", "x[::-1]")),
    **dict.fromkeys(("sorted", "min", "max"), ("list.sort",)),
    "set": ("{a, b}", "set comprehensions"),
    "dict": ("{a: b}", "dict comprehensions"),
}


@dataclass(frozen=True)
class Criterion:
    """One check of an assignment."""

    check: str
    faults: list[str]  # none, if it holds
    warnings: list[str] = dataclasses.field(default_factory=list)


def _weak_grading_of_tests(assignment: Assignment) -> Iterator[str]:
    if not assignment.points.tests:
        return
    if (graded := sum(mutant.graded for mutant in assignment.mutants)) < FEW_MUTANTS:
        yield f"only {plural(graded, 'graded mutant')}, so a weak suite can score well: see `headcheck draft`"
    if not assignment.decoys:
        yield (
            "no decoy: a test that pins the reference's own choices, such as its wording or rounding, "
            "will count. Add a second correct implementation under `decoys`"
        )


def _lopsided_points(result: VerifyResult) -> Iterator[str]:
    points = result.assignment.points
    cases = Counter((p.file, function_of(p.name)) for p in result.properties if points.scores(p.file, p.name))
    if points.parts or not points.implementation:
        return
    for (_, name), count in cases.items():
        if count > 1 and len(cases) > 1 and (share := count / cases.total()) > HEAVY_SHARE:
            yield f"the {count} cases of {name} earn {share:.0%} of the points for code: set points.parts"


def _open_bans(assignment: Assignment) -> Iterator[str]:
    """The methods of classes written in C, and the operators, that do what a banned function does."""
    for name in assignment.banned:
        library, last = name.partition(".")[0], name.rpartition(".")[2]
        left = list(_UNBANNABLE.get(last, ()))
        if library == "numpy" and (name == last or hasattr(importlib.import_module("numpy").ndarray, last)):
            left.append("the methods of arrays" if name == last else f"the method x.{last}")
        if name in ("numpy", "torch", "operator"):
            left.append("operators such as @")
        if left:
            yield f"banning {name} leaves {' and '.join(left)} open: only reading the code will find that"


def _as_graded(assignment: Assignment, options: Options) -> Options:
    """The options under which `grade` runs a student's code here."""
    protections = frozenset(each.name for each in sandbox.available() if each.on)
    policy = sandbox.Policy(memory_mib=assignment.limits.memory_mib, protections=protections)
    return dataclasses.replace(options, policy=policy if protections else None, hints="none")


def _own_code(assignment: Assignment, executor: Executor, options: Options) -> CheckResult:
    """Check the reference as if a student had handed it in."""
    with tempfile.TemporaryDirectory(prefix="headcheck-") as folder:
        write_files({PurePosixPath(name): data for name, data in assignment.work().items()}, Path(folder))
        return check_folder(Path(folder), assignment.with_mutants(()), executor, options)


def _faults(result: VerifyResult) -> list[str]:
    if result.problem:
        return [result.problem]
    return [f"{p.name}: {p.reason}" for p in result.properties if not p.passed]


def _own_tests(assignment: Assignment, executor: Executor, options: Options) -> tuple[list[str], list[str]]:
    """The faults and warnings from grading the properties as a student's tests."""
    if not assignment.points.tests or any(
        b"from headcheck." in data for data in assignment.suite.files.values()
    ):
        return [], []  # properties that use our oracles could be no student's
    graded = mutate(assignment, executor, options, assignment.suite)
    if graded.problem_kind in (ProblemKind.VIOLATION, ProblemKind.IMPORT_NOT_ALLOWED):
        return [], [f"your tests could not be graded under the students' rules: {graded.problem}"]
    alive = [mutant.id for mutant, verdict in graded.counted if not verdict.killed]
    dropped = [f"{test}: {why}" for test, why in graded.tests.items() if why]
    return [f"as a student's, your tests leave {listed(alive)} alive", *dropped[:3]] if alive else [], []


def examine(assignment: Assignment, executor: Executor, options: Options) -> Iterator[Criterion]:
    """Yield each check as it ends. Loading the assignment has already shown that every patch applies."""
    if assignment.mutants:
        yield Criterion(
            f"all {len(assignment.mutants)} patches apply", [], [*_weak_grading_of_tests(assignment)]
        )
    as_graded = _as_graded(assignment, options)
    own = _own_code(assignment, executor, as_graded)
    reference = own.verify
    if reference is None or not reference.passed:  # tell a wrong reference from one that is handed in badly
        reference = verify(assignment, executor, options, assignment.work())
    warnings = [*_lopsided_points(reference), *_open_bans(assignment)]
    yield Criterion("the model suite passes on the reference", _faults(reference), warnings)
    decoys = [
        verify(assignment, executor, options, assignment.work(name), f"decoy {name}")
        for name in assignment.decoys
    ]
    yield from (Criterion(f"the model suite passes on {d.implementation}", _faults(d)) for d in decoys)
    if any(result.problem for result in (reference, *decoys)):
        return

    if assignment.mutants:
        graded = mutate(assignment, executor, options)
        alive = [f"{m.id} ({m.title}): {v.reason or v.status}" for m, v in graded.verdicts if not v.killed]
        yield Criterion("the model suite kills every mutant", [graded.problem] if graded.problem else alive)

    blank = encoded(assignment.stubs)
    started = verify(assignment, executor, options, blank, "the stubs", student=True)
    free = [p for p in started.properties if p.passed and assignment.points.scores(p.file, p.name)]
    faults = [f"{p.name} passes: list it in points.unscored" for p in free]
    faults = faults if assignment.points.implementation else []
    yield Criterion("the stubs load and earn nothing", [started.problem] if started.problem else faults)
    faults, warnings = _own_tests(assignment, executor, as_graded)
    if own.verify is None or not own.verify.passed:
        faults += [each.cause for each in own.obstacles] or _faults(own.verify or reference)[:5]
    yield Criterion("your own work, handed in, earns full marks", faults, warnings)


class SoundnessReport(Report):
    """The report of `assignment`: each check, with what fails it."""

    def blocks(self) -> Iterator[Block]:
        for check in self["checks"]:
            yield Paragraph(
                [Span("FAIL  ", "bad") if check["faults"] else Span("ok    ", "good"), check["check"]]
            )
            yield from (Paragraph(fault, 6) for fault in check["faults"])
        warnings = [warning for check in self["checks"] for warning in check["warnings"]]
        yield from (Paragraph([Span("warn  ", "warn"), warning]) for warning in warnings)
        yield from (Gap(), Paragraph(f"{self['assignment']} is {'' if self else 'not '}ready to hand out."))

    def cases(self) -> Iterator[Case]:
        for check in self["checks"]:
            faults = "; ".join(check["faults"])
            yield Case("assignment", check["check"], "failure" if faults else "passed", faults)


def soundness_report(assignment: Assignment, executor: Executor, options: Options) -> SoundnessReport:
    """Run every check of `examine`."""
    checks = [dataclasses.asdict(finding) for finding in examine(assignment, executor, options)]
    passed = not any(check["faults"] for check in checks)
    return SoundnessReport(heading("soundness", passed, assignment=assignment.name, checks=checks))
