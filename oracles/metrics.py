"""Classification metrics, by counting."""

import math

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import floats


def _pairs(scores: ArrayLike, labels: ArrayLike) -> list[tuple[float, bool]]:
    return list(zip(floats(scores).tolist(), (np.asarray(labels) == 1).tolist(), strict=True))


def roc_auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """The share of (positive, negative) pairs that are ranked rightly; a tie counts half."""
    pairs = _pairs(scores, labels)
    positives = [score for score, positive in pairs if positive]
    negatives = [score for score, positive in pairs if not positive]
    if not positives or not negatives:
        raise ValueError("AUC needs both classes")
    wins = sum(p > n for p in positives for n in negatives)
    ties = sum(p == n for p in positives for n in negatives)
    return (wins + ties / 2) / (len(positives) * len(negatives))


def ece(probs: ArrayLike, labels: ArrayLike, bins: int = 15) -> float:
    """Top-label calibration error over bins `(k / bins, (k + 1) / bins]`; a tie picks the lowest class.

    `probs` is `[n]` for class 1, or `[n, C]`. Weighting a bin by its size cancels its two means, which
    leaves the sum of `correct - confidence`.
    """
    table = floats(probs)
    if table.ndim == 1:
        table = np.column_stack([1.0 - table, table])
    gaps: list[list[float]] = [[] for _ in range(bins)]
    for row, label in zip(table.tolist(), np.asarray(labels).tolist(), strict=True):
        confidence = max(row)
        edges_below = sum(k / bins < confidence for k in range(1, bins))
        gaps[edges_below].append((row.index(confidence) == label) - confidence)
    return math.fsum(abs(math.fsum(gap)) for gap in gaps) / len(table)


def threshold_metrics(scores: ArrayLike, labels: ArrayLike, threshold: float) -> dict[str, float]:
    """Accuracy, precision and recall when `score ≥ threshold` flags a row; 0.0 where undefined."""
    outcomes = [(bool(score >= threshold), positive) for score, positive in _pairs(scores, labels)]
    hits, false_alarms = outcomes.count((True, True)), outcomes.count((True, False))
    misses, passes = outcomes.count((False, True)), outcomes.count((False, False))
    return {
        "accuracy": (hits + passes) / len(outcomes),
        "precision": hits / (hits + false_alarms) if hits else 0.0,
        "recall": hits / (hits + misses) if hits else 0.0,
    }
