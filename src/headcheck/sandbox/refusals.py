"""Recognise an error that containment caused, to tell a student why code that works at home failed."""

import errno
import socket
import traceback
from collections.abc import Iterator

from headcheck.sandbox.policy import Policy

_entered: list[Policy] = []


def record_entry(policy: Policy) -> None:
    """Note that this process is now contained."""
    _entered.append(policy)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _rule(error: BaseException, policy: Policy) -> tuple[str, str] | None:
    """The protection that gives such an error, and its rule."""
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, socket.gaierror):
        return "network", "there is no network"
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, EOFError) and "multiprocessing.managers" in modules:
        return "network", "a Manager needs a socket"
    if type(error) is RuntimeError and "unable to open shared memory object" in str(error):
        return "files", "there is no /dev/shm, which shared tensors and a DataLoader's workers need"
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return "limits", f"a run may use {policy.memory_mib:,} MiB of memory"
    rules: dict[int | None, tuple[str, str]] = {
        errno.EACCES: ("files", "a run may read only Python and its own folder, and write only in its own"),
        errno.EPERM: ("network", "there is no network, and a run may not act on other processes"),
        errno.ENOSYS: ("system", "a run has only the system calls of an ordinary program"),
        errno.EAGAIN: ("processes", f"a run may have {policy.processes} processes and threads"),
        errno.EFBIG: ("limits", f"a file may hold {policy.file_mib:,} MiB"),
    }
    return rules.get(number)


def explain(error: BaseException) -> str | None:
    """A sentence on the rule that this error ran into; None if containment did not cause it."""
    for policy in _entered:
        for protection, rule in filter(None, (_rule(link, policy) for link in _chain(error))):
            if protection in policy.protections:
                return f"the grader's containment refused this: {rule}"
    return None
