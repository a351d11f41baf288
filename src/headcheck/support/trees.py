"""Walk a user's folder, leaving out what tools put there."""

import fnmatch
import itertools
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
BUILD_OUTPUT = frozenset({"build", "dist", "htmlcov"})
# Names of what tools remember between runs, of what they install, and of what a desktop leaves about.
CACHES = re.compile(r"__pycache__|\.(pytest|mypy|ruff)_cache|\.hypothesis|\.benchmarks|\.coverage(\..*)?")
INSTALLED = re.compile(r"node_modules|site-packages|.*\.egg-info|\.(git|hg|tox|nox)")
LITTER = re.compile(r"(?i)__MACOSX|\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT
# A socket's path may have 103 bytes on macOS. A run's TMPDIR adds 36 to the user's, and multiprocessing 32.
MAX_TEMP_BYTES = 103 - 36 - 32
SHORT_TEMP = Path("/tmp")


def is_environment(folder: Path) -> bool:
    """Whether the folder is a virtual or a conda environment."""
    return any(os.path.exists(folder / mark) for mark in ENVIRONMENT_MARKS)  # noqa: PTH110 (never raises)


def is_installed(folder: Path) -> bool:
    """Whether the folder holds installed packages, or a repository's history."""
    return bool(INSTALLED.fullmatch(folder.name)) or is_environment(folder)


def is_clutter(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or was made by a tool."""
    return (
        name.startswith(".")
        or name.endswith(".pyc")
        or any(kind.fullmatch(name) for kind in (CACHES, INSTALLED, LITTER))
    )


def is_junk(folder: Path) -> bool:
    """Whether tools made the folder, so that it holds none of the user's work."""
    return is_clutter(folder.name) or folder.name in BUILD_OUTPUT or is_environment(folder)


def is_work(path: Path) -> bool:
    """Whether a file or folder is the user's own, and not left by a tool or by a desktop."""
    return not (is_junk(path) if path.is_dir() else LITTER.fullmatch(path.name))


def is_link(path: "str | os.PathLike[str]") -> bool:
    """Whether this is a symbolic link, or one of Windows's junctions, which Python takes for a folder."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", None) == _JUNCTION


def is_inside(path: str, folder: str) -> bool:
    """Whether a normalised path is this folder, or lies within it. The disk is not asked."""
    return path == folder or path.startswith(folder + os.sep)


def is_under(path: str, folders: Iterable[str]) -> bool:
    """Whether a POSIX path from a project's root is one of `folders`, or lies within one."""
    return any(folder in (".", path) or path.startswith(f"{folder}/") for folder in folders)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names this file, or a folder that holds it."""
    cleaned = [str(PurePosixPath(pattern.replace("\\", "/"))) for pattern in patterns]
    places = [path, *map(str, PurePosixPath(path).parents)] if cleaned else []
    return any(fnmatch.fnmatchcase(place, pattern) for place in places for pattern in cleaned)


def walk(root: Path, wanted: Callable[[Path], bool] = is_work) -> Iterator[Path]:
    """The regular files under `root`, in a fixed order. A folder that is not `wanted` is not entered."""
    pending = [root]
    while pending:
        folder = pending.pop()
        _, folders, files = next(os.walk(folder), ("", [], []))
        paths = (folder / name for name in sorted(files))
        yield from (path for path in paths if path.is_file() and wanted(path))
        inner = (folder / name for name in sorted(folders, reverse=True))
        pending += [path for path in inner if wanted(path) and not is_link(path)]


def new_run_folder() -> Path:
    """A private temporary folder. It is on TMPDIR's disk, and if it can be, short enough to hold sockets."""
    base = Path(tempfile.gettempdir()).resolve()
    can_move = os.name == "posix" and os.access(SHORT_TEMP, os.W_OK)
    if can_move and len(bytes(base)) > MAX_TEMP_BYTES and SHORT_TEMP.stat().st_dev == base.stat().st_dev:
        base = SHORT_TEMP
    return Path(tempfile.mkdtemp(prefix="headcheck-", dir=base)).resolve()


def remove_tree(path: Path) -> None:
    """Remove a folder, even if a test took away its permissions or nested it without end."""
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        if not path.is_dir() or is_link(path):
            if os.name == "nt" and path.exists() and not is_link(path):
                path.chmod(stat.S_IWRITE)
            path.unlink(missing_ok=True)
            return
        path.chmod(stat.S_IRWXU)
        pending, names = [path], itertools.count()
        while pending:
            for entry in list(pending.pop().iterdir()):
                if entry.is_dir() and not is_link(entry):
                    entry.chmod(stat.S_IRWXU)
                    pending.append(entry.rename(path / f"{os.getpid()}-flat-{next(names)}"))
                elif os.name == "nt" and not is_link(entry):  # where a read-only file cannot be deleted
                    entry.chmod(stat.S_IWRITE)
        shutil.rmtree(path)
