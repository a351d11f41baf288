"""Make a run's random numbers repeatable, and notice the tests that draw them."""

import functools
import itertools
import os
import pickle
import random
import sys
import traceback
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from headcheck.engine.child import hypothesis_internals
from headcheck.support.imports import after_import

# The modules that have a global generator, with their functions that get and set its state.
_GLOBAL = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}


def state_of(generator: Any) -> int | None:
    """A digest of the state of one of Python's, NumPy's or torch's generators. None for anything else."""
    numpy, torch, kind = sys.modules.get("numpy.random"), sys.modules.get("torch"), type(generator)
    if generator is random or kind is random.Random:
        return hash(generator.getstate()[1])
    if numpy and (generator is numpy or kind is numpy.RandomState):
        _, key, position, *_ = generator.get_state()
        return zlib.crc32(key.tobytes(), position)
    if numpy and kind is numpy.Generator:
        return zlib.crc32(pickle.dumps(generator.bit_generator.state))
    if torch and (generator is torch or kind is getattr(torch, "Generator", None)):
        state = (torch.default_generator if generator is torch else generator).get_state()
        return hash(tuple(state.view(torch.int32).tolist()))
    return None


class Generators:
    """Python's, NumPy's and torch's global generators, seeded anew for each test.

    In a project's run, one that the suite has seeded is left to the suite from then on, and draws on the
    system's entropy are only noticed. In other runs `os.urandom` is seeded too.
    """

    def __init__(self, seed: int, native: bool, top: str) -> None:
        self._seed, self._native, self._top = seed, native, top
        self._number = 0
        self._entropy, self._drew_entropy = random.Random(0), False
        self._modules: dict[str, Any] = {}  # of `_GLOBAL`, those that have been imported
        self._theirs: set[str] = set()  # those that the suite has seeded
        self._marked: dict[str, int | None] = {}
        if native:
            self._notice_entropy()
            for name in _GLOBAL:
                after_import(name, self._adopt)
        else:
            self._replace_entropy()

    def _replace_entropy(self) -> None:
        seed_generator = random.Random.seed

        def seed_without_entropy(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed_generator(generator, self._urandom(16) if a is None else a, version)

        random.Random.seed = seed_without_entropy  # type: ignore[method-assign, assignment]
        vars(os)["urandom"] = vars(random)["_urandom"] = self._urandom

    def _notice_entropy(self) -> None:
        urandom = os.urandom

        def noticed(size: int, /) -> bytes:
            self._urandom(0)  # the entropy is the system's own, but the draw is noted
            return urandom(size)

        vars(os)["urandom"] = vars(random)["_urandom"] = noticed

    def _urandom(self, size: int) -> bytes:
        frames = [frame for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 12)]
        callers = [str(frame.f_globals.get("__name__")) for frame in frames[:6]]
        importing = next((f.f_code.co_filename for f in frames if f.f_code.co_name == "<module>"), self._top)
        # A fresh name for a temporary file decides no test, and nor does a library that seeds itself.
        is_harmless = any(name == "tempfile" or name.startswith("headcheck.impl") for name in callers)
        self._drew_entropy |= not is_harmless and (importing.startswith(self._top) or not self._native)
        return self._entropy.randbytes(size)

    def _adopt(self, module: ModuleType) -> None:
        """Seed a generator that has just been imported, and look out for the suite's seeding of it."""
        name = module.__name__
        if name == "torch" and not hasattr(module, "default_generator"):
            return
        self._modules[name] = module
        self._seed_one(name)
        self._marked[name] = state_of(module)
        if name == "torch":  # which tells its seed
            return
        original = module.seed

        @functools.wraps(original)
        def seed(*arguments: Any, **named: Any) -> Any:
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            is_fixed = any(value is not None for value in (*arguments, *named.values()))
            if is_fixed and not caller.startswith(("hypothesis.", "headcheck.engine.")):
                self._theirs.add(name)
            return original(*arguments, **named)

        vars(module)["seed"] = seed

    def _seed_one(self, name: str) -> None:
        if name == "torch":
            self._modules[name].default_generator.manual_seed(self._number)
        else:
            self._modules[name].seed(self._number)

    def _look_for_seeding(self) -> None:
        if self._native and (torch := self._modules.get("torch")) and torch.initial_seed() != self._number:
            self._theirs.add("torch")

    def seed(self, salt: int, name: str) -> None:
        """Seed the generators from the run's seed, the plan's salt and a test's name."""
        self._look_for_seeding()
        self._number = zlib.crc32(f"{self._seed} {salt} {name}".encode(errors="replace"))
        self._entropy.seed(self._number + 1)
        if not self._native:
            self._modules["random"] = random
            if numpy := sys.modules.get("numpy"):
                self._modules["numpy.random"] = numpy.random
            if torch := sys.modules.get("torch"):
                self._modules["torch"] = torch
        for generator in self._modules.keys() - self._theirs:
            self._seed_one(generator)

    def save(self) -> Callable[[], None]:
        """A function that puts every seed and generator back as it is now."""
        number, theirs = self._number, set(self._theirs)
        states = {name: getattr(module, _GLOBAL[name][0])() for name, module in self._modules.items()}

        def restore() -> None:
            self._number, self._theirs = number, set(theirs)
            hypothesis_internals.reseed(self._seed)
            for name, state in states.items():
                getattr(self._modules[name], _GLOBAL[name][1])(state)

        return restore

    def mark(self) -> None:
        """Start looking out for draws."""
        self._marked = {name: state_of(module) for name, module in self._modules.items()}
        self._drew_entropy = False
        hypothesis_internals.has_drawn()

    def _changed(self, names: set[str]) -> dict[str, int | None]:
        states = {name: state_of(self._modules[name]) for name in names}
        return {name: state for name, state in states.items() if state != self._marked.get(name)}

    def unseeded_draws(self) -> set[str]:
        """What has been drawn on since the mark that the suite has not seeded: a module's name, or "os"."""
        self._look_for_seeding()
        found = set(self._changed(self._modules.keys() - self._theirs))
        others = {"os": self._drew_entropy, "hypothesis": hypothesis_internals.has_drawn()}
        return found | {name for name, has_drawn in others.items() if has_drawn}

    def seeded_states(self) -> set[str]:
        """The state of each generator that the suite has seeded, and that has changed since the mark."""
        self._look_for_seeding()
        return {f"{name} {state}" for name, state in self._changed(self._theirs).items()}
