"""Read a student's folder, and make every repair for which only one reading is possible."""

import ast
import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from headcheck.course.assignment import Assignment
from headcheck.course.handin import cells, implementation, names, repairs, repositories, splitting
from headcheck.course.handin.draft import FileTree, HandedIn, write_files
from headcheck.course.implementations import find_solution
from headcheck.course.snapshot import MAX_BYTES, MAX_FILES, MAX_UNMENTIONED_BYTES, take_solution, take_suite
from headcheck.engine.model import Suite
from headcheck.support.errors import HarnessError
from headcheck.support.files import read_bytes
from headcheck.support.trees import walk

_CODE = (".py", ".py.txt", ".ipynb")


@dataclass(frozen=True)
class Work:
    """A submission as it will be checked."""

    name: str  # of the implementation
    solution: dict[str, bytes] | None
    suite: Suite
    draft: HandedIn
    misspelt: list[tuple[str, str]]  # names that the implementation lacks, each with the like one that it has


def _imported_by_properties(assignment: Assignment) -> set[str]:
    """The names without which a whole file of properties cannot be imported."""
    if assignment.blocks:
        return set()
    return {
        alias.name
        for tree in assignment.property_trees.values()
        for node in tree.body
        if isinstance(node, ast.ImportFrom) and node.module == assignment.module
        for alias in node.names
        if alias.name in assignment.public
    }


def repair(files: FileTree, assignment: Assignment) -> tuple[HandedIn, list[tuple[str, str]]]:
    """The files as they will be checked, with the notes; and the names that seem to be misspelt."""
    module, modules = assignment.module, assignment.public_modules
    public = {name: home for home in (*modules, module) for name in modules[home]}
    draft = HandedIn(dict(files), module, public, tuple(modules), assignment.example_text)
    names.restore_names(draft)
    cells.unpack_notebooks(draft)
    repairs.repair_sources(draft)
    splitting.split_mixed_files(draft)
    implementation.locate(draft, bool(assignment.points.implementation))
    misspelt = []
    if place := implementation.home(draft):
        if place not in draft.files:
            implementation.move_tests_out(draft, place)
        misspelt = implementation.supply_names(draft, place, _imported_by_properties(assignment))
    implementation.import_from_the_top(draft)
    names.name_tests(draft)
    names.tell_namesakes_apart(draft)
    return draft, misspelt


def _read(folder: Path) -> FileTree:
    """The code and the data that a run could use. Nothing, if they are past the limits of a suite."""
    inside = folder.resolve()
    sizes = {path: path.stat().st_size for path in walk(folder) if path.resolve().is_relative_to(inside)}
    code = [path for path in sizes if path.name.lower().endswith(_CODE)]
    if len(sizes) > MAX_FILES or sum(sizes[path] for path in code) > MAX_BYTES:
        return {}
    files = {path: read_bytes(path, MAX_BYTES) for path in code}
    text = b"\n".join(files.values())
    for path, size in sizes.items():
        named = path.name.encode(errors="replace") in text
        if path not in files and size <= (MAX_BYTES if named else MAX_UNMENTIONED_BYTES):
            files[path] = read_bytes(path, MAX_BYTES)
            if sum(map(len, files.values())) > 2 * MAX_BYTES:
                return {}
    return {PurePosixPath(path.relative_to(folder).as_posix()): data for path, data in files.items()}


def prepare(folder: Path, assignment: Assignment) -> Work:
    """The work in a student's folder, repaired if need be in a temporary copy. Theirs is not changed."""
    module = assignment.module
    if assignment.repository:
        solution, tests, draft = repositories.take(folder, assignment.repository, module)
        return Work(
            assignment.handed_in_as, solution or None, assignment.repository.with_tests(tests), draft, []
        )
    files = _read(folder)
    draft, misspelt = repair(files, assignment)
    with contextlib.ExitStack() as stack:
        if draft.files != files:
            try:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headcheck-")))
                write_files(draft.files, folder)
            except OSError as error:
                raise HarnessError(f"cannot write a repaired copy of the work: {error.strerror}") from None
        suite = take_suite(folder, module, confined=True)
        if (file := find_solution(folder, module, assignment.is_package)) is None:
            return Work(assignment.handed_in_as, None, suite, draft, misspelt)
        solution = take_solution(file, module, within=folder, also=assignment.siblings)
        return Work(file.relative_to(folder).as_posix(), solution, suite, draft, misspelt)
