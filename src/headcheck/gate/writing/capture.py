"""Keep the calls that a project's tests make to one module, as scenarios that a new test can repeat.

A trace function sees every call, however the function is decorated, and the lines that it runs. It also sees
constructors, so that an object can be made again from its arguments. Scenarios are attached to the run as
pickles, which only the contained search opens.
"""

import base64
import contextlib
import dis
import inspect
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from headcheck.engine.child.attachments import attach
from headcheck.gate.explaining.observations import is_torch_module
from headcheck.gate.writing.encoding import Construction, ValueEncoder, peeked
from headcheck.gate.writing.values import CONSTRUCTORS, Scenario, Step, call_step

# For each function: calls that are looked at in one test, and scenarios kept in all.
MAX_CALLS, MAX_SCENARIOS = 40, 400
MAX_BYTES = 2**23  # past this, a scenario is kept only if it runs lines that no other has
MAX_OBJECTS, MAX_HISTORY = 20_000, 16
_TOOLS = ("_pytest", "pluggy", "hypothesis", "unittest", "importlib", "inspect", "headcheck.engine")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Tracer = Callable[[FrameType, str, Any], Any]


@dataclass(frozen=True)
class Captured:
    """A scenario, and what it did in the project's own test."""

    scenario: Scenario
    lines: frozenset[int]  # of the module, that it ran or that the pasts of its objects did
    raised: bool = False
    by_test: bool = False  # and not by other code of the project


@dataclass
class _Running:
    frame: FrameType
    scenario: Scenario | None = None
    construction: Construction | None = None  # of the object whose method this is
    steps: list[Step] = field(default_factory=list)  # join its history when the call has ended
    lines: set[int] = field(default_factory=set)
    past_lines: set[int] = field(default_factory=set)


def _copied(value: Any, depth: int = 3) -> Any:
    """Small lists and dicts as they are now, since a constructor may go on to fill them."""
    value = peeked(value)
    if not (depth and type(value) in (list, dict, set) and len(value) <= 100):
        return value
    if type(value) is dict:
        return {key: _copied(part, depth - 1) for key, part in value.items()}
    return type(value)(_copied(part, depth - 1) for part in value)


def _is_resumed(frame: FrameType) -> bool:
    """A generator's frame is "called" again for each item. RESUME's argument is 0 only at its start."""
    code, at = frame.f_code.co_code, frame.f_lasti
    is_start = code[at] == dis.opmap["RESUME"] and code[at + 1] & 3 == 0
    return bool(frame.f_code.co_flags & _SUSPENDS) and not is_start


def _function_of(member: Any, code: CodeType) -> Any:
    """The function with this code, under the descriptors and decorators of a class's or module's member."""
    for _ in range(10):
        if getattr(member, "__code__", None) is code:
            return member
        inner = (getattr(member, name, None) for name in ("fget", "__func__", "__wrapped__", "func"))
        member = next(filter(None, inner), None)
    raise LookupError(code.co_qualname)


def _remember(history: list[Step], steps: list[Step]) -> None:
    """Add a call, and the training before it, to an object's past. One made again and again is a loop."""
    if history and replace(history[-1], times=1) == steps[-1]:
        history[-1] = replace(history[-1], times=history[-1].times + 1)
    elif len(history) + len(steps) <= MAX_HISTORY:
        history += steps


class _Capture:
    def __init__(self, namespace: dict[str, Any], tests: frozenset[str]) -> None:
        self._namespace, self._tests = namespace, tests
        self._constructions: dict[int, Construction] = {}
        self._stack: list[_Running] = []
        self._calls: Counter[tuple[str, CodeType]] = Counter()
        self._kept: Counter[str] = Counter()
        self._seen: set[object] = set()
        self._bytes = 0

    def trace(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        """Called as each frame starts. A fault here must not fail the test, so it only loses a scenario."""
        if frame.f_code.co_name == "__init__":
            with contextlib.suppress(Exception):
                self._note_construction(frame)
        if frame.f_globals is not self._namespace and (self._stack or not self._is_inherited(frame)):
            return None
        running = _Running(frame)
        if "<" not in frame.f_code.co_qualname and not _is_resumed(frame):
            with contextlib.suppress(Exception):
                self._describe(running)
        self._stack.append(running)
        return self._trace_lines

    def _trace_lines(self, frame: FrameType, event: str, argument: Any) -> Tracer:
        if self._stack and self._stack[-1].frame is frame:
            if event == "line" and frame.f_globals is self._namespace:
                self._stack[-1].lines.add(frame.f_lineno)
            elif event == "return":
                with contextlib.suppress(Exception):
                    self._finish(self._stack.pop())
        return self._trace_lines

    def _is_wrapper(self, frame: FrameType) -> bool:
        """Whether it only passes a call on, as a decorator or a torch module's `__call__` does."""
        code = frame.f_code
        if frame.f_globals is self._namespace and "<locals>" not in code.co_qualname:
            return False
        return bool(code.co_flags & inspect.CO_VARARGS) or code.co_name == "inner"

    def _is_called_by_test(self, frame: FrameType) -> bool:
        caller = frame.f_back
        while caller and self._is_wrapper(caller):
            caller = caller.f_back
        file = caller.f_code.co_filename if caller else ""
        return file in self._tests or file.startswith("<doctest")

    def _is_inherited(self, frame: FrameType) -> bool:
        """Whether a test calls what a class of the module inherits, such as a scheduler's `step`."""
        code = frame.f_code
        if code.co_varnames[:1] != ("self",) or code.co_name[0] == "_" or code.co_flags & _SUSPENDS:
            return False
        if code.co_qualname.startswith("Module.") or not self._is_called_by_test(frame):
            return False
        homes = (kind.__module__ for kind in type(frame.f_locals.get("self")).__mro__)
        return self._namespace["__name__"] in homes

    def _note_construction(self, frame: FrameType) -> None:
        if str(frame.f_globals.get("__name__")).startswith(_TOOLS):
            return
        instance = frame.f_locals[frame.f_code.co_varnames[0]]
        if id(instance) not in self._constructions:  # or this is a base class's constructor
            given = {name: _copied(value) for name, value in frame.f_locals.items()}
            self._constructions[id(instance)] = Construction(instance, given)
            if len(self._constructions) > MAX_OBJECTS:
                del self._constructions[next(iter(self._constructions))]

    def _describe(self, running: _Running) -> None:
        """Encode the arguments now, before the call can change them."""
        code, given = running.frame.f_code, running.frame.f_locals
        key = os.environ.get("PYTEST_CURRENT_TEST", ""), code
        self._calls[key] += 1
        if self._calls[key] > MAX_CALLS:
            return
        *owners, name = code.co_qualname.split(".")
        owner: Any = sys.modules[running.frame.f_globals["__name__"]]
        for part in owners:
            owner = getattr(owner, part)
        mangled = f"_{owners[-1].lstrip('_')}{name}" if owners and name[:2] == "__" != name[-2:] else name
        member, encoder = vars(owner)[mangled], ValueEncoder(self._constructions, self._tests)
        function = _function_of(member, code)

        managed = getattr(getattr(member, "__code__", None), "co_filename", "") == contextlib.__file__
        entered = managed and bool(code.co_flags & inspect.CO_GENERATOR)
        is_method = bool(owners) and (name == "__new__" or not isinstance(member, staticmethod))
        target, attribute = (owner, mangled) if owners else (member, "")
        if is_method:
            target = given[code.co_varnames[0]]
            running.construction = self._constructions.get(id(target))
        if name in ("__init__", "__post_init__") and running.construction:
            function, given, target = type(target).__init__, dict(running.construction.given), type(target)
        if name in (*CONSTRUCTORS, "__call__") or (name == "forward" and is_torch_module(target)):
            attribute = ""
        arguments = replace(encoder.arguments(function, given, skip=int(is_method)), entered=entered)
        is_property = is_method and not callable(getattr(member, "__func__", member))
        if running.construction and not (self._stack or is_property or name in CONSTRUCTORS):
            call = call_step(id(target), attribute, arguments)
            running.steps = [*encoder.training_steps(running.construction), call]
        parts = encoder.encode(target), arguments
        running.scenario = Scenario(code.co_qualname, attribute, is_property, parts=parts)
        running.past_lines = encoder.lines

    def _finish(self, running: _Running) -> None:
        if self._stack:
            self._stack[-1].lines |= running.lines
        code, at = running.frame.f_code.co_code, running.frame.f_lasti
        returned = dis.opname[code[at]].startswith("RETURN")  # and did not raise
        if running.construction:
            running.construction.lines |= running.lines
            if running.steps and (returned or running.steps[-1].text.startswith("with ")):
                _remember(running.construction.history, running.steps)
        if (scenario := running.scenario) is None or not running.lines or scenario.text in self._seen:
            return
        route = scenario.function, frozenset(running.lines)
        room = self._kept[scenario.function] < MAX_SCENARIOS and self._bytes < MAX_BYTES
        if room or (route not in self._seen and self._bytes < 2 * MAX_BYTES):
            self._seen |= {scenario.text, route}
            self._kept[scenario.function] += 1
            raised = not (returned or running.frame.f_code.co_flags & _SUSPENDS)
            by_test = self._is_called_by_test(running.frame)
            captured = Captured(scenario, route[1] | running.past_lines, raised, by_test)
            text = base64.b64encode(pickle.dumps(captured)).decode()
            self._bytes += len(text)
            attach(text)


def start(namespace: dict[str, Any], tests: list[str]) -> None:
    """Capture calls into the module whose globals are `namespace`. `tests` are the files of test code."""
    sys.settrace(_Capture(namespace, frozenset(str(Path.cwd() / path) for path in tests)).trace)


def unpack(attachments: list[str]) -> list[Captured]:
    """The scenarios that `start` attached to a run. They are pickles, so call this only in the search."""
    return [pickle.loads(base64.b64decode(text)) for text in attachments]
