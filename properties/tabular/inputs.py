"""What several files of these properties share: seeded inputs, heads with known weights, and gradients."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor

from headcheck.properties.case import Case
from headcheck.properties.strategies import as_array, normal, seeds
from headcheck.properties.strategies.values import Floats
from headcheck.properties.tolerances import Tolerance

F32, F64 = DTYPES = (torch.float32, torch.float64)
CENTRAL_DIFFERENCE = Tolerance(1e-6, 1e-6)
BAD_LEVELS = ["[]", "[0.0]", "[1.0]", "[-0.1]", "[50.0]", "[np.nan]", "[0.5, 1.0]", "[0.0, 0.5]"]


def misshapen(name: str) -> list[str]:
    """Source for other shapes of a `[2, 3]` tensor. Most of them would broadcast or reshape to it."""
    return [name + change for change in ("[:1]", "[:, :1]", "[0]", ".flatten()", "[:, :, None]", ".T")]


# In place of a `mask` that is `[2, 3]` and all real.
BAD_MASKS = [
    *misshapen("mask"),
    "~mask",
    "torch.stack([mask[0], ~mask[1]])",
    "torch.stack([~mask[0], mask[1]])",
]


class Rows(NamedTuple):
    """Seeded values for queries of the shape `[...]`, with `width` classes, buckets or levels."""

    shape: tuple[int, ...]
    width: int
    dtype: torch.dtype = F32
    seed: int = 0

    def values(self, which: int, *last: int) -> Tensor:
        """`[..., *last]`. Each `which` gives other values."""
        return torch.tensor(normal(self.seed + which, *self.shape, *last), dtype=self.dtype)

    def labels(self) -> Tensor:
        return torch.tensor(np.random.default_rng(self.seed).integers(self.width, size=self.shape))


def rows(min_width: int = 2) -> st.SearchStrategy[Rows]:
    shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)
    return st.builds(Rows, shapes, st.integers(min_width, 7), st.sampled_from(DTYPES), seeds())


# Axes of one, which a careless squeeze drops, and equal axes, which broadcast without complaint.
ROWS = [
    Rows((1,), 2),
    Rows((1, 1), 2),
    Rows((3,), 3, F64),
    Rows((2, 1), 3),
    Rows((3, 3), 3),
    Rows((2, 4), 5, F64),
    Rows((2, 1, 3), 4, F64),
]


def build(case: Case, head: str, dtype: torch.dtype, seed: int = 0) -> dict[str, Floats]:
    """Make `head` with wide weights, the same for every implementation, and return them."""
    case.run(f"head = widen(tabular.{head}{'.double()' if dtype == F64 else ''}, {seed})")
    return {name: as_array(value) for name, value in case.value("head.named_parameters()")}


def check_tensor(case: Case, source: str, expected: Any, dtype: torch.dtype, tolerance: Tolerance) -> None:
    case.close(source, expected, tolerance)
    case.equal(f"{source}.dtype", dtype)


def check_gradients(
    case: Case, source: str, values: Mapping[str, Any], oracle: Callable[[dict[str, Any]], Any]
) -> None:
    """`source` has the oracle's slope in each of `values`: the case's inputs, and the head's parameters.

    The slope is along one seeded direction, of a seeded weighting of the result's entries.
    """
    leaves = {name: f"head.get_parameter({name!r})" if "." in name else name for name in values}
    case.run(
        "def wave(x):\n    return torch.arange(x.numel(), dtype=x.dtype).cos().reshape(x.shape)",
        f"leaves = [leaf.requires_grad_() for leaf in [{', '.join(leaves.values())}]]",
        f"result = {source}",
        "gradients = torch.autograd.grad((result * wave(result)).sum(), leaves)",
    )

    def wave(x: Any) -> Floats:
        return np.cos(np.arange(np.size(x), dtype=np.float64)).reshape(np.shape(x))

    for index, (name, value) in enumerate(values.items()):
        at = as_array(value)
        up, down = (oracle({**values, name: at + step * wave(at)}) for step in (1e-6, -1e-6))
        slope = np.sum((up - down) * wave(up)) / 2e-6
        case.close(f"(gradients[{index}] * wave({leaves[name]})).sum()", slope, CENTRAL_DIFFERENCE)
