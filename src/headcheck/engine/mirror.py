"""Describe a project as it stands, so that a workspace can hold its like."""

import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from headcheck.engine.model import Tree
from headcheck.sandbox.borrowing import link_target
from headcheck.support.errors import UsageError
from headcheck.support.files import read_bytes
from headcheck.support.git import git_ignored, repository_of
from headcheck.support.pytest_settings import find_settings
from headcheck.support.trees import BUILD_OUTPUT, CACHES, is_installed, is_link, is_under, matches, walk

MAX_BYTES, MAX_FILES = 512 * 2**20, 50_000
# A data file past the first size is borrowed, and so is a folder of data that is past either of the others.
LARGE_FILE_BYTES, LARGE_FOLDER_BYTES, LARGE_FOLDER_FILES = 2**22, 2**25, 1000
DATA_BYTES, DATA_FILES = 2**26, 5000  # all the data that is carried. The rest is borrowed too
_OUR_REPORT = b'{\n  "format": "headcheck.generated"'


def _is_bulk_data(folder: Path) -> bool:
    size = 0
    for count, file in enumerate(walk(folder), 1):
        size += file.stat().st_size
        if file.suffix == ".py":
            return False
        if count > LARGE_FOLDER_FILES or size > LARGE_FOLDER_BYTES:
            return True
    return False


class _Survey:
    """Sorts a project's paths into those that a tree carries, and those that it borrows."""

    def __init__(
        self, root: Path, top: Path, code: Collection[str], omit: Collection[str], carry_data: bool
    ) -> None:
        self._root, self._top, self._code, self._omit, self._carry_data = root, top, code, omit, carry_data
        self._ignored = git_ignored(root) | BUILD_OUTPUT
        self._packages = [path for path in code if path != "."]
        self._data_bytes_left, self._data_files_left = DATA_BYTES, DATA_FILES
        self.links: dict[str, str] = {}
        self.folders: list[str] = []
        self.borrowed: list[str] = []

    def _is_needed(self, path: str) -> bool:
        """Does it lead to code, or to something that is to be left out?"""
        return any(is_under(other, [path]) for other in (*self._code, *self._omit))

    def _leads_to_code(self, link: Path, path: str) -> bool:
        """A link through which the code to change is reached becomes a copy, so that it can be changed."""
        real = Path(os.path.realpath(link))
        if not real.exists() or link.parent.resolve().is_relative_to(real):
            return False
        if self._is_needed(path):
            return True
        is_python = real.suffix == ".py" or (real / "__init__.py").is_file()
        return is_python and is_under(path, self._packages) and not real.is_relative_to(self._root)

    def _is_borrowed(self, entry: Path, path: str) -> bool:
        if self._is_needed(path) or (entry.suffix == ".py" and entry.is_file()):
            return False
        # Built files, such as an extension module, are ignored by git and yet part of their package.
        ignored = path in self._ignored or not self._ignored.isdisjoint(map(str, PurePosixPath(path).parents))
        if is_installed(entry) or (ignored and not is_under(path, self._packages)):
            return True
        if not (os.access(entry, os.R_OK) and (entry.is_file() or entry.is_dir())):
            return True
        if self._carry_data:
            return False
        if entry.is_dir():
            return _is_bulk_data(entry)
        if (size := entry.stat().st_size) > min(
            LARGE_FILE_BYTES, self._data_bytes_left
        ) or not self._data_files_left:
            return True
        self._data_bytes_left -= size
        self._data_files_left -= 1
        return False

    def files(self, folder: Path) -> Iterator[str]:
        """The files to carry. The other paths are noted as they are met."""
        inner = []
        for entry in sorted(folder.iterdir()):
            path = entry.relative_to(self._root).as_posix()
            if CACHES.fullmatch(entry.name) or matches(path, self._omit):
                continue
            if is_link(entry) and not self._leads_to_code(entry, path):
                self.links[path] = link_target(entry, self._top)
            elif self._is_borrowed(entry, path):
                self.borrowed.append(path)
            elif entry.is_dir():
                self.folders.append(path)
                inner.append(entry)
            else:
                yield path
        for entry in inner:
            yield from self.files(entry)


def _settings_folder(root: Path) -> Path | None:
    """Where a monorepo begins that has no `.git`, as far as pytest's settings tell."""
    file = find_settings(root.parents).file
    return file.parent if file else None


def mirror(
    root: Path,
    code: Collection[str] = (),
    omit: Collection[str] = (),
    surroundings: bool = True,
    carry_data: bool = False,
) -> Tree:
    """The project at `root`. Commands run from the working directory, if that is in its repository.

    The paths in `code` are carried even if git ignores them, and what the patterns in `omit` name is absent.
    `surroundings` adds the rest of the repository, and the folders beside it. With `carry_data`, large data
    is carried too, for a machine that lacks this one's disk.
    """
    root, here = root.resolve(), Path.cwd().resolve()
    top = (repository_of(root) or _settings_folder(root)) if surroundings else root
    if top is None or Path.home().is_relative_to(top):
        top = root
    survey = _Survey(root, top, code, omit, carry_data)
    modes, total = {}, 0
    for path in survey.files(root):
        status = (root / path).stat()
        modes[path], total = status.st_mode, total + status.st_size
        if total > MAX_BYTES or len(modes) > MAX_FILES:
            raise UsageError(
                f"{root}: more than {MAX_BYTES // 2**20} MiB or {MAX_FILES:,} files to copy for the tests, "
                f"reached at {path}. List what they do not need under do-not-copy in [tool.headcheck]"
            )
    files = {path: read_bytes(root / path, MAX_BYTES) for path in modes}
    files = {path: data for path, data in files.items() if not data.startswith(_OUR_REPORT)}
    return Tree(
        files,
        executable=frozenset(path for path in files if modes[path] & 0o100),
        links=survey.links,
        folders=tuple(survey.folders),
        borrowed=tuple(survey.borrowed),
        origin=str(root),
        taken=time.time_ns(),
        repository=str(top) if surroundings else None,
        start=Path(os.path.relpath(here, root)).as_posix()
        if surroundings and here.is_relative_to(top)
        else ".",
    )
