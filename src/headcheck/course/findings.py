"""Group the properties that fail by their likely cause, put callees first, and name the known faults."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from headcheck.course.assignment import Assignment
from headcheck.course.known import Known
from headcheck.course.patches import Curated
from headcheck.course.points import function_of, matches
from headcheck.course.subjects import CallGraph, subjects
from headcheck.course.verify import FailureKind, Property, VerifyResult

# What stops whole parts comes first, and a missing check of the arguments last.
_ORDER = (
    FailureKind.BANNED,
    FailureKind.IMPORT,
    FailureKind.WRONG,
    FailureKind.RAISED,
    FailureKind.UNFINISHED,
    FailureKind.REFUSAL,
)
MOST_COMPARED = 5  # groups that are compared with the mutants
_DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?)")
_Subjects = dict[tuple[str, str], str]  # of each property, by file and function


@dataclass
class FailureGroup:
    """One likely fault. Its first property is the one to show, and the others fail with it."""

    kind: FailureKind
    properties: list[Property]
    mutant: Curated | None = None  # that fails in the same way


def _cause(failed: Property, crashes: Collection[tuple[str | None, str]]) -> tuple[object, ...]:
    """Failures with equal causes are one finding. A wrong result has none that can be seen."""
    raised = failed.line, (failed.raised or "").partition(":")[0]
    if failed.failure == FailureKind.RAISED or (failed.line and raised in crashes):
        return (FailureKind.RAISED, *raised) if failed.line else (FailureKind.RAISED, failed.raised)
    if failed.failure == FailureKind.REFUSAL:
        return FailureKind.REFUSAL, failed.file, function_of(failed.name)
    if failed.failure == FailureKind.UNFINISHED:
        return FailureKind.UNFINISHED, failed.file
    return failed.failure, failed.raised or failed.reason


def _wrong_results(failed: list[Property], result: VerifyResult, about: _Subjects) -> list[list[Property]]:
    """A group for each function that gives wrong results, with the properties whose calls reach it.

    Within a function, each pitfall that the assignment puts first leads a group. Equal sentences share one.
    """
    assignment = result.assignment
    graph = CallGraph(assignment, result.solution or {})

    def subject(found: Property) -> str:
        return about.get((found.file, function_of(found.name)), found.file)

    def explains(lead: Property, found: Property) -> bool:
        if subject(lead) != subject(found):
            own = graph.behind(subject(lead))
            return bool(own) and own <= reached[subject(found)]
        return _pitfall(found, assignment) in (_pitfall(lead, assignment), len(assignment.first))

    reached: defaultdict[str, set[str]] = defaultdict(set)
    for found in failed:
        reached[subject(found)] |= graph.reach(found.file, function_of(found.name), subject(found))

    def height(name: str) -> tuple[bool, int]:
        """Callees are lowest. A subject that is only a word, such as "classifier", comes after the others."""
        below = [other for other in reached if graph.behind(other) and graph.behind(other) <= reached[name]]
        return not graph.behind(name), len(below)

    heights = {name: height(name) for name in reached}
    groups: list[list[Property]] = []
    for found in sorted(failed, key=lambda found: heights[subject(found)]):
        fitting = [
            group for group in groups if found.sentence and found.sentence in (p.sentence for p in group)
        ]
        fitting += [group for group in groups if explains(group[0], found)]
        if fitting:
            fitting[0].append(found)
        else:
            groups.append([found])
    return groups


def _pitfall(found: Property, assignment: Assignment) -> int:
    """A property's place in `feedback.first`, or a number past its end."""
    places = (n for n, pattern in enumerate(assignment.first) if matches([pattern], found.file, found.name))
    return next(places, len(assignment.first))


def _groups(result: VerifyResult, about: _Subjects) -> list[FailureGroup]:
    assignment = result.assignment
    failed = [p for p in result.properties if p.failure and not (p.unwritten or p.held_out or result.problem)]
    place = {id(found): number for number, found in enumerate(failed)}
    failed.sort(key=lambda found: (_pitfall(found, assignment), found.failure == FailureKind.REFUSAL))
    crashes = {
        (p.line, (p.raised or "").partition(":")[0]) for p in failed if p.failure == FailureKind.RAISED
    }
    causes: dict[tuple[object, ...], list[Property]] = {}
    for found in (p for p in failed if p.failure != FailureKind.WRONG):
        causes.setdefault(_cause(found, crashes), []).append(found)
    wrong = [p for p in failed if p.failure == FailureKind.WRONG]
    groups = [*causes.values(), *(_wrong_results(wrong, result, about) if wrong else ())]

    def urgency(group: FailureGroup) -> tuple[int, ...]:
        shown, rank = group.properties[0], _ORDER.index(group.kind)
        pitfall = _pitfall(shown, assignment) if group.kind == FailureKind.WRONG else len(assignment.first)
        return rank, pitfall, place[id(shown)]

    return sorted(
        (FailureGroup(group[0].failure or FailureKind.WRONG, group) for group in groups), key=urgency
    )


def _alike(one: str | None, other: str | None) -> bool:
    """Whether two texts are equal, but for the last digits of their numbers."""
    ones, others = _DECIMAL.split(one or ""), _DECIMAL.split(other or "")
    return ones[::2] == others[::2] and all(
        math.isclose(float(a), float(b), rel_tol=1e-3, abs_tol=1e-6)
        for a, b in zip(ones[1::2], others[1::2], strict=True)
    )


def _known_fault(group: FailureGroup, result: VerifyResult, known: Known, about: _Subjects) -> Curated | None:
    """The one mutant that fails the same properties of the file, with the same values."""
    assignment, lead = result.assignment, group.properties[0]
    where = lead.file, function_of(lead.name)
    reach = CallGraph(assignment, assignment.work()).reach(*where, about.get(where, ""))
    failing = {found.id: found for found in result.properties if not found.passed}
    kin = [p for p in group.properties if p.file == lead.file]
    needed = {p.id for p in kin if about.get((p.file, function_of(p.name))) == about.get(where)}

    def fails_alike(mutant: Curated, theirs: Property) -> bool:
        if (failed := known.failure(mutant, theirs.id)) is None:
            return False
        same_example = _alike(theirs.counterexample, failed.details.get("counterexample"))
        return same_example and _alike(
            theirs.actual or theirs.reason, failed.details.get("actual") or failed.reason
        )

    fits: dict[int, list[Curated]] = {}
    for mutant in assignment.mutants:
        function = mutant.function.partition(".")[0]
        if (function in reach or not (reach and function)) and fails_alike(mutant, lead):
            its = known.failing(mutant, lead.file)
            others = sorted(its - {lead.id})[:2]
            if needed <= its <= failing.keys() and all(fails_alike(mutant, failing[test]) for test in others):
                fits.setdefault(len(its), []).append(mutant)
    best = fits[max(fits)] if fits else []
    return best[0] if len(best) == 1 else None


def findings(result: VerifyResult, known: Known) -> list[FailureGroup]:
    """The failures that may be shown, each in one group, in the order in which to fix them."""
    if result.passed:
        return []
    about = subjects(result.assignment)
    groups = _groups(result, about)
    compared = [group for group in groups if group.kind in (FailureKind.WRONG, FailureKind.REFUSAL)]
    if result.assignment.mutants and compared:
        result.options.progress.stage("Comparing with the known faults")
        for group in compared[:MOST_COMPARED]:
            group.mutant = _known_fault(group, result, known, about)
    return groups
