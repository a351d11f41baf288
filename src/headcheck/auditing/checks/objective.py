"""A step's loss against the oracles: next-token prediction, sequence to sequence, and DPO."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.check import UPGRADE, Fault, Finding, Outcome, Skip, check
from headcheck.auditing.checks.losses import LABELS_NOT_SHIFTED
from headcheck.auditing.checks.targets import LABELS_SHIFTED_TWICE, REFERENCE_IS_POLICY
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
from headcheck.auditing.subjects.run import Run
from headcheck.oracles.arrays import log_softmax
from headcheck.oracles.objectives import dpo_loss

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
            return Finding(
                fault, f"{numbers}: each position is trained to give {what}.", found, {"rows": rows}
            )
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
    values = [
        dpo_loss(scores[::2], scores[1::2], old[::2], old[1::2], run.setting("beta")) for old in references
    ]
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
