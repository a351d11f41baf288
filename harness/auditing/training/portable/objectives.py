"""The check of a step's loss against NumPy: next-token prediction, sequence to sequence, and DPO."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.training.portable.company import document_places, passes
from headcheck.auditing.training.portable.copying import copy_module, switch_off_dropout
from headcheck.auditing.training.portable.epochs import has_labels, predicted_tokens
from headcheck.auditing.training.portable.results import Difference, NotRun, Verdict
from headcheck.auditing.training.portable.setups import Setup, comes_from, head_model
from headcheck.auditing.training.portable.stepping import Steps, allowed, batches, collates_at_random, steps

NO_ORACLE = "only next-token losses and DPO are compared here: audit the model for its own loss"
# Settings under which DPO's loss is another formula.
DPO_VARIANTS = (
    "rpo_alpha",
    "ld_alpha",
    "use_weighting",
    "reference_free",
    "label_smoothing",
    "force_use_ref_model",
)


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


def token_loss(setup: Setup, batch: Mapping[str, Any], rows: list[int]) -> Verdict:
    """The reported loss is the mean of -log p over the labelled tokens."""
    step, model = step_and_model(setup, rows)
    ids, labels = batch["input_ids"], batch["labels"]
    seq2seq = head_model(model).config.is_encoder_decoder
    learned = (
        labels != -100 if seq2seq else predicted_tokens(ids, labels) if labels.shape == ids.shape else None
    )
    if learned is None or step.loss is None or not learned[:, 2:].any():
        raise NotRun(NO_ORACLE)
    with torch.no_grad():
        logits = model(
            **{k: v for k, v in batch.items() if seq2seq or k != "labels"},
            **{} if "use_cache" in batch else {"use_cache": False},
        ).logits
    if logits.shape[:2] != learned.shape:
        raise NotRun("the model adds positions of its own")
    targets, right = labels if seq2seq else ids, 0 if seq2seq else 1

    def oracles(shift: int) -> list[float]:
        row, place = learned.nonzero(as_tuple=True)
        row, place = row[place >= shift], place[place >= shift]
        total = -log_probabilities(
            logits[row, place - shift], targets[row, place], setup.setting("label_smoothing_factor")
        ).sum()
        # Some releases count a row's first label, which nothing predicts.
        return [float(total / count) for count in (len(row), int((labels != -100).sum()))]

    errors = {shift: min(abs(step.loss / value - 1) for value in oracles(shift)) for shift in (0, 1, 2)}
    tolerance, example = allowed(setup) / 5, {"rows": rows}
    if errors[right] <= tolerance:
        return "next-token prediction"
    numbers = f"The loss is {step.loss:.6g}, and NumPy gives {oracles(right)[0]:.6g}"
    if (best := min(errors, key=errors.__getitem__)) != right and errors[best] <= tolerance:
        fault, what = (
            ("labels-not-shifted", "the token that it reads")
            if best < right
            else ("labels-shifted-twice", "the token after the next")
        )
        return [
            Difference(
                fault,
                f"{numbers}: each position is trained to give {what}.",
                errors[right],
                tolerance,
                example,
            )
        ]
    config = head_model(model).config
    own = type(setup.trainer).compute_loss.__module__.split(".")[0] not in (
        "transformers",
        "trl",
    ) or callable(vars(setup.trainer).get("compute_loss_func"))
    extra = any(value for key, value in vars(config).items() if "z_loss" in key or "aux_loss" in key)
    if (
        own
        or extra
        or not type(head_model(model)).__module__.startswith("transformers.")
        or "nll" not in str(setup.setting("loss_type") or "nll")
    ):
        raise NotRun("the loss is one of its own, or has further terms")
    return [Difference("loss-differs", f"{numbers}.", errors[right], tolerance, example)]


def dpo_loss(setup: Setup) -> Verdict:
    """The reported loss is -log sigmoid(beta * margin) on the tokens that the step scores."""
    kind, divergence = setup.setting("loss_type"), setup.setting("f_divergence_type", "reverse_kl")
    if (
        kind not in ("sigmoid", ["sigmoid"])
        or any(map(setup.setting, DPO_VARIANTS))
        or getattr(divergence, "value", divergence) != "reverse_kl"
    ):
        raise NotRun("only DPO's plain sigmoid loss has an oracle")
    rows = setup.ragged(3)[1:]
    step, policy = step_and_model(setup, rows)
    reference = copy_module(setup.trainer.ref_model or setup.model, shrink=setup.shrink).eval()
    switch_off_dropout(reference)
    adapted = setup.trainer.ref_model is None and hasattr(reference, "disable_adapter")

    def margins(without_adapter: bool) -> Any:
        gains = []
        for call in calls:
            for row, documents in enumerate(document_places(call.inputs)):
                for places in documents:
                    ids, scored = call.inputs["input_ids"][row, places], call.scored[row, places][:-1]
                    with (
                        torch.no_grad(),
                        reference.disable_adapter() if without_adapter else contextlib.nullcontext(),
                    ):
                        ours, theirs = (
                            m(input_ids=ids[None]).logits[0, :-1][scored] for m in (policy, reference)
                        )
                    gains.append(
                        (
                            log_probabilities(ours, ids[1:][scored])
                            - log_probabilities(theirs, ids[1:][scored])
                        ).sum()
                    )
        if len(gains) != 2 * len(rows):
            raise NotRun("the chosen and rejected sequences could not be told apart")
        return np.array(gains[0::2]) - np.array(gains[1::2])

    calls = [call for call in passes(setup, rows, 1) if call.inputs.get("input_ids") is not None]
    values = [
        float(np.logaddexp(0, -setup.setting("beta") * margins(off)).mean()) for off in {False, adapted}
    ]
    error = min(abs((step.loss or 0) / value - 1) for value in values)
    message = f"Off its reference, the policy's loss is {step.loss:.6g}, and NumPy gives {values[-1]:.6g}."
    return (
        [Difference("loss-differs", message, error, allowed(setup), {"rows": rows})]
        if error > allowed(setup)
        else "DPO"
    )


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
