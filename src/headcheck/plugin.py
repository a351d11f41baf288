"""The pytest plugin that gives `import heads` a meaning under plain pytest.

pytest loads it in every project. So it imports nothing heavy, and without a `--headcheck-` option it leaves
every import alone that is not evidently for a built-in assignment.
"""

from __future__ import annotations

import ast
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from headcheck.properties.profiles import PROFILES
from headcheck.support.errors import UsageError

if TYPE_CHECKING:
    from headcheck.engine.model import CodeUnderTest

MIN_DEFINED = 3  # of an assignment's names, by a file that is taken for a solution to it
_IMPORT_MACHINERY = ("importlib", "_pytest", "pluggy")


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the `--headcheck-` options."""
    add = parser.getgroup("headcheck").addoption
    default = "the module's file if one is found, else the reference"
    text = f"a file, 'reference', or the id of a mutant or decoy (default: {default})"
    add("--headcheck-impl", metavar="FILE_OR_ID", help=text)
    add("--headcheck-assignment", metavar="NAME_OR_TOML", help="a built-in assignment or an assignment.toml")
    add("--headcheck-profile", choices=list(PROFILES), help="how far headcheck's properties search")
    add("--headcheck-record", action="store_true", help="write each oracle that is a .safetensors file")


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

    def spec(self, name: str) -> ModuleSpec | None:
        """What to import for the assignment's module."""
        return importlib.util.spec_from_file_location(name, self._filename, loader=self)


class _Modules:
    """An implementation of several modules, served as in a run of headcheck's own."""

    def __init__(self, label: str, sources: Mapping[str, str], subject: CodeUnderTest) -> None:
        from headcheck.engine.child.binding import Binder
        from headcheck.engine.compiling import marshalled

        compiled = {name: marshalled(name, source, False) for name, source in sources.items()}
        self.label, self._binder = label, Binder(subject, compiled, Path(os.devnull))
        self._installed = False

    def spec(self, name: str) -> ModuleSpec | None:
        """What to import for the assignment's module, or one beside it."""
        if not self._installed:
            self._installed = True
            self._binder.install()
        return self._binder.find_spec(name)


def _choose(name_or_toml: str, choice: str, folder: Path) -> tuple[tuple[str, ...], _Source | _Modules]:
    """The top-level modules that tests import, the assignment's own first, and the implementation of them."""
    from headcheck.course.assignment import load_assignment
    from headcheck.course.implementations import read_implementation
    from headcheck.support.files import read_source

    assignment = load_assignment(name_or_toml)
    module, subject, file = assignment.module, assignment.subject, folder / choice
    names, reference = (module, *assignment.siblings), subject.modules
    mutants = {m.id: {**reference, **m.changed(reference)} for m in assignment.mutants}
    label, filename = choice, f"<{module} {choice}>"
    if choice == "reference":
        sources, label, filename = reference, "the reference", str(assignment.reference_path.resolve())
    elif choice in (variants := mutants | assignment.decoy_variants):
        sources = variants[choice]
    elif file.is_dir():
        sources = assignment.bound(read_implementation(file, module, assignment.siblings).sources)
    elif file.is_file():
        sys.path.append(str(file.parent))  # its helpers
        return names[:1], _Source(choice, read_source(file), str(file), subject.blocks)
    else:
        raise UsageError(f"{choice}: no such file, mutant or decoy")
    if len(sources) > 1:
        return names, _Modules(label, sources, subject)
    return names, _Source(label, sources[module], filename, subject.blocks)


def _tree(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _importer_wants(module: str, public: set[str]) -> bool:
    """Whether the code now importing `module` imports headcheck too, or mostly uses these names of it."""
    frames = (frame.f_globals for frame, _ in traceback.walk_stack(None) if frame.f_globals is not globals())
    importer = next((f for f in frames if not str(f.get("__name__")).startswith(_IMPORT_MACHINERY)), {})
    nodes = list(ast.walk(_tree(str(importer.get("__file__")))))
    plain = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    taken = [(node.module, a.name) for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]
    sources = [*(alias.name for alias in plain), *(str(source) for source, _ in taken)]
    if any(source.partition(".")[0] == "headcheck" for source in sources):
        return True
    aliases = {module, *(alias.asname for alias in plain if alias.name == module and alias.asname)}
    used = {name for source, name in taken if source == module}
    used |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") in aliases}
    return 2 * len(used & {"*", *public}) > len(used)


def _meant(module: str, found: ModuleSpec | None, default: str) -> str | None:
    """The file, or "reference", that an import of a built-in assignment's name asks for; None if neither."""
    from headcheck.course.assignment import load_assignment

    assignment = load_assignment(module)
    public = set(assignment.public)
    if found is None:
        return default if _importer_wants(module, public) else None
    # It imports without us. All that a solution may lack is the provided blocks.
    defined = {getattr(node, "name", None) for node in _tree(str(found.origin)).body}
    return found.origin if assignment.blocks and len(defined & public) >= MIN_DEFINED else None


def _holds_python(namespace: ModuleSpec) -> bool:
    return any(any(Path(folder).rglob("*.py")) for folder in namespace.submodule_search_locations or ())


class _AssignmentFinder(importlib.abc.MetaPathFinder):
    """Answers the import of an assignment's module with the implementation that is meant."""

    def __init__(self, config: pytest.Config) -> None:
        from headcheck import mutants

        self.used: dict[str, _Source | _Modules] = {}
        self._here = config.invocation_params.dir
        folder = Path(mutants.__path__[0])
        self._built_in = {path.parent.name for path in folder.glob("*/assignment.toml")}
        self._named: dict[str, str] = {}  # the module of --headcheck-assignment
        options = config.known_args_namespace
        self._chosen: dict[str, _Source | _Modules] = {}
        if options.headcheck_impl:
            names, source = _choose(
                options.headcheck_assignment or "heads", options.headcheck_impl, self._here
            )
            self._chosen = dict.fromkeys(names, source)
        elif options.headcheck_assignment:
            self._named[_choose(options.headcheck_assignment, "reference", self._here)[0][0]] = (
                options.headcheck_assignment
            )

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._chosen and (name in self._named or name in self._built_in):
            others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            found, beside = next(filter(None, others), None), self._here / f"{name}.py"
            default = str(beside) if beside.is_file() else "reference"
            if found and not found.origin and not _holds_python(found):
                found = None  # a folder of data that happens to have the name
            if name in self._named and not (found and found.origin):
                choice: str | None = default
            elif found and Path(found.origin or "").name != f"{name}.py":
                choice = None  # a package of the user's
            else:
                choice = found.origin if found and name in self._named else _meant(name, found, default)
            if choice:
                self._chosen[name] = _choose(self._named.get(name, name), choice, self._here)[1]
        if name not in self._chosen:
            return None
        source = self.used[name] = self._chosen[name]
        return source.spec(name)


_FINDER = pytest.StashKey[_AssignmentFinder]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Install the import hook before any conftest.py can import an assignment's module."""
    try:
        finder = early_config.stash[_FINDER] = _AssignmentFinder(early_config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    sys.meta_path.insert(0, finder)
    early_config.add_cleanup(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    """Say which implementation each import was given."""
    if _FINDER in config.stash:
        for name, source in config.stash[_FINDER].used.items():
            terminalreporter.write_line(f"headcheck: `import {name}` was {source.label}")
