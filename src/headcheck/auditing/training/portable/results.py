"""What a check hands back, and the arithmetic of comparing two gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class NotRun(Exception):
    """The check cannot tell. The message says why."""


class DoesNotApply(NotRun):
    """The run has nothing of what the check is about."""


class Difference(NamedTuple):
    """One broken invariant. `error` is relative (0.25 is a quarter), or a count if `tolerance` is 0."""

    fault: str
    message: str
    error: float
    tolerance: float
    example: dict[str, Any]
    fails: bool = True  # otherwise a warning


# A check's differences, or a few words on what it saw when it found none.
Verdict = list[Difference] | str


def relative_gap(got: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`: infinite for other shapes, or a NaN."""
    if got.shape != expected.shape:
        return float("inf")
    size, distance = (
        float(torch.linalg.vector_norm(v, dtype=torch.float64)) for v in (expected, got - expected)
    )
    return 0.0 if distance == 0 else distance / size if size > 0 and distance == distance else float("inf")


def multiple_of(got: Tensor, unit: Tensor) -> float:
    """The number that `unit` must be multiplied by to come nearest to `got`."""
    return float((got * unit).sum(dtype=torch.float64) / (unit * unit).sum(dtype=torch.float64))


def gap_from_span(target: Tensor, parts: list[Tensor]) -> float:
    """How far `target` is from every weighted sum of `parts`, relative to its norm."""
    inner = torch.tensor([[(a * b).sum(dtype=torch.float64) for b in (*parts, target)] for a in parts])
    weights = torch.linalg.pinv(inner[:, :-1], rtol=1e-6) @ inner[:, -1]
    return relative_gap(
        sum((float(w) * part for w, part in zip(weights, parts, strict=True)), 0 * target), target
    )
