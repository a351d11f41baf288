"""Tell which changes mean the same as each other, or as the original.

This reads the syntax and not the bytecode, so that every version of Python gives the same mutants.
"""

import ast
import bisect
import contextlib
import enum
import functools
import re
from collections import Counter

from headcheck.engine.compiling import parse, quiet_compile
from headcheck.gate.finding.ignored import Spans
from headcheck.gate.finding.statements import Statements, jump_of
from headcheck.mutants.operators.source import Function, Rewrite

# Parsing all of a large literal for each change in it would take quadratic time. Past this many syntax
# nodes, or this many items in one expression, only the part around the change is parsed.
MAX_NODES, MAX_ITEMS = 1000, 50
MAX_EXPONENT = 128  # a larger power or shift is not worked out
_OPPOSITES = {ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn, ast.NotIn: ast.In}


class NoEffect(enum.Enum):
    """Why a change is no mutant."""

    INVALID = enum.auto()
    UNCHANGED = enum.auto()


def _folded(node: ast.BinOp | ast.UnaryOp) -> ast.expr:
    """The value of an operation on numbers."""
    operands = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    numbers = [part.value for part in operands if isinstance(part, ast.Constant)]
    if len(numbers) == len(operands) and all(isinstance(number, int | float) for number in numbers):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            if not isinstance(node.op, ast.Pow | ast.LShift) or numbers[1] <= MAX_EXPONENT:  # type: ignore[operator]
                expression = ast.fix_missing_locations(ast.Expression(node))
                return ast.Constant(eval(compile(expression, "", "eval")))
    return node


def _as_condition(node: ast.expr) -> ast.expr:
    """The expression where only its truth matters."""
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=ast.UnaryOp(op=ast.Not(), operand=inner)):
            return _as_condition(inner)
        case ast.Constant(value=value):
            return ast.Constant(bool(value))
        case ast.BoolOp(op=op, values=values):
            deciding, kept = isinstance(op, ast.Or), []
            for operand in map(_as_condition, values):
                if not isinstance(operand, ast.Constant):
                    kept.append(operand)
                elif operand.value is deciding:
                    kept.append(operand)
                    break
            if len(kept) > 1:
                return ast.BoolOp(op, kept)
            return kept[0] if kept else ast.Constant(not deciding)
    return node


class _Simplifier(ast.NodeTransformer):
    def generic_visit(self, node: ast.AST) -> ast.AST:
        node = super().generic_visit(node)
        match node:
            case ast.UnaryOp(op=ast.Not(), operand=ast.Compare(ops=[op]) as test) if type(op) in _OPPOSITES:
                return ast.Compare(test.left, [_OPPOSITES[type(op)]()], test.comparators)
            case ast.BinOp() | ast.UnaryOp():
                return _folded(node)
            case ast.If() | ast.IfExp() | ast.Assert():
                node.test = _as_condition(node.test)
            case ast.comprehension():
                node.ifs = list(map(_as_condition, node.ifs))
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        return node


def _meaning(text: str) -> str | NoEffect:
    try:
        return ast.dump(_Simplifier().visit(parse(text)))
    except (SyntaxError, ValueError):
        return NoEffect.INVALID


def _sizes(tree: ast.Module) -> Counter[ast.AST]:
    sizes: Counter[ast.AST] = Counter()
    for node in reversed(list(ast.walk(tree))):
        parts = [child for child in ast.iter_child_nodes(node) if child._fields]
        sizes[node] = 1 + sum(sizes[part] for part in parts)
        if isinstance(node, ast.expr) and len(parts) > MAX_ITEMS:
            sizes[node] += MAX_NODES
    return sizes


class Effects:
    """Gives each change a value that is equal for changes that mean the same."""

    def __init__(self, statements: Statements) -> None:
        self._statements, self._code, self._span = statements, statements.code, statements.span
        self._sizes = _sizes(self._code.tree)
        self._unreachable = Spans(map(self._span, statements.unreachable()))
        self._original = functools.cache(self._meaning)
        self._small_parts = functools.cache(self._expressions)

    def of(self, change: Rewrite, statement: ast.stmt) -> object:
        """`statement` is the innermost that holds the change."""
        if self._unreachable.hold(change.start, change.end):
            return NoEffect.UNCHANGED
        if change.text == "return" and not isinstance(self._code.scope(statement), Function):
            return NoEffect.INVALID
        if self._is_same_jump(change, statement):
            return NoEffect.UNCHANGED
        part = self._part(change, statement)
        if part is None or self._original(part) is NoEffect.INVALID:
            return change if self._compiles(change, statement) else NoEffect.INVALID
        changed = self._meaning(part, change)
        if changed is NoEffect.INVALID:
            return changed
        return NoEffect.UNCHANGED if changed == self._original(part) else (part, changed)

    def _is_same_jump(self, change: Rewrite, statement: ast.stmt) -> bool:
        statements, jump = self._statements, jump_of(statement)
        if (jump, change.text) == ("break", "return"):
            return statements.jump_after(statements.loop_of(statement)) == "return"
        return jump is not None and change.text == "pass" and statements.jump_after(statement) == jump

    def _part(self, change: Rewrite, statement: ast.stmt) -> ast.stmt | ast.expr | None:
        """A statement with no block, or else the largest expression around the change that is small."""
        is_simple = not hasattr(statement, "body") and not isinstance(statement, ast.Match)
        if is_simple and self._sizes[statement] <= MAX_NODES:
            return statement
        parts = self._small_parts(statement)
        index = bisect.bisect_right(parts, change.start, key=lambda part: self._span(part)[0]) - 1
        return parts[index] if index >= 0 and change.end <= self._span(parts[index])[1] else None

    def _expressions(self, statement: ast.stmt) -> list[ast.expr]:
        found: list[ast.expr] = []
        pending = list(ast.iter_child_nodes(statement))
        while pending:
            node = pending.pop()
            if isinstance(node, ast.expr) and self._sizes[node] <= MAX_NODES:
                found.append(node)
            elif not isinstance(node, ast.stmt | ast.JoinedStr | ast.pattern):
                pending.extend(ast.iter_child_nodes(node))
        return sorted(found, key=self._span)

    def _edited(self, part: ast.stmt | ast.expr, change: Rewrite | None) -> str:
        source, (start, end) = self._code.source, self._span(part)
        if change is None:
            return source[start:end]
        return source[start : change.start] + change.text + source[change.end : max(end, change.end)]

    def _meaning(self, part: ast.stmt | ast.expr, change: Rewrite | None = None) -> str | NoEffect:
        text = self._edited(part, change)
        if isinstance(part, ast.stmt):
            return _meaning(text)
        is_condition = getattr(self._code.parents[part], "test", None) is part
        return _meaning(f"if ({text}): _" if is_condition else f"_[{text},]")

    def _compiles(self, change: Rewrite, statement: ast.stmt) -> bool:
        """For a change in no expression. It is kept if the statement cannot be compiled alone."""
        if self._sizes[statement] > MAX_NODES:
            return True
        code, start = self._code, self._span(statement)[0]
        indent = re.sub(r"\S", " ", code.source[code.line_starts[code.line_of(start) - 1] : start])

        def compiles(edit: Rewrite | None) -> bool:
            text = re.sub(r"^elif\b", "if", self._edited(statement, edit))
            try:
                quiet_compile(f"async def _():\n{indent}{text}" if indent else text, "")
            except (SyntaxError, ValueError):
                return False
            return True

        return compiles(change) or not compiles(None)
