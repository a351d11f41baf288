"""Switch an imported module between its original and a mutant, within one process.

This is fast enough to try thousands of inputs, and is used only to find candidates. The engine proves each
test afterwards on the edited file.
"""

import contextlib
import gc
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from headcheck.engine.compiling import quiet_compile


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_objects(constant)


class Switch:
    """`with switch.on():` runs the mutant. Outside it, the module is the original."""

    def __init__(self, caches: list[Any]) -> None:
        self._caches = caches
        self.codes: list[tuple[FunctionType, CodeType, CodeType]] = []
        self.names: list[tuple[dict[str, Any], str, object, object]] = []

    def _set(self, mutant: bool) -> None:
        for function, *codes in self.codes:
            function.__code__ = codes[mutant]
        for namespace, name, *values in self.names:
            namespace[name] = values[mutant]
        for cache in self._caches:  # or one side would be served the other's results
            cache.cache_clear()

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self._set(mutant=True)
        try:
            yield
        finally:
            self._set(mutant=False)


class Switchboard:
    """Makes the switches for the mutants of one module."""

    def __init__(self, module: ModuleType) -> None:
        self._namespace, self._file = vars(module), str(module.__file__)
        self._project = [
            vars(other)
            for other in list(sys.modules.values())
            if str(getattr(other, "__dict__", {}).get("__file__")).startswith(str(Path.cwd()))
        ]
        homes = {id(namespace) for namespace in self._project}
        objects = gc.get_objects()
        self._functions = [f for f in objects if type(f) is FunctionType and f.__globals__ is self._namespace]
        self._caches = [
            cache
            for cache in objects
            if type(cache).__name__ == "_lru_cache_wrapper"
            and id(getattr(getattr(cache, "__wrapped__", None), "__globals__", None)) in homes
        ]

    def by_code(self, source: str, lines: Container[int]) -> Switch:
        """For a change in the body of the function on these lines: give that function the mutant's code."""
        switch = Switch(self._caches)
        codes = list(_code_objects(quiet_compile(source, self._file)))
        for function in self._functions:
            old = function.__code__
            namesakes = [
                code
                for code in codes
                if (code.co_qualname, code.co_freevars) == (old.co_qualname, old.co_freevars)
            ]
            if old.co_firstlineno in lines and namesakes:
                new = min(namesakes, key=lambda code: abs(code.co_firstlineno - old.co_firstlineno))
                switch.codes.append((function, old, new))
        return switch

    def by_import(self, source: str) -> Switch:
        """For any other change: run the mutant's source, and rebind its names wherever they were imported."""
        switch, old = Switch(self._caches), dict(self._namespace)
        try:
            exec(quiet_compile(source, self._file), self._namespace)
            new = dict(self._namespace)
        finally:
            self._namespace.update(old)
        switch.names = [
            (namespace, name, value, new[name])
            for name, value in old.items()
            if new.get(name, value) is not value
            for namespace in self._project
            if name in namespace and namespace[name] is value
        ]
        return switch
