"""The linear policy head: `softmax(W u + b)` over unit embeddings, its fit and its metrics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats, softmax
from headcheck.oracles.logistic import logistic_regression_fit
from headcheck.oracles.metrics import ece, roc_auc, threshold_metrics


def unit_rows(embeddings: ArrayLike) -> Floats:
    """`e / ‖e‖` for each row, and zero for zero. `hypot` neither overflows nor underflows on the way."""
    rows = floats(embeddings)
    for row in rows:
        row /= math.hypot(*row) or 1.0
    return rows


def head_probs(head: Mapping[str, Any], embeddings: ArrayLike) -> Floats:
    """`[n, C]`, each logit from one correctly rounded sum."""
    classes = list(zip(floats(head["W"]), floats(head["b"]), strict=True))
    return softmax([[math.fsum([*(w * u), b]) for w, b in classes] for u in unit_rows(embeddings)])


def fit_linear_head(
    embeddings: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    l2: float,
    iters: int = 50,
    threshold: float = 0.5,
) -> dict[str, Any]:
    """The logistic fit on unit rows, as two softmax rows of which class 0's is zero."""
    *w, intercept = logistic_regression_fit(unit_rows(embeddings), labels, l2, iters)
    return {
        "dim": len(w),
        "classes": list(classes),
        "W": floats([[0.0] * len(w), w]),
        "b": floats([0.0, intercept]),
        "threshold": threshold,
        "l2": l2,
    }


def head_metrics(head: Mapping[str, Any], embeddings: ArrayLike, labels: ArrayLike) -> dict[str, float]:
    """The five metrics of the last class's probability, at the head's own threshold."""
    p = head_probs(head, embeddings)[:, -1]
    return threshold_metrics(p, labels, head["threshold"]) | {
        "auc": roc_auc(p, labels),
        "ece": ece(p, labels),
    }
