"""`step_zero`."""

import math
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

import surgery
from headcheck.oracles import surgery as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.strategies import DTYPES, as_array, forms, normal, seeds
from headcheck.properties.tolerances import largest, rounding

VERDICTS = "[bool(report[key]) for key in ('loss_ok', 'accuracy_ok', 'passed')]"
Scored = tuple[torch.Tensor, Any]


def scored(n: int, n_classes: int, scale: float, dtype: torch.dtype, seed: int) -> Scored:
    labels = np.random.default_rng(seed).integers(n_classes, size=n)
    return torch.tensor(normal(seed, n, n_classes) * scale, dtype=dtype), labels


@for_all(
    st.builds(
        scored,
        st.integers(1, 9),
        st.integers(2, 5),
        st.sampled_from([0, 0.02, 3]),
        st.sampled_from(DTYPES),
        seeds(),
    ),
    (torch.zeros(1, 2), [0]),
    # Ties; labels that are unbalanced; a class that is never a label, and one that is never predicted.
    *((torch.tensor([[0, 1, 1, 0], [2, 2, 0, 0], [0, 0, 0, 3.0]]), labels) for labels in forms([1, 0, 1])),
    *(scored(7, 3, 1.0, dtype, 1) for dtype in DTYPES),
    scored(5, 2, 1e4, torch.float64, 2),
)
def test_step_zero_figures(batch: Scored) -> None:
    """`step_zero` gives the mean cross-entropy, `ln C`, the accuracy and its chance level, in float64."""
    logits, labels = batch
    with Case(surgery, logits=logits, labels=labels) as case:
        case.run("report = surgery.step_zero(logits.requires_grad_(), labels)")
        for key, expected in oracle.step_zero(as_array(logits), labels).items():
            case.holds(f"isinstance(report[{key!r}], float)", f"{key} is a Python float")
            case.close(
                f"report[{key!r}]", expected, rounding(torch.float64, sum(logits.shape), largest(logits))
            )
        for key in ("loss_ok", "accuracy_ok", "passed"):
            case.holds(f"isinstance(report[{key!r}], bool)", f"{key} is a Python bool")
        case.unchanged("logits", "labels")


def test_step_zero_judges_the_loss() -> None:
    """`loss_ok` says that the loss is within `tolerance`, 0.1 by default, of `ln C`, on either side."""
    for n_classes in (2, 5):
        for option, bound in [("", 0.1), (", 0.01", 0.01), (", tolerance=0.5", 0.5)]:
            for share in (-1.01, -0.99, 0, 0.99, 1.01):
                # The logit that gives class 0 a loss of ln C + share * bound, when the others' are 0.
                logit = math.log((n_classes - 1) / (n_classes * math.exp(share * bound) - 1))
                with Case(surgery, logits=torch.tensor([[logit] + [0.0] * (n_classes - 1)])) as case:
                    case.run(f"report = surgery.step_zero(logits, [0]{option})")
                    case.equal(VERDICTS, [abs(share) < 1, True, abs(share) < 1])


def test_step_zero_fails_on_logits_that_are_not_finite() -> None:
    """A loss of NaN or infinity is not within the tolerance."""
    for value in (math.nan, math.inf, -math.inf):
        with Case(surgery, logits=torch.tensor([[0.0, 0.0], [value, 0.0]])) as case:
            case.run("report = surgery.step_zero(logits, [1, 0])")
            case.equal("[bool(report['loss_ok']), bool(report['passed'])]", [False, False])


def test_step_zero_judges_the_accuracy() -> None:
    """`accuracy_ok` says that the accuracy is at most `chance + 0.2 + 1 / sqrt(n)`; `passed` needs both."""
    # With balanced labels the bound is 0.5 + 0.2 + 1 / sqrt(n): 35.9 of 42 rows, and 301.4 of 402.
    for n, right, ok in [(42, 0, True), (42, 35, True), (42, 36, False), (402, 301, True), (402, 302, False)]:
        with Case(surgery, n=n, right=right) as case:
            case.run(
                "labels = torch.arange(n) % 2",
                "guesses = torch.cat([labels[:right], 1 - labels[right:]])",
                "report = surgery.step_zero(0.01 * torch.eye(2)[guesses], labels)",
            )
            case.equal(VERDICTS, [True, ok, ok])


def test_step_zero_allows_for_unbalanced_labels() -> None:
    """Chance comes from the shares of predictions and labels, whatever their balance and `C`."""
    with Case(surgery) as case:
        case.run("report = surgery.step_zero(torch.zeros(100, 2), [0] * 95 + [1] * 5)")
        case.equal(VERDICTS, [True, True, True])
        # Chance is 0.58 in the first and 0.25 in the second, so the bounds are 0.83 and 0.5.
        for labels, guesses in [
            ("[0] * 280 + [1] * 120", "[1] * 20 + [0] * 260 + [1] * 100 + [0] * 20"),
            ("[0, 1, 2, 3] * 100", "[0, 1, 2, 3] * 55 + [1, 2, 3, 0] * 45"),
        ]:
            case.run(f"logits = 0.01 * torch.nn.functional.one_hot(torch.tensor({guesses}))")
            case.run(f"report = surgery.step_zero(logits, {labels})")
            case.equal(VERDICTS, [True, False, False])


def test_step_zero_refusals() -> None:
    """`step_zero` refuses no rows, labels that are not `[n]`, and a label outside 0 to `C - 1`."""
    with Case(surgery) as case:
        case.refuses("surgery.step_zero(torch.zeros(0, 3), [])")
        for labels in ([0], [0, 1, 2], [[0], [1]], [0, 3], [4, 0], [-1, 0], [0, -100]):
            case.refuses(f"surgery.step_zero(torch.zeros(2, 3), {labels})")
