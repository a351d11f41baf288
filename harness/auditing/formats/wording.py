"""The sentences that every format shares."""

import json
from collections import Counter
from typing import Any

Report = dict[str, Any]
Entry = dict[str, Any]
MAX_VALUE = 240


def _number(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.3g}"


def _size(count: int) -> str:
    unit = min(3, max(0, (count.bit_length() - 1) // 10))
    return f"{count / 1024**unit:.1f} {('B', 'KiB', 'MiB', 'GiB')[unit]}" if unit else f"{count} B"


def overview(report: Report) -> list[tuple[str, str]]:
    model, padding, counts = report["model"], report["padding"], report["parameters"]
    lines = [("model", f"{model['kind']} ({model['class']}), {model['dtype']} on {model['device']}")]
    if {padding["right"], padding["left"]} != {"unknown"}:
        lines.append(
            (
                "padding",
                f"right {padding['right']}, left {padding['left']}; it is padded on the {padding['side']}",
            )
        )
    if counts["total"]:
        lines.append(
            ("parameters", "{total:,} in all, {trainable:,} trainable, {frozen:,} frozen".format(**counts))
        )
        sizes = (_size(counts[key]) for key in ("bytes", "gradient_bytes", "optimizer_bytes"))
        lines.append(
            ("memory", "{} of weights; training adds {} of gradients and {} for AdamW".format(*sizes))
        )
    return lines


def tally(report: Report) -> str:
    counts = Counter(check["status"] for check in report["checks"])
    words = {
        "failed": "failed",
        "warning": "warned",
        "waived": "waived",
        "passed": "passed",
        "skipped": "skipped",
    }
    return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])


def _error(measure: dict[str, Any]) -> str:
    error, noise, dtype = measure["error"], measure["noise"], measure["dtype"]
    if measure["should_differ"]:
        return f"the outputs differ by {_number(error)}" + (
            f", and {dtype} noise is {_number(noise)}" if noise else ""
        )
    if not noise or isinstance(error, str):
        return _number(error)
    times = f"{error / noise:,.0f}" if error >= 10 * noise else f"{error / noise:.1f}"
    return f"{_number(error)}, which is {times} times the {dtype} noise of {_number(noise)}"


def details(entry: Entry) -> list[tuple[str, str]]:
    """A finding's input, error, cause and fix, as labelled lines."""
    lines, measure = [], entry["measure"]
    for name, value in entry["counterexample"].items():
        text = json.dumps(value, ensure_ascii=False)
        if not name.endswith("token_type_ids") or "1" in text:
            lines.append((name, text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]} ..."))
    if measure["raised"]:
        lines.append(("raised", measure["raised"]))
    elif "got" in measure:
        for label, key in (("got", "got"), ("and" if measure["should_differ"] else "expected", "expected")):
            lines.append((label, ", ".join(v if isinstance(v, str) else f"{v:.6g}" for v in measure[key])))
        if measure["noise"] or measure["should_differ"] or measure["tolerance"]:
            lines.append(
                ("error", "; ".join(_error(m) for m in (measure, entry["measure_in_own_dtype"]) if m))
            )
    lines += [("likely cause", entry["cause"]), ("usual fix", entry["fix"])]
    return lines + ([("waived", entry["reason"])] if "reason" in entry else [])


def script_name(entry: Entry) -> str:
    return f"repro_{entry['check']}_{entry['fault']}.py".replace("-", "_")


def entries(report: Report) -> list[tuple[str, Entry]]:
    groups = {"findings": "failed", "warnings": "warning", "waived": "waived"}
    return [(status, entry) for key, status in groups.items() for entry in report[key]]
