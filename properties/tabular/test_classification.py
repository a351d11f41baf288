"""`LinearClassificationHead`, `class_nll` and `fit_temperature`."""

import torch
from hypothesis import strategies as st
from torch import Tensor

import tabular
from headcheck.oracles import tabular as oracle
from headcheck.oracles.arrays import linear
from headcheck.properties.case import Case, for_all
from headcheck.properties.tabular.inputs import (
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
from headcheck.properties.tolerances import largest, rounding, through_layers

HeldOut = list[tuple[Tensor, Tensor]]
LOSS = (
    "def loss(T):\n"
    "    rows = [(z.detach().double().flatten(0, -2) / T, y.flatten()) for z, y in held_out]\n"
    "    return torch.cat([torch.nn.functional.cross_entropy(*row, reduction='none') for row in rows]).mean()"
)
BAD_LABELS = [
    *misshapen("labels"),
    *(f"torch.tensor([[0, 1, 2], [3, {label}, 0]])" for label in (-1, -100, 4)),
]
SCORED = {"logits": Rows((2, 3), 4).values(0, 4), "labels": Rows((2, 3), 4).labels()}


@for_all(rows(), *ROWS, Rows((1, 2), 160), share=0.4)
def test_LinearClassificationHead_gives_the_first_outputs(batch: Rows) -> None:
    """`forward` gives the first `n_classes` outputs of `classifier`, as logits `[..., C]`."""
    h = batch.values(0, 3)
    with Case(tabular, h=h) as case:
        weights = build(case, "LinearClassificationHead(3)", batch.dtype)
        logits = linear(h, weights["classifier.weight"], weights["classifier.bias"])[..., : batch.width]
        check_tensor(case, f"head(h, {batch.width})", logits, batch.dtype, through_layers(batch.dtype))


def test_LinearClassificationHead_carries_gradients() -> None:
    """The logits carry gradients back to the hidden states and the parameters."""
    h = Rows((2, 2), 3, F64).values(0, 3)
    with Case(tabular, h=h) as case:
        values = {"h": h} | build(case, "LinearClassificationHead(3)", F64)
        check_gradients(
            case,
            "head(h, 4)",
            values,
            lambda v: linear(v["h"], v["classifier.weight"], v["classifier.bias"])[..., :4],
        )


def test_LinearClassificationHead_refuses_bad_class_counts() -> None:
    """Refuses `n_classes` outside 2 to `MAX_CLASSES`."""
    with Case(tabular, h=torch.ones(1, 1, 3)) as case:
        for n_classes in (1, 0, -1, 161):
            case.refuses(f"tabular.LinearClassificationHead(3)(h, {n_classes})")


@for_all(rows(), *ROWS, share=0.6)
def test_class_nll_is_the_mean_cross_entropy(batch: Rows) -> None:
    """The mean of `-log softmax(logits)[label]`, finite however far apart the logits are."""
    for scale in (1, 1e4):
        logits, labels = scale * batch.values(0, batch.width), batch.labels()
        with Case(tabular, logits=logits, labels=labels) as case:
            tolerance = rounding(batch.dtype, logits.numel(), largest(logits))
            loss = oracle.class_nll(logits, labels)
            check_tensor(case, "tabular.class_nll(logits, labels)", loss, batch.dtype, tolerance)
            case.unchanged("logits", "labels")


def test_class_nll_carries_gradients() -> None:
    """The loss carries gradients back to the logits."""
    logits, labels = SCORED["logits"].double(), SCORED["labels"]
    with Case(tabular, logits=logits, labels=labels) as case:
        source = "tabular.class_nll(logits, labels)"
        check_gradients(case, source, {"logits": logits}, lambda v: oracle.class_nll(v["logits"], labels))


def test_class_nll_refuses_bad_labels() -> None:
    """Refuses labels that are not `[...]`, and any label outside 0 to `C - 1`, -100 included."""
    with Case(tabular, **SCORED) as case:
        for labels in BAD_LABELS:
            case.refuses(f"tabular.class_nll(logits, {labels})")


def task(lead: float, right: int, wrong: int, n_classes: int = 2) -> tuple[Tensor, Tensor]:
    """Queries that all put class 0 ahead by `lead`."""
    logits = torch.tensor([[[lead] + [0.0] * (n_classes - 1)] * (right + wrong)])
    return logits, torch.tensor([[0] * right + [1] * wrong])


def informed(batch: Rows) -> tuple[Tensor, Tensor]:
    """Noisy logits that lean to the label, so that the best temperature is seldom at an end."""
    labels = batch.labels()
    return 2 * batch.values(0, batch.width).to(F32) + torch.eye(batch.width)[labels], labels


@for_all(
    st.lists(rows().map(informed), min_size=1, max_size=3),
    [task(2, 3, 1)],
    [task(0.1, 3, 1)],  # near the lowest temperature
    [task(19, 3, 1)],  # near the highest
    [task(0.1, 2, 0)],  # the loss falls all the way to either end
    [task(5, 0, 2)],
    [task(0, 1, 1)],  # any temperature will do
    [task(1e3, 1, 0), task(2, 3, 1)],
    [task(3, 1, 1, 4), task(2, 8, 1), task(1, 1, 0, 3)],  # not a mean of the tasks' means
    [
        (2 * Rows((2, 5), 3, F64).values(0, 3) - 7, Rows((2, 5), 3).labels()),
        (torch.eye(3, dtype=F64), torch.arange(3)),
    ],
    share=0.2,
)
def test_fit_temperature_minimises_the_held_out_loss(held_out: HeldOut) -> None:
    """`T` is in `TEMPERATURES`, and brings the mean loss over all queries within 1e-4 of its least."""
    best = oracle.best_temperature(held_out)
    with Case(tabular, held_out=held_out) as case:
        case.run("T = tabular.fit_temperature(held_out)", LOSS)
        case.holds("isinstance(T, float)", "a Python float")
        case.holds("0.04999999 <= T <= 20.00001", "a temperature from 0.05 to 20")
        least = oracle.tempered_nll(held_out, best)
        case.holds(f"loss(T) <= {least!r} + 1e-4", f"a temperature as good as {best:.4f}")


def test_fit_temperature_leaves_its_input_alone() -> None:
    """The logits may require grad, and are given no gradient; no call changes the tensors it is given."""
    for logits in SCORED["logits"], SCORED["logits"].double():
        with Case(tabular, logits=logits, labels=SCORED["labels"]) as case:
            case.run("tabular.fit_temperature([(logits, labels)])")
            case.run(
                "tabular.fit_temperature([(logits.requires_grad_().square(), labels), (logits, labels)])"
            )
            case.holds("logits.grad is None and logits.requires_grad", "the logits are given no gradient")
            case.unchanged("logits", "labels")


def test_fit_temperature_refuses_no_tasks_and_bad_labels() -> None:
    """Refuses an empty list, and what `class_nll` refuses."""
    with Case(tabular, **SCORED) as case:
        case.refuses("tabular.fit_temperature([])")
        for labels in BAD_LABELS:
            case.refuses(f"tabular.fit_temperature([(logits, labels), (logits, {labels})])")
