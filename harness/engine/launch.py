"""Two ways to start a run: a fork of a warm parent, and, where that is unsafe, a new interpreter."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Protocol

import psutil

from headcheck.engine.cache import Cache
from headcheck.engine.model import Environment
from headcheck.engine.workspace import remove_tree
from headcheck.support.errors import HarnessError

_PASSED_ON = (
    *("PATH", "HOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE"),
    *("PYTHONNOUSERSITE", "SYSTEMROOT", "USERPROFILE", "APPDATA", "USERNAME"),
)
_FIXED = {
    "PYTHONHASHSEED": "0",
    # OpenMP hangs in a forked child once it has started threads.
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # lets the parent ask about CUDA without starting it
}
_NEVER = ("PYTHONOPTIMIZE", "PYTHONDONTWRITEBYTECODE", "PYTEST_ADDOPTS", "PYTEST_CURRENT_TEST")


def variables(environment: Environment) -> dict[str, str]:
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
    pid: int | None

    def wait(self, seconds: float) -> int | None:
        """The exit code once the run and all its descendants have ended, else None."""

    def kill(self) -> None: ...


class _Forked:
    def __init__(self, channel: socket.socket, launcher: "ForkLauncher") -> None:
        self.pid: int | None = None
        self._channel, self._launcher, self._unread = channel, launcher, b""
        self._send(b"R")

    def _send(self, order: bytes) -> None:
        with contextlib.suppress(OSError):  # `wait` reports a parent that has gone
            self._channel.sendall(order)

    def wait(self, seconds: float) -> int | None:
        while True:
            try:
                self._channel.settimeout(seconds)
                data = self._channel.recv(256)
            except TimeoutError:
                return None
            except OSError:
                data = b""
            if not data:
                raise HarnessError(
                    f"the process that runs the tests has ended: {self._launcher.last_words()}"
                )
            *lines, self._unread = (self._unread + data).split(b"\n")
            for word, number in map(bytes.split, lines):
                if word == b"exit":
                    return int(number)
                self.pid = int(number)

    def kill(self) -> None:
        self._send(b"K")


class ForkLauncher:
    def __init__(self, environment: Environment, slots: int) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="headcheck-")).resolve()
        (self.folder / "environment").write_bytes(pickle.dumps(environment))
        pairs = [socket.socketpair() for _ in range(slots)]
        self._channels = [ours for ours, _ in pairs]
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
        return _Forked(self._channels[slot], self)

    def last_words(self) -> str:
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
            _kill_tree(self._zygote)
        self._log.close()
        remove_tree(self.folder)


def _kill_tree(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(psutil.Error):
        for descendant in (
            psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ()
        ):
            descendant.kill()
    if os.name == "posix":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


class _Spawned:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.pid: int | None = process.pid
        self._process = process

    def wait(self, seconds: float) -> int | None:
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self.kill()
        return code

    def kill(self) -> None:
        _kill_tree(self._process)


class SpawnLauncher:
    def __init__(self, environment: Environment, slots: int) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="headcheck-")).resolve()
        (self.folder / "environment").write_bytes(pickle.dumps(environment))
        self._variables = variables(environment)

    def start(self, slot: int) -> Process:
        return _Spawned(
            subprocess.Popen(
                [sys.executable, "-P", "-m", "headcheck.engine.child", str(self.folder / f"{slot:04}")],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=self.folder,
                env=self._variables,
                start_new_session=True,
            )
        )

    def close(self) -> None:
        remove_tree(self.folder)


Launcher = ForkLauncher | SpawnLauncher


def launch(environment: Environment, slots: int) -> Launcher:
    forks = sys.platform == "linux" and os.environ.get("HEADCHECK_START_METHOD") != "spawn"
    return (ForkLauncher if forks else SpawnLauncher)(environment, slots)
