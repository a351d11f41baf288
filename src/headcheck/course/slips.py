"""Find, by reading a suite, the tests that pytest never runs and the checks that cannot fail."""

import ast
import re
from collections.abc import Iterator, Mapping

from headcheck.course.handin.syntax import Function, FunctionOrClass, dotted, parsed
from headcheck.course.snapshot import is_test_file

MAX_SLIPS = 20
_NO_TEST = re.compile(r"(?i)_|setup|teardown|pytest_")
_Slip = tuple[int, str]  # a line, and what is wrong there


def _is_test(node: ast.AST) -> bool:
    return isinstance(node, Function) and node.name.startswith("test")


def _asserts(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Assert) for inner in ast.walk(node))


def _unrun_class(node: ast.ClassDef, used: set[str]) -> Iterator[_Slip]:
    if node.bases or node.name in used or not any(map(_is_test, node.body)):
        return  # a unittest.TestCase may have any name and an __init__, and a base class runs in its heirs
    if not node.name.startswith("Test"):
        yield node.lineno, f"the tests in {node.name} never run: its name must begin with Test"
    for method in node.body:
        if isinstance(method, Function) and method.name in ("__init__", "__new__"):
            yield method.lineno, f"the tests in {node.name} never run: it has {method.name}. Use setup_method"


def _unrun(body: list[ast.stmt], used: set[str]) -> Iterator[_Slip]:
    """Among the statements of a file or a class. `used` has every name that the suite mentions."""
    definitions = [node for node in body if isinstance(node, FunctionOrClass)]
    last = {node.name: node for node in definitions}
    for node in definitions:
        if last[node.name] is not node and node.name.lower().startswith("test"):
            later = last[node.name].lineno
            yield node.lineno, f"{node.name} never runs: line {later} has the same name. Rename one"
        elif isinstance(node, ast.ClassDef):
            yield from _unrun_class(node, used)
            yield from _unrun(node.body, used)
        elif _is_test(node):
            for inner in node.body:
                if isinstance(inner, Function) and _is_test(inner) and inner.name not in used:
                    yield inner.lineno, f"{inner.name} never runs: it is indented inside {node.name}"
            yield from _unchecked(node)
        elif _asserts(node) and not (node.name in used or node.decorator_list or _NO_TEST.match(node.name)):
            yield node.lineno, f"{node.name} never runs: its name must begin with test"


def _unchecked(test: Function) -> Iterator[_Slip]:
    """The lines of a test that look like checks, and cannot fail."""
    pending: list[ast.AST] = list(test.body)
    for node in pending:
        match node:
            case ast.Return(ast.Compare() | ast.BoolOp()):
                yield node.lineno, f"{test.name} returns a comparison, which pytest ignores. Write assert"
            case ast.Expr(ast.Compare()):
                yield node.lineno, "this comparison is thrown away. Write assert before it"
            case ast.Assert(ast.Tuple([_, *_])):
                yield node.lineno, "a tuple is always true, so this cannot fail. Remove the outer parentheses"
            case ast.Assert(ast.GeneratorExp()):
                yield node.lineno, "a generator is always true, so this cannot fail. Write all(...)"
            case ast.Expr(ast.Call(function)) if dotted(function)[-1:] in (
                ["allclose"],
                ["isclose"],
                ["equal"],
            ):
                if dotted(function)[0] in ("np", "numpy", "torch", "math"):
                    yield node.lineno, "this only returns True or False. Write assert before it"
            case ast.With(items) if any("raises" in ast.unparse(item).lower() for item in items):
                continue  # there, an expression is meant to raise
        if not isinstance(node, FunctionOrClass):
            pending += ast.iter_child_nodes(node)


def find_slips(files: Mapping[str, bytes]) -> list[str]:
    """A sentence for each, which begins with its file and line."""
    trees = dict(parsed(files))
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    used = {getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    return [
        f"{file}:{line}: {text}."
        for file, tree in trees.items()
        if is_test_file(file)
        for line, text in sorted(_unrun(tree.body, used))
    ][:MAX_SLIPS]
