"""Audit a model or a plain function: load it, and run each check in its turn."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from headcheck.auditing import sources, targets
from headcheck.auditing.calls.stated import names_in
from headcheck.auditing.catalog import MODEL_CHECKS, PRELIMINARY
from headcheck.auditing.checks import (
    basics,
    causality,
    encoding,
    end_of_text,
    functions,
    gradients,
    labelled,
    losses,
    padding,
    pairs,
    pooling,
    precision,
    saving,
)
from headcheck.auditing.data import Data
from headcheck.auditing.findings import Finding, Inapplicable, ModelError, Outcome, Skip
from headcheck.auditing.guard import release_memory
from headcheck.auditing.kinds import kind_of
from headcheck.auditing.meter import HALF
from headcheck.auditing.options import Options
from headcheck.auditing.portable import measurements
from headcheck.auditing.portable.calling import cast
from headcheck.auditing.report import LEFT_OUT
from headcheck.auditing.results import About, Audit, Entry, Padding, Parameters, Result, Safety, Severity
from headcheck.auditing.script import script
from headcheck.auditing.signatures import takes_rewards, takes_states
from headcheck.auditing.subject import Audited, Loaded, Origin, Subject
from headcheck.support.errors import HarnessError
from headcheck.support.hub import no_progress_bars

Checks = Mapping[str, Callable[[Any], Outcome]]

FIRST: Checks = {"determinism": basics.determinism, "outputs": basics.outputs, "pad-id": basics.pad_id}
# Rounding in half precision would hide small leaks, so these run on the same weights widened to float32.
WIDENED: Checks = {
    "padding": padding.padding,
    "padding-other-side": padding.padding_other_side,
    "batch-company": padding.batch_company,
    "masked-ids": padding.masked_ids,
    "pooling": pooling.pooling,
    "pad-eos": end_of_text.pad_eos,
    "causality": causality.causality,
    "encode": encoding.encode,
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
    "optimizer": gradients.optimizer,
    "checkpoint": saving.checkpoint,
    "round-trip": saving.round_trip,
    "merge": saving.merge,
    "fresh-head": labelled.fresh_head,
    "preference": labelled.preference,
}
# The checks of each output after the main one: before widening, and after.
OTHER_OUTPUTS: tuple[Checks, Checks] = (
    {"determinism": basics.determinism, "outputs": basics.finite},
    {
        "padding": padding.padding,
        "batch-company": padding.batch_company,
        "pooling": pooling.of_other_output,
        "causality": causality.of_other_output,
    },
)
MAX_OUTPUTS = 16
# What a language model hands on to its next call rightly depends on the last position, pad or not.
_CARRIED = re.compile(r"state|cache|hidden|memory|mc_logits|^[\d.]+$")

# The earlier checks whose results a check uses. `--only` runs them too, so that it changes no result.
NEEDS = {
    **dict.fromkeys(("padding-other-side", "batch-company", "masked-ids", "pooling"), ("padding",)),
    **dict.fromkeys(("loss-padding", "nan-padding"), ("padding",)),
    **dict.fromkeys(("pad-eos", "half-overflow"), ("pooling",)),
    **dict.fromkeys(
        ("loss-mean", "frozen-head", "gradients", "optimizer"), ("batch-company", "loss-padding")
    ),
    **dict.fromkeys(("round-trip", "fresh-head", "preference"), ("checkpoint",)),
    "encode": ("batch-company",),
    "sgd-step": ("gradients",),
}
HUNGRY = (
    "half-overflow",
    "gradients",
    "checkpoint",
    "round-trip",
    "merge",
)  # each needs about a second model
LARGE = 2**24  # bytes


def _is_needed(check: str, options: Options) -> bool:
    users = (user for user, needs in NEEDS.items() if check in needs)
    return check in PRELIMINARY or options.wants(check) or any(_is_needed(user, options) for user in users)


@dataclass
class _Run:
    """The checks of one subject, and how each ended."""

    s: Audited
    results: dict[str, Result] = field(default_factory=dict)

    def check(self, checks: Checks, counted: bool = True) -> None:
        s = self.s
        for name, check in checks.items():
            try:
                if not _is_needed(name, s.options):
                    raise Skip(LEFT_OUT)
                if s.unfit and name not in FIRST:
                    raise Skip(s.unfit)
                if name in HUNGRY and Parameters.of(s.model).bytes > LARGE:
                    release_memory()
                torch.manual_seed(s.options.seed)
                outcome = check(s)
            except Skip as reason:
                self.results[name] = Result(skipped=str(reason), applies=not isinstance(reason, Inapplicable))
            except ModelError as error:
                if os.environ.get("HEADCHECK_DEBUG"):
                    raise
                self.results[name] = Result(skipped=f"the model raised {error}")
            else:
                passed = isinstance(outcome, str)
                s.found[name] = (
                    [] if isinstance(outcome, str) else outcome if isinstance(outcome, list) else [outcome]
                )
                self.results[name] = Result(detail=str(outcome) if passed else "")
            if counted:
                s.options.progress.step()


@contextlib.contextmanager
def _widened(s: Subject, others: list[Subject]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if s.dtype in HALF and not s.unfit and any(True for _ in s.model.parameters()):
            for view in [s, *others] if _is_needed("padding", s.options) else []:
                with contextlib.suppress(Skip, ModelError):
                    padding.need_padding(view)
                    padding.in_own_dtype(view)
            try:
                stack.enter_context(s.meter.computing_in("float32", keep=s.loaded.origin is Origin.MEMORY))
                s.meter.run(measurements.twice, batch=s.sample)
                for view in others:
                    stack.enter_context(view.meter.computing_in("float32"))
                s.loaded.notes.append(
                    f"Padding, pooling and losses were compared in float32 too, on the {s.dtype} weights."
                )
            except (ModelError, RuntimeError):  # it fixes its own dtype, or there is no room
                stack.close()
        yield


def _other_outputs(s: Subject) -> list[Subject]:
    _, *names = s.convention.layouts
    layouts = s.convention.layouts
    carried = [n for n in names if s.predicts_tokens and layouts[n].token_axis is None and _CARRIED.search(n)]
    usable = [name for name in names if layouts[name].by_row and name not in carried][: MAX_OUTPUTS - 1]
    if left := [name for name in names if name not in usable]:
        why = f"the audit checks up to {MAX_OUTPUTS} results that have an entry for each row or token"
        s.facts.unchecked.append(f"The output{'s' * (len(left) > 1)} {', '.join(left)}: {why}.")
    return [] if s.unfit else [s.through(name) for name in usable]


def _take_over(run: _Run, other: _Run) -> None:
    """Add what another output's checks found, unless the main output already shows that fault."""
    s, name = run.s, other.s.meter.call["output"]
    for check, result in other.results.items():
        own = {finding.fault for finding in s.found.get(check, [])}
        for finding in other.s.found.get(check, []):
            if not own:
                finding.message = f"Of the output {name}: {finding.message}"
                s.found.setdefault(check, []).append(finding)
                run.results[check] = Result()
        if result.skipped and result.applies and not run.results[check].skipped:
            s.facts.unchecked.append(f"{check}, of the output {name}: {result.skipped}")
    if other.s.padding_leaks:
        s.facts.padding |= other.s.facts.padding


def _check_model(run: _Run, s: Subject) -> list[str]:
    """Run every check, and give the names of the outputs that were checked."""
    run.check(FIRST)
    views = _other_outputs(s)
    others = [_Run(view) for view in views]
    for other in others:
        other.check(OTHER_OUTPUTS[0], counted=False)
    with _widened(s, views):
        try:
            kind = kind_of(s)  # finding the head is surer in float32 too
        except ModelError as error:
            raise HarnessError(
                f"{s.loaded.name}: the model raised {error} while its layers were traced"
            ) from error
        run.check(WIDENED)
        for view, other in zip(views, others, strict=True):
            view.memo[kind_of.__wrapped__] = kind  # type: ignore[attr-defined]
            other.check(OTHER_OUTPUTS[1], counted=False)
    for finding in [f for name in WIDENED for f in s.found.get(name, [])]:
        if (seen := finding.evidence).dtype != s.dtype and not seen.raised and not seen.recipe:
            with contextlib.suppress(ModelError):
                finding.in_own_dtype = s.meter.measure(seen.measurement, seen.call, **seen.arguments)
    run.check(LAST)
    for other in others:
        _take_over(run, other)
    return [view.meter.call["output"] for view in (s, *views)]


def _subject(loaded: Loaded, options: Options, data: Data | None) -> Audited:
    stated = {name for expression in options.call for name in names_in(expression)}
    if options.pooling or (takes_states(loaded.model) and not stated):
        return functions.Pooling(loaded, options)
    weightless = not any(p.ndim > 1 for p in loaded.model.parameters())
    if not stated & {"ids", "texts"} and ("chosen" in stated or (weightless and takes_rewards(loaded.model))):
        return pairs.PairLoss(loaded, options)
    return Subject(loaded, options, data)


def _entry(s: Audited, found: Finding) -> Entry:
    text = script(found, found.evidence, s.loaded.recipe, s.dtype)
    return Entry(
        found.fault,
        found.message,
        found.counterexample,
        found.evidence,
        text,
        found.severity,
        found.in_own_dtype,
    )


def _reported(run: _Run, kind: str) -> dict[str, Result]:
    """Each check's result. One that ran only for another's sake is left out, with a note of any fault."""
    s, results = run.s, {}
    for check in MODEL_CHECKS:
        result = run.results.get(
            check, Result(skipped=f"it does not apply to a {kind.replace('-', ' ')} function", applies=False)
        )
        findings = s.found.get(check, [])
        if check in PRELIMINARY or s.options.wants(check):
            result.entries = [_entry(s, finding) for finding in findings]
        elif check in run.results:
            result = Result(skipped=LEFT_OUT)
            if faults := [finding.fault for finding in findings if finding.severity is Severity.FAILURE]:
                s.loaded.notes.append(f"{check} ran because another check needs it, and found {faults[0]}.")
        results[check] = result
    return results


def _about(s: Audited, outputs: list[str]) -> About:
    call = s.meter.call
    calls = tuple(dict.fromkeys(call[key] for key in ("forward", "loss") if key in call))
    if not isinstance(s, Subject):
        kind = "pooling" if isinstance(s, functions.Pooling) else "pairwise-loss"
        return About(
            s.loaded.name,
            type(s.model).__name__,
            kind,
            s.dtype,
            call["device"],
            pool=s.facts.pool,
            calls=calls,
        )
    words = s.vocabulary
    s.loaded.notes += [s.convention.note] * bool(s.convention.note)
    if words.tokenizer is None and not s.takes_texts:
        s.loaded.notes.append(
            f"No tokenizer was found, so inputs are ids, padded on the {s.side} with {words.pad_id}."
        )
    tokenizer = None if words.tokenizer is None else type(words.tokenizer).__name__
    causal = s.anatomy.causal if s.anatomy.site else None
    return About(
        s.loaded.name,
        type(s.model).__name__,
        kind_of(s),
        s.dtype,
        call["device"],
        tokenizer,
        causal,
        s.facts.pool,
        calls,
        tuple(outputs),
    )


def audit_model(target: targets.Target, tokenizer: Any, options: Options, data: Data | None) -> Audit:
    """Run the checks that apply."""
    with contextlib.ExitStack() as stack:
        loaded = sources.load(target, tokenizer, options, data.classes if data else None)
        if options.loss is not None:
            loaded.loss = sources.load(targets.resolve(options.loss), None, Options(pooling=True))
        stack.enter_context(no_progress_bars())
        if loaded.origin is Origin.MEMORY and (options.dtype or options.device):
            dtype = options.dtype and getattr(torch, options.dtype)
            stack.enter_context(cast(loaded.model, dtype, options.device))
        run, outputs = _Run(s := _subject(loaded, options, data)), []
        options.progress.stage("Checking", len(MODEL_CHECKS))
        if isinstance(s, Subject):
            outputs = _check_model(run, s)
        else:
            run.check(
                functions.POOLING if isinstance(s, functions.Pooling) else {"loss-mean": pairs.pair_loss}
            )
        about = _about(s, outputs)
        sides = Padding(s.side, *(s.facts.padding.get(side, Safety.UNKNOWN) for side in ("right", "left")))
        results, unchecked = _reported(run, about.kind), list(dict.fromkeys(s.facts.unchecked))
        return Audit(about, Parameters.of(s.model), results, sides, s.facts.scores, loaded.notes, unchecked)
