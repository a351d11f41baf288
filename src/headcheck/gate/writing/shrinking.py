"""Make a scenario smaller and its numbers rounder, for as long as it still shows what it was chosen for."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from headcheck.gate.writing.values import (
    Array,
    Collection,
    Instance,
    Number,
    Scenario,
    Step,
    Value,
    arguments_in,
    arrays_in,
    walk,
)
from headcheck.gate.writing.variations import is_numeric, resize, with_dtype, with_elements, with_new_elements

MAX_SPELLED_OUT = 12  # elements: for more, an even spread is tried
MAX_TRIES = 250


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def _smaller_shapes(scenario: Scenario) -> Iterator[Scenario]:
    sizes = sorted({size for array in arrays_in(scenario) for size in array.shape}, reverse=True)
    for size in sizes:
        for new in dict.fromkeys(new for new in (2, 3, 4, 6, 8, size // 2) if 1 < new < size):
            cut = resize(scenario, size, new)
            yield from (cut, resize(scenario, size, new, numbers=True), resize(scenario, size, new, axis=0))
            # What mattered, such as the padding, may have been cut off.
            yield from (with_new_elements(cut, seed) for seed in range(3))
    for shape in [array.shape for array in arrays_in(scenario) if math.prod(array.shape) > 8]:
        yield from (resize(scenario, size, 1, axis) for axis, size in enumerate(shape))


def _fewer_parts(scenario: Scenario, bare: bool) -> Iterator[Scenario]:
    for address, node in walk(scenario):
        parts = node.parts
        if isinstance(node, Instance):
            for dropped in (range(len(parts)), range(len(parts) // 2), *([n] for n in range(len(parts)))):
                yield scenario.replaced(address, node.without(dropped, essential_too=bare))
        elif isinstance(node, Step) and node.times > 1:
            yield from (scenario.replaced(address, replace(node, times=n)) for n in (1, 2, node.times // 2))
        elif isinstance(node, Collection) and is_numeric(node):
            half, least = len(parts) // 2, 3 if all(isinstance(part, Number) for part in parts) else 1
            for kept in (parts[:least], parts[:half], parts[half:], parts[1:], parts[:-1]):
                if len(kept) >= least:
                    yield scenario.replaced(address, node.holding(kept))
    for address, parameter, _ in arguments_in(scenario):
        if parameter.default and parameter.passing != "position":
            yield scenario.replaced(address, parameter.default)


def _plainer(node: Value) -> Iterator[Value]:
    if isinstance(node, Number) and len(repr(node.value)) > 6:
        yield from (Number(_rounded(node.value, digits)) for digits in (1, 2, 4))
    elif isinstance(node, Number) and type(node.value) is int and node.value >= 10:
        yield from map(Number, (2, 4, 8))
    elif isinstance(node, Array):
        elements = node.elements or ()
        if node.requires_grad and not node.serial:
            yield replace(node, requires_grad=False)
        if len(elements) > MAX_SPELLED_OUT and math.isfinite(sum(elements)):
            yield replace(
                node, elements=None, bounds=(_rounded(min(elements), 1), _rounded(max(elements), 1))
            )
        if node.is_floating and elements:
            yield with_elements(node, [round(element, 1) + 0.0 for element in elements])
            yield from (with_elements(node, [_rounded(one, n) for one in elements]) for n in (1, 2, 4))


def _rounder_numbers(scenario: Scenario) -> Iterator[Scenario]:
    yield from (with_dtype(scenario, dtype) for dtype in ("float32", "float64"))  # the default is shortest
    for address, node in reversed(list(walk(scenario))):  # so the first argument keeps its gradient
        yield from (scenario.replaced(address, other) for other in _plainer(node))
    yield with_new_elements(scenario, 0)


def _size(scenario: Scenario) -> tuple[int, bool, int]:
    """Fewer elements make a better test even if the text is longer, as when a spread is spelled out."""
    elements = sum(math.prod(array.shape) for array in arrays_in(scenario))
    return elements, "float16" in scenario.text, len(scenario.text)


def shrink(
    scenario: Scenario, recorded: Scenario, holds: Callable[[Scenario], bool], bare: bool = False
) -> Scenario:
    """The shortest scenario found for which `holds` is true, within MAX_TRIES calls of it.

    First each number that need not differ from the `recorded` one goes back to that. It is `bare` if no
    weight's value matters to the test.
    """
    tried, nodes = {scenario.text}, dict(walk(scenario))
    for address, node in walk(recorded):
        varied = isinstance(node, Number) and isinstance(nodes.get(address), Number)
        if varied and nodes[address] != node and holds(restored := scenario.replaced(address, node)):
            scenario = restored

    def is_better(other: Scenario) -> bool:
        if len(tried) > MAX_TRIES or other.text in tried or _size(other) >= _size(scenario):
            return False
        tried.add(other.text)
        return holds(other)

    fewer_parts = functools.partial(_fewer_parts, bare=bare)
    for simplify in (fewer_parts, _smaller_shapes, _rounder_numbers, _smaller_shapes, fewer_parts):
        while better := next(filter(is_better, simplify(scenario)), None):
            scenario = better
    return scenario
