"""The checks of a plain pooling function, `pool(h, mask)`.

A function has no tokenizer, so any hidden states decide a failure, on the side that --padding-side names.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from headcheck.auditing.checks.pooling import IN_WORDS, Head, in_words
from headcheck.auditing.findings import Evidence, Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.meter import Meter, epsilon
from headcheck.auditing.options import Options
from headcheck.auditing.portable import functions as measurements
from headcheck.auditing.results import Safety
from headcheck.auditing.subject import Audited, Loaded, device_of, main_dtype
from headcheck.oracles import pooling as oracle
from headcheck.properties.strategies import hidden_batch, masks, normal, seeds
from headcheck.support.errors import UsageError

LENGTH = 7


class Pooling(Audited):
    """A function that pools hidden states, with the width and the mask's dtype that suit it."""

    def __init__(self, loaded: Loaded, options: Options) -> None:
        super().__init__(loaded, options)
        self.side = options.padding_side or "right"
        self.model.eval()
        sizes = [m.in_features for m in self.model.modules() if isinstance(m, nn.Linear)]
        sizes += [p.shape[-1] for p in self.model.parameters() if p.ndim]
        usable: list[tuple[int, int, Meter]] = []
        first = None
        for width in dict.fromkeys([*sizes[:3], 3, 384, 768]):
            for mask_dtype in ("int64", "bool", "float32"):
                call = {"device": device_of(self.model, options), "mask_dtype": mask_dtype, "width": width}
                self.meter = Meter(self.model, call | {"dtype": self.dtype}, self.dtype)
                try:
                    self.meter.run(measurements.pooled, **self.states([[1] * 5] * 2))
                    # `h[mask]` runs on integers too, with another meaning: take the form that suits it.
                    flaws = sum(
                        self.compare(self.states(mask, seed=1)).wrong for mask in self.corners(self.side)
                    )
                    usable.append(
                        (flaws + (self.head().reads() not in oracle.POOLS), len(usable), self.meter)
                    )
                except ModelError as error:
                    first = first or error
            if usable:
                self.meter = min(usable)[2]
                return
        raise UsageError(f"{loaded.name}: cannot be called with h [B, T, d] and a mask [B, T] ({first})")

    def states(self, mask: Any, fill: float | None = None, seed: int = 0) -> dict[str, Any]:
        """Random states for a mask, with `fill` in the padding, as a measurement's arguments."""
        h, real = hidden_batch(mask, torch.float64, fill, self.meter.call["width"], seed)
        return {"h": h.tolist(), "mask": real.astype(int).tolist(), "dtype": self.meter.dtype}

    def drawn(
        self, layouts: Sequence[str], rows: int, fills: Sequence[float | None] = (None,)
    ) -> st.SearchStrategy[Any]:
        """States for masks of those layouts."""
        return st.builds(self.states, masks(layouts, rows), st.sampled_from(fills), seeds())

    @staticmethod
    def corners(side: str) -> list[list[list[int]]]:
        """Masks with little text in much padding, and much text in little."""
        rows = ([1, 0], [1, 1, 1, 0, 0], [1] * 5 + [0] * 40, [1] * 300 + [0] * 3)
        return [[row if side == "right" else row[::-1]] for row in rows]

    def compare(self, arguments: dict[str, Any]) -> Evidence:
        """The rows pooled together against each pooled alone."""
        try:
            return self.meter.measure(measurements.pooled_and_alone, scale=2.0, **arguments)
        except ModelError as error:
            return self.meter.raising(measurements.pooled_and_alone, error, **arguments)

    def head(self) -> Head:
        """The function as a head."""

        def states(length: int, seed: int) -> torch.Tensor:
            return torch.tensor(normal(seed, 1, length, self.meter.call["width"]))

        def apply(h: torch.Tensor, mask: list[int]) -> torch.Tensor:
            return self.meter.run(measurements.pooled, h=h, mask=[mask], dtype=self.meter.dtype).detach()  # type: ignore[no-any-return]

        return Head(apply, states, LENGTH, self.meter.dtype)

    def pool(self) -> str:
        """What the function reads: see `Head.reads`."""
        self.facts.pool = self.facts.pool or self.head().reads()
        return self.facts.pool


def determinism(s: Pooling) -> Outcome:
    """One input gives one result."""
    found = s.search(
        s.drawn([s.side], 2).map(lambda given: s.states(np.ones_like(given["mask"]), seed=len(given["h"]))),
        lambda given: s.meter.exact(measurements.pooled_twice, 4 * epsilon(s.dtype), **given),
    )
    if found and found.expected.isfinite().all():
        s.unfit = "the function is not deterministic"
        return s.finding("nondeterministic", "Two calls on the same input give different results.", found)
    return ""


def outputs(s: Pooling) -> Outcome:
    """The result is finite, is `[B, d]` and depends on the states."""
    for rows in (2, 1, 4):
        if (found := s.meter.exact(measurements.pooled_shape, rows=rows, length=5)).wrong:
            s.unfit = "the result does not have one vector for each row" if rows > 1 else s.unfit
            return s.finding("batch-axis", f"The result for {rows} × 5 states is not [{rows}, d].", found)
    first, second = (s.meter.run(measurements.pooled, **s.states([[1] * 4], seed=seed)) for seed in (0, 1))
    if not first.isfinite().all() or torch.equal(first, second):
        fault = "constant-output" if first.isfinite().all() else "not-finite"
        s.unfit = "the result is constant or not finite"
        given = s.states([[1] * 4])
        found = s.meter.exact(
            measurements.pooled_and_expected, **given, expected=second.nan_to_num(0, 0, 0).tolist()
        )
        found.should_differ = fault == "constant-output"
        return s.finding(fault, "The result for ordinary states is constant, or not finite.", found)
    return ""


def _one_side(s: Pooling, side: str) -> Outcome:
    own = side == s.side
    found = s.search(s.drawn([side], 1), s.compare, map(s.states, s.corners(side)))
    s.facts.padding[side] = Safety.SAFE if not found else Safety.REFUSED if found.raised else Safety.UNSAFE
    if found and found.raised and not own:
        raise Inapplicable(f"the function refuses {side} padding ({found.raised})")
    if found:
        fault = "padding-raises" if found.raised else s.head().padding_fault(side) or "head-reads-padding"
        note = "" if own else f" Pass --padding-side {side} if that is how you pad."
        return s.finding(
            fault, f"Padding a row on the {side} changes its result.{note}", found, own, usual=True
        )
    if not own and not s.padding_leaks and (found := s.search(s.drawn(["gaps"], 1), s.compare)):
        return s.finding(
            "head-reads-padding", "A gap in the mask changes a row's result.", found, False, usual=True
        )
    return f"{side} padding is safe"


def batch_company(s: Pooling) -> Outcome:
    """A row gives the same result among other rows as alone."""
    level = s.padding_leaks
    batches = st.builds(lambda m, seed: s.states(m | level, seed=seed), masks([s.side]), seeds())
    corner = np.array([[1, 0, 0], [1, 1, 1], [1, 1, 0]], dtype=bool)[:, :: 1 if s.side == "right" else -1]
    if found := s.search(batches, s.compare, [s.states(corner | level)]):
        return s.finding("rows-interact", "A row's result in a batch is not its result alone.", found)
    return "among rows of equal length" if level else ""


def _filled(s: Pooling, fills: list[float | None], fault: str, message: str) -> Outcome:
    if s.padding_leaks:
        raise Skip("padding changes the result even when it holds ordinary values")
    corners = [s.states(s.corners(s.side)[0], fill) for fill in fills]
    found = s.search(s.drawn([s.side], 1, fills), s.compare, corners)
    return s.finding(fault, message, found) if found else ""


def pooling(s: Pooling) -> Outcome:
    """The function reads the positions that it should."""
    how, expected = s.pool(), s.options.expect_pool
    pool = "mean" if how == "miscounted" else expected
    if pool and pool != how:
        given = s.states([[1] * 3 if how != "other" else [1] * LENGTH])
        wanted = oracle.pool(given["h"], given["mask"], pool).tolist()
        found = s.meter.measure(measurements.pooled_and_expected, **given, expected=wanted)
        message = f"The function takes {in_words(how, LENGTH)}, and should take {IN_WORDS[pool]}."
        return s.finding("wrong-count" if how == "miscounted" else "wrong-pooling", message, found)
    if how == str(LENGTH - 2):
        given = s.states([[1] * 3])
        found = s.meter.measure(
            measurements.pooled_and_expected, **given, expected=oracle.pool(given["h"], None, "last").tolist()
        )
        return s.finding("last-token-skipped", "The function takes the token before the last.", found)
    return f"reads {in_words(how, LENGTH)}"


def half_overflow(s: Pooling) -> Outcome:
    """A long mean neither overflows nor loses its small terms in half precision."""
    if s.pool() not in ("mean", "miscounted"):
        raise Inapplicable("the function takes no mean")
    ran = []
    trials = [("float16", 4e4, 2), ("float16", 200.0, 512), ("float16", 1.1, 4096), ("bfloat16", 1.1, 1024)]
    for dtype, value, length in trials:
        with contextlib.suppress(ModelError), s.meter.computing_in(dtype):
            found = s.meter.exact(measurements.long_mean, value=value, length=length, dtype=dtype)
            if not found.expected.isfinite().all() or not found.expected.any():
                continue
            ran.append(dtype)
            found.noise = epsilon(dtype) * float(found.expected.abs().max())
            found.tolerance = (4 if s.pool() == "mean" else math.inf) * found.noise
            if found.wrong or math.isinf(found.error):
                found.tolerance = min(found.tolerance, value)
                fault = "half-rounding" if math.isfinite(found.error) else "half-overflow"
                message = (
                    f"In {dtype}, the mean of {length} states of {value:g} is {float(found.got[0, 0]):g}."
                )
                asked = s.options.dtype or main_dtype(s.model)
                return s.finding(
                    fault, message, found, asked in (None, dtype), h=value, length=length, dtype=dtype
                )
    if not ran:
        raise Skip("the function does not run in half precision")
    return f"in {' and '.join(dict.fromkeys(ran))}"


def gradients(s: Pooling) -> Outcome:
    """The gradient reaches exactly the positions that were read."""
    how = s.pool()

    def compare(given: dict[str, Any]) -> Evidence | None:
        want = oracle.pool(given["h"], given["mask"], how)
        if s.meter.measure(
            measurements.pooled_and_expected, scale=2.0, **given, expected=want.tolist()
        ).wrong:
            return None
        slopes = oracle.pool_grad(given["h"], given["mask"], how, np.ones_like(want))
        return s.meter.measure(measurements.pooled_gradient, scale=1.0, **given, expected=slopes.tolist())

    if how not in oracle.POOLS or s.padding_leaks or not compare(s.states([[1] * 3])):
        raise Skip("the result is not an oracle's, so there is no gradient to compare with")
    if found := s.search(s.drawn([s.side], 2), compare):
        fault = "gradient-cut" if found.got.isfinite().all() else "gradient-not-finite"
        return s.finding(fault, "The gradient does not reach exactly the positions that were read.", found)
    return ""


POOLING: dict[str, Callable[[Pooling], Outcome]] = {
    "determinism": determinism,
    "outputs": outputs,
    "padding": lambda s: _one_side(s, s.side),
    "padding-other-side": lambda s: _one_side(s, s.other_side),
    "batch-company": batch_company,
    "masked-ids": lambda s: _filled(
        s, [6e4, -6e4], "head-reads-padding", "Large values in padding change the result."
    ),
    "pooling": pooling,
    "nan-padding": lambda s: _filled(
        s,
        [math.nan, math.inf, -math.inf],
        "nan-from-padding",
        "NaN or infinity in padding reaches the result.",
    ),
    "half-overflow": half_overflow,
    "gradients": gradients,
}
