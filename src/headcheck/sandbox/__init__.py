"""Containment for student code, entered by a forked child before it runs any of that code.

`policy` says what a run may do, `paths` what it may read, and `syscalls` what it may ask of the kernel.
`linux` applies the three, `warden` watches what the kernel cannot count, and `trial` finds what works here.
"""

import errno
import functools
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headcheck.sandbox import refusals
from headcheck.sandbox.policy import PROTECTIONS, Policy, Protection
from headcheck.support.errors import HarnessError

_ELSEWHERE = "a Linux virtual machine or an ordinary container"
__all__ = ["PROTECTIONS", "Policy", "Protection", "available", "cure", "enter", "prepare", "warden_pid"]


def available() -> list[Protection]:
    """Each protection, and whether it held when a throwaway process tried it."""
    if sys.platform != "linux":
        return [
            Protection(name, False, "needs Linux", "grade on Linux 5.13 or newer") for name in PROTECTIONS
        ]
    return list(_try_each())


def advice(name: str, error_number: int | None, release: str) -> str:
    """The cure for a failed trial of the protection `name`, on the kernel that `uname -r` calls `release`."""
    if "gvisor" in release.lower() or release == "4.4.0":  # the version that gVisor claims to be
        return f"this is gVisor, which has no Landlock whatever Linux it runs on: grade in {_ELSEWHERE}"
    if name == "processes" and error_number == errno.EBUSY:
        if "microsoft" in release.lower():
            return "mirrored networking is in the way: set networkingMode=nat in .wslconfig, and restart WSL"
        return f"another program already supervises this process through seccomp: grade in {_ELSEWHERE}"
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < (5, 13):
        return f"this is Linux {release}: grade on Linux 5.13 or newer"
    if name == "files":
        return "enable Landlock: add it to the kernel's lsm= option, and let a container call it"
    return "install libseccomp, and let a container load seccomp filters of its own"


def cure(missing: Iterable[Protection]) -> str:
    """What would give this machine the protections that it lacks, as one sentence."""
    steps = "; ".join(dict.fromkeys(each.advice for each in missing if each.advice)) or "grade on Linux"
    return f"{steps[0].upper()}{steps[1:]}."


def prepare(policy: Policy) -> None:
    """Do the slow part of `enter` in the parent. Cheap to repeat, and it replaces a warden that has died."""
    if policy.protections:
        with _all_or_nothing():
            from headcheck.sandbox import linux

            linux.prepare(policy)


def enter(policy: Policy, private_dir: Path) -> None:
    """Contain this single-threaded process for good. If this raises, the process must run nothing more."""
    if policy.protections:
        with _all_or_nothing():
            from headcheck.sandbox import linux

            linux.enter(policy, private_dir)
        refusals.record_entry(policy)


def warden_pid() -> int | None:
    """The helper that `prepare` started. A parent that adopts and ends orphans must spare it."""
    linux = sys.modules.get("headcheck.sandbox.linux")
    return linux.WARDEN.pid if linux else None


@contextmanager
def _all_or_nothing() -> Iterator[None]:
    """Turn any failure to apply a protection into a HarnessError, so that no run goes on without it."""
    if sys.platform != "linux":
        raise HarnessError("cannot contain the run: needs Linux")
    try:
        yield
    except Exception as error:
        raise HarnessError(f"cannot contain the run: {error}") from error


@functools.cache
def _try_each() -> tuple[Protection, ...]:
    command = [sys.executable, "-P", "-m", "headcheck.sandbox.trial"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True)
        faults = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        faults = dict.fromkeys(PROTECTIONS, (f"the trial could not be run: {error}", None))
    release = platform.release()
    return tuple(
        Protection(name, False, why, advice(name, number, release)) if why else Protection(name, True, gives)
        for name, gives in PROTECTIONS.items()
        for why, number in [faults[name]]
    )
