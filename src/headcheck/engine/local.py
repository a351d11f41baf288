"""The executor for this machine: a fixed number of slots over warm parents that start on first use."""

import os
import queue
import shutil
import threading
from pathlib import Path
from types import TracebackType
from typing import Self

from headcheck.engine.launch import Launcher, launch
from headcheck.engine.model import Environment, Job, Record
from headcheck.engine.parents import Slot
from headcheck.engine.secrets import hide_secrets
from headcheck.support.errors import HarnessError

# A disk with less room than the first is full. With less than the second, a run that says so is believed.
FULL_BYTES, AMPLE_BYTES = 2**16, 2**30


def available_cores() -> int:
    """How many cores this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # a container may be allowed far less than it can see
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return cores


def _require_room(record: Record, folder: Path) -> None:
    """Raise HarnessError if a run's failure may be the disk's, so that it never becomes a verdict."""
    if record.out_of_space or record.failure:
        free = shutil.disk_usage(folder).free
        if free < (AMPLE_BYTES if record.out_of_space else FULL_BYTES):
            raise HarnessError(
                f"a test failed while the disk of {folder.parent} had {free / 2**20:.1f} MiB free, which "
                "may be the cause: make room there, or set TMPDIR to a larger disk"
            )


class LocalExecutor:
    """Runs jobs on this machine, `slots` at a time (default: every core). Close it, or use it in `with`."""

    def __init__(self, slots: int | None = None) -> None:
        self.slots = slots or available_cores()
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(self.slots):
            self._free.put(slot)
        self._parents: dict[Environment, tuple[Launcher, list[Slot]]] = {}
        self._lost: list[tuple[Launcher, list[Slot]]] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def _parent(self, environment: Environment) -> tuple[Launcher, list[Slot]]:
        with self._lock:
            if self._closing.is_set():
                raise HarnessError("the run was interrupted")
            environment = next((known for known in self._parents if known.serves(environment)), environment)
            if environment not in self._parents:
                launcher = launch(environment, self.slots)
                slots = [Slot(launcher, number, self._closing) for number in range(self.slots)]
                self._parents[environment] = launcher, slots
            return self._parents[environment]

    def prepare(self, environment: Environment) -> None:
        """Let the warm parent start, while the caller has other work to do."""
        self._parent(environment)

    def run(self, job: Job) -> Record:
        number, launcher = self._free.get(), None
        try:
            try:
                launcher, slots = self._parent(job.environment)
                record = slots[number].run(job)
            except (HarnessError, OSError) as error:
                with self._lock:  # the next job gets a new parent
                    for environment in [
                        known for known, parent in self._parents.items() if parent[0] is launcher
                    ]:
                        self._lost.append(self._parents.pop(environment))
                raise HarnessError(str(error)) from error
            _require_room(record, launcher.folder)
            return hide_secrets(record, job)
        finally:
            self._free.put(number)

    def close(self) -> None:
        """End every run, and remove every process and file."""
        self._closing.set()
        slots = [self._free.get() for _ in range(self.slots)]
        try:
            for launcher, its_slots in [*self._lost, *self._parents.values()]:
                for each in its_slots:
                    each.close()
                launcher.close()
            self._parents, self._lost = {}, []
        finally:
            for slot in slots:
                self._free.put(slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
