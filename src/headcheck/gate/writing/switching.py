"""Switch an imported module between its original and a mutant, within one process.

This is fast enough to try thousands of inputs, and is used only to find candidates. The engine proves each
test afterwards on the edited file.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from headcheck.engine.compiling import quiet_compile

Switch = Callable[[], contextlib.AbstractContextManager[None]]  # within it, the module is the mutant
_Rebinding = tuple[Callable[[object], None], object, object]  # a setter, the original's value, the mutant's


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_objects(constant)


class Switchboard:
    """Makes the switches for the mutants of one module."""

    def __init__(self, module: ModuleType) -> None:
        self._namespace, self.file = vars(module), str(module.__file__)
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

    @contextlib.contextmanager
    def _switched(self, rebindings: list[_Rebinding]) -> Iterator[None]:
        def rebind(mutant: bool) -> None:
            for setter, *values in rebindings:
                setter(values[mutant])
            for cache in self._caches:  # or one side would be served the other's results
                cache.cache_clear()

        rebind(mutant=True)
        try:
            yield
        finally:
            rebind(mutant=False)

    def by_code(self, source: str, lines: Container[int]) -> Switch | None:
        """For a change in the body of the function on these lines: give that function the mutant's code."""
        codes, found = list(_code_objects(quiet_compile(source, self.file))), list[_Rebinding]()
        for function in self._functions:
            old = function.__code__
            namesakes = [
                c for c in codes if (c.co_qualname, c.co_freevars) == (old.co_qualname, old.co_freevars)
            ]
            if old.co_firstlineno in lines and namesakes:
                new = min(namesakes, key=lambda code: abs(code.co_firstlineno - old.co_firstlineno))
                found.append((functools.partial(setattr, function, "__code__"), old, new))
        return functools.partial(self._switched, found) if found else None

    def by_import(self, source: str) -> Switch:
        """For any other change: run the mutant's source, and rebind its names wherever they were imported."""
        old = dict(self._namespace)
        try:
            exec(quiet_compile(source, self.file), self._namespace)
            new = dict(self._namespace)
        finally:
            self._namespace.update(old)
        found: list[_Rebinding] = [
            (functools.partial(namespace.__setitem__, name), value, new[name])
            for name, value in old.items()
            if new.get(name, value) is not value
            for namespace in self._project
            if name in namespace and namespace[name] is value
        ]
        return functools.partial(self._switched, found)
