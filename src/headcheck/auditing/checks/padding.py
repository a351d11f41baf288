"""A row's output must not depend on its padding, on its company, or on the ids under its mask."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from headcheck.auditing.anatomy import states_at
from headcheck.auditing.checks.pooling import head_of
from headcheck.auditing.findings import Evidence, Finding, Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.kinds import kind_of
from headcheck.auditing.meter import HALF
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch, alone, gap, outputs
from headcheck.auditing.results import Safety
from headcheck.auditing.subject import Subject, once
from headcheck.auditing.vocabulary import Row, setting
from headcheck.properties.strategies import TokenBatch, seeds, token_batches

# Kernels, windows and blocks make some widths special. Each pair is the real tokens, if many, and the width.
_CORNERS = [(0, 40), (0, 64), (0, 128), (0, 256), (0, 512), (300, 309)]
_HALF_CORNERS = [*((0, width) for width in (16, 32, 33, 64, 65, 96, 128, 129, 192, 256, 512)), (120, 128)]


def drawn_rows(s: Subject) -> st.SearchStrategy[list[Row]]:
    """One to four texts of up to ten words. Where the model takes pairs of texts, some are pairs."""
    words = s.vocabulary
    pairs = words.tokenizer is not None and ("types" in s.sample or kind_of(s) == "cross-encoder")

    def rows(drawn: TokenBatch, paired: bool) -> list[Row]:
        picks = [ids[mask].tolist() for ids, mask in zip(drawn.ids, drawn.mask, strict=True)]
        return [words.cut(words.row(p, paired * (len(p) // 2)), words.max_length - 1) for p in picks]

    return st.builds(
        rows, token_batches(len(words.words), max_len=10), st.booleans() if pairs else st.just(False)
    )


def padded_rows(s: Subject, side: str) -> st.SearchStrategy[Batch]:
    """Batches of one row, with up to twelve pads."""
    words = s.vocabulary

    def pad(rows: list[Row], extra: int) -> Batch:
        return words.batch(rows[:1], side, min(len(rows[0].ids) + extra, words.max_length))

    return st.builds(pad, drawn_rows(s), st.integers(1, 12))


def padded_corners(s: Subject, side: str, sizes: list[tuple[int, int]]) -> Iterator[Batch]:
    """One word and one pad, a row of each size, and one whose padding is longer than the model's window."""
    words = s.vocabulary
    window = setting(s.model, "sliding_window", "local_attention", "attention_window", "window_size") or 0
    sizes = (
        [*sizes, (0, window + s.length + 8)] if len(sizes) > 1 and 500 < window < words.max_length else sizes
    )
    for length, width in dict.fromkeys(
        [(1, 0), *((n or s.length, min(w, words.max_length)) for n, w in sizes)]
    ):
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
            return out.reshape(len(keep), -1)[keep].flatten()
        return out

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


def _unpacked_rnns(s: Subject, batch: Batch) -> list[str]:
    """The recurrent layers that are given the padded rows as they are."""
    names, found = {m: name for name, m in s.model.named_modules() if isinstance(m, nn.RNNBase)}, []

    def note(module: nn.Module, inputs: Any) -> None:
        if module in names and inputs and isinstance(inputs[0], torch.Tensor):
            found.append(names[module])

    with nn.modules.module.register_module_forward_pre_hook(note):
        if names:
            s.runs(batch)
    return found


def _is_the_prompt(s: Subject, batch: Batch) -> bool:
    """Whether padding does no harm once a sentence model is no longer told its prompt's length."""
    bare = s.meter.call | {"forward": s.meter.call["forward"].replace("'prompt_length'", "'unused'")}
    return (
        bare != s.meter.call and not s.meter.measure(measurements.together_and_alone, bare, batch=batch).wrong
    )


def _diagnose(s: Subject, found: Evidence, side: str) -> str:
    if found.raised:
        return "padding-raises"
    if not found.got.isfinite().all():
        return "nan-from-padding"
    if found.dtype != s.meter.dtype:
        return "padding-in-half"
    words, batch, site = s.vocabulary, found.arguments["batch"], s.anatomy.site.get("site")
    rnns, order = _unpacked_rnns(s, batch), s.anatomy.ran
    if rnns and (not site or order.index(rnns[-1]) > order.index(site)):
        return "rnn-reads-padding"
    with contextlib.suppress(ModelError):
        if _is_the_prompt(s, batch):
            return "prompt-in-pooling"
        fault = head_of(s).padding_fault(side) if site and not (s.per_token or s.decodes) else None
        if (
            fault
            and words.model_pad_id not in (None, words.pad_id)
            and words.model_pad_id < (words.size or 0)
        ):
            own = np.where(batch["mask"], batch["ids"], words.model_pad_id).tolist()
            if (retry := _compare(s, batch | {"ids": own})) and not retry.wrong:
                return "pad-id-mismatch"
        if not fault and (fault := _backbone_fault(s, batch, side)) and rnns:
            return "rnn-reads-padding"
        return fault or "head-reads-padding"
    return "padding-changes-output"


def need_padding(s: Subject) -> None:
    """Skip a check unless the model can be given one row with padding."""
    if s.takes_texts:
        raise Inapplicable("it takes texts and pads them itself; batch-company covers that")
    if s.only_tight:
        raise Inapplicable("it takes no batch that is wider than its longest row; batch-company covers that")
    if s.faults & {"no-pad-id", "pad-id-out-of-range"}:
        raise Skip("there is no usable pad id")


@once
def in_own_dtype(s: Subject) -> Evidence | None:
    """The first padded row that a half-precision model gets wrong as it is. Call this before widening it."""
    if s.dtype not in HALF:
        return None
    words = s.vocabulary
    for batch in padded_corners(s, s.side, _HALF_CORNERS):
        if not (found := _compare(s, batch)) or not found.wrong:
            continue
        if found.raised or not found.got.isfinite().all():
            return found
        # Rounding can send one token to another expert, so a second row must be wrong too.
        row = words.sized(sum(batch["mask"][0]), 4, 3)
        if (again := _compare(s, words.batch([row], s.side, len(batch["mask"][0])))) and again.wrong:
            return found
    return None


def _one_side(s: Subject, side: str) -> Outcome:
    need_padding(s)
    own = side == s.side
    corners = padded_corners(s, side, _CORNERS if own else _CORNERS[:1])
    found = s.search(padded_rows(s, side), lambda batch: _compare(s, batch), corners)
    found = found or (in_own_dtype(s) if own else None)
    s.facts.padding[side] = Safety.SAFE if not found else Safety.REFUSED if found.raised else Safety.UNSAFE
    if not found:
        return f"{side} padding is safe"
    if found.raised and not own:
        raise Inapplicable(f"the model refuses {side} padding ({found.raised})")
    fault, width = _diagnose(s, found, side), len(found.arguments["batch"]["mask"][0])
    start = "Padding a row" if found.dtype == s.meter.dtype else f"In {found.dtype}, padding a row to {width}"
    message = f"{start} on the {side} {'makes the model raise' if found.raised else 'changes its output'}."
    if fault == "pad-id-mismatch":
        message += (
            f" The tokenizer's pad id is {s.vocabulary.pad_id} and the config's {s.vocabulary.model_pad_id}."
        )
    if not s.vocabulary.gives_mask:
        message += " The tokenizer gives no attention_mask: see its model_input_names."
    return s.finding(
        fault, message + ("" if own else f" This model is padded on the {s.side}."), found, own, usual=True
    )


def padding(s: Subject) -> Outcome:
    """A row gives the same output alone and padded on the model's own side."""
    return _one_side(s, s.side)


def padding_other_side(s: Subject) -> Outcome:
    """The same on the other side. Most correct models fail this, so it gives only a remark."""
    if "lengths" in s.inputs and not s.inputs & {"mask", "pads"}:
        raise Inapplicable("lengths cannot describe padding on the left")
    return _one_side(s, s.other_side)


def batch_company(s: Subject) -> Outcome:
    """A row gives the same output among other rows as alone."""
    words = s.vocabulary
    # Where padding is already at fault, rows of one length still show whether rows affect each other.
    level = s.padding_leaks or bool(s.faults & {"no-pad-id", "pad-id-out-of-range"})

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
        elif (s.takes_texts or s.only_tight) and not (equal and equal.wrong):
            fault = "rnn-reads-padding" if _unpacked_rnns(s, batch) else "padding-changes-output"
    message = "A row's output in a batch is not its output alone."
    if s.takes_texts:
        return s.finding(fault, message, found, texts=batch["texts"])
    return s.finding(
        fault, "The model raises on a batch of rows that run alone." if found.raised else message, found
    )


def masked_ids(s: Subject) -> Outcome:
    """The ids under the mask have no effect."""
    if not s.takes_texts and not s.inputs & {"mask", "pads", "lengths"}:
        raise Inapplicable("the model takes no mask")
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
    return s.finding(earlier.fault if earlier else "reads-ids-under-mask", message, found, False, usual=True)
