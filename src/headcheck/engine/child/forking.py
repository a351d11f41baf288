"""Wait as a parent: fork a child for each order from the judge, and end all that the child leaves behind."""

import contextlib
import ctypes
import functools
import os
import select
import signal
import socket
from collections.abc import Container
from pathlib import Path

import psutil

from headcheck.engine.orders import NEW_PARENT, RUN

_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25  # Linux 6.1 and later; elsewhere the call fails and nothing changes


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def adopt_orphans(adopt: bool = True) -> None:
    """Become the parent of each descendant whose own parent ends."""
    _libc().prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def use_huge_pages() -> None:
    """Merge the heap's pages, since a fork copies an entry for each page and an exit frees them."""
    size = 2**21
    for fields in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if fields[1] == "rw-p" and fields[5:] in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in fields[0].split("-"))
            start, end = start + -start % size, end - end % size
            if start < end:
                _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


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


def serve(channel: int) -> int | None:
    """Carry out orders until the judge closes the channel, and then exit. Only a child returns.

    A child that is to carry out a run returns None. One that is to become a parent returns its own channel.
    """
    adopt_orphans()
    line = socket.SocketType(fileno=channel)  # a suite may have replaced socket.socket
    wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    earlier = signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    try:
        while True:
            order, passed, _, _ = socket.recv_fds(line, 1, 1)  # type: ignore[arg-type]
            if not order:
                os._exit(0)
            if order == NEW_PARENT and _detach(passed[0]):
                break
            if order == RUN:
                if not (pid := os.fork()):
                    break
                _supervise(pid, channel, wakeup)
    except BaseException:  # it must not unwind into the pytest session that this parent may be in
        os._exit(1)
    os.setsid()
    signal.set_wakeup_fd(earlier)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
    line.close()
    os.close(wakeup)
    os.close(alarm)
    return passed[0] if passed else None


def announce_ready(channel: int) -> None:
    """Tell the judge that a new parent has reached the point where it waits."""
    os.write(channel, b"exit 0\n")


def _detach(channel: int) -> bool:
    """Fork a process that the zygote adopts, so that it outlives our runs. True in that process."""
    adopt_orphans(False)
    if pid := os.fork():
        os.waitpid(pid, 0)
        adopt_orphans()
        os.close(channel)
        return False
    if os.fork():
        os._exit(0)
    adopt_orphans()
    os.set_inheritable(channel, False)
    os.write(channel, b"pid %d\n" % os.getpid())
    return True


def _supervise(pid: int, channel: int, wakeup: int) -> None:
    """Wait for a run to end, or for the order to end it."""
    try:
        os.write(channel, b"pid %d\n" % pid)
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if channel in select.select([channel, wakeup], [], [])[0]:
                break  # told to kill, or the judge is gone
            os.read(wakeup, 4096)
    finally:
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        kill_children()
    os.write(channel, b"exit %d\n" % status)
