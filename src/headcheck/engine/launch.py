"""Start runs: as forks of a warm parent, or, where that is unsafe, as new interpreters."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Protocol, Self

import psutil

from headcheck.engine.cache import Cache
from headcheck.engine.model import Environment
from headcheck.engine.orders import KILL, NEW_PARENT, READY, RUN
from headcheck.sandbox.processes import NEW_GROUP, Reaper, kill_tree
from headcheck.support.errors import HarnessError
from headcheck.support.trees import new_run_folder, remove_tree

_PASSED_ON = (
    *("PATH", "HOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE"),
    *("PYTHONNOUSERSITE", "HEADCHECK_GUARD", "SYSTEMROOT", "WINDIR", "COMSPEC", "PATHEXT", "TEMP"),
    *("USERPROFILE", "APPDATA", "LOCALAPPDATA", "USERNAME", "PROCESSOR_ARCHITECTURE"),
)
_FIXED = {
    "PYTHONHASHSEED": "0",
    # OpenMP hangs in a forked child once it has started threads.
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # lets the parent ask about CUDA without starting it
    "GIT_OPTIONAL_LOCKS": "0",  # or `git status` would write the copy's dates into a worktree's index
}
_NEVER = ("PYTHONOPTIMIZE", "PYTHONDONTWRITEBYTECODE", "PYTEST_ADDOPTS", "PYTEST_CURRENT_TEST")


def variables(environment: Environment) -> dict[str, str]:
    """The environment variables that every run begins with."""
    if environment.native:
        kept = {name: value for name, value in os.environ.items() if name not in _NEVER}
    else:
        kept = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        kept |= {"PYTHONUTF8": "1", "CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        kept |= {"USER": "headcheck"}
    if path := os.environ.get("PYTHONPATH"):
        kept["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in path.split(os.pathsep))
    kept |= dict(environment.variables)
    return kept | _FIXED | {"HYPOTHESIS_STORAGE_DIRECTORY": str(Cache().folder.absolute() / "hypothesis")}


class Process(Protocol):
    """A run that has been started."""

    pid: int | None

    def wait(self, seconds: float) -> int | None:
        """The exit code once the run and all its descendants have ended, else None."""

    def kill(self) -> None: ...


class ParentLostError(HarnessError):
    """The process that was to fork a run has ended."""


class Channel:
    """The judge's end of the line to a process that forks on order."""

    def __init__(self, line: socket.socket, last_words: Callable[[], str]) -> None:
        self._line, self._last_words, self._unread = line, last_words, b""

    def run(self) -> Process:
        """Have it fork a child that carries out the slot's orders."""
        self.send(RUN)
        return _Forked(self)

    def new_parent(self) -> "tuple[Channel, NewParent]":
        """Have it fork a child that begins the slot's orders and then waits on a channel of its own."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # the new channel then ends at once
            socket.send_fds(self._line, [NEW_PARENT], [theirs.fileno()])
        channel = Channel(ours, self._last_words)
        return channel, NewParent(channel)

    def send(self, order: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a process that has gone
            self._line.sendall(order)

    def receive(self, seconds: float) -> dict[bytes, int]:
        """What it says within this time: a child's b"pid", and its b"exit" code. Raises ParentLostError."""
        try:
            self._line.settimeout(seconds)
            data = self._line.recv(256)
        except TimeoutError:
            return {}
        except OSError:
            data = b""
        if not data:
            raise ParentLostError(f"the process that runs the tests has ended: {self._last_words()}")
        *lines, self._unread = (self._unread + data).split(b"\n")
        return {word: int(number) for word, number in map(bytes.split, lines)}

    def close(self) -> None:
        self._line.close()


class _Forked:
    def __init__(self, channel: Channel) -> None:
        self.pid: int | None = None
        self._channel = channel

    def wait(self, seconds: float) -> int | None:
        while said := self._channel.receive(seconds):
            self.pid = said.get(b"pid", self.pid)
            if b"exit" in said:
                return said[b"exit"]
        return None

    def kill(self) -> None:
        self._channel.send(KILL)


class NewParent(_Forked):
    """A process on its way to where it will wait. `wait` returns once it is there, or has ended."""

    is_ready = False

    def wait(self, seconds: float) -> int | None:
        try:
            code = super().wait(seconds)
        except ParentLostError:
            return 1
        self.is_ready = code is not None
        return code

    def kill(self) -> None:
        if self.pid is not None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._channel.close()


class ForkLauncher:
    """Starts a zygote, whose workers fork the runs."""

    def __init__(self, environment: Environment, slots: int) -> None:
        self.folder = new_run_folder()
        (self.folder / "environment").write_bytes(pickle.dumps(environment))
        pairs = [socket.socketpair() for _ in range(slots)]
        self._channels = [Channel(ours, self._last_words) for ours, _ in pairs]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        fds = [theirs.fileno() for _, theirs in pairs]
        self._zygote = subprocess.Popen(
            [sys.executable, "-P", "-m", "headcheck.engine.zygote", str(self.folder), *map(str, fds)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            cwd=self.folder,
            env=variables(environment),
            pass_fds=fds,
            start_new_session=True,
        )
        for _, theirs in pairs:
            theirs.close()

    def start(self, slot: int) -> Process:
        return self._channels[slot].run()

    def worker(self, slot: int) -> Channel | None:
        """The channel to a slot's worker, from which further parents can be forked."""
        return self._channels[slot]

    def _last_words(self) -> str:
        if self._log.closed:
            return "it was closed"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it was killed"

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        with contextlib.suppress(psutil.Error):
            if not psutil.Process(self._zygote.pid).children():  # still warming up
                self._zygote.kill()
        try:
            self._zygote.wait(10)
        except subprocess.TimeoutExpired:
            kill_tree(self._zygote.pid)
            self._zygote.wait()
        self._log.close()
        remove_tree(self.folder)


class Interpreter:
    """A new Python for one run or, if it `stays`, for as many as leave it fit: see `child.resident`."""

    def __init__(self, folder: Path, variables: dict[str, str], reaper: Reaper, stays: bool) -> None:
        line = subprocess.PIPE if stays else subprocess.DEVNULL
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "headcheck.engine.child",
                str(folder),
                *(["--stay"] if stays else []),
            ],
            stdin=line,
            stdout=line,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd=folder.parent,
            env=variables,
            start_new_session=True,
            creationflags=NEW_GROUP,
        )
        self.pid: int | None = self._process.pid
        self.is_ended, self._reaper = False, reaper
        self._answers = threading.Semaphore(0)
        reaper.toggle(self._process.pid)
        if stays:
            threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()
            self.again()

    def _listen(self, line: IO[bytes]) -> None:
        """Windows cannot wait on a pipe for a limited time."""
        with line:
            for said in line:
                if said == READY:  # a test may write to any descriptor
                    self._answers.release()

    def again(self) -> Self:
        """Have it carry out the slot's orders."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # `wait` reports a process that has gone
            self._process.stdin.write(RUN)
        return self

    def wait(self, seconds: float) -> int | None:
        if self._process.stdin and not self.is_ended:
            if self._answers.acquire(timeout=seconds):
                return 0
            seconds = 0
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self.kill()
        return code

    def kill(self) -> None:
        if not self.is_ended:
            self.is_ended = True
            kill_tree(self._process.pid, running=self._process.poll() is None)
            self._process.wait()
            self._reaper.toggle(self._process.pid)
            if self._process.stdin:
                self._process.stdin.close()


class SpawnLauncher:
    """Starts new interpreters."""

    def __init__(self, environment: Environment, slots: int) -> None:
        self._reaper = Reaper()
        self.folder = self._reaper.folder
        (self.folder / "environment").write_bytes(pickle.dumps(environment))
        self._variables = variables(environment)
        self.failing: dict[object, set[str]] = {}  # by suite, what fails on unchanged code in a new one

    def start(self, slot: int, stays: bool = False) -> Interpreter:
        return Interpreter(self.folder / f"{slot:04}", self._variables, self._reaper, stays)

    def worker(self, slot: int) -> Channel | None:
        return None

    def close(self) -> None:
        self._reaper.close()


Launcher = ForkLauncher | SpawnLauncher


def launch(environment: Environment, slots: int) -> Launcher:
    """The launcher that forks, on Linux, and otherwise the one that starts interpreters."""
    forks = sys.platform == "linux" and os.environ.get("HEADCHECK_START_METHOD") != "spawn"
    return (ForkLauncher if forks else SpawnLauncher)(environment, slots)
