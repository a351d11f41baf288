"""The executor for this machine: a fixed number of slots over warm parents that start on first use."""

import dataclasses
import os
import pickle
import queue
import secrets
import threading
from pathlib import Path
from types import TracebackType
from typing import Self

from headcheck.engine.launch import Launcher, launch
from headcheck.engine.model import Environment, Job, Record
from headcheck.engine.watch import watch
from headcheck.engine.workspace import Workspace, remove_tree
from headcheck.support.errors import HarnessError


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # a container may be allowed far less than it can see
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return cores


def _orders(job: Job, token: str) -> bytes:
    """The job without any source, and without the limits, which differ between variants."""
    suite = dataclasses.replace(job.suite, files={})
    subject = dataclasses.replace(job.subject, modules={})
    afresh = job.plan.explain or job.suite.configures_pytest
    compiled = dict(job.compiled)
    return pickle.dumps((token, job.environment, suite, subject, job.settings, job.plan, compiled, afresh))


def _priming(job: Job) -> bytes:
    """What a primer is started with. Runs with equal terms share one. The survey always starts afresh."""
    plan, subject = job.plan, job.subject
    surveys = plan.trace and plan.select is None
    if not job.environment.native or plan.explain or surveys or job.suite.hooks_the_start:
        return b""
    own = sorted({name.partition(".")[0] for name in (*subject.modules, *subject.aliases)})
    return pickle.dumps((job.suite.digest, dataclasses.replace(job.suite, files={}), own))


class LocalExecutor:
    def __init__(self, slots: int | None = None) -> None:
        self.slots = slots or available_cores()
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(self.slots):
            self._free.put(slot)
        self._parents: dict[Environment, tuple[Launcher, list[Workspace]]] = {}
        self._lost: list[Launcher] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def _parent(self, environment: Environment) -> tuple[Launcher, list[Workspace]]:
        with self._lock:
            if self._closing.is_set():
                raise HarnessError("the run was interrupted")
            environment = next((known for known in self._parents if known.serves(environment)), environment)
            if environment not in self._parents:
                launcher = launch(environment, self.slots)
                spaces = [Workspace(launcher.folder / f"{slot:04}") for slot in range(self.slots)]
                self._parents[environment] = launcher, spaces
            return self._parents[environment]

    def prepare(self, environment: Environment) -> None:
        """Let the warm parent start, while the caller has other work to do."""
        self._parent(environment)

    def run(self, job: Job) -> Record:
        slot, launcher = self._free.get(), None
        try:
            launcher, spaces = self._parent(job.environment)
            space, token = spaces[slot], secrets.token_hex(8)
            space.lay_out(job.suite, job.overlay, reuse=job.environment.native)
            space.orders.write_bytes(_orders(job, token))
            space.priming.write_bytes(_priming(job))
            space.events.unlink(missing_ok=True)
            space.events.touch()
            process = launcher.start(slot)
            remove_tree(space.trash)  # waits on the disk, so it is done while the run starts
            return watch(process, space.events, token, job.limits, self._closing)
        except (HarnessError, OSError) as error:
            with self._lock:  # the next job gets a new parent
                for environment in [
                    known for known, parent in self._parents.items() if parent[0] is launcher
                ]:
                    self._lost.append(self._parents.pop(environment)[0])
            raise HarnessError(str(error)) from error
        finally:
            self._free.put(slot)

    def close(self) -> None:
        """End every run, and remove every process and file."""
        self._closing.set()
        slots = [self._free.get() for _ in range(self.slots)]
        try:
            for launcher in [*self._lost, *(launcher for launcher, _ in self._parents.values())]:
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
