"""Record each call of one function: its result, the gradients of that, and what it did to its arguments.

This runs beside the code under test. Calls reach the judge as attachments of the run, not through a file,
so the two may be on different machines.
"""

import base64
import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from headcheck.engine.child.attachments import attach
from headcheck.gate.explaining.differences import precision_of
from headcheck.gate.explaining.observations import Leaf, Leaves, Observation, brief, gradients, signature

MAX_CALLS = 2000  # for each test
MAX_NUMBER_BYTES = 2**23  # for each run; later arrays are known by their digests alone
MAX_BYTES = 2**24  # for each run; later calls are not recorded
RESULT = "result"


@dataclass(frozen=True)
class Call:
    """What one call was given, and what came of it."""

    shown: str  # the call in a few words
    given: str  # a digest of the arguments
    precision: str = "float64"  # the coarsest among the arguments
    error: str = ""  # the class of what it raised
    result: Leaves = field(default_factory=dict)
    changed: Leaves = field(default_factory=dict)  # the parts of the arguments that it changed
    gradients: Mapping[tuple[str, str], Leaf] = field(default_factory=dict)  # by output and input
    whole: bool = True  # nothing of the result was out of sight, and no later call went unrecorded

    def to_json(self, with_numbers: bool = True) -> str:
        def rows(leaves: Mapping[Any, Leaf]) -> list[Any]:
            return [
                [key, *leaf[:5], base64.b64encode(leaf.numbers or b"").decode() if kept else None]
                for key, leaf in leaves.items()
                for kept in [leaf.numbers is not None and (with_numbers or len(leaf.numbers) <= 128)]
            ]

        parts = {name: rows(getattr(self, name)) for name in ("result", "changed", "gradients")}
        return json.dumps(vars(self) | parts)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        for name in ("result", "changed", "gradients"):
            fields[name] = {
                (tuple(key) if isinstance(key, list) else key): Leaf(
                    form, kind, words, dtype, tuple(shape), None if data is None else base64.b64decode(data)
                )
                for key, form, kind, words, dtype, shape, data in fields[name]
            }
        return cls(**fields)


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
                attach(Call("", "", whole=False).to_json())

        try:
            result = function(*arguments, **named)
        except BaseException as error:
            report(None, type(error).__name__)
            raise
        report(result, "")
        return result

    return recorded
