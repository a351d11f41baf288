"""The heads' losses, one example at a time, and their gradients in closed form."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headcheck.oracles.arrays import Floats, floats, log_softmax, real_mask, sigmoid, softmax

IGNORE = -100


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> float:
    """The mean over rows of `-log softmax(logits)[label]`, for logits `[B, C]`."""
    rows = zip(log_softmax(logits), np.asarray(labels, dtype=np.int64), strict=True)
    losses = [-row[label] for row, label in rows]
    return math.fsum(losses) / len(losses)


def cross_entropy_grad(logits: ArrayLike, labels: ArrayLike) -> Floats:
    """With respect to the logits: `(softmax - one hot) / B`."""
    grad = softmax(logits)
    for row, label in zip(grad, np.asarray(labels, dtype=np.int64), strict=True):
        row[label] -= 1.0
    return grad / len(grad)


def counted_positions(labels: ArrayLike, attn_mask: ArrayLike | None = None) -> NDArray[np.bool_]:
    """`[B, T]`, true where a position is real and labelled other than -100."""
    labelled: NDArray[np.bool_] = np.asarray(labels) != IGNORE
    return labelled & real_mask(attn_mask, labelled.shape)


def token_loss(logits: ArrayLike, labels: ArrayLike, attn_mask: ArrayLike | None = None) -> float:
    """One mean over all the batch's counted positions, and 0 with none, for logits `[B, T, C]`."""
    counted = counted_positions(labels, attn_mask)
    if not counted.any():
        return 0.0
    return cross_entropy(floats(logits)[counted], np.asarray(labels)[counted])


def token_loss_grad(logits: ArrayLike, labels: ArrayLike, attn_mask: ArrayLike | None = None) -> Floats:
    """With respect to the logits; zero at every position that is not counted."""
    counted = counted_positions(labels, attn_mask)
    grad = np.zeros(np.shape(logits))
    if counted.any():
        grad[counted] = cross_entropy_grad(floats(logits)[counted], np.asarray(labels)[counted])
    return grad


def _margins(r_chosen: ArrayLike, r_rejected: ArrayLike) -> Floats:
    chosen, rejected = floats(r_chosen), floats(r_rejected)
    if chosen.ndim != 1 or chosen.shape != rejected.shape:
        raise ValueError(f"rewards must both be [B], not {chosen.shape} and {rejected.shape}")
    return chosen - rejected


def pairwise_reward_loss(r_chosen: ArrayLike, r_rejected: ArrayLike) -> float:
    """The mean of `softplus(-margin)`, split so that the exponential never exceeds 1."""
    losses = [max(-m, 0.0) + math.log1p(math.exp(-abs(m))) for m in _margins(r_chosen, r_rejected)]
    return math.fsum(losses) / len(losses)


def pairwise_reward_loss_grad(r_chosen: ArrayLike, r_rejected: ArrayLike) -> tuple[Floats, Floats]:
    """With respect to the chosen rewards, then the rejected ones."""
    margins = _margins(r_chosen, r_rejected)
    push = sigmoid(-margins) / len(margins)
    return -push, push
