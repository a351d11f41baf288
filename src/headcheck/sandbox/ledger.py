"""The files through which the judge gives a run its rules, and learns what it did outside its workspace."""

import contextlib
import enum
import filecmp
import hashlib
import itertools
import json
import os
import pickle
import secrets
import shutil
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headcheck.sandbox.borrowing import MAX_FILE_BYTES
from headcheck.support.trees import is_link, remove_tree, walk


class Action(enum.StrEnum):
    """What a run can do outside its workspace. The values are the words of a report."""

    CREATE = "create"
    WRITE = "write to"
    APPEND = "append to"
    REMOVE = "delete"
    CONNECT = "connect to"
    SIGNAL = "signal"
    START = "start"
    CALL = "call"
    # The rest are notes, which allow nothing.
    REFUSED = "refused"  # an effect, in words
    DISTURBED = "disturbed"  # another run, or the supervisor, got in this one's way
    CACHED = "cached"  # it made this path in a compiler's cache
    LINKED = "linked"  # it gave this outside file a second name
    RESOLVED = "resolved"  # an address, and the name that gave it
    PROCESSES = "processes"  # how many it had


CHANGES = (Action.CREATE, Action.WRITE, Action.APPEND, Action.REMOVE)
ALLOWING = (*CHANGES, Action.CONNECT, Action.SIGNAL, Action.START, Action.CALL)


class Effect(NamedTuple):
    """One thing that a run did. A path is real and absolute."""

    action: Action
    target: str


@dataclass(frozen=True)
class Rules:
    """What one run may do outside its workspace."""

    refuse: bool = True  # what is neither in the allowance nor matches `allow`
    undo: bool = True  # keep copies, so that its changes to files can be taken back
    allowance: frozenset[Effect] = frozenset()  # what the unchanged code did
    allow: tuple[str, ...] = ()  # the user's patterns
    # The local ports and socket names that were in use before the run. None counts all of them as in use.
    services: frozenset[str] | None = None
    processes: int = sys.maxsize
    redirect: bool = False  # its changes to files are made in the workspace instead
    token: str = field(default_factory=secrets.token_hex)  # tells two runs with the same rules apart


class Ledger:
    """The ledger in one workspace's folder. Workspaces in one parent folder take turns at outside files."""

    def __init__(self, folder: Path) -> None:
        self.rules, self._log = folder / "rules", folder / "effects"
        self.supervised = folder / "supervised"  # exists if the kernel reports the run's calls
        self.touched = folder / "touched"  # exists once a run has changed the workspace's copy of the tree
        self.claims, self._name = folder.parent / "claims", folder.name

    def begin(self, rules: Rules) -> None:
        """Prepare for a new run."""
        self._log.write_bytes(b"")
        self.rules.write_bytes(pickle.dumps(rules))

    def note(self, action: Action, target: str = "") -> None:
        """Add an effect. Any process of the run may."""
        with contextlib.suppress(OSError), self._log.open("ab", buffering=0) as log:
            log.write(json.dumps([action, target]).encode() + b"\n")

    def read(self, start: int = 0) -> tuple[list[Effect], int]:
        """The effects from an offset on, and the offset after them."""
        data = b""
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as log:
            log.seek(start)
            data = log.read()
        effects, whole = [], data[: data.rfind(b"\n") + 1]
        for line in whole.splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a full disk cuts lines short
                action, target = json.loads(line)
                effects.append(Effect(Action(action), str(target)))
        return effects, start + len(whole)

    def _claim_of(self, path: str) -> Path:
        return self.claims / hashlib.sha256(os.fsencode(path)).hexdigest()[:24] / self._name

    def claim(self, effect: Effect, save: bool) -> bool:
        """Reserve an outside path until the run ends, and perhaps save a copy. False if another has it."""
        claim, real = self._claim_of(effect.target), Path(effect.target)
        try:
            claim.parent.mkdir(parents=True)
        except FileExistsError:
            return claim.exists()
        claim.mkdir()
        if save and not os.path.lexists(real):
            (claim / "absent").touch()
        elif save and (effect.action is Action.REMOVE or not real.is_dir()):
            try:
                _copy(real, claim / "saved")
            except OSError:
                if effect.action is Action.REMOVE:
                    (claim / "lost").touch()
        return True

    def end(self) -> list[Effect]:
        """The effects of a run that has ended. Each file that was saved is put back."""
        effects, _ = self.read()
        paths = {target: self._claim_of(target) for action, target in effects if action in CHANGES}
        # What was removed with no copy may have been moved, and a new path is then all there is of it.
        may_delete = not any((claim / "lost").exists() for claim in paths.values())
        for path, claim in reversed(paths.items()):
            if claim.exists():
                with contextlib.suppress(OSError):
                    if (claim / "absent").exists() and may_delete:
                        remove_tree(Path(path))
                    elif os.path.lexists(claim / "saved") and not _is_shared_database(path, paths):
                        _restore(claim / "saved", Path(path))
                remove_tree(claim.parent)
        return effects


def _copy(real: Path, saved: Path) -> None:
    """Raises OSError if it is too large, or neither a file, a link nor a folder."""
    is_folder = real.is_dir() and not is_link(real)
    files = walk(real, bool) if is_folder else [real]
    sizes = itertools.accumulate(file.lstat().st_size for file in files)
    if any(size > MAX_FILE_BYTES for size in sizes) or not (is_folder or real.is_file() or real.is_symlink()):
        raise OSError(f"{real} is not copied")
    part = saved.with_name("part")  # the run may be ended meanwhile
    if is_folder:
        shutil.copytree(real, part, symlinks=True)
    else:
        shutil.copy2(real, part, follow_symlinks=False)
    part.rename(saved)


def _is_shared_database(path: str, changed: Container[str]) -> bool:
    """SQLite opens a file for writing even to read it. If the run kept no journal, a change is another's."""
    if not Path(path).is_file() or any(f"{path}-{log}" in changed for log in ("journal", "wal")):
        return False
    with Path(path).open("rb") as file:
        return file.read(15) == b"SQLite format 3"


def _is_open_elsewhere(path: Path) -> bool:
    """Linux gives a lease only on a file that nobody else has open."""
    if sys.platform != "linux":
        return False
    import fcntl

    with path.open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, 23)  # SIGURG: the usual SIGIO would end this process
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _restore(saved: Path, real: Path) -> None:
    if (
        not os.path.lexists(real)
        or saved.is_symlink()
        or real.is_symlink()
        or saved.is_dir() != real.is_dir()
    ):
        remove_tree(real)
        real.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(saved, real)
    elif saved.is_file() and not _is_open_elsewhere(real):
        shutil.copymode(saved, real)
        if not filecmp.cmp(saved, real, shallow=False):
            shutil.copy2(saved, real)
