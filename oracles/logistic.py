"""Penalised logistic regression. Weights are `[d + 1]`, with the unpenalised intercept last."""

import math

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats, sigmoid

STEP_TOLERANCE = 1e-12


def _with_ones(X: ArrayLike) -> Floats:
    rows = floats(X)
    return np.column_stack([rows, np.ones(len(rows))])


def logistic_predict_proba(X: ArrayLike, w: ArrayLike) -> Floats:
    """The probability of class 1 for each row."""
    return sigmoid(_with_ones(X) @ floats(w))


def logistic_gradient(X: ArrayLike, y: ArrayLike, w: ArrayLike, l2: float) -> Floats:
    """The gradient of the summed log loss plus `l2/2 · ‖w‖²`.

    The objective is convex, so a fit has converged exactly when this is zero, whatever found it.
    """
    penalty = l2 * floats(w)
    penalty[-1] = 0.0
    return floats((logistic_predict_proba(X, w) - floats(y)) @ _with_ones(X) + penalty)


def logistic_regression_fit(X: ArrayLike, y: ArrayLike, l2: float, iters: int = 50) -> Floats:
    """At most `iters` Newton steps from zero, each solved for the new weights as a weighted ridge fit."""
    design, targets = _with_ones(X), floats(y)
    ridge = np.diag([float(l2)] * (design.shape[1] - 1) + [0.0])
    w = np.zeros(design.shape[1])
    for _ in range(iters):
        z = design @ w
        p, q = sigmoid(z), sigmoid(-z)
        residual = targets * q - (1.0 - targets) * p  # y - p, without cancellation
        gram = np.einsum("n,ni,nj->ij", p * q, design, design) + ridge
        if np.linalg.matrix_rank(gram) < len(w):
            raise ValueError("the Newton system is singular")
        previous, w = w, floats(np.linalg.solve(gram, (p * q * z + residual) @ design))
        if math.dist(w, previous) <= STEP_TOLERANCE * math.hypot(*w):
            break
    return w
