"""The checks of a plain pooling function, `pool(h, mask)`.

A function has no tokenizer, so any hidden states decide a failure, on the side that --padding-side names.
"""

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.basics import BATCH_AXIS, CONSTANT_OUTPUT, NONDETERMINISTIC, NOT_FINITE
from headcheck.auditing.checks.gradients import GRADIENT_CUT, GRADIENT_NOT_FINITE
from headcheck.auditing.checks.padding import (
    HEAD_FAULTS,
    HEAD_READS_PADDING,
    MASKED_MEAN,
    NAN_FROM_PADDING,
    PADDING_RAISES,
    ROWS_INTERACT,
    head_fault,
    note_side,
)
from headcheck.auditing.checks.pooling import (
    IN_WORDS,
    LAST_TOKEN_SKIPPED,
    WRONG_COUNT,
    WRONG_POOLING,
    in_words,
)
from headcheck.auditing.checks.precision import HALF_OVERFLOW
from headcheck.auditing.comparison import Comparison, epsilon
from headcheck.auditing.standalone.calling import Call, Pair, tensors_in
from headcheck.auditing.standalone.measurements import pooled
from headcheck.auditing.subjects.functions import LENGTH, Pooling
from headcheck.auditing.subjects.meter import main_dtype
from headcheck.oracles import pooling as oracle
from headcheck.properties.strategies import masks, seeds

HALF_ROUNDING = Fault(
    "half-rounding",
    "The sum or the count is accumulated in half precision, where small terms are rounded away.",
    f"Sum in float32 and count in integers: {MASKED_MEAN}.",
)


def pooled_and_expected(model: Any, call: Call, h: Any, mask: Any, dtype: str, expected: Any) -> Pair:
    """The function's result, and the one that its oracle gave."""
    return pooled(model, call, h, mask, dtype).detach(), torch.tensor(expected, dtype=torch.float64)


def pooled_twice(model: Any, call: Call, h: Any, mask: Any, dtype: str) -> Pair:
    """The results of two calls on one input."""
    return pooled(model, call, h, mask, dtype).detach(), pooled(model, call, h, mask, dtype).detach()


def pooled_shape(model: Any, call: Call, rows: int, length: int) -> Pair:
    """The result's number of axes and of rows, and what they should be."""
    h = torch.ones(rows, length, call["width"], device=call["device"], dtype=getattr(torch, call["dtype"]))
    mask = torch.ones_like(h[:, :, 0]).to(getattr(torch, call["mask_dtype"]))
    out = next(iter(tensors_in(model(h, mask)).values()))
    return torch.tensor([out.ndim, *out.shape[:1]]), torch.tensor([2, rows])


def long_mean(model: Any, call: Call, value: float, length: int, dtype: str) -> Pair:
    """A row of `length` equal states pooled, and one of them alone, which is their mean."""
    h = torch.full((1, length, call["width"]), value)
    return tuple(pooled(model, call, h[:, :n], torch.ones(1, n), dtype).detach() for n in (length, 1))  # type: ignore[return-value]


def pooled_gradient(model: Any, call: Call, h: Any, mask: Any, dtype: str, expected: Any) -> Pair:
    """The gradient of the result's sum with respect to `h`, and what it should be."""
    states = torch.tensor(h, dtype=torch.float64, requires_grad=True)
    with torch.enable_grad():
        (pooled(model, call, states, mask, dtype).sum() + 0 * states.sum()).backward()  # type: ignore[no-untyped-call]
    return states.grad, torch.tensor(expected, dtype=torch.float64)


@check("determinism", on=Pooling, faults=[NONDETERMINISTIC], first=True)
def determinism(s: Pooling) -> Outcome:
    """One input gives one result."""
    whole = s.drawn([s.side], 2).map(
        lambda given: s.states(np.ones_like(given["mask"]), seed=len(given["h"]))
    )
    found = s.search(whole, lambda given: s.meter.exact(pooled_twice, 4 * epsilon(s.dtype), **given))
    if found and found.expected.isfinite().all():
        s.unfit = "the function is not deterministic"
        return Finding(NONDETERMINISTIC, "Two calls on the same input give different results.", found)
    return ""


@check("outputs", on=Pooling, faults=[BATCH_AXIS, CONSTANT_OUTPUT, NOT_FINITE], first=True)
def outputs(s: Pooling) -> Outcome:
    """The result is finite, is `[B, d]` and depends on the states."""
    for rows in (2, 1, 4):
        if (found := s.meter.exact(pooled_shape, rows=rows, length=5)).wrong:
            s.unfit = "the result does not have one vector for each row" if rows > 1 else s.unfit
            return Finding(BATCH_AXIS, f"The result for {rows} × 5 states is not [{rows}, d].", found)
    first, second = (s.meter.run(pooled, **s.states([[1] * 4], seed=seed)) for seed in (0, 1))
    finite = bool(first.isfinite().all())
    if finite and not torch.equal(first, second):
        return ""
    s.unfit, expected = "the result is constant or not finite", second.nan_to_num(0, 0, 0).tolist()
    found = s.meter.exact(pooled_and_expected, **s.states([[1] * 4]), expected=expected)
    message = "The result for ordinary states is constant, or not finite."
    return Finding(CONSTANT_OUTPUT if finite else NOT_FINITE, message, replace(found, should_differ=finite))


def _one_side(s: Pooling, side: str) -> Finding | None:
    found = s.search(s.drawn([side], 1), s.compare, map(s.states, s.corners(side)))
    note_side(s, side, found)
    if not found:
        return None
    fault = PADDING_RAISES if found.raised else head_fault(s.head(), side) or HEAD_READS_PADDING
    note = "" if side == s.side else f" Pass --padding-side {side} if that is how you pad."
    message = f"Padding a row on the {side} changes its result.{note}"
    return Finding(fault, message, found, fails=side == s.side, usual=True)


@check("padding", on=Pooling, faults=HEAD_FAULTS)
def padding(s: Pooling) -> Outcome:
    """A row gives the same result alone and padded on the side that `--padding-side` names."""
    return _one_side(s, s.side) or f"{s.side} padding is safe"


@check("padding-other-side", on=Pooling, needs=["padding"], faults=HEAD_FAULTS)
def padding_other_side(s: Pooling) -> Outcome:
    """The same on the other side, and with gaps. It only remarks."""
    if finding := _one_side(s, s.other_side):
        return finding
    if not s.padding_leaks and (found := s.search(s.drawn(["gaps"], 1), s.compare)):
        message = "A gap in the mask changes a row's result."
        return Finding(HEAD_READS_PADDING, message, found, fails=False, usual=True)
    return f"{s.other_side} padding is safe"


@check("batch-company", on=Pooling, needs=["padding"], faults=[ROWS_INTERACT])
def batch_company(s: Pooling) -> Outcome:
    """A row gives the same result among other rows as alone."""
    level = s.padding_leaks
    batches = st.builds(lambda m, seed: s.states(m | level, seed=seed), masks([s.side]), seeds())
    corner = np.array([[1, 0, 0], [1, 1, 1], [1, 1, 0]], dtype=bool)[:, :: 1 if s.side == "right" else -1]
    if found := s.search(batches, s.compare, [s.states(corner | level)]):
        return Finding(ROWS_INTERACT, "A row's result in a batch is not its result alone.", found)
    return "among rows of equal length" if level else ""


def _filled(s: Pooling, fills: list[float | None], fault: Fault, message: str) -> Outcome:
    if s.padding_leaks:
        raise Skip("padding changes the result even when it holds ordinary values")
    corners = [s.states(s.corners(s.side)[0], fill) for fill in fills]
    found = s.search(s.drawn([s.side], 1, fills), s.compare, corners)
    return Finding(fault, message, found) if found else ""


@check("masked-ids", on=Pooling, needs=["padding"], faults=[HEAD_READS_PADDING])
def large_padding(s: Pooling) -> Outcome:
    """Large values in padding change nothing."""
    return _filled(s, [6e4, -6e4], HEAD_READS_PADDING, "Large values in padding change the result.")


@check("pooling", on=Pooling, faults=[WRONG_COUNT, WRONG_POOLING, LAST_TOKEN_SKIPPED])
def pooling(s: Pooling) -> Outcome:
    """The function reads the positions that it should."""

    def against(pool: str) -> Comparison:
        given = s.states([[1] * (LENGTH if s.pool == "other" else 3)])
        wanted = oracle.pool(given["h"], given["mask"], pool).tolist()
        return s.meter.measure(pooled_and_expected, **given, expected=wanted)

    s.result.facts["pool"] = how = s.pool
    pool = "mean" if how == "miscounted" else s.options.expect_pool
    if pool and pool != how:
        message = f"The function takes {in_words(how, LENGTH)}, and should take {IN_WORDS[pool]}."
        return Finding(WRONG_COUNT if how == "miscounted" else WRONG_POOLING, message, against(pool))
    if how == str(LENGTH - 2):
        return Finding(LAST_TOKEN_SKIPPED, "The function takes the token before the last.", against("last"))
    return f"reads {in_words(how, LENGTH)}"


@check("nan-padding", on=Pooling, needs=["padding"], faults=[NAN_FROM_PADDING])
def nan_padding(s: Pooling) -> Outcome:
    """NaN and infinity in padding do not leak."""
    message = "NaN or infinity in padding reaches the result."
    return _filled(s, [math.nan, math.inf, -math.inf], NAN_FROM_PADDING, message)


@check("half-overflow", on=Pooling, faults=[HALF_OVERFLOW, HALF_ROUNDING])
def half_overflow(s: Pooling) -> Outcome:
    """A long mean neither overflows nor loses its small terms in half precision."""
    if s.pool not in ("mean", "miscounted"):
        raise Inapplicable("the function takes no mean")
    ran = []
    trials = [("float16", 4e4, 2), ("float16", 200.0, 512), ("float16", 1.1, 4096), ("bfloat16", 1.1, 1024)]
    for dtype, value, length in trials:
        with contextlib.suppress(ModelError), s.meter.computing_in(dtype):
            found = s.meter.exact(long_mean, value=value, length=length, dtype=dtype)
            if not found.expected.isfinite().all() or not found.expected.any():
                continue
            ran.append(dtype)
            found.noise = epsilon(dtype) * float(found.expected.abs().max())
            found.tolerance = (4 if s.pool == "mean" else math.inf) * found.noise
            if found.wrong or math.isinf(found.error):
                found.tolerance = min(found.tolerance, value)
                fault = HALF_ROUNDING if math.isfinite(found.error) else HALF_OVERFLOW
                message = (
                    f"In {dtype}, the mean of {length} states of {value:g} is {float(found.got[0, 0]):g}."
                )
                asked = s.options.dtype or main_dtype(s.model)
                example = {"h": value, "length": length, "dtype": dtype}
                return Finding(fault, message, found, example, fails=asked in (None, dtype))
    if not ran:
        raise Skip("the function does not run in half precision")
    return f"in {' and '.join(dict.fromkeys(ran))}"


@check("gradients", on=Pooling, needs=["padding"], faults=[GRADIENT_CUT, GRADIENT_NOT_FINITE])
def gradients(s: Pooling) -> Outcome:
    """The gradient reaches exactly the positions that were read."""
    how = s.pool

    def compared(given: dict[str, Any]) -> Comparison | None:
        want = oracle.pool(given["h"], given["mask"], how)
        if s.meter.measure(pooled_and_expected, scale=2.0, **given, expected=want.tolist()).wrong:
            return None
        slopes = oracle.pool_grad(given["h"], given["mask"], how, np.ones_like(want))
        return s.meter.measure(pooled_gradient, scale=1.0, **given, expected=slopes.tolist())

    if how not in oracle.POOLS or s.padding_leaks or not compared(s.states([[1] * 3])):
        raise Skip("the result is not an oracle's, so there is no gradient to compare with")
    if found := s.search(s.drawn([s.side], 2), compared):
        fault = GRADIENT_CUT if found.got.isfinite().all() else GRADIENT_NOT_FINITE
        return Finding(fault, "The gradient does not reach exactly the positions that were read.", found)
    return ""
