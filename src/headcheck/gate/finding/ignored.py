"""The parts of a module that get no mutants: what never runs, and what a comment rules out."""

import ast
import bisect
import io
import itertools
import re
import tokenize
from collections.abc import Iterable, Iterator

from headcheck.mutants.operators.source import Function, Source, last_name
from headcheck.support.errors import UsageError

Span = tuple[int, int]

_COMMENT = re.compile(r"#\s*(?:headcheck:\s*ignore|pragma:.*?\bno mutate)\b[\s:]*(block|start|end)?(?![\w-])")
_METADATA = re.compile(r"__(all|version|version_info|author|email|license|copyright|doc|slots)__")
_TYPE_MAKERS = ("TypeVar", "ParamSpec", "TypeVarTuple", "NewType")
_GENERICS = ("Callable", "Literal", "NDArray", "Optional", "Union", "dict", "list", "tuple")


class Spans:
    """Stretches of a text, which may overlap."""

    def __init__(self, spans: Iterable[Span]) -> None:
        ordered = sorted(spans)
        self._starts = [start for start, _ in ordered]
        self._furthest = list(itertools.accumulate((end for _, end in ordered), max))

    def hold(self, start: int, end: int) -> bool:
        """Whether one of them holds all of this stretch."""
        index = bisect.bisect_right(self._starts, start)
        return bool(index) and end <= self._furthest[index - 1]


def _is_stub(function: Function) -> bool:
    """An overload, or a protocol's method: a signature with no body to run."""
    return all(isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant) for s in function.body)


def _inert(node: ast.AST) -> Iterator[ast.expr | ast.stmt | None]:
    match node:
        case ast.Expr(value=ast.Constant()):
            yield node
        case ast.arg(annotation=annotation):
            yield annotation
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            yield node if _is_stub(node) else node.returns
        case ast.AnnAssign(target=target, annotation=annotation):
            whole = last_name(annotation) == "TypeAlias" or _METADATA.fullmatch(last_name(target))
            yield node if whole else annotation
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target) if _METADATA.fullmatch(
            last_name(target)
        ):
            yield node
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="__all__")))):
            yield node
        case ast.Assign(value=ast.Call() as call) if last_name(call) in _TYPE_MAKERS:
            yield node
        case ast.Assign(value=ast.Subscript(value=generic)) if last_name(generic) in _GENERICS:
            yield node
        case ast.Call(args=[declared, _]) if ast.unparse(node.func) in ("cast", "typing.cast", "t.cast"):
            yield declared
        case ast.If(test=test, body=body):
            if last_name(test) == "TYPE_CHECKING" or ast.unparse(test) == "__name__ == '__main__'":
                yield test
                yield from body
        case ast.stmt() if type(node).__name__ == "TypeAlias":  # `type X = ...`
            yield node


def inert_spans(code: Source) -> list[Span]:
    """Docstrings, annotations, type aliases, `__all__`, stubs and the `__main__` block."""
    return [code.span(part) for node in ast.walk(code.tree) for part in _inert(node) if part]


def _rest_of_block(code: Source, statements: list[ast.stmt], line: int, own_line: bool) -> range:
    """After a header, its body. On a line of its own, the statements that follow at that depth."""
    index = bisect.bisect_right(statements, line, key=lambda statement: statement.lineno)
    if index == len(statements):
        return range(line, line + 1)
    following = statements[index]
    parent = code.parents[following]
    block = next(part for _, part in ast.iter_fields(parent) if isinstance(part, list) and following in part)
    if not own_line and (block[0] is not following or parent is code.tree):
        return range(line, line + 1)
    header = (
        getattr(parent, "lineno", line) if not own_line and block is getattr(parent, "body", None) else line
    )
    return range(header, block[-1].end_lineno + 1)


def ignored_lines(code: Source, file: str) -> set[int]:
    """The lines under `# headcheck: ignore` or `# pragma: no mutate`, plain or with block, start or end."""
    if not _COMMENT.search(code.source):
        return set()
    statements = sorted((node for node in ast.walk(code.tree) if isinstance(node, ast.stmt)), key=code.span)
    simple = [statement for statement in statements if not hasattr(statement, "body")]
    statement_ending = {n.end_lineno: n for n in simple if type(n) is not ast.Match}
    lines: set[int] = set()
    opened = None
    for token in tokenize.generate_tokens(io.StringIO(code.source).readline):
        found = _COMMENT.search(token.string) if token.type == tokenize.COMMENT else None
        if not found:
            continue
        line = token.start[0]
        if found[1] == "start":
            opened = opened or line
        elif found[1] == "end":
            if opened is None:
                raise UsageError(f"{file}:{line}: this comment ends an ignored region that has no start")
            lines.update(range(opened, line + 1))
            opened = None
        elif found[1] == "block":
            lines.update(_rest_of_block(code, statements, line, own_line=token.line.lstrip().startswith("#")))
        else:
            lines.update(range(statement_ending[line].lineno if line in statement_ending else line, line + 1))
    if opened is not None:
        raise UsageError(f"{file}:{opened}: this comment starts an ignored region that has no end")
    return lines
