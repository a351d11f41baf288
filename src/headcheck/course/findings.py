"""Group the properties that fail by their likely cause, and put the causes that matter first."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from headcheck.course.assignment import Assignment
from headcheck.course.points import function_of, matches
from headcheck.course.screening import parsed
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


@dataclass(frozen=True)
class FailureGroup:
    """One likely fault. Its first property is the one to show, and the others fail with it."""

    kind: FailureKind
    properties: list[Property]


def _mentioned(node: ast.AST) -> set[str]:
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}


def _definitions(files: Mapping[str, bytes]) -> Iterator[tuple[str, ast.FunctionDef | ast.ClassDef]]:
    for file, tree in parsed(files):
        yield from ((file, node) for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))


def _uses(solution: Mapping[str, bytes]) -> dict[str, set[str]]:
    """For each function and class of an implementation, those that it uses, directly or not."""
    mentions = {node.name: _mentioned(node) for _, node in _definitions(solution)}
    uses = {}
    for name in mentions:
        reached = [name]
        for known in reached:
            reached += (mentions[known] & mentions.keys()).difference(reached)
        uses[name] = set(reached[1:])
    return uses


def subject_of(test: str, mentions: Collection[str], public: Iterable[str]) -> str:
    """What a test is about: the public name that its own name begins with, or the one that it mentions.

    Failing both, it is the first word of its name.
    """
    words = [word.lower() for word in re.findall(r"[^\W_]+", test.removeprefix("test"))]
    squashed = {name.replace("_", "").lower(): name for name in public}
    for length in range(len(words), 0, -1):
        if name := squashed.get("".join(words[:length])):
            return name
    used = [name for name in squashed.values() if name in mentions]
    return used[0] if len(used) == 1 else "".join(words[:1])


def subjects(assignment: Assignment) -> dict[tuple[str, str], str]:
    """The subject of each property, by file and function."""
    public = [name for names in assignment.public_modules.values() for name in names]
    tests = {(file, node.name): _mentioned(node) for file, node in _definitions(assignment.suites[-1].files)}
    return {where: subject_of(where[1], tests.get(where, ()), public) for where in assignment.sentences}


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


def _wrong_results(failed: list[Property], result: VerifyResult) -> list[list[Property]]:
    """A group for each function that gives wrong results, with those of the functions that use it.

    A pitfall that the assignment puts first leads a group of its own. Equal sentences stay together.
    """
    about, uses = subjects(result.assignment), _uses(result.solution or {})

    def subject(found: Property) -> str:
        return about.get((found.file, function_of(found.name)), found.file)

    def suspects(found: Property) -> set[str]:
        """A subject such as "classifier" stands for each name that ends so."""
        word = subject(found)
        names = [word] if word in uses else [name for name in uses if name.lower().endswith(word)]
        return {used for name in names for used in (name, *uses[name])}

    def fitting(found: Property) -> Iterator[list[Property]]:
        yield from (
            group for group in groups if found.sentence and found.sentence in (p.sentence for p in group)
        )
        if (pitfall := _pitfall(found, result.assignment)) < len(result.assignment.first):
            yield from (group for group in groups if _pitfall(group[0], result.assignment) == pitfall)
        else:
            yield from (group for group in groups if subject(group[0]) == subject(found))
            yield from (group for group in groups if subject(group[0]) in suspects(found))

    groups: list[list[Property]] = []
    for found in sorted(failed, key=lambda found: len(suspects(found))):  # a function before its users
        if group := next(fitting(found), None):
            group.append(found)
        else:
            groups.append([found])
    return groups


def _pitfall(found: Property, assignment: Assignment) -> int:
    """A property's place in `feedback.first`, or a number past its end."""
    places = (n for n, pattern in enumerate(assignment.first) if matches([pattern], found.file, found.name))
    return next(places, len(assignment.first))


def findings(result: VerifyResult) -> list[FailureGroup]:
    """The failures that may be shown, each in one finding, in the order in which to fix them."""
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
    groups = [
        *causes.values(),
        *_wrong_results([p for p in failed if p.failure == FailureKind.WRONG], result),
    ]

    def urgency(finding: FailureGroup) -> tuple[int, ...]:
        shown, rank = finding.properties[0], _ORDER.index(finding.kind)
        pitfall = _pitfall(shown, assignment) if finding.kind == FailureKind.WRONG else len(assignment.first)
        return rank, pitfall, place[id(shown)]

    return sorted(
        (FailureGroup(group[0].failure or FailureKind.WRONG, group) for group in groups), key=urgency
    )
