"""Make a run's random numbers repeatable, and notice the tests that draw them."""

import itertools
import os
import random
import sys
import traceback
import zlib
from typing import Any


class Generators:
    """Python's, NumPy's and torch's global generators, seeded anew for each test.

    With `replace_entropy`, `os.urandom` is seeded too. Otherwise its draws are only noticed.
    """

    def __init__(self, seed: int, replace_entropy: bool) -> None:
        self._seed = seed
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
                self._urandom(0)  # the entropy is the system's own, but the draw is noted
                return urandom(size)

            vars(os)["urandom"] = vars(random)["_urandom"] = noticed

    def _urandom(self, size: int) -> bytes:
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), 6)
        callers = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
        # A fresh name for a temporary file decides no test.
        self._drawn |= not any(name == "tempfile" or name.startswith("headcheck.impl") for name in callers)
        return self._entropy.randbytes(size)

    def seed(self, salt: int, name: str) -> None:
        """Seed every generator from the run's seed, the plan's salt and a test's name."""
        number = zlib.crc32(f"{self._seed} {salt} {name}".encode(errors="replace"))
        random.seed(number)
        self._entropy.seed(number + 1)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(number)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(number)

    def mark(self) -> None:
        """Start looking out for draws."""
        self._state, self._drawn = random.getstate(), False

    def drawn_since_mark(self) -> bool:
        """Has Python's generator, or the system's entropy, been drawn on since the mark?"""
        return self._drawn or self._state != random.getstate()
