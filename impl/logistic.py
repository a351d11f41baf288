"""Penalised logistic regression by Newton's method. Weights are `[d + 1]`, with the intercept last."""

import math

import numpy as np

from headcheck.impl.arrays import Array, Floats, as_bool, as_float64

STEP_TOLERANCE = 1e-12


def _sigmoid(z: Floats) -> Floats:
    return np.exp(-np.logaddexp(0.0, -z))


def _with_intercept(X: Array) -> Floats:
    X = as_float64(X)
    if X.ndim != 2 or not np.isfinite(X).all():
        raise ValueError("X must be a finite matrix [n, d]")
    return np.column_stack([X, np.ones(len(X))])  # [n, d + 1]


def logistic_regression_fit(X: Array, y: Array, l2: float, iters: int = 50) -> Floats:
    """At most `iters` Newton steps from zero on the summed log loss plus `l2/2 · ‖w‖²`.

    `y` is 0/1. The intercept is not penalised. Refuses a singular system.
    """
    X, positive = _with_intercept(X), as_bool(y).cpu().numpy()
    if positive.shape != (len(X),):
        raise ValueError(f"need one label for each of {len(X)} rows, not {list(positive.shape)}")
    if not 0 <= l2 < math.inf or iters < 0:
        raise ValueError(f"l2 and iters must be finite and not negative, not {l2} and {iters}")

    w = np.zeros(X.shape[1])
    penalty = np.full_like(w, l2)
    penalty[-1] = 0.0
    for _ in range(iters):
        z = X @ w
        p, q = _sigmoid(z), _sigmoid(-z)  # q is 1 - p, without the cancellation
        gradient = X.T @ np.where(positive, -q, p) + penalty * w
        hessian = (X.T * (p * q)) @ X + np.diag(penalty)
        if np.linalg.matrix_rank(hessian) < len(w):
            raise ValueError("the Newton system is singular: give labels of both classes, or a larger l2")
        step = np.linalg.solve(hessian, gradient)
        w -= step
        if np.linalg.norm(step) <= STEP_TOLERANCE * np.linalg.norm(w):
            break
    return w


def logistic_predict_proba(X: Array, w: Array) -> Floats:
    """The probability of class 1 for each row, `[n]`."""
    X, w = _with_intercept(X), as_float64(w)
    if w.shape != X.shape[1:]:
        raise ValueError(f"w must be [{X.shape[1]}], with the intercept last, not {list(w.shape)}")
    return _sigmoid(X @ w)
