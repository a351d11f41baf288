"""A causal language model may not see the future, and a masked one must."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.calling import Batch, Call, is_stock
from headcheck.auditing.standalone.measurements import before_the_change
from headcheck.auditing.subjects.arguments import Argument, Purpose, required
from headcheck.auditing.subjects.calls import question
from headcheck.auditing.subjects.kinds import LANGUAGE_MODELS
from headcheck.auditing.subjects.losses import TARGETS, labels_of
from headcheck.auditing.subjects.model import Model, OtherOutput, in_float32

SEES_FUTURE = Fault(
    "sees-future",
    "The causal mask is missing, is off by one or is replaced by the padding mask, or a layer mixes "
    "positions.",
    "Combine the padding mask with a lower-triangular one. For BERT-like models, set is_decoder=True.",
)
MASKED_LM_IS_CAUSAL = Fault(
    "masked-lm-is-causal",
    "The attention is causal, so a masked token cannot use the words after it.",
    "Set is_decoder=False, or remove the causal mask.",
)
LONG_ROW = 200
_SEEN = "mask[:, None].expand(-1, ids.shape[1], -1).tril()"
_CAUSAL_MASKS = (f"{_SEEN}.bool()", f"{_SEEN}[:, None].bool()", f"{_SEEN} == 0", f"{_SEEN}[:, None] == 0")
# The circumstances in words, the call, and the measurement's input.
Setting = tuple[str, Call, dict[str, Any]]


def _changing_after(s: Model, batch: Batch, keep: int) -> dict[str, Any]:
    return {"batch": batch, "other": s.changed_at(batch, range(keep, len(batch["mask"][0]))), "keep": keep}


def _of_own_tokens(s: Model) -> Iterator[Setting]:
    """Attention code often takes another path with padding, with no mask, for long rows, or in training."""
    words, call, middle = s.vocabulary, s.meter.call, s.length // 2
    for length, keep in ((2, 1), (s.length, 1), (s.length, middle), (s.length, s.length - 1)):
        yield "", call, _changing_after(s, s.rows(length), keep)
    ragged = words.batch([words.sized(s.length), words.sized(s.length - 2, 5)])
    yield " in a padded batch", call, _changing_after(s, ragged, middle + 1)
    if "attention_mask=mask" in call["forward"] and "attention_mask" not in required(s.model):
        bare = re.sub(r"attention_mask=mask[\w.]*(\(\))?", "attention_mask=None", call["forward"])
        given = _changing_after(s, s.sample, middle)
        yield " when there is no attention mask", call | {"forward": bare}, given
    if not is_stock(s.model):
        training = _changing_after(s, s.rows(s.length, 2), middle) | {"training": True}
        yield " in training mode", call | {"without_dropout": True}, training
    long = min(LONG_ROW, words.max_length)
    yield " in a long row", call, _changing_after(s, s.rows(long), long // 2 + 1)


def _of_decoder_tokens(s: Model) -> Iterator[Setting]:
    call = s.meter.call
    *start, last = call["decoder_ids"]
    other = next(i for i in s.sample["ids"][0] if i != last)
    changed = s.sample | {"decoder_ids": [[*start, other]]}
    yield "", call, {"batch": s.sample, "other": changed, "keep": len(start)}
    with contextlib.suppress(Skip):
        labels_of(s)
        batches = [s.sample | {"targets": [[*start, final]]} for final in (last, other)]
        given = {"batch": batches[0], "other": batches[1], "keep": TARGETS}
        yield " when the decoder's input is made from the labels", call | {"forward": call["loss"]}, given


def _ask_if_the_caller_masks(s: Model, found: Comparison) -> None:
    """A parameter that is called only `mask` may be meant to take the causal mask too."""
    values, call = s.convention.values, found.call
    names = [name for name in values if Argument(name).role is Purpose.MASK]
    for name, causal in itertools.product(names[:1], _CAUSAL_MASKS):
        forward = call["forward"].replace(f"{name}={values[name]}", f"{name}={causal}")
        with contextlib.suppress(ModelError):
            if not s.meter.again(found, call | {"forward": forward}).wrong:
                doubt = f"does its caller put the causal mask in `{name}`? Without that it sees later tokens."
                raise question(s.name, doubt, [forward, call["forward"]])


@check("causality", on=(Model, OtherOutput), faults=[SEES_FUTURE, MASKED_LM_IS_CAUSAL])
@in_float32
def causality(s: Model) -> Outcome:
    """A causal language model's outputs do not depend on later tokens, and a masked one's do."""
    if s.kind not in LANGUAGE_MODELS:
        raise Inapplicable("not a language model")
    if isinstance(s, OtherOutput) and (s.kind != "causal-lm" or not s.per_token):
        raise Inapplicable("not a causal model's output for each token")
    shown: Comparison | None = None
    for when, call, given in (_of_decoder_tokens if s.decodes else _of_own_tokens)(s):
        try:
            found = s.meter.measure(before_the_change, call, **given)
        except ModelError:
            continue
        if not found.expected.isfinite().all():
            continue
        if found.wrong and s.kind == "masked-lm":
            return "each position sees the tokens after it, as it should"
        if found.wrong:
            _ask_if_the_caller_masks(s, found)
            change = f"Changing only the tokens after position {given['keep'] - 1}"
            return Finding(SEES_FUTURE, f"{change} changes the outputs up to there{when}.", found)
        shown = shown or found
    if shown is None:
        raise Skip("the model takes none of the inputs that were tried")
    if s.kind == "masked-lm":
        shown.should_differ = True
        return Finding(MASKED_LM_IS_CAUSAL, "No position's output depends on the tokens after it.", shown)
    return "no position sees a later token"
