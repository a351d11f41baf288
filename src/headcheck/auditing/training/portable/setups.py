"""A training run as the checks see it: its parts, a few of its rows, and how to build it again."""

import contextlib
import copy
import functools
import itertools
import math
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from headcheck.auditing.training.portable.containing import intercepting, quiet_trainers, seed_generators
from headcheck.auditing.training.portable.results import NotRun
from headcheck.auditing.training.portable.shrinking import small_checkpoints

POOL_ROWS = 256  # rows that are read
RAW_ROWS = 32  # rows that a rebuilt trainer is given
MAX_BATCH = 2
MAX_ACCUMULATION = 8


def comes_from(value: Any, library: str, name: str | None = None) -> bool:
    """Whether a value's class, or one of its bases, is from this library and has this name."""
    return any(
        c.__module__.split(".")[0] == library and name in (None, c.__name__) for c in type(value).__mro__
    )


def head_model(model: Any) -> Any:
    """The outermost transformers model in a module, or None."""
    parts = model.modules() if model is not None else ()
    return next((part for part in parts if comes_from(part, "transformers", "PreTrainedModel")), None)


def select(data: Any, rows: list[int]) -> Any:
    """These rows of a data set, in its own type where that matters. Of several data sets, the first."""
    if isinstance(data, Mapping):
        kind: Any = type(data)
        return kind({key: select(part, rows) for key, part in list(data.items())[:1]})
    if comes_from(data, "datasets"):
        return data.select(rows, keep_in_memory=True)
    return [copy.copy(data[i]) for i in rows]  # a collator may pop from its rows


def first_part(data: Any) -> Any:
    """The data set itself, or the first of several."""
    return next(iter(data.values())) if isinstance(data, Mapping) else data


def is_stream(data: Any) -> bool:
    """Whether a data set can only be read from its start."""
    return isinstance(data, torch.utils.data.IterableDataset) or not hasattr(data, "__len__")


def sample(data: Any, count: int) -> Any:
    """Up to `count` rows, in their order and the same at every call. A stream gives its first."""
    if is_stream(data):
        if comes_from(data, "datasets"):
            return sys.modules["datasets"].Dataset.from_list(list(data.take(count)))
        try:
            return list(itertools.islice(copy.deepcopy(data), count))
        except TypeError:
            raise NotRun("the rows are a stream that reading would use up") from None
    size = len(first_part(data))
    return select(data, sorted(random.Random(0).sample(range(size), min(count, size))))


def extent(value: Any) -> int:
    """How much a row holds, in tokens or characters. Masked positions do not count."""
    if isinstance(value, Mapping):
        masks = [int(sum(v)) for key, v in value.items() if str(key).endswith("attention_mask")]
        return sum(masks) if masks else sum(map(extent, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(extent, value))
    return len(value) if isinstance(value, str) else math.prod(getattr(value, "shape", ()))


class Setup:
    """A Trainer, or the dict of the small form, with the function that builds it if there is one."""

    def __init__(self, run: Any, make: Callable[[], Any] | None = None, shrink: bool = False) -> None:
        if isinstance(run, nn.Module | tuple):  # a bare model, perhaps with its tokenizer
            run = {"model": run[0] if isinstance(run, tuple) else run, "rows": []}
        self.run, self.make, self.shrink = run, make, shrink
        self.trainer: Any = None if isinstance(run, Mapping) else run
        self.given: dict[str, Any] = {}  # the constructor's arguments, if it was watched
        self.base: nn.Module | None = None  # the model before PEFT wrapped it, likewise
        self.no_copy: str | None = None  # why the model cannot be trained here
        self.memo: dict[Any, Any] = {}
        if self.trainer is None:
            self.model, self.data, self.collator = run.get("model"), run["rows"], run.get("collate")
            self.batch_size, self.accumulation = (
                run.get("batch_size") or MAX_BATCH,
                run.get("accumulation") or 1,
            )
            tokenizer = run.get("tokenizer")
        else:
            self.model, self.data, self.collator = run.model, run.train_dataset, run.data_collator
            self.batch_size = run.args.per_device_train_batch_size
            self.accumulation = run.args.gradient_accumulation_steps
            tokenizer = vars(run).get("processing_class") or vars(run).get("tokenizer")
        found = (getattr(tokenizer, "tokenizer", None), tokenizer, getattr(self.collator, "tokenizer", None))
        self.tokenizer: Any = next((t for t in found if hasattr(t, "eos_token_id")), None)

    def setting(self, name: str, default: Any = None) -> Any:
        """One of the trainer's arguments, which not every trainer and release has."""
        return getattr(getattr(self.trainer, "args", None), name, default)

    def token(self, name: str) -> int | None:
        """The id of `eos`, `bos` or `pad`: the tokenizer's, or else the model's."""
        source = (
            self.tokenizer if self.tokenizer is not None else getattr(head_model(self.model), "config", None)
        )
        found = getattr(source, f"{name}_token_id", None)
        return found[0] if isinstance(found, list) else found

    @property
    def generates(self) -> bool:
        """Whether a step trains on text that the model writes, as in GRPO."""
        return hasattr(self.trainer, "generation_config") or self.setting("num_generations") is not None

    @property
    def packs(self) -> bool:
        """Whether the settings ask for several documents in one row."""
        return bool(self.setting("packing") or self.setting("padding_free"))

    @functools.cached_property
    def pool(self) -> Any:
        """The rows that the checks draw on, which they name by their place here."""
        return sample(self.data, POOL_ROWS)

    def ragged(self, count: int) -> list[int]:
        """`count` rows from the shortest to the longest, some twice if there are too few."""
        rows = first_part(self.pool)
        order = self.memo.get("order") or sorted(range(len(rows)), key=lambda i: extent(rows[i]))
        self.memo["order"] = order
        return [order[i * (len(order) - 1) // max(1, count - 1)] for i in range(count)]

    def shape(self) -> tuple[int, int, int]:
        """The run's rows per batch, batches per window and batches in its short last window, scaled down."""
        window = min(self.accumulation, MAX_ACCUMULATION)
        tail = 0
        with contextlib.suppress(TypeError):  # a stream has no length
            rounding = math.floor if self.setting("dataloader_drop_last") else math.ceil
            tail = rounding(len(first_part(self.data)) / self.batch_size) % self.accumulation
        return 1 if self.generates else min(self.batch_size, MAX_BATCH), window, min(tail, window - 1)

    def rebuilt(self, ambient: int = 1, at_constructor: int | None = None) -> "Setup":
        """Call the factory again from seeded generators, giving the trainer only a few of its raw rows."""
        if self.make is None:
            raise NotRun("it needs the function that builds the trainer: audit that, as in train.py:make")
        if self.no_copy:
            raise NotRun(self.no_copy)
        given: dict[str, Any] = {}
        bases: list[nn.Module] = []

        def look(arguments: dict[str, Any]) -> None:
            if not given and arguments.get("train_dataset") is not None:
                arguments["train_dataset"] = sample(arguments["train_dataset"], RAW_ROWS)
                given.update(arguments)
                if at_constructor is not None:
                    seed_generators(at_constructor)

        with contextlib.ExitStack() as stack:
            stack.enter_context(quiet_trainers())
            if self.shrink:
                stack.enter_context(small_checkpoints())
            for kind in type(self.trainer).__mro__:  # a file that is run again makes its own classes anew
                if kind.__module__.split(".")[0] in ("transformers", "trl", "sentence_transformers"):
                    stack.enter_context(intercepting(kind, look))
            if peft := sys.modules.get("peft"):
                stack.enter_context(
                    intercepting(peft.PeftModel, lambda named: bases.append(copy.deepcopy(named["model"])))
                )
            seed_generators(ambient)
            again = Setup(self.make(), self.make, self.shrink)
        again.given, again.base = given, bases[0] if len(bases) == 1 else None
        return again

    @functools.cached_property
    def again(self) -> "Setup":
        """One rebuilt run that the checks share."""
        return self.rebuilt()
