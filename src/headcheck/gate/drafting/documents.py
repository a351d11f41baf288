"""The text of a drafted assignment's files."""

import glob
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import tomli_w

from headcheck.course.assignment import Assignment
from headcheck.course.points import function_of
from headcheck.course.subjects import subjects
from headcheck.course.verify import Property
from headcheck.engine.model import Outcome
from headcheck.gate.drafting.choosing import definition_of
from headcheck.gate.finding.plan import Planned

PART_POINTS = 10
SLOWER = 10  # a student's code may take this many times as long as the reference
# Students see the title of a mutant that they kill, so it names the kind of fault and quotes no code.
_FAULTS = {
    "number": "a number is off",
    "operator": "a wrong operator",
    "keyword": "a wrong keyword",
    "name": "a wrong name or truth value",
    "argument": "an argument is lost",
    "assignment": "a wrong assignment",
    "string": "a wrong string",
    "if_expression": "a wrong branch",
    "call": "a call is missing",
    "statement": "a step is missing",
    "raise": "an error is not raised",
    "condition": "a condition is ignored",
    "return": "a wrong result is returned",
    "axis": "a wrong axis",
    "default": "a wrong default",
    "position": "a wrong position",
    "aggregate": "a wrong reduction",
    "difference": "a difference is reversed",
    "epsilon": "a misplaced epsilon",
    "transpose": "a wrong transpose",
    "stack-order": "parts in the wrong order",
    "precision": "a wrong precision",
    "normalisation": "a wrong normalisation",
}


def title_of(mutant: Planned) -> str:
    """A draft title, such as "softmax: a wrong axis"."""
    kind = mutant.candidate.operator.split(".")[1]
    return f"{mutant.candidate.function or mutant.file}: {_FAULTS.get(kind, kind.replace('-', ' '))}"


def _edit(mutant: Planned) -> dict[str, str]:
    """The changed lines, with as many lines around them as make them unique in their file."""
    change, source = mutant.candidate, mutant.source
    start, end = source.rfind("\n", 0, change.start) + 1, f"{source}\n".index("\n", change.end)
    while source.count(source[start:end]) > 1:
        start, end = (
            source.rfind("\n", 0, max(start - 1, 0)) + 1,
            f"{source}\n".index("\n", min(end + 1, len(source))),
        )
    old, new = source[start:end], source[start : change.start] + change.text + source[change.end : end]
    indent = old[: len(old) - len(old.lstrip())]
    if new.startswith(indent) and source.count(old.lstrip()) == 1:
        old, new = old.removeprefix(indent), new.removeprefix(indent)
    return {"old": old, "new": new}


def symptom_of(mutant: Planned, failure: Outcome, sentence: str) -> str:
    """What was seen to differ when a test failed on it. `sentence` is that test's docstring, if any."""
    where, details = definition_of(mutant) or mutant.file, failure.details
    if "refusal" in details:
        seen = f"`{where}` accepts an input that it should refuse."
    elif difference := details.get("seen") or details.get("rounding"):
        seen = f"A test of `{where}` sees {difference}."
    else:
        seen = (
            f"A test of `{where}` fails with {failure.reason.rpartition(' (')[0].partition('; ')[0][:120]}."
        )
    return f"{seen} This no longer holds: {sentence}" if 0 < len(sentence) <= 160 else seen


def mutant_file(mutant: Planned, symptom: str, file: str | None) -> str:
    """A mutant's TOML."""
    words = tomli_w.dumps({"title": title_of(mutant), "function": definition_of(mutant), "symptom": symptom})
    edit = tomli_w.dumps(({"file": file} if file else {}) | _edit(mutant), multiline_strings=True)
    return f"{words}\n[[edits]]\n{edit}"


def _points(assignment: Assignment, on_stubs: list[Property], tests: bool) -> dict[str, Any]:
    """Equal points for each function or class that is tested, and as many again for the `tests`."""
    failing = {(found.file, function_of(found.name)) for found in on_stubs if not found.passed}
    unscored = [
        found.name for found in on_stubs if found.passed and (found.file, function_of(found.name)) in failing
    ]
    about = subjects(assignment)
    repeated = Counter(name for _, name in about)
    parts: dict[str, Any] = {}
    for (file, name), subject in about.items():
        pattern = name if repeated[name] == 1 else f"{file}::{name}"
        if (file, name) in failing:
            part = parts.setdefault(subject or "other", {"points": PART_POINTS, "properties": []})
            part["properties"].append(glob.escape(pattern))
        else:  # the stubs pass it, or pytest does not run it
            unscored.append(pattern)
    total = PART_POINTS * len(parts)
    table = (
        {"tests": total or 100, "implementation": total}
        if tests
        else {"tests": 0, "implementation": total or 100}
    )
    optional = {"unscored": [*map(glob.escape, dict.fromkeys(unscored))], "parts": parts}
    return table | {key: value for key, value in optional.items() if value}


def assignment_file(
    assignment: Assignment, on_stubs: list[Property], mutants: bool, seconds: list[float]
) -> str:
    """`on_stubs` is how the properties fare on the stubs, and `seconds` what each takes on the reference."""
    settings: dict[str, Any] = {"format": 1}
    if assignment.repository:
        settings |= {
            "name": assignment.name,
            "student_files": list(assignment.repository.layout.student_files),
        }
    else:
        settings["module"] = assignment.module
    for key, path in (("reference", assignment.reference_path), ("properties", assignment.properties)):
        settings[key] = Path(os.path.relpath(path.resolve(), assignment.path.parent.resolve())).as_posix()
    if mutants:
        settings["mutants"] = "mutants"
    # A repository's students are given its tests, and are seldom asked for any.
    settings["points"] = _points(assignment, on_stubs, tests=mutants and not assignment.repository)
    needed = {"test_seconds": SLOWER * max(seconds, default=0), "suite_seconds": SLOWER * sum(seconds)}
    if limits := {
        key: math.ceil(value) for key, value in needed.items() if value > getattr(assignment.limits, key)
    }:
        settings["limits"] = limits
    return tomli_w.dumps(settings)
