"""Without fork, run an assignment's jobs one after another in one interpreter: see `child.resident`."""

import dataclasses
import threading
from collections.abc import Callable

from headcheck.engine.compiling import marshalled
from headcheck.engine.launch import Interpreter, Process, SpawnLauncher
from headcheck.engine.model import Job, Record, Role
from headcheck.support.errors import HarnessError


def _control(job: Job, tests: tuple[str, ...]) -> Job:
    """The job of running these tests on the reference."""
    subject, guard = job.subject, job.settings.guard
    opaque = guard is not None and guard.role == Role.TESTS
    in_memory = subject.modules.keys() - subject.paths.keys()
    return dataclasses.replace(
        job,
        plan=dataclasses.replace(job.plan, select=tests, observe=False),
        compiled={name: marshalled(name, subject.modules[name], opaque) for name in in_memory},
        overlay={path: data for path, data in job.overlay.items() if path not in subject.paths.values()},
        unchanged=True,
    )


@dataclasses.dataclass
class Resident:
    """One slot's interpreter. It serves one suite under one set of settings, and so one student."""

    launcher: SpawnLauncher
    slot: int
    carry_out: Callable[[Job, Callable[[], Process]], Record]  # lays a job out, starts it and follows it
    stop: threading.Event
    _interpreter: Interpreter | None = None
    _terms: object = None

    def run(self, job: Job) -> Record:
        """The job's record. It is run anew if earlier runs may be why it fails."""
        if (terms := (job.suite.files, job.settings)) != self._terms:
            self.dismiss()
            self._terms = terms
        failing = self.launcher.failing.setdefault((job.suite.digest, job.settings), set())
        if (record := self._run_again(job)) and not self._is_in_doubt(job, record, failing):
            return record
        self.dismiss()
        record = self.carry_out(job, self._start)
        if job.unchanged:
            failing.update(outcome.id for outcome in record.outcomes if outcome.bad)
        return record

    def dismiss(self) -> None:
        """End the interpreter, if there is one."""
        if self._interpreter is not None:
            self._interpreter.kill()

    def _start(self) -> Process:
        self._interpreter = self.launcher.start(self.slot, stays=True)
        return self._interpreter

    def _run_again(self, job: Job) -> Record | None:
        if self._interpreter is None or self._interpreter.is_ended:
            return None
        try:
            return self.carry_out(job, self._interpreter.again)
        except HarnessError:
            if self.stop.is_set():
                raise
            return None

    def _is_in_doubt(self, job: Job, record: Record, failing: set[str]) -> bool:
        """A variant's failure stands if the same interpreter then passes those tests on the reference."""
        if record.violation or not record.finished:
            return True
        bad = (o.id for o in record.outcomes if o.bad and o.error != "NotImplementedError")
        if not (failed := tuple(test for test in bad if test not in failing)):
            return False
        control = None if job.unchanged else self._run_again(_control(job, failed))
        return not control or {o.id for o in control.outcomes if o.status == "passed"} != set(failed)
