"""The sampler of synthetic tasks keeps the promises of its docstrings."""

import numpy as np
import pytest
import torch

from headcheck.impl import PCG32, sample_classification, sample_regression

SAMPLERS = {
    "classification": lambda rng: sample_classification(2, 3, 1, 4, 5, rng),
    "regression": lambda rng: sample_regression(2, 3, 1, 4, rng),
}


@pytest.mark.parametrize(
    ("kind", "dtype", "width"), [("classification", torch.int64, 5), ("regression", torch.float32, 2)]
)
def test_shapes_and_dtypes(kind, dtype, width):
    assert [(part.shape, part.dtype) for part in vars(SAMPLERS[kind](0)).values()] == [
        ((2, 3, 4), torch.float32),
        ((2, 3), dtype),
        ((2, 1, 4), torch.float32),
        ((2, 1), dtype),
        ((2, 1, width), torch.float32),
    ]


@pytest.mark.parametrize(
    ("kind", "sums"),
    [
        ("classification", [19.38922, 50, 3.347873, 8, 1.547228]),
        ("regression", [35.78545, 39.49289, 9.698282, 22.33541, 20.83889]),
    ],
)
def test_a_seed_gives_the_same_tasks_in_every_release_and_a_generator_moves_on(kind, sums):
    rng = PCG32(7)
    first, second = SAMPLERS[kind](rng), SAMPLERS[kind](rng)
    assert [part.square().sum().item() for part in vars(first).values()] == pytest.approx(sums, rel=1e-5)
    assert torch.equal(SAMPLERS[kind](7).query_x, first.query_x)
    assert not torch.equal(second.query_x, first.query_x)


@pytest.mark.parametrize(("sample", "count"), [(sample_classification, 5), (sample_regression, 4)])
def test_every_size_must_be_positive(sample, count):
    assert sample(*[1] * count).query_x.shape == (1, 1, 1)
    for sizes in 1 - np.eye(count, dtype=int):
        with pytest.raises(ValueError, match="must be positive"):
            sample(*sizes)


def test_classes_are_unequal_within_a_task_and_ids_mean_nothing_across_tasks():
    tasks = sample_classification(150, 400, 1, 1, 3, 0)
    shares = torch.eye(3)[tasks.context_y].mean(1)
    np.testing.assert_allclose(shares.sort().values.mean(0), np.array([2, 3, 6]) / 11, atol=0.01)
    np.testing.assert_allclose(shares.mean(0), 1 / 3, atol=0.04)


def test_the_true_probabilities_are_calibrated():
    tasks = sample_classification(100, 1, 200, 2, 3, 0)
    confidence, guess = tasks.truth.max(-1)
    assert (guess == tasks.query_y).float().mean().item() == pytest.approx(confidence.mean().item(), abs=0.01)
    assert confidence.mean() > 0.8


@pytest.mark.parametrize("heteroscedastic", [False, True])
def test_the_true_mean_and_sd_standardise_the_targets(heteroscedastic):
    tasks = sample_regression(10, 1, 1000, 2, 0, heteroscedastic)
    mean, sd = tasks.truth.unbind(-1)
    z = (tasks.query_y - mean) / sd
    assert [z.mean().item(), z.std().item()] == pytest.approx([0, 1], abs=0.03)
    level = sd / 2 ** tasks.query_x[..., 0] if heteroscedastic else sd
    np.testing.assert_allclose(level / level[:, :1], 1, rtol=1e-5)
