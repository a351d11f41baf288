"""`normalize_targets`, the MLP of the three regression heads, and `ScalarHead`."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor

import tabular
from headcheck.oracles import tabular as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.strategies import as_array, mask_forms, masks, normal, seeds
from headcheck.properties.tabular.inputs import (
    BAD_MASKS,
    DTYPES,
    F32,
    F64,
    ROWS,
    Rows,
    build,
    check_gradients,
    check_tensor,
    misshapen,
    rows,
)
from headcheck.properties.tolerances import Tolerance, largest, rounding, through_layers

FIELDS = ("context", "query", "mean", "std")
GAPS = [[1, 1, 1, 0], [0, 1, 0, 1]]


class Targets(NamedTuple):
    mask: Any
    dtype: torch.dtype = F32
    seed: int = 0
    scale: float = 1.0
    offset: float = 0.0

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The context's targets, two queries' that lie well outside them, and the mask."""
        mask = torch.tensor(self.mask, dtype=torch.bool)
        context, query = normal(self.seed, *mask.shape), 5 + normal(self.seed + 1, len(mask), 2)
        y = [torch.tensor(self.offset + self.scale * values, dtype=self.dtype) for values in (context, query)]
        return y[0], y[1], mask


def check_normalized(context: Tensor, query: Tensor, mask: Tensor | None) -> None:
    wanted = oracle.normalize_targets(context, query, mask)
    real = as_array(context if mask is None else context[mask.bool()])
    # The mean and the deviation are as exact as the targets are, and dividing magnifies their error.
    error = rounding(context.dtype, context.shape[1], float(np.abs(real).max())).atol
    scaled = error / wanted[3].min() + rounding(context.dtype, 1).atol
    with Case(tabular, context=context, query=query, mask=mask) as case:
        case.run("out = tabular.normalize_targets(context, query, mask)")
        for index in (2, 3, 0, 1):
            tolerance = Tolerance(atol=error) if index > 1 else Tolerance(scaled, scaled)
            check_tensor(case, f"out.{FIELDS[index]}", wanted[index], context.dtype, tolerance)
        case.unchanged("context", "query", "mask")


def test_normalize_targets_worked_example() -> None:
    """Returns the named tuple `Normalized(context, query, mean, std)`, with the population deviation."""
    with Case(tabular, context=torch.tensor([[1.0, 5.0]]), query=torch.tensor([[9.0]])) as case:
        case.run("out = tabular.normalize_targets(context, query)")
        case.holds("isinstance(out, tabular.Normalized) and isinstance(out, tuple)", "a Normalized tuple")
        case.equal("out._fields", FIELDS)
        case.close("torch.cat(out, 1)", [[-1, 1, 3, 3, 2]], rounding(F32, 2, 5))


@for_all(
    st.builds(Targets, masks(), st.sampled_from(DTYPES), seeds(), st.just(1.0), st.just(0.0)),
    Targets([[1, 1], [1, 1]]),
    Targets(GAPS),
    Targets(GAPS, F64),
    Targets(GAPS, F64, scale=1e-30),  # an epsilon would swamp these
    Targets(GAPS, scale=1e-10),
    Targets(GAPS, F64, offset=1e8),  # the mean square minus the squared mean cancels to nothing
    Targets(GAPS, offset=-3e3),
    share=0.6,
)
def test_normalize_targets_uses_the_context_alone(targets: Targets) -> None:
    """Each task is standardised by the mean and population deviation of its real context targets alone."""
    check_normalized(*targets.tensors())


def test_normalize_targets_gives_equal_targets_a_std_of_one() -> None:
    """Where a task's real context targets are all equal, `std` is 1."""
    for dtype in DTYPES:
        for count in (1, 3, 7):  # the sum of several, divided by their count, is not always their value
            context = torch.tensor([[y] * count + [9.0] for y in (0.1, -0.7, 0.0, 3.3, 1.9)], dtype=dtype)
            mask = torch.tensor([[True] * count + [False]] * 4 + [[True] * (count + 1)])
            check_normalized(context, torch.ones(5, 1, dtype=dtype), mask)


def test_normalize_targets_ignores_masked_targets() -> None:
    """A masked target, NaN and infinity included, has no effect, and comes back as 0."""
    context, query, mask = Targets(GAPS).tensors()
    for fill in (math.nan, math.inf, -math.inf, 1e30):
        check_normalized(context.masked_fill(~mask, fill), query, mask)


def test_normalize_targets_takes_masks_as_bool_or_0_1_or_None() -> None:
    """`context_mask` is a bool or 0/1 tensor, and `None` means all real."""
    context, query, _ = Targets(GAPS).tensors()
    for mask in [None, *(form for form in mask_forms(GAPS) if isinstance(form, Tensor))]:
        check_normalized(context, query, mask)


def test_normalize_targets_refuses_bad_masks() -> None:
    """A mask of another shape is refused, and so is a batch in which any task has no real row."""
    context, query, mask = Targets([[1, 1, 1]] * 2).tensors()
    with Case(tabular, context=context, query=query, mask=mask) as case:
        for bad in BAD_MASKS:
            case.refuses(f"tabular.normalize_targets(context, query, {bad})")


def check_mlp(head: str, batch: Rows, d_model: int = 3) -> None:
    """The head's output, and in float64 its gradients."""
    h = batch.values(0, d_model)
    index: Any = (..., 0) if head.startswith("Scalar") else ...
    with Case(tabular, h=h) as case:
        weights = build(case, head.format(d_model), batch.dtype, batch.seed)
        check_tensor(case, "head(h)", oracle.mlp(weights, h)[index], batch.dtype, through_layers(batch.dtype))
        if batch.dtype == F64:
            check_gradients(case, "head(h)", {"h": h} | weights, lambda v: oracle.mlp(v, v["h"])[index])


@for_all(rows(), *ROWS, share=0.2)
def test_ScalarHead_applies_its_mlp(batch: Rows) -> None:
    """`forward` applies `mlp` to `[..., d]` and gives `[...]`, with gradients."""
    check_mlp("ScalarHead({})", batch, batch.width - 1)


@for_all(rows(), *ROWS, share=0.2)
def test_BarHead_applies_its_mlp(batch: Rows) -> None:
    """`forward` applies `mlp` to `[..., d]` and gives logits `[..., K]`, with gradients."""
    check_mlp(f"BarHead({{}}, torch.arange({batch.width + 1}.0))", batch)


@for_all(rows(), *ROWS, share=0.2)
def test_QuantileHead_applies_its_mlp_and_does_not_sort(batch: Rows) -> None:
    """`forward` applies `mlp` to `[..., d]` and gives `[..., L]`, not sorted, with gradients."""
    check_mlp(f"QuantileHead({{}}, {[level / 8 for level in range(1, batch.width)]})", batch)


@for_all(rows(), *ROWS, share=0.4)
def test_ScalarHead_loss_is_the_mean_squared_error(batch: Rows) -> None:
    """`loss(predictions, y)` is the mean squared error, with gradients."""
    predictions, y = batch.values(0), 10 * batch.values(1)
    with Case(tabular, predictions=predictions, y=y) as case:
        build(case, "ScalarHead(1)", batch.dtype)
        source, tolerance = (
            "head.loss(predictions, y)",
            rounding(batch.dtype, y.numel(), largest(y - predictions) ** 2),
        )
        check_tensor(case, source, oracle.squared_error(predictions, y), batch.dtype, tolerance)
        case.unchanged("predictions", "y")
        if batch.dtype == F64:
            values = {"predictions": predictions}
            check_gradients(case, source, values, lambda v: oracle.squared_error(v["predictions"], y))


def test_ScalarHead_loss_refuses_targets_of_another_shape() -> None:
    """`loss` refuses a `y` that is not `[...]`."""
    with Case(tabular, y=torch.ones(2, 3)) as case:
        for y in misshapen("y"):
            case.refuses(f"tabular.ScalarHead(1).loss(y, {y})")
