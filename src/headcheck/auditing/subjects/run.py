"""A training run as the checks see it: its parts, a few of its rows, and how to build it again."""

import contextlib
import copy
import functools
import itertools
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from headcheck.auditing.check import Finding, ModelError, Outcome, Skip, Subject
from headcheck.auditing.comparison import dtype_name
from headcheck.auditing.standalone.calling import head_model, is_a
from headcheck.auditing.standalone.containing import contained, intercepting, seed_generators
from headcheck.auditing.standalone.copying import building
from headcheck.support.errors import one_line

POOL_ROWS = 256  # rows that are read
RAW_ROWS = 32  # rows that a rebuilt trainer is given
MAX_BATCH = 2
MAX_ACCUMULATION = 8


def select(data: Any, rows: list[int]) -> Any:
    """These rows of a data set, in its own type where that matters. Of several data sets, the first."""
    if isinstance(data, Mapping):
        kind: Any = type(data)
        return kind({key: select(part, rows) for key, part in list(data.items())[:1]})
    if is_a(data, "datasets"):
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
        if is_a(data, "datasets"):
            return sys.modules["datasets"].Dataset.from_list(list(data.take(count)))
        try:
            return list(itertools.islice(copy.deepcopy(data), count))
        except TypeError:
            raise Skip("the rows are a stream that reading would use up") from None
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


class Run(Subject):
    """A Trainer, or the dict of the small form, with the function that builds it if there is one."""

    def __init__(self, name: str, value: Any, make: Callable[[], Any] | None, shrink: bool) -> None:
        super().__init__(name)
        self.make, self.shrink = make, shrink
        self.trainer: Any = None if isinstance(value, Mapping) else value
        self.parts: Mapping[str, Any] = value if self.trainer is None else vars(value)
        self.given: dict[str, Any] = {}  # the constructor's arguments, if it was watched
        self.no_room: str | None = None  # why copies of the model do not fit in memory
        self.watched: Any = None  # what was seen of the script that holds this run, if one does
        self.model = self.parts.get("model")
        if self.trainer is None:
            self.data, self.collator = value["rows"], value.get("collate")
            self.batch_size = value.get("batch_size") or MAX_BATCH
            self.accumulation = value.get("accumulation") or 1
        else:
            self.data, self.collator = value.train_dataset, value.data_collator
            self.batch_size = value.args.per_device_train_batch_size
            self.accumulation = value.args.gradient_accumulation_steps
        tokenizer = self.parts.get("processing_class") or self.parts.get("tokenizer")
        found = (getattr(tokenizer, "tokenizer", None), tokenizer, getattr(self.collator, "tokenizer", None))
        self.tokenizer: Any = next((t for t in found if hasattr(t, "eos_token_id")), None)

    @contextlib.contextmanager
    def attempting(self) -> Iterator[None]:
        """An error in the audited code is a reason to skip the check, never a finding or a pass."""
        try:
            with contained():
                yield
        except (Exception, SystemExit) as error:
            if isinstance(error, Skip | ModelError) or os.environ.get("HEADCHECK_DEBUG"):
                raise
            raise Skip(f"a copy of the run raised {one_line(error)}") from error

    def attempt(self, function: Callable[[Any], Outcome]) -> list[Finding | str]:
        with self.attempting():
            return super().attempt(function)

    def describe(self) -> dict[str, Any]:
        weight = None if self.model is None else next(self.model.parameters(), None)
        inner = self.collator if self.model is None else head_model(self.model) or self.model
        classes = [type(part).__name__ for part in (self.trainer, inner) if part is not None]
        return {
            "class": " with ".join(classes) or "rows",
            "kind": "training-run",
            "dtype": "no weights" if weight is None else dtype_name(weight.dtype),
            "device": "cpu" if weight is None else str(weight.device),
            "tokenizer": None if self.tokenizer is None else type(self.tokenizer).__name__,
        }

    def setting(self, name: str, default: Any = None) -> Any:
        """One of the trainer's arguments, which not every trainer and release has."""
        return getattr(getattr(self.trainer, "args", None), name, default)

    def token(self, name: str) -> int | None:
        """The id of `eos`, `bos` or `pad`: the tokenizer's, or else the model's."""
        config = getattr(head_model(self.model), "config", None) if self.tokenizer is None else self.tokenizer
        found = getattr(config, f"{name}_token_id", None)
        return found[0] if isinstance(found, list) else found

    def need_trainer(self) -> None:
        """Skip a check of the small form."""
        if self.trainer is None:
            raise Skip("it needs a Trainer")

    def need_room(self) -> None:
        """Skip a check unless the model can be copied."""
        if self.no_room:
            raise Skip(self.no_room)

    @property
    def generates(self) -> bool:
        """Whether a step trains on text that the model writes, as in GRPO."""
        return hasattr(self.trainer, "generation_config") or self.setting("num_generations") is not None

    @property
    def packs(self) -> bool:
        """Whether the settings ask for several documents in one row."""
        return bool(self.setting("packing") or self.setting("padding_free"))

    @property
    def wraps(self) -> bool:
        """Whether they ask for packing that cuts wherever a row is full, and marks no documents."""
        return bool(self.setting("packing")) and self.setting("packing_strategy", "wrapped") == "wrapped"

    @functools.cached_property
    def pool(self) -> Any:
        """The data that the checks draw on, in its own type."""
        return sample(self.data, POOL_ROWS)

    @functools.cached_property
    def rows(self) -> list[Any]:
        """The pool's rows, which the checks name by their place here."""
        return list(first_part(self.pool))

    @functools.cached_property
    def by_length(self) -> list[int]:
        """The rows' places, the shortest first."""
        return sorted(range(len(self.rows)), key=lambda i: extent(self.rows[i]))

    def ragged(self, count: int) -> list[int]:
        """`count` rows from the shortest to the longest, some twice if there are too few."""
        return [self.by_length[i * (len(self.rows) - 1) // max(1, count - 1)] for i in range(count)]

    @property
    def epoch_length(self) -> int | None:
        """The batches in one of the run's epochs. A stream has no length."""
        if is_stream(first_part(self.data)):
            return None
        rounding = math.floor if self.setting("dataloader_drop_last") else math.ceil
        return rounding(len(first_part(self.data)) / self.batch_size)

    def shape(self) -> tuple[int, int, int]:
        """The run's rows per batch, batches per window and batches in its short last window, scaled down."""
        window, tail = min(self.accumulation, MAX_ACCUMULATION), (self.epoch_length or 0) % self.accumulation
        return 1 if self.generates else min(self.batch_size, MAX_BATCH), window, min(tail, window - 1)

    def rebuilt(self, ambient: int = 1, at_constructor: int | None = None) -> "Run":
        """Call the factory again from seeded generators, giving the trainer only a few of its raw rows."""
        if self.make is None:
            raise Skip("it needs the function that builds the trainer: audit that, as in train.py:make")
        self.need_room()
        given: dict[str, Any] = {}

        def look(arguments: dict[str, Any]) -> None:
            if not given and arguments.get("train_dataset") is not None:
                arguments["train_dataset"] = sample(arguments["train_dataset"], RAW_ROWS)
                given.update(arguments)
                if at_constructor is not None:
                    seed_generators(at_constructor)

        with building(self.shrink), contextlib.ExitStack() as stack:
            for kind in type(self.trainer).__mro__:  # a file that is run again makes its own classes anew
                if kind.__module__.split(".")[0] in ("transformers", "trl", "sentence_transformers"):
                    stack.enter_context(intercepting(kind, look))
            seed_generators(ambient)
            again = Run(self.name, self.make(), self.make, self.shrink)
        again.given = given
        return again

    def load(self, seed: int) -> Any:
        """The model of a run that is built anew."""
        return self.rebuilt(seed).model

    @functools.cached_property
    def again(self) -> "Run":
        """One rebuilt run that the checks share."""
        return self.rebuilt()
