"""The tabular heads, one task at a time: masked rows are dropped, and quantiles are found by search."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headcheck.oracles.arrays import Floats, floats, linear, real_mask, softmax
from headcheck.oracles.losses import cross_entropy
from headcheck.oracles.transformer import gelu_erf

Weights = Mapping[str, ArrayLike]


def retrieval(
    weights: Weights,
    n_heads: int,
    query: ArrayLike,
    context: ArrayLike,
    labels: ArrayLike,
    n_classes: int,
    mask: ArrayLike | None = None,
) -> tuple[Floats, Floats, Floats]:
    """Logits, probabilities and read weights. Each head is one bilinear form, and each row casts a vote."""
    queries, keys, classes = floats(query), floats(context), np.asarray(labels)
    heads = [np.split(floats(weights[f"{side}_proj.weight"]), n_heads) for side in "qk"]
    forms = [wq.T @ wk / math.sqrt(len(wq)) for wq, wk in zip(*heads, strict=True)]
    probs = np.zeros((*queries.shape[:2], n_classes))
    read = np.zeros((*queries.shape[:2], keys.shape[1]))
    for task, real in enumerate(real_mask(mask, classes.shape)):
        shares = sum(softmax(queries[task] @ form @ keys[task, real].T) for form in forms)
        for row, share in zip(np.flatnonzero(real), floats(shares).T / n_heads, strict=True):
            read[task, :, row] = share
            probs[task, :, classes[task, row]] += share
    return np.log(np.minimum(np.maximum(probs, 1e-6), 1.0)), probs, read


def class_nll(logits: ArrayLike, labels: ArrayLike) -> float:
    return cross_entropy(floats(logits).reshape(-1, np.shape(logits)[-1]), np.ravel(labels))


def tempered_nll(held_out: Sequence[tuple[ArrayLike, ArrayLike]], temperature: float) -> float:
    """One mean over all the tasks' queries."""
    losses = [class_nll(floats(logits) / temperature, labels) for logits, labels in held_out]
    return statistics.fmean(losses, [floats(labels).size for _, labels in held_out])


def best_temperature(held_out: Sequence[tuple[ArrayLike, ArrayLike]]) -> float:
    """From 0.05 to 20, by ternary search on the loss itself, which has one valley."""
    low, high = 0.05, 20.0
    while high / low > 1 + 1e-7:
        third = (high / low) ** (1 / 3)
        if tempered_nll(held_out, low * third) <= tempered_nll(held_out, high / third):
            high /= third
        else:
            low *= third
    return math.sqrt(low * high)


def normalize_targets(
    context_y: ArrayLike, query_y: ArrayLike, mask: ArrayLike | None = None
) -> tuple[Floats, Floats, Floats, Floats]:
    """The context, the query, the mean and the deviation. `statistics` works in exact fractions."""
    context = floats(context_y)
    real = real_mask(mask, context.shape)
    tasks = [row[keep].tolist() for row, keep in zip(context, real, strict=True)]
    mean = floats([[statistics.mean(values)] for values in tasks])
    std = floats([[statistics.pstdev(values) or 1.0] for values in tasks])
    return (np.where(real, context, mean) - mean) / std, (floats(query_y) - mean) / std, mean, std


def mlp(weights: Weights, hidden: ArrayLike) -> Floats:
    inner = gelu_erf(linear(hidden, weights["mlp.0.weight"], weights["mlp.0.bias"]))
    return linear(inner, weights["mlp.2.weight"], weights["mlp.2.bias"])


def squared_error(predictions: ArrayLike, y: ArrayLike) -> float:
    return math.dist(floats(predictions).ravel(), floats(y).ravel()) ** 2 / floats(y).size


def bucket(borders: ArrayLike, y: ArrayLike) -> NDArray[np.int64]:
    """How many inner borders a target has reached."""
    return np.asarray((floats(y)[..., None] >= floats(borders)[1:-1]).sum(axis=-1), dtype=np.int64)


def bar_mean(borders: ArrayLike, logits: ArrayLike) -> Floats:
    """The first border, plus the area above the CDF."""
    edges, mass = floats(borders), softmax(logits)
    return floats(edges[0] + ((1 - mass.cumsum(axis=-1) + mass / 2) * np.diff(edges)).sum(axis=-1))


def bar_quantiles(borders: ArrayLike, logits: ArrayLike, levels: ArrayLike) -> Floats:
    """The least value whose CDF reaches each level, by bisection."""
    edges, mass, taus = floats(borders), softmax(logits)[..., None, :], floats(levels)
    low = np.full((*mass.shape[:-2], len(taus)), edges[0])
    high, widths = np.full_like(low, edges[-1]), np.diff(edges)
    for _ in range(56):
        middle = (low + high) / 2
        passed = ((middle[..., None] - edges[:-1]) / widths).clip(0, 1)  # of each bucket
        reached = (mass * passed).sum(axis=-1) >= taus
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return high


def _rows(*columns: ArrayLike) -> list[tuple[float, ...]]:
    return list(zip(*(floats(column).ravel().tolist() for column in columns), strict=True))


def pinball_loss(quantiles: ArrayLike, y: ArrayLike, levels: ArrayLike) -> float:
    """In the form `(y - q) · (τ - [y < q])`."""
    rows = _rows(*np.broadcast_arrays(floats(quantiles), floats(y)[..., None], floats(levels)))
    return statistics.fmean((target - q) * (tau - (target < q)) for q, target, tau in rows)


def crossing_rate(quantiles: ArrayLike) -> float:
    """The share of queries that sorting would change."""
    rows = floats(quantiles).reshape(-1, np.shape(quantiles)[-1]).tolist()
    return statistics.fmean(row != sorted(row) for row in rows)


def coverage(lower: ArrayLike, upper: ArrayLike, y: ArrayLike) -> float:
    return statistics.fmean(low <= target <= high for low, high, target in _rows(lower, upper, y))


def interval_width(lower: ArrayLike, upper: ArrayLike) -> float:
    return statistics.fmean(high - low if high > low else 0.0 for low, high in _rows(lower, upper))
