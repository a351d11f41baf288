"""The logistic fit and the metrics against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from headcheck.oracles import heads as oracle


@pytest.fixture
def data():
    """Rows of very different lengths, one of them zero, with noisy and unbalanced labels."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 4))
    y = (X @ [2, -1, 0, 0.5] + rng.normal(size=80) > 1).astype(int)
    X *= rng.uniform(0.1, 5, (80, 1))
    X[0] = 0
    return X, y


def fitted(X, y, l2):
    return LogisticRegression(C=1 / l2, solver="newton-cholesky", tol=1e-13).fit(X, y)


@pytest.mark.parametrize("l2", [1e-3, 1, 30])
def test_logistic_fit(data, l2):
    X, y = data
    theirs, w = fitted(X, y, l2), oracle.logistic_regression_fit(X, y, l2)
    assert_allclose(w, [*theirs.coef_[0], *theirs.intercept_], atol=1e-9)
    assert_allclose(oracle.logistic_predict_proba(X, w), theirs.predict_proba(X)[:, 1], atol=1e-9)
    assert_allclose(oracle.logistic_gradient(X, y, w, l2), 0, atol=1e-11)


def test_a_singular_fit_is_refused(data):
    X, y = data
    with pytest.raises(ValueError, match="singular"):
        oracle.logistic_regression_fit(np.hstack([X, X]), y, l2=0)


def test_the_policy_head_is_the_fit_on_unit_rows(data):
    X, y = data
    head = oracle.fit_linear_head(X, y, ["allow", "refuse"], l2=0.5)
    theirs = fitted(normalize(X), y, 0.5)
    assert_allclose(head["W"], [np.zeros(4), theirs.coef_[0]], atol=1e-9)
    assert_allclose(head["b"], [0, *theirs.intercept_], atol=1e-9)
    assert_allclose(oracle.head_probs(head, X), theirs.predict_proba(normalize(X)), atol=1e-9)


@pytest.fixture
def tied_scores(data):
    X, y = data
    return (0.9 / (1 + np.exp(-X[:, 0]))).round(1), y


def test_auc(tied_scores):
    scores, y = tied_scores
    assert oracle.roc_auc(scores, y) == pytest.approx(metrics.roc_auc_score(y, scores), rel=1e-14)


@pytest.mark.parametrize("threshold", [0, 0.3, 0.9, 1])
def test_threshold_metrics(tied_scores, threshold):
    scores, y = tied_scores
    flagged = scores >= threshold
    assert oracle.threshold_metrics(scores, y, threshold) == {
        "accuracy": metrics.accuracy_score(y, flagged),
        "precision": metrics.precision_score(y, flagged, zero_division=0),
        "recall": metrics.recall_score(y, flagged),
    }
