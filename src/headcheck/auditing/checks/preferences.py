"""Check a loss of preference pairs: of two rewards, with or without a margin, or DPO's."""

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np
import torch

from headcheck.auditing.check import Fault, Finding, check
from headcheck.auditing.checks.function_invariances import LOSS_NOT_MEAN, averaged, in_company
from headcheck.auditing.checks.functions import wrong_call
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.subjects.arguments import takes_rewards
from headcheck.auditing.subjects.checkpoints import Loaded, Origin
from headcheck.auditing.subjects.functions import Values
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.signatures import BETA, MARGIN, PairLoss
from headcheck.oracles.arrays import Floats, sigmoid
from headcheck.oracles.losses import pairwise_reward_loss
from headcheck.oracles.objectives import dpo_loss, hinge_loss, margin_loss, mean_squared_error
from headcheck.properties.strategies.shapes import Draw

MARGIN_SIGN = Fault(
    "margin-sign",
    "The margin has the wrong sign, so training favours the rejected answers.",
    "Use -F.logsigmoid(r_chosen - r_rejected).mean().",
)
LOSS_IS_SUM = Fault(
    "loss-is-sum",
    "The loss is summed, not averaged, so the step size grows with the batch.",
    'Use reduction="mean".',
)
MARGIN_BROADCAST = Fault(
    "margin-broadcast",
    "A margin of [B] is subtracted from rewards of [B, 1], so each pair meets every margin.",
    "Flatten the rewards first, or use margin.view_as(r_chosen - r_rejected).",
)
MARGIN_MISAPPLIED = Fault(
    "margin-misapplied",
    "The margin does not raise the lead that the chosen answer needs.",
    "Use -F.logsigmoid(r_chosen - r_rejected - margin).mean().",
)
DOUBLE_SIGMOID = Fault(
    "double-sigmoid",
    "Probabilities are given to a loss that applies the sigmoid itself.",
    "Give the loss the raw logits.",
)
REFERENCE_MISUSED = Fault(
    "reference-misused",
    "The policy is not measured against the reference, answer by answer.",
    "Use -F.logsigmoid(beta * ((chosen - ref_chosen) - (rejected - ref_rejected))).",
)
BETA_MISAPPLIED = Fault(
    "beta-misapplied",
    "Beta does not scale the difference of the log-ratios.",
    "Multiply by beta inside the sigmoid.",
)
LOSS_OVERFLOW = Fault(
    "loss-overflow",
    "log(sigmoid(x)) or log(1 + exp(x)) is computed in two steps, and overflows at a large margin.",
    "Use F.logsigmoid or F.softplus.",
)
PAIR_FAULTS = (
    *(MARGIN_SIGN, LOSS_IS_SUM, LOSS_NOT_MEAN, MARGIN_BROADCAST, MARGIN_MISAPPLIED, DOUBLE_SIGMOID),
    *(REFERENCE_MISUSED, BETA_MISAPPLIED, LOSS_OVERFLOW),
)
CLOSE = 1e-4
Candidate = tuple[str, float, Fault | None]  # a formula's name, its value, and its fault if it is wrong


def _reward_formulas(good: Floats, bad: Floats, margin: Floats | None) -> Iterator[Candidate]:
    plain = pairwise_reward_loss(good, bad)
    if margin is None:
        yield "pairwise", plain, None
        yield "hinge", hinge_loss(good, bad, np.ones_like(good)), None
    else:
        yield "pairwise margin", margin_loss(good, bad, margin), None
        yield "hinge", hinge_loss(good, bad, margin), None
        for loss in (margin_loss, hinge_loss):
            yield "adds the margin to the lead", loss(good, bad, -margin), MARGIN_MISAPPLIED
            yield "ignores the margin", loss(good, bad, 0 * margin), MARGIN_MISAPPLIED
        for sign in (1, -1):
            yield "applies the margin outside the sigmoid", plain + sign * margin.mean(), MARGIN_MISAPPLIED
    yield "takes the sigmoid twice", pairwise_reward_loss(sigmoid(good - bad), 0 * bad), DOUBLE_SIGMOID


def _dpo_formulas(
    good: Floats, bad: Floats, old_good: Floats, old_bad: Floats, beta: float
) -> Iterator[Candidate]:
    lead = (good - old_good) - (bad - old_bad)
    with_beta = functools.partial(dpo_loss, good, bad, old_good, old_bad)
    yield "DPO", with_beta(beta), None
    yield "IPO", mean_squared_error(lead, np.full_like(lead, 1 / (2 * beta))), None
    yield "hinge", hinge_loss(beta * lead, 0 * lead, np.ones_like(lead)), None
    misused = {
        "ignores the reference": (0 * old_good, 0 * old_bad),
        "adds the reference, or swaps its two answers": (old_bad, old_good),
        "ignores the reference's chosen answer": (0 * old_good, old_bad),
        "ignores the reference's rejected answer": (old_good, 0 * old_bad),
        "adds the reference's rejected answer": (old_good, -old_bad),
        "adds the reference's chosen answer": (-old_good, old_bad),
        "scales the policy by beta and not the reference": (old_good / beta, old_bad / beta),
    }
    for name, references in misused.items():
        yield name, dpo_loss(good, bad, *references, beta), REFERENCE_MISUSED
    yield "ignores beta", with_beta(1.0), BETA_MISAPPLIED
    yield "applies beta outside the sigmoid", beta * with_beta(1.0), BETA_MISAPPLIED
    yield "divides by beta", with_beta(1 / beta), BETA_MISAPPLIED


def _pairs(s: PairLoss, chosen: list[float], rejected: list[float], alike: bool = False) -> Values:
    """Pairs with margins and references, if the loss takes those. They favour neither side if `alike`."""
    margin, good, bad = np.random.default_rng(len(chosen)).uniform(0.1, 3, (3, len(chosen))).round(2).tolist()
    given = {"chosen": chosen, "rejected": rejected, "margin": margin}
    given["reference_chosen"] = [-x for x in good]
    given["reference_rejected"] = [-x for x in (good if alike else bad)]
    return {role: torch.tensor(given[role], device=s.device) for role in s.line.tensors}


def _loss(s: PairLoss, pairs: Values) -> float:
    return float(s.tensors(pairs, [], s.source())[0])


def _differs(s: PairLoss, pairs: Values, expected: float, assertion: str) -> Comparison:
    found = Comparison.of(_loss(s, pairs), expected, tolerance=CLOSE)
    return s.shown(found, pairs, [f"loss = {s.source()}", f"assert {assertion}"])


def _beta(s: PairLoss) -> float:
    """The β that the call passes, or else the one that the loss for a lead of 1 implies."""
    with contextlib.suppress(ValueError):
        if f"={BETA}" not in s.source():
            return -math.log(math.expm1(_loss(s, _pairs(s, [0.0], [-1.0], alike=True)))) or BETA
    return BETA


def _against_oracle(s: PairLoss) -> Finding | str:
    pairs = _pairs(s, [-0.4, -2.5, -1.3, -0.9, -3.0], [-1.9, -0.6, -1.5, -4.0, -0.2])
    arrays = {role: np.array(values.tolist()) for role, values in pairs.items()}
    good, bad = arrays["chosen"], arrays["rejected"]
    if "reference_chosen" in pairs:
        references = arrays["reference_chosen"], arrays["reference_rejected"]
        known = [*_dpo_formulas(good, bad, *references, _beta(s))]
    else:
        fixed = np.full_like(good, MARGIN) if f"={MARGIN}" in s.source() else None
        known = [*_reward_formulas(good, bad, arrays.get("margin", fixed))]
    usual, expected, _ = known[0]
    found = _differs(s, pairs, expected, f"abs(loss - {expected:.6g}) <= {CLOSE}")
    said = f"is {found.got:.6g} where the {usual} oracle gives {expected:.6g}"
    for name, value, fault in known:
        if abs(value - found.got) <= CLOSE:
            if fault:
                return Finding(fault, f"The loss {said}: it {name}.", found)
            return f"the mean over pairs; agrees with the {name} oracle"
    s.result.unchecked.append(f"What the loss computes: it {said}, and is no formula that the audit knows.")
    return "the mean over pairs"


def _averaging(s: PairLoss) -> Finding | None:
    def mean(draw: Draw) -> Comparison | None:
        called = wrong_call(s, draw)
        return called if called.raised else averaged(s, draw, "{}", ways=1)

    if not (found := s.find(mean, adapt=in_company)):
        return None
    if found.raised:
        is_first = s.line.text == s.lines[0]  # it may refuse the second shape
        return Finding(LOSS_NOT_MEAN, "The loss raises on a batch of pairs.", found) if is_first else None
    got, expected, pairs = float(found.got), float(found.expected), s.values(found.draw)
    message = f"A batch's loss is {got:.6g}, and the mean of its pairs is {expected:.6g}."
    if math.isclose(got, expected * pairs["B"], rel_tol=1e-4):
        return Finding(LOSS_IS_SUM, message, found)
    if "margin" in pairs and "[:, None]" in s.source():
        pairs["margin"].fill_(MARGIN)
        level = s.compare(pairs, s.call(found.draw).average("{}", [1] * pairs["B"], pairs["B"]))
        if level and not level.wrong:
            shapes = "Rewards of [B, 1] and a margin of [B] broadcast to [B, B]."
            return Finding(MARGIN_BROADCAST, f"{message} {shapes}", found)
    return Finding(LOSS_NOT_MEAN, message, found)


@check("loss-mean", on=PairLoss, faults=PAIR_FAULTS)
def preference_loss(s: PairLoss) -> Finding | str:
    """The loss falls as the chosen answer's lead grows, is a mean, is its oracle's and does not overflow."""
    pairs, swap = _pairs(s, [0.0], [-1.0], alike=True), {"chosen": "rejected", "rejected": "chosen"}
    right, wrong = _loss(s, pairs), _loss(s, {swap.get(role, role): values for role, values in pairs.items()})
    if right > wrong + CLOSE:
        message = f"The loss is {right:.4g} for a lead of 1, and {wrong:.4g} for one of -1."
        return Finding(MARGIN_SIGN, message, _differs(s, pairs, wrong, f"loss <= {s.source(swap)}"))
    # A head gives [B] or [B, 1], and a margin from the data is [B]. Without one, the shape cannot matter.
    is_dpo = "reference_chosen" in pairs
    try:
        for line in s.lines[: 2 if "margin" in pairs and not is_dpo else 1]:
            s.use(line)
            if finding := _averaging(s):
                return finding
    finally:
        s.use(s.lines[0])
    if isinstance(verdict := _against_oracle(s), Finding):
        return verdict
    for lead in (-120.0, 120.0, -1e4, 1e4):
        pairs = _pairs(s, [min(lead, 0.0)], [min(-lead, 0.0)]) if is_dpo else _pairs(s, [lead], [0.0])
        if not math.isfinite(loss := _loss(s, pairs)):
            found = _differs(s, pairs, 0.0, "loss.isfinite()")
            return Finding(LOSS_OVERFLOW, f"The loss is {loss} for a lead of {lead:g}.", found)
    return verdict


def of_reward_model(s: Model) -> Finding | str | None:
    """Check the loss of chosen and rejected rewards that a model comes with; None if it has none."""
    given, method, kind = s.loaded.loss, "", type(s.model)
    if given is None or (given.origin is Origin.BESIDE and s.kind != "reward"):
        names = [name for name in dir(kind) if "loss" in name and callable(getattr(kind, name))]
        if not (method := next((name for name in names if takes_rewards(getattr(s.model, name))), "")):
            return None
        given = Loaded(s.model, s.name, recipe=s.loaded.recipe)
    loss = PairLoss(given, s.options, method, columns=s.shape == [1, 1])
    loss.result = s.result
    if isinstance(outcome := preference_loss(loss), Finding):
        outcome.recipe, outcome.fails = given.recipe, outcome.fault is not LOSS_OVERFLOW
    return outcome
