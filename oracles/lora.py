"""A low-rank adapter and its merge. `A` is `[r, in]` and `B` is `[out, r]`, as their Linears store them."""

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats, linear


def lora_merge(weight: ArrayLike, A: ArrayLike, B: ArrayLike, alpha: float) -> Floats:
    """`W + (alpha / r) B A`, added up as `r` rank-one terms."""
    merged, down, up = floats(weight), floats(A), floats(B)
    for row, column in zip(down, up.T, strict=True):
        merged += alpha / len(down) * np.outer(column, row)
    return merged


def lora_forward(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, A: ArrayLike, B: ArrayLike, alpha: float
) -> Floats:
    """What an adapted Linear gives: the same as the plain Linear that it merges into."""
    return linear(x, lora_merge(weight, A, B, alpha), bias)
