"""Source to code in the judge, which compiles a variant but never runs it."""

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


def parse(source: str, filename: str = "<unknown>") -> ast.Module:
    with _LOCK, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, filename)


def quiet_compile(source: str | ast.Module, filename: str) -> CodeType:
    with _LOCK, warnings.catch_warnings(action="ignore"):
        return compile(source, filename, "exec", dont_inherit=True, optimize=0)


@functools.lru_cache(maxsize=256)
def marshalled(name: str, source: str, opaque: bool) -> bytes:
    """Opaque code has no docstrings and stands all on line 1, so its tracebacks all look alike."""
    tree = parse(source, f"<{name}>")
    for node in ast.walk(tree) if opaque else ():
        if hasattr(node, "lineno"):
            vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
        documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            node.body[0] = ast.Pass(lineno=1, col_offset=0)  # type: ignore[attr-defined]
            if isinstance(node, ast.Module):
                del node.body[0]  # a __future__ import must come first
    return marshal.dumps(quiet_compile(tree, f"<{name}>"))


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
