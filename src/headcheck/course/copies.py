"""Find the course's own tests among a student's, and set them aside so that they earn nothing."""

import ast
import dataclasses
import functools
from collections.abc import Iterator, Mapping

from headcheck.course.assignment import Assignment
from headcheck.course.handin import syntax
from headcheck.engine.model import Suite

KIT_MARK = b"# This file is from the course's kit. Handed in, its tests earn no points.\n"
REASON = "it is one of the course's own tests, which earn no points"
_MANY = 3  # so many equal tests in a file are no coincidence, whatever their names

Copies = dict[str, list[syntax.Function]]  # by file


def _tests(tree: ast.Module) -> Iterator[tuple[syntax.Function, str]]:
    """Each test, with all that it does in a form that its name, docstring and layout do not change."""
    for node in ast.walk(tree):
        if isinstance(node, syntax.Function) and syntax.is_test(node):
            body = node.body if ast.get_docstring(node) is None else node.body[1:]
            yield node, repr([ast.dump(part) for part in (*node.decorator_list, node.args, *body)])


@functools.lru_cache(maxsize=256)
def _forms_in(source: bytes) -> set[tuple[str, str]]:
    """The name and form of each test in a file of the course's, which is read once for a class."""
    return {(node.name, form) for _, tree in syntax.parsed({".py": source}) for node, form in _tests(tree)}


def _copies(theirs: Mapping[str, bytes], course: Mapping[str, bytes]) -> Copies:
    named = {test for name, source in course.items() if name.endswith(".py") for test in _forms_in(source)}
    forms, found = {form for _, form in named}, {}
    for file, tree in syntax.parsed(theirs, "test"):
        alike = [(node, form) for node, form in _tests(tree) if form in forms]
        many = len(alike) >= min(_MANY, max(2, len(forms)))
        if nodes := [node for node, form in alike if many or (node.name, form) in named]:
            found[file] = nodes
    return found


def copies_of_the_example(suite: Suite, assignment: Assignment) -> Copies:
    """The tests that `start` wrote."""
    return _copies(suite.files, {"example.py": assignment.example_text.encode()})


def copies_of_properties(suite: Suite, assignment: Assignment) -> tuple[Copies, list[str]]:
    """The properties that were handed out and have come back; and the files with copies of any others.

    An assignment with an `example` hands out that in their place, unless a kit or a file's name shows more.
    """
    course = assignment.suites[-1].files
    names = {path.rpartition("/")[2] for path in course}
    found = _copies(suite.files, course)
    unexplained = [
        file
        for file in found
        if assignment.example
        and not assignment.repository
        and KIT_MARK not in suite.files[file]
        and file.rpartition("/")[2] not in names
    ]
    return {file: nodes for file, nodes in found.items() if file not in unexplained}, unexplained


def set_aside(suite: Suite, copies: Copies) -> Suite:
    """The suite with each of these tests skipping itself, whoever calls it."""
    skip = f"__import__('pytest').skip({REASON!r})"
    files = dict(suite.files)
    for file, nodes in copies.items():
        edits = [(node, f"def {node.name}(*_): {skip}") for node in nodes]
        files[file] = syntax.replace(files[file].decode(), edits).encode()
    return dataclasses.replace(suite, files=files)
