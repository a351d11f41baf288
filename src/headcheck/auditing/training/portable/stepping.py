"""Running a copy of the training loop on chosen rows, and recording the gradient of each step."""

import contextlib
import importlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from headcheck.auditing.training.portable.containing import seed_generators
from headcheck.auditing.training.portable.copying import (
    copy_parts,
    copy_trainer,
    modules_of,
    move_weights,
    switch_off_dropout,
)
from headcheck.auditing.training.portable.preserving import preserved
from headcheck.auditing.training.portable.redirecting import files_kept
from headcheck.auditing.training.portable.results import DoesNotApply, NotRun, relative_gap
from headcheck.auditing.training.portable.setups import Setup, select
from headcheck.auditing.training.portable.standins import (
    completions_per_prompt,
    drawing_from,
    fingerprint,
    fixed_collator,
    write_completions,
)

# A difference counts when it is this many times the noise, and at least this share of the gradient.
TIMES_THE_NOISE = 30
SMALLEST_DIFFERENCE = 1e-4
TOO_NOISY = 0.2


class Steps(NamedTuple):
    """The gradient of each optimizer step, and the mean loss that the trainer reported."""

    gradients: list[Tensor]
    loss: float | None

    @property
    def mean(self) -> Tensor:
        """The mean gradient of the steps."""
        if not self.gradients:
            raise NotRun("the loop made no optimizer step")
        return self.gradients[0] if len(self.gradients) == 1 else torch.stack(self.gradients).mean(0)


def recording_optimizer(model: nn.Module, gradients: list[Tensor]) -> Any:
    """An optimizer that changes no weight, and adds the gradient to `gradients` at each step."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    if not trainable:
        raise NotRun("no weight is trainable")

    class Recorder(torch.optim.SGD):
        def step(self, closure: Any = None) -> Any:
            loss = closure() if closure else None
            parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trainable]
            gradients.append(torch.cat([part.flatten().float().cpu() for part in parts]))
            return loss

    return Recorder(trainable, lr=1.0)


@contextlib.contextmanager
def afresh(setup: Setup) -> Iterator[None]:
    """Undo what one epoch does to counters, schedules and files, so that the next starts as this one did."""
    with preserved(setup.run, setup.pool, weights=False), files_kept(training=True):
        yield


@contextlib.contextmanager
def training_a_copy(setup: Setup) -> Iterator[str]:
    """A temporary folder, and no autocast or compiler. A gradient for the user's own model stops the run."""

    def refuse(gradient: Tensor) -> None:
        raise NotRun(
            "the step reaches the original model, through a global name, so a copy cannot be trained"
        )

    if setup.model is None:
        raise DoesNotApply("there is no model")
    if setup.no_copy:
        raise NotRun(setup.no_copy)
    with contextlib.ExitStack() as stack:
        stack.enter_context(afresh(setup))
        for p in setup.model.parameters():
            if p.requires_grad:
                stack.callback(p.register_hook(refuse).remove)
        stack.enter_context(
            mock.patch.multiple(torch.autocast, __enter__=lambda self: self, __exit__=lambda *a: None)
        )
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield stack.enter_context(tempfile.TemporaryDirectory())


def batched_trainer(
    setup: Setup, rows: list[int], batch: int, window: int, folder: str, **changes: Any
) -> Any:
    """A copy of the trainer that takes `batch` rows at a time and steps after `window` batches."""
    batch *= completions_per_prompt(setup)
    if per_generation := setup.setting("steps_per_generation"):
        per_generation = max(1, per_generation * window // setup.accumulation)
        ranks = setup.setting("world_size")
        per_generation = min(
            per_generation, max(1, len(rows) * completions_per_prompt(setup) // batch // ranks)
        )
        changes |= {
            "steps_per_generation": per_generation,
            "generation_batch_size": batch * per_generation * ranks,
        }
    changes |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": window}
    trainer = copy_trainer(setup, rows, folder, **changes)
    if setup.generates and changes.get("weights", True):
        write_completions(setup, trainer)
    return trainer


def keep_order(setup: Setup, trainer: Any) -> None:
    """Make a copy read its rows first to last."""
    if not setup.setting("num_generations"):  # that sampler also repeats each prompt
        trainer._get_train_sampler = lambda *args, **kwargs: SequentialSampler(trainer.train_dataset)
    trainer.get_batch_sampler = lambda dataset, batch_size, *args, **kwargs: BatchSampler(
        SequentialSampler(dataset), batch_size, False
    )


def batches(setup: Setup, rows: list[int], batch: int) -> list[Any]:
    """What the run's collator makes of these rows. The model is neither copied nor called."""
    if setup.trainer is None:
        collate = copy_parts(setup, {"collate": setup.collator}, {}, False)["collate"]
        with afresh(setup):
            return list(DataLoader(select(setup.pool, rows), batch, collate_fn=collate))
    with afresh(setup), tempfile.TemporaryDirectory() as folder:
        changes: dict[str, Any] = {
            "weights": False,
            "dataloader_drop_last": False,
            "deepspeed": None,
            "fsdp": [],
        }
        trainer = batched_trainer(setup, rows, batch, 1, folder, **changes)
        vars(trainer)["precompute_ref_log_probs"] = False
        keep_order(setup, trainer)
        return list(trainer.get_train_dataloader())


def collates_at_random(setup: Setup) -> bool:
    """Whether the same rows give different batches."""
    if "random" not in setup.memo:
        with drawing_from(0):
            first, second = batches(setup, setup.ragged(4) * 2, 4) if not setup.generates else (0, 0)
        setup.memo["random"] = fingerprint(first) != fingerprint(second)
    return bool(setup.memo["random"])


def plain_loop(model: Any, optimizer: Any, loader: Any, accumulation: int) -> None:
    """One step for each batch, for a small form with no loop of its own."""
    for batch in loader:
        output = model(**batch)
        (output if isinstance(output, Tensor) else output["loss"]).backward()
        optimizer.step()
        optimizer.zero_grad()


def lightning_of(model: Any) -> Any:
    """The package whose LightningModule this is, or None."""
    kinds = [kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule"]
    return importlib.import_module(kinds[-1].__module__.removesuffix(".core.module")) if kinds else None


def lightning_loop(model: Any, optimizer: Any, loader: Any, accumulation: int) -> None:
    """One epoch of Lightning's own loop, with no logger, checkpoints or validation."""
    model.configure_optimizers = lambda: optimizer
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    options = {"max_epochs": 1, "accelerator": "cpu", "devices": 1, "limit_val_batches": 0, **quiet}
    lightning_of(model).Trainer(accumulate_grad_batches=accumulation, **options).fit(model, loader)


def run_small_form(
    setup: Setup, parts: dict[str, Any], rows: list[int], batch: int, window: int, optimizer: Any
) -> None:
    """One epoch of the small form's loop on copied parts."""
    loop = parts.get("loop") or (lightning_loop if lightning_of(parts["model"]) else plain_loop)
    if loop is plain_loop and window > 1:
        raise NotRun("there is no loop that accumulates: give `loop`")
    loader = DataLoader(select(setup.pool, rows), batch, collate_fn=parts.get("collate"))
    loop(parts["model"].train(), optimizer, loader, window)


def steps(
    setup: Setup,
    rows: list[int],
    batch: int,
    window: int = 1,
    prepare: Callable[[Any], Any] | None = None,
    seed: int = 0,
    moved: bool = True,
    **changes: Any,
) -> Steps:
    """One epoch over `rows` in order, with the weights held still and no dropout or clipping.

    `prepare` is called on the copied model, and `changes` are set on the copied arguments.
    """
    gradients: list[Tensor] = []
    fixed = collates_at_random(setup)
    with (
        training_a_copy(setup) as folder,
        mock.patch.object(RandomSampler, "__iter__", lambda self: iter(range(len(self)))),
        mock.patch.object(nn.utils, "clip_grad_norm_", lambda *args, **kwargs: torch.tensor(0.0)),
    ):
        if setup.trainer is None:
            run: Any = copy_parts(setup, dict(setup.run), {}, True)
            parts, collator = run, "collate"
        else:
            plain = {"max_grad_norm": 0.0, "lr_scheduler_type": "constant", "lr_scheduler_kwargs": {}}
            run = batched_trainer(setup, rows, batch, window, folder, **plain | changes)
            parts, collator = vars(run), "data_collator"
            parts.update(neftune_noise_alpha=None, lr_scheduler=None)
            if setup.generates:  # GKD tosses a coin for whether a batch is written or read
                parts.update(num_iterations=1, lmbda=float(parts.get("lmbda") == 1))
            keep_order(setup, run)
        if fixed:
            parts[collator] = fixed_collator(setup, parts[collator])
        for module in modules_of(run).values():
            switch_off_dropout(module)
        if moved:
            move_weights(parts["model"])
        if prepare:
            prepare(parts["model"])
        parts["optimizer"] = recording_optimizer(parts["model"], gradients)
        seed_generators(seed)
        if setup.trainer is None:
            run_small_form(setup, parts, rows, batch, window, parts["optimizer"])
            return Steps(gradients, None)
        return Steps(gradients, run.train().training_loss)


def noise(setup: Setup) -> float:
    """How much a step's gradient changes under another seed, with each weight moved by its last place."""

    def jitter(model: nn.Module) -> None:
        for p in model.parameters():
            if p.is_floating_point():
                p.data *= 1 + torch.finfo(p.dtype).eps * torch.randn_like(p)

    if "noise" not in setup.memo:
        rows = setup.ragged(2)
        with drawing_from(1):
            plain, disturbed = steps(setup, rows, 2).mean, steps(setup, rows, 2, prepare=jitter, seed=1).mean
        setup.memo["noise"] = (
            relative_gap(disturbed, plain) if plain.any() and plain.isfinite().all() else None
        )
    if setup.memo["noise"] is None:
        raise NotRun("the gradient of a step is zero or not finite")
    return float(setup.memo["noise"])


def allowed(setup: Setup) -> float:
    """The largest relative difference between two gradients that is put down to rounding."""
    if TIMES_THE_NOISE * noise(setup) > TOO_NOISY:
        raise NotRun(f"with dropout off, two runs of one step still differ by {noise(setup):.1%}")
    return max(SMALLEST_DIFFERENCE, TIMES_THE_NOISE * noise(setup))
