"""The real update, as it is watched: which batches reach it, with what gradient, rate, decay and dropout."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

from headcheck.auditing.check import Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.comparison import Comparison
from headcheck.auditing.standalone.watching.trace import Backward, Forward, Trace
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script, trace_of_run
from headcheck.support.names import listed

WINDOWS_UNEVEN = Fault(
    "windows-uneven",
    "The test for the end of a window is off by one, as i % accumulation == 0 is when i starts at 0.",
    "Step when (i + 1) % accumulation == 0, and after the last batch.",
)
BATCHES_LOST = Fault(
    "batches-lost",
    "zero_grad() runs within the window, or backward() runs only at its end.",
    "Call backward() for every batch, and zero_grad() only after the optimizer's step.",
)
CLIPPED_WHILE_SCALED = Fault(
    "clipped-while-scaled",
    "The gradient still carries the GradScaler's factor, so after unscaling it is far below the limit.",
    "Call scaler.unscale_(optimizer) before clipping.",
)
STEPPED_WHILE_SCALED = Fault(
    "stepped-while-scaled",
    "The loss goes through scaler.scale(), and the optimizer is stepped without the scaler.",
    "Call scaler.step(optimizer) and scaler.update() in place of optimizer.step().",
)
CLIPPING_MISPLACED = Fault(
    "clipping-misplaced",
    "What is clipped is not the gradient of the step: the call comes too early or too late, or is given a "
    "generator that has been used up.",
    "Clip model.parameters() once, after the window's last backward() and before the optimizer's step.",
)
NORMS_DECAYED = Fault(
    "norms-decayed",
    "The rule for the group without decay misses these layers, as the name LayerNorm.weight misses RMSNorm "
    "and ln_1; or that group's key is not weight_decay.",
    "Choose by shape: give weight_decay=0.0 to every parameter with p.ndim < 2.",
)
DROPOUT_OFF_IN_TRAINING = Fault(
    "dropout-off-in-training",
    "The model is left in eval mode: by an evaluation, or by from_pretrained.",
    "Call model.train() before training, and again after each evaluation.",
)
EVALUATES_IN_TRAINING_MODE = Fault(
    "evaluates-in-training-mode",
    "Dropout is on, and BatchNorm learns from the evaluation's data. no_grad() switches neither off.",
    "Call model.eval() before evaluating or generating, and model.train() afterwards.",
)


def updating(run: Run) -> Trace:
    """The trace of a run that made an update."""
    if not (trace := trace_of_run(run)).windows:
        stepped = "no update had a gradient"
        raise Skip(stepped if trace.updates else "no optimizer of torch's was seen to step")
    return trace


def finding(fault: Fault, message: str, fails: bool = True, **example: Any) -> Finding:
    """A finding of something that was seen to happen, and so has no tolerance."""
    shown = {name.replace("_", " "): value for name, value in example.items()}
    return Finding(fault, message, Comparison(1), shown or {"seen in": "the watched steps"}, fails)


def lost_backwards(trace: Trace) -> list[Backward]:
    """The backward passes whose gradient reaches no update, though a later one's of their epoch does."""
    used, lost, waiting = trace.used, [], list[Backward]()
    for one, after in itertools.pairwise(trace.backwards):
        # SAM and the like go over one batch twice.
        if one.telling and one not in used and not one.inputs & after.inputs:
            waiting.append(one)
        if after in used:
            if after.sweep is one.sweep:
                lost += waiting
            waiting = []
    return lost


def never_backward(trace: Trace) -> list[Forward]:
    """The batches of training loaders that are run as for training, and get no backward pass."""
    learned = {one.inputs for one in trace.forwards if one.learns}
    opening = [one for one in trace.forwards if one.opens_batch and one.sweep and one.sweep.trains]
    before_the_end = [one for one in opening if one.updates < len(trace.updates)]
    return [one for one in before_the_end if one.has_graph and one.inputs not in learned]


@check("windows", on=(Run, Script), faults=[BATCHES_LOST, WINDOWS_UNEVEN])
def windows(run: Run) -> Outcome:
    """Every batch of a window reaches the step, and the windows are even."""
    trace = updating(run)
    sizes, lost = [len(window) for window in trace.windows], lost_backwards(trace)
    if lost and any(update.by_hand for update in trace.updates):
        raise Skip("the loop moves gradients by hand")
    if len(lost) > 1 or (lost and len(sizes) < 3):
        kept = "only a window's last batch reaches" if max(sizes) == 1 else "not every batch reaches"
        message = f"zero_grad() clears the gradients of {len(lost)} of {len(trace.backwards)} batches: {kept}"
        return finding(BATCHES_LOST, f"{message} the step.", batches_in_each_update=sizes[:12])
    if len(skipped := never_backward(trace)) >= max(2, len(sizes)):
        message = f"{len(skipped)} training batches go through the model, and get no backward pass."
        return finding(BATCHES_LOST, message, batches_in_each_update=sizes[:12])
    if not all(one.telling for one in trace.backwards):
        run.result.unchecked.append("That the windows are even: some gradients were zero or not finite.")
        return "every batch with a gradient reaches a step"
    # A window that runs over an epoch's end is for `last-window`, and a run may lengthen its windows.
    within = [len(window) for window in trace.windows if window[0].sweep is window[-1].sweep]
    grows = within == sorted(within) and within[:1] == within[1:2]
    first_is_longer = len(within) > 2 and within[0] - 1 == within[1] == within[2]
    if within and (first_is_longer or (max(within) > within[0] and not grows)):
        message = f"The updates take {', '.join(map(str, sizes[:6]))} batches."
        return finding(WINDOWS_UNEVEN, message, batches_in_each_update=sizes[:12])
    return f"{len(sizes)} updates of {trace.window}"


@check("clipping", on=(Run, Script), faults=[CLIPPED_WHILE_SCALED, STEPPED_WHILE_SCALED, CLIPPING_MISPLACED])
def clipping(run: Run) -> Iterator[Finding | str]:
    """The gradient that is stepped on is the one that was unscaled and clipped."""
    trace = updating(run)
    lasts, scaled = [window[-1] for window in trace.windows], any(one.scale != 1 for one in trace.backwards)
    if not trace.clips and not scaled:
        raise Inapplicable("the gradient is neither clipped nor scaled")
    if raw := [one for one in lasts if one.scale > 2 and one.factor and one.factor * one.scale > 1.5]:
        fault = CLIPPED_WHILE_SCALED if raw[0].clipped else STEPPED_WHILE_SCALED
        act = "clipped" if raw[0].clipped else "stepped on"
        yield finding(fault, f"The gradient is {act} while it is {raw[0].scale:g} times too large.")
    [(amiss, count)] = collections.Counter(trace.clips).most_common(1) or [("", 0)]
    early = [one for window in trace.windows for one in window[:-1] if one.inputs - window[-1].inputs]
    if amiss:
        yield finding(CLIPPING_MISPLACED, f"In {count} of {len(trace.clips)} calls, clipping {amiss}.")
    elif any(one.clipped for one in early):
        yield finding(CLIPPING_MISPLACED, "The gradient is clipped while its window is still adding to it.")
    yield " and ".join(word for word, seen in (("unscaled", scaled), ("clipped", trace.clips)) if seen)


@check("decay", on=(Run, Script), faults=[NORMS_DECAYED])
def decay(run: Run) -> Outcome:
    """Where a group is meant to have no weight decay, the norms are in it."""
    trace = updating(run)
    groups = trace.own_updates[0].optimizer.param_groups
    decaying = [group for group in groups if group.get("weight_decay")]

    def is_meant(group: dict[str, Any]) -> bool:
        """It holds no matrix, and has no decay or else nothing that sets it apart."""
        alike = [other for other in groups if other is not group and other["lr"] == group["lr"]]
        pointless = any(other.get("weight_decay") == group.get("weight_decay") for other in alike)
        return all(p.ndim < 2 for p in group["params"]) and (not group.get("weight_decay") or pointless)

    swapped = len(groups) > 1 and all(p.ndim < 2 for group in decaying for p in group["params"])
    if not decaying or not (swapped or any(map(is_meant, groups))):
        raise Inapplicable("no group of the optimizer is set apart from weight decay")
    layers = [m for module in trace.modules for m in module.modules() if re.search("Norm", type(m).__name__)]
    norms = {id(p) for layer in layers for p in layer.parameters(recurse=False) if p.ndim == 1}
    names, watched = trace.names(), norms & trace.reached
    if decayed := [names[id(p)] for group in decaying for p in group["params"] if id(p) in watched]:
        message = f"One group is set apart from weight decay, and these norms decay: {listed(decayed)}."
        return finding(NORMS_DECAYED, message, parameters=decayed)
    return f"{len(norms)} tensors of norms do not decay"


def evaluations(run: Run, trace: Trace) -> list[Forward]:
    """The calls of a model that trains, on other batches than it is learning from."""
    learning = [one for one in trace.forwards if one.learns]
    trained, near = {one.module for one in learning}, {(one.updates, one.inputs) for one in learning}
    found = []
    for one in trace.forwards:
        if one.learns or one.module not in trained or (one.generating and run.generates):
            continue
        own_loader = one.sweep is not None and not one.sweep.trains
        is_repeat = any((one.updates + step, one.inputs) in near for step in (-1, 0))
        if own_loader or not (one.has_graph or is_repeat or one.opens_batch):
            found.append(one)
    return found


@check("dropout", on=(Run, Script), faults=[DROPOUT_OFF_IN_TRAINING, EVALUATES_IN_TRAINING_MODE])
def dropout(run: Run) -> Iterator[Finding | str]:
    """Dropout is on in training, after an evaluation too, and off in evaluation."""
    trace = updating(run)
    if not any(one.dropping or one.not_dropping for one in trace.forwards):
        raise Inapplicable("the model has no dropout or BatchNorm")
    learning, evaluating = [one for one in trace.forwards if one.learns], evaluations(run, trace)
    awake = {(one.updates, one.inputs) for one in learning if not one.not_dropping}
    if asleep := [one for one in learning if one.not_dropping and (one.updates, one.inputs) not in awake]:
        follows = evaluating and trace.forwards.index(evaluating[0]) < trace.forwards.index(asleep[0])
        when = f"From update {asleep[0].updates + 1}{', after an evaluation' if follows else ''}"
        layers = asleep[0].not_dropping
        message = f"{when}, the model trains with these layers in eval mode: {listed(layers)}."
        yield finding(DROPOUT_OFF_IN_TRAINING, message, layers=layers)
    noisy = [one for one in evaluating if one.dropping]
    if len(noisy) > 1 or (noisy and noisy[0].updates):  # one call at the start only tries the model
        act, layers = "generates" if noisy[0].generating else "is evaluated", noisy[0].dropping
        message = f"After {noisy[0].updates} updates the model {act} with these in training mode"
        yield finding(EVALUATES_IN_TRAINING_MODE, f"{message}: {listed(layers)}.", layers=layers)
    if not evaluating:
        run.result.unchecked.append("Dropout in and after an evaluation: none was seen.")
    yield f"in {len(learning)} calls that train and {len(evaluating)} that do not"
