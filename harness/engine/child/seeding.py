"""Make a run repeatable: Hypothesis, the global generators, and the system's entropy."""

import itertools
import os
import random
import sys
import traceback
import zlib
from typing import Any

import hypothesis
import hypothesis.core
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import engine, providers

# Shrinking only makes a counterexample easier to read, so it may be cut short.
SHRINK_SECONDS = 2
_phases = {Phase.explicit, Phase.generate, Phase.target}


def tame_hypothesis() -> None:
    """Whatever a suite asks for: no database, no deadline, no shrinking and no explaining."""
    construct = settings.__init__

    def construct_tamed(self: settings, parent: settings | None = None, **asked: Any) -> None:
        construct(self, parent, **asked)
        tamed: dict[str, Any] = {
            "database": None,
            "deadline": None,
            "derandomize": False,
            "print_blob": False,
            "report_multiple_bugs": False,
            "verbosity": min(
                self.verbosity, hypothesis.Verbosity.normal, key=list(hypothesis.Verbosity).index
            ),
            "phases": [phase for phase in self.phases if phase in _phases],
            "suppress_health_check": list({*self.suppress_health_check, HealthCheck.too_slow}),
        }
        construct(self, parent, **asked | tamed)

    settings.__init__ = construct_tamed  # type: ignore[method-assign]
    for name in ("default", "ci"):
        settings.register_profile(name, settings.get_profile(name))
    settings.load_profile("default")
    vars(engine)["MAX_SHRINKING_SECONDS"] = SHRINK_SECONDS
    # Hypothesis draws on constants in local source files, which would give each variant other examples.
    if (constants := vars(providers).get("_local_constants")) is not None:
        vars(providers)["_get_local_constants"] = lambda: constants


def seed_hypothesis(seed: int, examples: int | None, shrink: bool) -> None:
    if shrink:
        _phases.add(Phase.shrink)
    vars(hypothesis.core)["global_force_seed"] = seed
    default = settings.get_profile("default").max_examples
    settings.register_profile("default", settings(max_examples=examples or default, phases=list(Phase)))
    settings.load_profile("default")


class Dice:
    """The global generators, seeded anew for each test from its name."""

    def __init__(self, seed: int, salt: int, replace_entropy: bool) -> None:
        self._prefix = f"{seed} {salt} "
        self._entropy = random.Random(0)
        self._state: object = None
        self._drawn = False
        if replace_entropy:
            seed_generator = random.Random.seed

            def seed_without_entropy(generator: random.Random, a: Any = None, version: int = 2) -> None:
                seed_generator(generator, self._urandom(16) if a is None else a, version)

            random.Random.seed = seed_without_entropy  # type: ignore[method-assign, assignment]
            vars(os)["urandom"] = vars(random)["_urandom"] = self._urandom
        else:
            urandom = os.urandom

            def noticed(size: int, /) -> bytes:
                self._urandom(0)  # the entropy is the system's own, but `rolled` learns of the draw
                return urandom(size)

            vars(os)["urandom"] = vars(random)["_urandom"] = noticed

    def _urandom(self, size: int) -> bytes:
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), 6)
        callers = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
        # A fresh name for a temporary file decides no test.
        self._drawn |= not any(name == "tempfile" or name.startswith("headcheck.impl") for name in callers)
        return self._entropy.randbytes(size)

    def seed(self, name: str) -> None:
        number = zlib.crc32((self._prefix + name).encode(errors="replace"))
        random.seed(number)
        self._entropy.seed(number + 1)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(number)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(number)

    def mark(self) -> None:
        self._state, self._drawn = random.getstate(), False

    def rolled(self) -> bool:
        """Has Python's generator, or the system's entropy, been drawn on since the mark?"""
        return self._drawn or self._state != random.getstate()
