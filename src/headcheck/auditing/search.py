"""Search with Hypothesis for the smallest input that shows a fault, within a budget of model runs."""

import contextlib
from collections.abc import Callable, Iterable
from random import Random
from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample, Unsatisfiable

from headcheck.auditing.findings import Evidence, Skip
from headcheck.engine.child.hypothesis_internals import without_local_constants

T = TypeVar("T")
SHRINKS = 25


def _size(evidence: Evidence) -> tuple[int, int]:
    mask = evidence.arguments.get("batch", evidence.arguments).get("mask") or [[]]
    return len(mask) * len(mask[0]), len(repr(evidence.arguments))


def smallest(
    strategy: st.SearchStrategy[T],
    test: Callable[[T], Evidence | None],
    examples: int,
    seed: int,
    corners: Iterable[T] = (),
) -> Evidence | None:
    """The smallest input that `test` finds wrong. It gives None for an input that the model does not take."""
    seen: dict[str, Evidence | None] = {}
    wrong: list[Evidence] = []
    errors: list[Exception] = []
    spent = 0

    def fails(value: T) -> bool:
        nonlocal spent
        if (key := repr(value)) not in seen:
            if errors or spent >= SHRINKS:
                return False
            spent += bool(wrong)
            try:
                seen[key] = found = test(value)
            except Exception as error:  # Hypothesis would shrink it, at the price of many runs
                errors.append(error)
                return False
            if found and found.wrong:
                wrong.append(found)
        return bool((found := seen[key]) and found.wrong)

    options = settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    with contextlib.suppress(NoSuchExample, Unsatisfiable), without_local_constants():
        find(strategy, fails, settings=options, random=Random(seed))
    if not wrong:
        any(map(fails, corners))
    if wrong:
        return min(wrong, key=_size)
    if errors:
        raise errors[0]
    if not any(seen.values()):
        raise Skip("the model takes none of the inputs that were tried")
    return None
