"""Run a copy of the training loop on chosen rows, and record the gradient of each step."""

import collections
import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from headcheck.auditing.check import Inapplicable, Skip, once
from headcheck.auditing.comparison import SMALLEST_SHARE, Comparison, relative_gap
from headcheck.auditing.standalone.containing import drawing_from, seed_generators
from headcheck.auditing.standalone.copying import (
    batch_norms,
    copy_module,
    jitter,
    modules_of,
    move_weights,
    rebound,
    switch_off_dropout,
)
from headcheck.auditing.standalone.preserving import is_users, package_of, preserved
from headcheck.auditing.standalone.redirecting import files_kept
from headcheck.auditing.standalone.standins import (
    completions_per_prompt,
    fingerprint,
    fixed_collator,
    write_completions,
)
from headcheck.auditing.subjects.run import Run, select

TOO_NOISY = 0.2  # the largest tolerance at which a comparison still says something
PLAIN_SETTINGS = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "evaluation_strategy": "no",
    "logging_strategy": "no",
    "logging_first_step": False,
    "logging_nan_inf_filter": False,
    "log_completions": False,
    "eval_on_start": False,
    "report_to": [],
    "push_to_hub": False,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "save_total_limit": None,
    "auto_find_batch_size": False,
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
    "dataloader_pin_memory": False,
    "max_steps": -1,
    "num_train_epochs": 1,
}
CONSTANT_RATE: dict[str, Any] = {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {}}


class Steps(NamedTuple):
    """The gradient of each optimizer step, and the mean loss that the trainer reported."""

    gradients: list[Tensor]
    loss: float | None

    @property
    def mean(self) -> Tensor:
        """The mean gradient of the steps."""
        if not self.gradients:
            raise Skip("the loop made no optimizer step")
        return self.gradients[0] if len(self.gradients) == 1 else torch.stack(self.gradients).mean(0)


def recording_optimizer(model: nn.Module, gradients: list[Tensor]) -> Any:
    """An optimizer that changes no weight, and adds the gradient to `gradients` at each step."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    if not trainable:
        raise Skip("no weight is trainable")

    class Recorder(torch.optim.SGD):
        def step(self, closure: Any = None) -> Any:
            loss = closure() if closure else None
            parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trainable]
            gradients.append(torch.cat([part.flatten().float().cpu() for part in parts]))
            return loss

    return Recorder(trainable, lr=1.0)


@contextlib.contextmanager
def afresh(run: Run) -> Iterator[str]:
    """A temporary folder. What an epoch does to counters, schedules and files is undone for the next."""
    with (
        preserved(run.parts, run.pool, weights=False),
        files_kept(training=True),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield folder


@contextlib.contextmanager
def training_a_copy(run: Run) -> Iterator[str]:
    """As `afresh`, with no autocast or compiler. A gradient for the user's own model stops the run."""

    def refuse(gradient: Tensor) -> None:
        raise Skip("the step reaches the original model, through a global name, so a copy cannot be trained")

    if run.model is None:
        raise Inapplicable("there is no model")
    run.need_room()
    with (
        afresh(run) as folder,
        mock.patch.multiple(torch.autocast, __enter__=lambda self: self, __exit__=lambda *a: None),
        torch.compiler.set_stance("force_eager"),
        contextlib.ExitStack() as stack,
    ):
        for p in run.model.parameters():
            if p.requires_grad:
                stack.callback(p.register_hook(refuse).remove)
        yield folder


def copy_parts(run: Run, parts: Mapping[str, Any], memo: dict[int, Any], weights: bool) -> dict[str, Any]:
    """Copies of the modules, collator, optimizer and containers among a run's parts. The rest is shared."""
    shared = [parts.get(key) for key in ("processing_class", "eval_dataset", "accelerator")]
    memo.update({id(part): part for part in (run.tokenizer, run.data, *shared)})
    for module in modules_of(parts).values():
        memo[id(module)] = copy_module(module, memo, run.shrink) if weights else module
    copies = dict(parts)
    for key, value in parts.items():
        if key in ("optimizer", "lr_scheduler"):
            copies[key] = copy.deepcopy(value, memo) if weights else None
        elif value is run.collator or isinstance(value, dict | list | set | collections.deque | Tensor):
            with contextlib.suppress(TypeError):  # it holds a lock or a connection, and no weights
                copies[key] = rebound(copy.deepcopy(value, memo), memo)
        else:
            copies[key] = rebound(value, memo)
    return copies


def own_callbacks(trainer: Any) -> list[Any]:
    """The stateless callbacks that a library defines beside its trainer. They are part of its step."""
    homes = {kind.__module__ for kind in type(trainer).__mro__ if not is_users(package_of(kind))}
    stateless = [one for one in trainer.callback_handler.callbacks if not vars(one)]
    return [one for one in stateless if type(one).__module__ in homes]


def copy_trainer(run: Run, rows: list[int], batch: int, window: int, folder: str, **changes: Any) -> Any:
    """A trainer like the user's, with none of the user's callbacks and no mixed precision.

    It takes `batch` of the rows at a time, and steps after `window` batches. `changes` are set on its
    arguments. With `weights=False` it shares the user's model, and is only for making batches.
    """
    from transformers import trainer_callback as callbacks

    weights, repeats = changes.pop("weights", True), completions_per_prompt(run)
    if weights and any(run.setting(name) for name in ("deepspeed", "fsdp")):
        raise Skip("a copy cannot be trained under DeepSpeed or FSDP: build the trainer without them")
    if count := run.setting("steps_per_generation"):
        ranks = run.setting("world_size")
        count = max(1, min(count * window // run.accumulation, len(rows) // batch // ranks))
        changes.update(steps_per_generation=count, generation_batch_size=batch * repeats * count * ranks)
    changes.update(per_device_train_batch_size=batch * repeats, gradient_accumulation_steps=window)
    trainer, settings = copy.copy(run.trainer), copy.copy(run.trainer.args)
    memo = {id(run.trainer): trainer, id(run.trainer.args): settings}
    vars(trainer).update(copy_parts(run, run.parts, memo, weights))
    for key, value in (PLAIN_SETTINGS | {"output_dir": folder} | changes).items():
        if hasattr(settings, key):
            setattr(settings, key, value)
    settings.accelerator_config = copy.deepcopy(settings.accelerator_config)
    settings.accelerator_config.split_batches = False
    (settings.accelerator_config.gradient_accumulation_kwargs or {}).pop("num_steps", None)
    settings._n_gpu = min(settings._n_gpu, 1)
    trainer.itself = trainer  # for those who are given its parts
    trainer.train_dataset = select(run.pool, rows)
    trainer.model_wrapped, trainer.model_init = trainer.model, None
    trainer.control = callbacks.TrainerControl()
    trainer.state = callbacks.TrainerState(stateful_callbacks=[trainer.control])
    handler: Any = callbacks.CallbackHandler
    kept = [callbacks.DefaultFlowCallback, *own_callbacks(run.trainer)]
    trainer.callback_handler = handler(kept, trainer.model, None, None, None)
    trainer._train_batch_size = settings.train_batch_size
    trainer.create_accelerator_and_postprocess()
    trainer.accelerator.native_amp, trainer.accelerator.scaler = False, None
    if run.generates and weights:
        write_completions(run, trainer)
    return trainer


def keep_order(run: Run, trainer: Any) -> None:
    """Make a copy read its rows first to last."""
    if not run.setting("num_generations"):  # that sampler also repeats each prompt
        trainer._get_train_sampler = lambda *args, **kwargs: SequentialSampler(trainer.train_dataset)
    trainer.get_batch_sampler = lambda dataset, batch_size, *args, **kwargs: BatchSampler(
        SequentialSampler(dataset), batch_size, False
    )


def batches(run: Run, rows: list[int], batch: int) -> list[Any]:
    """What the run's collator makes of these rows. The model is neither copied nor called."""
    with afresh(run) as folder:
        if run.trainer is None:
            collate = copy_parts(run, {"collate": run.collator}, {}, False)["collate"]
            return list(DataLoader(select(run.pool, rows), batch, collate_fn=collate))
        changes: dict[str, Any] = {"dataloader_drop_last": False, "deepspeed": None, "fsdp": []}
        trainer = copy_trainer(run, rows, batch, 1, folder, weights=False, **changes)
        vars(trainer)["precompute_ref_log_probs"] = False
        keep_order(run, trainer)
        return list(trainer.get_train_dataloader())


@once
def collates_at_random(run: Run) -> bool:
    """Whether the same rows give different batches."""
    if run.generates:
        return False
    with drawing_from(0):
        first, second = batches(run, run.ragged(4) * 2, 4)
    return fingerprint(first) != fingerprint(second)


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
    return import_module(kinds[-1].__module__.removesuffix(".core.module")) if kinds else None


def lightning_loop(model: Any, optimizer: Any, loader: Any, accumulation: int) -> None:
    """One epoch of Lightning's own loop, with no logger, checkpoints or validation."""
    if optimizer is not None:
        model.configure_optimizers = lambda: optimizer
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"max_epochs": 1, "accelerator": "cpu", "devices": 1, "limit_val_batches": 0}
    options |= dict.fromkeys(quiet, False)
    lightning_of(model).Trainer(accumulate_grad_batches=accumulation, **options).fit(model, loader)


@contextlib.contextmanager
def copy_of_run(
    run: Run, rows: list[int], batch: int, window: int = 1, in_order: bool = False, **changes: Any
) -> Iterator[tuple[dict[str, Any], Callable[[], Any]]]:
    """The parts of a copy, which may be replaced, and a function that trains it."""

    def small_form() -> Any:
        loop = parts.get("loop") or (lightning_loop if lightning_of(parts["model"]) else plain_loop)
        if loop is plain_loop and window > 1:
            raise (Skip if run.accumulation > 1 else Inapplicable)("there is no `loop` that accumulates")
        loader = DataLoader(select(run.pool, rows), batch, collate_fn=parts.get("collate"))
        return loop(parts["model"].train(), parts.get("optimizer"), loader, window)

    with training_a_copy(run) as folder:
        if run.trainer is None:
            parts = copy_parts(run, run.parts, {}, True)
            yield parts, small_form
        else:
            trainer = copy_trainer(run, rows, batch, window, folder, **changes)
            if in_order:
                keep_order(run, trainer)
            yield vars(trainer), lambda: trainer.train().training_loss


def steps(
    run: Run,
    rows: list[int],
    batch: int,
    window: int = 1,
    prepare: Callable[[Any], Any] | None = None,
    seed: int = 0,
    moved: bool = True,
    batch_norm: bool = False,
    **changes: Any,
) -> Steps:
    """One epoch over `rows` in order, with the weights held still and no dropout, clipping or `batch_norm`.

    `prepare` is called on the copied model, and `changes` are set on the copied arguments.
    """
    gradients: list[Tensor] = []
    collator = "collate" if run.trainer is None else "data_collator"
    fixed, changes = collates_at_random(run), CONSTANT_RATE | {"max_grad_norm": 0.0} | changes
    with (
        copy_of_run(run, rows, batch, window, in_order=True, **changes) as (parts, train),
        mock.patch.object(RandomSampler, "__iter__", lambda self: iter(range(len(self)))),
        mock.patch.object(nn.utils, "clip_grads_with_norm_", lambda *args, **kwargs: None),
        mock.patch.object(nn.utils.clip_grad, "_clip_grads_with_norm_", lambda *args, **kwargs: None),
    ):
        if run.generates:  # GKD tosses a coin for whether a batch is written or read
            parts.update(num_iterations=1, lmbda=float(parts.get("lmbda") == 1))
        if fixed:
            parts[collator] = fixed_collator(run, parts[collator])
        for module in modules_of(parts).values():
            switch_off_dropout(module)
        for layer in () if batch_norm else batch_norms(parts["model"]).values():
            layer.register_forward_pre_hook(lambda layer, inputs: setattr(layer, "training", False))
        if moved:
            move_weights(parts["model"])
        if prepare:
            prepare(parts["model"])
        recorder = recording_optimizer(parts["model"], gradients)
        parts.update(optimizer=recorder, lr_scheduler=None, neftune_noise_alpha=None)
        seed_generators(seed)
        loss = train()
        return Steps(gradients, loss if run.trainer else None)


@once
def step_noise(run: Run) -> float:
    """How much a step's gradient changes under another seed, with each weight moved by its last place."""
    rows = run.ragged(2)
    with drawing_from(1):
        plain, disturbed = steps(run, rows, 2).mean, steps(run, rows, 2, prepare=jitter, seed=1).mean
    if not plain.any() or not plain.isfinite().all():
        raise Skip("the gradient of a step is zero or not finite")
    return relative_gap(disturbed, plain)


def judged(run: Run, error: float = 0.0) -> Comparison:
    """A relative error, against the noise of a step. 0.25 is a quarter of the gradient's norm."""
    found = Comparison(error).allow(step_noise(run), share=SMALLEST_SHARE)
    if found.tolerance > TOO_NOISY:
        raise Skip(f"with dropout off, two runs of one step still differ by {found.noise:.1%}")
    return found
