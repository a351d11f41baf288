"""Find the two values that a failed check compared, and say how they differ."""

import ast
import contextlib
import math
import numbers
import reprlib
import traceback

ROUNDING = 1e-3  # of the largest value: about the precision of float16
MAX_VALUES = 10**6
# The comparing functions of libraries, each with the names of its two arguments.
_COMPARING = {
    "numpy.testing": [("actual", "desired"), ("x", "y")],
    "torch.testing": [("actual", "expected")],
    "unittest.case": [("first", "second")],
}


def values_in(error: BaseException) -> tuple[object, object] | None:
    """The actual and the expected value, from a property's error or from a library's frame."""
    with contextlib.suppress(AttributeError, ValueError, SyntaxError):
        return ast.literal_eval(error.actual), ast.literal_eval(error.expected)  # type: ignore[attr-defined]
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, scope = str(frame.f_globals.get("__name__")), frame.f_locals
        for library, pairs in _COMPARING.items():
            for actual, expected in pairs:
                if module.startswith(library) and actual in scope and expected in scope:
                    return scope[actual], scope[expected]
    return None


def _numbers(value: object) -> tuple[tuple[int, ...], list[float]]:
    """The shape and the values of a number, or of an array or nested list of them. Raises TypeError."""
    if math.prod(getattr(value, "shape", ())) > MAX_VALUES:
        raise TypeError
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real):
        return (), [value]  # type: ignore[list-item]
    if not isinstance(value, list | tuple):
        raise TypeError
    parts = [_numbers(part) for part in value]
    return (len(parts), *(parts[0][0] if parts else ())), [each for _, found in parts for each in found]


def _first_difference(actual: object, expected: object) -> str | None:
    """Where two lists that are too long to show first differ."""
    if isinstance(actual, list) and isinstance(expected, list) and len(expected) > 6:
        for index, (one, other) in enumerate(zip(actual, expected, strict=False)):
            if one != other:
                return f"{reprlib.repr(one)} against {reprlib.repr(other)} at index {index}"
    return None


def difference(actual: object, expected: object) -> tuple[str, bool]:
    """What was seen, as the rest of "the test sees ...", and whether that is only rounding."""
    if type(expected).__module__.startswith("_pytest"):  # pytest.approx
        expected = getattr(expected, "expected", expected)
    plain = f"{reprlib.repr(actual)} against {reprlib.repr(expected)}"
    try:
        (shape, got), (wanted_shape, wanted) = _numbers(actual), _numbers(expected)
    except TypeError:
        return _first_difference(actual, expected) or plain, False
    if shape == wanted_shape == ():
        plain = f"{got[0]:.6g} against {wanted[0]:.6g}" if isinstance(got[0], float) else plain
    if shape != wanted_shape or len(got) != len(wanted):
        return (f"shape {shape} against {wanted_shape}" if hasattr(actual, "shape") else plain), False
    if not all(map(math.isfinite, got)) and all(map(math.isfinite, wanted)):
        return "NaN or infinity in place of a number", False
    gaps = [abs(one - other) for one, other in zip(got, wanted, strict=True) if abs(one - other) > 0]
    size = max((abs(value) for value in wanted if math.isfinite(value)), default=0)
    fractional = any(isinstance(value, float) and not value.is_integer() for value in got + wanted)
    if gaps and fractional and max(gaps) <= ROUNDING * size:
        return f"a difference of only {max(gaps) / size:.0e} of the value, the size of a rounding error", True
    if gaps and (len(got) > 6 or (shape and fractional)):
        return f"{len(gaps)} of {len(got)} values off, by up to {max(gaps):.3g}", False
    return plain, False
