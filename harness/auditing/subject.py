"""The model under audit, with all that the checks need to know about it."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st
from torch import nn

from headcheck.auditing import signatures
from headcheck.auditing.anatomy import Anatomy, dissect
from headcheck.auditing.findings import Evidence, Finding, ModelError, Recipe, Skip
from headcheck.auditing.meter import Meter, dtype_name
from headcheck.auditing.options import Options
from headcheck.auditing.portable.calling import Batch, Call, Function, forward
from headcheck.auditing.portable.loading import load_pickled
from headcheck.auditing.search import smallest
from headcheck.auditing.signatures import is_a
from headcheck.auditing.vocabulary import Vocabulary
from headcheck.support.errors import UsageError

T = TypeVar("T")


@dataclass
class Loaded:
    """A model and where it came from."""

    model: Any
    name: str
    tokenizer: Any = None
    recipe: Recipe = field(default_factory=lambda: Recipe(load_pickled))
    load: Callable[[int], Any] | None = None  # gives it again, under a seed
    origin: str = "memory"  # or "checkpoint", "adapter", "directory" or "file"
    headless: bool = False  # the checkpoint never claimed to have a head
    loss: "Loaded | None" = None  # a pairwise loss that goes with it
    labels: list[str] = field(default_factory=list)  # its classes' names, where the model does not hold them
    notes: list[str] = field(default_factory=list)


def main_dtype(model: nn.Module) -> str | None:
    """The dtype of most of the weights; adapters and norms may be wider."""
    sizes: Counter[str] = Counter()
    for p in model.parameters():
        if p.is_floating_point() and p.element_size() > 1:
            sizes[dtype_name(p.dtype)] += p.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def device_of(model: nn.Module, options: Options) -> str:
    return next((str(p.device) for p in model.parameters()), options.device or "cpu")


class Audited:
    """What a model and a plain function have in common."""

    kind: str
    meter: Meter
    side: str

    def __init__(self, loaded: Loaded, options: Options) -> None:
        self.loaded, self.options = loaded, options
        self.model: Any = loaded.model
        self.dtype = main_dtype(self.model) or options.dtype or "float32"
        self.facts: dict[str, Any] = {}  # for the report
        self.found: dict[str, list[Finding]] = {}  # so far, by check
        self.memo: dict[str, Any] = {}  # what one check works out and another needs

    @property
    def faults(self) -> set[str]:
        return {finding.fault for findings in self.found.values() for finding in findings}

    @property
    def other_side(self) -> str:
        return "left" if self.side == "right" else "right"

    def search(
        self, strategy: st.SearchStrategy[T], test: Callable[[T], Evidence | None], corners: Iterable[T] = ()
    ) -> Evidence | None:
        return smallest(strategy, test, self.options.examples, self.options.seed, corners)

    def finding(
        self, fault: str, message: str, evidence: Evidence, fails: bool = True, **shown: Any
    ) -> Finding:
        """`shown` is the counterexample; by default, the measurement's input."""
        if not shown:
            given = evidence.arguments
            names = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
            for prefix, key in (("", "batch"), ("other_", "other")):
                shown |= {prefix + names.get(role, role): value for role, value in given.get(key, {}).items()}
            shown = shown or {
                name: value for name, value in given.items() if name not in ("expected", "dtype")
            }
        return Finding(fault, message, evidence, shown, fails)


class Subject(Audited):
    """A model that takes tokens."""

    def __init__(self, loaded: Loaded, options: Options) -> None:
        super().__init__(loaded, options)
        self.is_function = isinstance(self.model, Function)
        self.model.eval()
        self.vocabulary, call = self._learn_to_call()
        self.side = self.vocabulary.side
        self.takes_texts = "texts" in call["names"]
        self.length = min(self.vocabulary.shortest + 6, self.vocabulary.max_length)
        self.sample = self.rows(self.length)
        self.meter = Meter(self.model, call, self.dtype, self.sample)
        self.shape = self._learn_shape(call)
        self.unfit: str | None = None  # why outputs cannot be compared, if they cannot

    def rows(self, length: int, count: int = 1, start: int = 0) -> Batch:
        """A batch without padding."""
        return self.vocabulary.batch([self.vocabulary.sized(length, start + 5 * i, 3) for i in range(count)])

    def _learn_to_call(self) -> tuple[Vocabulary, Call]:
        first: str | None = None
        made: dict[bool, Vocabulary] = {}
        for call in signatures.candidates(self.model, device_of(self.model, self.options)):
            if (texts := "texts" in call["names"]) not in made:
                tokenizer = None if texts else self.loaded.tokenizer
                made[texts] = Vocabulary(self.model, tokenizer, self.options.padding_side, texts)
            words = made[texts]
            if not words.gives_mask and "mask" not in call["required"]:
                call["names"] = {role: name for role, name in call["names"].items() if role != "mask"}
            for _ in range(2):
                try:
                    with torch.no_grad():
                        batch = words.batch([words.sized(min(words.shortest + 6, words.max_length))])
                        out = forward(self.model, call, batch)[0]
                except (Exception, SystemExit) as error:
                    first = first or str(ModelError(error))
                    if words.tokenizer is None and "eos" in first and not texts:
                        words.end_rows_with_eos()
                        continue
                    break
                if out is not None and out.is_floating_point():
                    return words, call
                first = first or "it returns no floating-point scores"
                break
        advice = "It must take ids and a mask, or texts. For a fn(h, mask), pass --pooling"
        raise UsageError(f"{self.loaded.name}: cannot be run on a batch of tokens ({first}). {advice}")

    def _learn_shape(self, call: Call) -> list[int]:
        """The output's shape for the sample. Notes in `call` whether there is an output for each token."""
        shapes = []
        for length in (self.length, self.length - 1):
            try:
                with torch.no_grad():
                    shapes.append(list(self.meter.run(forward, batch=self.rows(length))[0].shape))
            except ModelError as error:
                if not shapes:
                    raise UsageError(
                        f"{self.loaded.name}: cannot be run on a batch of tokens ({error})"
                    ) from None
        call["per_token"] = shapes[0] != shapes[-1]
        return shapes[0]

    @property
    def per_token(self) -> bool:
        return bool(self.meter.call["per_token"])

    @property
    def width(self) -> int:
        """Numbers in the output of a row, or of a token."""
        return int(torch.Size(self.shape[2:] if self.per_token else self.shape).numel())

    def same_start(self) -> Batch:
        """The sample with other words after its first token."""
        words, own = self.vocabulary, self.sample["ids"][0]
        others = [self.rows(self.length, start=start)["ids"][0] for start in (1, 2, 4)]
        ids = [own[0], *(next((o[t] for o in others if o[t] != own[t]), own[t]) for t in range(1, len(own)))]
        return words.batch([words.from_ids(ids, self.sample.get("types", [None])[0])])

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        if self.takes_texts:
            return Anatomy()
        other = self.rows(self.length, start=1)
        found: Anatomy = self.meter.run(dissect, batch=self.sample, other=other, same_start=self.same_start())
        self.meter.call.update(found.site)
        return found

    def need_site(self) -> None:
        if self.per_token:
            raise Skip("there is an output for each token, so nothing is pooled")
        if not self.anatomy.site:
            raise Skip("no single layer's hidden states are all that the head sees")

    @functools.cached_property
    def kind(self) -> str:  # type: ignore[override]
        if self.options.kind:
            return self.options.kind
        stock = is_a(self.model, "transformers") or is_a(self.model, "peft")
        inner = self.model.function if self.is_function else self.model
        names = f"{type(inner).__name__} {getattr(inner, '__name__', '')} {' '.join(self.anatomy.head)}"
        named_reward = re.search(
            r"reward|(?-i:RM)\b|preference", names + " " + self.loaded.name.rpartition(":")[2], re.I
        )
        if self.per_token:
            if named_reward and self.width == 1 and not stock:
                return "reward"
            return "token-classifier" if self.anatomy.own_head else "backbone"
        if self.width == 1:
            paired = "types" in self.sample or getattr(self.vocabulary.tokenizer, "sep_token", None)
            by_layer = not stock and re.search(r"\b(score|v_head|value_head)\b", names)
            if is_a(self.model, "sentence_transformers"):
                return "cross-encoder"
            if named_reward or by_layer or self.anatomy.causal:
                return "reward"
            return "cross-encoder" if paired else "sequence-classifier"
        if hasattr(self.model, "encode") or not (self.anatomy.own_head or self.width < 16):
            return "embedding"
        return "sequence-classifier"

    @property
    def follows_contract(self) -> bool:
        """Whether it has the signature of the contract's heads, whose stricter rules then apply."""
        return self.meter.call["names"].get("mask") == "attn_mask" and hasattr(self.model, "d_model")

    @functools.cached_property
    def adapters(self) -> list[str]:
        pattern = r"lora|ia3|adapter|prompt_encoder|lo(ha|kr)_|hada_|oft_|vera_|fourierft_|hra_|ln_tuning"
        names = (name for name, _ in self.model.named_parameters())
        return [
            name
            for name in names
            if re.search(pattern, name, re.I)
            and "base_layer" not in name
            and not re.search(r"(^|\.)base\.(weight|bias)$", name)
        ]
