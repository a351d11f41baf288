"""From the checks' results to the verdict and the JSON report."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from headcheck import __version__
from headcheck.auditing.faults import FAULTS
from headcheck.auditing.findings import Evidence, Finding
from headcheck.auditing.options import CHECKS
from headcheck.auditing.script import script
from headcheck.auditing.settings import Settings
from headcheck.auditing.subject import Audited, Subject

# These pass on almost anything that runs, so alone they do not make an audit.
PRELIMINARY = ("determinism", "outputs", "pad-id")
MAX_VALUES = 4


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    detail: str = ""
    skipped: str | None = None


class AuditReport(Mapping[str, Any]):
    """The JSON report, by key or attribute. It is true if the audit passed, and prints as text."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __bool__(self) -> bool:
        return bool(self._fields["passed"])

    def __repr__(self) -> str:
        return f"<audit of {self['model']['name']}: {self['verdict']}>"

    def __str__(self) -> str:
        from headcheck.auditing.formats.terminal import as_text

        return as_text(self._fields)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._fields)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None or key == "raised"}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _measure(evidence: Evidence) -> dict[str, Any]:
    found = {
        "dtype": evidence.dtype,
        "error": evidence.error,
        "noise": evidence.noise,
        "raised": evidence.raised,
    }
    found |= {"tolerance": evidence.tolerance, "should_differ": evidence.should_differ}
    if evidence.got is not None and not isinstance(evidence.got, list):
        got, expected = (torch.as_tensor(v).double().flatten() for v in (evidence.got, evidence.expected))
        worst = (
            (got - expected).abs().nan_to_num(math.inf).argmax()
            if got.shape == expected.shape and len(got)
            else 0
        )
        start = int(worst) // MAX_VALUES * MAX_VALUES
        found |= {
            "got": got[start:][:MAX_VALUES].tolist(),
            "expected": expected[start:][:MAX_VALUES].tolist(),
        }
    measured: dict[str, Any] = _plain(found)
    return measured


def _entry(s: Audited, check: str, finding: Finding) -> dict[str, Any]:
    entry = {"check": check, "fault": finding.fault, "message": finding.message}
    entry |= FAULTS[finding.fault]._asdict()
    return entry | {
        "counterexample": _plain(finding.counterexample),
        "measure": _measure(finding.evidence),
        "measure_in_own_dtype": finding.in_own_dtype and _measure(finding.in_own_dtype),
        "script": script(finding, finding.evidence, s.loaded.recipe, s.dtype),
    }


def _about(s: Audited) -> dict[str, Any]:
    tokenizer = s.vocabulary.tokenizer if isinstance(s, Subject) else None
    return {
        "name": s.loaded.name,
        "class": type(s.model).__name__,
        "kind": s.kind,
        "dtype": s.dtype,
        "device": s.meter.call["device"],
        "tokenizer": None if tokenizer is None else type(tokenizer).__name__,
        "causal": s.anatomy.causal if isinstance(s, Subject) and s.anatomy.site else None,
        "pool": s.facts.get("pool"),
    }


def document(s: Audited, results: dict[str, Result], settings: Settings, seconds: float) -> dict[str, Any]:
    lists: dict[str, list[dict[str, Any]]] = {
        name: [] for name in ("findings", "warnings", "waived", "skipped", "checks")
    }
    waivers = [waiver for waiver in settings.waivers if waiver.is_for(s.loaded.name)]
    used, unmet = set(), []
    for check in CHECKS:
        result = results.get(
            check, Result(skipped=f"it does not apply to a {s.kind.replace('-', ' ')} function")
        )
        required, places = check in s.options.require, set()
        for finding in result.findings:
            entry = _entry(s, check, finding)
            waiver = next((waiver for waiver in waivers if waiver.covers(check, finding.fault)), None)
            place = "waived" if waiver else "findings" if finding.fails or required else "warnings"
            lists[place].append(entry | ({"reason": waiver.reason} if waiver else {}))
            places.add(place)
            used.add(waiver)
        ranks = {"findings": "failed", "warnings": "warning", "waived": "waived"}
        status = (
            "skipped"
            if result.skipped
            else next((ranks[place] for place in ranks if place in places), "passed")
        )
        if result.skipped:
            lists["skipped"].append({"check": check, "reason": result.skipped, "required": required})
            unmet += [check] * required
        detail = result.skipped or result.detail or ", ".join(finding.fault for finding in result.findings)
        lists["checks"].append({"check": check, "status": status, "detail": detail, "required": required})

    asked = s.options.only or [check for check in CHECKS if check not in PRELIMINARY]
    checked = any(c["status"] != "skipped" for c in lists["checks"] if c["check"] in asked)
    problems = [", ".join(dict.fromkeys(entry["fault"] for entry in lists["findings"]))] * bool(
        lists["findings"]
    )
    problems += [f"required, but skipped: {', '.join(unmet)}"] * bool(unmet)
    problems += ["nothing could be checked"] * (not checked and not problems)
    notes = list(s.loaded.notes)
    if isinstance(s, Subject) and s.vocabulary.tokenizer is None and not s.takes_texts:
        notes.append(
            f"No tokenizer was found, so inputs are ids, padded on the {s.side} with {s.vocabulary.pad_id}."
        )
    ran = {c["check"] for c in lists["checks"] if c["status"] != "skipped"}
    stale = [w for w in waivers if w not in used and (w.check is None or w.check in ran)]
    notes += [f"The waiver of {waiver.check or waiver.fault} matched no finding." for waiver in stale]
    return {
        "format": "headcheck.audit",
        "version": 1,
        "headcheck": __version__,
        "passed": not problems,
        "verdict": f"FAILED: {'; '.join(problems)}" if problems else "PASSED",
        "model": _about(s),
        "padding": {"side": s.side} | {side: s.facts.get(side, "unknown") for side in ("right", "left")},
        "parameters": s.facts["parameters"],
        "data": _plain(s.facts.get("data")),
        **lists,
        "notes": notes,
        "seed": s.options.seed,
        "seconds": round(seconds, 2),
    }
