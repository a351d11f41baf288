"""What can be told of student code by reading it."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from headcheck.engine.compiling import parse

_CHECKING_CALL = re.compile(
    r"assert|raises|warns|fail|expect|deprecated_call|gradcheck|validate", re.IGNORECASE
)
_ALWAYS_ALLOWED = {"__future__", "typing", "pytest", "hypothesis", "unittest", "headcheck"}


def _nodes(files: Mapping[str, bytes]) -> Iterator[tuple[str, ast.AST]]:
    for name, data in sorted(files.items()):
        try:
            tree = parse(data.decode()) if name.endswith(".py") else None
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue  # the run says so, with the line
        if tree is not None:
            yield from ((name, node) for node in ast.walk(tree))


def asserts_something(files: Mapping[str, bytes]) -> bool:
    """Is there a check anywhere that could fail? Merely calling the code is not testing it."""
    for _, node in _nodes(files):
        if isinstance(node, ast.Assert):
            if any(isinstance(part, ast.Name | ast.Call) for part in ast.walk(node.test)):
                return True
            if isinstance(node.test, ast.Constant) and not node.test.value:
                return True
        name = getattr(node, "attr", None) or getattr(node, "id", "")
        if isinstance(node, ast.Raise) or _CHECKING_CALL.search(name):
            return True
        if isinstance(node, ast.alias) and _CHECKING_CALL.search(node.name) and node.asname:
            return True
    return False


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [node.module] if node.module and not node.level else []
    if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        return [str(node.args[0].value)] if called in ("__import__", "import_module", "importorskip") else []
    return []


def forbidden_import(files: Mapping[str, bytes], module: str, allowed: tuple[str, ...] | None) -> str | None:
    """The first import that the assignment does not allow. The run itself guards headcheck's modules."""
    if allowed is None:
        return None
    own = {part for name in files for part in PurePosixPath(name).with_suffix("").parts}
    stdlib = sys.stdlib_module_names
    permitted = {
        *allowed,
        module,
        *_ALWAYS_ALLOWED,
        *(own - stdlib),
        *(stdlib if "stdlib" in allowed else ()),
    }
    for file, node in _nodes(files):
        for name in _imported(node):
            if name.partition(".")[0] not in permitted and name not in permitted:
                rule = f"this assignment allows only {', '.join([*allowed, 'pytest', 'hypothesis'])}"
                return f"{file}:{getattr(node, 'lineno', 0)} imports {name}: {rule}"
    return None


def sentences(files: Mapping[str, bytes]) -> dict[tuple[str, str], str]:
    """The docstring of each test function, by file and name."""
    return {
        (file, node.name): " ".join((ast.get_docstring(node) or "").split())
        for file, node in _nodes(files)
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    }
