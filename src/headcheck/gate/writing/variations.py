"""Hypothesis strategies for inputs near recorded ones. Only numbers, arrays and tensors are varied."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hypothesis import strategies as st

from headcheck.gate.writing.scenario import Scenario
from headcheck.gate.writing.values import (
    NO_NUMBER,
    Address,
    Arguments,
    Array,
    Collection,
    Number,
    Value,
    walk,
)

MAX_GROWN = 4096  # elements
SPELLED_OUT = 64  # a random array that is resized to this many elements gets real ones
_FLOATS = {"torch": ("float64", "float32", "float16", "bfloat16"), "np": ("float64", "float32")}

Draw = st.DrawFn


def arrays_in(scenario: Scenario) -> list[tuple[Address, Array]]:
    """Every array and tensor of a scenario, with its address."""
    return [(address, node) for address, node in walk(scenario) if isinstance(node, Array)]


def is_mask(array: Array) -> bool:
    """Zeros and ones alone, in booleans or integers, or in floats with a one among them."""
    values = set(array.elements or ())
    return bool(array.shape and values) and values <= {0, 1} and (not array.is_floating or 1 in values)


def is_numeric(value: Value) -> bool:
    """Whether it holds only numbers and arrays, so that adding or dropping a part touches no string."""
    return all(
        isinstance(node, Number | Array) or (isinstance(node, Collection) and node.kind != "dict")
        for _, node in walk(value)
    )


def with_elements(array: Array, elements: Sequence[float], dtype: str | None = None) -> Array:
    """The array with other elements, cast to its dtype or to `dtype`."""
    dtype = dtype or array.dtype
    cast: Callable[[float], float] = bool if dtype == "bool" else float if "float" in dtype else int
    kept = (value if "float" in dtype or math.isfinite(value) else 0 for value in elements)
    tracked = array.requires_grad and "float" in dtype
    return replace(array, dtype=dtype, elements=tuple(map(cast, kept)), requires_grad=tracked)


def refilled(array: Array, dice: random.Random) -> Array:
    """Other elements of the same kind: ragged rows for a mask, or else values of the same sign or range."""
    size = math.prod(array.shape)
    if is_mask(array):
        return _ragged(array, dice, left=False)
    finite = [value for value in array.elements or array.bounds if math.isfinite(value)] or [0]
    low, high = min(finite), max(finite)
    if not array.is_floating:
        return with_elements(array, [dice.randint(int(low), int(high)) for _ in range(size)])
    low, high = (0.1, 0.9) if 0 < low <= high < 1 else (0.1, 3) if low > 0 else (-2, 2)
    return with_elements(array, [round(dice.uniform(low, high), 1) + 0.0 for _ in range(size)])


def _ragged(mask: Array, dice: random.Random, left: bool) -> Array:
    """Rows of unequal length, the first of them full."""
    width = mask.shape[-1]
    rows = math.prod(mask.shape[:-1])
    lengths = [width] * (rows > 1) + [dice.randint(1, max(1, width - 1)) for _ in range(rows - (rows > 1))]
    order = range(width)[::-1] if left else range(width)
    return with_elements(mask, [column < length for length in lengths for column in order])


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    """Cut down, or grown by repeating it. Repeated floats are shifted, so that rows stay unequal."""
    if array.elements is None or not array.elements:
        array = replace(array, shape=shape, elements=None)
        return refilled(array, random.Random(0)) if math.prod(shape) <= SPELLED_OUT else array
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(len(shape))]
    shifts = array.is_floating and not is_mask(array)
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
    for address, node in list(walk(scenario)):
        if isinstance(node, Number) and numbers and type(node.value) is int and node.value == old:
            scenario = scenario.replaced(address, Number(new))
        elif isinstance(node, Array):
            rank = len(node.shape)
            shape = tuple(
                new if size == old and axis in (None, position, position - rank) else size
                for position, size in enumerate(node.shape)
            )
            indices = "int" in node.dtype and old not in node.shape and 1 < max(node.elements or [0]) < old
            if indices and new:
                node = with_elements(node, [v % new if v > 0 else v for v in node.elements or ()])
            if shape != node.shape and (math.prod(shape) <= MAX_GROWN or node.elements is None):
                node = _resized(node, shape)
            scenario = scenario.replaced(address, node)
    return scenario


def with_gradients(scenario: Scenario) -> Scenario:
    """The scenario with `requires_grad` on every floating tensor that is not a mask."""
    for address, array in arrays_in(scenario):
        if array.library == "torch" and array.is_floating and not is_mask(array):
            scenario = scenario.replaced(address, replace(array, requires_grad=True))
    return scenario


def with_a_default(scenario: Scenario) -> Iterator[Scenario]:
    """The scenario without each optional numeric argument in turn, as a default is not otherwise used."""
    for address, node in walk(scenario):
        if isinstance(node, Arguments) and all(p.passing != "position" for p in node.parameters):
            for position, (parameter, part) in enumerate(zip(node.parameters, node.parts, strict=True)):
                if parameter.default and is_numeric(part):
                    yield scenario.replaced((*address, position), parameter.default)


def with_dtype(scenario: Scenario, dtype: str) -> Scenario:
    """Every floating array in another precision."""
    for address, array in arrays_in(scenario):
        if array.is_floating and dtype in _FLOATS[array.library]:
            scenario = scenario.replaced(address, replace(array, dtype=dtype))
    return scenario


def nudged(scenario: Scenario, keep: Sequence[float]) -> Scenario:
    """Move each float a little, unless it is one of `keep` or exact in binary. Equal ones stay equal."""

    def moved(value: float) -> float:
        fixed = (
            not isinstance(value, float) or not math.isfinite(value) or value in keep or value * 64 % 1 == 0
        )
        return value if fixed else value * (1 + 1e-4 * math.sin(math.frexp(value)[0] * 1000))

    for address, node in list(walk(scenario)):
        if isinstance(node, Array) and node.is_floating and node.elements:
            scenario = scenario.replaced(address, with_elements(node, [*map(moved, node.elements)]))
        elif isinstance(node, Number) and len(address) > 2:  # in a list, or given to a constructor
            scenario = scenario.replaced(address, Number(moved(node.value)))
    return scenario


def _numbers_near(value: float, constants: Sequence[float], others: Sequence[float]) -> list[float]:
    if isinstance(value, bool):
        return [not value]
    near = [constant + step for constant in constants for step in (0, 1, -1)]
    usual = [0, 1, -1, 2, 3, value + 1, value - 1, -value, 2 * value, 10, 100, 1000]
    if isinstance(value, int):
        whole = [int(n) for n in [*near, *others, *usual] if math.isfinite(n) and n == int(n)]
        return list(dict.fromkeys([*whole, *(n for n in constants if n % 1), 0.5]))
    fractions = [
        0.5,
        0.1,
        -0.5,
        value / 2,
        1e-3,
        1e-6,
        1e-12,
        1e4,
        *(c * f for c in constants for f in (0.5, 1.5)),
    ]
    return list(
        dict.fromkeys(float(f"{n:.12g}") for n in [*near, *others, *usual, *fractions] if abs(n) < 1e300)
    )


def _other_arrays(array: Array, dice: random.Random, constants: Sequence[float]) -> Iterator[Array]:
    """Each way to vary the elements or the dtype of one array."""
    old = list(array.elements or ())
    size, row = len(old), len(old) // array.shape[0] if array.shape else 1
    spot = dice.randrange(size)
    yield refilled(array, dice)
    if is_mask(array):
        yield _ragged(array, dice, left=True)
        yield with_elements(array, [1] * size)
        yield with_elements(array, [not value for value in _ragged(array, dice, left=False).elements or ()])
        yield with_elements(array, [dice.random() < 0.6 for _ in old])
        yield with_elements(array, old, dice.choice(["bool", "int64", "float32"]))
    yield with_elements(array, [0] * size)
    yield with_elements(array, old[:-row] + [0] * row)
    if array.dtype == "bool":
        return
    yield with_elements(array, [old[spot]] * size)
    yield with_elements(array, old[:row] * (size // row))
    for value in (
        dice.choice([*constants, 0]),
        dice.choice([*constants, 1]),
        dice.choice([0, 1, -1]),
        max(old),
    ):
        yield with_elements(array, [*old[:spot], value, *old[spot + 1 :]])
    yield with_elements(array, [dice.choice([value, *constants[:3]]) for value in old])
    yield with_elements(array, old[::-1])
    if not array.is_floating:
        yield with_elements(array, old, dice.choice(["int32", "float32", "float64"]))
        return
    yield with_elements(array, [round(dice.gauss(0, 1), 1) + 0.0 for _ in old])
    yield with_elements(array, [dice.randint(-1, 2) for _ in old])
    yield with_elements(array, [-abs(value) - 1 for value in old])
    for factor in (
        -1,
        dice.choice([10, 100]),
        dice.choice([1e3, 1e4]),
        dice.choice([1e-2, 1e-4, 1e-7, 1e-10]),
    ):
        yield with_elements(array, [float(f"{value * factor:.7g}") + 0.0 for value in old])
    yield with_elements(array, [*old[:spot], dice.choice([math.nan, math.inf]), *old[spot + 1 :]])
    yield with_elements(array, old, dice.choice([*_FLOATS[array.library], "int64"]))


def _vary_node(draw: Draw, scenario: Scenario, constants: Sequence[float]) -> Scenario:
    nodes = list(walk(scenario))
    open_to_change = [
        (address, node)
        for address, node in nodes
        if isinstance(node, Number)
        or node == NO_NUMBER
        or (isinstance(node, Array) and node.elements)
        or (isinstance(node, Collection) and node.parts and is_numeric(node))
    ]
    if not open_to_change:
        return scenario
    # First the argument, then a place in it, so that a long list does not crowd out a scalar beside it.
    argument = draw(st.sampled_from(sorted({address[:2] for address, _ in open_to_change}, reverse=True)))
    address, node = draw(st.sampled_from([pair for pair in open_to_change if pair[0][:2] == argument]))
    choices: Sequence[Value]
    if node == NO_NUMBER:
        choices = [Number(number) for number in dict.fromkeys([1, 0, 2, 5, -1, 0.5, 0.01, *constants])]
    elif isinstance(node, Number):
        others = [other.value for _, other in nodes if isinstance(other, Number)][:6]
        others += [size for _, array in arrays_in(scenario) for size in array.shape]
        choices = [Number(number) for number in _numbers_near(node.value, constants, others)]
    elif isinstance(node, Array):
        twins = [
            a for _, a in arrays_in(scenario) if (a.shape, a.dtype) == (node.shape, node.dtype) and a != node
        ]
        choices = [*_other_arrays(node, random.Random(draw(st.integers(0, 99))), constants), *twins]
    else:
        assert isinstance(node, Collection)
        parts = node.parts
        kept = (
            parts[:-1],
            parts[:1],
            (),
            parts[::-1],
            (*parts, parts[-1]),
            parts * 2,
            parts[:1] * len(parts),
        )
        choices = [node.holding(some) for some in kept]
    return scenario.replaced(address, choices[draw(st.integers(0, len(choices) - 1))])


def _vary_shape(draw: Draw, scenario: Scenario, constants: Sequence[float]) -> Scenario:
    """One row, square shapes, unequal sides, or a batch axis more or fewer."""
    arrays = [(address, array) for address, array in arrays_in(scenario) if array.shape]
    if not arrays:
        return scenario
    shape = draw(st.sampled_from([array.shape for _, array in arrays]))
    sizes = {1, 2, 3, 4, *shape, *(int(c) + step for c in constants if 0 <= c < 9 for step in (0, 1))}
    if (axis := draw(st.integers(0, len(shape)))) < len(shape):
        place = draw(st.sampled_from([None, axis, axis - len(shape)]))
        return resize(scenario, shape[axis], draw(st.sampled_from(sorted(sizes))), place, draw(st.booleans()))
    batched = draw(st.booleans())
    for address, array in arrays:
        if batched:
            stacked = replace(array, shape=(1, *array.shape))
            scenario = scenario.replaced(address, _resized(stacked, (2, *array.shape)))
        elif array.elements:
            first = array.elements[: len(array.elements) // array.shape[0]]
            scenario = scenario.replaced(address, replace(array, shape=array.shape[1:], elements=first))
    return scenario


def _vary_all(draw: Draw, scenario: Scenario, constants: Sequence[float]) -> Scenario:
    """New elements for every array, or another precision."""
    if draw(st.booleans()):
        return with_dtype(scenario, draw(st.sampled_from(_FLOATS["torch"])))
    return with_new_elements(scenario, draw(st.integers(0, 99)))


def with_new_elements(scenario: Scenario, seed: int) -> Scenario:
    """The scenario with every array `refilled`."""
    dice = random.Random(seed)
    for address, array in arrays_in(scenario):
        if array.elements:
            scenario = scenario.replaced(address, refilled(array, dice))
    return scenario


@st.composite
def variations(draw: Draw, recorded: Sequence[Scenario], constants: Sequence[float]) -> tuple[int, Scenario]:
    """One of the recorded scenarios, by position, and that scenario after one to four changes.

    `constants` are the numbers in the mutant's diff and around it, where boundaries are likely to lie.
    """
    position = draw(st.integers(0, len(recorded) - 1))
    scenario = recorded[position]
    steps = [_vary_node, _vary_node, _vary_shape, _vary_all] if arrays_in(scenario) else [_vary_node]
    for _ in range(draw(st.sampled_from([1, 1, 2, 2, 3, 4]))):
        scenario = steps[draw(st.integers(0, len(steps) - 1))](draw, scenario, constants)
    return position, scenario
