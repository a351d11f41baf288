"""The text of a drafted assignment's files."""

import glob
import os
from collections import Counter
from pathlib import Path
from typing import Any

import tomli_w

from headcheck.course.assignment import Assignment
from headcheck.course.points import function_of
from headcheck.course.subjects import subjects
from headcheck.course.verify import Property
from headcheck.gate.drafting.choosing import definition_of
from headcheck.gate.finding.plan import Planned

PART_POINTS = 10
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


def mutant_file(mutant: Planned, sentence: str, file: str | None) -> str:
    """A mutant's TOML. `sentence` is the docstring of a test that kills it, if that has one."""
    where = definition_of(mutant) or mutant.file
    symptom = f"This no longer holds: {sentence}" if sentence else f"`{where}` is wrong for some inputs."
    words = tomli_w.dumps({"title": title_of(mutant), "function": definition_of(mutant), "symptom": symptom})
    edit = tomli_w.dumps(({"file": file} if file else {}) | _edit(mutant), multiline_strings=True)
    return f"{words}\n[[edits]]\n{edit}"


def _points(assignment: Assignment, on_stubs: list[Property]) -> dict[str, Any]:
    """Equal points for each function or class that is tested, and as many again for the tests."""
    failing = {(found.file, function_of(found.name)) for found in on_stubs if not found.passed}
    free = [found for found in on_stubs if found.passed]
    unscored = [found.name for found in free]
    unscored += [
        function_of(found.name) for found in free if (found.file, function_of(found.name)) not in failing
    ]
    about = subjects(assignment)
    repeated = Counter(name for _, name in about)
    parts: dict[str, Any] = {}
    for (file, name), subject in about.items():
        if name not in unscored:
            part = parts.setdefault(subject or "other", {"points": PART_POINTS, "properties": []})
            part["properties"].append(glob.escape(name if repeated[name] == 1 else f"{file}::{name}"))
    total = PART_POINTS * len(parts)
    table = {"tests": total or 100, "implementation": total}
    optional = {"unscored": [*map(glob.escape, dict.fromkeys(unscored))], "parts": parts}
    return table | {key: value for key, value in optional.items() if value}


def assignment_file(assignment: Assignment, on_stubs: list[Property], folder: Path) -> str:
    """The assignment.toml for `folder`. `on_stubs` is how the properties fare on the students' stubs."""
    places = {"reference": assignment.reference_path, "properties": assignment.properties}
    paths = {
        key: Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
        for key, path in places.items()
    }
    settings = {"format": 1, "module": assignment.module, **paths, "mutants": "mutants"}
    return tomli_w.dumps(settings | {"points": _points(assignment, on_stubs)})
