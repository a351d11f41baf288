"""Learn what the unchanged code does and needs, and give each run its rules and caps from that."""

import functools
import os
import shutil
import threading
import time
from pathlib import Path

import psutil

from headcheck.engine.model import Job, Usage
from headcheck.sandbox.ledger import ALLOWING, Action, Effect, Rules
from headcheck.sandbox.monitor import services

MARGIN = 4  # a mutant may use this many times what the unchanged code does, and at least the following
LEAST_DISK, LEAST_PROCESSES = 2**30, 64
MAX_PROCESSES = 4096  # for the unchanged code
SERVICES_SECONDS = 5.0  # how long a list of the ports in use is good for
# For each version of cgroups: its folder, its limit, its use, and the part of that which can be given up.
_CGROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@functools.cache
def available_cores() -> int:
    """How many cores this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # a container may be allowed far less than it can see
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return cores


def free_memory() -> int:
    """How many more bytes this process and its children may use, within a container's limit too."""
    free, own = psutil.virtual_memory().available, Path("/proc/self/cgroup")
    groups = dict(line.split(":", 2)[1:] for line in own.read_text().splitlines()) if own.exists() else {}
    for controller, limit, used, spare in _CGROUPS:
        group = Path(groups.get(controller, "/"))
        for folder in (Path(f"/sys/fs/cgroup/{controller}{each}") for each in (group, *group.parents)):
            try:
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                room = (
                    int((folder / limit).read_text()) - int((folder / used).read_text()) + int(counts[spare])
                )
            except (OSError, ValueError, KeyError):
                continue
            free = min(free, room)
    return free


def free_room(folder: Path) -> Usage:
    """What the machine has to give."""
    return Usage(free_memory(), shutil.disk_usage(folder).free, MAX_PROCESSES)


class Allowance:
    """What one suite has been seen to do on the unchanged code, on this machine. Thread-safe."""

    def __init__(self) -> None:
        self.peak = Usage()
        self._effects: frozenset[Effect] = frozenset()
        self._services: frozenset[str] | None = None
        self._listed: float | None = None  # when they were, once some run may have needed them
        self._lock = threading.Lock()

    def learn(self, job: Job, effects: list[Effect], usage: Usage) -> None:
        """Take in a run that has ended."""
        with self._lock:
            if self._listed is None and any(
                action in (Action.CONNECT, Action.REFUSED) for action, _ in effects
            ):
                self._listed = time.monotonic() - SERVICES_SECONDS
            if job.unchanged:
                self._effects |= {effect for effect in effects if effect.action in ALLOWING}
                self.peak = Usage(*map(max, self.peak, usage))

    def rules(self, job: Job, caps: Usage) -> Rules:
        """What a job's run may do."""
        if job.settings.policy:  # a student's test must not learn from them which code it has
            return Rules()
        if job.unchanged:
            return Rules(refuse=False, undo=False, processes=caps.processes)
        with self._lock:
            if self._listed is not None and time.monotonic() - self._listed >= SERVICES_SECONDS:
                self._services, self._listed = services(), time.monotonic()
        return Rules(
            allowance=self._effects,
            allow=job.settings.allow,
            services=self._services,
            processes=caps.processes,
        )

    def caps(self, job: Job, room: Usage, sharers: int) -> Usage:
        """The most that a job's run may use, as one of `sharers` runs that have `room` between them."""
        limits, peak = job.limits, self.peak
        memory, most = limits.memory_mib * 2**20, int(max(0.9 * room.memory, 1.25 * peak.memory))
        share = min(max(2 * peak.memory, most // sharers), most)
        if job.settings.policy:  # which has caps of its own
            return Usage(memory, room.disk, MAX_PROCESSES)
        if job.unchanged:
            return Usage(share if limits.memory_grows else min(memory, share), 2**62, MAX_PROCESSES)
        if limits.memory_grows:
            memory = max(memory, MARGIN * peak.memory)
        disk = min(max(LEAST_DISK, MARGIN * peak.disk), room.disk // 2 // sharers)
        processes = LEAST_PROCESSES + available_cores() + MARGIN * peak.processes
        return Usage(min(memory, share), max(disk, 2 * peak.disk, 2**25), processes)
