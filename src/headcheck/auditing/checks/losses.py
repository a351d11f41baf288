"""The model's own loss: what it ignores, how it averages, and which formula it computes.

Averaging is judged by comparing losses with each other, so a loss that no oracle describes can pass that.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.function_invariances import LOSS_NOT_MEAN
from headcheck.auditing.checks.padding import ROWS_INTERACT, drawn_rows, need_padding, padded_rows
from headcheck.auditing.checks.preferences import (
    DOUBLE_SIGMOID,
    LOSS_IS_SUM,
    MARGIN_SIGN,
    PAIR_FAULTS,
    of_reward_model,
)
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.calling import Batch, Call, Pair, alone, loss_in, outputs, result_of
from headcheck.auditing.standalone.measurements import loss_of, output_and_logits
from headcheck.auditing.subjects.formulas import (
    BINARY,
    CROSS_ENTROPY,
    NEXT_TOKEN,
    SOFT,
    SPAN,
    SQUARED,
    Formula,
)
from headcheck.auditing.subjects.kinds import shifts_its_labels
from headcheck.auditing.subjects.losses import LAST_PLACES, Form, Labels, Match, labels_of, match_of
from headcheck.auditing.subjects.model import Model, in_float32
from headcheck.auditing.subjects.vocabulary import Row
from headcheck.oracles.losses import IGNORE
from headcheck.properties.strategies import seeds

PADDING_IN_LOSS = Fault(
    "padding-in-loss",
    "Padded positions count in the loss, in its sum or in its divisor.",
    "Average over the positions where the mask is 1 and the label is not -100.",
)
LOSS_NEEDS_IGNORE_LABELS = Fault(
    "loss-needs-ignore-labels",
    "The loss goes by the labels alone, not by the mask. Stock token classifiers do.",
    "Label all padding -100, as DataCollatorForTokenClassification does, or apply the mask in the loss.",
)
IGNORE_INDEX_COUNTED = Fault(
    "ignore-index-counted",
    "Positions labelled -100 count in the loss: as a class, or in its divisor.",
    "Use cross_entropy(..., ignore_index=-100) with the labels as they are, and its own mean.",
)
CONSTANT_LOSS = Fault(
    "constant-loss",
    "The loss does not depend on the labels, as with a softmax over one class.",
    "With one output, use binary_cross_entropy_with_logits or mse_loss.",
)
LOSS_SIGN = Fault(
    "loss-sign",
    "The loss falls as the predictions get worse.",
    "Minimise the negative log-likelihood, not the likelihood.",
)
LABELS_NOT_SHIFTED = Fault(
    "labels-not-shifted",
    "The labels are not shifted, so each position is scored against its own token and learns to copy it.",
    "Score logits[:, :-1] against labels[:, 1:]. If your collator shifts them, waive this. A Trainer's "
    "label smoothing shifts only for the classes that it knows.",
)
LABELS_MISALIGNED = Fault(
    "labels-misaligned",
    "Logits are scored against the wrong positions: shifted twice, the wrong way or needlessly, or reshaped.",
    "Shift once, within each row, and only in a causal model. Use transpose to move an axis.",
)
DOUBLE_SOFTMAX = Fault(
    "double-softmax",
    "Probabilities are given to a cross-entropy that applies softmax itself.",
    "Give the loss the raw logits.",
)
WRONG_ACTIVATION = Fault(
    "wrong-activation",
    "The loss is given scores of another kind than it expects, such as logits for nll_loss.",
    "Give the raw logits to cross_entropy, or their log_softmax to nll_loss.",
)
SOFTMAX_WRONG_AXIS = Fault(
    "softmax-wrong-axis",
    "The softmax runs over rows or positions, not over the classes.",
    "Take it over the last axis.",
)
SOFTMAX_FOR_MULTI_LABEL = Fault(
    "softmax-for-multi-label",
    "A softmax makes the labels compete, though several may be true at once.",
    "Give the raw logits to binary_cross_entropy_with_logits.",
)
SPAN_MIXED_UP = Fault(
    "span-mixed-up",
    "The start and the end of the span are not each scored against their own position.",
    "Average cross_entropy(start_logits, starts) and cross_entropy(end_logits, ends).",
)
TARGETS_TRUNCATED = Fault(
    "targets-truncated",
    "Regression targets are cast to integers.",
    "Keep them as floats: labels.to(logits.dtype).",
)
# These say what batch a model can be trained on.
BATCH_CHECKS = ("padding", "batch-company", "loss-padding")
IGNORING_FAULTS = (PADDING_IN_LOSS, LOSS_NEEDS_IGNORE_LABELS, IGNORE_INDEX_COUNTED)
FORMULA_FAULTS = (
    *(CONSTANT_LOSS, LOSS_SIGN, LABELS_NOT_SHIFTED, LABELS_MISALIGNED, DOUBLE_SOFTMAX, DOUBLE_SIGMOID),
    *(WRONG_ACTIVATION, SOFTMAX_WRONG_AXIS, SOFTMAX_FOR_MULTI_LABEL, SPAN_MIXED_UP, TARGETS_TRUNCATED),
)


def loss_and_parts(model: Any, call: Call, batch: Batch, parts: list[Batch], weights: list[int]) -> Pair:
    """The loss of a batch, and the weighted mean of the losses of its parts."""
    total = sum(weight * loss_of(model, call, part) for part, weight in zip(parts, weights, strict=True))
    return loss_of(model, call, batch), total / sum(weights)


def losses_in_order(model: Any, call: Call, batch: Batch, other: Batch) -> Pair:
    """The loss of `batch`, and the lesser of that and the loss of `other`, which should be the higher."""
    loss = loss_of(model, call, batch)
    return loss, torch.minimum(loss, loss_of(model, call, other))


def loss_and_formula(model: Any, call: Call, batch: Batch, formula: str) -> Pair:
    """The model's loss, and what the formula gives for its output."""
    out, z = output_and_logits(model, call, batch)
    y = torch.tensor(batch.get("labels") or batch.get("targets") or batch["ids"])
    if formula == "span":
        expected = F.cross_entropy(z, torch.tensor([batch["starts"], batch["ends"]]).T)
    elif formula == "next-token":
        expected = F.cross_entropy(z[:, -y.shape[1] : -1].flatten(0, 1), y[:, 1:].flatten())
    elif formula == "cross-entropy":
        z = z[:, -y.shape[1] :] if y.ndim == 2 else z
        expected = F.cross_entropy(z.reshape(y.numel(), -1), y.flatten())
    elif formula == "binary cross-entropy":
        expected = F.binary_cross_entropy_with_logits(z.flatten(), y.flatten().double())
    else:
        expected = F.mse_loss(out.flatten(), y.flatten().double())
    return loss_of(model, call, batch), expected


def _against_parts(
    s: Model, batch: Batch, parts: list[Batch], weights: list[int] | None = None
) -> Comparison | None:
    arguments = {"batch": batch, "parts": parts, "weights": weights or [1] * len(parts)}
    try:
        found = s.meter.measure(loss_and_parts, scale=1.0, **arguments)  # type: ignore[arg-type]
    except ModelError as error:
        try:
            for part in parts:
                s.meter.run(loss_of, batch=part)
        except ModelError:
            return None
        return s.meter.raising(loss_and_parts, error, **arguments)
    return found if found.expected.isfinite() else None


def _told(found: Comparison, instead: str) -> str:
    return "raises" if found.raised else f"is {found.got:.6g}, and {instead} {found.expected:.6g}"


def _is_sum(found: Comparison) -> bool:
    total = sum(found.arguments["weights"])
    return not found.raised and math.isclose(float(found.got), float(found.expected) * total, rel_tol=1e-3)


def _has_crf(s: Model) -> bool:
    return any("crf" in f"{name} {type(m).__name__}".lower() for name, m in s.model.named_modules())


def _counts_ignored(s: Model, labels: Labels) -> Finding | None:
    """With two positions labelled, the loss should be the mean of the losses with each labelled alone."""
    words, start = s.vocabulary, int(labels.skips_first)

    def compare(drawn: tuple[list[Row], int]) -> Comparison | None:
        row = drawn[0][0] if len(drawn[0][0].ids) > 2 + start else words.sized(3 + start)
        batch, n = words.batch([row]), len(row.ids)
        label = labels.classes[drawn[1] % len(labels.classes)]
        first, second = np.random.default_rng(drawn[1]).choice(range(start, n), 2, replace=False).tolist()
        both, *parts = (
            batch | {"labels": [[label if t in kept else labels.ignore for t in range(n)]]}
            for kept in ({first, second}, {first}, {second})
        )
        return _against_parts(s, both, parts)

    if not (found := s.search(st.tuples(drawn_rows(s), seeds()), compare)):
        return None
    # A sum ignores those positions too. Only the loss's size tells it from a divisor that counts them.
    if _is_sum(found) and np.median(match_of(s).losses / match_of(s).values(CROSS_ENTROPY)) > 1.5:
        return None
    said = _told(found, "the mean of those two positions is")
    return Finding(IGNORE_INDEX_COUNTED, f"With all but two labels {labels.ignore}, the loss {said}.", found)


@check("loss-padding", on=Model, needs=["padding"], faults=IGNORING_FAULTS)
@in_float32
def loss_padding(s: Model) -> Outcome:
    """The loss ignores padding, and positions labelled -100."""
    labels = labels_of(s)
    need_padding(s)
    tags = labels.form is Form.TAGS and s.width > 1
    if labels.form is Form.SPANS:
        raise Inapplicable("a span loss may take its softmax over the padding too, as stock ones do")
    if tags and _has_crf(s):
        raise Skip("a CRF's loss is not a mean over positions")
    if tags and labels.ignore < 0 and (counted := _counts_ignored(s, labels)):
        return counted
    if s.padding_leaks:
        raise Skip("padding changes the output itself")
    padded = st.builds(labels.add, padded_rows(s, s.side), seeds())
    corner = labels.add(s.vocabulary.batch([s.vocabulary.sized(s.length - 3)], width=s.length))
    if found := s.search(padded, lambda batch: _against_parts(s, batch, [alone(batch, 0)]), [corner]):
        return Finding(PADDING_IN_LOSS, f"A padded row's loss {_told(found, 'alone it is')}.", found)
    if labels.form is Form.CLASSES and s.width > 1:  # rows are seldom labelled -100, and a head may refuse it
        rows = s.rows(s.length, 2) | {"labels": [1, IGNORE]}
        if (found := _against_parts(s, rows, [alone(rows, 0)])) and found.wrong and not found.raised:
            message = f"Beside a row labelled -100, a row's loss {_told(found, 'alone it is')}."
            return Finding(IGNORE_INDEX_COUNTED, message, found, fails=False, usual=True)
    if tags and labels.ignore == IGNORE:
        relabelled = corner | {"labels": np.where(corner["mask"], corner["labels"], 1).tolist()}
        if (found := _against_parts(s, relabelled, [alone(relabelled, 0)])) and found.wrong:
            fault = PADDING_IN_LOSS if s.follows_contract else LOSS_NEEDS_IGNORE_LABELS
            message = f"With padding labelled other than -100, a row's loss {_told(found, 'alone it is')}."
            return Finding(fault, message, found, fails=s.follows_contract, usual=True)
    elif tags:
        batch = labels.with_one_ignored(s.sample)
        try:
            s.meter.run(loss_of, batch=batch)
        except ModelError as error:
            found = s.meter.raising(loss_and_parts, error, batch=batch, parts=[batch], weights=[1])
            message = f"The loss raises on the label -100, so padding was labelled {labels.ignore}."
            return Finding(IGNORE_INDEX_COUNTED, message, found, fails=s.follows_contract, usual=True)
    return ""


def _of_paired_batches(s: Model) -> Outcome:
    """Check a forward pass that takes the chosen and the rejected rows together."""
    words = s.vocabulary

    def pair(chosen: Batch, rejected: Batch) -> Batch:
        return chosen | {f"rejected_{role}": rows for role, rows in rejected.items() if role != "texts"}

    def paired(rows: list[Row], seed: int) -> Batch:
        chosen = words.levelled([*rows, words.sized(s.length, 1)])
        rejected = [words.sized(len(row.ids), seed % 97 + i) for i, row in enumerate(chosen)]
        return pair(words.batch(chosen), words.batch(rejected))

    def compared(batch: Batch) -> Comparison | None:
        return _against_parts(s, batch, [alone(batch, i) for i in range(len(batch["mask"]))])

    s.meter.call["loss"] = s.meter.call["forward"]
    if loss_in(s.meter.run(result_of, batch=s.rows(s.length, 2))) is None:
        raise Skip("the model returns no loss")
    if found := s.search(st.builds(paired, drawn_rows(s), seeds()), compared):
        message = f"A batch's loss {_told(found, 'the mean of its pairs is')}."
        return Finding(LOSS_IS_SUM if _is_sum(found) else LOSS_NOT_MEAN, message, found)
    two = (s.sample, s.rows(s.length, start=1))
    high, low = sorted(two, key=lambda batch: -float(s.meter.run(outputs, batch=batch)[0][0]))
    found = s.meter.measure(losses_in_order, scale=1.0, batch=pair(high, low), other=pair(low, high))
    if found.wrong:
        return Finding(MARGIN_SIGN, "The loss is higher when the chosen row has the higher reward.", found)
    return "the mean over pairs"


def _weightings(s: Model, labels: Labels, batch: Batch) -> Iterator[list[int]]:
    """The weights by which the rows' losses may rightly be averaged."""
    counts, by_token = [sum(mask) for mask in batch["mask"]], labels.form in (Form.TAGS, Form.INPUTS)
    if by_token and not labels.skips_first:
        yield counts
    if by_token and s.predicts_tokens:
        yield [max(0, count - 1) for count in counts]
    if not by_token or not s.follows_contract:
        yield [1] * len(counts)


def _averaging(s: Model, labels: Labels) -> Finding | None:
    """A batch's loss should be the mean of its rows' losses."""
    words = s.vocabulary
    counts_padding = s.earlier["loss-padding"].found(PADDING_IN_LOSS, IGNORE_INDEX_COUNTED)
    level = s.padding_leaks or labels.form is Form.SPANS or counts_padding

    def of_labels(batch: Batch) -> Comparison | None:
        parts = [alone(batch, i) for i in range(len(batch["mask"]))]
        tried = (_against_parts(s, batch, parts, weights) for weights in _weightings(s, labels, batch))
        if (found := next(tried)) and found.wrong:
            return next((other for other in tried if other and not other.wrong), found)
        return found

    def compared(drawn: tuple[list[Row], int]) -> Comparison | None:
        rows, seed = drawn
        rows = rows if len(rows) > 1 else [*rows, words.sized(len(rows[0].ids) + 2, 3)]
        if s.predicts_tokens:
            rows = [row if len(row.ids) > 1 else words.sized(2, seed % 97) for row in rows]
        plain = words.batch(words.levelled(rows) if level else rows)
        found = of_labels(labels.add(plain, seed, one_class=True))
        if labels.form is not Form.CLASSES or (found and found.wrong):
            return found
        # Class weights change the mean over mixed classes, but cannot take it outside the rows' own losses.
        if (found := of_labels(labels.add(plain, seed))) and found.wrong and not found.raised:
            own = [float(s.meter.run(loss_of, batch=part)) for part in found.arguments["parts"]]
            if min(own) - found.tolerance <= float(found.got) <= max(own) + found.tolerance:
                found.tolerance = found.error
        return found

    corners = [([words.sized(s.length - 2 * i, 5 * i, 3) for i in range(3)], seed) for seed in (0, 1)]
    if not (found := s.search(st.tuples(drawn_rows(s), seeds()), compared, corners)):
        return None
    total = sum(float(s.meter.run(loss_of, batch=part)) for part in found.arguments["parts"])
    message = f"A batch's loss {_told(found, 'the mean of its rows is')}."
    if not found.raised and math.isclose(float(found.got), total, rel_tol=1e-3):
        return Finding(LOSS_IS_SUM, message, found, fails=not _has_crf(s))
    return Finding(LOSS_NOT_MEAN, message, found)


def _is_more_than_a_mean(s: Model) -> bool:
    """Whether the loss is a known formula of the whole batch, or has a term such as a router's balance."""
    with contextlib.suppress(ModelError):
        found = match_of(s)
        added = found.offset != 0 and math.isclose(found.slope, 1, rel_tol=0.01)
        return found.formula is not None and (added or not found.formula.mean_of_rows)
    return False


def _expected(s: Model, seen: Formula | None) -> Formula:
    """The usual loss for the model's kind and labels."""
    form = labels_of(s).form
    if form is Form.SPANS:
        return SPAN
    if form in (Form.NUMBERS, Form.VECTORS) or s.width == 1:
        return SQUARED if s.kind == "regression" or (seen and seen.regression) else BINARY
    if s.kind == "causal-lm" and (shifts_its_labels(s) or (seen and seen.shift > 0)):
        return NEXT_TOKEN
    return CROSS_ENTROPY


def _fault(s: Model, found: Match, expected: Formula) -> tuple[Fault, str] | None:
    """The fault, if there is one, and what the loss computes instead."""
    if (seen := found.formula) is None:
        zero = found.telling and np.abs(found.losses).max() <= found.tolerance
        return (CONSTANT_LOSS, "it is zero for all labels") if zero else None
    if seen.fault:
        return next(one for one in FORMULA_FAULTS if one.name == seen.fault), f"it computes {seen.name}"
    if found.slope < 0:
        return LOSS_SIGN, "it has the opposite sign"
    if seen.shift < expected.shift:
        return LABELS_NOT_SHIFTED, "each position is scored against its own token, not the next"
    if seen.shift > expected.shift:
        return LABELS_MISALIGNED, "each position is scored against the next one's label"
    if seen is SOFT and s.kind == "multi-label":
        return SOFTMAX_FOR_MULTI_LABEL, "it takes one softmax over labels that may all be true"
    return None


def against_oracle(s: Model) -> Finding | str:
    """A finding if the loss is a known wrong formula, or else what it is. An unknown one is unchecked."""
    found = match_of(s)
    expected = _expected(s, found.formula)
    wanted = found.values(expected)
    worst = int(np.nan_to_num(np.abs(found.losses - wanted)).argmax())
    said = f"is {found.losses[worst]:.6g} where the {expected.name} oracle gives {wanted[worst]:.6g}"
    if fault := _fault(s, found, expected):
        given: dict[str, Any] = {"batch": found.batches[worst], "formula": expected.name}
        if (shown := s.meter.exact(loss_and_formula, found.tolerance, **given)).wrong:
            shown.noise = found.tolerance / LAST_PLACES
            return Finding(fault[0], f"The loss {said}: {fault[1]}.", shown)
    if fault or (seen := found.formula) is None:
        why = f"it {said}, and is no formula that the audit knows"
        why = why if found.telling else "the outputs are too alike"
        s.result.unchecked.append(f"What the loss computes: {why}.")
        return "only its averaging was checked"
    if s.kind == "causal-lm" and not seen.shift and LABELS_NOT_SHIFTED.name not in s.overruled:
        s.result.unchecked.append("That the targets are shifted: the model leaves that to its caller.")
    scaled = "" if math.isclose(found.slope, 1, rel_tol=1e-3) else f", times {found.slope:.3g}"
    offset = ", plus a term free of the labels" if found.offset else ""
    return f"agrees with the {seen.name} oracle{scaled}{offset}"


@check("loss-mean", on=Model, needs=BATCH_CHECKS, faults=[*FORMULA_FAULTS, *PAIR_FAULTS])
@in_float32
def loss_mean(s: Model) -> Outcome:
    """The loss agrees with its oracle, and is the mean over its rows, tokens or pairs."""
    if "rejected_ids" in s.inputs:
        return _of_paired_batches(s)
    if (outcome := of_reward_model(s)) is not None:
        return outcome
    labels, averaged = labels_of(s), None
    if s.earlier["batch-company"].found(ROWS_INTERACT) or not s.convention.batched:
        s.result.unchecked.append("How the loss is averaged: rows do not give the same outputs in a batch.")
    elif not _is_more_than_a_mean(s):
        averaged = _averaging(s, labels)
    if averaged is None:
        return against_oracle(s)
    with contextlib.suppress(ModelError):
        return [averaged, against_oracle(s)]
    return averaged
