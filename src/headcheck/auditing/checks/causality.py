"""A causal language model may not see the future, and a masked one must."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from headcheck.auditing.calls.inference import question
from headcheck.auditing.findings import Evidence, Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.kinds import LANGUAGE_MODELS, kind_of
from headcheck.auditing.losses.labels import TARGETS, labels_of
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch, Call
from headcheck.auditing.signatures import Role, Slot, is_stock, required
from headcheck.auditing.subject import Subject

LONG_ROW = 200
_SEEN = "mask[:, None].expand(-1, ids.shape[1], -1).tril()"
_CAUSAL_MASKS = (f"{_SEEN}.bool()", f"{_SEEN}[:, None].bool()", f"{_SEEN} == 0", f"{_SEEN}[:, None] == 0")
Trial = tuple[str, Call, dict[str, Any]]  # the circumstances in words, the call, and the measurement's input


def _changing_after(s: Subject, batch: Batch, keep: int) -> dict[str, Any]:
    return {"batch": batch, "other": s.changed_at(batch, range(keep, len(batch["mask"][0]))), "keep": keep}


def _of_own_tokens(s: Subject) -> Iterator[Trial]:
    """Attention code often takes another path with padding, with no mask, for long rows, or in training."""
    words, call, middle = s.vocabulary, s.meter.call, s.length // 2
    for length, keep in ((2, 1), (s.length, 1), (s.length, middle), (s.length, s.length - 1)):
        yield "", call, _changing_after(s, s.rows(length), keep)
    ragged = words.batch([words.sized(s.length), words.sized(s.length - 2, 5)])
    yield " in a padded batch", call, _changing_after(s, ragged, middle + 1)
    if "attention_mask=mask" in call["forward"] and "attention_mask" not in required(s.model):
        bare = call | {
            "forward": re.sub(r"attention_mask=mask[\w.]*(\(\))?", "attention_mask=None", call["forward"])
        }
        yield " when there is no attention mask", bare, _changing_after(s, s.sample, middle)
    if not is_stock(s.model):
        training = _changing_after(s, s.rows(s.length, 2), middle) | {"training": True}
        yield " in training mode", call | {"without_dropout": True}, training
    long = min(LONG_ROW, words.max_length)
    yield " in a long row", call, _changing_after(s, s.rows(long), long // 2 + 1)


def _of_decoder_tokens(s: Subject) -> Iterator[Trial]:
    call = s.meter.call
    *start, last = call["decoder_ids"]
    other = next(i for i in s.sample["ids"][0] if i != last)
    yield (
        "",
        call,
        {"batch": s.sample, "other": s.sample | {"decoder_ids": [[*start, other]]}, "keep": len(start)},
    )
    with contextlib.suppress(Skip):
        labels_of(s)
        batches = [s.sample | {"targets": [[*start, final]]} for final in (last, other)]
        given = {"batch": batches[0], "other": batches[1], "keep": TARGETS}
        yield " when the decoder's input is made from the labels", call | {"forward": call["loss"]}, given


def _ask_if_the_caller_masks(s: Subject, found: Evidence) -> None:
    """A parameter that is called only `mask` may be meant to take the causal mask too."""
    values, call = s.convention.values, found.call
    name = next((name for name in values if Slot(name).role is Role.MASK), None)
    for causal in _CAUSAL_MASKS if name else ():
        forward = call["forward"].replace(f"{name}={values[str(name)]}", f"{name}={causal}")
        with contextlib.suppress(ModelError):
            if not s.meter.measure(found.measurement, call | {"forward": forward}, **found.arguments).wrong:
                doubt = f"does its caller put the causal mask in `{name}`? Without that it sees later tokens."
                raise question(s.loaded.name, doubt, [forward, call["forward"]])


def causality(s: Subject) -> Outcome:
    """Changing later tokens leaves a causal model's earlier outputs alone, and changes a masked model's."""
    if (kind := kind_of(s)) not in LANGUAGE_MODELS:
        raise Inapplicable("not a language model")
    first: Evidence | None = None
    for when, call, given in _of_decoder_tokens(s) if s.decodes else _of_own_tokens(s):
        try:
            found = s.meter.measure(measurements.before_the_change, call, **given)
        except ModelError:
            continue
        if not found.expected.isfinite().all():
            continue
        if found.wrong and kind == "masked-lm":
            return "each position sees the tokens after it, as it should"
        if found.wrong:
            _ask_if_the_caller_masks(s, found)
            message = (
                f"Changing only the tokens after position {given['keep'] - 1} changes the outputs up to "
                f"there{when}."
            )
            return s.finding("sees-future", message, found)
        first = found if first is None or (given.get("batch") is s.sample and not when) else first
    if first is None:
        raise Skip("the model takes none of the inputs that were tried")
    if kind == "masked-lm":
        first.should_differ = True
        return s.finding("masked-lm-is-causal", "No position's output depends on the tokens after it.", first)
    return "no position sees a later token"


def of_other_output(s: Subject) -> Outcome:
    """A causal model's other outputs for each token, such as a value head's, may not see the future."""
    if kind_of(s) != "causal-lm" or not s.per_token:
        raise Inapplicable("not a causal model's output for each token")
    return causality(s)
