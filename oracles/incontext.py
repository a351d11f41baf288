"""The in-context encoder with no mask and no batch: masked rows are deleted, and each query is run alone."""

import numpy as np
from numpy.typing import ArrayLike

from headcheck.oracles.arrays import Floats, floats, real_mask
from headcheck.oracles.transformer import Weights, dense, gpt_layers


def incontext_hidden(
    weights: Weights,
    context_x: ArrayLike,
    context_y: ArrayLike,
    query_x: ArrayLike,
    context_mask: ArrayLike | None = None,
    *,
    n_heads: int,
    n_classes: int | None = None,
) -> tuple[list[Floats], Floats]:
    """For each task, the states `[n, d]` of its real context rows; and the queries' states `[B, Nq, d]`."""

    def waves(x: Floats) -> Floats:
        return floats(np.sqrt(2.0) * np.sin(dense(weights, "x_proj", x) + np.pi / 4))

    targets = floats(context_y)
    masks = real_mask(context_mask, targets.shape)
    contexts, queries = [], []
    for x, y, asked, real in zip(floats(context_x), targets, floats(query_x), masks, strict=True):
        values = y[real, None] if n_classes is None else floats(y[real, None] == np.arange(n_classes))
        rows = waves(x[real]) + dense(weights, "y_proj", values)
        visible = [list(range(len(rows)))] * (len(rows) + 1)
        contexts.append(gpt_layers(weights, rows, visible[:-1], n_heads))
        queries.append(
            [gpt_layers(weights, np.vstack([rows, q]), visible, n_heads)[-1] for q in waves(asked)]
        )
    return contexts, floats(queries)
