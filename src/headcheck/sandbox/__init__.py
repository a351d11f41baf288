"""Containment for student code, entered by a forked child before it runs any of that code.

`policy` says what a run may do, `paths` what it may read, and `syscalls` what it may ask of the kernel.
`linux` applies the three, `warden` watches what the kernel cannot count, and `trial` finds what works here.
"""

import functools
import json
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headcheck.sandbox import refusals
from headcheck.sandbox.advice import advice
from headcheck.sandbox.policy import PROTECTIONS, Policy, Protection
from headcheck.support.errors import HarnessError

__all__ = ["PROTECTIONS", "Policy", "Protection", "available", "cure", "enter", "prepare", "warden_pid"]


def available() -> list[Protection]:
    """Each protection, and whether it held when a throwaway process tried it."""
    if sys.platform != "linux":
        return [
            Protection(name, False, "needs Linux", "grade on Linux 5.13 or newer") for name in PROTECTIONS
        ]
    return list(_try_each())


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
