"""What a mutant's id and its fingerprint are made from: its statement's syntax, free of layout."""

import ast
import functools
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable

from headcheck.mutants.operators.source import Function, Source, last_name

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
Rename = Callable[[ast.AST, str], str]


def shape(node: object, rename: Rename | None = None) -> str:
    """A statement's own syntax, without its blocks: the same in any layout and on any version of Python.

    `rename` gives the text that stands for a variable, a parameter or a keyword.
    """
    if isinstance(node, list):
        return f"[{','.join([shape(item, rename) for item in node])}]"
    if isinstance(node, ast.JoinedStr):
        return "f"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return str(node)
    skipped = (*_BLOCKS, "returns") if isinstance(node, ast.stmt) else ("annotation",)
    fields = [
        rename(node, value) if rename and name in ("id", "arg") else shape(value, rename)
        for name, value in ast.iter_fields(node)
        if value and name not in skipped
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def squeezed(text: str) -> str:
    """The text without what a formatter changes."""
    return re.sub(r"[\s,()\\]", "", re.sub(r"#.*\n", "", text)).replace("'", '"')


def short_hash(text: str) -> str:
    """Eight hexadecimal digits."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
    return None


class Anonymous:
    """Gives statements a digest that renaming a parameter or a local variable does not change.

    A local is known by the statement that first binds it, so using another variable does change it.
    """

    def __init__(self, module: str, code: Source) -> None:
        self._code = code
        self._binders: dict[ast.AST, dict[str, ast.AST]] = defaultdict(dict)  # by function, then by name
        self._own = {"self", "cls", "super"}  # what a call to the project's own code may begin with
        binders, shared, package = [], set(), module.partition(".")[0]
        for node in ast.walk(code.tree):
            if _bound_name(node):
                binders.append(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                shared |= {(code.scope(node), name) for name in node.names}
            elif isinstance(node, Function | ast.ClassDef):
                self._own.add(node.name)
            elif isinstance(node, ast.ImportFrom) and (
                node.level or f"{node.module}.".startswith(f"{package}.")
            ):
                self._own.update(alias.asname or alias.name for alias in node.names)
        for node in sorted(binders, key=code.span):  # type: ignore[arg-type]
            scope, name = code.scope(node), _bound_name(node) or ""
            if scope is not code.tree and (scope, name) not in shared:
                self._binders[scope].setdefault(name, node)
        self._labels = functools.cache(self._label_locals)
        self._blank = functools.cache(lambda node: short_hash(shape(node, lambda *_: "")))
        self.digest = functools.cache(lambda node: short_hash(shape(node, self._rename)))

    def _label_locals(self, function: ast.AST) -> dict[str, str]:
        labels: dict[str, str] = {}
        seen: Counter[str] = Counter()
        for name, binder in self._binders[function].items():
            statement = next(node for node in self._code.ancestors(binder) if isinstance(node, ast.stmt))
            made_by = "parameter" if statement is function else self._blank(statement)
            seen[made_by] += 1
            labels[name] = f"{made_by}#{seen[made_by]}"
        return labels

    def _rename(self, node: ast.AST, name: str) -> str:
        if isinstance(node, ast.keyword):  # it follows the name of the callee's parameter
            callee = getattr(self._code.parents[node], "func", node)
            own = not self._own.isdisjoint((last_name(callee), last_name(getattr(callee, "value", node))))
            return "" if own else name
        for depth, scope in enumerate(n for n in self._code.ancestors(node) if isinstance(n, Function)):
            if name in self._binders[scope]:
                return f"{depth}:{self._labels(scope)[name]}"
        return name
