"""What trains: the head, the adapters, nothing that is frozen, and all of it through the optimizer."""

import contextlib
import itertools
import math
import re
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headcheck.auditing.check import Fault, Finding, Inapplicable, Outcome, Skip, check, once
from headcheck.auditing.checks.losses import BATCH_CHECKS, IGNORE_INDEX_COUNTED
from headcheck.auditing.checks.updates import BATCHES_LOST, finding
from headcheck.auditing.comparison import Comparison, shown_input
from headcheck.auditing.standalone.calling import Batch, Call, Pair, layers_run, loss_in, output_of, result_of
from headcheck.auditing.standalone.preserving import checksum, items_of
from headcheck.auditing.standalone.stepping import lightning_of
from headcheck.auditing.standalone.watching.trace import Trace
from headcheck.auditing.subjects.kinds import LANGUAGE_MODELS
from headcheck.auditing.subjects.losses import labels_of
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script, trace_of_run
from headcheck.support.names import listed

FROZEN_HEAD = Fault(
    "frozen-head",
    "The head is frozen while other parameters train. Adding adapters freezes everything else, the head too.",
    "Set task_type or modules_to_save in the PEFT config, or call head.requires_grad_(True) afterwards.",
)
UNREGISTERED_LAYER = Fault(
    "unregistered-layer",
    "A layer is kept in a plain list or dict, or made in forward, so it is neither trained nor saved.",
    "Create it in __init__, as an attribute or in an nn.ModuleList.",
)
FROZEN_ADAPTERS = Fault(
    "frozen-adapters",
    "The adapters are frozen or disabled in a model that is set up for training.",
    "Freeze the base before adding adapters, not after, and enable the adapter.",
)
GRADIENT_NOT_FINITE = Fault(
    "gradient-not-finite",
    "The backward pass meets a division by zero, the root of zero, or a NaN in a branch of torch.where.",
    "Mask the inputs of such operations and not only their results. In float16, scale the loss.",
)
ADAPTERS_WITHOUT_GRADIENT = Fault(
    "adapters-without-gradient",
    "No gradient reaches the adapters: the backbone runs under no_grad or is detached, the adapted layer is "
    "bypassed or merged, both factors start at zero, or reentrant checkpointing has only frozen inputs.",
    "Remove detach() and no_grad, start one factor at random, and checkpoint with use_reentrant=False.",
)
GRADIENT_CUT = Fault(
    "gradient-cut",
    "The graph is cut on the way to the loss, by detach(), no_grad, .data or a trip through NumPy.",
    "Remove the cut. If those parameters are meant to stay fixed, say so with requires_grad_(False).",
)
FROZEN_WEIGHTS_CHANGE = Fault(
    "frozen-weights-change",
    "A frozen parameter shares memory with a trainable one, or the forward pass writes to it. Or it keeps a "
    "gradient of zeros, so that decay and momentum move it.",
    "Clone it, or keep what must change in a buffer. When you freeze it, set its grad to None.",
)
OPTIMIZER_REBUILT = Fault(
    "optimizer-rebuilt",
    "The optimizer is built inside the loop, so it loses its momentum and moments at every step.",
    "Build it once, before the loop. To change the rate, set that of its param_groups.",
)
NOT_IN_OPTIMIZER = Fault(
    "not-in-optimizer",
    "The optimizer was built from some of the parameters, or before a head, an adapter, a larger embedding "
    "or a loss with weights was added.",
    "Build the optimizer last, from every parameter that requires a gradient.",
)
NOTHING_TRAINS = Fault(
    "nothing-trains",
    "Every weight is frozen. PeftModel.from_pretrained freezes the adapter that it loads.",
    "Pass is_trainable=True, or call requires_grad_() on what should train.",
)
GRADIENT_NOT_CLEARED = Fault(
    "gradient-not-cleared",
    "Each step adds to the gradient of the one before.",
    "Call optimizer.zero_grad() after each step.",
)
WEIGHTS_NOT_UPDATED = Fault(
    "weights-not-updated",
    "The step is never made or comes after zero_grad(), a rate or a factor of the loss is 0, or the weights "
    "are in half precision and the update is below their last place.",
    "Call backward(), step() and zero_grad() in that order, and keep the weights that train in float32.",
)
STUCK = (FROZEN_ADAPTERS, GRADIENT_NOT_FINITE, ADAPTERS_WITHOUT_GRADIENT, GRADIENT_CUT)
UPDATE_FAULTS = (
    *(NOT_IN_OPTIMIZER, NOTHING_TRAINS, GRADIENT_NOT_CLEARED, WEIGHTS_NOT_UPDATED, BATCHES_LOST),
    *(FROZEN_WEIGHTS_CHANGE, OPTIMIZER_REBUILT, GRADIENT_NOT_FINITE),
)
# Parts that a sound model may leave unused on a given input.
_OPTIONAL = re.compile(r"pooler|expert|lm_head|(^|\.)cls\.|_global|entity")


class Fates(NamedTuple):
    """The names of parameters, by what became of them in one step."""

    changed: list[str]
    no_gradient: list[str]
    zero_gradient: list[str]
    not_finite: list[str]


def one_step(model: Any, call: Call, batch: Batch, seed: int = 0) -> Fates:
    """Take one step of SGD in training mode, and undo it."""
    named = dict(model.named_parameters())
    before = {name: checksum(p) for name, p in named.items()}
    old: list[tuple[Tensor, Any, Tensor]] = [(buffer, ..., buffer.clone()) for buffer in model.buffers()]
    fates = Fates([], [], [], [])
    try:
        model.train()
        torch.manual_seed(seed)
        with torch.enable_grad():
            if {"labels", "starts", "targets"} & set(batch):
                loss = loss_in(result_of(model, call, batch, "loss"))
            else:  # any function of the output will do
                out = output_of(model, call, batch)
                loss = (out.float() * torch.randn(out.shape).to(out.device)).mean()
            if loss.requires_grad:
                loss.mean().backward()
        for name, p in named.items():
            grad, p.grad = p.grad, None  # each gradient gives way to a backup, so memory does not grow
            if not p.requires_grad or not p.numel():
                continue
            if grad is None:
                fates.no_gradient.append(name)
                continue
            grad = grad.to_dense()
            if not 0 < (size := max(float(grad.max()), -float(grad.min()))) < math.inf:
                (fates.not_finite if size else fates.zero_gradient).append(name)
                continue
            rows = grad.any(dim=1) if grad.ndim == 2 else ...  # few rows of an embedding table move
            old.append((p, rows, p.data[rows].clone()))
            twin = nn.Parameter(p.data)
            twin.grad = grad.div_(size)
            # A rate that shows in any dtype: the largest move is a twentieth of the largest weight.
            torch.optim.SGD([twin], lr=max(float(p.data.max()), -float(p.data.min()), 0.1) / 20).step()
        fates.changed.extend(name for name, p in named.items() if checksum(p) != before[name])
    finally:
        for tensor, rows, was in reversed(old):
            tensor.data[rows] = was
        model.zero_grad(set_to_none=True)
        model.eval()
    return fates


def left_unchanged(model: Any, call: Call, batch: Batch, names: list[str]) -> Pair:
    """Those of the named parameters that a step of SGD leaves as they were; there should be none."""
    changed = one_step(model, call, batch).changed
    return [name for name in names if name not in changed], []


def frozen_but_changed(model: Any, call: Call, batch: Batch) -> Pair:
    """The frozen parameters that a step of SGD changes; there should be none."""
    return [n for n in one_step(model, call, batch).changed if not model.get_parameter(n).requires_grad], []


def unregistered(model: Any, call: Call, batch: Batch) -> Pair:
    """Trainable layers that run, though `model.parameters()` does not list them; there should be none."""
    known, found = set(map(id, model.parameters())), set()
    with layers_run() as seen, torch.no_grad():
        result_of(model, call, batch)
    for layer, _, _ in seen:
        own = [p for p in layer.parameters(recurse=False) if isinstance(p, nn.Parameter)]
        if any(p.requires_grad and id(p) not in known for p in own):
            found.add(f"{type(layer).__name__}({layer.extra_repr()})")
    return sorted(found), []


def _trainable(s: Model) -> list[str]:
    """The trainable parameters, if the model is meant for training."""
    if s.is_function or s.takes_texts:
        raise Skip("a function has no parameters of its own: audit its module")
    names = [name for name, p in s.model.named_parameters() if p.requires_grad]
    configs = [c for m in s.model.modules() for c in (vars(m).get("peft_config") or {}).values()]
    if configs and all(c.inference_mode for c in configs) and not set(names) & set(s.adapters):
        raise Inapplicable("the adapter is loaded for inference, and so frozen by design")
    if not names and not configs:
        raise Inapplicable("every parameter is frozen, as for inference")
    return names


@once
def _batch(s: Model) -> Batch:
    """A batch to train on: padded if that is safe, and labelled if the model has a loss."""
    words, batch = s.vocabulary, s.rows(s.length, 2 if s.convention.batched else 1)
    if not any(s.earlier[need].skipped or s.earlier[need].findings for need in ("padding", "batch-company")):
        batch = words.batch([words.sized(s.length), words.sized(s.length - 2, 4)])
    with contextlib.suppress(Skip):
        if not s.earlier["loss-padding"].found(IGNORE_INDEX_COUNTED):
            return labels_of(s).add(batch, 1)
    return batch


@once
def _fates(s: Model) -> Fates:
    s.release_memory()
    fates: Fates = s.meter.run(one_step, batch=_batch(s))
    for seed in (1, 2):  # layers may drop out
        if set(fates.no_gradient) & set(s.adapters):
            again = s.meter.run(one_step, batch=_batch(s), seed=seed).no_gradient
            fates = fates._replace(no_gradient=[name for name in fates.no_gradient if name in again])
    return fates


def _unchanged(s: Model, fault: Fault, message: str, names: list[str], fails: bool = True) -> Finding:
    found = s.meter.known(left_unchanged, names, [], batch=_batch(s), names=names)
    example = shown_input(found) | {"parameters": names}
    return Finding(fault, f"{message}: {listed(names)}.", found, example, fails)


def _weights(s: Model, layers: list[str]) -> list[str]:
    own = {id(p) for layer in layers for p in s.model.get_submodule(layer).parameters(recurse=False)}
    return [name for name, p in s.model.named_parameters() if id(p) in own and p.ndim > 1]


@check("frozen-head", on=Model, needs=BATCH_CHECKS, faults=[FROZEN_HEAD])
def frozen_head(s: Model) -> Outcome:
    """The head trains if anything does."""
    trainable = _trainable(s)
    if s.kind in LANGUAGE_MODELS:
        raise Inapplicable("a language model's head is pretrained, and may stay frozen")
    if s.kind in ("embedding", "backbone") or not s.anatomy.own_head:
        raise Inapplicable("no head with weights of its own was found")
    weights = _weights(s, s.anatomy.head[:1])
    if set(weights) & set(trainable):
        return f"{s.anatomy.head[0]} trains"
    message = "Other parameters train, and the head does not" if trainable else "Not even the head trains"
    return _unchanged(s, FROZEN_HEAD, message, weights)


def _dead_adapters(s: Model, trainable: list[str]) -> list[str]:
    fates, own = _fates(s), [name for name in s.adapters if name in trainable]
    needed = [name for name in own if not _OPTIONAL.search(name)] or own
    dead = [name for name in needed if name in fates.no_gradient]
    head = [name for name in _weights(s, s.anatomy.head) if name not in own]
    if dead or not all(s.model.get_parameter(name).any() for name in head):
        return dead
    # One factor starts at zero, which leaves the other without a gradient at first; both may not.
    layers: dict[str, list[str]] = {}
    for name in needed:
        layers.setdefault(re.split(r"lora|adapter", name, maxsplit=1)[0], []).append(name)
    still = [names for names in layers.values() if set(names) <= set(fates.zero_gradient)]
    if len(still) < len(layers):
        still = [names for names in still if not any(s.model.get_parameter(name).any() for name in names)]
    return [name for names in still for name in names]


@check("gradients", on=Model, needs=BATCH_CHECKS, faults=[UNREGISTERED_LAYER, *STUCK])
def gradients(s: Model) -> Iterator[Finding | str]:
    """Gradients reach the adapters, the head and a trainable backbone."""
    trainable = _trainable(s)
    if (found := s.meter.exact(unregistered, batch=s.sample)).wrong:
        message = f"Trainable layers run that are not among the model's parameters: {listed(found.got)}."
        yield Finding(UNREGISTERED_LAYER, message, found)
    if s.adapters and not set(s.adapters) & set(trainable):
        yield _unchanged(s, FROZEN_ADAPTERS, "No adapter is trainable", s.adapters)
        return
    fates, plain = _fates(s), [name for name in trainable if name not in s.adapters]
    if fates.not_finite:
        fails = s.dtype != "float16"
        yield _unchanged(s, GRADIENT_NOT_FINITE, "The gradient is NaN or infinite", fates.not_finite, fails)
        return
    if dead := _dead_adapters(s, trainable):
        yield _unchanged(s, ADAPTERS_WITHOUT_GRADIENT, "No gradient reaches these adapters", dead)
    last_layer, head = _weights(s, s.anatomy.head[:1]), _weights(s, s.anatomy.head)
    cut = [name for name in last_layer if name in plain and name in fates.no_gradient + fates.zero_gradient]
    # Stray unused parameters are common. The backbone is cut off only if none of its weights gets one.
    ran = [name for name in plain if name.rpartition(".")[0] in s.anatomy.ran and name not in head]
    body = [name for name in ran if s.model.get_parameter(name).ndim > 1 and not _OPTIONAL.search(name)]
    if set(body) <= set(fates.no_gradient):
        cut += body
    if cut:
        yield _unchanged(s, GRADIENT_CUT, "No gradient reaches these trainable weights", cut)
    yield f"they reach {len(trainable) - len(fates.no_gradient)} of {len(trainable)} trainable tensors"


@check("sgd-step", on=Model, needs=[*BATCH_CHECKS, "gradients"], faults=[FROZEN_WEIGHTS_CHANGE, GRADIENT_CUT])
def sgd_step(s: Model) -> Iterator[Finding | str]:
    """One step of SGD, then undone, changes what has a gradient and nothing frozen."""
    trainable, fates = _trainable(s), _fates(s)
    if moved := [name for name in fates.changed if name not in trainable]:
        found = s.meter.known(frozen_but_changed, moved, [], batch=_batch(s))
        message = f"A training step changes frozen weights: {listed(moved)}."
        yield Finding(FROZEN_WEIGHTS_CHANGE, message, found)
    elif stuck := [one.fault.name for one in s.earlier["gradients"].findings if one.fault in STUCK]:
        raise Skip(f"the gradients are at fault ({stuck[0]})")
    elif not trainable:
        raise Skip("nothing is trainable")
    elif not fates.changed:
        yield _unchanged(s, GRADIENT_CUT, "A step of SGD changes no parameter", trainable)
    yield f"changed {len(fates.changed)} of {len(trainable)} trainable tensors and no frozen one"
    if fates.zero_gradient:
        yield f"{len(fates.zero_gradient)} have a zero gradient for now"
    if fates.no_gradient:
        yield f"unused: {listed(fates.no_gradient, 2)}"


def optimized(optimizers: Any) -> set[int]:
    """The ids of the weights in an optimizer, or in any form that `configure_optimizers` may return."""
    if isinstance(optimizers, dict | list | tuple):
        return {weight for part in items_of(optimizers) for weight in optimized(part)}
    return {id(p) for group in getattr(optimizers, "param_groups", []) for p in group["params"]}


def configured(model: Any) -> set[int]:
    """The ids of the weights that a Lightning module optimizes."""
    try:
        return optimized(model.configure_optimizers())
    except Exception as error:  # a schedule often needs the trainer, once the optimizer has been made
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        made = [value for frame in frames for value in frame.f_locals.values()]
        if held := optimized([value for value in made if isinstance(value, torch.optim.Optimizer)]):
            return held
        raise


def optimized_by_model(model: Any, call: Call, names: list[str]) -> Pair:
    """Those of the named parameters that the model's own optimizer holds, and all of them."""
    held = configured(model)
    return [name for name in names if id(model.get_parameter(name)) in held], names


def missing_from_optimizer(found: Comparison, fails: bool = True) -> Finding | str:
    """From the weights that the optimizer holds, and all that get a gradient."""
    learning = f"{len(found.expected)} tensors that get a gradient"
    if not (absent := [name for name in found.expected if name not in found.got]):
        return f"it holds all {learning}"
    message = f"The optimizer lacks {len(absent)} of the {learning}: {listed(absent)}."
    return Finding(NOT_IN_OPTIMIZER, message, found, {"parameters": absent}, fails)


@check("optimizer", on=Model, needs=BATCH_CHECKS, faults=[NOT_IN_OPTIMIZER])
def own_optimizer(s: Model) -> Outcome:
    """The optimizer that a module configures holds every weight that gets a gradient."""
    if not callable(getattr(s.model, "configure_optimizers", None)):
        raise Inapplicable("the model does not configure an optimizer")
    names = [name for name in _trainable(s) if name not in _fates(s).no_gradient]
    found = s.meter.exact(optimized_by_model, names=names)
    # A module may leave its backbone out to freeze it, if wastefully.
    needed = (n in s.adapters or n.rpartition(".")[0] in s.anatomy.head[:1] for n in {*names} - {*found.got})
    return missing_from_optimizer(found, fails=any(needed))


def not_updated(trace: Trace, names: dict[int, str]) -> Iterator[Finding]:
    """The weights that get a gradient and are in an optimizer, and yet stay as they were."""
    still, idle = trace.reached - trace.changed, set[int]()
    for place, group in enumerate(trace.own_updates[0].optimizer.param_groups):
        if "lr" in group and group["lr"] is not None and not any(u.rates[place] for u in trace.own_updates):
            idle |= still & set(map(id, group["params"]))
    half = {key for key in still if trace.weights[key].element_size() < 4 and trace.weights[key].ndim > 1}
    reasons = {
        "their rate is 0": idle if len(trace.own_updates) > 2 else set(),
        "in half precision the update is lost to rounding": half if len(trace.own_updates) > 2 else set(),
        "no step is given their gradient": set() if trace.windows else still,
    }
    for reason, keys in reasons.items():
        if stuck := [name for key, name in names.items() if key in keys]:
            message = f"These weights get gradients and never change, as {reason}: {listed(stuck)}."
            yield finding(WEIGHTS_NOT_UPDATED, message, "half" not in reason, parameters=stuck)
            return


def nothing_learned(run: Run, trace: Trace) -> Finding:
    """Why a run has no update, or no weight that a gradient reaches."""
    steps, backwards = len(trace.own_updates), len(trace.backwards)
    if not steps:
        if not any(isinstance(one, torch.optim.Optimizer) for one in trace.variables.values()):
            raise Skip("no optimizer of torch's was seen to step")
        return finding(
            WEIGHTS_NOT_UPDATED, f"After {backwards} backward passes, the optimizer has not stepped."
        )
    if not backwards and not trace.changed:
        return finding(BATCHES_LOST, f"The optimizer makes {steps} steps, and there is no backward pass.")
    if isinstance(run, Script) and steps > 2:
        return finding(WEIGHTS_NOT_UPDATED, f"In {steps} updates, every gradient is zero.")
    raise Skip("no weight got a gradient")


@check("optimizer", on=(Run, Script), faults=UPDATE_FAULTS)
def optimizer(run: Run) -> Iterator[Finding | str]:
    """Every weight that gets a gradient is updated, no frozen one is, and no batch reaches two updates."""
    if run.model is not None and not any(p.requires_grad for p in run.model.parameters()):
        yield finding(NOTHING_TRAINS, "No weight of the model is trainable.", trainable_weights=0)
        return
    trace = trace_of_run(run)
    names, updates, changed = trace.names(), trace.own_updates, trace.changed
    if not updates or not trace.reached:
        yield nothing_learned(run, trace)
        return
    if lost := [name for key, name in names.items() if key in changed and trace.weights[key].isnan().any()]:
        yield finding(GRADIENT_NOT_FINITE, f"The updates turn these weights into NaN: {listed(lost)}.")
    if frozen := [name for key, name in names.items() if key in trace.frozen]:
        message = f"The optimizer changes frozen weights, as they still hold a gradient: {listed(frozen)}."
        yield finding(FROZEN_WEIGHTS_CHANGE, message, parameters=frozen)
    if len({one.optimizer for one in updates}) == len(updates) > 2 and updates[0].optimizer.state:
        yield finding(OPTIMIZER_REBUILT, f"Each of {len(updates)} updates is made by a new optimizer.")
    if again := [b for a, b in itertools.pairwise(updates) if set(a.window) & set(b.window)]:
        message = f"{len(again)} of {len(updates)} updates are also given the gradient of the one before."
        sizes = [len(update.window) for update in updates[:12]]
        yield finding(GRADIENT_NOT_CLEARED, message, batches_in_each_update=sizes)
    if not (run.watched or run.trainer or run.parts.get("optimizer") or lightning_of(run.model)):
        run.result.unchecked.append("What the optimizer holds: there is no `optimizer`.")
    model, held = trace.modules[0], optimized([update.optimizer for update in trace.updates])
    # A teacher or a reference that runs in eval mode, with no no_grad, is not meant to learn.
    apart = [one.module for one in trace.forwards if not one.training and one.module is not model]
    fixed = {id(p) for module in apart for p in module.parameters()} - set(map(id, model.parameters()))
    learning = {key: name for key, name in names.items() if key in trace.reached and key not in fixed}
    got = [name for key, name in learning.items() if key in held or key in changed]
    yield missing_from_optimizer(Comparison.of(got, list(learning.values())))
    yield from not_updated(trace, {key: name for key, name in learning.items() if key in held})
