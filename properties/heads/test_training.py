"""`train_classifier` and `predict`."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties import learning
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import FIXED, MIXED, POOLS, RIGHT, build, labelled
from headcheck.properties.strategies import (
    LabelledBatch,
    as_array,
    batch_splits,
    forms,
    hidden_batch,
    labelled_batches,
    mask_forms,
    seeds,
)
from headcheck.properties.tolerances import ADAMW

ROWS = labelled(MIXED, [2, 0, 1, 2, 1])
ALL_IDS = forms(np.arange(20).reshape(5, 4)) * 2
PARAMETERS = ("backbone.states", "classifier.weight", "classifier.bias")
# The second and third leave the head's own flag at odds with its parts'.
MODES = ["clf.eval()", "clf.train().backbone.eval()", "clf.eval().backbone.train()", "clf.train()"]
IN_TRAINING = "[name for name, module in clf.named_modules() if module.training]"


class Run(NamedTuple):
    batch: LabelledBatch = ROWS
    steps: int = 3
    batch_size: int = 4
    lr: float = 0.1
    weight_decay: float | None = None  # None leaves the argument out
    seed: int = 0
    how: str = "mean"
    frozen: tuple[str, ...] = ()

    def call(self, rng: str = "", ids: str = "ids") -> str:
        decay = "" if self.weight_decay is None else f", weight_decay={self.weight_decay}"
        options = f"{self.steps}, {self.batch_size}, {self.lr}, {rng or f'heads.PCG32({self.seed})'}"
        return f"heads.train_classifier(clf, {ids}, labels, {options}, mask{decay})"


def start(case: Case, run: Run, options: str = "") -> None:
    options = f", {run.batch.n_classes}, {run.how!r}{options}"
    case.run(*build("SequenceClassifier", run.batch.h, options, "FixedEncoder(h, trainable=True)"))
    case.run(*(f"clf.{name}.requires_grad_(False)" for name in run.frozen))


def replay(run: Run, values: list[Any]) -> tuple[list[float], list[Any]]:
    """The oracle's losses and final `PARAMETERS`, from their initial values."""
    h, mask, labels, _ = run.batch
    losses: list[float] = []
    history: list[list[Any]] = [[], [], []]
    for rows in oracle.batch_rows(oracle.PCG32(run.seed), len(labels), run.steps, run.batch_size):
        states, weight, bias = values[0].reshape(h.shape), values[1], values[2]
        pooled = oracle.pool(states[rows], mask[rows], run.how)
        logits = oracle.linear(pooled, weight, bias)
        losses.append(oracle.cross_entropy(logits, labels[rows]))
        upstream = oracle.cross_entropy_grad(logits, labels[rows])
        to_states = np.zeros_like(states)
        np.add.at(to_states, rows, oracle.pool_grad(states[rows], mask[rows], run.how, upstream @ weight))
        grads = to_states.reshape(values[0].shape), upstream.T @ pooled, upstream.sum(axis=0)
        for k, name in enumerate(PARAMETERS):
            if name not in run.frozen:
                history[k].append(grads[k])
                values[k] = oracle.adamw_step(values[k], history[k], run.lr, run.weight_decay or 0.0)
    return losses, values


def check_run(case: Case, run: Run, call: str = "") -> None:
    losses, values = replay(run, [case.value(f"as_array(clf.{name})") for name in PARAMETERS])
    case.run(f"losses = {call or run.call()}")
    case.close("losses", losses, ADAMW)
    for name, expected in zip(PARAMETERS, values, strict=True):
        case.close(f"clf.{name}", expected, ADAMW)


def check_training(run: Run) -> None:
    with Case(heads, **run.batch._asdict()) as case:
        start(case, run)
        check_run(case, run)


@for_all(
    st.builds(
        Run,
        labelled_batches(dtypes=[torch.float64], tensors=False),
        st.integers(1, 4),
        st.integers(1, 6),
        st.sampled_from([0.1, 0.003]),
        st.sampled_from([None, 0.0, 0.2]),
        seeds(),
        st.sampled_from(POOLS),
        st.just(()),
    ),
    Run(labelled([[1]], [1], 2), steps=1, batch_size=1),
    Run(labelled([[1], [1]], [1, 0], 2), steps=3, batch_size=1),
    Run(weight_decay=0.3),
    Run(batch_size=7, lr=0.003, weight_decay=0.0, how="last", seed=5),
    Run(ROWS._replace(h=ROWS.h * 1e-8), how="cls"),  # gradients of the size of eps
    Run(ROWS._replace(h=ROWS.h * 300), lr=1e-3),  # gradients that clipping would change
    share=0.4,
)
def test_train_classifier_is_adamw(run: Run) -> None:
    """Exactly `steps` updates of AdamW (betas 0.9 and 0.999, eps 1e-8, the given `lr` and `weight_decay`)."""
    check_training(run)


def test_train_classifier_never_stops_early() -> None:
    """`train_classifier` makes exactly `steps` updates, and returns each step's loss."""
    check_training(Run(labelled([[1], [1]], [1, 0], 2), steps=40, batch_size=2, lr=0.01))
    solved = labelled([[1]], [0], 2)
    for sign in (1, -1):  # with one of the two, the loss is zero from the start
        check_training(Run(solved._replace(h=solved.h * sign * 1e6), steps=12, lr=1e-3, weight_decay=0.1))


def test_train_classifier_updates_only_what_requires_grad() -> None:
    """The updates are over the parameters that require grad."""
    for name in PARAMETERS:
        run = Run(weight_decay=0.3, frozen=(name,))
        with Case(heads, **ROWS._asdict()) as case:
            start(case, run)
            case.run(f"clf.{name}.grad = torch.ones_like(clf.{name})")
            check_run(case, run)
            case.equal(f"clf.{name}.requires_grad", False)


def test_train_classifier_uses_each_steps_gradient_alone() -> None:
    """Each update uses that step's gradient alone."""
    with Case(heads, **ROWS._asdict()) as case:
        start(case, Run())
        case.run("for p in clf.parameters():\n    p.grad = torch.ones_like(p)")
        check_run(case, Run())
        check_run(case, Run(seed=1, lr=0.02))  # nor does anything carry over from an earlier call


@for_all(st.tuples(batch_splits(), seeds()), ((3, 2), 0), ((2, 5), 1), ((7, 7), 2), ((1, 2), 3), share=0.2)
def test_train_classifier_draws_each_row_by_rng_below(drawn: tuple[tuple[int, int], int]) -> None:
    """A batch is `batch_size` rows, each `rng.below(n)`, in order; an int `rng` is a seed for a `PCG32`."""
    (n, batch_size), seed = drawn
    advanced = oracle.PCG32(seed, 7)
    advanced.next_u32()
    for lines, rng in [
        ([f"rng = heads.PCG32({seed})"], oracle.PCG32(seed)),
        ([f"rng = {seed}"], oracle.PCG32(seed)),
        ([f"rng = heads.PCG32({seed}, 7)", "rng.next_u32()"], advanced),
    ]:
        with Case(heads) as case:
            case.run(
                *lines,
                f"clf = heads.SequenceClassifier(FixedEncoder(torch.ones({n}, 1, 2)), 2, 2, dropout=0.5)",
                f"heads.train_classifier(clf, clf.backbone.ids, [1] * {n}, 3, {batch_size}, 0.1, rng)",
            )
            rows = (
                "[row for call in clf.backbone.calls if call.grad_enabled for row in call.ids[:, 0].tolist()]"
            )
            case.equal(rows, [row for batch in oracle.batch_rows(rng, n, 3, batch_size) for row in batch])


def test_train_classifier_default_rng_is_fixed() -> None:
    """An `rng` of `None` is a fixed default."""
    with Case(heads, **ROWS._asdict()) as case:
        for name in ("first", "second"):
            start(case, Run())
            case.run(f"{name} = {Run().call('None')}", "torch.rand(3)")
        case.agree("second", "first", ADAMW)


def test_train_classifier_gives_each_row_its_mask() -> None:
    """A batch is `batch_size` rows with their masks, and a mask of `None` means all real."""
    for how in POOLS:
        check_training(Run(how=how, steps=2, batch_size=6))
        run = Run(ROWS._replace(mask=np.ones_like(ROWS.mask)), how=how, steps=2, batch_size=8)
        with Case(heads, h=ROWS.h, labels=ROWS.labels) as case:
            start(case, run)
            check_run(case, run, run.call().replace(", mask", ""))


def test_train_classifier_takes_every_form() -> None:
    """Ids, masks and labels may be tensors, NumPy arrays or lists, and are left unchanged."""
    run = Run(steps=1, batch_size=6)
    for tokens, mask, labels in zip(ALL_IDS, mask_forms(MIXED), forms(ROWS.labels) * 2, strict=True):
        with Case(heads, h=ROWS.h, tokens=tokens, mask=mask, labels=labels) as case:
            start(case, run)
            check_run(case, run, run.call(ids="tokens"))
            case.unchanged("tokens", "mask", "labels")


def test_train_classifier_runs_in_training_mode() -> None:
    """The updates are made in training mode, and `clf` is left in eval mode."""
    for mode in MODES:
        with Case(heads, **ROWS._asdict()) as case:
            start(case, Run(frozen=PARAMETERS[:1]))
            case.run(mode, Run().call())
            case.equal("{call.training for call in clf.backbone.calls if call.grad_enabled}", {True})
            case.equal(IN_TRAINING, [])


def test_train_classifier_applies_dropout_from_the_global_generator() -> None:
    """The updates are made in training mode, and dropout draws from torch's global generator."""
    run = Run(steps=2, batch_size=16)
    with Case(heads, **ROWS._asdict()) as case:
        for name, seed in [("first", 1), ("again", 1), ("other", 2)]:
            start(case, run, ", 0.5")
            case.run("clf.eval()", f"torch.manual_seed({seed})", f"{name} = {run.call()}")
        case.agree("again", "first", ADAMW)
        case.holds("other[0] != first[0]", "another global seed drops other features")


def test_train_classifier_returns_a_list_of_floats() -> None:
    """`train_classifier` returns each step's loss, as `list[float]`."""
    run = Run(labelled(RIGHT, [2, 0, 1], dtype=torch.float32))
    with Case(heads, **run.batch._asdict()) as case:
        start(case, run)
        case.run(f"losses = {run.call()}")
        case.holds("isinstance(losses, list)", "a list")
        case.equal("[isinstance(loss, float) for loss in losses]", [True] * run.steps)


def test_train_classifier_refuses_bad_counts() -> None:
    """Refuses `steps < 1`, `batch_size < 1`, and a label count other than the row count."""
    with Case(heads, **ROWS._asdict()) as case:
        start(case, Run())
        for count in (0, -1):
            case.refuses(Run(steps=count).call())
            case.refuses(Run(batch_size=count).call())
        for count, mask in product((4, 6, 1, 0), ("mask", "None")):
            case.refuses(
                f"heads.train_classifier(clf, ids, np.ones({count}, dtype=int), 1, 1, 0.1, 0, {mask})"
            )


def test_train_classifier_learns_sentiment() -> None:
    """150 steps teach a tiny BERT sentiment with negation and contrast, up to the reference's bar."""
    with Case(heads) as case:
        learning.train(case, learning.SEEDS[0])
        case.run(f"accuracy = {learning.ACCURACY}")
        case.close(f"min(accuracy, {learning.BAR})", learning.BAR)


def check_predictions(case: Case, h: torch.Tensor, mask: Any, call: str, how: str = "mean") -> None:
    """With an identity classifier, the class is the largest pooled feature."""
    d = h.shape[-1]
    case.run(
        *build("SequenceClassifier", h, f", {d}, {how!r}, dropout=0.9", FIXED),
        f"clf.classifier.load_state_dict({{'weight': torch.eye({d}), 'bias': torch.zeros({d})}})",
    )
    case.close(call, oracle.pool(as_array(h), mask, how).argmax(axis=1))


@for_all(st.tuples(batch_splits(), seeds()), ((1, 1), 0), ((3, 2), 0), ((6, 3), 1), ((7, 3), 2), ((5, 9), 3))
def test_predict_is_the_argmax_whatever_the_batch_size(drawn: tuple[tuple[int, int], int]) -> None:
    """`predict` gives the argmax of every row, whatever `batch_size` is."""
    (n, batch_size), seed = drawn
    h, mask = hidden_batch((MIXED * 2)[:n], torch.float64, d_model=3, seed=seed)
    h += torch.tensor([0.0, 1e-4, 2e-4])  # no two means of two-decimal values are then nearly tied
    h[torch.tensor(~mask)] *= 50
    with Case(heads, h=h, mask=mask) as case:
        check_predictions(case, h, mask, f"heads.predict(clf, ids, mask, {batch_size})")


def test_predict_covers_many_rows_and_classes() -> None:
    """`predict` gives the argmax of every row, whatever `batch_size` is."""
    with Case(heads) as case:
        case.run(
            "clf = heads.SequenceClassifier(FixedEncoder(torch.eye(300)[:, None]), 300, 300)",
            "clf.classifier.load_state_dict({'weight': torch.eye(300), 'bias': torch.full([300], -5.0)})",
        )
        for options in ("", ", batch_size=299", ", batch_size=1000"):
            case.close(f"heads.predict(clf, clf.backbone.ids.flip(0){options})", np.arange(300)[::-1])


def test_predict_without_a_mask() -> None:
    """A mask of `None` means all real."""
    h = torch.tensor([[[9.0, 0.0], [0.0, 1.0]], [[0.0, 1.0], [3.0, 0.0]], [[1.0, 0.0], [0.0, 3.0]]])
    for how in POOLS:
        with Case(heads, h=h) as case:
            check_predictions(case, h, None, "heads.predict(clf, ids, batch_size=2)", how)


def test_predict_breaks_ties_to_the_lowest_class() -> None:
    """Ties go to the lowest class, and only ties do."""
    tied = torch.tensor([[1.0, 1.0, 1.0], [0.0, 2.0, 2.0], [2.0, 0.0, 2.0], [-3.0, -1.0, -1.0]])
    near = torch.tensor([[1.0, 1.0 + 1e-12, 0.0], [900.0, 901.0, 902.0]], dtype=torch.float64)
    for logits in (tied, tied[:1, :2], near, near[:1, :2]):
        with Case(heads, h=logits[:, None]) as case:
            check_predictions(case, logits[:, None], None, "heads.predict(clf, ids)")


def test_predict_takes_every_form() -> None:
    """`predict` gives an int64 array; ids and masks may be tensors, arrays or lists, and stay unchanged."""
    h, real = hidden_batch(MIXED, d_model=3)
    h[torch.tensor(~real)] *= 50
    for tokens, mask in zip(ALL_IDS, mask_forms(MIXED), strict=True):
        with Case(heads, h=h, tokens=tokens, mask=mask) as case:
            check_predictions(case, h, real, "heads.predict(clf, tokens, mask, 2)")
            case.run("classes = heads.predict(clf, tokens, mask)")
            case.equal("isinstance(classes, np.ndarray), str(classes.dtype)", (True, "int64"))
            case.unchanged("tokens", "mask")


def test_predict_runs_in_eval_mode_without_gradients() -> None:
    """`predict` runs in eval mode without gradients, and leaves `clf` in eval mode."""
    for mode in MODES:
        with Case(heads, h=ROWS.h) as case:
            start(case, Run(), ", 0.5")
            case.run(mode, "heads.predict(clf, ids, batch_size=2)")
            case.equal("{call.training for call in clf.backbone.calls}", {False})
            case.equal("{call.grad_enabled for call in clf.backbone.calls}", {False})
            case.equal(IN_TRAINING, [])
            case.holds("clf(ids)[0].requires_grad", "gradients work again afterwards")


def test_predict_refuses_a_batch_size_below_one() -> None:
    """`predict` refuses `batch_size < 1`."""
    with Case(heads, h=ROWS.h) as case:
        start(case, Run())
        for batch_size in (0, -1, -9):
            case.refuses(f"heads.predict(clf, ids, batch_size={batch_size})")
