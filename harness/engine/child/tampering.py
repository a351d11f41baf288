"""Notice a solution that patches the machinery that checks it."""

import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType

from headcheck.engine.child.reasons import place
from headcheck.engine.child.session import Emit

_WHOLE = (
    "_pytest",
    "pytest",
    "pluggy",
    "hypothesis",
    "headcheck",
    "numpy.testing",
    "torch.testing",
    "unittest",
)
_TOP_ONLY = ("builtins", "math", "json", "numpy", "torch")


class Watchman:
    def __init__(self, folder: Path, emit: Emit) -> None:
        self._folder, self._emit = folder, emit
        self._seen: dict[int, tuple[object, dict[str, object]]] = {}
        self._remember()

    def _remember(self) -> None:
        for name, module in list(sys.modules.items()):
            if module and (name in _TOP_ONLY or name.startswith(_WHOLE)) and id(module) not in self._seen:
                values = list(vars(module).values())
                classes = [v for v in values if isinstance(v, type) and vars(v).get("__module__") == name]
                self._seen |= {id(owner): (owner, dict(vars(owner))) for owner in (module, *classes)}

    def _changes(self) -> Iterator[tuple[object, str, object, object]]:
        for owner, before in self._seen.values():
            now = vars(owner)
            if len(now) != len(before) or any(map(operator.is_not, now.values(), before.values())):
                yield from (
                    (owner, k, before.get(k), v) for k, v in list(now.items()) if before.get(k) is not v
                )

    def check(self) -> None:
        """Report a function of the solution's that now stands in a library or in the harness."""
        for owner, name, before, value in self._changes():
            if before is None and not any(hasattr(base, name) for base in getattr(owner, "__bases__", ())):
                continue  # a new name replaces nothing
            function = (
                getattr(value, "__func__", value) if isinstance(value, classmethod | staticmethod) else value
            )
            if isinstance(function, FunctionType):
                code = function.__code__
                if where := place(code.co_filename, code.co_firstlineno, self._folder):
                    target = f"{getattr(owner, '__name__', owner)}.{name}"
                    self._emit("violation", reason=f"{where} replaces {target}, which the checks rely on")
        self._remember()

    def undo(self) -> None:
        """Put back every function and class that importing the solution replaced."""
        self.check()
        for owner, name, before, _ in list(self._changes()):
            if callable(before) or isinstance(before, classmethod | staticmethod | property):
                setattr(owner, name, before)
