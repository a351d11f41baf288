"""Each kind of head is recognised, and its loss is held to its oracle."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from styles import answering, dpo, headed, language_model, next_token, token_loss, with_margin
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy, logsigmoid

PLAIN = zoo.make_tokenizer("$A")
log_softmax = partial(F.log_softmax, dim=-1)


def cases(table, every):
    """One in `every` runs by default."""
    return [pytest.param(name, marks=pytest.mark.full if i % every else ()) for i, name in enumerate(table)]


# By name: the kind, the oracle and the model.
SOUND = {
    "smoothed": ("causal-lm", "next-token", lambda: language_model(partial(next_token, label_smoothing=0.1))),
    "next_token": ("causal-lm", "next-token", lambda: language_model(next_token)),
    "ignores_pad": ("causal-lm", "next-token", lambda: language_model(partial(next_token, ignore_index=0))),
    "span": (
        "question-answering",
        "span",
        lambda: answering(lambda a, b, i, j: cross_entropy(a, i) + cross_entropy(b, j)),
    ),
    "squared": ("regression", "mean squared error", lambda: headed(3, F.mse_loss)),
    "huber": ("regression", "Huber loss", lambda: headed(1, lambda z, y: F.huber_loss(z[:, 0], y))),
    "root": (
        "regression",
        "root mean squared error",
        lambda: headed(3, lambda z, y: F.mse_loss(z, y).sqrt()),
    ),
    "multi_label": ("multi-label", "binary cross-entropy", lambda: headed(4, bce)),
    "one_logit": ("sequence-classifier", "binary cross-entropy", lambda: headed(1, bce)),
    "sigmoids": ("multi-label", "binary cross-entropy", lambda: headed(4, F.binary_cross_entropy, F.sigmoid)),
    "nll": ("sequence-classifier", "cross-entropy", lambda: headed(3, F.nll_loss, log_softmax)),
    "weights": (
        "sequence-classifier",
        "cross-entropy",
        lambda: headed(3, partial(cross_entropy, weight=zoo.WEIGHTS)),
    ),
}


def detail(report, check):
    return next(entry["detail"] for entry in report.checks if entry["check"] == check)


@pytest.mark.parametrize("name", cases(SOUND, 3))
def test_a_right_loss_agrees_with_its_oracle(name, audit):
    kind, oracle, build = SOUND[name]
    report = audit(build(), PLAIN, examples=1, only="loss-padding,loss-mean")
    assert report, str(report)
    assert report.model["kind"] == kind
    assert f"agrees with the {oracle} oracle" in detail(report, "loss-mean")


def test_the_script_for_unshifted_labels_passes_once_they_are_shifted(audit, reproduces):
    [finding] = audit(language_model(token_loss), PLAIN, examples=1, only="loss-mean").findings
    assert not reproduces(finding, language_model(next_token))


def test_a_loss_that_no_oracle_knows_is_neither_a_fault_nor_checked(audit):
    model = headed(3, partial(bce, pos_weight=zoo.WEIGHTS))
    report = audit(model, PLAIN, examples=1, only="loss-mean")
    assert report and any("no formula that the audit knows" in sentence for sentence in report.unchecked)


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        (with_margin(lambda lead, margin: lead - margin.view_as(lead)), "pairwise margin oracle"),
        (with_margin(lambda lead, margin: lead - margin), "margin-broadcast"),
        (with_margin(lambda lead, margin: lead + margin.view_as(lead)), "margin-misapplied"),
        (with_margin(lambda lead, margin: lead), "margin-misapplied"),
        (lambda chosen, rejected, margin=1.0: F.relu(margin - chosen + rejected).mean(), "hinge oracle"),
        (dpo(lambda new, old, beta: (-logsigmoid(beta * (new - old)), new)), "DPO oracle"),
        (dpo(lambda new, old, beta: -logsigmoid(beta * (old - new)).mean()), "margin-sign"),
        (dpo(lambda new, old, beta: -logsigmoid(beta * (new + old)).mean()), "reference-misused"),
        (dpo(lambda new, old, beta: -logsigmoid(beta * new).mean()), "reference-misused"),
        (dpo(lambda new, old, beta: -beta * logsigmoid(new - old).mean()), "beta-misapplied"),
        (dpo(lambda new, old, beta: -torch.sigmoid(beta * (new - old)).log().mean()), "loss-overflow"),
    ],
)
def test_preference_losses(loss, said, audit, reproduces):
    report = audit(loss)
    assert said in detail(report, "loss-mean") and bool(report) == said.endswith("oracle")
    assert all(reproduces(entry, loss) for entry in report.findings)


def test_a_margin_cannot_broadcast_where_the_rewards_are_known_to_be_flat(audit):
    loss = with_margin(lambda lead, margin: lead - margin)
    assert audit(loss, call="model(chosen, rejected, margin)")
    assert audit(zoo.RewardModel(), zoo.tokenizer, loss=loss, examples=1, only="loss-mean")
