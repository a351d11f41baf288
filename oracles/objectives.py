"""The losses of language models, span extraction, multi-label heads, regression and preference training."""

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats
from headcheck.oracles.losses import cross_entropy, pairwise_reward_loss, token_loss


def _alike(*values: ArrayLike) -> list[Floats]:
    """The values as arrays of one shape. Nothing is broadcast, since that is the commonest fault."""
    arrays = [floats(value) for value in values]
    if len({array.shape for array in arrays}) > 1:
        raise ValueError(f"the shapes differ: {[array.shape for array in arrays]}")
    return arrays


def next_token_loss(logits: ArrayLike, labels: ArrayLike) -> float:
    """Position `t` of logits `[B, T, V]` predicts label `t + 1`: one mean over the labels other than -100."""
    return token_loss(floats(logits)[:, :-1], np.asarray(labels)[:, 1:])


def span_loss(start_logits: ArrayLike, end_logits: ArrayLike, starts: ArrayLike, ends: ArrayLike) -> float:
    """The mean of two cross-entropies over positions, for logits `[B, T]` and positions `[B]`."""
    return (cross_entropy(start_logits, starts) + cross_entropy(end_logits, ends)) / 2


def binary_cross_entropy(logits: ArrayLike, targets: ArrayLike) -> float:
    """The mean over all entries of `-y log σ(z) - (1 - y) log σ(-z)`."""
    z, y = _alike(logits, targets)
    return float(np.mean(y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)))


def mean_squared_error(outputs: ArrayLike, targets: ArrayLike) -> float:
    """The mean over all entries of `(z - y)²`."""
    z, y = _alike(outputs, targets)
    return float(np.mean((z - y) ** 2))


def mean_absolute_error(outputs: ArrayLike, targets: ArrayLike) -> float:
    """The mean over all entries of `|z - y|`."""
    z, y = _alike(outputs, targets)
    return float(np.mean(np.abs(z - y)))


def huber_loss(outputs: ArrayLike, targets: ArrayLike) -> float:
    """The mean over all entries of `e² / 2` for an error `e` under 1, and of `e - 1/2` beyond."""
    z, y = _alike(outputs, targets)
    error = np.abs(z - y)
    return float(np.mean(np.where(error < 1, error**2 / 2, error - 0.5)))


def margin_loss(r_chosen: ArrayLike, r_rejected: ArrayLike, margin: ArrayLike) -> float:
    """The mean over pairs of `-log σ(r_chosen - r_rejected - margin)`, all `[B]`."""
    chosen, rejected, wanted = _alike(r_chosen, r_rejected, margin)
    return pairwise_reward_loss(chosen - wanted, rejected)


def hinge_loss(r_chosen: ArrayLike, r_rejected: ArrayLike, margin: ArrayLike) -> float:
    """The mean over pairs of `max(0, margin - (r_chosen - r_rejected))`, all `[B]`."""
    chosen, rejected, wanted = _alike(r_chosen, r_rejected, margin)
    return float(np.mean(np.maximum(0, wanted - (chosen - rejected))))


def dpo_loss(
    chosen: ArrayLike,
    rejected: ArrayLike,
    reference_chosen: ArrayLike,
    reference_rejected: ArrayLike,
    beta: float,
) -> float:
    """The pairwise loss of the rewards `β (log π - log π_ref)`, from the answers' log-probabilities `[B]`."""
    good, bad, old_good, old_bad = _alike(chosen, rejected, reference_chosen, reference_rejected)
    return pairwise_reward_loss(beta * (good - old_good), beta * (bad - old_bad))
