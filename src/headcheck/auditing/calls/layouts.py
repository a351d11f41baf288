"""Find a model's outputs, and which of their axes are rows and positions."""

from dataclasses import dataclass
from typing import Any

import torch

from headcheck.auditing.findings import ModelError
from headcheck.auditing.portable.calling import STATES, Batch, Call, result_of, tensors_in
from headcheck.auditing.vocabulary import Vocabulary

# Of several outputs, the first of these is the main one.
_MAIN = (
    *("logits", "start_logits", "prediction_logits", "scores", "score", "rewards", "reward"),
    *("sentence_embedding", "embeddings", "embedding", *STATES),
)


@dataclass(frozen=True)
class Layout:
    """The axes of one output."""

    token_axis: int | str | None  # "flat" is `[B * T, ...]`
    by_row: bool  # it has an entry for each row, and at most one axis of positions


def shapes_of(model: Any, call: Call, batch: Batch) -> dict[str, torch.Size]:
    """The shape of each output, the main one first."""
    try:
        with torch.no_grad():
            found = tensors_in(result_of(model, call, batch))
        if not found:
            raise TypeError("it returns no floating-point scores")
    except (Exception, SystemExit) as error:
        raise ModelError(error) from error
    return {name: found[name].shape for name in (*_MAIN, *found) if name in found}


def _layout(first: torch.Size, second: torch.Size, rows: tuple[int, int], length: int) -> Layout:
    """From the shapes for two batches, of which the second is one token shorter."""
    sizes = list(zip(first, second, strict=False))
    positions = [axis for axis, (a, b) in enumerate(sizes) if a - b == 1]
    if rows[0] > 1 and sizes[:1] == [(rows[0] * length, rows[1] * (length - 1))]:
        return Layout("flat", not positions)
    if positions == [0] and sizes[1:2] == [rows]:
        return Layout(0, True)
    varying = [axis for axis, (a, b) in enumerate(sizes) if a != b and (a, b) != rows]
    by_row = sizes[:1] == [rows] and len(positions) <= 1 and varying == positions
    return Layout(positions[0] if by_row and positions else 1 if varying else None, by_row)


def layouts_of(model: Any, call: Call, words: Vocabulary) -> tuple[dict[str, Layout], bool]:
    """Each output's layout, the main one first, and whether the model ran on more than one row."""
    length = words.usual_length
    for rows in ((2, 3), (1, 1)):
        try:
            first, second = (shapes_of(model, call, words.level(length - i, rows[i])) for i in (0, 1))
        except ModelError:
            continue
        return {n: _layout(first[n], second[n], rows, length) for n in first if n in second}, rows[0] > 1
    return dict.fromkeys(shapes_of(model, call, words.level(length)), Layout(None, True)), False
