"""The pytest plugin that gives `import heads` a meaning under plain pytest.

pytest loads it in every project, so it imports nothing heavy until a test imports an assignment's module.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import pytest

from headcheck.properties.profiles import PROFILES
from headcheck.support.errors import UsageError


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("headcheck").addoption
    default = "the module's file if one is found, else the reference"
    text = f"a file, 'reference', or the id of a mutant or decoy (default: {default})"
    add("--headcheck-impl", metavar="FILE_OR_ID", help=text)
    add("--headcheck-assignment", metavar="NAME_OR_TOML", help="a built-in assignment or an assignment.toml")
    add("--headcheck-profile", choices=list(PROFILES), help="how far headcheck's properties search")


class _Source(importlib.abc.SourceLoader):
    """One implementation, with the blocks that it leaves out."""

    def __init__(self, label: str, source: str, filename: str, blocks: str | None) -> None:
        self.label, self._source, self._filename, self._blocks = label, source, filename, blocks

    def get_filename(self, fullname: str) -> str:
        return self._filename

    def get_data(self, path: str) -> bytes:
        return self._source.encode()

    def exec_module(self, module: ModuleType) -> None:
        from headcheck.engine.child.binding import supply_blocks

        supply_blocks(module, self._blocks)
        super().exec_module(module)


def _choose(name_or_toml: str, choice: str, folder: Path) -> tuple[str, _Source]:
    from headcheck.course.assignment import load_assignment
    from headcheck.support.files import read_source

    assignment = load_assignment(name_or_toml)
    module, blocks = assignment.module, assignment.blocks
    variants = {m.id: m.apply(assignment.reference) for m in assignment.mutants} | assignment.decoys
    if choice == "reference":
        return module, _Source(
            "the reference", assignment.reference, str(assignment.reference_path.resolve()), blocks
        )
    if choice in variants:
        return module, _Source(choice, variants[choice], f"<{module} {choice}>", blocks)
    file = folder / choice
    if not file.is_file():
        raise UsageError(f"{choice}: no such file, mutant or decoy")
    source = read_source(file)
    sys.path.append(str(file.parent))  # its helpers
    # Some other project's module of the same name is left as it is.
    ours = sum(bool(re.search(rf"\b{name}\b", source)) for name in assignment.public) >= 2
    return module, _Source(choice, source, str(file), blocks if ours else None)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, config: pytest.Config) -> None:
        from headcheck import mutants

        self.used: dict[str, _Source] = {}
        self._here = config.invocation_params.dir
        self._known = {
            path.parent.name: path.parent.name for path in Path(mutants.__path__[0]).glob("*/assignment.toml")
        }
        options = config.known_args_namespace
        self._chosen: dict[str, _Source] = {}
        if options.headcheck_impl:
            module, source = _choose(
                options.headcheck_assignment or "heads", options.headcheck_impl, self._here
            )
            self._chosen[module] = source
        elif options.headcheck_assignment:
            self._known[_choose(options.headcheck_assignment, "reference", self._here)[0]] = (
                options.headcheck_assignment
            )

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._chosen and name in self._known:
            others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            found = next(filter(None, others), None)
            if found and found.origin and Path(found.origin).name != f"{name}.py":
                return None  # a package of the user's
            beside = self._here / f"{name}.py"
            choice = (
                found.origin if found and found.origin else str(beside) if beside.is_file() else "reference"
            )
            self._chosen[name] = _choose(self._known[name], choice, self._here)[1]
        if name not in self._chosen:
            return None
        source = self.used[name] = self._chosen[name]
        return importlib.util.spec_from_file_location(name, source.get_filename(name), loader=source)


_FINDER = pytest.StashKey[_Finder]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    try:
        finder = early_config.stash[_FINDER] = _Finder(early_config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    sys.meta_path.insert(0, finder)
    early_config.add_cleanup(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for name, source in config.stash[_FINDER].used.items() if _FINDER in config.stash else ():
        terminalreporter.write_line(f"headcheck: `import {name}` was {source.label}")
