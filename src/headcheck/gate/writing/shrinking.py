"""Make a scenario smaller and its numbers rounder, for as long as it still shows what it was chosen for.

Hypothesis can only undo its own changes. The bulk of a scenario is what was recorded, so that is shrunk here.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from headcheck.gate.writing.scenario import Scenario
from headcheck.gate.writing.values import DEFAULT, Arguments, Array, Collection, Instance, Number, walk
from headcheck.gate.writing.variations import (
    SPELLED_OUT,
    arrays_in,
    is_numeric,
    resize,
    with_dtype,
    with_elements,
    with_new_elements,
)

MAX_TRIES = 150


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def _smaller_shapes(scenario: Scenario) -> Iterator[Scenario]:
    sizes = sorted({size for _, array in arrays_in(scenario) for size in array.shape}, reverse=True)
    for size in sizes:
        for new in dict.fromkeys(new for new in (2, 3, 4, size // 2) if 1 < new < size):
            cut = resize(scenario, size, new)
            yield from (cut, resize(scenario, size, new, numbers=True), resize(scenario, size, new, axis=0))
            yield with_new_elements(cut, 0)  # what mattered, such as the padding, may have been cut off
    if sum(math.prod(array.shape) for _, array in arrays_in(scenario)) > 24:
        yield from (resize(scenario, size, 1, axis=0) for size in sizes if size > 1)


def _fewer_parts(scenario: Scenario) -> Iterator[Scenario]:
    for address, node in walk(scenario):
        parts = node.parts
        if isinstance(node, Instance) and len(parts) > 1:
            yield scenario.replaced(address, node.holding(parts[:1]))
            for n in range(1, len(parts)):
                yield scenario.replaced(address, node.holding(parts[:n] + parts[n + 1 :]))
        elif isinstance(node, Collection) and len(parts) > 3 and is_numeric(node):
            half = len(parts) // 2
            for kept in (parts[:3], parts[:half], parts[half:], parts[1:], parts[:-1]):
                yield scenario.replaced(address, node.holding(kept))
        elif isinstance(node, Arguments):
            for n, parameter in enumerate(node.parameters):
                if parameter.default and parameter.default != DEFAULT and isinstance(parts[n], Number):
                    yield scenario.replaced((*address, n), parameter.default)


def _rounder_numbers(scenario: Scenario) -> Iterator[Scenario]:
    yield from (with_dtype(scenario, dtype) for dtype in ("float32", "float64"))  # the default is shortest
    for address, node in walk(scenario):
        if isinstance(node, Number) and len(repr(node.value)) > 6:
            yield from (scenario.replaced(address, Number(_rounded(node.value, n))) for n in (1, 2, 4))
        elif isinstance(node, Array):
            if node.requires_grad:
                yield scenario.replaced(address, replace(node, requires_grad=False))
            if node.is_floating and node.elements:
                yield scenario.replaced(
                    address, with_elements(node, [round(v, 1) + 0.0 for v in node.elements])
                )
                for n in (1, 2, 4):
                    yield scenario.replaced(
                        address, with_elements(node, [_rounded(v, n) for v in node.elements])
                    )
    yield with_new_elements(scenario, 0)
    for address, array in arrays_in(scenario):
        if array.elements and len(array.elements) > SPELLED_OUT and math.isfinite(sum(array.elements)):
            bounds = _rounded(min(array.elements), 1), _rounded(max(array.elements), 1)
            yield scenario.replaced(address, replace(array, elements=None, bounds=bounds))


def _size(scenario: Scenario) -> int:
    return len(scenario.text)


def shrink(scenario: Scenario, holds: Callable[[Scenario], bool]) -> Scenario:
    """The shortest scenario found for which `holds` is true, within MAX_TRIES calls of it."""
    tried = {scenario.text}

    def is_better(other: Scenario) -> bool:
        # Spelling out a random array lengthens the text, and still makes a better test.
        spelled_out = _random_elements(other) < _random_elements(scenario) and other.text not in tried
        if (
            len(tried) > MAX_TRIES
            or other.text in tried
            or not (_size(other) < _size(scenario) or spelled_out)
        ):
            return False
        tried.add(other.text)
        return holds(other)

    for simplify in (_fewer_parts, _smaller_shapes, _rounder_numbers, _smaller_shapes, _fewer_parts):
        while better := next(filter(is_better, simplify(scenario)), None):
            scenario = better
    return scenario


def _random_elements(scenario: Scenario) -> int:
    return sum(math.prod(array.shape) for _, array in arrays_in(scenario) if array.elements is None)
