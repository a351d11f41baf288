"""Find the statement that holds a change, and what runs after a statement."""

import ast
import bisect
import functools
import itertools
from collections.abc import Iterator

from headcheck.mutants.operators.source import Rewrite, Source

Loop = ast.For | ast.AsyncFor | ast.While


def jump_of(statement: ast.AST) -> str | None:
    """The keyword of a `break`, a `continue`, or a `return` that gives None."""
    match statement:
        case ast.Break() | ast.Continue() | ast.Return(value=None | ast.Constant(value=None)):
            return type(statement).__name__.lower()
    return None


def _always_jumps(block: list[ast.stmt]) -> bool:
    match block:
        case [*_, ast.Return() | ast.Raise() | ast.Break() | ast.Continue()]:
            return True
        case [*_, ast.If(body=body, orelse=orelse)]:
            return _always_jumps(body) and _always_jumps(orelse)
        case [*_, ast.Try(body=body, orelse=orelse, handlers=handlers)]:
            return _always_jumps(orelse or body) and all(_always_jumps(handler.body) for handler in handlers)
    return False


class Statements:
    """The statements of one module, in source order."""

    def __init__(self, code: Source) -> None:
        self.code = code
        self.span = functools.cache(self._span)
        self.all = sorted((n for n in ast.walk(code.tree) if isinstance(n, ast.stmt)), key=self.span)
        self._starts = [self.span(statement)[0] for statement in self.all]
        pairs = (pair for block in self.blocks() for pair in itertools.pairwise(block))
        self._following: dict[ast.AST, ast.stmt] = dict(pairs)

    def _span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        """With a definition's decorators."""
        start, end = self.code.span(node)
        for decorator in getattr(node, "decorator_list", [])[:1]:
            start = self.code.source.rindex("@", 0, self.code.span(decorator)[0])
        return start, end

    def blocks(self) -> Iterator[list[ast.stmt]]:
        """Every list of statements."""
        for node in self.code.nodes:
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, field, None), list):
                    yield block

    def around(self, change: Rewrite) -> list[ast.stmt]:
        """The statements that hold the change, innermost first."""
        nearest = self.all[max(bisect.bisect_right(self._starts, change.start) - 1, 0)]
        chain = [node for node in (nearest, *self.code.ancestors(nearest)) if isinstance(node, ast.stmt)]
        return [node for node in chain if self.span(node)[1] >= change.end] or chain[-1:]

    def jump_after(self, statement: ast.stmt) -> str | None:
        """The jump that is taken, or implied, as soon as the statement has run."""
        node: ast.AST = statement
        while node not in self._following:
            parent = self.code.parents[node]
            match parent:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    return "return"
                case ast.For() | ast.AsyncFor() | ast.While() if node is parent.body[-1]:
                    return "continue"
                case ast.Try() | ast.TryStar() if node in parent.finalbody:
                    return None  # a jump there drops the error
                case ast.Try() | ast.TryStar() if node is parent.body[-1] and parent.orelse:
                    return None
                case ast.Module() | ast.ClassDef():
                    return None
            node = parent
        return jump_of(self._following[node])

    def loop_of(self, jump: ast.stmt) -> ast.stmt:
        """The loop that a `break` leaves."""
        inner = (jump, *self.code.ancestors(jump))
        pairs = itertools.pairwise(inner)
        return next(outer for node, outer in pairs if isinstance(outer, Loop) and node in outer.body)

    def unreachable(self) -> Iterator[ast.stmt]:
        """Those that follow a jump, or that a constant condition rules out."""
        for block in self.blocks():
            for index, statement in enumerate(block):
                if _always_jumps([statement]):
                    yield from block[index + 1 :]
                    break
                if isinstance(statement, ast.If | ast.While) and isinstance(statement.test, ast.Constant):
                    yield from statement.orelse if statement.test.value else statement.body
