"""What must hold before outputs can be compared at all: they repeat, are finite and have the right shape."""

import contextlib
from unittest import mock

from hypothesis import strategies as st

from headcheck.auditing.findings import Evidence, Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.kinds import kind_of, named_reward
from headcheck.auditing.meter import magnitude
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import STATES, Batch, output_of
from headcheck.auditing.signatures import is_a, is_stock
from headcheck.auditing.subject import Subject
from headcheck.properties.strategies import token_batches
from headcheck.support.names import listed


def single_rows(s: Subject) -> st.SearchStrategy[Batch]:
    """Batches of one short text."""
    words = s.vocabulary
    drawn = token_batches(len(words.words), max_len=8)
    return drawn.map(lambda b: words.batch([words.cut(words.row(b.ids[0].tolist()), words.max_length)]))


def _repeats(s: Subject, batch: Batch) -> Evidence | None:
    try:
        found = s.meter.exact(measurements.twice, batch=batch)
    except ModelError:
        return None
    if not found.expected.isfinite().all():
        return None
    found.tolerance = s.meter.tolerance(0.0, magnitude(found.expected)) / 4
    found.noise = found.tolerance / 25
    return found


def determinism(s: Subject) -> Outcome:
    """In eval mode, one input gives one output."""
    corners = [s.sample, s.rows(s.length, 3), *[s.rows(min(n, s.vocabulary.max_length)) for n in (24, 48)]]
    found = s.search(single_rows(s), lambda batch: _repeats(s, batch), corners)
    if not found:
        return ""
    s.meter.call["without_dropout"] = True  # so that the other checks can still be made
    again = (_repeats(s, batch) for batch in [found.arguments["batch"], *corners])
    message = "In eval mode, two runs on the same input give different outputs."
    if any(other and other.wrong for other in again):
        del s.meter.call["without_dropout"]
        s.unfit = "the model is not deterministic"
        return s.finding("nondeterministic", message, found)
    awake = [name for name, m in s.model.named_modules() if m.training and "Dropout" in type(m).__name__]
    return s.finding(
        "dropout-in-eval", message + (f" In training mode: {listed(awake)}." if awake else ""), found
    )


def _finite(s: Subject, batch: Batch) -> Evidence | None:
    with contextlib.suppress(ModelError):
        return s.meter.exact(measurements.not_finite, batch=batch)
    return None


def _shapes(s: Subject) -> dict[int, list[int]]:
    """The output's shape by the number of rows."""
    shapes = {}
    for count in (1, 2, 3):
        with contextlib.suppress(ModelError):
            shapes[count] = list(s.meter.run(output_of, batch=s.rows(s.length, count)).shape)
    return shapes


def finite(s: Subject) -> Outcome:
    """Ordinary inputs give finite outputs."""
    if found := s.search(single_rows(s), lambda batch: _finite(s, batch), [s.sample]):
        s.unfit = "the model's outputs are not finite"
        broken = [name for name, p in s.model.named_parameters() if not p.isfinite().all()]
        where = f" So are the weights {listed(broken)}." if broken else ""
        return s.finding("not-finite", f"The output for an ordinary input is NaN or infinite.{where}", found)
    return ""


def outputs(s: Subject) -> Outcome:
    """Outputs are finite, have one entry for each row, and depend on the input."""
    if broken := finite(s):
        return broken
    if not (shapes := _shapes(s)):
        s.unfit = "the model ran once and then raised"
        raise Skip(s.unfit)
    tail = shapes[max(shapes)][1:]
    tail = tail if 2 not in shapes or shapes[2][1:] == tail else []
    for count, shape in shapes.items():
        if shape != [count, *tail]:
            if count > 1 or (2 in shapes and shapes[2] != [2, *tail]):
                s.unfit = "the output does not have one entry for each row"
            found = s.meter.exact(measurements.shape, batch=s.rows(s.length, count), expected=[count, *tail])
            fault = "reward-shape" if not s.unfit and named_reward(s) else "batch-axis"
            return s.finding(fault, f"A batch of {count} gives an output of shape {shape}.", found)
    if s.unfit:
        raise Skip(s.unfit)
    others = (s.rows(s.length, start=start) for start in (1, 2, 7, 13))
    for other in others:
        same = s.meter.exact(measurements.two_batches, batch=s.sample, other=other)
        if same.error > 0:
            return f"{s.dtype}, {[count, *tail]} for {count} row{'s' * (count > 1)}"
    same.should_differ = True
    if s.anatomy.site and not s.per_token and not s.decodes:
        return ""  # the head responds to its states, so `pooling` has to say why the input does not count
    s.unfit = "every input gives the same output"
    zero = any(p.ndim > 1 and not p.any() for name, p in s.model.named_parameters() if name not in s.adapters)
    return s.finding("constant-output", "Different inputs give the same output.", same, fails=not zero)


def _runs_with_pad_id(s: Subject, batch: Batch) -> bool:
    """Whether giving the model's configs a pad id is all that it takes to run the batch."""
    configs = {
        id(c): c for m in s.model.modules() if (c := vars(m).get("config")) and is_a(c, "transformers")
    }
    with contextlib.ExitStack() as stack:
        for config in configs.values():
            stack.enter_context(mock.patch.dict(vars(config), pad_token_id=s.vocabulary.pad_id))
        return s.runs(batch)


def pad_id(s: Subject) -> Outcome:
    """There is a pad id, and the model has an embedding for it."""
    words = s.vocabulary
    if s.takes_texts:
        raise Inapplicable("it takes texts, and pads them itself")
    two = words.batch([words.sized(words.shortest), words.sized(words.shortest + 1, 1)])
    if words.own_pad_id is not None and words.own_pad_id != words.pad_id:
        batch = words.batch([words.sized(words.shortest)], width=words.shortest + 1, pad=words.own_pad_id)
        message = f"The pad id is {words.own_pad_id}, and the model has embeddings for only {words.size} ids."
        # Not run: on a GPU, an index out of range would end every later check too.
        found = s.meter.raising(
            measurements.not_finite, ModelError(IndexError("index out of range")), batch=batch
        )
        return s.finding("pad-id-out-of-range", message, found)
    try:
        s.meter.exact(measurements.not_finite, batch=two)
    except ModelError as error:
        if words.model_pad_id is None and _runs_with_pad_id(s, two):
            who = (
                "Neither the tokenizer nor the config has a"
                if words.lacks_pad
                else "The model's config has no"
            )
            found = s.meter.raising(measurements.not_finite, error, batch=two)
            return s.finding("no-pad-id", f"{who} pad id, and a batch of two rows raises.", found)
    if words.lacks_pad and (s.predicts_tokens or (is_stock(s.model) and s.meter.call["output"] in STATES)):
        return f"the tokenizer has none, as is usual for a decoder, so {words.pad_id} pads"
    if words.lacks_pad:
        stored = getattr(words.tokenizer, "name_or_path", "")
        found = Evidence(
            measurements.tokenizer_pads,
            {},
            {"tokenizer": ""},
            dtype=s.dtype,
            got=["pad_token"],
            expected=[],
            error=1.0,
        )
        with contextlib.suppress(
            ModelError
        ):  # a script can load the tokenizer only if it is stored like this
            if stored and (loaded := s.meter.exact(measurements.tokenizer_pads, tokenizer=stored)).wrong:
                found = loaded
        message = "The tokenizer has no pad token, so it raises when asked to pad."
        return s.finding("no-pad-id", message, found, texts=two.get("texts"), padding=True)
    if words.own_pad_id is None:
        raise Skip("neither a tokenizer nor the model names one, so 0 pads")
    return f"{words.own_pad_id}"


def reward_shape(s: Subject) -> Outcome:
    """Rewards are one number for each row."""
    if kind_of(s) != "reward" and (s.width != 1 or s.per_token or kind_of(s) != "cross-encoder"):
        raise Inapplicable("not a reward model")
    shapes = _shapes(s)
    count = min(2, max(shapes))
    stock = is_a(s.model, "transformers") or is_a(s.model, "peft") or is_a(s.model, "sentence_transformers")
    if shapes[count] == [count, 1] and (stock or s.meter.call["output"] == "logits"):
        return "logits of [B, 1], as is usual in transformers; squeeze them before comparing"
    for rows in (count, 1):
        found = s.meter.exact(measurements.shape, batch=s.rows(s.length, rows), expected=[rows])
        if found.wrong:
            message = f"A batch of {rows} gives scores of shape {found.got.tolist()}, not [{rows}]."
            return s.finding("reward-shape", message, found, named_reward(s), usual=True)
    return "[B]"
