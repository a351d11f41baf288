"""A pytest session that the warm parent has already started, for suites that do not configure pytest.

Parsing options and registering plugins takes longer than most tests do. None of it depends on a suite that
has no ini file and no hooks, so the child only tells the session where its files are.
"""

import dataclasses
from pathlib import Path

import pytest
from _pytest.config import _prepareconfig

from headcheck.engine.child.session import Session, pytest_arguments, pytest_targets
from headcheck.engine.model import Plan, Suite

STARTED: list[pytest.Session] = []  # one, in a warm parent and its children


def start(folder: Path) -> None:
    config = _prepareconfig(pytest_arguments(Suite({}, (".",)), Plan(), folder, folder / "tmp", native=False))
    session = pytest.Session.from_config(config)
    config._do_configure()
    config.hook.pytest_sessionstart(session=session)
    STARTED.append(session)


def resume(suite: Suite, plan: Plan, root: Path, temp: Path, plugin: Session) -> None:
    session = STARTED.pop()
    config = session.config
    session.path = config._rootpath = config.pluginmanager._confcutdir = root
    config.invocation_params = dataclasses.replace(config.invocation_params, dir=root)
    config.args = pytest_targets(suite, plan, root)
    config.cache._cachedir = temp / "cache"
    vars(config)["_tmp_path_factory"]._given_basetemp = temp / "pytest"
    config.pluginmanager.register(plugin)
    plugin.pytest_sessionstart()
    config.hook.pytest_collection(session=session)
    config.hook.pytest_runtestloop(session=session)
