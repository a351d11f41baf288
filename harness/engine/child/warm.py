"""Pay once, in the parent, for what every run would otherwise pay for."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
from pathlib import Path

import pytest

from headcheck.engine.child import headstart, observing, seeding, shortcuts
from headcheck.engine.child.session import pytest_arguments
from headcheck.engine.model import Environment, Plan, Suite
from headcheck.engine.workspace import remove_tree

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
    with observing.preloading():
        for name in environment.preload:
            # Only speed depends on it: a test that needs the module will meet the error.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    os.environ.pop("HYPOTHESIS_STORAGE_DIRECTORY", None)
    seeding.tame_hypothesis()
    shortcuts.install(environment.native)
    if environment.policies:
        from headcheck import sandbox

        for policy in environment.policies:
            sandbox.prepare(policy)


def _use_huge_pages() -> None:
    """A fork copies an entry for each page, and an exit frees them. Linux 6.1 and later can merge them."""
    size, collapse = 2**21, 25  # MADV_COLLAPSE; where it is unknown, the call fails and nothing changes
    for fields in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if fields[1] == "rw-p" and fields[5:] in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in fields[0].split("-"))
            start, end = start + -start % size, end - end % size
            if start < end:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), collapse)


def warm(environment: Environment, folder: Path) -> None:
    gc.disable()  # importing makes a great many objects, and little garbage
    preload(environment)
    (folder / "tmp").mkdir(parents=True)
    (folder / "pytest.ini").touch()
    (folder / "test_rehearsal.py").write_text(_REHEARSAL)
    path, variables = list(sys.path), dict(os.environ)
    os.chdir(folder)
    suite = Suite({}, ("test_rehearsal.py",))
    pytest.main(pytest_arguments(suite, Plan(), folder, folder / "tmp", environment.native))
    if not environment.native:
        headstart.start(folder)
    os.chdir(folder.parent)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(variables)
    sys.modules.pop("test_rehearsal", None)
    remove_tree(folder)
    gc.freeze()  # a collection in a child would touch, and so copy, every page
    gc.enable()
    _use_huge_pages()
