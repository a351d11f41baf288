"""Import the heavy libraries before any run needs them, and learn which further parts the tests import."""

import contextlib
import pkgutil
import sys
import traceback
from collections.abc import Collection, Iterable, Sequence
from importlib.machinery import ModuleSpec

from headcheck.engine.child import observing
from headcheck.engine.child.emitting import Emit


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


def import_ahead(names: Iterable[str], under_test: tuple[str, ...]) -> None:
    """Import each module, or name in a module that loads on first use, unless it needs one `under_test`."""
    sys.meta_path.insert(0, hook := _NotUnderTest(under_test))
    with observing.preloading():
        for name in names:
            # Only speed depends on it: a test that needs the module will import it, or meet the error.
            with contextlib.suppress(Exception, _AbandonedImport):
                pkgutil.resolve_name(name)
    sys.meta_path.remove(hook)


class LateImports:
    """Reports each part of some libraries that a test is the first to import, but not what that brings in."""

    def __init__(self, libraries: Collection[str], emit: Emit) -> None:
        self._libraries, self._emit = libraries, emit

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def _is_part(self, name: object) -> bool:
        return str(name).partition(".")[0] in self._libraries

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        importers = (
            frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"
        )
        if self._is_part(name) and not any(map(self._is_part, importers)):
            self._emit("import", name=name)
