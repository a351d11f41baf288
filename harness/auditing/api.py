"""`headcheck.audit`: load, run every check, and report."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headcheck.auditing import sources
from headcheck.auditing.checks import (
    basics,
    functions,
    labelled,
    losses,
    padding,
    precision,
    reading,
    saving,
    training,
)
from headcheck.auditing.data import read_data
from headcheck.auditing.findings import Finding, ModelError, Outcome, Skip
from headcheck.auditing.guard import isolated, no_progress_bars, release_memory, untouched
from headcheck.auditing.meter import HALF
from headcheck.auditing.options import CHECKS, Options
from headcheck.auditing.portable import probes
from headcheck.auditing.portable.calling import cast
from headcheck.auditing.report import AuditReport, Result, document
from headcheck.auditing.settings import read_settings
from headcheck.auditing.signatures import takes_rewards, takes_states
from headcheck.auditing.subject import Audited, Loaded, Subject
from headcheck.support.errors import HarnessError, UsageError

Checks = dict[str, Callable[[Any], Outcome]]

FIRST: Checks = {"determinism": basics.determinism, "outputs": basics.outputs, "pad-id": basics.pad_id}
# Rounding in half precision would hide small leaks, so these run on the same weights widened to float32.
WIDENED: Checks = {
    "padding": padding.padding,
    "padding-other-side": padding.padding_other_side,
    "batch-company": padding.batch_company,
    "masked-ids": padding.masked_ids,
    "pooling": reading.pooling,
    "pad-eos": reading.pad_eos,
    "loss-padding": losses.loss_padding,
    "loss-mean": losses.loss_mean,
}
LAST: Checks = {
    "nan-padding": precision.nan_padding,
    "half-overflow": precision.half_overflow,
    "reward-shape": basics.reward_shape,
    "frozen-head": training.frozen_head,
    "gradients": training.gradients,
    "sgd-step": training.sgd_step,
    "checkpoint": saving.checkpoint,
    "round-trip": saving.round_trip,
    "merge": saving.merge,
    "fresh-head": labelled.fresh_head,
    "preference": labelled.preference,
}


HUNGRY = (
    "half-overflow",
    "gradients",
    "checkpoint",
    "round-trip",
    "merge",
)  # each needs about a second model
LARGE = 2**24  # bytes


def _run(s: Audited, checks: Checks, results: dict[str, Result]) -> None:
    wanted = {*s.options.only, *s.options.require, *FIRST} if s.options.only else CHECKS
    for name, check in checks.items():
        try:
            if name not in wanted:
                raise Skip("left out by --only")
            if (unfit := getattr(s, "unfit", None)) and name not in FIRST:
                raise Skip(unfit)
            if name in HUNGRY and s.facts["parameters"]["bytes"] > LARGE:
                release_memory()
            torch.manual_seed(s.options.seed)
            outcome = check(s)
        except Skip as reason:
            results[name] = Result(skipped=str(reason))
        except ModelError as error:
            if os.environ.get("HEADCHECK_DEBUG"):
                raise
            results[name] = Result(skipped=f"the model raised {error}")
        else:
            s.found[name] = (
                [] if isinstance(outcome, str) else [outcome] if isinstance(outcome, Finding) else outcome
            )
            results[name] = Result(s.found[name], outcome if isinstance(outcome, str) else "")
        s.options.progress.step()


@contextlib.contextmanager
def _widened(s: Subject) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if s.dtype in HALF and not s.unfit and any(True for _ in s.model.parameters()):
            try:
                stack.enter_context(s.meter.computing_in("float32", keep=s.loaded.origin == "memory"))
                s.meter.run(probes.twice, batch=s.sample)
                s.loaded.notes.append(
                    f"Padding, pooling and losses were compared in float32, on the {s.dtype} weights."
                )
            except (ModelError, RuntimeError):  # it fixes its own dtype, or there is no room
                stack.close()
        yield


def _audit_model(s: Subject, results: dict[str, Result]) -> None:
    _run(s, FIRST, results)
    with _widened(s):
        try:
            s.facts["kind"] = s.kind  # finding the head is surer in float32 too
        except ModelError as error:
            raise HarnessError(
                f"{s.loaded.name}: the model raised {error} while its layers were traced"
            ) from error
        _run(s, WIDENED, results)
    for finding in [f for name in WIDENED for f in s.found.get(name, [])]:
        if (seen := finding.evidence).dtype != s.dtype and not seen.raised and not seen.recipe:
            with contextlib.suppress(ModelError):
                finding.in_own_dtype = s.meter.measure(seen.probe, seen.call, **seen.arguments)
    _run(s, LAST, results)


def _subject(loaded: Loaded, options: Options) -> Audited:
    if options.pooling or takes_states(loaded.model):
        return functions.Pooling(loaded, options)
    if takes_rewards(loaded.model) and not any(p.ndim > 1 for p in loaded.model.parameters()):
        return functions.PairLoss(loaded, options)
    return Subject(loaded, options)


def _check_device(device: str | None) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise UsageError(f"--device {device}: not usable here ({ModelError(error)})") from None


def audit(model: Any, tokenizer: Any = None, **keywords: Any) -> AuditReport:
    """Look for the known faults of heads in a model, and leave it exactly as it was.

    `model` is a module, a function, or anything that `headcheck audit` takes. The keywords are the command's
    flags: see `Options`. The report is true if the audit passed, so `assert audit(model, tokenizer)` is a
    test.
    """
    started, options = time.monotonic(), Options(**keywords)
    settings = read_settings(options.config)
    options.require = (*options.require, *settings.require)
    data = None if options.data is None else read_data(options.data, options.seed)
    _check_device(options.device)
    results: dict[str, Result] = {}
    with isolated(), contextlib.ExitStack() as stack:
        options.progress.stage("Loading the model")
        loaded = sources.load(model, tokenizer, options, data.classes if data else None)
        if options.loss is not None:
            loaded.loss = sources.load(options.loss, None, Options(pooling=True))
        stack.enter_context(no_progress_bars())
        if loaded.origin == "memory":
            stack.enter_context(untouched(loaded.model))
            if options.dtype or options.device:
                stack.enter_context(
                    cast(loaded.model, options.dtype and getattr(torch, options.dtype), options.device)
                )
        s = _subject(loaded, options)
        s.memo["data"], s.facts["parameters"] = data, training.counts(s)
        options.progress.stage("Checking", len(CHECKS))
        if isinstance(s, Subject):
            _audit_model(s, results)
        else:
            _run(s, functions.POOLING if s.kind == "pooling" else {"loss-mean": functions.pair_loss}, results)  # type: ignore[dict-item,unused-ignore]
        return AuditReport(document(s, results, settings, time.monotonic() - started))
