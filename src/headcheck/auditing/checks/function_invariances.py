"""A function's real outputs must not depend on padding, on other rows, or on later positions."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.causality import SEES_FUTURE
from headcheck.auditing.checks.functions import (
    FUNCTIONS,
    WRONG_SHAPE,
    fails_at_any_size,
    unpadded,
    wrong_call,
    wrong_call_told,
)
from headcheck.auditing.checks.padding import (
    HEAD_FAULTS,
    HEAD_READS_PADDING,
    NAN_FROM_PADDING,
    PADDING_RAISES,
    RNN_READS_PADDING,
    ROWS_INTERACT,
    head_fault,
    note_side,
    unpacked_rnns,
)
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.preserving import preserved
from headcheck.auditing.subjects.functions import LONG, Function
from headcheck.auditing.subjects.signatures import Pooling
from headcheck.properties.strategies.lines import FLOATS, INTEGERS, size_of
from headcheck.properties.strategies.shapes import SIDES, Draw
from headcheck.support.invariances import Positions, Relation

READS_PADDING = Fault(
    "reads-padding",
    "What stands in the padding reaches a real output: the mask is unused, inverted, multiplied in before a "
    "softmax or on the wrong axis, or a convolution, a norm or a reshape mixes positions.",
    "Mask each step that mixes positions. If the padding must hold zeros, say so in the line: "
    "float[B T D] * mask[..., None].",
)
DEPENDS_ON_WIDTH = Fault(
    "depends-on-width",
    "The amount of padding matters: a count, a scale or a position is taken from the padded length, or "
    "padding that was set to zero still counts in a mean, a maximum or a softmax.",
    "Take them from the mask. If the width is meant to count, give it a fixed size, as in mask[B 6].",
)
LOSS_NOT_MEAN = Fault(
    "loss-not-mean",
    "The rows' losses are not averaged: often [B, 1] is broadcast against [B], or the divisor is wrong.",
    "Give outputs and targets one shape, compute a loss for each row, and take the mean last.",
)
FUNCTION_LEAKS = (*HEAD_FAULTS, READS_PADDING, DEPENDS_ON_WIDTH, RNN_READS_PADDING, WRONG_SHAPE)
OTHER = (2.5, -2.5)  # values to put in place of ordinary ones
COUPLED = "If the rows are meant to be coupled, use another letter than B."


def with_slack(draw: Draw) -> Draw:
    """The draw with padding in every row."""
    wider = {axis: draw.sizes[axis] + 1 for axis in draw.line.padded if axis in draw.sizes}
    return draw if min(draw.pads) else replace(draw.resized(**wider), pads=tuple(n + 1 for n in draw.pads))


def need_padded_axis(s: Function) -> None:
    """Skip a check unless the line has padding, and says where it is."""
    if not s.line.padded:
        raise Inapplicable("the line has no mask, lengths or labels")
    if not all(s.follows(one.axes, *s.line.padded) for one in s.line.tensors.values()):
        raise Skip("an argument's axis joins a padded size with another, so its padding is not known")


def need_rows(s: Function) -> None:
    """Skip a check unless the line has independent rows, and says where they are."""
    if not any("B" in one.axes for one in s.line.tensors.values()) or "B" in s.line.padded:
        raise Inapplicable("the line has no rows B")
    if not all(s.follows(one.axes, "B", *s.line.padded) for one in s.line.tensors.values()):
        raise Skip("an argument's axis joins B or a padded size with another, so its rows are not known")


def _fills(s: Function, draw: Draw, number: float, kinds: tuple[str, ...]) -> dict[str, str]:
    """For each tensor of these kinds, a value that it may hold."""
    fills = {}
    for name in s.line.named(*kinds):
        one = s.line.tensors[name]
        if one.kind in INTEGERS:
            fills[name] = str(size_of(one.bound, draw.sizes) - 1 if number > 0 else 0)
        elif not math.isfinite(number):
            fills[name] = f"float('{number}')"
        else:
            fills[name] = f"{number if one.kind == 'float' else 0.5 + math.copysign(0.4, number):g}"
    return fills


def _refilled(
    s: Function,
    draw: Draw,
    numbers: tuple[float, ...],
    kinds: tuple[str, ...],
    *where: Mapping[str, Positions],
) -> Comparison | None:
    """The first of these values that changes an output, if put in the padding, or `where`."""
    call, found = s.call(draw, lambda axes: not where or bool(where[0].keys() & axes)), None
    for number in numbers:
        found = s.compare(draw, call.refilled(_fills(s, draw, number, kinds), *where)) or found
        if found and found.wrong:
            break
    return found


def _leak(s: Function, found: Comparison) -> Fault:
    """How padding gets in."""
    draw = found.draw
    if not found.got.isfinite().all():
        return NAN_FROM_PADDING
    with contextlib.suppress(ModelError):
        if (head := s.head()) and (fault := head_fault(head, "left" if draw.side == "left" else "right")):
            return fault
    if unpacked_rnns(s.model, lambda: s.runs(draw)):
        return RNN_READS_PADDING
    if s.kind == "pooling":
        return HEAD_READS_PADDING
    changed = _refilled(s, draw, OTHER, (*FLOATS, "ids"))
    return READS_PADDING if changed and changed.wrong else DEPENDS_ON_WIDTH


def _on_sides(s: Function, sides: tuple[str, ...]) -> Finding | None:
    def padded(draw: Draw) -> Draw:
        return with_slack(draw if draw.side in sides else replace(draw, side=sides[0]))

    def refused(draw: Draw) -> Comparison:
        found = fails_at_any_size(s, draw, [])
        return Comparison(0) if found.wrong and wrong_call(s, unpadded(draw)).wrong else found

    if found := s.find(refused, adapt=padded):
        advice = "If it takes only batches in which some row is full, pass batching='tight', or 'sorted'."
        message = f"{wrong_call_told(found)} Without padding it is right. {advice}"
        return Finding(PADDING_RAISES if found.raised else WRONG_SHAPE, message, found)
    if s.options.batching or not set(s.line.padded) <= set(s.line.least):
        raise Inapplicable("the width is not free; batch-company and padding-values cover the padding")
    if found := s.find(lambda draw: s.compare(draw, s.call(draw).unpadded()), s.and_longer(), padded):
        where = "between tokens" if found.draw.side == "gaps" else f"on the {found.draw.side}"
        return Finding(_leak(s, found), f"Padding {where} changes the result.", found)
    return None


@check("padding", on=(Function, Pooling), faults=FUNCTION_LEAKS)
def padding(s: Function) -> Outcome:
    """More padding changes no real output, on the side that `padding_side` names."""
    need_padded_axis(s)
    finding = _on_sides(s, SIDES[s.side])
    if finding:
        s.result.facts[finding.comparison.draw.side] = "refused" if finding.comparison.raised else "unsafe"
        return finding
    s.result.facts |= dict.fromkeys(SIDES[s.side], "safe")
    return f"{' and '.join(SIDES[s.side][:2])} padding is safe"


@check("padding-other-side", on=Pooling, needs=["padding"], faults=FUNCTION_LEAKS)
def padding_other_side(s: Function) -> Outcome:
    """Padding on the other side, and gaps, change nothing either. It only remarks."""
    finding = _on_sides(s, (s.other_side,))
    note_side(s, s.other_side, finding.comparison if finding else None)
    if finding:
        finding.message += f" Pass --padding-side {s.other_side} if that is how you pad."
    elif not s.padding_leaks:
        finding = _on_sides(s, ("gaps",))
    return replace(finding, fails=False, usual=True) if finding else f"{s.other_side} padding is safe"


def in_company(draw: Draw) -> Draw:
    """The draw with at least two rows."""
    return draw.resized(B=max(2, draw.sizes["B"]))


def _needs_level_rows(s: Function) -> bool:
    """Whether a row cannot be compared with itself unpadded: padding leaks, or its width is fixed."""
    return s.padding_leaks or not set(s.line.padded) <= set(s.line.least)


@check("batch-company", on=FUNCTIONS, needs=["padding"], faults=[ROWS_INTERACT, *FUNCTION_LEAKS])
def batch_company(s: Function) -> Outcome:
    """A row of `B` gives the same output alone and among other rows."""
    need_rows(s)
    if not any("B" in axes for axes in s.outputs.values()):
        raise Inapplicable("no output has the axis B")

    def alone(draw: Draw) -> Comparison | None:
        call, count = s.call(draw, lambda axes: axes.count("B") == 1), draw.sizes["B"]
        rows = (s.compare(draw, call.alone(row)) for row in dict.fromkeys([count - 1, 0, 1]))
        return max(filter(None, rows), key=lambda found: found.wrong, default=None)

    level = _needs_level_rows(s)
    found = s.find(alone, s.and_longer(LONG[:1]), lambda d: in_company(unpadded(d) if level else d))
    if not found:
        return "among rows of equal length" if level else ""
    if s.options.batching and (even := alone(unpadded(found.draw))) and not even.wrong:
        return Finding(_leak(s, found), "A short row's output in a batch is not its output alone.", found)
    return Finding(ROWS_INTERACT, f"A row's output in a batch is not its output alone. {COUPLED}", found)


def _weightings(s: Function, draw: Draw) -> Iterator[tuple[list[int], int]]:
    """The weights and the divisor of a mean, a sum, and each mean by tokens. A shifted loss has one fewer."""
    rows = draw.sizes["B"]
    yield from (([1] * rows, divisor) for divisor in (rows, 1))
    lengths = [real.sum(1) for axis, real in draw.real.items() if s.line.padded[axis] == "B"]
    for counts in (*lengths, *(n - 1 for n in lengths), *(n * m for n in lengths for m in lengths)):
        if counts.any():
            yield counts.tolist(), int(counts.sum())


def averaged(s: Function, draw: Draw, output: str, ways: int | None = None) -> Comparison | None:
    """A scalar against the first `ways` to average its rows: one that fits, or else the closest."""
    call, tried = s.call(draw), []
    for weights, divisor in list(_weightings(s, draw))[:ways]:
        if found := s.compare(draw, call.average(output, weights, divisor)):
            if not found.expected.isfinite().all():
                continue
            if not found.wrong:
                return found
            tried.append(found)
    has_lone_token = any(real.sum(1).min() == 1 for real in draw.real.values())
    return None if has_lone_token else min(tried, key=lambda found: found.error, default=None)


@check("loss-mean", on=Function, needs=["padding"], faults=[LOSS_NOT_MEAN])
def scalar_over_rows(s: Function) -> Outcome:
    """A scalar over `B` is the rows' mean, their sum, or their mean weighted by tokens or by class."""
    need_rows(s)
    if not (scalars := [output for output, axes in s.outputs.items() if not axes]):
        raise Inapplicable("no output is a scalar")

    def compared(output: str, draw: Draw) -> Comparison | None:
        found = averaged(s, draw, output)
        if found and found.wrong and s.line.named(*INTEGERS):
            # Class weights cancel where there is one class, and keep a mean between the rows' own values.
            rows = s.call(draw).average(output, [1] * draw.sizes["B"], 1)
            own = s.tensors(s.values(draw), rows.lines, *rows.pairs[0][1].split(" + "))
            slack = found.tolerance * (1 + abs(float(found.got)))
            if np.nanmin(own) - slack <= float(found.got) <= np.nanmax(own) + slack:
                return averaged(s, replace(draw, labels="all the last"), output)
        return found

    level = _needs_level_rows(s)
    for test in [functools.partial(compared, output) for output in scalars]:
        if found := s.find(test, adapt=lambda draw: in_company(unpadded(draw) if level else draw)):
            message = f"A batch gives {float(found.got):.6g}, which is no mean or sum of its rows. {COUPLED}"
            return Finding(LOSS_NOT_MEAN, message, found)
    return "among rows of equal length" if level else ""


def _in_padding(s: Function, numbers: tuple[float, ...], kinds: tuple[str, ...]) -> Comparison | None:
    need_padded_axis(s)
    axes = {axis for name in s.line.named(*kinds) for axis in s.line.tensors[name].axes}
    if not any(map(s.sample.real_along, axes)):
        raise Inapplicable(f"no {' or '.join(kinds)} argument has a padded axis")
    if s.padding_leaks:
        raise Skip("padding changes the result even when it holds ordinary values")
    among = s.draws if numbers == OTHER else s.usual
    return s.find(lambda draw: _refilled(s, draw, numbers, kinds), among, with_slack)


def _in_training(s: Function) -> Comparison | None:
    """Other values in the padding, with the statistics of a batch norm and one seed for dropout."""
    seeded = ["model.train()", "torch.manual_seed(0)", f"result = {s.source()}", "torch.manual_seed(0)"]

    def refilled(draw: Draw) -> Comparison | None:
        lines, pairs = s.call(draw).refilled(_fills(s, draw, OTHER[0], (*FLOATS, "ids")))
        same = s.compare(draw, Relation([*seeded, f"changed = {s.source()}"], pairs))
        if not same or same.wrong:
            return None
        return s.compare(draw, Relation([*seeded, *lines], pairs))

    with preserved(s.model):
        return s.find(refilled, s.usual, with_slack, may_skip=False)


@check("padding-values", on=Function, needs=["padding"], faults=[READS_PADDING])
def padding_values(s: Function) -> Outcome:
    """Other values in the padding change no real output. If only huge ones do, it remarks."""
    if found := _in_padding(s, OTHER, (*FLOATS, "ids")):
        return Finding(READS_PADDING, "Other values in the padding change a real output.", found)
    if s.was_training and list(s.model.buffers()) and (found := _in_training(s)):
        message = "In training mode, other values in the padding change a real output."
        return Finding(READS_PADDING, f"{message} If only inference counts, call eval().", found)
    if s.line.named("float") and (found := _in_padding(s, (6e4, -6e4), (*FLOATS, "ids"))):
        message = "Huge values in the padding change a real output."
        return Finding(READS_PADDING, message, found, fails=False, usual=True)
    return ""


@check("masked-ids", on=Pooling, needs=["padding"], faults=[HEAD_READS_PADDING])
def large_padding(s: Function) -> Outcome:
    """Large values in padding change nothing."""
    found = _in_padding(s, (6e4, -6e4), FLOATS)
    return Finding(HEAD_READS_PADDING, "Large values in padding change the result.", found) if found else ""


@check("nan-padding", on=(Function, Pooling), needs=["padding"], faults=[NAN_FROM_PADDING])
def nan_padding(s: Function) -> Outcome:
    """NaN and infinity in padding do not leak. It only remarks, except of a pooling function."""
    if found := _in_padding(s, (math.nan, math.inf, -math.inf), FLOATS):
        message = "NaN or infinity in padding reaches the result."
        return Finding(NAN_FROM_PADDING, message, found, fails=s.kind == "pooling", usual=True)
    return ""


@check("causality", on=Function, faults=[SEES_FUTURE])
def causality(s: Function) -> Outcome:
    """No output with the `causal` axis depends on later positions."""
    if not (axis := s.options.causal):
        raise Inapplicable("no axis is said to be causal")

    def changed_later(draw: Draw) -> Comparison | None:
        size, found = draw.sizes[axis], None
        real = draw.real.get(axis, np.ones((1, size), dtype=bool))
        for start in dict.fromkeys(at for at in (size - 1, 1, size // 2, 2 * size // 3) if 0 < at < size):
            early = {axis: np.broadcast_to(np.arange(size) < start, real.shape)}
            earlier, own = s.positions(draw, early), s.positions(draw, {axis: real})
            changed, compared = {}, s.positions(draw, draw.real)
            for name, one in own.items():
                rows = list(zip(one.each, earlier[name].each, strict=True))
                changed[name] = one._replace(each=[[at for at in a if at not in b] for a, b in rows])
                compared[name] = one._replace(each=[[at for at in a if at in b] for a, b in rows])
            found = _refilled(s, draw, OTHER, (*FLOATS, *INTEGERS), changed, compared) or found
            if found and found.wrong:
                break
        return found

    if found := s.find(changed_later, s.and_longer()):
        return Finding(SEES_FUTURE, f"Other values at later positions of {axis} change an output.", found)
    return ""
