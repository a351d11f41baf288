"""Choose the recorded calls that may run a mutant, or put one together for a function that no test calls."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

from headcheck.gate.explaining.observations import signature
from headcheck.gate.writing.capture import Captured
from headcheck.gate.writing.encoding import UnwritableError, ValueEncoder, parameter_of
from headcheck.gate.writing.ranges import Ranges
from headcheck.gate.writing.tasks import SearchTask
from headcheck.gate.writing.trial import TRIAL_SECONDS, Replay, run_scenario
from headcheck.gate.writing.values import (
    DEFAULT,
    NO_NUMBER,
    CallArguments,
    Instance,
    Number,
    Scenario,
    Value,
    arguments_in,
    arrays_in,
    walk,
)
from headcheck.gate.writing.variations import Variations, resize

FIRST_SECONDS = 10.0  # a first call may have much to import
EXPLORING_SECONDS = 2.0  # of CPU time, for each function
MAX_YIELDED = 20
MAX_VARIED = 12  # calls that are varied at a time
LARGE = 8  # a longer axis or wider layer is scaled down before the search
MAX_LENDERS = 30  # recorded calls whose arguments are tried on a function that no test calls


def _consuming(trial: Replay) -> Scenario:
    """The scenario, made to run its coroutine or to list its iterator if it returns one."""
    scenario, result = trial.scenario, trial.namespace.get("result")
    if inspect.iscoroutine(result):
        result.close()
        return dataclasses.replace(scenario, consume="asyncio.run({})")
    if isinstance(result, Iterator) and not scenario.constructs:
        capped = dataclasses.replace(scenario, consume=f"list(itertools.islice({{}}, {MAX_YIELDED}))")
        items = run_scenario(capped, FIRST_SECONDS).namespace.get("result", ())
        return capped if len(items) == MAX_YIELDED else dataclasses.replace(scenario, consume="list({})")
    return scenario


def _in_turns(calls: Iterable[Captured], kind: Callable[[Captured], object]) -> list[Captured]:
    """The first of each kind, then the second of each, and so on."""
    turns: dict[object, Iterator[int]] = defaultdict(itertools.count)
    return sorted(calls, key=lambda call: next(turns[kind(call)]))


def _arguments_for(function: Any, named: Mapping[str, Value], skip: int) -> CallArguments:
    """Raises KeyError if nothing has the name of a parameter that it needs."""
    declared = list(signature(function).parameters.values())[skip:]
    parameters = [parameter_of(one) for one in declared if not one.kind.name.startswith("VAR_")]
    return CallArguments(tuple(parameters), parts=tuple(one.default or named[one.name] for one in parameters))


class Recorded:
    """The calls that the tests made to a module, and what the original does on each."""

    def __init__(self, module: ModuleType, captured: Sequence[Captured]) -> None:
        self.ranges = Ranges(call.scenario for call in captured if not call.raised)
        self._module = module
        # A private function may be called where the tests call it. A private property is never read.
        self._calls = [
            c for c in captured if not c.scenario.is_private or (c.by_test and not c.scenario.is_property)
        ]
        self._replays: dict[tuple[str, bool], Replay | None] = {}
        self._explored: set[str] = set()  # functions

    def _traced(self, scenario: Scenario, seconds: float) -> Captured | None:
        """With the lines of the module that it runs. None if it fails, unless the code refuses it."""
        lines: set[int] = set()

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            if frame.f_globals is not vars(self._module):
                return None
            lines.add(frame.f_lineno)
            return trace

        sys.settrace(trace)
        try:
            trial = run_scenario(scenario, seconds)
        finally:
            sys.settrace(None)
        if trial.effects.refused or not trial.reached_call or (trial.error and not trial.raiser):
            return None
        return Captured(scenario, frozenset(lines), bool(trial.error), by_test=True)

    def _scaled_down(self, scenario: Scenario) -> Scenario:
        """With small sizes in place of large ones, as far as it runs the same lines."""
        sizes = {size for array in arrays_in(scenario) for size in array.shape}
        modules = [node for _, node in walk(scenario) if isinstance(node, Instance) and node.cast is not None]
        widths = [part.value for node in modules for part in node.parts[0].parts if isinstance(part, Number)]
        sizes.update(width for width in widths if type(width) is int)
        whole = self._traced(scenario, FIRST_SECONDS) if max(sizes, default=0) > LARGE else None
        for size in sorted((size for size in sizes if size > LARGE and whole), reverse=True):
            for new in (new for new in (4, 6, 3, 8, 16, 32) if new < size and new not in sizes):
                small = self._traced(resize(scenario, size, new, numbers=True), FIRST_SECONDS)
                if small and whole and (small.lines, small.raised) == (whole.lines, whole.raised):
                    scenario, sizes = small.scenario, sizes | {new}
                    break
        return scenario

    def _replay(self, call: Captured) -> Replay | None:
        """None if it cannot be made again. An error that the test did not meet is of our own making."""
        if (key := (call.scenario.text, call.raised)) not in self._replays:
            trial = run_scenario(self._scaled_down(call.scenario), FIRST_SECONDS)
            if not trial.effects.refused:  # the second run is the one that is timed
                trial = run_scenario(_consuming(trial), FIRST_SECONDS)
            usable = trial.reached_call and not trial.effects.refused and (call.raised or not trial.error)
            self._replays[key] = trial if usable else None
        return self._replays[key]

    def replays(self, calls: Iterable[Captured]) -> Iterator[Replay]:
        """Of those that can be made again."""
        return filter(None, map(self._replay, calls))

    def starting_points(self, calls: Sequence[Captured]) -> list[Replay]:
        """The calls to vary. If it is quick, one comes at full size too, which an option may need."""
        found = list(itertools.islice(self.replays(calls), MAX_VARIED))
        large = (c for c in calls if any(size > LARGE for a in arrays_in(c.scenario) for size in a.shape))
        for call in itertools.islice(large, 1):
            whole = run_scenario(call.scenario, TRIAL_SECONDS / 5)
            if not (whole.error or whole.effects.refused):
                found.insert(1, whole)
        return found

    def _reaching(self, task: SearchTask) -> list[Captured]:
        """Those that ran the mutant's function, taking turns among the routes through the code.

        First come those that ran its line, and of these the tests' own that do more than construct an object.
        """
        edited, span = set(task["lines"]), set(task["span"])

        def rank(call: Captured) -> tuple[bool, ...]:
            return edited.isdisjoint(call.lines), call.scenario.constructs, not call.by_test, call.raised

        calls = [call for call in self._calls if not span.isdisjoint(call.lines)]
        calls = [call for call in calls if "\ndef " not in call.scenario.text] or calls  # as for a closure
        calls.sort(key=lambda call: (call.scenario.function != task["function"], len(call.scenario.text)))
        by_route = sorted(_in_turns(calls, lambda call: call.lines), key=rank)
        calls = [call for _, alike in itertools.groupby(by_route, rank) for call in list(alike)[:20]]
        return calls[:4] + _in_turns(calls[4:], lambda call: call.scenario.function)

    def _explore(self, task: SearchTask) -> None:
        """Add the variations that run more of the task's function, each of which is varied in turn."""
        seeds = [trial.scenario for trial in itertools.islice(self.replays(self._reaching(task)), MAX_VARIED)]
        seen = {line for call in self._calls for line in call.lines}
        variations, deadline = Variations(task, self.ranges), time.process_time() + EXPLORING_SECONDS
        while seeds and not seen.issuperset(task["statements"]) and time.process_time() < deadline:
            scenario = variations.drawn(variations.dice.choice(seeds[-MAX_VARIED:]))
            call = self._traced(scenario, TRIAL_SECONDS)
            is_new = call is not None and not call.lines <= seen
            if call and is_new and (call.raised or not self.ranges.excludes(scenario, task["boundaries"])):
                seen |= call.lines
                self._calls.append(call)
                if not call.raised:
                    seeds.append(scenario)

    def calls_for(self, task: SearchTask) -> list[Captured]:
        """The calls to try on a survivor, best first. Outside any function, or in a backward pass, all."""
        function = task["function"]
        if function and function not in self._explored:
            self._explored.add(function)
            if not any(self.replays(self._reaching(task))):
                self._calls += self._calls_like_others(function)
            self._explore(task)
        return self._reaching(task) or _in_turns(self._calls, lambda call: call.scenario.function)

    def _calls_like_others(self, function: str) -> list[Captured]:
        """Calls of it with the arguments, by their names, and the objects that recorded calls had."""
        made = []
        for call in _in_turns(self._calls, lambda call: call.scenario.function)[:MAX_LENDERS]:
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, UnwritableError):
                scenario = self._call_like(function, call.scenario)
                traced = not (call.raised or scenario.is_private) and self._traced(scenario, FIRST_SECONDS)
                if traced and not traced.raised:
                    made.append(traced)
        return made

    def _call_like(self, function: str, lender: Scenario) -> Scenario:
        named = {p.name: part for _, p, part in arguments_in(lender) if part not in (DEFAULT, NO_NUMBER)}
        *owners, name = function.split(".")
        owner: Any = functools.reduce(getattr, owners, self._module)
        member, encode = inspect.getattr_static(owner, name), ValueEncoder({}, ()).encode
        if not owners or isinstance(member, staticmethod | classmethod):
            called = getattr(owner, name)
            return Scenario(function, parts=(encode(called), _arguments_for(called, named, 0)))
        if name == "__init__":
            return Scenario(function, parts=(encode(owner), _arguments_for(member, named, 1)))
        target, kind = lender.target, encode(owner)
        lent = run_scenario(lender, FIRST_SECONDS).namespace
        variable = lender.written[0].variable_of(target.serial) if isinstance(target, Instance) else None
        if not isinstance(lent.get(variable or ""), owner):
            target = Instance(kind, -1, parts=(_arguments_for(vars(owner)["__init__"], named, 1),))
        if isinstance(member, property):
            return Scenario(function, name, True, parts=(target, CallArguments()))
        attribute = "" if name in ("forward", "__call__") else name
        return Scenario(function, attribute, parts=(target, _arguments_for(member, named, 1)))
