"""Ask Linux which files of a folder are opened, since extension modules open them without telling Python."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from headcheck.sandbox.borrowing import MAX_ENTRIES, entries_of
from headcheck.support.trees import is_inside, is_installed

_IN_OPEN, _IN_Q_OVERFLOW = 0x20, 0x4000
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name that follows
MAX_LINKED = 4000  # the most files and folders that are watched behind links


def _watched(top: str, root: str) -> list[str]:
    """The folders under `top`, and what the links under `root` lead to outside it."""
    found, linked = [top], 0
    for folder in found:
        for entry in entries_of(Path(folder), MAX_ENTRIES) or ():
            if not (entry.is_dir() or entry.is_symlink()) or entry.name in ("__pycache__", ".git"):
                continue
            if is_inside(os.path.realpath(entry), top):
                if not entry.is_symlink():
                    found.append(str(entry))
            elif is_inside(folder, root) and linked < MAX_LINKED and not is_installed(entry):
                if os.access(entry, os.R_OK):
                    found.append(str(entry))
                linked += 1
    return found


class OpenedPaths:
    """An inotify watch on a tree. Raises OSError where there is none to be had, or it has lost events."""

    def __init__(self, top: str, root: str) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has inotify")
        folders = _watched(top, root)
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders = {libc.inotify_add_watch(self._events, os.fsencode(f), _IN_OPEN): f for f in folders}
        if -1 in self._folders:
            raise OSError("the system's limit on watches is reached")

    def take(self) -> Iterator[str]:
        """The paths that have been opened since the last call."""
        while True:
            try:
                data, at = os.read(self._events, 2**16), 0
            except BlockingIOError:
                return
            if not data:
                raise OSError("a test has closed the watch")
            while at < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                if mask & _IN_Q_OVERFLOW:
                    raise OSError("more files were opened than the system's queue holds")
                if mask & _IN_OPEN:
                    name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
                    yield f"{self._folders[watch]}/{name}".removesuffix("/")
