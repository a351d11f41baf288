"""Every distinct change to one module, with an id that outlasts edits elsewhere in the file."""

import ast
import bisect
import hashlib
import re
import types
import warnings
from collections import Counter
from dataclasses import dataclass, replace

from headcheck.generated.ignored import inert_spans
from headcheck.mutants import operators
from headcheck.mutants.operators.source import Function, Rewrite, Source

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


@dataclass(frozen=True)
class Candidate:
    id: str
    function: str  # the qualified name of the function or class around it; empty at module level
    operator: str
    origins: tuple[str, ...]  # which of "mutmut" and "tensor" make it
    start: int
    end: int
    text: str


def _shape(node: object) -> str:
    """A statement's own syntax, without its blocks: the same in any layout and on any version of Python."""
    if isinstance(node, list):
        return f"[{','.join(map(_shape, node))}]"
    if isinstance(node, ast.JoinedStr):
        return "f"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return str(node)
    skipped = (*_BLOCKS, "returns") if isinstance(node, ast.stmt) else ("annotation",)
    fields = (_shape(value) for name, value in ast.iter_fields(node) if value and name not in skipped)
    return f"{type(node).__name__}({','.join(fields)})"


def _squeezed(text: str) -> str:
    """The text without what a formatter changes."""
    return re.sub(r"[\s,()\\]", "", re.sub(r"#.*\n", "", text)).replace("'", '"')


def _behaviour(value: object) -> object:
    """Compiled code without its line numbers. `repr` tells 1 from 1.0 and from True."""
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, value.co_exceptiontable, names, tuple(map(_behaviour, value.co_consts))
    return repr(value)


class _Statements:
    """Finds the statement that holds a change, and compiles no more of the module than it must."""

    def __init__(self, code: Source) -> None:
        self.code = code
        self.all = sorted((n for n in ast.walk(code.tree) if isinstance(n, ast.stmt)), key=self.span)
        self.starts = [self.span(statement)[0] for statement in self.all]

    def span(self, statement: ast.stmt) -> tuple[int, int]:
        start, end = self.code.span(statement)
        for decorator in getattr(statement, "decorator_list", [])[:1]:
            start = self.code.source.rindex("@", 0, self.code.span(decorator)[0])
        return start, end

    def around(self, change: Rewrite) -> list[ast.stmt]:
        """The statements that hold the change, innermost first."""
        nearest = self.all[max(bisect.bisect_right(self.starts, change.start) - 1, 0)]
        chain = [node for node in (nearest, *self.code.ancestors(nearest)) if isinstance(node, ast.stmt)]
        return [node for node in chain if self.span(node)[1] >= change.end] or chain[-1:]

    def unit(self, chain: list[ast.stmt]) -> ast.stmt:
        """The outermost statement that is not a class."""
        return next((node for node in reversed(chain) if not isinstance(node, ast.ClassDef)), chain[-1])

    def compiled(self, unit: ast.stmt, change: Rewrite | None = None) -> object:
        """What the unit compiles to after the change, or None if it does not."""
        source = self.code.source
        start, end = self.span(unit)
        indent = re.sub(r"\S", " ", source[source.rfind("\n", 0, start) + 1 : start])
        text = source[start:end]
        if change:
            text = source[start : change.start] + change.text + source[change.end : max(end, change.end)]
        try:
            with warnings.catch_warnings(action="ignore"):
                wrapped = (
                    f"class _:\n{indent}{text}" if self.code.parents[unit] is not self.code.tree else text
                )
                return _behaviour(compile(wrapped, "", "exec", dont_inherit=True))
        except (SyntaxError, ValueError):
            return None


def candidates(module: str, code: Source) -> list[Candidate]:
    """In source order. Changes that compile alike are one mutant, and none compiles like the original."""
    from headcheck.generated import adapter  # libcst is slow to import, and a cached module needs none of it

    statements = _Statements(code)
    inert = inert_spans(code)
    decorators = [code.span(d) for s in statements.all for d in getattr(s, "decorator_list", ())]
    originals: dict[ast.stmt, object] = {}
    found: dict[tuple[ast.stmt, object], tuple[Candidate, str]] = {}
    for origin, source_of_changes in (("mutmut", adapter.rewrites), ("tensor", operators.rewrites)):
        skipped = inert + decorators if origin == "mutmut" else inert
        for name, change in source_of_changes(code.source):
            if any(start <= change.start and change.end <= end for start, end in skipped):
                continue
            chain = statements.around(change)
            unit = statements.unit(chain)
            if unit not in originals:
                originals[unit] = statements.compiled(unit)
            behaviour = statements.compiled(unit, change)
            if behaviour is None or behaviour == originals[unit]:
                continue
            if known := found.get((unit, behaviour)):
                if (
                    origin not in known[0].origins
                ):  # the edit and its id stay; a tensor operator's name says more
                    both = replace(known[0], operator=f"{origin}.{name}", origins=(*known[0].origins, origin))
                    found[unit, behaviour] = both, known[1]
                continue
            function = ".".join(s.name for s in reversed(chain) if isinstance(s, Function | ast.ClassDef))
            old = code.source[change.start : change.end]
            key = "\0".join((module, function, _shape(chain[0]), _squeezed(old), _squeezed(change.text)))
            found[unit, behaviour] = Candidate("", function, f"{origin}.{name}", (origin,), *change), key

    named = []
    seen: Counter[str] = Counter()
    for candidate, key in sorted(found.values(), key=lambda pair: (pair[0].start, pair[0].end, pair[0].text)):
        seen[key] += 1
        digest = hashlib.sha256(f"{key}\0{seen[key]}".encode()).hexdigest()[:8]
        place = ".".join(filter(None, (module.rpartition(".")[2], candidate.function)))
        named.append(replace(candidate, id=f"{place}:{digest}"))
    return named
