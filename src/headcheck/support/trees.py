"""Walk a user's folder, leaving out what tools put there."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
_TOOL_FOLDERS = {"__pycache__", "__MACOSX", "node_modules", "site-packages", "build", "dist"}


def is_environment(folder: Path) -> bool:
    """Whether the folder is a virtual or a conda environment."""
    return any(os.path.exists(folder / mark) for mark in ENVIRONMENT_MARKS)  # noqa: PTH110 (never raises)


def is_junk(folder: Path) -> bool:
    """Whether tools made the folder, so that it holds none of the user's work."""
    name = folder.name
    return (
        name in _TOOL_FOLDERS or name.startswith(".") or name.endswith(".egg-info") or is_environment(folder)
    )


def is_work(path: Path) -> bool:
    """Whether a file or folder is the user's own, and not left by a tool or by macOS."""
    return not (is_junk(path) if path.is_dir() else path.name.startswith(("._", ".DS_Store")))


def walk(root: Path, wanted: Callable[[Path], bool] = is_work, follow_links: bool = False) -> Iterator[Path]:
    """The regular files under `root`, in a fixed order. A folder that is not `wanted` is not entered.

    With `follow_links`, a link to a folder is entered too, unless it leads back to a folder on the way to it.
    """
    pending = [(root, frozenset({root.resolve()}))]
    while pending:
        folder, above = pending.pop()
        _, folders, files = next(os.walk(folder), ("", [], []))
        paths = (folder / name for name in sorted(files))
        yield from (path for path in paths if path.is_file() and wanted(path))
        for path in filter(wanted, (folder / name for name in sorted(folders, reverse=True))):
            real = path.resolve()
            if not path.is_symlink() or (follow_links and not any(p.is_relative_to(real) for p in above)):
                pending.append((path, above | {real}))
