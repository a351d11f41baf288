"""The model's own loss: what it ignores, and how it averages.

The properties compare losses with each other, so label smoothing, class weights and focal losses pass them.
The oracles then say what a wrong loss computes instead.
"""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from headcheck.auditing.checks import functions
from headcheck.auditing.checks.padding import drawn_rows, need_padding, padded_rows
from headcheck.auditing.findings import Evidence, Finding, ModelError, Outcome, Skip
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch, alone, forward, outputs
from headcheck.auditing.signatures import takes_rewards
from headcheck.auditing.subject import Loaded, Subject
from headcheck.auditing.vocabulary import Row
from headcheck.oracles import losses as oracle
from headcheck.oracles.arrays import softmax
from headcheck.properties.strategies import seeds

IGNORE = oracle.IGNORE


def labelled(s: Subject, batch: Batch, form: str, seed: int = 0, one_class: bool = False) -> Batch:
    """The batch with labels of that form. Tags of padding are -100."""
    rng, rows = np.random.default_rng(seed), len(batch["mask"])
    classes = max(2, s.width)
    shape = np.shape(batch["mask"]) if form == "tags" else (rows,)
    labels: Any = np.full(shape, 1 + seed % (classes - 1)) if one_class else rng.integers(classes, size=shape)
    if form == "tags":
        labels = np.where(batch["mask"], labels, IGNORE)
    elif form != "classes":
        labels = rng.random((rows,) if form == "numbers" else (rows, s.width)).round(2)
    return batch | {"labels": labels.tolist()}


def label_form(s: Subject) -> str:
    """Which labels make the model return a loss: "tags", "classes", "numbers" or "vectors"."""
    if "labels" not in s.meter.call["names"] or s.kind == "backbone":
        raise Skip("the model takes no labels, so it has no loss of its own")
    problem = getattr(getattr(s.model, "config", None), "problem_type", None)
    forms = (
        ["tags"]
        if s.per_token
        else ["numbers", "vectors", "classes"]
        if s.width == 1
        else ["classes", "vectors"]
    )
    if s.width > 1 and problem in ("regression", "multi_label_classification") and not s.per_token:
        forms = ["vectors"]
    reason = "the model returns no loss when given labels"
    for form in forms:
        try:
            with torch.no_grad():
                out, loss = s.meter.run(forward, batch=labelled(s, s.sample, form))
            if loss is not None or (out is not None and not out.ndim and s.shape):
                return form
        except ModelError as error:
            reason = f"the model raises when given labels ({error})"
    raise Skip(reason)


def _against_parts(
    s: Subject, batch: Batch, parts: list[Batch], weights: list[int] | None = None
) -> Evidence | None:
    arguments = {"batch": batch, "parts": parts, "weights": weights or [1] * len(parts)}
    try:
        found = s.meter.measure(measurements.loss_and_parts, scale=1.0, **arguments)  # type: ignore[arg-type]
    except ModelError as error:
        try:
            for part in parts:
                s.meter.run(measurements.loss_of, batch=part)
        except ModelError:
            return None
        return s.meter.raising(measurements.loss_and_parts, error, **arguments)
    return found if found.expected.isfinite() else None


def _told(found: Evidence, instead: str) -> str:
    return (
        "raises" if found.raised else f"is {float(found.got):.6g}, and {instead} {float(found.expected):.6g}"
    )


def _is_sum(found: Evidence) -> bool:
    total = sum(found.arguments["weights"])
    return not found.raised and math.isclose(float(found.got), float(found.expected) * total, rel_tol=1e-3)


def _ignores_minus_100(s: Subject) -> Finding | None:
    """With two positions labelled, the loss is the mean of the losses with each labelled alone."""

    def compare(drawn: tuple[list[Row], int]) -> Evidence | None:
        row = drawn[0][0] if len(drawn[0][0].ids) > 2 else s.vocabulary.sized(3)
        batch, n = s.vocabulary.batch([row]), len(row.ids)
        label = 1 + drawn[1] % max(1, s.width - 1)
        first, second = np.random.default_rng(drawn[1]).choice(n, 2, replace=False).tolist()
        both, *parts = (
            batch | {"labels": [[label if t in kept else IGNORE for t in range(n)]]}
            for kept in ({first, second}, {first}, {second})
        )
        try:
            s.meter.run(measurements.loss_of, batch=both)
        except ModelError as error:
            return s.meter.raising(
                measurements.loss_and_parts, error, batch=both, parts=parts, weights=[1, 1]
            )
        return _against_parts(s, both, parts)

    if not (found := s.search(st.tuples(drawn_rows(s), seeds()), compare)):
        return None
    if _is_sum(found):  # a sum ignores -100 too; a divisor that counts it does not
        batch = found.arguments["batch"]
        logits = s.meter.run(outputs, batch=batch | {"labels": None})[0].view(1, -1, s.width)
        if float(found.got) > 1.5 * oracle.token_loss(logits, batch["labels"]):
            return None
    message = f"With all but two labels -100, the loss {_told(found, 'the mean of those two positions is')}."
    return s.finding("ignore-index-counted", message, found)


def loss_padding(s: Subject) -> Outcome:
    need_padding(s)
    form = label_form(s)
    if form == "tags" and any("crf" in name.lower() for name, _ in s.model.named_modules()):
        raise Skip("a CRF's loss is not a mean over positions")
    if form == "tags" and (ignoring := _ignores_minus_100(s)):
        return ignoring
    if s.facts.get(s.side, "safe") != "safe":
        raise Skip("padding changes the output itself")
    batches = st.builds(lambda batch, seed: labelled(s, batch, form, seed), padded_rows(s, s.side), seeds())
    if found := s.search(batches, lambda batch: _against_parts(s, batch, [alone(batch, 0)])):
        return s.finding("padding-in-loss", f"A padded row's loss {_told(found, 'alone it is')}.", found)
    if form == "classes":  # rows are seldom labelled -100, and a head may refuse it
        rows = s.rows(s.length, 2) | {"labels": [1, IGNORE]}
        if (found := _against_parts(s, rows, [alone(rows, 0)])) and found.wrong and not found.raised:
            message = f"Beside a row labelled -100, a row's loss {_told(found, 'alone it is')}."
            return s.finding("ignore-index-counted", message, found, fails=False)
    if form != "tags":
        return ""
    relabelled = batches.map(lambda b: b | {"labels": np.where(b["mask"], b["labels"], 1).tolist()})
    if found := s.search(relabelled, lambda batch: _against_parts(s, batch, [alone(batch, 0)])):
        message = f"With padding labelled other than -100, a row's loss {_told(found, 'alone it is')}."
        fault = "padding-in-loss" if s.follows_contract else "loss-needs-ignore-labels"
        return s.finding(fault, message, found, fails=s.follows_contract)
    return ""


def _double_softmax(s: Subject, form: str) -> Finding | None:
    for seed in range(3):
        batch = labelled(s, s.sample, form, seed)
        out = s.meter.run(outputs, batch=batch | {"labels": None})[0].view(-1, s.width).numpy()
        loss, labels = float(s.meter.run(measurements.loss_of, batch=batch)), np.ravel(batch["labels"])
        probabilities = (
            out if (out >= 0).all() and np.allclose(out.sum(axis=1), 1, atol=1e-4) else softmax(out)
        )
        if not math.isclose(loss, oracle.cross_entropy(probabilities, labels), rel_tol=1e-5):
            return None
    found = s.meter.measure(measurements.loss_and_cross_entropy, scale=1.0, batch=batch | {})
    message = f"The loss {_told(found, 'the cross-entropy is')}: softmax is applied twice."
    return s.finding("double-softmax", message, found) if found.wrong else None


def _of_pairs(s: Subject) -> Outcome | None:
    """The check of a loss of chosen and rejected rewards, if the model comes with one."""
    given, call = s.loaded.loss, {}
    if given is None or (given.origin == "beside" and s.kind != "reward"):
        names = [
            name for name in dir(type(s.model)) if "loss" in name and callable(getattr(type(s.model), name))
        ]
        method = next((name for name in names if takes_rewards(getattr(s.model, name))), None)
        if method is None:
            return None
        given, call = Loaded(s.model, s.loaded.name, recipe=s.loaded.recipe), {"method": method}
    loss = functions.PairLoss(given, s.options, call | {"reward_axes": [1] * (s.shape == [1, 1])})
    outcome = functions.pair_loss(loss, overflow_fails=False)
    if isinstance(outcome, Finding):
        outcome.evidence.recipe = given.recipe
    return outcome


def _of_paired_batches(s: Subject) -> Outcome:
    """The check of a forward pass that takes the chosen and the rejected rows together."""
    words = s.vocabulary

    def paired(rows: list[Row], seed: int) -> Batch:
        rows = [*rows, words.sized(s.length, 1)]
        level = [words.cut(row, min(len(r.ids) for r in rows)) for row in rows]
        rejected = words.batch([words.sized(len(row.ids), seed % 97 + i) for i, row in enumerate(level)])
        return words.batch(level) | {f"rejected_{role}": value for role, value in rejected.items()}

    def compare(batch: Batch) -> Evidence | None:
        return _against_parts(s, batch, [alone(batch, i) for i in range(len(batch["mask"]))])

    if s.meter.run(forward, batch=s.sample)[1] is None:
        raise Skip("the model returns no loss")
    if found := s.search(st.builds(paired, drawn_rows(s), seeds()), compare):
        message = f"A batch's loss {_told(found, 'the mean of its pairs is')}."
        return s.finding("loss-is-sum" if _is_sum(found) else "loss-not-mean", message, found)
    high, low = sorted(
        (s.sample, s.rows(s.length, start=1)), key=lambda b: -float(s.meter.run(outputs, batch=b)[0][0])
    )
    right, wrong = (
        a | {f"rejected_{role}": v for role, v in b.items()} for a, b in ((high, low), (low, high))
    )
    if (found := s.meter.measure(measurements.losses_in_order, scale=1.0, batch=right, other=wrong)).wrong:
        return s.finding(
            "margin-sign", "The loss is higher when the chosen row has the higher reward.", found
        )
    return "the mean over pairs"


def loss_mean(s: Subject) -> Outcome:
    if "rejected_ids" in s.meter.call["names"]:
        return _of_paired_batches(s)
    if (outcome := _of_pairs(s)) is not None:
        return outcome
    form, words = label_form(s), s.vocabulary
    if s.faults & {"rows-interact", "no-pad-id"}:
        raise Skip("rows do not give the same outputs in a batch")
    level = s.facts.get(s.side) != "safe" or bool(s.faults & {"padding-in-loss", "ignore-index-counted"})

    def compare(drawn: tuple[list[Row], int]) -> Evidence | None:
        rows = drawn[0] if len(drawn[0]) > 1 else [*drawn[0], words.sized(len(drawn[0][0].ids) + 2, 3)]
        plain = words.batch(
            [words.cut(row, min(len(r.ids) for r in rows)) for row in rows] if level else rows
        )
        # Class weights change the mean over mixed classes, but cannot take it outside the rows' own losses.
        for one_class in (True, False)[: 1 + (form == "classes")]:
            batch = labelled(s, plain, form, drawn[1], one_class)
            parts = [alone(batch, i) for i in range(len(rows))]
            found = _against_parts(
                s, batch, parts, [sum(m) for m in batch["mask"]] if form == "tags" else None
            )
            if not found or not found.wrong:
                continue
            if form == "tags" and not s.follows_contract:  # a mean over rows is as good as one over tokens
                by_rows = _against_parts(s, batch, parts)
                return found if by_rows and by_rows.wrong else by_rows
            if not one_class and not found.raised:
                own = [float(s.meter.run(measurements.loss_of, batch=part)) for part in parts]
                if min(own) - found.tolerance <= float(found.got) <= max(own) + found.tolerance:
                    found.tolerance = found.error
            return found
        return found

    if found := s.search(st.tuples(drawn_rows(s), seeds()), compare):
        parts = found.arguments["parts"]
        total = sum(float(s.meter.run(measurements.loss_of, batch=part)) for part in parts)
        summed = not found.raised and math.isclose(float(found.got), total, rel_tol=1e-3)
        message = f"A batch's loss {_told(found, 'the mean of its rows is')}."
        return s.finding("loss-is-sum" if summed else "loss-not-mean", message, found)
    with contextlib.suppress(ModelError):
        if form in ("tags", "classes") and s.width > 1 and (twice := _double_softmax(s, form)):
            return twice
    return ""
