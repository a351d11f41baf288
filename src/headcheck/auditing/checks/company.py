"""A row trains the same whatever shares its batch, or its packed sequence."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.comparison import Comparison, gap_from_span, relative_gap
from headcheck.auditing.standalone.calling import head_model
from headcheck.auditing.standalone.documents import Pass, document_places, passes, real_tokens
from headcheck.auditing.standalone.stepping import batches, collates_at_random, judged, steps
from headcheck.auditing.subjects.run import Run, extent

DOCUMENTS_ATTEND_ACROSS = Fault(
    "documents-attend-across",
    "Only the position ids mark the documents, and the model ignores them: because it is also given a mask "
    "of ones or a cache, or because its architecture or attention does not support packing.",
    "Pass no attention_mask and set use_cache=False. If that is not enough, do not pack.",
)
PACKED_WITHOUT_BOUNDARIES = Fault(
    "packed-without-boundaries",
    "Documents are joined with no position ids that start again, so each attends to those before it.",
    'Pack with packing_strategy="bfd", keep the seq_lengths column, or do not pack.',
)
LABEL_ACROSS_DOCUMENTS = Fault(
    "label-across-documents",
    "The first token of a packed document has a label, so the end of another is trained to predict it.",
    "Set the labels to -100 wherever the position id is 0.",
)
PADDING_CHANGES_STEP = Fault(
    "padding-changes-step",
    "The attention mask does not reach the model, or padding on the left shifts absolute positions.",
    "Pass attention_mask to every call of the model, and pad on the right.",
)
PADDING_SCORED = Fault(
    "padding-scored",
    "Padded positions count in the loss. With padding on the left, the last pad is also trained to predict "
    "the first token.",
    "Pad labels with -100, and pad on the right.",
)
TRUNCATED_BY_COMPANY = Fault(
    "truncated-by-company",
    "The batch is cut after it is padded, so short rows lose tokens to make room for padding.",
    f"Truncate each row before padding, or raise max_length above the longest row. {UPGRADE}",
)
PACKING_FAULTS = (DOCUMENTS_ATTEND_ACROSS, PACKED_WITHOUT_BOUNDARIES, LABEL_ACROSS_DOCUMENTS)
STEP_FAULTS = (PADDING_CHANGES_STEP, PADDING_SCORED, TRUNCATED_BY_COMPANY)


def packed_documents(run: Run, call: Pass, collated: Mapping[str, Any]) -> tuple[list[list[list[int]]], bool]:
    """The documents of each row of a call, without padding, and whether the batch marks where they begin."""
    ids, pad = call.inputs["input_ids"], run.token("pad")
    same = "position_ids" in collated and torch.equal(collated["input_ids"].to(ids), ids)
    rows = document_places(collated if same else call.inputs)
    rows = [[places for places in row if (ids[i, places] != pad).any()] for i, row in enumerate(rows)]
    if any(len(row) > 1 for row in rows) or not run.packs:
        return rows, True
    for i, row in enumerate(rows):
        stops = [n + 1 for n, place in enumerate(row[0]) if ids[i, place] == run.token("eos")]
        ends = [0, *stops, len(row[0])]
        rows[i] = [row[0][a:b] for a, b in itertools.pairwise(ends) if b > a + 1]
    return rows, False


@check("packing", on=Run, faults=PACKING_FAULTS)
def packing(run: Run) -> Iterator[Finding | str]:
    """In a real step, a packed row equals its documents alone. Wrapped packing only warns."""
    rows, model = run.ragged(4), head_model(run.model)
    collated = {} if run.generates else batches(run, rows, 4)[0]
    collated = collated if isinstance(collated, Mapping) and "input_ids" in collated else {}
    errors, crossings, marked = [], 0, True
    example: dict[str, Any] = {"rows": rows}
    for call in passes(run, rows, 4):
        if (ids := call.inputs.get("input_ids")) is None or ids.shape != call.scored.shape:
            continue
        documents, marked = packed_documents(run, call, collated)
        for row, row_documents in enumerate(documents):
            for before, places in itertools.pairwise(row_documents):
                with torch.no_grad():
                    single = call.backbone(input_ids=ids[row, places][None])[0][0]
                errors.append(relative_gap(call.states[row, places], single))
                crossings += int(call.scored[row, before[-1]])
        cache = call.inputs.get("use_cache")
        example["use_cache"] = getattr(model.config, "use_cache", False) if cache is None else cache
        example["attention mask given"] = call.inputs.get("attention_mask") is not None
    if not errors:
        is_packed = run.packs or (collated and any(len(row) > 1 for row in document_places(collated)))
        raise (Skip if is_packed else Inapplicable)("no row was seen to hold more than one document")
    found = judged(run, max(errors))
    run.result.facts["documents leak"], off = found.wrong, f"their states are up to {found.error:.0%} off"
    if not marked:
        message = f"Nothing marks where the packed documents begin, and {off}."
        yield Finding(PACKED_WITHOUT_BOUNDARIES, message, found, example, fails=not run.wraps)
    elif found.wrong:
        message = f"Packed documents see those before them, and {off}."
        yield Finding(DOCUMENTS_ATTEND_ACROSS, message, found, example)
    if marked and crossings and model.get_output_embeddings() is not None:
        message = f"The first tokens of {crossings} packed documents are predicted from the ends of others."
        yield Finding(LABEL_ACROSS_DOCUMENTS, message, Comparison(crossings), {"rows": rows})
    yield f"{len(errors)} documents that follow another"


def pad_embedding_matters(run: Run, rows: list[int]) -> Outcome:
    """For batches that all have one width: what the pad token is embedded as has no effect on a step."""
    pad, padded = run.token("pad"), []

    def shift(module: Any, inputs: Any, output: Tensor) -> Any:
        padded.append(bool((inputs[0] == pad).any()))
        return output + (inputs[0] == pad)[..., None] * torch.linspace(-1, 1, output.shape[-1]).to(output)

    def disturb(model: Any) -> None:
        head_model(model).get_input_embeddings().register_forward_hook(shift)

    if pad in (None, run.token("eos"), run.token("bos")):
        raise Skip("every batch has the same width, and the pad is also a real token")
    disturbed, plain = steps(run, rows, len(rows), prepare=disturb), steps(run, rows, len(rows))
    if not any(padded):
        raise Inapplicable("no row was padded")
    if not (found := judged(run, relative_gap(disturbed.mean, plain.mean))).wrong:
        return "the pad token's embedding has no effect"
    message = f"Another embedding for the pad token changes the gradient by {found.error:.1%}."
    return Finding(PADDING_CHANGES_STEP, message, found, {"rows": rows})


def tokens_read(calls: list[Pass]) -> int:
    """How many tokens the masks of these calls keep, or 0 if one has no mask."""
    if any(call.inputs.get(key) is None for call in calls for key in ("input_ids", "attention_mask")):
        return 0
    return sum(int(real_tokens(call.inputs).sum()) for call in calls)


@check("company", on=Run, needs=["packing"], faults=STEP_FAULTS)
def company(run: Run) -> Outcome:
    """Neither padding nor truncation of other rows changes a row's step."""
    if collates_at_random(run):
        raise Skip("the collator draws at random")
    if run.earlier["packing"].facts.get("documents leak"):
        raise Skip("packed documents already see each other")
    judged(run)  # the noise must be small
    order = run.ragged(max(4, min(16, len(run.rows))))
    rows, example = order[:2] + order[-2:], {"short rows": order[:2], "long rows": order[-2:]}
    apart, together = passes(run, rows, 2), passes(run, rows, 4)
    if not any(call.scored.any() for call in apart):
        if len({extent(run.rows[row]) for row in rows}) == 1:
            raise Inapplicable("the rows have one length")
        # With no backbone to watch only the gradient is left, and a loss that couples rows changes that too.
        error = gap_from_span(steps(run, rows, 4).mean, steps(run, rows, 2).gradients)
        if not (found := judged(run, error)).wrong:
            return "by the gradient"
        message = f"Short and long rows together give a gradient {error:.1%} off any weighting of their own."
        return Finding(PADDING_CHANGES_STEP, message, found, example, fails=False)
    if (kept := tokens_read(together)) < (own := tokens_read(apart)):
        message = f"Beside long rows, short rows are cut: {kept} of {own} tokens reach the model."
        return Finding(TRUNCATED_BY_COMPANY, message, Comparison(own - kept), example)
    single, mixed = (torch.cat([c.states[c.scored] for c in calls]).double() for calls in (apart, together))
    if more := len(mixed) - len(single):
        message = f"Four rows are scored at {len(mixed)} positions in one batch, and at {len(single)} in two."
        # The softmax of every stock head for spans runs over the padding too.
        fails = "QuestionAnswering" not in type(head_model(run.model)).__name__
        fault = PADDING_SCORED if more > 0 else TRUNCATED_BY_COMPANY
        return Finding(fault, message, Comparison(abs(more)), example, fails)
    error = float((torch.cdist(mixed, single).min(1).values / mixed.norm(dim=1).clamp(min=1e-12)).max())
    if (found := judged(run, error)).wrong:
        message = f"Beside long rows, the states that short rows are scored on are up to {error:.1%} off."
        return Finding(PADDING_CHANGES_STEP, message, found, example)
    if len({call.states.shape[1] for call in apart + together}) == 1:
        return pad_embedding_matters(run, rows)
    return f"at {len(single)} scored positions"
