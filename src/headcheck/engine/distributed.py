"""The executor for a Dask cluster: each job is one task, which a worker gives to a local executor of its own.

Planning and judging stay with the caller, and a job's record depends on the job alone. So Dask may run a job
again when its worker is lost, and the verdicts are those of one machine.
"""

import contextlib
import logging
import os
import pickle
import platform
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from headcheck.engine.cache import PACKAGES, own_digest, package_folder
from headcheck.engine.caching.dependencies import Kind, split
from headcheck.engine.launch import variables
from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import Environment, Job, Record, Suite
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.notes import note
from headcheck.support.redaction import Secrets

CONNECT_SECONDS = 10.0
NO_WORKER_SECONDS = 60.0  # how long a cluster may be empty, as while a worker restarts
IDLE_SECONDS = 600.0  # a worker then frees the warm parents of a caller that never said goodbye
SMALL_SUITE_BYTES = 2**18  # a larger suite is sent only to a worker that asks for it
KEPT_SUITES = 8

_LIBRARIES = ("torch", "numpy", "pytest", "hypothesis", "safetensors")
# Variables that describe the machine, and would mislead another.
_OF_THE_MACHINE = re.compile(r".*_VISIBLE_DEVICES|DISPLAY|TMPDIR|TE?MP|XDG_.*|PYTHON(HOME|PATH)|(DY)?LD_.*")


@dataclass(frozen=True)
class _Caller:
    id: str
    versions: dict[str, str]
    folders: tuple[str, ...]  # where the caller has `PACKAGES`
    variables: tuple[tuple[str, str], ...] = ()  # for a project's runs, where the worker has none of its own


@cache
def _versions() -> dict[str, str]:
    """What must agree for a job to mean the same on a worker."""
    found = {"Python": ".".join(platform.python_version_tuple()[:2]), "headcheck": own_digest()[:12]}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]
    return found


def _differences(caller: _Caller) -> str:
    here = _versions()
    return "; ".join(
        f"{name} is {here.get(name, 'missing')} there and {version} here"
        for name, version in caller.versions.items()
        if here.get(name) != version
    )


@cache
def _folder(package: str) -> Path:
    return (package_folder(package) / "__init__.py").resolve().parent


def _localised(job: Job, caller: _Caller) -> Job:
    """The job with the variables that the worker lacks, and its own copy of what is hidden hidden too."""

    def hidden(paths: tuple[str, ...]) -> tuple[str, ...]:
        copies = [
            str(_folder(package) / Path(path).relative_to(folder))
            for path in paths
            for package, folder in zip(PACKAGES, caller.folders, strict=True)
            if Path(path).is_relative_to(folder)
        ]
        return tuple(dict.fromkeys([*paths, *copies]))

    guard, policy = job.settings.guard, job.settings.policy
    settings = replace(
        job.settings,
        guard=guard and replace(guard, hidden=hidden(guard.hidden)),
        policy=policy and replace(policy, hidden=hidden(policy.hidden)),
    )
    policies = tuple(replace(each, hidden=hidden(each.hidden)) for each in job.environment.policies)
    offered = caller.variables if job.environment.native else ()
    lacking = ((name, value) for name, value in offered if name not in os.environ)
    environment = replace(
        job.environment, policies=policies, variables=(*lacking, *job.environment.variables)
    )
    control = job.control and _localised(job.control, caller)
    return replace(job, settings=settings, environment=environment, control=control)


def _variable_names() -> set[str]:
    return set(os.environ)


def _named_in(suite: Suite, names: Iterable[str]) -> set[str]:
    """The variables that the code or the settings spell out, whole or by a prefix such as "APP_"."""
    texts = (data for path, data in suite.files.items() if path.endswith((".py", ".sh", ".toml", ".ini")))
    words = {word.decode().upper() for text in texts for word in re.findall(rb"""["'${](\w+)""", text)}
    prefixes = tuple(word for word in words if word.endswith("_") and word.strip("_"))
    return {name for name in names if name in words or name.startswith(prefixes)}


def _with_suite(job: Job, suite: Suite) -> Job:
    return replace(job, suite=suite, control=job.control and replace(job.control, suite=suite))


class _Guest:
    """What a worker keeps warm for one caller."""

    def __init__(self, slots: int) -> None:
        self.executor = LocalExecutor(slots)
        self.suites: dict[str, Suite] = {}  # the last used last
        self.running = 0
        self.used = time.monotonic()


_guests: dict[tuple[str, str], _Guest] = {}  # by caller and worker: workers may share a process
_lock = threading.Lock()


@contextlib.contextmanager
def _visit(caller: _Caller) -> Iterator[_Guest]:
    from distributed import get_worker

    worker = get_worker()
    key = caller.id, worker.id
    with _lock:
        if key not in _guests:
            _guests[key] = _Guest(worker.state.nthreads)
            threading.Thread(target=_expire, args=(key,), daemon=True).start()
        guest = _guests[key]
        guest.running += 1
    try:
        yield guest
    finally:
        with _lock:
            guest.running -= 1
            guest.used = time.monotonic()


def _expire(key: tuple[str, str]) -> None:
    while guest := _guests.get(key):
        with _lock:
            idle = not guest.running and time.monotonic() - guest.used > IDLE_SECONDS
            if idle:
                _guests.pop(key, None)
        if idle:
            return guest.executor.close()
        time.sleep(IDLE_SECONDS / 10)


def _release(caller: str) -> None:
    with _lock:
        leaving = [_guests.pop(key) for key in list(_guests) if key[0] == caller]
    for guest in leaving:
        threading.Thread(target=guest.executor.close).start()  # this is called on the worker's event loop


def _run(payload: bytes) -> Record | None:
    """On a worker. None asks for the job again, with the suite's files."""
    caller, job, digest = pickle.loads(payload)
    if differences := _differences(caller):
        raise HarnessError(f"a worker differs from this machine: {differences}")
    with _visit(caller) as guest:
        if digest:
            with _lock:
                suite = guest.suites.pop(digest, job.suite)
                if not suite.files:
                    return None
                guest.suites[digest] = suite
                if len(guest.suites) > KEPT_SUITES:
                    del guest.suites[next(iter(guest.suites))]
            job = _with_suite(job, suite)
        return guest.executor.run(_localised(job, caller))


class DaskExecutor:
    """Runs jobs on the workers of the Dask scheduler at `address`, `slots` at a time (default: all)."""

    remote = True  # the cache cannot see its workers' variables and disks

    def __init__(self, address: str, slots: int | None = None) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError("--scheduler needs Dask: install headcheck with its `dask` extra") from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # each failure is reported once, by us
        self._address = address
        self._closing = threading.Event()
        self._caller = _Caller(uuid.uuid4().hex, _versions(), tuple(str(_folder(p)) for p in PACKAGES))
        self._lacking: dict[str, str] = {}  # our variables that some worker lacks, until a suite needs them
        self._searched: set[str] = set()  # the suites that have been searched for their names
        self._lock = threading.Lock()
        if not address.strip():  # Dask would start a cluster of its own
            raise UsageError("--scheduler needs an address, such as tcp://HOST:8786")
        connect: Any = distributed.Client
        try:
            self._client = connect(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:
            raise UsageError(f"--scheduler {address}: cannot connect: {error}") from None
        try:
            threads = self._admit_workers()
        except BaseException:
            self._client.close()
            raise
        self.slots = slots or threads

    def _admit_workers(self) -> int:
        try:
            self._client.wait_for_workers(1, timeout=NO_WORKER_SECONDS)
        except TimeoutError:
            raise UsageError(f"--scheduler {self._address}: the cluster has no workers") from None
        for worker, answer in self._client.run(_differences, self._caller, on_error="return").items():
            if answer and not isinstance(answer, OSError):  # a worker that has just gone does no harm
                raise UsageError(f"the worker at {worker} needs the same installation as here: {answer}")
        answers = self._client.run(_variable_names, on_error="ignore").values()
        self._lacking = {
            name: value
            for name, value in variables(Environment(native=True)).items()
            if name in os.environ
            and any(name not in theirs for theirs in answers)
            and not _OF_THE_MACHINE.fullmatch(name)
        }
        return max(1, sum(self._client.nthreads().values()))

    def _share(self, needed: Iterable[str]) -> None:
        """Send these variables from now on. Dask's traffic is not encrypted, so a secret is only named."""
        for name in sorted(self._lacking.keys() & needed):
            variable = name, self._lacking.pop(name)
            if Secrets([variable]).values:
                note(
                    f"the tests may need {name}, which a worker lacks. It may be a secret, so it is not "
                    "sent: set it where the workers start"
                )
            else:
                self._caller = replace(self._caller, variables=(*self._caller.variables, variable))

    def run(self, job: Job) -> Record:
        if not job.environment.native:
            return self._send(job)
        with self._lock:
            if job.suite.digest not in self._searched:
                self._searched.add(job.suite.digest)
                self._share(_named_in(job.suite, self._lacking))
        if not job.plan.trace:
            return self._send(job)
        while True:  # a survey is repeated while it shows that more of our variables are read
            sent = self._caller.variables
            record = self._send(replace(job, plan=replace(job.plan, observe=True)))
            read = map(split, record.dependencies)
            with self._lock:
                self._share(name for kind, name in read if kind in (Kind.VARIABLE, Kind.PRELOAD_VARIABLE))
            if self._caller.variables == sent:
                return record

    def _send(self, job: Job) -> Record:
        digest = None
        if sum(map(len, job.suite.files.values())) > SMALL_SUITE_BYTES:
            digest = job.suite.version
            if record := self._submit(_with_suite(job, replace(job.suite, files={})), digest):
                return record
        record = self._submit(job, digest)
        assert record is not None
        return record

    def _submit(self, job: Job, digest: str | None) -> Record | None:
        try:
            # As bytes, or Dask would search it for tasks. A dying worker may fail a job first, so retry.
            future = self._client.submit(
                _run, pickle.dumps((self._caller, job, digest)), pure=False, retries=1
            )
            staffed = time.monotonic()
            while not self._closing.is_set():
                with contextlib.suppress(TimeoutError):
                    record: Record | None = future.result(timeout=2)
                    return record
                if self._client.nthreads():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > NO_WORKER_SECONDS:
                    raise HarnessError(f"the cluster at {self._address} has no workers left")
            raise HarnessError("the run was interrupted")
        except HarnessError:
            raise
        except Exception as error:
            raise HarnessError(
                f"the cluster at {self._address} failed: {type(error).__name__}: {error}"
            ) from error

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            with contextlib.suppress(Exception):  # the workers free themselves in time
                self._client.run(
                    _release, self._caller.id, on_error="ignore", callback_timeout=CONNECT_SECONDS
                )
            with contextlib.suppress(Exception):
                self._client.close()
