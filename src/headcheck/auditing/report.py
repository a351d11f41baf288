"""Run an audit, apply its waivers and required checks, and build the JSON report."""

import math
import time
from collections.abc import Container, Iterable
from typing import Any

from torch import nn

from headcheck import __version__
from headcheck.auditing.check import Check, Finding, Result, Skip, Subject, checks_of, run_check
from headcheck.auditing.comparison import Comparison, shown_input
from headcheck.auditing.options import AuditOptions, Waiver
from headcheck.auditing.presenting import STATUSES, AuditReport
from headcheck.auditing.script import script
from headcheck.auditing.subjects.functions import Function
from headcheck.auditing.subjects.learning import trained_model
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.refusals import refuse_unstepped
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.targets import opened
from headcheck.support.errors import UsageError
from headcheck.support.progress import Progress

LEFT_OUT = "left out by --only"


def _plain(value: Any) -> Any:
    """The value as JSON can hold it: NaN and infinity become text, and keys with no value go."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None or key == "raised"}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _measure(found: Comparison) -> Any:
    """The comparison, with a few of its values around the largest error."""
    names = ("dtype", "error", "noise", "raised", "tolerance", "should_differ")
    measure = {name: getattr(found, name) for name in names}
    if found.got is not None and not isinstance(found.got, list):
        measure["got"], measure["expected"] = found.near_error()
    return _plain(measure)


def _entry(subject: Subject, declared: Check, finding: Finding) -> dict[str, Any]:
    return {
        "check": declared.name,
        "fault": finding.fault.name,
        "message": finding.message,
        "cause": finding.fault.cause,
        "fix": finding.fault.fix,
        "counterexample": _plain(finding.example or shown_input(finding.comparison)),
        "measure": _measure(finding.comparison),
        "measure_in_own_dtype": finding.in_own_dtype and _measure(finding.in_own_dtype),
        "script": script(subject, declared, finding),
        "code": subject.to_paste(finding.comparison) if isinstance(subject, Function) else "",
    }


def _list_for(finding: Finding, name: str, options: AuditOptions) -> str:
    if finding.fails or name in options.require:
        return "findings"
    return "remarks" if finding.usual and name not in options.only else "warnings"


def _unchecked(results: dict[str, Result], options: AuditOptions) -> list[str]:
    """A sentence for each reason why checks that apply were not made, and for what the others left out."""
    by_reason: dict[str, list[str]] = {}
    for name, result in sorted(results.items(), key=lambda item: item[1].skipped == LEFT_OUT):
        if result.skipped and (result.applies or name in options.only):
            by_reason.setdefault(result.skipped, []).append(name)
    sentences = [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]
    return sentences + [sentence for result in results.values() for sentence in result.unchecked]


def _problems(lists: dict[str, list[dict[str, Any]]], decisive: Iterable[str]) -> list[str]:
    """Why the audit fails; nothing if it passes. One of the `decisive` checks must have run."""
    problems = []
    if faults := dict.fromkeys(entry["fault"] for entry in lists["findings"]):
        problems.append(", ".join(faults))
    if unmet := [entry["check"] for entry in lists["skipped"] if entry["required"]]:
        problems.append(f"required, but skipped: {', '.join(unmet)}")
    if not problems and set(decisive) <= {entry["check"] for entry in lists["skipped"]}:
        problems.append("nothing could be checked")
    return problems


def _parameters(model: nn.Module | None) -> dict[str, int]:
    """Counts, and the memory that training takes: AdamW keeps two tensors like each trainable one."""
    every = [] if model is None else list(model.parameters())
    training = [p for p in every if p.requires_grad]
    total, trainable = (sum(p.numel() for p in some) for some in (every, training))
    size, gradients = (sum(p.nbytes for p in some) for some in (every, training))
    counts = {"total": total, "trainable": trainable, "frozen": total - trainable}
    return counts | {"bytes": size, "gradient_bytes": gradients, "optimizer_bytes": 2 * gradients}


def _asked_for(
    checks: dict[str, Check], ran: dict[str, Result], options: AuditOptions, notes: list[str]
) -> dict[str, Result]:
    """The result to report of each check. One that ran only for another's sake gets a note of any fault."""
    results = {}
    for name, declared in checks.items():
        results[name] = ran[name] if declared.first or options.wants(name) else Result(skipped=LEFT_OUT)
        faults = [finding.fault.name for finding in ran.get(name, Result()).findings if finding.fails]
        if faults and results[name].skipped:
            notes.insert(0, f"{name} ran because another check needs it, and found {faults[0]}.")
    foreign = Result(skipped="it is no check of what was audited", applies=False)
    return results | {name: foreign for name in (*options.only, *options.require) if name not in results}


def _document(
    subjects: list[Subject], ran: dict[str, Result], options: AuditOptions, waivers: list[Waiver]
) -> Any:
    """The JSON report, as `schemas/audit.json` describes it, but for its time. A run's model follows it."""
    subject, owners, checks = subjects[0], dict[str, Subject](), dict[str, Check]()
    for one in subjects:
        for name, declared in checks_of(type(one), one.target).items():
            owners.setdefault(name, one)
            checks.setdefault(name, declared)
    lists: dict[str, list[Any]] = {name: [] for name in (*STATUSES, "remarks", "skipped", "checks")}
    results = _asked_for(checks, ran, options, subject.notes)
    made = {name for name, result in results.items() if not result.skipped}
    unused = dict.fromkeys(w for w in waivers if w.check is None or w.check in made)
    for name, result in results.items():
        required, places = name in options.require, set()
        for finding in result.findings:
            entry, place = _entry(owners[name], checks[name], finding), _list_for(finding, name, options)
            if waiver := next((w for w in waivers if w.covers(name, finding.fault.name)), None):
                entry["reason"], place = waiver.reason, "waived"
                unused.pop(waiver, None)
            lists[place].append(entry)
            places.add(place)
        status = next((status for place, status in STATUSES.items() if place in places), "passed")
        detail = ", ".join(dict.fromkeys(finding.fault.name for finding in result.findings)) or result.detail
        if result.skipped:
            status, detail = "skipped", result.skipped
            entry = {"check": name, "reason": detail, "required": required, "applies": result.applies}
            lists["skipped"].append(entry)
        elif places == {"remarks"}:
            detail = f"with a remark: {detail}. {result.findings[0].message}"
        lists["checks"].append({"check": name, "status": status, "detail": detail, "required": required})

    problems = _problems(lists, options.only or [name for name in checks if not checks[name].first])
    facts = {key: value for result in ran.values() for key, value in result.facts.items()}
    about: dict[str, Any] = {
        "name": subject.name,
        "tokenizer": None,
        "causal": None,
        "pool": facts.get("pool"),
    }
    about |= {"calls": [], "outputs": [], **subjects[-1].describe(), **subject.describe()}
    unchecked = [*_unchecked(results, options), *(sentence for one in subjects for sentence in one.unchecked)]
    sides = {side: facts.get(side, "unknown") for side in ("right", "left")}
    stale = [f"The waiver of {waiver.check or waiver.fault} matched no finding." for waiver in unused]
    return {
        "format": "headcheck.audit",
        "version": 1,
        "headcheck": __version__,
        "passed": not problems,
        "verdict": f"FAILED: {'; '.join(problems)}" if problems else "PASSED",
        "model": about,
        "padding": {"side": getattr(subjects[-1], "side", "right"), **sides},
        "parameters": _parameters(subject.model),
        "data": _plain(facts.get("data")),
        **lists,
        "unchecked": list(dict.fromkeys(unchecked)),
        "notes": [*subject.notes, *stale],
        "seed": options.seed,
    }


def _make_checks(
    subject: Subject, results: dict[str, Result], options: AuditOptions, done: Container[str] = ()
) -> None:
    """Add the results of the checks that are asked for, but for those `done` on another subject."""
    progress, checks = options.progress or Progress(), checks_of(type(subject), subject.target)
    progress.stage("Checking", len(checks))
    for name, declared in checks.items():
        if declared.first or (options.wants(name) and name not in done):
            run_check(subject, name, results, options.seed)
        progress.step()
    subject.finish(results)


def _with_its_model(run: Run, results: dict[str, Result], options: AuditOptions) -> list[Subject]:
    """The run and its model, whose checks are made too."""
    done = checks_of(type(run))
    if run.model is None or not any(options.wants(name) for name in checks_of(Model) if name not in done):
        return [run]
    try:
        model, own = trained_model(run, options)
        _make_checks(model, own, options, done)
    except (Skip, UsageError) as reason:
        run.unchecked.append(f"The model's own checks, such as padding and causality: {reason}")
        return [run]
    results.update(own | results)
    return [run, model]


def run_audit(options: AuditOptions, waivers: list[Waiver]) -> AuditReport:
    """Load the subject, run the checks that are asked for, and report."""
    started = time.monotonic()
    (options.progress or Progress()).stage("Loading the model")
    with opened(options) as subject:
        results: dict[str, Result] = {}
        _make_checks(subject, results, options)
        subjects = _with_its_model(subject, results, options) if isinstance(subject, Run) else [subject]
        if isinstance(subject, Run) and not options.only:
            refuse_unstepped(subject, results)
        document = _document(subjects, results, options, [w for w in waivers if w.is_for(subject.name)])
    return AuditReport(document | {"seconds": round(time.monotonic() - started, 2)})
