"""A small process beside each warm parent, for the limits that the kernel keeps for no single run.

RLIMIT_NPROC counts by user and exempts root, and cgroups and quotas need privileges. So seccomp asks the
warden before a run starts a task or sends a signal, and it samples each run's disk use and total memory.
It is run as a script, needs only the standard library, and ends with the process that started it.
"""

import errno
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

SAMPLE_SECONDS = 0.05
ENTRY_BYTES = 4096  # the least that a file is charged, so that empty ones run out too

RECEIVE, SEND = 0xC0502100, 0xC0182101  # SECCOMP_IOCTL_NOTIF_RECV and _SEND
CONTINUE = 1
QUESTION = struct.Struct("QIIiIQ6Q")
_QUOTAS = struct.Struct("3Q")


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:  # noqa: PTH123 (pathlib would double the start-up)
            return file.read()
    except OSError:
        return b""


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name; none if the process is gone."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _alive(pid: int) -> bool:
    fields = _status(pid)
    return bool(fields) and (fields[0] != b"Z" or int(fields[17]) > 1)


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


@dataclass
class ContainedRun:
    """One contained process group, named by its leader."""

    leader: int
    max_tasks: int
    max_memory: int
    max_disk: int
    folder: bytes
    tasks: int = 1  # at most this many; counted afresh only on reaching the limit
    alone: bool = True

    def members(self) -> list[int]:
        if self.alone:
            return [self.leader]
        pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())
        return [pid for pid in pids if _group(pid) == self.leader]

    def may_start(self) -> bool:
        self.alone = False
        if self.tasks >= self.max_tasks:
            self.tasks = sum(int(fields[17]) for fields in map(_status, self.members()) if fields)
        if self.tasks >= self.max_tasks:
            return False
        self.tasks += 1
        return True

    def signal_error(self, target: int) -> int:
        if target in (0, -self.leader):
            return 0
        group = _group(target) if target > 0 else -1
        if group is None:
            return errno.ESRCH
        return 0 if group == self.leader else errno.EPERM

    def over_quota(self) -> bool:
        members = self.members()
        if len(members) > 1 and sum(map(_own_memory, members)) > self.max_memory:
            return True
        return _folder_bytes(self.folder, self.max_disk) + _unnamed_bytes(members) > self.max_disk

    def end(self) -> None:
        with suppress(OSError):
            os.killpg(self.leader, signal.SIGKILL)


def _own_memory(pid: int) -> int:
    """What the process shares with nobody, so the warm parent's pages are not charged."""
    _, found, rest = _read(pid, "smaps_rollup").partition(b"Private_Dirty:")
    return int(rest.split()[0]) * 1024 if found else 0


def _folder_bytes(folder: bytes, limit: int) -> int:
    total, folders = 0, [folder]
    while folders and total <= limit:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        total += max(entry.stat(follow_symlinks=False).st_blocks * 512, ENTRY_BYTES)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    if total > limit:
                        break
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # a folder that cannot be measured could hold anything
            return limit + 1
    return total


def _unnamed_bytes(members: list[int]) -> int:
    """The size of files that are deleted but still open."""
    sizes = {}
    for pid in members:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if (info := entry.stat()).st_nlink == 0:
                        sizes[info.st_dev, info.st_ino] = info.st_blocks * 512
    return sum(sizes.values())


def _answer(listener: int, run: ContainedRun, starts: list[int]) -> None:
    question = bytearray(QUESTION.size)
    with suppress(OSError):  # the caller was killed or interrupted meanwhile
        fcntl.ioctl(listener, RECEIVE, question)
        key, _, _, call, _, _, first, *_ = QUESTION.unpack(question)
        if call in starts:
            error = 0 if run.may_start() else errno.EAGAIN
        else:
            error = run.signal_error((first + 2**31) % 2**32 - 2**31)  # the kernel reads a 32-bit pid
        fcntl.ioctl(listener, SEND, bytearray(struct.pack("QqiI", key, 0, -error, 0 if error else CONTINUE)))


def _admit(inbox: socket.socket) -> dict[int, ContainedRun]:
    """The next run, by its listener. The kernel vouches for the sender's ids."""
    message, extras, _, _ = inbox.recvmsg(8192, 1024)
    parts = {kind: data for _, kind, data in extras}
    pid, uid, _ = struct.unpack("iII", parts[socket.SCM_CREDENTIALS])
    listeners = [number for (number,) in struct.iter_unpack("i", parts.get(socket.SCM_RIGHTS, b""))]
    if uid == os.getuid() and len(listeners) == 1 and len(message) > _QUOTAS.size:
        tasks, memory, disk = _QUOTAS.unpack_from(message)
        return {listeners[0]: ContainedRun(pid, tasks, memory, disk, message[_QUOTAS.size :])}
    for listener in listeners:
        os.close(listener)
    return {}


def serve(inbox: socket.socket, owner: int, starts: list[int]) -> None:
    """Answer the runs' questions and sample their quotas, until the process `owner` ends."""
    runs: dict[int, ContainedRun] = {}
    waiting = select.poll()
    waiting.register(inbox, select.POLLIN)
    sampled = time.monotonic()
    try:
        while True:
            for source, event in waiting.poll(1000 * (SAMPLE_SECONDS if runs else 0.5)):
                if source == inbox.fileno():
                    for listener, run in _admit(inbox).items():
                        runs[listener] = run
                        waiting.register(listener, select.POLLIN)
                elif event & select.POLLIN:
                    _answer(source, runs[source], starts)
                elif event & (select.POLLHUP | select.POLLNVAL):  # its last task is gone
                    waiting.unregister(source)
                    os.close(source)
                    del runs[source]
            if time.monotonic() - sampled >= SAMPLE_SECONDS:
                if not _alive(owner):
                    return
                for run in runs.values():
                    if not _alive(run.leader) or run.over_quota():
                        run.end()
                sampled = time.monotonic()
    finally:  # no run goes on unwatched
        for run in runs.values():
            run.end()


if __name__ == "__main__":
    if child := os.fork():  # so that the warm parent has no child but its runs
        print(child)
    else:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        serve(socket.socket(fileno=0), **json.loads(sys.argv[1]))
