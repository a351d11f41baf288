"""Tests of `heads` such as students write. make_class.py gives each student some of them, at other sizes."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import heads
from headcheck.impl import GPT, BertConfig, BertEncoder, GPTConfig, logistic_regression_fit

SEED = 0
WIDTH = 8
LENGTH = 5
EXAMPLES = 25


def bert():
    return BertEncoder(BertConfig(20, 16, WIDTH, 2, 1, 16), rng=SEED)


def gpt():
    return GPT(GPTConfig(20, 16, WIDTH, 2, 1, 16), rng=SEED)


def widened(model):
    generator = torch.Generator().manual_seed(SEED)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.5 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def padded(lengths):
    generator = torch.Generator().manual_seed(SEED)
    mask = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), LENGTH, WIDTH, generator=generator), mask


@pytest.fixture
def examples():
    labels = np.arange(30) % 3 == 0
    return 5 * (np.random.default_rng(SEED).normal(size=(30, 4)) + labels[:, None]), labels.astype(int)


@pytest.fixture
def head():
    W = [[0.0, 0.0], [1 / 3, -2 / 7]]
    return {"dim": 2, "classes": ["ok", "flag"], "W": W, "b": [0.0, 0.1], "threshold": 0.55}


@settings(max_examples=EXAMPLES, deadline=None)
@given(st.lists(st.integers(1, LENGTH), min_size=1, max_size=4))
def test_last_pool_reads_the_last_real_token(lengths):
    h, mask = padded(lengths)
    expected = torch.stack([row[n - 1] for row, n in zip(h, lengths, strict=True)])
    torch.testing.assert_close(heads.pool(h, mask, "last"), expected)


@settings(max_examples=EXAMPLES, deadline=None)
@given(st.lists(st.integers(1, LENGTH), min_size=1, max_size=4))
def test_mean_pool_ignores_padding(lengths):
    h, mask = padded(lengths)
    expected = torch.stack([row[:n].mean(0) for row, n in zip(h, lengths, strict=True)])
    torch.testing.assert_close(heads.pool(h, mask, "mean"), expected)


def test_cls_pool_reads_the_first_token():
    h, mask = padded([2, LENGTH])
    torch.testing.assert_close(heads.pool(h, mask, "cls"), h[:, 0])


@settings(max_examples=EXAMPLES, deadline=None)
@given(st.lists(st.integers(1, 19), min_size=1, max_size=LENGTH), st.integers(1, 4))
def test_padding_does_not_change_the_logits(row, extra):
    clf = widened(heads.SequenceClassifier(bert(), WIDTH, 3))
    mask = torch.tensor([[1] * len(row) + [0] * extra])
    logits, _ = clf(torch.tensor([row + [0] * extra]), attn_mask=mask)
    torch.testing.assert_close(logits, clf(torch.tensor([row]))[0], atol=1e-4, rtol=1e-4)


def test_token_loss_skips_padding():
    clf = widened(heads.TokenClassifier(bert(), WIDTH, 3))
    labels, mask = torch.tensor([[0, 1, 2, 2]]), torch.tensor([[1, 1, 0, 0]])
    logits, loss = clf(torch.tensor([[3, 4, 5, 6]]), attn_mask=mask, labels=labels)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits[0, :2], labels[0, :2]))


@settings(max_examples=EXAMPLES, deadline=None)
@given(st.floats(-20, 20), st.floats(-20, 20))
def test_reward_loss_is_the_softplus_of_the_margin(chosen, rejected):
    loss = heads.pairwise_reward_loss(torch.tensor([chosen]), torch.tensor([rejected]))
    assert float(loss) == pytest.approx(math.log1p(math.exp(rejected - chosen)), abs=1e-4)


def test_one_reward_for_each_row():
    assert heads.RewardHead(gpt(), WIDTH)(torch.ones(3, LENGTH, dtype=torch.long)).shape == (3,)


def test_lora_trains_the_head():
    clf = heads.SequenceClassifier(bert(), WIDTH, 2)
    heads.lora_classifier(clf, 2, 4)
    assert all(parameter.requires_grad for parameter in clf.classifier.parameters())


def test_lora_adapts_queries_and_values():
    names = heads.lora_classifier(heads.SequenceClassifier(bert(), WIDTH, 2), 2, 4)
    assert {name.rpartition(".")[2] for name in names} == {"q_proj", "v_proj"}


def test_training_lowers_the_loss():
    clf = heads.SequenceClassifier(bert(), WIDTH, 2, rng=SEED)
    losses = heads.train_classifier(clf, [[1] * LENGTH, [2] * LENGTH], [0, 1], 20, 8, 0.02, SEED)
    assert np.mean(losses[-3:]) < np.mean(losses[:3])


def test_fit_is_logistic_regression_on_unit_rows(examples):
    embeddings, labels = examples
    w = logistic_regression_fit(embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True), labels, 1.0)
    fitted = heads.fit_linear_head(embeddings, labels, ["ok", "flag"], 1.0)
    np.testing.assert_allclose(np.asarray(fitted["W"])[1], w[:-1], atol=1e-8)
    np.testing.assert_allclose(fitted["b"], [0, w[-1]], atol=1e-8)


def test_the_fitted_head_prefers_the_right_class(examples):
    embeddings, labels = examples
    p = heads.head_probs(heads.fit_linear_head(embeddings, labels, ["ok", "flag"], 1.0), embeddings)[:, 1]
    assert p[labels == 1].mean() > p[labels == 0].mean()


def test_probabilities_by_hand(head):
    expected = 1 / (1 + math.exp(-(0.6 / 3 - 0.8 * 2 / 7 + 0.1)))
    assert heads.head_probs(head, [[3.0, 4.0]])[0, 1] == pytest.approx(expected)


def test_a_zero_embedding_has_probabilities(head):
    assert np.isfinite(heads.head_probs(head, [[0.0, 0.0]])).all()


def test_metrics_use_the_threshold(head):
    assert heads.head_metrics(head, [[1.0, 0.0], [3.0, 4.0]], [1, 0])["accuracy"] == 1


def test_export_keeps_every_digit(head, tmp_path):
    heads.export_linear_head(head, "embedder", tmp_path / "head.json")
    assert json.loads((tmp_path / "head.json").read_text())["W"] == head["W"]


def test_a_saved_decoder_loads_again(tmp_path):
    clf = widened(heads.SequenceClassifier(gpt(), WIDTH, 2, pool="last"))
    heads.save_classifier(clf, tmp_path / "model", "gpt")
    ids = torch.arange(LENGTH)[None]
    torch.testing.assert_close(heads.load_classifier(tmp_path / "model")[0](ids)[0], clf(ids)[0])


def test_an_unknown_pool_is_refused():
    with pytest.raises(ValueError):
        heads.SequenceClassifier(bert(), WIDTH, 2, pool="max")
