"""What must hold before outputs can be compared at all: they repeat, are finite and have the right shape."""

import contextlib
from typing import Any
from unittest import mock

import torch
from hypothesis import strategies as st

from headcheck.auditing.check import Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.comparison import Comparison, magnitude
from headcheck.auditing.standalone.calling import STATES, Batch, Call, Pair, is_a, is_stock, output_of
from headcheck.auditing.standalone.measurements import not_finite, twice, two_batches
from headcheck.auditing.subjects.kinds import named_reward
from headcheck.auditing.subjects.model import Model, OtherOutput
from headcheck.properties.strategies import token_batches
from headcheck.support.names import listed
from headcheck.support.reporting.blocks import plural

OWN_PAD = (
    "Give the tokenizer a pad token that is not the end-of-text token (resize the embeddings if it "
    "is new), set model.config.pad_token_id = tokenizer.pad_token_id, and save both."
)
DROPOUT_IN_EVAL = Fault(
    "dropout-in-eval",
    "Dropout is active in eval mode: F.dropout without training=self.training, a layer that eval() does not "
    "reach, or a function whose model was left in training mode.",
    "Use an nn.Dropout that is an attribute of the model, and call eval() before predicting.",
)
NONDETERMINISTIC = Fault(
    "nondeterministic",
    "The forward pass draws random numbers in eval mode, or keeps state from one call to the next.",
    "Draw noise and update state only if self.training, and create layers in __init__.",
)
NOT_FINITE = Fault(
    "not-finite",
    "A weight is NaN or infinite, or an activation is too large for this dtype.",
    "Look for such weights in the checkpoint. If there are none, run in bfloat16 or float32.",
)
BATCH_AXIS = Fault(
    "batch-axis",
    "The output does not have one entry for each row: squeeze() without an axis drops the batch axis of a "
    "batch of one, and a reduction or a broadcast over the wrong axis does the like.",
    "Name the axis, as in squeeze(-1), and reduce over positions (dim=1), never over rows.",
)
REWARD_SHAPE = Fault(
    "reward-shape",
    "Rewards are not [B]. Against anything of shape [B], rewards of [B, 1] broadcast to [B, B] without a "
    "word.",
    "Return one number for each row: score(h_last).squeeze(-1).",
)
CONSTANT_OUTPUT = Fault(
    "constant-output",
    "The head is all zeros or saturated, or the input never reaches it.",
    "Check that the trained weights were loaded, and that the head is given the backbone's hidden states.",
)
MASK_INVERTED = Fault(
    "mask-inverted",
    "The mask is read in the wrong sense, so it hides the text and shows the padding. A tokenizer's is 1 at "
    "a real token, and torch's key_padding_mask is true at a pad.",
    "Invert it on the way, as in key_padding_mask=attention_mask == 0.",
)
NO_PAD_ID = Fault(
    "no-pad-id", "No pad id is defined, so texts of different lengths cannot share a batch.", OWN_PAD
)
PAD_ID_OUT_OF_RANGE = Fault(
    "pad-id-out-of-range",
    "A pad token was added to the tokenizer, but the embedding table did not grow.",
    "Call model.resize_token_embeddings(len(tokenizer)), and save the model again.",
)


def single_rows(s: Model) -> st.SearchStrategy[Batch]:
    """Batches of one short text."""
    words = s.vocabulary
    drawn = token_batches(len(words.words), max_len=8)
    return drawn.map(lambda b: words.batch([words.cut(words.row(b.ids[0].tolist()), words.max_length)]))


def _repeats(s: Model, batch: Batch) -> Comparison | None:
    try:
        found = s.meter.exact(twice, batch=batch)
    except ModelError:
        return None
    found.allow(0.0, magnitude(found.expected)).tolerance /= 4
    return found if found.expected.isfinite().all() else None


@check("determinism", on=(Model, OtherOutput), faults=[DROPOUT_IN_EVAL, NONDETERMINISTIC], first=True)
def determinism(s: Model) -> Outcome:
    """Eval mode gives the same output twice."""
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
        return Finding(NONDETERMINISTIC, message, found)
    if awake := [name for name, m in s.model.named_modules() if m.training and "Dropout" in type(m).__name__]:
        message += f" In training mode: {listed(awake)}."
    return Finding(DROPOUT_IN_EVAL, message, found)


def output_shape(model: Any, call: Call, batch: Batch, expected: list[int]) -> Pair:
    """The shape of the output, and the one that it should have."""
    with torch.no_grad():
        return torch.tensor(output_of(model, call, batch).shape), torch.tensor(expected)


def _shapes(s: Model) -> dict[int, list[int]]:
    """The output's shape by the number of rows."""
    shapes = {}
    for count in (1, 2, 3):
        with contextlib.suppress(ModelError):
            shapes[count] = list(s.meter.run(output_of, batch=s.rows(s.length, count)).shape)
    return shapes


@check("outputs", on=OtherOutput, faults=[NOT_FINITE, MASK_INVERTED], first=True)
def finite(s: Model) -> Outcome:
    """Ordinary inputs give finite outputs."""
    if found := s.search(single_rows(s), lambda batch: s.meter.exact(not_finite, batch=batch), [s.sample]):
        s.unfit = "the model's outputs are not finite"
        if s.mask_is_inverted():
            return Finding(MASK_INVERTED, "The mask hides every real token, so the output is NaN.", found)
        broken = [name for name, p in s.model.named_parameters() if not p.isfinite().all()]
        where = f" So are the weights {listed(broken)}." if broken else ""
        return Finding(NOT_FINITE, f"The output for an ordinary input is NaN or infinite.{where}", found)
    return ""


@check(
    "outputs",
    on=Model,
    faults=[NOT_FINITE, BATCH_AXIS, REWARD_SHAPE, CONSTANT_OUTPUT, MASK_INVERTED],
    first=True,
)
def outputs(s: Model) -> Outcome:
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
            found = s.meter.exact(output_shape, batch=s.rows(s.length, count), expected=[count, *tail])
            fault = REWARD_SHAPE if not s.unfit and named_reward(s) else BATCH_AXIS
            return Finding(fault, f"A batch of {count} gives an output of shape {shape}.", found)
    if s.unfit:
        raise Skip(s.unfit)
    for start in (1, 2, 7, 13):
        same = s.meter.exact(two_batches, batch=s.sample, other=s.rows(s.length, start=start))
        if same.error > 0:
            return f"{s.dtype}, {[count, *tail]} for {plural(count, 'row')}"
    same.should_differ = True
    if s.anatomy.site and s.pools:
        return ""  # the head responds to its states, so `pooling` has to say why the input does not count
    s.unfit = "every input gives the same output"
    if s.mask_is_inverted():
        return Finding(MASK_INVERTED, "The mask hides every real token, so all inputs give one output.", same)
    zero = any(p.ndim > 1 and not p.any() for name, p in s.model.named_parameters() if name not in s.adapters)
    return Finding(CONSTANT_OUTPUT, "Different inputs give the same output.", same, fails=not zero)


def _runs_with_pad_id(s: Model, batch: Batch) -> bool:
    """Whether giving the model's configs a pad id is all that it takes to run the batch."""
    configs = [vars(module).get("config") for module in s.model.modules()]
    with contextlib.ExitStack() as stack:
        for config in [config for config in configs if is_a(config, "transformers")]:
            stack.enter_context(mock.patch.dict(vars(config), pad_token_id=s.vocabulary.pad_id))
        return s.runs(batch)


def tokenizer_pads(model: Any, call: Call, tokenizer: str) -> Pair:
    """What the stored tokenizer, or else `model.tokenizer`, lacks for padding; it should lack nothing."""
    beside: Any = getattr(model, "came_with", dict)
    found = getattr(model, "tokenizer", None) or beside().get("tokenizer")
    if tokenizer:
        import transformers

        found = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    return ["pad_token"] if getattr(found, "pad_token_id", None) is None else [], []


@check("pad-id", on=Model, faults=[NO_PAD_ID, PAD_ID_OUT_OF_RANGE], first=True)
def pad_id(s: Model) -> Outcome:
    """There is a pad id, with an embedding. A language model's tokenizer needs none."""
    words = s.vocabulary
    if s.takes_texts:
        raise Inapplicable("it takes texts, and pads them itself")
    two = words.batch([words.sized(words.shortest), words.sized(words.shortest + 1, 1)])
    if words.own_pad_id is not None and words.own_pad_id != words.pad_id:
        batch = words.batch([words.sized(words.shortest)], width=words.shortest + 1, pad=words.own_pad_id)
        message = f"The pad id is {words.own_pad_id}, and the model has embeddings for only {words.size} ids."
        error = ModelError(IndexError("index out of range"))  # not run: on a GPU it would end every check
        return Finding(PAD_ID_OUT_OF_RANGE, message, s.meter.raising(not_finite, error, batch=batch))
    try:
        s.meter.exact(not_finite, batch=two)
    except ModelError as error:
        if words.model_pad_id is None and _runs_with_pad_id(s, two):
            who = "Neither the tokenizer nor the config has a" if words.lacks_pad else "The config has no"
            message = f"{who} pad id, and a batch of two rows raises."
            return Finding(NO_PAD_ID, message, s.meter.raising(not_finite, error, batch=two))
    if words.lacks_pad and (s.predicts_tokens or (is_stock(s.model) and s.meter.call["output"] in STATES)):
        return f"the tokenizer has none, as is usual for a decoder, so {words.pad_id} pads"
    if words.lacks_pad:
        stored = getattr(words.tokenizer, "name_or_path", "")
        found = s.meter.known(tokenizer_pads, ["pad_token"], [], tokenizer="")
        with contextlib.suppress(ModelError):  # a script can load it only if it is stored like this
            if stored and (loaded := s.meter.exact(tokenizer_pads, tokenizer=stored)).wrong:
                found = loaded
        message = "The tokenizer has no pad token, so it raises when asked to pad."
        return Finding(NO_PAD_ID, message, found, {"texts": two.get("texts"), "padding": True})
    if words.own_pad_id is None:
        raise Skip("neither a tokenizer nor the model names one, so 0 pads")
    return str(words.own_pad_id)


@check("reward-shape", on=Model, faults=[REWARD_SHAPE])
def reward_shape(s: Model) -> Outcome:
    """Rewards are `[B]`. The `[B, 1]` logits of transformers pass."""
    if s.kind != "reward" and (s.width != 1 or s.per_token or s.kind != "cross-encoder"):
        raise Inapplicable("not a reward model")
    shapes = _shapes(s)
    count = min(2, max(shapes))
    stock = is_a(s.model, "transformers") or is_a(s.model, "peft") or is_a(s.model, "sentence_transformers")
    if shapes[count] == [count, 1] and (stock or s.meter.call["output"] == "logits"):
        return "logits of [B, 1], as is usual in transformers; squeeze them before comparing"
    for rows in (count, 1):
        found = s.meter.exact(output_shape, batch=s.rows(s.length, rows), expected=[rows])
        if found.wrong:
            message = f"A batch of {rows} gives scores of shape {found.got.tolist()}, not [{rows}]."
            return Finding(REWARD_SHAPE, message, found, fails=named_reward(s), usual=True)
    return "[B]"
