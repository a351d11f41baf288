"""A script's evaluation reads the right rows, divides by their number, and leaves the model as it was."""

import math
import re
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from headcheck.auditing.check import Fault, Finding, Inapplicable, check
from headcheck.auditing.checks.metrics import LOSSES, printed_metrics
from headcheck.auditing.checks.updates import finding
from headcheck.auditing.standalone.watching.trace import Sweep, Trace
from headcheck.auditing.subjects.scripts import Script, trace_of_run

METRIC_DIVISOR = Fault(
    "metric-divisor",
    "The batches' mean losses are added up, and divided by something other than their number.",
    "Weigh each by its batch's size, and divide by the rows of the loader that was evaluated.",
)
WRONG_SPLIT = Fault(
    "wrong-split",
    "The evaluation is given another loader than the one that its result is named for.",
    "Pass it the loader of that split.",
)
BEST_IS_WORSE = Fault(
    "best-is-worse",
    "The best value so far is never updated, or is compared the wrong way round or with another quantity.",
    "Save only if the metric beats the best so far, and then make it the best.",
)
EVALUATION_CHANGES_MODEL = Fault(
    "evaluation-changes-model",
    "A rate or flag is overwritten for evaluating or generating, and is not put back.",
    "Use a local variable, as in p = self.p if self.training else 0.0, or restore it in a finally block.",
)
GENERATES_AFTER_PADDING = Fault(
    "generates-after-padding",
    "The prompts are padded on the right, so a short one is continued from its padding.",
    'Set tokenizer.padding_side = "left" for generating.',
)
SPLITS = (r"(?<![a-z])(val|dev)", r"(?<![a-z])test")


def held_out_metrics(sweep: Sweep) -> dict[str, float]:
    """What was printed after a sweep, but for what is said to be of training or the best so far."""
    found = printed_metrics(sweep.printed).items()
    return {name: value for name, value in found if not re.search("train|best", name, re.I)}


def wrong_divisor(trace: Trace, sweep: Sweep) -> Finding | None:
    """A printed loss that is the sum of the batches' losses over the length of something else."""
    if len(sweep.losses) != len(sweep.batches) or len(sweep.batches) != sweep.size:
        return None
    printed = [value for name, value in held_out_metrics(sweep).items() if "loss" in name.lower() and value]
    counts: dict[str, float] = {"its rows": len(sweep.loader.dataset)}
    for one in [one for one in trace.sweeps if one.trains and one.size][:1]:
        rows, size = len(one.loader.dataset), sweep.loader.batch_size or 1
        counts |= {"the training batches": len(one.batches), "the training rows": rows / size}
    divisors = [sum(sweep.losses) / value for value in printed]
    if any(math.isclose(divisor, len(sweep.losses), rel_tol=0.15) for divisor in divisors):
        return None
    for name, count in counts.items():
        if any(math.isclose(divisor, count, rel_tol=0.005) for divisor in divisors):
            message = (
                f"The losses of {len(sweep.losses)} evaluation batches are divided by the number of {name}."
            )
            return finding(
                METRIC_DIVISOR, message, printed=printed, mean=sum(sweep.losses) / len(sweep.losses)
            )
    return None


def wrong_split(trace: Trace, sweeps: list[Sweep]) -> Finding | None:
    """A metric that is named for a split, while the loader of that name is never read."""
    loaders = {name: one for name, one in trace.variables.items() if isinstance(one, DataLoader)}
    read = {id(sweep.loader.dataset) for sweep in trace.sweeps}
    for split in SPLITS:
        own = [name for name in loaders if re.search(split, name, re.I)]
        if not own or any(id(loaders[name].dataset) in read for name in own):
            continue
        for sweep in sweeps:
            metrics = [name for name in held_out_metrics(sweep) if re.search(split, name, re.I)]
            others = [name for name, loader in loaders.items() if loader is sweep.loader]
            if metrics and others and re.search("|".join(["train", *SPLITS]), others[0], re.I):
                message = f"{metrics[0]!r} is computed on `{others[0]}`, and `{own[0]}` is never read."
                return finding(WRONG_SPLIT, message)
    return None


def worse_best(sweeps: list[Sweep]) -> Finding | None:
    """A file named for the best that is overwritten when every printed metric is worse than it was."""
    kept: dict[str, dict[str, float]] = {}
    for sweep in sweeps:
        now = held_out_metrics(sweep)
        for file in [name for name in sweep.saved if "best" in name.lower()]:
            was, kept[file] = kept.get(file, {}), now
            signs = {name: -1 if re.search(f"{LOSSES}|err", name, re.I) else 1 for name in was if name in now}
            if signs and all(sign * now[name] < sign * was[name] for name, sign in signs.items()):
                name = next(iter(signs))
                message = f"{file} is overwritten when {name} has gone from {was[name]:g} to {now[name]:g}."
                return finding(BEST_IS_WORSE, message)
    return None


def lasting_change(trace: Trace) -> Finding | None:
    """A setting that only calls outside training alter, that stays so, and that changes a step's output."""
    in_training = {(layer, name) for one in trace.forwards if one.learns for layer, name, _ in one.altered}
    for step in [one for one in trace.forwards if one.learns and one.arguments][:1]:
        for one in [one for one in trace.forwards if not one.training and one.module is step.module]:
            for layer, name, was in one.altered:
                now = vars(layer).get(name)
                is_switch = isinstance(was, bool) or not now
                if now == was or not is_switch or (layer, name) in in_training:
                    continue
                output, again, before = step.replayed(), step.replayed(), step.replayed([(layer, name, was)])
                if torch.equal(output, again) and not torch.equal(output, before):
                    act = "Generating" if one.generating else "Evaluating"
                    message = f"{act} sets {type(layer).__name__}.{name} from {was} to {now} for good."
                    return finding(
                        EVALUATION_CHANGES_MODEL, f"{message} A training step then gives other outputs."
                    )
    return None


@check(
    "evaluation",
    on=Script,
    faults=[METRIC_DIVISOR, WRONG_SPLIT, BEST_IS_WORSE, EVALUATION_CHANGES_MODEL, GENERATES_AFTER_PADDING],
)
def evaluation(run: Script) -> Iterator[Finding | str]:
    """An evaluation reads its own split, divides by its own count, keeps the best, and changes no layer."""
    trace = trace_of_run(run)
    if not any(one.generating or not (one.learns or one.training) for one in trace.forwards):
        raise Inapplicable("no evaluation was seen")
    sweeps = [one for one in trace.sweeps if one.evaluates and not one.trains]
    divisors = [wrong_divisor(trace, sweep) for sweep in sweeps if sweep.loader is sweeps[0].loader]
    found = [wrong_split(trace, sweeps), worse_best(sweeps), lasting_change(trace)]
    if divisors and all(divisors):
        found.append(divisors[0])
    if any(one.continues_padding for one in trace.forwards):
        found.append(
            finding(GENERATES_AFTER_PADDING, "The model generates from a prompt that ends in padding.")
        )
    yield from filter(None, found)
    yield f"{len(sweeps)} over a DataLoader"
