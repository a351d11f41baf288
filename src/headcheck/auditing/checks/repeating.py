"""A run can be repeated: from a checkpoint, and from its seed."""

import functools
import itertools
import math
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, Outcome, Skip, check
from headcheck.auditing.checks.updates import finding
from headcheck.auditing.comparison import SMALLEST_SHARE, Comparison, relative_gap
from headcheck.auditing.standalone.containing import seed_generators
from headcheck.auditing.standalone.copying import move_weights, trainable_weights
from headcheck.auditing.standalone.standins import fingerprint
from headcheck.auditing.standalone.stepping import (
    CONSTANT_RATE,
    TOO_NOISY,
    copy_of_run,
    copy_trainer,
    recording_optimizer,
    training_a_copy,
)
from headcheck.auditing.standalone.watching.trace import Trace
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script, trace_of_run, watch_again
from headcheck.support.names import listed

_RESUME = f"Resume from a checkpoint at the end of an epoch, if those agree. {UPGRADE}"
RESUME_WEIGHTS = Fault(
    "resume-weights",
    "These weights are not in the checkpoint, or are saved under other names than resuming looks for. So "
    "they go back to where they were before training.",
    "Build the model with from_pretrained(checkpoint) before resuming. Keep every trainable weight inside "
    "the model, and for PEFT in modules_to_save.",
)
RESUME_STEPS = Fault(
    "resume-steps", "A resumed run counts the steps that are left in its epoch wrongly.", _RESUME
)
RESUME_DATA = Fault(
    "resume-data",
    "A resumed run skips the wrong batches or shuffles for the wrong epoch, or the collator or data set "
    "draws from a generator that the checkpoint does not restore.",
    _RESUME,
)
RESUME_WINDOWS = Fault(
    "resume-windows", "A resumed run counts batches from the checkpoint, not the epoch's start.", _RESUME
)
RESUME_RANDOMNESS = Fault(
    "resume-randomness",
    "The generators are restored before or after something else draws from them, so dropout or sampling "
    "differs. The run is as good as the other, but is not the same.",
    _RESUME,
)
RESUME_STATE = Fault(
    "resume-state",
    "The checkpoint lacks something that training changes, such as the state of the optimizer or scheduler, "
    "a reference model or a count in the trainer. Or the epoch's last window is mishandled.",
    _RESUME,
)
SETUP_NOT_SEEDED = Fault(
    "setup-not-seeded",
    "A new head, an adapter or a split of the data is drawn before anything is seeded. Trainer seeds only "
    "when it is built.",
    "Call transformers.set_seed(seed), or seed torch, NumPy and random, first of all.",
)
TRAINER_DRAWS_BEFORE_SEEDING = Fault(
    "trainer-draws-before-seeding",
    "The trainer makes a head or an adapter before it applies its seed.",
    "Call transformers.set_seed(seed) before building the trainer.",
)
SEED_IGNORED = Fault(
    "seed-ignored",
    "The sampler takes its seed from somewhere else.",
    f"Vary `seed`, and leave data_seed out. {UPGRADE}",
)
SAME_ORDER_EACH_EPOCH = Fault(
    "same-order-each-epoch",
    "The sampler is seeded anew in each epoch, and is not told which.",
    f"Call set_epoch on the sampler, or keep one generator for the run. {UPGRADE}",
)
BATCHES_REPEATED = Fault(
    "batches-repeated",
    "Every worker of the loader reads the whole stream, or draws from a generator with the same seed.",
    "Give each worker its share, by torch.utils.data.get_worker_info().",
)
RESUME_FAULTS = {
    RESUME_WEIGHTS: "loses what {lost} of its {all} trainable tensors had learned",
    RESUME_STEPS: "ends at another step",
    RESUME_DATA: "reads other batches",
    RESUME_WINDOWS: "reads the same batches, but steps after other ones",
    RESUME_RANDOMNESS: "reads the same batches, but draws other random numbers",
    RESUME_STATE: "reads the same batches and random numbers",
}


class History(NamedTuple):
    """A finished run: how its weights changed, and for each batch its step, contents and generator state."""

    update: Tensor
    last_step: int
    batches: list[tuple[int, int, int]]
    sums: dict[int, dict[str, float]]  # of each trainable tensor, as each step begins


def history(run: Run, folder: Path, checkpoint: Path | None = None, save: bool = False) -> History:
    """Train a copy as it is set up, dropout included, for up to two epochs of three steps."""
    batch, window, tail = run.shape()
    tail = 0 if run.setting("steps_per_generation") else tail
    rows = run.ragged(batch * (2 * window + (tail or window)))
    epochs = 2 if run.setting("max_steps") > 0 else min(2, math.ceil(run.setting("num_train_epochs")))
    saving = {"save_strategy": "steps", "save_steps": 1} if save else {}
    trainer = copy_trainer(run, rows, batch, window, str(folder), num_train_epochs=epochs, **saving)
    move_weights(trainer.model)
    weights, training_step, seen = trainable_weights(vars(trainer)), trainer.training_step, []
    sums: dict[int, dict[str, float]] = {}

    def noting(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := trainer.state.global_step) not in sums:
            sums[step] = {name: float(p.detach().double().sum()) for name, p in weights.items()}
        seen.append((step, fingerprint(inputs), fingerprint(torch.get_rng_state())))
        return training_step(model, inputs, *args, **kwargs)

    def vector() -> Tensor:
        return torch.cat([p.detach().flatten().cpu() for p in weights.values()])

    start, trainer.training_step = vector(), noting
    seed_generators(trainer.args.seed)  # as the constructor does; train() does not
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return History(vector() - start, trainer.state.global_step, seen, sums)


def lost_weights(whole: History, resumed: History, step: int) -> list[str]:
    """The tensors with which a resumed run does not begin as the checkpoint's run went on."""
    begun = resumed.sums.get(step, {})
    return [name for name, total in whole.sums.get(step, {}).items() if begun.get(name, total) != total]


def resume_fault(whole: History, resumed: History, step: int) -> Fault:
    """Where a resumed run first parts from the uninterrupted one."""
    if lost_weights(whole, resumed, step):
        return RESUME_WEIGHTS
    rest = [noted for noted in whole.batches if noted[0] >= step]
    for ours, theirs in itertools.zip_longest(resumed.batches, rest):
        if ours is None or theirs is None:
            return RESUME_STEPS if resumed.last_step != whole.last_step else RESUME_DATA
        for place, fault in ((1, RESUME_DATA), (0, RESUME_WINDOWS)):
            if ours[place] != theirs[place]:
                return fault
    if resumed.last_step != whole.last_step:
        return RESUME_STEPS
    return RESUME_STATE if resumed.batches == rest else RESUME_RANDOMNESS


@check("resume", on=Run, faults=[*RESUME_FAULTS])
def resume(run: Run) -> Iterator[Finding | str]:
    """Resumed from any checkpoint of up to two short epochs, the run ends with the same weights."""
    run.need_trainer()
    for name in ("ignore_data_skip", "save_only_model"):
        if run.setting(name):
            raise Inapplicable(f"with {name} a resumed run is meant to differ")
    # These checkpoints are our own, and a new torch would refuse those of an old transformers.
    with training_a_copy(run) as name, mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        folder = Path(name)
        whole = history(run, folder / "whole", save=True)
        if not whole.update.any() or not whole.update.isfinite().all():
            raise Skip("a few steps leave the weights unchanged, or not finite")
        saved = sorted(int(path.name.split("-")[1]) for path in folder.glob("whole/checkpoint-*"))
        if not (checkpoints := saved[:-1][:8]):
            raise Skip("the run saved no checkpoint")
        noise = functools.cache(lambda: relative_gap(history(run, folder / "twice").update, whole.update))
        broken: dict[Fault, dict[int, Comparison]] = {}
        lost: list[str] = []
        for step in checkpoints:
            resumed = history(run, folder / "resumed", folder / "whole" / f"checkpoint-{step}")
            found = Comparison(relative_gap(resumed.update, whole.update))
            if found.error > SMALLEST_SHARE and found.allow(noise(), share=SMALLEST_SHARE).wrong:
                broken.setdefault(resume_fault(whole, resumed, step), {})[step] = found
                lost = lost or lost_weights(whole, resumed, step)
            if found.tolerance > TOO_NOISY:
                raise Skip("two uninterrupted runs differ")
    for fault, by_step in broken.items():
        step, what = min(by_step), RESUME_FAULTS[fault].format(lost=len(lost), all=len(whole.sums[0]))
        message = f"Resumed from step {step} of {whole.last_step}, the run {what}."
        message += f" Its whole update is {by_step[step].error:.1%} off."
        example: dict[str, Any] = {"checkpoints that differ": list(by_step), "checkpoints tried": checkpoints}
        if fault is RESUME_WEIGHTS:
            example["weights"] = lost[:8]
        yield Finding(fault, message, max(by_step.values(), key=lambda found: found.error), example)
    yield f"from each of {len(checkpoints)} checkpoints"


@check("resume", on=Script)
def resume_of_a_script(run: Script) -> Outcome:
    """Never made: a resume of the script's own is listed as not checked."""
    signs = r"resume|ckpt_path|load_state\(|(optim|sched)\w*\.load_state_dict"
    if re.search(signs, run.watched.source, re.I):
        raise Skip("the script has a resume of its own, which the audit cannot try")
    raise Inapplicable("the script does not resume")


def start_of_run(
    run: Run, ambient: int, at_constructor: int | None = None
) -> tuple[dict[str, Tensor], Tensor]:
    """The weights of a newly built run, and its first gradients. Nothing seeds it in between."""
    built = run.rebuilt(ambient, at_constructor)
    python, numpy, state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gradients: list[Tensor] = []
    with copy_of_run(built, built.ragged(4), 2, **CONSTANT_RATE) as (parts, train):
        parts.update(optimizer=recording_optimizer(parts["model"], gradients), lr_scheduler=None)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(state)
        train()
    return {name: p.detach() for name, p in parts["model"].named_parameters()}, torch.cat(gradients)


@check("seed", on=Run, faults=[SETUP_NOT_SEEDED, TRAINER_DRAWS_BEFORE_SEEDING])
def seed(run: Run) -> Outcome:
    """What the generators held before the set-up has no effect."""
    (weights, gradient), (others, other_gradient) = start_of_run(run, 1), start_of_run(run, 2)
    if (error := relative_gap(other_gradient, gradient)) <= SMALLEST_SHARE:
        return "two set-ups from different states of the generators"
    if (noise := relative_gap(start_of_run(run, 1)[1], gradient)) > SMALLEST_SHARE:
        raise Skip("two set-ups from the same state of the generators differ too")
    fault, what = SETUP_NOT_SEEDED, "draw differently"
    if run.trainer is not None and relative_gap(start_of_run(run, 1, 2)[1], gradient) > SMALLEST_SHARE:
        fault = TRAINER_DRAWS_BEFORE_SEEDING
    if drawn := [name for name in weights if not torch.equal(weights[name], others[name])]:
        what = f"start from other values of {drawn[0]}{' and more' if drawn[1:] else ''}"
    message = f"Two runs with the same settings {what}, and their first gradients are {error:.1%} apart."
    found = Comparison(error).allow(noise, share=SMALLEST_SHARE)
    return Finding(fault, message, found, {"seed": run.setting("seed", "none"), "weights": drawn[:8]})


@check("seed", on=Script, faults=[SETUP_NOT_SEEDED])
def seed_of_a_script(run: Script) -> Outcome:
    """A script that sets a seed starts from the same weights, whatever the generators held before."""

    def start(trace: Trace) -> dict[str, int]:
        return {name: trace.checksums[key][0] for key, name in trace.names().items() if key in trace.weights}

    if not trace_of_run(run).seeded:
        raise Inapplicable("the script sets no seed")
    again = functools.partial(watch_again, run, 1, enough=lambda trace: bool(trace.backwards))
    first, second = start(trace_of_run(run)), start(again())
    if not (drawn := [name for name in second if first.get(name, second[name]) != second[name]]):
        return "two set-ups from different states of the generators"
    if start(again()) != second:
        raise Skip("two set-ups from the same state of the generators differ too")
    message = f"Two runs with the same seed start from other values of {listed(drawn)}."
    return finding(SETUP_NOT_SEEDED, message, weights=drawn[:8])


@check("shuffling", on=Script, faults=[SAME_ORDER_EACH_EPOCH, BATCHES_REPEATED])
def shuffling_of_a_script(run: Script) -> Outcome:
    """A loader that shuffles gives each epoch another order, and its workers do not repeat each other."""
    if not (epochs := [sweep for sweep in trace_of_run(run).sweeps if sweep.trains]):
        raise Inapplicable("the batches come from no DataLoader")
    first, loader = epochs[0].batches, epochs[0].loader
    if loader.num_workers > 1 and len(first) > 3 and len(set(first)) <= (len(first) + 1) // 2:
        message = f"Of an epoch's first {len(first)} batches, only {len(set(first))} differ."
        return finding(BATCHES_REPEATED, message)
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not getattr(sampler, "shuffle", "Random" in type(sampler).__name__):
        raise Inapplicable("the rows are not shuffled")
    if len(epochs) < 2 or len(set(first)) < 4 or len(epochs[1].batches) < len(first):
        raise Skip("two epochs of at least four batches were not seen")
    if all(epoch.batches == first[: len(epoch.batches)] for epoch in epochs):
        message = f"All {len(epochs)} epochs shuffle the rows into the same order."
        return finding(SAME_ORDER_EACH_EPOCH, message)
    return "by epoch"


@check("shuffling", on=Run, faults=[SEED_IGNORED, SAME_ORDER_EACH_EPOCH])
def shuffling(run: Run) -> Iterator[Finding | str]:
    """The order of the rows follows the seed and the epoch."""
    run.need_trainer()
    by_length = run.setting("group_by_length") or run.setting("train_sampling_strategy", "random") != "random"
    if by_length or (run.generates and not run.setting("shuffle_dataset", True)):
        raise Inapplicable("the rows are not meant to come in a random order")
    rows = list({fingerprint(row): i for i, row in enumerate(run.rows)}.values())[:10]
    if len(rows) < 10:
        raise Skip("with under ten different rows, two orders may agree by chance")

    def order(**changes: Any) -> list[int]:
        with copy_of_run(run, rows, 1, num_train_epochs=2, **changes) as (parts, train):
            seen: list[int] = []

            def note(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
                seen.append(fingerprint(inputs))
                return torch.zeros((), device=parts["args"].device)

            parts["training_step"] = note
            seed_generators(parts["args"].seed)
            train()
        return seen

    name = "seed" if run.setting("data_seed") is None else "data_seed"
    usual, other = order(), order(**{name: run.setting(name) + 7})
    same_epochs = usual[: len(usual) // 2] == usual[len(usual) // 2 :]
    if same_epochs and not run.generates and usual == order(in_order=True):
        raise Inapplicable("the rows are not shuffled")
    if usual == other:
        message = f"Another {name} gives the rows in the same order."
        yield Finding(SEED_IGNORED, message, Comparison(1), {name: run.setting(name)})
    if same_epochs:
        message = "Both epochs shuffle the rows into the same order."
        yield Finding(SAME_ORDER_EACH_EPOCH, message, Comparison(1), {"rows": rows})
    yield f"by {name} and by epoch"
