"""Results as the JSON documents that schemas/ describes."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

from headcheck.course.assignment import HELD_OUT, HINT_LEVELS
from headcheck.course.check import CheckResult
from headcheck.course.findings import FailureGroup
from headcheck.course.marks import Document, mark, maximum
from headcheck.course.mutate import MutateResult
from headcheck.course.patches import Curated
from headcheck.course.points import by_part, overall
from headcheck.course.verify import FailureKind, Property, VerifyResult, tidy
from headcheck.engine.hunt import Verdict
from headcheck.engine.redundancy import needed_tests
from headcheck.support.reporting import heading


def _heading(kind: str, result: VerifyResult | MutateResult, passed: bool) -> Document:
    server = result.assignment.server
    about = heading(kind, passed, assignment=result.assignment.name, seed=result.options.seed)
    return about if server is None else about | {"server": dict(server)}


def _property(found: Property, number: int) -> Document:
    """The one place that decides what a reader may learn of a property."""
    if found.held_out:  # the line that uses a banned name is the student's own
        reason = None if found.passed else "held out"
        if found.failure == FailureKind.BANNED:
            reason = found.reason
        found = Property(
            f"held-out {number}",
            HELD_OUT,
            "",
            found.passed,
            found.unwritten,
            reason,
            failure=found.failure,
            obstacle=found.obstacle,
        )
    return {
        "name": found.name,
        "group": found.file.removesuffix(".py").rpartition("/")[2].removeprefix("test_"),
        "sentence": found.sentence,
        "status": "passed" if found.passed else "failed",
        "unwritten": found.unwritten,
        "reason": found.reason,
        "counterexample": found.counterexample,
        "expected": found.expected,
        "actual": found.actual,
        "held_out": found.file == HELD_OUT,
        "failure": found.failure and found.failure.value,
        "obstacle": found.obstacle,
    }


def _known_fault(mutant: Curated | None, result: VerifyResult, killed: Collection[str]) -> Document | None:
    """What a reader may learn of the mutant that fails as their code does."""
    assignment = result.assignment
    level = result.options.hints or assignment.hint_level
    if mutant is None or mutant.held_out or level == "none":
        return None
    told = {"id": mutant.id, "function": mutant.function}
    if level != "function":
        told["symptom"] = mutant.symptom
    # The title of a mutant that can still earn points is an answer.
    earns = mutant.graded and assignment.points.tests and mutant.id not in killed
    if level == "witness" or (level == "symptom" and not earns):
        told["title"] = mutant.title
    return told


def _findings(
    result: VerifyResult, groups: Sequence[FailureGroup], killed: Collection[str]
) -> list[Document]:
    place = {id(found): number for number, found in enumerate(result.properties)}
    return [
        {
            "kind": group.kind.value,
            "raised": group.properties[0].raised,
            "line": group.properties[0].line,
            "rounding": group.properties[0].rounding,
            "known_fault": _known_fault(group.mutant, result, killed),
            "properties": [place[id(found)] for found in group.properties],
        }
        for group in groups
    ]


def verify_report(
    result: VerifyResult, groups: Sequence[FailureGroup], killed: Collection[str] = ()
) -> Document:
    """The document of schemas/verify.json."""
    points, numbers = result.assignment.points, itertools.accumulate(p.held_out for p in result.properties)
    tally = overall(points, result.results)
    return _heading("verify", result, result.passed) | {
        "implementation": result.implementation,
        "profile": result.options.profile,
        "score": result.score,
        "held": tally.held,
        "counted": tally.counted,
        "parts": [dataclasses.asdict(part) for part in by_part(points, result.results)],
        "problem": result.problem,
        "problem_kind": result.problem_kind and result.problem_kind.value,
        "properties": list(map(_property, result.properties, numbers)),
        "findings": _findings(result, groups, killed),
        "untouched": result.untouched,
        "only": result.options.only,
    }


def _described(mutant: Curated, verdict: Verdict, level: str, result: MutateResult) -> Document:
    """The one place that decides what a reader may learn of a mutant."""
    step = 0 if mutant.held_out and not result.own else HINT_LEVELS.index(level)
    told: Document = {}
    if step >= 1:
        told["function"] = mutant.function
    if noticing := result.noticed.get(mutant.id):
        told["noticed_by"] = noticing
    if step >= 3 or (step == 2 and verdict.killed):  # a title names the fault
        told["title"] = mutant.title
    if step >= 2 and not verdict.killed:
        told["symptom"] = mutant.symptom
    if step >= 3 and not verdict.killed:
        told["hints"] = list(mutant.hints)
        if witness := result.witnesses.get(mutant.id):
            told["witness"] = {key: witness.get(key) for key in ("counterexample", "expected", "actual")}
    return told


def mutate_report(result: MutateResult) -> Document:
    """The document of schemas/mutate.json, cut to the hint level."""
    level = "witness" if result.own else result.options.hints or result.assignment.hint_level
    mutants = [
        {
            "id": mutant.id,
            "status": verdict.status,
            "killed_by": verdict.killed_by,
            "graded": mutant.graded or result.own,
            "required": mutant.required or result.own,
            "held_out": mutant.held_out,
        }
        | _described(mutant, verdict, level, result)
        | ({"error": verdict.reason} if verdict.status == "error" else {})
        | ({"refused": list(verdict.refused)} if verdict.refused else {})
        | ({} if result.matrix is None else {"killers": result.matrix[mutant.id]})
        for mutant, verdict in result.verdicts
    ]
    tests: list[Document] = [
        {"id": test, "valid": why is None, "reason": why} for test, why in result.tests.items()
    ]
    if (matrix := result.matrix) is not None:
        kills = {t: [m for m in matrix if t in matrix[m]] for t, why in result.tests.items() if why is None}
        needed = needed_tests(kills)
        tests = [
            t | {"kills": kills[t["id"]], "adds_kill": t["id"] in needed} if t["valid"] else t for t in tests
        ]
    return _heading("mutate", result, result.passed) | {
        "suite": result.suite,
        "score": result.score,
        "threshold": result.threshold,
        "problem": result.problem,
        "problem_kind": result.problem_kind and result.problem_kind.value,
        "hint_level": level,
        "mutants": mutants,
        "tests": tests,
        "slips": result.slips,
    }


def check_report(result: CheckResult) -> Document:
    """The document of schemas/check.json, cut to the hint level."""
    own_code = [
        {
            "id": outcome.id,
            "status": "failed" if outcome.bad else "passed",
            "unwritten": outcome.error == "NotImplementedError",
            "reason": tidy(outcome.reason) or None,
        }
        for outcome in result.own_code or ()
    ]
    killed = [mutant.id for mutant, verdict in result.mutate.verdicts if verdict.killed]
    report = _heading("check", result.mutate, result.passed) | {
        "verify": result.verify and verify_report(result.verify, result.findings, killed),
        "mutate": mutate_report(result.mutate),
        "own_code": None if result.own_code is None else own_code,
        "notes": list(result.notes),
        "obstacles": list(map(dataclasses.asdict, result.obstacles)),
    }
    weights = result.mutate.assignment.points
    marks, whole = mark(report, weights), not (result.mutate.options.only or result.mutate.own)
    points = {
        "earned": marks.points,
        "most": maximum(weights),
        "tests": marks.tests,
        "implementation": marks.implementation,
    }
    return report | {"points": points if whole else None}
