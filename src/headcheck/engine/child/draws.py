"""Notice what a test's result may owe to chance, or to the tests before it."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from headcheck.engine.child import hypothesis_internals
from headcheck.engine.child.seeding import Generators, state_of
from headcheck.engine.model import Trait

FIRST_REDRAW = 1000  # the salt of the first, and Hypothesis's seed
MAX_COMPARED = 100  # items of a list, dict or set


def _summary(value: Any) -> object:
    """What changes when a variable is rebound, or its container is changed."""
    if type(value) not in (list, set, dict):
        return id(value)
    items = value.values() if type(value) is dict else value
    return list(map(id, items)) if len(value) <= MAX_COMPARED else len(value)


class SharedState:
    """The variables of the test modules, and the random generators that the project's modules hold."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._generators: dict[int, Any] = {}
        self._conftests: list[dict[str, Any]] = []
        self._before: dict[object, object] = {}
        self._changed: set[object] = set()

    def find(self) -> None:
        """Look through the project's modules, once they are imported."""
        for scope in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
            if isinstance(file := scope.get("__file__"), str) and file.startswith(self._top):
                if file.endswith("conftest.py"):
                    self._conftests.append(scope)
                self._hold_all(scope)

    def _hold_all(self, scope: dict[str, Any]) -> None:
        for value in list(scope.values()):
            self.hold(value)
            if issubclass(type(value), type) and value.__module__ == scope.get("__name__"):
                for attribute in list(vars(value).values()):
                    self.hold(attribute)

    def hold(self, value: Any) -> None:
        """Watch a value that outlasts a test, if it is a generator."""
        if type(value) is not type(sys) and state_of(value) is not None:
            self._generators[id(value)] = value

    def _states(self, module: object) -> Iterator[tuple[object, object]]:
        for scope in (getattr(module, "__dict__", {}), *self._conftests):
            yield scope.get("__file__"), [_summary(v) for name, v in list(scope.items()) if name[:2] != "__"]
        yield from ((key, state_of(generator)) for key, generator in self._generators.items())

    def before_test(self, module: object) -> None:
        self._before = dict(self._states(module))

    def after_test(self, module: object) -> tuple[bool, bool]:
        """Could the test see an earlier one's change, and did it draw on a shared generator?"""
        self._hold_all(getattr(module, "__dict__", {}))  # a class's set-up may have made one
        after = dict(self._states(module))
        changed = {key for key, state in after.items() if state != self._before.get(key)}
        drawn = changed & self._generators.keys()
        leans = not self._changed.isdisjoint((after.keys() - self._generators.keys()) | drawn)
        self._changed |= changed
        return leans, bool(drawn)


@dataclass
class Drawn:
    """What one test drew."""

    traits: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)  # see Outcome.draws
    is_unseeded: bool = False


class Draws:
    """Seeds each file's import and each test, and tells what they drew. Only a survey has `shared`."""

    def __init__(self, generators: Generators, shared: SharedState | None, native: bool) -> None:
        self._generators, self._shared, self._native = generators, shared, native
        self._states: dict[Path, set[str]] = {}  # after the import of each file
        self._unseeded: set[Path | None] = set()  # the files whose import drew so; None is a conftest

    def before_file(self, salt: int) -> None:
        if self._shared and self._generators.unseeded_draws():
            self._unseeded.add(None)
        self._generators.seed(salt, "")
        if self._native:
            self._generators.mark()

    def after_file(self, path: Path) -> None:
        if self._native:
            self._states[path] = self._generators.seeded_states()
        if self._shared:
            if self._generators.unseeded_draws():
                self._unseeded.add(path)
            self._generators.mark()

    def after_collection(self) -> None:
        if self._shared:
            self._shared.find()

    def share(self, value: object) -> None:
        """Take in the value of a fixture that outlasts a test."""
        if self._shared:
            self._shared.hold(value)

    def before_test(self, item: pytest.Item, salt: int, test: str, watched: bool) -> None:
        self._generators.seed(salt, test.partition("::")[2])
        if watched:
            self._generators.mark()
        if self._shared:
            self._shared.before_test(getattr(item, "module", None))

    def after_test(self, item: pytest.Item) -> Drawn:
        """For a test that was watched."""
        unseeded = self._generators.unseeded_draws()
        if hasattr(getattr(item, "obj", None), "hypothesis"):  # it uses the generators for its own ends
            unseeded &= {"hypothesis"}
        leans, is_shared = (
            self._shared.after_test(getattr(item, "module", None)) if self._shared else (False, False)
        )
        traits = {
            Trait.RANDOM: bool(unseeded & {"random", "os"}),
            Trait.DRAWN_EARLY: is_shared or bool(self._unseeded & {None, item.path}),
            Trait.LEANS: leans,
        }
        states = self._generators.seeded_states() | self._states.get(item.path, set())
        return Drawn([trait for trait, holds in traits.items() if holds], sorted(states), bool(unseeded))

    def redraw(self, count: int, test: str) -> None:
        """Have the next run of a test draw other numbers."""
        self._generators.seed(FIRST_REDRAW + count, test)
        hypothesis_internals.reseed(FIRST_REDRAW + count)
