"""Checks that a row trains the same whatever shares its batch, or its packed sequence."""

import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headcheck.auditing.training.portable.results import (
    Difference,
    DoesNotApply,
    NotRun,
    Verdict,
    gap_from_span,
    relative_gap,
)
from headcheck.auditing.training.portable.setups import Setup, first_part, head_model
from headcheck.auditing.training.portable.stepping import allowed, batches, collates_at_random, steps


class Pass(NamedTuple):
    """One call of the backbone in a real step. `scored` marks the states that the loss depends on."""

    backbone: Any
    inputs: dict[str, Any]
    states: Tensor
    scored: Tensor


def passes(setup: Setup, rows: list[int], batch: int, moved: bool = True) -> list[Pass]:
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

    if head_model(setup.model) is not None:
        steps(setup, rows, batch, prepare=watch, moved=moved)
    return seen


def real_tokens(inputs: Mapping[str, Any]) -> Tensor:
    """Which positions the attention mask keeps: all of them if there is none."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    return (
        mask.bool() if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids).bool()
    )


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


def packed_documents(
    setup: Setup, call: Pass, collated: Mapping[str, Any]
) -> tuple[list[list[list[int]]], bool]:
    """The documents of each row of a call, without padding, and whether the batch marks where they begin."""
    ids, pad = call.inputs["input_ids"], setup.token("pad")
    same = "position_ids" in collated and torch.equal(collated["input_ids"].to(ids), ids)
    rows = document_places(collated if same else call.inputs)
    rows = [[places for places in row if (ids[i, places] != pad).any()] for i, row in enumerate(rows)]
    if any(len(row) > 1 for row in rows) or not setup.packs:
        return rows, True
    for i, row in enumerate(rows):
        stops = [n + 1 for n, place in enumerate(row[0]) if ids[i, place] == setup.token("eos")]
        ends = [0, *stops, len(row[0])]
        rows[i] = [row[0][a:b] for a, b in itertools.pairwise(ends) if b > a + 1]
    return rows, False


def packing(setup: Setup) -> Verdict:
    """In a real step, the documents of a packed row get the states and labels that they get alone."""
    rows = setup.ragged(4)
    collated = {} if setup.generates else batches(setup, rows, 4)[0]
    collated = collated if isinstance(collated, Mapping) and "input_ids" in collated else {}
    errors, crossings, marked = [], 0, True
    example: dict[str, Any] = {"rows": rows}
    for call in passes(setup, rows, 4):
        if (ids := call.inputs.get("input_ids")) is None or ids.shape != call.scored.shape:
            continue
        documents, marked = packed_documents(setup, call, collated)
        for row, row_documents in enumerate(documents):
            for before, places in itertools.pairwise(row_documents):
                with torch.no_grad():
                    alone = call.backbone(input_ids=ids[row, places][None])[0][0]
                errors.append(relative_gap(call.states[row, places], alone))
                crossings += bool(call.scored[row, before[-1]])
        cache = call.inputs.get("use_cache")
        example["use_cache"] = (
            getattr(head_model(setup.model).config, "use_cache", False) if cache is None else cache
        )
        example["attention mask given"] = call.inputs.get("attention_mask") is not None
    if not errors:
        joined = collated and any(len(row) > 1 for row in document_places(collated))
        raise (NotRun if joined or setup.packs else DoesNotApply)(
            "no row was seen to hold more than one document"
        )
    found, worst = [], max(errors)
    setup.memo["documents leak"] = worst > allowed(setup)
    if not marked:
        message = (
            f"Nothing marks where the packed documents begin, and their states are up to {worst:.0%} off."
        )
        meant = setup.setting("packing") and setup.setting("packing_strategy", "wrapped") == "wrapped"
        return [Difference("packed-without-boundaries", message, worst, allowed(setup), example, not meant)]
    if worst > allowed(setup):
        message = f"Packed documents see those before them, and their states are up to {worst:.0%} off."
        found.append(Difference("documents-attend-across", message, worst, allowed(setup), example))
    if crossings and head_model(setup.model).get_output_embeddings() is not None:
        message = f"The first tokens of {crossings} packed documents are predicted from the ends of others."
        found.append(Difference("label-across-documents", message, crossings, 0, {"rows": rows}))
    return found or f"{len(errors)} documents that follow another"


def pad_embedding_matters(setup: Setup, rows: list[int]) -> Verdict:
    """For batches that all have one width: what the pad token is embedded as has no effect on a step."""
    pad, padded = setup.token("pad"), []

    def shift(module: Any, inputs: Any, output: Tensor) -> Any:
        padded.append(bool((inputs[0] == pad).any()))
        return output + (inputs[0] == pad)[..., None] * torch.linspace(-1, 1, output.shape[-1]).to(output)

    def disturb(model: Any) -> None:
        head_model(model).get_input_embeddings().register_forward_hook(shift)

    if pad in (None, setup.token("eos"), setup.token("bos")):
        raise NotRun("every batch has the same width, and the pad is also a real token")
    disturbed, plain = steps(setup, rows, len(rows), prepare=disturb), steps(setup, rows, len(rows))
    if not any(padded):
        raise DoesNotApply("no row was padded")
    if (error := relative_gap(disturbed.mean, plain.mean)) <= allowed(setup):
        return "the pad token's embedding has no effect"
    message = f"Another embedding for the pad token changes the gradient by {error:.1%}."
    return [Difference("padding-changes-step", message, error, allowed(setup), {"rows": rows})]


def tokens_read(calls: list[Pass]) -> int:
    """How many tokens the masks of these calls keep, or 0 if one has no mask."""
    if any(call.inputs.get(key) is None for call in calls for key in ("input_ids", "attention_mask")):
        return 0
    return sum(int(real_tokens(call.inputs).sum()) for call in calls)


def company(setup: Setup) -> Verdict:
    """Short rows are scored at the same tokens, with the same states, alone and beside long rows."""
    if collates_at_random(setup):
        raise NotRun("the collator draws at random")
    if setup.memo.get("documents leak"):
        raise NotRun("packed documents already see each other")
    order = setup.ragged(max(4, min(16, len(first_part(setup.pool)))))
    rows, tolerance = order[:2] + order[-2:], allowed(setup)
    example = {"short rows": rows[:2], "long rows": rows[2:]}
    apart, together = passes(setup, rows, 2), passes(setup, rows, 4)
    if not any(call.scored.any() for call in apart):
        # With no backbone to watch only the gradient is left, and a loss that couples rows changes that too.
        error = gap_from_span(steps(setup, rows, 4).mean, steps(setup, rows, 2).gradients)
        message = f"Short and long rows together give a gradient {error:.1%} off any weighting of their own."
        found = Difference("padding-changes-step", message, error, tolerance, example, fails=False)
        return [found] if error > tolerance else "by the gradient"
    if (kept := tokens_read(together)) < (own := tokens_read(apart)):
        message = f"Beside long rows, short rows are cut: {kept} of {own} tokens reach the model."
        return [Difference("truncated-by-company", message, own - kept, 0, example)]
    alone, mixed = (torch.cat([c.states[c.scored] for c in calls]).double() for calls in (apart, together))
    if len(mixed) != len(alone):
        message = f"Four rows are scored at {len(mixed)} positions in one batch, and at {len(alone)} in two."
        fault = "padding-scored" if len(mixed) > len(alone) else "truncated-by-company"
        # The softmax of every stock head for spans runs over the padding too.
        usual = "QuestionAnswering" in type(head_model(setup.model)).__name__
        return [Difference(fault, message, abs(len(mixed) - len(alone)), 0, example, fails=not usual)]
    error = float((torch.cdist(mixed, alone).min(1).values / mixed.norm(dim=1).clamp(min=1e-12)).max())
    if error > tolerance:
        message = f"Beside long rows, the states that short rows are scored on are up to {error:.1%} off."
        return [Difference("padding-changes-step", message, error, tolerance, example)]
    if len({call.states.shape[1] for call in apart + together}) == 1:
        return pad_embedding_matters(setup, rows)
    return f"at {len(alone)} scored positions"
