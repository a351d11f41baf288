"""Read the documents that a run gives its model, and which of their tokens get a loss."""

import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headcheck.auditing.check import Inapplicable, Skip
from headcheck.auditing.standalone.calling import head_model, is_a
from headcheck.auditing.standalone.stepping import batches, collates_at_random, steps
from headcheck.auditing.subjects.run import RAW_ROWS, Run
from headcheck.auditing.subjects.scripts import trace_of_run


class Pass(NamedTuple):
    """One call of the backbone in a real step. `scored` marks the states that the loss depends on."""

    backbone: Any
    inputs: dict[str, Any]
    states: Tensor
    scored: Tensor


def passes(run: Run, rows: list[int], batch: int, moved: bool = True) -> list[Pass]:
    """The calls of the backbone that an epoch over these rows sends a gradient through."""
    seen: list[Pass] = []

    def watch(model: Any) -> None:
        backbone = head_model(model).base_model
        if list(dict(backbone.named_children())) == ["decoder"]:  # as in OPT, whose head calls it directly
            backbone = backbone.decoder
        forward = backbone.forward

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            states, names = output[0], inspect.signature(forward).parameters
            inputs = dict(zip(names, args, strict=False)) | kwargs
            if states.ndim == 3 and torch.is_grad_enabled():
                states.requires_grad_().register_hook(
                    lambda gradient: seen.append(Pass(forward, inputs, states.detach(), gradient.any(-1)))
                )
            return output

        backbone.forward = watched

    if head_model(run.model) is not None:
        steps(run, rows, batch, prepare=watch, moved=moved)
    return seen


def real_tokens(inputs: Mapping[str, Any]) -> Tensor:
    """Which positions the attention mask keeps: all of them if there is none."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    return (mask if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids)).bool()


def document_places(inputs: Mapping[str, Any]) -> list[list[list[int]]]:
    """For each row, the places of each of its documents. One begins where the position ids start again."""
    ids, positions = inputs["input_ids"], inputs.get("position_ids")
    known = isinstance(positions, Tensor) and positions.shape == ids.shape
    found = []
    for row, real in enumerate(real_tokens(inputs)):
        places = real.nonzero().flatten().tolist()
        counts = inputs["position_ids"][row, places].tolist() if known else places
        cuts = [0, *(i for i in range(1, len(places)) if counts[i] <= counts[i - 1]), len(places)]
        found.append([places[a:b] for a, b in itertools.pairwise(cuts) if b > a])
    return found


class Seen(NamedTuple):
    """A document as the model gets it, without padding, and which of its tokens are predicted."""

    ids: list[int]
    learned: list[bool]


class Epoch(NamedTuple):
    """The documents of some rows. `causal` is whether their labels are their own next tokens."""

    documents: list[Seen]
    labelled_padding: list[list[int]]  # the ids of each row in which padding has a label
    empty_rows: list[list[int]]  # and of each in which no token has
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


def without_pads(run: Run, ids: list[int], places: list[int], masked: bool) -> list[int]:
    """A document's places, less the run of pads at its end. The first of those may be real tokens."""
    pad = run.token("pad")
    text = [n for n, place in enumerate(places) if ids[place] != pad]
    if not text:
        return []
    also_real = pad in (run.token("eos"), run.token("bos"))
    kept_pads = int(masked) + int(also_real)
    return places[0 if kept_pads else text[0] : text[-1] + 1 + kept_pads]


def read_batch(
    run: Run, inputs: Mapping[str, Any], learned: Tensor, epoch: Epoch, may_be_empty: bool
) -> None:
    """Add a batch's documents to `epoch`, with complaints of empty rows and labelled padding."""
    masked = inputs.get("attention_mask") is not None
    for row, padded in enumerate(document_places(inputs)):
        ids, flags = inputs["input_ids"][row].tolist(), learned[row].tolist()
        documents = [places for whole in padded if (places := without_pads(run, ids, whole, masked))]
        real = {place for places in documents for place in places}
        if any(flag and place not in real for place, flag in enumerate(flags)):
            epoch.labelled_padding.append(ids)
        targets = (place for places in documents for place in places[1 if epoch.causal else 0 :])
        if not may_be_empty and not any(flags[place] for place in targets):
            epoch.empty_rows.append(ids)
        for places in documents:
            epoch.documents.append(Seen([ids[p] for p in places], [flags[p] for p in places]))


def epoch_of_labels(run: Run, collated: list[Any]) -> Epoch | None:
    """The documents by the batches' labels, if those are labels of tokens."""
    if not all(has_labels(batch) for batch in collated):
        return None
    labels = [batch["labels"] for batch in collated]
    if any(some.ndim != 2 or some.is_floating_point() for some in labels):
        return None
    if getattr(getattr(head_model(run.model), "config", None), "is_encoder_decoder", False):
        collated = [{"input_ids": some, "attention_mask": some != -100, "labels": some} for some in labels]
        causal, drawn, targets = False, False, []
    elif all(batch["labels"].shape == batch["input_ids"].shape for batch in collated):
        targets = [t for b in collated if (t := predicted_tokens(b["input_ids"], b["labels"])) is not None]
        drawn = collates_at_random(run)
        causal = len(targets) == len(collated) and not drawn
    else:
        return None
    epoch = Epoch([], [], [], causal)
    for i, batch in enumerate(collated):
        read_batch(run, batch, targets[i] if causal else batch["labels"] != -100, epoch, may_be_empty=drawn)
    return epoch


def epoch_of_steps(run: Run, rows: list[int]) -> Epoch:
    """The documents by the states that real steps send a gradient to, for trainers that make no labels."""
    epoch = Epoch([], [], [], head_model(run.model).get_output_embeddings() is not None)
    for call in passes(run, rows + rows[: len(rows) % 2], 2, moved=False):
        if call.inputs.get("input_ids") is not None and call.inputs["input_ids"].shape == call.scored.shape:
            learned = (call.scored & real_tokens(call.inputs) & epoch.causal).roll(1, 1)
            learned[:, 0] = False
            read_batch(run, call.inputs, learned, epoch, may_be_empty=not epoch.causal or run.generates)
    if not epoch.documents:
        raise Skip("the tokens that a step reads could not be seen")
    return epoch


def pad_among(batches_of_ids: list[Tensor]) -> int | None:
    """The id that pads these batches on the right: it comes only in runs of several lengths at rows' ends."""
    rows = [row for ids in batches_of_ids for row in ids.tolist()]
    for pad in {row[-1] for row in rows if row[-2:-1] == row[-1:]}:
        ends: list[list[int]] = [row[row.index(pad, 1) :] if pad in row[1:] else [] for row in rows]
        lengths = [len(end) for end in ends]
        if all(set(end) <= {pad} for end in ends) and len(set(lengths)) > 1 and sum(lengths) > 4:
            return int(pad)
    return None


def epoch_of_trace(run: Run) -> Epoch:
    """The documents by what the real steps' losses were seen to ask of each position."""
    if not (seen := [one.targets for one in trace_of_run(run).backwards if one.targets]):
        raise Inapplicable("the loss was not seen to have a target for each token")
    epoch, pad = Epoch([], [], [], all(one.shift == 1 for one in seen)), pad_among([one.ids for one in seen])
    for one in seen:
        real = one.mask
        if real is None:  # the first of a run of pads may be a real end-of-text token
            real = torch.ones_like(one.ids).bool() if pad is None else (one.ids == pad).cumsum(1) < 2
        for ids, classes, kept in zip(one.ids, one.classes, real, strict=True):
            if (classes[~kept] != -100).any():
                epoch.labelled_padding.append(ids.tolist())
            tokens, learned = ids[kept].tolist(), (classes[kept] != -100).tolist()
            if epoch.causal and tokens:
                if not any(learned):
                    epoch.empty_rows.append(ids.tolist())
                tokens += classes[kept][-1:].tolist() if learned[-1] else []
                learned = [False, *learned][: len(tokens)]
            epoch.documents.append(Seen(tokens, learned))
    return epoch


def read_epoch(run: Run) -> Epoch:
    """The documents of the sampled rows."""
    rows = list(range(len(run.rows)))
    if rows and not run.generates and (epoch := epoch_of_labels(run, batches(run, rows, 4))):
        return epoch
    if not is_a(run.trainer, "trl"):
        return epoch_of_trace(run)
    return epoch_of_steps(run, rows if len(rows) <= RAW_ROWS else run.ragged(RAW_ROWS))
