"""The formulas that a loss may compute, right and wrong, each made of the NumPy oracles."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from headcheck.oracles import objectives as oracle
from headcheck.oracles.arrays import Floats, log_softmax, sigmoid, softmax
from headcheck.oracles.losses import IGNORE, cross_entropy, token_loss


@dataclass(frozen=True)
class Draw:
    """An output with its labels. For classes and tags, `z` is `[B, T, C]` and `y` `[B, T]`."""

    out: Floats
    z: Floats  # the output before its softmax or sigmoid, if it ends in one
    y: Any


@dataclass(frozen=True)
class Formula:
    """One way to compute a loss."""

    name: str
    value: Callable[[Draw], float]
    fault: str | None = None
    shift: int = 0  # position t is scored against label t + shift
    regression: bool = False
    mean_of_rows: bool = True


def _picked(scores: Floats, y: Any) -> Floats:
    """Each labelled position's score for its label."""
    picked: Floats = np.take_along_axis(scores, np.maximum(y, 0)[..., None], -1)[..., 0][y != IGNORE]
    return picked


def _nll(scores: Floats, y: Any) -> float:
    return -float(_picked(scores, y).mean())


def _focal(d: Draw) -> float:
    log_p = _picked(log_softmax(d.z), d.y)
    return float(np.mean(-((1 - np.exp(log_p)) ** 2) * log_p))


def _over_axis(axis: int, d: Draw) -> float:
    return _nll(log_softmax(d.z.swapaxes(axis, 2)).swapaxes(axis, 2), d.y)


def _reshaped(d: Draw) -> float:
    rows, length, classes = d.z.shape
    return token_loss(d.z.reshape(rows, classes, length).swapaxes(1, 2), d.y)


def _shifted(formula: Formula, shift: int, fault: str | None = None) -> Formula:
    """The formula with each position scored against a later label, or an earlier one."""
    scored, labels = (slice(-shift), slice(shift, None)) if shift > 0 else (slice(-shift, None), slice(shift))

    def value(d: Draw) -> float:
        return formula.value(Draw(d.out[:, scored], d.z[:, scored], d.y[:, labels]))

    name = f"{formula.name} against the label {abs(shift)} {'ahead' if shift > 0 else 'behind'}"
    return Formula(name, value, fault or formula.fault, shift)


def _across_rows(d: Draw) -> float:
    return cross_entropy(d.z.reshape(d.y.size, -1)[:-1], d.y.ravel()[1:].clip(0))


CROSS_ENTROPY = Formula("cross-entropy", lambda d: token_loss(d.z, d.y))
NEXT_TOKEN = Formula("next-token", lambda d: oracle.next_token_loss(d.z, d.y), shift=1)
_MISACTIVATED = [
    Formula("the cross-entropy of probabilities", lambda d: token_loss(softmax(d.z), d.y), "double-softmax"),
    Formula("minus the label's score, with no log-softmax", lambda d: _nll(d.z, d.y), "wrong-activation"),
    Formula("minus the label's probability", lambda d: _nll(softmax(d.z), d.y), "wrong-activation"),
    Formula("a softmax over the rows", functools.partial(_over_axis, 0), "softmax-wrong-axis"),
    Formula("a softmax over the positions", functools.partial(_over_axis, 1), "softmax-wrong-axis"),
    Formula("the cross-entropy of logits reshaped in place of transposed", _reshaped, "labels-misaligned"),
]
CLASSES = [
    CROSS_ENTROPY,
    Formula("focal loss", _focal),
    *_MISACTIVATED,
    Formula("the cross-entropy of sigmoids", lambda d: token_loss(sigmoid(d.z), d.y), "wrong-activation"),
]
TOKENS = [
    NEXT_TOKEN,
    *CLASSES,
    *(_shifted(formula, 1) for formula in _MISACTIVATED),
    *(_shifted(CROSS_ENTROPY, shift, "labels-misaligned") for shift in (2, -1)),
    Formula(
        "a shift that wraps round each row",
        lambda d: token_loss(d.z, np.roll(d.y, -1, 1)),
        "labels-misaligned",
        1,
    ),
    Formula("a shift that runs on into the next row", _across_rows, "labels-misaligned", 1),
]


def _span(name: str, logits: tuple[int, int], labels: tuple[int, int], fault: str | None) -> Formula:
    def value(d: Draw) -> float:
        return oracle.span_loss(*(d.z[..., i] for i in logits), *(d.y[i] for i in labels))

    return Formula(name, value, fault)


SPAN = _span("span", (0, 1), (0, 1), None)
SPANS = [
    SPAN,
    _span("the span loss with start and end swapped", (0, 1), (1, 0), "span-mixed-up"),
    *(
        _span(f"the span loss with the {end}'s {part} used twice", logits, labels, "span-mixed-up")
        for i, end in enumerate(("start", "end"))
        for part, logits, labels in (
            ("logits", (i, i), (0, 1)),
            ("labels", (0, 1), (i, i)),
            ("loss", (i, i), (i, i)),
        )
    ),
    Formula(
        "the span loss of probabilities",
        lambda d: oracle.span_loss(softmax(d.z[..., 0]), softmax(d.z[..., 1]), *d.y),
        "double-softmax",
    ),
]


def _binary_of_probabilities(d: Draw) -> float:
    if d.z.shape[1] <= 2:
        return math.nan
    log_p = log_softmax(d.z)
    return oracle.binary_cross_entropy(log_p - np.log1p(-np.exp(log_p)), d.y)


def _soft(d: Draw) -> float:
    return -float((d.y * log_softmax(d.z)).sum(1).mean()) if d.z.shape[1] > 1 else math.nan


BINARY = Formula("binary cross-entropy", lambda d: oracle.binary_cross_entropy(d.z, d.y))
SOFT = Formula("cross-entropy with soft labels", _soft)
SQUARED = Formula("mean squared error", lambda d: oracle.mean_squared_error(d.out, d.y), regression=True)
REGRESSION = [
    SQUARED,
    Formula("mean absolute error", lambda d: oracle.mean_absolute_error(d.out, d.y), regression=True),
    Formula("Huber loss", lambda d: oracle.huber_loss(d.out, d.y), regression=True),
    Formula(
        "root mean squared error", lambda d: SQUARED.value(d) ** 0.5, regression=True, mean_of_rows=False
    ),
]
TRUNCATED = Formula(
    "the squared error against whole numbers",
    lambda d: oracle.mean_squared_error(d.out, np.trunc(d.y)),
    "targets-truncated",
    regression=True,
)
NUMBERS = [
    BINARY,
    *REGRESSION,
    SOFT,
    Formula(
        "the binary cross-entropy of sigmoids",
        lambda d: oracle.binary_cross_entropy(sigmoid(d.z), d.y),
        "double-sigmoid",
    ),
    Formula(
        "the binary cross-entropy of a softmax",
        lambda d: oracle.binary_cross_entropy(softmax(d.z), d.y),
        "softmax-for-multi-label",
    ),
    Formula("the binary cross-entropy of a softmax", _binary_of_probabilities, "softmax-for-multi-label"),
]
