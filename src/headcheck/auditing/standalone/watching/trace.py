"""What is seen of a training run while it is watched."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from headcheck.auditing.standalone.preserving import checksum, is_plain_leaf
from headcheck.auditing.standalone.watching.graphs import Targets, Term

Setting = tuple[nn.Module, str, Any]  # a layer, the name of a plain attribute, and its value


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in any nest of dicts, lists and tuples."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_of(part)]
    return [value] if isinstance(value, Tensor) else []


def numbers_in(value: Any) -> dict[str, Any]:
    """An object's attributes that are plain numbers or flags."""
    held = getattr(value, "__dict__", {})
    return {name: number for name, number in held.items() if isinstance(number, int | float)}


def weights_of(optimizer: Any) -> list[Tensor]:
    """Those of all its groups."""
    return [p for group in optimizer.param_groups for p in group["params"]]


@dataclass(eq=False)
class Sweep:
    """One iteration over a DataLoader."""

    loader: Any
    size: int | None  # the batches that it would have, unshortened
    batches: list[int] = field(default_factory=list)  # a checksum of each
    shapes: set[Any] = field(default_factory=set)
    losses: list[float] = field(default_factory=list)  # the means that torch's loss functions gave
    saved: list[str] = field(default_factory=list)  # the names of files saved before a loader's next batch
    trains: bool = False
    evaluates: bool = False
    ended: bool = False
    printed: str = ""  # from its end until a loader next gives a batch


@dataclass(eq=False)
class Forward:
    """A call of a module with weights, from outside any other."""

    module: nn.Module
    sweep: Sweep | None
    opens_batch: bool  # it is the first since a loader gave a batch
    updates: int  # that came before
    training: bool
    dropping: list[str]  # the layers that act as in training
    not_dropping: list[str]  # and those, beside trainable weights, that do not
    inputs: int  # checksums
    output: int
    shape: tuple[int, ...]  # of that output
    has_graph: bool
    generating: bool
    continues_padding: bool = False  # it generates from a prompt that ends in padding
    altered: list[Setting] = field(default_factory=list)  # by this call, with the values from before it
    learns: bool = False  # a gradient came back through it
    arguments: tuple[Any, dict[str, Any]] | None = None  # of the first few

    def replayed(self, settings: Iterable[Setting] = ()) -> Tensor:
        """The first output of this call, made again with these settings and the same dropout."""
        assert self.arguments is not None
        with contextlib.ExitStack() as stack, torch.no_grad(), torch.random.fork_rng([]):
            for layer in self.module.modules():
                stack.enter_context(mock.patch.dict(vars(layer), training="Norm" not in type(layer).__name__))
            for layer, name, value in settings:
                vars(layer)[name] = value
            torch.manual_seed(0)
            output = self.module(*self.arguments[0], **self.arguments[1])
        return tensors_of(getattr(output, "__dict__", None) or output)[0]


@dataclass(eq=False)
class Backward:
    """A backward pass that reached a weight."""

    loss: float
    scale: float  # a GradScaler's
    sweep: Sweep | None
    forwards: list[Forward]  # since the one before
    terms: list[Term]
    targets: Targets | None
    telling: bool = True  # its gradient is finite, and not zero
    factor: float | None = None  # by which the gradient was multiplied before it was clipped or stepped on
    clipped: bool = False

    @property
    def inputs(self) -> set[int]:
        """The checksums of what it learns from."""
        return {forward.inputs for forward in self.forwards if forward.learns}


@dataclass(eq=False)
class Update:
    """A step of an optimizer."""

    optimizer: Any
    window: list[Backward]  # those whose gradients it was given
    sweep: Sweep | None
    rates: list[float]
    moves: int  # of the schedule, before it
    by_hand: bool  # the gradients are not as backward passes, scaling and clipping would leave them


@dataclass
class Save:
    """A file of tensors that was written."""

    tensors: dict[str, int]  # checksums, by key
    weights: dict[int, int]  # those of the weights at the time, by id
    folder: Path | None  # if `save_pretrained` wrote it


@dataclass
class Trace:
    """All that was seen, each kind in its order."""

    sweeps: list[Sweep] = field(default_factory=list)
    sweep: Sweep | None = None  # the one whose batch is in use
    fresh_batch: bool = False  # no module has been called on that yet
    forwards: list[Forward] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    clips: list[str] = field(default_factory=list)  # for each, what was amiss with its moment, or ""
    moves: collections.Counter[Any] = field(default_factory=collections.Counter)  # by scheduler
    schedule: Any = None  # a copy of the first scheduler to move, as it was before
    frozen: set[int] = field(default_factory=set)  # the ids of weights that an update changed while frozen
    weights: dict[int, Any] = field(default_factory=dict)  # by id, as are the next two
    reached: set[int] = field(default_factory=set)  # by a gradient
    checksums: dict[int, list[int]] = field(default_factory=dict)  # at first, and after each update
    saves: list[Save] = field(default_factory=list)
    moved_snapshots: list[str] = field(default_factory=list)  # uses of a state_dict that moved with the model
    misnamed: list[tuple[str, str]] = field(default_factory=list)  # a weight that a load missed, and its key
    variables: dict[str, Any] = field(default_factory=dict)  # the user's, at the first backward pass
    counters: dict[str, Any] = field(default_factory=dict)  # the numbers that each of those then held
    was_shortened: bool = False  # a loader gave fewer batches than it has
    seeded: bool = False  # the code set torch's seed
    stopped: str = ""  # why it did not run to its end
    printed: str = ""  # or logged, in the whole run

    def follow(self, weights: Iterable[Any]) -> None:
        """Begin to note what becomes of these weights, if they train."""
        for p in weights:
            if id(p) not in self.weights and p.requires_grad and is_plain_leaf(p):
                self.weights[id(p)], self.checksums[id(p)] = p, [checksum(p)]

    @property
    def own_updates(self) -> list[Update]:
        """The updates of the first optimizer to step, and of any that took its place."""
        held = {one.optimizer: {id(p) for p in weights_of(one.optimizer)} for one in self.updates}
        last = {update.optimizer: place for place, update in enumerate(self.updates)}
        own = self.updates[:1]
        for place, update in enumerate(self.updates[1:], 1):
            before = own[-1].optimizer
            takes_over = last[before] < place and held[before] & held[update.optimizer]
            if update.optimizer is before or takes_over:
                own.append(update)
        return own

    @property
    def windows(self) -> list[list[Backward]]:
        """For each of those, the backward passes that are new to it."""
        pairs = itertools.pairwise([[], *(update.window for update in self.own_updates)])
        return [new for old, window in pairs if (new := [one for one in window if one not in old])]

    @property
    def window(self) -> int:
        """How many batches an update is meant to take. A loop that is off by one begins with a single one."""
        return next((len(window) for window in self.windows[:2] if len(window) > 1), 1)

    @property
    def used(self) -> set[Backward]:
        """The backward passes that reach an update."""
        return {one for update in self.updates for one in update.window}

    @property
    def changed(self) -> set[int]:
        """The ids of the weights that updates changed."""
        return {key for key, sums in self.checksums.items() if len(set(sums)) > 1}

    @property
    def modules(self) -> list[nn.Module]:
        """Those that the user's code names or calls, the one that trains most first."""
        named = [value for value in self.variables.values() if isinstance(value, nn.Module)]
        found = {id(module): module for module in (*(one.module for one in self.forwards), *named)}

        def trained(module: nn.Module) -> int:
            return sum(p.numel() for p in module.parameters() if id(p) in self.reached)

        return sorted(found.values(), key=trained, reverse=True)

    def names(self) -> dict[int, str]:
        """The weights' names, by id. Those outside the model begin with their module's class."""
        found: dict[int, str] = {}
        for i, module in enumerate(self.modules):
            for name, p in module.named_parameters():
                found.setdefault(id(p), f"{type(module).__name__}.{name}" if i else name)
        return {key: f"a tensor of {list(p.shape)}" for key, p in self.weights.items()} | found
