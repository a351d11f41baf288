"""Turn the imported reference into a mutant, by giving one function other code.

The judge asks for this only if the changed statement has not run yet. Whatever else could have captured
the old code is checked here, and the swap is then declined.
"""

import contextlib
import gc
import importlib.util
import linecache
import marshal
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import AsyncGeneratorType, CodeType, CoroutineType, FunctionType, GeneratorType
from typing import Any

from headcheck.engine.model import Swap

_SUSPENDED = {GeneratorType: "gi", CoroutineType: "cr", AsyncGeneratorType: "ag"}


def is_finding_doctests() -> bool:
    """doctest opens a module's source only to number the lines of its examples."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_code.co_name == "find" and f.f_globals.get("__name__") == "doctest" for f in frames)


def _inner(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _all_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in _inner(code):
        yield from _all_within(inner)


def _moved(code: CodeType, filename: str, old_name: str, new_name: str) -> CodeType:
    """Code that was compiled alone, as if it had been compiled in its file and class."""
    constants = tuple(
        _moved(each, filename, old_name, new_name) if isinstance(each, CodeType) else each
        for each in code.co_consts
    )
    name = new_name + code.co_qualname.removeprefix(old_name)
    return code.replace(co_filename=filename, co_qualname=name, co_consts=constants)


class LiveCode:
    """An index of the functions that this process has made from the files under test."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = {module: str(file) for module, file in files.items()}
        self._sources = {file: file for file in self._files.values()}
        self._sources |= {importlib.util.cache_from_source(file): file for file in self._files.values()}
        self._defined: defaultdict[tuple[str, int, str], list[CodeType]] = defaultdict(list)
        self._known: dict[int, CodeType] = {}  # code compares by value, and two copies must be told apart
        self._functions: defaultdict[int, list[FunctionType]] = defaultdict(list)  # by the id of their code
        self._running: set[int] = set()
        self._defaults_read: set[int] = set()
        self._copied: set[tuple[str, str]] = set()  # file and name of code that was made from ours
        self._read: set[str] = set()
        self._imported: set[str] = set()
        self._sentinel: list[None] = []

    def observe(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook: notes each module that is run, and each look at its source or its defaults."""
        if event == "open":
            named = isinstance(arguments[0], str | Path)
            file = named and self._sources.get(str(Path(arguments[0]).absolute()))
            if file and not is_finding_doctests():
                self._read.add(file)
        elif event == "exec":
            if getattr(arguments[0], "co_filename", None) in self._sources:
                self._imported.add(arguments[0].co_filename)
                for code in _all_within(arguments[0]):
                    self._known[id(code)] = code
                    self._defined[code.co_filename, code.co_firstlineno, code.co_name].append(code)
        elif event == "object.__getattr__" and arguments[1] in ("__defaults__", "__kwdefaults__"):
            self._defaults_read.add(id(arguments[0].__code__))

    def index(self) -> bool:
        """Take in the objects made since the last call, and freeze them. False if some cannot be seen."""
        objects = gc.get_objects()
        for each in objects:
            kind = type(each)
            if kind is FunctionType:
                code = each.__code__
                if id(code) in self._known:
                    self._functions[id(code)].append(each)
                elif code.co_filename in self._sources:
                    self._copied.add((code.co_filename, code.co_name))
            elif kind in _SUSPENDED and getattr(each, f"{_SUSPENDED[kind]}_frame") is not None:
                self._running.add(id(getattr(each, f"{_SUSPENDED[kind]}_code")))
        self._running |= {id(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())}
        complete = any(each is self._sentinel for each in objects)  # unless the project froze them itself
        del objects
        gc.freeze()  # a collection in a child would touch, and so copy, every page
        self._sentinel = []
        return complete

    def is_imported(self, module: str) -> bool:
        return self._files[module] in self._imported

    def swap(self, swap: Swap) -> bool:
        """Give the new code to every function made from the old. False if that would not be enough."""
        file = self._files[swap.module]
        compiled: CodeType = marshal.loads(swap.code)
        originals = self._defined[file, swap.line, compiled.co_name]
        if file in self._read or (self.is_imported(swap.module) and not originals):
            return False
        linecache.cache.pop(file, None)
        return all(
            self._replace(old, _moved(compiled, file, compiled.co_qualname, old.co_qualname))
            and self._set_defaults(old, swap.defaults)
            for old in originals
        )

    @contextlib.contextmanager
    def swapped(self, swap: Swap | None) -> Iterator[bool]:
        """Swap for a while, if that can be done. The file stays as it is, so its module must be imported."""
        if swap is None or not self.is_imported(swap.module):
            yield False
            return
        originals = self._defined[self._files[swap.module], swap.line, marshal.loads(swap.code).co_name]
        functions = [f for old in originals for code in _all_within(old) for f in self._functions[id(code)]]
        before: list[Any] = [(f, f.__code__, f.__defaults__, f.__kwdefaults__) for f in functions]
        yield self.swap(swap)
        for function, *parts in before:
            function.__code__, function.__defaults__, function.__kwdefaults__ = parts

    def _replace(self, old: CodeType, new: CodeType | None) -> bool:
        """Swap one function, and the closures that it has made. `new` is None if it has no counterpart."""
        if id(old) in self._running or (old.co_filename, old.co_name) in self._copied:
            return False
        for function in self._functions[id(old)]:
            if new is None or function.__code__ is not old:
                return False
            if (old.co_freevars, old.co_flags) != (new.co_freevars, new.co_flags):
                return False
            function.__code__ = new
        before, after = _inner(old), _inner(new) if new else []
        alike = [code.co_name for code in before] == [code.co_name for code in after]
        return all(self._replace(code, after[at] if alike else None) for at, code in enumerate(before))

    def _set_defaults(self, old: CodeType, defaults: Mapping[int | str, object]) -> bool:
        if not defaults:
            return True
        if id(old) in self._defaults_read:
            return False
        for function in self._functions[id(old)]:
            positional, named = function.__defaults__ or (), function.__kwdefaults__ or {}
            function.__defaults__ = tuple(defaults.get(*pair) for pair in enumerate(positional)) or None
            function.__kwdefaults__ = {name: defaults.get(name, was) for name, was in named.items()} or None
        return True
