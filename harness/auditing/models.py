"""Audit a model or a plain function: load it, and run each check in its turn."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headcheck.auditing import sources, targets
from headcheck.auditing.catalog import MODEL_CHECKS
from headcheck.auditing.checks import (
    basics,
    functions,
    gradients,
    labelled,
    losses,
    padding,
    pooling,
    precision,
    saving,
)
from headcheck.auditing.data import Data
from headcheck.auditing.findings import Finding, ModelError, Outcome, Skip
from headcheck.auditing.guard import no_progress_bars, release_memory, untouched
from headcheck.auditing.meter import HALF
from headcheck.auditing.options import Options
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import cast
from headcheck.auditing.report import LEFT_OUT
from headcheck.auditing.results import About, Audit, Entry, Padding, Parameters, Result, Scores, Severity
from headcheck.auditing.script import script
from headcheck.auditing.signatures import takes_rewards, takes_states
from headcheck.auditing.subject import Audited, Loaded, Subject
from headcheck.support.errors import HarnessError

Checks = dict[str, Callable[[Any], Outcome]]

FIRST: Checks = {"determinism": basics.determinism, "outputs": basics.outputs, "pad-id": basics.pad_id}
# Rounding in half precision would hide small leaks, so these run on the same weights widened to float32.
WIDENED: Checks = {
    "padding": padding.padding,
    "padding-other-side": padding.padding_other_side,
    "batch-company": padding.batch_company,
    "masked-ids": padding.masked_ids,
    "pooling": pooling.pooling,
    "pad-eos": pooling.pad_eos,
    "loss-padding": losses.loss_padding,
    "loss-mean": losses.loss_mean,
}
LAST: Checks = {
    "nan-padding": precision.nan_padding,
    "half-overflow": precision.half_overflow,
    "reward-shape": basics.reward_shape,
    "frozen-head": gradients.frozen_head,
    "gradients": gradients.gradients,
    "sgd-step": gradients.sgd_step,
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
    wanted = {*s.options.only, *s.options.require, *FIRST} if s.options.only else MODEL_CHECKS
    for name, check in checks.items():
        try:
            if name not in wanted:
                raise Skip(LEFT_OUT)
            if (unfit := getattr(s, "unfit", None)) and name not in FIRST:
                raise Skip(unfit)
            if name in HUNGRY and Parameters.of(s.model).bytes > LARGE:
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
            results[name] = Result([], outcome if isinstance(outcome, str) else "")
        s.options.progress.step()


@contextlib.contextmanager
def _widened(s: Subject) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if s.dtype in HALF and not s.unfit and any(True for _ in s.model.parameters()):
            try:
                stack.enter_context(s.meter.computing_in("float32", keep=s.loaded.origin == "memory"))
                s.meter.run(measurements.twice, batch=s.sample)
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
                finding.in_own_dtype = s.meter.measure(seen.measurement, seen.call, **seen.arguments)
    _run(s, LAST, results)


def _subject(loaded: Loaded, options: Options) -> Audited:
    if options.pooling or takes_states(loaded.model):
        return functions.Pooling(loaded, options)
    if takes_rewards(loaded.model) and not any(p.ndim > 1 for p in loaded.model.parameters()):
        return functions.PairLoss(loaded, options)
    return Subject(loaded, options)


def _entry(s: Audited, found: Finding) -> Entry:
    text = script(found, found.evidence, s.loaded.recipe, s.dtype)
    severity = Severity.FAILURE if found.fails else Severity.WARNING
    return Entry(
        found.fault, found.message, found.counterexample, found.evidence, text, severity, found.in_own_dtype
    )


def _audit(s: Audited, results: dict[str, Result]) -> Audit:
    tokenizer = s.vocabulary.tokenizer if isinstance(s, Subject) else None
    about = About(
        s.loaded.name,
        type(s.model).__name__,
        s.kind,
        s.dtype,
        s.meter.call["device"],
        None if tokenizer is None else type(tokenizer).__name__,
        s.anatomy.causal if isinstance(s, Subject) and s.anatomy.site else None,
        s.facts.get("pool"),
    )
    notes = list(s.loaded.notes)
    if isinstance(s, Subject) and tokenizer is None and not s.takes_texts:
        notes.append(
            f"No tokenizer was found, so inputs are ids, padded on the {s.side} with {s.vocabulary.pad_id}."
        )
    other = Result(skipped=f"it does not apply to a {s.kind.replace('-', ' ')} function", applies=False)
    return Audit(
        about,
        Parameters.of(s.model),
        {check: results.get(check, other) for check in MODEL_CHECKS},
        Padding(s.side, *(s.facts.get(side, "unknown") for side in ("right", "left"))),
        Scores(**s.facts["data"]) if "data" in s.facts else None,
        notes,
    )


def audit_model(target: targets.Target, tokenizer: Any, options: Options, data: Data | None) -> Audit:
    """Run the checks that apply. A model that was handed over in memory is left as it was."""
    results: dict[str, Result] = {}
    with contextlib.ExitStack() as stack:
        loaded = sources.load(target, tokenizer, options, data.classes if data else None)
        if options.loss is not None:
            loaded.loss = sources.load(targets.resolve(options.loss), None, Options(pooling=True))
        stack.enter_context(no_progress_bars())
        if loaded.origin == "memory":
            stack.enter_context(untouched(loaded.model))
            if options.dtype or options.device:
                stack.enter_context(
                    cast(loaded.model, options.dtype and getattr(torch, options.dtype), options.device)
                )
        s = _subject(loaded, options)
        s.memo["data"] = data
        options.progress.stage("Checking", len(MODEL_CHECKS))
        if isinstance(s, Subject):
            _audit_model(s, results)
        else:
            _run(s, functions.POOLING if s.kind == "pooling" else {"loss-mean": functions.pair_loss}, results)
        for check, findings in s.found.items():
            results[check].entries = [_entry(s, finding) for finding in findings]
        return _audit(s, results)
