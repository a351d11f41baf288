"""Apply waivers and required checks to an audit's results, and build the JSON report."""

import dataclasses
import math
from typing import Any

import torch

from headcheck import __version__
from headcheck.auditing.catalog import FAULTS, PRELIMINARY
from headcheck.auditing.options import Options
from headcheck.auditing.results import Audit, Entry, Measure, Result, Severity
from headcheck.auditing.settings import Settings
from headcheck.auditing.view import AuditReport

__all__ = ["AuditReport", "document"]

MAX_VALUES = 4
LEFT_OUT = "left out by --only"
# A check's status, by the first of the report's lists in which it has an entry.
_STATUSES = {"findings": "failed", "warnings": "warning", "waived": "waived"}


def _plain(value: Any) -> Any:
    """The value as JSON can hold it: NaN and infinity become text, and keys with no value go."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None or key == "raised"}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _measure(measure: Measure) -> Any:
    """The measure, with a few of its values around the largest error."""
    names = ("dtype", "error", "noise", "raised", "tolerance", "should_differ")
    found = {name: getattr(measure, name) for name in names}
    if measure.got is not None and not isinstance(measure.got, list):
        got, expected = (torch.as_tensor(v).double().flatten() for v in (measure.got, measure.expected))
        comparable = got.shape == expected.shape and len(got)
        worst = (got - expected).abs().nan_to_num(math.inf).argmax() if comparable else 0
        start = int(worst) // MAX_VALUES * MAX_VALUES
        found |= {
            "got": got[start:][:MAX_VALUES].tolist(),
            "expected": expected[start:][:MAX_VALUES].tolist(),
        }
    return _plain(found)


def _entry(check: str, entry: Entry) -> dict[str, Any]:
    return {
        "check": check,
        "fault": entry.fault,
        "message": entry.message,
        **FAULTS[entry.fault]._asdict(),
        "counterexample": _plain(entry.counterexample),
        "measure": _measure(entry.measure),
        "measure_in_own_dtype": entry.in_own_dtype and _measure(entry.in_own_dtype),
        "script": entry.script,
    }


def _severity(entry: Entry, check: str, options: Options) -> Severity:
    if check in options.require:
        return Severity.FAILURE
    return Severity.WARNING if entry.severity is Severity.REMARK and check in options.only else entry.severity


def _unchecked(results: dict[str, Result]) -> list[str]:
    """A sentence for each reason why checks that apply were not made."""
    by_reason: dict[str, list[str]] = {}
    for check, result in results.items():
        if result.skipped and result.applies:
            by_reason.setdefault(result.skipped, []).append(check)
    return [f"{', '.join(checks)}: {reason}" for reason, checks in by_reason.items()]


def _problems(lists: dict[str, list[dict[str, Any]]], options: Options) -> list[str]:
    """Why the audit fails; nothing if it passes."""
    problems = []
    if faults := dict.fromkeys(entry["fault"] for entry in lists["findings"]):
        problems.append(", ".join(faults))
    if unmet := [entry["check"] for entry in lists["skipped"] if entry["required"]]:
        problems.append(f"required, but skipped: {', '.join(unmet)}")
    ran = {check["check"] for check in lists["checks"] if check["status"] != "skipped"}
    checked = ran & set(options.only) if options.only else ran - set(PRELIMINARY)
    return problems or ([] if checked else ["nothing could be checked"])


def document(audit: Audit, options: Options, settings: Settings, seconds: float) -> dict[str, Any]:
    """The JSON report, as `schemas/audit.json` describes it."""
    lists: dict[str, list[dict[str, Any]]] = {
        name: [] for name in ("findings", "warnings", "waived", "remarks", "skipped", "checks")
    }
    waivers = [waiver for waiver in settings.waivers if waiver.is_for(audit.model.name)]
    foreign = Result(skipped=f"it does not apply to a {audit.model.kind.replace('-', ' ')}", applies=False)
    asked = (check for check in (*options.only, *options.require) if check not in audit.results)
    results, used = audit.results | dict.fromkeys(asked, foreign), set()
    for check, result in results.items():
        required, places = check in options.require, set()
        for entry in result.entries:
            waiver = next((waiver for waiver in waivers if waiver.covers(check, entry.fault)), None)
            place = "waived" if waiver else _severity(entry, check, options).value
            lists[place].append(_entry(check, entry) | ({"reason": waiver.reason} if waiver else {}))
            places.add(place)
            used.add(waiver)
        status = next((status for place, status in _STATUSES.items() if place in places), "passed")
        detail = result.detail or ", ".join(dict.fromkeys(entry.fault for entry in result.entries))
        if result.skipped:
            status, detail = "skipped", result.skipped
            lists["skipped"].append({"check": check, "reason": result.skipped, "required": required})
        elif places == {"remarks"}:
            detail = f"with a remark: {detail}. {result.entries[0].message}"
        lists["checks"].append({"check": check, "status": status, "detail": detail, "required": required})

    ran = {check for check, result in results.items() if not result.skipped}
    stale = [waiver for waiver in waivers if waiver not in used and waiver.check in (None, *ran)]
    problems = _problems(lists, options)
    model = {name.replace("class_name", "class"): value for name, value in vars(audit.model).items()}
    return {
        "format": "headcheck.audit",
        "version": 1,
        "headcheck": __version__,
        "passed": not problems,
        "verdict": f"FAILED: {'; '.join(problems)}" if problems else "PASSED",
        "model": model | {"calls": list(audit.model.calls), "outputs": list(audit.model.outputs)},
        "padding": {name: str(value) for name, value in vars(audit.padding).items()},
        "parameters": dataclasses.asdict(audit.parameters),
        "data": audit.data and _plain(dataclasses.asdict(audit.data)),
        **lists,
        "unchecked": [*_unchecked(results), *audit.unchecked],
        "notes": [*audit.notes, *(f"The waiver of {w.check or w.fault} matched no finding." for w in stale)],
        "seed": options.seed,
        "seconds": round(seconds, 2),
    }
