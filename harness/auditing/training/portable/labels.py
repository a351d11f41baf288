"""Checks that the tokens which get a loss are those that the data and the settings ask for."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headcheck.auditing.training.portable.company import document_places, passes, real_tokens
from headcheck.auditing.training.portable.results import Difference, DoesNotApply, NotRun, Verdict
from headcheck.auditing.training.portable.setups import RAW_ROWS, Setup, comes_from, first_part, head_model
from headcheck.auditing.training.portable.stepping import batches
from headcheck.auditing.training.portable.wanted import Flags, Wanted, wanted_from

COMPLAINTS = {
    "padding-labelled": "padding has a label",
    "empty-row": "no token has a label",
    "end-of-text-unlabelled": "the end-of-text token has no label",
    "end-of-text-missing": "no end-of-text token follows the text",
    "end-of-text-doubled": "a second end-of-text token follows the text",
    "start-doubled": "the start token comes twice",
    "prompt-labelled": "tokens that are to be left out, such as the prompt's, have labels",
    "answer-unlabelled": "tokens that are to be learned have no label",
    "text-lost": "the text fits the limits, but does not reach the model whole",
    "too-long": "the model reads more tokens than max_length",
}


class Seen(NamedTuple):
    """A document as the model gets it, without padding, and which of its tokens are predicted."""

    ids: list[int]
    learned: list[bool]


class Epoch(NamedTuple):
    """The documents of some rows. `causal` is whether their labels are their own next tokens."""

    documents: list[Seen]
    complaints: list[tuple[str, list[int]]]
    causal: bool


def predicted_tokens(ids: Tensor, labels: Tensor) -> Tensor | None:
    """Which tokens are targets, if the labels are the ids themselves, shifted by one or not."""
    kept = labels != -100
    if torch.equal(labels[kept], ids[kept]):
        return kept
    ahead = kept[:, :-1]
    return (
        torch.cat([kept[:, :1] & False, ahead], 1)
        if torch.equal(labels[:, :-1][ahead], ids[:, 1:][ahead])
        else None
    )


def read_batch(
    setup: Setup, inputs: Mapping[str, Any], learned: Tensor, epoch: Epoch, may_be_empty: bool
) -> None:
    """Add a batch's documents to `epoch`, with complaints of empty rows and labelled padding."""
    pad, eos = setup.token("pad"), setup.token("eos")
    for row, documents in enumerate(document_places(inputs)):
        ids, flags = inputs["input_ids"][row].tolist(), learned[row].tolist()
        if pad not in (eos, setup.token("bos")):
            documents = [[place for place in places if ids[place] != pad] for places in documents]
        elif inputs.get("attention_mask") is None:  # only the first of a last run of them is real
            documents = [
                [p for p in places if set(ids[max(places[0], p - 1) : places[-1] + 1]) != {pad}]
                for places in documents
            ]
        real = {place for places in documents for place in places}
        if any(flag and place not in real for place, flag in enumerate(flags)):
            epoch.complaints.append(("padding-labelled", ids))
        if not may_be_empty and not any(
            flags[place] for places in documents for place in places[epoch.causal :]
        ):
            epoch.complaints.append(("empty-row", ids))
        epoch.documents.extend(
            Seen([ids[p] for p in places], [flags[p] for p in places]) for places in documents if places
        )


def read_epoch(setup: Setup) -> Epoch:
    """The documents of the sampled rows: by the batches' labels, or by where a real step's loss looks."""
    rows, model = list(range(len(first_part(setup.pool)))), head_model(setup.model)
    collated = [] if setup.generates else batches(setup, rows, max(2, min(setup.batch_size, 8)))
    if collated and all(
        isinstance(b, Mapping) and all(torch.is_tensor(b.get(k)) for k in ("input_ids", "labels"))
        for b in collated
    ):
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            epoch = Epoch([], [], False)
            for batch in collated:
                read_batch(
                    setup,
                    {"input_ids": batch["labels"], "attention_mask": batch["labels"] != -100},
                    batch["labels"] != -100,
                    epoch,
                    False,
                )
            return epoch
        if all(
            batch["labels"].shape == batch["input_ids"].shape and not batch["labels"].is_floating_point()
            for batch in collated
        ):
            targets = [predicted_tokens(batch["input_ids"], batch["labels"]) for batch in collated]
            masked = bool(getattr(setup.collator, "mlm", False))
            epoch = Epoch([], [], not masked and all(target is not None for target in targets))
            for batch, target in zip(collated, targets, strict=True):
                read_batch(
                    setup,
                    batch,
                    target if epoch.causal and target is not None else batch["labels"] != -100,
                    epoch,
                    masked,
                )
            return epoch
    if not comes_from(setup.trainer, "trl"):
        raise DoesNotApply("the batches have no labels for tokens")
    epoch = Epoch([], [], model.get_output_embeddings() is not None)
    rows = rows if len(rows) <= RAW_ROWS else setup.ragged(RAW_ROWS)
    for call in passes(setup, rows + rows[: len(rows) % 2], 2, moved=False):
        if call.inputs.get("input_ids") is not None and call.inputs["input_ids"].shape == call.scored.shape:
            learned = (
                call.scored.roll(1, 1) & real_tokens(call.inputs).roll(1, 1)
                if epoch.causal
                else call.scored & False
            )
            learned[:, 0] = False
            read_batch(setup, call.inputs, learned, epoch, not epoch.causal or setup.generates)
    if not epoch.documents:
        raise NotRun("the tokens that a step reads could not be seen")
    return epoch


def judge_place(
    setup: Setup, wanted: Wanted, spelling: tuple[list[int], Flags], seen: Seen, start: int, whole: bool
) -> set[str]:
    """What is wrong with a sequence whose core was found at `start` of a document."""
    (ids, flags), eos, bos = spelling, setup.token("eos"), setup.token("bos")
    first, last = core_of(setup, ids)
    end, found = start + last - first, set()
    ends = next((i for i, token in enumerate(seen.ids[end:]) if token != eos), len(seen.ids) - end)
    expected = flags[first : last + min(ends, len(ids) - last)]
    for place, flag in enumerate(expected, start):
        if place and flag is not None and flag != seen.learned[place]:
            found.add(
                "prompt-labelled"
                if not flag
                else "end-of-text-unlabelled"
                if seen.ids[place] == eos
                else "answer-unlabelled"
            )
    if bos is not None and bos != eos and first < 2 and seen.ids[max(0, start - 2) : start] == [bos, bos]:
        found.add("start-doubled")
    if whole and not wanted.open_ended:
        closed = wanted.chat and eos in ids[-3:]
        unmarked = setup.setting("packing") and "packing_strategy" not in vars(setup.trainer.args)
        cut = setup.setting("packing") and end == len(seen.ids) and end >= (length_limit(setup) or 0)
        if ends > max(len(ids) - last, not closed) + bool(unmarked and eos == bos):
            found.add("end-of-text-doubled")
        elif not ends and not cut and (wanted.needs_end or last < len(ids)):
            found.add("end-of-text-missing")
    return found


def core_of(setup: Setup, ids: list[int]) -> tuple[int, int]:
    """Where a sequence's text begins and ends, between any start and end-of-text tokens."""
    first = next((i for i, token in enumerate(ids) if token != setup.token("bos")), 0)
    return first, next((i + 1 for i in reversed(range(len(ids))) if ids[i] != setup.token("eos")), len(ids))


def length_limit(setup: Setup) -> int | None:
    limit: int | None = (
        vars(setup.trainer.args).get("max_seq_length") or setup.setting("max_length")
        if setup.trainer
        else None
    )
    return limit


def fits(setup: Setup, wanted: Wanted) -> bool:
    """Whether no limit on length, with room for special tokens, touches this sequence."""
    size = len(wanted.spellings[0][0])
    parts = {"max_prompt_length": wanted.prompt, "max_completion_length": size - wanted.prompt}
    limits = [(length_limit(setup), size), *((setup.setting(name), part) for name, part in parts.items())]
    return all(limit is None or part + 2 <= limit for limit, part in limits)


def compare_rows(setup: Setup, rows: Any, epoch: Epoch) -> Iterator[tuple[set[str] | None, list[int]]]:
    """For each sequence that the rows ask for, its faults where it fares best, or None if it is not there."""
    texts = ["".join(map(chr, seen.ids)) for seen in epoch.documents]
    for row in rows:
        sequences = wanted_from(setup, row)
        whole = all(fits(setup, wanted) for wanted in sequences)
        for wanted in sequences:
            verdicts = []
            for ids, flags in wanted.spellings:
                keep = slice(None if whole else max(8, (length_limit(setup) or 0) - 2))
                first, last = core_of(setup, ids[keep])
                core = "".join(map(chr, ids[first:last]))
                for text, seen in zip(texts, epoch.documents, strict=True):
                    if core and (start := text.find(core)) >= 0:
                        verdicts.append(
                            (
                                judge_place(setup, wanted, (ids[keep], flags[keep]), seen, start, whole),
                                seen.ids,
                            )
                        )
            if verdicts or whole:
                yield (
                    min(verdicts, key=lambda verdict: len(verdict[0]))
                    if verdicts
                    else (None, wanted.spellings[0][0])
                )


def spelled(setup: Setup, ids: list[int]) -> str:
    return str(ids) if setup.tokenizer is None else str(setup.tokenizer.decode([i for i in ids if i >= 0]))


def tally(setup: Setup, complaints: list[tuple[str, list[int]]], total: int) -> list[Difference]:
    """One difference for each kind of complaint, with the shortest sequence that shows it."""
    found = []
    for fault, count in collections.Counter(fault for fault, _ in complaints).items():
        text = spelled(setup, min((ids for kind, ids in complaints if kind == fault), key=len))
        example = {"sequence": text if len(text) < 200 else f"{text[:95]} ... {text[-95:]}"}
        found.append(
            Difference(fault, f"In {count} of {total} sequences, {COMPLAINTS[fault]}.", count, 0, example)
        )
    return found


def labels(setup: Setup) -> Verdict:
    """End-of-text is learned, masked tokens and padding are not, and no row is empty."""
    epoch, eos = read_epoch(setup), setup.token("eos")
    complaints = list(epoch.complaints)
    if epoch.causal:
        for ids, learned in epoch.documents:
            if any(
                ids[i] == eos != ids[i - 1] and learned[i - 1] and not learned[i] for i in range(2, len(ids))
            ):
                complaints.append(("end-of-text-unlabelled", ids))
        rows = [row for row in first_part(setup.pool) if isinstance(row, Mapping) and "input_ids" in row]
        complaints += [
            ("prompt-labelled", ids)
            for faults, ids in compare_rows(setup, rows, epoch)
            if "prompt-labelled" in (faults or ())
        ]
    found = tally(setup, complaints, len(epoch.documents))
    setup.memo["label faults"] = {one.fault for one in found}
    stops = {eos, *(setup.tokenizer.get_added_vocab().values() if setup.tokenizer is not None else ())} - {
        setup.token("bos")
    } | {eos}
    if (
        epoch.causal
        and eos is not None
        and not any(stops.intersection(seen.ids[1:]) for seen in epoch.documents)
    ):
        message = f"None of {len(epoch.documents)} sequences holds an end-of-text token."
        found.append(
            Difference(
                "no-end-of-text",
                message,
                len(epoch.documents),
                0,
                {"sequence": spelled(setup, epoch.documents[0].ids[-40:])},
                False,
            )
        )
    return found or f"{len(epoch.documents)} sequences"


def raw_data(setup: Setup) -> Verdict:
    """What reaches the model is the raw text, once, with the labels that the trainer's settings ask for."""
    if not comes_from(setup.trainer, "trl"):
        raise DoesNotApply("the rows are read as they were given, which the labels check covers")
    built = setup.again
    if "train_dataset" not in built.given:
        raise NotRun("the data that the trainer was given could not be seen")
    epoch = read_epoch(built)
    verdicts = list(compare_rows(built, built.given["train_dataset"], epoch))
    if not any(faults is not None for faults, _ in verdicts):
        raise NotRun("no raw row was recognised among the tokens that the model reads")
    complaints = [(fault, ids) for faults, ids in verdicts for fault in sorted(faults or ())]
    if (
        not built.setting("packing") or built.setting("packing_strategy", "wrapped") != "wrapped"
    ):  # that cuts anywhere
        read = "".join("".join(spelled(built, seen.ids) for seen in epoch.documents).split())
        lost = [ids for faults, ids in verdicts if faults is None]
        complaints += [
            ("text-lost", ids)
            for ids in lost
            if "".join(spelled(built, ids[slice(*core_of(built, ids))]).split()) not in read
        ]
    cuts_itself = (
        not built.given.get("data_collator") and not built.setting("dataset_kwargs") and not built.generates
    )
    if cuts_itself and (limit := length_limit(built)):
        complaints += [("too-long", seen.ids) for seen in epoch.documents if len(seen.ids) > limit + 2]
    if repeated := setup.memo.get("label faults", set()) & {fault for fault, _ in complaints}:
        complaints = [(fault, ids) for fault, ids in complaints if fault not in repeated]
        if not complaints:
            raise NotRun("it shows only what the labels check has found")
    return (
        tally(built, complaints, len(verdicts))
        or f"{sum(faults is not None for faults, _ in verdicts)} sequences traced to their raw rows"
    )
