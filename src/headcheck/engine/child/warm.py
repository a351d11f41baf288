"""Do once, in the zygote, the imports and start-up that every run would otherwise repeat."""

import gc
import inspect
import os
import sys
from pathlib import Path

import pytest

from headcheck.engine.child import forking, hypothesis_internals, imports, plugins, pytest_internals
from headcheck.engine.child.arguments import pytest_arguments
from headcheck.engine.child.libraries import import_ahead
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


def preload(environment: Environment) -> None:
    """Import the heavy libraries, patch pytest and Hypothesis, and prepare containment."""
    import_ahead(environment.preload, environment.under_test)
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
    if "torch" in sys.modules:  # which asks this for each custom operator, and it then looks at every module
        inspect.getmodule(None, "")
    if not environment.native:
        imports.list_modules()
    gc.freeze()  # a collection in a child would touch, and so copy, every page
    gc.enable()
    forking.use_huge_pages()
    return early
