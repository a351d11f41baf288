"""Audit a training run: recognise one, run each check on copies of it, and describe what was found."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil
import torch
from torch import nn

from headcheck.auditing.options import Options
from headcheck.auditing.report import LEFT_OUT
from headcheck.auditing.results import About, Audit, Entry, Measure, Parameters, Result, Severity
from headcheck.auditing.targets import Target
from headcheck.auditing.training.portable import (
    adapters,
    company,
    labels,
    objectives,
    optimizers,
    ranks,
    repeating,
    splitting,
)
from headcheck.auditing.training.portable.containing import contained, quiet_trainers
from headcheck.auditing.training.portable.copying import modules_of
from headcheck.auditing.training.portable.files import run_in_file
from headcheck.auditing.training.portable.results import Difference, DoesNotApply, NotRun, Verdict
from headcheck.auditing.training.portable.setups import Setup, comes_from, first_part, head_model
from headcheck.auditing.training.portable.shrinking import later_layers, small_checkpoints
from headcheck.auditing.training.scripts import script
from headcheck.support.errors import UsageError, one_line

Check = Callable[[Setup], Verdict]
ADAPTER_CHECKS: dict[str, Check] = {
    "round-trip": adapters.adapter_round_trip,
    "merge": adapters.adapter_merge,
    "rescale": adapters.adapter_rescale,
    "combine": adapters.adapter_combine,
}
CHECKS: dict[str, Check] = {
    "labels": labels.labels,
    "raw-data": labels.raw_data,
    "objective": objectives.objective,
    "packing": company.packing,
    "company": company.company,
    "accumulation": splitting.accumulation,
    "last-window": splitting.last_window,
    "ranks": ranks.ranks,
    "checkpointing": splitting.checkpointing,
    "optimizer": optimizers.optimizer,
    "resume": repeating.resume,
    "seed": repeating.seed,
    "shuffling": repeating.shuffling,
    **ADAPTER_CHECKS,
}
NOISES: dict[Check, str] = {repeating.resume: "resume noise", repeating.seed: "seed noise"}
NOISES |= dict.fromkeys(ADAPTER_CHECKS.values(), "adapter noise")
STEPPING = ("accumulation", "company", "optimizer", "resume")
SMALL_FORM = ("rows", "model", "collate", "tokenizer", "optimizer", "loop", "batch_size", "accumulation")
MODEL_OPTIONS = (
    "pooling",
    "kind",
    "device",
    "dtype",
    "padding_side",
    "expect_pool",
    "loss",
    "data",
    "fresh",
    "call",
    "revision",
    "subfolder",
)
OTHER_MEDIA = ("pixel_values", "input_values", "input_features", "image", "images", "audio", "video")
# Held at once in float32: copies of every module, and vectors the size of the trainable weights.
COPIES, GRADIENTS = 4, 12


def is_run(value: Any) -> bool:
    """Whether a value is a trainer, or a dict in the small form."""
    return comes_from(value, "transformers", "Trainer") or isinstance(value, dict)


@contextlib.contextmanager
def loading(options: Options) -> Iterator[None]:
    """The context in which the user's file or function first runs, before it is known to build a run."""
    with quiet_trainers(), small_checkpoints() if options.shrink else contextlib.nullcontext():
        yield


def _check_small_form(name: str, parts: dict[Any, Any]) -> None:
    if unknown := [key for key in parts if key not in SMALL_FORM]:
        raise UsageError(f"{name}: a run has no part {unknown[0]!r}: its parts are {', '.join(SMALL_FORM)}")
    kinds: dict[str, tuple[str, Callable[[Any], bool]]] = {
        "rows": (
            "a list or a data set",
            lambda v: hasattr(v, "__getitem__") and not isinstance(v, str | dict),
        ),
        "model": ("a module", lambda v: v is None or isinstance(v, nn.Module)),
        "optimizer": ("an optimizer", lambda v: v is None or hasattr(v, "param_groups")),
        "collate": ("a function of a list of rows", lambda v: v is None or callable(v)),
        "loop": ("fn(model, optimizer, loader, accumulation)", lambda v: v is None or callable(v)),
        "batch_size": ("a whole number above 0", lambda v: v is None or (isinstance(v, int) and v > 0)),
        "accumulation": ("a whole number above 0", lambda v: v is None or (isinstance(v, int) and v > 0)),
    }
    for key, (expected, is_right) in kinds.items():
        if not is_right(parts.get(key)):
            raise UsageError(f"{name}: {key} must be {expected}, not {parts.get(key)!r:.60}")


def _refuse_unfit(name: str, setup: Setup) -> None:
    if setup.data is None:
        raise UsageError(f"{name}: the trainer has no train_dataset")
    if setup.trainer is not None and (setup.trainer.state.global_step or setup.trainer.is_in_train):
        raise UsageError(f"{name}: this trainer has already trained: audit it just before train()")
    if setup.setting("world_size", 1) > 1:
        raise UsageError(f"{name}: audit in one process, without torchrun or accelerate launch")
    try:
        rows = first_part(setup.pool)
        first = rows[0] if len(rows) else None
    except Exception as error:
        raise UsageError(f"{name}: the rows cannot be read ({one_line(error)})") from None
    if first is None:
        raise UsageError(f"{name}: there are no rows to train on")
    if isinstance(first, Mapping) and (key := next((k for k in OTHER_MEDIA if k in first), None)):
        raise UsageError(f"{name}: the rows hold {key}, and only training on text is audited")


def _too_large(setup: Setup) -> str | None:
    """Why copies of the run's modules would not fit in the memory that is free, if they would not."""
    modules = modules_of(setup.run).values()
    weights = {id(p): p for module in modules for p in module.parameters()}
    for whole, kept in [pair for module in modules for pair in later_layers(module)] if setup.shrink else []:
        for p in whole[len(kept) :].parameters() if isinstance(whole, nn.ModuleList) else ():
            weights.pop(id(p), None)
    need = sum(4 * p.numel() * (COPIES + GRADIENTS * p.requires_grad) for p in weights.values())
    free = psutil.virtual_memory().available
    if devices := {p.device for p in weights.values() if p.is_cuda}:
        free = min(free, sum(torch.cuda.mem_get_info(device)[0] for device in devices))
    if need <= free:
        return None
    advice = "" if setup.shrink else ": --shrink makes the same run on a small model of its architecture"
    return f"copies of the model need about {need / 2**30:.1f} GiB, and {free / 2**30:.1f} are free{advice}"


def _entry(target: Target, setup: Setup, check: Check, found: Difference) -> Entry:
    noise = max(setup.memo.get(NOISES.get(check, "noise")) or 0.0, torch.finfo(torch.float32).eps) * bool(
        found.tolerance
    )
    measure = Measure(
        dtype="float32", error=float(found.error), noise=noise, tolerance=float(found.tolerance)
    )
    severity = Severity.FAILURE if found.fails else Severity.WARNING
    return Entry(
        found.fault,
        found.message,
        found.example,
        measure,
        script(target, check, found, setup.shrink),
        severity,
    )


def result_of(target: Target, setup: Setup, check: Check) -> Result:
    """Run one check. An error in the audited code is a reason to skip it, never a finding or a pass."""
    try:
        with contained():
            verdict = check(setup)
    except NotRun as reason:
        return Result(skipped=str(reason), applies=not isinstance(reason, DoesNotApply))
    except (Exception, SystemExit) as error:
        if os.environ.get("HEADCHECK_DEBUG"):
            raise
        return Result(skipped=f"a copy of the run raised {one_line(error)}")
    if isinstance(verdict, str):
        return Result(detail=verdict)
    return Result([_entry(target, setup, check, found) for found in verdict])


def setup_of(target: Target, shrink: bool) -> Setup:
    """The target as the checks see it. A file is run again for each rebuild, so that nothing is shared."""
    make = target.factory
    if target.path and target.attribute:
        make = functools.partial(run_in_file, target.path, target.attribute, target.source)
    setup = Setup(target.value, make, shrink)
    setup.no_copy = _too_large(setup)
    return setup


def _about(name: str, setup: Setup) -> About:
    weight = next(setup.model.parameters(), None) if setup.model is not None else None
    model = head_model(setup.model) or setup.model
    parts = [
        type(part).__name__
        for part in (setup.trainer, model if model is not None else setup.collator)
        if part is not None
    ]
    dtype, device = (weight.dtype, weight.device) if weight is not None else ("no weights", "cpu")
    tokenizer = None if setup.tokenizer is None else type(setup.tokenizer).__name__
    return About(
        name,
        " with ".join(parts) or "rows",
        "training-run",
        str(dtype).removeprefix("torch."),
        str(device),
        tokenizer,
    )


def _refuse_hollow_pass(name: str, results: dict[str, Result]) -> None:
    """A run of which no step could be made has not passed, however good its batches look."""
    stepping = [results[check] for check in STEPPING if results[check].applies]
    hollow = stepping and all(result.skipped for result in stepping)
    if hollow and not any(
        entry.severity is Severity.FAILURE for r in results.values() for entry in r.entries
    ):
        raise UsageError(f"{name}: no step of this run could be checked: {stepping[0].skipped}")


def audit_run(target: Target, tokenizer: Any, options: Options) -> Audit:
    """Check the invariants of a training run on a few of its rows, and leave it as it was."""
    if given := [name for name in MODEL_OPTIONS if getattr(options, name)] + ["tokenizer"] * (
        tokenizer is not None
    ):
        raise UsageError(
            f"{target.name}: --{given[0].replace('_', '-')} is for a model, and this is a training run"
        )
    if isinstance(target.value, dict):
        _check_small_form(target.name, target.value)
    setup = setup_of(target, options.shrink)
    _refuse_unfit(target.name, setup)
    options.progress.stage("Checking the run", len(CHECKS))
    results = {}
    for name, check in CHECKS.items():
        results[name] = (
            result_of(target, setup, check)
            if options.wants(name)
            else Result(skipped=LEFT_OUT, applies=False)
        )
        options.progress.step()
    if not options.only:
        _refuse_hollow_pass(target.name, results)
    notes = [
        "The model is a shrunken one of the same architecture, so the sizes of errors are not yours."
    ] * setup.shrink
    if setup.generates:
        notes.append("Completions and the values of reward functions were repeatable stand-ins.")
    unchecked = ["Callbacks, evaluation, mixed precision and the model's own head: audit the model for that."]
    parameters = Parameters() if setup.model is None else Parameters.of(setup.model)
    return Audit(_about(target.name, setup), parameters, results, notes=notes, unchecked=unchecked)


def add_adapter_checks(target: Target, audit: Audit, options: Options) -> None:
    """Add to the audit of a bare PeftModel what the audit of a run would check of its adapter."""
    model = target.value[0] if isinstance(target.value, tuple) else target.value
    if not comes_from(model, "peft", "PeftModel"):
        return
    setup = setup_of(target, shrink=False)
    # Only the factory gives the base of an adapter that, like PiSSA, changes it.
    changes_base = getattr(model.active_peft_config, "init_lora_weights", True) not in adapters.PLAIN_STARTS
    for name, check in ADAPTER_CHECKS.items():
        own = audit.results.get(name)
        if not options.wants(name):
            audit.results.setdefault(name, Result(skipped=LEFT_OUT, applies=False))
        elif own is None or (name == "round-trip" and changes_base):
            audit.results[name] = result_of(target, setup, check)
        elif name == "merge" and not own.entries and (more := result_of(target, setup, check)).entries:
            audit.results[name] = more
