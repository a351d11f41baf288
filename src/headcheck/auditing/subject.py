"""The model under audit, with all that the checks need to know about it."""

import copy
import dataclasses
import enum
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st
from torch import nn

from headcheck.auditing.anatomy import Anatomy, dissect
from headcheck.auditing.calls.inference import infer
from headcheck.auditing.calls.stated import names_in
from headcheck.auditing.data import Data
from headcheck.auditing.findings import Evidence, Finding, Inapplicable, ModelError, Recipe, Skip
from headcheck.auditing.meter import Meter, dtype_name
from headcheck.auditing.options import Options
from headcheck.auditing.portable.calling import STATES, Batch, Function, output_of
from headcheck.auditing.portable.loading import load_pickled
from headcheck.auditing.results import Safety, Scores, Severity
from headcheck.auditing.search import smallest
from headcheck.support.errors import UsageError

T = TypeVar("T")
_ADAPTERS = r"lora|ia3|adapter|prompt_encoder|lo(ha|kr)_|hada_|oft_|vera_|fourierft_|hra_|ln_tuning"


class Origin(enum.Enum):
    """Where a model came from."""

    MEMORY = "handed over by the caller"
    CHECKPOINT = "a folder or a hub repository"
    ADAPTER = "a PEFT adapter on its base"
    DIRECTORY = "a classifier directory"
    FILE = "file.py:name"
    BESIDE = "a loss that stands in the model's file"


@dataclass
class Loaded:
    """A model and where it came from."""

    model: Any
    name: str
    tokenizer: Any = None
    recipe: Recipe = field(default_factory=lambda: Recipe(load_pickled))
    load: Callable[[int], Any] | None = None  # gives it again, under a seed
    origin: Origin = Origin.MEMORY
    headless: bool = False  # the checkpoint never claimed to have a head
    loss: "Loaded | None" = None  # a pairwise loss that goes with it
    labels: list[str] = field(default_factory=list)  # its classes' names, where the model does not hold them
    notes: list[str] = field(default_factory=list)


@dataclass
class Facts:
    """What the checks have observed so far, for later checks and for the report."""

    padding: dict[str, Safety] = field(default_factory=dict)  # by side
    pool: str | None = None
    fresh_head: bool = False
    scores: Scores | None = None
    unchecked: list[str] = field(default_factory=list)


def main_dtype(model: nn.Module) -> str | None:
    """The dtype of most of the weights; adapters and norms may be wider."""
    sizes: Counter[str] = Counter()
    for p in model.parameters():
        if p.is_floating_point() and p.element_size() > 1:
            sizes[dtype_name(p.dtype)] += p.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def device_of(model: nn.Module, options: Options) -> str:
    """Where the model's inputs belong."""
    return next((str(p.device) for p in model.parameters()), options.device or "cpu")


class Audited:
    """What a model and a plain function have in common."""

    meter: Meter
    side: str

    def __init__(self, loaded: Loaded, options: Options) -> None:
        self.loaded, self.options = loaded, options
        self.model: Any = loaded.model
        self.dtype = main_dtype(self.model) or options.dtype or "float32"
        self.facts = Facts()
        self.found: dict[str, list[Finding]] = {}  # so far, by check
        self.unfit: str | None = None  # why outputs cannot be compared, if they cannot

    @property
    def faults(self) -> set[str]:
        """The faults found so far."""
        return {finding.fault for findings in self.found.values() for finding in findings}

    @property
    def other_side(self) -> str:
        """The side on which the model is not padded."""
        return "left" if self.side == "right" else "right"

    @property
    def padding_leaks(self) -> bool:
        """Whether padding on the model's own side was found to change its output."""
        return self.facts.padding.get(self.side, Safety.SAFE) is not Safety.SAFE

    def search(
        self, strategy: st.SearchStrategy[T], test: Callable[[T], Evidence | None], corners: Iterable[T] = ()
    ) -> Evidence | None:
        """The smallest input, drawn or among the corners, that `test` finds wrong."""
        return smallest(strategy, test, self.options.examples, self.options.seed, corners)

    def finding(
        self,
        fault: str,
        message: str,
        evidence: Evidence,
        fails: bool = True,
        usual: bool = False,
        **shown: Any,
    ) -> Finding:
        """A failure, or else a warning, or a remark if it is `usual` in correct models.

        `shown` is the counterexample; by default, the measurement's input.
        """
        if not shown:
            given = evidence.arguments
            names = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
            for prefix, key in (("", "batch"), ("other_", "other"), ("", "pairs")):
                shown |= {prefix + names.get(role, role): value for role, value in given.get(key, {}).items()}
            shown = shown or {
                name: value for name, value in given.items() if name not in ("expected", "dtype")
            }
        severity = Severity.FAILURE if fails else Severity.REMARK if usual else Severity.WARNING
        return Finding(fault, message, evidence, shown, severity)


class Subject(Audited):
    """A model that takes tokens or texts, as seen through one of its outputs."""

    def __init__(self, loaded: Loaded, options: Options, data: Data | None = None) -> None:
        super().__init__(loaded, options)
        self.data, self.is_function = data, isinstance(self.model, Function)
        self.memo: dict[Callable[..., Any], Any] = {}  # see `once`
        self.model.eval()
        # transformers overwrites this when it first sees labels.
        self.problem_type = getattr(getattr(self.model, "config", None), "problem_type", None)
        self.convention = infer(
            self.model, loaded.name, loaded.tokenizer, options, device_of(self.model, options)
        )
        self.vocabulary, call = self.convention.words, dict(self.convention.call)
        self.inputs = names_in(call["forward"])
        self.takes_texts = "ids" not in self.inputs
        self.length = self.vocabulary.usual_length
        self.sample = self.rows(self.length)
        self.meter = Meter(self.model, call, self.dtype, self.sample)
        self.only_tight = "lengths" in self.inputs and self._follow_lengths()
        self.side = self.vocabulary.side
        self.shape = self._shape()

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
            raise UsageError(f"{self.loaded.name}: cannot be run on a batch of tokens ({error})") from None

    def through(self, output: str) -> "Subject":
        """The same model, as seen through another of its outputs, with a shorter search."""
        other, call = copy.copy(self), self.convention.call | {"output": output}
        vars(other).pop("anatomy", None)
        call["token_axis"] = self.convention.layouts[output].token_axis
        call |= {"without_dropout": True} if self.meter.call.get("without_dropout") else {}
        other.options = dataclasses.replace(
            self.options, examples=-(-self.options.examples // 4), expect_pool=None
        )
        other.meter, other.facts, other.memo = Meter(self.model, call, self.dtype, self.sample), Facts(), {}
        other.found, other.shape = {"pad-id": self.found.get("pad-id", [])}, other._shape()
        return other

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
        return int(torch.Size(self.shape[2:] if self.per_token or self.decodes else self.shape).numel())

    @functools.cached_property
    def predicts_tokens(self) -> bool:
        """Whether the output is a score for each entry of the vocabulary, at each position."""
        if not (self.per_token or self.decodes) or self.meter.call["output"] in STATES:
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

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        """Where the backbone ends, and which layers are the head."""
        if self.takes_texts:
            return Anatomy()
        other, words = self.rows(self.length, start=1), self.vocabulary
        same_start = self.changed_at(self.sample, range(1, self.length - words.suffix))
        found: Anatomy = self.meter.run(dissect, batch=self.sample, other=other, same_start=same_start)
        self.meter.call.update(found.site)
        return found

    def need_pooling(self) -> None:
        """Skip a check unless the model pools its hidden states in a way that can be watched."""
        if self.per_token or self.decodes:
            raise Inapplicable("there is an output for each token, so nothing is pooled")
        if not self.anatomy.site:
            raise Skip("no single layer's hidden states are all that the head sees")

    @property
    def follows_contract(self) -> bool:
        """Whether it has the signature of the contract's heads, whose stricter rules then apply."""
        return "attn_mask" in self.convention.values and hasattr(self.model, "d_model")

    @functools.cached_property
    def adapters(self) -> list[str]:
        """The names of the adapters' parameters."""
        return [
            name
            for name, _ in self.model.named_parameters()
            if re.search(_ADAPTERS, name, re.I)
            and not re.search(r"base_layer|(^|\.)base\.(weight|bias)$", name)
        ]


def once(work: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Remember a function's result for each subject, as several checks may need it."""

    @functools.wraps(work)
    def remembered(s: Subject) -> T:
        if work not in s.memo:
            s.memo[work] = work(s)
        result: T = s.memo[work]
        return result

    return remembered
