"""Read a suite without running it: whether it asserts, whether it reads the clock, and its docstrings."""

import ast
import re
from collections.abc import Mapping

from headcheck.course.handin.syntax import nodes_of

_CHECKING_CALL = re.compile(
    r"assert|raises|warns|fail|expect|deprecated_call|gradcheck|validate", re.IGNORECASE
)


def asserts_something(files: Mapping[str, bytes]) -> bool:
    """Is there a check anywhere that could fail? Merely calling the code is not testing it."""
    for _, node in nodes_of(files, having=""):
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


def reads_the_clock(files: Mapping[str, bytes]) -> bool:
    """Could it ask for the time or its process id? No seed makes those repeat."""
    for _, node in nodes_of(files, having="time|getpid"):
        if isinstance(node, ast.alias) and node.name in ("time", "datetime", "getpid"):
            return True
        if isinstance(node, ast.ImportFrom) and node.module in ("time", "datetime"):
            return True
        if isinstance(node, ast.Attribute) and node.attr == "getpid":
            return True
    return False


def sentences(files: Mapping[str, bytes]) -> dict[tuple[str, str], str]:
    """The docstring of each test function, by file and name."""
    found = {}
    for file, node in nodes_of(files, having="test"):
        match node:
            case ast.FunctionDef(name=name) if name.startswith("test"):
                found[file, name] = " ".join((ast.get_docstring(node) or "").split())
            case ast.Assign([ast.Name(name)], ast.Call(function)) if name.startswith("test"):
                if ast.unparse(function) in ("headcheck.tests", "tests"):
                    found[file, name] = ""  # its findings say what is broken
    return found
