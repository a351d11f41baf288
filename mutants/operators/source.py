"""A syntax tree tied to its text, so that a change to a node is a small change to the text."""

import ast
import bisect
import itertools
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
Located = ast.expr | ast.stmt | ast.keyword | ast.arg

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.Dict, ast.Constant, ast.ListComp)
_BINDS_TIGHTLY = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Attribute, ast.Await, ast.Starred)


class Rewrite(NamedTuple):
    """Characters `start` to `end` become `text`."""

    start: int
    end: int
    text: str


def parse(text: str) -> ast.Module:
    """`ast.parse`, silent about the style of code that is not ours."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def line_starts(text: str) -> list[int]:
    """The offset at which each line begins, and last the one at which a further line would."""
    return [0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]


def last_name(node: ast.AST) -> str:
    """`c` for `c`, `a.b.c` and `a.b.c(x)`; otherwise empty."""
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def number(node: ast.AST | None) -> int | float | None:
    """The value of a literal such as `2` or `-1e9`."""
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand) if (found := number(operand)) is not None:
            return -found
    return None


def keyword(call: ast.Call, *names: str) -> ast.keyword | None:
    """The call's keyword argument with one of these names."""
    return next((given for given in call.keywords if given.arg in names), None)


def parameters(function: Function) -> list[ast.arg]:
    """The named parameters, without `*args` and `**kwargs`."""
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def lines_of(function: Function) -> range:
    """The numbers of its lines, from its first decorator's."""
    first = min(part.lineno for part in (function, *function.decorator_list))
    return range(first, (function.end_lineno or first) + 1)


def defaults(function: Function) -> dict[str, ast.expr]:
    """The default values, by parameter."""
    given = function.args
    positional = zip(reversed(given.posonlyargs + given.args), reversed(given.defaults), strict=False)
    pairs = [*positional, *zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    return {parameter.arg: value for parameter, value in pairs if value}


def _is_atom(text: str) -> bool:
    try:
        (statement,) = parse(text).body
    except (SyntaxError, ValueError):
        return False
    return isinstance(statement, ast.Expr) and isinstance(statement.value, _ATOMS)


class Source:
    """One module. Offsets count characters, where `ast` counts bytes within a line."""

    def __init__(self, text: str) -> None:
        self.source = text
        self.tree = parse(text)
        self.lines = text.split("\n")
        self.line_starts = line_starts(text)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._byte_offsets: dict[int, list[int]] = {}  # of each character, for lines that are not ASCII

    def _offset(self, line: int, column: int) -> int:
        text = self.lines[line - 1]
        if not text.isascii():
            if line not in self._byte_offsets:
                self._byte_offsets[line] = list(itertools.accumulate(len(char.encode()) for char in text))
            column = bisect.bisect_right(self._byte_offsets[line], column)
        return self.line_starts[line - 1] + column

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """Every node outside f-strings, where positions are unreliable before Python 3.12."""
        found: list[ast.AST] = [self.tree]
        for node in found:
            if not isinstance(node, ast.JoinedStr):
                found.extend(ast.iter_child_nodes(node))
        return found

    def line_of(self, offset: int) -> int:
        """The number of the line that holds this offset, from 1."""
        return bisect.bisect_right(self.line_starts, offset)

    def span(self, node: Located) -> tuple[int, int]:
        """The offsets of the node's first character, and of the one past its last."""
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def text(self, node: Located) -> str:
        """The node as it is written."""
        start, end = self.span(node)
        return self.source[start:end]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> Function | ast.Module:
        """The innermost function that holds `node`, or the module."""
        return next((outer for outer in self.ancestors(node) if isinstance(outer, Function)), self.tree)

    def operand(self, node: ast.expr) -> str:
        """The node's text, safe to put beside any operator."""
        text = self.text(node)
        return text if _is_atom(text) else f"({text})"

    def replace(self, node: Located, text: str) -> Rewrite:
        """Put `text` in the node's place, in brackets where its new neighbours need them."""
        parent = self.parents[node]
        tight = (
            isinstance(parent, _BINDS_TIGHTLY)
            or (isinstance(parent, ast.Subscript) and parent.value is node)
            or (isinstance(parent, ast.Call) and parent.func is node)
        )
        if isinstance(node, ast.expr) and (tight or "\n" in text) and not _is_atom(text):
            text = f"({text})"
        return Rewrite(*self.span(node), text)

    def keep_only(self, node: ast.expr, part: ast.expr) -> Rewrite:
        """Replace `node` by one of its parts; a statement that is left doing nothing becomes `pass`."""
        if isinstance(self.parents[node], ast.Expr) and not isinstance(part, ast.Call):
            return self.replace(node, "pass")
        return self.replace(node, self.text(part))

    def rename(self, node: ast.Attribute, name: str) -> Rewrite:
        """Change the name after the dot."""
        _, end = self.span(node)
        return Rewrite(end - len(node.attr), end, name)

    def add_argument(self, call: ast.Call, text: str) -> Rewrite:
        """Give the call one more argument, at the end."""
        _, close = self.span(call)
        given: list[Located] = [*call.args, *call.keywords]
        if not given:
            return Rewrite(close - 1, close - 1, text)
        last = max(self.span(argument)[1] for argument in given)
        between = self.source[last : close - 1]
        if ")" not in between:
            return Rewrite(last, last, f", {text}")
        # The last argument stands in brackets of its own.
        return Rewrite(close - 1, close - 1, text if between.rstrip().endswith(",") else f", {text}")
