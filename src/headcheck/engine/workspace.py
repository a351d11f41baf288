"""The private folder of one slot: a copy of the suite, and the files that judge and child exchange."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path

from headcheck.engine.model import Suite

# Bytecode is cached by size and whole-second mtime, so each overlay gets an mtime of its own.
_MTIME = 1_600_000_000
MAX_TEMP_FILES, MAX_TEMP_BYTES = 1000, 2**25  # what a parent may leave for each of its runs to be given


def remove_tree(path: Path) -> None:
    """Remove a folder, even if a test took away its permissions or nested it without end."""
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        if not path.is_dir() or path.is_symlink():
            path.unlink(missing_ok=True)
            return
        path.chmod(stat.S_IRWXU)
        pending, names = [path], itertools.count()
        while pending:
            for entry in list(pending.pop().iterdir()):
                if entry.is_dir() and not entry.is_symlink():
                    entry.chmod(stat.S_IRWXU)
                    pending.append(entry.rename(path / f"{os.getpid()}-flat-{next(names)}"))
        shutil.rmtree(path)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


class Workspace:
    """The paths of one slot, and the laying out of a suite's files there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.orders = folder / "orders"
        self.site = folder / "site"  # holds the sitecustomize of the processes that tests start
        self.events = folder / "events"
        self.private = folder / "private"
        self.trash = folder.with_name(f"{folder.name}-trash")  # the last run's private folder
        self.root = self.private / "suite"
        self.temp = self.private / "tmp"
        self._kept: tuple[str, dict[str, tuple[int, int]]] | None = None
        self._overlaid: tuple[str, ...] = ()
        self._overlays = itertools.count(1)

    def lay_out(
        self, suite: Suite, overlay: Mapping[str, bytes], reuse: bool, temp: Path | None = None
    ) -> None:
        """Give the next run a clean tree, and a temporary folder that is empty or a copy of `temp`.

        With `reuse`, a tree that no test has changed is kept.
        """
        self.folder.mkdir(exist_ok=True)
        kept = self._kept[1] if self._kept and reuse and self.is_intact(suite) else None
        if kept is not None:
            remove_tree(self.temp)
            stale = [path for path in self._overlaid if path not in overlay]
        else:
            remove_tree(self.trash)
            with contextlib.suppress(OSError):
                self.private.rename(self.trash)
            remove_tree(self.private)
            self.root.mkdir(parents=True)
            # Ends pytest's search for an ini file before it leaves the private folder.
            (self.private / "pytest.ini").touch()
            stale = list(suite.files)
        if temp is None:
            self.temp.mkdir()
        else:
            shutil.copytree(temp, self.temp, symlinks=True)
        for path in stale:
            self._write(path, suite.files[path], _MTIME, path in suite.executable)
        for path, data in overlay.items():
            self._write(path, data, _MTIME + next(self._overlays), path in suite.executable)
        self._overlaid = tuple(overlay)
        if kept is None or not kept.keys() >= (written := {str(self.root / p) for p in (*stale, *overlay)}):
            self._kept = (suite.digest, self._stamps()) if reuse else None
        else:
            kept |= {path: _stamp(Path(path).lstat()) for path in written}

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

    def is_intact(self, suite: Suite) -> bool:
        """Is the tree as it was laid out? An empty folder, such as pytest-benchmark leaves, is removed."""
        if self._kept is None or self._kept[0] != suite.digest:
            return False
        stamps = self._stamps()
        try:
            for added in sorted(stamps.keys() - self._kept[1].keys(), reverse=True):
                Path(added).rmdir()
                del stamps[added]
        except OSError:
            return False
        return stamps == self._kept[1]

    def _write(self, path: str, data: bytes, mtime: int, executable: bool) -> None:
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        if executable:
            file.chmod(0o755)
        os.utime(file, (mtime, mtime))

    def _stamps(self) -> dict[str, tuple[int, int]]:
        stamps: dict[str, tuple[int, int]] = {}
        pending = [str(self.root)]
        try:
            while pending:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        if not entry.is_dir(follow_symlinks=False):
                            stamps[entry.path] = _stamp(entry.stat(follow_symlinks=False))
                        elif entry.name != "__pycache__":
                            stamps[entry.path] = (0, 0)
                            pending.append(entry.path)
        except OSError:
            return {}
        return stamps
