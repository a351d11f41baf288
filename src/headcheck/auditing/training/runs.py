"""Audit a training run: recognise one, run each check on copies of it, and describe what was found."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from headcheck.auditing.options import Options
from headcheck.auditing.report import LEFT_OUT
from headcheck.auditing.results import About, Audit, Entry, Measure, Parameters, Result, Severity
from headcheck.auditing.targets import Target
from headcheck.auditing.training import limits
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
from headcheck.auditing.training.portable.files import run_in_file
from headcheck.auditing.training.portable.results import Difference, DoesNotApply, NotRun, Verdict
from headcheck.auditing.training.portable.setups import Setup, comes_from, first_part, head_model, is_stream
from headcheck.auditing.training.portable.shrinking import small_checkpoints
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
NOT_ASKED = Result(skipped=LEFT_OUT, applies=False)
STEPPING = ("accumulation", "company", "optimizer", "resume")


def is_run(value: Any) -> bool:
    """Whether a value is a trainer, or a dict in the small form."""
    return comes_from(value, "transformers", "Trainer") or isinstance(value, dict)


@contextlib.contextmanager
def loading(options: Options) -> Iterator[None]:
    """The context in which the user's file or function first runs, before it is known to build a run."""
    with quiet_trainers(), small_checkpoints() if options.shrink else contextlib.nullcontext():
        yield


def _entry(target: Target, setup: Setup, check: Check, found: Difference) -> Entry:
    noise = max(setup.memo.get(NOISES.get(check, "noise")) or 0.0, torch.finfo(torch.float32).eps)
    measure = Measure(dtype="float32", error=float(found.error), tolerance=float(found.tolerance))
    measure.noise = noise if found.tolerance else 0.0  # a count has none
    severity = Severity.FAILURE if found.fails else Severity.WARNING
    text = script(target, check, found, setup.shrink)
    return Entry(found.fault, found.message, found.example, measure, text, severity)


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
    setup.no_copy = limits.too_large(setup)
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
    failed = any(entry.severity is Severity.FAILURE for r in results.values() for entry in r.entries)
    if stepping and all(result.skipped for result in stepping) and not failed:
        raise UsageError(f"{name}: no step of this run could be checked: {stepping[0].skipped}")


def audit_run(target: Target, tokenizer: Any, options: Options) -> Audit:
    """Check the invariants of a training run on a few of its rows, and leave it as it was."""
    limits.refuse_model_options(target.name, tokenizer, options)
    if isinstance(target.value, dict):
        limits.refuse_wrong_parts(target.name, target.value)
    setup = setup_of(target, options.shrink)
    limits.refuse_unfit(target.name, setup)
    options.progress.stage("Checking the run", len(CHECKS))
    results = {}
    for name, check in CHECKS.items():
        results[name] = result_of(target, setup, check) if options.wants(name) else NOT_ASKED
        options.progress.step()
    if not options.only:
        _refuse_hollow_pass(target.name, results)
    notes = []
    if setup.shrink:
        notes.append("The model is a shrunken one of its architecture, so the sizes of errors are not yours.")
    if setup.generates:
        notes.append("Completions and the values of reward functions were repeatable stand-ins.")
    unchecked = ["Callbacks, evaluation, mixed precision and the model's own head: audit the model for that."]
    if isinstance(setup.data, Mapping) and len(setup.data) > 1:
        unchecked.append(f"The data sets after the first: {', '.join(map(str, list(setup.data)[1:]))}.")
    if is_stream(first_part(setup.data)):
        unchecked.append("Resuming and shuffling the stream: its first rows were read as a list.")
    if setup.shrink:
        unchecked.append("Whether a head that the checkpoint lacks is seeded: no weights were loaded.")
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
            audit.results.setdefault(name, NOT_ASKED)
        elif own is None or (name == "round-trip" and changes_base):
            audit.results[name] = result_of(target, setup, check)
        elif name == "merge" and not own.entries and (more := result_of(target, setup, check)).entries:
            audit.results[name] = more
