"""The tabular oracles, against numbers worked on paper and against scikit-learn."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from headcheck.oracles import tabular as oracle

LN3 = math.log(3)


def test_two_heads_are_averaged_after_their_softmax():
    # Four units a head, so the scale is 2. One head scores (ln 3, 0), and the other (0, 0).
    weights = {"q_proj.weight": np.ones((8, 1)), "k_proj.weight": [[0.5]] * 4 + [[0.0]] * 4}
    context, labels, mask = [[[LN3], [np.nan], [0.0]]], [[2, 99, 0]], [[1, 0, 1]]
    logits, probs, read = oracle.retrieval(weights, 2, [[[1.0]]], context, labels, 3, mask)
    assert_allclose(read, [[[5 / 8, 0, 3 / 8]]])
    assert_allclose(probs, [[[3 / 8, 0, 5 / 8]]])
    assert_allclose(logits, [[[-0.980829, -13.815511, -0.470004]]], atol=1e-6)


def test_the_temperature_matches_confidence_to_accuracy():
    held_out = [([[2, 0]] * 3, [0, 0, 0]), ([[[2, 0]]], [[1]])]
    assert oracle.best_temperature(held_out) == pytest.approx(2 / LN3)
    assert oracle.tempered_nll(held_out, 2 / LN3) == pytest.approx(
        -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    )
    assert oracle.best_temperature(held_out[1:]) == pytest.approx(20)


def test_targets_are_normalised_by_the_real_context():
    found = oracle.normalize_targets([[1, np.nan, 5], [7, 7, 7]], [[9], [9]], [[1, 0, 1], [1, 1, 1]])
    assert np.hstack(found).tolist() == [[-1, 0, 1, 3, 3, 2], [0, 0, 0, 2, 7, 1]]


def test_the_mlp_uses_the_exact_gelu():
    weights = {"mlp.0.weight": [[1], [0]], "mlp.0.bias": [0, -1], "mlp.2.weight": [[1, 2]], "mlp.2.bias": [3]}
    assert_allclose(oracle.mlp(weights, [[1]]), [[0.8413447 - 2 * 0.1586553 + 3]], atol=1e-6)


def test_a_histogram_of_two_buckets():
    borders, logits = [0, 1, 3], [[0, LN3]]
    assert oracle.bucket(borders, [-99, 0, 0.5, 1, 3, 99]).tolist() == [0, 0, 0, 1, 1, 1]
    assert_allclose(oracle.bar_mean(borders, logits), [1.625])
    assert_allclose(oracle.bar_quantiles(borders, logits, [0.625, 0.125, 0.25]), [[2, 0.5, 1]])
    assert_allclose(oracle.bar_quantiles([0, 1, 2, 3], [[0, -np.inf, 0]], [0.5]), [[1]])


def test_the_losses_agree_with_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    quantiles, y = np.random.default_rng(0).normal(size=(9, 2)), np.linspace(-1, 2, 9)
    each = [
        metrics.mean_pinball_loss(y, q, alpha=tau) for q, tau in zip(quantiles.T, [0.1, 0.7], strict=True)
    ]
    assert oracle.pinball_loss(quantiles, y, [0.1, 0.7]) == pytest.approx(np.mean(each))
    assert oracle.squared_error(quantiles[:, 0], y) == pytest.approx(
        metrics.mean_squared_error(y, quantiles[:, 0])
    )


def test_the_measures_of_intervals():
    assert oracle.crossing_rate([[[1, 1, 2], [3, 2, 1]], [[1, 2, 3], [0, 5, 9]]]) == 0.25
    assert oracle.coverage([0, 0, 3, 0], [2, 2, 1, 2], [0, 2, 2, 3]) == 0.5
    assert oracle.interval_width([0, 3], [2, 1]) == 1
