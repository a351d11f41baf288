"""What the tabular reference does beyond its contract: stricter checks, and choices that were free."""

import math

import numpy as np
import pytest
import torch

import headcheck
from headcheck.impl import PCG32, tabular
from headcheck.impl.layers import new_linear

STATES, LABELS = torch.ones(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("query", "context"),
    [(STATES[:, 0], STATES), (STATES, STATES[..., None]), (STATES[:1], STATES)],
)
def test_retrieval_refuses_states_that_are_not_batches_of_the_same_tasks(query, context):
    with pytest.raises(ValueError, match="query_hidden and context_hidden"):
        tabular.RetrievalClassificationHead(4, 1, 1)(query, context, LABELS, 2)


def test_float_labels_may_be_nan_where_masked_and_must_be_whole_elsewhere():
    head, labels = tabular.RetrievalClassificationHead(4, 1, 1), torch.tensor([[1, math.nan, 0.5]] * 2)
    assert head(STATES, STATES, labels, 2, torch.tensor([[1, 0, 0]] * 2)).probs.tolist() == [[[0, 1]] * 3] * 2
    with pytest.raises(ValueError, match="whole numbers"):
        head(STATES, STATES, labels, 2, torch.tensor([[1, 0, 1]] * 2))


def test_an_additive_mask_is_refused():
    with pytest.raises(ValueError, match="bool or 0/1"):
        tabular.normalize_targets(torch.ones(1, 2), torch.ones(1, 1), torch.tensor([[0, -math.inf]]))


@pytest.mark.parametrize(
    ("context", "query"), [((3,), (3,)), ((2, 3), (1, 3)), ((2, 3), (2, 3, 1)), ((2, 3), (2,))]
)
def test_normalize_targets_refuses_other_shapes(context, query):
    with pytest.raises(ValueError, match="context_y and query_y"):
        tabular.normalize_targets(torch.ones(context), torch.ones(query))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_real_targets_and_held_out_logits_must_be_finite(bad):
    values = torch.tensor([[1.0, bad]])
    with pytest.raises(ValueError, match="finite"):
        tabular.normalize_targets(values, torch.ones(1, 1))
    with pytest.raises(ValueError, match="finite"):
        tabular.fit_temperature([(torch.ones(1, 2), LABELS[0, :1]), (values, LABELS[0, :1])])


def test_the_temperature_is_exact_to_float64():
    held_out = [(torch.tensor([[2.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1]))]
    assert tabular.fit_temperature(held_out) == pytest.approx(2 / math.log(3), rel=1e-13)


def test_a_head_that_is_always_right_gets_the_lowest_temperature_though_its_loss_underflows():
    assert tabular.fit_temperature([(torch.tensor([[1e3, 0.0]]), LABELS[0, :1])]) == pytest.approx(0.05)


def test_borders_of_any_dtype_become_a_float32_buffer_outside_the_graph():
    for borders in ([0, 1, 2], np.arange(3.0), torch.arange(3.0, requires_grad=True)):
        kept = tabular.BarHead(1, borders).borders
        assert (kept.tolist(), kept.dtype, kept.requires_grad) == ([0, 1, 2], torch.float32, False)


@pytest.mark.parametrize("borders", [[0, 1, 1 + 1e-9], [[0, 1], [2, 3], [4, 5]]])
def test_borders_must_be_one_row_that_float32_keeps_apart(borders):
    with pytest.raises(ValueError, match="strictly increasing in float32"):
        tabular.BarHead(1, borders)


def test_quantiles_of_float32_logits_keep_their_precision_in_the_upper_tail():
    logits = torch.tensor([[0.0, -20.0]])
    half_of_the_tail = 1 - 0.5 / (1 + math.exp(20))
    assert tabular.BarHead(1, [0, 1, 3]).quantiles(logits, [half_of_the_tail]).item() == pytest.approx(2)


def test_the_highest_level_is_reached_though_the_masses_add_up_to_less():
    logits, level = torch.zeros(2, 300), math.nextafter(1, 0)
    assert logits.double().softmax(-1).cumsum(-1)[0, -1] < level
    assert tabular.BarHead(1, range(301)).quantiles(logits, [level]).tolist() == [[300], [300]]


def test_shares_are_exact_to_float64():
    y = torch.tensor([0.0, 5.0, 5.0])
    assert tabular.coverage(torch.zeros(3), torch.ones(3), y) == 1 / 3
    assert tabular.crossing_rate(torch.stack([torch.ones(3), y], dim=1)) == 1 / 3


def test_a_heads_layers_are_drawn_in_turn_from_one_generator():
    retrieval, scalar = tabular.RetrievalClassificationHead(2, 1, 2, rng=5), tabular.ScalarHead(2, rng=5)
    for layers in (retrieval.q_proj, retrieval.k_proj), scalar.mlp[::2]:
        rng = PCG32(5)
        for layer in layers:
            assert torch.equal(layer.weight, new_linear(layer.in_features, layer.out_features, rng).weight)


test_bar_quantiles_carry_gradients = headcheck.tests(
    lambda: tabular.BarHead(1, [0, 1, 3]).requires_grad_(False),
    "model.quantiles(float[B 2], [0.25, 0.9]) -> [B 2]",
    only="gradients",
)
test_the_statistics_of_targets_carry_gradients = headcheck.tests(
    tabular.normalize_targets,
    "float[B N], float[B Q].detach(), mask[B N] -> mean=[B 1], std=[B 1]",
    only=["gradients", "finite-gradients"],
)
