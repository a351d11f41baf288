"""Pay once, in the parent, for what every run would otherwise pay for."""

import gc
import importlib
import os
import sys
from pathlib import Path

import pytest

from headcheck.engine.child import seeding, shortcuts
from headcheck.engine.child.session import pytest_arguments
from headcheck.engine.model import Environment, Plan, Suite
from headcheck.engine.workspace import remove_tree

_REHEARSAL = """
import unittest, unittest.mock
import pytest
from hypothesis import given, settings, strategies as st

@settings(max_examples=5, database=None, deadline=None)
@given(st.lists(st.floats() | st.integers()), st.text())
def test_passes(numbers, text): pass

@settings(max_examples=5, database=None, deadline=None, phases=["generate"])
@given(st.integers())
def test_fails(number): assert number == pytest.approx(0.5)

@pytest.mark.parametrize("case", [1])
def test_fixtures(case, tmp_path, monkeypatch): pass

class TestCase(unittest.TestCase):
    def test_method(self): pass
"""


def preload(environment: Environment) -> None:
    for name in environment.preload:
        try:
            importlib.import_module(name)
        except Exception:  # only speed depends on it: a test that needs the module will meet the error
            continue
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    seeding.tame_hypothesis()
    shortcuts.install(environment.native)
    if environment.policies:
        from headcheck import sandbox

        for policy in environment.policies:
            sandbox.prepare(policy)


def warm(environment: Environment, folder: Path) -> None:
    gc.disable()  # importing makes a great many objects, and little garbage
    preload(environment)
    folder.mkdir()
    (folder / "pytest.ini").touch()
    (folder / "test_rehearsal.py").write_text(_REHEARSAL)
    path, variables = list(sys.path), dict(os.environ)
    os.chdir(folder)
    suite = Suite({}, ("test_rehearsal.py",))
    pytest.main(pytest_arguments(suite, Plan(), folder, folder / "tmp", environment.native))
    os.chdir(folder.parent)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(variables)
    sys.modules.pop("test_rehearsal", None)
    remove_tree(folder)
    gc.freeze()  # a collection in a child would touch, and so copy, every page
    gc.enable()
