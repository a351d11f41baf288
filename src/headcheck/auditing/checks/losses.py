"""The model's own loss: what it ignores, how it averages, and which formula it computes.

Averaging is judged by comparing losses with each other, so a loss that no oracle describes can pass that.
"""

import contextlib
import math

import numpy as np
from hypothesis import strategies as st

from headcheck.auditing.checks import pairs
from headcheck.auditing.checks.formula import against_oracle
from headcheck.auditing.checks.padding import drawn_rows, need_padding, padded_rows
from headcheck.auditing.findings import Evidence, Finding, Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.kinds import kind_of
from headcheck.auditing.losses.formulas import CROSS_ENTROPY
from headcheck.auditing.losses.labels import Form, Labels, labels_of
from headcheck.auditing.losses.matching import match_of
from headcheck.auditing.portable import objectives
from headcheck.auditing.portable.calling import Batch, alone, loss_in, outputs, result_of
from headcheck.auditing.subject import Subject
from headcheck.auditing.vocabulary import Row
from headcheck.oracles.losses import IGNORE
from headcheck.properties.strategies import seeds


def _against_parts(
    s: Subject, batch: Batch, parts: list[Batch], weights: list[int] | None = None
) -> Evidence | None:
    arguments = {"batch": batch, "parts": parts, "weights": weights or [1] * len(parts)}
    try:
        found = s.meter.measure(objectives.loss_and_parts, scale=1.0, **arguments)  # type: ignore[arg-type]
    except ModelError as error:
        try:
            for part in parts:
                s.meter.run(objectives.loss_of, batch=part)
        except ModelError:
            return None
        return s.meter.raising(objectives.loss_and_parts, error, **arguments)
    return found if found.expected.isfinite() else None


def _told(found: Evidence, instead: str) -> str:
    return (
        "raises" if found.raised else f"is {float(found.got):.6g}, and {instead} {float(found.expected):.6g}"
    )


def _is_sum(found: Evidence) -> bool:
    total = sum(found.arguments["weights"])
    return not found.raised and math.isclose(float(found.got), float(found.expected) * total, rel_tol=1e-3)


def _has_crf(s: Subject) -> bool:
    return any("crf" in f"{name} {type(m).__name__}".lower() for name, m in s.model.named_modules())


def _counts_ignored(s: Subject, labels: Labels) -> Finding | None:
    """With two positions labelled, the loss should be the mean of the losses with each labelled alone."""
    words, start = s.vocabulary, int(labels.skips_first)

    def compare(drawn: tuple[list[Row], int]) -> Evidence | None:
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
    return s.finding(
        "ignore-index-counted", f"With all but two labels {labels.ignore}, the loss {said}.", found
    )


def _refuses_minus_100(s: Subject, labels: Labels) -> list[Finding]:
    batch = labels.with_one_ignored(s.sample)
    try:
        s.meter.run(objectives.loss_of, batch=batch)
    except ModelError as error:
        found = s.meter.raising(objectives.loss_and_parts, error, batch=batch, parts=[batch], weights=[1])
        message = f"The loss raises on the label -100, so padding was labelled {labels.ignore}."
        return [s.finding("ignore-index-counted", message, found, s.follows_contract, usual=True)]
    return []


def loss_padding(s: Subject) -> Outcome:
    """The loss ignores padding, and positions labelled -100."""
    labels = labels_of(s)
    need_padding(s)
    tags = labels.form is Form.TAGS and s.width > 1
    if labels.form is Form.SPANS:
        raise Inapplicable(
            "a span loss may take its softmax over the padding too, as those of transformers do"
        )
    if tags and _has_crf(s):
        raise Skip("a CRF's loss is not a mean over positions")
    if tags and labels.ignore < 0 and (counted := _counts_ignored(s, labels)):
        return counted
    if s.padding_leaks:
        raise Skip("padding changes the output itself")
    batches = st.builds(labels.add, padded_rows(s, s.side), seeds())
    corner = labels.add(s.vocabulary.batch([s.vocabulary.sized(s.length - 3)], width=s.length))
    if found := s.search(batches, lambda batch: _against_parts(s, batch, [alone(batch, 0)]), [corner]):
        return s.finding("padding-in-loss", f"A padded row's loss {_told(found, 'alone it is')}.", found)
    if labels.form is Form.CLASSES and s.width > 1:  # rows are seldom labelled -100, and a head may refuse it
        rows = s.rows(s.length, 2) | {"labels": [1, IGNORE]}
        if (found := _against_parts(s, rows, [alone(rows, 0)])) and found.wrong and not found.raised:
            message = f"Beside a row labelled -100, a row's loss {_told(found, 'alone it is')}."
            return s.finding("ignore-index-counted", message, found, False, usual=True)
    if not tags or labels.ignore != IGNORE:
        return _refuses_minus_100(s, labels) if tags else ""
    relabelled = corner | {"labels": np.where(corner["mask"], corner["labels"], 1).tolist()}
    if (found := _against_parts(s, relabelled, [alone(relabelled, 0)])) and found.wrong:
        fault = "padding-in-loss" if s.follows_contract else "loss-needs-ignore-labels"
        message = f"With padding labelled other than -100, a row's loss {_told(found, 'alone it is')}."
        return s.finding(fault, message, found, s.follows_contract, usual=True)
    return ""


def _of_paired_batches(s: Subject) -> Outcome:
    """Check a forward pass that takes the chosen and the rejected rows together."""
    words = s.vocabulary

    def paired(rows: list[Row], seed: int) -> Batch:
        rows = [*rows, words.sized(s.length, 1)]
        level = [words.cut(row, min(len(r.ids) for r in rows)) for row in rows]
        rejected = words.batch([words.sized(len(row.ids), seed % 97 + i) for i, row in enumerate(level)])
        return words.batch(level) | {
            f"rejected_{role}": value for role, value in rejected.items() if role != "texts"
        }

    def compare(batch: Batch) -> Evidence | None:
        return _against_parts(s, batch, [alone(batch, i) for i in range(len(batch["mask"]))])

    s.meter.call["loss"] = s.meter.call["forward"]
    if loss_in(s.meter.run(result_of, batch=s.rows(s.length, 2))) is None:
        raise Skip("the model returns no loss")
    if found := s.search(st.builds(paired, drawn_rows(s), seeds()), compare):
        message = f"A batch's loss {_told(found, 'the mean of its pairs is')}."
        return s.finding("loss-is-sum" if _is_sum(found) else "loss-not-mean", message, found)
    high, low = sorted(
        (s.sample, s.rows(s.length, start=1)), key=lambda b: -float(s.meter.run(outputs, batch=b)[0][0])
    )
    right, wrong = (
        a | {f"rejected_{r}": v for r, v in b.items() if r != "texts"} for a, b in ((high, low), (low, high))
    )
    if (found := s.meter.measure(objectives.losses_in_order, scale=1.0, batch=right, other=wrong)).wrong:
        return s.finding(
            "margin-sign", "The loss is higher when the chosen row has the higher reward.", found
        )
    return "the mean over pairs"


def _weightings(s: Subject, labels: Labels, batch: Batch) -> list[list[int] | None]:
    """The weights by which the rows' losses may rightly be averaged; None is alike."""
    if labels.form not in (Form.TAGS, Form.INPUTS):
        return [None]
    counts = [sum(mask) for mask in batch["mask"]]
    shifted = [max(0, count - 1) for count in counts]
    by_tokens = [shifted] if labels.skips_first else [counts, shifted][: 1 + s.predicts_tokens]
    return [*by_tokens, *[None] * (not s.follows_contract)]


def _averaging(s: Subject, labels: Labels) -> Finding | None:
    """A batch's loss should be the mean of its rows' losses."""
    words = s.vocabulary
    level = (
        s.padding_leaks
        or labels.form is Form.SPANS
        or bool(s.faults & {"padding-in-loss", "ignore-index-counted"})
    )

    def compare(drawn: tuple[list[Row], int]) -> Evidence | None:
        rows = drawn[0] if len(drawn[0]) > 1 else [*drawn[0], words.sized(len(drawn[0][0].ids) + 2, 3)]
        rows = [row if len(row.ids) > s.predicts_tokens else words.sized(2, drawn[1] % 97) for row in rows]
        plain = words.batch(
            [words.cut(row, min(len(r.ids) for r in rows)) for row in rows] if level else rows
        )
        # Class weights change the mean over mixed classes, but cannot take it outside the rows' own losses.
        for one_class in (True, False)[: 1 + (labels.form is Form.CLASSES)]:
            batch = labels.add(plain, drawn[1], one_class)
            parts = [alone(batch, i) for i in range(len(rows))]
            tried = (_against_parts(s, batch, parts, weights) for weights in _weightings(s, labels, batch))
            if not (found := next(tried)) or not found.wrong:
                continue
            if right := next((other for other in tried if other and not other.wrong), None):
                return right
            if not one_class and not found.raised:
                own = [float(s.meter.run(objectives.loss_of, batch=part)) for part in parts]
                if min(own) - found.tolerance <= float(found.got) <= max(own) + found.tolerance:
                    found.tolerance = found.error
            return found
        return found

    corners = [([words.sized(s.length - 2 * i, 5 * i, 3) for i in range(3)], seed) for seed in (0, 1)]
    if not (found := s.search(st.tuples(drawn_rows(s), seeds()), compare, corners)):
        return None
    total = sum(float(s.meter.run(objectives.loss_of, batch=part)) for part in found.arguments["parts"])
    summed = not found.raised and math.isclose(float(found.got), total, rel_tol=1e-3)
    message = f"A batch's loss {_told(found, 'the mean of its rows is')}."
    return s.finding(
        "loss-is-sum" if summed else "loss-not-mean", message, found, not (summed and _has_crf(s))
    )


def _is_more_than_a_mean(s: Subject) -> bool:
    """Whether the loss is a known formula of the whole batch, or has a term such as a router's balance."""
    with contextlib.suppress(ModelError):
        found = match_of(s)
        added = found.offset != 0 and math.isclose(found.slope, 1, rel_tol=0.01)
        return found.formula is not None and (added or not found.formula.mean_of_rows)
    return False


def loss_mean(s: Subject) -> Outcome:
    """The loss is what its oracle computes, and is a mean over rows, tokens or pairs."""
    if "rejected_ids" in s.inputs:
        return _of_paired_batches(s)
    if (outcome := pairs.of_reward_model(s, kind_of(s))) is not None:
        return outcome
    labels, averaged = labels_of(s), None
    if "rows-interact" in s.faults or not s.convention.batched:
        s.facts.unchecked.append("How the loss is averaged: rows do not give the same outputs in a batch.")
    elif not _is_more_than_a_mean(s):
        averaged = _averaging(s, labels)
    try:
        verdict = against_oracle(s)
    except ModelError:
        if not averaged:
            raise
        verdict = ""
    findings = [found for found in (averaged, verdict) if isinstance(found, Finding)]
    return findings or str(verdict)


def end_of_text_is_learned(s: Subject, row: Batch, ended: Batch) -> Outcome:
    """For a language model whose pad is its end-of-text token: a real one must count in the loss."""
    given = labels_of(s).form is Form.TAGS
    batch, other = (b | {"labels": b["ids"]} if given else b for b in (ended, row))
    found = s.meter.exact(objectives.two_losses, match_of(s).tolerance / 10, batch=batch, other=other)
    found.should_differ = True
    if not found.wrong or not match_of(s).telling:
        return "they share an id, and a real end-of-text token counts in the loss"
    message = "Pad and end-of-text share an id, and the loss leaves out a real end-of-text token."
    return s.finding("eos-not-learned", message, found)
