"""A function's numbers: finite values, and half precision."""

import math
from dataclasses import replace
from typing import Any

import torch

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.functions import FUNCTIONS, in_sizes, not_finite, unpadded
from headcheck.auditing.comparison import HALF, Comparison
from headcheck.auditing.subjects.functions import Function, Test, Values
from headcheck.properties.strategies.lines import FLOATS, INTEGERS
from headcheck.properties.strategies.shapes import LABELS, VALUES, Draw
from headcheck.support.invariances import Relation

NAN_VALUE = Fault(
    "nan-value",
    "A mean over nothing, 0 / 0, a softmax with every position masked, or a root or log outside its domain.",
    "Clamp the count or the argument. If such inputs cannot occur, say so: prob, float[B].abs() or T>=2.",
)
OVERFLOW = Fault(
    "overflow",
    "An exponential overflows, or a probability underflows to 0 before its log is taken.",
    "Use logsumexp, log_softmax, logsigmoid or softplus, or subtract the maximum first.",
)
WRONG_IN_HALF = Fault(
    "wrong-in-half",
    "In float16 a square or a sum overflows past 65,504, an epsilon rounds to 0, or -1e9 does not fit.",
    "Compute norms, sums and softmaxes in float32, and mask with torch.finfo(dtype).min.",
)
LARGE = 100.0  # a scale at which exp overflows in float32, and not in float64
GROSS = 0.05  # an error that rounding to half precision does not explain


def _usual(s: Function) -> list[Draw]:
    """The sample, and the same with all sizes equal."""
    return [s.sample, s.sample.resized(**dict.fromkeys(s.sample.sizes, 4))]


def special(s: Function) -> list[Draw]:
    """Zeros, ties, a label that occurs once and the like. Draws alone would miss them on some seeds."""
    usual = _usual(s)
    found = [replace(draw, values=values) for values in VALUES for draw in usual if s.line.named(*FLOATS)]
    return found + [replace(draw, labels=how) for how in LABELS for draw in usual if s.line.named(*INTEGERS)]


def scaled(s: Function, *scales: float) -> list[Draw]:
    """Draws without padding at other scales. At a large one, some have no small value."""
    usual = [unpadded(draw) for draw in _usual(s)]
    found = [replace(draw, scale=scale) for scale in scales for draw in usual]
    return found + [replace(draw, values="values beyond 1") for draw in found if draw.scale >= 10]


def described(draw: Draw) -> str:
    """The input in a few words."""
    if draw.scale != 1:
        return f"values of about {draw.scale:g}"
    return in_sizes(draw) if draw.values == "ordinary values" else draw.values


def mostly(test: Test) -> Test:
    """A test that is wrong only if it is so for other floats too, and so not by an accident of the draw."""

    def repeated(draw: Draw) -> Comparison | None:
        if not (found := test(draw)) or not found.wrong:
            return found
        again = (test(replace(draw, salt=draw.salt + n)) for n in (1, 2))
        return found if any(one and one.wrong for one in again) else Comparison(0)

    return repeated


def _is_degenerate(s: Function, draw: Draw) -> bool:
    """Whether a right function may give NaN, as a deviation of one value does, or a loss of one class."""
    values = s.values(draw)
    one_class = any(len(values[n][values[n] >= 0].unique()) < 2 for n in s.line.named(*INTEGERS))
    one_token = any(real.sum(1).max() == 1 for real in draw.real.values())
    return draw.values != "ordinary values" or 1 in draw.sizes.values() or one_class or one_token


@check("finite", on=FUNCTIONS, faults=[NAN_VALUE, OVERFLOW])
def finite(s: Function) -> Outcome:
    """No real output is NaN or +inf. If one is so only for zeros, ties, size 1 or huge values, it warns."""
    value = mostly(lambda draw: not_finite(s, draw))
    among = [*s.draws, *special(s)]
    if found := s.find(lambda draw: Comparison(0) if _is_degenerate(s, draw) else value(draw), among):
        return Finding(NAN_VALUE, f"With {described(found.draw)}, the result is not finite.", found)
    if found := s.find(value, [*among, *scaled(s, LARGE)]):
        fault = NAN_VALUE if found.draw.scale == 1 else OVERFLOW
        return Finding(fault, f"With {described(found.draw)}, the result is not finite.", found, fails=False)
    return ""


def _in_half(s: Function, draw: Draw, dtype: str) -> Comparison | None:
    """The real outputs in half precision, against those in float32 for the same rounded input."""
    half = draw.tensors(getattr(torch, dtype), s.device)
    wide: Values = half | {name: half[name].to(getattr(torch, s.dtype)) for name in s.line.named(*FLOATS)}
    parts = s.call(draw).parts("result")
    plain = Relation([], [(part, part) for part in parts])
    try:
        expected: Any = s.sides(wide, plain)[::2]
    except ModelError:
        return None
    names = {f"in_float32_{i}" if i else "in_float32": value.float() for i, value in enumerate(expected)}
    if any(value.isnan().any() or value.isposinf().any() for value in expected):
        return None
    with s.computing_in(dtype):
        relation = Relation([], list(zip(parts, names, strict=True)))
        found = s.compare(half | names, relation, GROSS, measures_noise=False)
    if not found or not found.wrong:
        return found
    found.draw, found.noise = draw, s.noise(wide, plain, draw.values != "ordinary values", dtype)
    found.tolerance = max(found.tolerance, 8 * found.noise)
    return found


def _smallest_alike(s: Function, test: Test, found: Comparison) -> Comparison:
    """The smallest input on which the result is wrong in the same way: finite, or not."""

    def alike(draw: Draw) -> Comparison | None:
        one = test(draw)
        return one if one and one.wrong and one.got.isfinite().all() == found.got.isfinite().all() else None

    return s.find(alike, [found.draw], may_skip=False) or found


@check("half-precision", on=FUNCTIONS, faults=[WRONG_IN_HALF])
def half_precision(s: Function) -> Outcome:
    """float16 agrees with float32, at a scale of 200 too. Infinity there, or NaN at zeros, only remarks."""
    if not s.line.named(*FLOATS) and not list(s.model.parameters()):
        raise Inapplicable("there is no float argument or weight")
    dtype = s.own_dtype if s.own_dtype in HALF else "float16"
    values, lines = s.sample.tensors(getattr(torch, dtype), s.device), [s.source()]
    try:
        with s.computing_in(dtype):
            s.run(values, lines)
    except ModelError as error:
        with s.computing_in("bfloat16"):
            if not s.runs(s.sample):
                raise Skip(f"it does not run in half precision ({error})") from None
        with s.computing_in(dtype):
            raised = s.shown(Comparison(math.inf, raised=str(error)), values, lines)
        message = "It raises in float16, and not in bfloat16."
        return Finding(WRONG_IN_HALF, message, raised, fails=s.own_dtype == dtype)
    test, remark = mostly(lambda draw: _in_half(s, draw, dtype)), None
    for changes in ({}, {"scale": 200.0}, {"values": "zeros"}):
        for draw in (s.sample, s.enlarged(s.sample)):
            if (found := test(replace(draw, **changes))) and found.wrong:
                is_finite = bool(found.got.isfinite().all())
                fails = not changes or (is_finite and "scale" in changes)
                found = _smallest_alike(s, test, found) if fails else found
                said = "finite and wrong" if is_finite else "not finite"
                message = f"In {dtype}, with {described(found.draw)}, the result is {said}."
                if fails:
                    return Finding(WRONG_IN_HALF, message, found)
                remark = remark or Finding(WRONG_IN_HALF, message, found, fails=False, usual=True)
    return remark or f"in {dtype}"
