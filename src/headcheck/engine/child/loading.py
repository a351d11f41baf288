"""Put a variant in place in a project's run, and leave the project's own ways of loading code at work.

Its modules are known by their files. Any finder or loader that reaches one gets the variant.
"""

import ast
import builtins
import copy
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from headcheck.engine.child.binding import Binder
from headcheck.engine.model import FLAGS, CodeUnderTest, ProbePlaces
from headcheck.engine.reach import instrument
from headcheck.engine.workspace import Workspace
from headcheck.support.trees import is_inside

_FUTURE_FLAGS = 0x1FE0000  # of a code object: the features that it took from __future__
_realpath = os.path.realpath  # bound now, before a test can replace it


class ProjectBinder(Binder):
    """`places` is given in the survey, so that code which a hook compiles for itself gets its probes too."""

    def __init__(
        self,
        subject: CodeUnderTest,
        compiled: dict[str, bytes],
        space: Workspace,
        origin: str | None,
        places: Mapping[str, ProbePlaces],
    ) -> None:
        super().__init__(subject, compiled, space.root)
        self._private, self._places = str(space.private), places
        self._file_names = {file.name for file in self._files.values()}
        # A test may name a file by its place in the checkout.
        self._by_path = {_realpath(Path(origin or "", path)): name for name, path in subject.paths.items()}
        self._by_path |= {str(file): name for name, file in self._files.items()}

    def _name_of(self, path: object) -> str | None:
        """The subject's module in this file, if there is one."""
        if not isinstance(path, str | Path) or os.path.basename(path) not in self._file_names:  # noqa: PTH119
            return None
        return self._by_path.get(str(path)) or self._by_path.get(_realpath(path))

    def install(self) -> None:
        super().install()
        get_code = SourceFileLoader.get_code

        def get_variant(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            if (name := self._name_of(loader.path)) is None:
                return get_code(loader, fullname)
            file = str(self._files[name])
            if type(loader).source_to_code is SourceFileLoader.source_to_code:
                return self.code(name, file) or get_code(SourceFileLoader(name, file), name)
            # It changes the code, as a type checker does. Its cache might keep probes, so is not used.
            return loader.source_to_code(loader.get_data(file), file)

        SourceFileLoader.get_code = get_variant  # type: ignore[method-assign, assignment]
        if self._places:
            self._probe_what_is_compiled()
            self._count_reading_as_reach()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """What the other finders give, unless that is an installed copy or nothing."""
        if name not in self._files:
            return super().find_spec(name, path, target)
        file, others = self._files[name], sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        found = str(Path(spec.origin).absolute()) if spec and spec.origin else ""
        if not (found.endswith(".py") and is_inside(found, self._private)):
            folder = file.parents[1] if file.name == "__init__.py" else file.parent
            spec = PathFinder.find_spec(name, [str(folder)])
            if not spec or spec.origin != str(file):
                spec = importlib.util.spec_from_file_location(name, file)
        if spec and spec.origin == str(file) and spec.submodule_search_locations is not None:
            spec.submodule_search_locations += self._installed_folders(name, path)
        return spec

    def _probe_what_is_compiled(self) -> None:
        original = builtins.compile

        @functools.wraps(original)
        def compile_probed(
            source: Any,
            filename: Any,
            mode: str,
            flags: int = 0,
            dont_inherit: bool = False,
            *rest: Any,
            **named: Any,
        ) -> Any:
            if not dont_inherit:
                flags |= sys._getframe(1).f_code.co_flags & _FUTURE_FLAGS
            if mode == "exec" and not flags & ast.PyCF_ONLY_AST and (name := self._name_of(filename)):
                is_tree = isinstance(source, ast.AST)
                tree: Any = (
                    copy.deepcopy(source) if is_tree else original(source, filename, mode, ast.PyCF_ONLY_AST)
                )
                source = instrument(tree, self._places[name])
            return original(source, filename, mode, flags, True, *rest, **named)

        builtins.compile = compile_probed

    def _count_reading_as_reach(self) -> None:
        """TorchScript and its like compile a function's source, and never run its bytecode."""
        original = inspect.getsourcelines

        @functools.wraps(original)
        def read_noted(thing: Any) -> tuple[list[str], int]:
            lines, first = original(thing)
            if inspect.isroutine(thing) and (name := self._name_of(inspect.getfile(inspect.unwrap(thing)))):
                for (line, _), number in self._places[name].items():
                    if first <= line < first + len(lines):
                        setattr(getattr(builtins, FLAGS), f"p{number}", 1)
            return lines, first

        inspect.getsourcelines = read_noted  # type: ignore[assignment]
