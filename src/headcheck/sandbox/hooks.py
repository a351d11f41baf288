"""Put what a Python process does outside its workspace to a `Monitor`, from inside that process.

Where there is no supervisor, the Python guard stands in. It sees what Python's audit events show, and so not
what a C library does, or a child program that is not Python.
"""

import contextlib
import errno
import functools
import itertools
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import urllib.parse
from collections.abc import Callable
from os import fsdecode, getpid
from pathlib import Path
from typing import Any

import psutil

from headcheck.sandbox.ledger import Action
from headcheck.sandbox.monitor import Monitor
from headcheck.sandbox.processes import descendants, kill_tree
from headcheck.support.imports import after_import

UNSUPERVISED = (
    "the kernel's sandbox is not available, so only Python's own calls are kept inside the workspace: "
    "what a C library or a child program changes or connects to is not seen"
)
COUNT_EVERY = 8  # starts of a process
# These ask about the machine, or compile a mutant where the unchanged code was in the compiler's cache.
_TOOLS = re.compile(
    r"ldconfig|uname|ver|nvidia-smi|(.*-)?(g?cc|[gc]\+\+|clang(\+\+)?)(-\d+)?|cl|nvcc|ninja|ptxas.*"
)
_REGISTRY = ("CreateKey", "DeleteKey", "DeleteValue", "SetValue", "LoadKey", "SaveKey")
_F_GETPATH = 50  # macOS


def _leader() -> int:
    """The run's first process, which has a session of its own."""
    return os.getsid(0) if sys.platform != "win32" else getpid()


def _path(name: Any, folder: int | None = None) -> str:
    """An audit event's path, which may be a descriptor, or begin at one."""
    if isinstance(name, int):
        name, folder = "", name
    if folder is None or folder < 0:
        return fsdecode(name)
    if sys.platform == "darwin":
        import fcntl

        start = fsdecode(fcntl.fcntl(folder, _F_GETPATH, bytes(1024)).partition(b"\0")[0])
    else:
        start = os.path.realpath(f"/proc/self/fd/{folder}")
    return str(Path(start, fsdecode(name)))


def words_of(command: Any) -> list[str]:
    """The command of an audit event, which is one line or a list of words."""
    if isinstance(command, list | tuple):
        return list(map(fsdecode, command))
    if os.name != "nt":
        return [fsdecode(command)]
    line = re.sub(r'(?is)^.*?cmd\.exe"? /c "(.*)"$', r"\1", fsdecode(command))  # what `shell=True` adds
    return [word.strip('"') for word in re.findall(r'"(?:\\"|[^"])*"|\S+', line)] or [line]


def _audit_connections(windows_events: Any) -> None:
    """On Windows, asyncio connects with no audit event."""
    connect = windows_events.IocpProactor.connect

    def connect_audited(proactor: object, line: socket.socket, address: Any) -> Any:
        sys.audit("socket.connect", line, address)
        return connect(proactor, line, address)

    windows_events.IocpProactor.connect = connect_audited


class PythonGuard:
    """Refuses, with a PermissionError, what the monitor does not allow."""

    def __init__(self, monitor: Monitor, guards_children: bool) -> None:
        self._guards_children = guards_children
        self._monitor, self._lock, self._busy = monitor, threading.RLock(), False
        change = monitor.may_change

        def alter(path: Any, folder: int | None = None) -> bool:
            return change(Action.WRITE, _path(path, folder), follow=True)

        def create(path: Any, folder: int | None) -> bool:
            return change(Action.CREATE, _path(path, folder), creates=True)

        def copy(_: Any, path: Any, *__: Any) -> bool:
            return monitor.may_open(fsdecode(path), os.O_CREAT | os.O_TRUNC)

        self._checks: dict[str, Callable[..., bool]] = {
            "open": lambda path, _, flags: isinstance(path, int) or monitor.may_open(fsdecode(path), flags),
            "shutil.copyfile": copy,
            "_winapi.CopyFile2": copy,
            **{f"winreg.{call}": lambda *_: monitor.may(Action.CALL, "the registry") for call in _REGISTRY},
            "sqlite3.connect": self._may_open_database,
            "os.mkdir": lambda path, _, folder: create(path, folder),
            "os.symlink": lambda _, path, folder: create(path, folder),
            "os.link": lambda old, new, here, there: monitor.may_link(_path(old, here), _path(new, there)),
            "os.rename": lambda old, new, here, there: monitor.may_rename(
                _path(old, here), _path(new, there)
            ),
            **dict.fromkeys(("os.remove", "os.rmdir"), lambda *at: monitor.may_remove(_path(*at))),
            **dict.fromkeys(("os.chmod", "os.chown", "os.utime"), lambda path, *rest: alter(path, rest[-1])),
            **dict.fromkeys(
                ("os.truncate", "os.chflags", "os.setxattr", "os.removexattr"), lambda path, *_: alter(path)
            ),
            **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), self._may_connect),
            "os.kill": lambda pid, number: not number or monitor.may_signal(pid, _leader()),
            "os.killpg": lambda group, number: not number or monitor.may_signal(-group, _leader()),
            "subprocess.Popen": lambda _, command, *__: self._may_start(command),
            **dict.fromkeys(("os.exec", "os.posix_spawn"), lambda _, command, __: self._may_start(command)),
            **dict.fromkeys(("os.system", "os.startfile"), lambda command, *_: self._may_start(command)),
            "os.spawn": lambda _, __, command, ___: self._may_start(command),
        }

    def install(self) -> None:
        """Take effect, for good."""
        checks, ask = self._checks, self._ask

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in checks:
                ask(event, arguments)

        sys.addaudithook(hook)
        if sys.platform == "win32":
            after_import("asyncio.windows_events", _audit_connections)
        if hasattr(os, "register_at_fork"):  # another thread may hold the lock
            os.register_at_fork(
                after_in_child=lambda: vars(self).update(_lock=threading.RLock(), _busy=False)
            )

    def _ask(self, event: str, arguments: tuple[Any, ...]) -> None:
        with self._lock:
            if self._busy:  # the monitor's own work
                return
            self._busy = True
            try:
                allowed = self._checks[event](*arguments)
            except (TypeError, ValueError):  # the call itself will say what is wrong with its arguments
                return
            finally:
                self._busy = False
        if not allowed:
            raise PermissionError(errno.EACCES, "headcheck refused this, as it reaches outside the workspace")

    def _may_open_database(self, database: Any) -> bool:
        path, query = fsdecode(database), ""
        if path.startswith("file:"):
            address = urllib.parse.urlsplit(path)
            path, query = urllib.parse.unquote(address.path), address.query
        if path in ("", ":memory:") or "mode=ro" in query or "mode=memory" in query:
            return True
        files = (path, f"{path}-journal")
        return all(self._monitor.may_open(file, os.O_RDWR | os.O_CREAT) for file in files)

    def _may_connect(self, line: socket.socket, address: Any) -> bool:
        if isinstance(address, tuple) and line.family in (socket.AF_INET, socket.AF_INET6):
            return self._monitor.may_connect(fsdecode(address[0]), address[1])
        return address is None or self._monitor.may_connect_locally(fsdecode(address).replace("\0", "@"))

    def _may_start(self, command: Any) -> bool:
        """What a program does is not seen, so it is known by its name and the outside paths given it."""
        words = words_of(command)
        is_ours = shutil.which(words[0]) == sys.executable and not {"-I", "-E", "-S"} & set(words)
        if (is_ours and self._guards_children) or _TOOLS.fullmatch(Path(words[0]).stem):
            return True
        if os.name == "posix" and (len(words) == 1 or words[1] == "-c"):
            with contextlib.suppress(ValueError):
                words = shlex.split(words[-1]) or words
        named = (word.rpartition("=")[2] for word in words[1:])
        paths = (os.path.realpath(os.path.expanduser(word)) for word in named if word)  # noqa: PTH111
        outside = [path for path in paths if os.path.lexists(path) and not self._monitor.is_free(path)]
        program = Path(words[0]).name
        return self._monitor.may(Action.START, " ".join([program, *outside]))


def note_names(monitor: Monitor) -> None:
    """Note which name gave each address, since one service may answer at another in every run."""
    look_up = socket.getaddrinfo

    @functools.wraps(look_up)
    def look_up_noted(host: Any, port: Any, *arguments: Any, **named: Any) -> Any:
        if not (isinstance(host, str) and host and isinstance(port, int) and 0 <= port < 2**16):
            return look_up(host, port, *arguments, **named)
        # With no port: the C library connects to each address, only to put them in order.
        found = look_up(host, 0, *arguments, **named)
        for address in {entry[4][0] for entry in found} - {host}:
            monitor.ledger.note(Action.RESOLVED, f"{address} {host}")
        return [(*entry[:4], (entry[4][0], port, *entry[4][2:])) for entry in found]

    socket.getaddrinfo = look_up_noted


def count_processes(monitor: Monitor) -> None:
    """End the run as soon as it has more processes than its rules allow. The judge only takes samples."""
    starts, construct = itertools.count(1), subprocess.Popen.__init__

    def count() -> None:
        if next(starts) % COUNT_EVERY == 0:
            with contextlib.suppress(psutil.Error):
                running = len(descendants(psutil.Process(_leader())))
                monitor.ledger.note(Action.PROCESSES, str(running))
                if running > monitor.rules().processes:
                    kill_tree(_leader())

    @functools.wraps(construct)
    def construct_counted(*arguments: Any, **named: Any) -> None:
        count()
        construct(*arguments, **named)

    subprocess.Popen.__init__ = construct_counted  # type: ignore[method-assign]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=count)


def can_supervise() -> bool:
    """Might a supervisor work here? The first call does the slow part of `supervise`."""
    if sys.platform != "linux" or os.environ.get("HEADCHECK_GUARD") == "python":
        return False
    try:
        from headcheck.sandbox import supervisor

        supervisor.prepare()
    except (ImportError, OSError, RuntimeError):  # the last is for want of libseccomp
        return False
    return True


def supervise(folder: Path, forked: Callable[[], None] = lambda: None) -> None:
    """Go on under a supervisor, where there can be one: see `supervisor.start`."""
    if can_supervise():
        from headcheck.sandbox import supervisor

        supervisor.start(folder, forked)


def install(folder: Path, guards_children: bool = False) -> Monitor:
    """Hold this process to the rules of the workspace in `folder`, as far as no supervisor does.

    `guards_children` says that each Python that it starts will call this too.
    """
    monitor = Monitor(folder)
    if not guards_children:  # later, unpickling them would pass for a student's import of headcheck
        monitor.rules()
    note_names(monitor)
    count_processes(monitor)
    if not monitor.ledger.supervised.exists():
        PythonGuard(monitor, guards_children).install()
    return monitor
