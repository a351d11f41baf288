"""Inputs near the recorded ones: other numbers, elements, sizes and options."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from headcheck.gate.writing.ranges import Ranges
from headcheck.gate.writing.tasks import SearchTask
from headcheck.gate.writing.values import (
    DEFAULT,
    FRACTION,
    NO_NUMBER,
    Address,
    Array,
    Collection,
    Definition,
    Fixed,
    Instance,
    Number,
    Parameter,
    Scenario,
    Value,
    arguments_in,
    arrays_in,
    call_step,
    mapped,
    walk,
)

MAX_GROWN = 4096  # elements
SPELLED_OUT = 64  # an even spread that is resized to this many elements gets real ones
_CASTS = {"float64": ".double()", "float32": "", "float16": ".half()", "meta": ".to('meta')"}
_PLACES = {"device": Fixed("'meta'"), "dtype": Fixed("torch.float64", ("import torch",))}


def is_numeric(value: Value) -> bool:
    """Whether it holds only numbers and arrays, so that adding or dropping a part touches no string."""
    return all(
        isinstance(node, Number | Array) or (isinstance(node, Collection) and node.kind != "dict")
        for _, node in walk(value)
    )


def with_elements(array: Array, elements: Sequence[float], dtype: str | None = None) -> Array:
    """The array with other elements, cast to its dtype or to `dtype`."""
    dtype = dtype or array.dtype
    cast: Callable[[float], float] = float if "float" in dtype else int
    if dtype == "bool":
        cast = bool
    kept = (value if "float" in dtype or math.isfinite(value) else 0 for value in elements)
    tracked = array.requires_grad and "float" in dtype
    return replace(array, dtype=dtype, elements=tuple(map(cast, kept)), requires_grad=tracked)


def refilled(array: Array, dice: random.Random) -> Array:
    """Other elements of the same kind: ragged rows for a mask, or else values of the same sign or range."""
    size = math.prod(array.shape)
    if array.is_mask:
        return _ragged(array, dice, left=False)
    finite = [value for value in array.elements or array.bounds if math.isfinite(value)] or [0]
    low, high = min(finite), max(finite)
    if not array.is_floating:
        return with_elements(array, [dice.randint(int(low), int(high)) for _ in range(size)])
    if low >= 0 and (low, high) not in ((0, 0), (1, 1)):
        low, high = 0.1, 0.9 if high <= 1 else 3
    else:
        low, high = -2, -0.1 if high < 0 else 2
    return with_elements(array, [round(dice.uniform(low, high), 1) + 0.0 for _ in range(size)])


def _ragged(mask: Array, dice: random.Random, left: bool) -> Array:
    """Rows of unequal length, the first of them full."""
    width = mask.shape[-1]
    rows = math.prod(mask.shape[:-1])
    lengths = [dice.randint(1, max(1, width - 1)) for _ in range(rows)]
    if rows > 1:
        lengths[0] = width
    order = range(width)[::-1] if left else range(width)
    return with_elements(mask, [column < length for length in lengths for column in order])


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    """Cut down, or grown by repeating it. Repeated floats are shifted, so that rows stay unequal."""
    if not array.elements:
        array = replace(array, shape=shape, elements=None)
        return refilled(array, random.Random(0)) if math.prod(shape) <= SPELLED_OUT else array
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(len(shape))]
    shifts = array.is_floating and not array.is_mask
    elements = []
    for index in itertools.product(*map(range, shape)):
        value = array.elements[sum(i % n * s for i, n, s in zip(index, array.shape, strides, strict=True))]
        laps = sum(i // n for i, n in zip(index, array.shape, strict=True))
        elements.append(round(value * 0.7**laps + 0.1, 2) if laps and shifts else value)
    return replace(array, shape=shape, elements=tuple(elements))


def resize(
    scenario: Scenario, old: int, new: int, axis: int | None = None, numbers: bool = False
) -> Scenario:
    """Give every axis of length `old` (or only that `axis`) the length `new`, in all arrays at once.

    Integer arrays that look like indices into such an axis stay in range. With `numbers`, integer arguments
    equal to `old` follow, such as a layer's width.
    """

    def resized(node: Number | Array) -> Value:
        if isinstance(node, Number):
            return Number(new) if numbers and type(node.value) is int and node.value == old else node
        places = range(len(node.shape))
        shape = tuple(
            new if node.shape[n] == old and axis in (None, n, n - len(places)) else node.shape[n]
            for n in places
        )
        if new and "int" in node.dtype and old not in node.shape and 1 < max(node.elements or [0]) < old:
            node = with_elements(node, [v % new if v > 0 else v for v in node.elements or ()])
        fits = math.prod(shape) <= MAX_GROWN or node.elements is None
        return _resized(node, shape) if shape != node.shape and fits else node

    return mapped(scenario, resized, Number | Array)


def with_gradients(scenario: Scenario) -> Scenario:
    """The scenario with `requires_grad` on each floating tensor of its call that is not a mask."""

    def tracked(array: Array) -> Array:
        takes_one = array.library == "torch" and array.is_floating and not (array.is_mask or array.serial)
        return replace(array, requires_grad=True) if takes_one else array

    return scenario.replaced((1,), mapped(scenario.arguments, tracked, Array))


def with_dtype(scenario: Scenario, dtype: str) -> Scenario:
    """Every floating array and every module in another precision, or with "meta" on that device."""

    def cast(node: Array | Instance) -> Value:
        if isinstance(node, Instance):
            return node if node.cast is None else replace(node, cast=_CASTS[dtype])
        if dtype == "meta":
            return replace(node, on_meta=node.library == "torch")
        return replace(node, dtype=dtype) if node.is_floating else node

    return mapped(scenario, cast, Array | Instance)


def nudged(scenario: Scenario, keep: Sequence[float], by: float = 1e-4) -> Scenario:
    """Move each array's floats a little, but for `keep` and those exact in binary. Equal ones stay equal."""

    def moved(value: float) -> float:
        if not math.isfinite(value) or value in keep or value * 64 % 1 == 0:
            return value
        return value * (1 + by * math.sin(math.frexp(value)[0] * 1000))

    return mapped(scenario, lambda a: with_elements(a, [*map(moved, a.elements)]) if a.elements else a, Array)


def with_new_elements(scenario: Scenario, seed: int) -> Scenario:
    """The scenario with every array `refilled`."""
    dice = random.Random(seed)
    return mapped(scenario, lambda array: refilled(array, dice) if array.elements else array, Array)


def _numbers_near(value: float, constants: Sequence[float], sizes: Sequence[int]) -> list[float]:
    if isinstance(value, bool):
        return [not value]
    near = [constant + step for constant in constants for step in (0, 1, -1)]
    usual = [0, 1, -1, 2, 3, value + 1, value - 1, 2 * value, 10]
    if isinstance(value, int):
        return [int(n) for n in [*near, *sizes, *usual] if n == int(n)]
    fractions = [0.5, 0.1, 0.9, -0.5, value / 2, 1e-3, *(constant / 2 for constant in constants)]
    return [float(f"{n:.12g}") for n in [*near, *usual, *fractions] if abs(n) < 1e300]


def _other_arrays(
    array: Array, dice: random.Random, constants: Sequence[float], dtypes: Sequence[str]
) -> Iterator[Array]:
    """Each way to vary the elements or the dtype of one array."""
    old = list(array.elements or ())
    size, row = len(old), len(old) // array.shape[0] if array.shape else 1
    spot = dice.randrange(size)
    yield refilled(array, dice)
    if array.shape:  # these can only give a test that a wrong shape is refused
        yield replace(array, shape=array.shape[1:], elements=tuple(old[:row]))
        yield replace(array, shape=(1, *array.shape))
        axis = dice.randrange(len(array.shape))
        yield _resized(array, (*array.shape[:axis], array.shape[axis] + 1, *array.shape[axis + 1 :]))
    yield with_elements(array, old[:-row] + [0] * row)
    if array.is_mask:
        yield _ragged(array, dice, left=True)
        yield with_elements(array, [1] * size)
        yield with_elements(array, [dice.random() < 0.6 for _ in old])
    if array.dtype == "bool":
        return
    if array.is_mask:
        yield with_elements(array, old, dice.choice(["bool", "int64"]))
    yield with_elements(array, [old[spot]] * size)
    for value in (dice.choice([*constants, 0]), dice.choice([0, 1, -1]), max(old)):
        yield with_elements(array, [*old[:spot], value, *old[spot + 1 :]])
    if array.is_floating:
        yield with_elements(array, [round(dice.gauss(0, 1), 1) + 0.0 for _ in old])
        yield with_elements(array, [dice.randint(-1, 2) for _ in old])
        yield with_elements(array, old, dice.choice(dtypes))
        for factor in (-1, 5, dice.choice([100, 1e4]), dice.choice([0, 1e-2, 1e-4, 1e-7])):
            yield with_elements(array, [float(f"{value * factor:.7g}") + 0.0 for value in old])


class Variations:
    """Draws scenarios for one survivor. The draws are seeded, so a search can be repeated."""

    def __init__(self, task: SearchTask, ranges: Ranges) -> None:
        self._task, self._ranges, self.dice = task, ranges, random.Random(0)
        self._dtypes = ["float64", "float32", "float16" if task["names_a_precision"] else "float64"]

    def _other_values(self, node: Value, scenario: Scenario) -> Sequence[Value]:
        constants = self._task["constants"]
        if isinstance(node, Number):
            sizes = [size for array in arrays_in(scenario) for size in array.shape]
            return [Number(n) for n in dict.fromkeys(_numbers_near(node.value, constants, sizes))]
        if isinstance(node, Array) and node.elements:
            return list(_other_arrays(node, self.dice, constants, self._dtypes))
        if isinstance(node, Collection) and node.parts and is_numeric(node):
            parts = node.parts
            return [node.holding(some) for some in (parts[:-1], parts[:1], parts[::-1], (*parts, parts[0]))]
        return []

    def _other_arguments(self, parameter: Parameter, part: Value, scenario: Scenario) -> list[Value]:
        """Its default, what other calls were given, the texts that it is compared with, or a first mask."""
        found = [parameter.default] if parameter.default and parameter.passing != "position" else []
        if parameter.default or isinstance(part, Fixed):
            for other in list(self._ranges.recorded[parameter.name])[:8]:
                is_plain = not any(isinstance(node, Instance | Definition) for _, node in walk(other))
                if is_plain and other not in (DEFAULT, NO_NUMBER):
                    found.append(other)
        if texts := self._task["options"].get(parameter.name):
            found += [Fixed(repr(text)) for text in (*texts, "unknown")]
        elif parameter.name in _PLACES:
            found.append(_PLACES[parameter.name])
        elif part == NO_NUMBER:
            found += map(Number, [0.1, 0.5] if FRACTION.search(parameter.name) else [2, 1, 3, 0, -1])
        elif part == DEFAULT and "mask" in parameter.name and (arrays := arrays_in(scenario.arguments)):
            library, shape = arrays[0].library, arrays[0].shape
            shapes = [one for one in (shape[:2], shape[:-1], shape) if one and math.prod(one) <= MAX_GROWN]
            found += [_ragged(Array(library, "bool", one, ()), self.dice, left=False) for one in shapes]
        return found

    def _changed_arguments(self, scenario: Scenario) -> Iterator[list[tuple[Address, Value]]]:
        """The changes to each argument, so that a long list does not crowd out a scalar beside it."""
        for address, parameter, part in arguments_in(scenario):
            changes = [(address, other) for other in self._other_arguments(parameter, part, scenario)]
            if not isinstance(part, Instance):  # whose own arguments have their turn
                inner, node = self.dice.choice(list(walk(part, address)))
                changes += [(inner, other) for other in self._other_values(node, scenario)]
            if changes:
                yield changes

    def _vary_argument(self, scenario: Scenario) -> Scenario:
        choices = list(self._changed_arguments(scenario))
        return scenario.replaced(*self.dice.choice(self.dice.choice(choices))) if choices else scenario

    def _vary_arrays(self, scenario: Scenario) -> Scenario:
        """New elements, another precision, or another length for one axis."""
        dice, shapes = self.dice, [array.shape for array in arrays_in(scenario) if array.shape]
        kind = dice.choice(["elements", "elements", "dtype", "size", "size", "size"])
        if kind == "dtype":
            return with_dtype(scenario, dice.choice(self._dtypes))
        if kind == "elements" or not shapes:
            return with_new_elements(scenario, dice.randrange(100))
        shape = dice.choice(shapes)
        axis = dice.randrange(len(shape))
        sizes = [1, 2, 3, 4, 5, 6, 8, *shape, *(int(c) + 1 for c in self._task["constants"] if 0 <= c < 9)]
        place = dice.choice([None, axis, axis - len(shape)])
        return resize(scenario, shape[axis], dice.choice(sizes), place, numbers=dice.random() < 0.7)

    def _vary_past(self, scenario: Scenario) -> Scenario:
        """The same call, or one of the object's earlier ones, is made some more times first."""
        if not isinstance(target := scenario.target, Instance) or scenario.is_property:
            return scenario
        again = call_step(target.serial, scenario.attribute, scenario.arguments)
        step = replace(
            self.dice.choice([*target.calls[-2:], again]), times=self.dice.choice([1, 1, 2, 3, 5, 10])
        )
        return scenario.replaced((0,), target.holding([*target.parts, step]))

    def single(self, scenario: Scenario) -> Iterator[Scenario]:
        """The scenario on another device if that may matter, without a past, and with each other argument."""
        if self._task["names_a_device"]:
            yield with_dtype(scenario, "meta")
        yield with_dtype(scenario, "float64")
        if isinstance(target := scenario.target, Instance):
            yield scenario.replaced((0,), target.without(range(len(target.parts))))
        for changes in self._changed_arguments(scenario):
            yield from (scenario.replaced(at, value) for at, value in changes if not isinstance(value, Array))

    def drawn(self, scenario: Scenario) -> Scenario:
        """The scenario after one to four changes."""
        steps = [self._vary_argument, self._vary_argument]
        if arrays_in(scenario):
            steps += [self._vary_arrays, self._vary_argument]
        if isinstance(scenario.target, Instance):
            steps.append(self._vary_past)
        for _ in range(self.dice.choice([1, 1, 2, 2, 3, 4])):
            scenario = self.dice.choice(steps)(scenario)
        return scenario
