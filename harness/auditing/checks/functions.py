"""The checks of plain functions: `pool(h, mask)`, and `loss(r_chosen, r_rejected)`.

A function has no tokenizer, so any hidden states decide a failure, on the side that --padding-side names.
"""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from headcheck.auditing.checks.pooling import IN_WORDS, Head, in_words
from headcheck.auditing.findings import Evidence, ModelError, Outcome, Skip
from headcheck.auditing.meter import Meter, epsilon
from headcheck.auditing.options import Options
from headcheck.auditing.portable import functions as measurements
from headcheck.auditing.portable.calling import Call
from headcheck.auditing.signatures import REJECTED, required
from headcheck.auditing.subject import Audited, Loaded, device_of, main_dtype
from headcheck.oracles import pooling as oracle
from headcheck.properties.strategies import RewardPairs, hidden_batch, masks, normal, reward_pairs, seeds
from headcheck.support.errors import UsageError

LENGTH = 7


class Pooling(Audited):
    kind = "pooling"

    def __init__(self, loaded: Loaded, options: Options) -> None:
        super().__init__(loaded, options)
        self.side = options.padding_side or "right"
        self.model.eval()
        self.unfit: str | None = None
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
        h, real = hidden_batch(mask, torch.float64, fill, self.meter.call["width"], seed)
        return {"h": h.tolist(), "mask": real.astype(int).tolist(), "dtype": self.meter.dtype}

    def drawn(
        self, layouts: Sequence[str], rows: int, fills: Sequence[float | None] = (None,)
    ) -> st.SearchStrategy[Any]:
        return st.builds(self.states, masks(layouts, rows), st.sampled_from(fills), seeds())

    @staticmethod
    def corners(side: str) -> list[list[list[int]]]:
        rows = ([1, 0], [1, 1, 1, 0, 0], [1] * 5 + [0] * 40, [1] * 300 + [0] * 3)
        return [[row if side == "right" else row[::-1]] for row in rows]

    def compare(self, arguments: dict[str, Any]) -> Evidence:
        try:
            return self.meter.measure(measurements.pooled_and_alone, scale=2.0, **arguments)
        except ModelError as error:
            return self.meter.raising(measurements.pooled_and_alone, error, **arguments)

    def head(self) -> Head:
        def states(length: int, seed: int) -> torch.Tensor:
            return torch.tensor(normal(seed, 1, length, self.meter.call["width"]))

        def apply(h: torch.Tensor, mask: list[int]) -> torch.Tensor:
            return self.meter.run(measurements.pooled, h=h, mask=[mask], dtype=self.meter.dtype).detach()  # type: ignore[no-any-return]

        return Head(apply, states, LENGTH, self.meter.dtype)

    def pool(self) -> str:
        if "pool" not in self.facts:
            self.facts["pool"] = self.head().reads()
        return str(self.facts["pool"])


def determinism(s: Pooling) -> Outcome:
    found = s.search(
        s.drawn([s.side], 2).map(lambda given: s.states(np.ones_like(given["mask"]), seed=len(given["h"]))),
        lambda given: s.meter.exact(measurements.pooled_twice, 4 * epsilon(s.dtype), **given),
    )
    if found and found.expected.isfinite().all():
        s.unfit = "the function is not deterministic"
        return s.finding("nondeterministic", "Two calls on the same input give different results.", found)
    return ""


def outputs(s: Pooling) -> Outcome:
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
    s.facts[side] = "safe" if not found else "refused" if found.raised else "unsafe"
    if found and found.raised and not own:
        raise Skip(f"the function refuses {side} padding ({found.raised})")
    if found:
        fault = "padding-raises" if found.raised else s.head().padding_fault(side) or "head-reads-padding"
        note = "" if own else f" Pass --padding-side {side} if that is how you pad."
        return s.finding(fault, f"Padding a row on the {side} changes its result.{note}", found, fails=own)
    if not own and s.facts.get(s.side) == "safe" and (found := s.search(s.drawn(["gaps"], 1), s.compare)):
        return s.finding(
            "head-reads-padding", "A gap in the mask changes a row's result.", found, fails=False
        )
    return f"{side} padding is safe"


def batch_company(s: Pooling) -> Outcome:
    level = s.facts.get(s.side) != "safe"
    batches = st.builds(lambda m, seed: s.states(m | level, seed=seed), masks([s.side]), seeds())
    corner = np.array([[1, 0, 0], [1, 1, 1], [1, 1, 0]], dtype=bool)[:, :: 1 if s.side == "right" else -1]
    if found := s.search(batches, s.compare, [s.states(corner | level)]):
        return s.finding("rows-interact", "A row's result in a batch is not its result alone.", found)
    return "among rows of equal length" if level else ""


def _filled(s: Pooling, fills: list[float | None], fault: str, message: str) -> Outcome:
    if s.facts.get(s.side, "safe") != "safe":
        raise Skip("padding changes the result even when it holds ordinary values")
    corners = [s.states(s.corners(s.side)[0], fill) for fill in fills]
    found = s.search(s.drawn([s.side], 1, fills), s.compare, corners)
    return s.finding(fault, message, found) if found else ""


def pooling(s: Pooling) -> Outcome:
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
    if s.pool() not in ("mean", "miscounted"):
        raise Skip("the function takes no mean")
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
    how = s.pool()

    def compare(given: dict[str, Any]) -> Evidence | None:
        want = oracle.pool(given["h"], given["mask"], how)
        if s.meter.measure(
            measurements.pooled_and_expected, scale=2.0, **given, expected=want.tolist()
        ).wrong:
            return None
        slopes = oracle.pool_grad(given["h"], given["mask"], how, np.ones_like(want))
        return s.meter.measure(measurements.pooled_gradient, scale=1.0, **given, expected=slopes.tolist())

    if how not in oracle.POOLS or s.facts.get(s.side, "safe") != "safe" or not compare(s.states([[1] * 3])):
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


class PairLoss(Audited):
    kind, side = "pairwise-loss", "right"

    def __init__(self, loaded: Loaded, options: Options, call: Call | None = None) -> None:
        super().__init__(loaded, options)
        call = {"device": device_of(self.model, options), "reward_axes": []} | (call or {})
        names = required(getattr(self.model, call["method"]) if "method" in call else self.model)
        call["rejected_first"] = bool(names and re.search(REJECTED, names[0]))
        self.meter = Meter(self.model, call, "float32")


def pair_loss(s: PairLoss, overflow_fails: bool = True) -> Outcome:
    def compare(pairs: RewardPairs) -> Evidence:
        given = {"chosen": pairs.chosen.double().round(decimals=2).tolist()}
        given["rejected"] = pairs.rejected.double().round(decimals=2).tolist()
        return s.meter.exact(measurements.pairs_together_and_alone, 1e-4, **given)  # type: ignore[arg-type]

    found = s.meter.exact(measurements.right_and_wrong_order, 1e-6, chosen=[1.0], rejected=[0.0])
    if found.wrong:
        message = (
            f"The loss is {float(found.got):.4g} for a margin of 1, and {float(found.expected):.4g} for "
            "one of -1."
        )
        return s.finding("margin-sign", message, found)
    if wrong := s.search(reward_pairs([torch.float32], [1.0]), compare):
        summed = math.isclose(
            float(wrong.got), float(wrong.expected) * len(wrong.arguments["chosen"]), rel_tol=1e-4
        )
        message = (
            f"A batch's loss is {float(wrong.got):.6g}, and the mean of its pairs is "
            f"{float(wrong.expected):.6g}."
        )
        return s.finding("loss-is-sum" if summed else "loss-not-mean", message, wrong)
    for margin in (-120.0, 120.0, -1e4, 1e4):
        if (found := s.meter.exact(measurements.pair_loss_finite, chosen=[margin], rejected=[0.0])).wrong:
            message = f"The loss is {float(found.got)} for a margin of {margin:g}."
            return s.finding("loss-overflow", message, found, fails=overflow_fails)
    return "the mean over pairs"
