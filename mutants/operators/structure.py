"""Structural operators: a statement left out, a branch forced, a result replaced.

They ask whether any test depends on a line at all, where the other operators need a number, a string or an
operator on it to change.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from headcheck.mutants.operators.source import Function, Rewrite, Source, last_name, parameters

# One side of such a condition is the only one that a given machine can take.
_PLATFORM = re.compile(r"\b(sys\.(version_info|platform|hexversion|implementation)|os\.name|platform\.\w+\()")
_PREDICATES = ("isinstance", "issubclass", "hasattr", "callable", "bool", "startswith", "endswith")


class Flow(Source):
    """A module, with what can be told about where its names get their values."""

    @cached_property
    def _blocks(self) -> dict[ast.AST, tuple[ast.AST, str]]:
        return {
            statement: (node, field)
            for node in ast.walk(self.tree)
            for field in ("body", "orelse", "finalbody")
            if isinstance(block := getattr(node, field, None), list)
            for statement in block
        }

    @cached_property
    def _first_bindings(self) -> dict[tuple[ast.AST, str], ast.stmt]:
        """The first statement that binds each name of each scope: for a parameter, the function."""
        found: dict[tuple[ast.AST, str], ast.stmt] = {}
        for statement in sorted((n for n in ast.walk(self.tree) if isinstance(n, ast.stmt)), key=self.span):
            scope: ast.AST = self.scope(statement)
            names: list[str] = []
            match statement:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    scope, names = statement, [parameter.arg for parameter in parameters(statement)]
                case ast.Global() | ast.Nonlocal():
                    names = statement.names
                case ast.Assign(targets=targets):
                    names = [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]
                case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
                    names = [name]
            for name in names:
                found.setdefault((scope, name), statement)
        return found

    def overwrites(self, statement: ast.Assign, name: str) -> bool:
        """Whether the name has a value already, on every path to this assignment."""
        first = self._first_bindings[self.scope(statement), name]
        around = {self._blocks.get(node) for node in (statement, *self.ancestors(statement))}
        reads = any(isinstance(n, ast.Name) and n.id == name for n in ast.walk(statement.value))
        return reads or (first is not statement and self._blocks[first] in around)


def call_removed(code: Flow, node: ast.AST) -> Iterator[Rewrite]:
    """A call that is made for its effect becomes `pass`."""
    match node:
        case ast.Expr(value=ast.Call() | ast.Await()):
            yield code.replace(node, "pass")


def _sets_up_self(code: Flow, statement: ast.Assign) -> bool:
    match statement.targets:
        case [ast.Attribute(value=ast.Name(id="self"))]:
            return getattr(code.scope(statement), "name", "") == "__init__"
    return False


def statement_removed(code: Flow, node: ast.AST) -> Iterator[Rewrite]:
    """An update, a `del`, a `yield` or a jump becomes `pass`.

    The assignment that first gives a name its value stays: without it the code can only crash.
    """
    match node:
        case ast.AugAssign() | ast.Break() | ast.Continue() | ast.Expr(value=ast.Yield() | ast.YieldFrom()):
            removable = True
        case ast.Return(value=None | ast.Constant(value=None)):
            removable = True
        case ast.Delete(targets=targets):
            removable = not all(isinstance(target, ast.Name) for target in targets)
        case ast.Assign(targets=[ast.Name(id=name)]):
            removable = not isinstance(code.parents[node], ast.ClassDef) and code.overwrites(node, name)
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript()]):
            removable = not _sets_up_self(code, node)
        case _:
            return
    if removable:
        yield code.replace(node, "pass")


def raise_removed(code: Flow, node: ast.AST) -> Iterator[Rewrite]:
    """A `raise` becomes `pass`, unless it is the `NotImplementedError` of a method that subclasses write."""
    if isinstance(node, ast.Raise):
        abstract = node.exc and last_name(node.exc) == "NotImplementedError"
        if not (abstract and isinstance(code.parents[node], Function)):
            yield code.replace(node, "pass")


def condition_forced(code: Flow, node: ast.AST) -> Iterator[Rewrite]:
    """The condition of an `if`, a filter or a guard is always true, or never. A `while` loop is skipped."""
    match node:
        case ast.If(test=test) | ast.While(test=test) | ast.match_case(guard=ast.expr() as test):
            tests = [test]
        case ast.comprehension(ifs=tests):
            pass
        case _:
            return
    for test in tests:
        if isinstance(test, ast.Constant) or _PLATFORM.search(code.text(test)):
            continue
        binds = any(isinstance(part, ast.NamedExpr) for part in ast.walk(test))
        start, end = code.span(test)
        before = " " if code.source[start - 1].isalpha() else ""  # as in `if[x]`
        after = " " if code.source[end].isalpha() else ""
        never = f"({code.text(test)}) and False" if binds else "False"
        always = f"({code.text(test)}) or True" if binds else "True"
        yield Rewrite(start, end, before + never + after)
        if not isinstance(node, ast.While):
            yield Rewrite(start, end, before + always + after)


def _is_truth_value(node: ast.expr) -> bool:
    match node:
        case ast.BoolOp(values=values):
            return all(map(_is_truth_value, values))
        case ast.Compare() | ast.UnaryOp(op=ast.Not()):
            return True
    return isinstance(node, ast.Call) and last_name(node) in _PREDICATES


def return_replaced(code: Flow, node: ast.AST) -> Iterator[Rewrite]:
    """A function returns `None`, and a predicate `True` or `False`. mutmut changes returned literals."""
    if not isinstance(node, ast.Return) or node.value is None or isinstance(node.value, ast.Constant):
        return
    declared = getattr(code.scope(node), "returns", None)
    if _is_truth_value(node.value) or (isinstance(declared, ast.Name) and declared.id == "bool"):
        yield code.replace(node, "return False")
        yield code.replace(node, "return True")
    else:
        yield code.replace(node, "return None")


OPERATORS: dict[str, Callable[[Flow, ast.AST], Iterable[Rewrite]]] = {
    "call": call_removed,
    "statement": statement_removed,
    "raise": raise_removed,
    "condition": condition_forced,
    "return": return_replaced,
}


def rewrites(source: str) -> Iterator[tuple[str, Rewrite]]:
    """Each operator's name with each change that it makes to `source`, which has LF line ends."""
    code = Flow(source)
    for node in code.nodes:
        for name, operator in OPERATORS.items():
            for rewrite in operator(code, node):
                yield name, rewrite
