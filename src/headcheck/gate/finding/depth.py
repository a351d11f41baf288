"""Let deeply nested Python be analysed, and refuse by name what is nested deeper still."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from typing import NoReturn

from headcheck.support.errors import UsageError

MAX_DEPTH = 500  # levels of the syntax tree: an `elif` is one, and so is each operator of `a + b + c`


@contextlib.contextmanager
def recursion_room(frames: int = 8 * MAX_DEPTH) -> Iterator[None]:
    """Within the block, allow this many frames. The default is enough to walk a tree of `MAX_DEPTH`."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, frames))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def refuse_as_too_deep(place: str) -> NoReturn:
    """Raise the error for a file, or a file and line, that is past the limit."""
    advice = "Split the chain, or list the file under exclude in [tool.headcheck]"
    raise UsageError(
        f"{place}: nested too deeply to mutate (the limit is {MAX_DEPTH} levels). {advice}"
    ) from None


def check_depth(tree: ast.Module, file: str) -> None:
    """Refuse a module that is nested more than `MAX_DEPTH` levels deep."""
    pending: list[tuple[ast.AST, int, int]] = [(tree, 0, 1)]
    while pending:
        node, depth, line = pending.pop()
        depth += len(node.values) - 1 if isinstance(node, ast.BoolOp) else 1  # libcst nests its operands
        line = getattr(node, "lineno", line)
        if depth > MAX_DEPTH:
            refuse_as_too_deep(f"{file}:{line}")
        pending.extend((child, depth, line) for child in ast.iter_child_nodes(node))
