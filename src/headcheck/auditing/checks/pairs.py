"""Check a loss of preference pairs: of two rewards, with or without a margin, or DPO's."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from headcheck.auditing.calls.stated import names_in
from headcheck.auditing.findings import Evidence, Finding, ModelError, Outcome
from headcheck.auditing.meter import Meter
from headcheck.auditing.options import Options
from headcheck.auditing.portable import functions as measurements
from headcheck.auditing.signatures import pair_role, parameters, takes_rewards
from headcheck.auditing.subject import Audited, Loaded, Origin, Subject, device_of
from headcheck.oracles import objectives as oracle
from headcheck.oracles.arrays import Floats, sigmoid
from headcheck.oracles.losses import pairwise_reward_loss
from headcheck.properties.strategies import RewardPairs, reward_pairs
from headcheck.support.errors import UsageError

Pairs = dict[str, list[float]]
BETA, MARGIN, CLOSE = 0.3, 0.7, 1e-4


@dataclass(frozen=True)
class _Formula:
    name: str
    value: Callable[[], float]
    fault: str | None = None


def _arguments(target: Any, rewards: str, margin: str) -> str:
    """The arguments by their names. `rewards` and `margin` are appended to those values, to shape them."""
    values = []
    for p in parameters(target):
        role, plain = pair_role(p.name), isinstance(p.default, int | float) or "float" in str(p.annotation)
        if role == "beta" or (role == "margin" and plain):
            value = str(BETA if role == "beta" else MARGIN)
        elif role == "margin" or (role and (p.default is p.empty or p.default is None)):
            value = role + (margin if role == "margin" else rewards)
        else:
            continue
        values.append(value if p.kind is p.POSITIONAL_ONLY else f"{p.name}={value}")
    return ", ".join(values)


class PairLoss(Audited):
    """A function of chosen and rejected values. `columns` says whether rewards are `[B, 1]`, if known."""

    side = "right"

    def __init__(
        self, loaded: Loaded, options: Options, method: str = "", columns: bool | None = None
    ) -> None:
        super().__init__(loaded, options)
        target, callee = (getattr(self.model, method), f"model.{method}") if method else (self.model, "model")
        shapes = ["[:, None]"] if columns else [""] if columns is False else ["", "[:, None]"]
        given = [_arguments(target, shape, "") for shape in shapes]
        if not takes_rewards(target):
            given = [f"chosen{shapes[0]}, rejected{shapes[0]}"]
        stated = [text for text in options.call if "chosen" in names_in(text)]
        self.expressions: list[str] = []
        failure = None
        for expression in stated or [f"{callee}({arguments})" for arguments in given]:
            self.meter = Meter(
                self.model, {"device": device_of(self.model, options), "loss": expression}, "float32"
            )
            try:
                self.meter.run(measurements.pair_loss, pairs=self.pairs([1.0], [0.0]))
            except ModelError as error:
                failure = failure or f"{expression} raises {error}"
            else:
                self.expressions.append(expression)
        if not self.expressions:
            raise UsageError(
                f'{loaded.name}: {failure}. State the call, as in --call "model(chosen, rejected)"'
            )
        self.meter.call["loss"] = self.expressions[0]
        # A head gives [B] or [B, 1], and a margin from the data is [B]. Without one, the shape cannot matter.
        self.expressions = self.expressions[: 2 if "margin" in self.inputs and not self.is_dpo else 1]

    @property
    def inputs(self) -> set[str]:
        """The names in the call."""
        return names_in(self.meter.call["loss"])

    @property
    def is_dpo(self) -> bool:
        """Whether it takes a reference model's log-probabilities too."""
        return "reference_chosen" in self.inputs

    def pairs(self, chosen: list[float], rejected: list[float], alike: bool = False) -> Pairs:
        """The pairs with margins and references, if it takes those. Those favour neither side if `alike`."""
        rng = np.random.default_rng(len(chosen))
        margin, good, bad = rng.uniform(0.1, 3, (3, len(chosen))).round(2)
        more = {"margin": margin, "reference_chosen": -good, "reference_rejected": -(good if alike else bad)}
        return {"chosen": chosen, "rejected": rejected} | {
            k: v.tolist() for k, v in more.items() if k in self.inputs
        }


def _reward_formulas(good: Floats, bad: Floats, margin: Floats | None) -> Iterator[_Formula]:
    if margin is None:
        yield _Formula("pairwise", lambda: pairwise_reward_loss(good, bad))
        yield _Formula("hinge", lambda: oracle.hinge_loss(good, bad, np.ones_like(good)))
    else:
        yield _Formula("pairwise margin", lambda: oracle.margin_loss(good, bad, margin))
        yield _Formula("hinge", lambda: oracle.hinge_loss(good, bad, margin))
        for loss in (oracle.margin_loss, oracle.hinge_loss):
            for name, factor in (("adds the margin to the lead", -1), ("ignores the margin", 0)):
                yield _Formula(name, lambda f=loss, k=factor: f(good, bad, k * margin), "margin-misapplied")  # type: ignore[misc]
        for sign in (1, -1):
            outside = pairwise_reward_loss(good, bad) + sign * float(margin.mean())
            yield _Formula("applies the margin outside the sigmoid", outside.__float__, "margin-misapplied")
    yield _Formula(
        "takes the sigmoid twice",
        lambda: pairwise_reward_loss(sigmoid(good - bad), 0 * bad),
        "double-sigmoid",
    )


def _dpo_formulas(
    good: Floats, bad: Floats, old_good: Floats, old_bad: Floats, beta: float
) -> Iterator[_Formula]:
    lead = (good - old_good) - (bad - old_bad)
    yield _Formula("DPO", lambda: oracle.dpo_loss(good, bad, old_good, old_bad, beta))
    yield _Formula("IPO", lambda: oracle.mean_squared_error(lead, np.full_like(lead, 1 / (2 * beta))))
    yield _Formula("hinge", lambda: oracle.hinge_loss(beta * lead, 0 * lead, np.ones_like(lead)))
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
        yield _Formula(name, oracle.dpo_loss(good, bad, *references, beta).__float__, "reference-misused")
    plain = oracle.dpo_loss(good, bad, old_good, old_bad, 1.0)
    yield _Formula("ignores beta", lambda: plain, "beta-misapplied")
    yield _Formula("applies beta outside the sigmoid", lambda: beta * plain, "beta-misapplied")
    yield _Formula(
        "divides by beta", lambda: oracle.dpo_loss(good, bad, old_good, old_bad, 1 / beta), "beta-misapplied"
    )


def _beta(s: PairLoss) -> float:
    """The β that the call passes, or else the one that the loss for a lead of 1 implies."""
    if f"={BETA}" in s.meter.call["loss"]:
        return BETA
    pairs = s.pairs([0.0], [-1.0], alike=True)
    with contextlib.suppress(ValueError):
        return -math.log(math.expm1(float(s.meter.run(measurements.pair_loss, pairs=pairs)))) or BETA
    return BETA


def _against_oracle(s: PairLoss) -> Finding | str:
    pairs = s.pairs([-0.4, -2.5, -1.3, -0.9, -3.0], [-1.9, -0.6, -1.5, -4.0, -0.2])
    arrays = {role: np.array(values) for role, values in pairs.items()}
    good, bad = arrays["chosen"], arrays["rejected"]
    if s.is_dpo:
        known = list(
            _dpo_formulas(good, bad, arrays["reference_chosen"], arrays["reference_rejected"], _beta(s))
        )
    else:
        fixed = np.full_like(good, MARGIN) if f"={MARGIN}" in s.meter.call["loss"] else None
        known = list(_reward_formulas(good, bad, arrays.get("margin", fixed)))
    found = s.meter.exact(measurements.pair_loss_and_expected, CLOSE, pairs=pairs, expected=known[0].value())
    said = f"is {float(found.got):.6g} where the {known[0].name} oracle gives {found.expected:.6g}"
    if not (seen := next((f for f in known if abs(f.value() - float(found.got)) <= CLOSE), None)):
        s.facts.unchecked.append(
            f"What the loss computes: it {said}, and is no formula that the audit knows."
        )
        return "the mean over pairs"
    if seen.fault:
        return s.finding(seen.fault, f"The loss {said}: it {seen.name}.", found)
    return f"the mean over pairs; agrees with the {seen.name} oracle"


def _averaging(s: PairLoss) -> Finding | None:
    def compare(pairs: Pairs) -> Evidence:
        try:
            return s.meter.exact(measurements.pairs_together_and_alone, CLOSE, pairs=pairs)
        except ModelError as error:
            return s.meter.raising(measurements.pairs_together_and_alone, error, pairs=pairs)

    def rounded(drawn: RewardPairs) -> Pairs:
        good, bad = (r.double().round(decimals=2).tolist() for r in (drawn.chosen, drawn.rejected))
        return s.pairs(good, bad)

    corner = s.pairs([1.0, -0.5, 0.2], [0.0, 1.5, -2.0])
    if not (found := s.search(reward_pairs([torch.float32], [1.0]).map(rounded), compare, [corner])):
        return None
    if found.raised:
        first = s.meter.call["loss"] == s.expressions[0]  # it may refuse the second shape
        return s.finding("loss-not-mean", "The loss raises on a batch of pairs.", found) if first else None
    got, expected = float(found.got), float(found.expected)
    message = f"A batch's loss is {got:.6g}, and the mean of its pairs is {expected:.6g}."
    if math.isclose(got, expected * len(found.arguments["pairs"]["chosen"]), rel_tol=1e-4):
        return s.finding("loss-is-sum", message, found)
    if "margin" in s.inputs and "[:, None]" in s.meter.call["loss"]:
        level = found.arguments["pairs"] | {"margin": [MARGIN] * len(found.arguments["pairs"]["chosen"])}
        if not compare(level).wrong:
            shapes = "Rewards of [B, 1] and a margin of [B] broadcast to [B, B]."
            return s.finding("margin-broadcast", f"{message} {shapes}", found)
    return s.finding("loss-not-mean", message, found)


def pair_loss(s: PairLoss, overflow_fails: bool = True) -> Outcome:
    """The loss falls as the chosen answer's lead grows, is a mean, is its oracle's and does not overflow."""
    found = s.meter.exact(measurements.right_and_wrong_order, 1e-6, pairs=s.pairs([0.0], [-1.0], alike=True))
    if found.wrong:
        message = (
            f"The loss is {float(found.got):.4g} for a lead of 1, and {float(found.expected):.4g} for one "
            "of -1."
        )
        return s.finding("margin-sign", message, found)
    for expression in s.expressions:
        s.meter.call["loss"] = expression
        if wrong := _averaging(s):
            return wrong
    s.meter.call["loss"] = s.expressions[0]
    if isinstance(verdict := _against_oracle(s), Finding):
        return verdict
    for lead in (-120.0, 120.0, -1e4, 1e4):
        pairs = s.pairs([min(lead, 0.0)], [min(-lead, 0.0)]) if s.is_dpo else s.pairs([lead], [0.0])
        if (found := s.meter.exact(measurements.pair_loss_finite, pairs=pairs)).wrong:
            message = f"The loss is {float(found.got)} for a lead of {lead:g}."
            return s.finding("loss-overflow", message, found, fails=overflow_fails)
    return verdict


def of_reward_model(s: Subject, kind: str) -> Outcome | None:
    """Check the loss of chosen and rejected rewards that a model comes with; None if it has none."""
    given, method = s.loaded.loss, ""
    if given is None or (given.origin is Origin.BESIDE and kind != "reward"):
        names = [
            name for name in dir(type(s.model)) if "loss" in name and callable(getattr(type(s.model), name))
        ]
        if not (method := next((name for name in names if takes_rewards(getattr(s.model, name))), "")):
            return None
        given = Loaded(s.model, s.loaded.name, recipe=s.loaded.recipe)
    loss = PairLoss(given, s.options, method, columns=s.shape == [1, 1])
    outcome = pair_loss(loss, overflow_fails=False)
    s.facts.unchecked += loss.facts.unchecked
    if isinstance(outcome, Finding):
        outcome.evidence.recipe = given.recipe
    return outcome
