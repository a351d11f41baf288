"""The in-context encoder against its oracle, and what each row may read."""

import numpy as np
import pytest
import torch

import headcheck
from headcheck.impl import InContextConfig, InContextEncoder, sample_classification
from headcheck.oracles.incontext import incontext_hidden

TASKS = sample_classification(2, 5, 4, 2, 3, rng=1)
X, Y, Q = TASKS.context_x, TASKS.context_y, TASKS.query_x
MASK = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 0, 1, 0]]).bool()


def encoder(n_classes=3, rng=0):
    """No bias is left at zero, so that each one counts."""
    model = InContextEncoder(InContextConfig(2, 8, 2, 2, 6, n_classes), rng).double().requires_grad_(False)
    for index, parameter in enumerate(model.parameters()):
        parameter += torch.linspace(index, index + 9, parameter.shape[-1]).sin() / 4
    return model


@pytest.mark.parametrize("mask", [None, MASK])
@pytest.mark.parametrize(("n_classes", "y"), [(3, Y), (4, Y.float()), (None, Y - 0.5)])
def test_the_encoder_matches_the_oracle(n_classes, y, mask):
    model = encoder(n_classes)
    context, query = model(X.tolist(), y.numpy(), Q, mask)
    expected = incontext_hidden(model.state_dict(), X, y, Q, mask, n_heads=2, n_classes=n_classes)
    real = torch.ones_like(MASK) if mask is None else mask
    np.testing.assert_allclose(context[real], np.concatenate(expected[0]), atol=1e-12)
    np.testing.assert_allclose(query, expected[1], atol=1e-12)


def test_no_row_reads_a_query_and_the_order_of_the_context_means_nothing():
    model, order = encoder(), [3, 0, 4, 2, 1]
    context, query = model(X, Y, Q, MASK)
    shuffled, alone = model(X[:, order], Y[:, order], Q[:, 2:3], MASK[:, order])
    torch.testing.assert_close((shuffled, alone), (context[:, order], query[:, 2:3]))


test_masked_rows_may_hold_anything = headcheck.tests(
    lambda: encoder(None),
    "float[B N 2], float[B N], float[B Q 2], mask[B N] -> [B N 8], [B Q 8]",
    padding_side="anywhere",
    only="batch-company",
    require=["padding", "nan-padding"],
)
test_masked_labels_may_be_ignored_ones = headcheck.tests(
    lambda: encoder(1),
    "float[B N 2], labels[B N]<1, float[B Q 2], mask[B N] -> [B N 8], [B Q 8]",
    only="padding",
)


def test_a_masked_row_is_taken_as_zeros():
    context, _ = encoder()([[[0, 0], [5, 7]]], [[0, 2]], Q[:1], [[1, 0]])
    torch.testing.assert_close(context[0, 1], context[0, 0])


def test_the_config_gives_the_depth_and_targets_are_real_by_default():
    model = InContextEncoder(InContextConfig(2, 8, 2, 3, 6))
    assert (len(model.layers), model.y_proj.in_features) == (3, 1)


def test_the_seed_decides_every_weight_matrix():
    first, again, other = (list(encoder(rng=seed).parameters()) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again)
    assert not any(torch.equal(a, b) for a, b in zip(first, other, strict=True) if a.ndim == 2)


def test_gradients_reach_every_parameter_and_real_targets():
    model, y = encoder(None).requires_grad_(), Y.float().requires_grad_()
    model(X, y, Q)[1][..., 0].sum().backward()
    assert y.grad.all()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("from 0 to 2", (X, Y.where(MASK, 3), Q)),
        ("from 0 to 2", (X, Y.where(MASK, -1), Q)),
        ("whole numbers", (X, Y / 2, Q)),
        (r"\[B, Nc, 2\]", (X[..., :1], Y, Q)),
        (r"\[B, Nq, 2\]", (X, Y, Q[:1])),
        (r"\[B, Nq, 2\]", (X, Y, Q[0, :2])),
        (r"\[B, Nc\]", (X, Y[:, :4], Q)),
        (r"\[B, Nc\]", (X, Y, Q, MASK[:1])),
        ("a real row in every task", (X, Y, Q, [[1] * 5, [0] * 5])),
        ("bool or 0/1", (X, Y, Q, MASK * 2)),
    ],
)
def test_bad_inputs_are_refused(message, arguments):
    with pytest.raises(ValueError, match=message):
        encoder()(*arguments)


def test_a_config_without_classes_must_say_none():
    with pytest.raises(ValueError, match="n_classes must be a positive integer"):
        InContextConfig(2, 8, 2, 2, 6, 0)
