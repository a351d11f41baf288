"""Where the pad is the end-of-text token, a real end-of-text token must not be taken for padding."""

import contextlib
from typing import Any

from headcheck.auditing.checks.losses import end_of_text_is_learned
from headcheck.auditing.checks.pooling import pad_is_eos
from headcheck.auditing.findings import Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.kinds import kind_of
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import Batch
from headcheck.auditing.subject import Subject
from headcheck.auditing.vocabulary import Row


def pad_eos(s: Subject) -> Outcome:
    """A head reads a real end-of-text token, and a language model's loss counts it."""
    words, eos = s.vocabulary, s.vocabulary.eos_id
    if (s.per_token or s.decodes or s.takes_texts) and kind_of(s) != "causal-lm":
        s.need_pooling()
    if eos is None:
        raise Inapplicable("there is no end-of-text token")
    if words.own_pad_id is None and words.model_pad_id is None:
        raise Inapplicable("there is no pad id")
    if not pad_is_eos(s):
        return "the ids differ"
    if "first-token-on-causal" in s.faults:
        raise Skip("the head reads the first token")
    appended = words.sized(words.shortest).ids[-1] == eos

    def ending(row: Row, last: int) -> Batch:
        return words.batch([Row([*row.ids, last], row.types and [*row.types, row.types[-1]])])

    if kind_of(s) == "causal-lm":
        row = words.from_ids(s.sample["ids"][0][:-1], None)
        return end_of_text_is_learned(s, words.batch([row]), ending(row, eos))
    first = None
    for length in (words.shortest, s.length - 1):
        whole = words.sized(length + appended)
        body = Row(whole.ids[:length], whole.types and whole.types[:length])
        bare = words.batch([body])
        with contextlib.suppress(ModelError):
            found = s.meter.measure(
                measurements.two_batches, again=False, batch=ending(body, eos), other=bare
            )
            control = s.meter.measure(
                measurements.two_batches, again=False, batch=ending(body, body.ids[-1]), other=bare
            )
            if found.wrong:
                return "they share an id, and the head still reads a real one"
            found.should_differ = True
            first = first or (found if control.error > max(control.tolerance, 20 * found.error) else None)
    if first is None:
        raise Inapplicable("the output does not depend on the last token")
    token = getattr(words.tokenizer, "eos_token", "")
    ids = first.arguments["batch"]["ids"]
    text: dict[str, Any] = (
        {"texts": [words.decode(ids[0][:-1]) + ("" if appended else token)]} if token else {}
    )
    how = (
        "The tokenizer ends every text with it."
        if appended
        else "Chat templates and reward trainers add one."
    )
    message = f"Pad and end-of-text are both id {eos}, and a real end-of-text token is skipped. {how}"
    return s.finding("pad-is-eos", message, first, **text, input_ids=ids, attention_mask=[[1] * len(ids[0])])
