"""Find the labels for which a model returns a loss, and which formula that loss computes from them."""

import contextlib
import enum
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from headcheck.auditing.check import Inapplicable, ModelError, Skip, once
from headcheck.auditing.comparison import epsilon
from headcheck.auditing.options import LABELS, names_in
from headcheck.auditing.standalone.calling import Batch, Call, alone, is_stock, layers_run, loss_in, result_of
from headcheck.auditing.standalone.measurements import loss_of, output_and_logits, two_losses
from headcheck.auditing.subjects import formulas
from headcheck.auditing.subjects.formulas import Draw, Formula
from headcheck.auditing.subjects.model import Model
from headcheck.oracles.arrays import Floats
from headcheck.oracles.losses import IGNORE

TARGETS = 3  # tokens that a decoder is asked to produce
MAX_CLASSES_TRIED = 64
DRAWS = 6
LAST_PLACES = 40  # of the loss, by which it may miss a formula
# Label smoothing scales the loss by 1 - ε, and adds a term that does not depend on the labels.
SLOPES = (0.5, 1.05)


class Form(enum.Enum):
    """What a batch's labels are."""

    CLASSES = "a class for each row"
    NUMBERS = "a number for each row"
    VECTORS = "a number for each output of each row"
    TAGS = "a class for each token"
    SPANS = "a start and an end for each row"
    TARGETS = "the tokens that a decoder should produce"
    INPUTS = "the ids themselves, from which the model makes its labels"


@dataclass(frozen=True)
class Labels:
    """Makes labels for one model."""

    form: Form
    width: int
    ignore: int = IGNORE  # the tag of a position that does not count
    skips_first: bool = False  # nothing comes before a row's first token to predict it
    pad_id: int | None = None  # a loss over the vocabulary may rightly leave this label out

    @functools.cached_property
    def classes(self) -> list[int]:
        """The labels that count."""
        return [c for c in range(max(2, self.width)) if c not in (self.ignore, self.pad_id) or self.width < 3]

    def with_one_ignored(self, batch: Batch) -> Batch:
        """A batch of one row with random tags, of which the middle one is -100."""
        [tags] = self.add(batch)["labels"]
        return batch | {"labels": [[IGNORE if t == len(tags) // 2 else tag for t, tag in enumerate(tags)]]}

    def add(self, batch: Batch, seed: int = 0, one_class: bool = False, graded: bool = False) -> Batch:
        """The batch with random labels. Numbers are 0 or 1 unless they are `graded`."""
        rng, mask = np.random.default_rng(seed), np.array(batch["mask"])
        if self.form is Form.INPUTS:
            return batch
        if self.form is Form.SPANS:
            spans = [rng.choice(np.flatnonzero(row), 2, row.sum() < 2) for row in mask]
            first, last = np.sort(spans).T.tolist()
            return batch | {"starts": first, "ends": last}
        widths = {Form.TAGS: [mask.shape[1]], Form.TARGETS: [TARGETS], Form.VECTORS: [self.width]}
        size, classes = (len(mask), *widths.get(self.form, [])), self.classes
        if self.form in (Form.NUMBERS, Form.VECTORS):
            numbers = rng.uniform(-2, 5, size).round(2) if graded else rng.integers(2, size=size) * 1.0
            return batch | {"labels": numbers.tolist()}
        labels = np.full(size, classes[seed % len(classes)]) if one_class else rng.choice(classes, size)
        if self.form is Form.TAGS:
            labels = np.where(mask & (mask.cumsum(1) > (1 if self.skips_first else 0)), labels, self.ignore)
        return batch | {"targets" if self.form is Form.TARGETS else "labels": labels.tolist()}


def span_outputs(s: Model) -> list[str]:
    """The outputs for the start and the end of a span, if their names say so."""
    names = [name for name, layout in s.convention.layouts.items() if layout.token_axis is not None]
    found = [next((n for n in names if re.search(f"(^|[._]){word}", n)), None) for word in ("start", "end")]
    return [name for name in found if name] if all(found) else []


def _forms(s: Model, expression: str) -> list[Form]:
    names = names_in(expression)
    if "starts" in names:
        return [Form.SPANS] if s.per_token else []
    if "labels" not in names:
        return [Form.INPUTS] if s.per_token and s.predicts_tokens else []
    if not s.pools:
        return [Form.TAGS if s.per_token else Form.TARGETS]
    if s.width == 1:
        return [Form.NUMBERS, Form.VECTORS, Form.CLASSES]
    stated = s.options.kind in ("regression", "multi-label")
    if stated or s.problem_type in ("regression", "multi_label_classification"):
        return [Form.VECTORS]
    return [Form.CLASSES, Form.VECTORS]


def _layer_outputs(model: nn.Module, call: Call, batch: Batch, which: str) -> list[Any]:
    """The outputs of the layers that have weights, in the order in which they ran."""
    with layers_run() as seen:
        result_of(model, call | {"without_dropout": True}, batch, which)
    return [output for _, _, output in seen if isinstance(output, torch.Tensor)]


def _gives_loss(s: Model, expression: str, batch: Batch) -> bool:
    call = s.meter.call | {"loss": expression}
    if loss_in(s.meter.run(result_of, call, batch=batch, which="loss")) is None:
        return False
    if not expression.startswith("model.training_step((") or s.options.call:
        return True
    # The order of a tuple is a guess. It is right if the step computes what the forward pass does.
    own, step = (s.meter.run(_layer_outputs, call, batch=batch, which=w) for w in ("forward", "loss"))
    return any(torch.equal(last, other) for last in own[-1:] for other in step)


def _ignored_tag(s: Model, labels: Labels) -> int:
    """The tag that the model's author gives to padding: -100 unless the loss refuses that."""
    words = s.vocabulary
    padded = words.batch([words.sized(s.length - 2)], width=s.length)
    if s.width > 1:
        with contextlib.suppress(ModelError):
            s.meter.run(loss_of, batch=labels.with_one_ignored(s.sample))
            return IGNORE
    stated = [m.ignore_index for m in s.model.modules() if isinstance(getattr(m, "ignore_index", None), int)]
    tags = [*stated, -1, words.pad_id, *range(min(s.width, MAX_CLASSES_TRIED))] if s.width > 1 else [0]
    for tag in dict.fromkeys(tags):
        with contextlib.suppress(ModelError):
            batch = replace(labels, ignore=tag).add(padded)
            found = s.meter.measure(two_losses, scale=1.0, again=False, batch=batch, other=alone(batch, 0))
            if not found.wrong or tag < 0:
                return tag
    return 0


@once
def labels_of(s: Model) -> Labels:
    """The labels that make the model return a loss. Raises `Skip` if none do."""
    count = 3 if s.width == 2 else 2  # as many rows as outputs would let labels of the wrong form broadcast
    batch, errors = s.rows(s.length, count if s.convention.batched else 1), []
    headless = not s.anatomy.own_head and not s.predicts_tokens and (is_stock(s.model) or s.per_token)
    tried = [(expression, form) for expression in s.convention.losses for form in _forms(s, expression)]
    for expression, form in tried:
        labels = Labels(form, s.width, pad_id=s.vocabulary.pad_id if s.predicts_tokens else None)
        try:
            if not _gives_loss(s, expression, labels.add(batch, 1, one_class=True)):
                continue
        except ModelError as error:
            errors.append(f"{expression} raises {error}")
            continue
        s.meter.call["loss"] = expression
        if form is Form.SPANS:
            layouts = [n for n, layout in s.convention.layouts.items() if layout.token_axis is not None]
            s.meter.call["span_outputs"] = span_outputs(s) or layouts[: 2 if s.width == 1 else 1]
        if form is not Form.TAGS:
            return labels
        ignore = _ignored_tag(s, labels)
        return replace(labels, ignore=ignore, skips_first=s.predicts_tokens and ignore < 0)
    if errors:
        raise Skip(errors[0])
    if headless:
        raise Inapplicable("the model has no head, and so no loss")
    if any(names_in(expression) & LABELS for expression, _ in tried):
        raise Skip("the model returns no loss when given labels")
    raise Skip("the model takes no labels, so its loss is computed where the audit cannot see it")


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


def _draw(s: Model, form: Form, batch: Batch) -> Draw:
    out, z = (t.numpy() for t in s.meter.run(output_and_logits, batch=batch))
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
    if np.ptp(losses) > 10 * close:
        for formula, values in table:
            slope = float(values @ losses) / max(float(values @ values), 1e-300)
            if np.abs(slope * values - losses).max() <= close:
                return replace(seen, formula=formula, slope=slope)
    if offsets and np.ptp(losses) > 100 * close:
        for formula, values in table:
            (slope, offset), *_ = np.linalg.lstsq(np.vander(values, 2), losses, rcond=None)
            if SLOPES[0] <= slope <= SLOPES[1] and np.abs(slope * values + offset - losses).max() <= close:
                return replace(seen, formula=formula, slope=float(slope), offset=float(offset))
    return seen


def _observe(s: Model, labels: Labels, candidates: Sequence[Formula], **how: bool) -> Match:
    count = 2 if s.width > 1000 else 5
    # Only where virtual tokens precede the row does the loss for its first token depend on unseen logits.
    labels = replace(labels, skips_first=labels.skips_first and s.shape[1] > s.length)
    starts = range(DRAWS) if labels.form is Form.INPUTS else [0] * DRAWS
    rows = [s.rows(s.length, count if s.convention.batched else 1, start) for start in starts]
    batches = [labels.add(batch, seed, **how) for seed, batch in enumerate(rows)]
    losses = np.array([float(s.meter.run(loss_of, batch=batch)) for batch in batches])
    try:
        draws = [_draw(s, labels.form, batch) for batch in batches]
    except ValueError as error:
        raise ModelError(error) from error
    size = max(1.0, float(np.abs(np.nan_to_num(losses, posinf=0)).max()), float(np.abs(draws[0].z).max()) / 8)
    seen = Match(batches, draws, losses, LAST_PLACES * epsilon(s.meter.dtype) * size)
    return _fit(seen, candidates, offsets=not how.get("one_class"))


@once
def match_of(s: Model) -> Match:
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
