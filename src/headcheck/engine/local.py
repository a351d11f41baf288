"""The executor for this machine: a fixed number of slots over warm parents that start on first use."""

import contextlib
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

from headcheck.engine.allowance import Allowance, available_cores, free_room
from headcheck.engine.launch import Launcher, launch
from headcheck.engine.model import Environment, Job, Record
from headcheck.engine.parents import Slot
from headcheck.engine.secrets import hide_secrets
from headcheck.support.errors import HarnessError
from headcheck.support.notes import note

__all__ = ["LocalExecutor", "available_cores"]

# A disk with less room than the first is full. With less than the second, a run that says so is believed.
FULL_BYTES, AMPLE_BYTES = 2**16, 2**30


def _require_room(record: Record, folder: Path, crowded: bool) -> None:
    """Raise HarnessError if a run's failure may be the disk's, so that it never becomes a verdict."""
    if record.capped or not (record.out_of_space or record.failure):
        return
    free = shutil.disk_usage(folder).free
    if free < (AMPLE_BYTES if record.out_of_space else FULL_BYTES):
        if not crowded:
            raise HarnessError(
                f"a test failed while the disk of {folder.parent} had {free / 2**20:.1f} MiB free, which "
                "may be the cause: make room there, or set TMPDIR to a larger disk"
            )
        record.disturbed = True  # another run may have filled it


class LocalExecutor:
    """Runs jobs on this machine, `slots` at a time (default: every core). Close it, or use it in `with`."""

    def __init__(self, slots: int | None = None) -> None:
        self.slots = slots or available_cores()
        self._room = free_room(Path(tempfile.gettempdir()))
        self._allowances: defaultdict[str, Allowance] = defaultdict(Allowance)  # by the suite's version
        self._running: dict[int, int] = {}  # each slot that is in use, with the memory that it will need
        self._is_alone = False  # one run has the machine to itself
        self._turn, self._changed = threading.Lock(), threading.Condition()
        self._parents: dict[Environment, tuple[Launcher, list[Slot]]] = {}
        self._lost: list[tuple[Launcher, list[Slot]]] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._has_narrowed = False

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

    @contextlib.contextmanager
    def _slot(self, memory: int, alone: bool) -> Iterator[int]:
        """Wait for a free slot and for room in memory, or with `alone` until nothing else runs."""

        def has_room() -> bool:
            fits = (
                len(self._running) < self.slots and sum(self._running.values()) + memory <= self._room.memory
            )
            return not self._running or (fits and not (alone or self._is_alone))

        if memory * self.slots > self._room.memory and self.slots > 1 and not self._has_narrowed:
            self._has_narrowed, fitting = True, max(1, self._room.memory // memory)
            note(f"the free memory fits {fitting} of the {self.slots} jobs, so fewer run at a time")
        with self._turn, self._changed:
            self._changed.wait_for(has_room)
            number = min(set(range(self.slots)) - self._running.keys())
            self._running[number], self._is_alone = memory, alone
        try:
            yield number
        finally:
            with self._changed:
                del self._running[number]
                self._changed.notify_all()

    def run(self, job: Job) -> Record:
        if job.control:
            self.run(job.control)
        with self._lock:
            allowance = self._allowances[job.suite.version]
        launcher, sharers = None, 1 if job.alone else self.slots
        with self._slot(2 * allowance.peak.memory, job.alone) as number:  # for the run, and for its parents
            try:
                launcher, slots = self._parent(job.environment)
                record = slots[number].run(
                    job, allowance, allowance.caps(job, self._room, sharers), sharers > 1
                )
            except (HarnessError, OSError) as error:
                with self._lock:  # the next job gets a new parent
                    for environment in [
                        known for known, parent in self._parents.items() if parent[0] is launcher
                    ]:
                        self._lost.append(self._parents.pop(environment))
                raise HarnessError(str(error)) from error
            _require_room(record, launcher.folder, sharers > 1)
            return hide_secrets(record, job)

    def close(self) -> None:
        """End every run, and remove every process and file."""
        self._closing.set()
        with self._slot(0, alone=True):
            for launcher, its_slots in [*self._lost, *self._parents.values()]:
                for each in its_slots:
                    each.close()
                launcher.close()
            self._parents, self._lost = {}, []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
