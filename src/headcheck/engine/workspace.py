"""The private folder of one slot: the like of a tree, and the files that judge and child exchange."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path

from headcheck.engine.model import Tree
from headcheck.sandbox.borrowing import borrow, entries_of, link, make_private
from headcheck.sandbox.ledger import Ledger
from headcheck.support.trees import is_link, remove_tree

# Bytecode is cached by size and whole-second mtime, so each overlay gets an mtime of its own.
_MTIME = 1_600_000_000
MAX_TEMP_FILES, MAX_TEMP_BYTES = 1000, 2**25  # what a parent may leave for each of its runs to be given
# The folders above a repository that hold links to what is beside it, and the most that one may hold.
OUTER_FOLDERS, MAX_NEIGHBOURS = 2, 200

Stamp = tuple[int, int] | str | None  # a file's times, a link's target, or None for a folder


def _stamp(entry: "os.DirEntry[str] | Path") -> Stamp:
    if entry.is_symlink() or (os.name == "nt" and is_link(entry)):
        return str(Path(entry).readlink())
    if entry.is_dir():
        return None
    status = entry.stat()
    return status.st_mtime_ns, status.st_ctime_ns


class Workspace:
    """The paths of one slot, and the laying out of a tree there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ledger = Ledger(folder)
        self.orders = folder / "orders"
        self.site = folder / "site"  # holds the sitecustomize of the processes that tests start
        self.events = folder / "events"
        self.private = folder / "private"
        self.trash = folder.with_name(f"{folder.name}-trash")  # the last run's private folder
        self.temp = self.private / "tmp"
        # The outermost folder of the copy, the tree's root, and where commands start. `place` sets the rest.
        self.top = self.root = self.start = self.private / "suite"
        self.real_top: Path | None = None  # the user's folder that `top` stands for
        self._version = ""  # of the tree that is kept between runs
        self._kept: dict[str, Stamp] = {}
        self._overlaid: tuple[str, ...] = ()
        self._overlays = itertools.count(1)

    def place(self, tree: Tree) -> None:
        """Work out where the tree's root is: as deep in the copy as it is in its repository."""
        self.root, self.real_top = self.top, Path(tree.origin) if tree.origin else None
        if tree.origin and tree.repository:
            self.real_top = [Path(tree.repository), *Path(tree.repository).parents][: OUTER_FOLDERS + 1][-1]
            self.root = self.top / Path(tree.origin).relative_to(self.real_top)
        self.start = Path(os.path.normpath(self.root / tree.start))

    def lay_out(
        self, tree: Tree, overlay: Mapping[str, bytes], reuse: bool = False, temp: Path | None = None
    ) -> None:
        """Give the next run a clean copy, and a temporary folder that is empty or a copy of `temp`.

        The files of `overlay` take the place of the tree's. With `reuse`, only what has changed is made anew.
        """
        self.folder.mkdir(exist_ok=True)
        self.place(tree)
        if reuse and self._mend(tree):
            remove_tree(self.temp)
            stale = {path: tree.files[path] for path in self._overlaid if path not in overlay}
        else:
            self._make(tree)
            self._version, self._kept = (tree.version, self._stamps()) if reuse else ("", {})
            stale = {}
        if temp is None:
            self.temp.mkdir()
        else:
            shutil.copytree(temp, self.temp, symlinks=True)
        for path, data in {**stale, **overlay}.items():
            self._write(tree, path, data, _MTIME + (next(self._overlays) if path in overlay else 0))
        self._overlaid = tuple(path for path in overlay if path in tree.files)
        if len(self._overlaid) < len(overlay):
            self._version = ""
        self.ledger.touched.unlink(missing_ok=True)

    def _make(self, tree: Tree) -> None:
        remove_tree(self.trash)
        with contextlib.suppress(OSError):
            self.private.rename(self.trash)
        remove_tree(self.private)
        self.root.mkdir(parents=True)
        # Ends pytest's search for an ini file before it leaves the private folder.
        (self.private / "pytest.ini").touch()
        self._kept = {}
        for folder in tree.folders:
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        for path, data in tree.files.items():
            self._write(tree, path, data, _MTIME)
        for path, target in tree.links.items():
            if not os.path.lexists(self.root / path):  # a file that was laid over it comes first
                link(target, self.root / path)
        if tree.origin and Path(tree.origin).is_dir():  # a worker of a cluster may not have it
            self._borrow(tree, Path(tree.origin))
        self.start.mkdir(parents=True, exist_ok=True)

    def _borrow(self, tree: Tree, origin: Path) -> None:
        repository = Path(tree.repository or origin)
        borrow([(origin / path, self.root / path) for path in tree.borrowed], repository)
        around = []
        for real, place in zip(origin.parents, self.root.parents, strict=False):
            if real.is_relative_to(repository):
                around += [(entry, place / entry.name) for entry in entries_of(real, 10_000) or ()]
            elif place.is_relative_to(self.top):
                for entry in entries_of(real, MAX_NEIGHBOURS) or ():
                    if not os.path.lexists(place / entry.name):
                        link(entry, place / entry.name)
        borrow(around, repository)

    def _write(self, tree: Tree, path: str, data: bytes, mtime: int) -> None:
        file = Path(os.path.normpath(self.root / path))
        if tree.origin and mtime != _MTIME:
            make_private(file, self.top, follow=False)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.write_bytes(data)
        if path in tree.executable:
            file.chmod(0o755)
        os.utime(file, (mtime, mtime))
        if self._kept:
            self._kept[str(file)] = _stamp(file)

    def _changes(self) -> tuple[list[str], list[str]]:
        """The paths that runs have added or changed, and those that they have changed or removed."""
        if self.ledger.supervised.exists() and not self.ledger.touched.exists():
            return [], []
        now, kept = self._stamps(), self._kept
        wrong = sorted(path for path, _ in now.items() - kept.items())
        return wrong, sorted(path for path, _ in kept.items() - now.items())

    def _mend(self, tree: Tree) -> bool:
        """Take back what runs have done to a copy of this tree. False if there is none, or that fails."""
        if self._version != tree.version:
            return False
        try:
            wrong, missing = self._changes()
            for path in map(Path, wrong):
                remove_tree(path)
            for path in map(Path, missing):
                stamp, name = self._kept[str(path)], Path(os.path.relpath(path, self.root)).as_posix()
                if stamp is None:
                    path.mkdir()
                elif isinstance(stamp, str):
                    link(stamp, path)
                elif name in tree.files:
                    self._write(tree, name, tree.files[name], _MTIME)
                elif ".git" in path.parts[:-1] and path.name != "index":  # that is no plain copy
                    return False
                else:
                    shutil.copy2(Path(tree.origin or "", name), path)
                    self._kept[str(path)] = _stamp(path)
        except OSError:
            return False
        return True

    def is_intact(self, tree: Tree) -> bool:
        """Is the copy as it was laid out? An empty folder, such as pytest-benchmark leaves, is removed.

        git refreshes its index when it is only asked a question, so that does not count.
        """
        index = str(Path(".git", "index"))
        try:
            wrong, missing = (
                [path for path in paths if not path.endswith(index)] for paths in self._changes()
            )
            for added in reversed(wrong):
                Path(added).rmdir()
        except OSError:
            return False
        return self._version == tree.version and not missing

    def _stamps(self) -> dict[str, Stamp]:
        """Of all but bytecode."""
        stamps: dict[str, Stamp] = {}
        pending = [str(self.top)]
        while pending:
            with os.scandir(folder := pending.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False) and not is_link(entry):
                        pending.append(entry.path)
                    is_bytecode = folder.endswith("__pycache__") and entry.name.endswith(".pyc")
                    if entry.name != "__pycache__" and not is_bytecode:
                        stamps[entry.path] = _stamp(entry)
        return stamps

    def is_temp_small(self) -> bool:
        """Can the temporary folder be copied for each run, at little cost?"""
        entries = [path.lstat() for path in itertools.islice(self.temp.rglob("*"), MAX_TEMP_FILES + 1)]
        plain = all(stat.S_IFMT(e.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) for e in entries)
        readable = all(entry.st_mode & stat.S_IRUSR for entry in entries)
        small = len(entries) <= MAX_TEMP_FILES and sum(e.st_size for e in entries) <= MAX_TEMP_BYTES
        return plain and readable and small

    def save_temp(self) -> Path | None:
        """Move the temporary folder aside, unless it is empty, and say where it now is."""
        if not any(self.temp.iterdir()):
            return None
        saved = self.temp.rename(self.folder / f"saved-{next(self._overlays)}")
        self.temp.mkdir()
        return saved
