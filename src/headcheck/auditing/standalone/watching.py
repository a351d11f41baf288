"""Watch any training loop through torch's hooks."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import io
import itertools
import logging
import math
import sys
import time
import traceback
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from headcheck.auditing.standalone.containing import Stop
from headcheck.auditing.standalone.graphs import targets_of, terms_of
from headcheck.auditing.standalone.preserving import checksum, is_plain_leaf, is_users
from headcheck.auditing.standalone.trace import (
    Backward,
    Forward,
    Save,
    Sweep,
    Trace,
    Update,
    numbers_in,
    tensors_of,
    weights_of,
)
from headcheck.support.imports import after_import

WRAPPERS = ("OptimizedModule", "DataParallel", "DistributedDataParallel", "_FabricModule")
LOSS_FUNCTIONS = (
    "cross_entropy nll_loss mse_loss l1_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
READ_BATCHES = 16  # whose targets are read
MAX_EVALUATION = 32  # batches
MAX_BACKWARDS, MAX_FORWARDS = 1024, 20_000  # since the last update
MAX_SECONDS = 20  # of CPU time, from the first update


class Printed(io.TextIOWrapper):
    """Stands for both of the process's streams."""

    def fileno(self) -> int:
        return 2


@dataclasses.dataclass
class WatchPlan:
    """How far a run goes, and what is changed in it."""

    updates: int = sys.maxsize
    epochs: dict[int, int] = dataclasses.field(default_factory=dict)  # shorter lengths, by a loader's own
    # By the number of a sweep, what gives its batches in place of the loader.
    evaluations: dict[int, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    enough: Callable[[Trace], bool] = lambda trace: False  # asked before each backward pass


def digest(tensors: list[Tensor]) -> int:
    """A checksum of some tensors."""
    return zlib.crc32(repr([checksum(t) for t in tensors if is_plain_leaf(t.detach())]).encode())


def outline(tensor: Tensor) -> tuple[Any, int]:
    """A batch's shape, and how much of it is masked or ignored."""
    is_mask = tensor.ndim == 2 and tensor.numel() and not tensor.is_floating_point() and tensor.max() == 1
    return tensor.shape, int((tensor == (0 if is_mask else -100)).sum())


def is_within(function: str) -> bool:
    """Whether a function of this name is on the stack."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(sys._getframe()))


def random_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module, bool]]:
    """The layers that act otherwise in training, and whether weights that train are beside each."""
    for name, layer in module.named_modules():
        named = "Dropout" in type(layer).__name__
        rates = [rate for key, rate in vars(layer).items() if "dropout" in key or (named and key == "p")]
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            around = module.get_submodule(name.rpartition(".")[0]) if named else layer
            yield name or type(layer).__name__, layer, any(p.requires_grad for p in around.parameters())
        elif "BatchNorm" in type(layer).__name__:  # freezing these alone is common
            yield name, layer, not module.training


def settings_of(module: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """The rates and flags of its layers, but for their modes."""
    found = {(layer, name): value for layer in module.modules() for name, value in numbers_in(layer).items()}
    return {key: value for key, value in found.items() if type(value) is not int and key[1] != "training"}


def variables_of(frame: Any) -> dict[str, Any]:
    """What the user's code calls by name on the stack, its settings' fields, and any library's modules."""
    found: dict[str, Any] = {}
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) != "runpy":
        if is_users(package) and frame.f_globals is not globals():
            found = frame.f_globals | frame.f_locals | found
        elif isinstance(owner := frame.f_locals.get("self"), nn.Module):
            found.setdefault(type(owner).__name__, owner)
        frame = frame.f_back
    for name, value in list(found.items()):
        holds = isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value))
        if holds or name == "self":
            found = getattr(value, "__dict__", {}) | found
    return {name: value for name, value in found.items() if type(value).__name__ not in WRAPPERS}


def state_in(value: Any) -> dict[str, Tensor]:
    """The tensors of a checkpoint, by their innermost keys."""
    if isinstance(value, nn.Module):
        return dict(value.named_parameters())
    parts = enumerate(value) if isinstance(value, list | tuple) else ()
    found: dict[str, Tensor] = {}
    for key, part in value.items() if isinstance(value, Mapping) else parts:
        inner = {str(key): part} if isinstance(part, Tensor) else state_in(part)
        found |= {f"{key} {name}" if name in found else name: tensor for name, tensor in inner.items()}
    return found


def subclasses(kind: type) -> set[type]:
    """A class, and all that derive from it."""
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


class Watcher(contextlib.ExitStack):
    """Fills `trace` while it is open. What is printed or logged meanwhile goes to `output`."""

    def __init__(self, plan: WatchPlan) -> None:
        super().__init__()
        self.plan, self.trace = plan, Trace()
        self.written = io.BytesIO()
        self.output = Printed(self.written, "utf-8", "replace", write_through=True)
        self.depth, self.inside = 0, set[str]()  # of modules' calls; the patched functions that are running
        self.sweep: Sweep | None = None
        self.fresh_batch, self.scale, self.began = False, 1.0, math.inf
        self.recent: list[Forward] = []  # since the last backward pass, as are the next two
        self.scores = collections.deque[Tensor](maxlen=6)
        self.embedded = collections.deque[tuple[Tensor, Tensor]](maxlen=12)
        self.pending: dict[int, list[Backward]] = collections.defaultdict(list)  # in each weight's gradient
        self.norms: dict[int, float] = {}  # of the gradients, after the last backward pass
        self.settings: dict[nn.Module, dict[Any, Any]] = {}  # as each module's last call began
        self.frozen: dict[int, int] = {}  # the checksums of frozen weights that the step has a gradient for
        self.heard: list[tuple[Sweep, int]] = []  # sweeps that have ended, and where the output then stood
        self.snapshots: dict[int, tuple[Tensor, int, int]] = {}  # a state_dict's tensor, checksum and time

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` get a function and its arguments, but for the calls that it makes of itself."""
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if wrapper.__name__ in self.inside or "closed" in self.inside:
                return plain(*args, **kwargs)
            self.inside.add(wrapper.__name__)
            try:
                return wrapper(plain, *args, **kwargs)
            finally:
                self.inside.discard(wrapper.__name__)

        self.enter_context(mock.patch.object(owner, name, wrapped))

    def __enter__(self) -> "Watcher":
        hooks = nn.modules.module
        self.callback(self.inside.add, "closed")  # a module may have imported one of our functions
        self.callback(self.read_output)
        self.enter_context(hooks.register_module_forward_pre_hook(self.before_forward))
        after = hooks.register_module_forward_hook(self.after_forward, with_kwargs=True, always_call=True)
        self.callback(hooks._global_forward_hooks_with_kwargs.pop, after.id, None)
        self.enter_context(after)
        self.enter_context(register_optimizer_step_pre_hook(self.before_step))
        self.enter_context(register_optimizer_step_post_hook(self.after_step))
        self.wrap(torch.autograd, "backward", self.backward)
        self.wrap(torch.amp.GradScaler, "scale", self.scaling)
        self.wrap(nn.utils.clip_grad, "_clip_grads_with_norm_", self.clipping)
        self.wrap(nn.utils, "clip_grads_with_norm_", self.clipping)
        self.wrap(nn.utils, "clip_grad_value_", self.clipping)
        for kind in subclasses(LRScheduler) - subclasses(ReduceLROnPlateau):
            if "step" in vars(kind):
                self.wrap(kind, "step", self.moving)
        for name in LOSS_FUNCTIONS.split():
            self.wrap(nn.functional, name, self.scoring)
        self.wrap(DataLoader, "__len__", self.length)
        self.wrap(DataLoader, "__iter__", self.iterating)
        self.wrap(nn.Module, "state_dict", self.snapshot)
        self.wrap(nn.Module, "load_state_dict", self.loading)
        self.wrap(torch, "save", self.saving)
        self.callback(
            after_import("safetensors.torch", lambda m: self.wrap(m, "serialize_file", self.writing))
        )
        self.wrap(logging.Logger, "handle", self.logged)
        self.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.NOTSET)
        self.enter_context(contextlib.redirect_stdout(self.output))
        self.enter_context(contextlib.redirect_stderr(self.output))
        return self

    def logged(self, plain: Any, logger: Any, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # as logging itself treats a bad format
            print(record.getMessage(), file=self.output)

    def read_output(self) -> None:
        for sweep, start in self.heard:
            self.written.seek(start)
            sweep.printed = self.written.read().decode(errors="replace")
        self.heard.clear()

    def length(self, plain: Any, loader: Any) -> int:
        size: int = plain(loader)
        return self.plan.epochs.get(size, size)

    def iterating(self, plain: Any, loader: Any) -> Iterator[Any]:
        sweep = Sweep(loader, None)
        with contextlib.suppress(TypeError):  # a stream has no length
            sweep.size = inspect.unwrap(DataLoader.__len__)(loader)
        change = self.plan.evaluations.get(len(self.trace.sweeps), lambda same: same)
        self.trace.sweeps.append(sweep)
        return self.batches_of(sweep, plain(change(loader)))

    def batches_of(self, sweep: Sweep, source: Iterator[Any]) -> Iterator[Any]:
        for batch in itertools.islice(source, self.plan.epochs.get(sweep.size or 0)):
            self.read_output()
            sweep.batches.append(digest(tensors := tensors_of(batch)))
            sweep.shapes.add(tuple(map(outline, tensors)))
            self.sweep, self.fresh_batch = sweep, True
            yield batch
            if sweep.evaluates and not sweep.trains and len(sweep.batches) >= MAX_EVALUATION:
                break
        sweep.ended = True
        self.trace.was_shortened |= len(sweep.batches) < (sweep.size or 0)
        self.heard.append((sweep, self.written.tell()))

    def follow(self, weights: Any) -> None:
        """Begin to note where gradients reach these weights."""
        for p in weights:
            if id(p) not in self.trace.weights and p.requires_grad and is_plain_leaf(p):
                self.trace.weights[id(p)], self.trace.checksums[id(p)] = p, [checksum(p)]
                self.enter_context(p.register_post_accumulate_grad_hook(self.arrival))

    def arrival(self, p: Tensor) -> None:
        if "backward" in self.inside and self.pending[id(p)][-1:] != self.trace.backwards[-1:]:
            self.pending[id(p)].append(self.trace.backwards[-1])

    def is_seen(self, module: nn.Module) -> bool:
        """Wrappers are looked through, and what checkpointing computes again is no new call."""
        return "backward" not in self.inside and type(module).__name__ not in WRAPPERS

    def before_forward(self, module: nn.Module, args: Any) -> None:
        if not self.is_seen(module):
            return
        self.depth += 1
        # `generate` may have set a flag before its first call.
        if self.depth == 1 and not (module in self.settings and is_within("generate")):
            self.settings[module] = settings_of(module)

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if not self.is_seen(module):
            return
        self.depth -= 1
        if len(self.trace.backwards) < READ_BATCHES and torch.is_grad_enabled() and torch.is_tensor(output):
            # BART's table of positions is given the ids, and gives one row for all.
            if (
                isinstance(module, nn.Embedding)
                and getattr(args and args[0], "shape", 0) == output.shape[:-1]
            ):
                self.embedded.append((args[0], output))
            elif isinstance(module, nn.Linear) and output.requires_grad:
                self.scores.append(output)
        if not self.depth and output is not None and next(module.parameters(), None) is not None:
            self.note_forward(module, args, kwargs, tensors_of(getattr(output, "__dict__", None) or output))

    def note_forward(self, module: nn.Module, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        trace, layers, sweep = self.trace, list(random_layers(module)), self.sweep
        has_graph = any(result.grad_fn for result in results)
        if sweep and sweep.evaluates and sweep.ended and has_graph:  # a loader that reads ahead ends early
            self.sweep = next((one for one in trace.sweeps[::-1] if one.trains), sweep)
        elif sweep and self.fresh_batch and not has_graph:
            sweep.evaluates = True
        seen = Forward(
            module,
            self.sweep,
            self.fresh_batch,
            len(trace.updates),
            module.training,
            [name for name, layer, _ in layers if layer.training],
            [name for name, layer, trains in layers if trains and not layer.training],
            digest(tensors_of([args, kwargs])[:1]),
            digest(results[:1]),
            results[0].shape if results else (),
            has_graph,
            is_within("generate"),
        )
        if seen.generating and torch.is_tensor(mask := kwargs.get("attention_mask")) and mask.ndim == 2:
            seen.continues_padding = (
                "encoder_outputs" not in kwargs and "use_cache" in kwargs and not mask[:, -1].all()
            )
        for (layer, name), now in settings_of(module).items():
            was = self.settings[module].get((layer, name), getattr(type(layer), name, now))
            if was != now:
                seen.altered.append((layer, name, was))
        self.follow(module.parameters())
        for result in [result for result in results if result.grad_fn]:
            result.register_hook(lambda gradient: setattr(seen, "learns", True))  # type: ignore[no-untyped-call]
            if len(trace.backwards) < READ_BATCHES and result.ndim > 1:
                self.scores.append(result)
        if seen.has_graph and len(trace.backwards) < READ_BATCHES and len(self.recent) < 64:
            seen.arguments = args, dict(kwargs)
        self.fresh_batch = False
        trace.forwards.append(seen)
        self.recent.append(seen)
        if len(self.recent) > MAX_FORWARDS:
            raise Stop(f"after {MAX_FORWARDS:,} forward passes with no backward pass")

    def scoring(self, plain: Any, *args: Any, **kwargs: Any) -> Any:
        loss = plain(*args, **kwargs)
        if (
            self.sweep
            and not self.sweep.trains
            and kwargs.get("reduction", "mean") == "mean"
            and not loss.ndim
        ):
            self.sweep.losses.append(float(loss.detach()))
        return loss

    def scaling(self, plain: Any, scaler: Any, outputs: Any) -> Any:
        scaled = plain(scaler, outputs)
        self.scale = scaler.get_scale()
        return scaled

    def gradient_norms(self) -> dict[int, float]:
        """By the weight's id. A gradient that has been cleared no longer holds any backward pass."""
        gradients = {key: p.grad for key, p in self.trace.weights.items() if p.grad is not None}
        norms = {key: float(gradient.to_dense().float().norm()) for key, gradient in gradients.items()}
        for key in list(self.pending):
            if not norms.get(key):
                del self.pending[key]
        return norms

    def stop_if_due(self) -> None:
        trace = self.trace
        count = len(trace.own_updates)
        since = trace.backwards.index(window[-1]) if count and (window := trace.updates[-1].window) else 0
        slow = (
            self.plan.updates < sys.maxsize and count >= 3 and time.process_time() > self.began + MAX_SECONDS
        )
        if count >= self.plan.updates or slow or self.plan.enough(trace):
            raise Stop(f"after {count} updates")
        if len(trace.backwards) - since >= MAX_BACKWARDS:
            raise Stop(f"after {MAX_BACKWARDS:,} backward passes with no update")

    def note_variables(self) -> None:
        if not self.trace.variables:
            self.trace.variables = variables_of(sys._getframe())
            self.trace.counters = {name: numbers_in(value) for name, value in self.trace.variables.items()}

    def backward(self, plain: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        self.stop_if_due()
        trace, loss, targets = self.trace, tensors_of(tensors)[0], None
        self.note_variables()
        with contextlib.suppress(RuntimeError):  # a graph that can be walked only once
            targets = targets_of(loss.sum(), list(self.scores)[::-1], list(self.embedded))
        value = float(loss.detach().sum()) / self.scale
        seen = Backward(value, self.scale, self.sweep, self.recent, list(terms_of(loss.grad_fn)), targets)
        self.gradient_norms()
        for forward in self.recent if targets else ():
            mask = (forward.arguments or ((), {}))[1].get("attention_mask")
            if targets and torch.is_tensor(mask) and mask.shape == targets.ids.shape and targets.is_first:
                targets.mask = mask.bool()
        self.recent, self.scale = [], 1.0
        self.scores.clear()
        self.embedded.clear()
        trace.backwards.append(seen)
        if self.sweep:
            self.sweep.trains = True
        plain(tensors, *args, **kwargs)
        self.norms = self.gradient_norms()
        trace.reached |= {key for key, norm in self.norms.items() if norm}
        seen.telling = 0 < math.hypot(*self.norms.values()) < math.inf

    def reading(self, weights: list[Tensor]) -> tuple[list[Backward], bool]:
        """The backward passes that these weights' gradients hold, and whether only a factor changed those."""
        norms = self.gradient_norms()
        held = {one for p in weights for one in self.pending.get(id(p), ())}
        window = [one for one in self.trace.backwards if one in held]
        factors = [norms[id(p)] / (self.norms.get(id(p)) or math.nan) for p in weights if norms.get(id(p))]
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
        self.follow(weights)

        def note() -> None:
            self.note_variables()
            self.frozen = {id(p): checksum(p) for p in weights if not p.requires_grad and p.grad is not None}
            window, even = self.reading(weights)
            if window and window[-1].factor and torch.is_tensor(scale := getattr(optimizer, "grad_scale", 0)):
                window[-1].factor /= float(scale)  # a fused optimizer unscales for itself
            rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
            by_hand = not even and not any(one.clipped for one in window)
            moves = max(self.trace.moves.values(), default=0)
            self.trace.updates.append(Update(optimizer, window, self.sweep, rates, moves, by_hand))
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

    def snapshot(self, plain: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = plain(module, *args, **kwargs)
        for tensor in filter(is_plain_leaf, tensors_of(state)[-4:]):
            self.snapshots[id(tensor)] = tensor, checksum(tensor), len(self.trace.updates)
        return state

    def note_use(self, state: dict[str, Tensor], use: str) -> None:
        now = len(self.trace.updates)
        for tensor, was, then in filter(None, map(self.snapshots.get, map(id, state.values()))):
            if then < now and checksum(tensor) != was:
                self.trace.moved_snapshots.append(f"taken after {then} updates is {use} after {now}")

    def loading(self, plain: Any, module: nn.Module, state: Any, *args: Any, **kwargs: Any) -> Any:
        self.note_use(state_in(state), "loaded")
        result = plain(module, state, *args, **kwargs)
        for name, key in itertools.product(result.missing_keys[:50], result.unexpected_keys):
            if "." in name and "." in key and (key.endswith(f".{name}") or name.endswith(f".{key}")):
                self.trace.misnamed.append((name, key))
        return result

    def note_save(self, state: dict[str, Tensor], file: Any) -> None:
        sums = {key: checksum(t) for key, t in state.items() if is_plain_leaf(t.detach())}
        weights = {key: checksum(p) for key, p in self.trace.weights.items()}
        folder = Path(file).absolute().parent if is_within("save_pretrained") else None
        self.trace.saves.append(Save(sums, weights, folder))
        if self.sweep and self.sweep.ended:
            self.sweep.saved.append(Path(folder or str(getattr(file, "name", file))).name)

    def saving(self, plain: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        plain(obj, f, *args, **kwargs)
        self.note_use(state := state_in(obj), "saved")
        self.note_save(state, f)

    def writing(self, plain: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        plain(tensors, filename, *args, **kwargs)
        self.note_save(sys.modules["safetensors.torch"].load_file(filename) if tensors else {}, filename)
