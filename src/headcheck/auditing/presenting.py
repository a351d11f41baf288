"""The report of an audit, as a person reads it and as a CI service lists it."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headcheck.support.files import write_atomic
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import (
    Block,
    Case,
    Code,
    Folded,
    Gap,
    Heading,
    Paragraph,
    Span,
    Style,
    Table,
)

Json = dict[str, Any]
MAX_VALUE = 240  # characters of a counterexample's value
MAX_CODE = 3000  # characters of code to paste, which is shown in place of the counterexample
MAX_SCRIPT = 30_000  # characters; GitHub drops a summary of more than 1 MiB
# A check's status, by the first of the report's lists in which it has an entry.
STATUSES = {"findings": "failed", "warnings": "warning", "waived": "waived"}
_STYLES: dict[str, Style] = {
    "failed": "bad",
    "warning": "warn",
    "waived": "warn",
    "passed": "good",
    "skipped": "faint",
}


def _number(value: float | str, digits: int = 3) -> str:
    return value if isinstance(value, str) else f"{value:.{digits}g}"


def _size(count: int) -> str:
    unit = min(3, max(0, (count.bit_length() - 1) // 10))
    return f"{count / 1024**unit:.1f} {('B', 'KiB', 'MiB', 'GiB')[unit]}" if unit else f"{count} B"


def _error(measure: Json) -> str:
    error, noise, dtype = measure["error"], measure["noise"], measure["dtype"]
    if measure["should_differ"]:
        beside = f", and {dtype} noise is {_number(noise)}" if noise else ""
        return f"the outputs differ by {_number(error)}{beside}"
    if not noise or isinstance(error, str):
        return _number(error)
    times = f"{error / noise:,.0f}" if error >= 10 * noise else f"{error / noise:.1f}"
    return f"{_number(error)}, which is {times} times the {dtype} noise of {_number(noise)}"


def _code(entry: Json) -> str:
    code: str = entry.get("code", "")
    return code if len(code) <= MAX_CODE else ""


def _details(entry: Json) -> list[tuple[str, str]]:
    """A finding's input, error, cause and fix, as labelled lines."""
    lines, measure = [], entry["measure"]
    for name, value in entry["counterexample"].items():
        text = json.dumps(value, ensure_ascii=False)
        if not _code(entry) and (not name.endswith("token_type_ids") or "1" in text):
            lines.append((name, text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]} ..."))
    if measure["raised"]:
        lines.append(("raised", measure["raised"]))
    else:
        if "got" in measure:
            got, expected = (", ".join(_number(v, 6) for v in measure[key]) for key in ("got", "expected"))
            lines += [("got", got), ("and" if measure["should_differ"] else "expected", expected)]
        if measure["noise"] or measure["should_differ"] or measure["tolerance"]:
            errors = [_error(one) for one in (measure, entry["measure_in_own_dtype"]) if one]
            lines.append(("error", "; ".join(errors)))
    lines += [("likely cause", entry["cause"]), ("usual fix", entry["fix"])]
    return lines + ([("waived", entry["reason"])] if "reason" in entry else [])


def _labelled(lines: list[tuple[str, str]]) -> Table:
    return Table(["", ""], [(Span(label, "faint"), text) for label, text in lines])


def _script_name(entry: Json) -> str:
    return f"repro_{entry['check']}_{entry['fault']}.py".replace("-", "_")


class AuditReport(Report):
    """An audit's JSON report, by key or attribute. It is true if the audit passed, and prints as text."""

    quotes_programs = True
    _scripts: Path | None = None  # the folder that `write_scripts` filled

    def __repr__(self) -> str:
        return f"<audit of {self['model']['name']}: {self['verdict']}>"

    def title(self) -> str:
        return f"Audit of {self['model']['name']}"

    def write_scripts(self, folder: str | os.PathLike[str]) -> None:
        """Write each finding's reproduction script into a folder. The text then names those files."""
        for _, entry in reversed(self._entries()):
            write_atomic(Path(folder, _script_name(entry)), entry["script"])
        self._scripts = Path(folder)

    def _entries(self) -> list[tuple[str, Json]]:
        return [(status, entry) for key, status in STATUSES.items() for entry in self[key]]

    def _overview(self) -> Iterator[tuple[str, str]]:
        model, padding, counts = self["model"], self["padding"], self["parameters"]
        yield "audit of", model["name"]
        yield "model", "{kind} ({class}), {dtype} on {device}".format_map(model)
        yield from (("called as", call) for call in model.get("calls", []))
        if len(outputs := model.get("outputs", [])) > 1:
            yield "outputs", ", ".join(outputs)
        if {padding["right"], padding["left"]} != {"unknown"}:
            sides = {"right": "on the right", "left": "on the left", "both": "on either"}
            where = sides.get(padding["side"], "anywhere")
            yield "padding", "right {right}, left {left}; it is padded {where}".format(**padding, where=where)
        if counts["total"]:
            line = "{total:,} in all, {trainable:,} trainable, {frozen:,} frozen"
            yield "parameters", line.format_map(counts)
            sizes = (_size(counts[key]) for key in ("bytes", "gradient_bytes", "optimizer_bytes"))
            yield "memory", "{} of weights; training adds {} of gradients and {} for AdamW".format(*sizes)
        yield from (("note", note) for note in self["notes"])

    def _tally(self) -> str:
        counts = Counter(check["status"] for check in self["checks"])
        return ", ".join(f"{counts[s]} {s.replace('warning', 'warned')}" for s in _STYLES if counts[s])

    def _finding(self, status: str, entry: Json) -> Iterator[Block]:
        yield Gap()
        yield Heading(f"{status.upper()} {entry['check']}: {entry['fault']}", _STYLES[status])
        yield Paragraph(entry["message"])
        if _code(entry):
            yield Code(_code(entry), "python")
        where = [("script", str(self._scripts / _script_name(entry)))] if self._scripts else []
        yield _labelled(_details(entry) + where)
        if len(entry["script"]) <= MAX_SCRIPT:
            yield Folded("Reproduction script", [Code(entry["script"], "python")])

    def blocks(self) -> Iterator[Block]:
        yield _labelled(list(self._overview()))
        yield Gap()
        made = [c for c in self["checks"] if c["status"] != "skipped" or c["required"]]
        remarked = {entry["check"] for entry in self.get("remarks", [])}
        rows = []
        for name, status, detail in ((c["check"], c["status"], c["detail"]) for c in made):
            if status == "passed" and name in remarked:
                rows.append((name, Span("remark", "warn"), detail.removeprefix("with a remark: ")))
            else:
                rows.append((name, Span(status, _STYLES[status]), detail))
        yield Table(["Check", "Status", "Detail"], rows)
        if foreign := [c["check"] for c in self["skipped"] if not c["applies"] and not c["required"]]:
            yield Paragraph(Span(f"Not applicable: {', '.join(foreign)}.", "faint"))
        told = set()
        for status, entry in self._entries():
            if (key := (entry["fault"], entry.get("reason"))) not in told:  # two checks may find one fault
                told.add(key)
                yield from self._finding(status, entry)
        if unchecked := self.get("unchecked"):
            yield Gap()
            yield Heading("Not checked")
            yield from (Paragraph(sentence, 2) for sentence in unchecked)
        yield Gap()
        if told and not self._scripts:
            yield Paragraph(Span("--scripts DIR writes a script that reproduces each finding.", "faint"))
        yield Paragraph(Span(f"{self['verdict']} ({self._tally()})", "good" if self else "bad"))

    def _case(self, check: Json) -> Case:
        model, name = self["model"]["name"], check["check"]
        suite, where = f"audit {model}", {"classname": model}
        own = [(status, entry) for status, entry in self._entries() if entry["check"] == name]
        body = "\n".join(
            f"{label}: {text}"
            for status, entry in own
            for label, text in [(status, f"{entry['fault']}: {entry['message']}"), *_details(entry)]
        )
        if check["status"] == "failed":
            first = own[0][1]
            body = f"{body}\n\n{first['script']}"
            return Case(suite, name, "failure", first["message"], body, where, first["fault"])
        if check["status"] == "skipped" and check["required"]:
            return Case(suite, name, "failure", f"required, but skipped: {check['detail']}", "", where)
        if check["status"] in ("skipped", "waived"):
            message = f"waived: {own[0][1]['reason']}" if own else check["detail"]
            return Case(suite, name, "skipped", message, body, where)
        return Case(suite, name, "passed", "", body or check["detail"], where)

    def cases(self) -> list[Case]:
        cases = [self._case(check) for check in self["checks"]]
        if not self and all(case.status != "failure" for case in cases):
            cases.append(Case(cases[0].suite, "verdict", "failure", self["verdict"], "", cases[0].attributes))
        return cases
