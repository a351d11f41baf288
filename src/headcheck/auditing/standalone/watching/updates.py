"""Watch the updates: which backward passes each gradient holds, and how it is clipped and stepped on."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import math
import sys
import time
import types
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from headcheck.auditing.standalone.containing import Stop
from headcheck.auditing.standalone.preserving import checksum, is_users_frame
from headcheck.auditing.standalone.watching.hooks import WRAPPERS, Hooks
from headcheck.auditing.standalone.watching.trace import Backward, Update, numbers_in, weights_of

MAX_BACKWARDS = 1024  # since the last update
MAX_SECONDS = 20  # of CPU time, from the first update


def variables_of(frame: Any) -> dict[str, Any]:
    """What the user's code calls by name on the stack, its settings' fields, and any library's modules."""
    found: dict[str, Any] = {}
    while frame and frame.f_globals.get("__name__") != "runpy":
        if is_users_frame(frame):
            found = frame.f_globals | frame.f_locals | found
        elif isinstance(owner := frame.f_locals.get("self"), nn.Module):
            found.setdefault(type(owner).__name__, owner)
        frame = frame.f_back
    for name, value in list(found.items()):
        holds = isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value))
        if holds or name == "self":
            found = getattr(value, "__dict__", {}) | found
    return {name: value for name, value in found.items() if type(value).__name__ not in WRAPPERS}


def subclasses(kind: type) -> set[type]:
    """A class, and all that derive from it."""
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


class UpdateHooks(Hooks):
    """Notes gradients, clipping, steps and schedules, and stops the run when it has seen enough."""

    def __enter__(self) -> Self:
        self.began = math.inf
        self.hooked: set[int] = set()  # the ids of weights, as are the keys of the next three
        self.pending: dict[int, list[Backward]] = collections.defaultdict(list)  # in each weight's gradient
        self.norms: dict[int, float] = {}  # of the gradients, after the last backward pass
        self.frozen: dict[int, int] = {}  # the checksums of frozen weights that the step has a gradient for
        self.enter_context(register_optimizer_step_pre_hook(self.before_step))
        self.enter_context(register_optimizer_step_post_hook(self.after_step))
        self.wrap(torch.autograd, "backward", self.backward)
        self.wrap(nn.utils.clip_grad, "_clip_grads_with_norm_", self.clipping)
        self.wrap(nn.utils, "clip_grads_with_norm_", self.clipping)
        self.wrap(nn.utils, "clip_grad_value_", self.clipping)
        for kind in subclasses(LRScheduler) - subclasses(ReduceLROnPlateau):
            if "step" in vars(kind):
                self.wrap(kind, "step", self.moving)
        return self

    def arrival(self, p: Tensor) -> None:
        if "backward" in self.inside and self.pending[id(p)][-1:] != self.trace.backwards[-1:]:
            self.pending[id(p)].append(self.trace.backwards[-1])

    def forget_cleared(self) -> None:
        """A gradient that has been cleared no longer holds any backward pass."""
        for key in list(self.pending):
            gradient = self.trace.weights[key].grad
            values = torch.zeros(0) if gradient is None else gradient.to_dense().flatten()
            if not (values[-64:].any() or values.any()):  # the first test spares reading most of them
                del self.pending[key]

    def gradient_norms(self, weights: Iterable[Tensor]) -> dict[int, float]:
        """By the weight's id."""
        followed = [p for p in weights if id(p) in self.trace.weights]
        return {id(p): float(p.grad.to_dense().float().norm()) for p in followed if p.grad is not None}

    def stop_if_due(self) -> None:
        trace = self.trace
        count = len(trace.own_updates)
        since = trace.backwards.index(window[-1]) if count and (window := trace.updates[-1].window) else 0
        is_late = self.plan.updates < sys.maxsize and time.process_time() > self.began + MAX_SECONDS
        if count >= self.plan.updates or (is_late and count >= 3) or self.plan.enough(trace):
            raise Stop(f"after {count} updates")
        if len(trace.backwards) - since >= MAX_BACKWARDS:
            raise Stop(f"after {MAX_BACKWARDS:,} backward passes with no update")

    def note_variables(self) -> None:
        if not self.trace.variables:
            self.trace.variables = variables_of(sys._getframe())
            self.trace.counters = {name: numbers_in(value) for name, value in self.trace.variables.items()}

    def backward(self, plain: Any, *args: Any, **kwargs: Any) -> None:
        trace = self.trace
        self.stop_if_due()
        self.note_variables()
        for key, p in trace.weights.items():
            if key not in self.hooked and p.requires_grad:
                self.hooked.add(key)
                self.enter_context(p.register_post_accumulate_grad_hook(self.arrival))
        self.forget_cleared()
        plain(*args, **kwargs)
        self.norms = self.gradient_norms(trace.weights.values())
        trace.reached |= {key for key, norm in self.norms.items() if norm}
        trace.backwards[-1].telling = 0 < math.hypot(*self.norms.values()) < math.inf

    def reading(self, weights: list[Tensor]) -> tuple[list[Backward], bool]:
        """The backward passes that these weights' gradients hold, and whether only a factor changed those."""
        norms = {key: norm for key, norm in self.gradient_norms(weights).items() if norm}
        held = {one for key in norms for one in self.pending.get(key, ())}
        window = [one for one in self.trace.backwards if one in held]
        factors = [norm / (self.norms.get(key) or math.nan) for key, norm in norms.items()]
        even = all(math.isclose(factor, factors[0], rel_tol=0.02) for factor in factors)
        if window and even and window[-1].factor is None:
            window[-1].factor = factors[0]
        return window, even

    def clipping(self, plain: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        window, limit = self.reading(weights)[0], next(iter([*args, *kwargs.values()]))
        if math.isfinite(limit):  # or else only the norm is wanted
            if not weights:
                amiss = "is given no weights"
            elif not window:
                amiss = "comes when there is no gradient"
            elif any(window[-1] in update.window for update in self.trace.updates[-1:]):
                amiss = "comes after the step"
            else:
                amiss, window[-1].clipped = "", True
            self.trace.clips.append(amiss)
        return plain(weights, *args, **kwargs)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        weights = weights_of(optimizer)
        closure: Any = kwargs.get("closure") or next(iter(args[1:]), None)
        self.trace.follow(weights)

        def note() -> None:
            self.note_variables()
            self.frozen = {id(p): checksum(p) for p in weights if not p.requires_grad and p.grad is not None}
            window, even = self.reading(weights)
            if window and window[-1].factor and torch.is_tensor(scale := getattr(optimizer, "grad_scale", 0)):
                window[-1].factor /= float(scale)  # a fused optimizer unscales for itself
            rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
            by_hand = not even and not any(one.clipped for one in window)
            moves = max(self.trace.moves.values(), default=0)
            self.trace.updates.append(Update(optimizer, window, self.trace.sweep, rates, moves, by_hand))
            self.began = min(self.began, time.process_time())

        def closure_and_note() -> Any:  # Lightning makes its backward pass in there
            loss = closure()
            note()
            return loss

        if "step" in self.inside or not weights:  # one optimizer within another
            return None
        if len(self.trace.updates) >= self.plan.updates and not self.trace.backwards:
            raise Stop(f"after {len(self.trace.updates)} steps with no backward pass")
        self.inside.add("step")
        if callable(closure):
            return args[:1], kwargs | {"closure": closure_and_note}
        note()
        return None

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.inside.discard("step")
        for key, p in self.trace.weights.items():
            self.trace.checksums[key].append(now := checksum(p))
            if self.frozen.get(key, now) != now:
                self.trace.frozen.add(key)

    def moving(self, plain: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        is_new = scheduler.last_epoch == -1 or getattr(scheduler, "_step_count", 1) == 0
        if not is_new and self.trace.schedule is None:
            groups = [dict(group) for group in scheduler.optimizer.param_groups]
            idle = types.SimpleNamespace(param_groups=groups, step=None, _opt_called=True)
            with contextlib.suppress(Exception):
                self.trace.schedule = copy.deepcopy(scheduler, {id(scheduler.optimizer): idle})
        self.trace.moves[scheduler] += 0 if is_new else 1
        return plain(scheduler, *args, **kwargs)
