"""Each kind of head is recognised, and its loss is held to its oracle."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from styles import answering, headed, language_model, next_token, token_loss
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy, logsigmoid

PLAIN = zoo.make_tokenizer("$A")
softmax, log_softmax = partial(F.softmax, dim=-1), partial(F.log_softmax, dim=-1)


def cases(table, every):
    """One in `every` runs by default."""
    return [pytest.param(name, marks=[pytest.mark.full] * bool(i % every)) for i, name in enumerate(table)]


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
FAULTY = {
    "unshifted": ("labels-not-shifted", lambda: language_model(token_loss)),
    "unshifted_smoothed": (
        "labels-not-shifted",
        lambda: language_model(partial(token_loss, label_smoothing=0.1)),
    ),
    "sigmoid_twice": ("double-sigmoid", lambda: headed(4, lambda z, y: bce(z.sigmoid(), y))),
    "sigmoid_out": ("double-sigmoid", lambda: headed(1, bce, F.sigmoid)),
    "rolled": ("labels-misaligned", lambda: language_model(lambda z, y: token_loss(z, y.roll(-1, 1)))),
    "twice": ("labels-misaligned", lambda: language_model(lambda z, y: next_token(z[:, :-1], y[:, 1:]))),
    "swapped": (
        "span-mixed-up",
        lambda: answering(lambda a, b, i, j: cross_entropy(a, j) + cross_entropy(b, i)),
    ),
    "viewed": ("labels-misaligned", lambda: zoo.tagger(lambda z, y: cross_entropy(z.view(len(z), 3, -1), y))),
    "truncated": ("targets-truncated", lambda: headed(3, lambda z, y: F.mse_loss(z, y.trunc()))),
    "competing": ("softmax-for-multi-label", lambda: headed(4, F.binary_cross_entropy, softmax)),
    "raw_nll": ("wrong-activation", lambda: headed(3, F.nll_loss)),
    "over_rows": ("softmax-wrong-axis", lambda: headed(3, lambda z, y: F.nll_loss(z.log_softmax(0), y))),
    "one_class": ("constant-loss", lambda: headed(1, cross_entropy)),
    "negated": ("loss-sign", lambda: headed(3, lambda z, y: -cross_entropy(z, y))),
    "summed": ("loss-is-sum", lambda: language_model(partial(next_token, reduction="sum"))),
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


@pytest.mark.parametrize("name", cases(FAULTY, 2))
def test_a_wrong_loss_is_named(name, audit, reproduces):
    fault, build = FAULTY[name]
    report = audit(model := build(), PLAIN, examples=1, only="loss-mean")
    assert fault in [entry["fault"] for entry in report.findings]
    assert all(reproduces(entry, model) for entry in report.findings)


def test_the_script_for_unshifted_labels_passes_once_they_are_shifted(audit, reproduces):
    [finding] = audit(language_model(token_loss), PLAIN, examples=1, only="loss-mean").findings
    assert not reproduces(finding, language_model(next_token))


def test_a_loss_that_no_oracle_knows_is_neither_a_fault_nor_checked(audit):
    model = headed(3, partial(bce, pos_weight=zoo.WEIGHTS))
    report = audit(model, PLAIN, examples=1, only="loss-mean")
    assert report and any("no formula that the audit knows" in sentence for sentence in report.unchecked)


def with_margin(lead):
    return lambda r_chosen, r_rejected, margin=None: -logsigmoid(lead(r_chosen - r_rejected, margin)).mean()


def dpo(loss):
    def named(policy_chosen_logps, policy_rejected_logps, ref_chosen_logps, ref_rejected_logps, beta=0.1):
        return loss(policy_chosen_logps - policy_rejected_logps, ref_chosen_logps - ref_rejected_logps, beta)

    return named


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
