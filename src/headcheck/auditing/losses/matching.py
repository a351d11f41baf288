"""Tell which formula a model's loss computes, from its values for one input under several labellings."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headcheck.auditing.findings import ModelError
from headcheck.auditing.losses import formulas
from headcheck.auditing.losses.formulas import Draw, Formula
from headcheck.auditing.losses.labels import Form, Labels, labels_of
from headcheck.auditing.meter import epsilon
from headcheck.auditing.portable import objectives
from headcheck.auditing.portable.calling import Batch
from headcheck.auditing.subject import Subject, once
from headcheck.oracles.arrays import Floats

DRAWS = 6
LAST_PLACES = 40  # of the loss, by which it may miss a formula
# Label smoothing scales the loss by 1 - ε, and adds a term that does not depend on the labels.
SLOPES = (0.5, 1.05)


@dataclass(frozen=True)
class Match:
    """The losses that were observed, and the formula for which they are `slope * formula + offset`."""

    batches: list[Batch]
    draws: list[Draw]
    losses: Floats
    tolerance: float
    formula: Formula | None = None
    slope: float = 1.0
    offset: float = 0.0
    telling: bool = True  # the labels matter enough to the oracle to tell formulas apart

    def values(self, formula: Formula) -> Floats:
        """What the formula gives for each draw; NaN if it does not fit their shapes."""
        with contextlib.suppress(ValueError, IndexError, ZeroDivisionError), np.errstate(all="ignore"):
            return np.array([formula.value(draw) for draw in self.draws])
        return np.full(len(self.draws), math.nan)


def _draw(s: Subject, form: Form, batch: Batch) -> Draw:
    out, z = (t.numpy() for t in s.meter.run(objectives.output_and_logits, batch=batch))
    if form is Form.SPANS:
        return Draw(out, z, np.array([batch["starts"], batch["ends"]]))
    y = np.array(batch.get("labels") or batch.get("targets") or batch["ids"]).reshape(len(batch["ids"]), -1)
    if form in (Form.NUMBERS, Form.VECTORS) or s.width == 1:
        return Draw(out.reshape(y.shape), z.reshape(y.shape), y)
    out, z = (t.reshape(len(y), -1, s.width)[:, -y.shape[1] :] for t in (out, z))
    return Draw(out, z, y)


def _fit(seen: Match, candidates: Sequence[Formula], offsets: bool) -> Match:
    """The first candidate that gives the losses: exactly, or else scaled, or else with an offset too."""
    losses, close = seen.losses, seen.tolerance
    table: list[tuple[Formula, Floats]] = []
    for formula in candidates:
        if not np.isfinite(values := seen.values(formula)).all():
            continue
        if not table and np.ptp(values) <= 10 * close:
            return replace(seen, telling=False)
        if np.abs(values - losses).max() <= close:
            return replace(seen, formula=formula)
        table.append((formula, values))
    for formula, values in table if np.ptp(losses) > 10 * close else []:
        slope = float(values @ losses) / max(float(values @ values), 1e-300)
        if np.abs(slope * values - losses).max() <= close:
            return replace(seen, formula=formula, slope=slope)
    for formula, values in table if offsets and np.ptp(losses) > 100 * close else []:
        (slope, offset), *_ = np.linalg.lstsq(np.stack([values, np.ones_like(values)], 1), losses, rcond=None)
        if SLOPES[0] <= slope <= SLOPES[1] and np.abs(slope * values + offset - losses).max() <= close:
            return replace(seen, formula=formula, slope=float(slope), offset=float(offset))
    return seen


def _observe(s: Subject, labels: Labels, candidates: Sequence[Formula], **how: bool) -> Match:
    count = 1 if not s.convention.batched else 2 if s.width > 1000 else 5
    # Only where virtual tokens precede the row does the loss for its first token depend on unseen logits.
    labels = replace(labels, skips_first=labels.skips_first and s.shape[1] > s.length)
    starts = [seed * (labels.form is Form.INPUTS) for seed in range(DRAWS)]
    batches = [labels.add(s.rows(s.length, count, start), seed, **how) for seed, start in enumerate(starts)]
    losses = np.array([float(s.meter.run(objectives.loss_of, batch=batch)) for batch in batches])
    try:
        draws = [_draw(s, labels.form, batch) for batch in batches]
    except ValueError as error:
        raise ModelError(error) from error
    size = max(1.0, float(np.abs(np.nan_to_num(losses, posinf=0)).max()), float(np.abs(draws[0].z).max()) / 8)
    seen = Match(batches, draws, losses, LAST_PLACES * epsilon(s.meter.dtype) * size)
    return _fit(seen, candidates, offsets=not how.get("one_class"))


@once
def match_of(s: Subject) -> Match:
    """Compare the model's loss with the oracles. Raises `Skip` if it has no loss."""
    labels = labels_of(s)
    if labels.form is Form.SPANS:
        return _observe(s, labels, formulas.SPANS)
    if labels.form in (Form.NUMBERS, Form.VECTORS) or s.width == 1:
        found = _observe(s, labels, formulas.NUMBERS)
        if found.formula and found.formula.regression and labels.form in (Form.NUMBERS, Form.VECTORS):
            with contextlib.suppress(ModelError):
                return _observe(s, labels, [*formulas.REGRESSION, formulas.TRUNCATED], graded=True)
        return found
    candidates = formulas.CLASSES if labels.form is Form.CLASSES else formulas.TOKENS
    found = _observe(s, labels, candidates)
    if found.formula or s.predicts_tokens:
        return found
    weighted = _observe(s, labels, formulas.CLASSES, one_class=True)  # with one class, class weights cancel
    return weighted if weighted.formula else found
