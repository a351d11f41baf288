"""An implementation as Python modules: their names, what they import of each other, and what is public.

An implementation is a mapping from POSIX paths to sources. Its entry is `MODULE.py` or `MODULE/__init__.py`.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from headcheck.engine.compiling import parse
from headcheck.engine.model import HELPER
from headcheck.support.files import decode_source
from headcheck.support.imports import imported_names
from headcheck.support.trees import is_under

Files = Mapping[str, str]


def module_name(path: str) -> str:
    """`module_name("lm/layers.py")` is "lm.layers", and `module_name("lm/__init__.py")` is "lm"."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def encoded(files: Files) -> dict[str, bytes]:
    """The sources as a run takes them."""
    return {path: source.encode() for path, source in files.items()}


def top_of(name: str) -> str:
    """The top-level package of a dotted name."""
    return name.partition(".")[0]


def entry_path(files: Collection[str], module: str) -> str:
    """The path of the file that `import module` runs."""
    package = f"{module}/__init__.py"
    return package if package in files else f"{module}.py"


def bound_name(path: str, shared: Collection[str]) -> str:
    """The name that a file runs under. One outside the `shared` top-level modules is kept from the tests."""
    name = module_name(path)
    return name if top_of(name) in shared else HELPER + name


def source_of(node: ast.ImportFrom, path: str) -> str:
    """The whole name of the module that a `from` statement in the file at `path` imports from."""
    above = PurePosixPath(path).parts[: -node.level] if node.level else ()
    return ".".join([*above, *filter(None, [node.module])])


def stored_names(node: ast.AST) -> list[str]:
    """The variables that a statement assigns."""
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def defined_names(tree: ast.Module) -> list[str]:
    """The functions, classes and variables that a module defines at its top level."""
    names: list[str] = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names += stored_names(node)
    return names


def public_names(files: Files, path: str, seen: tuple[str, ...] = ()) -> tuple[str, ...]:
    """A module's `__all__`, or else its names without a leading underscore.

    Those are what it defines, and what it imports from its own package if it is an `__init__.py`.
    """
    tree, paths = parse(files[path]), {module_name(other): other for other in files}
    for node in tree.body:
        listed = isinstance(node, ast.Assign | ast.AnnAssign) and stored_names(node) == ["__all__"]
        if listed and isinstance(value := getattr(node, "value", None), ast.List | ast.Tuple):
            return tuple(str(item.value) for item in value.elts if isinstance(item, ast.Constant))
    names = defined_names(tree)
    is_package = path.endswith("/__init__.py")
    for node in tree.body:
        if is_package and isinstance(node, ast.ImportFrom) and (origin := paths.get(source_of(node, path))):
            for alias in node.names:
                if alias.name != "*":
                    names.append(alias.asname or alias.name)
                elif origin not in seen:
                    names += public_names(files, origin, (*seen, path))
    return tuple(name for name in dict.fromkeys(names) if not name.startswith("_"))


def forwarding_source(module: str, names: Collection[str]) -> str:
    """The source of a module that hands on those of the names that `module` has."""
    wanted = f"name in {tuple(names)!r} if hasattr(_all, name)"
    return f"import {module} as _all\nglobals().update({{name: getattr(_all, name) for {wanted}}})\n"


def _import_roots(files: Collection[str], tests: str) -> list[str]:
    """The folders from which a repository's modules may be imported, the likeliest first."""
    folders = {up.as_posix() for path in files if path.endswith(".py") for up in PurePosixPath(path).parents}
    plain = [folder for folder in sorted(folders) if f"{folder}/__init__.py" not in files]
    return sorted({".", *plain}, key=lambda folder: (folder != ".", not is_under(folder, [tests, "src"])))


@dataclass
class Imported:
    """The modules that a repository's tests reach by importing, each by the name under which they do."""

    paths: dict[str, str] = field(default_factory=dict)
    importers: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by path
    roots: dict[str, str] = field(default_factory=dict)  # by path, the folder from which it is imported


def imported_by(test_files: Iterable[str], files: Mapping[str, bytes], tests: str) -> Imported:
    """Follow the imports from the tests and each conftest.py, wherever in a file they stand."""
    roots, found = _import_roots(files, tests), Imported()
    pending = [
        *dict.fromkeys(test_files),
        *(
            path
            for path in files
            if path.endswith("conftest.py") and (is_under(path, [tests]) or "/" not in path)
        ),
    ]
    for path in pending:
        if path not in found.roots:  # pytest imports it from the first folder above it that is no package
            found.roots[path] = next(up for up in map(str, PurePosixPath(path).parents) if up in roots)
        own_root = found.roots[path]
        name_in_root = PurePosixPath(path).relative_to(own_root).as_posix()
        for module in sorted(imported_names(decode_source(files[path]), name_in_root)):
            stems = ((root, PurePosixPath(root, *module.split("."))) for root in (own_root, *roots))
            places = ((root, each) for root, stem in stems for each in (f"{stem}/__init__.py", f"{stem}.py"))
            root, file = next(((root, each) for root, each in places if each in files), ("", ""))
            if file and file not in found.roots:
                found.paths[module], found.roots[file] = file, root
                pending.append(file)
            found.importers[file].add(path)
    return found
