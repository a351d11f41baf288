"""Record the first calls of one function: each result, its gradients, and what else the call changed.

This runs beside the code under test. Calls reach the judge as attachments of the run, not through a file,
so the two may be on different machines. Once it has the calls that it wants, it ends the test or the run.
"""

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from headcheck.engine.child.attachments import attach
from headcheck.gate.explaining.calls import PRINTED, RESULT, RecordedCall
from headcheck.gate.explaining.differences import precision_of
from headcheck.gate.explaining.observations import Observation, brief, gradients

FIRST_CALLS, FIRST_CALLS_SECONDS = 20, 0.25  # so many are recorded, unless they take longer
FIRST_OF_A_TEST = 4
MAX_NUMBER_BYTES = 2**23  # for each run; later arrays are known by their digests alone
MAX_BYTES = 2**24  # for each run
MAX_GLOBAL_ITEMS = 100  # a larger container among the globals is not watched


class Quota(NamedTuple):
    """How many calls to record."""

    calls: list[int]  # for each test in turn
    seconds: float | None = None  # of CPU time for them all, beyond the first calls


class _Tally:
    """The calls recorded so far in this run."""

    def __init__(self) -> None:
        self.bytes = 0
        self.busy = False  # a call within a recorded one is part of that
        self._test: str | None = None
        self._counts: list[int] = []
        self._began = self._test_began = 0.0

    def admit(self, quota: Quota) -> bool:
        """Count a call. One that is not wanted ends its test, or the run if no later one is either."""
        test, now = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0], time.process_time()
        if test != self._test:
            self._test, self._test_began, self._began = test, now, self._began or now
            self._counts.append(0)
        index, count = len(self._counts) - 1, self._counts[-1]
        run_is_full = index >= len(quota.calls) or self.bytes > MAX_BYTES
        test_is_full = run_is_full or count >= quota.calls[index]
        if quota.seconds is not None and any(self._counts):
            grace = FIRST_CALLS_SECONDS if sum(self._counts) < FIRST_CALLS else 0
            run_is_full |= now - self._began > quota.seconds + grace
            share = (quota.seconds + grace) / len(quota.calls)
            test_is_full |= count >= FIRST_OF_A_TEST and now - self._test_began > share
        if not (run_is_full or test_is_full):
            self._counts[-1] += 1
            return True
        attach("")  # says that a call went unrecorded
        if test and threading.current_thread() is threading.main_thread():
            if run_is_full:
                pytest.exit("enough calls have been recorded")
            pytest.skip("enough of its calls have been recorded")
        return False


_tally = _Tally()


def _globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The small pieces of data that the function names in its module."""
    found = {}
    for name in function.__code__.co_names:
        value: Any = function.__globals__.get(name)
        is_small = type(value) in (list, dict, set) and len(value) <= MAX_GLOBAL_ITEMS
        if is_small or type(value) in (bool, int, float, str):
            found[name] = value
    return found


def _shown(name: str, arguments: dict[str, Any], defaults: dict[str, str]) -> str:
    words = []
    for parameter, value in arguments.items():
        if parameter not in defaults:
            words.append(brief(value))
        elif brief(value) != defaults[parameter]:
            words.append(f"{parameter}={brief(value)}")
    text = ", ".join(words)
    return f"{name}({text[:200]}...)" if len(text) > 200 else f"{name}({text})"


def _call(
    shown: str, given: dict[str, Observation], error: str, result: Observation, state: dict[str, Any]
) -> RecordedCall:
    before = {path: leaf for one in given.values() for path, leaf in one.leaves.items()}
    after = {path: leaf for name in state for path, leaf in Observation({name: state[name]}).leaves.items()}
    inputs = {path: tensor for one in given.values() for path, tensor in one.tensors.items()}
    return RecordedCall(
        shown,
        {name: one.digest() for name, one in given.items()},
        precision_of(leaf.dtype for leaf in before.values()),
        error,
        result.leaves,
        # What a call removed shows in the length of its container.
        {path: leaf for path, leaf in after.items() if path not in before or before[path][:5] != leaf[:5]},
        gradients(result.tensors, inputs),
        result.whole,
    )


def record(body: Callable[..., Any], name: str, defaults: dict[str, str], quota: Any, *values: Any) -> Any:
    """Call the body of the function `name` with its parameters' values, and attach the call to the run."""
    if _tally.busy or not _tally.admit(Quota(*quota)):
        return body(*values)
    _tally.busy = True
    arguments = dict(zip(body.__code__.co_varnames, values, strict=False))
    shown, printed = _shown(name, arguments, defaults), io.StringIO()
    given = {name: Observation({name: value}) for name, value in (_globals_of(body) | arguments).items()}
    returned, error = {}, ""
    try:
        with contextlib.ExitStack() as stack:
            if "print" in body.__code__.co_names:
                stack.callback(lambda: sys.stdout.write(printed.getvalue()))
                stack.enter_context(contextlib.redirect_stdout(printed))
            returned[RESULT] = body(*values)
        return returned[RESULT]
    except BaseException as raised:
        error = type(raised).__name__
        raise
    finally:
        state = _globals_of(body) | arguments
        if printed.getvalue():
            state[PRINTED] = printed.getvalue()
        call = _call(shown, given, error, Observation(returned), state)
        text = call.to_json(with_numbers=_tally.bytes < MAX_NUMBER_BYTES)
        _tally.bytes, _tally.busy = _tally.bytes + len(text), False
        attach(text)
