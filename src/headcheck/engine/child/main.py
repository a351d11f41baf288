"""One run, from the fork to the exit. A process that is to be a parent stops part of the way."""

import io
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import pytest

from headcheck.engine.child import attachments, hypothesis_internals, parenting, reasons, surroundings
from headcheck.engine.child.arguments import pytest_arguments, pytest_targets
from headcheck.engine.child.binding import Binder
from headcheck.engine.child.emitting import Emitter
from headcheck.engine.child.entry import import_entry
from headcheck.engine.child.libraries import LateImports
from headcheck.engine.child.loading import ProjectBinder
from headcheck.engine.child.looping import LoopWatch
from headcheck.engine.child.pytest_internals import EarlySession
from headcheck.engine.child.seeding import Generators
from headcheck.engine.child.session import Session
from headcheck.engine.child.tracing import Tracer
from headcheck.engine.model import SESSION
from headcheck.engine.orders import Orders
from headcheck.engine.workspace import Workspace
from headcheck.sandbox import hooks


def run(folder: Path, channel: int | None = None, early: EarlySession | None = None) -> NoReturn:
    """Carry out the orders in a slot's folder. With a `channel`, this process is to become a parent.

    `early` is a pytest that an ancestor has started.
    """
    leave, space = os._exit, Workspace(folder)
    try:
        run_tests(space, *set_up(space, channel, early))
    finally:
        leave(0)


def run_tests(space: Workspace, run_pytest: Callable[[], int], session: Session, emit: Emitter) -> None:
    """Run pytest, and report how it ended."""
    emit("begin", id=SESSION)
    complaints = sys.stderr = io.StringIO()
    try:
        session.close(run_pytest())
    except BaseException as error:
        complaints.write(reasons.reason(error, space.root))
        session.close(error)
    if not session.completed:  # a test called pytest.exit, or a hook or an option is broken
        said = complaints.getvalue().replace(f"{space.root}{os.sep}", "").strip()[-reasons.MAX_REASON :]
        emit(
            "abandoned",
            reason=session.internal_error or " ".join(said.split()),
            seconds=session.interrupted_after,
        )


def set_up(
    space: Workspace, channel: int | None, early: EarlySession | None
) -> tuple[Callable[[], int], Session, Emitter]:
    """Everything that knows the variant lives in this frame, which is gone before any test runs."""
    orders = Orders.take(space.orders)
    emit = Emitter(space.events, orders.token)
    try:
        policy = orders.settings.policy
        if policy is None or "files" not in policy.protections:
            hooks.install(space.folder, guards_children=orders.environment.native)
        space.place(orders.suite)
        surroundings.enter(space, orders.suite, orders.subject, orders.environment.native)
        if channel is not None and orders.plan.imports:
            channel = parenting.wait_with_libraries(space, orders, channel)
            orders = parenting.next_orders(space, emit)
        if channel is not None and orders.plan.fork is None:
            early, channel = parenting.wait_before_importing(space, orders, channel), None
            orders = parenting.next_orders(space, emit)
        suite, subject, settings, plan = orders.suite, orders.subject, orders.settings, orders.plan
        native = orders.environment.native
        attachments.connect(emit if plan.attachments else None)
        generators = Generators(settings.seed, native, str(space.top))
        session = Session(plan, space, emit, generators, Tracer(plan, subject, space), native)
        session.excused = settings.excused
        if plan.trace and orders.environment.shareable:
            session.after_collection.append(LateImports(orders.environment.shareable, emit).install)
        if subject.student_files:
            session.solution = reasons.Area(space.root, subject.student_files)
        if channel is not None:
            session.wait_as_parent = parenting.ImportedParent(space, orders, channel, session, emit).wait
        if settings.policy is not None:
            from headcheck import sandbox

            sandbox.enter(settings.policy, space.private)
        hypothesis_internals.seed(settings.seed, settings.examples, plan.shrink)
        generators.seed(plan.salt, "")
        if plan.trace:
            generators.mark()
        if native:
            ProjectBinder(subject, orders.compiled, space, suite.origin, orders.places).install()
            LoopWatch(str(space.top), partial(emit, "stuck"))
        else:
            Binder(subject, orders.compiled, space.root).install()
    except Exception as error:
        emit("fatal", reason=f"{type(error).__name__}: {error}")
        raise
    if subject.entry is not None or subject.student_files:
        try:
            import_entry(subject, settings.guard, session, space.root, emit)
        except BaseException as error:
            session.note_disk(error)
            emit("unimportable", reason=reasons.reason(error, space.root))
            raise
    if early is not None and orders.may_start_early:
        targets = pytest_targets(suite, plan, space.root)
        return (
            partial(early.resume, None if native else space.root, space.temp, targets, session),
            session,
            emit,
        )
    arguments = pytest_arguments(suite, plan, space.root, space.temp, native)
    return partial(pytest.main, arguments, plugins=[session]), session, emit
