"""The oracles of the audit's losses, against torch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from headcheck.oracles import objectives

pytestmark = pytest.mark.parametrize("scale", [0.01, 1.0, 1e4])


def normal(scale, count, *shape):
    generator = torch.Generator().manual_seed(0)
    return scale * torch.randn(count, *shape, dtype=torch.float64, generator=generator)


def same(value):
    return pytest.approx(float(value), rel=1e-12, abs=1e-12)


def test_next_token(scale):
    [z], y = normal(scale, 1, 2, 4, 5), torch.tensor([[1, 4, 0, 2], [3, -100, 1, -100]])
    assert objectives.next_token_loss(z, y) == same(F.cross_entropy(z[:, :-1].transpose(1, 2), y[:, 1:]))


def test_span(scale):
    (a, b), starts, ends = normal(scale, 2, 3, 6), torch.tensor([0, 2, 5]), torch.tensor([1, 4, 5])
    expected = (F.cross_entropy(a, starts) + F.cross_entropy(b, ends)) / 2
    assert objectives.span_loss(a, b, starts, ends) == same(expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (objectives.binary_cross_entropy, F.binary_cross_entropy_with_logits),
        (objectives.mean_squared_error, F.mse_loss),
        (objectives.mean_absolute_error, F.l1_loss),
        (objectives.huber_loss, F.huber_loss),
    ],
)
def test_entry_by_entry(ours, theirs, scale):
    z, y = normal(scale, 2, 5, 3)
    assert ours(z, y.sigmoid()) == same(theirs(z, y.sigmoid()))
    with pytest.raises(ValueError, match="shapes differ"):
        ours(z[:, :1], y[:, 0])


def test_margins(scale):
    chosen, rejected, margin = normal(scale, 3, 7)
    assert objectives.margin_loss(chosen, rejected, margin) == same(
        -F.logsigmoid(chosen - rejected - margin).mean()
    )
    expected = F.margin_ranking_loss(chosen, rejected, torch.ones(7), margin=0.5)
    assert objectives.hinge_loss(chosen, rejected, np.full(7, 0.5)) == same(expected)


def test_dpo(scale):
    a, b, old_a, old_b = normal(scale, 4, 7)
    assert objectives.dpo_loss(a, b, old_a, old_b, 0.3) == same(
        -F.logsigmoid(0.3 * ((a - b) - (old_a - old_b))).mean()
    )
    assert objectives.dpo_loss(a, b, a, b, 0.3) == same(np.log(2))
