"""Follow one run to its end, and end it when it passes a limit."""

import contextlib
import os
import shutil
import signal
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import psutil

from headcheck.engine.events import NO_SPACE_EXIT, Ending, Transcript, describe_exit
from headcheck.engine.launch import Process
from headcheck.engine.model import Job, Record, Usage
from headcheck.engine.workspace import Workspace
from headcheck.sandbox.ledger import CHANGES, Action
from headcheck.sandbox.processes import descendants
from headcheck.support.errors import HarnessError
from headcheck.support.trees import is_link

TICK = 0.1
MAX_EVENT_BYTES = 256 * 2**20
# Waiting for a core is not charged. The wall clock only ends a run that nothing else would.
WALL_FACTOR, WALL_GRACE = 30, 120.0
THREADS_FOR_A_PROCESS = 32  # so many threads count as one process
LOOK_SECONDS = 2.0  # of CPU time, between two questions to an overdue run about its loops
DISK_STEP = 2**24  # a run's files are measured each time that the disk has lost this much
_LIMIT_SIGNALS = (getattr(signal, "SIGKILL", None), getattr(signal, "SIGXCPU", None))
_CONTAINED = ": the grader's containment ends a run that passes its limits on disk, memory or CPU time"
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
# Elsewhere psutil calls every process running, and one that has had next to no CPU for a second is asleep.
STATUS_SHOWS_SLEEP = sys.platform == "linux"
IDLE_TICKS, IDLE_SECONDS = 10, 0.05


def _own_memory(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().uss
    except (psutil.AccessDenied, OSError):
        return process.memory_info().rss


class Meter:
    """What a process tree uses. Its `seconds` are CPU time, plus the time in which all of it slept."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.memory = self.processes = 0  # the most so far
        self.is_busy = False
        self.pids: list[int] = []
        self.cpu = self._asleep = 0.0
        self._samples = 0
        self._lately: deque[float] = deque(maxlen=IDLE_TICKS)  # the CPU time at the last samples

    def sample(self, pid: int) -> None:
        """Update the figures. Call it once every TICK."""
        cpu, busy, threads, resident = 0.0, False, 0, {}
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *descendants(root)):
                with contextlib.suppress(psutil.Error, OSError), process.oneshot():
                    cpu += sum(process.cpu_times()[:4])
                    resident[process] = process.memory_info().rss
                    threads += process.num_threads()
                    busy = busy or process.status() in _BUSY
            if not STATUS_SHOWS_SLEEP:
                busy = len(self._lately) < IDLE_TICKS or abs(cpu - self._lately[0]) >= IDLE_SECONDS
                self._lately.append(cpu)
            if not busy and cpu - self.cpu < TICK / 2:
                self._asleep += TICK
        self.cpu, self.is_busy = max(self.cpu, cpu), busy
        self.seconds, self.pids = self.cpu + self._asleep, [process.pid for process in resident]
        self.processes = max(self.processes, len(resident) - 1, threads // THREADS_FOR_A_PROCESS)
        self._add_memory(resident)

    def _add_memory(self, resident: dict[psutil.Process, int]) -> None:
        """Forks share pages, so all but the largest count only their own. Those are slow to learn."""
        self._samples += 1
        ordered = sorted(resident, key=resident.__getitem__)
        memory = resident[ordered.pop()] if ordered else 0
        if self._samples % 3 == 0 and sum(resident.values()) > self.memory:
            for process in ordered:
                with contextlib.suppress(psutil.Error):
                    memory += _own_memory(process)
        self.memory = max(self.memory, memory)


def _files_under(path: str) -> Iterator[os.stat_result]:
    with contextlib.suppress(OSError):
        yield os.lstat(path)
    if is_link(path):
        return
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):
                yield Path(folder, name).lstat()


def _unnamed_files(pid: int) -> Iterator[os.stat_result]:
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if (status := descriptor.stat()).st_nlink == 0:
                    yield status


class DiskMeter:
    """The size of the files that a run has written, in its workspace and outside."""

    def __init__(self, space: Workspace) -> None:
        self.bytes = 0  # the most so far
        self._space, self._since = space, space.events.stat().st_mtime_ns
        self._free = shutil.disk_usage(space.folder.parents[1]).free

    def sample(self, pids: list[int]) -> None:
        """Update `bytes`."""
        places = {target for action, target in self._space.ledger.read()[0] if action in CHANGES}
        files = [file for pid in pids for file in _unnamed_files(pid)]
        if (free := shutil.disk_usage(self._space.folder.parents[1]).free) <= max(0, self._free - DISK_STEP):
            self._free = free
            places.add(str(self._space.private))
        files += [file for place in places for file in _files_under(place)]
        written = (f for f in files if stat.S_ISREG(f.st_mode) and f.st_ctime_ns >= self._since)
        sizes = {(f.st_dev, f.st_ino): getattr(f, "st_blocks", f.st_size / 512) * 512 for f in written}
        self.bytes = max(self.bytes, int(sum(sizes.values())))


def past_a_cap(usage: Usage, caps: Usage) -> Ending | None:
    """The cap that this use is past, if any."""
    if usage.memory > caps.memory:
        return Ending("crashed", f"used more than {caps.memory // 2**20:,} MiB of memory", "memory")
    if usage.disk > caps.disk:
        return Ending("crashed", f"wrote more than {caps.disk // 2**20:,} MiB to disk", "disk")
    if usage.processes > caps.processes:
        return Ending("crashed", f"had more than {caps.processes:,} processes", "processes")
    return None


class Watch:
    """One run, from just before it starts."""

    def __init__(self, space: Workspace, token: str, job: Job, caps: Usage, stop: threading.Event) -> None:
        self._space, self._job, self._caps, self._stop = space, job, caps, stop
        self._transcript, self._meter, self._disk = Transcript(token), Meter(), DiskMeter(space)
        self._step, self._step_start, self._run_start = 0, 0.0, 0.0
        self._wall_start, self._next_look = time.monotonic(), 0.0

    @property
    def usage(self) -> Usage:
        """The most that the run has used."""
        counts = (
            int(target) for action, target in self._space.ledger.read()[0] if action is Action.PROCESSES
        )
        return Usage(self._meter.memory, self._disk.bytes, max(self._meter.processes, max(counts, default=0)))

    def _ask_about_loops(self) -> None:
        if hasattr(signal, "SIGURG"):
            with contextlib.suppress(OSError, IndexError):
                os.killpg(self._meter.pids[0], signal.SIGURG)

    def _breach(self) -> Ending | None:
        transcript, seconds, limits = self._transcript, self._meter.seconds, self._job.limits
        if not self._step:  # what the process has used so far is not the suite's
            self._run_start = seconds
        if transcript.running is None:
            if time.monotonic() - self._wall_start > 5 * WALL_GRACE:
                raise HarnessError("a run did not start")
            return None
        if self._step != transcript.steps:
            self._step, self._step_start, self._wall_start = transcript.steps, seconds, time.monotonic()
        allowed = limits.per_test.get(transcript.running, limits.test_seconds)
        if allowed < limits.patience and not transcript.is_stuck:
            is_due = self._meter.is_busy and self._meter.cpu >= self._next_look
            if seconds - self._step_start > allowed and is_due:
                self._next_look = self._meter.cpu + LOOK_SECONDS
                self._ask_about_loops()
            allowed = limits.patience
        stalled = time.monotonic() - self._wall_start > WALL_GRACE + WALL_FACTOR * allowed
        if seconds - self._step_start > allowed or stalled:
            stuck = ", in a loop that came no closer to its end" if transcript.is_stuck else ""
            return Ending("timeout", f"did not finish in {allowed:.3g} s{stuck}", "time")
        if seconds - self._run_start > limits.suite_seconds:
            return Ending(
                "timeout", f"was running when the suite's {limits.suite_seconds:g} s ran out", "time"
            )
        return past_a_cap(self.usage, self._caps)

    def follow(self, process: Process, parent: bool = False) -> Record:
        """The record of the run, once it has ended. A `parent` is followed until it is ready."""
        transcript, breach, code = self._transcript, None, None
        with self._space.events.open("rb") as lines:
            try:
                while breach is None and (code := process.wait(TICK)) is None:
                    if self._stop.is_set():
                        raise HarnessError("the run was interrupted")
                    if process.pid is not None:
                        self._meter.sample(process.pid)
                    if not self._job.settings.policy:  # whose warden does that
                        self._disk.sample(self._meter.pids)
                    transcript.feed(lines.read(MAX_EVENT_BYTES // 16))
                    breach = self._breach()
                    if lines.tell() > MAX_EVENT_BYTES:
                        breach = Ending("crashed", "flooded the harness with output")
            finally:
                if code is None:
                    process.kill()
                    process.wait(TICK if self._stop.is_set() else WALL_GRACE)  # closing does the rest
            if breach is None:
                transcript.feed(lines.read(MAX_EVENT_BYTES))
            if parent:
                return transcript.record
        transcript.record.out_of_space |= code == NO_SPACE_EXIT
        seconds = self._meter.seconds - self._step_start if self._step == transcript.steps else 0.0
        return transcript.close(breach or self._ending(code or 0), seconds)

    def _ending(self, code: int) -> Ending:
        """How a run ended that was not stopped here. It may have passed a cap between two samples."""
        record, reason = self._transcript.record, describe_exit(code)
        if self._job.settings.policy:
            if -code in _LIMIT_SIGNALS:
                reason += _CONTAINED
        elif record.failure or not record.finished:
            self._disk.sample([])
            return past_a_cap(self.usage, self._caps) or Ending("crashed", reason)
        return Ending("crashed", reason)
