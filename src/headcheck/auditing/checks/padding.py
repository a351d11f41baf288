"""A row's output must not depend on its padding, on its company, or on the ids under its mask."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check, once
from headcheck.auditing.checks.basics import MASK_INVERTED, NO_PAD_ID
from headcheck.auditing.comparison import HALF, Comparison, gap
from headcheck.auditing.standalone.calling import Batch, alone, layers_run, outputs
from headcheck.auditing.standalone.measurements import together_and_alone, two_batches
from headcheck.auditing.subjects.anatomy import Head, states_at
from headcheck.auditing.subjects.meter import Measured
from headcheck.auditing.subjects.model import Model, OtherOutput, in_float32
from headcheck.auditing.subjects.vocabulary import Row, setting
from headcheck.properties.strategies import TokenBatch, seeds, token_batches
from headcheck.support.names import listed

MASKED_MEAN = (
    "torch.where(mask[..., None].bool(), h, 0).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)"
)
READ_LAST = "Read the last real token: h[torch.arange(len(h)), mask.cumsum(1).argmax(1)]."
PADDING_IN_MEAN = Fault(
    "padding-in-mean", "The mean runs over every position, padding included.", f"Use {MASKED_MEAN}."
)
PADDING_IN_MAX = Fault(
    "padding-in-max",
    "The maximum runs over padding too, or over the zeros that were put in its place.",
    "Fill the padding with -inf before taking the maximum.",
)
DIVIDES_BY_WIDTH = Fault(
    "divides-by-width",
    "The sum leaves padding out, but is divided by the padded length and not by the count of real tokens.",
    "Divide by mask.sum(1, keepdim=True).",
)
READS_LAST_POSITION = Fault(
    "reads-last-position",
    "The head reads the last position, T - 1, which is a pad in every shorter row under right padding.",
    READ_LAST,
)
READS_FIRST_POSITION = Fault(
    "reads-first-position",
    "The head reads position 0, which is a pad under left padding.",
    "Pad on the right, or read the first real token: h[torch.arange(len(h)), mask.int().argmax(1)].",
)
ASSUMES_RIGHT_PADDING = Fault(
    "assumes-right-padding",
    "The head takes mask.sum(1) - 1 for the last token's position, which holds only under right padding.",
    READ_LAST,
)
READS_PAST_END = Fault(
    "reads-past-end", "The head reads one position past the last real token, which is a pad.", READ_LAST
)
HEAD_READS_PADDING = Fault(
    "head-reads-padding",
    "The pooling depends on the padded positions, or on how many there are.",
    "Select the real positions by the mask before pooling; for attention pooling, mask before the softmax.",
)
NAN_FROM_PADDING = Fault(
    "nan-from-padding",
    "NaN or infinity at padded positions leaks into the output. Multiplying by the mask does not remove it, "
    "as NaN * 0 is NaN. It arises from overflow in half precision, and where attention is masked with "
    "-inf.",
    "Select, do not multiply: torch.where(mask[..., None].bool(), h, 0). Mask with torch.finfo(dtype).min.",
)
PADDING_RAISES = Fault(
    "padding-raises",
    "The model cannot run on a padded batch.",
    "Handle rows of different lengths by their mask.",
)
MASK_IGNORED = Fault(
    "mask-ignored",
    "The attention mask does not reach the backbone, so real tokens attend to padding.",
    "Pass attention_mask on to the backbone. If the architecture takes none, batch rows of equal length.",
)
BACKBONE_LEAK = Fault(
    "backbone-leak",
    "The backbone gets a mask, yet padding changes the hidden states of real tokens: the mask is too "
    "weak, or a convolution, a pooling or a normalisation runs over positions without it.",
    "Mask every step that mixes positions. In a stock architecture, batch rows of equal length.",
)
POSITION_SHIFT = Fault(
    "position-shift",
    "Positions are counted from the start of the padded row, so left padding moves every real token.",
    "Pad on the right, or pass position_ids = (mask.cumsum(1) - 1).clamp(min=0).",
)
RNN_READS_PADDING = Fault(
    "rnn-reads-padding",
    "The recurrent layer is given the padded rows, so it runs on through the padding.",
    "Pack them: pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False).",
)
PADDING_CHANGES_OUTPUT = Fault(
    "padding-changes-output",
    "Padding reaches the output: the backbone gets no mask, or the pooling does not use it.",
    "Pass the mask to the backbone, and pool over the real positions only.",
)
PADDING_IN_HALF = Fault(
    "padding-in-half",
    "Padding is safe in float32 and not in this dtype: a mask value or a count is rounded.",
    "Mask with torch.finfo(dtype).min, and keep counts and positions as integers.",
)
PROMPT_IN_POOLING = Fault(
    "prompt-in-pooling",
    "The prompt is not left out as declared. Under left padding it does not start at position 0.",
    "Count from each row's first real token: mask & (mask.cumsum(1) > prompt_length).",
)
PAD_ID_MISMATCH = Fault(
    "pad-id-mismatch",
    "The head finds the last token by the config's pad id, and the tokenizer pads with another id.",
    "Set model.config.pad_token_id = tokenizer.pad_token_id.",
)
ROWS_INTERACT = Fault(
    "rows-interact",
    "Something is computed across the batch: statistics or a softmax over rows, one row's length used for "
    "all, a reshape in place of a transpose, or rows sorted and not put back.",
    "Reduce over positions or features only, and index each row by its own mask.",
)
READS_IDS_UNDER_MASK = Fault(
    "reads-ids-under-mask",
    "The model tells padding by its id, not by the mask. Stock decoder heads do.",
    "Always pad with the model's own pad id, or find real tokens by the mask.",
)
HEAD_FAULTS = (
    *(PADDING_IN_MEAN, PADDING_IN_MAX, DIVIDES_BY_WIDTH, READS_LAST_POSITION, READS_FIRST_POSITION),
    *(ASSUMES_RIGHT_PADDING, READS_PAST_END, HEAD_READS_PADDING, NAN_FROM_PADDING, PADDING_RAISES),
)
LEAKS = (*HEAD_FAULTS, MASK_IGNORED, BACKBONE_LEAK, POSITION_SHIFT, RNN_READS_PADDING, PADDING_CHANGES_OUTPUT)
PADDING_FAULTS = (*LEAKS, MASK_INVERTED, PADDING_IN_HALF, PROMPT_IN_POOLING, PAD_ID_MISMATCH)
COMPANY_FAULTS = (ROWS_INTERACT, PADDING_RAISES, NAN_FROM_PADDING, RNN_READS_PADDING, PADDING_CHANGES_OUTPUT)

# Kernels, windows and blocks make some widths special. Each pair is the real tokens, if many, and the width.
_CORNERS = [(0, 40), (0, 64), (0, 128), (0, 256), (0, 512), (300, 309)]
_HALF_CORNERS = [*((0, width) for width in (16, 32, 33, 64, 65, 96, 128, 129, 192, 256, 512)), (120, 128)]


def drawn_rows(s: Model) -> st.SearchStrategy[list[Row]]:
    """One to four texts of up to ten words. Where the model takes pairs of texts, some are pairs."""
    words = s.vocabulary
    pairs = words.tokenizer is not None and ("types" in s.sample or s.kind == "cross-encoder")

    def rows(drawn: TokenBatch, paired: bool) -> list[Row]:
        picks = [ids[mask].tolist() for ids, mask in zip(drawn.ids, drawn.mask, strict=True)]
        return [words.cut(words.row(p, len(p) // 2 if paired else 0), words.max_length - 1) for p in picks]

    drawn = token_batches(len(words.words), max_len=10)
    return st.builds(rows, drawn, st.booleans() if pairs else st.just(False))


def padded_rows(s: Model, side: str) -> st.SearchStrategy[Batch]:
    """Batches of one row, with up to twelve pads."""
    words = s.vocabulary

    def pad(rows: list[Row], extra: int) -> Batch:
        return words.batch(rows[:1], side, min(len(rows[0].ids) + extra, words.max_length))

    return st.builds(pad, drawn_rows(s), st.integers(1, 12))


def padded_corners(s: Model, side: str, sizes: list[tuple[int, int]]) -> Iterator[Batch]:
    """One word and one pad, a row of each size, and one whose padding is longer than the model's window."""
    words, longest = s.vocabulary, s.vocabulary.max_length
    window = setting(s.model, "sliding_window", "local_attention", "attention_window", "window_size") or 0
    if len(sizes) > 1 and 500 < window < longest:
        sizes = [*sizes, (0, window + s.length + 8)]
    for length, width in dict.fromkeys([(1, 0), *((n or s.length, min(w, longest)) for n, w in sizes)]):
        row = words.sized(min(length, longest - 1))
        yield words.batch([row], side, min(max(width, len(row.ids) + 1), longest))


def _compare(s: Model, batch: Batch) -> Comparison | None:
    try:
        found = s.meter.measure(together_and_alone, batch=batch)
    except ModelError as error:
        # It is the batch's fault only if each row runs alone, and so does a row of its width.
        singles = [s.rows(len(batch["mask"][0])), *(alone(batch, i) for i in range(len(batch["mask"])))]
        return s.meter.raising(together_and_alone, error, batch=batch) if all(map(s.runs, singles)) else None
    return found if found.expected.isfinite().all() else None


def _repadded(s: Model, batch: Batch, seed: int) -> Batch:
    """The batch with ordinary tokens under the mask."""
    words = s.vocabulary
    donor = words.sized(words.shortest + 3, seed % len(words.words), 7).ids
    ordinary = donor[words.prefix : -words.suffix or None]
    fills = np.random.default_rng(seed).choice(ordinary, np.shape(batch["ids"]))
    return batch | {"ids": np.where(batch["mask"], batch["ids"], fills).tolist()}


def head_fault(head: Head, side: str) -> Fault | None:
    """How padding on that side changes what a head makes of the same real states, if it does."""
    n, total = head.length - 3, head.length
    mask = [1] * n + [0] * 3 if side == "right" else [0] * 3 + [1] * n
    real, h = np.flatnonzero(mask).tolist(), head.states(total, 0)
    out = head.apply(h, mask)
    if gap(out, head.apply(h[:, real], [1] * n)) <= head.close:
        return None
    if not out.isfinite().all():
        return NAN_FROM_PADDING
    if gap(out, head.apply(h[:, real] * n / total, [1] * n)) <= head.close:
        return DIVIDES_BY_WIDTH
    singles = {READS_LAST_POSITION: total - 1, READS_PAST_END: n}
    if side == "left":
        singles = {READS_FIRST_POSITION: 0, ASSUMES_RIGHT_PADDING: n - 1}

    def suspects(h: Tensor) -> dict[Fault, Tensor]:
        wholes = {PADDING_IN_MEAN: h.mean(dim=1), PADDING_IN_MAX: h.amax(dim=1)}
        return {fault: h[:, t] for fault, t in singles.items()} | wholes

    return head.among(mask, suspects) or (PADDING_IN_MAX if head.reads() == "max" else HEAD_READS_PADDING)


def _backbone_fault(s: Model, batch: Batch, side: str) -> Fault | None:
    """How padding changes the hidden states of real tokens; without a site, the output."""
    real, sees_states = torch.tensor(batch["mask"][0]).bool(), s.anatomy.site or s.per_token

    def states(given: Batch, keep: Tensor = real) -> Tensor:
        out: Tensor = s.meter.run(states_at if s.anatomy.site else outputs, batch=given)[0]
        if s.anatomy.site or (s.per_token and all(given["mask"][0])):
            return out.reshape(len(keep), -1)[keep].flatten()
        return out

    padded = states(batch)
    moved = gap(padded, states(alone(batch, 0), real[real]))
    if moved <= 1e-5 * float(padded.abs().max()):
        return None
    if gap(padded, states(batch | {"mask": [[1] * len(real)]})) <= 1e-3 * moved:
        return MASK_IGNORED if sees_states else PADDING_CHANGES_OUTPUT
    if side == "left" and gap(padded, states(_repadded(s, batch, 0))) <= 1e-3 * moved:
        return POSITION_SHIFT
    return BACKBONE_LEAK if sees_states else PADDING_CHANGES_OUTPUT


def unpacked_rnns(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """The recurrent layers that are given the padded rows as they are."""
    names = {m: name for name, m in model.named_modules() if isinstance(m, nn.RNNBase)}
    with layers_run() as seen:
        if names:
            run()
    return [names[layer] for layer, args, _ in seen if layer in names and args and torch.is_tensor(args[0])]


def _diagnose(s: Model, found: Comparison, side: str) -> Fault:
    if found.raised:
        return PADDING_RAISES
    if s.mask_is_inverted() or (s.anatomy.site and s.mask_is_inverted(site=True)):
        return MASK_INVERTED
    if not found.got.isfinite().all():
        return NAN_FROM_PADDING
    if found.dtype != s.meter.dtype:
        return PADDING_IN_HALF
    words, batch, site = s.vocabulary, found.arguments["batch"], s.anatomy.site.get("site")
    rnns, order = unpacked_rnns(s.model, lambda: s.runs(batch)), s.anatomy.ran
    if rnns and (not site or order.index(rnns[-1]) > order.index(site)):
        return RNN_READS_PADDING
    with contextlib.suppress(ModelError):
        unprompted = found.call | {"forward": found.call["forward"].replace("'prompt_length'", "'unused'")}
        if unprompted != found.call and not s.meter.again(found, unprompted).wrong:
            return PROMPT_IN_POOLING
        fault, pad = head_fault(s.head(), side) if site and s.pools else None, words.model_pad_id
        if fault and pad is not None and pad != words.pad_id and pad < (words.size or 0):
            retry = _compare(s, batch | {"ids": np.where(batch["mask"], batch["ids"], pad).tolist()})
            if retry and not retry.wrong:
                return PAD_ID_MISMATCH
        if not fault and (fault := _backbone_fault(s, batch, side)) and rnns:
            return RNN_READS_PADDING
        return fault or HEAD_READS_PADDING
    return PADDING_CHANGES_OUTPUT


def need_padding(s: Model) -> None:
    """Skip a check unless the model can be given one row with padding."""
    if s.takes_texts:
        raise Inapplicable("it takes texts and pads them itself; batch-company covers that")
    if s.unpadded:
        raise Inapplicable("no batch of the run is padded")
    if s.only_tight:
        raise Inapplicable("it takes no batch that is wider than its longest row; batch-company covers that")
    if s.earlier["pad-id"].findings:
        raise Skip("there is no usable pad id")


@once
def in_own_dtype(s: Model) -> Comparison | None:
    """The first padded row that a half-precision model gets wrong as it is."""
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


def note_side(s: Measured, side: str, found: Comparison | None) -> None:
    """Record for the report what padding on a side does. Refusing the other side is no fault."""
    s.result.facts[side] = "unsafe" if found else "safe"
    if found and found.raised:
        s.result.facts[side] = "refused"
        if side != s.side:
            raise Inapplicable(f"it refuses {side} padding ({found.raised})")


@in_float32
def _one_side(s: Model, side: str, in_half: Comparison | None = None) -> Outcome:
    own, words = side == s.side, s.vocabulary
    corners = padded_corners(s, side, _CORNERS if own else _CORNERS[:1])
    found = s.search(padded_rows(s, side), lambda batch: _compare(s, batch), corners) or in_half
    note_side(s, side, found)
    if not found:
        return f"{side} padding is safe"
    fault, width = _diagnose(s, found, side), len(found.arguments["batch"]["mask"][0])
    start = "Padding a row" if found.dtype == s.meter.dtype else f"In {found.dtype}, padding a row to {width}"
    message = f"{start} on the {side} {'makes the model raise' if found.raised else 'changes its output'}."
    if fault is PAD_ID_MISMATCH:
        message += f" The tokenizer's pad id is {words.pad_id} and the config's {words.model_pad_id}."
    if not words.gives_mask:
        message += " The tokenizer gives no attention_mask: see its model_input_names."
    if not own:
        message += f" This model is padded on the {s.side}."
    return Finding(fault, message, found, fails=own, usual=True)


@check("padding", on=(Model, OtherOutput), needs=["pad-id"], faults=PADDING_FAULTS)
def padding(s: Model) -> Outcome:
    """A row gives the same output alone and padded on the tokenizer's side."""
    need_padding(s)
    return _one_side(s, s.side, in_own_dtype(s))


@check("padding-other-side", on=Model, faults=PADDING_FAULTS)
def padding_other_side(s: Model) -> Outcome:
    """The same on the other side. Most correct models fail this, so it only remarks."""
    if "lengths" in s.inputs and not s.inputs & {"mask", "pads"}:
        raise Inapplicable("lengths cannot describe padding on the left")
    need_padding(s)
    return _one_side(s, s.other_side)


def _uses_batch_statistics(layer: Any) -> bool:
    return "BatchNorm" in type(layer).__name__ and (layer.training or layer.running_mean is None)


@check("batch-company", on=(Model, OtherOutput), needs=["pad-id", "padding"], faults=COMPANY_FAULTS)
@in_float32
def batch_company(s: Model) -> Outcome:
    """A row gives the same output alone and among other rows."""
    words = s.vocabulary
    # Where padding is already at fault, rows of one length still show whether rows affect each other.
    level = s.padding_leaks or s.earlier["pad-id"].findings

    def company(rows: list[Row]) -> Batch:
        rows = rows if len(rows) > 1 else [*rows, words.sized(len(rows[0].ids) + 1, 3)]
        return words.batch(words.levelled(rows) if level else rows)

    def compared(batch: Batch) -> Comparison | None:
        found = _compare(s, batch)
        return None if found and found.raised and s.earlier["pad-id"].found(NO_PAD_ID) else found

    crowds = [[words.sized(words.shortest + (3 * i + 2) % 7, i) for i in range(count)] for count in (3, 17)]
    found = s.search(drawn_rows(s).map(company), compared, map(company, crowds))
    if not found:
        return "among rows of equal length" if level else ""
    batch, fault = found.arguments["batch"], ROWS_INTERACT
    if not all(map(all, batch["mask"])):
        equal = _compare(s, s.rows(s.length, len(batch["mask"])))
        if found.raised or not found.got.isfinite().all():
            fault = PADDING_RAISES if found.raised else NAN_FROM_PADDING
        elif (s.takes_texts or s.only_tight) and not (equal and equal.wrong):
            rnns = unpacked_rnns(s.model, lambda: s.runs(batch))
            fault = RNN_READS_PADDING if rnns else PADDING_CHANGES_OUTPUT
    message = "A row's output in a batch is not its output alone."
    if norms := [name for name, layer in s.model.named_modules() if _uses_batch_statistics(layer)]:
        message += f" BatchNorm uses the batch's statistics in eval mode too: {listed(norms)}."
    if found.raised:
        message = "The model raises on a batch of rows that run alone."
    return Finding(fault, message, found, {"texts": batch["texts"]} if s.takes_texts else {})


@check("masked-ids", on=Model, needs=["padding"], faults=[READS_IDS_UNDER_MASK, *PADDING_FAULTS])
@in_float32
def masked_ids(s: Model) -> Outcome:
    """Other ids under the mask change nothing. It only remarks."""
    if not s.takes_texts and not s.inputs & {"mask", "pads", "lengths"}:
        raise Inapplicable("the model takes no mask")
    need_padding(s)

    def compared(drawn: tuple[Batch, int]) -> Comparison | None:
        found = s.meter.measure(two_batches, batch=drawn[0], other=_repadded(s, *drawn))
        return found if found.expected.isfinite().all() else None

    if not (found := s.search(st.tuples(padded_rows(s, s.side), seeds()), compared)):
        return ""
    known = (one.fault for one in s.earlier["padding"].findings if one.fault is not PAD_ID_MISMATCH)
    message = "Other ids under the mask change the output. The tokenizer never puts them there."
    return Finding(next(known, READS_IDS_UNDER_MASK), message, found, fails=False, usual=True)
