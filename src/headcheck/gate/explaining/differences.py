"""Compare the leaves of two values, tell rounding from a real difference, and say where that lies."""

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from headcheck.gate.explaining.observations import Leaf

# For each precision, the relative and the absolute gap that rounding can explain. Finest first.
ROUNDING = {
    "float64": (1e-9, 1e-13),
    "float32": (2e-5, 2e-6),
    "float16": (1e-2, 1e-3),
    "bfloat16": (5e-2, 1e-2),
}
_PRECISION_OF = {"complex128": "float64", "complex64": "float32", "float128": "float64"}
MISSING = "missing"
_SHOWN = 60  # characters of a text

Aspect = Literal["presence", "type", "dtype", "shape", "value", "rounding", "unknown"]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Difference:
    """How a leaf on the mutant differs from the same leaf on the original."""

    aspect: Aspect  # "unknown": floats that are not the same, but too many to keep and compare
    original: str
    mutant: str
    index: tuple[int, ...] = ()  # of the element that differs most
    count: int = 0  # how many elements differ
    size: int = 0  # of how many
    gap: float = 0.0  # the largest; infinite where only one side is finite
    precision: str = ""  # of floats

    @property
    def is_real(self) -> bool:
        return self.aspect not in ("rounding", "unknown")

    def describe(self, subject: str) -> str:
        """For example `result[1] is 0.5, not 0.25 (2 of 4 values differ, by up to 0.25)`."""
        if self.aspect in ("type", "dtype", "shape"):
            return f"{subject} has {self.aspect} {self.mutant}, not {self.original}"
        place = f"[{', '.join(map(str, self.index))}]" if self.index else ""
        text = f"{subject}{place} is {self.mutant}, not {self.original}"
        if self.size > 1:
            by = f", by up to {self.gap:.3g}" if math.isfinite(self.gap) else ""
            text += (
                f" ({self.count:,} of {self.size:,} values {'differs' if self.count == 1 else 'differ'}{by})"
            )
        return text


def numbers(leaf: Leaf) -> Sequence[float]:
    """An array's elements, row-major. There are none if it was too large to keep."""
    return array("d", leaf.numbers or b"")


def precision_of(dtypes: Iterable[str]) -> str:
    """The coarsest precision among these dtypes, which limits that of anything computed from them."""
    present = {_PRECISION_OF.get(dtype, dtype) for dtype in dtypes}
    return next((name for name in reversed(ROUNDING) if name in present), "float64")


def _shown(leaf: Leaf | None) -> str:
    if leaf is None:
        return MISSING
    if leaf.form == "array" and leaf.type != "float":
        return (
            f"{leaf.dtype}{list(leaf.shape)}" if leaf.shape or not leaf.numbers else f"{numbers(leaf)[0]:.6g}"
        )
    if leaf.form in ("exact", "array"):
        return leaf.text
    return f"a {leaf.type}" + (f" of {leaf.text}" if leaf.text else "")


def _excerpts(original: str, mutant: str) -> tuple[str, str]:
    """Two texts, cut down to the place where they part."""
    pairs = enumerate(zip(original, mutant, strict=False))
    shared = next((position for position, (a, b) in pairs if a != b), min(len(original), len(mutant)))
    start = max(0, shared - _SHOWN // 3) if max(len(original), len(mutant)) > _SHOWN else 0

    def cut(text: str) -> str:
        head = "..." if start else ""
        tail = "..." if len(text) > start + _SHOWN else ""
        return head + text[start : start + _SHOWN] + tail

    return cut(original), cut(mutant)


def _came_from_float32(values: Iterable[float]) -> bool:
    """`tensor.item()` gives a Python float with only the precision of its tensor."""
    return all(not value.is_integer() and array("f", [value])[0] == value for value in values)


def _unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _compare_numbers(original: Leaf, mutant: Leaf, precision: str) -> Difference | None:
    floating = _PRECISION_OF.get(original.dtype, original.dtype) in ROUNDING
    if original.numbers is None or mutant.numbers is None:
        return Difference("unknown" if floating else "value", "what it was", "another array")
    old, new = numbers(original), numbers(mutant)
    gaps = {
        position: abs(a - b) if math.isfinite(a) and math.isfinite(b) else math.inf
        for position, (a, b) in enumerate(zip(old, new, strict=True))
        if a != b and not (math.isnan(a) and math.isnan(b))
    }
    if not gaps:  # the sign of a zero, or integers too large for a float
        return None if floating else Difference("value", "what it was", "another array")
    worst, allowed = max(gaps, key=gaps.__getitem__), 0.0
    if floating:
        precision = precision_of([precision, original.dtype])
        if original.type == "float" and _came_from_float32([old[0], new[0]]):
            precision = precision_of([precision, "float32"])
        relative, absolute = ROUNDING[precision]
        # Only the elements that moved set the scale: a mask's -1e9 must not excuse the others.
        scale = max((abs(old[position]) for position in gaps if math.isfinite(old[position])), default=0)
        allowed = max(relative * scale, absolute)
    count = sum(gap > allowed for gap in gaps.values())
    digits = next((n for n in (6, 9, 12) if f"{old[worst]:.{n}g}" != f"{new[worst]:.{n}g}"), 17)
    parts = 2 if original.dtype.startswith("complex") else 1

    def shown(number: float) -> str:
        if original.dtype == "bool":
            return str(bool(number))
        return repr(number) if original.type == "float" else f"{number:.{digits}g}"

    return Difference(
        "value" if count else "rounding",
        shown(old[worst]),
        shown(new[worst]),
        _unravel(worst // parts, original.shape),
        count,
        len(old),
        gaps[worst],
        precision if floating else "",
    )


def compare_leaves(
    original: Leaf | None, mutant: Leaf | None, precision: str = "float64"
) -> Difference | None:
    """None if the two are the same. `precision` is that of the inputs from which they were computed."""
    if original is None or mutant is None:
        return Difference("presence", *_excerpts(_shown(original), _shown(mutant)))
    if original[:5] == mutant[:5]:
        return None
    if original.type != mutant.type:
        plain = "exact" in (original.form, mutant.form) and _shown(original) != _shown(mutant)
        if plain:
            return Difference("value", *_excerpts(_shown(original), _shown(mutant)))
        return Difference("type", original.type, mutant.type)
    if "opaque" in (original.form, mutant.form):
        return Difference("unknown", "", "")
    if original.form != "array":
        return Difference("value", *_excerpts(_shown(original), _shown(mutant)))
    if original.shape != mutant.shape:
        return Difference("shape", str(list(original.shape)), str(list(mutant.shape)))
    if original.dtype != mutant.dtype:
        return Difference("dtype", original.dtype, mutant.dtype)
    return _compare_numbers(original, mutant, precision)


def differences(
    original: Mapping[Key, Leaf], mutant: Mapping[Key, Leaf], precision: str = "float64"
) -> Iterator[tuple[Key, Difference]]:
    """Every leaf that is not the same on both sides, outermost first."""
    for key in dict.fromkeys([*original, *mutant]):
        if found := compare_leaves(original.get(key), mutant.get(key), precision):
            yield key, found
