"""Seeded synthetic tables. Each task has a rule of its own, which only its context rows reveal."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headcheck.impl.arrays import Floats, as_int64
from headcheck.impl.rng import Rng, as_rng

CLUSTER_SPREAD = 0.5
NOISE = 0.3


@dataclass(frozen=True)
class Tasks:
    """Float32, apart from class ids, which are int64."""

    context_x: Tensor  # [B, Nc, F]
    context_y: Tensor  # [B, Nc]
    query_x: Tensor  # [B, Nq, F]
    query_y: Tensor  # [B, Nq]
    truth: Tensor  # what knowing the rule would predict: probabilities [B, Nq, C], or mean and sd [B, Nq, 2]


def _random(rng: Rng, *sizes: int) -> np.random.RandomState:
    if min(sizes) < 1:
        raise ValueError(f"the numbers of tasks, rows, features and classes must be positive, not {sizes}")
    return np.random.RandomState(as_rng(rng).next_u32())  # the one stream that NumPy never changes


def _split(x: Floats, y: Tensor, truth: Floats, n_context: int) -> Tasks:
    features, known = torch.tensor(x).float(), torch.tensor(truth).float()
    context, query = np.s_[:, :n_context], np.s_[:, n_context:]
    return Tasks(features[context], y[context], features[query], y[query], known[query])


def sample_classification(
    n_tasks: int, n_context: int, n_query: int, n_features: int, n_classes: int, rng: Rng = None
) -> Tasks:
    """One Gaussian cluster a class, with frequencies in the ratio 1 : 1/2 : 1/3 ...

    Each task shuffles its class ids, so an id means nothing outside it. A context may miss a rare class.
    """
    random, n = _random(rng, n_tasks, n_context, n_query, n_features, n_classes), n_context + n_query
    centres = random.randn(n_tasks, n_classes, n_features)
    shares = np.reciprocal([random.permutation(n_classes) + 1.0 for _ in centres])  # [B, C]
    y = np.array([random.choice(n_classes, n, p=row / row.sum()) for row in shares])
    x = np.take_along_axis(centres, y[..., None], 1) + CLUSTER_SPREAD * random.randn(n_tasks, n, n_features)
    distances = np.square(x[:, :, None] - centres[:, None]).sum(-1)  # [B, N, C]
    scores = torch.tensor(np.log(shares[:, None]) - distances / (2 * CLUSTER_SPREAD**2))
    return _split(x, as_int64(y), scores.softmax(-1).numpy(), n_context)


def sample_regression(
    n_tasks: int,
    n_context: int,
    n_query: int,
    n_features: int,
    rng: Rng = None,
    heteroscedastic: bool = False,
) -> Tasks:
    """`offset + scale · (sin(w·x + phase) + noise)`, with `x` uniform from -2 to 2.

    The noise is Gaussian with an sd of 0.3, or `0.3 · 2^x₀` if heteroscedastic.
    """
    random, n = _random(rng, n_tasks, n_context, n_query, n_features), n_context + n_query
    x = random.uniform(-2, 2, (n_tasks, n, n_features))
    w = random.uniform(1, 2, (n_tasks, 1, n_features)) * random.choice([-1, 1], (n_tasks, 1, n_features))
    phase, offset, scale = (random.uniform(*ends, (n_tasks, 1)) for ends in [(0, 2 * np.pi), (-5, 5), (1, 3)])
    mean = offset + scale * np.sin((w * x).sum(-1) / np.sqrt(n_features) + phase)
    sd = scale * NOISE * 2 ** (x[..., 0] * heteroscedastic)
    return _split(x, torch.tensor(random.normal(mean, sd)).float(), np.stack([mean, sd], -1), n_context)
