"""Start each job of one slot from the latest point that is sound for it.

The points, latest first: in the middle of the suite; with the reference imported and the suite collected;
with pytest started; and the slot's worker. Only a project's runs use any but the last.
"""

import dataclasses
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from headcheck.engine.allowance import Allowance
from headcheck.engine.launch import Channel, Launcher, ParentLostError, Process, SpawnLauncher
from headcheck.engine.model import Job, Plan, Record, Usage
from headcheck.engine.orders import Orders
from headcheck.engine.residents import Resident
from headcheck.engine.watch import Watch
from headcheck.engine.workspace import Workspace
from headcheck.sandbox.ledger import Action
from headcheck.support.trees import remove_tree

MAX_PARENTS = 16


@dataclass(frozen=True)
class _Parent:
    channel: Channel
    temp: Path | None = None  # a copy of the temporary files that it had made when it stopped


class Slot:
    """A private folder, and the parents that wait in it. One thread uses it at a time."""

    def __init__(self, launcher: Launcher, number: int, stop: threading.Event) -> None:
        self._launcher, self._number, self._stop = launcher, number, stop
        self.space = Workspace(launcher.folder / f"{number:04}")
        self._terms: object = None  # the suite, subject and settings that the parents are for
        self._parents: OrderedDict[Plan, _Parent] = OrderedDict()  # by the plan that each has begun
        self._declined: dict[Plan, str | None] = {}  # with the obstacle, where it is known
        self._imports_afresh = os.environ.get("HEADCHECK_START_METHOD") == "fresh"
        self._allowance, self._caps = Allowance(), Usage()  # of the job that is running
        self._resident: Resident | None = None
        if isinstance(launcher, SpawnLauncher):
            self._resident = Resident(launcher, number, self._carry_out, stop)

    def run(self, job: Job, allowance: Allowance, caps: Usage, crowded: bool) -> Record:
        """The job's record. One whose plan has a `fork` is declined unless a parent can serve it.

        It is `crowded` if other slots may run meanwhile, and change the outside files that it reads.
        """
        self._allowance, self._caps = allowance, caps
        claims = self.space.ledger.claims
        claims.mkdir(exist_ok=True)
        before = claims.stat().st_mtime_ns
        record = self._run(job)
        if crowded and record.failure and (claims.stat().st_mtime_ns != before or any(claims.iterdir())):
            record.disturbed = True
        return record

    def _run(self, job: Job) -> Record:
        orders, worker = Orders.of(job), self._launcher.worker(self._number)
        if worker is not None and job.environment.native:
            terms = job.suite.version, tuple(job.subject.modules.items()), orders.subject, job.settings
            if terms != self._terms:
                self.close()
                self._terms = terms
            for plan in self._starting_points(job, orders, _Parent(worker)):
                if (record := self._fork_from(plan, job, orders)) and not record.declined:
                    return record
        if job.plan.fork is not None:
            imports = (why for plan, why in self._declined.items() if plan.fork and not plan.fork.prefix)
            return Record(declined=True, obstacle=next(imports, None))
        if self._resident:
            if not (job.environment.native or job.environment.policies or job.plan.attachments):
                return self._resident.run(job)
            self._resident.dismiss()
        return self._carry_out(job, lambda: self._launcher.start(self._number))

    def _carry_out(self, job: Job, start: Callable[[], Process]) -> Record:
        watch = self._lay_out(job, Orders.of(job))
        return self._follow(watch, start(), job)

    def close(self) -> None:
        if self._resident:
            self._resident.dismiss()
        for plan in list(self._parents):
            self._release(plan)
        self._declined = {}

    def _starting_points(self, job: Job, orders: Orders, worker: _Parent) -> list[Plan]:
        """The parents to try, latest first. Those that do not exist yet are made."""
        plan, fork = job.plan, job.plan.fork
        if fork is None:
            # The survey notes what pytest reads as it starts, so it does its own starting.
            usable = orders.may_start_early and plan.probes != "statements"
            return [Plan()] if usable and self._make(Plan(), worker, job) else []
        collected = Plan(
            exclude=fork.exclude,
            probes=plan.probes,
            trace=plan.trace,
            observe=plan.observe,
            salt=fork.salt,
            fork=dataclasses.replace(fork, prefix=()),
        )
        if self._imports_afresh:
            return []
        # A parent of its own does those imports, since a fork leaves behind the threads that they start.
        if fork.imports and self._make(imported := Plan(imports=fork.imports), worker, job):
            worker = self._parents[imported]
        if not self._make(collected, worker, job):
            return []
        wanted = dataclasses.replace(collected, fork=fork)

        def leads_there(other: Plan) -> bool:
            begun = other.fork.prefix if other.fork else ()
            alike = dataclasses.replace(other, fork=collected.fork) == collected and other.fork is not None
            return alike and fork.prefix[: len(begun)] == begun

        def latest() -> Plan:
            return max(filter(leads_there, self._parents), key=lambda p: len(p.fork.prefix) if p.fork else 0)

        if not fork.prefix:
            return [collected]
        # What keeps a parent from waiting, such as a fixture's thread, tends to last to the suite's end.
        if not any(map(leads_there, self._declined)):
            self._make(wanted, self._parents[latest()], job)
        return list(dict.fromkeys([latest(), collected]))

    def _make(self, plan: Plan, ancestor: _Parent, job: Job) -> bool:
        """Have a parent begin this plan on the reference, unless one has. False if none can."""
        if plan in self._parents:
            self._parents.move_to_end(plan)
        if plan in self._parents or plan in self._declined:
            return plan in self._parents
        compiled = job.compiled if plan.fork else {}
        job = dataclasses.replace(job, plan=plan, compiled=compiled, overlay={}, swap=None, unchanged=True)
        watch = self._lay_out(job, Orders.of(job), ancestor)
        channel, process = ancestor.channel.new_parent()
        obstacle = None
        try:
            obstacle = self._follow(watch, process, job, parent=True).obstacle
            if process.is_ready and self.space.is_intact(job.suite) and self.space.is_temp_small():
                self._parents[plan] = _Parent(channel, self.space.save_temp())
            elif process.is_ready:
                obstacle = "writes files"
        finally:
            if plan not in self._parents:
                self._declined[plan] = obstacle
                channel.close()
        while len(self._parents) > MAX_PARENTS:
            self._release(next(iter(self._parents)))
        return plan in self._parents

    def _fork_from(self, plan: Plan, job: Job, orders: Orders) -> Record | None:
        """The record of a run forked from a parent, or None if a test has killed that parent."""
        if (parent := self._parents.get(plan)) is None:
            return None
        self._parents.move_to_end(plan)
        if plan.fork is not None:  # the parent has the code, and knows how far it has come
            orders = dataclasses.replace(orders, compiled={}, plan=dataclasses.replace(job.plan, fork=None))
        watch = self._lay_out(job, orders, parent)
        try:
            record = self._follow(watch, parent.channel.run(), job)
        except ParentLostError:
            self._release(plan)
            self._declined[plan] = None
            return None
        record.forked = plan.fork is not None
        return record

    def _lay_out(self, job: Job, orders: Orders, parent: _Parent | None = None) -> Watch:
        space = self.space
        space.lay_out(job.suite, job.overlay, job.environment.native, parent.temp if parent else None)
        orders.write(space.orders)
        space.events.unlink(missing_ok=True)
        space.events.touch()
        space.ledger.begin(self._allowance.rules(job, self._caps))
        return Watch(space, orders.token, job, self._caps, self._stop)

    def _follow(self, watch: Watch, process: Process, job: Job, parent: bool = False) -> Record:
        space = self.space
        remove_tree(space.trash)  # waits on the disk, so it is done while the run starts
        try:
            record = watch.follow(process, parent)
        finally:
            effects = space.ledger.end()
        self._allowance.learn(job, effects, watch.usage)
        record.refused = tuple(
            dict.fromkeys(target for action, target in effects if action is Action.REFUSED)
        )
        record.disturbed = any(action is Action.DISTURBED for action, _ in effects)
        record.unsupervised = not (job.environment.policies or space.ledger.supervised.exists())
        if record.capped:  # the disk is not kept full until this slot's next run
            remove_tree(space.temp)
        return record

    def _release(self, plan: Plan) -> None:
        parent = self._parents.pop(plan)
        parent.channel.close()
        if parent.temp:
            remove_tree(parent.temp)
