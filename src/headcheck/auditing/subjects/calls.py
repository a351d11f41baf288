"""Choose how to call a model: by `--call`, by its library's convention, or by its names and its behaviour.

Where the names leave a doubt and the model's behaviour does not settle it, the user is asked.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from headcheck.auditing.check import ModelError
from headcheck.auditing.comparison import gap, magnitude
from headcheck.auditing.options import LABELS, AuditOptions, names_in
from headcheck.auditing.standalone.calling import (
    STATES,
    Batch,
    Call,
    alone,
    is_a,
    is_stock,
    outputs,
    result_of,
    tensors_in,
)
from headcheck.auditing.standalone.measurements import together_and_alone
from headcheck.auditing.subjects.anatomy import trace_of
from headcheck.auditing.subjects.arguments import (
    USUAL,
    USUAL_NAMES,
    Argument,
    Packing,
    Purpose,
    Reading,
    dict_packing,
    parameters,
    read_slots,
    repr_dict,
    required,
    slots,
    step_expressions,
    time_first,
)
from headcheck.auditing.subjects.vocabulary import Vocabulary
from headcheck.support.errors import UsageError

_DECODES = re.compile("ConditionalGeneration|Seq2Seq|EncoderDecoderModel|MTModel|Model$")
# Labels for a model that gives no output without some.
_PLACEHOLDERS = ("None", "ids[:, 0] * 0", "ids * 0", "ids[:, 0] * 0.0")
# Of several outputs, the first of these is the main one.
_MAIN = (
    *("logits", "start_logits", "prediction_logits", "scores", "score", "rewards", "reward"),
    *("sentence_embedding", "embeddings", "embedding", *STATES),
)


@dataclass(frozen=True)
class OutputAxes:
    """The axes of one output."""

    token_axis: int | str | None  # "flat" is `[B * T, ...]`
    by_row: bool  # it has an entry for each row, and at most one axis of positions


def shapes_of(model: Any, call: Call, batch: Batch) -> dict[str, torch.Size]:
    """The shape of each output, the main one first."""
    try:
        with torch.no_grad():
            found = tensors_in(result_of(model, call, batch))
        if not found:
            raise TypeError("it returns no floating-point scores")
    except (Exception, SystemExit) as error:
        raise ModelError(error) from error
    return {name: found[name].shape for name in (*_MAIN, *found) if name in found}


def _layout(first: torch.Size, second: torch.Size, rows: tuple[int, int], length: int) -> OutputAxes:
    """From the shapes for two batches, of which the second is one token shorter."""
    sizes = list(zip(first, second, strict=False))
    positions = [axis for axis, (a, b) in enumerate(sizes) if a - b == 1]
    if rows[0] > 1 and sizes[:1] == [(rows[0] * length, rows[1] * (length - 1))]:
        return OutputAxes("flat", not positions)
    if positions == [0] and sizes[1:2] == [rows]:
        return OutputAxes(0, True)
    varying = [axis for axis, (a, b) in enumerate(sizes) if a != b and (a, b) != rows]
    by_row = sizes[:1] == [rows] and len(positions) <= 1 and varying == positions
    if by_row and positions:
        return OutputAxes(positions[0], True)
    return OutputAxes(1 if varying else None, by_row)


def layouts_of(model: Any, call: Call, words: Vocabulary) -> tuple[dict[str, OutputAxes], bool]:
    """Each output's layout, the main one first, and whether the model ran on more than one row."""
    length = words.usual_length
    for rows in ((2, 3), (1, 1)):
        try:
            first, second = (shapes_of(model, call, words.level(length - i, rows[i])) for i in (0, 1))
        except ModelError:
            continue
        return {n: _layout(first[n], second[n], rows, length) for n in first if n in second}, rows[0] > 1
    return dict.fromkeys(shapes_of(model, call, words.level(length)), OutputAxes(None, True)), False


@dataclass(frozen=True)
class CallTrial:
    """What a call did. A mask that is read in the wrong sense hides the text and shows the padding."""

    words_seen: int = -1  # of the first and the last word, how many reach the output; -1 if it is not finite
    safe: bool = False  # padding changes no output
    clean_layers: int = 0  # how many layers' states padding leaves alone
    output: Tensor | None = None

    @property
    def rank(self) -> tuple[int, bool, int]:
        """Higher is likelier to be what the author meant."""
        return self.words_seen, self.safe, 0 if self.safe else self.clean_layers

    def same_as(self, other: "CallTrial") -> bool:
        """Whether both calls gave the same output."""
        return self.output is not None and other.output is not None and gap(self.output, other.output) == 0


def _words_seen(model: Any, call: Call, words: Vocabulary) -> int:
    row, donor = (words.sized(words.usual_length, start, 3) for start in (0, 1))
    before, count = outputs(model, call, words.batch([row]))[0], 0
    if not before.isfinite().all():
        return -1
    for changed, far in ((words.prefix, -1), (len(row.ids) - words.suffix - 1, 0)):
        ids = [*row.ids[:changed], donor.ids[changed], *row.ids[changed + 1 :]]
        after = outputs(model, call, words.batch([words.from_ids(ids, row.types)]))[0]
        parts = 1 if call["token_axis"] is None else len(ids)  # of outputs for each token, the other end's
        if gap(after.view(parts, -1)[far], before.view(parts, -1)[far]) > 0:
            count += 1
    return count


def _clean_layers(model: Any, call: Call, words: Vocabulary, close: float) -> int:
    batch = words.batch([words.sized(words.usual_length - 3)], width=words.usual_length)
    real = torch.tensor(batch["mask"][0]).bool()
    traces = trace_of(model, call, batch), trace_of(model, call, alone(batch, 0))
    padded, bare = ({name: h for name, h, _ in trace if h is not None} for trace in traces)
    return sum(gap(padded[n][:, real], h) <= close * magnitude(h) for n, h in bare.items() if n in padded)


def try_out(model: Any, call: Call, words: Vocabulary) -> CallTrial:
    """Run a call whose output and layout are known."""
    call, length = call | {"without_dropout": True}, words.usual_length
    half = any(p.element_size() == 2 for p in model.parameters())
    words_seen, safe, clean, output = -1, False, 0, None
    with contextlib.suppress(Exception):
        words_seen = _words_seen(model, call, words)
        batch = words.batch([words.sized(length - 2 * i, 5 * i, 3) for i in range(3)])
        output, expected = together_and_alone(model, call, batch)
        first, second = (outputs(model, call, words.level(length, 1, start))[0] for start in (0, 1))
        rounding = (0.02 if half else 2e-6) * magnitude(expected)
        safe = gap(output, expected) <= max(1e-3 * gap(first, second), rounding)
    with contextlib.suppress(Exception):
        if not safe:
            clean = _clean_layers(model, call, words, 0.02 if half else 1e-5)
    return CallTrial(words_seen, safe, clean, output)


@dataclass
class Convention:
    """A way to call the model that runs."""

    call: Call
    words: Vocabulary
    layouts: dict[str, OutputAxes]  # of every output, the main one first
    batched: bool  # it ran on several rows, and gave an entry for each
    values: dict[str, str] = field(default_factory=dict)  # by slot
    losses: list[str] = field(default_factory=list)  # expressions that may give the loss
    note: str = ""  # how a doubt was settled


def question(name: str, doubt: str, choices: list[str]) -> UsageError:
    """The error that asks the user how the model is called."""
    flags = " or ".join(f'--call "{choice}"' for choice in choices)
    return UsageError(f"{name}: {doubt} State the call, as in {flags}")


class _Search:
    """Tries calls on one model, and keeps the first error."""

    def __init__(
        self, model: nn.Module, name: str, tokenizer: Any, options: AuditOptions, device: str
    ) -> None:
        self.model, self.name, self.tokenizer, self.options = model, name, tokenizer, options
        self.base: Call = {"device": device}
        self.failure: str | None = None
        self.inner: Any = model.get_base_model() if is_a(model, "peft", "PeftModel") else model  # type: ignore[operator]

    @functools.cached_property
    def words(self) -> Vocabulary:
        return Vocabulary(self.model, self.tokenizer, self.options.padding_side)

    def run(self, expression: str, words: Vocabulary | None = None) -> Convention | None:
        names = names_in(expression)
        if words is None:
            words = self.words if "ids" in names else Vocabulary(self.model, None, None, texts_only=True)
        call = self.base | {"forward": expression}
        if "decoder_ids" in names:
            call["decoder_ids"] = words.sized(words.shortest + 2).ids[:3]
        try:
            layouts, several = layouts_of(self.model, call, words)
        except ModelError as error:
            self.failure = self.failure or f"{expression} raises {error}"
            return None
        main = next(iter(layouts))
        call |= {"output": main, "token_axis": layouts[main].token_axis}
        return Convention(call, words, layouts, several and layouts[main].by_row)

    def trial(self, found: Convention) -> CallTrial:
        return try_out(self.model, found.call, found.words)

    def stated(self) -> Convention | None:
        expressions = sorted(self.options.call, key=lambda text: bool(names_in(text) & LABELS))
        if found := self.run(expressions[0]):
            found.losses = expressions[-1:]
        return found

    def sentence_model(self) -> Convention | None:
        """The features that `encode` makes, with the default prompt."""
        model: Any = self.model
        prompt = getattr(model, "prompts", {}).get(getattr(model, "default_prompt_name", None), "")
        values, found = {"input_ids": "ids", "attention_mask": "mask"}, None
        if self.tokenizer is not None:
            lead = prompt and f"{prompt}the "  # a tokenizer may join the prompt's last space to the next word
            words = Vocabulary(model, self.tokenizer, self.options.padding_side, lead=lead)
            if "types" in words.level(0):
                values["token_type_ids"] = "types"
            with contextlib.suppress(Exception):
                if prompt:
                    features = model.preprocess(["the"], prompt=prompt)
                    values["prompt_length"] = str(int(features["prompt_length"]))
            found = self.run(f"model({repr_dict(values)})", words)
        if found := found or self.run("model.encode(texts, convert_to_tensor=True)"):
            found.layouts = {found.call["output"]: found.layouts[found.call["output"]]}
        return found

    def packings(self) -> Iterator[Packing]:
        """The ways in which the arguments might be packed, the likeliest first."""
        callee, target = "model", self.inner
        children = [name for name, child in target.named_children() if any(True for _ in child.parameters())]
        home = type(target).forward.__module__
        lacks_forward = re.match("torch.nn.modules.module|lightning|pytorch_l", home)
        if lacks_forward and "forward" not in vars(target) and len(children) == 1:  # only a training step
            callee, target = f"model.{children[0]}", getattr(target, children[0])
        own, single = slots(target), len(required(target)) == 1
        as_dict = single and re.fullmatch("batch|features|inputs|enc.*|data|sample", required(target)[0])
        if not is_stock(target) and any(p.kind is p.VAR_KEYWORD for p in parameters(target)) and not as_dict:
            reading, passed_on = read_slots(own, True, guess=False), list(own)
            if reading.ids is None and not required(target):
                passed_on.append(USUAL[0])
            if reading.padding is None:
                passed_on.append(USUAL[1])
            if not reading.labels:
                spans = any(slot.name == "start_positions" for m in target.children() for slot in slots(m))
                labels = ["start_positions", "end_positions"] if spans else ["labels"]
                passed_on += [Argument(name, False) for name in labels]
            if "types" not in reading.values.values():
                yield Packing(callee, [*passed_on, USUAL[2]])
            yield Packing(callee, passed_on)
        if own and not as_dict:
            yield Packing(callee, own)
        if single:
            sample = self.words.level(self.words.usual_length, 2)
            yield dict_packing(self.model, callee, self.base, sample)
            yield Packing(callee, own)
            yield Packing(callee, [Argument("ids"), Argument("second")], "tuple")
        if not own:
            yield Packing(callee, [Argument("ids", positional=True), Argument("mask", positional=True)])

    def spelled(self, packing: Packing, reading: Reading, values: dict[str, str]) -> Convention | None:
        """Run one choice of values, with labels only if the model gives nothing without them."""
        needed = [slot.name for slot in packing.slots if slot.required and slot.name in reading.labels]
        placeholders = _PLACEHOLDERS if needed else _PLACEHOLDERS[:1]
        for placeholder in placeholders:
            if found := self.run(packing.expression(values | dict.fromkeys(needed, placeholder))):
                found.values = {s.name: values[s.name] for s in packing.slots if s.name in values}
                given = {n: v for n, v in values.items() if n in required(self.inner) or v != "decoder_ids"}
                found.losses = [packing.expression(given | reading.labels)]
                break
        if found and reading.labels and found.call["token_axis"] is None:
            row = found.words.level(found.words.usual_length)
            shape = shapes_of(self.model, found.call, row)[found.call["output"]]
            if len(shape) == 3 and shape[1] == 1:  # without labels, it computes only the last position
                whole = self.run(packing.expression(values | dict.fromkeys(reading.labels, "ids")))
                if whole and whole.call["token_axis"] is not None:
                    found.call, found.layouts = whole.call, whole.layouts
        return found

    def meant(
        self, packing: Packing, reading: Reading, spellings: tuple[str, ...], turned: bool
    ) -> Convention | None:
        """The best spelling of one meaning of the padding slot."""
        slot, ran = reading.padding, []
        for spelling in spellings:
            values = reading.values | ({slot.name: spelling} if slot and spelling else {})
            if found := self.spelled(packing, reading, time_first(values) if turned else values):
                # A tokenizer's own `attention_mask` is of integers, so no other dtype may excuse the model.
                if (
                    slot is None
                    or slot.name == "attention_mask"
                    or (found.batched and self.trial(found).safe)
                ):
                    return found
                ran.append(found)
        return max(ran, key=lambda found: found.batched, default=None)

    def settle(self, slot: Argument | None, choices: list[Convention]) -> Convention:
        """Choose among the meanings of the padding slot that run."""
        if slot is None or (len(choices) == 1 and (slot.role or not slot.required)):
            return choices[0]
        trials = [self.trial(choice) for choice in choices]
        best = max(range(len(choices)), key=lambda i: trials[i].rank)
        tied = [i for i, trial in enumerate(trials) if trial.rank == trials[best].rank]
        agree = len(choices) > 1 and all(trials[i].same_as(trials[best]) for i in tied[1:])
        if not agree and not trials[best].safe and slot.role is not Purpose.MASK:
            doubt = f"what does `{slot.name}` hold? Its name does not say, nor does its use."
            raise question(self.name, doubt, [choices[i].call["forward"] for i in tied])
        if len(tied) == 1 and slot.name in choices[best].values and (best or slot.role is not Purpose.MASK):
            note = f"What `{slot.name}` holds was told from how the model uses it; --call states it."
            choices[best].note = note
        return choices[best]

    def packed(self, packing: Packing) -> Convention | None:
        words, stock = self.words, is_stock(self.inner)
        own = [s for s in packing.slots if words.gives_mask or s.required or s.name != "attention_mask"]
        if stock:
            own = [s for s in own if s.name in ("labels", "start_positions", "end_positions", *USUAL_NAMES)]
        reading = read_slots(own, "types" in words.level(0), guess=not stock)
        if reading.unknown:
            self.failure = self.failure or f"what does `{reading.unknown[0]}` take?"
        if reading.unknown or reading.ids is None:
            return None
        if stock and "MultipleChoice" in type(self.inner).__name__:
            values = {"input_ids": "ids[:, None]", "attention_mask": "mask[:, None]"}
            return self.run(packing.expression(values))
        names = [slot.name for slot in packing.slots]
        if "decoder_input_ids" in names and _DECODES.search(type(self.inner).__name__):
            reading.values["decoder_input_ids"] = "decoder_ids"
        by_axes = []
        for turned in (False, True):
            if turned and reading.ids.name == "input_ids":
                break
            tried = (self.meant(packing, reading, meaning, turned) for meaning in reading.meanings())
            ran = [found for found in tried if found and (found.batched or not turned)]
            if choices := [found for found in ran if found.batched] or ran:
                by_axes.append(found := self.settle(reading.padding, choices))
                if found.batched and (found.call["token_axis"] is None or stock or self.trial(found).safe):
                    break
        batched = [found for found in by_axes if found.batched]
        if len(batched) == 2 and self.trial(batched[1]).safe:
            doubt = "does it take ids as [B, T] or as [T, B]? It runs on both, and only the second is right."
            raise question(self.name, doubt, [found.call["forward"] for found in batched])
        return next(iter(batched or by_axes), None)

    def on_texts(self) -> Convention | None:
        """A function of a list of texts, which tokenizes them itself."""
        own = slots(self.inner)
        named = next((slot for slot in own if slot.role is Purpose.TEXTS), None)
        return self.run(f"model({named.name}=texts)" if named and not named.positional else "model(texts)")

    def find_pad_id(self, found: Convention) -> None:
        """For a model that is given no mask and names no pad id: use the id that it ignores, if one."""
        words, assumed = found.words, found.words.pad_id
        for pad in dict.fromkeys([assumed, 0, 1, 2, 3, (words.size or 1) - 1]):
            words.pad_id = pad
            if pad < (words.size or 1) and self.trial(found).safe:
                words.words = [word for word in words.words if word != pad]
                return
        words.pad_id = assumed

    def inferred(self) -> Convention | None:
        if is_a(self.model, "sentence_transformers") and (found := self.sentence_model()):
            return found
        roles = [slot.role for slot in slots(self.inner)]
        if Purpose.TEXTS in roles and Purpose.IDS not in roles and (found := self.on_texts()):
            return found
        found = next(filter(None, map(self.packed, self.packings())), None)
        if not found and self.tokenizer is None and self.words.eos_id is not None:
            self.words.end_rows_with_eos()  # BART's head looks for that token
            found = next(filter(None, map(self.packed, self.packings())), None)
        return found or (self.on_texts() if len(required(self.inner)) == 1 else None)


def infer(model: nn.Module, name: str, tokenizer: Any, options: AuditOptions, device: str) -> Convention:
    """How to call the model. Raises `UsageError`, with a question, where that cannot be told."""
    search = _Search(model, name, tokenizer, options, device)
    if not (found := search.stated() if options.call else search.inferred()):
        problem = f"cannot be run on a batch of tokens ({search.failure or 'no parameter takes ids'})."
        if not options.call:
            problem += ' State the call, as in --call "model(ids, mask)"; for a fn(h, mask), pass --pooling'
        raise UsageError(f"{name}: {problem}")
    told_of_padding = names_in(found.call["forward"]) & {"mask", "pads", "lengths", "texts"}
    if found.words.own_pad_id is None and not told_of_padding:
        search.find_pad_id(found)
    if not options.call and found.values and callable(step := getattr(model, "training_step", None)):
        sample, after = found.words.level(found.words.usual_length, 2), ", 0" if required(step)[1:] else ""
        found.losses[:0] = step_expressions(model, found.call, sample, found.values, after)
    return found
