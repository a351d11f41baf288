"""Run a scenario or a drafted test in this process, and observe all that a test could assert."""

import dis
import functools
import inspect
import math
import re
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from headcheck.gate.explaining.calls import PRINTED, RESULT, RecordedCall
from headcheck.gate.explaining.differences import numbers, precision_of
from headcheck.gate.explaining.observations import Leaves, Observation, gradients, is_torch_module
from headcheck.gate.writing.confinement import SideEffects, confined, in_project
from headcheck.gate.writing.drafts import Draft, in_order
from headcheck.gate.writing.values import Scenario, arrays_in

TRIAL_SECONDS = 0.25  # of CPU time
VALIDATOR = re.compile(r"valid|check|assert|verif|ensure|require")  # in a function's name
WARNED = "warned "  # begins a path of the state after a call, and is followed by the class of a warning


@dataclass
class Replay:
    """One run of a scenario."""

    scenario: Scenario
    effects: SideEffects
    error: BaseException | None = None
    reached_call: bool = False  # the statements before the call went through
    call: RecordedCall = field(default_factory=RecordedCall)
    before: Leaves = field(default_factory=dict)  # the variables, before the call
    seconds: float = 0.0

    @property
    def namespace(self) -> dict[str, Any]:
        """The script's variables, and `result`."""
        return self.effects.namespace

    @property
    def allowance(self) -> float:
        """The time that a call like this one may take."""
        return TRIAL_SECONDS + 10 * self.seconds

    @property
    def precision(self) -> str:
        return self.call.precision

    @property
    def leaves(self) -> Leaves:
        """Of the result, then of the variables after the call."""
        return self.call.result | self.call.state

    @property
    def message(self) -> str:
        """The start of a deliberate error's message, up to anything that may be a value."""
        found = re.match(r"[A-Za-z_ ,]{8,60}\b", str(self.error)) if self.raiser else None
        return found[0].strip(" ,") if found else ""

    @property
    def raiser(self) -> CodeType | None:
        """The project's function whose `raise` or `assert` the error comes from. None if it is a slip."""
        trace = self.error.__traceback__ if self.error else None
        while trace and trace.tb_next:
            trace = trace.tb_next
        if trace is None or not in_project(code := trace.tb_frame.f_code):
            return None
        return code if dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS" else None

    @property
    def returns_a_variable(self) -> bool:
        """As a method does that returns its object."""
        result = self.namespace.get(RESULT)
        return any(self.namespace.get(name) is result for name in self.scenario.written[0].variables)

    @property
    def magnitude(self) -> float:
        """Of the result's largest number, or 1."""
        return max([1, *(abs(number) for leaf in self.call.result.values() for number in numbers(leaf))])

    @property
    def is_finite(self) -> bool:
        """An object's setting may be infinite, as a bound is. Nothing else may."""
        state = [leaf for leaf in self.call.state.values() if leaf.text.lstrip("-") != "inf"]
        leaves = [*self.call.result.values(), *self.call.gradients.values(), *state]
        return all(math.isfinite(sum(numbers(leaf))) for leaf in leaves)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<test>", "exec", dont_inherit=True)


@functools.lru_cache(maxsize=256)
def _public_properties(kind: type) -> list[str]:
    found = inspect.getmembers_static(kind, lambda member: isinstance(member, property))
    return [name for name, one in found if name[0] != "_" and in_project(getattr(one.fget, "__code__", None))]


def _observation(values: dict[str, Any]) -> Observation:
    """With the properties of the project's objects, through which a test can check private state."""
    shown, tracer = {}, sys.gettrace()
    sys.settrace(None)  # their lines are not the call's
    for variable, value in values.items():
        for name in _public_properties(value.__class__):
            with suppress(Exception), warnings.catch_warnings(action="error"):  # so not a deprecated one
                shown[f"{variable}.{name}"] = getattr(value, name)
    sys.settrace(tracer)
    return Observation(values | shown)


def _observed(trial: Replay) -> RecordedCall:
    scenario, namespace = trial.scenario, trial.namespace
    precision = precision_of(array.dtype for array in arrays_in(scenario) if not array.serial)
    if trial.error:
        return RecordedCall(precision=precision, error=f"{type(trial.error).__name__} {trial.message}")
    script = scenario.written[0]
    state = {name: namespace[name] for name in script.variables}
    if script.uses_tmp_path:
        state["tmp_path"] = namespace["tmp_path"]
    if scenario.constructs and is_torch_module(namespace[RESULT]):
        state["list(result.state_dict())"] = list(namespace[RESULT].state_dict())
    state[PRINTED] = trial.effects.printed.getvalue()
    state |= {WARNED + warning.category.__name__: True for warning in trial.effects.warned}
    result, after = _observation({RESULT: namespace[RESULT]}), _observation(state)
    flows = gradients(result.tensors, after.tensors)
    return RecordedCall(precision=precision, result=result.leaves, state=after.leaves, gradients=flows)


def run_scenario(scenario: Scenario, seconds: float) -> Replay:
    """Never raises: an error is part of the trial, and running out of time sets `effects.refused`."""
    start, script = time.process_time(), scenario.written[0]
    with confined(seconds, tmp_path=script.uses_tmp_path) as effects:
        trial, namespace = Replay(scenario, effects), effects.namespace
        try:
            exec(_compiled("\n".join([*in_order(script.imports), *script.lines])), namespace)
            trial.reached_call = True
            trial.before = _observation({name: namespace[name] for name in script.variables}).leaves
            exec(_compiled(scenario.statement()), namespace)
        except (Exception, SystemExit) as error:
            trial.error = error
        trial.call = _observed(trial)
    trial.seconds = time.process_time() - start
    return trial


def passes(
    draft: Draft, seed: int = 1, seconds: float = 4 * TRIAL_SECONDS, dateless: bool = False
) -> bool | None:
    """Whether a drafted test passes. None if it ran out of time or had a side effect.

    With `dateless` it is also None if the project's code reads the date. Watching for that is slow.
    """
    passed = False
    # pytest's own failure is no Exception.
    with confined(seconds, seed, "tmp_path" in draft.fixtures, dateless) as effects, suppress(BaseException):
        exec(_compiled("\n".join([*in_order(draft.imports), *draft.lines])), effects.namespace)
        passed = True
    return None if effects.refused else passed
