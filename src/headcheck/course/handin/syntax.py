"""Read a student's Python without running it, and edit it without moving its lines."""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping

from headcheck.engine.compiling import parse

Function = ast.FunctionDef | ast.AsyncFunctionDef
FunctionOrClass = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)

_SCOPES = FunctionOrClass | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def tree_of(source: str) -> ast.Module | None:
    """The syntax tree; None if the source is not valid Python."""
    try:
        return parse(source)
    except UNPARSABLE:
        return None


def statements(source: str) -> list[ast.stmt]:
    """The top-level statements; none if the source is not valid Python."""
    return tree.body if (tree := tree_of(source)) else []


def parsed(files: Mapping[str, bytes], having: str = "") -> Iterator[tuple[str, ast.Module]]:
    """The tree of each valid Python file. One in which the pattern `having` is not found is passed over."""
    for name, data in sorted(files.items()):
        if name.endswith(".py") and re.search(having.encode(), data):
            with contextlib.suppress(*UNPARSABLE):  # the run says so, with the line
                yield name, parse(data.decode())


def nodes_of(files: Mapping[str, bytes], having: str) -> Iterator[tuple[str, ast.AST]]:
    """Every node of the files that are `parsed`, with its file."""
    return ((name, node) for name, tree in parsed(files, having) for node in ast.walk(tree))


def imports(body: Iterable[ast.stmt]) -> Iterator[Import]:
    """Every import statement, at any depth."""
    return (node for top in body for node in ast.walk(top) if isinstance(node, Import))


def imported_as(body: Iterable[ast.stmt]) -> dict[str, str]:
    """The dotted name behind each imported one: `{"main": "unittest.main"}`."""
    found = {}
    for node in imports(body):
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                found[alias.asname or alias.name] = f"{node.module or ''}.{alias.name}"
            else:
                top = alias.name.partition(".")[0]
                found[alias.asname or top] = alias.name if alias.asname else top
    return found


def dotted(node: ast.expr) -> list[str]:
    """The names in `a.b[0].c`, outermost first. Empty unless it starts with a name."""
    names: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        names[:0] = [node.attr] if isinstance(node, ast.Attribute) else []
        node = node.value
    return [node.id, *names] if isinstance(node, ast.Name) else []


def binds(statement: ast.stmt) -> set[str]:
    """The global names that a top-level statement defines, imports or assigns."""
    names, pending = set[str](), list[ast.AST]([statement])
    while pending:
        node = pending.pop()
        if isinstance(node, FunctionOrClass):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)
    return names


def reads(statement: ast.stmt) -> set[str]:
    """The global names that a top-level statement may read, now or when what it defines is called."""
    names = set[str]()
    nodes: list[tuple[ast.AST, frozenset[str]]] = [(statement, frozenset())]
    while nodes:
        node, local = nodes.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
            names.add(node.id)
        inner, body = local, set[ast.stmt]()
        if isinstance(node, Function):
            body = set(node.body)
            shared = {name for n in ast.walk(node) if isinstance(n, ast.Global) for name in n.names}
            arguments = {n.arg for n in ast.walk(node.args) if isinstance(n, ast.arg)}
            inner = local | arguments.union(*map(binds, body)) - shared
        elif isinstance(node, ast.Lambda):
            local |= {argument.arg for argument in node.args.args}
        for loop in getattr(node, "generators", ()):
            local |= {n.id for n in ast.walk(loop.target) if isinstance(n, ast.Name)}
        nodes += [(child, inner if child in body else local) for child in ast.iter_child_nodes(node)]
    return names


def is_test(node: ast.stmt) -> bool:
    """Whether pytest would collect this function or class."""
    if isinstance(node, ast.ClassDef):
        named = node.name.startswith("Test") or any("Test" in "".join(dotted(base)) for base in node.bases)
        return named and any(isinstance(inner, Function) and is_test(inner) for inner in node.body)
    return isinstance(node, Function) and node.name.startswith("test")


def is_stub(node: ast.stmt) -> bool:
    """Whether a function, or each method of a class, only waits to be written."""
    if isinstance(node, ast.ClassDef):
        methods = [inner for inner in node.body if isinstance(inner, Function)]
        return bool(methods) and all(map(is_stub, methods))
    last = node.body[-1] if isinstance(node, Function) else None
    raised = last.exc if isinstance(last, ast.Raise) else None
    raised = raised.func if isinstance(raised, ast.Call) else raised
    waits = isinstance(raised, ast.Name) and raised.id == "NotImplementedError"
    return waits and isinstance(node, Function) and len(node.body) <= 2


def first_line(node: ast.stmt) -> int:
    """The line on which a statement starts, its decorators included."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _span(starts: list[int], node: ast.stmt) -> slice:
    end = starts[(node.end_lineno or node.lineno) - 1] + (node.end_col_offset or 0)
    return slice(starts[first_line(node) - 1] + node.col_offset, end)


def _line_starts(data: bytes) -> list[int]:
    return [0, *(found.end() for found in re.finditer(b"\n", data))]


def replace(source: str, edits: Iterable[tuple[ast.stmt, str]]) -> str:
    """The source with each statement replaced by one line of text. Later lines keep their numbers."""
    data = bytearray(source.encode())
    starts = _line_starts(bytes(data))
    spans = sorted(((_span(starts, node), text) for node, text in edits), key=lambda edit: -edit[0].start)
    for span, text in spans:
        data[span] = text.encode() + b"\n" * data[span].count(b"\n")
    return data.decode()


def keep_only(source: str, kept: Iterable[ast.stmt]) -> str:
    """These top-level statements alone, each on its own line number."""
    data, lines = source.encode(), list[str]()
    starts = _line_starts(data)
    for node in kept:
        lines += [""] * (first_line(node) - 1 - len(lines))
        lines += data[_span(starts, node)].decode().split("\n")
    return "\n".join([*lines, ""])
