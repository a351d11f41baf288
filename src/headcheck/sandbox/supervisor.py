"""On Linux, have the kernel put each call that could reach outside the workspace to a `Monitor`.

A seccomp filter stops the call and asks the supervisor, a process above the runs. It sees C libraries and
child programs, and so knows of every refusal. It needs Linux 5.5, and neither privileges nor Landlock.
"""

import contextlib
import errno
import fcntl
import functools
import os
import platform
import re
import select
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import pyseccomp as seccomp

from headcheck.sandbox import syscalls
from headcheck.sandbox.ledger import Action, Ledger
from headcheck.sandbox.monitor import WRITING, Monitor
from headcheck.sandbox.overlay import Overlay
from headcheck.sandbox.processes import adopt_orphans, kill_children
from headcheck.sandbox.warden import CONTINUE, QUESTION, RECEIVE, SEND

_WAIT_KILLABLE = 32
_SET_FLAGS, _WAKE_ON_THIS_CORE, _ADD_FD = 0x40082104, 1, 0x40182103
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_HANDOVER = socket.MSG_DONTROUTE | socket.MSG_EOR  # marks the one message that is sent before anybody listens

# A path among a call's arguments: the position of its folder's descriptor, and of its name.
Place = tuple[int | None, int | None]
_OPENS: dict[str, tuple[Place, int | None]] = {  # with the position of the flags
    "open": ((None, 0), 1),
    "openat": ((0, 1), 2),
    "creat": ((None, 0), None),
}
_CREATES: dict[str, Place] = {
    **dict.fromkeys(("mkdir", "mknod"), (None, 0)),
    **dict.fromkeys(("mkdirat", "mknodat"), (0, 1)),
    "symlink": (None, 1),
    "symlinkat": (1, 2),
}
_LINKS: dict[str, tuple[Place, Place]] = {"link": ((None, 0), (None, 1)), "linkat": ((0, 1), (2, 3))}
_REMOVES: dict[str, Place] = {"unlink": (None, 0), "rmdir": (None, 0), "unlinkat": (0, 1)}
_RENAMES: dict[str, tuple[Place, Place]] = {
    "rename": ((None, 0), (None, 1)),
    **dict.fromkeys(("renameat", "renameat2"), ((0, 1), (2, 3))),
}
_ALTERS: dict[str, Place] = {
    **dict.fromkeys(("truncate", "chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), (None, 0)),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), (None, 0)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), (0, None)),
    **dict.fromkeys(("fchmodat", "fchmodat2", "fchownat", "utimensat", "futimesat"), (0, 1)),
}
_LINK_FLAGS = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3}
_SIGNALS = {"kill": 1, "tkill": 1, "tgkill": 2, "rt_sigqueueinfo": 1, "pidfd_send_signal": 1}
_SOCKETS = ("connect", "bind", "sendto", "sendmsg", "sendmmsg")
_ADMINISTRATION = (
    *("mount", "umount2", "reboot", "swapon", "swapoff", "settimeofday", "clock_settime", "sethostname"),
    *("init_module", "finit_module", "delete_module"),
)
_ALWAYS_ASKED = (*_CREATES, *_LINKS, *_REMOVES, *_RENAMES, *_ALTERS, *_ADMINISTRATION)


@functools.cache
def _program() -> bytes:
    rules = syscalls.Filter(seccomp.ALLOW)
    rules.add(seccomp.ERRNO(errno.ENOSYS), "io_uring_setup openat2")  # callers then take the older calls
    rules.add(seccomp.NOTIFY, " ".join([*_ALWAYS_ASKED, "creat", "connect", "bind", "sendmmsg"]))
    for flag in (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC):
        rules.add_each(seccomp.NOTIFY, "open", 1, [flag], flag)
        rules.add_each(seccomp.NOTIFY, "openat", 2, [flag], flag)
    for name, position in _SIGNALS.items():
        rules.add(seccomp.NOTIFY, name, seccomp.Arg(position, seccomp.NE, 0))
    rules.add(seccomp.NOTIFY, "sendto", seccomp.Arg(4, seccomp.NE, 0))
    rules.add(seccomp.NOTIFY, "sendmsg", seccomp.Arg(2, seccomp.NE, _HANDOVER))
    return rules.compile()


def _signed(argument: int) -> int:
    return (argument + 2**31) % 2**32 - 2**31


class _Call:
    """A system call that waits for its answer."""

    def __init__(self, key: int, pid: int, name: str, arguments: Sequence[int]) -> None:
        self.key, self.pid, self.name, self.arguments = key, pid, name, arguments

    def read(self, address: int, size: int) -> bytes:
        """The caller's memory, up to the end of what is mapped."""
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def absolute(self, name: str, folder: int = _AT_FDCWD) -> str:
        """A path as the caller means it."""
        if name.startswith("/"):
            name = re.sub(r"^/dev/std(out|err)$", lambda m: f"/dev/fd/{1 if m[1] == 'out' else 2}", name)
            return re.sub(r"^(/proc/(thread-)?self/|/dev/(?=fd/))", f"/proc/{self.pid}/", name)
        start = Path(f"/proc/{self.pid}", "cwd" if folder == _AT_FDCWD else f"fd/{folder}")
        return f"{start.readlink()}/{name}".removesuffix("/")

    def path(self, place: Place) -> str:
        folder, name = (None if position is None else self.arguments[position] for position in place)
        text = os.fsdecode(self.read(name, 4096).partition(b"\0")[0]) if name else ""
        return self.absolute(text, _AT_FDCWD if folder is None else _signed(folder))

    def flags(self) -> int:
        """Of a call that opens a file."""
        position = _OPENS[self.name][1]
        return os.O_CREAT | os.O_WRONLY | os.O_TRUNC if position is None else self.arguments[position]

    def address(self) -> bytes:
        """The socket address that it names, if any."""
        pointer, size = self.arguments[4:6] if self.name == "sendto" else self.arguments[1:3]
        if self.name in ("sendmsg", "sendmmsg"):
            pointer, size = struct.unpack("QI", self.read(pointer, 12))
        return self.read(pointer, min(size % 2**32, 128)) if pointer else b""


def _may_use_socket(monitor: Monitor, call: _Call) -> bool:
    address = call.address()
    family = struct.unpack_from("H", address)[0] if len(address) > 2 else socket.AF_UNSPEC
    if family == socket.AF_UNIX and address[2] == 0:
        name = os.fsdecode(address[2:].replace(b"\0", b"@"))
        return call.name == "bind" or monitor.may_connect_locally(name)
    if family == socket.AF_UNIX:
        path = call.absolute(os.fsdecode(address[2:].partition(b"\0")[0]))
        if call.name == "bind":
            return monitor.may_change(Action.CREATE, path, creates=True)
        return monitor.may_connect_locally(path)
    if family not in (socket.AF_INET, socket.AF_INET6) or call.name == "bind":
        return True
    host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
    return monitor.may_connect(host, int.from_bytes(address[2:4], "big"))


def _is_allowed(monitor: Monitor, call: _Call) -> bool:
    name, arguments = call.name, call.arguments
    if name in _OPENS:
        return monitor.may_open(call.path(_OPENS[name][0]), call.flags())
    if name in _CREATES:
        return monitor.may_change(Action.CREATE, call.path(_CREATES[name]), creates=True)
    if name in _LINKS:
        return monitor.may_link(*map(call.path, _LINKS[name]))
    if name in _REMOVES:
        return monitor.may_remove(call.path(_REMOVES[name]))
    if name in _RENAMES:
        return monitor.may_rename(*map(call.path, _RENAMES[name]))
    if name in _ALTERS:
        on_the_link = name in _LINK_FLAGS and arguments[_LINK_FLAGS[name]] & _AT_SYMLINK_NOFOLLOW
        follow = not (on_the_link or name.startswith("l"))
        return monitor.may_change(Action.WRITE, call.path(_ALTERS[name]), follow=follow)
    if name in _SOCKETS:
        return _may_use_socket(monitor, call)
    if name == "pidfd_send_signal":
        found = re.search(r"Pid:\s*(\d+)", Path(f"/proc/{call.pid}/fdinfo/{arguments[0]}").read_text())
        return found is None or monitor.may_signal(int(found[1]), os.getpid())
    if name in _SIGNALS:
        return monitor.may_signal(_signed(arguments[0]), os.getpid())
    return monitor.may(Action.CALL, name)


def _redirected(overlay: Overlay, call: _Call, listener: int) -> int | None:
    """Carry out a change to an outside file in the overlay, and give the result. None for any other call."""
    name = call.name
    if name in _OPENS and overlay.covers(path := call.path(_OPENS[name][0])) and call.flags() & WRITING:
        opened = os.open(overlay.for_writing(path, keep=not call.flags() & os.O_TRUNC), call.flags(), 0o666)
        try:
            request = struct.pack("QIIII", call.key, 0, opened, 0, call.flags() & os.O_CLOEXEC)
            return int(fcntl.ioctl(listener, _ADD_FD, bytearray(request)))
        finally:
            os.close(opened)
    if name.startswith("mkdir") and overlay.covers(path := call.path(_CREATES[name])):
        overlay.mkdir(path)
    elif name in _REMOVES and overlay.covers(path := call.path(_REMOVES[name])):
        overlay.remove(path)
    elif name in _RENAMES and any(map(overlay.covers, paths := list(map(call.path, _RENAMES[name])))):
        overlay.rename(*paths)
    elif not (name in _ALTERS and name != "truncate" and overlay.covers(call.path(_ALTERS[name]))):
        return None
    return 0


class _Supervisor:
    def __init__(self, folder: Path, listener: int) -> None:
        self._monitor, self._listener = Monitor(folder), listener
        self._overlay = Overlay(self._monitor.is_free, folder) if self._monitor.rules().redirect else None
        asked = (*_OPENS, *_ALWAYS_ASKED, *_SIGNALS, *_SOCKETS)
        self._names = {number: name for name in asked for number in syscalls.numbers(name)}
        self._next_key: int | None = None
        with contextlib.suppress(OSError):  # from Linux 6.6
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CORE)

    def _decide(self, call: _Call) -> tuple[int, int, int]:
        """The call's result, its error, and whether the kernel is to carry it out after all."""
        try:
            if self._overlay and (result := _redirected(self._overlay, call, self._listener)) is not None:
                return result, 0, 0
        except OSError as error:
            return 0, error.errno or errno.EIO, 0
        try:
            allowed = _is_allowed(self._monitor, call)
        except FileNotFoundError:  # the caller has gone, or has no such descriptor
            return 0, errno.EBADF, 0
        except Exception:  # as for a program that hides its memory
            allowed = self._monitor.may(Action.CALL, f"{call.name} on something that could not be seen")
        if allowed:
            return 0, 0, CONTINUE
        return 0, errno.EPERM if call.name in _SIGNALS else errno.EACCES, 0

    def answer(self) -> None:
        """Answer the call that is waiting."""
        question = bytearray(QUESTION.size)
        with contextlib.suppress(OSError):  # it was interrupted, which the next key shows
            fcntl.ioctl(self._listener, RECEIVE, question)
            key, pid, _, number, _, _, *arguments = QUESTION.unpack(question)
            # Keys count up. A signal can make a waiting call fail with EINTR, as it never would without us.
            if self._next_key not in (None, key):
                self._monitor.ledger.note(Action.DISTURBED)
            self._next_key = key
            result, error, flags = self._decide(_Call(key, pid, self._names[number], arguments))
            fcntl.ioctl(self._listener, SEND, bytearray(struct.pack("QqiI", key, result, -error, flags)))
            self._next_key = (key + 1) % 2**64


def _load_filter() -> int:
    try:
        return syscalls.load(_program(), syscalls.NEW_LISTENER | _WAIT_KILLABLE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return syscalls.load(_program(), syscalls.NEW_LISTENER)  # before Linux 5.19


def prepare() -> None:
    """Do the slow part of `start`. Raises OSError if this kernel cannot serve."""
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 5):
        raise OSError("Linux 5.5 is needed")
    _program()


def start(folder: Path, forked: Callable[[], None] = lambda: None) -> None:
    """Fork, and return in the child, which is supervised if the ledger then says so.

    The parent calls `forked`, supervises until the child ends, and then ends all that is left and itself.
    """
    ours, theirs = socket.socketpair()
    if child := os.fork():
        try:
            theirs.close()
            forked()
            _supervise(folder, child, ours)
        finally:
            os._exit(1)
    ours.close()
    with theirs, contextlib.suppress(OSError):
        if theirs.recv(1):
            listener = _load_filter()
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))]
            theirs.sendmsg([b"."], rights, _HANDOVER)
            os.close(listener)
            theirs.recv(1)


def _supervise(folder: Path, child: int, line: socket.socket) -> NoReturn:
    adopt_orphans()
    listeners: list[int] = []
    with line, contextlib.suppress(OSError):
        os.close(os.open(f"/proc/{child}/mem", os.O_RDONLY))  # a machine may forbid this
        line.send(b".")
        listeners = socket.recv_fds(line, 1, 1)[1]
        supervisors = {listener: _Supervisor(folder, listener) for listener in listeners}
        if listeners:
            folder.mkdir(exist_ok=True)
            Ledger(folder).supervised.touch()
    wakeup, alarm = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    os.write(alarm, b".")
    waiting = select.poll()
    for source in (wakeup, *listeners):
        waiting.register(source, select.POLLIN)
    while True:
        for source, event in waiting.poll():
            if source == wakeup:
                os.read(wakeup, 4096)
                _reap(child)
            elif event & select.POLLIN:
                supervisors[source].answer()
            else:
                waiting.unregister(source)


def _reap(child: int) -> None:
    """Collect the processes that have ended. If `child` is one of them, end as it did."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            kill_children()
            if (code := os.waitstatus_to_exitcode(ended[1])) < 0:
                with contextlib.suppress(OSError):  # SIGKILL has no handler to take away
                    signal.signal(-code, signal.SIG_DFL)
                os.kill(os.getpid(), -code)
            os._exit(code)
