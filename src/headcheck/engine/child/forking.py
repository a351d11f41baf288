"""Wait as a parent: fork a child for each order from the judge, and end all that the child leaves behind."""

import contextlib
import ctypes
import os
import select
import signal
import socket
from pathlib import Path

from headcheck.engine.orders import NEW_PARENT, RUN
from headcheck.sandbox.processes import adopt_orphans, has_children, kill_children

_MADV_COLLAPSE = 25  # Linux 6.1 and later; elsewhere the call fails and nothing changes


def use_huge_pages() -> None:
    """Merge the heap's pages, since a fork copies an entry for each page and an exit frees them."""
    size = 2**21
    for fields in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if fields[1] == "rw-p" and fields[5:] in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in fields[0].split("-"))
            start, end = start + -start % size, end - end % size
            if start < end:
                ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def serve(channel: int) -> int | None:
    """Carry out orders until the judge closes the channel, and then exit. Only a child returns.

    A child that is to carry out a run returns None. One that is to become a parent returns its own channel.
    """
    adopt_orphans()
    line = socket.SocketType(fileno=channel)  # a suite may have replaced socket.socket
    wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.siginterrupt(signal.SIGCHLD, False)  # a call may be waiting for the supervisor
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
        # Even if it has ended: by this call the supervisor learns whether the run's last one was interrupted.
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if has_children():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            kill_children()
    os.write(channel, b"exit %d\n" % status)
