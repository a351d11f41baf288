"""The three pools and their gradients, by listing the positions that each row reads."""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats, real_mask

POOLS = ("cls", "mean", "last")


def read_positions(row_mask: ArrayLike, how: str) -> list[int]:
    """The positions of one row that the pool averages: the first real one, all, or the last."""
    if how not in POOLS:
        raise ValueError(f"unknown pool {how!r}")
    real = [t for t, is_real in enumerate(np.asarray(row_mask).tolist()) if is_real]
    if not real:
        raise ValueError("a row has no real token")
    return {"cls": real[:1], "mean": real, "last": real[-1:]}[how]


def pool(h: ArrayLike, attn_mask: ArrayLike | None, how: str) -> Floats:
    """`[B, T, d]` to `[B, d]`. Padded positions are never touched, so they may hold anything."""
    states = floats(h)
    pooled = np.zeros((states.shape[0], states.shape[2]))
    for b, row_mask in enumerate(real_mask(attn_mask, states.shape[:2])):
        read = read_positions(row_mask, how)
        for t in read:
            pooled[b] += states[b, t]
        pooled[b] /= len(read)
    return pooled


def pool_packed(h: ArrayLike, offsets: ArrayLike, how: str) -> Floats:
    """`[N, d]` to `[B, d]`, where row `b` is the tokens from `offsets[b]` up to `offsets[b + 1]`."""
    states = floats(h)
    rows = [pool(states[None, start:end], None, how)[0] for start, end in pairwise(np.asarray(offsets))]
    return np.reshape(rows, (len(rows), states.shape[1]))


def pool_grad(h: ArrayLike, attn_mask: ArrayLike | None, how: str, upstream: ArrayLike) -> Floats:
    """The gradient of `sum(pool(h) * upstream)` with respect to `h`, of which only the shape counts."""
    grad = np.zeros(np.shape(h))
    incoming = floats(upstream)  # [B, d]
    for b, row_mask in enumerate(real_mask(attn_mask, grad.shape[:2])):
        read = read_positions(row_mask, how)
        grad[b, read] = incoming[b] / len(read)
    return grad
