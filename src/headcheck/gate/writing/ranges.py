"""What the recorded calls suggest that each parameter is meant to take."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from headcheck.gate.writing.values import (
    FRACTION,
    Array,
    CallArguments,
    Number,
    Scenario,
    Value,
    arguments_in,
)

GROWTH = 10  # a number stays under this many times the largest recorded


def _numbers_in(value: Value) -> Iterator[Number | Array]:
    """Those of one argument, without those that an object within it was made from."""
    if isinstance(value, Number | Array):
        yield value
    for part in value.parts:
        if not isinstance(part, CallArguments):
            yield from _numbers_in(part)


def _elements(node: Number | Array) -> Collection[float]:
    return [node.value] if isinstance(node, Number) else node.elements or node.bounds


def _is_normalised(node: Number | Array, power: int) -> bool:
    """Whether the elements along the last axis, or their squares, add up to 1."""
    if not (isinstance(node, Array) and node.is_floating and node.elements) or node.shape[-1:] <= (1,):
        return False
    rows = (node.elements[at : at + node.shape[-1]] for at in range(0, len(node.elements), node.shape[-1]))
    return all(abs(sum(element**power for element in row) - 1) < 1e-4 for row in rows)


def _ties(scenario: Scenario) -> dict[tuple[str, str], set[int]]:
    """For each integer and each array, by their names, the axes of that length, as with a layer's width."""
    given = [(parameter.name, part) for _, parameter, part in arguments_in(scenario)]
    return {
        (size_name, name): {axis for axis, size in enumerate(reversed(array.shape)) if size == number.value}
        for size_name, number in given
        for name, array in given
        if isinstance(number, Number) and type(number.value) is int and isinstance(array, Array)
    }


@dataclass(frozen=True)
class _Range:
    low: float
    high: float
    whole: bool  # only integers were seen
    ranks: set[int]  # of the arrays
    normalised: tuple[int, ...]  # the powers for which `_is_normalised` held of all
    name: str = ""  # of the parameter

    def allows(self, number: float, growth: float) -> bool:
        low, high = self.low, self.high
        if self.ranks and "mask" in self.name and {low, high} <= {0, 1}:
            return number in (0, 1)
        if self.whole and number % 1:
            return False
        if low <= number <= high or (isinstance(number, bool) and not self.ranks):
            return True
        if not abs(number) < growth * max(-low, high, 1) or 0 < number < low / growth**6:
            return False
        if self.ranks and (low, high) in ((0, 0), (1, 1)):  # all ones or zeros, which say nothing
            return True
        if low >= 0 and high <= 1 and not self.whole and (low < 1 or FRACTION.search(self.name)):
            return 0 < number < (0.01 if 0 < high < 1e-5 else 1)  # an epsilon stays small
        if low >= 0:
            return number >= 1 if low > 1 and not self.ranks else number > 0  # a count stays one
        return number < 0 or high >= 0 or self.whole


class Ranges:
    """By the parameter's name, from the recorded arguments and the defaults."""

    def __init__(self, scenarios: Iterable[Scenario]) -> None:
        self.recorded: dict[str, dict[Value, None]] = defaultdict(dict)
        self._ties: dict[tuple[str, str], set[int]] = {}
        for scenario in scenarios:
            for names, axes in _ties(scenario).items():
                self._ties[names] = axes & self._ties.get(names, axes)
            for _, parameter, part in arguments_in(scenario):
                self.recorded[parameter.name] |= dict.fromkeys(filter(None, [part, parameter.default]))
        self._ranges = {}
        for name, values in self.recorded.items():
            nodes = [node for value in values for node in _numbers_in(value)]
            if seen := [number for node in nodes for number in _elements(node) if math.isfinite(number)]:
                self._ranges[name] = _Range(
                    min(seen),
                    max(seen),
                    not any(isinstance(number, float) for number in seen),
                    {len(node.shape) for node in nodes if isinstance(node, Array)},
                    tuple(power for power in (1, 2) if all(_is_normalised(node, power) for node in nodes)),
                    name,
                )

    def excludes(
        self, scenario: Scenario, boundaries: Collection[tuple[float, str]], wide: bool = False
    ) -> bool:
        """Whether an argument is out of range. If that is `wide`, it takes in zero and what is huge.

        A boundary is in range. Zero or less switches much off, so it is only for what its comparison names.
        """

        def fits(node: Number | Array, name: str) -> bool:
            known = self._ranges.get(name, _Range(1, 1, False, set(), ()))  # or no test gives this option
            if isinstance(node, Array) and known.ranks and len(node.shape) not in known.ranks:
                return False
            bounds = [bound for bound, source in boundaries if bound > 0 or name.rstrip("s") in source]
            bounds, growth = ([0.0], math.inf) if wide else (bounds, GROWTH)
            allowed = all(number in bounds or known.allows(number, growth) for number in _elements(node))
            return allowed and all(_is_normalised(node, power) for power in known.normalised)

        ties = [(self._ties.get(names), axes) for names, axes in _ties(scenario).items()]
        if any(known and known.isdisjoint(axes) for known, axes in ties):
            return True
        return not all(
            fits(node, parameter.name)
            for _, parameter, part in arguments_in(scenario)
            if part not in self.recorded[parameter.name]
            for node in _numbers_in(part)
        )
