"""Half precision: NaN that leaks from padding, and a mean that overflows."""

import contextlib
import math
from typing import Any

import torch

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.padding import (
    MASKED_MEAN,
    NAN_FROM_PADDING,
    PADDING_RAISES,
    in_own_dtype,
    need_padding,
    padded_corners,
)
from headcheck.auditing.comparison import HALF, epsilon
from headcheck.auditing.standalone.calling import Batch, Call, Pair, all_outputs, changing
from headcheck.auditing.standalone.measurements import equal_states, not_finite
from headcheck.auditing.subjects.anatomy import states_at
from headcheck.auditing.subjects.meter import main_dtype
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.signatures import Pooling
from headcheck.support.invariances import Relation

HALF_OVERFLOW = Fault(
    "half-overflow",
    "The mean is summed in float16, where the sum overflows past 65,504 although the mean would fit.",
    f"Sum in float32: {MASKED_MEAN}.",
)
HALF_ROUNDING = Fault(
    "half-rounding",
    "The sum or the count is accumulated in half precision, where small terms are rounded away.",
    f"Sum in float32 and count in integers: {MASKED_MEAN}.",
)
FLOAT16_MAX = 65504


def nan_in_padding(model: Any, call: Call, batch: Batch) -> Pair:
    """The output with NaN for the hidden states of the padding, and as it is."""
    padding = torch.tensor(batch["mask"])[:, :, None] == 0
    with changing(model.get_submodule(call["site"]), lambda h: h.masked_fill(padding.to(h.device), math.nan)):
        got = all_outputs(model, call, batch)
    return got, all_outputs(model, call, batch)


@check("nan-padding", on=Model, needs=["padding"], faults=[NAN_FROM_PADDING, PADDING_RAISES])
def nan_padding(s: Model) -> Outcome:
    """NaN at padded positions does not leak. It only remarks if no real input gives one."""
    need_padding(s)
    seen = [in_own_dtype(s), *(finding.comparison for finding in s.earlier["padding"].findings)]
    for found in filter(None, seen):
        if found.raised and found.dtype in HALF:
            return Finding(PADDING_RAISES, f"In {found.dtype}, a padded row makes the model raise.", found)
        if not found.raised and not found.got.isfinite().all():
            message = f"In {found.dtype}, padding makes the output of a row NaN or infinite."
            return Finding(NAN_FROM_PADDING, message, found)
    if s.dtype in HALF and (not s.pools or not s.anatomy.site):
        return f"padding gave none in {s.dtype}"
    s.need_pooling()
    if s.padding_leaks:
        raise Skip("padding changes the output even without NaN")
    found = s.meter.measure(nan_in_padding, batch=next(padded_corners(s, s.side, [])))
    if not found.wrong:
        return ""
    message = "NaN put into the hidden states of padding reaches the output. No real input gave one there."
    return Finding(NAN_FROM_PADDING, message, found, fails=False, usual=True)


def _on_real_text(s: Model) -> Finding | None:
    """The shortest text, of those tried, whose hidden states are finite and whose output is not."""
    words = s.vocabulary

    def overflows(length: int, step: int) -> Finding | None:
        batch = words.batch([words.sized(length, 0, step)])
        with contextlib.suppress(ModelError):
            found = s.meter.exact(not_finite, batch=batch)
            if found.wrong and s.meter.run(states_at, batch=batch).isfinite().all():
                what = "has finite hidden states and an output that is not"
                return Finding(HALF_OVERFLOW, f"In {s.dtype}, a text of {length} tokens {what}.", found)
        return None

    for step in (1, 0):  # one word over and over has the largest sum
        if found := overflows(high := words.max_length, step):
            low = words.shortest
            while high - low > max(1, high // 16):
                middle = (low + high) // 2
                if shorter := overflows(middle, step):
                    found, high = shorter, middle
                else:
                    low = middle
            return found
    return None


@check("half-overflow", on=Model, needs=["pooling"], faults=[HALF_OVERFLOW])
def half_overflow(s: Model) -> Outcome:
    """The mean stays finite in float16. It only remarks, unless real text overflows in the model's dtype."""
    s.need_pooling()
    how = s.earlier["pooling"].facts.get("pool") or s.head().reads()
    if how not in ("mean", "miscounted", "other"):
        raise Inapplicable("the head takes no mean")
    length = min(96, s.vocabulary.max_length)
    size = float(round(1.25 * FLOAT16_MAX / length))
    arguments: dict[str, Any] = {"batch": s.rows(length), "other": s.rows(0), "size": size}
    s.release_memory()
    try:
        found = s.meter.exact(equal_states, FLOAT16_MAX, **arguments)
        if found.got.isfinite().all() and s.dtype != "float16":  # a model of any dtype may sum in float16
            with s.meter.computing_in("float16"):
                found = s.meter.exact(equal_states, FLOAT16_MAX, **arguments)
    except ModelError as error:
        raise Skip(f"the model does not run in float16 ({error})") from None
    if not found.expected.isfinite().all():
        raise Skip("states large enough to overflow a sum overflow the head itself")
    if found.got.isfinite().all():
        return f"the {'mean' if how == 'mean' else 'pooling'} stays finite in float16"
    why = f"This model runs in {s.dtype}"
    if found.dtype == s.dtype:
        if real := _on_real_text(s):
            return real
        why = "No text that was tried has states so large"
    message = f"In {found.dtype}, {length} hidden states of ±{size:g} pool to NaN or infinity. {why}."
    example = {"tokens": length, "hidden_states": size}
    return Finding(HALF_OVERFLOW, message, found, example, fails=False, usual=True)


@check("half-overflow", on=Pooling, faults=[HALF_OVERFLOW, HALF_ROUNDING])
def long_mean(s: Pooling) -> Outcome:
    """A long mean neither overflows nor loses its small terms in half precision."""
    if (how := s.reads) not in ("mean", "miscounted"):
        raise Inapplicable("the function takes no mean")
    ran = []
    trials = [("float16", 4e4, 2), ("float16", 200.0, 512), ("float16", 1.1, 4096), ("bfloat16", 1.1, 1024)]
    for dtype, value, length in trials:
        with s.computing_in(dtype):
            values = s.values(s.sample.resized(B=1, T=1))
            values["h"].fill_(value)
            long = s.source({"h": f"h.repeat(1, {length}, 1)", "mask": f"mask.repeat(1, {length})"})
            pair = s.first_output("long"), s.first_output("result")
            share = 4 * epsilon(dtype) if how == "mean" else 1.0
            found = s.compare(values, Relation([f"long = {long}"], [pair]), share, measures_noise=False)
        if not found or not found.expected.isfinite().all() or not found.expected.any():
            continue
        ran.append(dtype)
        if found.wrong:
            message = f"In {dtype}, the mean of {length} states of {value:g} is {float(found.got[0, 0]):g}."
            fails = (s.options.dtype or main_dtype(s.model)) in (None, dtype)
            fault = HALF_ROUNDING if math.isfinite(found.error) else HALF_OVERFLOW
            return Finding(fault, message, found, fails=fails)
    if not ran:
        raise Skip("the function does not run in half precision")
    return f"in {' and '.join(dict.fromkeys(ran))}"
