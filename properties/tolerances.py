"""How far a correct result may lie from the float64 oracle's, by dtype and size."""

from typing import Any, NamedTuple

import numpy as np
import torch

from headcheck.properties.strategies import as_array

EPS64 = float(np.finfo(np.float64).eps)


class Tolerance(NamedTuple):
    """A result passes within `atol + rtol * |expected|`."""

    rtol: float = 0.0
    atol: float = 0.0


EXACT = Tolerance()


def largest(*values: Any) -> float:
    """The largest magnitude among all the values, and at least 1."""
    return max(float(np.abs(as_array(value)).max(initial=1.0)) for value in values)


def rounding(dtype: torch.dtype, terms: int, magnitude: float = 1.0) -> Tolerance:
    """For `terms` values of up to `magnitude`, added in any order, and a few operations around the sum."""
    return Tolerance(atol=4 * (terms + 4) * torch.finfo(dtype).eps * magnitude)


def mean_of(dtype: torch.dtype, terms: int, magnitude: float) -> Tolerance:
    """For a mean that is summed in at least float32 and then rounded once to `dtype`."""
    own, summed = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
    return Tolerance(own.eps / 2, (terms + 2) * summed.eps * magnitude + own.smallest_normal * own.eps)


def through_layers(dtype: torch.dtype) -> Tolerance:
    """For a two-layer test backbone with wide weights, whose states are of order 1."""
    bound = 1024 * torch.finfo(dtype).eps
    return Tolerance(bound, bound)


# The policy head's probabilities and metrics. An epsilon of 1e-12 beside an ordinary norm stays within it.
POLICY = Tolerance(atol=1e-10)

# Rounding error times a condition number of up to 1e6: of a Newton system, or of AdamW's division by
# `|g| + 1e-8` where a gradient cancels to nearly nothing.
NEWTON = Tolerance(1e-9, 1e-9)
ADAMW = Tolerance(1e-8, 1e-8)
