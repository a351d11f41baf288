"""A function's gradients: they arrive, are finite, agree with finite differences and avoid the padding."""

import contextlib
import math
from dataclasses import replace

import torch
from torch import Tensor

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.function_invariances import need_padded_axis, with_slack
from headcheck.auditing.checks.function_numerics import LARGE, described, mostly, scaled, special
from headcheck.auditing.checks.functions import FUNCTIONS, unpadded
from headcheck.auditing.checks.gradients import GRADIENT_CUT, GRADIENT_NOT_FINITE
from headcheck.auditing.comparison import SMALLEST_SHARE, Comparison, epsilon, magnitude
from headcheck.auditing.subjects.functions import Function, Values
from headcheck.auditing.subjects.signatures import Pooling
from headcheck.properties.strategies.lines import FLOATS
from headcheck.properties.strategies.shapes import Draw
from headcheck.support.invariances import Relation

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
STEP = 1e-3  # of finite differences. Some layers compute in float32, whatever they are given
WAVE = "wave = lambda t: torch.arange(1, t.numel() + 1).square().sin().reshape(t.shape).to(t)"
WEIGHTS = "the weights"
SATURATED = 10.0  # a scale at which a sigmoid is exactly 1 in float32, and exp does not overflow
NO_GRADIENT = "If it needs no gradient, say so in the line: float[B D].detach()."


def _leaves(s: Function) -> dict[str, str]:
    """By name, the source of the list of each float argument, and of the trainable weights."""
    found = {name: f"[{name}]" for name in s.line.named(*FLOATS)}
    if any(p.requires_grad for p in s.model.parameters()):
        found[WEIGHTS] = "[p for p in model.parameters() if p.requires_grad]"
    return found


def _forward(s: Function, draw: Draw) -> list[str]:
    """Statements that make `total`, a weighted sum of the real outputs, with a graph behind it."""
    floats, parts = s.line.named(*FLOATS), s.call(draw).parts("result")
    real = ", ".join(f"{part}.flatten()" for part in parts)
    return [
        *(f"{name}.requires_grad_()" for name in floats),
        f"result = {s.source()}",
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


@check("finite-gradients", on=FUNCTIONS, faults=[GRADIENT_NOT_FINITE, BACKWARD_RAISES])
def finite_gradients(s: Function) -> Outcome:
    """A finite result has no NaN gradient: at zeros, at ties, or where a sigmoid saturates."""
    if not _has_graph(s, s.sample):
        raise Inapplicable("the result has no gradient")
    test = mostly(lambda draw: _gradient_not_finite(s, draw))
    if not (found := s.find(test, [*s.draws, *special(s), *scaled(s, SATURATED), *scaled(s, LARGE)])):
        return ""
    if found.raised:
        return Finding(BACKWARD_RAISES, "The backward pass raises.", found)
    message = f"With {described(found.draw)}, the result is finite and its gradient is NaN. {NO_GRADIENT}"
    return Finding(GRADIENT_NOT_FINITE, message, found, fails=found.draw.scale != LARGE)


def _slope(
    s: Function, values: Values, lines: list[str], leaves: list[Tensor], directions: list[Tensor]
) -> tuple[float, float]:
    """The slope of `total` by finite differences, and its noise, which is large near a kink."""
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
    slope, steps = f"sum((g * {direction}).sum() for g in gradients)", f"[{direction} for g in gradients]"
    lines = [*_forward(s, draw), _backward(leaves), f"slope = {slope}"]
    if name in s.line.named("prob") and not 0.01 < values[name].min() <= values[name].max() < 0.99:
        return None
    try:
        got, directions = s.run(values, lines, "slope", steps)
        tensors = [values[name]] if name in values else s.run({}, [], leaves)[0]
        expected, noise = _slope(s, values, _forward(s, draw), tensors, directions)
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
    ask = "torch.autograd.grad(total, {}, allow_unused=True, retain_graph=True)"
    given = s.run(s.values(draw), _forward(s, draw), *map(ask.format, _leaves(s).values()))
    found = zip(_leaves(s), given, strict=True)
    return [name for name, gradients in found if any(g is not None and g.any() for g in gradients)]


def _cut(s: Function, name: str) -> Comparison | None:
    """Whether the result changes with an argument that gets no gradient, or with such weights."""
    values, lines = s.values(s.sample), _forward(s, s.sample)
    lines.append("grad = torch.autograd.grad")
    arrives = "total.requires_grad and grad(total, {}, retain_graph=True, materialize_grads=True)[0].any()"
    if name in values:
        tensors, assertion = [values[name]], f"assert {arrives.format(name)}"
    else:
        unreached = f"[p for p in {_leaves(s)[name]} if not ({arrives.format('p')})]"
        [tensors], assertion = s.run(values, lines, unreached), f"assert not {unreached}"
    slope, noise = _slope(s, values, lines, tensors, [torch.randn_like(tensor) for tensor in tensors])
    if not abs(slope) > 8 * noise:
        return None
    return s.shown(Comparison(abs(slope), got=0.0, expected=slope), values, [*lines, assertion])


def _is_asked_for(s: Function) -> bool:
    """Whether the line leaves some argument its gradient."""
    asks = [f"{name}.requires_grad_()" for name in s.line.named(*FLOATS)]
    given = s.run(s.values(s.sample), asks, *(s.line.arguments()[name] for name in s.line.passed))
    return any(getattr(one, "requires_grad", False) for one in given)


def _rounded(s: Function) -> Comparison | None:
    """Whether the result has a graph and grows or falls with its arguments, yet no input gives a gradient."""
    larger = replace(s.sample, scale=SATURATED)
    if not (_has_graph(s, s.sample) and _has_graph(s, larger)):
        return None
    [usual], [large] = (s.run(s.values(draw), _forward(s, draw), "total") for draw in (s.sample, larger))
    slope = float((large - usual).detach()) / (SATURATED - 1)
    if not slope or any(_reached(s, draw) for draw in [*s.draws, larger]):
        return None
    lines = [*_forward(s, s.sample), _backward(" + ".join(_leaves(s).values()))]
    found = Comparison(abs(slope), got=0.0, expected=slope)
    return s.shown(found, s.values(s.sample), [*lines, "assert any(g.any() for g in gradients)"])


def _no_gradient(s: Function) -> Finding:
    """No gradient comes back. That is right if none was asked for, or for a step function with no graph."""
    if not _is_asked_for(s) and WEIGHTS not in _leaves(s):
        raise Inapplicable("no argument or weight takes a gradient")
    if all(output.startswith("torch.as_tensor") for output in s.outputs):
        raise Inapplicable("the result is no tensor")
    for name in _leaves(s):
        if found := _cut(s, name):
            message = f"No gradient reaches {' or '.join(_leaves(s))}. {NO_GRADIENT}"
            return Finding(GRADIENT_CUT, message, found)
    if found := _rounded(s):
        return Finding(GRADIENT_CUT, f"Every gradient is zero, as after round or sign. {NO_GRADIENT}", found)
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
        if reached == [WEIGHTS] and _is_asked_for(s) and (found := _cut(s, s.line.named(*FLOATS)[0])):
            message = f"No gradient reaches an argument, so no layer below this one trains. {NO_GRADIENT}"
            return Finding(GRADIENT_CUT, message, found, fails=False)
        if WEIGHTS in _leaves(s) and (found := _cut(s, WEIGHTS)):
            message = "Some trainable weights change the result, and get no gradient."
            return Finding(GRADIENT_CUT, message, found, fails=False)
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
        pairs = []
        for i, name in enumerate(floats):
            pairs += [
                (f"gradients[{i}]{at}", f"0 * gradients[{i}]{at}") for at in call.places(name, call.padding)
            ]
        return s.compare(draw, Relation(lines, pairs), 10 * SMALLEST_SHARE)

    with s.computing_in(s.widest):
        found = s.find(leaked, s.usual, with_slack)
    return Finding(PADDING_GETS_GRADIENT, "A padded position gets a gradient.", found) if found else ""
