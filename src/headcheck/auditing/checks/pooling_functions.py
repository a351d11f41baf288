"""What only a pooling function is asked: which positions it reads, and a long mean in half precision."""

import math
from dataclasses import replace

import torch

from headcheck.auditing.check import Fault, Finding, Inapplicable, Outcome, Skip, check, once
from headcheck.auditing.checks.padding import MASKED_MEAN
from headcheck.auditing.checks.pooling import (
    IN_WORDS,
    LAST_TOKEN_SKIPPED,
    WRONG_COUNT,
    WRONG_POOLING,
    in_words,
)
from headcheck.auditing.checks.precision import HALF_OVERFLOW
from headcheck.auditing.comparison import epsilon
from headcheck.auditing.subjects.functions import LENGTH
from headcheck.auditing.subjects.meter import main_dtype
from headcheck.auditing.subjects.signatures import Pooling
from headcheck.oracles import pooling as oracle
from headcheck.support.invariances import Relation

HALF_ROUNDING = Fault(
    "half-rounding",
    "The sum or the count is accumulated in half precision, where small terms are rounded away.",
    f"Sum in float32 and count in integers: {MASKED_MEAN}.",
)


@once
def _reads(s: Pooling) -> str:
    head = s.head()
    assert head is not None
    return head.reads()


@check("pooling", on=Pooling, faults=[WRONG_COUNT, WRONG_POOLING, LAST_TOKEN_SKIPPED])
def pooling(s: Pooling) -> Outcome:
    """The function reads the positions that it should."""
    s.result.facts["pool"] = how = _reads(s)
    pool = {"miscounted": "mean", str(LENGTH - 2): "last"}.get(how)
    wanted = "mean" if how == "miscounted" else s.options.expect_pool or pool
    if not wanted or wanted == how:
        return f"reads {in_words(how, LENGTH)}"
    values = s.values(replace(s.sample.resized(B=1, T=LENGTH if how == "other" else 3), pads=(0,)))
    values["oracle"] = torch.tensor(oracle.pool(values["h"].cpu(), None, wanted)).to(values["h"])
    found = s.compare(values, Relation([], [(s.first_output("result"), "oracle")]))
    if not found:
        raise Skip(f"it takes {in_words(how, LENGTH)}, and its width is not that of the states")
    fault = LAST_TOKEN_SKIPPED if not s.options.expect_pool else WRONG_POOLING
    message = f"The function takes {in_words(how, LENGTH)}, and should take {IN_WORDS[wanted]}."
    return Finding(WRONG_COUNT if how == "miscounted" else fault, message, found)


@check("half-overflow", on=Pooling, faults=[HALF_OVERFLOW, HALF_ROUNDING])
def half_overflow(s: Pooling) -> Outcome:
    """A long mean neither overflows nor loses its small terms in half precision."""
    if _reads(s) not in ("mean", "miscounted"):
        raise Inapplicable("the function takes no mean")
    ran = []
    trials = [("float16", 4e4, 2), ("float16", 200.0, 512), ("float16", 1.1, 4096), ("bfloat16", 1.1, 1024)]
    for dtype, value, length in trials:
        with s.computing_in(dtype):
            values = s.values(s.sample.resized(B=1, T=1))
            values["h"].fill_(value)
            long = s.source({"h": f"h.repeat(1, {length}, 1)", "mask": f"mask.repeat(1, {length})"})
            pair = s.first_output("long"), s.first_output("result")
            share = 4 * epsilon(dtype) if _reads(s) == "mean" else 1.0
            found = s.compare(values, Relation([f"long = {long}"], [pair]), share, measures_noise=False)
        if not found or not found.expected.isfinite().all() or not found.expected.any():
            continue
        ran.append(dtype)
        if found.wrong:
            message = f"In {dtype}, the mean of {length} states of {value:g} is {float(found.got[0, 0]):g}."
            fails = (s.options.dtype or main_dtype(s.model)) in (None, dtype)
            return Finding(
                HALF_ROUNDING if math.isfinite(found.error) else HALF_OVERFLOW, message, found, fails=fails
            )
    if not ran:
        raise Skip("the function does not run in half precision")
    return f"in {' and '.join(dict.fromkeys(ran))}"
