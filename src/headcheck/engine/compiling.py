"""Parse and compile variants in the judge, which never runs them."""

import ast
import functools
import importlib.util
import marshal
import sys
import threading
import warnings
from collections.abc import Mapping
from pathlib import PurePosixPath
from types import CodeType

# Warning filters are global, and CPython 3.11 keeps the depth of an AST conversion in shared state.
_LOCK = threading.RLock()
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def parse(source: str, filename: str = "<unknown>") -> ast.Module:
    """`ast.parse`, safe to call from many threads, and without warnings."""
    with _LOCK, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, filename)


def quiet_compile(source: str | ast.Module, filename: str) -> CodeType:
    """Compile a module as `parse` parses it, whatever options this interpreter has."""
    with _LOCK, warnings.catch_warnings(action="ignore"):
        return compile(source, filename, "exec", dont_inherit=True, optimize=0)


def _make_opaque(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            # Nothing may come before a module's __future__ import.
            node.body[:1] = [] if isinstance(node, ast.Module) else [ast.Pass(lineno=1, col_offset=0)]


def marshal_tree(name: str, tree: ast.Module, opaque: bool) -> bytes:
    """Compile and marshal a module. `opaque` code has no docstrings or line numbers to tell variants by."""
    if opaque:
        _make_opaque(tree)
    return marshal.dumps(quiet_compile(tree, f"<{name}>"))


@functools.lru_cache(maxsize=256)
def marshalled(name: str, source: str, opaque: bool) -> bytes:
    """A module's source as marshalled code: see `marshal_tree`."""
    return marshal_tree(name, parse(source, f"<{name}>"), opaque)


@functools.lru_cache(maxsize=32)
def _pyc(path: str, source: bytes) -> bytes | None:
    try:
        code = quiet_compile(source.decode(), path)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # the run reports it
    unchecked = (1).to_bytes(4, "little")  # valid whatever the source's date
    return importlib.util.MAGIC_NUMBER + unchecked + bytes(8) + marshal.dumps(code)


def bytecode_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The __pycache__ entries of a suite's modules, so that no run compiles them."""
    found = {}
    for path in map(PurePosixPath, files):
        if path.suffix == ".py" and (pyc := _pyc(str(path), files[str(path)])):
            found[f"{path.parent}/__pycache__/{path.stem}.{sys.implementation.cache_tag}.pyc"] = pyc
    return found
