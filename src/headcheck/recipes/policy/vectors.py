"""Test vectors: the embeddings that a scorer is tried on, and the oracle's answers to them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headcheck.oracles.arrays import Floats, softmax
from headcheck.oracles.policy import head_probs, unit_rows
from headcheck.recipes.policy.head import Head

TOLERANCE = 1e-6

# Plainest first, so that the first kind to fail says the most about the cause.
_LENGTHS = {
    "scaled": np.array([1e-3, 1e-2, 0.1, 0.5, 0.999, 1.001, 2, 10, 1e2, 1e3, 1e6, 1e12]),
    "small": 10.0 ** -np.array([5, 6, 7, 8, 9, 10, 12, 13, 14, 16, 20, 25, 30, 50, 100, 140]),
    "tiny": 10.0 ** -np.array([160, 162, 165, 180, 200, 250, 290, 300]),
    "huge": 10.0 ** np.array([20, 39, 100, 155, 160, 200, 250, 300]),
}
_OFFSETS = np.array([0.0, *(sign * gap for gap in (1e-9, 2e-6, 1e-5, 1e-4, 1e-3, 1e-2) for sign in (1, -1))])


@dataclass(frozen=True)
class Vectors:
    """Test vectors of one kind, with the head that they are for."""

    kind: str
    head: Head
    embeddings: Floats  # [n, dim]
    probs: Floats  # [n, C], by the oracle

    @property
    def flagged(self) -> NDArray[np.bool_]:
        return np.asarray(self.probs[:, -1] >= self.head["threshold"])

    @property
    def decided(self) -> NDArray[np.bool_]:
        """Where no score within the tolerance could fall on the threshold's other side."""
        gap = np.abs(self.probs[:, -1] - self.head["threshold"])
        return np.asarray((gap > TOLERANCE) | (self.kind == "tie"))


def _score(head: Head, directions: Floats) -> Floats:
    """The last class's probability, quickly, for a search. No verdict rests on it."""
    length = np.linalg.norm(directions, axis=1, keepdims=True)
    return softmax(directions / np.where(length > 0, length, 1) @ head["W"].T + head["b"])[:, -1]


def _extremes(head: Head) -> Floats:
    """Directions along and against the weights, where logits and the gaps between them are largest."""
    W = head["W"]
    rows = unit_rows([*(W[-1] - W[:-1][:8]), W[-1] - W.mean(axis=0), *W[-8:]])
    rows = rows[rows.any(axis=1)]
    return np.concatenate([rows, -rows])


def _near_threshold(head: Head, starts: Floats, ends: Floats) -> Floats:
    """For each start, the point that scores the threshold plus an offset, on the way to one of `ends`."""
    targets = head["threshold"] + np.resize(_OFFSETS, len(starts))
    scores = _score(head, ends)
    rising = _score(head, starts) < targets
    low = np.where(rising[:, None], starts, ends[scores.argmin()])
    high = np.where(rising[:, None], ends[scores.argmax()], starts)
    for _ in range(60):
        middle = (low + high) / 2
        under = (_score(head, middle) < targets)[:, None]
        low, high = np.where(under, middle, low), np.where(under, high, middle)
    reached = (np.abs(_score(head, high) - targets) < TOLERANCE / 10) & high.any(axis=1)
    return unit_rows(high[reached])


def _settled(head: Head, embeddings: Floats) -> NDArray[np.bool_]:
    """Where two correct float64 scorers must agree. Vast weights can turn rounding into more than 1e-6."""
    u = unit_rows(embeddings)
    terms = np.abs(u) @ np.abs(head["W"]).T + np.abs(head["b"])
    rounding = np.finfo(np.float64).eps * (4 + np.sqrt(head["dim"])) * terms.max(axis=1)
    second, first = np.sort(u @ head["W"].T + head["b"], axis=1)[:, -2:].T
    return np.asarray((rounding < TOLERANCE / 10) | (first - second > 40 + 2 * rounding) | ~u.any(axis=1))


def _answered(kind: str, head: Head, embeddings: Floats) -> list[Vectors]:
    # Some parsers refuse subnormal numbers, and no direction here depends on one.
    embeddings = np.where(np.abs(embeddings) < np.finfo(np.float64).tiny, embeddings * 0, embeddings)
    embeddings = embeddings[_settled(head, embeddings)]
    return [Vectors(kind, head, embeddings, head_probs(head, embeddings))] if len(embeddings) else []


def _directions(head: Head, count: int, rng: np.random.Generator) -> Floats:
    return unit_rows(rng.standard_normal((count, head["dim"])))


def make_vectors(head: Head, seed: int) -> list[Vectors]:
    """Every kind that this head allows: one that never reaches its threshold has none near it."""
    rng, dim = np.random.default_rng(seed), head["dim"]
    plain, extremes = _directions(head, 24, rng), _extremes(head)
    near = _near_threshold(head, _directions(head, 3 * len(_OFFSETS), rng), np.concatenate([plain, extremes]))
    # A wrong length shows only where the softmax is not saturated, so those directions are stretched too.
    middling = _near_threshold(head | {"threshold": 0.5}, plain, np.concatenate([plain, extremes]))
    axes = np.zeros((8, dim))
    axes[range(8), [0, 0, -1, -1, *rng.integers(dim, size=4)]] = [1, -1] * 4

    def stretched(lengths: Floats) -> Floats:
        pools = (plain, -np.abs(plain), middling if len(middling) else axes)
        return np.concatenate([rng.choice(pool, len(lengths)) * lengths[:, None] for pool in pools])

    kinds = {
        "unit": np.concatenate([plain, middling[:8]]),
        "axis": axes,
        "extreme": extremes,
        "near-threshold": near,
        "scaled": stretched(_LENGTHS["scaled"]),
        "zero": np.array([[0.0] * dim, [-0.0] * dim]),
        **{kind: stretched(_LENGTHS[kind]) for kind in ("small", "tiny", "huge")},
        "mixed": _directions(head, 12, rng) * 10.0 ** rng.uniform(-290, 290, (12, dim)),
    }
    return [vectors for kind, rows in kinds.items() for vectors in _answered(kind, head, rows)]


def corner_vectors(head: Head, seed: int) -> list[Vectors]:
    """Other heads of the same shape, for faults that this head's own numbers may hide."""
    rng = np.random.default_rng(seed)
    W, b = rng.standard_normal(head["W"].shape), rng.standard_normal(head["b"].shape)
    other = head | {"W": W, "b": b, "threshold": 0.3}
    plain = _directions(head, 2 * len(_OFFSETS), rng)
    varied = np.concatenate([plain, _near_threshold(other, plain, _extremes(other))])
    # The last two classes share everything, and zero has no direction to round: p is exactly one half.
    level = np.concatenate([np.full(len(b) - 2, -100.0), [0.0, 0.0]])
    return [
        *_answered("other-weights", other, varied),
        *_answered("large-logits", other | {"b": b + 1000}, plain),
        *_answered("tie", other | {"b": level, "threshold": 0.5}, np.zeros((1, head["dim"]))),
    ]
