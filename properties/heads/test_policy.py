"""`head_probs`, `fit_linear_head` and `head_metrics`."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.strategies import (
    LENGTHS,
    PolicyBatch,
    as_array,
    forms,
    linear_head,
    normal,
    policy_batches,
    threshold_batches,
)
from headcheck.properties.tolerances import NEWTON, POLICY

WORKED = linear_head([[0, 0], [1, 2]], [0, -1])
THREE = linear_head(normal(1, 3, 2) * 2, normal(2, 3), threshold=0.3)
MANY = linear_head(normal(4, 12, 9), normal(5, 12), threshold=0.04)
ROWS = normal(3, 12, 2) * 3
LABELS = np.array([1, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 1])
SCALED = oracle.unit_rows(ROWS) * np.resize(LENGTHS, 12)[:, None]
AT_THRESHOLD = ("accuracy", "precision", "recall")
METRICS = (*AT_THRESHOLD, "auc", "ece")


def each_form(rows: Any) -> list[Any]:
    """The embeddings in every container, and in narrower dtypes, which change their values a little."""
    narrow = [rows.astype(np.float32), torch.tensor(rows, dtype=torch.float32), rows.astype(np.float16)]
    return [*forms(rows), *narrow, *forms((rows * 10).astype(np.int64))[:2]]


def as_lists(head: dict[str, Any]) -> dict[str, Any]:
    return head | {"W": head["W"].tolist(), "b": head["b"].tolist()}


def check_probs(head: dict[str, Any], rows: Any) -> None:
    with Case(heads, head=head, embeddings=rows) as case:
        case.close("heads.head_probs(head, embeddings)", oracle.head_probs(head, as_array(rows)), POLICY)


def check_fit(rows: Any, labels: Any, l2: float, iters: int | None = None) -> None:
    expected = oracle.fit_linear_head(as_array(rows), as_array(labels), ["ok", "bad"], l2, iters or 50)
    with Case(heads, embeddings=rows, labels=labels) as case:
        options = f", iters={iters}" if iters else ""
        case.run(f"head = heads.fit_linear_head(embeddings, labels, ['ok', 'bad'], {l2}{options})")
        case.close("head['W']", expected["W"], NEWTON)
        case.close("head['b']", expected["b"], NEWTON)
        case.close("[*head['W'][0], head['b'][0]]", np.zeros(expected["dim"] + 1))


def check_metrics(head: dict[str, Any], rows: Any, labels: Any, names: tuple[str, ...] = METRICS) -> None:
    expected = oracle.head_metrics(head, as_array(rows), as_array(labels))
    with Case(heads, head=head, embeddings=rows, labels=labels) as case:
        case.run("metrics = heads.head_metrics(head, embeddings, labels)")
        case.equal("sorted(metrics)", sorted(METRICS))
        for name in names:
            case.close(f"metrics[{name!r}]", expected[name], POLICY)


def test_head_probs_worked_example() -> None:
    """`p = softmax(W u + b)`, where `u = e / ‖e‖`."""
    p = 1 / (1 + math.exp(-1.2))
    with Case(heads, head=WORKED) as case:
        for e in ([3.0, 4.0], [0.03, 0.04], [300.0, 400.0]):
            case.close(f"heads.head_probs(head, np.array([{e}]))", [[1 - p, p]], POLICY)


@for_all(
    policy_batches(lengths=[1.0, 3.0, 0.2]),
    PolicyBatch(linear_head([[0.3], [-1.1]], [0.2, 0.7]), np.array([[2.0], [-0.5]]), LABELS[:2]),
    PolicyBatch(linear_head(normal(0, 2, 2), normal(1, 2)), ROWS[:2], LABELS[:2]),
    PolicyBatch(THREE, ROWS[:3], LABELS[:3]),
    PolicyBatch(MANY, normal(6, 2, 9), LABELS[:2]),
)
def test_head_probs_is_the_softmax_over_unit_embeddings(batch: PolicyBatch) -> None:
    """`p = softmax(W u + b)` in float64, where `u = e / ‖e‖`, for any `C ≥ 2`."""
    check_probs(batch.head, batch.embeddings)


def test_head_probs_of_a_zero_embedding() -> None:
    """A zero `e` stays zero."""
    for head, rows in product(
        [WORKED, THREE], [[[0.0, 0.0]], [[3.0, 4.0], [0.0, -0.0], [0.0, -2.0], [1.0, -1.0]]]
    ):
        check_probs(head, np.array(rows))


@for_all(
    policy_batches(),
    *(PolicyBatch(WORKED, np.array([[0.6, 0.8], [-1.0, 0.0]]) * length, LABELS[:2]) for length in LENGTHS),
    PolicyBatch(THREE, np.array([[-1e300, 1e-300], [1e-300, 0.0], [-6e299, -8e299]]), LABELS[:3]),
    PolicyBatch(THREE, np.array([[0.6, 0.8]]) * [[1 + 1e-7], [1 - 1e-10]], LABELS[:2]),
    PolicyBatch(THREE, SCALED, LABELS),
)
def test_head_probs_depends_on_the_direction_alone(batch: PolicyBatch) -> None:
    """`u` depends on the direction of `e` alone, however tiny or huge `e` is: from 1e-300 to 1e300."""
    check_probs(batch.head, batch.embeddings)


def test_head_probs_of_large_logits() -> None:
    """Large logits do not overflow."""
    rows = np.array([[1.0], [-1.0], [0.0]])
    for size in (30.0, 800.0, 1e4):
        check_probs(linear_head([[0.0], [size]], [0, 0]), rows)
        check_probs(linear_head([[size], [size], [size]], [0, 1, -2]), rows)
        check_probs(linear_head([[0], [1]], [-size, -size]), rows)
    check_probs(linear_head([[0.0], [1e300], [-1e300]], [0, 0, 0]), rows)


def check_golden(extreme: bool) -> None:
    golden = oracle.load_golden()
    for row, expected in zip(golden.embeddings, golden.probs, strict=True):
        if extreme == bool(row.any() and not 0.1 < np.abs(row).max() < 100):
            with Case(heads, head=golden.head, embeddings=row[None]) as case:
                case.close("heads.head_probs(head, embeddings)", [expected], POLICY)


def test_head_probs_matches_the_golden_file() -> None:
    """`p = softmax(W u + b)`: the golden head gives the golden probabilities."""
    check_golden(extreme=False)


def test_head_probs_matches_the_golden_file_at_any_length() -> None:
    """`u` depends on the direction of `e` alone, however tiny or huge `e` is: from 1e-300 to 1e300."""
    check_golden(extreme=True)


def test_head_probs_takes_every_form() -> None:
    """The result is float64; embeddings may be tensors, arrays or lists, and `W` and `b` may be lists."""
    narrow = THREE | {"W": THREE["W"].astype(np.float32), "b": THREE["b"].astype(np.float32)}
    whole = WORKED | {"W": [[0, 0], [1, 2]], "b": [0, -1]}
    for head, rows in product([THREE, as_lists(THREE), narrow, whole], each_form(ROWS[:2])):
        check_probs(head, rows)
        with Case(heads, head=head, embeddings=rows) as case:
            case.equal("str(np.asarray(heads.head_probs(head, embeddings)).dtype)", "float64")


def test_head_probs_refuses_another_dimension() -> None:
    """`head_probs` refuses another dimension."""
    single = linear_head([[0], [1]], [0, 0])
    for head, shape in [
        *product([WORKED, THREE], [(1, 3), (1, 1), (2, 1), (2, 3), (1, 4)]),
        (single, (1, 2)),
    ]:
        with Case(heads, head=head) as case:
            case.refuses(f"heads.head_probs(head, np.ones({shape}))")
            case.refuses(f"heads.head_probs(head, np.zeros({shape}))")


def test_head_probs_refuses_non_finite_embeddings() -> None:
    """`head_probs` refuses non-finite embeddings."""
    for value in (math.nan, math.inf, -math.inf):
        for rows in ([[value, 1.0]], [[1.0, 2.0], [1.0, value]], [[value, value], [1.0, 2.0]]):
            with Case(heads, head=WORKED, embeddings=np.array(rows)) as case:
                case.refuses("heads.head_probs(head, embeddings)")


@for_all(
    st.tuples(policy_batches(lengths=[1.0, 3.0, 0.2]), st.sampled_from([1.0, 0.1, 10.0])),
    (PolicyBatch(WORKED, ROWS[:3], LABELS[:3]), 1.0),
    (PolicyBatch(WORKED, ROWS, LABELS), 0.3),
    (PolicyBatch(WORKED, ROWS, LABELS), 0.0),
    (PolicyBatch(WORKED, ROWS * (np.arange(12) != 1)[:, None], LABELS), 0.5),  # a zero row
    (PolicyBatch(WORKED, ROWS[:, :1], LABELS), 2.0),
    (PolicyBatch(WORKED, ROWS[:4], (ROWS[:4, 0] > 0).astype(np.int64)), 1e-5),  # many steps to converge
    share=0.6,
)
def test_fit_linear_head_is_the_logistic_fit_on_unit_rows(drawn: tuple[PolicyBatch, float]) -> None:
    """`W = [0; w]` and `b = [0, c]` from `logistic_regression_fit(unit rows, labels, l2, iters)`."""
    batch, l2 = drawn
    check_fit(batch.embeddings, batch.labels, l2)


@for_all(policy_batches(), PolicyBatch(WORKED, SCALED, LABELS), share=0.4)
def test_fit_linear_head_depends_on_directions_alone(batch: PolicyBatch) -> None:
    """`u` depends on the direction of `e` alone, however tiny or huge `e` is: from 1e-300 to 1e300."""
    check_fit(batch.embeddings, batch.labels, 0.5)


def test_fit_linear_head_passes_on_iters() -> None:
    """The weights are those of `logistic_regression_fit(unit rows, labels, l2, iters)`."""
    for iters in (1, 2, 3):
        check_fit(ROWS, (ROWS[:, 0] > 1).astype(np.int64), 0.01, iters)


def test_fit_linear_head_takes_every_form() -> None:
    """Embeddings and labels may be tensors, NumPy arrays or lists."""
    for rows, labels in zip(each_form(ROWS), forms(LABELS) * 2, strict=False):
        check_fit(rows, labels, 0.5)


def test_fit_linear_head_records_its_settings() -> None:
    """The head is `{"dim", "classes", "W" [2, dim], "b" [2], "threshold", "l2"}`."""
    for threshold, classes in zip([None, 0.0, 1.0, 1 / 3], [["ok", "bad"], ("a", "b")] * 2, strict=True):
        with Case(heads, embeddings=normal(0, 4, 3), labels=LABELS[:4], classes=classes) as case:
            options = "" if threshold is None else f", threshold={threshold}"
            case.run(f"head = heads.fit_linear_head(embeddings, labels, classes, 0.7{options})")
            case.equal("sorted(head)", ["W", "b", "classes", "dim", "l2", "threshold"])
            case.equal("head['dim'], list(head['classes']), head['l2']", (3, list(classes), 0.7))
            case.close("head['threshold']", 0.5 if threshold is None else threshold)
            if threshold is not None:
                case.agree(
                    "head['b']", "heads.fit_linear_head(embeddings, labels, classes, 0.7)['b']", NEWTON
                )


def test_fit_linear_head_refuses_other_than_two_classes() -> None:
    """`fit_linear_head` refuses other than two classes."""
    with Case(heads, embeddings=ROWS[:3], labels=LABELS[:3]) as case:
        call = "heads.fit_linear_head(embeddings, labels, {}, 1.0)"
        for classes in ("abc", "a", "", "abcd"):
            case.refuses(call.format(list(classes)), valid=call.format(["a", "b"]))


def test_fit_linear_head_refuses_a_threshold_outside_0_and_1() -> None:
    """`fit_linear_head` refuses a threshold outside [0, 1]."""
    for threshold in (1.5, -0.5, 1 + 1e-12, -1e-12, 50.0, math.inf, math.nan):
        with Case(heads, embeddings=ROWS[:3], labels=LABELS[:3], threshold=threshold) as case:
            case.refuses("heads.fit_linear_head(embeddings, labels, ['ok', 'bad'], 1.0, threshold=threshold)")


# Embeddings of one dimension have only two directions, and their scores would tie up to rounding.
@for_all(
    policy_batches([1.0, 0.0, 3.0, 0.2], min_dim=2),
    PolicyBatch(
        WORKED | {"threshold": 0.7}, np.array([[1.0, 1.0], [1.0, 0.1], [-1.0, 0.0]]), np.array([1, 1, 0])
    ),
    PolicyBatch(WORKED | {"threshold": 0.2}, ROWS, LABELS),
    PolicyBatch(THREE, ROWS, LABELS),
    PolicyBatch(MANY, normal(6, 12, 9), LABELS),
    PolicyBatch(
        linear_head([[0.0, 0.0], [1.0, 1 + 1e-8]], [0, 0]), np.eye(2), np.array([0, 1])
    ),  # nearly tied
    PolicyBatch(THREE | {"threshold": 0.05}, ROWS, 1 - LABELS),
    PolicyBatch(linear_head(WORKED["W"] * 2, [0, 0.1]), normal(5, 60, 2), np.resize(LABELS, 60)),
)
def test_head_metrics_are_of_the_last_class_at_the_threshold(batch: PolicyBatch) -> None:
    """`p` is the last class's probability, flagged at the threshold; `auc` and `ece` are those of `p`."""
    p = oracle.head_probs(batch.head, batch.embeddings)[:, -1]
    # Rounding decides the order of scores that tie, and the side of one on a bin's edge or on the threshold.
    # The tests below make those cases exact.
    if np.diff(np.sort(p[batch.embeddings.any(axis=1)])).min(initial=1.0) < 2 * POLICY.atol:
        return
    edges = np.append(np.arange(1, 15) / 15, [0.5, batch.head["threshold"]])
    check_metrics(*batch, ("auc",) if np.abs(p[:, None] - edges).min() < POLICY.atol else METRICS)


def test_head_metrics_depends_on_directions_alone() -> None:
    """`u` depends on the direction of `e` alone, however tiny or huge `e` is: from 1e-300 to 1e300."""
    check_metrics(THREE | {"threshold": 0.05}, SCALED, 1 - LABELS)


def exact(threshold: float, axes: list[int], labels: list[int]) -> PolicyBatch:
    """Axis 0 scores exactly 0.5, axis 1 exactly 1 and axis 2 exactly 0."""
    head = linear_head([[0, 0, 0], [0, 1000, -1000]], [0, 0], threshold)
    return PolicyBatch(head, np.eye(3)[axes], np.array(labels))


@for_all(
    threshold_batches(),
    exact(0.5, [0, 2], [1, 0]),
    exact(0.5, [0, 0, 0, 1, 2], [1, 1, 0, 0, 1]),
    exact(1.0, [1, 0], [1, 0]),
    exact(0.0, [2, 0], [1, 0]),
    exact(0.5 + 1e-14, [0, 1], [0, 1]),
    share=0.4,
)
def test_head_metrics_flags_a_score_at_the_threshold(batch: PolicyBatch) -> None:
    """A row is flagged when `p ≥ threshold`."""
    check_metrics(*batch, (*AT_THRESHOLD, "auc"))


def test_head_metrics_worked_example() -> None:
    """Accuracy, precision and recall are at the threshold, and `auc` counts a tie as half."""
    head = linear_head([[0.0] * 4, [2, 1, 0.2, -1]], [0, 0], threshold=0.7)
    with Case(heads, head=head, embeddings=np.eye(4)[[0, 1, 1, 2, 3]], labels=[1, 0, 1, 0, 1]) as case:
        case.run("metrics = heads.head_metrics(head, embeddings, labels)")
        values = "[metrics[name] for name in ('accuracy', 'precision', 'recall', 'auc')]"
        case.close(values, [3 / 5, 2 / 3, 2 / 3, 3.5 / 6], POLICY)


def test_head_metrics_undefined_precision_is_zero() -> None:
    """An undefined precision is 0.0."""
    check_metrics(WORKED | {"threshold": 0.99}, ROWS[:3], LABELS[:3])


def test_head_metrics_refuses_labels_of_one_class() -> None:
    """`auc` is the block's, so labels of one class alone are refused."""
    for label, threshold in product((0, 1), (0.0, 0.5, 1.0)):
        with Case(heads, head=WORKED | {"threshold": threshold}, embeddings=ROWS[:3]) as case:
            case.refuses(f"heads.head_metrics(head, embeddings, {[label] * 3})")


def test_head_metrics_takes_every_form() -> None:
    """Embeddings and labels may be tensors, NumPy arrays or lists, and `W` and `b` may be lists."""
    for rows, labels in zip(each_form(ROWS), forms(LABELS) * 2, strict=False):
        check_metrics(as_lists(THREE), rows, labels)


def test_head_probs_fit_linear_head_and_head_metrics_leave_their_inputs_alone() -> None:
    """No function changes the arrays it is given."""
    calls = [
        "heads.head_probs(head, embeddings)",
        "heads.fit_linear_head(embeddings, labels, classes, 1.0)",
        "heads.head_metrics(head, embeddings, labels)",
    ]
    given = zip(forms(ROWS[:4]), forms(LABELS[:4])[:2] + forms(LABELS[:4])[3:4], strict=True)
    for (rows, labels), call, head in product(given, calls, [THREE, as_lists(THREE)]):
        with Case(heads, head=head, embeddings=rows, labels=labels, classes=["ok", "bad"]) as case:
            case.run(call)
            case.unchanged("head", "embeddings", "labels", "classes")
