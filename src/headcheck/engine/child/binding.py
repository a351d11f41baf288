"""Put a variant in place: an import of one of the subject's names gets our code, whatever is installed."""

import builtins
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import marshal
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from headcheck.engine.model import HELPER, SOLUTION, CodeUnderTest


def _relocate(code: CodeType, filename: str) -> CodeType:
    constants = tuple(_relocate(c, filename) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)


def supply_blocks(module: ModuleType, blocks: str | None) -> None:
    """Define the provided blocks before the module's own code runs, so that its definitions win."""
    if blocks:
        package = importlib.import_module(blocks)
        vars(module).update({name: getattr(package, name) for name in package.__all__})


def _redirect_helpers(helpers: set[str], in_memory: set[str], solution: Path) -> None:
    """Give the implementation its own helper modules, where tests that import those names get theirs."""
    import_statement, import_module = builtins.__import__, importlib.import_module

    def meant(name: str) -> str:
        if name.partition(".")[0] not in helpers:
            return name
        frame: FrameType | None = sys._getframe()
        while frame and str(frame.f_globals.get("__name__")).startswith("headcheck.engine."):
            frame = frame.f_back
        file = str(frame.f_globals.get("__file__")) if frame else ""
        return HELPER + name if file in in_memory or Path(file).is_relative_to(solution) else name

    def statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        return import_statement(name if level else meant(name), globals, locals, fromlist, level)

    def by_name(name: str, package: str | None = None) -> ModuleType:
        return import_module(meant(name), package)

    builtins.__import__, importlib.import_module = statement, by_name


class Binder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The import hook that serves the subject's modules, from compiled code or from the suite's tree."""

    def __init__(self, subject: CodeUnderTest, compiled: dict[str, bytes], root: Path) -> None:
        self._subject, self._compiled, self._root = subject, compiled, root
        self.names = (*compiled, *subject.paths)
        self._packages = {*subject.packages, *(name.rpartition(".")[0] for name in compiled)}
        self._files: Mapping[str, Path] = {name: root / path for name, path in subject.paths.items()}

    def install(self) -> None:
        """From now on, answer for the subject's names before any other finder."""
        for name in (*self._compiled, *self._files, *self._subject.aliases):
            if sys.modules.pop(name, None) and "." in name:  # preloaded, so it is the reference
                parent, _, attribute = name.rpartition(".")
                vars(sys.modules.get(parent, ModuleType(""))).pop(attribute, None)
        sys.meta_path.insert(0, self)
        if helpers := {name.removeprefix(HELPER) for name in self.names if name.startswith(HELPER)}:
            _redirect_helpers(helpers, {f"<{name}>" for name in self.names}, self._root / SOLUTION)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._files:
            file = self._files[name]
            spec = importlib.util.spec_from_file_location(
                name, file, loader=_FileLoader(name, str(file), self)
            )
            if spec is not None and self._subject.entry:
                self._make_package(spec)
            elif spec is not None and spec.submodule_search_locations is not None:
                spec.submodule_search_locations += self._installed_folders(name, path)
            return spec
        if name in self._compiled or name in self._subject.aliases:
            spec = ModuleSpec(name, self, origin=f"<{name}>")
            self._make_package(spec)
            return spec
        return None

    def _make_package(self, spec: ModuleSpec) -> None:
        """Let a module have submodules: the variant's, and tests that the suite keeps in its own package."""
        starts = self._root.glob(f"**/{spec.name}/__init__.py") if spec.name == self._subject.entry else ()
        folders = sorted(str(p.parent) for p in starts if not p.is_relative_to(self._root / SOLUTION))
        if folders or spec.name in self._packages:
            spec.submodule_search_locations = [*(spec.submodule_search_locations or ()), *folders]

    def _installed_folders(self, name: str, path: Sequence[str] | None) -> list[str]:
        """An installed copy of a package may hold built files that its source tree lacks."""
        here = self._files[name].parent
        others = [entry for entry in path or sys.path if Path(entry, here.name) != here]
        spec = importlib.machinery.PathFinder.find_spec(name, others)
        return list(spec.submodule_search_locations or ()) if spec and spec.origin else []

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in self._subject.aliases:
            sys.modules[name] = importlib.import_module(self._subject.aliases[name])
            return
        self.prepare(module)
        module.__file__ = f"<{name}>"
        exec(marshal.loads(self._compiled.pop(name)), vars(module))

    def prepare(self, module: ModuleType) -> None:
        if module.__name__ == self._subject.entry:
            supply_blocks(module, self._subject.blocks)

    def code(self, name: str, filename: str) -> CodeType | None:
        return _relocate(marshal.loads(self._compiled[name]), filename) if name in self._compiled else None


class _FileLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, binder: Binder) -> None:
        super().__init__(name, path)
        self._binder = binder

    def get_code(self, fullname: str) -> CodeType | None:
        return self._binder.code(self.name, self.path) or super().get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        self._binder.prepare(module)
        super().exec_module(module)


class Pinned(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the entry module again when a test reloads it, or removes it from sys.modules."""

    def __init__(self, name: str, module: ModuleType) -> None:
        self._name, self._module = name, module

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self._name else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self._name] = self._module
