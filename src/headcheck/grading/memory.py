"""What a grades folder remembers: that it is ours, which assignment it holds, and the last run's options."""

import contextlib
import csv
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headcheck.course.assignment import Assignment
from headcheck.course.assignment_file import built_in, built_in_name
from headcheck.grading.store import MARK, Store
from headcheck.support.errors import UsageError
from headcheck.support.files import read_json, read_text, write_json
from headcheck.support.schema import require

_PATHS = ("assignment", "roster", "overrides")
_REMEMBERED = (*_PATHS, "column", "due", "date_order", "encoding", "hints", "seed", "timeout")


@dataclass(frozen=True)
class Memory:
    """The contents of a folder's mark. A new folder has none."""

    store: Store
    name: str | None  # of the assignment
    properties: list[str]  # which tell it from another of that name
    options: dict[str, Any]  # a path is a list of the places where it may be; None is one that is not known

    def fill_in(self, given: dict[str, Any]) -> dict[str, Any]:
        """Those of the options that a folder remembers, with the remembered one for each that is None."""
        options = {key: given[key] for key in _REMEMBERED}
        for key in _REMEMBERED:
            if options[key] is None and key in self.options:
                options[key] = self._recall(key)
        return options

    def _recall(self, key: str) -> Any:
        value, folder = self.options[key], self.store.folder
        if value is None:
            raise UsageError(
                f"{folder} was graded with --{key}, by a headcheck that did not record it: give it once more"
            )
        if not isinstance(value, list):
            return value
        for place in value:
            if (path := folder.resolve() / place).exists():
                return path.resolve()
        raise UsageError(
            f"{folder} was graded with --{key} {value[-1]}, which is gone: give --{key}, or remove it from "
            f"{folder / MARK}"
        )

    def require_same(self, assignment: Assignment) -> None:
        """Refuse another assignment. An edited one keeps its name or its file, and half of its properties."""
        if self.name is None:
            return
        places = self.options.get("assignment")
        files = (
            [(self.store.folder / place).resolve() for place in places] if isinstance(places, list) else []
        )
        before, now = set(self.properties), set(_property_names(assignment))
        alike = 2 * len(before & now) >= min(len(before), len(now))
        if not alike or (assignment.name != self.name and assignment.path.resolve() not in files):
            raise UsageError(
                f"{self.store.folder} holds the grades of {self.name}, and {assignment.path} is another "
                "assignment: choose another --out"
            )

    def keep(self, assignment: Assignment, options: dict[str, Any]) -> None:
        """Write the mark."""
        kept = {key: value for key, value in options.items() if value is not None}
        for key in _PATHS:
            if key in kept:
                kept[key] = self._places(assignment.path if key == "assignment" else Path(kept[key]))
        if name := built_in_name(assignment.path):
            kept["assignment"] = name
        about = {"name": assignment.name, "properties": _property_names(assignment), "options": kept}
        write_json(self.store.folder / MARK, {"format": "headcheck.grades", "version": 1, **about})

    def _places(self, path: Path) -> list[str]:
        """The path from the folder, for when both are moved, and the whole path, for when only it is."""
        places = [str(path.resolve())]
        with contextlib.suppress(ValueError):  # on another drive
            places.insert(0, Path(os.path.relpath(path.resolve(), self.store.folder.resolve())).as_posix())
        return places


def _property_names(assignment: Assignment) -> list[str]:
    return sorted({name for _, name in assignment.sentences})


def _unmarked(store: Store) -> Memory:
    """A folder from before there was a mark is known by its reports, which show what options it had."""
    records = [store.recorded(path.stem) for path in sorted(store.folder.glob("reports/*.json"))]
    table = store.folder / "grades.csv"
    lines = read_text(table).splitlines() if table.is_file() else []
    if not any(records) or (lines and not lines[0].startswith("submission,score,passed,points,")):
        store.require_unused()
        return Memory(store, None, [], {})
    rows = list(csv.DictReader(lines))
    last = next(filter(None, records))
    check = next((record["check"] for record in records if record and record["check"]), None)
    options = {
        key: last["inputs"].get(key) for key in ("seed", "timeout", "encoding") if last["inputs"].get(key)
    }
    if check is None or check["assignment"] not in built_in():
        options["assignment"] = None
    elif any(mutant["held_out"] for mutant in check["mutate"]["mutants"]):
        options["assignment"] = None  # it extends the built-in one
    else:
        options["assignment"] = check["assignment"]
    if any(row.get("status") == "missing" for row in rows):
        options["roster"] = None
    if any(row.get("override") for row in rows) and not store.overrides.exists():
        options["overrides"] = None
    return Memory(store, check and check["assignment"], [], options)


def recall(store: Store) -> Memory:
    """What the folder remembers. Refuses one in which we would write over somebody else's files."""
    path = store.folder / MARK
    if not path.is_file():
        return _unmarked(store)
    mark = read_json(path)
    require(mark, "grades", path)
    return Memory(store, mark["name"], mark["properties"], mark["options"])
