"""Embeddings, and linear policy heads to score them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import ArrayLike

from headcheck.properties.strategies.values import Floats, Ints, normal, seeds

# Squares of the outer ones underflow or overflow, and an epsilon added to the norm shows in the small ones.
LENGTHS = (1.0, 0.0, 1e3, 1e-6, 1e-13, 1e-160, 1e160, 1e-300, 1e300)


class PolicyBatch(NamedTuple):
    head: dict[str, Any]
    embeddings: Floats  # [n, dim]
    labels: Ints  # [n], with both 0 and 1


def linear_head(W: ArrayLike, b: ArrayLike, threshold: float = 0.5) -> dict[str, Any]:
    """The head with these weights. Its class names are not in sorted order."""
    weight = np.array(W, dtype=np.float64)
    return {
        "dim": weight.shape[1],
        "classes": [*(f"topic-{k}" for k in range(len(weight) - 1)), "refuse"],
        "W": weight,
        "b": np.array(b, dtype=np.float64),
        "threshold": threshold,
    }


@st.composite
def linear_heads(draw: st.DrawFn, min_dim: int = 1, max_classes: int = 5) -> dict[str, Any]:
    """Heads of two or more classes, with no zero row and any threshold from 0 to 1."""
    shape = draw(st.integers(2, max_classes)), draw(st.integers(min_dim, min_dim + 4)) + 1
    weights = normal(draw(seeds()), *shape)
    return linear_head(weights[:, :-1], weights[:, -1], draw(st.integers(0, 100)) / 100)


@st.composite
def embeddings(
    draw: st.DrawFn, dim: int, lengths: Sequence[float] = LENGTHS, min_rows: int = 1, max_rows: int = 6
) -> Floats:
    """`[n, dim]`, each row in its own direction and with one of `lengths`: zero, tiny, ordinary or huge."""
    drawn = draw(st.lists(st.sampled_from(lengths), min_size=min_rows, max_size=max_rows))
    rows = np.random.default_rng(draw(seeds())).normal(size=(len(drawn), dim))
    return np.array(rows / np.linalg.norm(rows, axis=1, keepdims=True) * np.array(drawn)[:, None])


def _both_labels(draw: st.DrawFn, n: int) -> Ints:
    rng = np.random.default_rng(draw(seeds()))
    return rng.permutation(np.concatenate([[0, 1], rng.integers(2, size=n - 2)]))


@st.composite
def policy_batches(
    draw: st.DrawFn, lengths: Sequence[float] = LENGTHS, min_dim: int = 1, max_rows: int = 10
) -> PolicyBatch:
    """A head, two or more embeddings of its dimension, and labels of both kinds."""
    head = draw(linear_heads(min_dim))
    rows = draw(embeddings(head["dim"], lengths, min_rows=2, max_rows=max_rows))
    return PolicyBatch(head, rows, _both_labels(draw, len(rows)))


@st.composite
def threshold_batches(draw: st.DrawFn) -> PolicyBatch:
    """Batches whose first row scores exactly the threshold: 0.5, 1 or 0, where no softmax rounds."""
    scores = [0.5, 1.0, 0.0]
    axes = draw(st.lists(st.integers(0, 2), min_size=2, max_size=8))
    head = linear_head([[0.0, 0.0, 0.0], [0.0, 1000.0, -1000.0]], [0.0, 0.0], scores[axes[0]])
    return PolicyBatch(head, np.eye(3)[axes], _both_labels(draw, len(axes)))
