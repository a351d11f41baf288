"""Tell a part that earned nothing on its merits from one that could not be found, imported or collected."""

import ast
import contextlib
import importlib.util
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Literal

from headcheck.course.assignment import Assignment
from headcheck.course.handin import implementation, syntax
from headcheck.course.handin.draft import HandedIn
from headcheck.course.handin.names import holds_tests, is_collected
from headcheck.course.handin.prepare import Work
from headcheck.course.mutate import MutateResult
from headcheck.course.problems import ProblemKind
from headcheck.course.verify import FailureKind, Property, VerifyResult
from headcheck.support.names import listed, printable

Half = Literal["tests", "implementation"]
ObstacleKind = Literal[
    "absent", "not-found", "not-imported", "not-allowed", "not-collected", "not-run", "left-out"
]

_OTHER_WORK = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")
_REMOVE = "Remove that import."


@dataclass(frozen=True)
class Obstacle:
    """Something other than its quality that kept a part of the work from being marked."""

    part: Half
    kind: ObstacleKind
    cause: str
    advice: str  # to the student
    blocks_grade: bool = True  # whether the grade is left for the instructor


_in_code, _in_tests = partial(Obstacle, "implementation"), partial(Obstacle, "tests")

# The ways to a function's code, all of which a run refuses.
_INSPECTION = {
    "__code__",
    "__globals__",
    "__closure__",
    "f_code",
    "getsource",
    "getsourcelines",
    "get_objects",
}


def _missing_import(draft: HandedIn, files: list[PurePosixPath]) -> str | None:
    """The first import of something that is neither handed in nor installed: "test_a.py:2 imports x"."""
    if draft.layout:
        return None  # its imports may be of the course's files
    own = {"", *draft.modules, *(part for path in draft.python() for part in path.with_suffix("").parts)}
    for path in files:
        for node in syntax.imports(draft.body(path)):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            for top in sorted({name.partition(".")[0] for name in names} - own):
                if top not in sys.modules and importlib.util.find_spec(top) is None:
                    return f"{path}:{node.lineno} imports {top}"
    return None


def _reaches_for_reference(draft: HandedIn, files: list[PurePosixPath], assignment: Assignment) -> bool:
    """Whether these files ask for the reference's code or file, and show no other reason for not loading."""
    if (
        draft.layout
        or _missing_import(draft, files)
        or not all(syntax.tree_of(draft.source(path)) for path in files)
    ):
        return False
    ending = "/".join(assignment.reference_path.parts[-2:])
    for node in (node for path in files for top in draft.body(path) for node in ast.walk(top)):
        match node:
            case ast.Attribute(ast.Name(owner), "__file__") if owner == draft.module:
                return True
            case ast.Attribute(attr=word) | ast.Name(word) if word in _INSPECTION:
                return True
            case ast.Constant(str(text)) if text in _INSPECTION or ending in text:
                return True
    return False


def _unread(draft: HandedIn) -> str:
    """What may hold a part that was not found."""
    archives = [f"{path} is an archive." for path in draft.files if path.suffix.lower() in _OTHER_WORK]
    nothing = [] if draft.python() else ["There is no Python file or notebook in the work."]
    return " ".join([*draft.doubts, *archives][:3] or nothing)


def _absent_implementation(draft: HandedIn) -> Obstacle:
    name = f"{draft.module}.py"
    tests = [path for path in draft.python() if implementation.is_for_tests(draft, path)]
    helpers = {word for path in tests for word in draft.source(path).replace(".", " ").split()}
    others = [
        str(path)
        for path in draft.python()
        if path not in tests and draft.files[path].strip() and not holds_tests(draft.source(path))
        if path.stem not in helpers or not draft.body(path) or draft.written_in([path])
    ]
    if others or _unread(draft):
        why = _unread(draft) or f"It may be in {listed(others)}."
        advice = f"Name the file with your implementation {name}."
        return _in_code("not-found", f"There is no {name}. {why}", advice)
    return _in_code("absent", f"No {name} was handed in.", f"Hand in {name} with your tests.", False)


def _stopped(verified: VerifyResult, incomplete: bool) -> Iterator[Obstacle]:
    """What kept some of the properties from a verdict. A held-out one's reason is not quoted."""

    def stop(kind: ObstacleKind, lead: str, properties: list[Property], advice: str) -> Obstacle:
        shown = [f"{p.name}: {p.reason}" for p in properties if p.reason and not p.held_out]
        cause = f"{verified.implementation}: {lead} {len(properties)} of the properties."
        return _in_code(kind, " ".join([cause, *shown[:1]]), advice)

    if found := [p for p in verified.properties if p.failure == FailureKind.IMPORT]:
        advice = "Define every name where the contract puts it, and hand in every module that you import."
        yield stop("not-imported", "a failed import stops", found, advice)
    if found := [p for p in verified.properties if p.obstacle == "refused"]:
        yield stop("not-run", "containment stops", found, "Do without that, or tell your instructor.")
    if found := [p for p in verified.properties if p.obstacle == "not-run"]:
        yield stop("not-run", "there is no result for", found, "Make your code quicker, and check it again.")
    if incomplete and (found := [p for p in verified.properties if p.obstacle == "file"]):
        yield stop("not-run", "a file that was left out may stop", found, "Hand in smaller data files.")


def _newer_syntax(draft: HandedIn, files: list[PurePosixPath]) -> str:
    """A sentence on the first of these files that only a later Python can parse, if there is one."""
    for path in files:
        if not syntax.tree_of(source := draft.source(path)):
            import libcst  # its grammar is the newest Python's

            with contextlib.suppress(Exception):
                libcst.parse_module(source)
                running = ".".join(platform.python_version_tuple()[:2])
                return f" {path} seems to use the syntax of a newer Python than {running}, which checked it."
    return ""


def _of_implementation(work: Work, verified: VerifyResult | None) -> Iterator[Obstacle]:
    draft, name = work.draft, f"{work.draft.module}.py"
    if verified is None and draft.layout:
        why = " ".join(draft.doubts[:1]) or "The work has none of them."
        advice = "Hand in the repository as it was given out."
        yield _in_code("not-found", f"There is no {work.name}. {why}", advice)
    elif verified is None:
        yield _absent_implementation(draft)
    elif verified.problem_kind == ProblemKind.IMPORT_NOT_ALLOWED:
        yield _in_code("not-allowed", f"{verified.problem}.", _REMOVE)
    elif verified.problem_kind == ProblemKind.UNIMPORTABLE:
        advice = "Mend or remove that line. What only a direct run needs belongs under `if __name__ == …`."
        yield _in_code("not-imported", f"{verified.implementation}: {verified.problem}.", advice)
    elif not (verified.problem or verified.passed or verified.untouched):
        for wanted, theirs in work.misspelt:
            cause = f"{verified.implementation} has no {wanted}, but has {theirs}."
            yield _in_code("not-found", cause, f"If {theirs} is your {wanted}, rename it.")
        body = (node for path in _files_of(draft, "implementation") for node in draft.body(path))
        bound = set[str]().union(*map(syntax.binds, body))
        if stopped := list(_stopped(verified, bool(draft.doubts))):
            taken = f" Only {work.name} are taken from a repository." if draft.layout else ""
            yield from (replace(each, advice=each.advice + taken) for each in stopped)
        elif not (verified.score or draft.layout) and bound.isdisjoint({*draft.public, "*"}):
            cause = f"{verified.implementation} defines none of the assignment's names."
            advice = f"Define {listed(draft.public, 3)} at the top level of {name}."
            yield _in_code("not-found", cause, advice)


def _unreached(draft: HandedIn) -> Obstacle | None:
    """Why tests that were collected may never have got to the assignment's module."""
    files, module = _files_of(draft, "tests"), draft.module
    if missing := _missing_import(draft, files):
        advice = f"Import {module}, and hand in every helper."
        return _in_tests("not-imported", f"{missing}, which is not there.", advice)
    nodes = (node for path in files for top in draft.body(path) for node in ast.walk(top))
    words = {getattr(node, "id", getattr(node, "attr", "")) for node in nodes}
    if not words.isdisjoint(draft.public) and not any(map(draft.imports_module, draft.python())):
        advice = f"Start them with `import {module}`."
        return _in_tests("not-imported", f"The tests never import {module}.", advice)
    return None


def _of_tests(draft: HandedIn, graded: MutateResult) -> Iterator[Obstacle]:
    unloaded = {test: why for test, why in graded.tests.items() if why and "::" not in test}
    doctests = [str(path) for path in draft.python() if re.search(r"(?m)^\s*>>> ", draft.source(path))]
    if graded.problem_kind in (ProblemKind.VIOLATION, ProblemKind.HANDED_BACK) or graded.score == 1:
        return
    if graded.problem_kind == ProblemKind.IMPORT_NOT_ALLOWED:
        yield _in_tests("not-allowed", f"{graded.problem}.", _REMOVE)
    elif graded.problem_kind == ProblemKind.NOT_COLLECTED:
        yield _in_tests("not-collected", f"No test ran: {graded.problem}.", "Mend or remove that line.")
    elif unloaded:
        for file, why in list(unloaded.items())[:3]:
            advice = "Mend or remove that line, and check that pytest collects the file."
            yield _in_tests("not-collected", f"{file}: {why}.", advice, not graded.score)
    elif doctests and not graded.score and graded.problem_kind:
        cause = f"The doctests in {listed(doctests)} are not run on the mutants."
        yield _in_tests("not-collected", cause, "Write each as a test_… function with an assert.")
    elif graded.problem_kind == ProblemKind.NO_TESTS:
        place = implementation.home(draft)
        others = [path for path in draft.python() if not (place and path.is_relative_to(place))]
        checks = [str(p) for p in others if "test" in p.stem.lower() or "assert" in draft.source(p)]
        advice = "Put each check in a function named test_…, in a file named test_….py."
        if checks or _unread(draft):
            why = _unread(draft) or f"pytest finds no test in {listed(checks)}."
            yield _in_tests("not-found", f"No tests were found. {why}", advice)
        else:
            yield _in_tests("absent", "No tests were handed in.", advice, False)
    elif not graded.score and (found := _unreached(draft)):
        yield found
    elif any(graded.tests.values()) and (missing := _missing_import(draft, _files_of(draft, "tests"))):
        yield _in_tests("not-imported", f"{missing}, which is not there.", "Hand in every helper.", False)


def _files_of(draft: HandedIn, part: Half) -> list[PurePosixPath]:
    if draft.layout:
        return [path for path in draft.python() if is_collected(path) == (part == "tests")]
    if part == "tests":
        return [path for path in draft.python() if implementation.is_for_tests(draft, path)]
    return implementation.within(draft, implementation.home(draft) or PurePosixPath())


def find_obstacles(work: Work, verified: VerifyResult | None, graded: MutateResult) -> list[Obstacle]:
    """What the instructor should know of each part that earns points.

    Reaching for the reference is no obstacle: it earns 0, and the report gives the line.
    """
    points, draft = graded.assignment.points, work.draft
    found: list[Obstacle] = []
    if points.implementation:
        found += _of_implementation(work, verified)
    if points.tests and graded.verdicts:
        found += _of_tests(draft, graded)
    found = [
        each
        for each in found
        if each.kind not in ("not-imported", "not-collected", "not-run")
        or not _reaches_for_reference(draft, _files_of(draft, each.part), graded.assignment)
    ]
    short: Half | None = "tests" if points.tests and graded.verdicts and graded.score < 1 else None
    if points.implementation and verified and not verified.passed:
        short = "implementation"
    if short and draft.doubts and not any(each.blocks_grade for each in found):
        advice = "Hand in one working copy of each file."
        found.append(Obstacle(short, "left-out", draft.doubts[0], advice, blocks_grade=False))
    obstacles = []
    for each in found:
        cause = each.cause
        if each.kind in ("not-imported", "not-collected"):
            cause += _newer_syntax(draft, _files_of(draft, each.part))
        obstacles.append(replace(each, cause=printable(" ".join(cause.split()))))
    return obstacles
