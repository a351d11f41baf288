"""`pinball_loss`, `QuantileHead` and the three measures of intervals."""

import torch

import tabular
from headcheck.oracles import tabular as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.tabular.inputs import (
    BAD_LEVELS,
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
from headcheck.properties.tolerances import largest, rounding

LEVELS = [0.9, 0.05, 0.3, 0.6, 0.001, 0.45]


def check_pinball(source: str, batch: Rows, levels: list[float]) -> None:
    # The shift keeps each target off its quantiles, where the loss has no slope.
    quantiles, y = batch.values(0, len(levels)), 2 * batch.values(1) + 0.005
    with Case(tabular, quantiles=quantiles, y=y, levels=levels) as case:
        if source.startswith("head"):
            build(case, "QuantileHead(1, levels)", batch.dtype)
        tolerance = rounding(batch.dtype, quantiles.numel(), largest(quantiles, y))
        check_tensor(case, source, oracle.pinball_loss(quantiles, y, levels), batch.dtype, tolerance)
        case.unchanged("quantiles", "y", "levels")
        if batch.dtype == F64:
            values = {"quantiles": quantiles}
            check_gradients(case, source, values, lambda v: oracle.pinball_loss(v["quantiles"], y, levels))


def check_measure(source: str, expected: float, **inputs: torch.Tensor) -> None:
    first = next(iter(inputs.values()))
    with Case(tabular, **inputs) as case:
        case.close(source, expected, rounding(F32, first.numel(), largest(*inputs.values())))
        case.holds(f"isinstance({source}, float)", "a Python float")
        case.unchanged(*inputs)


def test_pinball_loss_worked_example() -> None:
    """A target costs τ for each unit above the quantile, and 1 - τ for each unit below it."""
    for y, loss in (3.0, 1.8), (-1.0, 0.2), (1.0, 0.0):
        with Case(tabular, quantiles=torch.tensor([[1.0]]), y=torch.tensor([y])) as case:
            case.close("tabular.pinball_loss(quantiles, y, (0.9,))", loss, rounding(F32, 1, 3))


@for_all(rows(), *ROWS, Rows((3, 3), 4), share=0.6)
def test_pinball_loss_is_one_mean_over_queries_and_levels(batch: Rows) -> None:
    """The mean over queries and levels, in any order, of the pinball loss, with gradients."""
    check_pinball("tabular.pinball_loss(quantiles, y, levels)", batch, LEVELS[: batch.width - 1])


def test_pinball_loss_refuses_bad_shapes_and_levels() -> None:
    """Refuses a `y` that is not `[...]`, other than `L` levels, and a level not strictly between 0 and 1."""
    with Case(tabular, quantiles=torch.ones(2, 3, 2), y=torch.ones(2, 3)) as case:
        for y in misshapen("y"):
            case.refuses(f"tabular.pinball_loss(quantiles, {y}, [0.1, 0.9])")
            case.refuses(f"tabular.QuantileHead(1, [0.1, 0.9]).loss(quantiles, {y})")
        for levels in ("[]", "[0.5]", "[0.1, 0.5, 0.9]"):
            case.refuses(f"tabular.pinball_loss(quantiles, y, {levels})")
        case.refuses("tabular.pinball_loss(quantiles[:, :, :1], y, [0.1, 0.9])")
        for levels in BAD_LEVELS:
            case.refuses(f"tabular.pinball_loss(quantiles[:, :, : len({levels})], y, {levels})")


def test_QuantileHead_keeps_its_levels_as_a_tuple() -> None:
    """`levels` is kept as a tuple, and is `(0.05, 0.5, 0.95)` by default."""
    with Case(tabular) as case:
        case.equal("tabular.QuantileHead(1).levels", (0.05, 0.5, 0.95))
        case.equal("tabular.QuantileHead(1, [0.001, 0.999]).levels", (0.001, 0.999))
        case.equal("tabular.QuantileHead(1, (0.3,)).levels", (0.3,))


def test_QuantileHead_refuses_bad_levels() -> None:
    """Refuses no levels, and levels that are not strictly increasing and strictly between 0 and 1."""
    with Case(tabular) as case:
        for levels in [*BAD_LEVELS, "[0.5, 0.5]", "[0.9, 0.1]", "[0.1, 0.6, 0.5, 0.9]"]:
            case.refuses(f"tabular.QuantileHead(1, {levels})")


@for_all(rows(), *ROWS, share=0.2)
def test_QuantileHead_loss_is_the_pinball_loss_at_its_levels(batch: Rows) -> None:
    """`loss(quantiles, y)` is the pinball loss at `levels`, of the quantiles as they are, with gradients."""
    levels = [0.125, 0.25, 0.375, 0.625, 0.75, 0.9375][: batch.width - 1]  # exact in a float32 buffer too
    check_pinball("head.loss(quantiles, y)", batch, levels)


@for_all(rows(1), Rows((2,), 1), *ROWS, share=0.4)
def test_crossing_rate_is_the_share_of_queries_that_cross(batch: Rows) -> None:
    """The share of queries in which some quantile is below the one before it."""
    quantiles = batch.values(0, batch.width) + torch.arange(batch.width)
    check_measure("tabular.crossing_rate(quantiles)", oracle.crossing_rate(quantiles), quantiles=quantiles)


def test_crossing_rate_counts_a_query_once_and_no_tie() -> None:
    """A query counts once, however often and however little it crosses. A tie is no crossing."""
    for row, rate in ([1, 1, 1], 0), ([3, 2, 1], 0.5), ([1, 3, 2], 0.5), ([1, 1 - 1e-12, 2], 0.5):
        quantiles = torch.tensor([[row, [1, 2, 3]]], dtype=F64)
        check_measure("tabular.crossing_rate(quantiles)", rate, quantiles=quantiles)


@for_all(rows(), *ROWS, share=0.4)
def test_coverage_is_the_share_of_targets_inside(batch: Rows) -> None:
    """The share of targets with `lower ≤ y ≤ upper`."""
    lower, upper, y = batch.values(0) - 0.5, batch.values(1) + 0.5, batch.values(2)
    wanted = oracle.coverage(lower, upper, y)
    check_measure("tabular.coverage(lower, upper, y)", wanted, lower=lower, upper=upper, y=y)


def test_coverage_includes_both_ends_and_no_crossed_interval() -> None:
    """Both ends are inside. A crossed interval covers nothing."""
    for *values, share in (1, 2, 1, 1), (1, 2, 2, 1), (1, 1, 1, 1), (3, 1, 2, 0), (1, 2, 0, 0), (1, 2, 3, 0):
        lower, upper, y = torch.tensor(values, dtype=F32)[:, None]
        check_measure("tabular.coverage(lower, upper, y)", share, lower=lower, upper=upper, y=y)


@for_all(rows(), *ROWS, share=0.4)
def test_interval_width_counts_a_crossed_interval_as_zero(batch: Rows) -> None:
    """The mean of `max(upper - lower, 0)`."""
    lower, upper = batch.values(0), batch.values(1)
    wanted = oracle.interval_width(lower, upper)
    check_measure("tabular.interval_width(lower, upper)", wanted, lower=lower, upper=upper)


def test_coverage_and_interval_width_refuse_unequal_shapes() -> None:
    """`coverage` and `interval_width` refuse tensors of unequal shapes."""
    with Case(tabular, y=torch.ones(2, 3)) as case:
        for bad in misshapen("y"):
            for arguments in (f"{bad}, y, y", f"y, {bad}, y", f"y, y, {bad}"):
                case.refuses(f"tabular.coverage({arguments})")
            for arguments in (f"{bad}, y", f"y, {bad}"):
                case.refuses(f"tabular.interval_width({arguments})")
