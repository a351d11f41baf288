"""Work out what kind of assignment a solution and its tests make: a module, or a repository."""

import contextlib
import importlib.util
import os
from pathlib import Path, PurePosixPath
from typing import Any

from headcheck.course.assignment import Assignment, assignment_from
from headcheck.course.assignment_file import FILENAME
from headcheck.course.implementations import entry_in
from headcheck.course.modules import imported_by, top_of
from headcheck.course.snapshot import is_test_file, model_suite, top_level_names
from headcheck.support.errors import UsageError
from headcheck.support.files import check_writable, read_bytes
from headcheck.support.imports import imported_names
from headcheck.support.trees import is_under, walk


def _module_under_test(place: Path, tests: Path) -> str:
    """The name by which the tests import the reference."""
    files = model_suite(tests, "", False).files
    sources = (data.decode() for name, data in files.items() if name.endswith(".py"))
    tops = sorted({top_of(name) for source in sources for name in imported_names(source)})
    if (own := place.resolve().stem) in tops:
        return own
    inside = [name for name in tops if place.is_dir() and entry_in(place, name)]
    unknown = [
        name for name in tops if name not in top_level_names(files) and not importlib.util.find_spec(name)
    ]
    if inside or len(unknown) == 1:
        return (inside or unknown)[0]
    raise UsageError(f"{tests}: it is not clear by which name these tests import {place}: give --module")


def _imported_code(root: Path, tests: str, adapters: list[str]) -> list[str]:
    """The packages and modules of a repository that its tests import, outside the tests' own folder."""
    files = {
        path.relative_to(root).as_posix(): read_bytes(path) for path in walk(root) if path.suffix == ".py"
    }
    starts = [path for path in files if is_under(path, [tests]) and is_test_file(path.rpartition("/")[2])]
    found, units = imported_by([*starts, *adapters], files, tests), set()
    for path in found.paths.values():
        if not is_under(path, [tests]):
            top = PurePosixPath(path).relative_to(found.roots[path]).parts[0]
            units.add(PurePosixPath(found.roots[path], top).as_posix())
    return sorted(units)


def _as_repository(place: Path, tests: Path, student_files: list[str]) -> dict[str, Any]:
    is_root = tests.is_relative_to(place) and not (place / "__init__.py").exists()
    root = place if is_root else Path(os.path.commonpath([place.parent, tests.parent]))
    if not student_files:
        student_files = [path.relative_to(root).as_posix() for path in sorted(tests.glob("**/adapter*.py"))]
        if is_root:
            student_files += _imported_code(root, tests.relative_to(root).as_posix(), student_files)
        else:
            student_files.append(place.relative_to(root).as_posix())
    if not student_files:
        raise UsageError(f"{tests}: these tests import nothing of {root}: give --student-file")
    return {"module": "", "reference": root, "student_files": student_files}


def forms_of(
    place: Path, tests: Path, folder: Path, module: str | None, student_files: list[str]
) -> list[Assignment]:
    """The assignments that these could be, with no mutants yet, the likelier first. None is replaced."""
    if missing := [path for path in (place, tests) if not path.exists()]:
        raise UsageError(f"{missing[0]}: no such file or folder")
    if place.is_file() and place.suffix != ".py":
        raise UsageError(f"{place}: a reference is a .py file or a package")
    if module is not None and not (module.isidentifier() and module.isascii()):
        raise UsageError(f"--module: {module!r} is not the name of a top-level module")
    if taken := [path for path in (folder / FILENAME, folder / "mutants") if os.path.lexists(path)]:
        raise UsageError(f"{taken[0]} is already there: move it away, or choose another folder with --out")
    check_writable(folder / FILENAME)
    place, tests = (place.parent if place.name == "__init__.py" else place).resolve(), tests.resolve()

    def bare(settings: dict[str, Any]) -> Assignment:
        lists = ("files", "mutants", "decoys", "held_out.mutants", "held_out.decoys")
        return assignment_from(
            settings | {"properties": tests} | {key: [] for key in lists}, folder / FILENAME
        )

    holds_the_tests = place in tests.parents and not (place / "__init__.py").exists()
    if student_files or (
        not module and tests.is_dir() and (holds_the_tests or any(tests.glob("**/adapter*.py")))
    ):
        return [bare(_as_repository(place, tests, student_files))]
    forms = [bare({"module": module or _module_under_test(place, tests), "reference": place})]
    if not module and tests.parent in place.parents:  # the tests may need to run from the folder above them
        with contextlib.suppress(UsageError):
            forms.append(bare(_as_repository(place, tests, [])))
    return forms
