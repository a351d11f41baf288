"""Choose how to call a model: by `--call`, by its library's convention, or by its names and its behaviour.

Where the names leave a doubt and the model's behaviour does not settle it, the user is asked.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from headcheck.auditing.calls import arguments
from headcheck.auditing.calls.arguments import USUAL, Packing, Reading
from headcheck.auditing.calls.layouts import Layout, layouts_of, shapes_of
from headcheck.auditing.calls.stated import LABELS, names_in
from headcheck.auditing.calls.trials import Trial, try_out
from headcheck.auditing.findings import ModelError
from headcheck.auditing.options import Options
from headcheck.auditing.portable.calling import Call
from headcheck.auditing.signatures import Role, Slot, is_a, is_stock, parameters, required, slots
from headcheck.auditing.vocabulary import Vocabulary
from headcheck.support.errors import UsageError

_GENERATES = re.compile("ConditionalGeneration|Seq2Seq|EncoderDecoderModel|MTModel")
# Labels for a model that gives no output without some.
_PLACEHOLDERS = ("None", "ids[:, 0] * 0", "ids * 0", "ids[:, 0] * 0.0")


@dataclass
class Convention:
    """A way to call the model that runs."""

    call: Call
    words: Vocabulary
    layouts: dict[str, Layout]  # of every output, the main one first
    batched: bool  # it ran on several rows, and gave an entry for each
    values: dict[str, str] = field(default_factory=dict)  # by slot
    losses: list[str] = field(default_factory=list)  # expressions that may give the loss
    note: str = ""  # how a doubt was settled


def question(name: str, doubt: str, choices: list[str]) -> UsageError:
    """The error that asks the user how the model is called."""
    return UsageError(
        f"{name}: {doubt} State the call, as in " + " or ".join(f'--call "{c}"' for c in choices)
    )


class _Search:
    """Tries calls on one model, and keeps the first error."""

    def __init__(self, model: nn.Module, name: str, tokenizer: Any, options: Options, device: str) -> None:
        self.model, self.name, self.tokenizer, self.options = model, name, tokenizer, options
        self.base: Call = {"device": device}
        self.failure: str | None = None
        self.inner: Any = model.get_base_model() if is_a(model, "peft", "PeftModel") else model  # type: ignore[operator]

    @functools.cached_property
    def words(self) -> Vocabulary:
        return Vocabulary(self.model, self.tokenizer, self.options.padding_side)

    def run(self, expression: str, words: Vocabulary | None = None) -> Convention | None:
        names = names_in(expression)
        words = words or (
            self.words if "ids" in names else Vocabulary(self.model, None, None, texts_only=True)
        )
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

    def trial(self, found: Convention) -> Trial:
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
        values = {"input_ids": "ids", "attention_mask": "mask"}
        if self.tokenizer is not None:
            # A word after the prompt, since a tokenizer may join the prompt's last space to the next word.
            words = Vocabulary(
                model, self.tokenizer, self.options.padding_side, lead=prompt and f"{prompt}the "
            )
            values |= {"token_type_ids": "types"} if "types" in words.level(0) else {}
            with contextlib.suppress(Exception):
                if prompt and hasattr(model, "preprocess"):
                    values["prompt_length"] = str(
                        int(model.preprocess(["the"], prompt=prompt)["prompt_length"])
                    )
                elif prompt:
                    values["prompt_length"] = str(int(model._get_prompt_length(prompt)))
            found = self.run(f"model({arguments.repr_dict(values)})", words)
        if self.tokenizer is None or not found:
            found = self.run("model.encode(texts, convert_to_tensor=True)")
        if found:
            found.layouts = {found.call["output"]: found.layouts[found.call["output"]]}
        return found

    def packings(self) -> Iterator[Packing]:
        """The ways in which the arguments might be packed, the likeliest first."""
        callee, target = "model", self.inner
        children = [name for name, child in target.named_children() if any(True for _ in child.parameters())]
        inherited = type(target).forward.__module__.startswith(
            ("torch.nn.modules.module", "lightning", "pytorch_l")
        )
        if inherited and "forward" not in vars(target) and len(children) == 1:
            callee, target = (
                f"model.{children[0]}",
                getattr(target, children[0]),
            )  # it has only a training step
        own = slots(target)
        single = len(required(target)) == 1
        as_dict = single and re.fullmatch("batch|features|inputs|enc.*|data|sample", required(target)[0])
        if not is_stock(target) and any(p.kind is p.VAR_KEYWORD for p in parameters(target)) and not as_dict:
            reading = arguments.read(own, True, guess=False)
            spans = any("start_positions" in [s.name for s in slots(m)] for m in target.children())
            more = [USUAL[0]] * (reading.ids is None and not required(target)) + [USUAL[1]] * (
                reading.padding is None
            )
            labels = ["start_positions", "end_positions"] if spans else ["labels"]
            more += [Slot(name, False) for name in labels if not reading.labels]
            yield Packing(callee, [*own, *more, *USUAL[2:] * ("types" not in reading.values.values())])
            yield Packing(callee, [*own, *more])
        if own and not as_dict:
            yield Packing(callee, own)
        if single:
            sample = self.words.level(self.words.usual_length, 2)
            keyed = arguments.dict_packing(self.model, callee, self.base, sample)
            yield keyed
            yield Packing(callee, own)
            yield Packing(callee, [Slot("ids"), Slot("second")], "tuple")
        if not own:
            yield Packing(callee, [Slot("ids", positional=True), Slot("mask", positional=True)])

    def spelled(self, packing: Packing, reading: Reading, values: dict[str, str]) -> Convention | None:
        """Run one choice of values, with labels only if the model gives nothing without them."""
        needed = [slot.name for slot in packing.slots if slot.required and slot.name in reading.labels]
        for placeholder in _PLACEHOLDERS if needed else _PLACEHOLDERS[:1]:
            if found := self.run(packing.expression(values | dict.fromkeys(needed, placeholder))):
                found.values = {s.name: values[s.name] for s in packing.slots if s.name in values}
                given = {n: v for n, v in values.items() if n in required(self.inner) or v != "decoder_ids"}
                found.losses = [packing.expression(given | reading.labels)]
                break
        if found and reading.labels and found.call["token_axis"] is None:
            shape = shapes_of(self.model, found.call, found.words.level(found.words.usual_length))[
                found.call["output"]
            ]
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
            if found := self.spelled(packing, reading, arguments.time_first(values) if turned else values):
                # A tokenizer's own `attention_mask` is of integers, so no other dtype may excuse the model.
                if (
                    slot is None
                    or slot.name == "attention_mask"
                    or (found.batched and self.trial(found).safe)
                ):
                    return found
                ran.append(found)
        return max(ran, key=lambda found: found.batched, default=None)

    def settle(self, slot: Slot | None, choices: list[Convention]) -> Convention:
        """Choose among the meanings of the padding slot that run."""
        if slot is None or (len(choices) == 1 and (slot.role or not slot.required)):
            return choices[0]
        trials = [self.trial(choice) for choice in choices]
        best = max(range(len(choices)), key=lambda i: trials[i].rank)
        tied = [i for i, trial in enumerate(trials) if trial.rank == trials[best].rank]
        agree = len(choices) > 1 and all(trials[i].same_as(trials[best]) for i in tied[1:])
        if not agree and not trials[best].safe and slot.role is not Role.MASK:
            expressions = [choices[i].call["forward"] for i in tied]
            raise question(
                self.name,
                f"what does `{slot.name}` hold? Its name does not say, nor does its use.",
                expressions,
            )
        if len(tied) == 1 and slot.name in choices[best].values and (best or slot.role is not Role.MASK):
            choices[
                best
            ].note = f"What `{slot.name}` holds was told from how the model uses it; --call states it."
        return choices[best]

    def packed(self, packing: Packing) -> Convention | None:
        words, stock = self.words, is_stock(self.inner)
        own = [s for s in packing.slots if words.gives_mask or s.required or s.name != "attention_mask"]
        own = [
            s
            for s in own
            if not stock or s.name in ("labels", "start_positions", "end_positions", *(u.name for u in USUAL))
        ]
        reading = arguments.read(own, "types" in words.level(0), guess=not stock)
        if reading.unknown:
            self.failure = self.failure or f"what does `{reading.unknown[0]}` take?"
        if reading.unknown or reading.ids is None:
            return None
        if stock and "MultipleChoice" in type(self.inner).__name__:
            values = {"input_ids": "ids[:, None]", "attention_mask": "mask[:, None]"}
            return self.run(packing.expression(values))
        if "decoder_input_ids" in [s.name for s in packing.slots] and (
            _GENERATES.search(type(self.inner).__name__) or type(self.inner).__name__.endswith("Model")
        ):
            reading.values["decoder_input_ids"] = "decoder_ids"
        by_axes = []
        for turned in (False, True)[: 1 + (reading.ids.name != "input_ids")]:
            ran = [
                found
                for meaning in reading.meanings()
                if (found := self.meant(packing, reading, meaning, turned))
            ]
            if choices := [found for found in ran if found.batched] or ran * (not turned):
                by_axes.append(found := self.settle(reading.padding, choices))
                if found.batched and (found.call["token_axis"] is None or stock or self.trial(found).safe):
                    break
        batched = [found for found in by_axes if found.batched]
        if len(batched) == 2 and self.trial(batched[1]).safe:
            doubt = (
                "does it take ids as [B, T] or as [T, B]? It runs on both, and is right only on the second."
            )
            raise question(self.name, doubt, [found.call["forward"] for found in batched])
        return next(iter(batched or by_axes), None)

    def on_texts(self) -> Convention | None:
        """A function of a list of texts, which tokenizes them itself."""
        own = slots(self.inner)
        named = next((slot for slot in own if slot.role is Role.TEXTS), None)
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
        if Role.TEXTS in roles and Role.IDS not in roles and (found := self.on_texts()):
            return found
        found = next(filter(None, map(self.packed, self.packings())), None)
        if not found and self.tokenizer is None and self.words.eos_id is not None:
            self.words.end_rows_with_eos()  # BART's head looks for that token
            found = next(filter(None, map(self.packed, self.packings())), None)
        return found or (self.on_texts() if len(required(self.inner)) == 1 else None)


def infer(model: nn.Module, name: str, tokenizer: Any, options: Options, device: str) -> Convention:
    """How to call the model. Raises `UsageError`, with a question, where that cannot be told."""
    search = _Search(model, name, tokenizer, options, device)
    if not (found := search.stated() if options.call else search.inferred()):
        advice = (
            ""
            if options.call
            else ' State the call, as in --call "model(ids, mask)"; for a fn(h, mask), pass --pooling'
        )
        raise UsageError(
            f"{name}: cannot be run on a batch of tokens "
            f"({search.failure or 'no parameter takes ids'}).{advice}"
        )
    if found.words.own_pad_id is None and not names_in(found.call["forward"]) & {
        "mask",
        "pads",
        "lengths",
        "texts",
    }:
        search.find_pad_id(found)
    if not options.call and found.values and callable(step := getattr(model, "training_step", None)):
        sample, after = found.words.level(found.words.usual_length, 2), ", 0" * (len(required(step)) > 1)
        found.losses = [
            *arguments.step_expressions(model, found.call, sample, found.values, after),
            *found.losses,
        ]
    return found
