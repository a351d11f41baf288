"""Apply a policy with Landlock, seccomp and resource limits.

None needs a privilege or a namespace, so root in a container and a plain user take the same path.
"""

import ctypes
import functools
import json
import os
import resource
import socket
import struct
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import py_landlock as landlock
from py_landlock import AccessFs

from headcheck.sandbox import paths, renaming, semaphores
from headcheck.sandbox.policy import Policy

_LIBC = ctypes.CDLL(None, use_errno=True)
_MIB = 2**20
_OPEN_FILES = 1024
_PR_SET_NO_NEW_PRIVS = 38
_M_ARENA_MAX = -8
_CAPABILITY_VERSION_3 = 0x20080522

_READ_FILE = int(AccessFs.READ_FILE | AccessFs.EXECUTE)
_READ_TREE = _READ_FILE | int(AccessFs.READ_DIR)
_NULL = int(AccessFs.READ_FILE | AccessFs.WRITE_FILE)
_DEVICES = int(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK | AccessFs.IOCTL_DEV)
_RIGHTS_IN_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # 16 from version 5 on


@dataclass(frozen=True)
class _Plan:
    ruleset: landlock.RulesetAttr | None
    grants: tuple[tuple[bytes, int], ...]
    filters: tuple[bytes, ...]


class _Warden:
    """The parent's handle on its warden. Children find it by name, so they need inherit no descriptor."""

    pid: int | None = None
    address = ""

    def connect(self) -> socket.socket:
        line = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            line.connect(self.address)
        except OSError:
            line.close()
            raise OSError("the warden is not running: call prepare() before the fork") from None
        return line

    def ensure(self) -> None:
        try:
            self.connect().close()
        except OSError:
            self._start()

    def _start(self) -> None:
        from headcheck.sandbox import syscalls

        address = f"\0headcheck-{uuid.uuid4().hex}"
        setup = json.dumps({"owner": os.getpid(), "starts": syscalls.numbers(syscalls.STARTS)})
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("warden.py")), setup]
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
            inbox.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            inbox.bind(address)
            done = subprocess.run(
                command, stdin=inbox.fileno(), capture_output=True, text=True, start_new_session=True, cwd="/"
            )
        if done.returncode:
            raise OSError(f"the warden did not start: {done.stderr.strip()[-200:]}")
        self.pid, self.address = int(done.stdout), address


WARDEN = _Warden()


def prepare(policy: Policy) -> None:
    """Compile the policy, and start the warden if the policy needs one."""
    _plan(policy.hidden, policy.readable, policy.protections)
    if "processes" in policy.protections:
        WARDEN.ensure()


def enter(policy: Policy, private_dir: Path) -> None:
    """Apply the policy to this process, which may then write only in `private_dir`."""
    plan = _plan(policy.hidden, policy.readable, policy.protections)
    private = str(private_dir.resolve(strict=True))
    if Path("/proc/self/task").stat().st_nlink > 3:
        raise OSError("the process has other threads, which would stay free")
    os.environ["TMPDIR"] = tempfile.tempdir = _scratch(private)
    if "limits" in policy.protections:
        _limit(policy)
    if policy.protections == {"limits"}:
        return
    _check(_LIBC.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))), "no_new_privs")
    if plan.ruleset:
        _restrict_files(plan.ruleset, plan.grants, private)
        if not plan.ruleset.handled_access_fs & AccessFs.REFER:
            renaming.rename_by_copying()
        semaphores.share_by_forking()
    if "system" in policy.protections:
        _drop_capabilities(private)
    if not plan.filters:
        return
    from headcheck.sandbox import syscalls

    if "processes" not in policy.protections:
        for program in plan.filters:
            syscalls.load(program)
        return
    if os.getpgrp() != os.getpid():
        os.setsid()
    with WARDEN.connect() as line:
        for program in plan.filters[:-1]:
            syscalls.load(program)
        listener = syscalls.load(plan.filters[-1], syscalls.NEW_LISTENER)
        quotas = struct.pack("3Q", policy.processes, policy.memory_mib * _MIB, policy.disk_mib * _MIB)
        socket.send_fds(line, [quotas + os.fsencode(private)], [listener])
        os.close(listener)


def _scratch(private: str) -> str:
    """Where temporary files go: the caller's choice, if the run will be able to write there."""
    chosen = os.environ.get("TMPDIR", "")
    return chosen if os.path.realpath(chosen).startswith(private + "/") and chosen else private


@functools.lru_cache(maxsize=64)
def _plan(hidden: tuple[str, ...], readable: tuple[str, ...], protections: frozenset[str]) -> _Plan:
    ruleset, grants, guard_truncation = None, [], False
    if "files" in protections:
        version = int(landlock.get_abi_version())
        guard_truncation = version < 3
        ruleset = landlock.RulesetAttr(handled_access_fs=2 ** _RIGHTS_IN_VERSION.get(version, 16) - 1)
        found = paths.readable(Policy(hidden, readable))
        grants = [
            *((path, _READ_TREE) for path in found.trees),
            *((path, _READ_FILE) for path in found.files),
            *((path, int(AccessFs.READ_DIR)) for path in found.listings),
            (os.devnull, _NULL),
        ]
    filters = []
    if guard_truncation or protections - {"files", "limits"}:
        from headcheck.sandbox import syscalls

        if "system" in protections:
            filters.append(syscalls.allow_list(protections))
        filters.append(syscalls.exceptions(protections, guard_truncation))
    return _Plan(ruleset, tuple((os.fsencode(path), rights) for path, rights in grants), tuple(filters))


def _limit(policy: Policy) -> None:
    mapped = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    for kind, wanted in (
        (resource.RLIMIT_AS, mapped + policy.memory_mib * _MIB),
        (resource.RLIMIT_CPU, policy.cpu_seconds),
        (resource.RLIMIT_FSIZE, policy.file_mib * _MIB),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        ceiling = resource.getrlimit(kind)[1]
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (value, value))
    if hasattr(_LIBC, "mallopt"):  # or glibc reserves 64 MiB of the allowance for each thread
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def _restrict_files(
    attributes: landlock.RulesetAttr, grants: tuple[tuple[bytes, int], ...], private: str
) -> None:
    ruleset = landlock.create_ruleset(attributes)
    own = (
        (os.fsencode(private), attributes.handled_access_fs & ~_DEVICES),
        (b"/proc/self/", _READ_TREE),
    )
    for path, rights in (*grants, *own):
        try:
            place = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except (FileNotFoundError, PermissionError):  # gone since `prepare`, or closed to us anyway
            continue
        landlock.add_rule(ruleset, landlock.PathBeneathAttr(rights, place))
        os.close(place)
    landlock.restrict_self(ruleset, None)
    os.close(ruleset)


def _drop_capabilities(private: str) -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _check(_LIBC.capset(header, ctypes.create_string_buffer(24)), "capset")
    # Root now meets file permissions like anyone. Failing imports would be blamed on the student.
    for path in (private, os.__file__, landlock.__file__, __file__):
        try:
            os.close(os.open(path, os.O_PATH))
        except PermissionError:
            raise OSError(f"{path} is closed to root without its capabilities: run as its owner") from None


def _check(result: int, name: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name} was refused: {os.strerror(number)}")
    return result
