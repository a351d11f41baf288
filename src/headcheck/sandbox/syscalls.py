"""The seccomp filters, compiled by libseccomp once so that a child only has to load them."""

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import termios
from collections.abc import Iterable

import pyseccomp as seccomp

# Anything else fails as if the kernel lacked it, which libraries take as the cue for an older call.
_ORDINARY = """
    access alarm arch_prctl brk capget chdir clock_getres clock_gettime clock_nanosleep clone clone3 close
    close_range copy_file_range creat dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait
    epoll_pwait2 epoll_wait eventfd eventfd2 execve execveat exit exit_group faccessat faccessat2 fchdir
    fdatasync fgetxattr flistxattr fork fstat fstatfs fsync ftruncate futex get_mempolicy get_robust_list
    getcpu getcwd getdents getdents64 getegid geteuid getgid getgroups getitimer getpeername getpgid getpgrp
    getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid getsockname
    getsockopt gettid gettimeofday getuid getxattr kill lgetxattr link linkat listxattr llistxattr lseek
    lstat madvise mbind membarrier mkdir mkdirat mknod mknodat mmap mprotect mremap msync munmap nanosleep
    newfstatat open openat pause pipe pipe2 poll ppoll pread64 preadv preadv2 pselect6 pwrite64 pwritev
    pwritev2 read readlink readlinkat readv recvfrom recvmmsg recvmsg rename renameat renameat2
    restart_syscall rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
    rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_getparam sched_getscheduler sched_yield seccomp select sendfile sendmmsg sendmsg
    sendto set_robust_list set_tid_address setitimer setpgid setrlimit setsid setsockopt shutdown
    sigaltstack signalfd signalfd4 socketpair stat statfs statx symlink symlinkat sysinfo tgkill time
    timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
    timerfd_settime times tkill truncate umask uname unlink unlinkat vfork wait4 waitid write writev
"""
_NETWORK = "accept accept4 bind connect listen socket"
# Landlock does not govern these, so on an outside file they would carry state. They succeed and do nothing.
_METADATA = """
    chmod fchmod fchmodat fchmodat2 chown fchown fchownat lchown utime utimes futimesat setxattr
    fsetxattr lsetxattr removexattr fremovexattr lremovexattr flock fadvise64
"""
_LOCKS = (fcntl.F_SETLK, fcntl.F_SETLKW, 37, 38)  # the last two are F_OFD_SETLK and F_OFD_SETLKW
_FCNTLS = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL)
_IOCTLS = (
    termios.TCGETS,
    termios.TIOCGWINSZ,
    termios.FIONREAD,
    termios.FIONBIO,
    termios.FIOCLEX,
    termios.FIONCLEX,
)
_PRCTLS = (1, 15, 16, 23)  # PR_SET_PDEATHSIG, PR_SET_NAME, PR_GET_NAME, PR_CAPBSET_READ
_NEW_NAMESPACES = (1 << 17, *(1 << bit for bit in range(25, 31)))
_CLONE_PARENT = 1 << 15

STARTS = "clone fork vfork"
SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"

_REFUSE = seccomp.ERRNO(errno.EPERM)
_ABSENT = seccomp.ERRNO(errno.ENOSYS)
_IGNORE = seccomp.ERRNO(0)
_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
NEW_LISTENER = 8


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def load(program: bytes, flags: int = 0) -> int:
    """Apply a filter to this process and its descendants, which can then gain no privileges."""
    _LIBC.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    described = _Program(len(program) // 8, program)
    arguments = map(ctypes.c_long, (*numbers("seccomp"), _SET_MODE_FILTER, flags))
    if (result := _LIBC.syscall(*arguments, ctypes.byref(described))) < 0:
        raise OSError(ctypes.get_errno(), f"seccomp was refused: {os.strerror(ctypes.get_errno())}")
    return int(result)


def numbers(names: str) -> list[int]:
    """The numbers of those calls that this architecture has."""
    found = (seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) for name in names.split())
    return [number for number in found if number >= 0]


class Filter:
    """A filter that is being built. Calls are named in one string."""

    def __init__(self, default: int) -> None:
        self.rules = seccomp.SyscallFilter(default)
        with contextlib.suppress(OSError):  # gVisor refuses this, and then only the calling thread is killed
            self.rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)

    def add(self, action: int, names: str, *conditions: object) -> None:
        for number in numbers(names):
            self.rules.add_rule(action, number, *conditions)

    def add_each(
        self, action: int, names: str, index: int, values: Iterable[int], mask: int = 2**32 - 1
    ) -> None:
        for value in values:
            self.add(action, names, seccomp.Arg(index, seccomp.MASKED_EQ, mask, value))

    def compile(self) -> bytes:
        reader, writer = os.pipe()  # a program is at most 32 KiB, and these are under a page
        with os.fdopen(reader, "rb") as source:
            with os.fdopen(writer, "wb") as sink:
                self.rules.export_bpf(sink)
            return source.read()


def allow_list(protections: frozenset[str]) -> bytes:
    """Only what ordinary programs need. Loaded first, so that `exceptions` chooses the error numbers."""
    rules = Filter(_ABSENT)
    rules.add(seccomp.ALLOW, _ORDINARY)
    if "network" not in protections:
        rules.add(seccomp.ALLOW, _NETWORK)
    rules.add_each(seccomp.ALLOW, "fcntl", 1, _FCNTLS)
    rules.add_each(seccomp.ALLOW, "ioctl", 1, _IOCTLS)
    rules.add_each(seccomp.ALLOW, "prctl", 0, _PRCTLS)
    rules.add_each(seccomp.ALLOW, "prlimit64 sched_setaffinity", 0, [0])  # on itself
    return rules.compile()


def exceptions(protections: frozenset[str], guard_truncation: bool) -> bytes:
    """Calls that are refused, ignored or put to the warden."""
    rules = Filter(seccomp.ALLOW)
    rules.add(_ABSENT, "io_uring_setup")  # its operations would pass by every filter
    if guard_truncation:  # Landlock governs it only from Linux 6.2
        rules.add(_ABSENT, "truncate openat2")
        unwritable = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE]
        rules.add_each(_REFUSE, "open", 1, unwritable, os.O_TRUNC | os.O_ACCMODE)
        rules.add_each(_REFUSE, "openat", 2, unwritable, os.O_TRUNC | os.O_ACCMODE)
    if "network" in protections:
        rules.add(_REFUSE, _NETWORK)
        rules.add(_REFUSE, "socketpair", seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
        # One end of a datagram pair can still send to any named socket.
        rules.add_each(_REFUSE, "socketpair", 1, [socket.SOCK_DGRAM, socket.SOCK_RAW], 0xF)
    if "system" in protections:
        rules.add(_IGNORE, _METADATA)
        # With no times given it must fail: `Path.touch` takes success to mean that the file exists.
        rules.add(_IGNORE, "utimensat", seccomp.Arg(2, seccomp.NE, 0))
        rules.add(_REFUSE, "utimensat", seccomp.Arg(2, seccomp.EQ, 0))
        rules.add_each(_IGNORE, "fcntl", 1, _LOCKS)
    if protections & {"system", "processes"}:
        rules.add(_ABSENT, "seccomp clone3")  # clone3 keeps its flags where a filter cannot read them
    if "processes" in protections:
        rules.add(_ABSENT, "pidfd_send_signal")
        rules.add(_IGNORE, "setsid setpgid")  # the run stays one process group, to be counted and ended
        rules.add(seccomp.NOTIFY, f"fork vfork {SIGNALS}")
        unusual = sum(_NEW_NAMESPACES) | _CLONE_PARENT
        rules.add_each(seccomp.NOTIFY, "clone", 0, [0], unusual)
    if protections & {"system", "processes"}:
        for flag in (*_NEW_NAMESPACES, _CLONE_PARENT):
            rules.add_each(_REFUSE, "clone", 0, [flag], flag)
    return rules.compile()
