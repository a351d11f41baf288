"""Read in a student's files why they may have failed to load."""

import ast
import importlib.util
from pathlib import PurePosixPath

from headcheck.course.assignment import Assignment
from headcheck.course.handin import syntax
from headcheck.course.handin.draft import Draft

# The ways to a function's code, all of which a run refuses.
_INSPECTION = {
    "__code__",
    "__globals__",
    "__closure__",
    "f_code",
    "getsource",
    "getsourcelines",
    "get_objects",
}


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return True  # it is loaded already


def missing_import(draft: Draft, files: list[PurePosixPath]) -> str | None:
    """The first import of something that is neither handed in nor installed: "test_a.py:2 imports x"."""
    own = {"", *draft.modules, *(part for path in draft.python() for part in path.with_suffix("").parts)}
    for path in files:
        for node in syntax.imports(draft.body(path)):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            for top in sorted({name.partition(".")[0] for name in names} - own):
                if not _is_installed(top):
                    return f"{path}:{node.lineno} imports {top}"
    return None


def reaches_for_reference(draft: Draft, files: list[PurePosixPath], assignment: Assignment) -> bool:
    """Whether these files ask for the reference's code or file, and show no other reason for not loading."""
    if missing_import(draft, files) or not all(syntax.is_python(draft.source(path)) for path in files):
        return False
    ending = "/".join(assignment.reference_path.parts[-2:])
    for node in (node for path in files for top in draft.body(path) for node in ast.walk(top)):
        match node:
            case ast.Attribute(ast.Name(owner), "__file__") if owner == draft.module:
                return True
            case ast.Attribute(attr=word) | ast.Name(word) if word in _INSPECTION:
                return True
            case ast.Constant(str(text)) if text in _INSPECTION or ending in text:
                return True
    return False
