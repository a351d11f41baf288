"""A function's numbers: finite values, gradients, and half precision."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.function_invariances import need_padded_axis, with_slack
from headcheck.auditing.checks.functions import FUNCTIONS, in_sizes, not_finite, unpadded
from headcheck.auditing.checks.gradients import GRADIENT_CUT, GRADIENT_NOT_FINITE
from headcheck.auditing.comparison import HALF, SMALLEST_SHARE, Comparison, epsilon, magnitude
from headcheck.auditing.subjects.functions import Function, Test, Values
from headcheck.auditing.subjects.signatures import Pooling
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
WRONG_GRADIENT = Fault(
    "wrong-gradient",
    "One path to the output is detached, or a backward of its own is wrong.",
    "Remove the detach, or mend the backward. If it is meant, detach that argument in the line, as in "
    "float[B D].detach(), or pass waive={'wrong-gradient': 'the reason'}.",
)
BACKWARD_RAISES = Fault(
    "backward-raises",
    "An in-place operation overwrites a tensor that the backward pass needs.",
    "Use the operation that returns a new tensor.",
)
PADDING_GETS_GRADIENT = Fault(
    "padding-gets-gradient",
    "Padding is overwritten through .data or under no_grad, which the backward pass does not see.",
    "Mask with masked_fill or torch.where.",
)
WRONG_IN_HALF = Fault(
    "wrong-in-half",
    "In float16 a square or a sum overflows past 65,504, an epsilon rounds to 0, or -1e9 does not fit.",
    "Compute norms, sums and softmaxes in float32, and mask with torch.finfo(dtype).min.",
)
LARGE = 100.0  # a scale at which exp overflows in float32, and not in float64
GROSS = 0.05  # an error that rounding to half precision does not explain
STEP = 1e-3  # of finite differences. Some layers compute in float32, whatever they are given
WAVE = "wave = lambda t: torch.arange(1, t.numel() + 1).square().sin().reshape(t.shape).to(t)"


def special(s: Function) -> list[Draw]:
    """Zeros, ties, a label that occurs once and the like. Draws alone would miss them on some seeds."""
    usual = [s.sample, s.sample.resized(**dict.fromkeys(s.sample.sizes, 4))]
    found = [replace(draw, values=values) for values in VALUES for draw in usual if s.line.named(*FLOATS)]
    return found + [replace(draw, labels=how) for how in LABELS for draw in usual if s.line.named(*INTEGERS)]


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


def _leaves(s: Function) -> dict[str, str]:
    """By name, the source of the list of each float argument, and of the trainable weights."""
    found = {name: f"[{name}]" for name in s.line.named(*FLOATS)}
    if any(p.requires_grad for p in s.model.parameters()):
        found["the weights"] = "[p for p in model.parameters() if p.requires_grad]"
    return found


def _forward(s: Function, draw: Draw) -> list[str]:
    """Statements that make `total`, a weighted sum of the real outputs, with a graph behind it."""
    floats, parts = s.line.named(*FLOATS), s.call(draw).parts("result")
    call = s.line.source({name: f"{name}.clone()" for name in (s.line.tensors if s.edits else ())})
    real = ", ".join(f"{part}.flatten()" for part in parts)
    return [
        *(f"{name}.requires_grad_()" for name in floats),
        f"result = {call}",
        f"real = torch.cat([{real}])" if len(parts) != 1 else f"real = {real}",
        WAVE,
        "total = (wave(real) * real)[real != -torch.inf].sum()",
    ]


def _backward(leaves: str) -> str:
    return f"gradients = torch.autograd.grad(total, {leaves}, materialize_grads=True)"


def _has_graph(s: Function, draw: Draw) -> bool:
    with contextlib.suppress(ModelError):
        [total] = s.run(s.values(draw), _forward(s, draw), "total")
        return bool(total.requires_grad and total.isfinite())
    return False


def _gradient_not_finite(s: Function, draw: Draw) -> Comparison | None:
    values, backward = s.values(draw), _backward(" + ".join(_leaves(s).values()))
    lines = [*_forward(s, draw), backward]
    try:
        total, gradients = s.run(values, lines, "total", "gradients")
    except ModelError as error:
        raised = Comparison(math.inf, raised=str(error), draw=draw)
        return s.shown(raised, values, lines) if _has_graph(s, draw) else None
    got = next((gradient for gradient in gradients if gradient.isnan().any()), None)
    if got is None or not total.isfinite():
        return Comparison(0)
    found = Comparison(math.inf, got=got, expected=got.nan_to_num(0, 0, 0), draw=draw)
    return s.shown(found, values, [*lines, "assert not any(g.isnan().any() for g in gradients)"])


@check("finite", on=FUNCTIONS, faults=[NAN_VALUE, OVERFLOW, GRADIENT_NOT_FINITE, BACKWARD_RAISES])
def finite(s: Function) -> Iterator[Finding | str]:
    """No value or gradient is NaN. A value that is so only for zeros, ties, size 1 or huge inputs warns."""
    value = mostly(lambda draw: not_finite(s, draw))
    among, large = [*s.draws, *special(s)], [replace(unpadded(s.sample), scale=LARGE)]
    if found := s.find(lambda draw: Comparison(0) if _is_degenerate(s, draw) else value(draw), among):
        yield Finding(NAN_VALUE, f"With {described(found.draw)}, the result is not finite.", found)
    elif found := s.find(value, [*among, *large]):
        fault = NAN_VALUE if found.draw.scale == 1 else OVERFLOW
        yield Finding(fault, f"With {described(found.draw)}, the result is not finite.", found, fails=False)
    if not _has_graph(s, s.sample):
        yield "no gradient to check"
        return
    gradient = mostly(lambda draw: _gradient_not_finite(s, draw))
    if found := s.find(gradient, among) or s.find(gradient, large, may_skip=False):
        if found.raised:
            yield Finding(BACKWARD_RAISES, "The backward pass raises.", found)
        else:
            message = f"With {described(found.draw)}, the result is finite and its gradient is NaN."
            yield Finding(GRADIENT_NOT_FINITE, message, found, fails=found.draw.scale == 1)


def _slope(s: Function, draw: Draw, name: str, directions: list[Tensor]) -> tuple[float, float]:
    """The slope of `total` by finite differences, and its noise, which is large near a kink."""
    values, lines = s.values(draw), _forward(s, draw)
    leaves: list[Tensor] = [values[name]] if name in values else s.run({}, [], _leaves(s)[name])[0]
    originals, totals = [leaf.data for leaf in leaves], []
    try:
        for steps in (-2, -1, 0, 1, 2):
            for leaf, original, direction in zip(leaves, originals, directions, strict=True):
                leaf.data = original + steps * STEP * direction
            total, real = s.tensors(values, lines, "total", "real")
            totals.append(float(total))
    finally:
        for leaf, original in zip(leaves, originals, strict=True):
            leaf.data = original
    far_back, back, here, on, far_on = totals
    slope, coarse = (on - back) / (2 * STEP), (far_on - far_back) / (4 * STEP)
    kink = abs((far_on - 2 * here + far_back) / 2 - 2 * (on - 2 * here + back)) / STEP
    rounding = epsilon(s.dtype) * max(1.0, magnitude(real)) * math.sqrt(len(real)) / STEP
    return slope, abs(slope - coarse) + kink + rounding


def _against_differences(s: Function, draw: Draw, name: str) -> Comparison | None:
    values, leaves = s.values(draw), _leaves(s)[name]
    # A weight's entry may rightly have no gradient, as an embedding's row for padding has none.
    direction = "wave(g)" if name in values else "wave(g) * (g != 0)"
    lines = [
        *_forward(s, draw),
        _backward(leaves),
        f"slope = sum((g * {direction}).sum() for g in gradients)",
    ]
    if name in s.line.named("prob") and not 0.01 < values[name].min() <= values[name].max() < 0.99:
        return None
    try:
        got, directions = s.run(
            values, [*lines, f"steps = [{direction} for g in gradients]"], "slope", "steps"
        )
        expected, noise = _slope(s, draw, name, directions)
    except ModelError:
        return None
    if not math.isfinite(float(got) + expected + noise):
        return None
    found = Comparison(abs(float(got) - expected), got=float(got), expected=expected, noise=noise, draw=draw)
    found.tolerance = 8 * noise + 1e-3 * abs(expected)
    check = f"assert abs(slope - {expected:.6g}) <= {found.tolerance:.2g}  # by finite differences"
    return s.shown(found, values, [*lines, check])


def _reached(s: Function, draw: Draw) -> list[str]:
    """The arguments, and the weights, to which some gradient comes."""
    if not _has_graph(s, draw):
        return []
    asked = [
        f"torch.autograd.grad(total, {x}, allow_unused=True, retain_graph=True)" for x in _leaves(s).values()
    ]
    found = zip(_leaves(s), s.run(s.values(draw), _forward(s, draw), *asked), strict=True)
    return [name for name, gradients in found if any(g is not None and g.any() for g in gradients)]


def _no_gradient(s: Function) -> Finding:
    """No gradient comes back. That is right if none was asked for, or if the result is a step function."""
    values, draw, sources = s.values(s.sample), s.sample, s.line.arguments()
    lines = _forward(s, draw)
    given = s.run(values, lines[: len(s.line.named(*FLOATS))], *(sources[name] for name in s.line.passed))
    if not any(getattr(one, "requires_grad", False) for one in given) and "the weights" not in _leaves(s):
        raise Inapplicable("no argument or weight takes a gradient")
    if all(output.startswith("torch.as_tensor") for output in s.outputs):
        raise Inapplicable("the result is no tensor")
    for name, leaves in _leaves(s).items():
        [directions] = s.run(values, [WAVE, f"leaves = {leaves}"], "[wave(leaf) for leaf in leaves]")
        slope, noise = _slope(s, draw, name, directions)
        if abs(slope) > 8 * noise:
            check = (
                f"assert total.requires_grad and any(g.any() for g in {_backward(leaves).partition('= ')[2]})"
            )
            found = s.shown(Comparison(abs(slope), got=0.0, expected=slope), values, [*lines, check])
            advice = "If that is meant, say so in the line: float[B D].detach()."
            return Finding(GRADIENT_CUT, f"No gradient reaches {' or '.join(_leaves(s))}. {advice}", found)
    raise Inapplicable("the result does not change smoothly with any argument or weight")


@check("gradients", on=FUNCTIONS, faults=[GRADIENT_CUT, WRONG_GRADIENT, GRADIENT_NOT_FINITE])
def gradients(s: Function) -> Outcome:
    """Some gradient arrives, and each that does agrees with finite differences."""
    if not _leaves(s):
        raise Inapplicable("there is no float argument or trainable weight")
    with s.computing_in(s.widest):
        if (found := _gradient_not_finite(s, s.sample)) and found.wrong and not found.raised:
            return Finding(GRADIENT_NOT_FINITE, "The gradient for ordinary values is NaN.", found)
        larger = s.enlarged(s.sample)
        if not (reached := _reached(s, s.sample) or _reached(s, larger)):
            return _no_gradient(s)
        pinned = [s.sample, replace(s.sample, scale=3.0), unpadded(s.draws[-1]), s.draws[-2], larger]
        for name in reached:
            test = mostly(lambda draw, name=name: _against_differences(s, draw, name))  # type: ignore[misc]
            if found := s.find(test, pinned):
                message = f"By finite differences a slope is {found.expected:.4g}, "
                message += f"and by the gradient of {name} it is {found.got:.4g}."
                # A step function with a gradient is a straight-through estimator.
                return Finding(WRONG_GRADIENT, message, found, fails=found.expected != 0)
    without = [name for name in _leaves(s) if name not in reached]
    return f"none reaches {' or '.join(without)}" if without else ""


@check("padding-gradient", on=(Function, Pooling), needs=["padding"], faults=[PADDING_GETS_GRADIENT])
def padding_gradient(s: Function) -> Outcome:
    """No gradient flows from a real output into the padding."""
    need_padded_axis(s)
    floats = [n for n in s.line.named(*FLOATS) if any(map(s.sample.real_along, s.line.tensors[n].axes))]
    if not floats or not _has_graph(s, s.sample):
        raise Inapplicable("no argument with a padded axis gets a gradient")
    if s.padding_leaks:
        raise Skip("padding changes the result itself")

    def leaked(draw: Draw) -> Comparison | None:
        call, lines = s.call(draw), [*_forward(s, draw), _backward(f"[{', '.join(floats)}]")]
        places = [
            f"gradients[{i}]{at}" for i, name in enumerate(floats) for at in call.places(name, call.padding)
        ]
        return s.compare(
            draw, Relation(lines, [(place, f"0 * {place}") for place in places]), 10 * SMALLEST_SHARE
        )

    with s.computing_in(s.widest):
        found = s.find(leaked, s.usual, with_slack)
    return Finding(PADDING_GETS_GRADIENT, "A padded position gets a gradient.", found) if found else ""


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
        return Finding(
            WRONG_IN_HALF, "It raises in float16, and not in bfloat16.", raised, fails=s.own_dtype == dtype
        )
    usual, remark = [s.sample, s.enlarged(s.sample)], None
    for changes in ({}, {"scale": 200.0}, {"values": "zeros"}):
        for draw in usual:
            found = mostly(lambda one: _in_half(s, one, dtype))(replace(draw, **changes))
            if found and found.wrong:
                is_finite = bool(found.got.isfinite().all())
                said = "finite and wrong" if is_finite else "not finite"
                message = f"In {dtype}, with {described(found.draw)}, the result is {said}."
                if not changes or (is_finite and "scale" in changes):
                    return Finding(WRONG_IN_HALF, message, found)
                remark = remark or Finding(WRONG_IN_HALF, message, found, fails=False, usual=True)
    return remark or f"in {dtype}"
