"""A model that takes tokens or texts, with all that the checks need to know about it."""

import contextlib
import ctypes
import functools
import gc
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor

from headcheck.auditing.check import (
    Finding,
    Inapplicable,
    ModelError,
    Outcome,
    Result,
    Skip,
    checks_of,
    run_check,
)
from headcheck.auditing.comparison import HALF, gap, magnitude
from headcheck.auditing.options import AuditOptions, names_in
from headcheck.auditing.standalone.calling import STATES, Batch, FunctionModule, output_of, outputs
from headcheck.auditing.standalone.containing import drawing_from
from headcheck.auditing.standalone.copying import adapter_names
from headcheck.auditing.standalone.measurements import random_states, twice, with_states
from headcheck.auditing.subjects.anatomy import Anatomy, Head, dissect, states_at
from headcheck.auditing.subjects.calls import infer
from headcheck.auditing.subjects.checkpoints import Loaded, Origin
from headcheck.auditing.subjects.data import Data
from headcheck.auditing.subjects.meter import Measured, ModelMeter
from headcheck.support.errors import HarnessError, UsageError

P = ParamSpec("P")
MAX_OUTPUTS = 16
LARGE = 2**24  # bytes of weights
# What a language model hands on to its next call rightly depends on the last position, pad or not.
_CARRIED = re.compile(r"state|cache|hidden|memory|mc_logits|^[\d.]+$")
_OPPOSITES = {"mask": "(1 - mask)", "pads": "(~pads)"}


class Model(Measured):
    """A model, as seen through its main output. `recognise` tells its kind."""

    unpadded = False  # it is a run's, whose batches have no padding
    overruled: tuple[str, ...] = ()  # faults that its run makes up for

    def __init__(
        self, loaded: Loaded, options: AuditOptions, data: Data | None, recognise: Callable[["Model"], str]
    ) -> None:
        super().__init__(loaded, options)
        self.data, self.recognise = data, recognise
        self.is_function, self.adapters = isinstance(self.model, FunctionModule), adapter_names(self.model)
        self.model.eval()
        # transformers overwrites this when it first sees labels.
        self.problem_type = getattr(getattr(self.model, "config", None), "problem_type", None)
        self.convention = infer(self.model, self.name, loaded.tokenizer, options, self.device)
        self.vocabulary, call = self.convention.words, dict(self.convention.call)
        self.inputs = names_in(call["forward"])
        self.takes_texts = "ids" not in self.inputs
        self.length = self.vocabulary.usual_length
        self.sample = self.rows(self.length)
        self.meter = ModelMeter(self.model, call, self.dtype, self.sample)
        self.only_tight = "lengths" in self.inputs and self._follow_lengths()
        self.side = self.vocabulary.side
        self.shape = self._shape()
        self.outputs = [call["output"]]  # those that were checked

    def attempt(self, function: Callable[[Any], Outcome]) -> list[Finding | str]:
        outcome = super().attempt(function)
        kept = [one for one in outcome if not (isinstance(one, Finding) and one.fault.name in self.overruled)]
        faults = [one.fault.name for one in outcome if isinstance(one, Finding)]
        if faults and set(faults) <= set(self.overruled):
            raise Skip(f"alone the model has {faults[0]}, which the run may make up for")
        return kept

    def rows(self, length: int, count: int = 1, start: int = 0) -> Batch:
        """A batch without padding."""
        return self.vocabulary.level(length, count, start)

    def runs(self, batch: Batch) -> bool:
        """Whether the model gives an output for the batch."""
        try:
            self.meter.run(output_of, batch=batch)
        except ModelError:
            return False
        return True

    def _follow_lengths(self) -> bool:
        """Batch as the callers of a model that takes lengths must. True if some row must fill the batch."""
        words = self.vocabulary
        if not self.inputs & {"mask", "pads"}:
            words.side = self.options.padding_side or "right"
        short, long = words.sized(self.length - 2), words.sized(self.length)
        if not self.runs(words.batch([long, short])):
            return False
        words.longest_first = not self.runs(words.batch([short, long]))
        return not self.runs(words.batch([short], width=self.length))

    def _shape(self) -> list[int]:
        try:
            return list(self.meter.run(output_of, batch=self.sample).shape)
        except ModelError as error:
            raise UsageError(f"{self.name}: cannot be run on a batch of tokens ({error})") from None

    @property
    def padding_leaks(self) -> bool:
        return self.unpadded or super().padding_leaks

    @property
    def per_token(self) -> bool:
        """Whether there is an output for each token."""
        return self.meter.call["token_axis"] is not None

    @property
    def decodes(self) -> bool:
        """Whether the outputs are those of a decoder's own tokens."""
        return "decoder_ids" in self.inputs

    @property
    def width(self) -> int:
        """How many numbers the output has for a row, or for a token."""
        return int(torch.Size(self.shape if self.pools else self.shape[2:]).numel())

    @functools.cached_property
    def predicts_tokens(self) -> bool:
        """Whether the output is a score for each entry of the vocabulary, at each position."""
        if self.pools or self.meter.call["output"] in STATES:
            return False
        if self.options.kind:
            return self.options.kind.endswith("-lm")
        return any(self.width == n or 5000 < 0.9 * n < self.width for n in self.vocabulary.sizes())

    def changed_at(self, batch: Batch, positions: Iterable[int]) -> Batch:
        """The batch with other words at these positions, wherever they hold a real token."""
        words, rows = self.vocabulary, [list(row) for row in batch["ids"]]
        donors = words.sized(self.length + 4, 1, 7).ids[words.prefix : -words.suffix or None]
        for t in positions:
            for row, mask in zip(rows, batch["mask"], strict=True):
                others = [i for i in donors if i != row[t]]
                row[t] = others[t % len(others)] if mask[t] and others else row[t]
        return {role: value for role, value in batch.items() if role != "texts"} | {"ids": rows}

    def mask_is_inverted(self, site: bool = False) -> bool:
        """Whether padding reaches the output, or the `site`, and with the mask turned only the text does."""
        call, words, count = self.meter.call, self.vocabulary, self.length - 2
        turned = re.sub(r"(?<![\w'])(mask|pads)(?![\w='])", lambda name: _OPPOSITES[name[0]], call["forward"])
        batch = words.batch([words.sized(count)], "right", self.length)

        def seen(forward: str, given: Batch) -> Any:
            out = self.meter.run(states_at if site else outputs, call | {"forward": forward}, batch=given)[0]
            return out[0] if site else out

        def matters(forward: str, *places: int) -> bool:
            ids = self.changed_at(batch | {"mask": [[1] * self.length]}, places)["ids"]
            got, expected = seen(forward, batch | {"ids": ids}), seen(forward, batch)
            return gap(got, expected) > 1e-4 * magnitude(expected)

        with contextlib.suppress(ModelError):
            if matters(turned, 1) and matters(turned, count - 1):
                return matters(call["forward"], count, count + 1) and not matters(turned, count, count + 1)
        return False

    def need_pooling(self) -> None:
        """Skip a check unless the model pools its hidden states in a way that can be watched."""
        if not self.pools:
            raise Inapplicable("there is an output for each token, so nothing is pooled")
        if not self.anatomy.site:
            raise Skip("no single layer's hidden states are all that the head sees")

    @property
    def follows_contract(self) -> bool:
        """Whether it has the signature of the contract's heads, whose stricter rules then apply."""
        return "attn_mask" in self.convention.values and hasattr(self.model, "d_model")

    @property
    def pools(self) -> bool:
        """Whether there is one output for a whole row."""
        return not (self.per_token or self.decodes)

    @property
    def takes_pairs(self) -> bool:
        """Whether its inputs can mark two texts in one row."""
        return "types" in self.sample or bool(getattr(self.vocabulary.tokenizer, "sep_token", None))

    @contextlib.contextmanager
    def widened(self) -> Iterator[None]:
        """The same weights in float32 for a while, as rounding in half precision would hide small leaks."""
        note = f"Padding, pooling and losses were compared in float32 too, on the {self.dtype} weights."
        with contextlib.ExitStack() as stack:
            if self.meter.dtype in HALF and not self.unfit and list(self.model.parameters()):
                try:
                    keep = self.loaded.origin is Origin.MEMORY
                    stack.enter_context(self.meter.computing_in("float32", keep))
                    if note not in self.notes:
                        self.meter.run(twice, batch=self.sample)
                        self.notes.append(note)
                except (ModelError, RuntimeError):  # it fixes its own dtype, or there is no room
                    stack.close()
            yield

    @functools.cached_property
    def kind(self) -> str:
        """One of `options.KINDS`, or "backbone"."""
        try:
            with self.widened():
                return self.recognise(self)
        except ModelError as error:
            raise HarnessError(f"{self.name}: the model raised {error} as its layers were traced") from error

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        """Where the backbone ends, and which layers are the head."""
        if self.takes_texts:
            return Anatomy()
        other = self.rows(self.length, start=1)
        same_start = self.changed_at(self.sample, range(1, self.length - self.vocabulary.suffix))
        with self.widened(), drawing_from(self.options.seed):
            found: Anatomy = self.meter.run(dissect, batch=self.sample, other=other, same_start=same_start)
        self.meter.call.update(found.site)
        return found

    def in_head(self, weight: str) -> bool:
        """Whether a parameter, by name, belongs to a layer of the head."""
        return weight.rpartition(".")[0] in self.anatomy.head

    def head(self) -> Head:
        """The part of the model that comes after its site."""
        self.need_pooling()
        words = self.vocabulary

        def apply(h: Tensor, mask: list[int]) -> Any:
            batch = words.batch([words.sized(sum(mask))], "right" if mask[0] else "left", len(mask))
            return self.meter.run(with_states, batch=batch, h=h)

        return Head(apply, functools.partial(random_states, self.meter.call), self.length, self.meter.dtype)

    def release_memory(self) -> None:
        """Before a check that needs about a second model, give freed gradients and copies back."""
        if sum(p.nbytes for p in self.model.parameters()) > LARGE:
            gc.collect()
            if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
                trim(0)

    def finish(self, results: dict[str, Result]) -> None:
        """Check the other outputs too, and add what they show unless the main one already fails there."""
        (_, *names), layouts = self.convention.layouts, self.convention.layouts
        carried = [name for name in names if layouts[name].token_axis is None and _CARRIED.search(name)]
        usable = [n for n in names if layouts[n].by_row and not (self.predicts_tokens and n in carried)]
        if left := [name for name in names if name not in usable[: MAX_OUTPUTS - 1]]:
            why = f"the audit checks up to {MAX_OUTPUTS} results that have an entry for each row or token"
            self.unchecked.append(f"The output{'s' if len(left) > 1 else ''} {', '.join(left)}: {why}.")
        if not self.unfit:
            self.outputs += usable[: MAX_OUTPUTS - 1]
        for output in self.outputs[1:]:
            other, others = OtherOutput(self, output), {"pad-id": results["pad-id"]}
            for name in [name for name in checks_of(OtherOutput) if name in results and name != "pad-id"]:
                own, theirs = results[name], run_check(other, name, others, self.options.seed)
                if theirs.findings and not own.findings:
                    start = f"Of the output {output}: "
                    own.findings = [replace(one, message=start + one.message) for one in theirs.findings]
                    own.skipped = None
                if theirs.findings and name == "padding":
                    own.facts |= theirs.facts
                if theirs.skipped and theirs.applies and not own.skipped:
                    own.unchecked.append(f"{name}, of the output {output}: {theirs.skipped}")
        if self.convention.note:
            self.notes.append(self.convention.note)
        if self.vocabulary.tokenizer is None and not self.takes_texts:
            padded = f"padded on the {self.side} with {self.vocabulary.pad_id}"
            self.notes.append(f"No tokenizer was found, so inputs are ids, {padded}.")

    def describe(self) -> dict[str, Any]:
        kind, tokenizer, call = self.kind, self.vocabulary.tokenizer, self.meter.call
        return super().describe() | {
            "device": self.device,
            "calls": list(dict.fromkeys(call[key] for key in ("forward", "loss") if key in call)),
            "kind": kind,
            "tokenizer": None if tokenizer is None else type(tokenizer).__name__,
            "causal": self.anatomy.causal if self.anatomy.site else None,
            "outputs": self.outputs,
        }


class OtherOutput(Model):
    """The same model, as seen through another of its outputs, with a shorter search."""

    def __init__(self, main: Model, output: str) -> None:
        vars(self).update(vars(main), kind=main.kind, predicts_tokens=main.predicts_tokens, memo={})
        vars(self).pop("anatomy", None)
        call = main.convention.call | {
            "output": output,
            "without_dropout": main.meter.call.get("without_dropout"),
        }
        call["token_axis"] = main.convention.layouts[output].token_axis
        self.options = replace(main.options, examples=math.ceil(main.options.examples / 4), expect_pool=None)
        self.meter = ModelMeter(self.model, call, self.dtype, self.sample)
        self.shape = self._shape()


def in_float32(
    function: Callable[Concatenate[Model, P], Outcome],
) -> Callable[Concatenate[Model, P], Outcome]:
    """Run a check on the widened model. Its findings are then measured in the model's own dtype too."""

    @functools.wraps(function)
    def widening(s: Model, /, *args: P.args, **kwargs: P.kwargs) -> Outcome:
        with s.widened():
            outcome = s.attempt(lambda _: function(s, *args, **kwargs))
        for one in outcome:
            if isinstance(one, Finding) and one.comparison.dtype != s.dtype and not one.recipe:
                with contextlib.suppress(ModelError):
                    one.in_own_dtype = s.meter.again(one.comparison)
        return outcome

    return widening
