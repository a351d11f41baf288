"""A row's output must not depend on its padding, on its company, or on the ids under its mask."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from hypothesis import strategies as st

from headcheck.auditing.anatomy import states_at
from headcheck.auditing.checks.pooling import head_of
from headcheck.auditing.findings import Evidence, Finding, ModelError, Outcome, Skip
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch, alone, gap, outputs
from headcheck.auditing.subject import Subject
from headcheck.auditing.vocabulary import Row
from headcheck.properties.strategies import TokenBatch, seeds, token_batches

LONG_ROW, LONG_PADDING = 300, 512


def drawn_rows(s: Subject) -> st.SearchStrategy[list[Row]]:
    """One to four texts of up to ten words. Where the model takes pairs of texts, some are pairs."""
    words = s.vocabulary
    pairs = words.tokenizer is not None and ("types" in s.sample or s.kind == "cross-encoder")

    def rows(drawn: TokenBatch, paired: bool) -> list[Row]:
        picks = [ids[mask].tolist() for ids, mask in zip(drawn.ids, drawn.mask, strict=True)]
        return [words.cut(words.row(p, paired * (len(p) // 2)), words.max_length - 1) for p in picks]

    return st.builds(
        rows, token_batches(len(words.words), max_len=10), st.booleans() if pairs else st.just(False)
    )


def padded_rows(s: Subject, side: str) -> st.SearchStrategy[Batch]:
    words = s.vocabulary

    def pad(rows: list[Row], extra: int) -> Batch:
        return words.batch(rows[:1], side, min(len(rows[0].ids) + extra, words.max_length))

    return st.builds(pad, drawn_rows(s), st.integers(1, 12))


def padded_corners(s: Subject, side: str, long: bool) -> Iterator[Batch]:
    """Little text in much padding, and much text in little."""
    words = s.vocabulary
    for length, width in [
        (0, 0),
        (s.length, 40),
        *([(s.length, LONG_PADDING), (LONG_ROW, LONG_ROW + 9)] * long),
    ]:
        row = words.sized(min(length, words.max_length - 1))
        yield words.batch([row], side, min(max(width, len(row.ids) + 1), words.max_length))


def _compare(s: Subject, batch: Batch) -> Evidence | None:
    try:
        found = s.meter.measure(measurements.together_and_alone, batch=batch)
    except ModelError as error:
        try:  # it is the batch's fault only if each row runs alone, and so does a row of its width
            for single in [
                s.rows(len(batch["mask"][0])),
                *(alone(batch, i) for i in range(len(batch["mask"]))),
            ]:
                s.meter.run(outputs, batch=single)
        except ModelError:
            return None
        return s.meter.raising(measurements.together_and_alone, error, batch=batch)
    return found if found.expected.isfinite().all() else None


def _repadded(s: Subject, batch: Batch, seed: int) -> Batch:
    """The batch with ordinary tokens under the mask."""
    words = s.vocabulary
    donor = words.sized(words.shortest + 3, seed % len(words.words), 7).ids
    fills = np.random.default_rng(seed).choice(
        donor[words.prefix : len(donor) - words.suffix], np.shape(batch["ids"])
    )
    return batch | {"ids": np.where(batch["mask"], batch["ids"], fills).tolist()}


def _backbone_fault(s: Subject, batch: Batch, side: str) -> str | None:
    """How padding changes the hidden states of real tokens; without a site, the output."""
    real = torch.tensor(batch["mask"][0]).bool()

    def states(given: Batch, keep: torch.Tensor = real) -> torch.Tensor:
        out: torch.Tensor = s.meter.run(states_at if s.anatomy.site else outputs, batch=given)[0]
        if s.anatomy.site or (s.per_token and all(given["mask"][0])):
            return out.reshape(len(keep), -1)[keep]
        return out.view(-1, s.width)

    padded = states(batch)
    moved = gap(padded, states(alone(batch, 0), real[real]))
    if moved <= 1e-5 * float(padded.abs().max()):
        return None
    if gap(padded, states(batch | {"mask": [[1] * len(real)]})) <= 1e-3 * moved:
        if s.anatomy.site or s.per_token:
            return "mask-ignored"
        return "padding-changes-output"
    if side == "left" and gap(padded, states(_repadded(s, batch, 0))) <= 1e-3 * moved:
        return "position-shift"
    return "backbone-leak" if s.anatomy.site or s.per_token else "padding-changes-output"


def _diagnose(s: Subject, found: Evidence, side: str) -> str:
    if found.raised:
        return "padding-raises"
    if not found.got.isfinite().all():
        return "nan-from-padding"
    words = s.vocabulary
    with contextlib.suppress(ModelError):
        fault = head_of(s).padding_fault(side) if s.anatomy.site and not s.per_token else None
        if (
            fault
            and words.model_pad_id not in (None, words.pad_id)
            and words.model_pad_id < (words.size or 0)
        ):
            batch = found.arguments["batch"]
            own = np.where(batch["mask"], batch["ids"], words.model_pad_id).tolist()
            if (retry := _compare(s, batch | {"ids": own})) and not retry.wrong:
                return "pad-id-mismatch"
        return fault or _backbone_fault(s, found.arguments["batch"], side) or "head-reads-padding"
    return "padding-changes-output"


def need_padding(s: Subject) -> None:
    if s.takes_texts:
        raise Skip("it takes texts and pads them itself; batch-company covers that")
    if s.faults & {"no-pad-id", "pad-id-out-of-range"}:
        raise Skip("there is no usable pad id")


def _one_side(s: Subject, side: str) -> Outcome:
    need_padding(s)
    own = side == s.side
    found = s.search(
        padded_rows(s, side), lambda batch: _compare(s, batch), padded_corners(s, side, long=own)
    )
    s.facts[side] = "safe" if not found else "refused" if found.raised else "unsafe"
    if not found:
        return f"{side} padding is safe"
    if found.raised and not own:
        raise Skip(f"the model refuses {side} padding ({found.raised})")
    fault = _diagnose(s, found, side)
    message = (
        f"Padding a row on the {side} {'makes the model raise' if found.raised else 'changes its output'}."
    )
    if fault == "pad-id-mismatch":
        message += (
            f" The tokenizer's pad id is {s.vocabulary.pad_id} and the config's {s.vocabulary.model_pad_id}."
        )
    if not s.vocabulary.gives_mask:
        message += " The tokenizer gives no attention_mask: see its model_input_names."
    return s.finding(
        fault, message + ("" if own else f" This model is padded on the {s.side}."), found, fails=own
    )


def padding(s: Subject) -> Outcome:
    return _one_side(s, s.side)


def padding_other_side(s: Subject) -> Outcome:
    return _one_side(s, s.other_side)


def batch_company(s: Subject) -> Outcome:
    words = s.vocabulary
    # Where padding is already at fault, rows of one length still show whether rows affect each other.
    level = s.facts.get(s.side, "safe") != "safe" or bool(s.faults & {"no-pad-id", "pad-id-out-of-range"})

    def company(rows: list[Row]) -> Batch:
        rows = rows if len(rows) > 1 else [*rows, words.sized(len(rows[0].ids) + 1, 3)]
        return words.batch([words.cut(row, min(len(r.ids) for r in rows)) for row in rows] if level else rows)

    def compare(batch: Batch) -> Evidence | None:
        found = _compare(s, batch)
        return None if found and found.raised and "no-pad-id" in s.faults else found

    crowds = [[words.sized(words.shortest + (3 * i + 2) % 7, i) for i in range(count)] for count in (3, 17)]
    found = s.search(drawn_rows(s).map(company), compare, map(company, crowds))
    if not found:
        return "among rows of equal length" if level else ""
    batch, fault = found.arguments["batch"], "rows-interact"
    if not all(map(all, batch["mask"])):
        equal = _compare(s, s.rows(s.length, len(batch["mask"])))
        if found.raised or not found.got.isfinite().all():
            fault = "padding-raises" if found.raised else "nan-from-padding"
        elif s.takes_texts and not (equal and equal.wrong):
            fault = "padding-changes-output"
    message = "A row's output in a batch is not its output alone."
    if s.takes_texts:
        return s.finding(fault, message, found, texts=batch["texts"])
    return s.finding(
        fault, "The model raises on a batch of rows that run alone." if found.raised else message, found
    )


def masked_ids(s: Subject) -> Outcome:
    need_padding(s)

    def compare(batches: tuple[Batch, Batch]) -> Evidence | None:
        with contextlib.suppress(ModelError):
            found = s.meter.measure(measurements.two_batches, batch=batches[0], other=batches[1])
            return found if found.expected.isfinite().all() else None
        return None

    pairs = st.builds(lambda batch, seed: (batch, _repadded(s, batch, seed)), padded_rows(s, s.side), seeds())
    if not (found := s.search(pairs, compare)):
        return ""
    earlier: Finding | None = next(
        (f for f in s.found.get("padding", []) if f.fault != "pad-id-mismatch"), None
    )
    message = "Other ids under the mask change the output. The tokenizer never puts them there."
    return s.finding(earlier.fault if earlier else "reads-ids-under-mask", message, found, fails=False)
