"""Reading the documents that a run gives its model, and which of their tokens get a loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headcheck.auditing.training.portable.company import document_places, passes, real_tokens
from headcheck.auditing.training.portable.results import DoesNotApply, NotRun
from headcheck.auditing.training.portable.setups import RAW_ROWS, Setup, comes_from, first_part, head_model
from headcheck.auditing.training.portable.stepping import batches, collates_at_random

Complaint = tuple[str, list[int]]  # a fault, and the ids of a sequence that has it


class Seen(NamedTuple):
    """A document as the model gets it, without padding, and which of its tokens are predicted."""

    ids: list[int]
    learned: list[bool]


class Epoch(NamedTuple):
    """The documents of some rows. `causal` is whether their labels are their own next tokens."""

    documents: list[Seen]
    complaints: list[Complaint]
    causal: bool


def has_labels(batch: Any) -> bool:
    """Whether a batch is a dict with ids and labels."""
    return isinstance(batch, Mapping) and all(torch.is_tensor(batch.get(k)) for k in ("input_ids", "labels"))


def predicted_tokens(ids: Tensor, labels: Tensor) -> Tensor | None:
    """Which tokens are targets, if the labels are the ids themselves, shifted by one or not."""
    kept = labels != -100
    if torch.equal(labels[kept], ids[kept]):
        return kept
    ahead = kept[:, :-1]
    if torch.equal(labels[:, :-1][ahead], ids[:, 1:][ahead]):
        return torch.cat([kept[:, :1] & False, ahead], 1)
    return None


def without_pads(setup: Setup, ids: list[int], places: list[int], masked: bool) -> list[int]:
    """A document's places, less the run of pads at its end. The first of those may be real tokens."""
    pad = setup.token("pad")
    text = [n for n, place in enumerate(places) if ids[place] != pad]
    if not text:
        return []
    also_real = pad in (setup.token("eos"), setup.token("bos"))
    return places[0 if masked or also_real else text[0] : text[-1] + 1 + masked + also_real]


def read_batch(
    setup: Setup, inputs: Mapping[str, Any], learned: Tensor, epoch: Epoch, may_be_empty: bool
) -> None:
    """Add a batch's documents to `epoch`, with complaints of empty rows and labelled padding."""
    masked = inputs.get("attention_mask") is not None
    for row, padded in enumerate(document_places(inputs)):
        ids, flags = inputs["input_ids"][row].tolist(), learned[row].tolist()
        documents = [places for whole in padded if (places := without_pads(setup, ids, whole, masked))]
        real = {place for places in documents for place in places}
        if any(flag and place not in real for place, flag in enumerate(flags)):
            epoch.complaints.append(("padding-labelled", ids))
        targets = (place for places in documents for place in places[epoch.causal :])
        if not may_be_empty and not any(flags[place] for place in targets):
            epoch.complaints.append(("empty-row", ids))
        for places in documents:
            epoch.documents.append(Seen([ids[p] for p in places], [flags[p] for p in places]))


def epoch_of_labels(setup: Setup, collated: list[Any]) -> Epoch | None:
    """The documents by the batches' labels, if those are labels of tokens."""
    if not all(
        has_labels(b) and b["labels"].ndim == 2 and not b["labels"].is_floating_point() for b in collated
    ):
        return None
    if getattr(getattr(head_model(setup.model), "config", None), "is_encoder_decoder", False):
        collated = [
            {"input_ids": b["labels"], "attention_mask": b["labels"] != -100, "labels": b["labels"]}
            for b in collated
        ]
        causal, drawn, targets = False, False, []
    elif all(batch["labels"].shape == batch["input_ids"].shape for batch in collated):
        targets = [t for b in collated if (t := predicted_tokens(b["input_ids"], b["labels"])) is not None]
        drawn = collates_at_random(setup)
        causal = len(targets) == len(collated) and not drawn
    else:
        return None
    epoch = Epoch([], [], causal)
    for i, batch in enumerate(collated):
        read_batch(setup, batch, targets[i] if causal else batch["labels"] != -100, epoch, may_be_empty=drawn)
    return epoch


def epoch_of_steps(setup: Setup, rows: list[int]) -> Epoch:
    """The documents by the states that real steps send a gradient to, for trainers that make no labels."""
    epoch = Epoch([], [], head_model(setup.model).get_output_embeddings() is not None)
    for call in passes(setup, rows + rows[: len(rows) % 2], 2, moved=False):
        if call.inputs.get("input_ids") is not None and call.inputs["input_ids"].shape == call.scored.shape:
            learned = (call.scored & real_tokens(call.inputs) & epoch.causal).roll(1, 1)
            learned[:, 0] = False
            read_batch(setup, call.inputs, learned, epoch, may_be_empty=not epoch.causal or setup.generates)
    if not epoch.documents:
        raise NotRun("the tokens that a step reads could not be seen")
    return epoch


def read_epoch(setup: Setup) -> Epoch:
    """The documents of the sampled rows."""
    rows = list(range(len(first_part(setup.pool))))
    if not setup.generates and (epoch := epoch_of_labels(setup, batches(setup, rows, 4))):
        return epoch
    if not comes_from(setup.trainer, "trl"):
        raise DoesNotApply("the batches have no labels for tokens")
    return epoch_of_steps(setup, rows if len(rows) <= RAW_ROWS else setup.ragged(RAW_ROWS))
