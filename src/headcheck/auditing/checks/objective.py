"""What a real step's loss asks for: the next token, unseen, by a formula that agrees with its oracle."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.checks.causality import SEES_FUTURE
from headcheck.auditing.checks.losses import DOUBLE_SOFTMAX, LABELS_NOT_SHIFTED, WRONG_ACTIVATION
from headcheck.auditing.checks.updates import finding
from headcheck.auditing.standalone.calling import head_model, is_a
from headcheck.auditing.standalone.copying import copy_module
from headcheck.auditing.standalone.documents import (
    Pass,
    document_places,
    has_labels,
    passes,
    predicted_tokens,
)
from headcheck.auditing.standalone.stepping import Steps, batches, collates_at_random, judged, steps
from headcheck.auditing.standalone.watching.graphs import Term
from headcheck.auditing.standalone.watching.trace import Trace
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script, trace_of_run
from headcheck.oracles.arrays import log_softmax
from headcheck.oracles.objectives import dpo_loss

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
TARGET_FAULTS = (LABELS_NOT_SHIFTED, LABELS_SHIFTED_TWICE, TARGETS_REACH_LOGITS, SEES_FUTURE)
REAL_LOSS_FAULTS = (REFERENCE_IS_POLICY, DOUBLE_SOFTMAX, WRONG_ACTIVATION, LOSS_BROADCASTS)
SQUASHING = ("Softmax", "Sigmoid")
LOSS_DIFFERS = Fault(
    "loss-differs",
    "The loss has another denominator or other targets than its formula, or DPO's reference scores come "
    "from other rows or another model.",
    f"Give Trainer a compute_loss_func, or turn precompute_ref_log_probs off. {UPGRADE}",
)
NO_ORACLE = "only a Trainer's next-token loss and DPO have an oracle here"
# Settings under which DPO's loss is another formula.
DPO_VARIANTS = ("rpo_alpha", "ld_alpha", "use_weighting", "reference_free", "label_smoothing")
# By how much further ahead the loss looks than it should: the fault, and what each position is to give.
MISALIGNMENTS = {
    -1: (LABELS_NOT_SHIFTED, "the token that it reads"),
    1: (LABELS_SHIFTED_TWICE, "the token after the next"),
}


@check("targets", on=(Run, Script), faults=TARGET_FAULTS)
def targets(run: Run) -> Outcome:
    """Targets are shifted once, and do not reach the logits."""
    seen = [one.targets for one in trace_of_run(run).backwards if one.targets]
    [(shift, count)] = collections.Counter(one.shift for one in seen).most_common(1) or [(None, 0)]
    if shift is None or count < len(seen) / 2:
        raise Inapplicable("the loss was not seen to ask for tokens that the model reads")
    first = next(one for one in seen if one.shift == shift)
    leaks = [one.leaks for one in seen if one.shift == shift and one.leaks is not None]
    if shift == 2:
        fault, message = LABELS_SHIFTED_TWICE, "Each position is trained to give the token after the next."
    elif shift == 1 and any(leaks):
        fault, message = SEES_FUTURE, "A position's logits depend on the next token, which is its target."
    elif shift == 1 or (leaks and not any(leaks)):
        return "shifted once" + (", and out of the logits' sight" if leaks else "")
    elif shift == 0 and not first.also_shifted and (first.classes != -100).float().mean() > 0.3:
        fault = LABELS_NOT_SHIFTED
        message = "The targets equal the inputs, and the model does not shift them: it learns to copy."
    else:
        where = "its own target" if shift == 0 else "its target one place earlier"
        fault, message = TARGETS_REACH_LOGITS, f"Each position reads {where}, so it learns to copy."
    return finding(fault, message, ids=first.ids[0].tolist()[:12], targets=first.classes[0].tolist()[:12])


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


@check("real-loss", on=(Run, Script), faults=REAL_LOSS_FAULTS)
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
        # `objective` judges a Trainer's, or says why not.
        kind = Skip if run.trainer is None else Inapplicable
        raise kind("the loss is not made of torch's loss functions")
    for fault, message in dict(filter(None, map(formula_fault, terms))).items():
        yield finding(fault, message)
    yield ", ".join(dict.fromkeys(term.chain[0] for term in terms))


def log_likelihood(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> float:
    """The sum of log p of the targets under logits of [N, V], mixed with the mean over V by `smoothing`."""
    z = log_softmax(logits.detach().cpu().double())
    return float((1 - smoothing) * z[range(len(z)), targets.tolist()].sum() + smoothing * z.mean(-1).sum())


def step_and_model(run: Run, rows: list[int]) -> tuple[Steps, Any]:
    """One step on these rows, and the copy of the model that made it."""
    models: list[Any] = []
    return steps(run, rows, len(rows), prepare=models.append), models[0].eval()


def has_plain_loss(run: Run) -> bool:
    """Whether the trainer and the model are stock ones, with no term beside the cross-entropy."""
    model = head_model(run.model)
    homes = {type(run.trainer).compute_loss.__module__, type(model).__module__}
    stock = all(home.split(".")[0] in ("transformers", "trl") for home in homes)
    terms = any(value for key, value in vars(model.config).items() if "z_loss" in key or "aux_loss" in key)
    own = callable(vars(run.trainer).get("compute_loss_func"))
    return stock and not terms and not own and "nll" in str(run.setting("loss_type") or "nll")


def token_objective(run: Run, batch: Mapping[str, Any], rows: list[int]) -> Outcome:
    """The reported loss is the mean of -log p over the labelled tokens."""
    ids, labels = batch["input_ids"], batch["labels"]
    if head_model(run.model).config.is_encoder_decoder:  # its decoder's inputs are already shifted
        learned, targets, right, inputs = labels != -100, labels, 0, dict(batch)
    else:
        learned = predicted_tokens(ids, labels) if labels.shape == ids.shape else None
        targets, right, inputs = ids, 1, {key: value for key, value in batch.items() if key != "labels"}
    if learned is None or not learned[:, 2:].any():
        raise Skip(NO_ORACLE)
    step, model = step_and_model(run, rows)
    with torch.no_grad():
        logits = model(**{"use_cache": False} | inputs).logits
    if logits.shape[:2] != learned.shape:
        raise Skip("the model adds positions of its own")

    def oracles(shift: int) -> list[float]:
        row, place = learned.nonzero(as_tuple=True)
        row, place = row[place >= shift], place[place >= shift]
        smoothing = run.setting("label_smoothing_factor")
        total = -log_likelihood(logits[row, place - shift], targets[row, place], smoothing)
        # Some releases count a row's first label, which nothing predicts.
        return [total / count for count in (len(row), int((labels != -100).sum()))]

    def error(shift: int) -> float:
        return min(abs((step.loss or 0) / value - 1) for value in oracles(shift))

    found = judged(run, error(right))
    found.tolerance /= 5  # a loss is far less noisy than its gradient
    if not found.wrong:
        return "next-token prediction"
    numbers = f"The loss is {step.loss:.6g}, and NumPy gives {oracles(right)[0]:.6g}"
    for further, (fault, what) in MISALIGNMENTS.items():
        if right + further >= 0 and error(right + further) <= found.tolerance:
            message = f"{numbers}: each position is trained to give {what}."
            return Finding(fault, message, found, {"rows": rows})
    if not has_plain_loss(run):
        raise Skip("the loss is one of its own, or has further terms")
    return Finding(LOSS_DIFFERS, f"{numbers}.", found, {"rows": rows})


def answer_scores(model: Any, calls: list[Pass]) -> Any:
    """For each document of these calls, alone, the sum of log p over the tokens that the step scored."""
    scores = []
    for call in calls:
        for row, documents in enumerate(document_places(call.inputs)):
            for places in documents:
                ids, scored = call.inputs["input_ids"][row, places], call.scored[row, places][:-1]
                with torch.no_grad():
                    logits = model(input_ids=ids[None]).logits[0, :-1]
                if scored.any():
                    scores.append(log_likelihood(logits[scored], ids[1:][scored]))
    return np.array(scores)


def dpo_objective(run: Run) -> Outcome:
    """The reported loss is -log sigmoid(beta * margin) on the tokens that the step scores."""
    divergence = run.setting("f_divergence_type", "reverse_kl")
    plain = getattr(divergence, "value", divergence) == "reverse_kl"
    plain = plain and not any(map(run.setting, DPO_VARIANTS))
    own = not type(run.trainer).__module__.startswith("trl.")
    if own or not plain or run.setting("loss_type") not in ("sigmoid", ["sigmoid"]):
        raise Skip("only DPO's plain sigmoid loss has an oracle")
    rows = run.ragged(3)[1:]
    step, policy = step_and_model(run, rows)
    calls = [call for call in passes(run, rows, 1) if call.inputs.get("input_ids") is not None]
    scores = answer_scores(policy, calls)  # chosen, rejected, chosen, rejected
    if len(scores) != 2 * len(rows):
        raise Skip("the chosen and rejected sequences could not be told apart")
    reference = copy_module(run.trainer.ref_model or run.model, shrink=run.shrink).eval()
    references = [answer_scores(reference, calls)]
    if run.trainer.ref_model is None and hasattr(reference, "disable_adapter"):
        with reference.disable_adapter():  # releases differ on whether an adapter is part of the reference
            references.append(answer_scores(reference, calls))
    beta = run.setting("beta")
    values = [dpo_loss(scores[::2], scores[1::2], old[::2], old[1::2], beta) for old in references]
    if not (found := judged(run, min(abs((step.loss or 0) / value - 1) for value in values))).wrong:
        return "DPO"
    message = f"Off its reference, the policy's loss is {step.loss:.6g}, and NumPy gives {values[0]:.6g}."
    return Finding(LOSS_DIFFERS, message, found, {"rows": rows})


@check(
    "objective", on=Run, needs=["real-loss"], faults=[LOSS_DIFFERS, LABELS_NOT_SHIFTED, LABELS_SHIFTED_TWICE]
)
def objective(run: Run) -> Outcome:
    """A Trainer's loss equals next-token prediction, or DPO's formula, in NumPy."""
    if run.earlier["real-loss"].found(REFERENCE_IS_POLICY):
        raise Skip("the reference is the policy")
    if is_a(run.trainer, "trl", "DPOTrainer"):
        return dpo_objective(run)
    model, rows = head_model(run.model), run.ragged(2)
    if run.trainer is None or model is None or run.generates or collates_at_random(run):
        raise Skip(NO_ORACLE)
    batch = batches(run, rows, 2)[0]
    if not has_labels(batch) or model.get_output_embeddings() is None:
        raise Skip(NO_ORACLE)
    return token_objective(run, batch, rows)
