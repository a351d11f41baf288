"""From a caller's plain values to what verify, mutate and check take."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from headcheck.course.assignment import HINT_LEVELS, Assignment
from headcheck.course.assignment_file import built_in
from headcheck.course.handin.prepare import prepare
from headcheck.course.implementations import entry_at
from headcheck.course.options import Options
from headcheck.course.snapshot import model_suite, take_solution, take_suite
from headcheck.engine.cache import Cache
from headcheck.engine.model import Suite
from headcheck.properties.profiles import PROFILES
from headcheck.support.choices import SEEDS, Range, require_choice, require_numbers
from headcheck.support.errors import UsageError
from headcheck.support.extras import need_whole_install
from headcheck.support.notes import note


def options_for(assignment: Assignment, keywords: Mapping[str, Any]) -> Options:
    """Options from keywords of `headcheck.api`. Raises UsageError for one that cannot be used."""
    require_numbers({"seed": SEEDS, "timeout": Range(float, 0.5, 86400)}, keywords)
    need_whole_install(*assignment.preload)
    require_choice("profile", keywords.get("profile"), PROFILES)
    require_choice("hints", hints := keywords.get("hints"), HINT_LEVELS)
    if hints and HINT_LEVELS.index(hints) > HINT_LEVELS.index(assignment.most_hints):
        raise UsageError(f"--hints {hints}: this assignment gives hints up to {assignment.most_hints!r}")
    given = {one.name: value for one in fields(Options) if (value := keywords.get(one.name)) is not None}
    return Options(**given, cache=Cache(enabled=not keywords.get("no_cache")))


def names_properties(suite: Path, properties: Path) -> bool:
    """Whether this is the assignment's own suite, or its folder in an installation or a checkout."""
    place = suite.resolve()
    package = place if place.name == "properties" else place.parent
    ours = package.name == "properties" and (package.parent / "oracles").is_dir()
    return place == properties.resolve() or (ours and place.name in ("properties", properties.name))


def suite_at(path: Path | None, assignment: Assignment) -> tuple[Suite | None, bool]:
    """The tests at `path`, and whether they are the instructor's. None stands for all the properties."""
    if path is None or (path.exists() and names_properties(path, assignment.properties)):
        return None, True
    if assignment.repository:
        if not path.is_dir():
            raise UsageError(f"{path}: this assignment takes a whole repository")
        return prepare(path, assignment).suite, False
    if path.is_file() and names_properties(path.parent, assignment.properties):
        return model_suite(path, assignment.module, assignment.independent), True
    return take_suite(path, assignment.module), False


def solution_at(path: Path, assignment: Assignment) -> tuple[Path, dict[str, bytes]]:
    """The entry and the files of the implementation that a file, a package or its folder stands for."""
    if assignment.repository:
        if not (path.is_dir() and (solution := prepare(path, assignment).solution)):
            raise UsageError(f"{path}: not a repository with {assignment.handed_in_as}")
        return path, solution
    entry = entry_at(path, assignment.module) or path / f"{assignment.module}.py"
    if entry.is_file() and entry.suffix != ".py":
        raise UsageError(f"{entry}: an implementation is a .py file or a package")
    entry = entry.parent if entry.name == "__init__.py" else entry
    return entry, take_solution(entry, assignment.module, also=assignment.siblings)


def suggest_assignment(work: Path, chosen: str) -> None:
    """Note that failed work seems meant for another built-in assignment than the one it was checked as."""

    def is_for(name: str) -> bool:
        files = (f"{name}.py", f"test_{name}.py")
        return work.name in files or any(os.path.lexists(work / file) for file in files)

    names = built_in()
    likely = [name for name in names if is_for(name)]
    if chosen in names and likely and chosen not in likely:
        note(
            f"this was checked as the `{chosen}` assignment; for `{likely[0]}`, add --assignment {likely[0]}"
        )
