"""Run a scenario or a drafted test in this process, and observe all that a test could assert."""

import contextlib
import dis
import functools
import math
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

from headcheck.gate.explaining.calls import PRINTED, RESULT, RecordedCall
from headcheck.gate.explaining.differences import numbers, precision_of
from headcheck.gate.explaining.observations import Leaves, Observation, gradients, is_torch_module
from headcheck.gate.writing.confinement import SideEffects, confined, without_the_date
from headcheck.gate.writing.drafts import Draft, in_order
from headcheck.gate.writing.scenario import Scenario
from headcheck.gate.writing.values import Array, walk

TRIAL_SECONDS = 0.25  # of CPU time
WARNED = "warned "  # begins a path of the state after a call, and is followed by the class of a warning


@dataclass
class Replay:
    """One run of a scenario."""

    scenario: Scenario
    namespace: dict[str, Any]  # the script's variables, and `result`
    effects: SideEffects = field(default_factory=SideEffects)
    error: BaseException | None = None
    reached_call: bool = False  # the statements before the call went through
    call: RecordedCall = field(default_factory=RecordedCall)
    before: Leaves = field(default_factory=dict)  # the variables, before the call
    seconds: float = 0.0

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
        found = re.match(r"[A-Za-z_ ,]{8,60}\b", str(self.error)) if self.raised_on_purpose else None
        return found[0].strip(" ,") if found else ""

    @property
    def raised_on_purpose(self) -> bool:
        """Whether the error comes from a `raise` or `assert` in the project, and not from a slip."""
        trace = self.error.__traceback__ if self.error else None
        while trace and trace.tb_next:
            trace = trace.tb_next
        if trace is None or not trace.tb_frame.f_code.co_filename.startswith(str(Path.cwd())):
            return False
        return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"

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


@contextlib.contextmanager
def _namespace(uses_tmp_path: bool) -> Iterator[dict[str, Any]]:
    """Stand-ins for pytest's fixtures."""
    with tempfile.TemporaryDirectory() if uses_tmp_path else contextlib.nullcontext("") as folder:
        yield {"__name__": "test", "tmp_path": Path(folder)}


def _capsys(effects: SideEffects) -> SimpleNamespace:
    return SimpleNamespace(readouterr=lambda: SimpleNamespace(out=effects.printed.getvalue()))


def _observed(trial: Replay) -> RecordedCall:
    scenario, namespace = trial.scenario, trial.namespace
    precision = precision_of(n.dtype for _, n in walk(scenario) if isinstance(n, Array) and not n.serial)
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
    result, after = Observation({RESULT: namespace[RESULT]}), Observation(state)
    flows = gradients(result.tensors, after.tensors)
    return RecordedCall(precision=precision, result=result.leaves, state=after.leaves, gradients=flows)


def run_scenario(scenario: Scenario, seconds: float) -> Replay:
    """Never raises: an error is part of the trial, and running out of time sets `effects.refused`."""
    start = time.process_time()
    script = scenario.written[0]
    with _namespace(script.uses_tmp_path) as namespace:
        trial = Replay(scenario, namespace)
        with confined(seconds) as trial.effects:
            namespace["capsys"] = _capsys(trial.effects)
            try:
                exec(_compiled("\n".join([*in_order(script.imports), *script.lines])), namespace)
                trial.reached_call = True
                trial.before = Observation({name: namespace[name] for name in script.variables}).leaves
                exec(_compiled(scenario.statement()), namespace)
            except (Exception, SystemExit) as error:
                trial.error = error
            trial.call = _observed(trial)
    trial.seconds = time.process_time() - start
    return trial


def passes(draft: Draft, seconds: float, seed: int = 1, dateless: bool = False) -> bool | None:
    """Whether a drafted test passes. None if it ran out of time or had a side effect.

    With `dateless` it is also None if the project's code reads the date. Watching for that is slow.
    """
    passed = False
    with _namespace("tmp_path" in draft.fixtures) as namespace, confined(seconds, seed) as effects:
        namespace["capsys"] = _capsys(effects)
        try:
            with without_the_date() if dateless else contextlib.nullcontext():
                exec(_compiled("\n".join([*in_order(draft.imports), *draft.lines])), namespace)
            passed = True
        except BaseException:  # pytest's own failure is no Exception
            passed = False
    return None if effects.refused else passed
