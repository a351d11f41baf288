"""Where the pad is the end-of-text token, a real end-of-text token must not be taken for padding."""

import contextlib
from dataclasses import replace

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.basics import OWN_PAD
from headcheck.auditing.checks.pooling import FIRST_TOKEN_ON_CAUSAL
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.calling import Batch
from headcheck.auditing.standalone.measurements import two_batches, two_losses
from headcheck.auditing.subjects.losses import Form, labels_of, match_of
from headcheck.auditing.subjects.model import Model, in_float32
from headcheck.auditing.subjects.vocabulary import Row

PAD_IS_EOS = Fault(
    "pad-is-eos",
    "Pad and end-of-text share an id, and the head tells padding by id. So it takes a real end-of-text "
    "token for padding and reads the token before it, alone and padded alike.",
    f"{OWN_PAD} Or find the last token by the mask. If no input of yours ends with that token, waive this.",
)
EOS_NOT_LEARNED = Fault(
    "eos-not-learned",
    "The loss tells padding by its id, so the model never learns to end a text.",
    "Label padding -100 by the attention mask, not by its id.",
)


def _counts_in_loss(s: Model, row: Batch, ended: Batch) -> Outcome:
    if labels_of(s).form is Form.TAGS:
        row, ended = (batch | {"labels": batch["ids"]} for batch in (row, ended))
    found = s.meter.exact(two_losses, match_of(s).tolerance / 10, batch=ended, other=row)
    found.should_differ = True
    if not found.wrong or not match_of(s).telling:
        return "they share an id, and a real end-of-text token counts in the loss"
    message = "Pad and end-of-text share an id, and the loss leaves out a real end-of-text token."
    return Finding(EOS_NOT_LEARNED, message, found)


@check("pad-eos", on=Model, needs=["pooling"], faults=[PAD_IS_EOS, EOS_NOT_LEARNED])
@in_float32
def pad_eos(s: Model) -> Outcome:
    """A real end-of-text token is read by a head, and counted by a causal language model's loss."""
    words, eos = s.vocabulary, s.vocabulary.eos_id
    if (not s.pools or s.takes_texts) and s.kind != "causal-lm":
        s.need_pooling()
    if eos is None:
        raise Inapplicable("there is no end-of-text token")
    if words.own_pad_id is None and words.model_pad_id is None:
        raise Inapplicable("there is no pad id")
    if not words.pad_is_eos:
        return "the ids differ"
    if s.earlier["pooling"].found(FIRST_TOKEN_ON_CAUSAL):
        raise Skip("the head reads the first token")
    appended, first = words.sized(words.shortest).ids[-1] == eos, None

    def ending(row: Row, last: int) -> Batch:
        return words.batch([Row([*row.ids, last], row.types and [*row.types, row.types[-1]])])

    def effect(row: Row, last: int) -> Comparison:
        return s.meter.measure(two_batches, again=False, batch=ending(row, last), other=words.batch([row]))

    if s.kind == "causal-lm":
        row = words.from_ids(s.sample["ids"][0][:-1], None)
        return _counts_in_loss(s, words.batch([row]), ending(row, eos))
    for length in (words.shortest, s.length - 1):
        whole = words.sized(length + 1 if appended else length)
        body = Row(whole.ids[:length], whole.types and whole.types[:length])
        with contextlib.suppress(ModelError):
            found, control = effect(body, eos), effect(body, body.ids[-1])
            if found.wrong:
                return "they share an id, and the head still reads a real one"
            if not first and control.error > max(control.tolerance, 20 * found.error):
                first = replace(found, should_differ=True)
    if first is None:
        raise Inapplicable("the output does not depend on the last token")
    ids, token = first.arguments["batch"]["ids"], getattr(words.tokenizer, "eos_token", "")
    example = {"input_ids": ids, "attention_mask": [[1] * len(ids[0])]}
    if token:
        example["texts"] = [words.decode(ids[0][:-1]) + ("" if appended else token)]
    message = f"Pad and end-of-text are both id {eos}, and a real end-of-text token is skipped. "
    message += (
        "The tokenizer ends every text with it."
        if appended
        else "Chat templates and reward trainers add one."
    )
    return Finding(PAD_IS_EOS, message, first, example)
