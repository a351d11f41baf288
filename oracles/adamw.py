"""AdamW without optimiser state: each moment is a weighted mean of the gradients seen so far."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats

BETAS = (0.9, 0.999)
EPS = 1e-8


def _fading_mean(history: Floats, beta: float) -> Floats:
    """Weights of `beta ** age`; making them sum to one is Adam's bias correction."""
    weights = beta ** np.arange(len(history), dtype=np.float64)[::-1]
    return floats(np.tensordot(weights / weights.sum(), history, axes=1))


def adamw_step(param: ArrayLike, grads: Sequence[ArrayLike], lr: float, weight_decay: float = 0.0) -> Floats:
    """`param` after one more update. `grads` holds all its gradients so far, this step's last."""
    history, before = np.array(grads, dtype=np.float64), floats(param)
    direction = _fading_mean(history, BETAS[0]) / (np.sqrt(_fading_mean(history**2, BETAS[1])) + EPS)
    return floats(before - lr * (direction + weight_decay * before))
