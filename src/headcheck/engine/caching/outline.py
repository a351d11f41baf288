"""Split a test file into its tests, so that a change to one leaves the results of the others standing.

Whatever might reach further than its own test stays with the whole file, or with the whole suite.
"""

import ast
import copy
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from headcheck.engine.cache import digest
from headcheck.engine.reach import Function

# Calls that only build a value, by the full name of what is called.
_BUILDS_A_VALUE = re.compile(
    r"(pytest|hypothesis|unittest|math|pathlib|os\.path|fractions|decimal|headcheck\.properties\.strategies)"
    r"\.(?!.*(start|enter|profile|main|register|mkdir|write|touch))[\w.]+"
    r"|(torch|numpy)\.(tensor|array|zeros|ones|full|eye|arange|linspace)"
    r"|builtins\.(range|list|tuple|dict|set|frozenset|int|float|str|bytes|len|object|\w+method|property)"
)
_NO_FIXTURES = sys.stdlib_module_names | {"pytest", "hypothesis", "numpy", "torch"}


def mentions(node: ast.AST) -> set[str]:
    """Every name, attribute and word of a string that the code uses. Docstrings are passed over."""
    found: set[str] = set()
    prose = set()
    for part in ast.walk(node):
        match part:
            case ast.Expr(value=ast.Constant(value=str(text))) if ">>>" not in text:
                prose.add(part.value)
            case ast.Name(id=name) | ast.Attribute(attr=name):
                found.add(name)
            case ast.Constant(value=str(text)) | ast.alias(name=text) | ast.ImportFrom(module=str(text)):
                found.update(re.findall(r"\w+", text) if part not in prose else ())
    return found


def _reflects(tree: ast.Module) -> bool:
    """Might the code reach one of its functions without naming it?"""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Name(id="globals" | "locals" | "vars" | "eval" | "exec" | "getmembers")
                | ast.Attribute(attr="__dict__" | "__globals__" | "getmembers")
                | ast.Attribute(attr="modules", value=ast.Name(id="sys"))
            ):
                return True
    return "test_" in mentions(tree)  # the start of a name that is computed


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run when the module is imported: all but the bodies of functions."""
    pending = [node]
    while pending:
        yield (part := pending.pop())
        children = list(ast.iter_child_nodes(part))
        if isinstance(part, Function):
            children = [child for child in children if child not in part.body]
        elif isinstance(part, ast.Lambda):
            children.remove(part.body)
        pending += children


@dataclass(frozen=True)
class _Part:
    text: str
    mentions: set[str]


class Outline:
    """Digests of the parts of one test file. `own` names the packages under test that define no fixture."""

    def __init__(self, tree: ast.Module, own: Collection[str]) -> None:
        self.reflects = _reflects(tree)
        self._own = own
        self._origins = dict(self._callables(tree))
        self._named: defaultdict[str, list[_Part]] = defaultdict(list)  # by the name that each binds
        self._shared: list[_Part] = []  # bears on every test of the file
        self._effects: list[_Part] = []  # does something when the file is imported
        for statement in tree.body:
            self._add(statement)

    def effects(self) -> str | None:
        """Of what importing the file may do to other files' tests, or None if it only defines names."""
        return self._closure(self._effects) if self._effects else None

    def test(self, names: Iterable[str]) -> str:
        """Of the test with these class and function names, and of all in the file that can bear on it."""
        return self._closure([*self._shared, *(part for name in names for part in self._named.get(name, ()))])

    def _closure(self, parts: list[_Part]) -> str:
        parts, seen = list(parts), set[str]()
        for part in parts:
            for name in sorted(part.mentions - seen):
                seen.add(name)
                parts += self._named.get(name, ())
        return digest([part.text for part in parts])

    @staticmethod
    def _callables(tree: ast.Module) -> Iterator[tuple[str, str]]:
        """The full name behind each name that the file binds, or "" where it is the file's own."""
        for node in _evaluated(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    yield (alias.asname, alias.name) if alias.asname else (top, top)
            elif isinstance(node, ast.ImportFrom):
                yield from ((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)
            elif isinstance(node, Function):
                lazy = any("composite" in mentions(decorator) for decorator in node.decorator_list)
                yield node.name, "hypothesis.strategies.composite" if lazy else ""
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id, ""

    def _builds_a_value(self, called: ast.expr) -> bool:
        attributes: list[str] = []
        while isinstance(called, ast.Attribute | ast.Call):
            attributes[:0] = [called.attr] if isinstance(called, ast.Attribute) else []
            called = called.value if isinstance(called, ast.Attribute) else called.func
        if not isinstance(called, ast.Name):
            return False
        origin = self._origins.get(called.id, f"builtins.{called.id}")
        return bool(_BUILDS_A_VALUE.fullmatch(".".join([origin, *attributes])))

    def _is_inert(self, statement: ast.stmt) -> bool:
        """Does running it do nothing but bind names in its own module?"""
        for node in _evaluated(statement):
            called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
            stores = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if (
                not all(map(self._builds_a_value, called))
                or isinstance(node, ast.AugAssign | ast.NamedExpr | ast.With | ast.Assert | ast.Raise)
                or (stores and getattr(node, "id", "pytest_plugins") == "pytest_plugins")
                or (isinstance(node, ast.ClassDef) and node.keywords)
            ):
                return False
        return True

    def _is_test(self, statement: ast.stmt) -> bool:
        """Is it a test function that no decorator calls, or makes into a fixture?"""
        return (
            isinstance(statement, Function)
            and statement.name.startswith("test")
            and all(
                self._builds_a_value(d) and "fixture" not in mentions(d) for d in statement.decorator_list
            )
        )

    def _name(self, name: str, node: ast.AST) -> _Part:
        self._named[name].append(part := _Part(ast.dump(node), mentions(node)))
        return part

    def _set_apart(self, test: ast.stmt) -> None:
        assert isinstance(test, Function)
        self._name(test.name, test)
        if not self._is_inert(test):  # its parameters are computed
            header = copy.copy(test)
            header.body = []
            self._effects.append(part := _Part(ast.dump(header), mentions(header)))
            self._shared.append(part)

    def _add_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        """The module that it loads is observed when it does, so only the name that it binds matters here."""
        for alias in statement.names:
            single = copy.copy(statement)
            single.names = [alias]
            name = alias.asname or alias.name.partition(".")[0]
            part = self._name(name, single)
            if isinstance(statement, ast.ImportFrom):
                top = "" if statement.level else str(statement.module).partition(".")[0]
                by_convention = re.match(r"(?i)\*|setup|teardown|pytest|annotations", name)
                if by_convention or not (top in _NO_FIXTURES or top in self._own):
                    self._shared.append(part)

    def _add(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return self._add_import(statement)
        if self._is_test(statement):
            return self._set_apart(statement)
        holds_tests = False
        if isinstance(statement, ast.ClassDef) and not (
            statement.decorator_list and not self._is_inert(statement)
        ):
            for test in filter(self._is_test, statement.body):
                self._set_apart(test)
                holds_tests = True
            statement = copy.copy(statement)
            statement.body = [other for other in statement.body if not self._is_test(other)]
        part = _Part(ast.dump(statement), mentions(statement))
        for node in _evaluated(statement):
            if isinstance(node, Function | ast.ClassDef):
                self._named[node.name].append(part)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._named[node.id].append(part)
        if not (inert := self._is_inert(statement)):
            self._effects.append(part)
        if not (inert and holds_tests):
            self._shared.append(part)
        return None
