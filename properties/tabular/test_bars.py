"""`BarHead`: its borders, and the distribution that its logits stand for."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tabular
from headcheck.oracles import tabular as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.tabular.inputs import (
    BAD_LEVELS,
    DTYPES,
    F32,
    F64,
    ROWS,
    Rows,
    check_gradients,
    check_tensor,
    misshapen,
    rows,
)
from headcheck.properties.tolerances import EXACT, Tolerance, largest, rounding

BORDERS = [-2.0, -0.5, 0.0, 1.0, 4.0]
LEVELS = [0.9, 0.001, 0.5, 0.3, 0.3, 0.999]


def uneven(batch: Rows) -> list[float]:
    """Borders around 0 that are exact in float32."""
    edges = np.random.default_rng(batch.seed).integers(1, 9, batch.width + 1).cumsum()
    return [float(edge) / 8 for edge in edges - edges[batch.width // 2]]


@contextmanager
def bar(borders: Sequence[float], dtype: torch.dtype = F32, **inputs: Any) -> Iterator[Case]:
    with Case(tabular, borders=borders, **inputs) as case:
        case.run(f"head = tabular.BarHead(1, borders){'.double()' if dtype == F64 else ''}")
        yield case
        case.unchanged(*inputs)


def check_loss(case: Case, borders: Sequence[float], logits: Tensor, y: Tensor) -> None:
    loss = oracle.class_nll(logits, oracle.bucket(borders, y))
    tolerance = rounding(logits.dtype, logits.numel(), largest(logits))
    check_tensor(case, "head.loss(logits, y)", loss, logits.dtype, tolerance)


def check_mean(case: Case, borders: Sequence[float], logits: Tensor) -> None:
    tolerance = rounding(logits.dtype, 2 * len(borders), largest(borders))
    check_tensor(case, "head.mean(logits)", oracle.bar_mean(borders, logits), logits.dtype, tolerance)


def check_quantiles(case: Case, borders: Sequence[float], logits: Tensor, levels: Sequence[float]) -> None:
    """Rounding in the CDF is as if the level had moved, which matters most where there is little mass."""
    moves = rounding(logits.dtype, len(borders)).atol * np.array([[-1], [0], [1]])
    found = oracle.bar_quantiles(borders, logits, (moves + levels).ravel())
    low, wanted, high = np.split(found, 3, axis=-1)
    tolerance = Tolerance(atol=(high - low).max() + rounding(logits.dtype, 1, largest(borders)).atol)
    check_tensor(case, f"head.quantiles(logits, {levels})", wanted, logits.dtype, tolerance)


def test_BarHead_worked_example() -> None:
    """A bucket's mass is spread evenly between its borders."""
    with bar([0.0, 1.0, 3.0], logits=torch.tensor([[0.25, 0.75]]).log()) as case:
        tolerance = rounding(F32, 3, 3)
        case.close("head.mean(logits)", [1.625], tolerance)
        case.close("head.quantiles(logits, (0.125, 0.25, 0.625))", [[0.5, 1, 2]], tolerance)
        for y, mass in (1.0, 0.75), (3.0, 0.75), (99.0, 0.75), (-99.0, 0.25):
            case.close(f"head.loss(logits, torch.tensor([{y}]))", -math.log(mass), tolerance)


def test_BarHead_keeps_a_copy_of_its_borders_as_a_buffer() -> None:
    """A copy of the list or float32 tensor is kept as the buffer `borders`, which is in the state dict."""
    for given in BORDERS, torch.tensor(BORDERS):
        with Case(tabular, borders=given) as case:
            case.run("head = tabular.BarHead(1, borders)", "borders[0] = -9.0")
            case.close("head.borders", BORDERS)
            case.close("dict(head.named_buffers())['borders']", BORDERS)
            case.close("head.state_dict()['borders']", BORDERS)


def test_BarHead_borders_are_the_same_in_training_and_evaluation() -> None:
    """Only loading a state dict changes the borders, whatever the mode and the targets."""
    logits, y = Rows((5,), 4).values(0, 4), torch.tensor([-30.0, -0.75, 0.25, 1.5, 9.0])
    with bar(BORDERS, logits=logits, y=y) as case:
        for mode in ("train", "eval", "train"):
            case.run(f"head.{mode}()", "head.loss(head(y[:, None]), y).backward()")
            check_loss(case, BORDERS, logits, y)
            case.close("head.bucket(y)", [0, 0, 2, 3, 3])
            check_mean(case, BORDERS, logits)
            check_quantiles(case, BORDERS, logits, LEVELS)
            case.close("head.borders", BORDERS)


def test_BarHead_uses_the_borders_that_were_loaded() -> None:
    """After a state dict is loaded, every method uses the loaded borders."""
    logits, y = Rows((4,), 4).values(0, 4), torch.tensor([-1.0, -0.25, 0.5, 2.0])
    with bar([10.0, 11.0, 12.0, 13.0, 14.0], saved=BORDERS, logits=logits, y=y) as case:
        case.run(
            "head.loss(logits, y), head.mean(logits), head.quantiles(logits, [0.5])",
            "head.load_state_dict(tabular.BarHead(1, saved).state_dict())",
        )
        case.close("head.bucket(y)", [0, 1, 2, 3])
        check_loss(case, BORDERS, logits, y)
        check_mean(case, BORDERS, logits)
        check_quantiles(case, BORDERS, logits, LEVELS)


def test_BarHead_takes_up_to_5000_buckets() -> None:
    """There may be as many as `MAX_BUCKETS` buckets, and they may be narrow."""
    borders = [edge / 2**14 for edge in range(5001)]
    logits, y = Rows((2,), 5000, F64).values(0, 5000), torch.tensor([borders[4999], 0.1], dtype=F64)
    with bar(borders, F64, logits=logits, y=y) as case:
        case.equal("list(head(y[:, None]).shape)", [2, 5000])
        case.close("head.bucket(y)", [4999, 1638])
        check_mean(case, borders, logits)
        check_quantiles(case, borders, logits, [0.999])


def test_BarHead_refuses_bad_borders() -> None:
    """Refuses borders that are not finite and strictly increasing, and `K` outside 2 to `MAX_BUCKETS`."""
    unordered = ["0.0, 0.0, 1.0", "0.0, 1.0, 1.0", "2.0, 1.0, 0.0", "0.0, 2.0, 1.0, 3.0"]
    unbounded = ["0.0, np.nan, 1.0", "-np.inf, 0.0, 1.0", "0.0, 1.0, np.inf"]
    with Case(tabular) as case:
        for borders in ["", "0.0", "0.0, 1.0", "*map(float, range(5002))", *unordered, *unbounded]:
            case.refuses(f"tabular.BarHead(1, [{borders}])")
            case.refuses(f"tabular.BarHead(1, torch.tensor([{borders}]))")


def test_BarHead_bucket_holds_its_left_border() -> None:
    """Bucket `k` holds `borders[k] ≤ y < borders[k + 1]`, and the result is int64."""
    for dtype in DTYPES:
        edges = torch.tensor(BORDERS, dtype=dtype)
        y = torch.stack([edges[:-1], edges[1:] - torch.finfo(dtype).eps * edges[1:].abs().clamp(min=1e-9)])
        with bar(BORDERS, dtype, y=y) as case:
            check_tensor(case, "head.bucket(y)", [[0, 1, 2, 3]] * 2, torch.int64, EXACT)


def test_BarHead_puts_targets_out_of_range_in_the_end_buckets() -> None:
    """A target below the first border is in bucket 0, one from the last on in `K - 1`; none is dropped."""
    y = torch.tensor([-math.inf, -1e9, -2.5, 4.0, 4.5, 1e9, math.inf])
    logits = Rows((7,), 4).values(0, 4)
    with bar(BORDERS, logits=logits, y=y) as case:
        case.close("head.bucket(y)", [0, 0, 0, 3, 3, 3, 3])
        check_loss(case, BORDERS, logits, y)


@for_all(rows(), *ROWS, share=0.4)
def test_BarHead_loss_is_minus_the_log_of_the_targets_mass(batch: Rows) -> None:
    """`loss` is the mean of `-log` of the mass in the target's bucket, however far apart the logits are."""
    for scale in (1, 1e4):
        borders, logits, y = uneven(batch), scale * batch.values(0, batch.width), batch.values(1)
        with bar(borders, batch.dtype, logits=logits, y=y) as case:
            case.close("head.bucket(y)", oracle.bucket(borders, y))
            check_loss(case, borders, logits, y)


def test_BarHead_refuses_bad_targets() -> None:
    """`bucket` and `loss` refuse a target of NaN, and `loss` a `y` that is not `[...]`."""
    y, spoilt = torch.ones(2, 3), torch.tensor([[1, 1, 1], [1, math.nan, 1]])
    with bar(BORDERS, logits=torch.ones(2, 3, 4), y=y, spoilt=spoilt) as case:
        case.refuses("head.bucket(spoilt)")
        for bad in ["spoilt", *misshapen("y")]:
            case.refuses(f"head.loss(logits, {bad})")


@for_all(rows(), *ROWS, share=0.4)
def test_BarHead_mean_weights_the_midpoints(batch: Rows) -> None:
    """`mean` is the sum of each mass times its bucket's midpoint."""
    for scale in (1, 1e4):
        borders, logits = uneven(batch), scale * batch.values(0, batch.width)
        with bar(borders, batch.dtype, logits=logits) as case:
            check_mean(case, borders, logits)


def test_BarHead_loss_and_mean_carry_gradients() -> None:
    """The loss and the mean carry gradients back to the logits."""
    batch = Rows((2, 3), 4, F64)
    logits, y = batch.values(0, 4), batch.values(1)
    with bar(BORDERS, F64, logits=logits, y=y) as case:
        values, buckets = {"logits": logits}, oracle.bucket(BORDERS, y)
        check_gradients(
            case, "head.loss(logits, y)", values, lambda v: oracle.class_nll(v["logits"], buckets)
        )
        check_gradients(case, "head.mean(logits)", values, lambda v: oracle.bar_mean(BORDERS, v["logits"]))


@for_all(rows(), *ROWS, share=0.6)
def test_BarHead_quantiles_invert_the_cdf(batch: Rows) -> None:
    """For each level, in the order given, the value at which the piecewise linear CDF reaches it."""
    borders, logits = uneven(batch), batch.values(0, batch.width)
    with bar(borders, batch.dtype, logits=logits) as case:
        check_quantiles(case, borders, logits, LEVELS[: batch.width - 1])


def test_BarHead_quantiles_reach_into_the_tails() -> None:
    """Any level strictly between 0 and 1 has its quantile, in a bucket with however little mass."""
    logits = Rows((60,), 4).values(0, 4)  # some of these masses add up to less than 1
    with bar(BORDERS, logits=logits) as case:
        check_quantiles(case, BORDERS, logits, [1e-9, 1 - 6e-8])
    logits = torch.tensor([[1e-10, 0.5, 0.25, 0.25]], dtype=F64).log()
    with bar(BORDERS, F64, logits=logits) as case:
        case.close("head.quantiles(logits, [5e-11])", [[-1.25]], Tolerance(atol=0.02))


def test_BarHead_takes_minus_infinity_as_an_empty_bucket() -> None:
    """A logit of -∞ is an empty bucket, and a quantile is the least value whose CDF reaches its level."""
    for dtype in DTYPES:
        logits = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0]], dtype=dtype).log()
        with bar(BORDERS, dtype, logits=logits) as case:
            wanted = [[-1.25, -0.5, 2.5], [-0.375, -0.25, -0.125]]
            case.close("head.quantiles(logits, [0.25, 0.5, 0.75])", wanted, rounding(dtype, 4, 4))
            case.close("head.mean(logits)", [0.625, -0.25], rounding(dtype, 4, 4))


def test_BarHead_quantiles_refuses_bad_levels() -> None:
    """Refuses no levels, and a level that is not strictly between 0 and 1."""
    with bar(BORDERS, logits=torch.ones(1, 4)) as case:
        for levels in BAD_LEVELS:
            case.refuses(f"head.quantiles(logits, {levels})")
