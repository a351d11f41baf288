"""What a real step's loss asks for: the next token, which its logits cannot see, by a sound formula."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from headcheck.auditing.check import Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.checks.causality import SEES_FUTURE
from headcheck.auditing.checks.losses import DOUBLE_SOFTMAX, LABELS_NOT_SHIFTED, WRONG_ACTIVATION
from headcheck.auditing.checks.updates import finding
from headcheck.auditing.standalone.watching.graphs import Term
from headcheck.auditing.standalone.watching.trace import Trace
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script, trace_of_run

LABELS_SHIFTED_TWICE = Fault(
    "labels-shifted-twice",
    "The labels, or the decoder's inputs, are shifted before a loss that shifts them again.",
    "Shift in one place. A causal model of transformers takes labels that equal its input ids.",
)
TARGETS_REACH_LOGITS = Fault(
    "targets-reach-logits",
    "The model is given what it is to predict: a decoder reads its targets unshifted, the shift goes the "
    "wrong way, or masked tokens are not replaced.",
    "Give a decoder targets[:, :-1], and score it against targets[:, 1:].",
)
REFERENCE_IS_POLICY = Fault(
    "reference-is-policy",
    "The reference is the model that trains, or shares its weights, so every log-ratio is zero.",
    "Give it a frozen copy.deepcopy(model), made before training, or switch the adapter off for it.",
)
LOSS_BROADCASTS = Fault(
    "loss-broadcasts",
    "Predictions of [B, 1] meet targets of [B], or the reverse, so every row is scored against every target.",
    "Give both one shape, as with predictions.squeeze(-1).",
)
SQUASHING = ("Softmax", "Sigmoid")


@check(
    "targets",
    on=(Run, Script),
    faults=[LABELS_NOT_SHIFTED, LABELS_SHIFTED_TWICE, TARGETS_REACH_LOGITS, SEES_FUTURE],
)
def targets(run: Run) -> Outcome:
    """Targets are shifted once, and do not reach the logits."""
    seen = [one.targets for one in trace_of_run(run).backwards if one.targets]
    [(shift, count)] = collections.Counter(one.shift for one in seen).most_common(1) or [(None, 0)]
    if shift is None or count < len(seen) / 2:
        raise Inapplicable("the loss was not seen to ask for tokens that the model reads")
    first = next(one for one in seen if one.shift == shift)
    example: dict[str, Any] = {"ids": first.ids[0].tolist()[:12], "targets": first.classes[0].tolist()[:12]}
    leaks = [one.leaks for one in seen if one.shift == shift and one.leaks is not None]
    if shift == 2:
        return finding(
            LABELS_SHIFTED_TWICE, "Each position is trained to give the token after the next.", **example
        )
    if shift == 1 and any(leaks):
        return finding(
            SEES_FUTURE, "A position's logits depend on the next token, which is its target.", **example
        )
    if shift == 1 or (leaks and not any(leaks)):
        return "shifted once" + (", and out of the logits' sight" if leaks else "")
    if shift == 0 and not first.also_shifted and (first.classes != -100).float().mean() > 0.3:
        message = "The targets equal the inputs, and the model does not shift them: it learns to copy."
        return finding(LABELS_NOT_SHIFTED, message, **example)
    where = "its own target" if shift == 0 else "its target one place earlier"
    return finding(TARGETS_REACH_LOGITS, f"Each position reads {where}, so it learns to copy.", **example)


def formula_fault(term: Term) -> tuple[Fault, str] | None:
    """What is wrong with the input of a loss function, if the graph shows it."""
    loss, given, earlier = [*term.chain, "", ""][:3]
    if (loss, given) == ("NllLoss", "LogSoftmax") and earlier in SQUASHING:
        return DOUBLE_SOFTMAX, f"The cross-entropy is given the output of a {earlier.lower()}."
    if loss == "BinaryCrossEntropyWithLogits" and given in SQUASHING:
        return WRONG_ACTIVATION, f"A loss that takes logits is given the output of a {given.lower()}."
    if loss == "NllLoss" and given in ("Addmm", "Mm", *SQUASHING):
        return WRONG_ACTIVATION, "nll_loss is given scores that are no log-probabilities."
    if loss in ("MseLoss", "SmoothL1Loss", "HuberLoss") and given == "Expand":
        return LOSS_BROADCASTS, "The predictions are broadcast against targets of another shape."
    return None


def has_no_reference(trace: Trace) -> bool:
    """Whether every step makes one call twice with the same result, and has a loss of ln 2 or 0."""
    for one in trace.backwards:
        # If nothing learns, a true copy stays equal too. Only one with the same weights is then at fault.
        calls = collections.Counter(
            (forward.inputs, forward.output, bool(trace.reached) or id(next(forward.module.parameters())))
            for forward in one.forwards
        )
        divisor = round(math.log(2) / one.loss, 3) if one.loss else 0
        if max(calls.values(), default=0) < 2 or divisor % 1:
            return False
    return len(trace.updates) > 1 and bool(trace.changed or not trace.reached)


@check(
    "real-loss",
    on=(Run, Script),
    faults=[REFERENCE_IS_POLICY, DOUBLE_SOFTMAX, WRONG_ACTIVATION, LOSS_BROADCASTS],
)
def real_loss(run: Run) -> Iterator[Finding | str]:
    """A step's loss function is given what it expects, and a reference is not the policy itself."""
    trace = trace_of_run(run)
    if has_no_reference(trace):
        losses = [one.loss for one in trace.backwards]
        stays = "ln 2" if losses[-1] else "0"
        message = f"The reference is the policy: both give the same outputs, and the loss stays at {stays}."
        yield finding(REFERENCE_IS_POLICY, message, losses=losses[:6])
        return
    if not (terms := [term for one in trace.backwards for term in one.terms]):
        kind = (
            Skip if run.trainer is None else Inapplicable
        )  # `objective` judges a Trainer's, or says why not
        raise kind("the loss is not made of torch's loss functions")
    for fault, message in dict(filter(None, map(formula_fault, terms))).items():
        yield finding(fault, message)
    yield ", ".join(dict.fromkeys(term.chain[0] for term in terms))
