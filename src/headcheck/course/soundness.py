"""Check that an assignment is fit to hand out, and warn of what would make its grades weak."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from headcheck.course.assignment import Assignment
from headcheck.course.modules import encoded
from headcheck.course.mutate import mutate
from headcheck.course.options import Options
from headcheck.course.points import function_of
from headcheck.course.verify import VerifyResult, verify
from headcheck.engine.model import Executor
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Case, Gap, Paragraph, Span, plural

FEW_MUTANTS = 5  # with fewer, one mutant is worth more than a fifth of the tests' points
HEAVY_SHARE = 0.25  # of the implementation's points, for one parametrised property


@dataclass(frozen=True)
class Criterion:
    """One check of an assignment."""

    check: str
    faults: list[str]  # none, if it holds
    warnings: list[str] = dataclasses.field(default_factory=list)


def _weak_grading_of_tests(assignment: Assignment) -> Iterator[str]:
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


def examine(assignment: Assignment, executor: Executor, options: Options) -> Iterator[Criterion]:
    """Yield each check as it ends. Loading the assignment has already shown that every patch applies."""
    if assignment.mutants:
        yield Criterion(
            f"all {len(assignment.mutants)} patches apply", [], [*_weak_grading_of_tests(assignment)]
        )
    correct = {"the reference": assignment.files}
    correct |= {f"decoy {name}": files for name, files in assignment.decoys.items()}
    sound = True
    for name, files in correct.items():
        result = verify(assignment, executor, options, encoded(files), name)
        faults = [f"{found.name}: {found.reason}" for found in result.properties if not found.passed]
        warnings = [*_lopsided_points(result)] if files is correct["the reference"] else []
        yield Criterion(
            f"the model suite passes on {name}", [result.problem] if result.problem else faults, warnings
        )
        sound = sound and not result.problem
    if not sound:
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
    heading = {"format": "headcheck.soundness", "version": 1, "assignment": assignment.name}
    return SoundnessReport(heading | {"passed": not any(c["faults"] for c in checks), "checks": checks})
