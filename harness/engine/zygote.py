"""The warm parent: it imports the heavy libraries once, then keeps one worker for each slot.

A worker forks a child for each run, and ends all that the run left behind. It is told nothing but
"run" and "kill", so no child inherits a trace of an earlier variant. For a project, the worker hands its
channel to a primer, which has started pytest, for as long as the runs are of that one suite.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import select
import signal
import sys
from collections.abc import Container
from pathlib import Path

import psutil

from headcheck.engine.child import main as child
from headcheck.engine.child.primer import REFUSED
from headcheck.engine.child.warm import warm
from headcheck.engine.workspace import Workspace, remove_tree

RUN = b"R"  # any other order ends the run
_PR_SET_CHILD_SUBREAPER = 36
_OTHER_TERMS = 76  # the exit code of a primer that has read an order to run, and is not the one for it


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_children(spare: Container[int] = ()) -> None:
    """Kill and reap every child. Their children are then ours, so go on until there is none."""
    while victims := [process.pid for process in psutil.Process().children() if process.pid not in spare]:
        for pid in victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in victims:
            os.waitpid(pid, 0)


def _run_once(channel: int, wakeup: int, folder: Path) -> None:
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for fd in (channel, wakeup, wakeup + 1):
                os.close(fd)
            child.run(folder)
        finally:
            os._exit(1)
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
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)  # raises when nothing is left, which spares a scan of all processes
            _kill_children()
    os.write(channel, b"exit %d\n" % status)


def _run_primed(channel: int, wakeup: int, folder: Path, terms: bytes) -> int:
    """Let a primer carry out this order and the next. Returns its exit code."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        _kill_children()
        return code
    code = REFUSED
    try:
        _adopt_orphans()
        child.prime(folder, terms)
        if not psutil.Process().children():  # a plugin's own process would not outlive the first run
            gc.freeze()
            code, order = 0, RUN
            while order:
                if order == RUN:
                    if Workspace(folder).priming.read_bytes() != terms:
                        code = _OTHER_TERMS
                        break
                    _run_once(channel, wakeup, folder)
                order = os.read(channel, 1)
    finally:
        os._exit(code)


def _run(channel: int, wakeup: int, folder: Path, refused: set[bytes]) -> None:
    while (terms := Workspace(folder).priming.read_bytes()) not in refused:
        code = _run_primed(channel, wakeup, folder, terms)
        if code == REFUSED:
            refused.add(terms)
        elif code != _OTHER_TERMS:  # the judge is gone, or a test killed the primer
            os._exit(code)
    _run_once(channel, wakeup, folder)


def _start_worker(channel: int, others: list[int], folder: Path) -> int:
    if pid := os.fork():
        return pid
    try:
        for fd in others:
            os.close(fd)
        _adopt_orphans()
        ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        wakeup = max(*ends, channel) + 100  # the pipe's ends go here and just above
        for offset, fd in enumerate(ends):
            os.dup2(fd, wakeup + offset)
            os.close(fd)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup + 1, warn_on_full_buffer=False)
        refused = {b""}
        while order := os.read(channel, 1):
            if order == RUN:
                _run(channel, wakeup, folder, refused)
        os._exit(0)
    finally:
        os._exit(1)  # the parent tells the judge, which would otherwise wait for ever


def serve(folder: Path, channels: list[int]) -> None:
    warm(pickle.loads((folder / "environment").read_bytes()), folder / "warm")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _adopt_orphans()

    def start(slot: int) -> int:
        others = channels[:slot] + channels[slot + 1 :]
        return _start_worker(channels[slot], others, folder / f"{slot:04}")

    workers = {start(slot): slot for slot in range(len(channels))}
    while workers:
        pid, status = os.wait()
        slot = workers.pop(pid, None)
        if slot is not None and status:  # an uncontained test killed its worker
            _kill_children(spare=workers)
            with contextlib.suppress(OSError):
                os.write(channels[slot], b"exit %d\n" % os.waitstatus_to_exitcode(status))
                workers[start(slot)] = slot


if __name__ == "__main__":
    try:
        serve(Path(sys.argv[1]), [int(fd) for fd in sys.argv[2:]])
    finally:
        remove_tree(Path(sys.argv[1]))  # the judge may have been killed
    os._exit(0)
