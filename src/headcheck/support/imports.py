"""Find what a source imports without running it, and act on a module once something has imported it."""

import ast
import contextlib
import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Parsing every file of a project takes seconds. This passes over strings and comments, and finds the imports.
_STATEMENTS = re.compile(
    r"""(?=["'#fi]|^)(?:"""  # only to pass over other characters sooner
    r'''"""(?:[^"\\]+|\\.|"(?!""))*+"""|\'\'\'(?:[^'\\]+|\\.|'(?!\'\'))*+\'\'\''''
    r"""|"(?:[^"\\\n]+|\\.)*+"|'(?:[^'\\\n]+|\\.)*+'|#[^\n]*"""
    r"|\b((?:from\b(?:[ \t]|\\\n)*[\w.]+(?:[ \t]|\\\n)*)?import\b[ \t]*"
    r"(?:\((?:#[^\n]*|[^)])*+\)|(?:\\\n|[^\n;#])+))"
    r"|^(?P<opener>def|class|async|if[ \w.]+TYPE_CHECKING|if|try)\b)",
    re.DOTALL | re.MULTILINE,
)


@functools.lru_cache(maxsize=4096)  # the gate asks several times about each file of a project
def _imports(source: str) -> list[tuple[int, str, bool]]:
    """Each imported name, with its level if it is relative, and whether its statement is deferred."""
    found, is_deferred, last = [], False, source.rfind("import")
    for match in _STATEMENTS.finditer(source):
        if match.start() > last:
            break
        if match["opener"]:
            is_deferred = match["opener"] not in ("if", "try")
        elif match[1]:
            if source[match.start() - 1 : match.start()] in ("", "\n"):
                is_deferred = False
            with contextlib.suppress(SyntaxError, ValueError):
                node: Any = ast.parse(match[1]).body[0]
                level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
                found += [(level, f"{module}.{alias.name}", is_deferred) for alias in node.names]
    return found


def imported_names(source: str, path: str | None = None, eager: bool = False) -> set[str]:
    """The dotted names that a source imports, each with its prefixes. `from a import b` gives `a` and `a.b`.

    Relative imports count only if the source has a `path`, which may be "" where that is not known.
    `eager` leaves out the statements in functions, in classes and under `if TYPE_CHECKING`.
    """
    found: set[str] = set()
    for level, name, is_deferred in _imports(source):
        if (eager and is_deferred) or (level and path is None):
            continue
        above = (path or "").split("/")[:-level] if level else []
        parts = [part for part in (*above, *name.split(".")) if part not in ("", "*")]
        found.update(".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    return found


class _AfterImport:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module  # perhaps that of another action

            def load_and_act(module: ModuleType) -> None:
                spec.loader.exec_module = load
                load(module)
                self._action(module)

            spec.loader.exec_module = load_and_act
        return spec


def after_import(name: str, action: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Give a module to `action`, now or as soon as it is imported. What is returned calls that off."""
    if module := sys.modules.get(name):
        action(module)
        return lambda: None
    finder = _AfterImport(name, action)
    sys.meta_path.insert(0, finder)
    return lambda: sys.meta_path.remove(finder)
