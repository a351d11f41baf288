"""Is an assignment fit to hand out?"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from headcheck.course.assignment import Assignment
from headcheck.course.mutate import mutate
from headcheck.course.options import Options
from headcheck.course.stubs import stubs
from headcheck.course.verify import verify
from headcheck.engine.model import Executor
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Case, Gap, Paragraph, Span


@dataclass(frozen=True)
class Finding:
    check: str
    faults: list[str]  # none, if it holds


def examine(assignment: Assignment, executor: Executor, options: Options) -> Iterator[Finding]:
    """Loading the assignment has already shown that every patch applies."""
    yield Finding(f"all {len(assignment.mutants)} patches apply", [])
    correct = {"the reference": assignment.reference} | {
        f"decoy {n}": s for n, s in assignment.decoys.items()
    }
    sound = True
    for name, source in correct.items():
        result = verify(assignment, executor, options, {f"{assignment.module}.py": source.encode()}, name)
        faults = [f"{found.name}: {found.reason}" for found in result.properties if not found.passed]
        yield Finding(f"the model suite passes on {name}", [result.problem] if result.problem else faults)
        sound = sound and not result.problem
    if not sound:
        return

    graded = mutate(assignment, executor, options)
    alive = [f"{m.id} ({m.title}): {v.reason or v.status}" for m, v in graded.verdicts if not v.killed]
    yield Finding("the model suite kills every mutant", [graded.problem] if graded.problem else alive)

    blank = {f"{assignment.module}.py": stubs(assignment.reference, assignment.public).encode()}
    started = verify(assignment, executor, options, blank, "the stubs", student=True)
    free = [p for p in started.properties if p.passed and assignment.points.scores(p.file, p.name)]
    faults = [f"{p.name} passes: list it in points.unscored" for p in free]
    faults = faults if assignment.points.implementation else []
    yield Finding("the stubs load and earn nothing", [started.problem] if started.problem else faults)


class SoundnessReport(Report):
    """The report of `assignment`: each check, with what fails it."""

    def blocks(self) -> Iterator[Block]:
        for check in self["checks"]:
            yield Paragraph(
                [Span("FAIL  ", "bad") if check["faults"] else Span("ok    ", "good"), check["check"]]
            )
            yield from (Paragraph(fault, 6) for fault in check["faults"])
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
