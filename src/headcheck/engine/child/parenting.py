"""Stop a project's run part of the way, and serve from there as the parent of many runs.

A process that finds this unsound exits, and the judge then forks its runs from an earlier point.
"""

import functools
import gc
import importlib.abc
import operator
import os
import random
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from headcheck.engine.child import attachments, forking
from headcheck.engine.child.arguments import pytest_arguments
from headcheck.engine.child.emitting import Emitter
from headcheck.engine.child.forkable import Forkable
from headcheck.engine.child.libraries import import_ahead
from headcheck.engine.child.pytest_internals import EarlySession
from headcheck.engine.child.session import Session
from headcheck.engine.child.swapping import LiveCode
from headcheck.engine.model import SESSION
from headcheck.engine.orders import Orders
from headcheck.engine.workspace import Workspace
from headcheck.sandbox.processes import has_children, kill_children


def _decline() -> NoReturn:
    kill_children()
    os._exit(1)


def next_orders(space: Workspace, emit: Emitter) -> Orders:
    """What a child of a parent is to do."""
    orders = Orders.take(space.orders)
    emit.reopen(space.events, orders.token)
    os.chdir(space.start)  # it may have been laid out anew
    return orders


class _NotYet(importlib.abc.MetaPathFinder):
    """Ends the process when one of the project's packages is imported, as a plugin could swallow an error."""

    def __init__(self, own: set[str]) -> None:
        self._own = own

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name.partition(".")[0] in self._own:
            _decline()


def _serve_without_the_project(space: Workspace, channel: int) -> int | None:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    if has_children() or any(isinstance(file, str) and file.startswith(str(space.top)) for file in files):
        _decline()
    gc.freeze()
    forking.announce_ready(channel)
    return forking.serve(channel)


def wait_with_libraries(space: Workspace, orders: Orders, channel: int) -> int | None:
    """Import what the plan names. Returns in each child, with its channel if it is to be a parent too."""
    import_ahead(orders.plan.imports, orders.environment.under_test)
    return _serve_without_the_project(space, channel)


def wait_before_importing(space: Workspace, orders: Orders, channel: int) -> EarlySession:
    """Start pytest without running any of the project's code. Returns in each child."""
    own = {name.partition(".")[0] for name in (*orders.subject.paths, *orders.subject.aliases)}
    sys.meta_path.insert(0, hook := _NotYet(own))
    try:
        early = EarlySession(pytest_arguments(orders.suite, orders.plan, space.root, space.temp, native=True))
    except BaseException:  # a run that starts afresh reports it
        _decline()
    sys.meta_path.remove(hook)
    plugins = (getattr(p, "__name__", type(p).__module__) for p in early.config.pluginmanager.get_plugins())
    if threading.active_count() > 1 or any(str(name).partition(".")[0] in own for name in plugins):
        _decline()
    _serve_without_the_project(space, channel)
    return early


class ImportedParent:
    """A run of the reference that waits after collecting the suite, or after some of its tests."""

    def __init__(
        self, space: Workspace, orders: Orders, channel: int, session: Session, emit: Emitter
    ) -> None:
        self._space, self._session, self._emit = space, session, emit
        self._channel: int | None = channel
        self._compiled = orders.compiled  # what the Binder serves in place of the files
        self._forkable = Forkable(space.folder)
        self._code = LiveCode({name: space.root / path for name, path in orders.subject.paths.items()})
        session.swapped = self._code.swapped
        self._hook: Any = functools.partial(self._observe)
        sys.addaudithook(self._hook)

    def _observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        self._forkable.observe(event, arguments)
        self._code.observe(event, arguments)

    def _set_observing(self, is_observing: bool) -> None:
        """A hook cannot be removed, and even `id` calls it. So an idle one is a function in C."""
        self._hook.__setstate__((self._observe if is_observing else operator.is_, (), {}, None))

    def wait(self, clean: bool, mid_suite: bool) -> bool:
        """Serve, if all so far has been `clean`. Returns in each child: true if it is to be a parent too."""
        assert self._channel is not None
        self._set_observing(False)
        if obstacle := self._forkable.obstacle(self._channel, mid_suite):
            self._emit("obstacle", reason=obstacle)
        if obstacle or not (clean and self._code.index()):
            _decline()
        directory = os.getcwd()  # noqa: PTH109 (a test may have left it)
        generator = random.getstate()  # which a fork seeds anew
        forking.announce_ready(self._channel)
        self._channel = forking.serve(self._channel)
        random.setstate(generator)

        self._set_observing(self._channel is not None)
        orders = next_orders(self._space, self._emit)
        os.chdir(directory)
        attachments.connect(self._emit if orders.plan.attachments else None)
        if swap := orders.swap:
            unprobed = orders.plan.probes and not self._code.is_imported(swap.module)
            if unprobed or not self._code.swap(swap):
                self._emit("declined")
                os._exit(0)
            del self._compiled[swap.module]  # a later import reads the file, which holds the mutant
        self._emit("begin", id=SESSION)
        self._session.take_over(orders.plan)
        return self._channel is not None
