"""Read from the source what each property is about, and which of an implementation's functions it reaches."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from headcheck.course.assignment import Assignment
from headcheck.course.handin.syntax import Function, FunctionOrClass, parsed
from headcheck.course.snapshot import is_test_file
from headcheck.support.errors import UsageError
from headcheck.support.names import fold, listed


def _names(node: ast.AST) -> set[str]:
    """The variables and fixtures that some code uses."""
    return {
        part.id if isinstance(part, ast.Name) else part.arg
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.arg)
    }


def _mentioned(node: ast.AST) -> set[str]:
    return _names(node) | {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}


def _quoted(node: ast.AST) -> set[str]:
    """The names that its strings call or consist of, since a property may hold its steps as text."""
    texts = (
        part.value
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and isinstance(part.value, str)
    )
    return {name for text in texts for name in re.findall(r"\w+(?=\()|^\w+$", text)}


def _definitions(trees: Mapping[str, ast.Module]) -> Iterator[tuple[str, str, ast.AST]]:
    """The file, name and code of each top-level definition and variable, and of each test method."""
    for file, tree in trees.items():
        for node in tree.body:
            if isinstance(node, FunctionOrClass):
                yield file, node.name, node
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                yield file, node.targets[0].id, node.value
            if isinstance(node, ast.ClassDef):
                tests = (m for m in node.body if isinstance(m, Function) and m.name.startswith("test"))
                yield from ((file, test.name, test) for test in tests)


def _closure(names: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
    reached = list(names)
    for name in reached:
        reached += edges.get(name, set()).difference(reached)
    return set(reached)


class CallGraph:
    """Who mentions whom, among the properties, their helpers and one implementation."""

    def __init__(self, assignment: Assignment, solution: Mapping[str, bytes]) -> None:
        self._suite = list(_definitions(assignment.property_trees))
        self._own, self._adapters = defaultdict[str, set[str]](set), set()
        for file, name, node in _definitions(dict(parsed(solution))):
            self._own[name] |= _mentioned(node)
            if "adapter" in file:
                self._adapters.add(name)

    def behind(self, subject: str) -> set[str]:
        """The function that a subject names, or what it calls if it is only an adapter."""
        if subject not in self._own:
            return set()
        called = self._own[subject] & self._own.keys() if subject in self._adapters else set()
        return called or {subject}

    def reach(self, file: str, test: str, subject: str) -> set[str]:
        """What a test may call. A subject such as "classifier" stands for each name that ends so."""
        visible = {name: node for where, name, node in self._suite if not is_test_file(where)}
        visible |= {name: node for where, name, node in self._suite if where == file}
        used = _closure([test], {name: _names(node) for name, node in visible.items()}) & visible.keys()
        named = {subject}.union(*(_mentioned(visible[name]) | _quoted(visible[name]) for name in used))
        if subject and subject not in self._own:
            named |= {name for name in self._own if name.lower().endswith(subject)}
        return _closure(named & self._own.keys(), self._own) & self._own.keys()


def _subject_of(test: str, mentions: Collection[str], public: Iterable[str]) -> str:
    """The public name that a test's own name begins with, or the one that it mentions, or its first word."""
    words = [word.lower() for word in re.findall(r"[^\W_]+", test.removeprefix("test"))]
    squashed = {name.replace("_", "").lower(): name for name in public}
    for length in range(len(words), 0, -1):
        if name := squashed.get("".join(words[:length])):
            return name
    used = [name for name in squashed.values() if name in mentions]
    return used[0] if len(used) == 1 else "".join(words[:1])


def _mentions(assignment: Assignment) -> dict[tuple[str, str], set[str]]:
    return {(file, name): _mentioned(node) for file, name, node in _definitions(assignment.property_trees)}


def subjects(assignment: Assignment) -> dict[tuple[str, str], str]:
    """The subject of each property, by file and function."""
    tests = _mentions(assignment)
    return {
        where: _subject_of(where[1], tests.get(where, ()), assignment.names) for where in assignment.sentences
    }


def properties_of(name: str, assignment: Assignment) -> set[tuple[str, str]]:
    """The properties that are about one function, class or part. Raises UsageError if there are none."""
    about = {
        where: subject for where, subject in subjects(assignment).items() if where[0] in assignment.test_files
    }
    parts = {where: assignment.points.part_of(*where) for where in about}
    mentions = _mentions(assignment)
    found = {
        where
        for where, subject in about.items()
        if fold(name) in (fold(subject), fold(subject).removeprefix("run"))
    }
    found = found or {where for where, part in parts.items() if part and part.name == name}
    found = found or {
        where for where in about if name in mentions.get(where, ()) and name in assignment.names
    }
    if not found:
        raise UsageError(
            f"--only: no property is about {name!r}; choose from {listed(sorted({*about.values()}), 40)}"
        )
    return found
