"""What the judge tells a search of each survivor, as JSON."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TypedDict

from headcheck.engine.reach import is_preamble
from headcheck.gate.finding.plan import Planned
from headcheck.mutants.operators.source import Function, Source, last_name, lines_of, number

MAX_CONSTANTS = 8


class SearchTask(TypedDict):
    """One survivor to find a test for."""

    id: str
    edit: tuple[int, int, str]  # to the module's source
    lines: list[int]  # of the edit
    function: str  # the qualified name of the outermost function that holds it, if any
    span: list[int]  # the lines of that function
    statements: list[int]  # the lines on which the statements of its body begin
    in_body: bool  # and not in a default or a decorator
    constants: list[float]  # the numbers on its lines, then those around them
    boundaries: list[tuple[float, str]]  # the numbers that its function compares with, and each comparison
    names_a_precision: bool
    names_a_device: bool
    options: dict[str, list[str]]  # for each name, the texts that the module compares it with


def _numbers(code: Source, nodes: Collection[ast.AST]) -> Iterator[float]:
    """The numbers within these nodes, and the module's constants that are named there."""
    assignments = (statement for statement in code.tree.body if isinstance(statement, ast.Assign))
    named = {last_name(statement.targets[0]): statement.value for statement in assignments}
    for part in (part for node in nodes for part in ast.walk(node)):
        found = number(named.get(part.id) if isinstance(part, ast.Name) else part)
        if found is not None and abs(found) < 1e300:
            yield found


def _options(code: Source) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    for node in code.nodes:
        if isinstance(node, ast.Compare):
            texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
            found[last_name(node.left).strip("_")] += [text for text in texts if isinstance(text, str)]
    return {name: list(dict.fromkeys(texts)) for name, texts in found.items() if texts}


def task_for(mutant: Planned) -> SearchTask:
    """All that the search needs to know of the mutant's place."""
    code, change, function = mutant.code, mutant.candidate, mutant.function
    span = lines_of(function) if function else mutant.lines
    around = [node for node in code.nodes if isinstance(node, ast.expr) and node.lineno in span]
    edited = [node for node in around if node.lineno in mutant.lines]
    comparisons = [node for node in around if isinstance(node, ast.Compare)]
    bounds = [(bound, ast.unparse(node)) for node in comparisons for bound in _numbers(code, [node])]
    bounds += [(bound + step, source) for bound, source in bounds if abs(bound) > 2 for step in (-1, 1)]
    inner = list(ast.walk(function))[1:] if function else []
    place = function and [*reversed(list(code.ancestors(function))), function]
    names = [node.name for node in place or () if isinstance(node, Function | ast.ClassDef)]
    return {
        "id": mutant.id,
        "edit": (change.start, change.end, change.text),
        "lines": list(mutant.lines),
        "function": ".".join(names),
        "span": list(span) if function else [],
        "statements": [node.lineno for node in inner if isinstance(node, ast.stmt) and not is_preamble(node)],
        "in_body": function is not None and change.start >= code.span(function.body[0])[0],
        "constants": list(dict.fromkeys(_numbers(code, [*edited, *around])))[:MAX_CONSTANTS],
        "boundaries": bounds,
        "names_a_precision": bool(re.search(r"float|half|double|type|eps|\de-\d|\.to\(", mutant.diff())),
        "names_a_device": bool(re.search(r"device|\.to\(|_like|\.new_", mutant.diff())),
        "options": _options(code),
    }
