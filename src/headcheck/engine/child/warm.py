"""Do once, in the zygote, the imports and start-up that every run would otherwise repeat."""

import contextlib
import gc
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest

from headcheck.engine.child import forking, hypothesis_internals, observing, plugins, pytest_internals
from headcheck.engine.child.arguments import pytest_arguments
from headcheck.engine.model import Environment, Plan, Suite
from headcheck.support.trees import remove_tree

_REHEARSAL = """
import unittest, unittest.mock
import pytest
from hypothesis import given, settings, strategies as st

@settings(max_examples=5, database=None, deadline=None)
@given(st.lists(st.floats() | st.integers()))
def test_passes(numbers): pass

@settings(max_examples=5, database=None, deadline=None, phases=["generate"])
@given(st.integers())
def test_fails(number): assert number == pytest.approx(0.5)

@pytest.mark.parametrize("case", [1])
def test_fixtures(case, tmp_path, monkeypatch): pass

class TestCase(unittest.TestCase):
    def test_method(self): pass
"""


class _AbandonedImport(BaseException):
    """Not an ImportError, which a library would take to mean that it must do without the module."""


class _NotUnderTest:
    """Abandons an import once it needs the code under test, as some of transformers needs peft."""

    def __init__(self, modules: tuple[str, ...]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and name in self._modules)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None:  # a library may ask whether it is installed, without importing it
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        raise _AbandonedImport

    def exec_module(self, module: object) -> None:
        raise _AbandonedImport


def preload(environment: Environment) -> None:
    """Import the heavy libraries, patch pytest and Hypothesis, and prepare containment."""
    sys.meta_path.insert(0, hook := _NotUnderTest(environment.under_test))
    with observing.preloading():
        for name in environment.preload:
            # Only speed depends on it: a test that needs the module will import it, or meet the error.
            with contextlib.suppress(Exception, _AbandonedImport):
                pkgutil.resolve_name(name)  # a module, or a name in one that loads on first use
    sys.meta_path.remove(hook)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    os.environ.pop("HYPOTHESIS_STORAGE_DIRECTORY", None)
    hypothesis_internals.patch(environment.native)
    pytest_internals.patch(environment.native)
    if environment.policies:
        from headcheck import sandbox

        for policy in environment.policies:
            sandbox.prepare(policy)


def warm(environment: Environment, folder: Path) -> pytest_internals.EarlySession | None:
    """Preload, and rehearse a run so that its late imports are done.

    Unless the runs are a project's, pytest is also started, for the suites that do not configure it.
    """
    gc.disable()  # importing makes a great many objects, and little garbage
    preload(environment)
    if environment.native and not os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        plugins.import_installed()
    (folder / "tmp").mkdir(parents=True)
    (folder / "pytest.ini").touch()
    (folder / "test_rehearsal.py").write_text(_REHEARSAL)
    path, variables = list(sys.path), dict(os.environ)
    os.chdir(folder)
    suite = Suite({}, ("test_rehearsal.py",))
    arguments = pytest_arguments(suite, Plan(), folder, folder / "tmp", environment.native)
    # A plugin may keep state from one configuration to the next, so a project's are only imported.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    pytest.main([*arguments, "-p", "_hypothesis_pytestplugin"] if environment.native else arguments)
    early = None if environment.native else pytest_internals.EarlySession(arguments)
    os.chdir(folder.parent)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(variables)
    sys.modules.pop("test_rehearsal", None)
    remove_tree(folder)
    gc.freeze()  # a collection in a child would touch, and so copy, every page
    gc.enable()
    forking.use_huge_pages()
    return early
