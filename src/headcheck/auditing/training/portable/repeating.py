"""Checks that a run can be repeated: from a checkpoint, and from its seed."""

import itertools
import math
import os
import random
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from headcheck.auditing.training.portable.containing import seed_generators
from headcheck.auditing.training.portable.copying import copy_parts, move_weights, trainable_weights
from headcheck.auditing.training.portable.results import (
    Difference,
    DoesNotApply,
    NotRun,
    Verdict,
    relative_gap,
)
from headcheck.auditing.training.portable.setups import Setup, first_part
from headcheck.auditing.training.portable.standins import fingerprint
from headcheck.auditing.training.portable.stepping import (
    SMALLEST_DIFFERENCE,
    TIMES_THE_NOISE,
    TOO_NOISY,
    batched_trainer,
    keep_order,
    recording_optimizer,
    run_small_form,
    training_a_copy,
)

RESUME_FAULTS = {
    "resume-weights": "loses what {lost} of its {all} trainable tensors had learned",
    "resume-steps": "ends at another step",
    "resume-data": "reads other batches",
    "resume-windows": "reads the same batches, but steps after other ones",
    "resume-randomness": "reads the same batches, but draws other random numbers",
    "resume-state": "reads the same batches and random numbers",
}


class History(NamedTuple):
    """A finished run: how its weights changed, and for each batch its step, contents and generator state."""

    update: Tensor
    last_step: int
    batches: list[tuple[int, int, int]]
    sums: dict[int, dict[str, float]]  # of each trainable tensor, as each step begins


def watch_batches(trainer: Any, train: bool = True) -> list[tuple[int, int, int]]:
    """The list in which a copy will note each batch. Without `train` it computes nothing."""
    seen, training_step = [], trainer.training_step

    def noting(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        seen.append((trainer.state.global_step, fingerprint(inputs), fingerprint(torch.get_rng_state())))
        return (
            training_step(model, inputs, *args, **kwargs)
            if train
            else torch.zeros((), device=trainer.args.device)
        )

    trainer.training_step = noting
    return seen


def history(setup: Setup, folder: Path, checkpoint: Path | None = None, save: bool = False) -> History:
    """Train a copy as it is set up, dropout included, for up to two epochs of three steps."""
    batch, window, tail = setup.shape()
    tail = 0 if setup.setting("steps_per_generation") else tail
    rows = setup.ragged(batch * (2 * window + (tail or window)))
    epochs = 2 if setup.setting("max_steps") > 0 else min(2, math.ceil(setup.setting("num_train_epochs")))
    saving = {"save_strategy": "steps", "save_steps": 1} if save else {}
    trainer = batched_trainer(setup, rows, batch, window, str(folder), num_train_epochs=epochs, **saving)
    move_weights(trainer.model)
    weights, seen, noting = trainable_weights(trainer), watch_batches(trainer), trainer.training_step
    sums: dict[int, dict[str, float]] = {}

    def summing(*args: Any, **kwargs: Any) -> Any:
        if trainer.state.global_step not in sums:
            sums[trainer.state.global_step] = {
                name: float(p.detach().double().sum()) for name, p in weights.items()
            }
        return noting(*args, **kwargs)

    def vector() -> Tensor:
        return torch.cat([p.detach().flatten().cpu() for p in weights.values()])

    start, trainer.training_step = vector(), summing
    seed_generators(trainer.args.seed)  # as the constructor does; train() does not
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return History(vector() - start, trainer.state.global_step, seen, sums)


def lost_weights(whole: History, resumed: History, step: int) -> list[str]:
    """The tensors with which a resumed run does not begin as the checkpoint's run went on."""
    begun = resumed.sums.get(step, {})
    return [name for name, total in whole.sums.get(step, {}).items() if begun.get(name, total) != total]


def resume_fault(whole: History, resumed: History, step: int) -> str:
    """Where a resumed run first parts from the uninterrupted one."""
    if lost_weights(whole, resumed, step):
        return "resume-weights"
    rest = [noted for noted in whole.batches if noted[0] >= step]
    for ours, theirs in itertools.zip_longest(resumed.batches, rest):
        if ours is None or theirs is None:
            return "resume-steps" if resumed.last_step != whole.last_step else "resume-data"
        for place, fault in ((1, "resume-data"), (0, "resume-windows")):
            if ours[place] != theirs[place]:
                return fault
    if resumed.last_step != whole.last_step:
        return "resume-steps"
    return "resume-state" if resumed.batches == rest else "resume-randomness"


def resume(setup: Setup) -> Verdict:
    """A run resumed from any of its checkpoints ends with the weights of the uninterrupted run."""
    if setup.trainer is None:
        raise DoesNotApply("it needs a Trainer")
    for name in ("ignore_data_skip", "save_only_model"):
        if setup.setting(name):
            raise DoesNotApply(f"with {name} a resumed run is meant to differ")
    # These checkpoints are our own, and a new torch would refuse those of an old transformers.
    with training_a_copy(setup) as name, mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        folder = Path(name)
        whole = history(setup, folder / "whole", save=True)
        if not whole.update.any() or not whole.update.isfinite().all():
            raise NotRun("a few steps leave the weights unchanged, or not finite")
        checkpoints = sorted(int(path.name.split("-")[1]) for path in folder.glob("whole/checkpoint-*"))[:-1][
            :8
        ]
        broken: dict[str, dict[int, float]] = {}
        tolerance, lost = SMALLEST_DIFFERENCE, list[str]()
        for step in checkpoints:
            resumed = history(setup, folder / "resumed", folder / "whole" / f"checkpoint-{step}")
            error = relative_gap(resumed.update, whole.update)
            if error > tolerance and "resume noise" not in setup.memo:
                setup.memo["resume noise"] = relative_gap(
                    history(setup, folder / "twice").update, whole.update
                )
                tolerance = max(tolerance, TIMES_THE_NOISE * setup.memo["resume noise"])
            if error > tolerance:
                broken.setdefault(resume_fault(whole, resumed, step), {})[step] = error
                lost = lost or lost_weights(whole, resumed, step)
    if tolerance > TOO_NOISY or not checkpoints:
        raise NotRun("two uninterrupted runs differ" if checkpoints else "the run saved no checkpoint")
    found = []
    for fault, errors in broken.items():
        step, what = min(errors), RESUME_FAULTS[fault].format(lost=len(lost), all=len(whole.sums[0]))
        message = f"Resumed from step {step} of {whole.last_step}, the run {what}."
        message += f" Its whole update is {errors[step]:.1%} off."
        example: dict[str, Any] = {"checkpoints that differ": list(errors), "checkpoints tried": checkpoints}
        example |= {"weights": lost[:8]} if fault == "resume-weights" else {}
        found.append(Difference(fault, message, max(errors.values()), tolerance, example))
    return found or f"from each of {len(checkpoints)} checkpoints"


def start_of_run(
    setup: Setup, ambient: int, at_constructor: int | None = None
) -> tuple[dict[str, Tensor], Tensor]:
    """The weights of a newly built run, and its first gradients. Nothing seeds it in between."""
    built = setup.rebuilt(ambient, at_constructor)
    python, numpy, state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gradients: list[Tensor] = []
    rows = built.ragged(4)
    with training_a_copy(built) as folder:
        if built.trainer is None:
            parts = copy_parts(built, dict(built.run), {}, True)
        else:
            trainer = batched_trainer(
                built, rows, 2, 1, folder, lr_scheduler_type="constant", lr_scheduler_kwargs={}
            )
            parts = vars(trainer)
        parts.update(optimizer=recording_optimizer(parts["model"], gradients), lr_scheduler=None)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(state)
        run_small_form(
            built, parts, rows, 2, 1, parts["optimizer"]
        ) if built.trainer is None else trainer.train()
    return {name: p.detach() for name, p in parts["model"].named_parameters()}, torch.cat(gradients)


def seed(setup: Setup) -> Verdict:
    """What the generators held before the set-up has no effect on the run."""
    weights, gradient = start_of_run(setup, 1)
    others, other_gradient = start_of_run(setup, 2)
    drawn = [name for name in weights if not torch.equal(weights[name], others[name])]
    error = relative_gap(other_gradient, gradient)
    if error <= SMALLEST_DIFFERENCE:
        return "two set-ups from different states of the generators"
    setup.memo["seed noise"] = relative_gap(start_of_run(setup, 1)[1], gradient)
    if setup.memo["seed noise"] > SMALLEST_DIFFERENCE:
        raise NotRun("two set-ups from the same state of the generators differ too")
    inside = (
        setup.trainer is not None
        and relative_gap(start_of_run(setup, 1, 2)[1], gradient) > SMALLEST_DIFFERENCE
    )
    what = (
        f"start from other values of {drawn[0]}" + " and more" * (len(drawn) > 1)
        if drawn
        else "draw differently"
    )
    message = f"Two runs with the same settings {what}, and their first gradients are {error:.1%} apart."
    fault = "trainer-draws-before-seeding" if inside else "setup-not-seeded"
    return [
        Difference(
            fault,
            message,
            error,
            SMALLEST_DIFFERENCE,
            {"seed": setup.setting("seed", "none"), "weights": drawn[:8]},
        )
    ]


def shuffling(setup: Setup) -> Verdict:
    """The order of the rows follows the seed, and changes from one epoch to the next."""
    if setup.trainer is None:
        raise DoesNotApply("it needs a Trainer")
    by_length = (
        setup.setting("group_by_length") or setup.setting("train_sampling_strategy", "random") != "random"
    )
    if by_length or (setup.generates and not setup.setting("shuffle_dataset", True)):
        raise DoesNotApply("the rows are not meant to come in a random order")
    if len({fingerprint(row) for row in first_part(setup.pool)}) < 10:
        raise NotRun("with under ten different rows, two orders may agree by chance")
    rows = list({fingerprint(row): i for i, row in enumerate(first_part(setup.pool))}.values())[:10]

    def order(in_order: bool = False, **changes: Any) -> list[int]:
        with training_a_copy(setup) as folder:
            trainer = batched_trainer(setup, rows, 1, 1, folder, num_train_epochs=2, **changes)
            seen = watch_batches(trainer, train=False)
            if in_order:
                keep_order(setup, trainer)
            seed_generators(trainer.args.seed)
            trainer.train()
        return [contents for _, contents, _ in seen]

    name = "seed" if setup.setting("data_seed") is None else "data_seed"
    usual, other, found = order(), order(**{name: setup.setting(name) + 7}), []
    same_epochs = usual[: len(usual) // 2] == usual[len(usual) // 2 :]
    if same_epochs and not setup.generates and usual == order(in_order=True):
        raise DoesNotApply("the rows are not shuffled")
    if usual == other:
        found.append(
            Difference(
                "seed-ignored",
                f"Another {name} gives the rows in the same order.",
                1,
                0,
                {name: setup.setting(name)},
            )
        )
    if same_epochs:
        found.append(
            Difference(
                "same-order-each-epoch",
                "Both epochs shuffle the rows into the same order.",
                1,
                0,
                {"rows": rows},
            )
        )
    return found or f"by {name} and by epoch"
