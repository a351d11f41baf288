"""Containment for student code, entered by a forked child before it runs any of that code.

`policy` says what a run may do, `paths` what it may read, and `syscalls` what it may ask of the kernel.
`linux` applies the three, `warden` watches what the kernel cannot count, and `probe` finds what works here.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headcheck.sandbox.policy import PROTECTIONS, Policy, Protection
from headcheck.support.errors import HarnessError

__all__ = ["PROTECTIONS", "Policy", "Protection", "available", "enter", "prepare", "warden_pid"]


def available() -> list[Protection]:
    """Each protection, and whether it held when a throwaway process tried it."""
    if sys.platform != "linux":
        return [Protection(name, False, "needs Linux") for name in PROTECTIONS]
    return list(_probe())


def prepare(policy: Policy) -> None:
    """Do the slow part of `enter` in the parent. Cheap to repeat, and it replaces a warden that has died."""
    if policy.protections:
        with _no_weaker():
            from headcheck.sandbox import linux

            linux.prepare(policy)


def enter(policy: Policy, private_dir: Path) -> None:
    """Contain this single-threaded process for good. If this raises, the process must run nothing more."""
    if policy.protections:
        with _no_weaker():
            from headcheck.sandbox import linux

            linux.enter(policy, private_dir)


def warden_pid() -> int | None:
    """The helper that `prepare` started. A parent that adopts and ends orphans must spare it."""
    linux = sys.modules.get("headcheck.sandbox.linux")
    return linux.WARDEN.pid if linux else None


@contextmanager
def _no_weaker() -> Iterator[None]:
    if sys.platform != "linux":
        raise HarnessError("cannot contain the run: needs Linux")
    try:
        yield
    except Exception as error:
        raise HarnessError(f"cannot contain the run: {error}") from error


@functools.cache
def _probe() -> tuple[Protection, ...]:
    command = [sys.executable, "-P", "-m", "headcheck.sandbox.probe"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True)
        faults = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        faults = dict.fromkeys(PROTECTIONS, f"the trial could not be run: {error}")
    return tuple(
        Protection(name, not faults[name], faults[name] or gives) for name, gives in PROTECTIONS.items()
    )
