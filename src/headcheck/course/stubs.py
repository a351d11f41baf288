"""A student's starting code, derived from the reference: its public signatures and docstrings."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping

from headcheck.course.handin.syntax import Function
from headcheck.course.modules import Files, module_name, public_names, source_of, stored_names
from headcheck.engine.compiling import parse


class _Stubber:
    """Writes the stub of a function or class from its source."""

    def __init__(self, source: str) -> None:
        self._lines = source.split("\n")

    def text(self, node: ast.stmt) -> str:
        return "\n".join(self._lines[node.lineno - 1 : node.end_lineno])

    def _opening(self, node: Function | ast.ClassDef) -> Iterator[str]:
        """The header as it was written, and the docstring. Decorators that do work are left out."""
        indent = " " * node.col_offset
        for decorator in map(ast.unparse, node.decorator_list):
            if re.search(r"method|property|dataclass|\.setter|overload|total_ordering", decorator):
                yield f"{indent}@{decorator}"
        first = node.body[0]
        start = min(part.lineno for part in (first, *getattr(first, "decorator_list", ())))
        header = self._lines[node.lineno - 1 : start - 1]
        header.append(self._lines[start - 1].encode()[: first.col_offset].decode().rstrip())
        yield from (
            re.sub(r"(?<=[:,(])\s+#[^'\"]*$", "", line)
            for line in header
            if line.strip()[:1] not in ("", "#")
        )
        if (docstring := ast.get_docstring(node)) is not None:
            yield self.text(first) if first.lineno > node.lineno else f"{indent}    {docstring!r}"

    def function(self, node: Function, owner: str = "") -> str:
        return "\n".join(
            [
                *self._opening(node),
                " " * node.col_offset + f'    raise NotImplementedError("{owner}{node.name}")',
            ]
        )

    def cls(self, node: ast.ClassDef) -> str:
        parts = ["\n".join(self._opening(node))]
        fields = [
            s
            for s in node.body
            if isinstance(s, ast.Assign | ast.AnnAssign) and not self.text(s).strip().startswith("_")
        ]
        if fields:
            parts.append("\n".join(map(self.text, fields)))
        methods = [s for s in node.body if isinstance(s, Function)]
        parts += [
            self.function(s, f"{node.name}.")
            for s in methods
            if not s.name.startswith("_") or s.name.endswith("__")
        ]
        return "\n\n".join(parts) if parts[1:] or ast.get_docstring(node) else f"{parts[0]}\n    pass"


def _import(node: ast.Import | ast.ImportFrom, wanted: set[str]) -> str | None:
    future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
    node.names = [
        a
        for a in node.names
        if future or (a.name == "*" and "*" in wanted) or (a.asname or a.name.partition(".")[0]) in wanted
    ]
    if not node.names:
        return None
    line = ast.unparse(node)
    if len(line) <= 100 or isinstance(node, ast.Import):
        return line
    return (
        line.partition(" import ")[0]
        + " import (\n"
        + "".join(f"    {ast.unparse(a)},\n" for a in node.names)
        + ")"
    )


def stubs(reference: str, public: Collection[str]) -> str:
    """One module with only these names, and with bodies that raise NotImplementedError."""
    tree, stubber = parse(reference), _Stubber(reference)
    wanted = {*public, "__all__"}
    kept: dict[int, str] = {}
    while True:  # what a kept signature mentions, such as a type alias or a base class, is kept too
        for index, node in enumerate(tree.body):
            if isinstance(node, Function) and node.name in wanted:
                kept[index] = "\n" + stubber.function(node) + "\n"
            elif isinstance(node, ast.ClassDef) and node.name in wanted:
                kept[index] = "\n" + stubber.cls(node) + "\n"
            elif isinstance(node, ast.Assign | ast.AnnAssign) and wanted.intersection(stored_names(node)):
                kept[index] = stubber.text(node)
        body = re.sub(r"\n{4,}", "\n\n\n", "\n\n".join(kept[index] for index in sorted(kept)))
        mentioned = {n.id for n in ast.walk(parse(body)) if isinstance(n, ast.Name)}
        if mentioned <= wanted:
            break
        wanted |= mentioned
    head = [stubber.text(tree.body[0]), ""] if ast.get_docstring(tree) is not None else []
    last = 0
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            if node.lineno > last + 1 and head and head[-1]:
                head.append("")
            last = node.end_lineno or node.lineno
            head += filter(None, [_import(node, wanted)])
    return ("\n".join(head).strip() + "\n\n" + body).strip() + "\n"


def _needs(stub: str, path: str, files: Files) -> Iterator[tuple[str, Collection[str]]]:
    """The reference's other files that a stub imports, each with the names that it takes."""
    paths = {module_name(other): other for other in files}
    for node in parse(stub).body:
        if isinstance(node, ast.Import):
            whole = [paths[alias.name] for alias in node.names if alias.name in paths]
        elif isinstance(node, ast.ImportFrom) and (origin := source_of(node, path)) in paths:
            names = [alias.name for alias in node.names]
            yield paths[origin], public_names(files, paths[origin]) if names == ["*"] else names
            whole = [paths[f"{origin}.{name}"] for name in names if f"{origin}.{name}" in paths]
        else:
            continue
        yield from ((other, public_names(files, other)) for other in whole)


def stub_files(files: Files, public: Mapping[str, Collection[str]]) -> dict[str, str]:
    """The stubs of the public modules by path, and of the private ones that define what those hand on."""
    wanted = {path: {*public[module_name(path)]} for path in files if module_name(path) in public}
    while True:
        # A package's `import *` hands on its names. In any other file it would only serve the answer.
        found = {
            path: stubs(files[path], names | ({"*"} if path.endswith("/__init__.py") else set()))
            for path, names in wanted.items()
        }
        needs = [need for path, stub in found.items() for need in _needs(stub, path, files)]
        if all(path in wanted and wanted[path].issuperset(names) for path, names in needs):
            return found
        for path, names in needs:
            wanted.setdefault(path, set()).update(names)
