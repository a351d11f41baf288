"""Running someone's scorer once, within limits, and ending all that it started."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Literal

import psutil

from headcheck.support.errors import UsageError

MAX_OUTPUT_BYTES = 16 * 2**20  # of each stream
_STDERR_KEPT = 2000  # bytes
_MARK = "HEADCHECK_SCORER_RUN"

Limit = Literal["timeout", "flood"]


@dataclass(frozen=True)
class ScorerRun:
    """What a scorer printed, and how it ended."""

    stdout: bytes
    stderr: str  # its end
    status: int
    stopped: Limit | None


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _wait(process: "subprocess.Popen[bytes]", outputs: Sequence[IO[bytes]], timeout: float) -> Limit | None:
    deadline = time.monotonic() + timeout
    while True:
        ended = process.poll() is not None
        if max(map(_size, outputs)) > MAX_OUTPUT_BYTES:
            return "flood"
        if ended:
            return None
        if time.monotonic() > deadline:
            return "timeout"
        time.sleep(0.005)


def _strays(mark: str, older: set[int]) -> list[psutil.Process]:
    """The processes that the scorer left behind.

    A daemon leaves the process group and loses its parent, but keeps its environment.
    """
    found = []
    for pid in set(psutil.pids()) - older:
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(_MARK) == mark:
                found.append(process)
    return found


def _end(process: "subprocess.Popen[bytes]", mark: str, older: set[int]) -> None:
    victims = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            victims = psutil.Process(process.pid).children(recursive=True)
    if os.name == "posix":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    deadline = time.monotonic() + 5
    while (victims := victims + _strays(mark, older)) and time.monotonic() < deadline:
        while victims:
            with contextlib.suppress(psutil.Error):
                victims.pop().kill()


def run_scorer(command: Sequence[str], stdin: bytes, timeout: float) -> ScorerRun:
    """Run a scorer on this input, within the limits on time and output.

    The streams are files, so neither side can block the other, whenever the scorer reads or writes.
    """
    mark, older = uuid.uuid4().hex, set(psutil.pids())
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        given.write(stdin)
        given.seek(0)
        try:
            process = subprocess.Popen(
                command,
                stdin=given,
                stdout=out,
                stderr=err,
                env=os.environ | {_MARK: mark},
                start_new_session=True,
            )
        except OSError as error:
            advice = "; give the command as separate words, without quotes" if " " in command[0] else ""
            raise UsageError(f"{command[0]}: cannot be run: {error.strerror}{advice}") from None
        try:
            stopped = _wait(process, (out, err), timeout)
        finally:
            _end(process, mark, older)
        out.seek(0)
        err.seek(max(0, _size(err) - _STDERR_KEPT))
        said = err.read(_STDERR_KEPT).decode(errors="replace").strip()
        return ScorerRun(out.read(MAX_OUTPUT_BYTES), said, process.returncode, stopped)
