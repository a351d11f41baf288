"""Tell a run that is stuck in a loop from one that is only slow.

The judge sends a signal to a run that is overdue. The `while` loops that are then running are traced for a
moment. One is stuck if it goes round and round, and none of the conditions that end it comes any closer.
"""

import ast
import builtins
import contextlib
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any

WATCH_SECONDS, LEAST_ROUNDS = 0.3, 1000
_PURE_FUNCTIONS = {getattr(builtins, name) for name in ("len", "abs", "isinstance", "min", "max", "ord")}
_IMMUTABLE = (str, bytes, int, float, tuple, frozenset)
_ENDS = (ast.Break, ast.Return, ast.Raise, ast.Assert)


class _NotStuck(Exception):
    """The loop is coming to its end, or there is no telling."""


def _ends(node: ast.AST) -> bool:
    return any(isinstance(part, _ENDS) for part in ast.walk(node))


def _terms(test: ast.expr) -> Iterator[ast.expr]:
    """The comparisons and values that a condition is made of."""
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _terms(value)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _terms(test.operand)
    else:
        yield test


def _exit_conditions(loop: ast.While) -> Iterator[ast.expr]:
    yield from _terms(loop.test)
    for node in ast.walk(loop):
        if isinstance(node, ast.If | ast.Assert) and _ends(node):
            yield from _terms(node.test)
        elif isinstance(node, ast.ExceptHandler | ast.Match) and _ends(node):
            raise _NotStuck


def _require_pure(term: ast.expr, names: dict[str, Any]) -> None:
    for node in ast.walk(term):
        if isinstance(node, ast.NamedExpr | ast.Await | ast.Yield):
            raise _NotStuck
        if isinstance(node, ast.Call):
            root = next(part.id for part in ast.walk(node.func) if isinstance(part, ast.Name))
            value = names.get(root, getattr(builtins, root, None))
            if not (isinstance(value, _IMMUTABLE) or any(value is pure for pure in _PURE_FUNCTIONS)):
                raise _NotStuck


class _Loop:
    """A `while` loop that is running in one frame."""

    def __init__(self, loop: ast.While, frame: FrameType) -> None:
        self._loop, self._rounds, self._gaps = loop, 0, list[float]()
        self._terms = []
        for term in _exit_conditions(loop):
            _require_pure(term, frame.f_globals | dict(frame.f_locals))
            sides = [term.left, *term.comparators] if isinstance(term, ast.Compare) else [term]
            values = ast.copy_location(ast.Tuple(sides, ast.Load()), term)
            self._terms.append(compile(ast.Expression(values), "<condition>", "eval"))

    def _measure(self, frame: FrameType) -> Iterator[float]:
        """How far each condition is from changing. A size may grow first, so any change of one counts."""
        for term in self._terms:
            values: tuple[Any, ...] = ()
            with contextlib.suppress(LookupError, NameError, AttributeError):  # it is not always evaluated
                values = eval(term, frame.f_globals, frame.f_locals)
            if values and all(isinstance(value, Real) for value in values):
                yield from (abs(one - other) for one, other in zip(values, values[1:] or [0], strict=False))
                continue
            for value in values:
                if hasattr(value, "shape"):
                    raise _NotStuck
                if isinstance(value, list | dict | set) or hasattr(value, "popleft"):
                    yield from (len(value), -len(value))

    def step(self, frame: FrameType) -> int:
        """Take in a line that is about to run, and say how often the loop has gone round."""
        if not self._loop.lineno <= frame.f_lineno <= (self._loop.end_lineno or 0):
            raise _NotStuck
        if frame.f_lineno == self._loop.body[0].lineno:
            gaps = list(self._measure(frame))
            if self._rounds and any(new < old for new, old in zip(gaps, self._gaps, strict=True)):
                raise _NotStuck
            self._gaps, self._rounds = gaps, self._rounds + 1
        return self._rounds


class LoopWatch:
    """Calls `stuck` when the judge asks, and a loop in a file under `top` proves to be."""

    def __init__(self, top: str, stuck: Callable[[], None]) -> None:
        self._top, self._stuck = top, stuck
        self._loops: dict[FrameType, list[_Loop]] = {}
        self._clock, self._end = time.process_time, 0.0  # taken before any test can replace it
        if hasattr(signal, "SIGURG"):
            signal.signal(signal.SIGURG, self._begin)
            signal.siginterrupt(signal.SIGURG, False)

    def _begin(self, _: int, innermost: FrameType | None) -> None:
        if self._loops:
            self._finish()
        elif sys.gettrace() is None and innermost is not None:
            for frame, line in traceback.walk_stack(innermost):
                if frame.f_code.co_filename.startswith(self._top) and (loops := self._running(frame, line)):
                    self._loops[frame], frame.f_trace = loops, self._trace
            if self._loops:
                self._end = self._clock() + WATCH_SECONDS
                sys.settrace(lambda *_: None)

    def _running(self, frame: FrameType, line: int | None) -> list[_Loop]:
        loops, first = [], frame.f_code.co_firstlineno
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            for node in ast.walk(ast.parse(Path(frame.f_code.co_filename).read_bytes())):
                if isinstance(node, ast.While) and first <= node.lineno <= (line or 0) <= (
                    node.end_lineno or 0
                ):
                    with contextlib.suppress(_NotStuck, StopIteration):
                        loops.append(_Loop(node, frame))
        return loops

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        is_over = self._clock() > self._end
        for loop in list(self._loops.get(frame, ())):
            try:
                if event == "return":
                    raise _NotStuck
                if event == "line" and loop.step(frame) >= LEAST_ROUNDS and is_over:
                    self._stuck()
            except Exception:  # the project's values may do anything
                self._loops[frame].remove(loop)
        if is_over or not any(self._loops.values()):
            self._finish()
        return self._trace if self._loops else None

    def _finish(self) -> None:
        sys.settrace(None)
        for frame in self._loops:
            frame.f_trace = None
        self._loops = {}
