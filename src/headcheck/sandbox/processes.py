"""Find and end the processes that descend from one.

Run as a program, this is the process of a `Reaper`.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Container
from pathlib import Path

import psutil

from headcheck.support.trees import new_run_folder, remove_tree

NEW_GROUP: int = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # Windows's like of a new session
_PR_SET_CHILD_SUBREAPER = 36
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def descendants(root: psutil.Process) -> list[psutil.Process]:
    """psutil asks every process on the machine for its parent, where Linux can list the children."""
    if not _LISTS_CHILDREN:
        return root.children(recursive=True)
    found = [root]
    for process in found:
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                for child in (thread / "children").read_bytes().split():
                    with contextlib.suppress(psutil.Error):
                        found.append(psutil.Process(int(child)))
    return found[1:]


def kill_tree(pid: int, running: bool = True) -> None:
    """Kill a process, its descendants and its group. The id of one that is not `running` may be another's."""
    with contextlib.suppress(psutil.Error):
        family = [*descendants(psutil.Process(pid)), psutil.Process(pid)] if running else []
        for process in sorted(family, key=lambda process: process.pid == os.getpid()):
            with contextlib.suppress(psutil.Error):
                process.kill()
    if os.name == "posix":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def adopt_orphans(adopt: bool = True) -> None:
    """On Linux, become the parent of each descendant whose own parent ends."""
    ctypes.pythonapi.prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def bind_descendants() -> None:
    """On Windows, which has no group to kill, have every descendant end when this process does."""
    if sys.platform == "win32":
        kernel, limits = ctypes.WinDLL("kernel32"), (ctypes.c_uint32 * 36)()
        limits[4] = _KILL_ON_JOB_CLOSE  # LimitFlags of JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        job = kernel.CreateJobObjectW(None, None)
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))


def has_children() -> bool:
    """Has this process a child, running or not yet reaped?"""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def kill_children(spare: Container[int] = ()) -> None:
    """Kill and reap every child. Their children are then ours, so go on until there is none."""
    while has_children() and (
        victims := [process.pid for process in psutil.Process().children() if process.pid not in spare]
    ):
        for pid in victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in victims:
            os.waitpid(pid, 0)


class Reaper:
    """A temporary folder, and a process that removes it and ends the runs in it, however this one ends."""

    def __init__(self) -> None:
        self.folder = new_run_folder()
        command = [sys.executable, "-P", "-m", __name__, str(self.folder)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True, creationflags=NEW_GROUP
        )

    def toggle(self, pid: int) -> None:
        """Tell it of a run that has started, or of one that has ended."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(b"%d\n" % pid)

    def close(self) -> None:
        self._process.communicate()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    running: set[str] = set()
    for line in sys.stdin:
        running ^= {line}
    for line in running:
        kill_tree(int(line))
    remove_tree(Path(sys.argv[1]))
