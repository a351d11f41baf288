"""The files of a project that its tests get a copy of."""

import fnmatch
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from headcheck.gate.project.git import git_ignored
from headcheck.support.errors import UsageError
from headcheck.support.files import read_bytes
from headcheck.support.trees import is_environment, walk

MAX_BYTES, MAX_FILES = 512 * 2**20, 50_000
_NEVER: tuple[str, ...] = (
    "__pycache__",
    "node_modules",
    "*.egg-info",
    ".git",
    ".hg",
    ".tox",
    ".nox",
    ".*_cache",
    ".hypothesis",
)
_NEVER += (".benchmarks", ".coverage", ".coverage.*", ".DS_Store")
_OUR_REPORT = b'{\n  "format": "headcheck.generated"'
_BUILD_OUTPUT = ("build", "dist", "htmlcov")


def is_under(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of `folders`, or lies within one."""
    return any(folder in (".", path) or path.startswith(f"{folder}/") for folder in folders)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names this file, or a folder that holds it."""
    places = [path, *map(str, PurePosixPath(path).parents)]
    cleaned = [str(PurePosixPath(pattern.replace("\\", "/"))) for pattern in patterns]
    return any(fnmatch.fnmatchcase(place, pattern) for place in places for pattern in cleaned)


def _to_copy(root: Path, needed: list[str], left_out: list[str]) -> Iterator[str]:
    ignored = git_ignored(root) | set(_BUILD_OUTPUT)

    def wanted(entry: Path) -> bool:
        path = entry.relative_to(root).as_posix()
        if any(fnmatch.fnmatchcase(entry.name, name) for name in _NEVER) or matches(path, left_out):
            return False
        if entry.is_dir() and is_environment(entry):
            return False
        # Built files, such as _version.py, are ignored by git and yet needed to import the package.
        return path not in ignored or any(
            is_under(path, [n]) or is_under(n, [path]) for n in needed if n != "."
        )

    return (path.relative_to(root).as_posix() for path in walk(root, wanted, follow_links=True))


def snapshot(root: Path, needed: list[str], left_out: list[str]) -> tuple[dict[str, bytes], frozenset[str]]:
    """Each file's content, and the executable ones. What git ignores is taken only within `needed`."""
    sizes: dict[str, int] = {}
    total = 0
    for path in _to_copy(root, needed, left_out):
        sizes[path] = (root / path).stat().st_size
        total += sizes[path]
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            raise UsageError(
                f"{root}: more than {MAX_BYTES // 2**20} MiB or {MAX_FILES:,} files to copy for the tests, "
                f"reached at {path}. List what they do not need under do-not-copy in [tool.headcheck]"
            )
    files = {path: read_bytes(root / path, MAX_BYTES) for path in sizes}
    files = {path: data for path, data in files.items() if not data.startswith(_OUR_REPORT)}
    return files, frozenset(path for path in files if (root / path).stat().st_mode & 0o100)
