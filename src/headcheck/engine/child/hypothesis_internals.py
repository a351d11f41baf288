"""Every use that headcheck makes of Hypothesis's private names.

The reference and each mutant must get the same examples, so `patch` checks each name that this rests on.
"""

import dis
import random
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import hypothesis
import hypothesis.core
import hypothesis.strategies._internal.core as strategies
from hypothesis import HealthCheck, Phase, Verbosity, settings
from hypothesis.internal.conjecture import engine, providers

from headcheck.engine.child.internals import Internals

HYPOTHESIS = Internals("hypothesis")
SHRINK_SECONDS = 2  # shrinking only makes a counterexample easier to read, so it may be cut short
_phases = {Phase.explicit, Phase.generate, Phase.target}
# In a project's run: the seed of the tests that have none, and the generators that were made from it.
_unseeded = SimpleNamespace(is_patched=False, seed=0, given=[])


def patch(native: bool = False) -> None:
    """Make Hypothesis repeatable, and spare it the work that it does for a reader. Raises HarnessError.

    A `native` run keeps the project's deadlines, profile and seeds.
    """
    HYPOTHESIS.require(hypothesis.core, "global_force_seed", "get_random_for_wrapped_test", "time")
    # Hypothesis draws on constants in local source files, which would give each variant other examples.
    HYPOTHESIS.require(providers, "_local_constants")
    constants = vars(providers)["_local_constants"]
    HYPOTHESIS.replace(providers, "_get_local_constants", lambda: constants)
    HYPOTHESIS.replace(engine, "MAX_SHRINKING_SECONDS", SHRINK_SECONDS)
    _override_settings(native)
    if native:
        _seed_only_the_unseeded()

    HYPOTHESIS.speed_up(hypothesis.core, "format_exception", lambda *_: "")
    name = "is_first_param_referenced_in_function"
    HYPOTHESIS.speed_up(strategies, name, _uses_draw(vars(strategies).get(name)))
    # With libcst installed, each failure would be turned into a patch that adds an @example.
    sys.modules["hypothesis.extra._patching"] = None  # type: ignore[assignment]


def without_local_constants() -> AbstractContextManager[Any]:
    """For a while, keep Hypothesis from drawing on constants in the caller's source, or caching them."""
    from unittest import mock

    HYPOTHESIS.require(providers, "_local_constants", "_get_local_constants")
    return mock.patch.object(providers, "_get_local_constants", type(vars(providers)["_local_constants"]))


def seed(number: int, examples: int | None, shrink: bool) -> None:
    """Fix this run's examples, how many a test gets by default, and whether failures are shrunk."""
    if shrink:
        _phases.add(Phase.shrink)
    reseed(number)
    default = settings.get_profile("default").max_examples
    settings.register_profile("default", settings(max_examples=examples or default, phases=list(Phase)))
    settings.load_profile("default")


def reseed(number: int) -> None:
    """Give other examples from now on."""
    if _unseeded.is_patched:
        _unseeded.seed = number
    else:
        HYPOTHESIS.replace(hypothesis.core, "global_force_seed", number)


def has_drawn() -> bool:
    """Has a test with no seed of its own drawn an example, since the last call?"""
    given, _unseeded.given = _unseeded.given, []
    return any(generator.getstate() != random.Random(seed).getstate() for generator, seed in given)


def set_clock(clock: Callable[[], float]) -> None:
    """Have deadlines measured by this clock."""
    vars(hypothesis.core)["time"] = SimpleNamespace(**vars(time) | {"perf_counter": clock})


def _seed_only_the_unseeded() -> None:
    choose = hypothesis.core.get_random_for_wrapped_test

    def choose_seeded(test: Any, wrapped: Any) -> Any:
        generator = choose(test, wrapped)  # type: ignore[no-untyped-call]
        if wrapped._hypothesis_internal_use_generated_seed is not None:
            generator.seed(_unseeded.seed)
            _unseeded.given = [*_unseeded.given[-8:], (generator, _unseeded.seed)]
        return generator

    _unseeded.is_patched = True
    HYPOTHESIS.replace(hypothesis.core, "get_random_for_wrapped_test", choose_seeded)


def _override_settings(native: bool) -> None:
    """Whatever a suite asks for: no database, no shrinking and no explaining. A student's has no deadline."""
    construct = settings.__init__

    def construct_overridden(self: settings, parent: settings | None = None, **asked: Any) -> None:
        construct(self, parent, **asked)
        overrides: dict[str, Any] = {
            "database": None,
            "print_blob": False,
            "report_multiple_bugs": False,
            "verbosity": min(self.verbosity, Verbosity.normal, key=list(Verbosity).index),
            "phases": [phase for phase in self.phases if phase in _phases],
            "suppress_health_check": list({*self.suppress_health_check, HealthCheck.too_slow}),
        }
        if not native:
            overrides |= {"deadline": None, "derandomize": False}
        construct(self, parent, **asked | overrides)

    HYPOTHESIS.replace(settings, "__init__", construct_overridden)
    is_ci = native and settings.default is settings.get_profile("ci")
    for name in ("default", "ci"):
        settings.register_profile(name, settings.get_profile(name))
    settings.load_profile("ci" if is_ci else "default")


def _uses_draw(by_source: Any) -> Callable[[Any], Any]:
    """Answer from bytecode whether a composite strategy uses `draw`. Hypothesis would parse its source."""

    def by_bytecode(function: Any) -> Any:
        code = getattr(function, "__code__", None)
        if code and code.co_argcount and not hasattr(function, "__wrapped__"):
            steps = dis.get_instructions(code)
            loads = (step.argval for step in steps if step.opname.startswith("LOAD_FAST"))
            if code.co_varnames[0] in code.co_cellvars or code.co_varnames[0] in loads:
                return True
        return by_source(function)

    return by_bytecode
