"""The check of a step's loss against NumPy: next-token prediction, sequence to sequence, and DPO."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.training.portable.company import Pass, document_places, passes
from headcheck.auditing.training.portable.copying import copy_module
from headcheck.auditing.training.portable.epochs import has_labels, predicted_tokens
from headcheck.auditing.training.portable.results import Difference, NotRun, Verdict
from headcheck.auditing.training.portable.setups import Setup, comes_from, head_model
from headcheck.auditing.training.portable.stepping import Steps, allowed, batches, collates_at_random, steps

NO_ORACLE = "only next-token losses and DPO are compared here: audit the model for its own loss"
# Settings under which DPO's loss is another formula.
DPO_VARIANTS = ("rpo_alpha", "ld_alpha", "use_weighting", "reference_free", "label_smoothing")
# By how much further ahead the loss looks than it should: the fault, and what each position is to give.
MISALIGNMENTS = {
    -1: ("labels-not-shifted", "the token that it reads"),
    1: ("labels-shifted-twice", "the token after the next"),
}


def log_probabilities(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Any:
    """log p of each target under logits of [N, V], in float64, mixed with the mean over V by `smoothing`."""
    z = logits.detach().cpu().double().numpy()
    z = z - z.max(-1, keepdims=True)
    z = z - np.log(np.exp(z).sum(-1, keepdims=True))
    return (1 - smoothing) * z[np.arange(len(z)), targets.cpu().numpy()] + smoothing * z.mean(-1)


def step_and_model(setup: Setup, rows: list[int]) -> tuple[Steps, Any]:
    """One step on these rows, and the copy of the model that made it."""
    models: list[Any] = []
    return steps(setup, rows, len(rows), prepare=models.append), models[0].eval()


def has_plain_loss(setup: Setup) -> bool:
    """Whether the trainer and the model are stock ones, with no term beside the cross-entropy."""
    model = head_model(setup.model)
    homes = {type(setup.trainer).compute_loss.__module__, type(model).__module__}
    stock = all(home.split(".")[0] in ("transformers", "trl") for home in homes)
    terms = any(value for key, value in vars(model.config).items() if "z_loss" in key or "aux_loss" in key)
    own = callable(vars(setup.trainer).get("compute_loss_func"))
    return stock and not terms and not own and "nll" in str(setup.setting("loss_type") or "nll")


def token_loss(setup: Setup, batch: Mapping[str, Any], rows: list[int]) -> Verdict:
    """The reported loss is the mean of -log p over the labelled tokens."""
    ids, labels = batch["input_ids"], batch["labels"]
    if head_model(setup.model).config.is_encoder_decoder:  # its decoder's inputs are already shifted
        learned, targets, right, inputs = labels != -100, labels, 0, dict(batch)
    else:
        learned = predicted_tokens(ids, labels) if labels.shape == ids.shape else None
        targets, right, inputs = ids, 1, {key: value for key, value in batch.items() if key != "labels"}
    if learned is None or not learned[:, 2:].any():
        raise NotRun(NO_ORACLE)
    step, model = step_and_model(setup, rows)
    with torch.no_grad():
        logits = model(**{"use_cache": False} | inputs).logits
    if logits.shape[:2] != learned.shape:
        raise NotRun("the model adds positions of its own")

    def oracles(shift: int) -> list[float]:
        row, place = learned.nonzero(as_tuple=True)
        row, place = row[place >= shift], place[place >= shift]
        smoothing = setup.setting("label_smoothing_factor")
        total = -log_probabilities(logits[row, place - shift], targets[row, place], smoothing).sum()
        # Some releases count a row's first label, which nothing predicts.
        return [float(total / count) for count in (len(row), int((labels != -100).sum()))]

    def error(shift: int) -> float:
        return min(abs((step.loss or 0) / value - 1) for value in oracles(shift))

    tolerance = allowed(setup) / 5  # a loss is far less noisy than its gradient
    if error(right) <= tolerance:
        return "next-token prediction"
    numbers = f"The loss is {step.loss:.6g}, and NumPy gives {oracles(right)[0]:.6g}"
    for further, (fault, what) in MISALIGNMENTS.items():
        if right + further >= 0 and error(right + further) <= tolerance:
            message = f"{numbers}: each position is trained to give {what}."
            return [Difference(fault, message, error(right), tolerance, {"rows": rows})]
    if not has_plain_loss(setup):
        raise NotRun("the loss is one of its own, or has further terms")
    return [Difference("loss-differs", f"{numbers}.", error(right), tolerance, {"rows": rows})]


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
                    scores.append(log_probabilities(logits[scored], ids[1:][scored]).sum())
    return np.array(scores)


def dpo_loss(setup: Setup) -> Verdict:
    """The reported loss is -log sigmoid(beta * margin) on the tokens that the step scores."""
    divergence = setup.setting("f_divergence_type", "reverse_kl")
    plain = getattr(divergence, "value", divergence) == "reverse_kl"
    plain = plain and not any(map(setup.setting, DPO_VARIANTS))
    own = not type(setup.trainer).__module__.startswith("trl.")
    if own or not plain or setup.setting("loss_type") not in ("sigmoid", ["sigmoid"]):
        raise NotRun("only DPO's plain sigmoid loss has an oracle")
    rows = setup.ragged(3)[1:]
    step, policy = step_and_model(setup, rows)
    calls = [call for call in passes(setup, rows, 1) if call.inputs.get("input_ids") is not None]
    scores = answer_scores(policy, calls)  # chosen, rejected, chosen, rejected
    if len(scores) != 2 * len(rows):
        raise NotRun("the chosen and rejected sequences could not be told apart")
    reference = copy_module(setup.trainer.ref_model or setup.model, shrink=setup.shrink).eval()
    gains = [scores - answer_scores(reference, calls)]
    if setup.trainer.ref_model is None and hasattr(reference, "disable_adapter"):
        with reference.disable_adapter():  # releases differ on whether an adapter is part of the reference
            gains.append(scores - answer_scores(reference, calls))
    values = [float(np.logaddexp(0, -setup.setting("beta") * (g[0::2] - g[1::2])).mean()) for g in gains]
    if (error := min(abs((step.loss or 0) / value - 1) for value in values)) <= allowed(setup):
        return "DPO"
    message = f"Off its reference, the policy's loss is {step.loss:.6g}, and NumPy gives {values[0]:.6g}."
    return [Difference("loss-differs", message, error, allowed(setup), {"rows": rows})]


def objective(setup: Setup) -> Verdict:
    """The loss that a step reports equals its formula in NumPy."""
    if comes_from(setup.trainer, "trl", "DPOTrainer"):
        return dpo_loss(setup)
    model, rows = head_model(setup.model), setup.ragged(2)
    if setup.trainer is None or model is None or setup.generates or collates_at_random(setup):
        raise NotRun(NO_ORACLE)
    batch = batches(setup, rows, 2)[0]
    if not has_labels(batch) or model.get_output_embeddings() is None:
        raise NotRun(NO_ORACLE)
    return token_loss(setup, batch, rows)
