"""Record each call of one function: its result, the gradients of that, and what it did to its arguments.

This runs beside the code under test. Calls reach the judge as attachments of the run, not through a file,
so the two may be on different machines.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from headcheck.engine.child.attachments import attach
from headcheck.gate.explaining.calls import RESULT, Call
from headcheck.gate.explaining.differences import precision_of
from headcheck.gate.explaining.observations import Leaves, Observation, brief, gradients, signature

MAX_CALLS = 2000  # for each test
MAX_NUMBER_BYTES = 2**23  # for each run; later arrays are known by their digests alone
MAX_BYTES = 2**24  # for each run; later calls are not recorded


def _by_name(
    function: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    try:
        return dict(signature(function).bind(*arguments, **named).arguments)
    except (TypeError, ValueError):  # the call itself is about to say so
        return {"arguments": arguments, **named}


def changed_leaves(before: Leaves, after: Leaves) -> Leaves:
    """The leaves that a call changed. What it removed shows in the length of its container."""
    return {path: leaf for path, leaf in after.items() if path not in before or before[path][:5] != leaf[:5]}


_calls: Counter[str] = Counter()  # by test
_bytes_sent = 0


def record(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that attaches a `Call` to the run each time that the function returns or raises."""

    @functools.wraps(function)
    def recorded(*arguments: Any, **named: Any) -> Any:
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        _calls[test] += 1
        if _calls[test] > MAX_CALLS or _bytes_sent > MAX_BYTES:
            return function(*arguments, **named)
        last = _calls[test] == MAX_CALLS
        values = _by_name(function, arguments, named)
        before = Observation(values)
        words = [*map(brief, arguments), *(f"{name}={brief(value)}" for name, value in named.items())]

        def report(result: object, error: str) -> None:
            global _bytes_sent
            outcome = Observation({} if error else {RESULT: result})
            call = Call(
                f"{function.__name__}({', '.join(words)[:200]})",
                before.digest(),
                precision_of(leaf.dtype for leaf in before.leaves.values()),
                error,
                outcome.leaves,
                changed_leaves(before.leaves, Observation(values).leaves),
                gradients(outcome.tensors, before.tensors),
                outcome.whole and not last,
            )
            text = call.to_json(with_numbers=_bytes_sent < MAX_NUMBER_BYTES)
            _bytes_sent += len(text)
            attach(text)
            if _bytes_sent > MAX_BYTES:
                attach(Call(whole=False).to_json())

        try:
            result = function(*arguments, **named)
        except BaseException as error:
            report(None, type(error).__name__)
            raise
        report(result, "")
        return result

    return recorded
