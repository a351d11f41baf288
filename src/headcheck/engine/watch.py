"""Follow one run to its end, and end it when it passes a limit."""

import contextlib
import signal
import threading
import time
from pathlib import Path

import psutil

from headcheck.engine.events import NO_SPACE_EXIT, Transcript, describe_exit
from headcheck.engine.launch import Process
from headcheck.engine.model import Job, Record, Status
from headcheck.support.errors import HarnessError

TICK = 0.1
MAX_EVENT_BYTES = 256 * 2**20
# Waiting for a core is not charged. The wall clock only ends a run that nothing else would.
WALL_FACTOR, WALL_GRACE = 30, 120.0
_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()
_LIMIT_SIGNALS = (getattr(signal, "SIGKILL", None), getattr(signal, "SIGXCPU", None))
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def _descendants(root: psutil.Process) -> list[psutil.Process]:
    """psutil asks every process on the machine for its parent, where Linux can list the children."""
    if not _LISTS_CHILDREN:
        return root.children(recursive=True)
    found = [root]
    for process in found:
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                for child in (thread / "children").read_bytes().split():
                    with contextlib.suppress(psutil.Error):
                        found.append(psutil.Process(int(child)))
    return found[1:]


class Meter:
    """CPU time of a process tree, plus the time in which all of it slept."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.memory = 0
        self._cpu = self._asleep = 0.0

    def sample(self, pid: int) -> None:
        """Update `seconds` and `memory`. Call it once every TICK."""
        cpu, memory, busy = 0.0, 0, False
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *_descendants(root)):
                with contextlib.suppress(psutil.Error), process.oneshot():
                    cpu += sum(process.cpu_times()[:4])
                    memory = max(memory, process.memory_info().rss)
                    busy = busy or process.status() in _BUSY
            if not busy and cpu - self._cpu < TICK / 2:
                self._asleep += TICK
        self._cpu = max(self._cpu, cpu)
        self.seconds, self.memory = self._cpu + self._asleep, memory


def watch(
    process: Process, events: Path, token: str, job: Job, stop: threading.Event, parent: bool = False
) -> Record:
    """The record of a run, once it has ended. A `parent` is only held to the limits until it is ready."""
    limits = job.limits
    transcript, meter = Transcript(token), Meter()
    step, step_start, wall_start, run_start = 0, 0.0, time.monotonic(), 0.0
    breach: tuple[Status, str] | None = None
    code = None
    with events.open("rb") as lines:
        try:
            while breach is None and (code := process.wait(TICK)) is None:
                if stop.is_set():
                    raise HarnessError("the run was interrupted")
                if process.pid is not None:
                    meter.sample(process.pid)
                transcript.feed(lines.read(MAX_EVENT_BYTES // 16))
                if transcript.running is None:
                    run_start = meter.seconds
                    if time.monotonic() - wall_start > 5 * WALL_GRACE:
                        raise HarnessError("a run did not start")
                    continue
                if step != transcript.steps:
                    step, step_start, wall_start = transcript.steps, meter.seconds, time.monotonic()
                allowed = limits.per_test.get(transcript.running, limits.test_seconds)
                stalled = time.monotonic() - wall_start > WALL_GRACE + WALL_FACTOR * allowed
                if meter.seconds - step_start > allowed or stalled:
                    breach = "timeout", f"did not finish in {allowed:.3g} s"
                elif meter.seconds - run_start > limits.suite_seconds:
                    breach = "timeout", f"was running when the suite's {limits.suite_seconds:g} s ran out"
                elif meter.memory > limits.memory_mib * 2**20:
                    breach = "crashed", f"used more than {limits.memory_mib} MiB of memory"
                elif lines.tell() > MAX_EVENT_BYTES:
                    breach = "crashed", "flooded the harness with output"
        finally:
            if code is None:
                process.kill()
                process.wait(TICK if stop.is_set() else WALL_GRACE)  # closing the executor does the rest
        if parent:
            return transcript.record
        if breach is None:
            transcript.feed(lines.read(MAX_EVENT_BYTES))
    transcript.record.out_of_space |= code == NO_SPACE_EXIT
    status, reason = breach or ("crashed", describe_exit(code or 0))
    if breach is None and job.settings.policy and -(code or 0) in _LIMIT_SIGNALS:
        reason += ": the grader's containment ends a run that passes its limits on disk, memory or CPU time"
    return transcript.close(status, reason, meter.seconds - step_start)
