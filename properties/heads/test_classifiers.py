"""`SequenceClassifier` and `TokenClassifier`."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import (
    BERT,
    FIXED,
    GPT,
    MIXED,
    POOLS,
    RIGHT,
    TOKEN_MASKS,
    TOKENS,
    build,
    labelled,
)
from headcheck.properties.strategies import (
    LabelledBatch,
    TokenBatch,
    as_array,
    forms,
    hidden_batch,
    labelled_batches,
    mask_forms,
    normal,
    token_batches,
)
from headcheck.properties.tolerances import Tolerance, largest, rounding, through_layers

BOTH = ("SequenceClassifier", "TokenClassifier")
ROWS = labelled(MIXED, [2, 0, 1, 2, 2])
ROW_CORNERS = [
    labelled([[1]], [0], 2, torch.float32),
    labelled([[1, 1, 0]], [1], 2),
    labelled(RIGHT, [2, 0, 2], 3, torch.float32),
    ROWS,
    labelled([[0, 1, 1], [0, 0, 1]], [6, 4], 7),
]
# Rows with unequal counts, one with none, and both kinds of label in the padding.
TAGS = labelled(MIXED, [[0, 2, 1, -100], [1, -100, 2, 0], [-100, 0, -100, 1], [2, 2, 1, 0], [0, 1, 1, 2]])
TAG_CORNERS = [
    labelled([[1]], [[0]], 2, torch.float32),
    labelled([[1, 0]], [[0, 1]], 2),
    labelled([[1, 1]], [[-100, 1]], 2),
    labelled([[1, 1], [1, 0]], [[0, 1], [1, -100]], 2, torch.float32),
    TAGS,
    labelled([[0, 1, 1], [0, 0, 1]], [[1, 6, 0], [2, 3, 5]], 7),
]


def weights(case: Case) -> tuple[Any, Any]:
    return case.value("as_array(clf.classifier.weight), as_array(clf.classifier.bias)")  # type: ignore[no-any-return]


def expect(case: Case, batch: LabelledBatch, how: str | None) -> tuple[Any, float, Tolerance]:
    """The oracle's logits and loss for `clf`, pooled by `how` or else per token, and their tolerance."""
    h = as_array(batch.h)
    logits = oracle.linear(oracle.pool(h, batch.mask, how) if how else h, *weights(case))
    if how:
        loss = oracle.cross_entropy(logits, batch.labels)
    else:
        loss = oracle.token_loss(logits, batch.labels, batch.mask)
    return logits, loss, rounding(batch.h.dtype, sum(h.shape), largest(h[batch.mask], logits))


def start(case: Case, batch: LabelledBatch, how: str | None, backbone: str = FIXED) -> None:
    head, options = ("SequenceClassifier", f", {how!r}") if how else ("TokenClassifier", "")
    case.run(*build(head, batch.h, f", {batch.n_classes}{options}", backbone))


def check_forward(batch: LabelledBatch, how: str | None, backbone: str = FIXED, **given: Any) -> None:
    with Case(heads, **batch._asdict() | given) as case:
        start(case, batch, how, backbone)
        case.run(f"logits, loss = clf({'given_ids' if 'given_ids' in given else 'ids'}, None, mask, labels)")
        logits, loss, tolerance = expect(case, batch, how)
        case.close("logits", logits, tolerance)
        case.close("loss", loss, tolerance)


def test_SequenceClassifier_worked_example() -> None:
    """The logits are `classifier(dropout(pool(h)))`, and the loss is the mean cross-entropy."""
    with Case(heads, h=torch.tensor([[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]])) as case:
        case.run(
            "clf = heads.SequenceClassifier(FixedEncoder(h), 2, 2, 'mean')",
            "clf.classifier.load_state_dict({'weight': torch.eye(2), 'bias': torch.zeros(2)})",
            "logits, loss = clf(clf.backbone.ids, attn_mask=[[1, 1, 0]], labels=[1])",
        )
        case.close("logits", [[2, 3]], rounding(torch.float32, 3))
        case.close("loss", math.log1p(math.exp(-1)), rounding(torch.float32, 3))


@for_all(labelled_batches(tensors=False), *ROW_CORNERS, share=0.6)
def test_SequenceClassifier_logits_and_loss(batch: LabelledBatch) -> None:
    """The logits `[B, C]` are `classifier(dropout(pool(h)))`, and the loss is the mean cross-entropy."""
    for how in POOLS:
        check_forward(batch, how)


def test_SequenceClassifier_pools_as_pool_does() -> None:
    """The logits are `classifier(dropout(pool(h)))`: padding has no effect, and an empty row is refused."""
    for how in POOLS:
        check_forward(ROWS._replace(h=hidden_batch(MIXED, torch.float64, math.nan).h), how)
        check_forward(labelled(RIGHT, [2, 0, 2]), how, "FixedDecoder(h)")
        with Case(heads, h=torch.ones(2, 2, 2)) as case:
            case.run(f"clf = heads.SequenceClassifier(FixedEncoder(h), 2, 2, {how!r})")
            case.refuses("clf(clf.backbone.ids, None, [[1, 1], [0, 0]])")


@for_all(labelled_batches(per_token=True, tensors=False), *TAG_CORNERS)
def test_TokenClassifier_loss_is_one_mean_over_counted_positions(batch: LabelledBatch) -> None:
    """Logits are `[B, T, C]`, and the loss is one mean over the real positions labelled other than -100."""
    check_forward(batch, None)


def test_TokenClassifier_padding_never_counts_whatever_its_label() -> None:
    """The loss is one mean over all the batch's counted positions: real, and labelled other than -100."""
    for label in (-1, 99):
        check_forward(labelled([[1, 1, 0]], [[2, 0, label]]), None)
    check_forward(labelled(RIGHT, [[2, 0, 1]] * 3), None, "FixedDecoder(h)")
    batch = labelled([[1, 1], [0, 0]], [[2, 0], [1, 1]])
    with Case(heads, **batch._asdict()) as case:
        start(case, batch, None)
        if case.accepts("logits, loss = clf(ids, None, mask, labels)"):  # a row without a real token
            case.close("loss", *expect(case, batch, None)[1:])


def test_TokenClassifier_loss_is_zero_with_nothing_counted() -> None:
    """With no position counted the loss is 0."""
    for mask, labels in [([[1, 1]], [[-100, -100]]), ([[1, 0]], [[-100, 1]]), (None, [[-100, -100]])]:
        with Case(heads, h=torch.ones(1, 2, 2), mask=mask, labels=labels) as case:
            case.run("clf = widen(heads.TokenClassifier(FixedEncoder(h), 2, 3))")
            case.close("clf(clf.backbone.ids, None, mask, labels)[1]", 0.0)


def test_classifier_forward_without_a_mask() -> None:
    """A mask of `None` means all real."""
    full = [[1, 1, 1], [1, 1, 1]]
    for how in POOLS:
        check_forward(labelled(full, [2, 0]), how, mask=None)
    check_forward(labelled(full, [[2, -100, 0], [0, 1, 1]]), None, mask=None)


def test_classifier_forward_without_labels() -> None:
    """`forward` returns `(logits, loss or None)`, with no loss when there are no labels."""
    for batch, how in [(ROWS, "mean"), (TAGS, None)]:
        with Case(heads, **batch._asdict()) as case:
            start(case, batch, how)
            case.run("logits, loss = clf(ids, attn_mask=mask)")
            logits, _, tolerance = expect(case, batch, how)
            case.close("logits", logits, tolerance)
            case.holds("loss is None and clf(ids)[1] is None", "the loss is None")


def test_classifier_forward_takes_every_form() -> None:
    """Ids, masks and labels may be tensors, NumPy arrays or lists, and a mask is bool or 0/1."""
    all_ids = forms(np.arange(20).reshape(5, 4)) * 2
    for batch, how in [(ROWS, "mean"), (TAGS, None)]:
        for ids, mask, labels in zip(all_ids, mask_forms(MIXED), forms(batch.labels) * 2, strict=True):
            check_forward(batch, how, given_ids=ids, mask=mask, labels=labels)


def test_classifier_forward_leaves_its_inputs_alone() -> None:
    """No function changes the arrays it is given."""
    for (batch, how), form in product([(ROWS, "mean"), (TAGS, None)], [np.array, torch.tensor]):
        for mask in (batch.mask, batch.mask.astype(np.int64)):
            given = {"tokens": np.arange(20).reshape(5, 4), "types": np.ones((5, 4), dtype=np.int64)}
            given |= {"mask": mask, "labels": batch.labels}
            with Case(heads, h=batch.h, **{name: form(value) for name, value in given.items()}) as case:
                start(case, batch, how)
                case.run("clf(tokens, types, mask, labels)")
                case.unchanged(*given)


def test_classifier_loss_of_large_logits() -> None:
    """The loss is the mean cross-entropy, however large the logits."""
    for (batch, how), dtype in product([(ROWS, "cls"), (TAGS, None)], [torch.float32, torch.float64]):
        check_forward(batch._replace(h=(batch.h * 1e4).to(dtype)), how)


def test_classifier_double_computes_in_float64() -> None:
    """After `.double()`, logits and losses are computed in float64."""
    for batch, how in [*product([ROWS], POOLS), (TAGS, None)]:
        with Case(heads, **batch._asdict()) as case:
            start(case, batch, how)
            case.equal("[out.dtype for out in clf(ids, None, mask, labels)]", [torch.float64] * 2)


def test_classifier_loss_has_the_cross_entropy_gradient() -> None:
    """The loss is the mean cross-entropy of `classifier(dropout(pool(h)))`, down to the backbone."""
    for batch, how in [*product([ROWS], POOLS), (TAGS, None)]:
        with Case(heads, **batch._asdict()) as case:
            start(case, batch, how, "FixedEncoder(h, trainable=True)")
            case.run("logits, loss = clf(ids, None, mask, labels)", "loss.backward()")
            logits, _, tolerance = expect(case, batch, how)
            if how:
                upstream = oracle.cross_entropy_grad(logits, batch.labels)
                grad = oracle.pool_grad(as_array(batch.h), batch.mask, how, upstream @ weights(case)[0])
            else:
                upstream = oracle.token_loss_grad(logits, batch.labels, batch.mask)
                grad = upstream @ weights(case)[0]
            case.close("clf.classifier.bias.grad", upstream.reshape(-1, 3).sum(axis=0), tolerance)
            case.close("clf.backbone.states.grad", grad.reshape(-1, 2), tolerance)
            case.equal("logits.requires_grad", True)


def test_classifier_forward_reaches_the_backbone_through_hidden_states() -> None:
    """An encoder gets the ids, the token types and the mask; a decoder refuses all but right padding."""
    models = [f"SequenceClassifier({{}}, 2, 3, {how!r})" for how in POOLS] + ["TokenClassifier({}, 2, 3)"]
    for model, mask in product(models, TOKEN_MASKS):
        batch = TOKENS._replace(mask=mask)
        with Case(heads, h=torch.ones(3, 4, 2), **batch._asdict()) as case:
            case.run(f"clf = heads.{model.format(FIXED)}", "clf(ids, token_type_ids, mask)")
            for name, expected in zip(("ids", "token_type_ids", "attn_mask"), batch, strict=True):
                case.close(f"clf.backbone.calls[-1].{name}", expected)
            case.run(f"clf = heads.{model.format('FixedDecoder(h)')}")
            case.refuses("clf([[1, 2, 3]], None, [[0, 1, 1]])")
            case.refuses("clf([[1, 2, 3]], None, [[1, 0, 1]])")


@for_all(token_batches(), TOKENS, share=0.12)
def test_SequenceClassifier_does_not_see_padding(batch: TokenBatch) -> None:
    """In eval mode a right-padded row gets the logits it gets alone, whatever pads it or is beside it."""
    for backbone in (BERT, GPT):
        with Case(heads, **batch._asdict()) as case:
            case.run(f"backbone = widen({backbone})")
            for how in POOLS:
                case.run(f"clf = heads.SequenceClassifier(backbone, 8, 3, {how!r}, 0.5).double().eval()")
                case.run("widen(clf.classifier)", "logits, _ = clf(ids, None, mask)")
                for row, length in enumerate(batch.mask.sum(axis=1)):
                    alone = f"clf(ids[None, {row}, :{length}])[0][0]"
                    case.agree(f"logits[{row}]", alone, through_layers(torch.float64))


def test_classifier_dropout_acts_on_the_input_of_the_linear() -> None:
    """The logits are `classifier(dropout(pool(h)))`: dropout acts in training mode, and not in eval mode."""
    h = torch.tensor(np.abs(normal(0, 4, 3, 8)))
    for head, how in [*product(BOTH[:1], POOLS), (BOTH[1], None)]:
        features = oracle.pool(as_array(h), None, how) if how else as_array(h)
        with Case(heads, h=h, features=features) as case:
            case.run(
                *build(head, h, f", 8{f', {how!r}' if how else ''}, dropout=0.25"),
                "clf.classifier.load_state_dict({'weight': torch.eye(8), 'bias': torch.ones(8)})",
                "torch.manual_seed(0)",
                "kept = np.array([as_array(clf.train()(ids)[0] - 1) / features for _ in range(16)])",
            )
            case.equal("np.unique(kept.round(6)).tolist()", [0.0, round(1 / 0.75, 6)])
            case.close("(kept.round(6) == 0).mean()", 0.25, Tolerance(atol=0.12))  # over 6 sd
            case.close("clf.eval()(ids)[0]", features + 1, rounding(h.dtype, 8, largest(h)))


def test_classifier_loss_is_of_the_logits_it_returns() -> None:
    """`forward` returns the logits and their mean cross-entropy, under dropout too."""
    for head, batch in zip(BOTH, (ROWS, TAGS), strict=True):
        with Case(heads, **batch._asdict()) as case:
            case.run(*build(head, batch.h, ", 3, dropout=0.5"), "torch.manual_seed(0)")
            case.run("logits, loss = clf.train()(ids, None, mask, labels)")
            if head == "TokenClassifier":
                case.run("logits, labels = logits[torch.tensor(mask)], labels[mask]")
            expected = "torch.nn.functional.cross_entropy(logits, torch.tensor(labels))"
            case.agree("loss", expected, rounding(torch.float64, 20, 10))


def test_classifier_dropout_draws_from_the_global_generator() -> None:
    """Dropout draws from torch's global generator."""
    for head in BOTH:
        with Case(heads) as case:
            case.run(
                f"clf = widen(heads.{head}(FixedEncoder(torch.ones(4, 2, 32)), 32, 3, dropout=0.5)).train()",
                "def draw(seed):\n    torch.manual_seed(seed)\n    return clf(clf.backbone.ids)[0]",
            )
            case.agree("draw(1)", "draw(1)")
            case.holds("not torch.equal(draw(1), draw(2))", "another global seed drops other features")


def test_classifier_attributes() -> None:
    """A classifier has its class count, `dropout` (an `nn.Dropout`) and `classifier`, a Linear with bias."""
    for (head, count), n in product(zip(BOTH, ("n_classes", "n_labels"), strict=True), (2, 5)):
        with Case(heads, h=torch.ones(1, 1, 3)) as case:
            case.run(f"clf = heads.{head}(FixedEncoder(h), 3, {n}, dropout=0.3)")
            case.equal(f"clf.{count}", n)
            case.holds("isinstance(clf.dropout, torch.nn.Dropout)", "`dropout` is an nn.Dropout")
            case.equal("clf.dropout.p", 0.3)
            case.equal(f"heads.{head}(FixedEncoder(h), 3, {n}).dropout.p", 0.0)
            case.holds("isinstance(clf.classifier, torch.nn.Linear)", "`classifier` is an nn.Linear")
            case.equal("tuple(clf.classifier.weight.shape), tuple(clf.classifier.bias.shape)", ((n, 3), (n,)))


def test_SequenceClassifier_keeps_its_pool() -> None:
    """`SequenceClassifier` has the attribute `pool`, which is "cls" by default."""
    for backbone in (FIXED, "FixedDecoder(h)"):
        with Case(heads, h=torch.ones(1, 1, 3)) as case:
            case.equal(f"heads.SequenceClassifier({backbone}, 3, 2).pool", "cls")
            for how in POOLS:
                case.equal(f"heads.SequenceClassifier({backbone}, 3, 2, pool={how!r}).pool", how)


def test_SequenceClassifier_refuses_an_unknown_pool() -> None:
    """The constructor refuses an unknown pool."""
    with Case(heads, h=torch.ones(1, 1, 3)) as case:
        call = "heads.SequenceClassifier(FixedEncoder(h), 3, 2, {!r})"
        for how in ("max", "", "CLS", "first", "las"):
            case.refuses(call.format(how), valid=call.format("cls"))


def test_classifier_refuses_fewer_than_two_classes() -> None:
    """The constructors refuse `n_classes < 2` and `n_labels < 2`."""
    with Case(heads, h=torch.ones(1, 1, 3)) as case:
        for head, count in product(BOTH, (1, 0, -1)):
            case.refuses(f"heads.{head}(FixedEncoder(h), 3, {count})")
