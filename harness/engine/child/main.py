"""One run, from the fork to the exit."""

import io
import json
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import hypothesis.configuration
import pytest

from headcheck.engine.child import headstart, primer, reasons
from headcheck.engine.child.binding import Binder
from headcheck.engine.child.entry import import_entry
from headcheck.engine.child.seeding import Dice, seed_hypothesis
from headcheck.engine.child.session import Emit, Session, pytest_arguments
from headcheck.engine.child.tracing import Tracer
from headcheck.engine.model import SESSION
from headcheck.engine.workspace import Workspace


def _emitter(path: Path, token: str) -> Emit:
    # Bound now, before a test can replace them. A process that a test forks reports nothing.
    fd, write, encode, getpid = os.open(path, os.O_WRONLY | os.O_APPEND), os.write, json.dumps, os.getpid
    owner: list[int] = []

    def emit(event: str, **fields: object) -> None:
        owner[:] = owner or [getpid()]
        if getpid() == owner[0]:
            write(fd, f"\n{token} {encode({'event': event, **fields})}\n".encode())

    return emit


def _enter(space: Workspace, import_roots: tuple[str, ...], native: bool) -> None:
    os.chdir(space.root)
    tempfile.tempdir = str(space.temp)
    os.environ["TMPDIR"] = str(space.temp)
    hypothesis.configuration.set_hypothesis_home_dir(space.temp)
    roots = [str(space.root / path) for path in import_roots]
    sys.path[:0] = roots
    sys.argv[:] = ["pytest"]
    if native:  # so that a process that a test starts gets the variant too
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
    else:
        os.environ["HOME"] = str(space.temp)
        sys.dont_write_bytecode = True


def prime(folder: Path, terms: bytes) -> None:
    """Start pytest for the runs that will be forked from this process."""
    space, (_, suite, own) = Workspace(folder), pickle.loads(terms)
    _enter(space, suite.import_roots, native=True)
    primer.prime(space, suite, frozenset(own))


def _set_up(space: Workspace) -> tuple[Callable[[], object], Session, Emit]:
    """Everything that knows the variant lives in this frame, which is gone before any test runs."""
    token, environment, suite, subject, settings, plan, compiled, afresh = pickle.loads(
        space.orders.read_bytes()
    )
    space.orders.unlink()
    emit = _emitter(space.events, token)
    try:
        if primer.PRIMED:
            os.chdir(space.root)  # it may have been laid out anew
        else:
            _enter(space, suite.import_roots, environment.native)
        dice = Dice(settings.seed, plan.salt, replace_entropy=not environment.native)
        session = Session(plan, space.root, emit, dice, Tracer(plan, subject, space.root))
        if settings.policy is not None:
            from headcheck import sandbox

            sandbox.enter(settings.policy, space.private)
        seed_hypothesis(settings.seed, settings.examples, plan.shrink)
        dice.seed("")
        Binder(subject, compiled, space.root).install()
    except Exception as error:
        emit("fatal", reason=f"{type(error).__name__}: {error}")
        raise
    if subject.entry is not None:
        try:
            import_entry(subject, settings.guard, session, space.root, emit)
        except BaseException as error:
            emit("unimportable", reason=reasons.reason(error, space.root))
            raise
    if primer.PRIMED:
        return partial(primer.resume, space, suite, plan, session), session, emit
    if headstart.STARTED and not afresh:
        return partial(headstart.resume, suite, plan, space.root, space.temp, session), session, emit
    arguments = pytest_arguments(suite, plan, space.root, space.temp, environment.native)
    return partial(pytest.main, arguments, plugins=[session]), session, emit


def run(folder: Path) -> NoReturn:
    leave, space = os._exit, Workspace(folder)
    try:
        run_pytest, session, emit = _set_up(space)
        emit("begin", id=SESSION)
        complaints = sys.stderr = io.StringIO()
        try:
            run_pytest()
        except BaseException as error:
            complaints.write(reasons.reason(error, space.root))
        if not session.completed:  # a test called pytest.exit, or a hook or an option is broken
            said = complaints.getvalue().replace(f"{space.root}/", "").strip()[-reasons.MAX_REASON :]
            emit("abandoned", reason=" ".join(said.split()))
    finally:
        leave(0)
