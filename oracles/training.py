"""Training a linear classifier on fixed features, which is what a head over a frozen backbone does."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.adamw import adamw_step
from headcheck.oracles.arrays import Floats, floats, linear
from headcheck.oracles.losses import cross_entropy, cross_entropy_grad
from headcheck.oracles.rng import PCG32


class Trained(NamedTuple):
    """Each step's loss, taken before its update, and the parameters after the last one."""

    losses: list[float]
    weight: Floats
    bias: Floats


def batch_rows(rng: PCG32, n: int, steps: int, batch_size: int) -> list[list[int]]:
    """The rows of each step's batch, drawn with replacement and in order."""
    return [[rng.below(n) for _ in range(batch_size)] for _ in range(steps)]


def train_linear(
    features: ArrayLike,
    labels: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    batches: list[list[int]],
    lr: float,
    weight_decay: float = 0.0,
) -> Trained:
    """One AdamW update on the mean cross-entropy for each batch of rows of `features` `[n, d]`."""
    x, y, W, b = floats(features), np.asarray(labels), floats(weight), floats(bias)
    losses, W_grads, b_grads = [], [], []
    for rows in batches:
        logits = linear(x[rows], W, b)
        losses.append(cross_entropy(logits, y[rows]))
        grad = cross_entropy_grad(logits, y[rows])
        W_grads.append(grad.T @ x[rows])
        b_grads.append(grad.sum(axis=0))
        W, b = adamw_step(W, W_grads, lr, weight_decay), adamw_step(b, b_grads, lr, weight_decay)
    return Trained(losses, W, b)
