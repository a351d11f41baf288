"""Notice a solution that patches the machinery that checks it."""

import functools
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from hypothesis.errors import UnsatisfiedAssumption

from headcheck.engine.child.reasons import Area
from headcheck.engine.child.session import Emit

_LIBRARIES = ("_pytest", "pytest", "pluggy", "hypothesis", "numpy.testing", "torch.testing", "unittest")
_TOP_ONLY = ("builtins", "math", "json", "numpy", "torch")


def _unwrapped(value: object) -> object:
    return value.__func__ if isinstance(value, classmethod | staticmethod) else value


class PatchDetector:
    """Reports a solution that replaces a function of pytest, Hypothesis, headcheck or the properties.

    A library may replace its own functions with others. In headcheck and the properties, nothing does.
    """

    def __init__(self, root: Path, solution: Area, emit: Emit) -> None:
        self._root, self._solution, self._emit = root, solution, emit
        self._seen: dict[int, tuple[object, dict[str, object], bool]] = {}
        self._codes: dict[FunctionType, CodeType] = {}
        self._watch_assumptions()
        self.remember()

    def _watch_assumptions(self) -> None:
        """`assume(False)` in a solution would make Hypothesis throw away the inputs that it fails on."""
        construct = UnsatisfiedAssumption.__init__

        def construct_watched(error: UnsatisfiedAssumption, *said: Any, **named: Any) -> None:
            frame: FrameType | None = sys._getframe(1)
            while frame and frame.f_globals.get("__name__", "").startswith("hypothesis"):
                frame = frame.f_back
            if frame and (where := self._solution.place(frame.f_code.co_filename, frame.f_lineno)):
                self._emit("violation", reason=f"{where} discards an input that the checks gave it")
            construct(error, *said, **named)

        UnsatisfiedAssumption.__init__ = construct_watched  # type: ignore[method-assign, assignment]

    def _is_ours(self, name: str, module: ModuleType) -> bool:
        file = str(vars(module).get("__file__"))
        in_suite = file.startswith(str(self._root)) and not self._solution.place(file)
        if self._solution.root == self._root:  # a repository, in which the course may give code to build on
            in_suite = in_suite and "test" in file.removeprefix(str(self._root))
        return in_suite or name.partition(".")[0] == "headcheck"

    def remember(self) -> None:
        """Take note of the modules that have been imported since the last call."""
        for name, module in list(sys.modules.items()):
            if not isinstance(module, ModuleType) or id(module) in self._seen:
                continue
            if (ours := self._is_ours(name, module)) or name in _TOP_ONLY or name.startswith(_LIBRARIES):
                values = list(vars(module).values())
                classes = [v for v in values if isinstance(v, type) and vars(v).get("__module__") == name]
                for owner in (module, *classes):
                    self._seen[id(owner)] = owner, dict(vars(owner)), ours
                    functions = map(_unwrapped, vars(owner).values() if ours else ())
                    self._codes |= {f: f.__code__ for f in functions if type(f) is FunctionType}

    def _changes(self) -> Iterator[tuple[object, str, object, object, bool]]:
        for owner, before, ours in self._seen.values():
            now = vars(owner)
            if len(now) != len(before) or any(map(operator.is_not, now.values(), before.values())):
                changed = [(name, value) for name, value in now.items() if before.get(name) is not value]
                yield from ((owner, name, before.get(name), value, ours) for name, value in changed)

    def _report(self, target: str, by: object) -> None:
        code = by.__code__ if isinstance(by, FunctionType) else None
        where = code and self._solution.place(code.co_filename, code.co_firstlineno)
        self._emit(
            "violation", reason=f"{where or 'the implementation'} replaces {target}, which the checks use"
        )

    def check(self) -> None:
        """Report each function or class that has been replaced since it was remembered."""
        for owner, name, before, value, ours in self._changes():
            inherited = any(hasattr(base, name) for base in getattr(owner, "__bases__", ()))
            old, new = _unwrapped(before), _unwrapped(value)
            theirs = isinstance(new, FunctionType) and self._solution.place(new.__code__.co_filename)
            was_code = isinstance(old, FunctionType | type) or (ours and isinstance(old, ModuleType))
            stand_in = isinstance(new, functools.partial) or type(new).__module__ == "unittest.mock"
            odd = was_code and (ours or stand_in)
            if odd or (theirs and (before is not None or inherited)):
                self._report(f"{getattr(owner, '__name__', owner)}.{name}", new)
        for function, code in self._codes.items():
            if function.__code__ is not code:
                self._report(function.__qualname__, function)

    def undo(self) -> None:
        """Put back every function and class that importing the solution replaced."""
        self.check()
        for owner, name, before, _, _ in list(self._changes()):
            if callable(before) or isinstance(before, classmethod | staticmethod | property):
                setattr(owner, name, before)
