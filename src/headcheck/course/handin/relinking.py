"""Rewrite a student's imports to follow a module that was renamed or moved."""

import ast
from collections.abc import Callable
from pathlib import PurePosixPath

from headcheck.course.handin import syntax
from headcheck.course.handin.draft import HandedIn

# From the dotted name of a module as it is imported to its new one. A name that stays is returned as it is.
Route = Callable[[str], str]


def _rewritten(node: syntax.Import, route: Route, package: tuple[str, ...]) -> list[str]:
    """The statements that bind the same names by the new route. Empty if nothing changes."""
    lines, changed = [], False
    for alias in node.names:
        bound = f" as {alias.asname}" if alias.asname else ""
        if isinstance(node, ast.Import):
            old, new = alias.name, route(alias.name)
            top = old.partition(".")[0]
            if new == old or alias.asname:
                lines.append(f"import {new}{bound}")
            else:
                lines += (
                    [f"import {new}", f"import {route(top)} as {top}"]
                    if route(top) != top
                    else [f"import {old}"]
                )
        else:
            above = package[: max(0, len(package) - node.level + 1)] if node.level else ()
            old = ".".join(filter(None, [*above, node.module]))
            whole = f"{old}.{alias.name}".lstrip(".")
            if (new := route(old) if old else old) != old:
                lines.append(f"from {new} import {alias.name}{bound}")
            elif alias.name != "*" and route(whole) != whole:
                old, new = whole, route(whole)
                lines.append(f"import {new} as {alias.asname or alias.name}")
            else:
                lines.append(ast.unparse(ast.ImportFrom(node.module, [alias], node.level)))
        changed |= new != old
    return lines if changed else []


def relink(draft: HandedIn, path: PurePosixPath, route: Route) -> bool:
    """Rewrite the imports of one file, keeping its line numbers. True if any changed."""
    edits = [
        (node, "; ".join(lines))
        for node in syntax.imports(draft.body(path))
        if (lines := _rewritten(node, route, path.parent.parts))
    ]
    if edits:
        draft.files[path] = syntax.replace(draft.source(path), edits).encode()
    return bool(edits)


def make_absolute(draft: HandedIn, path: PurePosixPath, package: PurePosixPath) -> None:
    """Spell out the relative imports by which a file inside `package` reaches the package's own modules."""
    folders, edits = path.parent.relative_to(package.parent).parts, []
    for node in syntax.imports(draft.body(path)):
        if isinstance(node, ast.ImportFrom) and node.level == len(folders):
            name = ".".join(filter(None, [package.name, node.module]))
            edits.append((node, ast.unparse(ast.ImportFrom(name, node.names, 0))))
    if edits:
        draft.files[path] = syntax.replace(draft.source(path), edits).encode()


def renaming(names: dict[str, str], draft: HandedIn) -> Route:
    """The route on which each of the student's modules or packages in `names` has its new dotted name.

    Only the student's own folders may stand before it, so `torch.optim` is not their `optim.py`.
    """
    own = {part for path in draft.files for part in path.parent.parts} | {"ipynb", "fs", "full", "defs"}

    def route(name: str) -> str:
        parts = name.split(".")
        for index, part in enumerate(parts):
            if part in names:
                return ".".join([names[part], *parts[index + 1 :]])
            if part not in own:
                break
        return name

    return route
