"""Decide whether a process that has run the project's code may serve as the parent of many runs.

A fork copies memory and nothing else. So the process must hold nothing that its children would share, and
must have done nothing outside its folder that a later test or a teardown might undo.
"""

import contextlib
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from headcheck.sandbox.monitor import WRITING
from headcheck.sandbox.processes import has_children

MAX_OWN_MEMORY = 2**27  # of a parent in the middle of the suite, of which each slot keeps several
_HARMLESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom", "/proc/")
_STARTS = ("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.spawn")
_REACHES_OUT = frozenset({*_STARTS, "socket.connect", "socket.sendto"})
_CHANGES_A_PATH = frozenset({"open", "os.mkdir", "os.rename", "os.remove", "sqlite3.connect"})
_ASK_THE_SYSTEM = ("platform", "ctypes.util")  # these start a program only to read its answer


def _open_files() -> set[tuple[int, str]]:
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # the listing's own has been closed
            found.add((int(link.name), str(link.readlink())))
    return found


def _shared_memory() -> set[str]:
    return {line for line in Path("/proc/self/maps").read_text().splitlines() if line.split()[1] == "rw-s"}


class Forkable:
    """Watches a process from before the project's code runs in it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._events = f"{folder}{os.sep}", str(folder / "events")
        self._files, self._memory = _open_files(), _shared_memory()
        self._reached_out = False

    def observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook: notes what the project does to the world outside its folder."""
        if event in _REACHES_OUT or (event in _CHANGES_A_PATH and self._writes_outside(event, arguments)):
            self._reached_out = self._reached_out or self._for_the_project()

    def obstacle(self, channel: int, mid_suite: bool) -> str | None:
        """What this process has done that would make the children of a fork behave otherwise than itself."""
        held = {(fd, target) for fd, target in _open_files() - self._files if fd != channel}
        if self._reached_out or has_children():
            return "starts a program, makes a connection or writes outside the project"
        if len(list(Path("/proc/self/task").iterdir())) > 1:
            return "starts a thread or CUDA"
        if not all(target.startswith((*_HARMLESS_FILES, self._events)) for _, target in held):
            return "leaves a file or socket open"
        if not _shared_memory() <= self._memory:
            return "maps shared memory"
        if mid_suite and psutil.Process().memory_full_info().uss > MAX_OWN_MEMORY:
            return "holds much memory"
        return None

    def _writes_outside(self, event: str, arguments: tuple[Any, ...]) -> bool:
        if isinstance(arguments[0], int) or (event == "open" and not arguments[2] & WRITING):
            return False
        path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 (no system call)
        return not path.startswith((self._folder, os.devnull)) and "__pycache__" not in path

    def _for_the_project(self) -> bool:
        """False for what a library does while it is imported, or a plugin while pytest starts."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_filename.startswith(self._folder):
                return True
            module = frame.f_globals.get("__name__")
            if module in _ASK_THE_SYSTEM or (frame.f_code.co_name == "<module>" and module != "__main__"):
                return False
            frame = frame.f_back
        return "PYTEST_CURRENT_TEST" in os.environ  # then it is a plugin's fixture
