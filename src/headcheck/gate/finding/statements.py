"""Find the statement that holds a change, and tell whether two changes compile to the same code."""

import ast
import bisect
import functools
import hashlib
import marshal
import re
import types
from collections import Counter
from typing import Any

from headcheck.engine.compiling import quiet_compile
from headcheck.mutants.operators.source import Rewrite, Source

# Compiling all of a large function or literal for each change in it would take quadratic time. Past this
# many syntax nodes, or this many items in one expression, only the part around the change is compiled.
MAX_NODES, MAX_ITEMS = 1000, 50
# What a jump does depends on what follows it, so a large function is compiled whole for this many of them.
MAX_JUMPS = 100


def _behaviour(value: object) -> str | tuple[Any, ...]:
    """Compiled code without its line numbers. `repr` tells 1 from 1.0 and from True."""
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, value.co_exceptiontable, names, tuple(map(_behaviour, value.co_consts))
    return repr(value)


def _compiled(text: str) -> bytes | None:
    try:
        return hashlib.sha256(marshal.dumps(_behaviour(quiet_compile(text, "")), 2)).digest()
    except (SyntaxError, ValueError):
        return None


def _sizes(tree: ast.Module) -> Counter[ast.AST]:
    sizes: Counter[ast.AST] = Counter()
    for node in reversed(list(ast.walk(tree))):
        parts = [child for child in ast.iter_child_nodes(node) if child._fields]
        wide = isinstance(node, ast.expr) and len(parts) > MAX_ITEMS
        sizes[node] = 1 + sum(sizes[part] for part in parts) + MAX_NODES * wide
    return sizes


def _is_jump(statement: ast.stmt) -> bool:
    match statement:
        case ast.Break() | ast.Continue() | ast.Return(value=None | ast.Constant(value=None)):
            return True
    return False


class Statements:
    """The statements of one module, in source order."""

    def __init__(self, code: Source) -> None:
        self.code = code
        self.span = functools.cache(self._span)
        self.all = sorted((n for n in ast.walk(code.tree) if isinstance(n, ast.stmt)), key=self.span)
        self._starts = [self.span(statement)[0] for statement in self.all]

    def _span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        """With a definition's decorators."""
        start, end = self.code.span(node)
        for decorator in getattr(node, "decorator_list", [])[:1]:
            start = self.code.source.rindex("@", 0, self.code.span(decorator)[0])
        return start, end

    def around(self, change: Rewrite) -> list[ast.stmt]:
        """The statements that hold the change, innermost first."""
        nearest = self.all[max(bisect.bisect_right(self._starts, change.start) - 1, 0)]
        chain = [node for node in (nearest, *self.code.ancestors(nearest)) if isinstance(node, ast.stmt)]
        return [node for node in chain if self.span(node)[1] >= change.end] or chain[-1:]


class Effects:
    """Gives each change a value that is equal for changes that compile alike."""

    def __init__(self, statements: Statements) -> None:
        self._code, self._span = statements.code, statements.span
        self._sizes = _sizes(self._code.tree)
        self._jumps: Counter[ast.stmt] = Counter()
        self._original = functools.cache(self._compiled)
        self._small_parts = functools.cache(self._expressions)

    def of(self, change: Rewrite, chain: list[ast.stmt]) -> object:
        """None if the change does not compile, or compiles like the original. `chain` is what holds it."""
        unit = next((node for node in reversed(chain) if not isinstance(node, ast.ClassDef)), chain[-1])
        self._jumps[unit] += _is_jump(chain[0])
        whole = self._sizes[unit] <= MAX_NODES or (_is_jump(chain[0]) and self._jumps[unit] <= MAX_JUMPS)
        part = unit if whole else self._part(change, chain[: chain.index(unit) + 1])
        if part is None or (not whole and self._original(part, whole) is None):
            return change  # it is compared by its text
        changed = self._compiled(part, whole, change)
        return None if changed in (None, self._original(part, whole)) else (part, changed)

    def _part(self, change: Rewrite, chain: list[ast.stmt]) -> ast.stmt | ast.expr | None:
        """The largest statement or expression around the change that is small enough to compile."""
        if small := [statement for statement in chain if self._sizes[statement] <= MAX_NODES]:
            return small[-1]
        parts = self._small_parts(chain[0])
        index = bisect.bisect_right(parts, change.start, key=lambda part: self._span(part)[0]) - 1
        return parts[index] if index >= 0 and change.end <= self._span(parts[index])[1] else None

    def _expressions(self, statement: ast.stmt) -> list[ast.expr]:
        found: list[ast.expr] = []
        pending = list(ast.iter_child_nodes(statement))
        while pending:
            node = pending.pop()
            if isinstance(node, ast.expr) and self._sizes[node] <= MAX_NODES:
                found.append(node)
            elif not isinstance(node, ast.stmt | ast.JoinedStr):
                pending.extend(ast.iter_child_nodes(node))
        return sorted(found, key=self._span)

    def _compiled(
        self, part: ast.stmt | ast.expr, whole: bool, change: Rewrite | None = None
    ) -> bytes | None:
        code, (start, end) = self._code, self._span(part)
        source, parent = code.source, code.parents[part]
        text = source[start:end]
        if change:
            text = source[start : change.start] + change.text + source[change.end : max(end, change.end)]
        head = f"{'async ' * isinstance(code.scope(part), ast.AsyncFunctionDef)}def _():\n"
        if isinstance(part, ast.expr):
            condition = getattr(parent, "test", None) is part
            return _compiled(f"{head} if ({text}): _()" if condition else f"{head} return _[{text},]")
        indent = re.sub(r"\S", " ", source[code.line_starts[code.line_of(start) - 1] : start])
        if whole:
            return _compiled(text if parent is code.tree else f"class _:\n{indent}{text}")
        text = re.sub(r"^elif\b", "if", text)
        return _compiled(f"{head}{indent}{text}\n{indent}_()")
