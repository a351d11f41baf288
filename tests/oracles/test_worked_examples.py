"""The oracles against numbers that were worked out by hand or are fixed by the contract."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from headcheck.oracles import heads as oracle
from headcheck.oracles.rng import GOLDEN_GAMMA, splitmix_mix

STATES = [[[1, 2], [3, 4], [5, 6]]]
HEAD = {"W": [[0, 0], [1, 2]], "b": [0, -1], "threshold": 0.5}


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([[1, 1, 0]], {"cls": [1, 2], "mean": [2, 3], "last": [3, 4]}),
        ([[0, 1, 1]], {"cls": [3, 4], "mean": [4, 5], "last": [5, 6]}),
        ([[1, 0, 1]], {"cls": [1, 2], "mean": [3, 4], "last": [5, 6]}),
        (None, {"cls": [1, 2], "mean": [3, 4], "last": [5, 6]}),
    ],
)
def test_pools(mask, expected):
    assert {how: oracle.pool(STATES, mask, how)[0].tolist() for how in oracle.POOLS} == expected


@pytest.mark.parametrize(("mask", "how"), [([[1, 1, 0]], "max"), ([[0, 0, 0]], "cls"), ([[1, 1]], "mean")])
def test_pool_refuses(mask, how):
    with pytest.raises(ValueError):
        oracle.pool(STATES, mask, how)


def test_cross_entropy():
    assert oracle.cross_entropy([[2, 3]], [1]) == pytest.approx(0.313262, abs=5e-7)


def test_token_loss_is_one_mean_over_the_counted_positions():
    logits = [[[2, 3], [0, 0], [9, 0]], [[0, 0], [math.nan, 0], [math.inf, 0]]]
    loss = oracle.token_loss(logits, [[1, 0, -100], [1, 0, 99]], [[1, 1, 1], [1, 0, 0]])
    assert loss == pytest.approx((math.log1p(math.exp(-1)) + 2 * math.log(2)) / 3, rel=1e-15)


def test_token_loss_of_nothing_is_zero():
    nothing = (np.ones((1, 2, 3)), [[-100, 1]], [[1, 0]])
    assert oracle.token_loss(*nothing) == 0.0
    assert_array_equal(oracle.token_loss_grad(*nothing), np.zeros((1, 2, 3)))


@pytest.mark.parametrize(
    ("chosen", "rejected", "loss"), [(2, 0, 0.126928), (5, 3, 0.126928), (1e4, 0, 0), (0, 1e4, 1e4)]
)
def test_reward_loss(chosen, rejected, loss):
    assert oracle.pairwise_reward_loss([chosen], [rejected]) == pytest.approx(loss, abs=5e-7)


@pytest.mark.parametrize("scale", [1, 0.01, 100, 1e-300, 1e300])
def test_head_probs_at_any_length(scale):
    assert_allclose(oracle.head_probs(HEAD, [[3 * scale, 4 * scale]]), [[0.231475, 0.768525]], atol=5e-7)


def test_a_zero_embedding_scores_the_bias():
    assert_allclose(oracle.head_probs(HEAD, [[0, 0]]), [[0.731059, 0.268941]], atol=5e-7)


def test_huge_logits_do_not_overflow():
    assert_array_equal(oracle.softmax([[1e300, 1e300, -1e300]]), [[0.5, 0.5, 0]])
    assert oracle.cross_entropy([[1e300, 1e300]], [0]) == math.log(2)


def test_a_score_at_the_threshold_is_flagged():
    head = {"W": [[0], [1]], "b": [0, 0], "threshold": 0.5}
    metrics = oracle.head_metrics(head, [[0], [0], [7], [-7], [-7]], [1, 0, 1, 0, 0])
    # The two rows at 0.5 cancel; the other three are right, each with a confidence of sigmoid(1).
    ece = 3 / 5 / (1 + math.e)
    expected = {"accuracy": 4 / 5, "precision": 2 / 3, "recall": 1, "auc": 5.5 / 6, "ece": ece}
    assert metrics == pytest.approx(expected, rel=1e-14)


def test_auc_counts_a_tie_half_and_needs_both_classes():
    assert oracle.roc_auc([0.9, 0.4, 0.6, 0.4, 0.95], [1, 1, 0, 0, 0]) == 2.5 / 6
    with pytest.raises(ValueError):
        oracle.roc_auc([0.1, 0.2], [1, 1])


def test_ece_bins_are_closed_on_the_right():
    # A right answer at 0.75 and a wrong one: in one bin their gaps offset, in two they add up.
    assert oracle.ece([0.75, 0.625], [1, 0], bins=4) == (0.625 - 0.25) / 2
    assert oracle.ece([0.75, 0.875], [1, 0], bins=4) == (0.875 + 0.25) / 2


def test_ece_reads_the_top_label_of_many():
    assert oracle.ece([[0.25, 0.25, 0.5], [0.375, 0.375, 0.25]], [0, 0]) == (0.5 + 0.625) / 2


def test_lora_merge():
    merged = oracle.lora_merge(np.eye(2), A=[[1, 2], [0, 1]], B=[[1, 0], [3, 1]], alpha=4)
    assert_array_equal(merged, [[3, 4], [6, 15]])


def test_pcg32():
    rng = oracle.PCG32(42)
    assert [rng.next_u32() for _ in range(4)] == [0xA15C02B7, 0x7B47F409, 0xBA1D3330, 0x83D2F293]
    assert oracle.batch_rows(oracle.PCG32(0), 10, steps=2, batch_size=4) == [[1, 3, 4, 2], [5, 7, 2, 6]]
    assert oracle.PCG32(0).uniform() == 0.2803122753265841


def test_below_redraws_the_lowest_draws():
    n, raw, rng = 2**31 + 1, oracle.PCG32(42), oracle.PCG32(42)
    first, second, third = (raw.next_u32() for _ in range(3))
    assert second < (2**32 - n) % n <= min(first, third)
    assert [rng.below(n), rng.below(n)] == [first % n, third % n]


def test_a_substream_leaves_its_parent_alone():
    parent = oracle.PCG32(0)
    assert parent.substream("init").next_u32() == 2041846293
    assert parent.next_u32() == oracle.PCG32(0).next_u32()


def test_splitmix64_first_output():
    assert splitmix_mix(GOLDEN_GAMMA) == 0xE220A8397B1DCDAF
