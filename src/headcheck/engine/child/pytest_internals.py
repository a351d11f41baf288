"""Every use that the engine makes of pytest's private names: starting it early, and sparing it work."""

import dataclasses
import functools
import importlib.metadata
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import _pytest.config
import _pytest.doctest
import _pytest.fixtures
import _pytest.nodes
import _pytest.unraisableexception
import _pytest.warnings
import pytest

from headcheck.engine.child.internals import Internals

PYTEST = Internals("pytest")


def patch(native: bool) -> None:
    """Check the names that a run needs, and skip the work that pytest does for a reader.

    Raises HarnessError if one is missing. `native` is for a project's runs, which load its plugins.
    """
    PYTEST.require(_pytest.config, "_prepareconfig")
    PYTEST.require(pytest.Config, "_do_configure", "_ensure_unconfigure")
    PYTEST.require(_pytest.doctest, "MultipleDoctestFailures")
    # Formatting a warning or a failure opens source files, which would pass for a test that reads them.
    PYTEST.replace(_pytest.warnings, "warning_record_to_str", lambda warning: str(warning.message))
    describe = getattr(_pytest.nodes.Node, "_repr_failure_py", None)

    def describe_briefly(self: Any, excinfo: Any, style: Any = None) -> Any:
        # pytest takes the place of a skipped module from the real description.
        return describe(self, excinfo, style) if describe and style == "line" else excinfo.typename

    PYTEST.replace(_pytest.nodes.Node, "_repr_failure_py", describe_briefly)
    collect = getattr(_pytest.unraisableexception, "gc_collect_harder", None)

    def collect_if_it_can_fail(*arguments: Any) -> None:
        errors = tuple(kind for action, _, kind, *_ in warnings.filters if action == "error")
        if native and collect and issubclass(pytest.PytestUnraisableExceptionWarning, errors):
            collect(*arguments)

    PYTEST.speed_up(_pytest.unraisableexception, "gc_collect_harder", collect_if_it_can_fail)
    _skip_plugins_without_fixtures()
    if native:
        _remember_distributions()


def first_doctest_failure(error: BaseException) -> BaseException | None:
    """The first failure inside pytest's wrapper of several, if `error` is one."""
    return error.failures[0] if isinstance(error, _pytest.doctest.MultipleDoctestFailures) else None


class EarlySession:
    """A pytest session that is started once, before any conftest file is loaded, and resumed after a fork.

    Parsing options and registering plugins takes longer than most tests do.
    """

    def __init__(self, arguments: list[str]) -> None:
        self._conftests = "--noconftest" not in arguments
        config = self.config = _pytest.config._prepareconfig([*arguments, "--noconftest"])
        self._session = pytest.Session.from_config(config)
        self._session.exitstatus = pytest.ExitCode.OK
        config._do_configure()
        config.hook.pytest_sessionstart(session=self._session)
        PYTEST.require(config, "_rootpath", "_parser", "_tmp_path_factory")
        PYTEST.require(config.pluginmanager, "_confcutdir")
        PYTEST.require(vars(config)["_tmp_path_factory"], "_given_basetemp")
        if hasattr(config, "cache"):
            PYTEST.require(config.cache, "_cachedir")

    def resume(self, root: Path | None, temp: Path, targets: list[str], plugin: Any) -> int:
        """Run the tests, under another `root` if one is given. Returns pytest's status."""
        session, config, plugins = self._session, self.config, self.config.pluginmanager
        known = config.known_args_namespace
        if root is not None:
            session.path = config._rootpath = plugins._confcutdir = root
            config.invocation_params = dataclasses.replace(config.invocation_params, dir=root)
            config.option.confcutdir = known.confcutdir = str(root)
        vars(config)["_tmp_path_factory"]._given_basetemp = temp / "pytest"
        if hasattr(config, "cache"):
            config.cache._cachedir = temp / "cache"
        config.args = known.file_or_dir = targets
        config.option.noconftest = known.noconftest = not self._conftests

        have_loaded = plugins.get_plugins() - {config, plugins.get_plugin("warnings")}
        plugins.register(plugin)
        load = plugins.subset_hook_caller("pytest_load_initial_conftests", have_loaded)
        load(early_config=config, args=targets, parser=config._parser)
        plugin.pytest_sessionstart()
        try:
            config.hook.pytest_collection(session=session)
            config.hook.pytest_runtestloop(session=session)
        finally:  # tears down the fixtures that a failure has left standing
            config.hook.pytest_sessionfinish(session=session, exitstatus=session.exitstatus)
        config._ensure_unconfigure()
        return session.exitstatus


def _skip_plugins_without_fixtures() -> None:
    """Each start of pytest searches all of its own plugins for fixtures, and most have none. Nor has ours."""
    manager: Any = _pytest.fixtures.FixtureManager
    definition = getattr(_pytest.fixtures, "FixtureFunctionDefinition", None)  # since pytest 8.4
    parse = getattr(manager, "parsefactories", None)
    if definition is None or parse is None:
        PYTEST.skipped.append("parsefactories")
        return
    bare: set[int] = set()

    def parse_unless_bare(self: Any, *args: Any, **named: Any) -> None:
        holder = args[0] if args else named.get("holder")
        if id(holder) in bare or type(holder).__module__.startswith(f"{__package__}."):
            return
        parse(self, *args, **named)
        builtin = isinstance(holder, ModuleType) and holder.__name__.startswith("_pytest.")
        if builtin and definition not in set(map(type, vars(holder).values())):
            bare.add(id(holder))

    PYTEST.speed_up(manager, "parsefactories", parse_unless_bare)


def _remember_distributions() -> None:
    """Each start of pytest reads every installed package's metadata, twice, to find plugins."""
    lookup = importlib.metadata.distributions
    found = [_Remembered(distribution) for distribution in lookup()]
    vars(importlib.metadata)["distributions"] = lambda **terms: lookup(**terms) if terms else iter(found)


class _Remembered(importlib.metadata.Distribution):
    """A distribution whose entry points and list of files are read once."""

    def __init__(self, distribution: importlib.metadata.Distribution) -> None:
        self._distribution = distribution

    def read_text(self, filename: str) -> str | None:
        return self._distribution.read_text(filename)

    def locate_file(self, path: Any) -> Any:
        return self._distribution.locate_file(path)

    @functools.cached_property
    def entry_points(self) -> importlib.metadata.EntryPoints:
        return self._distribution.entry_points

    @functools.cached_property
    def files(self) -> list[importlib.metadata.PackagePath] | None:
        return self._distribution.files
