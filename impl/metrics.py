"""Ranking and calibration metrics, which need no threshold."""

import numpy as np

from headcheck.impl.arrays import Array, as_bool, as_float64


def roc_auc(scores: Array, labels: Array) -> float:
    """The chance that a positive outscores a negative, a tie counting half. Refuses one class alone."""
    scores, positive = as_float64(scores), as_bool(labels).cpu().numpy()
    if scores.ndim != 1 or scores.shape != positive.shape or np.isnan(scores).any():
        raise ValueError("scores and labels must both be [n], and no score may be NaN")
    positives, negatives = scores[positive], np.sort(scores[~positive])
    pairs = len(positives) * len(negatives)
    if not pairs:
        raise ValueError("AUC needs labels of both classes")
    beaten = np.searchsorted(negatives, positives, side="left")
    beaten_or_tied = np.searchsorted(negatives, positives, side="right")
    return float((beaten + beaten_or_tied).sum() / (2 * pairs))


def ece(probs: Array, labels: Array, bins: int = 15) -> float:
    """Expected calibration error of the top label, in equal bins closed on the right.

    `probs` is `[n]` for class 1, or `[n, C]`.
    """
    probs, labels = as_float64(probs), as_float64(labels)
    if probs.ndim == 1:
        probs = np.column_stack([1 - probs, probs])
    if probs.ndim != 2 or not probs.size or not ((probs >= 0) & (probs <= 1)).all():
        raise ValueError("probs must be [n] or [n, C], not empty, with values from 0 to 1")
    n, n_classes = probs.shape
    if labels.shape != (n,) or not np.isin(labels, range(n_classes)).all():
        raise ValueError(f"labels must be [{n}], with values from 0 to {n_classes - 1}")
    if bins < 1:
        raise ValueError(f"bins must be at least 1, not {bins}")

    confidence, correct = probs.max(axis=1), probs.argmax(axis=1) == labels
    bin_of_row = np.searchsorted(np.arange(1, bins) / bins, confidence)
    gaps = np.bincount(bin_of_row, weights=correct - confidence)  # bin size × (accuracy - confidence)
    return float(np.abs(gaps).sum() / n)
