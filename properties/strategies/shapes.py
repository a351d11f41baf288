"""Draw the arguments of a shapes line."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from hypothesis import strategies as st

from headcheck.properties.strategies.lines import (
    FLOATS,
    NAMES,
    Axes,
    Drawn,
    Line,
    compiled,
    letters_in,
    size_of,
)
from headcheck.properties.strategies.values import Bools, Floats, seeds

SIDES = {
    "right": ("right",),
    "left": ("left",),
    "both": ("right", "left"),
    "anywhere": ("right", "left", "gaps"),
}
BATCHINGS = ("tight", "sorted")
SPREAD = 5  # how many values a size is drawn from
MAX_ELEMENTS = 2**24
# What a tensor of floats holds, given normal values.
VALUES: dict[str, Callable[[Floats], Floats]] = {
    "ordinary values": lambda z: z,
    "zeros": np.zeros_like,
    "some zeros": lambda z: np.where(z[..., :1] > 0, 0, z) if z.ndim > 1 else np.maximum(z, 0),
    "ties": lambda z: z.round().clip(-1, 1) + 0,
    "equal values": np.ones_like,
    "equal arguments": lambda z: z,
    "values beyond 1": lambda z: z + np.sign(z),
    "negative values": lambda z: -np.abs(z),
}
# The same for integers, given their positions and the bound.
LABELS: dict[str, Callable[[Any, int], Any]] = {
    "one that occurs once": lambda at, bound: np.where(at == 0, bound - 1, (at - 1) // 2 % max(1, bound - 1)),
    "all different": lambda at, bound: at % bound,
    "all the last": lambda at, bound: np.full_like(at, bound - 1),
    "all the first": lambda at, bound: np.zeros_like(at),
}


@dataclass(frozen=True)
class Draw:
    """The few choices from which all of a call's tensors follow."""

    line: Line = field(repr=False)
    sizes: Mapping[str, int]
    pads: tuple[int, ...] = (0,)  # how many each row has, over and over, as far as it has room
    side: str = "right"
    batching: str | None = None
    seed: int = 0
    values: str = "ordinary values"
    scale: float = 1.0
    labels: str = "random"
    salt: int = 0  # a seed of the floats alone

    def resized(self, **sizes: int) -> Self:
        """With these sizes, as far as the line allows."""
        least, most = self.line.least, self.line.most
        wanted = {**self.sizes, **sizes}
        return replace(self, sizes={k: min(max(n, least[k]), most[k]) for k, n in wanted.items()})

    def shape(self, axes: Axes) -> tuple[int, ...]:
        """The sizes of some axes."""
        return tuple(size_of(axis, self.sizes) for axis in axes)

    @property
    def is_possible(self) -> bool:
        """Whether every size is positive, and no tensor is too large."""
        counts = (math.prod(self.shape(one.axes)) for one in self.line.tensors.values())
        return min(self.shape(tuple(self.line.axes)), default=1) > 0 and sum(counts) <= MAX_ELEMENTS

    @functools.cached_property
    def real(self) -> dict[str, Bools]:
        """For each padded axis, `[rows, size]`: which positions are real."""
        found, line = {}, self.line
        for place, (axis, rows) in enumerate(line.padded.items()):
            width, count = self.shape((axis, rows or "1"))
            least = size_of(axis, line.least) if letters_in(axis) else 1
            pads = np.resize(np.roll(self.pads, -place), count).clip(max=max(0, width - least))
            if self.batching:
                pads = (np.sort(pads) if self.batching == "sorted" else pads) - pads.min()
            real = np.arange(width) < width - pads[:, None]
            if any(line.tensors[name].bound == axis for name in line.named("lengths")):
                found[axis] = real
            elif self.side == "gaps":
                found[axis] = np.random.default_rng([self.seed, place]).permuted(real, axis=1)
            else:
                found[axis] = real[:, ::-1] if self.side == "left" else real
        return found

    def real_along(self, axis: str, real: Mapping[str, Bools] | None = None) -> tuple[str, Bools] | None:
        """The padded axis that an axis is or follows, as `T-1` follows `T`, and its own real positions."""
        for padded, rows in (self.real if real is None else real).items():
            if axis == padded:
                return padded, rows
            if letters_in(axis) == [padded]:
                lengths = np.array([size_of(axis, {padded: int(n)}) for n in rows.sum(1)])
                own = np.arange(size_of(axis, self.sizes)) < lengths[:, None]
                return padded, own if rows[:, 0].all() else own[:, ::-1]
        return None

    def _spread(self, one: Drawn) -> Bools:
        """Which entries of a tensor are real, by its last padded axis."""
        shape = self.shape(one.axes)
        for place, axis in reversed(list(enumerate(one.axes))):
            if found := self.real_along(axis):
                rows, real = self.line.padded[found[0]], found[1]
                if rows in one.axes:
                    real = np.expand_dims(real, tuple(range(2, len(shape))))
                    return np.broadcast_to(np.moveaxis(real, (0, 1), (one.axes.index(rows), place)), shape)
                return np.broadcast_to(real.any(0).reshape(-1, *[1] * (len(shape) - place - 1)), shape)
        return np.ones(shape, dtype=np.bool_)

    def _array(self, one: Drawn, place: int) -> Any:
        shape = self.shape(one.axes)
        if one.kind in FLOATS:
            rng = np.random.default_rng(
                [self.seed, self.salt, 0 if self.values == "equal arguments" else place]
            )
            digits = 2 if math.prod(shape) <= 64 else 4  # short to print, and seldom tied
            z = rng.normal(size=shape).round(digits)
            z = VALUES[self.values](np.where(z == 0, 0.01, z)) * self.scale
            return z if one.kind == "float" else ((1 + np.tanh(z / 2)) / 2).round(3).clip(0.001, 0.999)
        if one.kind == "lengths":
            return np.resize(self.real[one.bound].sum(1), shape)
        if one.kind in ("mask", "pads"):
            return self._spread(one) == (one.kind == "mask")
        bound = size_of(one.bound, self.sizes)
        if self.labels in LABELS:
            ids = LABELS[self.labels](np.arange(math.prod(shape)).reshape(shape), bound)
        else:
            ids = np.random.default_rng([self.seed, place]).integers(bound, size=shape)
        return np.where(self._spread(one), ids, -100) if one.kind == "labels" else ids

    @functools.cached_property
    def _arrays(self) -> dict[str, Any]:
        return {name: self._array(one, i) for i, (name, one) in enumerate(self.line.tensors.items())}

    def tensors(self, dtype: torch.dtype = torch.float32, device: str = "cpu") -> dict[str, Any]:
        """New tensors, and the sizes, by name."""
        made = {name: torch.from_numpy(np.array(array, order="C")) for name, array in self._arrays.items()}
        cast = {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in made.items()}
        return {**self.sizes, **cast}


def corners(plain: Draw, sides: tuple[str, ...]) -> Iterator[Draw]:
    """Sizes that all differ, that are all equal and that are 1, with one-token rows and with no padding."""
    letters = list(plain.line.least)
    numbers = [int(axis) for axis in plain.line.axes if axis.isdigit()]
    different = [n for n in (3, 5, 4, 2, *range(6, 9 + len(numbers) + len(letters))) if n not in numbers]
    unequal = plain.resized(**dict(zip(letters, different, strict=False)))
    turned = plain.resized(**dict(zip(letters[::-1], different, strict=False)))
    equal = [plain.resized(**dict.fromkeys(letters, n)) for n in sorted({1, 2, 3, 4, *numbers}) if n <= 8]
    for side in sides:
        yield from (
            replace(unequal, pads=pads, side=side) for pads in ((1, 0, 2), (99, 0), (0, 1, 99), (2, 1))
        )
        for draw in (turned, *equal, *(unequal.resized(**{letter: 1}) for letter in letters)):
            yield replace(draw, pads=(1, 0, 2), side=side)
    yield unequal


def draws(plain: Draw, sides: tuple[str, ...]) -> st.SearchStrategy[Draw]:
    """Sizes, padding and seeds."""
    sizes = {letter: st.integers(least, least + SPREAD - 1) for letter, least in plain.line.least.items()}
    pads = st.lists(st.integers(0, SPREAD - 1), min_size=1, max_size=4).map(tuple)

    def draw(sizes: dict[str, int], pads: tuple[int, ...], side: str, seed: int) -> Draw:
        return replace(plain.resized(**sizes), pads=pads, side=side, seed=seed)

    drawn = st.builds(draw, st.fixed_dictionaries(sizes), pads, st.sampled_from(sides), seeds())
    return drawn.filter(lambda one: one.is_possible)


class Arguments(tuple[Any, ...]):
    """A call's arguments in the line's order. `args` and `kwargs` are the same, as the line passes them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sizes: Mapping[str, int]


def arguments(
    line: str, padding_side: str = "right", dtype: torch.dtype = torch.float32, batching: str | None = None
) -> st.SearchStrategy[Arguments]:
    """The arguments of a shapes line such as "float[B T 8], mask[B T]", with zeros and ties among them."""
    if padding_side not in SIDES or batching not in (None, *BATCHINGS):
        raise ValueError(f"padding_side must be one of {list(SIDES)}, and batching of {BATCHINGS} or None")
    read = Line(line)
    if not read.source().startswith("model("):
        read.fail(line.find("model"), "give the arguments alone")

    def made(draw: Draw, values: str, labels: str) -> Arguments:
        tensors = replace(draw, values=values, labels=labels).tensors(dtype)
        args, kwargs = eval(compiled(read.source()), {"model": lambda *a, **k: (a, k), **NAMES, **tensors})
        given = Arguments([*args, *kwargs.values()])
        given.args, given.kwargs, given.sizes = args, kwargs, draw.sizes
        return given

    values = st.just("ordinary values") | st.sampled_from(list(VALUES))
    labels = st.just("random") | st.sampled_from(list(LABELS))
    return st.builds(
        made, draws(Draw(read, read.least, batching=batching), SIDES[padding_side]), values, labels
    )
