"""What must hold of each call of a function: its shapes, that it repeats, and that it edits nothing."""

import math
from dataclasses import replace

import torch

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, check
from headcheck.auditing.checks.basics import BATCH_AXIS, CONSTANT_OUTPUT, NONDETERMINISTIC, NOT_FINITE
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.subjects.functions import Function
from headcheck.auditing.subjects.signatures import PairLoss, Pooling
from headcheck.properties.strategies.lines import size_of
from headcheck.properties.strategies.shapes import SPREAD, VALUES, Draw
from headcheck.support.invariances import Relation

FUNCTIONS = (Function, Pooling, PairLoss)
WRONG_SHAPE = Fault(
    "wrong-shape",
    "An axis is dropped, swapped or broadcast: squeeze() with no axis, or [B] against [B, 1].",
    "Name each axis. If the function is right, correct the line; _ stands for any size.",
)
RAISES = Fault(
    "raises",
    "The function assumes something of its sizes, or broadcasts in a way that fits only when two are equal.",
    "If it needs such sizes, say so in the line: 8 is a fixed size, T>=3 a least one, and 2*D an even one.",
)
ARGUMENT_CHANGED = Fault(
    "argument-changed",
    "An in-place operation, such as x /= y, x[i] = y or masked_fill_, writes to the caller's tensor.",
    "Use the operation that returns a new tensor. If it is meant, pass a copy: float[B D].clone().",
)
STRIDES_MATTER = Fault(
    "strides-matter",
    "The function assumes contiguous memory: view, as_strided or a kernel of its own.",
    "Use reshape, or call contiguous() first.",
)
LAYOUTS = ("{}.transpose(0, -1).contiguous().transpose(0, -1)", "{}.repeat_interleave(2, -1)[..., 1::2]")


def unpadded(draw: Draw) -> Draw:
    """The draw with every position real."""
    return replace(draw, pads=(0,))


def in_sizes(draw: Draw) -> str:
    """Such as "B = 1, T = 3"."""
    return ", ".join(f"{letter} = {size}" for letter, size in draw.sizes.items()) or "its fixed sizes"


def wrong_call(s: Function, draw: Draw) -> Comparison:
    """Whether the call raises, or gives other shapes than the line says."""
    values, lines = s.values(draw), [f"result = {s.source()}"]
    sources = [output.format("result") for output in s.outputs]
    try:
        shapes = s.run(values, lines, *(f"{source}.shape" for source in sources))
    except ModelError as error:
        return s.shown(Comparison(math.inf, raised=str(error), draw=draw), values, [*lines, *sources[1:]])
    for source, shape, axes in zip(sources, shapes, s.outputs.values(), strict=True):
        free = iter(shape)
        wanted = tuple(size_of(axis, {**draw.sizes, "_": next(free, 1)}) for axis in axes)
        if shape != wanted:
            found = Comparison(1, got=torch.tensor(shape), expected=torch.tensor(wanted), draw=draw)
            return s.shown(found, values, [*lines, f"assert {source}.shape == {wanted}"])
    return Comparison(0)


def fails_at_any_size(s: Function, draw: Draw, refusals: list[Comparison]) -> Comparison:
    """`wrong_call`, but raising because a size is small, or past some limit, only goes into `refusals`."""
    found = wrong_call(s, draw)
    is_ordinary = all(1 < size <= s.line.least[letter] + SPREAD for letter, size in draw.sizes.items())
    if found.raised and (not is_ordinary or s.runs(s.enlarged(draw))):
        refusals.append(found)
        return Comparison(0)
    return found


def wrong_call_told(found: Comparison) -> str:
    """What `wrong_call` found."""
    if found.raised:
        return f"With {in_sizes(found.draw)}, the function raises."
    return f"With {in_sizes(found.draw)}, the shape is {found.got.tolist()}, not {found.expected.tolist()}."


def not_finite(s: Function, draw: Draw) -> Comparison | None:
    """Whether a real output is NaN or +inf. A log-probability or a mask may well be -inf."""
    values, lines, parts = s.values(draw), [f"result = {s.source()}"], s.call(draw).parts("result")
    try:
        outputs = dict(zip(parts, s.tensors(values, lines, *parts), strict=True))
    except ModelError:
        return None
    for part, got in outputs.items():
        if not (got < math.inf).all():
            found = Comparison(math.inf, got=got, expected=got.nan_to_num(0, 0, 0), draw=draw)
            return s.shown(found, values, [*lines, f"assert ({part} < torch.inf).all()"])
    return Comparison(0) if parts else None


@check("determinism", on=FUNCTIONS, faults=[NONDETERMINISTIC], first=True)
def determinism(s: Function) -> Outcome:
    """One input gives one result."""

    def twice(draw: Draw) -> Comparison | None:
        pairs = [(output.format("again"), output.format("result")) for output in s.outputs]
        lines = [f"result = {s.source()}", f"again = {s.source()}"]
        return s.compare(draw, Relation(lines, pairs), measures_noise=False)

    # On a small input two calls may agree by chance, and the script would not show the fault.
    largest_first = [s.enlarged(s.sample), s.sample]
    found = s.find(twice, largest_first, shrink=False)
    if found and any(module.training for module in s.model.modules()):
        for module in s.model.modules():
            module.training = False
        if not (found := s.find(twice, largest_first, shrink=False)):
            s.notes.append("Its modules draw random numbers in training mode, and were checked in eval mode.")
    if not found:
        return ""
    s.unfit = "the function is not deterministic"
    return Finding(NONDETERMINISTIC, "Two calls on the same input give different results.", found)


@check(
    "outputs", on=FUNCTIONS, faults=[WRONG_SHAPE, BATCH_AXIS, RAISES, CONSTANT_OUTPUT, NOT_FINITE], first=True
)
def outputs(s: Function) -> Outcome:
    """The outputs have the line's shapes, whatever the sizes. Raising only at small ones warns."""
    refusals: list[Comparison] = []
    if found := s.find(lambda draw: fails_at_any_size(s, draw, refusals), adapt=unpadded):
        if wrong_call(s, unpadded(s.sample)).wrong:
            s.unfit = "the outputs do not have the line's shapes"
        fault = RAISES if found.raised else WRONG_SHAPE
        if not found.raised and (s.kind == "pooling" or ("B", 1) in found.draw.sizes.items()):
            larger = wrong_call(s, found.draw.resized(B=7))
            fault = BATCH_AXIS if s.kind == "pooling" or not larger.wrong else fault
        return Finding(fault, wrong_call_told(found), found)
    whole = unpadded(s.sample)
    if (found := not_finite(s, whole)) and found.wrong and found.got.isnan().all():
        s.unfit = "the result is not finite"
        return Finding(NOT_FINITE, "The result for ordinary values is NaN.", found)
    if s.kind == "pooling":
        other = s.values(replace(whole, salt=1))["h"]
        lines = [f"result = {s.source()}", f"other = {s.source({'h': 'other_h'})}"]
        pair = s.first_output("result"), s.first_output("other")
        got, expected = s.tensors(values := s.values(whole) | {"other_h": other}, lines, *pair)
        found = Comparison.of(got, expected, should_differ=True)
        if s.shown(found, values, [*lines, f"assert not torch.equal({', '.join(pair)})"]).wrong:
            s.unfit = "the result is constant"
            return Finding(CONSTANT_OUTPUT, "The result does not depend on the states.", found)
    if not refusals:
        return ""
    found = min(refusals, key=lambda one: len(one.code))
    return Finding(RAISES, f"{wrong_call_told(found)} Other sizes run.", found, fails=False)


@check("arguments", on=FUNCTIONS, faults=[ARGUMENT_CHANGED])
def arguments(s: Function) -> Outcome:
    """A call leaves its arguments as they were."""
    if not s.line.passed:
        raise Inapplicable("the function takes no tensor")
    special = [replace(s.sample, scale=200.0), *(replace(s.sample, values=values) for values in VALUES)]
    if found := s.find(lambda draw: s.changed_argument(s.values(draw)), [*s.draws, *special], may_skip=False):
        return Finding(ARGUMENT_CHANGED, "The function changes a tensor that it is given.", found)
    return ""


@check("strides", on=FUNCTIONS, faults=[STRIDES_MATTER])
def strides(s: Function) -> Outcome:
    """Transposed and sliced tensors give the result of contiguous ones. Raising on them only remarks."""
    names = [name for name, one in s.line.tensors.items() if one.axes]
    if not names:
        raise Inapplicable("the function takes no tensor with an axis")
    for layout in LAYOUTS:
        call = s.line.source({name: layout.format(f"{name}.clone()" if s.edits else name) for name in names})

        def strided(draw: Draw, call: str = call) -> Comparison | None:
            parts = (s.call(draw).parts(result) for result in ("strided", "result"))
            return s.compare(draw, Relation([f"strided = {call}"], list(zip(*parts, strict=True))))

        try:
            s.run(s.values(s.sample), [call])
        except ModelError as error:
            raised = s.shown(Comparison(math.inf, raised=str(error)), s.values(s.sample), [call])
            message = "The function raises on a tensor that is not contiguous."
            return Finding(STRIDES_MATTER, message, raised, fails=False, usual=True)
        if found := s.find(strided, [s.sample, s.enlarged(s.sample)]):
            message = "Equal values in another memory layout give another result."
            return Finding(STRIDES_MATTER, message, found)
    return ""
