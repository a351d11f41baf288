"""Judge the formula that a model's loss computes against the one that its kind calls for."""

import math

import numpy as np

from headcheck.auditing.findings import Finding
from headcheck.auditing.kinds import kind_of, shifts_its_labels
from headcheck.auditing.losses import formulas
from headcheck.auditing.losses.formulas import Formula
from headcheck.auditing.losses.labels import Form, labels_of
from headcheck.auditing.losses.matching import LAST_PLACES, Match, match_of
from headcheck.auditing.portable import objectives
from headcheck.auditing.subject import Subject


def _expected(s: Subject, seen: Formula | None) -> Formula:
    """The usual loss for the model's kind and labels."""
    form = labels_of(s).form
    if form is Form.SPANS:
        return formulas.SPAN
    if form in (Form.NUMBERS, Form.VECTORS) or s.width == 1:
        return (
            formulas.SQUARED if kind_of(s) == "regression" or (seen and seen.regression) else formulas.BINARY
        )
    if kind_of(s) == "causal-lm" and (shifts_its_labels(s) or (seen and seen.shift > 0)):
        return formulas.NEXT_TOKEN
    return formulas.CROSS_ENTROPY


def _fault(s: Subject, found: Match, expected: Formula) -> tuple[str, str] | None:
    """The fault, if there is one, and what the loss computes instead."""
    if (seen := found.formula) is None:
        zero = found.telling and np.abs(found.losses).max() <= found.tolerance
        return ("constant-loss", "it is zero for all labels") if zero else None
    if seen.fault:
        return seen.fault, f"it computes {seen.name}"
    if found.slope < 0:
        return "loss-sign", "it has the opposite sign"
    if seen.shift < expected.shift:
        return "labels-not-shifted", "each position is scored against its own token, not the next"
    if seen.shift > expected.shift:
        return "labels-misaligned", "each position is scored against the next one's label"
    if seen is formulas.SOFT and kind_of(s) == "multi-label":
        return "softmax-for-multi-label", "it takes one softmax over labels that may all be true"
    return None


def against_oracle(s: Subject) -> Finding | str:
    """A finding if the loss is a known wrong formula, or else what it is. An unknown one is unchecked."""
    found = match_of(s)
    expected = _expected(s, found.formula)
    wanted = found.values(expected)
    worst = int(np.nan_to_num(np.abs(found.losses - wanted)).argmax())
    said = f"is {found.losses[worst]:.6g} where the {expected.name} oracle gives {wanted[worst]:.6g}"
    if fault := _fault(s, found, expected):
        batch = found.batches[worst]
        evidence = s.meter.exact(
            objectives.loss_and_formula, found.tolerance, batch=batch, formula=expected.name
        )
        evidence.noise = found.tolerance / LAST_PLACES
        if evidence.wrong:
            return s.finding(fault[0], f"The loss {said}: {fault[1]}.", evidence)
    if fault or (seen := found.formula) is None:
        why = (
            f"it {said}, and is no formula that the audit knows"
            if found.telling
            else "the outputs are too alike to tell"
        )
        s.facts.unchecked.append(f"What the loss computes: {why}.")
        return "only its averaging was checked"
    if kind_of(s) == "causal-lm" and not seen.shift:
        s.facts.unchecked.append("That the targets are shifted: the model leaves that to its caller.")
    scaled = "" if math.isclose(found.slope, 1, rel_tol=1e-3) else f", times {found.slope:.3g}"
    return f"agrees with the {seen.name} oracle{scaled}" + (
        ", plus a term free of the labels" if found.offset else ""
    )
