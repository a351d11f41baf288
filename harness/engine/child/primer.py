"""A pytest session started once in a project's private copy, for many runs to be forked from.

Reading the options and starting the plugins is more than half of a short run. The primer does that, and
runs none of the project's code: each child loads the conftest files, and imports its own variant.
"""

import importlib.abc
import os
import sys
import threading
from collections.abc import Sequence
from types import ModuleType

import pytest
from _pytest.config import _prepareconfig

from headcheck.engine.child.session import Session, pytest_arguments, pytest_targets
from headcheck.engine.model import Plan, Suite
from headcheck.engine.workspace import Workspace

PRIMED: list[pytest.Session] = []  # one, in a primer and its children
REFUSED = 75  # the exit code of a primer whose suite must start afresh each time


class _Refusal(importlib.abc.MetaPathFinder):
    def __init__(self, own: frozenset[str]) -> None:
        self._own = own

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name.partition(".")[0] in self._own:
            os._exit(REFUSED)  # a plugin could swallow an exception


def prime(space: Workspace, suite: Suite, own: frozenset[str]) -> None:
    """Ends the process if a plugin starts a thread, or is or imports one of the project's `own` packages."""
    refusal = _Refusal(own)
    sys.meta_path.insert(0, refusal)
    try:
        arguments = pytest_arguments(suite, Plan(), space.root, space.temp, native=True)
        config = _prepareconfig([*arguments, "--noconftest"])
        session = pytest.Session.from_config(config)
        config._do_configure()
        config.hook.pytest_sessionstart(session=session)
    except BaseException:  # a run that starts afresh reports it
        os._exit(REFUSED)
    sys.meta_path.remove(refusal)
    plugins = (getattr(p, "__name__", type(p).__module__) for p in config.pluginmanager.get_plugins())
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    if (
        any(str(name).partition(".")[0] in own for name in plugins)
        or any(isinstance(file, str) and file.startswith(str(space.root)) for file in files)
        or threading.active_count() > 1
    ):
        os._exit(REFUSED)
    config.option.noconftest = config.known_args_namespace.noconftest = "--noconftest" in suite.options
    PRIMED.append(session)


def resume(space: Workspace, suite: Suite, plan: Plan, plugin: Session) -> None:
    session = PRIMED.pop()
    config, plugins = session.config, session.config.pluginmanager
    config.args = config.known_args_namespace.file_or_dir = pytest_targets(suite, plan, space.root)
    done = plugins.get_plugins() - {config, plugins.get_plugin("warnings")}
    plugins.register(plugin)
    load = plugins.subset_hook_caller("pytest_load_initial_conftests", done)
    load(early_config=config, args=config.args, parser=config._parser)
    plugin.pytest_sessionstart()
    try:
        config.hook.pytest_collection(session=session)
        config.hook.pytest_runtestloop(session=session)
    finally:  # tears down the fixtures that a failure has left standing
        config.hook.pytest_sessionfinish(session=session, exitstatus=pytest.ExitCode.OK)
