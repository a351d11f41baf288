"""Give a workspace the user's files: a copy of what is cheap, and links to the rest.

A link is replaced by a copy just before a run changes what lies behind it.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from headcheck.support.trees import CACHES, is_installed, is_link

CHEAP_ENTRIES, CHEAP_BYTES, CHEAP_FILE_BYTES = 1000, 2**25, 2**20
# What is larger than this is not copied even for a run that changes it. The allowance then decides.
MAX_ENTRIES, MAX_FILE_BYTES = 20_000, 2**28
_GIT_UNCOPIED = ("objects", "lfs", "modules", "worktrees", "commondir", "gitdir", "index.lock")
_NO_PUSH = b'\n[url "refused-by-headcheck://"]\n' + b"".join(
    b"\tpushInsteadOf = %s\n" % start for start in (b"https://", b"http://", b"ssh://", b"git@")
)


def entries_of(folder: Path, most: int) -> list[Path] | None:
    """What a folder holds, or None if that is more than `most` or cannot be read."""
    try:
        with os.scandir(folder) as entries:
            found = [Path(entry.path) for entry in itertools.islice(entries, most + 1)]
    except OSError:
        return None
    return sorted(found) if len(found) <= most else None


def link(target: str | Path, place: Path) -> None:
    """Make a symbolic link. Windows lets few users do so, and there the target is copied."""
    real = place.parent / target
    try:
        place.symlink_to(target, target_is_directory=real.is_dir())
    except OSError:
        if os.name != "nt":
            raise
        if real.is_dir():
            __import__("_winapi").CreateJunction(str(real.resolve()), str(place))
        elif real.exists():
            shutil.copy2(real, place)


def link_target(real: Path, mirrored: Path) -> str:
    """Where the copy of a user's link is to point, if the folder `mirrored` has a copy too."""
    written = str(real.readlink()).removeprefix("\\\\?\\")  # as Windows spells it
    target = Path(os.path.normpath(real.parent / written))
    if not target.is_relative_to(mirrored):
        return str(target)
    return os.path.relpath(target, real.parent) if Path(written).is_absolute() else written


def borrow(pairs: Iterable[tuple[Path, Path]], mirrored: Path) -> None:
    """Put each real file or folder at its place. The shallowest are copied, while the budget lasts."""
    pending, entries_left, bytes_left = deque(pairs), CHEAP_ENTRIES, CHEAP_BYTES
    while pending:
        real, place = pending.popleft()
        if CACHES.fullmatch(real.name) or os.path.lexists(place):
            continue
        with contextlib.suppress(FileNotFoundError, PermissionError):
            size = real.lstat().st_size
            if is_link(real):
                link(link_target(real, mirrored), place)
            elif real.name == ".git":
                _borrow_repository(real, place)
            elif real.is_file() and size <= min(CHEAP_FILE_BYTES, bytes_left):
                shutil.copy2(real, place)
                bytes_left -= size
            elif not is_installed(real) and (inside := entries_of(real, entries_left)) is not None:
                place.mkdir()
                entries_left -= len(inside)
                pending += [(entry, place / entry.name) for entry in inside]
            else:
                link(real, place)


def _borrow_repository(real: Path, place: Path) -> None:
    """A repository of the workspace's own, which reads the user's objects. No git command changes theirs."""
    own = real
    if real.is_file():  # a worktree or a submodule
        own = real.parent / real.read_text("utf-8").removeprefix("gitdir:").strip()
    common = own / (own / "commondir").read_text("utf-8").strip() if (own / "commondir").exists() else own
    if not (common / "config").is_file():
        link(real, place)
        return
    uncopied = dict.fromkeys((str(common), str(own)), _GIT_UNCOPIED)
    for folder in uncopied:
        with contextlib.suppress(shutil.Error):  # such as a daemon's socket
            shutil.copytree(folder, place, ignore=lambda at, _: uncopied.get(at, ()), dirs_exist_ok=True)
    (place / "objects" / "info").mkdir(parents=True)
    (place / "objects" / "info" / "alternates").write_bytes(os.fsencode((common / "objects").resolve()))
    if (common / "lfs").exists():
        link((common / "lfs").resolve(), place / "lfs")
    config = re.sub(rb"(?m)^\s*(worktree|bare)\s*=.*", b"", (place / "config").read_bytes())
    (place / "config").write_bytes(config + _NO_PUSH)


def make_private(path: Path, tree: Path, follow: bool, keep: bool = True) -> None:
    """Replace each link that leads out of `tree` on the way to `path`, so that a change there stays inside.

    With `follow`, that includes `path` itself, whose content is copied if it is to be kept.
    """
    place = tree
    for part in (path if follow else path.parent).relative_to(tree).parts:
        place = place / part
        if (real := Path(os.path.realpath(place))).is_relative_to(tree):
            continue
        if (inside := entries_of(real, MAX_ENTRIES)) is not None:
            place.unlink()
            place.mkdir()
            for entry in inside:
                link(entry, place / entry.name)
        elif real.is_file() and not keep:
            place.unlink()
            place.touch()
        elif real.is_file() and real.stat().st_size <= MAX_FILE_BYTES:
            place.unlink()
            shutil.copy2(real, place)
        else:
            return
