"""What the judge asks of a search, and what it hears back. Both travel as JSON."""

import ast
import math
from typing import Any, TypedDict

from headcheck.engine.compiling import parse
from headcheck.engine.reach import outer_functions
from headcheck.gate.reporting.report import Unwritten

MAX_CONSTANTS = 8


class SearchTask(TypedDict):
    """One survivor to find a test for."""

    id: str
    start: int  # the edit to the module's source
    end: int
    text: str
    lines: list[int]  # the first and last of the edit
    function: str  # the qualified name of the outermost function that holds it, if any
    span: list[int]  # the first and last line of that function
    in_body: bool  # and not in a default or a decorator
    constants: list[float]  # the numbers in the diff, then those around it


class SearchBatch(TypedDict):
    """The survivors of one module that one process searches."""

    module: str
    source: str
    survivors: list[SearchTask]


class SearchResult(TypedDict):
    """Sent as soon as one survivor is done, so that a later crash loses nothing."""

    id: str
    draft: dict[str, Any] | None  # the fields of a Draft
    reason: Unwritten | None
    seconds: float  # of CPU time


def _numbers(tree: ast.AST, first: int, last: int) -> list[float]:
    """The numbers written on these lines, and the module's constants that are named there."""
    named = {
        target.id: statement.value
        for statement in getattr(tree, "body", ())
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for target in (statement.targets if isinstance(statement, ast.Assign) else [statement.target])
        if isinstance(target, ast.Name)
    }
    found = []
    for node in ast.walk(tree):
        if first <= getattr(node, "lineno", 0) <= last:
            match named.get(node.id) if isinstance(node, ast.Name) else node:
                case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                    found.append(-number)
                case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                    found.append(number)
    return [number for number in found if abs(number) < 1e300 and math.isfinite(number)]


def order_for(mutant: str, source: str, start: int, end: int, text: str) -> SearchTask:
    """The order for the mutant that replaces `source[start:end]` by `text`."""
    tree, mutated = parse(source), parse(source[:start] + text + source[end:])
    first, last = (source.count("\n", 0, offset) + 1 for offset in (start, end))
    column = len(source[source.rfind("\n", 0, start) + 1 : start].encode())
    name, span, in_body = "", [0, 0], False
    for function, owner in outer_functions(tree):
        top = min(part.lineno for part in (function, *function.decorator_list))
        if top <= first <= (function.end_lineno or 0):
            name, span = ".".join(filter(None, [owner, function.name])), [top, function.end_lineno or 0]
            in_body = (first, column) >= (function.body[0].lineno, function.body[0].col_offset)
    near = [*_numbers(tree, first, last), *_numbers(mutated, first, last), *_numbers(tree, *span)]
    return {
        "id": mutant,
        "start": start,
        "end": end,
        "text": text,
        "lines": [first, last],
        "function": name,
        "span": span,
        "in_body": in_body,
        "constants": list(dict.fromkeys(near))[:MAX_CONSTANTS],
    }
