"""The functions of the code under test, each with a digest, so that a result outlasts edits to the others."""

import ast
import re
from collections.abc import Mapping

from headcheck.engine.cache import digest
from headcheck.engine.compiling import parse
from headcheck.engine.model import SOLUTION, Subject
from headcheck.engine.reach import Function, units

Span = tuple[str, int, int]  # a function's file, and its first and last line


class Functions:
    """Digests of `reach.units`: a function's text, or all of a module but its functions' bodies."""

    def __init__(self, subject: Subject) -> None:
        self.digests: dict[str, str] = {}
        self.spans: dict[str, Span] = {}
        for module, source in subject.modules.items():
            lines = source.split("\n")
            for name, node in list(units(module, parse(source))):
                if not isinstance(node, Function):
                    self.digests[name] = self._of_the_rest(node, source)
                    continue
                self.digests[name] = digest(lines[node.lineno - 1 : node.end_lineno])
                if module in subject.paths:
                    self.spans[name] = subject.paths[module], node.lineno, node.end_lineno or node.lineno
                # Without being run, a function shows its signature, its docstring and whether it yields.
                yields = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
                node.body = [ast.Expr(ast.Constant(f"{yields} {ast.get_docstring(node, clean=False)}"))]

    @staticmethod
    def _of_the_rest(module: ast.Module, source: str) -> str:
        try:
            return digest(ast.dump(module))
        except RecursionError:
            return digest(source)


def places(path: str) -> re.Pattern[str]:
    """Finds `path:line` in a message. An implementation's files are also named from their own folder."""
    return re.compile(rf"(?<![\w-])({re.escape(path.removeprefix(f'{SOLUTION}/'))}):(\d+)")


def function_at(spans: Mapping[str, Span], path: str, line: int) -> str | None:
    """The function that holds a line."""
    found = (name for name, (file, first, last) in spans.items() if file == path and first <= line <= last)
    return next(found, None)


def relocate(text: str, then: Mapping[str, Span], now: Mapping[str, Span]) -> str:
    """Move each `path:line` in a stored message to where its unchanged function stands now."""
    for path in {path for path, _, _ in then.values()}:

        def moved(found: re.Match[str], path: str = path) -> str:
            name = function_at(then, path, line := int(found[2]))
            return f"{found[1]}:{line + now[name][1] - then[name][1]}" if name else found[0]

        text = places(path).sub(moved, text)
    return text
