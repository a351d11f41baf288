"""Try each protection in a throwaway child, and print what went wrong with each as JSON."""

import json
import os
import resource
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from headcheck import sandbox
from headcheck.support.errors import HarnessError

Fault = tuple[str, int | None]

# For each protection, something harmless that works without it and must fail with it.
_FORBIDDEN: dict[str, Callable[[Path], object]] = {
    "files": lambda outside: outside.read_bytes(),
    "network": lambda _: socket.socket(socket.AF_UNIX).close(),
    "system": lambda _: resource.prlimit(os.getppid(), resource.RLIMIT_CORE),
    "processes": lambda _: os.kill(os.getppid(), 0),
    "limits": lambda _: bytearray(128 * 2**20),
}


def _attempt(policy: sandbox.Policy, name: str, folder: Path) -> str:
    sandbox.enter(policy, folder / "private")
    (folder / "private" / name).write_bytes(b"allowed")
    if name == "processes":
        os.kill(os.getpid(), 0)  # the warden can say yes, too
    try:
        _FORBIDDEN[name](folder / "outside")
    except (OSError, MemoryError):
        return ""
    return "the kernel accepted it but does not enforce it"


def _described(error: Exception) -> Fault:
    cause = error.__cause__ or error
    return str(cause), getattr(cause, "errno", None)


def fault(name: str, folder: Path) -> Fault:
    """Why the protection does not hold here, with the error's number. The text is empty if it holds."""
    policy = sandbox.Policy(memory_mib=64, protections=frozenset({name}))
    try:
        sandbox.prepare(policy)
    except HarnessError as error:
        return _described(error)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            try:
                found: Fault = _attempt(policy, name, folder), None
            except Exception as error:
                found = _described(error)
            os.write(writer, json.dumps(found).encode())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        said = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        return f"the process that tried it ended with status {status}", None
    why, number = json.loads(said)
    return why, number


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="headcheck-") as scratch:
        Path(scratch, "private").mkdir()
        Path(scratch, "outside").touch()
        print(json.dumps({name: fault(name, Path(scratch)) for name in sandbox.PROTECTIONS}))
